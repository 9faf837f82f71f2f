"""Smoothing: evens out input channels, and folds the factors into a norm or an earlier matrix.

Channel j of an input is divided by (its RMS / the RMS of its weights) ** strength. A strength of
0.5 minimises the product of both magnitudes, to which the rounding noise of either is proportional.
Where the Fisher information is known, the two sums of `input_balance` stand for the two magnitudes.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from torch import Tensor, nn

from qat.layers import LayerSpec
from qat.methods.fisher import relative_to_median
from qat.pipeline.block_step import BlockStep
from qat.structure.folds import Fold
from qat.structure.trace import capturing_inputs


class Strengths(NamedTuple):
    """The exponent of smoothing, for each of the two things that it may go by."""

    by_magnitude: float
    by_fisher: float


def smooth(
    folds: Sequence[Fold],
    step: BlockStep,
    specs: Mapping[nn.Module, LayerSpec],
    strengths: Strengths,
    balances: Mapping[nn.Module, Tensor],
) -> None:
    """Smooth the input of each fold. This also computes the block's float outputs.

    Args:
        folds: Where the block's inputs can be scaled.
        step: The block, whose quantizers are off.
        specs: What its converted layers quantize otherwise.
        strengths: The exponents.
        balances: The `input_balance` of some layers, from this process's batches.
    """
    energies = _input_energies(step, [fold.readers[0].module for fold in folds])

    def factors_for(fold: Fold) -> Tensor:
        layer = fold.readers[0].module
        input_energy = energies[layer]
        # A balance was measured before any rotation, and says nothing of the rotated channels.
        if layer in balances and not fold.can_rotate:
            input_energy, importance = step.sum(balances[layer].to(input_energy, copy=True))
            strength = strengths.by_fisher
        else:
            importance = _column_energy(fold)
            strength = strengths.by_magnitude
        reader_specs = [specs.get(reader.module, LayerSpec()) for reader in fold.readers]
        if not all(wants_even_channels(spec) for spec in reader_specs):
            strength = 0.0
        return smoothing_factors(
            fold.mean_by_source(input_energy), fold.mean_by_source(importance), strength
        )

    for fold in folds:
        if fold.can_rotate:
            step.edits += fold.scale(factors_for(fold))
    # One fold's source is another's reader, so these factors are all found before any is applied.
    other_folds = [fold for fold in folds if not fold.can_rotate]
    other_factors = [factors_for(fold) for fold in other_folds]
    for fold, factors in zip(other_folds, other_factors, strict=True):
        step.edits += fold.scale(factors)


def smoothing_factors(input_energy: Tensor, importance: Tensor, strength: float) -> Tensor:
    """Return the divisor of each input channel. Their geometric mean is 1."""
    ratios = relative_to_median(input_energy) / relative_to_median(importance)
    factors: Tensor = ratios ** (strength / 2)
    return factors / factors.log().mean().exp()


def wants_even_channels(spec: LayerSpec) -> bool:
    """Return whether a layer's input should be smoothed.

    A threshold needs the channels as they are, and sparsity alone gains from uneven ones.
    """
    if spec.threshold:
        return False
    return spec.input is not None or not spec.sparsity


def _input_energies(step: BlockStep, layers: Sequence[nn.Module]) -> dict[nn.Module, Tensor]:
    """Run the float block, and return each layer's sum of squared inputs, by channel."""
    energies: dict[nn.Module, Tensor] = {}

    def add(layer: nn.Module, x: Tensor) -> None:
        energy = x.reshape(-1, x.shape[-1]).float().square().sum(0)
        energies[layer] = energies.get(layer, 0) + energy

    with capturing_inputs(layers, add):
        step.run_float()
    return {layer: step.sum(energy) for layer, energy in energies.items()}


def _column_energy(fold: Fold) -> Tensor:
    """Return each column's share of a reader's squared weights, summed over the readers."""
    shares = []
    for reader in fold.readers:
        squares = reader.weight().float().square()
        shares.append(squares.sum(0) / squares.sum().clamp(min=1e-30))
    return sum(shares[1:], start=shares[0])
