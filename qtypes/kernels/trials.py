"""Seeded arguments for each function of a backend, on which it must give the reference's bits."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only  # its public twin needs another package

from qat.qtypes import reference
from qat.qtypes.blocks import layout_of, runs
from qat.qtypes.codes import Stream, code_values, pack_bits, to_codes
from qat.qtypes.elements import constant, signed_levels
from qat.qtypes.table import Format

Arguments = tuple[Any, ...]
_CPU = torch.device("cpu")


def values(size: int, dtype: torch.dtype = torch.float32, seed: int = 0) -> Tensor:
    """A square whose rows differ widely in size, and whose first is zero."""
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(size, size, generator=generator, device="cpu", dtype=torch.float32)
    x[0] = 0
    return (x * torch.logspace(-3, 3, size, device="cpu", dtype=torch.float32)[:, None]).to(dtype)


def for_quantize(x: Tensor, fmt: Format, dim: int, rotate: bool, dtype: torch.dtype) -> Arguments:
    x = x.clone()
    x[1, 1] = torch.inf
    whole = reference.tensor_range(x, fmt, dim, rotate) if fmt.has_tensor_scale else None
    seed = torch.tensor([1, 2], device="cpu") if fmt.stochastic else None
    return x, fmt, dim, whole, None, seed, rotate, dtype


def for_unpack(x: Tensor, fmt: Format, dtype: torch.dtype) -> Arguments:
    assert fmt.element is not None
    whole = reference.tensor_range(x, fmt) if fmt.has_tensor_scale else None
    elements, scales, _ = reference.encode(x, fmt, -1, whole)
    layout = layout_of(x.shape, fmt, -1)
    codes = pack_bits(to_codes(layout.join(elements, x.shape), fmt.element), fmt.element.bits)
    layout = runs(x.shape, -1, x.shape[-1]) if fmt.elementwise else layout
    scaling = fmt.rule.streams({"codes": codes, **fmt.rule.store(scales, fmt)}, fmt)
    return Stream(codes, code_values(fmt.element, x.device)), scaling, layout, dtype


def for_best_factors(x: Tensor, fmt: Format) -> Arguments:
    fmt = fmt.inner or replace(fmt, stochastic=False)
    blocks = layout_of(x.shape, fmt, -1).split(x.float()).flatten(0, 2).contiguous()
    importance = torch.rand(blocks.shape, generator=torch.Generator().manual_seed(1), device="cpu")
    whole = reference.tensor_range(x, fmt) if fmt.has_tensor_scale else None
    factors = constant(tuple(fmt.rule.search_factors(fmt)), _CPU)
    return blocks, importance, fmt, whole, fmt.rule.ranges(blocks, fmt), factors


def for_round_panel(x: Tensor, fmt: Format, columns: int, has_zero: bool) -> Arguments:
    assert fmt.element is not None
    wanted, generator = x.T[:columns].float().contiguous(), torch.Generator().manual_seed(1)
    pulls = 0.1 * torch.randn(len(wanted), len(wanted), generator=generator, device="cpu")
    step = (wanted.abs().amax(0) / fmt.element.highest).expand_as(wanted).contiguous()
    zero = torch.full_like(step, 0.3) if has_zero else None
    return wanted, wanted * 0.99, pulls, step, zero, signed_levels(fmt.element)


def moved(arguments: Arguments, device: torch.device) -> Arguments:
    """Copies, since a function may write to them."""
    result: Arguments = tree_map_only(Tensor, lambda t: t.to(device, copy=True), arguments)
    return result


def problem(
    run: Callable[..., object], name: str, arguments: Arguments, device: torch.device
) -> str | None:
    """How `run` on the device differs from the reference's `name` on the CPU, if it does."""

    def result(function: Callable[..., object], place: torch.device) -> object:
        given = moved(arguments, place)
        found = function(*given)
        return tree_map_only(Tensor, Tensor.cpu, given[:2] if found is None else found)

    expected = result(getattr(reference, name), _CPU)
    try:
        torch.testing.assert_close(result(run, device), expected, rtol=0, atol=0, equal_nan=True)
    except Exception as error:  # a mismatch, or any failure to compile or launch
        return " ".join(str(error).split())[:200] or type(error).__name__
    return None
