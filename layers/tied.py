"""One gradient matrix for an embedding and the head tied to it, where autograd makes two."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from qat.layers.base import is_bare


def can_join(table: nn.Module, head: nn.Module) -> bool:
    return (
        type(table) is nn.Embedding
        and is_bare(table)
        and not (table.sparse or table.scale_grad_by_freq or table.max_norm)
        and table.weight is head.weight
        and type(table.weight) is nn.Parameter
        and table.weight.requires_grad
        and table.weight.is_cpu  # a GPU's `index_add_` sums in no fixed order
        and torch.is_grad_enabled()
        and not torch.compiler.is_compiling()
    )


def look_up(table: nn.Embedding, ids: Tensor) -> tuple[Tensor, Tensor]:
    """The embeddings, and a weight for the head, whose gradient backward overwrites."""
    result: tuple[Tensor, Tensor] = _LookUp.apply(table.weight, ids, table.padding_idx)
    return result


class _LookUp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, ids: Tensor, padding: int | None) -> tuple[Tensor, ...]:
        ctx.padding = padding
        ctx.save_for_backward(ids)
        return F.embedding(ids, weight), weight.detach()

    @staticmethod
    def backward(ctx: Any, d_rows: Tensor, d_weight: Tensor) -> tuple[Tensor, None, None]:
        ids, d_rows = ctx.saved_tensors[0].flatten(), d_rows.flatten(0, -2)
        if ctx.padding is not None:
            d_rows = d_rows.masked_fill(ids[:, None] == ctx.padding, 0)
        return d_weight.index_add_(0, ids, d_rows), None, None
