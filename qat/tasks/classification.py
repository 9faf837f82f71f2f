"""The tasks that predict one class for a text, an image or a sound."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from qat.data.rows import Example
from qat.layers.loss import IGNORED, UNLABELLED, Logits
from qat.tasks.base import Prediction
from qat.tasks.by_example import ByExample, Reading
from qat.tasks.evaluation import Metrics
from qat.tasks.modalities import OnAudio, OnImages, OnText
from qat.utils.batches import Inputs

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ClassifierMetrics(Metrics):
    """The metrics of a classifier. `accuracy` is `None` without labels."""

    accuracy: float | None


class Classification(ByExample):
    """A model that predicts one class for each example. Labels are optional.

    A model may also give a lone score, or several independent ones. Each such score counts as a
    choice between yes and no, and labels are then not used.
    """

    def interpret(self, examples: list[Example], reading: Reading) -> list[Example]:
        examples = super().interpret(examples, reading)
        labels = [example.cells.get("label", example.cells.get("labels")) for example in examples]
        if _has_independent_scores(reading.model) or all(label is None for label in labels):
            return examples
        classes = _class_numbers(reading.model.config)
        names = [str(label).strip().casefold() for label in labels]
        unknown = min(set(names) - classes.keys(), default=None)
        if unknown is not None:
            logger.warning("The model has no class %r, so the labels are not used.", unknown)
            reading.left_out[f"labels, since the model has no class {unknown!r}"] += len(names)
            return examples
        return [
            replace(example, label=classes[name])
            for example, name in zip(examples, names, strict=True)
        ]

    def labels(self, batch: Inputs) -> Tensor:
        labels = super().labels(batch)
        if labels.is_floating_point() or labels.ndim > 2:  # they are scores, not classes
            return torch.full((len(labels), 1), UNLABELLED, device=labels.device)
        return labels

    def predict(self, model: nn.Module, batch: Inputs, chunked: bool = True) -> Logits:
        logits = super().predict(model, batch)
        if not _has_independent_scores(model):
            return logits
        # A softmax over (0, score) is the sigmoid of the score.
        return Logits(F.pad(logits.hidden.reshape(-1, 1), (1, 0)))

    def score(self, predictions: Iterable[Prediction]) -> ClassifierMetrics:
        # The predictions are needed twice, so they are kept, but without their large inputs.
        kept = [
            ({"labels": self.labels(batch)[:, 0]}, logits, reference)
            for batch, logits, reference in predictions
        ]
        metrics = super().score(kept)
        accuracy = None
        if metrics.perplexity is not None:
            labels = torch.cat([batch["labels"] for batch, _, _ in kept])
            predicted = torch.cat([logits.compute().argmax(-1) for _, logits, _ in kept])
            accuracy = float((predicted == labels)[labels != IGNORED].float().mean())
        return ClassifierMetrics(**vars(metrics), accuracy=accuracy)


class TextClassification(Classification, OnText):
    """A classifier or a ranker of a text, or of a pair of texts."""

    auto_model = "AutoModelForSequenceClassification"
    mapping = "FOR_SEQUENCE_CLASSIFICATION_MAPPING"
    pairs = (("premise", "hypothesis"), ("sentence1", "sentence2"), ("query", "passage"))


class ImageClassification(Classification, OnImages):
    """A classifier of images."""

    auto_model = "AutoModelForImageClassification"
    mapping = "FOR_IMAGE_CLASSIFICATION_MAPPING"


class AudioClassification(Classification, OnAudio):
    """A classifier of sounds."""

    auto_model = "AutoModelForAudioClassification"
    mapping = "FOR_AUDIO_CLASSIFICATION_MAPPING"


def _class_numbers(config: "PreTrainedConfig") -> dict[str, int]:
    """Return the number of each class, by that number as text and by its name in lower case."""
    numbers = {str(number): number for number in range(config.num_labels)}
    for number, name in config.id2label.items():
        numbers[str(name).casefold()] = int(number)
    return numbers


def _has_independent_scores(model: nn.Module) -> bool:
    config = getattr(model, "config", None)
    if getattr(config, "problem_type", None) in ("regression", "multi_label_classification"):
        return True
    return getattr(config, "num_labels", 0) == 1
