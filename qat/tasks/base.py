"""`Task`: all that a run needs to know of what a model is for."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, Generic, Protocol, TypeVar

import torch
from torch import Tensor, nn

from qat.data.splits import Splits
from qat.layers.loss import IGNORED, Logits, summed_loss
from qat.tasks.evaluation import Metrics, sequence_sums, summarise
from qat.utils.batches import Inputs, call

if TYPE_CHECKING:
    from transformers import PreTrainedModel


Options = TypeVar("Options")
Prediction = tuple[Inputs, Logits, Logits | None]
"""A batch, a model's logits on it, and the reference's if there is one."""


class Processor(Protocol):
    """A tokenizer, an image processor or the like."""

    def save_pretrained(self, folder: Path) -> object: ...


class Task(ABC, Generic[Options]):
    """The loss and the score serve any model that predicts classes or tokens."""

    auto_model: ClassVar[str]
    auto_processor: ClassVar[str]
    """The classes of transformers that open the model and its processor."""
    options: type[Options]
    """A dataclass, whose fields a run fills from the settings of the same names."""

    def check(self, model: "PreTrainedModel") -> None:
        """Raise if this model, which can be called, is not fit for the task."""

    def synthesize(
        self, options: Options, model: "PreTrainedModel", processor: Processor, batch_size: int
    ) -> Tensor:
        """Data that the model makes up, for a run that has none."""
        raise ValueError("this task needs --data")

    @abstractmethod
    def split(
        self,
        options: Options,
        model: "PreTrainedModel",
        processor: Processor,
        batch_size: int = 1,
        steps: int = 0,
        synthetic: Tensor | None = None,
    ) -> Splits:
        """Read as much as `steps` batches need, and hold some out."""

    @abstractmethod
    def labels(self, batch: Inputs) -> Tensor:
        """[examples, predictions of each], with IGNORED for those that do not count."""

    def predict(self, model: nn.Module, batch: Inputs, chunked: bool = True) -> Logits:
        """A row for each label. With `chunked`, a plain head may be left to apply."""
        return Logits(call(model, batch).logits.flatten(0, -2))

    def head(self, model: nn.Module) -> nn.Module | None:
        """The layer that `predict` leaves to apply, if any."""
        return None

    def count(self, batch: Inputs) -> Tensor:
        return (self.labels(batch) != IGNORED).sum()

    def loss(
        self, model: nn.Module, batch: Inputs, target: Logits | None = None, chunked: bool = True
    ) -> Tensor:
        """KL(target ‖ model), or else cross-entropy with the labels; summed, not averaged."""
        labels = self.labels(batch).flatten()
        counted = (labels != IGNORED).nonzero()[:, 0]
        wanted = labels[counted] if target is None else target.rows(counted)
        return summed_loss(self.predict(model, batch, chunked).rows(counted), wanted)

    def score(self, predictions: Iterable[Prediction]) -> Metrics:
        sums, compared = [], False
        for batch, found, expected in predictions:
            sums.append(sequence_sums(found, expected, self.labels(batch)))
            compared = expected is not None
        return summarise(torch.cat(sums), compared)

    def show(
        self, model: "PreTrainedModel", processor: Processor, batch: Inputs
    ) -> dict[str, str] | None:
        """A `prompt` and the model's `continuation`, for the report."""
        return None
