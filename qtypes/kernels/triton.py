"""The Triton kernels, behind the same functions as the reference.

They have run in Triton's interpreter and been compiled for sm_80, sm_90 and sm_100, but have not
run on a GPU. So each variant is compared with the reference on a small tensor before its first use.
"""

import logging
import math
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from qat.qtypes import reference
from qat.qtypes.blocks import Layout, layout_of
from qat.qtypes.codes import Scaling, Stream
from qat.qtypes.kernels import trials, triton_launch
from qat.qtypes.kernels.operands import FLOATS
from qat.qtypes.scales import Measure
from qat.qtypes.table import FORMATS, Format

logger = logging.getLogger(__name__)

_LARGEST_BLOCK, _TRIAL = 2**15, 80
_trusted: dict[Hashable, bool] = {}


def covers(x: Tensor, fmt: Format, dim: int, dtype: torch.dtype) -> bool:
    layout = layout_of(x.shape, fmt, dim)
    small = layout.block_rows * layout.block_cols <= _LARGEST_BLOCK
    return fmt.element is not None and small and x.dtype in FLOATS and dtype in FLOATS


def launch(x: Tensor, fmt: Format, dim: int, *rest: Any) -> Tensor:
    """`quantize` with no fallback."""
    if not covers(x, fmt, dim, rest[-1]):
        raise ValueError("the Triton kernel does not cover this format, dtype or length of row")
    return triton_launch.quantize(x, fmt, dim, *rest)


def quantize(x: Tensor, fmt: Format, dim: int, *rest: Any) -> Tensor:
    last, (rotate, dtype) = x.ndim == 0 or math.prod(x.shape[dim % x.ndim + 1 :]) == 1, rest[-2:]

    def trial() -> trials.Arguments:
        return trials.for_quantize(trials.values(_TRIAL, x.dtype), fmt, -last, rotate, dtype)

    variant = covers(x, fmt, dim, dtype) and (fmt, x.dtype, dtype, last, rotate)
    return _chosen("quantize", x, variant, trial)(x, fmt, dim, *rest)


def tensor_range(x: Tensor, fmt: Format, dim: int = -1, rotate: bool = False) -> Tensor:
    def trial() -> trials.Arguments:
        return trials.values(_TRIAL, x.dtype), fmt, -1, rotate

    return _chosen("tensor_range", x, _is_largest(x, fmt) and (x.dtype, rotate), trial)(
        x, fmt, dim, rotate
    )


def matrix_ranges(stack: Tensor, fmt: Format) -> Tensor:
    def trial() -> trials.Arguments:
        return trials.values(_TRIAL, stack.dtype).view(4, -1, _TRIAL), fmt

    return _chosen("matrix_ranges", stack, _is_largest(stack, fmt) and stack.dtype, trial)(
        stack, fmt
    )


def keep_mask(x: Tensor, drop: int) -> Tensor:
    plain = x.dtype in FLOATS and x.numel() and 0 < drop < x.shape[-1] <= _LARGEST_BLOCK
    return _chosen("keep_mask", x, plain and x.dtype, lambda: (trials.values(_TRIAL, x.dtype), 30))(
        x, drop
    )


def unpack(codes: Stream, scaling: Scaling, layout: Layout, dtype: torch.dtype) -> Tensor:
    def trial() -> trials.Arguments:
        """This very tensor, since its format is not known here."""
        return trials.moved((codes, scaling, layout, dtype), torch.device("cpu"))

    kinds = tuple(s and (s.data.dtype, s.bits, s.per_block) for s in (codes, *scaling.slots()))
    variant = dtype in FLOATS and (kinds, layout[3:], dtype)
    return _chosen("unpack", codes.data, variant, trial)(codes, scaling, layout, dtype)


def best_factors(blocks: Tensor, importance: Tensor, fmt: Format, *rest: Tensor | None) -> Tensor:
    def trial() -> trials.Arguments:
        return trials.for_best_factors(trials.values(_TRIAL), fmt)

    variant = blocks.shape[1] <= _LARGEST_BLOCK and fmt
    return _chosen("best_factors", blocks, variant, trial)(blocks, importance, fmt, *rest)


def round_panel(
    wanted: Tensor,
    rounded: Tensor,
    pulls: Tensor,
    step: Tensor,
    zero: Tensor | None,
    levels: Tensor,
) -> None:
    def trial() -> trials.Arguments:
        return trials.for_round_panel(
            trials.values(128), FORMATS["int4"], len(wanted), zero is not None
        )

    run = _chosen("round_panel", wanted, (len(wanted), zero is None), trial)
    run(wanted, rounded, pulls, step, zero, levels)


def _is_largest(x: Tensor, fmt: Format) -> bool:
    return fmt.rule.measure(fmt) is Measure.LARGEST and x.dtype in FLOATS and x.numel() > 0


def _chosen(
    name: str, x: Tensor, variant: Hashable, trial: Callable[[], trials.Arguments]
) -> Callable[..., Tensor]:
    """The kernel, if there is such a `variant` of it and that has passed its trial."""
    kernel, key = getattr(triton_launch, name), (name, x.device, variant)
    if variant and key not in _trusted:
        problem = trials.problem(kernel, name, trial(), x.device)
        if problem is not None:
            logger.warning(
                "Triton's %s failed its check, so the reference runs instead: %s", name, problem
            )
        _trusted[key] = problem is None
    chosen: Callable[..., Tensor] = (
        kernel if variant and _trusted[key] else getattr(reference, name)
    )
    return chosen
