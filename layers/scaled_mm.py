"""Low-bit operands as torch's `scaled_mm` and `_int_mm` take them, and their product."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from qat.layers.products import Matmul
from qat.qtypes import QType, noise
from qat.qtypes.elements import E2M1, E4M3, Element, integer
from qat.qtypes.hardware import FP8_DTYPES
from qat.qtypes.ops import detached, kernel_for
from qat.qtypes.rules import AbsMax, Nvfp4, PowerOfTwo

SIZE_MULTIPLE = 32  # the axis that a product sums over is padded to a multiple of this
_INT8 = (integer(8), integer(8, symmetric=True))
_FP8_RECIPES = {"tensor": "TensorWise", "row": "RowWise"}
_FEWEST_INT8_LINES = 32  # on CUDA, `_int_mm` needs more than 16
_LONGEST_INT8_SUM = 2**17 - SIZE_MULTIPLE  # a longer one could overflow int32


class Encoding(NamedTuple):
    """How an operand is given to the units."""

    qtype: QType
    recipe: str
    """The name of one of torch's `ScalingType`s, or "Int8"."""
    carrier: Element | None = None
    """The FP8 element into which the block scales are folded, if they are."""

    def __str__(self) -> str:
        if self.carrier is None:
            return self.qtype.desc
        return f"{self.qtype} in FP8"


class Encoded(NamedTuple):
    """A matrix [lines, length] of codes, with a recipe and a swizzle for each level of scales."""

    data: Tensor
    scales: list[Tensor]
    recipes: list[Any]
    swizzles: list[Any]
    lines: int
    """The number of lines without padding."""
    misfit: Tensor | None
    """If this is there and not 0, the codes are not exact."""
    simulate: Callable[[torch.dtype], Tensor]
    """Returns the values that the codes should stand for."""


@dataclass(frozen=True, eq=False)
class ScaledMatmul(Matmul):
    """The forward product of two encoded operands."""

    x: Encoded
    weight: Encoded

    def output(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """Multiply the encoded operands. Of the arguments' tensors, `x` gives only the dtype."""
        y = multiply(self.x, self.weight, x.dtype)
        if bias is None:
            return y
        return y + bias


def recipe_of(qtype: QType | None) -> str | None:
    """Return the format's `Encoding.recipe`, or None if no hardware has the format."""
    if qtype is None:
        return None
    fmt = qtype.format
    if type(fmt.rule) is AbsMax and fmt.element in FP8_DTYPES:
        return _FP8_RECIPES.get(fmt.span)
    if type(fmt.rule) is AbsMax and fmt.element in _INT8 and fmt.span == "row":
        return "Int8"
    is_e8m0 = isinstance(fmt.rule, PowerOfTwo) and fmt.scale_bits == 8
    if is_e8m0 and fmt.element in (*FP8_DTYPES, E2M1) and fmt.block in ((1, 32), (32, 32)):
        return "BlockWise1x32"
    is_nvfp4 = isinstance(fmt.rule, Nvfp4) and fmt.element == E2M1 and fmt.scale_element == E4M3
    if is_nvfp4 and fmt.block in ((1, 16), (16, 16)) and fmt.tensor_top:
        return "BlockWise1x16"
    return None


def encode(
    x: Tensor,
    encoding: Encoding,
    dim: int,
    amax: Tensor | None = None,
    block_ranges: Tensor | None = None,
    rotate: bool = False,
    seed: Tensor | None = None,
) -> Encoded:
    """Return the very codes and scales that the simulation multiplies out.

    Args:
        x: A matrix.
        encoding: Its format, and the units' recipe.
        dim: The axis that the product sums over, 0 or 1.
        amax: Replaces the measured amax behind a tensor scale.
        block_ranges: Replace the measured ranges of the blocks.
        rotate: Whether to apply the Hadamard rotation along `dim` first.
        seed: For stochastic rounding; by default a new one.
    """
    fmt = encoding.qtype.format
    lines = x.shape[1 - dim]
    missing = [-x.shape[dim] % SIZE_MULTIPLE, -lines % fmt.block[0]]
    x = detached(x)
    if any(missing):  # zeros change no scale and no sum
        x = F.pad(x, (0, missing[1 - dim], 0, missing[dim]))
    if fmt.has_tensor_scale and amax is None:
        amax = kernel_for(x, "tensor_range")(x, fmt, dim, rotate)
    if fmt.stochastic and seed is None:
        seed = noise.new_seed(x.device)
    arguments = (x, fmt, dim, amax, block_ranges, seed, rotate)
    data, scales, misfit = kernel_for(x, "encode_operand")(*arguments, encoding.carrier)

    def simulate(dtype: torch.dtype) -> Tensor:
        return kernel_for(x, "quantize")(*arguments, dtype).movedim(dim, 1)[:lines]

    levels = _levels_of_scales(scales, encoding, amax)
    return Encoded(data.view(_dtype_of(encoding)), *levels, lines, misfit, simulate)


def multiply(a: Encoded, b: Encoded, dtype: torch.dtype) -> Tensor:
    """Return a bᵀ. Where the units could not give it exactly, the simulation does."""
    if a.data.dtype == torch.int8:
        if a.data.shape[1] <= _LONGEST_INT8_SUM:
            return _multiply_integers(a, b, dtype)
    elif a.misfit is None or b.misfit is None:
        return _multiply_floats(a, b, dtype)
    else:
        is_misfit = _read_later(a.misfit | b.misfit)
        y = _multiply_floats(a, b, dtype)  # this keeps the device busy while the host waits
        if not is_misfit():
            return y
    return a.simulate(dtype) @ b.simulate(dtype).T


def _multiply_floats(a: Encoded, b: Encoded, dtype: torch.dtype) -> Tensor:
    b_scales = b.scales
    if b.recipes == [F.ScalingType.RowWise]:
        b_scales = [b.scales[0].view(1, -1)]  # as b itself is transposed
    y = F.scaled_mm(
        a.data,
        b.data.T,
        a.scales,
        a.recipes,
        b_scales,
        b.recipes,
        a.swizzles,
        b.swizzles,
        output_dtype=dtype,
    )
    if len(y) > a.lines:
        return y[: a.lines].clone()  # an autograd function must not return a view
    return y


def _multiply_integers(a: Encoded, b: Encoded, dtype: torch.dtype) -> Tensor:
    codes = a.data
    if a.lines < _FEWEST_INT8_LINES:
        codes = F.pad(codes, (0, 0, 0, _FEWEST_INT8_LINES - a.lines))
    sums = torch._int_mm(codes, b.data.T)[: a.lines]  # torch has no public name for it
    return kernel_for(sums, "scale_sums")(sums, a.scales[0], b.scales[0], dtype)


def _read_later(flag: Tensor) -> Callable[[], bool]:
    """Return a function that reads `flag`. On CUDA, it waits for no work that is queued later."""
    if not flag.is_cuda:
        return lambda: bool(flag)
    on_host = flag.to("cpu", non_blocking=True)
    copied = torch.cuda.current_stream(flag.device).record_event()

    def read() -> bool:
        copied.synchronize()
        return bool(on_host)

    return read


def _dtype_of(encoding: Encoding) -> torch.dtype:
    element = encoding.carrier or encoding.qtype.format.element
    assert element is not None
    if element == E2M1:
        return torch.float4_e2m1fn_x2
    return FP8_DTYPES.get(element, torch.int8)


def _levels_of_scales(
    scales: Tensor, encoding: Encoding, amax: Tensor | None
) -> tuple[list[Tensor], list[Any], list[Any]]:
    """Return the `scales`, `recipes` and `swizzles` of an `Encoded`."""
    if encoding.recipe == "Int8":
        return [scales], [], []
    recipe = getattr(F.ScalingType, encoding.recipe)
    unswizzled = F.SwizzleType.NO_SWIZZLE
    swizzled = F.SwizzleType.SWIZZLE_32_4_4
    if encoding.recipe == "BlockWise1x32":
        return [scales.view(torch.float8_e8m0fnu)], [recipe], [swizzled]
    if encoding.recipe == "BlockWise1x16":  # NVFP4 has a tensor scale above the blocks' scales
        assert amax is not None
        tensor_scale = Nvfp4.gain(amax, encoding.qtype.format).reciprocal()
        levels = [scales.view(torch.float8_e4m3fn), tensor_scale]
        return levels, [recipe, F.ScalingType.TensorWise], [swizzled, unswizzled]
    return [scales], [recipe], [unswizzled]
