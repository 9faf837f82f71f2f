"""Defines `Task`, which holds all that a run needs to know about what a model is for."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Sequence
from typing import TYPE_CHECKING, ClassVar, TypeAlias

import torch
from torch import Tensor, nn

from qat.data.options import DataOptions
from qat.data.sampling import Engine
from qat.data.splits import Splits
from qat.layers.loss import IGNORED, UNLABELLED, Logits, summed_loss
from qat.tasks.evaluation import Metrics, sequence_sums, summarise
from qat.tasks.heads import computed_logits
from qat.tasks.writing import Prompt
from qat.utils.batches import Inputs

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

Prediction = tuple[Inputs, Logits, Logits | None]
"""A batch, a model's logits on it, and the reference model's logits if there is one."""
Processor: TypeAlias = "PreTrainedTokenizerBase"
"""A tokenizer, or what takes its place for images or sound."""


class Task(ABC):
    """A kind of model, with its data, its loss and its metrics.

    The loss and the metrics of this class serve any model that predicts classes or tokens.
    """

    auto_model: ClassVar[str]
    """The class of transformers that opens the model."""
    auto_processor: ClassVar[str] = "AutoTokenizer"
    """The class of transformers that opens the model's processor."""
    mapping: ClassVar[str]
    """Transformers lists this task's models under `MODEL_{mapping}_NAMES`."""
    needs_data: ClassVar[bool] = True
    """False if the model can write its own data, through `synthesize`."""
    writes_targets: ClassVar[bool] = False
    """Whether `split` and `evaluation` may keep what the model answers."""

    @classmethod
    def recognises(cls, classes: Collection[str], config: "PreTrainedConfig") -> bool:
        """Return whether a model of one of these classes is meant for this task."""
        from transformers.models.auto import modeling_auto

        remote_class = getattr(config, "auto_map", {}).get(cls.auto_model, "")
        task_classes = {remote_class.rpartition(".")[2]}
        for entry in getattr(modeling_auto, f"MODEL_{cls.mapping}_NAMES").values():
            if isinstance(entry, str):
                task_classes.add(entry)
            else:
                task_classes.update(entry)
        return not task_classes.isdisjoint(classes)

    def check(self, model: "PreTrainedModel") -> None:  # noqa: B027
        """Raise if the model is not fit for this task. The check may call the model."""

    def fitting_length(
        self, options: DataOptions, config: "PreTrainedConfig", processor: Processor
    ) -> int:
        """Return the `seq_len` at which no label of the data loses its context."""
        return options.seq_len

    def trimmed(self, batch: Inputs) -> Inputs:
        """Return the batch without the padding that all of its rows have."""
        return batch

    def synthesize(
        self,
        options: DataOptions,
        model: "PreTrainedModel",
        processor: Processor,
        batch_size: int,
        engine: Engine,
    ) -> Tensor:
        """Return data that the model itself writes. Only a task that needs no data can do so."""
        raise NotImplementedError

    def answers_prompts(self, options: DataOptions) -> bool:
        """Return whether the model is to answer the prompts of the data itself."""
        if options.own_answers:
            raise ValueError("--own-answers needs a causal language model, and data without images")
        return False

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
        """Read as much data as `steps` batches need, and hold some of it out."""

    @abstractmethod
    def evaluation(
        self, options: DataOptions, model: "PreTrainedModel", processor: Processor
    ) -> Sequence[Inputs]:
        """Return the batches of `eval_data`."""

    @abstractmethod
    def labels(self, batch: Inputs) -> Tensor:
        """Return the labels as [examples, predictions of each].

        A prediction that does not count has IGNORED. One UNLABELLED may stand for several
        predictions, such as all the frames of a sound.
        """

    def predict(self, model: nn.Module, batch: Inputs, chunked: bool = True) -> Logits:
        """Return a row of logits for each prediction. With `chunked`, `head` is left to apply."""
        return computed_logits(model, batch)

    def head(self, model: nn.Module) -> nn.Module | None:
        """Return the layer that `predict` leaves to apply, if there is one."""
        return None

    def count(self, batch: Inputs) -> Tensor:
        """Return the number of labels that count, by which the batch's loss is averaged."""
        return (self.labels(batch) != IGNORED).sum()

    def loss(
        self, model: nn.Module, batch: Inputs, target: Logits | None = None, chunked: bool = True
    ) -> Tensor:
        """Return the summed KL(target ‖ model), or without a target the summed cross-entropy."""
        logits = self.predict(model, batch, chunked)
        batch_labels = self.labels(batch)
        labels = _label_each_row(logits, batch_labels).flatten()
        # The predictions for which one label stands count as one together.
        weight = batch_labels.numel() / len(labels)
        counted = labels != IGNORED
        if not labels.is_cpu:  # to leave rows out, the host would have to wait for their number
            return summed_loss(logits, labels if target is None else target, counted) * weight
        rows = counted.nonzero()[:, 0]
        if target is None:
            return summed_loss(logits.rows(rows), labels[rows]) * weight
        return summed_loss(logits.rows(rows), target.rows(rows)) * weight

    def drawn_loss(self, logits: Logits, generator: torch.Generator) -> Tensor:
        """Return the loss against labels that are sampled from the logits themselves.

        The expected square of its gradient is the Fisher information. So half its squared slope
        along a change to the model estimates the KL that the change causes.
        """
        return summed_loss(logits, _sample_labels(logits, generator))

    def score(self, predictions: Iterable[Prediction]) -> Metrics:
        """Return the metrics of a model's predictions."""
        sums = []
        has_reference = False
        has_labels = True
        for batch, logits, reference in predictions:
            labels = _label_each_row(logits, self.labels(batch))
            sums.append(sequence_sums(logits, reference, labels))
            has_reference = reference is not None
            has_labels = has_labels and UNLABELLED not in labels
        if not (has_reference or has_labels):
            raise ValueError("these batches have no labels, so they need a float reference")
        return summarise(torch.cat(sums), has_reference, has_labels)

    def prompts(self, batches: Sequence[Inputs], processor: Processor) -> list[Prompt]:
        """Return a few prompts from held-out batches for the report, if the model writes text."""
        return []

    def show(
        self, model: "PreTrainedModel", processor: Processor, prompts: Sequence[Prompt], tokens: int
    ) -> list[str]:
        """Return what the model writes after each prompt, in at most `tokens` tokens."""
        raise NotImplementedError


def token_labels(batch: Inputs, ids_key: str, mask_key: str) -> Tensor:
    """Return the batch's labels, or if it has none, UNLABELLED for all tokens but padding."""
    if "labels" in batch:
        return batch["labels"]
    mask = batch.get(mask_key, torch.ones_like(batch[ids_key]))
    return torch.where(mask != 0, UNLABELLED, IGNORED)


def _label_each_row(logits: Logits, labels: Tensor) -> Tensor:
    """Repeat labels that stand for several predictions, so that each row of logits has one."""
    repeats = len(logits.hidden) // labels.numel()
    if repeats == 1:
        return labels
    return labels.repeat_interleave(repeats, 1)


@torch.no_grad()
def _sample_labels(logits: Logits, generator: torch.Generator) -> Tensor:
    """Draw one class for each row, by inverting its cumulative distribution."""
    uniform = torch.rand(len(logits.hidden), 1, generator=generator).to(logits.hidden.device)
    chunks = logits.chunks()
    labels = []
    for rows, chunk in zip(chunks, logits.project(chunks), strict=True):
        for part in chunk.slivers():
            cumulative = chunk.rows(part).compute().softmax(-1).cumsum(-1)
            # Without the last sum, which may be below 1, no draw can fall past the last class.
            labels.append(torch.searchsorted(cumulative[:, :-1].contiguous(), uniform[rows][part]))
    return torch.cat(labels)[:, 0]
