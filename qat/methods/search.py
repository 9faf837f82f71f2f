"""Finds the layers that need a wider format: as a ranking, or as a plan within bits or bytes."""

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
from qat.methods.knapsack import Limit, at_least, choose
from qat.methods.sensitivity import linear_layers, measure_sensitivity
from qat.methods.sparsity import candidate_ratios
from qat.qtypes import QType
from qat.qtypes.fitting import search_ranges
from qat.qtypes.ops import quantize
from qat.structure.families import fused_sets
from qat.structure.sites import Site, survey
from qat.utils.batches import Batch

# `estimate_costs` measures the KL of this format, and compares others with it on this many rows.
_PROBE = QType("int4g32")
_SAMPLED_ROWS = 32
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
    if in_Q is None:
        in_Q = w_Q
    sensitivity = measure_sensitivity(model, batches, [LayerSpec(w_Q, in_Q)])
    ranking = [(name, float(cost)) for name, cost in sensitivity.costs.items()]
    return sorted(ranking, key=lambda entry: entry[1])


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
    options = checked_candidates(candidates, bits)
    if sparsity:
        ratios = candidate_ratios(sparsity, steps=10)
        options = [replace(spec, sparsity=ratio) for spec in options for ratio in ratios]
    sensitivity = measure_sensitivity(model, batches, options)

    groups = _groups_with_one_spec(model)
    costs = []
    sizes = []
    for group in groups:
        costs.append(np.sum([sensitivity.costs[name].numpy() for name in group], 0))
        sizes.append(sum(sensitivity.sizes[name] for name in group))
    shares = np.array(sizes) / sum(sensitivity.sizes.values())
    limits: list[Limit] = [(np.outer(shares, [_bits(spec) for spec in options]), bits)]
    if sparsity:
        option_ratios = [float(spec.sparsity) for spec in options]
        limits.append(at_least(np.outer(shares, option_ratios), sparsity))

    rules = []
    for group, index in zip(groups, choose(costs, limits), strict=True):
        rules += [(f"^{escape(name)}", options[index]) for name in group]
    return Plan(rules)


def estimate_costs(
    model: nn.Module, batches: Iterable[Batch], choices: Sequence[Choice], fitted: bool
) -> list[list[float]]:
    """Return the KL of each format of each choice. With `fitted`, it is that after `initialise`.

    One format is measured. A layer's KL is proportional to the squared error of its weights, which
    gives the KL of all other formats, and keeps the noise of measuring out of their order.
    """
    probes = {name: [LayerSpec(_PROBE)] for choice in choices for name in choice.names}
    probe_costs = measure_sensitivity(model, batches, probes, any_kind=True).costs
    sites = {site.name: site for site in survey(model)}
    costs = []
    for choice in choices:
        total = np.zeros(len(choice.nbytes))
        for name in choice.names:
            rows = _sampled_rows(sites[name])
            errors = np.array([_squared_error(rows, qtype, fitted) for qtype in choice.nbytes])
            probe_cost = float(probe_costs[name])
            if fitted:
                probe_cost *= _LEFT_BY_GPTQ[sites[name].special]
            total += probe_cost * errors / _squared_error(rows, _PROBE, search_scales=False)
        costs.append(total.tolist())
    return costs


def plan_within(choices: Sequence[Choice], costs: Sequence[Sequence[float]], room: int) -> Plan:
    """Return the plan of least cost whose weights take at most `room` bytes."""
    most_formats = max(len(choice.nbytes) for choice in choices)

    def table(rows: Iterable[Iterable[float]]) -> np.ndarray:
        """Fill the row of a choice with fewer formats by repeating it."""
        return np.array([np.resize(list(row), most_formats) for row in rows])

    shares = table(choice.nbytes.values() for choice in choices) / room
    descs = {}
    for choice, index in zip(choices, choose(table(costs), [(shares, 1)]), strict=True):
        qtypes = list(choice.nbytes)
        for name in choice.names:
            descs[name] = qtypes[index % len(qtypes)].desc
    return plan_of(descs)


def checked_candidates(
    candidates: Sequence[LayerSpec | QType | str], bits: float
) -> list[LayerSpec]:
    """Return the candidates of `search_plan` as specs, or raise if it cannot search among them."""
    if isinstance(candidates, str) or not candidates:
        raise ValueError("candidates must be a list of formats, such as ['int3g64', 'int8']")
    specs = []
    for candidate in candidates:
        if not isinstance(candidate, LayerSpec):
            candidate = LayerSpec(candidate)
        specs.append(candidate)
    if any(spec.rotation for spec in specs):
        raise ValueError("the search cannot estimate a rotation; add it to the plan afterwards")
    smallest = min(specs, key=_bits)
    if not bits >= _bits(smallest):
        raise ValueError(
            f"a budget of {bits} bits cannot be met: the smallest candidate, {smallest.weight}, "
            f"takes {_bits(smallest)}"
        )
    return specs


def _groups_with_one_spec(model: nn.Module) -> list[tuple[str, ...]]:
    """Return the names of the linear layers, with those that servers join in one tuple."""
    layers = linear_layers(model)
    group_of: dict[str, tuple[str, ...]] = {name: (name,) for name in layers}
    for names in fused_sets(model):
        if all(name in layers for name in names):
            group_of.update(dict.fromkeys(names, names))
    return list(dict.fromkeys(group_of.values()))


def _bits(spec: LayerSpec) -> float:
    """Return the bits of an exported weight. A layer that stays in float ships in 16."""
    if spec.weight is None:
        return 16.0
    return spec.weight.bits


def _sampled_rows(site: Site) -> list[Tensor]:
    """Return evenly spaced rows of each of a layer's weights. The first expert stands for all."""
    assert site.target is not None
    layer = site.target.adopt(site.module)
    samples = []
    for name in layer.weight_names():
        # A convolution's blocks run along its second axis, as a matrix's do.
        rows = layer.matrices(name)[0].detach().movedim(1, -1)
        stride = max(len(rows) // _SAMPLED_ROWS, 1)
        samples.append(rows[::stride].flatten(0, -2).float())
    return samples


def _squared_error(matrices: Iterable[Tensor], qtype: QType, search_scales: bool) -> float:
    """Return the summed squared error of rounding `matrices`. It is never 0, so it can divide."""
    total = torch.finfo(torch.float32).tiny
    for rows in matrices:
        ranges = None
        if search_scales:
            ranges = search_ranges(rows, qtype, None, rows.new_ones(()))
        total += float((quantize(rows, qtype, block_ranges=ranges) - rows).square().sum())
    return total
