"""Runs short batches of a language model together, where no sequence's result depends on that."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import islice
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from qat.layers.keyvalue import KeyValueQuantizer
from qat.layers.loss import IGNORED, Logits
from qat.layers.quantizer import Quantizer
from qat.pipeline.forward import ForwardPass
from qat.pipeline.placement import Placement
from qat.qtypes import QType
from qat.tasks.base import Task
from qat.tasks.causal_lm import CausalLM
from qat.utils.batches import Batch, Inputs, as_dict

Group = list[Batch]
"""Neighbouring batches that take one call of the model."""

_TOKEN_INPUTS = {"input_ids", "labels", "position_ids"}
_MOST_TOKENS = 2**14
# The share of a joined batch that may be padding. A CPU gains little from a larger batch.
_PADDING_ON_CPU = 1 / 16
_PADDING_ON_DEVICE = 1 / 2
# These rotary embeddings change with the longest sequence of a batch.
_ROPE_BY_LENGTH = ("dynamic", "longrope")


class BatchedPass:
    """A model's predictions on each of some batches, from one call for each group of them.

    `groups` holds the same batches in their groups. Without it each batch runs alone, and is not
    asked for before its turn, since it may be made only then.
    """

    def __init__(
        self,
        task: Task,
        model: nn.Module,
        placement: Placement,
        batches: Sequence[Batch],
        groups: Sequence[Group] | None,
    ) -> None:
        self._predict = partial(task.predict, model)
        self._groups = groups
        if groups is not None:
            batches = [joined(group) for group in groups]
        self.forward_pass = ForwardPass(model, placement, batches)

    def predictions(self) -> Iterator[tuple[Inputs, Logits]]:
        """Yield each batch, on the model's device, with its logits. Use each before the next."""
        outputs = self.forward_pass.outputs(self._predict)
        if self._groups is None:
            yield from outputs
            return
        for (inputs, logits), group in zip(outputs, self._groups, strict=True):
            if len(group) == 1:
                yield inputs, logits
                continue
            ids = inputs["input_ids"]
            batches = [as_dict(batch, ids.device) for batch in group]
            sizes = [len(batch["input_ids"]) for batch in batches]
            parts = logits.hidden.unflatten(0, ids.shape).split(sizes)
            for batch, part in zip(batches, parts, strict=True):
                hidden = part[:, : batch["input_ids"].shape[1]].flatten(0, 1)
                # A view that was kept would hold the whole group's memory.
                yield batch, logits._replace(hidden=hidden.clone())


def fitting_tokens(task: Task, model: nn.Module, placement: Placement, length: int) -> int:
    """Return how many tokens, in sequences of `length`, one call without gradients may take.

    It is a power of two, so that it seldom changes with the memory that happens to be free.
    """
    config = _text_config(model)
    width = getattr(config, "hidden_size", None) or 0
    inner = getattr(config, "intermediate_size", None)
    if not isinstance(inner, int):
        inner = 4 * width
    # Attention in fp32 may hold all its scores, and an MLP holds about four wide tensors.
    scores = 3 * getattr(config, "num_attention_heads", 1) * length
    values = 4 * width + max(4 * inner, scores)
    if task.head(model) is None:
        values += 2 * getattr(config, "vocab_size", 0)
    tokens = min(max(placement.batch_bytes(model) // (4 * values), 1), _MOST_TOKENS)
    return 1 << (int(tokens).bit_length() - 1)


def fitting_groups(
    task: Task,
    model: nn.Module,
    placement: Placement,
    batches: Sequence[Batch],
    sizes: Sequence[int],
) -> list[Group] | None:
    """Return the batches in groups that fit the device, or None if each must run alone.

    Consecutive parts of these `sizes` are grouped apart, so that each has the very figures that it
    would have alone.
    """
    if not rows_are_independent(task, model):
        return None
    padding = padding_share(model, placement.device_for(model))
    remaining = iter(batches)
    groups = []
    for size in sizes:
        part = list(islice(remaining, size))
        length = max((_token_shape(batch)[1] for batch in part), default=0)
        groups += grouped(part, fitting_tokens(task, model, placement, max(length, 1)), padding)
    return groups


def grouped(batches: Sequence[Batch], tokens: int, padding: float) -> list[Group]:
    """Return runs of batches that, joined, have up to `tokens` tokens and that share of padding."""
    groups: list[Group] = []
    rows = width = unpadded = 0
    for batch in batches:
        new_rows, length = _token_shape(batch)
        size = (rows + new_rows) * max(width, length)
        has_room = size <= tokens and unpadded + new_rows * length >= (1 - padding) * size
        if not (rows and new_rows and has_room):
            groups.append([])
            rows = width = unpadded = 0
        groups[-1].append(batch)
        rows += new_rows
        width = max(width, length)
        unpadded += new_rows * length
    return groups


def joined(group: Sequence[Batch]) -> Batch:
    """Return the batches as one, padded on the right with tokens that have no label."""
    if len(group) == 1:
        return group[0]
    batches = [as_dict(batch, torch.device("cpu")) for batch in group]
    width = max(batch["input_ids"].shape[1] for batch in batches)
    is_packed = any("position_ids" in batch for batch in batches)
    padded = [_padded(batch, width, is_packed) for batch in batches]
    return {name: torch.cat([batch[name] for batch in padded]) for name in padded[0]}


def padding_share(model: nn.Module, device: torch.device) -> float:
    """Return the share of a joined batch that may be padding. Only causal attention ignores it."""
    if not any(getattr(module, "is_causal", False) for module in model.modules()):
        return 0.0
    if device.type == "cpu":
        return _PADDING_ON_CPU
    return _PADDING_ON_DEVICE


def rows_are_independent(task: Task, model: nn.Module) -> bool:
    """Return whether this is a decoder in which no sequence of a batch bears on another."""
    config = _text_config(model)
    if type(task).predict is not CausalLM.predict or config is None:
        return False
    rope = str(getattr(config, "rope_parameters", None))  # It may have an entry for each layer.
    if getattr(config, "is_encoder_decoder", False) or any(k in rope for k in _ROPE_BY_LENGTH):
        return False
    roundings: list[tuple[QType | None, Tensor | None]] = []
    for module in model.modules():
        if isinstance(module, Quantizer):
            roundings.append((module.spec.input, module.input_range))
            roundings.append((module.spec.output, module.output_range))
        elif isinstance(module, KeyValueQuantizer):
            roundings += [(module.qtype, getattr(module, name)) for name in module.RANGES]
    return all(_rounds_by_token(qtype, frozen_amax) for qtype, frozen_amax in roundings)


def _rounds_by_token(qtype: QType | None, frozen_amax: Tensor | None) -> bool:
    """Return whether a token's codes follow from its own values alone."""
    if qtype is None:
        return True
    fmt = qtype.format
    measures_batch = fmt.has_tensor_scale and frozen_amax is None
    return not (measures_batch or fmt.stochastic or fmt.block[0] > 1)


def _text_config(model: nn.Module) -> Any:
    """Return the config of a transformers model's decoder, or None for any other module."""
    config = getattr(model, "config", None)
    if config is None or not hasattr(config, "sub_configs"):
        return None
    return config.get_text_config()


def _token_shape(batch: Batch) -> tuple[int, int]:
    """Return the rows and the length of a batch of plain tokens, and zeros for any other."""
    if isinstance(batch, Tensor):
        batch = as_dict(batch, batch.device)
    if not isinstance(batch, Mapping) or "input_ids" not in batch or batch.keys() - _TOKEN_INPUTS:
        return 0, 0
    ids = batch["input_ids"]
    for value in batch.values():
        if not isinstance(value, Tensor) or value.ndim != 2 or value.shape != ids.shape:
            return 0, 0
    if not ids.numel() or ("position_ids" in batch and batch["position_ids"][:, 0].any()):
        return 0, 0
    return ids.shape[0], ids.shape[1]


def _padded(batch: Inputs, width: int, with_positions: bool) -> Inputs:
    ids = batch["input_ids"]
    rows, length = ids.shape
    missing = width - length
    padded = {
        # The last token is one that the model takes, which cannot be said of any fixed id.
        "input_ids": torch.cat((ids, ids[:, -1:].expand(rows, missing)), 1),
        "labels": F.pad(batch.get("labels", ids), (0, missing), value=IGNORED),
    }
    if with_positions:
        positions = batch.get("position_ids", torch.arange(length).expand(rows, length))
        following = positions[:, -1:] + torch.arange(1, missing + 1)
        padded["position_ids"] = torch.cat((positions, following), 1)
    return padded
