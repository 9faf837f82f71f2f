"""A run's, saved or packed model, and the float model that it follows."""

from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from qat.runs.folder import RunFolder, recorded_settings
from qat.runs.settings import ModelSettings
from qat.runs.subject import store_for
from qat.storage.pretrained import Pretrained, load_processor
from qat.storage.saved import model_folder, open_saved
from qat.tasks import TASKS
from qat.tasks.choosing import task_of

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase


class Finished:
    """The models rest on their files, and run only through `store`."""

    def __init__(self, settings: ModelSettings, reference: str | None = None) -> None:
        """`reference` names the float model, which a run knows for itself."""
        self.settings, self.path = settings, model_folder(settings.model)
        self.folder = folder = RunFolder.around(Path(settings.model))
        self.original = recorded_settings(folder.read() or {}) if folder else None
        self.store = store_for(settings)
        self.model: PreTrainedModel = open_saved(self.path, None, True, settings.trust_remote_code)
        named = (self.original or settings).task
        self.task = TASKS[named]() if named else task_of(self.model)
        self._reference = reference or (folder.float_model() if folder else None)

    @cached_property
    def reference(self) -> "PreTrainedModel | None":
        if self._reference is None:
            return None
        source = Pretrained(self._reference, self.settings.trust_remote_code)
        return source.opened_by(self.task.auto_model).open()

    @cached_property
    def processor(self) -> "PreTrainedTokenizerBase":
        place = self.settings.tokenizer or str(self.path)
        return load_processor(place, self.task.auto_processor, self.settings.trust_remote_code)
