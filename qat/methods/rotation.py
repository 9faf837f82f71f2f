"""Turning each attention head's values, with the inverse folded into the output projection."""

from collections.abc import Mapping
from typing import cast

import torch
from torch import Tensor, nn

from qat.layers import LayerSpec
from qat.methods.smoothing import wants_even
from qat.sequential.runner import BlockStep
from qat.structure.folds import Fold
from qat.structure.trace import watching
from qat.utils.devices import full_precision


def rotate_values(fold: Fold, step: BlockStep, specs: Mapping[nn.Module, LayerSpec]) -> None:
    """By a Hadamard matrix, as in QuaRot; for a sparse float input, to the principal axes."""
    out = fold.readers[0]
    spec = specs.get(out.module, LayerSpec())
    if wants_even(spec):
        fold.turn(fold.hadamard())
    elif not spec.threshold:
        heads, width = cast(Tensor, fold.rows).shape
        moments = out.weight().new_zeros(heads, width, width, dtype=torch.float32)

        def add_moments(module: nn.Module, x: Tensor) -> bool:
            x = x.float().unflatten(-1, (heads, -1, width)).movedim(-3, 0).flatten(1, -2)
            with full_precision(x.device):
                moments.add_(x.mT @ x)
            return True

        for inputs in step.float_inputs:
            with watching([out.module], add_moments):
                step.run(inputs)
        fold.turn(torch.linalg.eigh(step.sum(moments).cpu().double())[1])
