"""Turning each attention head's values, with the inverse folded into the output projection."""

from collections.abc import Mapping
from typing import cast

import torch
from torch import Tensor, nn

from qat.layers import LayerSpec
from qat.methods.smoothing import wants_even
from qat.pipeline.block_step import BlockStep
from qat.structure.folds import Fold
from qat.structure.trace import capturing_inputs
from qat.utils.devices import full_precision

_DAMPING = 0.02  # of the mean energy; it bounds the stretch of a direction that nothing uses


def rotate_values(
    fold: Fold, step: BlockStep, specs: Mapping[nn.Module, LayerSpec], strength: float
) -> None:
    """By a Hadamard matrix, as in QuaRot. Values that will be rounded are smoothed in every
    direction with that `strength`, and sparse float ones turn to their principal axes."""
    out = fold.readers[0]
    spec = specs.get(out.module, LayerSpec())
    if spec.threshold:
        return
    if not wants_even(spec):
        step.edits += fold.turn(torch.linalg.eigh(_moments(fold, step))[1])
    elif spec.input is None:
        step.edits += fold.turn(fold.hadamard())
    else:
        values, weights = _moments(fold, step), _gram(fold, out.weight()).cpu().double()
        # A Hadamard matrix would be undone by the one that `rotation` applies at run time.
        noise = torch.randn(values.shape[1:], generator=torch.Generator().manual_seed(0))
        step.edits += fold.turn(
            _balancing(values, weights, strength) @ torch.linalg.qr(noise.double())[0]
        )


def _balancing(values: Tensor, weights: Tensor, strength: float) -> Tensor:
    """Smoothing with a whole matrix T in place of a factor for each channel.

    Rounding's noise follows the energy of x T, and its harm that of W T⁻ᵀ. Given the second moments
    H and G of the two, their product is least where T² H T² = G: at a strength of 0.5.
    """
    values, weights = _damped(values), _damped(weights)
    root, inverse = _power(values, 0.5), _power(values, -0.5)
    return _power(inverse @ _power(root @ weights @ root, 0.5) @ inverse, strength)


def _damped(moments: Tensor) -> Tensor:
    mean = moments.diagonal(dim1=-2, dim2=-1).mean(-1)[:, None, None]
    return (moments / mean).nan_to_num(0, 0, 0) + _DAMPING * torch.eye(moments.shape[-1])


def _power(matrices: Tensor, exponent: float) -> Tensor:
    values, axes = torch.linalg.eigh(matrices)
    return cast(Tensor, axes * values[:, None] ** exponent @ axes.mT)


def _moments(fold: Fold, step: BlockStep) -> Tensor:
    """Of what each head gives the output projection, on the CPU and in fp64."""
    out = fold.readers[0]
    total = _gram(fold, out.weight()[:0])

    def add(module: nn.Module, x: Tensor) -> bool:
        total.add_(_gram(fold, x))
        return True

    for inputs in step.float_inputs:
        with capturing_inputs([out.module], add):
            step.run(inputs)
    return step.sum(total).cpu().double()


def _gram(fold: Fold, x: Tensor) -> Tensor:
    """XᵀX for each head of values, summed over the heads of queries that share it."""
    heads, width = cast(Tensor, fold.rows).shape
    x = x.float().unflatten(-1, (heads, -1, width)).movedim(-3, 0).flatten(1, -2)
    with full_precision(x.device):
        return x.mT @ x
