"""The tasks that give one vector for a text or an image, scored by its cosine distance."""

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
from qat.tasks.by_example import ByExample
from qat.tasks.evaluation import Metrics
from qat.tasks.modalities import OnImages, OnText
from qat.utils.batches import Inputs, call
from qat.utils.files import read_settings

if TYPE_CHECKING:
    from transformers import PreTrainedConfig


@dataclass(frozen=True)
class EmbeddingMetrics(Metrics):
    """The metrics of an embedding model. Here `tokens` counts the embeddings."""

    cosine_distance: float
    cosine_distance_error: float | None


class Embeddings(ByExample):
    """A model that gives a vector. In place of logits, `predict` returns it with length one."""

    auto_model = "AutoModel"
    mapping = "MAPPING"

    def labels(self, batch: Inputs) -> Tensor:
        first_labels = super().labels(batch).flatten(1)[:, :1]
        return torch.where(first_labels == IGNORED, IGNORED, UNLABELLED)

    def loss(
        self, model: nn.Module, batch: Inputs, target: Logits | None = None, chunked: bool = True
    ) -> Tensor:
        return self._distances(batch, self.predict(model, batch), target).sum()

    def drawn_loss(self, logits: Logits, generator: torch.Generator) -> Tensor:
        # Half the squared slope along a random direction is, on average, the cosine distance.
        directions = torch.randn(logits.hidden.shape, generator=generator)
        return (logits.hidden * directions.to(logits.hidden.device)).sum()

    def score(self, predictions: Iterable[Prediction]) -> EmbeddingMetrics:
        distances = torch.cat([self._distances(*prediction) for prediction in predictions]).cpu()
        error = None
        if len(distances) > 1:
            error = float(distances.std()) / len(distances) ** 0.5
        return EmbeddingMetrics(
            tokens=len(distances),
            perplexity=None,
            perplexity_error=None,
            kl=None,
            kl_error=None,
            top1=None,
            top1_error=None,
            cosine_distance=float(distances.mean()),
            cosine_distance_error=error,
        )

    def _distances(self, batch: Inputs, vectors: Logits, reference: Logits | None) -> Tensor:
        """Return the cosine distance from the reference for each example that counts."""
        if reference is None:
            raise ValueError("embeddings are judged against a float reference, and there is none")
        # For vectors of length one this is 1 - cosine, and it keeps its digits when it is small.
        differences = vectors.hidden - reference.hidden.to(vectors.hidden.device)
        distances = differences.square().sum(-1) / 2
        return distances[self.labels(batch)[:, 0] != IGNORED]


class TextEmbeddings(Embeddings, OnText):
    """An encoder of texts, whose hidden states are pooled. Each text of a pair is one example."""

    pairs = (("query", "passage"), ("anchor", "positive"), ("sentence1", "sentence2"))

    @classmethod
    def recognises(cls, classes: Collection[str], config: "PreTrainedConfig") -> bool:
        from transformers.models.auto import modeling_auto

        # A bare decoder counts as a language model with a tied head. One that has a pooling is
        # told apart when it is opened, by `pooling_of`.
        is_encoder = config.model_type in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
        can_decode = config.model_type in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
        if can_decode and not is_encoder:
            return False
        return super().recognises(classes, config) and hasattr(config, "vocab_size")

    def with_texts(
        self, examples: list[Example], options: DataOptions, left_out: Counter[str]
    ) -> list[Example]:
        single_texts = []
        for example in super().with_texts(examples, options, left_out):
            for text in example.texts:
                if text.strip():
                    single_texts.append(replace(example, texts=(text,)))
        return single_texts

    def predict(self, model: nn.Module, batch: Inputs, chunked: bool = True) -> Logits:
        hidden = call(model, batch).last_hidden_state.float()
        mask = batch.get("attention_mask", hidden.new_ones(hidden.shape[:2])).to(hidden.dtype)
        mode = pooling_of(getattr(model, "name_or_path", ""))
        return Logits(F.normalize(_pool(hidden, mask, mode)))


class ImageEmbeddings(Embeddings, OnImages):
    """An encoder of images. Its vector is the pooler's output, or else the tokens' mean."""

    @classmethod
    def recognises(cls, classes: Collection[str], config: "PreTrainedConfig") -> bool:
        return super().recognises(classes, config) and hasattr(config, "num_channels")

    def predict(self, model: nn.Module, batch: Inputs, chunked: bool = True) -> Logits:
        output = call(model, batch)
        pooled = getattr(output, "pooler_output", None)
        if pooled is None:
            pooled = output.last_hidden_state.mean(1)
        return Logits(F.normalize(pooled.flatten(1).float()))


@cache
def pooling_of(name: str) -> str | None:
    """Return the pooling mode that sentence-transformers has recorded beside a model, if any."""
    from transformers.utils import cached_file

    if not name:
        return None
    try:
        path = cached_file(name, "1_Pooling/config.json")
    except OSError:
        return None
    if not path:
        return None
    settings = read_settings(path)
    mode = settings.get("pooling_mode")
    if isinstance(mode, list) and mode:
        return str(mode[0])
    if mode:
        return str(mode)
    # Older versions have a flag for each mode, such as `pooling_mode_cls_token`.
    for key, value in settings.items():
        if value is True and "_mode_" in key:
            return key.split("_")[2]
    return "mean"


def _pool(hidden: Tensor, mask: Tensor, mode: str | None) -> Tensor:
    """Return one vector for each sequence. A mean is left as a sum, since it gets normalised."""
    if mode == "max":
        return hidden.masked_fill(mask[..., None] == 0, -1e30).amax(1)
    positions = mask.cumsum(1) * mask  # they count from 1, and padding has 0
    if mode == "cls":
        weights = positions == 1
    elif mode == "lasttoken":
        weights = positions == positions.amax(1, keepdim=True)
    elif mode == "weightedmean":
        weights = positions
    else:
        weights = mask
    return (hidden * weights[..., None]).sum(1)
