"""What a command works on: a float model in its files, its task, and its data."""

import logging
from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from qat.data.options import DataOptions
from qat.data.splits import Splits
from qat.runs.settings import DataSettings, ModelSettings
from qat.sequential.evaluator import Evaluator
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


def store_for(settings: ModelSettings) -> FileStore:
    device = choose_device(settings.device)
    logger.info("Working on %s.", device_name(device))
    return FileStore(device, settings.max_memory or free_memory(device))


class Subject:
    """Making one checks the flags and reads the config. The rest is opened when it is needed."""

    def __init__(self, settings: DataSettings, store: FileStore | None = None) -> None:
        self.settings, self.store = settings, store or store_for(settings)
        self.options = settings.build(DataOptions)
        self.source = source = Pretrained(settings.model, settings.trust_remote_code)
        self.task_name = settings.task or _task_name(source)
        self.task = TASKS[self.task_name]()
        source.opened_by(self.task.auto_model)
        self.synthetic: Tensor | None = None
        """What the model made up, if there is no data."""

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
        return self.source.processor(self.task.auto_processor, self.settings.tokenizer)

    def check_data(self) -> None:
        if self.task.needs_data and self.settings.data is None:
            raise ValueError(f"a model for {self.task_name} needs --data")

    def split(self, batch_size: int = 1, steps: int = 0) -> Splits:
        task, store, parts = self.task, self.store, (self.options, self.model, self.processor)
        if self.settings.data is None and self.synthetic is None:
            self.check_data()
            dtype = torch.bfloat16 if has_bf16(store.device) else torch.float32
            with store.running(self.model, dtype):
                self.synthetic = task.synthesize(*parts, batch_size)
            release_memory()
        with store.running(self.model):
            return task.split(*parts, batch_size, steps, self.synthetic)

    def evaluator(self, batches: Sequence[Batch]) -> Evaluator:
        return Evaluator(self.model, batches, self.task, self.store)


def _task_name(source: Pretrained) -> str:
    name = task_name(source.config.architectures or (), source.config)
    # sentence-transformers keeps the class that its model was made from.
    return "embeddings" if name in ("causal-lm", "masked-lm") and pooling_of(source.name) else name
