"""Which layers need a wider format: a ranking, and the best plan within bits or bytes."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from glob import escape
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from qat.conversion.plan import Plan
from qat.conversion.prepare import plan_of
from qat.layers import LayerSpec
from qat.methods.sensitivity import linear_layers, measure_sensitivity
from qat.methods.solver import choose
from qat.methods.sparsity import candidate_ratios
from qat.qtypes import QType
from qat.qtypes.fitting import search_ranges
from qat.qtypes.ops import quantize
from qat.structure.families import fused_sets
from qat.structure.sites import Site, survey
from qat.utils.batches import Batch

_PROBE, _SAMPLED_ROWS = QType("int4g32"), 32
# What `initialise` leaves of the harm of rounding, beyond what searched scales save. A head is
# spared less than a block, whose successors make up for it, and an embedding not at all.
_LEFT_BY_GPTQ = {None: 0.2, "output head": 0.5, "embedding": 1.0}


class Choice(NamedTuple):
    """Layers that get one format, and the bytes that they take together in each."""

    names: tuple[str, ...]
    nbytes: dict[QType, int]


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


def estimate_costs(
    model: nn.Module, batches: Iterable[Batch], choices: Sequence[Choice], fitted: bool
) -> list[list[float]]:
    """The KL of each format of each choice, after `initialise` if the layers will be `fitted`.

    One format is measured. A layer's KL is proportional to the squared error of its weights, which
    gives those of all others, and keeps the noise of measuring out of their order.
    """
    probes = {name: [LayerSpec(_PROBE)] for choice in choices for name in choice.names}
    measured = measure_sensitivity(model, batches, probes, any_kind=True).costs
    sites, costs = {site.name: site for site in survey(model)}, []
    for choice in choices:
        total = np.zeros(len(choice.nbytes))
        for site in (sites[name] for name in choice.names):
            rows, left = _sampled_rows(site), _LEFT_BY_GPTQ[site.special] if fitted else 1
            errors = np.array([_error(rows, qtype, fitted) for qtype in choice.nbytes])
            total += left * float(measured[site.name]) * errors / _error(rows, _PROBE, False)
        costs.append(total.tolist())
    return costs


def plan_within(choices: Sequence[Choice], costs: Sequence[Sequence[float]], room: int) -> Plan:
    """The formats of least cost whose bytes fit into `room`."""
    count = max(len(choice.nbytes) for choice in choices)

    def table(rows: Iterable[Iterable[float]]) -> np.ndarray:
        return np.array([np.resize(list(row), count) for row in rows])  # short rows repeat

    shares = table(choice.nbytes.values() for choice in choices) / room
    chosen = zip(choices, choose(table(costs), [(shares, 1)]), strict=True)
    formats = {names: list(nbytes)[index % len(nbytes)] for (names, nbytes), index in chosen}
    return plan_of({name: qtype.desc for names, qtype in formats.items() for name in names})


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


def _sampled_rows(site: Site) -> list[Tensor]:
    assert site.target is not None
    layer = site.target.adopt(site.module)
    # A convolution's blocks run along its second axis too.
    firsts = (layer.matrices(name)[0].detach().movedim(1, -1) for name in layer.weight_names())
    return [rows[:: max(len(rows) // _SAMPLED_ROWS, 1)].flatten(0, -2).float() for rows in firsts]


def _error(matrices: Iterable[Tensor], qtype: QType, searched: bool) -> float:
    total = torch.finfo(torch.float32).tiny
    for rows in matrices:
        ranges = search_ranges(rows, qtype, None, rows.new_ones(())) if searched else None
        total += float((quantize(rows, qtype, block_ranges=ranges) - rows).square().sum())
    return total
