"""One vector for each text or image, judged by its angle to the float model's."""

from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from functools import cache
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from qat.data.options import DataOptions
from qat.data.rows import Example
from qat.layers.loss import IGNORED, UNLABELLED, Logits
from qat.tasks.base import Prediction
from qat.tasks.by_example import ByExample, OnImages, OnText
from qat.tasks.evaluation import Metrics
from qat.utils.batches import Inputs, call
from qat.utils.files import read_settings

if TYPE_CHECKING:
    from transformers import PreTrainedConfig


@dataclass(frozen=True)
class EmbeddingMetrics(Metrics):
    """`tokens` counts the embeddings."""

    cosine_distance: float
    cosine_distance_error: float | None


class Embeddings(ByExample):
    """What `predict` gives for logits are the embeddings, of length one."""

    auto_model, mapping = "AutoModel", "MAPPING"

    def labels(self, batch: Inputs) -> Tensor:
        return torch.where(super().labels(batch).flatten(1)[:, :1] == IGNORED, IGNORED, UNLABELLED)

    def loss(
        self, model: nn.Module, batch: Inputs, target: Logits | None = None, chunked: bool = True
    ) -> Tensor:
        return self._distances(batch, self.predict(model, batch), target).sum()

    def drawn_loss(self, found: Logits, generator: torch.Generator) -> Tensor:
        directions = torch.randn(found.hidden.shape, generator=generator)
        return (found.hidden * directions.to(found.hidden.device)).sum()

    def score(self, predictions: Iterable[Prediction]) -> EmbeddingMetrics:
        found = torch.cat([self._distances(*prediction) for prediction in predictions]).cpu()
        error = float(found.std()) / len(found) ** 0.5 if len(found) > 1 else None
        return EmbeddingMetrics(
            len(found), None, None, None, None, None, None, float(found.mean()), error
        )

    def _distances(self, batch: Inputs, found: Logits, expected: Logits | None) -> Tensor:
        if expected is None:
            raise ValueError("embeddings are judged against a float reference, and there is none")
        # 1 - cosine, in a form that keeps its digits when it is small.
        distances = (found.hidden - expected.hidden.to(found.hidden.device)).square().sum(-1) / 2
        return distances[self.labels(batch)[:, 0] != IGNORED]


class TextEmbeddings(Embeddings, OnText):
    pairs = (("query", "passage"), ("anchor", "positive"), ("sentence1", "sentence2"))

    @classmethod
    def recognises(cls, classes: Collection[str], config: "PreTrainedConfig") -> bool:
        """A bare decoder is a language model with a tied head, unless it has a pooling."""
        from transformers.models.auto import modeling_auto as auto

        kind = config.model_type
        encoder = kind in auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
        decoder = kind in auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES and not encoder
        return super().recognises(classes, config) and hasattr(config, "vocab_size") and not decoder

    def with_texts(
        self, examples: list[Example], options: DataOptions, left_out: Counter[str]
    ) -> list[Example]:
        found = super().with_texts(examples, options, left_out)
        return [replace(e, texts=(text,)) for e in found for text in e.texts if text.strip()]

    def predict(self, model: nn.Module, batch: Inputs, chunked: bool = True) -> Logits:
        hidden = call(model, batch).last_hidden_state.float()
        mask = batch.get("attention_mask", hidden.new_ones(hidden.shape[:2])).to(hidden.dtype)
        mode, place = pooling_of(getattr(model, "name_or_path", "")), mask.cumsum(1) * mask
        if mode == "max":
            return Logits(F.normalize(hidden.masked_fill(mask[..., None] == 0, -1e30).amax(1)))
        ends = {"cls": place == 1, "lasttoken": place == place.amax(1, keepdim=True)}
        weights = (ends | {"weightedmean": place}).get(mode or "mean", mask)
        return Logits(F.normalize((hidden * weights[..., None]).sum(1)))


class ImageEmbeddings(Embeddings, OnImages):
    @classmethod
    def recognises(cls, classes: Collection[str], config: "PreTrainedConfig") -> bool:
        return super().recognises(classes, config) and hasattr(config, "num_channels")

    def predict(self, model: nn.Module, batch: Inputs, chunked: bool = True) -> Logits:
        output = call(model, batch)
        pooled = getattr(output, "pooler_output", None)
        pooled = output.last_hidden_state.mean(1) if pooled is None else pooled
        return Logits(F.normalize(pooled.flatten(1).float()))


@cache
def pooling_of(name: str) -> str | None:
    """As sentence-transformers records it beside a model."""
    from transformers.utils import cached_file

    try:
        path = name and cached_file(name, "1_Pooling/config.json")
    except OSError:
        return None
    if not path:
        return None
    settings = read_settings(path)
    named = (key.split("_")[2] for key, on in settings.items() if on is True and "_mode_" in key)
    mode = settings.get("pooling_mode") or next(named, "mean")
    return str(mode if isinstance(mode, str) else mode[0])
