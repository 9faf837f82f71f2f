"""Which layers need a wider format: a ranking, and the best plan within a budget of bits."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from glob import escape

import numpy as np
from torch import nn

from qat.conversion.plan import Plan
from qat.layers import LayerSpec
from qat.methods.sensitivity import linear_layers, measure_sensitivity
from qat.methods.solver import choose
from qat.methods.sparsity import candidate_ratios
from qat.qtypes import QType
from qat.structure.families import fused_sets
from qat.utils.batches import Batch


def calibrate_mixfp(
    model: nn.Module, batches: Iterable[Batch], w_Q: QType | str, in_Q: QType | str | None = None
) -> list[tuple[str, float]]:
    """Rank the linear layers of the blocks by their sensitivity to a format.

    Args:
        model: A causal language model, which is measured in float and left as it is.
        batches: Calibration text, as `input_ids` tensors or dicts of model inputs.
        w_Q: The weights' format.
        in_Q: The inputs' format; by default the weights'.

    Returns:
        (name, estimated KL from quantizing that layer alone), least sensitive first.

    Raises:
        ValueError: A format is unknown, there is no text, or activations are not finite.
    """
    sensitivity = measure_sensitivity(
        model, batches, [LayerSpec(w_Q, w_Q if in_Q is None else in_Q)]
    )
    return sorted(
        ((name, float(cost)) for name, cost in sensitivity.costs.items()), key=lambda e: e[1]
    )


def search_plan(
    model: nn.Module,
    batches: Iterable[Batch],
    candidates: Sequence[LayerSpec | QType | str],
    bits: float,
    *,
    sparsity: float = 0.0,
) -> Plan:
    """Find the mix of formats with the least estimated KL within a budget of bits.

    Args:
        model: A causal language model, which is measured in float and left as it is.
        batches: Calibration text, as `input_ids` tensors or dicts of model inputs.
        candidates: Each a `LayerSpec`, or a format for weights alone.
        bits: The most that a weight may take on average, scales included.
        sparsity: If given, ratios that reach this average are chosen too.

    Returns:
        A plan that names each layer. Those that servers join get one spec.

    Raises:
        ValueError: No candidate meets the budget, one has a rotation, or there is no text.
    """
    specs = checked_candidates(candidates, bits)
    ratios = candidate_ratios(sparsity, steps=10) if sparsity else [0.0]
    options = [
        replace(spec, sparsity=ratio) if sparsity else spec for spec in specs for ratio in ratios
    ]
    sensitivity = measure_sensitivity(model, batches, options)

    layers = linear_layers(model)
    together = {
        n: names for names in fused_sets(model) if layers.keys() >= set(names) for n in names
    }
    groups = list(dict.fromkeys(together.get(name, (name,)) for name in layers))
    costs = [np.sum([sensitivity.costs[name].numpy() for name in group], 0) for group in groups]
    shares = np.array([sum(sensitivity.sizes[n] for n in group) for group in groups]) / sum(
        sensitivity.sizes.values()
    )
    limits = [(np.outer(shares, [_bits(spec) for spec in options]), bits)]
    if sparsity:
        limits.append((-np.outer(shares, [float(spec.sparsity) for spec in options]), -sparsity))
    chosen = zip(groups, choose(costs, limits), strict=True)
    return Plan((f"^{escape(name)}", options[index]) for group, index in chosen for name in group)


def checked_candidates(
    candidates: Sequence[LayerSpec | QType | str], bits: float
) -> list[LayerSpec]:
    if isinstance(candidates, str) or not candidates:
        raise ValueError("candidates must be a list of formats, such as ['int3g64', 'int8']")
    specs = [c if isinstance(c, LayerSpec) else LayerSpec(c) for c in candidates]
    if any(spec.rotation for spec in specs):
        raise ValueError("the search cannot estimate a rotation; add it to the plan afterwards")
    smallest = min(specs, key=_bits)
    if not bits >= _bits(smallest):
        raise ValueError(
            f"a budget of {bits} bits cannot be met: the smallest candidate, {smallest.weight}, "
            f"takes {_bits(smallest)}"
        )
    return specs


def _bits(spec: LayerSpec) -> float:
    """A layer that stays in float ships in 16 bits."""
    return 16.0 if spec.weight is None else spec.weight.bits
