"""Batches as users give them: `input_ids` tensors, or dicts of model inputs."""

from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from qat.layers.loss import IGNORED

if TYPE_CHECKING:
    from transformers import PreTrainedModel


Batch = Tensor | Mapping[str, Any]
Inputs = dict[str, Tensor]


def each_batch(batches: Iterable[Batch], device: torch.device) -> Iterator[dict[str, Any]]:
    """The batches as dicts on `device`. Raises if there are none."""
    if isinstance(batches, Mapping | str):
        raise ValueError("batches must be an iterable of batches; put a single one in a list")
    empty = True
    for batch in batches:
        empty = False
        yield as_dict(batch, device)
    if empty:
        raise ValueError("there are no batches")


def as_dict(batch: Batch, device: torch.device) -> dict[str, Any]:
    if isinstance(batch, Tensor):
        batch = {"input_ids": batch[None] if batch.ndim == 1 else batch}
    if not isinstance(batch, Mapping):
        raise ValueError(
            f"a batch is a tensor or a dict of model inputs, not {type(batch).__name__}"
        )
    return {k: v.to(device) if isinstance(v, Tensor) else v for k, v in batch.items()}


def call(model: nn.Module, batch: Mapping[str, Any]) -> Any:
    """Run `model` without a cache or a loss. A lone tensor is passed by position."""
    config = getattr(model, "config", None)
    writes = getattr(config, "is_encoder_decoder", False) and hasattr(model, "generate")
    needs_labels = writes and "decoder_input_ids" not in batch
    inputs = {k: v for k, v in batch.items() if k != "labels" or needs_labels}
    text = config.get_text_config() if hasattr(config, "sub_configs") and config else None
    options = {"use_cache": False} if any(hasattr(c, "use_cache") for c in (config, text)) else {}
    # The config has no public name for its attention.
    if "flash" in (getattr(text, "_attn_implementation", None) or "") and _is_packed(model, inputs):
        # Transformers' FlashAttention looks for restarting positions only in a batch of one.
        inputs = {key: value.flatten(0, 1)[None] for key, value in inputs.items()}
    if inputs.keys() == {"input_ids"}:
        return model(inputs["input_ids"], **options)
    return model(**{**inputs, **options})


def next_tokens(batch: Mapping[str, Any]) -> Tensor:
    """What each position predicts: IGNORED for padding, masked labels and a document's end."""
    targets = batch.get("labels", batch["input_ids"])[:, 1:].long()
    if (mask := batch.get("attention_mask")) is not None:
        targets = targets.masked_fill((mask[:, 1:] == 0) | (mask[:, :-1] == 0), IGNORED)
    if (positions := batch.get("position_ids")) is not None:
        targets = targets.masked_fill(positions[:, 1:] == 0, IGNORED)
    return F.pad(targets, (0, 1), value=IGNORED)


def unpadded_rows(batch: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """Each sequence of a token batch alone and without padding, so that no statistic depends on
    padding or on how the sequences were batched. Other batches come back whole."""
    ids = batch.get("input_ids")
    if ids is None or ids.is_floating_point() or ids.ndim != 2 or _has_images(batch):
        yield dict(batch)
        return
    for index in range(len(ids)):
        row = {}
        for key, value in batch.items():
            if isinstance(value, Tensor) and value.ndim and len(value) == len(ids):
                decoder = key.startswith("decoder_") or key == "labels"
                mask = batch.get("decoder_attention_mask" if decoder else "attention_mask")
                value = value[index : index + 1]
                if mask is not None and mask.ndim == 2 and value.shape[1:2] == mask.shape[1:]:
                    value = value[:, mask[index] != 0]
            row[key] = value
        if row["input_ids"].numel():
            yield row


def _is_packed(model: nn.Module, inputs: Mapping[str, Any]) -> bool:
    tokens = inputs.get("input_ids", inputs.get("inputs_embeds"))
    positions = inputs.get("position_ids")
    if len(inputs) != 2 or tokens is None or positions is None:
        return False
    is_decoder = any(getattr(module, "is_causal", False) for module in model.modules())
    return is_decoder and positions.shape == tokens.shape[:2] and not positions[:, 0].any()


def _has_images(batch: Mapping[str, Any]) -> bool:
    """Their tiles or patches do not go by row."""
    return any(key.startswith("pixel_values") for key in batch)


def longest_sequence(model: "PreTrainedModel") -> int:
    return getattr(model.config.get_text_config(), "max_position_embeddings", None) or 2**31


def even_batches(batches: Iterable[Batch], tokens: int) -> list[Mapping[str, Any]]:
    """The sequences without their padding, in batches of up to about `tokens` tokens."""
    rows = (row for b in each_batch(batches, torch.device("cpu")) for row in unpadded_rows(b))
    if merged := list(_merged(rows, tokens)):
        return merged
    raise ValueError("the batches hold only padding")


def _merged(rows: Iterable[Mapping[str, Any]], tokens: int) -> Iterator[Mapping[str, Any]]:
    """Neighbouring rows of one length, stacked up to about `tokens` tokens."""
    pending: list[Mapping[str, Any]] = []

    def shapes(row: Mapping[str, Any]) -> object:
        return [(key, getattr(value, "shape", None)) for key, value in row.items()]

    def stacked() -> Mapping[str, Any]:
        return {
            key: torch.cat([row[key] for row in pending]) if isinstance(value, Tensor) else value
            for key, value in pending[0].items()
        }

    for row in rows:
        size = row["input_ids"].numel() if "input_ids" in row and not _has_images(row) else tokens
        if pending and (shapes(row) != shapes(pending[0]) or (len(pending) + 1) * size > tokens):
            yield stacked()
            pending = []
        pending.append(row)
    if pending:
        yield stacked()
