"""The operators behind the search for scales and behind GPTQ's rounding. Each is one kernel."""

from dataclasses import replace

import torch
from torch import Tensor

from qat.qtypes.backends import backend_for
from qat.qtypes.blocks import layout_of
from qat.qtypes.descriptor import QType, parse
from qat.qtypes.elements import constant
from qat.qtypes.table import Format

PANEL = 128
"""The most columns that `round_panel` takes."""

_library = torch.library.Library("qat", "FRAGMENT")
_library.define(
    "best_factors(Tensor blocks, Tensor importance, str desc, Tensor? tensor_amax, Tensor ranges,"
    " Tensor factors) -> Tensor"
)
_library.define(
    "round_panel(Tensor(a!) targets, Tensor(b!) rounded, Tensor feedback, Tensor step,"
    " Tensor? zero, Tensor levels) -> ()"
)


def search_ranges(
    weight: Tensor, qtype: QType, tensor_amax: Tensor | None, importance: Tensor
) -> Tensor:
    """Find, for each block of `weight`, the range that gives the least weighted squared error.

    The candidates are the block's measured range times each of the rule's `search_factors`.

    Args:
        weight: The tensor to be quantized, with blocks along its last axis.
        qtype: Its format.
        tensor_amax: The range behind the tensor scale, if the format has one.
        importance: The weight of each value's squared error. It broadcasts to `weight`.

    Returns:
        The ranges, in the shape [*layout.counts, range width] that `block_ranges` takes.
    """
    layout = layout_of(weight.shape, qtype.format, -1)
    fmt = search_format(qtype.format)
    block_size = layout.block_size
    if qtype.format.inner is not None:
        block_size = fmt.block[1]

    def as_blocks(x: Tensor) -> Tensor:
        return layout.split(x.float().expand(weight.shape)).reshape(-1, block_size).contiguous()

    blocks = as_blocks(weight)
    importance = as_blocks(importance)
    ranges = fmt.rule.ranges(blocks, fmt)
    factors = constant(tuple(fmt.rule.search_factors(fmt)), weight.device)
    best: Tensor = torch.ops.qat.best_factors(
        blocks, importance, qtype.desc, tensor_amax, ranges, factors
    )
    return (ranges * best).view(*layout.counts, -1)


def round_panel(
    targets: Tensor,
    rounded: Tensor,
    feedback: Tensor,
    step: Tensor,
    zero: Tensor | None,
    levels: Tensor,
) -> None:
    """Run GPTQ's inner loop over up to `PANEL` columns, in place.

    `reference.round_panel` describes the arguments. All must be fp32, and each matrix
    contiguous. In a batch, the four arguments of one shape must have the same strides.
    """
    torch.ops.qat.round_panel(targets, rounded, feedback, step, zero, levels)


def search_format(fmt: Format) -> Format:
    """Return the format in which the search for the scales of `fmt` measures its errors.

    It rounds to nearest and has one level: in a two-level format, each sub-block is searched alone.
    """
    if fmt.inner is not None:
        return fmt.inner
    return replace(fmt, stochastic=False)


def _best_factors(
    blocks: Tensor,
    importance: Tensor,
    desc: str,
    tensor_amax: Tensor | None,
    ranges: Tensor,
    factors: Tensor,
) -> Tensor:
    backend = backend_for(blocks.device.type, None)
    _, fmt = parse(desc)
    best: Tensor = backend.best_factors(
        blocks, importance, search_format(fmt), tensor_amax, ranges, factors
    )
    return best


def _round_panel(targets: Tensor, *other_arguments: Tensor | None) -> None:
    backend_for(targets.device.type, None).round_panel(targets, *other_arguments)


_library.impl("best_factors", _best_factors, "CompositeExplicitAutograd")
_library.impl("round_panel", _round_panel, "CompositeExplicitAutograd")
