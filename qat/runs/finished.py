"""A run's, saved or packed model, and the float model that it follows."""

from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from qat.config.machine import reading_placement
from qat.config.settings import ModelSettings
from qat.data.templates import use_chat_template
from qat.runs.folder import RunFolder
from qat.runs.inputs import check_float_model, recorded_commits
from qat.storage.pretrained import Pretrained, load_processor
from qat.storage.saved import model_folder, open_saved
from qat.tasks import TASKS
from qat.tasks.choosing import task_of

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase


class Finished:
    """The models rest on their files, and run only through `placement`."""

    def __init__(self, settings: ModelSettings, reference: str | None = None) -> None:
        """`reference` names the float model, which a run knows for itself."""
        self.settings, self.path = settings, model_folder(settings.model)
        self.folder = folder = RunFolder.around(Path(settings.model))
        self.original = folder.settings() if folder else None
        self.placement = reading_placement(settings)
        self.model: PreTrainedModel = open_saved(self.path, None, True, settings.trust_remote_code)
        named = (self.original or settings).task
        self.task = TASKS[named]() if named else task_of(self.model)
        self._reference = reference
        if settings.revision is not None and reference is None:
            raise ValueError(f"{settings.model} is a folder, so --revision needs a --reference")

    @cached_property
    def reference(self) -> "PreTrainedModel | None":
        trusted = self.settings.trust_remote_code
        if self._reference is not None:
            source = Pretrained(self._reference, trusted, self.settings.revision)
            return source.opened_by(self.task.auto_model).open()
        if self.folder is None:
            return None
        name = self.folder.float_model()
        if name is None:
            return None
        commit = None
        if not self.folder.settings().finetune:
            commit = recorded_commits(self.folder).get("model")
        source = Pretrained(name, trusted, commit).opened_by(self.task.auto_model)
        check_float_model(source, self.folder)
        return source.open()

    @cached_property
    def processor(self) -> "PreTrainedTokenizerBase":
        place = self.settings.tokenizer or str(self.path)
        processor = load_processor(place, self.task.auto_processor, self.settings.trust_remote_code)
        if self.settings.chat_template is not None:
            use_chat_template(processor, self.settings.chat_template)
        return processor
