"""Naming the class of a text, an image or a sound."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from qat.data.rows import Example
from qat.layers.loss import IGNORED, UNLABELLED, Logits
from qat.tasks.base import Prediction
from qat.tasks.by_example import ByExample, OnAudio, OnImages, OnText, Reading
from qat.tasks.evaluation import Metrics
from qat.utils.batches import Inputs

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ClassifierMetrics(Metrics):
    accuracy: float | None


class Classification(ByExample):
    """Labels are optional. A lone score, or each of several independent ones, counts as a choice
    between yes and no, and has none."""

    def interpret(self, examples: list[Example], reading: Reading) -> list[Example]:
        examples, config = super().interpret(examples, reading), reading.model.config
        given = [example.cells.get("label", example.cells.get("labels")) for example in examples]
        if _is_yes_or_no(reading.model) or all(label is None for label in given):
            return examples
        known = {str(index): index for index in range(config.num_labels)}
        known |= {str(name).casefold(): int(index) for index, name in config.id2label.items()}
        names = [str(label).strip().casefold() for label in given]
        if unknown := set(names) - known.keys():
            logger.warning("The model has no class %r, so the labels are not used.", min(unknown))
            reading.left_out[f"labels, since the model has no class {min(unknown)!r}"] += len(names)
            return examples
        return [replace(e, label=known[name]) for e, name in zip(examples, names, strict=True)]

    def labels(self, batch: Inputs) -> Tensor:
        labels = super().labels(batch)
        if labels.is_floating_point() or labels.ndim > 2:
            return torch.full((len(labels), 1), UNLABELLED, device=labels.device)
        return labels

    def predict(self, model: nn.Module, batch: Inputs, chunked: bool = True) -> Logits:
        found = super().predict(model, batch)
        return Logits(F.pad(found.hidden.reshape(-1, 1), (1, 0))) if _is_yes_or_no(model) else found

    def score(self, predictions: Iterable[Prediction]) -> ClassifierMetrics:
        seen = [({"labels": self.labels(b)[:, 0]}, ours, theirs) for b, ours, theirs in predictions]
        metrics, accuracy = super().score(seen), None
        if metrics.perplexity is not None:
            labels = torch.cat([batch["labels"] for batch, _, _ in seen])
            answers = torch.cat([found.compute().argmax(-1) for _, found, _ in seen])
            accuracy = float((answers == labels)[labels != IGNORED].float().mean())
        return ClassifierMetrics(**vars(metrics), accuracy=accuracy)


class TextClassification(Classification, OnText):
    auto_model = "AutoModelForSequenceClassification"
    mapping = "FOR_SEQUENCE_CLASSIFICATION_MAPPING"
    pairs = (("premise", "hypothesis"), ("sentence1", "sentence2"), ("query", "passage"))


class ImageClassification(Classification, OnImages):
    auto_model, mapping = "AutoModelForImageClassification", "FOR_IMAGE_CLASSIFICATION_MAPPING"


class AudioClassification(Classification, OnAudio):
    auto_model, mapping = "AutoModelForAudioClassification", "FOR_AUDIO_CLASSIFICATION_MAPPING"


def _is_yes_or_no(model: nn.Module) -> bool:
    config = getattr(model, "config", None)
    independent = getattr(config, "problem_type", None) in (
        "regression",
        "multi_label_classification",
    )
    return independent or getattr(config, "num_labels", 0) == 1
