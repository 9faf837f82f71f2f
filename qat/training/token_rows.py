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

ROWS = "token_rows"
_IDS, _HOOK = "token_row_ids", "_token_row_hook"
_ALIGNMENT = 8  # of a product's inner width, for a GPU's fast kernels


def add_token_rows(model: "PreTrainedModel", untrained: UntrainedRows) -> None:
    """Make those rows trainable. Layers that share a table also share its rows."""
    tokens_of: dict[Tensor, set[int]] = {}
    if untrained.embedding:
        tokens_of[model.get_input_embeddings().weight] = set(untrained.embedding)
    if untrained.head:
        tokens_of.setdefault(model.get_output_embeddings().weight, set()).update(untrained.head)
    for table, tokens in tokens_of.items():
        ids = torch.tensor(sorted(tokens))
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
            sample = table[:: max(len(table) // 1024, 1)].float()
            rates[f"{name}.{ROWS}"] = max(1 / table.shape[1], 0.01 * float(sample.abs().mean()))
    return rates


def apply_token_rows(model: nn.Module, task: Task, chunked: bool) -> Task:
    """Let the rows take effect, and return the task that must compute the model's loss."""
    for layer in filter(_has_rows, model.modules()):
        if isinstance(layer, nn.Embedding):
            vars(layer)[_HOOK] = layer.register_forward_hook(_replace_embeddings)
        elif chunked and layer is task.head(model):  # the loss applies it, without a call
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
        rows, ids = layer.get_parameter(ROWS), layer.get_buffer(_IDS)
        if _HOOK in vars(layer):
            vars(layer).pop(_HOOK).remove()
        delattr(layer, ROWS)
        delattr(layer, _IDS)
        table = layer.get_parameter("weight")
        table[ids] = rows.to(dtype).to(table.dtype)
        if isinstance(layer, QuantizedLayer):
            _refit_ranges(layer, ids)


def _has_rows(layer: nn.Module) -> bool:
    return getattr(layer, ROWS, None) is not None


def _replace_embeddings(layer: Any, args: tuple[Tensor, ...], output: Tensor) -> Tensor:
    if not _has_rows(layer):  # this stage of a pipeline holds no embedding
        return output
    tokens, ids = args[0].contiguous(), layer.get_buffer(_IDS)
    places = torch.searchsorted(ids, tokens).clamp(max=len(ids) - 1)
    is_trained = ids[places] == tokens
    return torch.where(is_trained[..., None], _layer_of_rows(layer).forward(places), output)


def _replace_logits(layer: Any, args: tuple[Tensor, ...], output: Tensor) -> Tensor:
    return output.index_copy(-1, layer.get_buffer(_IDS), _layer_of_rows(layer).forward(args[0]))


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
        quantizer.block_ranges = quantizer.adapter = None
        quantizer.fastforward = quantizer.low_bit = False
        twin.quantizer = quantizer
    return twin


def _with_rows_in_head(task: Task, model: nn.Module, head: nn.Module) -> Task:
    """Return a copy of `task` whose uncomputed logits of `model` come from the trained rows."""

    def predict(asked: nn.Module, batch: Inputs, chunked: bool = True) -> Logits:
        logits = task.predict(asked, batch, chunked)
        if asked is not model:
            return logits
        return _widened(logits, getattr(head, ROWS), head.get_buffer(_IDS))

    changed = copy.copy(task)
    vars(changed)["predict"] = predict
    return changed


def _widened(logits: Logits, rows: Tensor, ids: Tensor) -> Logits:
    """Append the logits of `rows` to the hidden states, and let the head pass them through.

    Their gradient then arrives as a part of the hidden states', and the head needs none. Under
    autocast the wider head takes the place of the 16-bit copy that the loss would make.
    """
    hidden, table = logits.hidden, logits.weight
    assert table is not None
    own = F.linear(hidden, rows)
    width, padding = hidden.shape[1], -len(ids) % _ALIGNMENT
    wide = own.new_zeros(len(table), width + len(ids) + padding)
    wide[:, :width] = table
    wide[ids] = 0
    wide[ids, width + torch.arange(len(ids), device=ids.device)] = 1
    hidden = torch.cat((hidden, F.pad(own, (0, padding))), dim=1)
    return logits._replace(hidden=hidden, weight=wide)


def _refit_ranges(layer: QuantizedLayer, ids: Tensor) -> None:
    """The scales that were searched for the old rows would clip the new ones."""
    quantizer, qtype = layer.quantizer, layer.spec.weight
    quantizer.cache.clear()
    if qtype is None or quantizer.block_ranges is None:
        return
    fmt, ranges = qtype.format, quantizer.block_ranges.clone()
    height = layout_of(layer.weight.shape, fmt, -1).block_rows
    for band in (ids // height).unique().tolist():
        values = quantizer.latent(layer.weight[band * height : (band + 1) * height])[0]
        blocks = layout_of(values.shape, fmt, -1).split(values)
        ranges[:, band : band + 1] = fmt.rule.ranges(blocks, fmt)
    quantizer.block_ranges = ranges
