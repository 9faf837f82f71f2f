"""What a command works on: a float model in its files, its task, and its data."""

import copy
import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Self, cast

import torch
from torch import Tensor, nn

from qat.config.settings import DataSettings, ModelSettings
from qat.data.mixing import for_sampling, mixed
from qat.data.options import DataOptions
from qat.data.splits import Splits
from qat.data.templates import use_chat_template
from qat.pipeline.evaluator import Evaluator
from qat.storage.pretrained import Pretrained
from qat.storage.stores import FileStore
from qat.structure.sizes import Sizes
from qat.tasks import TASKS
from qat.tasks.choosing import task_name
from qat.tasks.embeddings import pooling_of
from qat.utils.batches import Batch
from qat.utils.devices import (
    choose_device,
    device_name,
    free_memory,
    has_bf16,
    keep_heap_small,
    release_memory,
)

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

logger = logging.getLogger(__name__)

_LARGE_BLOCK = 2**23
_OWN_WINDOWS = 8


def store_for(settings: ModelSettings) -> FileStore:
    device = choose_device(settings.device)
    logger.info("Working on %s.", device_name(device))
    return FileStore(device, settings.max_memory or free_memory(device))


class Subject:
    """Making one checks the flags and reads the config. The rest is opened when it is needed."""

    def __init__(
        self, settings: DataSettings, store: FileStore | None = None, commit: str | None = None
    ) -> None:
        """A hub model is opened at `commit`, if that is given, and otherwise at `--revision`."""
        self.store = store or store_for(settings)
        self.settle(settings)
        source = Pretrained(settings.model, settings.trust_remote_code, commit or settings.revision)
        self.source = source
        self.task_name = settings.task or _task_name(source)
        self.task = TASKS[self.task_name]()
        source.opened_by(self.task.auto_model)
        self.synthetic: Tensor | None = None
        """What the model made up, in place of data or beside it."""
        self.teacher_source: Pretrained | None = None
        """One other than the float model."""

    def settle(self, settings: DataSettings) -> None:
        """Take other settings for the data, before any is read."""
        self.settings, self.options = settings, settings.build(DataOptions)

    @cached_property
    def model(self) -> "PreTrainedModel":
        """It stays in float, and runs only through `store`."""
        model = self.source.open()
        if self.store.device.type == "cpu" and Sizes.of(model).block > _LARGE_BLOCK:
            keep_heap_small()
        with self.store.running(model):
            self.task.check(model)
        return model

    @cached_property
    def processor(self) -> "PreTrainedTokenizerBase":
        processor = self.source.processor(self.task.auto_processor, self.settings.tokenizer)
        if self.settings.chat_template is not None:
            use_chat_template(processor, self.settings.chat_template)
        return processor

    @cached_property
    def teacher(self) -> "PreTrainedModel":
        """Like `model`, which it is by default."""
        return self.model if self.teacher_source is None else self.open_teacher()

    def open_teacher(self) -> "PreTrainedModel":
        model = (self.teacher_source or self.source).open()
        if self.teacher_source and (head := model.get_output_embeddings()) is not None:
            # The sizes of one family may pad their vocabulary differently.
            size = len(self.model.get_output_embeddings().weight)
            for name, parameter in list(head.named_parameters(recurse=False)):
                setattr(head, name, nn.Parameter(parameter.data[:size]))
        return model

    def learn_from(self, name: str, commit: str | None = None) -> None:
        """Take that model as the teacher, if its predictions can be compared with ours."""
        other = Pretrained(name, self.settings.trust_remote_code, commit)
        other.opened_by(self.task.auto_model)
        ours, theirs = self.source.meta_model(), other.meta_model()
        if hasattr(self.processor, "get_vocab") and self.settings.tokenizer is None:
            known = other.processor(self.task.auto_processor).get_vocab()
            if any(known.get(token) != n for token, n in self.processor.get_vocab().items()):
                raise ValueError(f"the teacher {name} has another vocabulary than this model's")
        heads = [model.get_output_embeddings() for model in (ours, theirs)]
        if None in heads:
            fits = ours.config.id2label == theirs.config.id2label
        else:
            fits = len(heads[0].weight) <= len(heads[1].weight)
        if not fits:
            raise ValueError(f"the teacher {name} does not predict all that this model does")
        self.teacher_source = other

    def tuned(self, folder: Path) -> Self:
        """With the weights in `folder`. Exports still carry over what the source has beside its."""
        twin = copy.copy(self)
        twin.source = Pretrained(str(folder), self.settings.trust_remote_code)
        twin.source.opened_by(self.task.auto_model).open()
        twin.source.config.name_or_path = self.model.config.name_or_path
        twin.teacher_source = None
        for name in ("model", "teacher"):
            vars(twin).pop(name, None)
        return twin

    def check_data(self) -> None:
        if self.task.needs_data and self.settings.data is None:
            raise ValueError(f"a model for {self.task_name} needs --data")

    def split(self, batch_size: int = 1, steps: int = 0) -> Splits:
        self.check_data()
        return self._split(self.options, batch_size, steps)

    def own_text(self, batch_size: int, steps: int) -> Splits:
        """What the model writes, beside the data: no more than so many steps take."""
        tokens = min(self.options.sample_tokens, batch_size * steps * self.options.seq_len)
        windows = min(self.options.eval_windows, _OWN_WINDOWS)
        options = replace(self.options, data=None, eval_data=None, calibration_tokens=1)
        options = replace(options, sample_tokens=tokens, eval_windows=windows)
        return self._split(options, batch_size, steps)

    def sample(self, rows: int, length: int) -> Tensor:
        """Return a few rows of text that the model writes, whatever the run's data is."""
        options = replace(self.options, data=None, eval_data=None, seq_len=length)
        options = replace(options, sample_tokens=(rows - 1) * length, eval_windows=1)
        with self.store.running(self.model):
            return self.task.synthesize(options, self.model, self.processor, 1)

    def _split(self, options: DataOptions, batch_size: int, steps: int) -> Splits:
        task, store, parts = self.task, self.store, (options, self.model, self.processor)
        if (options.data is None or options.mix) and self.synthetic is None:
            dtype = torch.bfloat16 if has_bf16(store.device) else torch.float32
            with store.running(self.model, dtype):
                wanted = for_sampling(options) if options.mix else options
                self.synthetic = task.synthesize(wanted, *parts[1:], batch_size)
            release_memory()
        with store.running(self.model):
            splits = task.split(*parts, batch_size, steps, None if options.data else self.synthetic)
        return mixed(splits, cast(Tensor, self.synthetic), options) if options.mix else splits

    def evaluator(self, batches: Sequence[Batch]) -> Evaluator:
        return Evaluator(self.model, batches, self.task, self.store)


def _task_name(source: Pretrained) -> str:
    name = task_name(source.config.architectures or (), source.config)
    # sentence-transformers keeps the class that its model was made from.
    return "embeddings" if name in ("causal-lm", "masked-lm") and pooling_of(source.name) else name
