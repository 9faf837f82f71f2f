"""Turning each attention head's values, with the inverse folded into the output projection."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from qat.layers import LayerSpec
from qat.methods.smoothing import wants_even
from qat.qtypes.hadamard import rotate_channels
from qat.sequential.runner import BlockStep
from qat.structure.accessors import Block
from qat.structure.matrices import Matrix
from qat.structure.trace import watching


def rotate_values(block: Block, step: BlockStep, specs: Mapping[nn.Module, LayerSpec]) -> None:
    """By a Hadamard matrix, as in QuaRot; for a sparse float input, to the principal axes."""
    out = block.matrices()["attention_out"]
    _, _, kv_heads, head_dim = block.hidden_heads()
    spec = specs.get(out.module, LayerSpec())
    if wants_even(spec):
        axes = rotate_channels(torch.eye(head_dim, dtype=torch.float64), head_dim & -head_dim)
        _turn(block, out, axes.expand(kv_heads, -1, -1))
    elif not spec.threshold:
        shape = kv_heads, head_dim, head_dim
        moments = torch.zeros(shape, dtype=torch.float64, device=out.weight().device)

        def add_moments(module: nn.Module, x: Tensor) -> bool:
            x = x.double().unflatten(-1, (kv_heads, -1, head_dim)).movedim(-3, 0).flatten(1, -2)
            moments.add_(x.mT @ x)
            return True

        for batch, hidden in enumerate(step.float_inputs):
            with watching([out.module], add_moments):
                step.run(batch, hidden)
        _turn(block, out, torch.linalg.eigh(step.sum(moments).cpu())[1])


def _turn(block: Block, out: Matrix, axes: Tensor) -> None:
    """The columns of `axes`, an orthogonal matrix for each key-value head, become its channels."""
    (values, rows), weight = block.values(), out.weight()
    axes, (kv_heads, _, width) = axes.to(weight.device), axes.shape
    values.edit_rows(
        rows, lambda v: (axes.mT @ v.double().reshape(kv_heads, width, -1)).view(v.shape)
    )
    by_head = weight.double().unflatten(1, (kv_heads, -1, width))
    weight.copy_(torch.einsum("ogqd,gde->ogqe", by_head, axes).flatten(1))
