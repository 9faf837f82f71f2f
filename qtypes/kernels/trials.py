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
from qat.qtypes.blocks import layout_of, layout_of_runs
from qat.qtypes.codes import Stream, code_values, pack_bits, to_codes
from qat.qtypes.elements import constant, signed_levels
from qat.qtypes.fitting import search_format
from qat.qtypes.table import Format

Arguments = tuple[Any, ...]
_CPU = torch.device("cpu")


def values(size: int, dtype: torch.dtype = torch.float32, seed: int = 0) -> Tensor:
    """Return a random square matrix whose first row is zero and whose others differ in scale."""
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(size, size, generator=generator, device="cpu", dtype=torch.float32)
    x[0] = 0
    row_scales = torch.logspace(-3, 3, size, device="cpu", dtype=torch.float32)
    return (x * row_scales[:, None]).to(dtype)


def for_quantize(x: Tensor, fmt: Format, dim: int, rotate: bool, dtype: torch.dtype) -> Arguments:
    """Return arguments that quantize a copy of `x` with one infinity in it."""
    x = x.clone()
    x[1, 1] = torch.inf
    seed = None
    if fmt.stochastic:
        seed = torch.tensor([1, 2], device="cpu")
    return x, fmt, dim, _tensor_amax(x, fmt, dim, rotate), None, seed, rotate, dtype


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
    """Return arguments that round the first `columns` of `x` under a random feedback matrix."""
    assert fmt.element is not None
    targets = x.T[:columns].float().contiguous()
    generator = torch.Generator().manual_seed(1)
    feedback = 0.1 * torch.randn(len(targets), len(targets), generator=generator, device="cpu")
    step = (targets.abs().amax(0) / fmt.element.highest).expand_as(targets).contiguous()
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


def _tensor_amax(x: Tensor, fmt: Format, dim: int = -1, rotate: bool = False) -> Tensor | None:
    if not fmt.has_tensor_scale:
        return None
    return reference.tensor_range(x, fmt, dim, rotate)
