"""`Task`: all that a run needs to know of what a model is for."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Sequence
from typing import TYPE_CHECKING, ClassVar, TypeAlias

import torch
from torch import Tensor, nn

from qat.data.options import DataOptions
from qat.data.splits import Splits
from qat.layers.loss import IGNORED, UNLABELLED, Logits, summed_loss
from qat.tasks.evaluation import Metrics, sequence_sums, summarise
from qat.tasks.writing import Prompt
from qat.utils.batches import Inputs, call

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

Prediction = tuple[Inputs, Logits, Logits | None]
"""A batch, a model's logits on it, and the reference's if there is one."""
Processor: TypeAlias = "PreTrainedTokenizerBase"
"""Or an image processor, or the like."""


class Task(ABC):
    """The loss and the score serve any model that predicts classes or tokens."""

    auto_model: ClassVar[str]
    auto_processor: ClassVar[str] = "AutoTokenizer"
    """The classes of transformers that open the model and its processor."""
    mapping: ClassVar[str]
    """Transformers lists this task's models under `MODEL_{mapping}_NAMES`."""
    needs_data: ClassVar[bool] = True

    @classmethod
    def recognises(cls, classes: Collection[str], config: "PreTrainedConfig") -> bool:
        """Whether a model of one of these classes is for this task."""
        from transformers.models.auto import modeling_auto

        own = getattr(config, "auto_map", {}).get(cls.auto_model, "").rpartition(".")[2]
        listed = getattr(modeling_auto, f"MODEL_{cls.mapping}_NAMES").values()
        names = (name for row in listed for name in ([row] if isinstance(row, str) else row))
        return not {own, *names}.isdisjoint(classes)

    def check(self, model: "PreTrainedModel") -> None:  # noqa: B027
        """Raise if this model, which can be called, is not fit for the task."""

    def fitting_length(
        self, options: DataOptions, config: "PreTrainedConfig", processor: Processor
    ) -> int:
        """The `seq_len` at which no label of the data loses its context."""
        return options.seq_len

    def trimmed(self, batch: Inputs) -> Inputs:
        """The batch without the padding that all of its rows have."""
        return batch

    def synthesize(
        self, options: DataOptions, model: "PreTrainedModel", processor: Processor, batch_size: int
    ) -> Tensor:
        """Data that the model makes up, for a task that needs none."""
        raise NotImplementedError

    @abstractmethod
    def split(
        self,
        options: DataOptions,
        model: "PreTrainedModel",
        processor: Processor,
        batch_size: int = 1,
        steps: int = 0,
        synthetic: Tensor | None = None,
    ) -> Splits:
        """Read as much as `steps` batches need, and hold some out."""

    @abstractmethod
    def evaluation(
        self, options: DataOptions, model: "PreTrainedModel", processor: Processor
    ) -> Sequence[Inputs]:
        """The batches of `eval_data`."""

    @abstractmethod
    def labels(self, batch: Inputs) -> Tensor:
        """[examples, predictions of each], with IGNORED for those that do not count. An UNLABELLED
        one may stand for several, as for all the frames of a sound."""

    def predict(self, model: nn.Module, batch: Inputs, chunked: bool = True) -> Logits:
        """A row for each prediction. With `chunked`, a plain head may be left to apply."""
        output = call(model, batch)
        return Logits(getattr(output, "logits", output).flatten(0, -2))

    def head(self, model: nn.Module) -> nn.Module | None:
        """The layer that `predict` leaves to apply, if any."""
        return None

    def count(self, batch: Inputs) -> Tensor:
        return (self.labels(batch) != IGNORED).sum()

    def loss(
        self, model: nn.Module, batch: Inputs, target: Logits | None = None, chunked: bool = True
    ) -> Tensor:
        """KL(target ‖ model), or else cross-entropy with the labels; summed, not averaged."""
        found, given = self.predict(model, batch, chunked), self.labels(batch)
        labels = _for_each(found, given).flatten()
        counted, share = labels != IGNORED, given.numel() / len(labels)
        if not labels.is_cpu:  # to leave rows out, the host would have to wait for their number
            return summed_loss(found, labels if target is None else target, counted) * share
        rows = counted.nonzero()[:, 0]
        return (
            summed_loss(found.rows(rows), labels[rows] if target is None else target.rows(rows))
            * share
        )

    def drawn_loss(self, found: Logits, generator: torch.Generator) -> Tensor:
        """Against answers drawn from the model itself. Along any change to the model, half its
        squared slope is what the change costs, on average."""
        with torch.no_grad():
            chances = torch.rand(len(found.hidden), 1, generator=generator).to(found.hidden.device)
            chunks = found.chunks()
            drawn = [
                torch.searchsorted(
                    chunk.rows(part).compute().softmax(-1).cumsum(-1)[:, :-1].contiguous(),
                    chances[rows][part],
                )
                for rows, chunk in zip(chunks, found.project(chunks), strict=True)
                for part in chunk.slivers()
            ]
        return summed_loss(found, torch.cat(drawn)[:, 0])

    def score(self, predictions: Iterable[Prediction]) -> Metrics:
        sums, compared, labelled = [], False, True
        for batch, found, expected in predictions:
            labels = _for_each(found, self.labels(batch))
            sums.append(sequence_sums(found, expected, labels))
            compared, labelled = expected is not None, labelled and UNLABELLED not in labels
        if not (compared or labelled):
            raise ValueError("these batches have no labels, so they need a float reference")
        return summarise(torch.cat(sums), compared, labelled)

    def prompts(self, batches: Sequence[Inputs], processor: Processor) -> list[Prompt]:
        """A few from held-out batches, for the report, if the model writes."""
        return []

    def show(
        self, model: "PreTrainedModel", processor: Processor, prompts: Sequence[Prompt], tokens: int
    ) -> list[str]:
        """What the model writes after each, in at most so many tokens."""
        raise NotImplementedError


def _for_each(found: Logits, labels: Tensor) -> Tensor:
    each = len(found.hidden) // labels.numel()
    return labels if each == 1 else labels.repeat_interleave(each, 1)
