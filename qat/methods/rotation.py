"""Rotates each attention head's values, and folds the inverse into the output projection."""

from collections.abc import Mapping
from typing import cast

import torch
from torch import Tensor, nn

from qat.layers import LayerSpec
from qat.methods.smoothing import wants_even_channels
from qat.pipeline.block_step import BlockStep
from qat.structure.folds import Fold
from qat.structure.trace import capturing_inputs
from qat.utils.devices import full_precision

# This share of the mean energy is added to each direction. It bounds the stretch of an unused one.
_DAMPING = 0.02


def rotate_values(
    fold: Fold, step: BlockStep, specs: Mapping[nn.Module, LayerSpec], strength: float
) -> None:
    """Change the axes of the values to suit what the output projection does to its input.

    If it leaves them in float, they are rotated by a Hadamard matrix, as in QuaRot. If it quantizes
    them, they are smoothed in every direction with `strength`, and then rotated at random. If it
    only makes them sparse, they are rotated to their principal axes.
    """
    projection = fold.readers[0]
    spec = specs.get(projection.module, LayerSpec())
    if spec.threshold:
        return
    if not wants_even_channels(spec):
        _, axes = torch.linalg.eigh(_value_moments(fold, step))
    elif spec.input is None:
        axes = fold.hadamard()
    else:
        value_moments = _value_moments(fold, step)
        weight_moments = _moments_by_head(fold, projection.weight()).cpu().double()
        smoothing = _smoothing_matrices(value_moments, weight_moments, strength)
        # A Hadamard matrix would be undone by the one that `rotation` applies at run time.
        axes = smoothing @ _random_rotation(value_moments.shape[-1])
    step.edits += fold.rotate(axes)


def _smoothing_matrices(value_moments: Tensor, weight_moments: Tensor, strength: float) -> Tensor:
    """Return a matrix T for each head, which smooths in place of a factor for each channel.

    Rounding's noise follows the energy of x T, and its harm that of W T⁻ᵀ. Given the second moments
    A of x and B of W, their product is least where T² A T² = B, which a strength of 0.5 gives.
    """
    values = _damped(value_moments)
    weights = _damped(weight_moments)
    root = _matrix_power(values, 0.5)
    inverse_root = _matrix_power(values, -0.5)
    best_square = inverse_root @ _matrix_power(root @ weights @ root, 0.5) @ inverse_root
    return _matrix_power(best_square, strength)


def _random_rotation(size: int) -> Tensor:
    """Return an orthogonal matrix in fp64, which is the same in every call."""
    noise = torch.randn(size, size, generator=torch.Generator().manual_seed(0))
    return cast(Tensor, torch.linalg.qr(noise.double()).Q)


def _damped(moments: Tensor) -> Tensor:
    mean = moments.diagonal(dim1=-2, dim2=-1).mean(-1)[:, None, None]
    return (moments / mean).nan_to_num(0, 0, 0) + _DAMPING * torch.eye(moments.shape[-1])


def _matrix_power(matrices: Tensor, exponent: float) -> Tensor:
    """Return a real power of each of these symmetric, positive definite matrices."""
    eigenvalues, axes = torch.linalg.eigh(matrices)
    return cast(Tensor, (axes * eigenvalues[:, None] ** exponent) @ axes.mT)


def _value_moments(fold: Fold, step: BlockStep) -> Tensor:
    """Return the second moments of what each head gives the output projection, in fp64 on a CPU."""
    projection = fold.readers[0]
    total = _moments_by_head(fold, projection.weight()[:0])  # No rows give zeros of that shape.

    def add(module: nn.Module, x: Tensor) -> bool:
        total.add_(_moments_by_head(fold, x))
        return True

    for block_call in step.float_inputs:
        with capturing_inputs([projection.module], add):
            step.run(block_call)
    return step.sum(total).cpu().double()


def _moments_by_head(fold: Fold, x: Tensor) -> Tensor:
    """Return XᵀX for each head of values, summed over the heads of queries that share it."""
    heads, width = cast(Tensor, fold.rows).shape
    x = x.float().unflatten(-1, (heads, -1, width)).movedim(-3, 0).flatten(1, -2)
    with full_precision(x.device):
        return x.mT @ x
