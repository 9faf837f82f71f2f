"""Naming the class of an image."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from qat.data.images import read_images, split_images
from qat.data.splits import Splits
from qat.tasks.base import Prediction, Processor, Task
from qat.tasks.evaluation import Metrics
from qat.utils.batches import Inputs

if TYPE_CHECKING:
    from transformers import PreTrainedModel


@dataclass(frozen=True)
class ImageOptions:
    """As the flags of the same names."""

    data: str | None
    seed: int


@dataclass(frozen=True)
class ClassifierMetrics(Metrics):
    accuracy: float


class ImageClassification(Task[ImageOptions]):
    auto_model, auto_processor = "AutoModelForImageClassification", "AutoImageProcessor"
    options = ImageOptions

    def split(
        self,
        options: ImageOptions,
        model: "PreTrainedModel",
        processor: Processor,
        batch_size: int = 1,
        steps: int = 0,
        synthetic: Tensor | None = None,
    ) -> Splits:
        train, held_out, classes = read_images(options.data, options.seed)
        if len(classes) > model.config.num_labels:
            raise ValueError(
                f"the data has {len(classes)} classes, and the model {model.config.num_labels}; "
                "`qat classify` first fits a model to new classes"
            )
        if len(train) < batch_size:
            raise ValueError(f"--batch-size is {batch_size}, but only {len(train)} images train")
        return split_images(train, held_out, processor, options.seed)

    def labels(self, batch: Inputs) -> Tensor:
        return batch["labels"][:, None]

    def score(self, predictions: Iterable[Prediction]) -> ClassifierMetrics:
        seen = [({"labels": b["labels"]}, found, expected) for b, found, expected in predictions]
        right = torch.cat([found.compute().argmax(-1) == b["labels"] for b, found, _ in seen])
        return ClassifierMetrics(**vars(super().score(seen)), accuracy=float(right.float().mean()))
