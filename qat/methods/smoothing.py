"""Evening out input channels, with the factors folded into a norm or an earlier matrix."""

from collections.abc import Mapping, Sequence
from typing import cast

from torch import Tensor, nn

from qat.layers import LayerSpec
from qat.methods.fisher import relative
from qat.pipeline.block_step import BlockStep
from qat.structure.folds import Fold
from qat.structure.trace import capturing_inputs


def smooth(
    folds: Sequence[Fold],
    step: BlockStep,
    specs: Mapping[nn.Module, LayerSpec],
    strength: tuple[float, float],
    balances: Mapping[nn.Module, Tensor],
) -> None:
    """Divide channel j by (its RMS / the RMS of its weights) ** `strength[0]`.

    At 0.5 that minimises the product of both magnitudes, to which the rounding noise of either is
    proportional. Where `balances` has a layer's `input_balance`, that stands for the two, and the
    exponent is `strength[1]`.
    """
    energy = _input_energy(step, [fold.readers[0].module for fold in folds])

    def factors(fold: Fold) -> Tensor:
        first = fold.readers[0].module
        squares = (reader.weight().float().square() for reader in fold.readers)
        weights = cast(Tensor, sum(s.sum(0) / s.sum().clamp(min=1e-30) for s in squares))
        inputs, usual = energy[first], strength[0]
        if first in balances and not fold.turns:  # those channels have turned since
            (inputs, weights), usual = step.sum(balances[first].to(inputs, copy=True)), strength[1]
        ratio = relative(fold.by_source(inputs)) / relative(fold.by_source(weights))
        even = all(wants_even(specs.get(reader.module, LayerSpec())) for reader in fold.readers)
        scale: Tensor = ratio ** (even * usual / 2)
        return scale / scale.log().mean().exp()

    for fold in (fold for fold in folds if fold.turns):
        step.edits += fold.scale(factors(fold))
    for fold, found in [(fold, factors(fold)) for fold in folds if not fold.turns]:
        step.edits += fold.scale(found)


def wants_even(spec: LayerSpec) -> bool:
    """Sparsity needs uneven channels, and a threshold needs them as they are."""
    return not spec.threshold and not (spec.sparsity and spec.input is None)


def _input_energy(step: BlockStep, layers: Sequence[nn.Module]) -> dict[nn.Module, Tensor]:
    energy: dict[nn.Module, Tensor] = {}

    def measure(layer: nn.Module, x: Tensor) -> None:
        energy[layer] = energy.get(layer, 0) + x.reshape(-1, x.shape[-1]).float().square().sum(0)

    with capturing_inputs(layers, measure):
        step.run_float()
    return {layer: step.sum(sums) for layer, sums in energy.items()}
