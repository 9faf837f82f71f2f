"""Handles batches as users give them: `input_ids` tensors, or dicts of model inputs."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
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
    """Yield the batches as dicts on `device`. It is an error if there are none."""
    if isinstance(batches, Mapping | str):
        raise ValueError("batches must be an iterable of batches; put a single one in a list")
    is_empty = True
    for batch in batches:
        is_empty = False
        yield as_dict(batch, device)
    if is_empty:
        raise ValueError("there are no batches")


def as_dict(batch: Batch, device: torch.device) -> dict[str, Any]:
    """Return a batch as a dict of model inputs on `device`. A bare tensor holds token ids."""
    if isinstance(batch, Tensor):
        if batch.ndim == 1:
            batch = batch[None]
        batch = {"input_ids": batch}
    if not isinstance(batch, Mapping):
        raise ValueError(
            f"a batch is a tensor or a dict of model inputs, not {type(batch).__name__}"
        )
    inputs = dict(batch)
    for key, value in inputs.items():
        if isinstance(value, Tensor):
            inputs[key] = value.to(device)
    return inputs


def call(model: nn.Module, batch: Mapping[str, Any]) -> Any:
    """Run `model` without a cache or a loss. A lone `input_ids` is passed by position."""
    config: Any = getattr(model, "config", None)
    text_config = None
    if hasattr(config, "sub_configs"):
        text_config = config.get_text_config()

    inputs = dict(batch)
    # A seq2seq model makes its decoder's inputs from the labels.
    is_seq2seq = getattr(config, "is_encoder_decoder", False) and hasattr(model, "generate")
    if not is_seq2seq or "decoder_input_ids" in batch:
        inputs.pop("labels", None)
    attention = getattr(text_config, "_attn_implementation", None) or ""  # it has no public name
    if "flash" in attention and _has_packed_documents(model, inputs):
        # Transformers' FlashAttention looks for restarting positions only in a batch of one.
        inputs = {key: value.flatten(0, 1)[None] for key, value in inputs.items()}

    options = {}
    if hasattr(config, "use_cache") or hasattr(text_config, "use_cache"):
        options["use_cache"] = False
    if inputs.keys() == {"input_ids"}:
        return model(inputs["input_ids"], **options)
    return model(**(inputs | options))


def next_tokens(batch: Mapping[str, Any]) -> Tensor:
    """Return each position's target: IGNORED for padding, masked labels and a document's end."""
    targets = batch.get("labels", batch["input_ids"])[:, 1:].long()
    mask = batch.get("attention_mask")
    if mask is not None:
        targets = targets.masked_fill((mask[:, 1:] == 0) | (mask[:, :-1] == 0), IGNORED)
    positions = batch.get("position_ids")
    if positions is not None:
        targets = targets.masked_fill(positions[:, 1:] == 0, IGNORED)
    return F.pad(targets, (0, 1), value=IGNORED)


def longest_sequence(model: "PreTrainedModel") -> int:
    """Return the model's context length, or a huge number if its config states none."""
    return getattr(model.config.get_text_config(), "max_position_embeddings", None) or 2**31


def unpadded_rows(batch: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """Yield each sequence of a token batch as a batch of one, without its padding.

    No statistic then depends on padding, or on how the sequences were batched. A batch of anything
    but tokens is yielded whole.
    """
    ids = batch.get("input_ids")
    if ids is None or ids.is_floating_point() or ids.ndim != 2 or _has_images(batch):
        yield dict(batch)
        return
    for index in range(len(ids)):
        row = dict(batch)
        for key, value in batch.items():
            if isinstance(value, Tensor) and value.ndim > 0 and len(value) == len(ids):
                row[key] = _unpadded_row(value, _mask_for(key, batch), index)
        if row["input_ids"].numel() > 0:
            yield row


def even_batches(batches: Iterable[Batch], tokens: int) -> list[Mapping[str, Any]]:
    """Return the sequences without their padding, on the CPU, in batches of up to `tokens` tokens.

    Only neighbours of one length share a batch. A longer sequence is a batch by itself.
    """
    cpu_batches = each_batch(batches, torch.device("cpu"))
    rows = (row for batch in cpu_batches for row in unpadded_rows(batch))
    rebatched = [_concatenated(group) for group in _groups_of_like_rows(rows, tokens)]
    if not rebatched:
        raise ValueError("the batches hold only padding")
    return rebatched


def _mask_for(key: str, batch: Mapping[str, Any]) -> Tensor | None:
    """Return the attention mask that goes with the input called `key`."""
    if key.startswith("decoder_") or key == "labels":
        return batch.get("decoder_attention_mask")
    return batch.get("attention_mask")


def _unpadded_row(values: Tensor, mask: Tensor | None, index: int) -> Tensor:
    row = values[index : index + 1]
    if mask is not None and mask.ndim == 2 and row.shape[1:2] == mask.shape[1:]:
        return row[:, mask[index] != 0]
    return row


def _groups_of_like_rows(
    rows: Iterable[Mapping[str, Any]], tokens: int
) -> Iterator[list[Mapping[str, Any]]]:
    """Yield runs of neighbouring rows that have the same shapes and up to `tokens` tokens."""
    group: list[Mapping[str, Any]] = []
    for row in rows:
        row_tokens = tokens  # anything but text is a batch by itself
        if "input_ids" in row and not _has_images(row):
            row_tokens = row["input_ids"].numel()
        is_full = (len(group) + 1) * row_tokens > tokens
        if group and (is_full or _shapes(row) != _shapes(group[0])):
            yield group
            group = []
        group.append(row)
    if group:
        yield group


def _shapes(row: Mapping[str, Any]) -> list[tuple[str, object]]:
    return [(key, getattr(value, "shape", None)) for key, value in row.items()]


def _concatenated(rows: Sequence[Mapping[str, Any]]) -> Mapping[str, Any]:
    batch = dict(rows[0])
    for key, value in batch.items():
        if isinstance(value, Tensor):
            batch[key] = torch.cat([row[key] for row in rows])
    return batch


def _has_packed_documents(model: nn.Module, inputs: Mapping[str, Any]) -> bool:
    """Return whether a decoder gets only tokens and positions, which start at 0 in every row."""
    tokens = inputs.get("input_ids", inputs.get("inputs_embeds"))
    positions = inputs.get("position_ids")
    if len(inputs) != 2 or tokens is None or positions is None:
        return False
    is_decoder = any(getattr(module, "is_causal", False) for module in model.modules())
    return is_decoder and positions.shape == tokens.shape[:2] and not positions[:, 0].any()


def _has_images(batch: Mapping[str, Any]) -> bool:
    """Return whether a batch has images, whose tiles or patches cannot be split by row."""
    return any(key.startswith("pixel_values") for key in batch)
