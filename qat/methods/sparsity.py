"""Chooses each layer's activation sparsity for a target, and the thresholds that give it."""

from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from qat.conversion.calibration_files import check_names, read_ratios
from qat.conversion.modes import evaluating, in_float
from qat.layers import LayerSpec
from qat.methods.knapsack import at_least, choose
from qat.methods.sensitivity import linear_layers, measure_sensitivity
from qat.utils.batches import Batch, call, each_batch, unpadded_rows
from qat.utils.devices import device_of
from qat.utils.progress import progress

# The histogram has a bin for each magnitude that bf16 can hold: the top 16 bits of an fp32 value.
_BINS = 2**15


def calibrate_sparsity(
    model: nn.Module, batches: Iterable[Batch], target: float
) -> dict[str, float]:
    """Choose each linear layer's activation sparsity, for the least estimated KL.

    Args:
        model: A causal language model, which is measured in float and left as it is.
        batches: Calibration text, as `input_ids` tensors or dicts of model inputs.
        target: The least average ratio, weighted by multiply-adds. The head stays dense, and does
            not count.

    Returns:
        A ratio for each layer's name, to give as `calibration_dict`.

    Raises:
        ValueError: `target` is not in [0, 1), or there is no text.
    """
    ratios = candidate_ratios(target)
    candidates = [LayerSpec(sparsity=ratio) for ratio in ratios]
    sensitivity = measure_sensitivity(model, batches, candidates, by_token=True)
    if not target:
        return dict.fromkeys(sensitivity.costs, 0.0)
    sizes = list(sensitivity.sizes.values())
    shares = np.array(sizes) / sum(sizes)
    costs = torch.stack(list(sensitivity.costs.values())).numpy()
    chosen = choose(costs, [at_least(np.outer(shares, ratios), target)])
    return {name: ratios[index] for name, index in zip(sensitivity.costs, chosen, strict=True)}


def candidate_ratios(target: float, steps: int = 20) -> list[float]:
    """Return `steps` even ratios from 0, and `target` itself, in rising order."""
    if isinstance(target, bool) or not isinstance(target, int | float) or not 0 <= target < 1:
        raise ValueError(f"a sparsity target lies in [0, 1), not {target!r}")
    return sorted({float(target), *(step / steps for step in range(steps))})


@torch.no_grad()
def calibrate_thresholds(
    model: nn.Module, batches: Iterable[Batch], ratios: Mapping[str, float]
) -> dict[str, float]:
    """Find, for each layer, the magnitude below which its ratio of all inputs lies, as in TEAL.

    A threshold needs no selection at run time, but the count then varies from token to token.

    Args:
        model: A causal language model, which is measured in float and left as it is.
        batches: Calibration text, as `input_ids` tensors or dicts of model inputs.
        ratios: The share of inputs to drop, by layer name.

    Returns:
        A threshold for each of those names.

    Raises:
        ValueError: A name is unknown, or has a pattern such as 2:4 in place of a ratio.
    """
    layers = linear_layers(model)
    checked_ratios = read_ratios(ratios)
    check_names(checked_ratios, layers)
    for name, ratio in checked_ratios.items():
        if isinstance(ratio, str):
            raise ValueError(f"{name} has a pattern, which no threshold can give")
    histograms = {name: torch.zeros(_BINS, dtype=torch.long) for name in checked_ratios}

    def count(name: str, layer: nn.Module, args: tuple[Tensor, ...]) -> None:
        bins = args[0].detach().float().abs().flatten().view(torch.int32) >> 16
        histograms[name] += torch.bincount(bins, minlength=_BINS).cpu()

    with evaluating(model), in_float(model), ExitStack() as hooks:
        for name in histograms:
            hooks.enter_context(layers[name].register_forward_pre_hook(partial(count, name)))
        for batch in each_batch(progress(batches, "Thresholds"), device_of(model)):
            for row in unpadded_rows(batch):
                call(model, row)
    return {
        name: _quantile(histograms[name], float(ratio)) for name, ratio in checked_ratios.items()
    }


def _quantile(histogram: Tensor, ratio: float) -> float:
    """Return the lower edge of the bin below which the share of values is closest to `ratio`."""
    counts_below = histogram.cumsum(0) - histogram
    best_bin = (counts_below - ratio * histogram.sum()).abs().argmin()
    return float((best_bin.int() << 16).view(torch.float32))
