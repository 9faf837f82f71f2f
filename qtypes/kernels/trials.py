"""Seeded test cases, on which each function of a backend must give the reference's bits.

Each `for_NAME` builds the arguments of the backend's function NAME on the CPU, and `problem` makes
the comparison. The Triton backend's self-check, `qat info --check` and the tests all use them.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only  # its public twin needs another package

from qat.qtypes import reference
from qat.qtypes.blocks import Adaptation, Layout, layout_of, layout_of_runs
from qat.qtypes.codes import Stream, code_values, pack_bits, to_codes
from qat.qtypes.elements import Element, constant, signed_levels
from qat.qtypes.fitting import search_format
from qat.qtypes.table import Format

Arguments = tuple[Any, ...]
_CPU = torch.device("cpu")
_RANK = 16  # Triton compiles a variant for multiples of 16, which the usual ranks are


def values(size: int, dtype: torch.dtype = torch.float32, seed: int = 0) -> Tensor:
    """Return a random square matrix whose first row is zero and whose others differ in scale."""
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(size, size, generator=generator, device="cpu", dtype=torch.float32)
    x[0] = 0
    row_scales = torch.logspace(-3, 3, size, device="cpu", dtype=torch.float32)
    return (x * row_scales[:, None]).to(dtype)


def awkward_values(shape: tuple[int, int], dtype: torch.dtype, fmt: Format) -> Tensor:
    """Return a matrix of at least 8 rows with ties, subnormals and values near the dtype's limit.

    Under a tensor scale the last are left out, since all other values would round to 0.
    """
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(shape, generator=generator, device="cpu", dtype=torch.float32)
    x[: len(x) // 2] *= 0.01
    x[0] = 0
    x[2] = whole_numbers(shape, torch.float32)[2] * 0.75
    x[3] *= torch.finfo(dtype).smallest_normal * 10
    if not fmt.has_tensor_scale:
        x[4] = x[-1].clamp(-1, 1) * torch.finfo(dtype).max
    return x.to(dtype)


def whole_numbers(shape: tuple[int, ...], dtype: torch.dtype, seed: int = 0) -> Tensor:
    """Return small integers, whose sums and products are exact in any order."""
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(-8, 9, shape, generator=generator, device="cpu").to(dtype)


def exact_adaptation(layout: Layout, has_multipliers: bool, has_update: bool) -> Adaptation:
    """Return an adaptation under which the arithmetic on `whole_numbers` stays exact."""
    adaptation = Adaptation()
    if has_multipliers:
        eighths = whole_numbers((*layout.counts, 1), torch.float32, seed=2).abs() + 3
        adaptation = adaptation._replace(multipliers=eighths / 8)
    if has_update:
        up = whole_numbers((layout.rows, _RANK), torch.float32, seed=3).sign()
        down = whole_numbers((_RANK, layout.cols), torch.float32, seed=4) / 2
        adaptation = adaptation._replace(up=up, down=down)
    return adaptation


def for_quantize(
    x: Tensor, fmt: Format, dim: int, rotate: bool, dtype: torch.dtype, has_ranges: bool = False
) -> Arguments:
    """Return arguments that quantize a copy of `x` with one infinity in it."""
    return *_for_encode(x, fmt, dim, rotate, has_ranges), rotate, dtype


def for_pack(x: Tensor, fmt: Format, dim: int = -1, has_ranges: bool = False) -> Arguments:
    """Return arguments that pack a copy of `x` with one infinity in it."""
    return _for_encode(x, fmt, dim, False, has_ranges)


def for_encode_operand(
    x: Tensor,
    fmt: Format,
    dim: int,
    rotate: bool = False,
    carrier: Element | None = None,
    has_ranges: bool = False,
) -> Arguments:
    """Return arguments that encode a copy of `x` with one infinity in it."""
    return *_for_encode(x, fmt, dim, rotate, has_ranges), rotate, carrier


def for_quantize_adapted(
    x: Tensor,
    fmt: Format,
    dtype: torch.dtype,
    has_ranges: bool = True,
    has_multipliers: bool = True,
    has_update: bool = False,
) -> Arguments:
    """Return arguments that adapt and quantize `x`. With an update, `x` must be `whole_numbers`."""
    x, _, _, tensor_amax, block_ranges, _ = _for_encode(x, fmt, -1, False, has_ranges)
    adaptation = exact_adaptation(layout_of(x.shape, fmt, -1), has_multipliers, has_update)
    return x, fmt, tensor_amax, block_ranges, adaptation, dtype


def for_scale_sums(shape: tuple[int, int], dtype: torch.dtype) -> Arguments:
    """Return arguments that scale sums of which some are too long for fp32."""
    generator = torch.Generator().manual_seed(0)
    sums = torch.randint(-(2**26), 2**26, shape, generator=generator, device="cpu").int()
    scales = torch.rand(sum(shape), 1, generator=generator, device="cpu", dtype=torch.float32)
    return sums, *(scales / 64).split(list(shape)), dtype


def for_unpack(x: Tensor, fmt: Format, dtype: torch.dtype) -> Arguments:
    """Return arguments that unpack `x`, which the reference alone has packed."""
    assert fmt.element is not None
    elements, scales, _ = reference.encode(x, fmt, -1, _tensor_amax(x, fmt))
    layout = layout_of(x.shape, fmt, -1)
    codes = pack_bits(to_codes(layout.join(elements, x.shape), fmt.element), fmt.element.bits)
    if fmt.elementwise:
        layout = layout_of_runs(x.shape, -1, x.shape[-1])
    scaling = fmt.rule.streams({"codes": codes, **fmt.rule.store(scales, fmt)}, fmt)
    return Stream(codes, code_values(fmt.element, x.device)), scaling, layout, dtype


def for_best_factors(x: Tensor, fmt: Format) -> Arguments:
    """Return arguments that search the scales of `x` under random importances."""
    fmt = search_format(fmt)
    blocks = layout_of(x.shape, fmt, -1).split(x.float()).flatten(0, 2).contiguous()
    importance = torch.rand(blocks.shape, generator=torch.Generator().manual_seed(1), device="cpu")
    factors = constant(tuple(fmt.rule.search_factors(fmt)), _CPU)
    return blocks, importance, fmt, _tensor_amax(x, fmt), fmt.rule.ranges(blocks, fmt), factors


def for_round_panel(x: Tensor, fmt: Format, columns: int, has_zero: bool) -> Arguments:
    """Return arguments that round the first `columns` of `x` under a random feedback matrix.

    `x` may be a batch of matrices.
    """
    assert fmt.element is not None
    targets = x[..., :columns].mT.float().contiguous()
    generator = torch.Generator().manual_seed(1)
    square = (*targets.shape[:-1], targets.shape[-2])
    feedback = 0.1 * torch.randn(square, generator=generator, device="cpu")
    step = (
        (targets.abs().amax(-2, keepdim=True) / fmt.element.highest).expand_as(targets).contiguous()
    )
    zero = None
    if has_zero:
        zero = torch.full_like(step, 0.3)
    return targets, targets * 0.99, feedback, step, zero, signed_levels(fmt.element)


def moved(arguments: Arguments, device: torch.device) -> Arguments:
    """Copy the tensors among `arguments` to `device`. A function may then write to them."""
    return tree_map_only(Tensor, lambda tensor: tensor.to(device, copy=True), arguments)


def problem(
    run: Callable[..., object], name: str, arguments: Arguments, device: torch.device
) -> str | None:
    """Compare `run` on `device` with the reference's function `name` on the CPU.

    Returns:
        One line on how they differ or why `run` failed, or None if they agree.
    """
    expected = _result_on_cpu(getattr(reference, name), arguments, _CPU)
    try:
        actual = _result_on_cpu(run, arguments, device)
        torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
    except Exception as error:  # a mismatch, or any failure to compile or launch
        message = " ".join(str(error).split())
        return message[:200] or type(error).__name__
    return None


def _result_on_cpu(
    function: Callable[..., object], arguments: Arguments, device: torch.device
) -> object:
    """Call `function` with copies of `arguments` on `device`, and bring its result to the CPU."""
    copies = moved(arguments, device)
    result = function(*copies)
    if result is None:  # `round_panel` leaves its results in its first two arguments
        result = copies[:2]
    return tree_map_only(Tensor, Tensor.cpu, result)


def _for_encode(x: Tensor, fmt: Format, dim: int, rotate: bool, has_ranges: bool) -> Arguments:
    """Return the arguments of `reference.encode`. Given ranges clip each block a little."""
    block_ranges = None
    if has_ranges and not fmt.elementwise:
        block_ranges = 0.9 * fmt.rule.ranges(layout_of(x.shape, fmt, dim).split(x.float()), fmt)
    x = x.clone()
    x[1, min(1, x.shape[1] - 1)] = torch.inf
    seed = None
    if fmt.stochastic:
        seed = torch.tensor([1, 2], device="cpu")
    return x, fmt, dim, _tensor_amax(x, fmt, dim, rotate), block_ranges, seed


def _tensor_amax(x: Tensor, fmt: Format, dim: int = -1, rotate: bool = False) -> Tensor | None:
    if not fmt.has_tensor_scale:
        return None
    return reference.tensor_range(x, fmt, dim, rotate)
