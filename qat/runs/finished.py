"""Opens a finished model for the commands that only run it, such as `qat eval` and `qat chat`."""

from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from qat.config.machine import reading_placement
from qat.config.settings import ModelSettings, TrainSettings
from qat.data.templates import use_chat_template
from qat.runs.folder import RunFolder
from qat.runs.inputs import check_float_model, recorded_commits
from qat.storage.pretrained import Pretrained
from qat.storage.processors import load_processor
from qat.storage.saved import model_folder, open_saved
from qat.tasks import TASKS
from qat.tasks.choosing import task_of

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase


class Finished:
    """A quantized model from a run, or a saved or packed one, with its float model and tokenizer.

    The weights rest in their files, so the models run only through `placement`.

    Args:
        settings: Their `model` is the folder to open.
        reference: The name of the float model. A run knows its own.
    """

    def __init__(self, settings: ModelSettings, reference: str | None = None) -> None:
        self._settings = settings
        self._reference_name = reference
        self.path = model_folder(settings.model)
        self.folder = RunFolder.around(Path(settings.model))
        self.original: TrainSettings | None = None
        """The settings of the run that made the model."""
        if self.folder is not None:
            self.original = self.folder.settings()
        self.placement = reading_placement(settings)
        self.model: PreTrainedModel = open_saved(
            self.path, None, mapped=True, trust_remote_code=settings.trust_remote_code
        )
        task_name = (self.original or settings).task
        if task_name:
            self.task = TASKS[task_name]()
        else:
            self.task = task_of(self.model)
        if settings.revision is not None and reference is None:
            raise ValueError(f"{settings.model} is a folder, so --revision needs a --reference")

    @cached_property
    def reference(self) -> "PreTrainedModel | None":
        """The float model, if it is known."""
        if self._reference_name is not None:
            settings = self._settings
            return self._pretrained(
                self._reference_name, settings.revision, settings.base_model
            ).open()
        if self.folder is None:
            return None
        name = self.folder.float_model()
        if name is None:
            return None
        commit = None
        base = None
        if not self.folder.settings().finetune:
            commit = recorded_commits(self.folder).get("model")
            base = self._settings.base_model or self.folder.settings().base_model
        pretrained = self._pretrained(name, commit, base)
        check_float_model(pretrained, self.folder)
        return pretrained.open()

    @cached_property
    def processor(self) -> "PreTrainedTokenizerBase":
        """The tokenizer or processor that `--tokenizer` names, or else that beside the model."""
        settings = self._settings
        place = settings.tokenizer or str(self.path)
        processor = load_processor(place, self.task.auto_processor, settings.trust_remote_code)
        if settings.chat_template is not None:
            use_chat_template(processor, settings.chat_template)
        return processor

    def _pretrained(self, name: str, revision: str | None, base: str | None) -> Pretrained:
        pretrained = Pretrained(name, self._settings.trust_remote_code, revision, base)
        return pretrained.opened_by(self.task.auto_model)
