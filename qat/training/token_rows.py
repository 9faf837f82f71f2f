"""Training a few rows of the embedding and the head, with no gradient for the rest of the table.

The rows become a small parameter of their own, `token_rows`, on each layer that reads the table.
What the layer computes for those tokens is replaced, until `merge_token_rows` writes them back.
"""

import copy
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from qat.layers.base import QuantizedLayer, shallow_copy
from qat.layers.loss import Logits
from qat.qtypes.blocks import layout_of
from qat.tasks.base import Task
from qat.training.untrained import UntrainedRows
from qat.utils.batches import Inputs

if TYPE_CHECKING:
    from transformers import PreTrainedModel

# The attributes that a layer gains: the parameter, its sorted token ids, and the hook's handle.
ROWS = "token_rows"
_IDS = "token_row_ids"
_HOOK = "_token_row_hook"

_ALIGNMENT = 8  # A GPU's fast kernels need a product's inner width to be a multiple of this.
_SAMPLED_ROWS = 1024


def add_token_rows(model: "PreTrainedModel", untrained: UntrainedRows) -> None:
    """Make the `untrained` rows trainable. Layers that share a table also share its rows."""
    tokens_of: dict[Tensor, set[int]] = {}
    if untrained.embedding:
        tokens_of[model.get_input_embeddings().weight] = set(untrained.embedding)
    if untrained.head:
        tokens_of.setdefault(model.get_output_embeddings().weight, set()).update(untrained.head)
    for table, tokens in tokens_of.items():
        ids = torch.tensor(sorted(tokens), device=table.device)
        rows = nn.Parameter(table.detach()[ids].float())
        for layer in model.modules():
            if isinstance(layer, nn.Embedding | nn.Linear) and layer.weight is table:
                layer.register_parameter(ROWS, rows)
                layer.register_buffer(_IDS, ids, persistent=False)


def token_row_rates(model: nn.Module) -> dict[str, float]:
    """Return the rows' learning rates, by parameter name.

    They start from nothing and must reach the size of the other rows within a short run, which
    takes far more than a rate for tuning. Adam moves a logit by about the rate times the width.
    """
    rates = {}
    for name, layer in model.named_modules():
        if _has_rows(layer):
            table = layer.get_parameter("weight").detach()
            stride = max(len(table) // _SAMPLED_ROWS, 1)
            # On the CPU, the mean is the same to the bit wherever the model started.
            typical_size = float(table[::stride].cpu().float().abs().mean())
            rates[f"{name}.{ROWS}"] = max(1 / table.shape[1], 0.01 * typical_size)
    return rates


def apply_token_rows(model: nn.Module, task: Task, chunked: bool) -> Task:
    """Let the rows take effect, and return the task that must compute the model's loss."""
    for layer in filter(_has_rows, model.modules()):
        if isinstance(layer, nn.Embedding):
            vars(layer)[_HOOK] = layer.register_forward_hook(_replace_embeddings)
        elif chunked and layer is task.head(model):  # The loss never calls this layer.
            task = _with_rows_in_head(task, model, layer)
        else:
            vars(layer)[_HOOK] = layer.register_forward_hook(_replace_logits)
    return task


@torch.no_grad()
def merge_token_rows(model: nn.Module, dtype: torch.dtype) -> None:
    """Write the rows into their tables, which must be writable and have no adapters.

    They are rounded to `dtype`, the checkpoint's, so that a float table can still be stored in it.
    """
    for layer in filter(_has_rows, model.modules()):
        table = layer.get_parameter("weight")
        rows = layer.get_parameter(ROWS).to(table.device)
        ids = layer.get_buffer(_IDS).to(table.device)
        if _HOOK in vars(layer):
            vars(layer).pop(_HOOK).remove()
        delattr(layer, ROWS)
        delattr(layer, _IDS)
        table[ids] = rows.to(dtype).to(table.dtype)
        if isinstance(layer, QuantizedLayer):
            _refit_ranges(layer, ids)


def _has_rows(layer: nn.Module) -> bool:
    return getattr(layer, ROWS, None) is not None


def _replace_embeddings(layer: Any, args: tuple[Tensor, ...], output: Tensor) -> Tensor:
    """A forward hook that gives the trained tokens their embeddings from the trained rows."""
    if not _has_rows(layer):  # This stage of a pipeline holds no embedding.
        return output
    tokens = args[0].contiguous()
    ids = layer.get_buffer(_IDS)
    row_indices = torch.searchsorted(ids, tokens).clamp(max=len(ids) - 1)
    is_trained = ids[row_indices] == tokens
    trained_embeddings = _layer_of_rows(layer).forward(row_indices)
    return torch.where(is_trained[..., None], trained_embeddings, output)


def _replace_logits(layer: Any, args: tuple[Tensor, ...], output: Tensor) -> Tensor:
    """A forward hook that gives the trained tokens their logits from the trained rows."""
    trained_logits = _layer_of_rows(layer).forward(args[0])
    return output.index_copy(-1, layer.get_buffer(_IDS), trained_logits)


def _layer_of_rows(layer: Any) -> Any:
    """Return a twin of `layer` that has only the trained rows, and scales and rounds as it does."""
    twin = shallow_copy(layer, type(layer))
    twin._parameters = {**layer._parameters, "weight": getattr(layer, ROWS)}
    if isinstance(layer, nn.Embedding):
        twin.padding_idx = None
    elif layer.bias is not None:
        twin._parameters["bias"] = layer.bias[layer.get_buffer(_IDS)]
    if isinstance(layer, QuantizedLayer):
        quantizer = shallow_copy(layer.quantizer, type(layer.quantizer))
        # All of these belong to the whole table.
        quantizer.block_ranges = None
        quantizer.adapter = None
        quantizer.fastforward = False
        quantizer.low_bit = False
        twin.quantizer = quantizer
    return twin


def _with_rows_in_head(task: Task, student: nn.Module, head: nn.Module) -> Task:
    """Return a copy of `task` whose chunked loss sees the trained rows in the student's head."""

    def predict(model: nn.Module, batch: Inputs, chunked: bool = True) -> Logits:
        logits = task.predict(model, batch, chunked)
        if model is not student:
            return logits
        return _append_row_logits(logits, getattr(head, ROWS), head.get_buffer(_IDS))

    task_with_rows = copy.copy(task)
    vars(task_with_rows)["predict"] = predict
    return task_with_rows


def _append_row_logits(logits: Logits, rows: Tensor, ids: Tensor) -> Logits:
    """Append the logits of `rows` to the hidden states, and let the head pass them through.

    Their gradient then arrives as a part of the hidden states', and the head needs none. Under
    autocast the wider head takes the place of the 16-bit copy that the loss would make.
    """
    table = logits.weight
    assert table is not None
    row_logits = F.linear(logits.hidden, rows)
    width = logits.hidden.shape[1]
    padding = -len(ids) % _ALIGNMENT
    wide_hidden = torch.cat((logits.hidden, F.pad(row_logits, (0, padding))), dim=1)

    # In the wider head, the row of a trained token picks out that token's appended logit.
    wide_table = row_logits.new_zeros(len(table), wide_hidden.shape[1])
    wide_table[:, :width] = table
    wide_table[ids] = 0
    wide_table[ids, width + torch.arange(len(ids), device=ids.device)] = 1
    return logits._replace(hidden=wide_hidden, weight=wide_table)


def _refit_ranges(layer: QuantizedLayer, ids: Tensor) -> None:
    """Recompute the ranges of the blocks with new rows, which the searched ranges would clip."""
    quantizer = layer.quantizer
    qtype = layer.spec.weight
    quantizer.cache.clear()
    if qtype is None or quantizer.block_ranges is None:
        return
    fmt = qtype.format
    ranges = quantizer.block_ranges.clone()
    # A band is a row of blocks, which spans `height` rows of the table.
    height = layout_of(layer.weight.shape, fmt, -1).block_rows
    for band in (ids // height).unique().tolist():
        values, _ = quantizer.latent(layer.weight[band * height : (band + 1) * height])
        blocks = layout_of(values.shape, fmt, -1).split(values)
        ranges[:, band : band + 1] = fmt.rule.ranges(blocks, fmt)
    quantizer.block_ranges = ranges
