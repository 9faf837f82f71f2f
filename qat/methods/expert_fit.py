"""GPTQ for each expert of a mixture, on the tokens that are routed to it."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from qat.data.splits import strided
from qat.layers.experts import QExperts
from qat.methods.layer_fit import HessianAccumulator
from qat.pipeline.block_step import BlockStep
from qat.structure.matrices import Expert, Group
from qat.utils.devices import device_of

_TOKENS_A_COLUMN = 2  # an expert with fewer borrows from those of the whole layer
_BORROWED = 0.5  # what a borrowed token counts for, against the usual share in a routed one

Routes = list[tuple[Tensor, Tensor]]


@contextmanager
def routed(step: BlockStep, layers: Sequence[QExperts]) -> Iterator[dict[nn.Module, Routes]]:
    """Collects the tokens of each call, with each expert's share in them."""
    found: dict[nn.Module, Routes] = {layer: [] for layer in layers}

    def note(layer: QExperts, args: tuple[Tensor, ...], kwargs: dict[str, Tensor]) -> None:
        tokens, shares = layer.routing(*args, *kwargs.values())
        found[layer].append((step.keep(tokens), step.keep(shares)))

    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_pre_hook(note, with_kwargs=True))
        yield found


def fit_experts(step: BlockStep, layer: QExperts, exact: Sequence[Tensor]) -> Counter[str]:
    """`exact` holds the float model's tokens. Counts the experts, and those that saw few."""
    with routed(step, [layer]) as found:
        for given in step.quantized_inputs:
            step.run(given)
    if not (routes := found[layer]):
        return Counter()
    device = device_of(layer)
    shares = torch.cat([part.float().abs() for _, part in routes]).cpu()
    counts = step.sum((shares > 0).sum(0).to(device)).tolist()
    wanted = _TOKENS_A_COLUMN * max(layer.matrices("down_proj")[0].shape)
    usual, lengths = shares[shares > 0].mean().nan_to_num(1), [len(x) for x, _ in routes]
    for slot, count in enumerate(counts):
        weights, missing = shares[:, slot].clone(), (wanted - count) // step.processes.size
        others = (weights == 0).nonzero()[:, 0]
        weights[others[strided(len(others), max(missing, 0))]] = _BORROWED * usual
        chosen = weights.split(lengths)
        x, x_exact = (
            torch.cat(
                [t[w.to(t.device) > 0].to(device) for t, w in zip(tokens, chosen, strict=True)]
            )
            for tokens in ([tokens for tokens, _ in routes], exact)
        )
        _fit_expert(step, layer, slot, x, x_exact, (weights[weights > 0, None] / usual).to(device))
    few = sum(count < wanted for count in counts)
    return Counter({"experts": len(counts), "experts with few tokens": few})


def _fit_expert(
    step: BlockStep, layer: QExperts, slot: int, x: Tensor, exact: Tensor, weigh: Tensor
) -> None:
    """The second projection sees what the rounded first one gives."""
    up, down = (Expert(module=layer, name=name, slot=slot) for name in layer.weight_names())
    inner = layer.activate(F.linear(exact, up.weight(), up.bias))
    for matrix in (up, down):
        statistics = HessianAccumulator(Group((matrix,)))
        statistics.add(x, exact, weigh)
        statistics.solve(step)
        if matrix is up:
            x, exact = layer.activate(up.quantizer(x, up.weight(), up.bias, slot=slot)), inner
