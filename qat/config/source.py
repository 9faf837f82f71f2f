"""The float model that a command names, with its task, its tokenizer and any other teacher."""

import copy
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Self

from torch import nn

from qat.config.settings import ModelSettings
from qat.data.templates import use_chat_template
from qat.storage.pretrained import Pretrained
from qat.tasks import TASKS
from qat.tasks.choosing import task_name

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase


class SourceModel:
    """The float model that a command starts from.

    Making one reads the config. The weights and the tokenizer are opened when they are needed.
    A hub model is opened at `commit`, if that is given, and otherwise at `--revision`.
    """

    def __init__(self, settings: ModelSettings, commit: str | None = None) -> None:
        self._settings = settings
        self.name = settings.model
        revision = commit or settings.revision
        self.pretrained = Pretrained(
            settings.model, settings.trust_remote_code, revision, settings.base_model
        )
        self.task_name = settings.task or _task_name(self.pretrained)
        self.task = TASKS[self.task_name]()
        self.pretrained.opened_by(self.task.auto_model)
        self.other_teacher: Pretrained | None = None
        """What `--teacher` names."""

    @cached_property
    def model(self) -> "PreTrainedModel":
        """The model itself, which stays in float, and runs only through a `Placement`."""
        return self.pretrained.open()

    @cached_property
    def processor(self) -> "PreTrainedTokenizerBase":
        processor = self.pretrained.processor(self.task.auto_processor, self._settings.tokenizer)
        if self._settings.chat_template is not None:
            use_chat_template(processor, self._settings.chat_template)
        return processor

    @cached_property
    def teacher(self) -> "PreTrainedModel":
        """The model to distil from: the other teacher, or else `model`."""
        if self.other_teacher is None:
            return self.model
        teacher = self.other_teacher.open()
        head = teacher.get_output_embeddings()
        if head is not None:  # The sizes of one family may pad their vocabulary differently.
            size = len(self.model.get_output_embeddings().weight)
            for name, parameter in list(head.named_parameters(recurse=False)):
                setattr(head, name, nn.Parameter(parameter.data[:size]))
        return teacher

    def learn_from(self, name: str, commit: str | None = None) -> None:
        """Take that model as the teacher, if its predictions can be compared with this one's."""
        teacher = Pretrained(name, self._settings.trust_remote_code, commit)
        teacher.opened_by(self.task.auto_model)
        if hasattr(self.processor, "get_vocab") and self._settings.tokenizer is None:
            vocabulary = teacher.processor(self.task.auto_processor).get_vocab()
            if not self.processor.get_vocab().items() <= vocabulary.items():
                raise ValueError(f"the teacher {name} has another vocabulary than this model's")
        if not _predicts_all_of(teacher.meta_model(), self.pretrained.meta_model()):
            raise ValueError(f"the teacher {name} does not predict all that this model does")
        self.other_teacher = teacher

    def tuned(self, folder: Path) -> Self:
        """Return the model in `folder`, which was tuned from this one and is its own teacher."""
        tuned = copy.copy(self)
        tuned.pretrained = self.pretrained.tuned(folder)
        tuned.other_teacher = None
        for name in ("model", "teacher"):
            vars(tuned).pop(name, None)
        return tuned


def _task_name(pretrained: Pretrained) -> str:
    name = task_name(pretrained.config.architectures or (), pretrained.config)
    # sentence-transformers keeps the class that its model was made from.
    if name not in ("causal-lm", "masked-lm"):
        return name
    if any(place.fetch("1_Pooling/config.json") for place in pretrained.places):
        return "embeddings"
    return name


def _predicts_all_of(teacher: "PreTrainedModel", student: "PreTrainedModel") -> bool:
    teacher_head = teacher.get_output_embeddings()
    student_head = student.get_output_embeddings()
    if teacher_head is None or student_head is None:
        return bool(teacher.config.id2label == student.config.id2label)
    return len(student_head.weight) <= len(teacher_head.weight)
