"""Spreads latent weights over their cells, so that small updates change codes.

A latent weight changes its code only when it crosses the edge of its cell, the interval that rounds
to that code. A float model's weights fill their cells evenly, so an update of a hundredth of a cell
moves a hundredth of the codes, and on average the rounded weights follow the update exactly. GPTQ
leaves its latent weights away from the edges, where the same update moves no code at all.
"""

from collections import defaultdict
from collections.abc import Iterator
from itertools import count, groupby

import torch
from torch import Tensor, nn

from qat.conversion.modes import check_merged
from qat.layers.base import QuantizedLayer
from qat.layers.experts import QExperts
from qat.methods.head_fit import rounds_alike
from qat.methods.rounding import grid_of
from qat.pipeline.placement import InPlace, Placement
from qat.qtypes.elements import Element, signed_levels
from qat.qtypes.hadamard import rotate_channels
from qat.qtypes.ops import quantize
from qat.qtypes.scales import Scales
from qat.structure.matrices import Expert, Matrix, matrix_of

# Weights whose code has changed are put back this many times, before their whole rows are.
_REPAIRS = 3


@torch.no_grad()
def spread_latents(model: nn.Module) -> None:
    """Give each latent weight that GPTQ has fitted a random place in its cell.

    Call this before a model that has been through `initialise` learns new data in a loop of your
    own. Without it, updates of the size that fine-tuning uses change no code. No code, scale or
    logit changes, and the result is the same in every process.

    Args:
        model: A prepared model without adapters. It is changed in place.

    Raises:
        ValueError: The model has adapters in training.
    """
    spread_placed_latents(model, InPlace())


@torch.no_grad()
def spread_placed_latents(model: nn.Module, placement: Placement) -> None:
    """Do as `spread_latents` does, with each layer loaded for its turn."""
    check_merged(model)
    seeds = count()
    fitted = list(_fitted_matrices(model))
    for layer, matrices in groupby(fitted, lambda matrix: matrix.module):
        with placement.loaded(layer, writable=True):
            for matrix in matrices:
                generator = torch.Generator(matrix.weight().device).manual_seed(next(seeds))
                _spread(matrix, generator)
            placement.commit(layer)


def _fitted_matrices(model: nn.Module) -> Iterator[Matrix]:
    """Yield each matrix whose latent values were fitted, and reach the output only as codes."""
    readers = defaultdict(list)
    for module in model.modules():
        for parameter in module.parameters(recurse=False):
            readers[parameter].append(module)
    for layer in model.modules():
        if not isinstance(layer, QuantizedLayer):
            continue
        for name, quantizer in layer.quantizers().items():
            qtype = quantizer.spec.weight
            is_fitted = quantizer.block_ranges is not None or "initialise" in quantizer.history
            if qtype is None or not is_fitted:
                continue
            if qtype.format.stochastic or quantizer.stored is not None:
                continue
            if not all(rounds_alike(layer, other) for other in readers[getattr(layer, name)]):
                continue
            if isinstance(layer, QExperts):
                for slot in range(len(layer.matrices(name))):
                    yield Expert(module=layer, name=name, slot=slot)
                continue
            matrix = matrix_of(layer)
            if matrix is not None:
                yield matrix


def _spread(matrix: Matrix, generator: torch.Generator) -> None:
    """Move each weight of `matrix` to a random place in its cell, unless that changes a code."""
    weight = matrix.weight()
    quantizer = matrix.quantizer
    qtype = quantizer.spec.weight
    rotation = quantizer.spec.rotation
    assert qtype is not None and qtype.format.element is not None
    slot = 0
    if isinstance(matrix, Expert):
        slot = matrix.slot
    latent, ranges = quantizer.latent(weight, slot)
    amax = quantizer.tensor_amax(latent, slot)

    def rounded(stored_values: Tensor) -> Tensor:
        blocked = matrix.blocked(rotate_channels(stored_values, rotation))
        return matrix.unblocked(quantize(blocked, qtype, whole_range=amax, block_ranges=ranges))

    def stored(values: Tensor) -> Tensor:
        return rotate_channels(values, rotation).to(weight.dtype)

    latent = latent.float()
    codes = rounded(weight)
    blocked = matrix.blocked(latent)
    grid = grid_of(blocked, qtype.format, amax, ranges)
    spread = matrix.unblocked(_anywhere_in_cells(blocked, grid, qtype.format.element, generator))
    del blocked, grid
    # A move may still change a code: through the weight's dtype, or where a block's scale follows
    # its values, as HiFloat's doublings do. Such weights go back, and in the end their whole rows.
    for _ in range(_REPAIRS):
        changed = rounded(stored(spread)) != codes
        if not changed.any():
            break
        spread = torch.where(changed, latent, spread)
    else:
        changed = rounded(stored(spread)) != codes
    weight.copy_(torch.where(changed.any(-1, keepdim=True), weight, stored(spread)))
    quantizer.cache.clear()


def _anywhere_in_cells(
    latent: Tensor, grid: Scales, element: Element, generator: torch.Generator
) -> Tensor:
    """Draw a value for each of `latent`, uniformly from those that round to the same level."""
    levels = signed_levels(element, latent.device)
    midpoints = (levels[:-1] + levels[1:]) / 2
    # The two outer cells reach as far beyond their levels as they reach inwards.
    lowest = 2 * levels[:1] - midpoints[:1]
    highest = 2 * levels[-1:] - midpoints[-1:]
    edges = torch.cat((lowest, midpoints, highest))

    zero: Tensor | float = 0.0
    if grid.zero is not None:
        zero = grid.zero
    scaled = (latent / grid.step).nan_to_num_(0).add_(zero)
    cell = torch.bucketize(scaled.contiguous(), midpoints, out_int32=True)
    drawn = scaled.uniform_(generator=generator).mul_(edges.diff()[cell]).add_(edges[cell])
    return drawn.sub_(zero).mul_(grid.step)
