"""The operators behind searched scales and compensated rounding. Each is one kernel."""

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
    "best_factors(Tensor blocks, Tensor importance, str desc, Tensor? whole, Tensor ranges,"
    " Tensor factors) -> Tensor"
)
_library.define(
    "round_panel(Tensor(a!) wanted, Tensor(b!) rounded, Tensor pulls, Tensor step, Tensor? zero,"
    " Tensor levels) -> ()"
)


def search_ranges(weight: Tensor, qtype: QType, whole: Tensor | None, importance: Tensor) -> Tensor:
    """For each block, the range whose rounding has the least error under `importance`."""
    layout, fmt = layout_of(weight.shape, qtype.format, -1), searched(qtype.format)
    size = fmt.block[1] if qtype.format.inner else layout.block_rows * layout.block_cols
    blocks, importance = (
        layout.split(x.float().expand(weight.shape)).reshape(-1, size).contiguous()
        for x in (weight, importance)
    )
    ranges = fmt.rule.ranges(blocks, fmt)
    factors = constant(tuple(fmt.rule.search_factors(fmt)), weight.device)
    best: Tensor = torch.ops.qat.best_factors(
        blocks, importance, qtype.desc, whole, ranges, factors
    )
    return (ranges * best).view(*layout.counts, -1)


def round_panel(
    wanted: Tensor,
    rounded: Tensor,
    pulls: Tensor,
    step: Tensor,
    zero: Tensor | None,
    levels: Tensor,
) -> None:
    """As the reference's. All are fp32, and contiguous."""
    torch.ops.qat.round_panel(wanted, rounded, pulls, step, zero, levels)


def searched(fmt: Format) -> Format:
    """In a format of two levels, each small block is searched alone."""
    return fmt.inner or replace(fmt, stochastic=False)


def _best_factors(blocks: Tensor, importance: Tensor, desc: str, *rest: Tensor | None) -> Tensor:
    kernels = backend_for(blocks.device.type, None)
    result: Tensor = kernels.best_factors(blocks, importance, searched(parse(desc)[1]), *rest)
    return result


def _round_panel(wanted: Tensor, *rest: Tensor | None) -> None:
    backend_for(wanted.device.type, None).round_panel(wanted, *rest)


_library.impl("best_factors", _best_factors, "CompositeExplicitAutograd")
_library.impl("round_panel", _round_panel, "CompositeExplicitAutograd")
