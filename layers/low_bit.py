"""The forward product on real FP8, MXFP8 or NVFP4 operands, through torch's `scaled_mm`.

This has not run on a GPU. Each pair of formats is compared with the simulation on first use.
"""

import logging
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from qat.layers.core import Operand
from qat.layers.products import Matmul
from qat.layers.spec import LayerSpec
from qat.qtypes import QType, reference
from qat.qtypes.blocks import layout_of
from qat.qtypes.codes import to_codes
from qat.qtypes.elements import E2M1, E4M3, E5M2
from qat.qtypes.ops import quantize, tensor_range
from qat.qtypes.rules import AbsMax, Nvfp4, PowerOfTwo

logger = logging.getLogger(__name__)

_FP8 = {E4M3: torch.float8_e4m3fn, E5M2: torch.float8_e5m2}
_MULTIPLE = 32  # of the widths that the kernels take


class Encoded(NamedTuple):
    """An operand as `scaled_mm` takes it, with a recipe and a swizzle for each level of scales."""

    data: Tensor
    scales: list[Tensor]
    recipes: list[Any]
    swizzles: list[Any]


@dataclass(frozen=True, eq=False)
class LowBit(Matmul):
    """Backward stays simulated."""

    x: Encoded
    weight: Encoded

    def output(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        a, b = self.x, self.weight
        theirs = [
            s.T if r == F.ScalingType.RowWise else s
            for s, r in zip(b.scales, b.recipes, strict=True)
        ]
        y = F.scaled_mm(
            a.data,
            b.data.T,
            a.scales,
            a.recipes,
            theirs,
            b.recipes,
            a.swizzles,
            b.swizzles,
            output_dtype=x.dtype,
        )
        return y if bias is None else y + bias


def recipe_of(qtype: QType | None) -> str | None:
    """Its name among torch's `ScalingType`s, if the hardware has one for it."""
    if qtype is None or (fmt := qtype.format).stochastic:
        return None
    if type(fmt.rule) is AbsMax and fmt.element in _FP8:
        return {"tensor": "TensorWise", "row": "RowWise"}.get(fmt.span)
    if isinstance(fmt.rule, PowerOfTwo) and (fmt.element, fmt.block) == (E4M3, (1, 32)):
        return "BlockWise1x32"
    nvfp4 = isinstance(fmt.rule, Nvfp4) and (fmt.element, fmt.scale_element) == (E2M1, E4M3)
    return (
        "BlockWise1x16" if nvfp4 and fmt.block in ((1, 16), (16, 16)) and fmt.tensor_top else None
    )


def suits(spec: LayerSpec, weight: Tensor) -> bool:
    alike = recipe_of(spec.weight) is not None and recipe_of(spec.weight) == recipe_of(spec.input)
    return alike and not any(size % _MULTIPLE for size in weight.shape)


@torch.no_grad()
def product_for(x: Operand, weight: Operand, spec: LayerSpec) -> LowBit | None:
    """None where the simulation must serve."""
    assert spec.input is not None and spec.weight is not None
    if not len(x.value) or not _trusted(spec.input, spec.weight, x.value.device, x.quantized.dtype):
        return None
    return LowBit(encode(x, spec.input), encode(weight, spec.weight))


def encode(operand: Operand, qtype: QType) -> Encoded:
    """The very codes and scales that the simulation multiplies out."""
    fmt, value, name = qtype.format, operand.value.detach(), str(recipe_of(qtype))
    elements, scales, broken = reference.encode(
        value, fmt, -1, operand.whole_range, operand.block_ranges
    )
    elements = layout_of(value.shape, fmt, -1).join(elements, value.shape)
    kinds, swizzles = F.ScalingType, F.SwizzleType
    assert fmt.element is not None
    if fmt.span == "tensor":
        data = elements.masked_fill(broken.view(value.shape), torch.nan).to(_FP8[fmt.element])
        return Encoded(data, [scales.step], [kinds.TensorWise], [swizzles.NO_SWIZZLE])
    stored = scales.stored.masked_fill(broken, torch.nan)[0, :, :, 0]
    if name == "RowWise":
        return Encoded(
            elements.to(_FP8[fmt.element]), [stored], [kinds.RowWise], [swizzles.NO_SWIZZLE]
        )
    stored = stored.repeat_interleave(fmt.block[0], 0)[: len(value)]
    if name == "BlockWise1x32":
        tiles = swizzled(stored.to(torch.float8_e8m0fnu))
        return Encoded(
            elements.to(_FP8[E4M3]), [tiles], [kinds.BlockWise1x32], [swizzles.SWIZZLE_32_4_4]
        )
    codes = to_codes(elements, E2M1).to(torch.uint8)
    return Encoded(
        (codes[:, ::2] | codes[:, 1::2] << 4).view(torch.float4_e2m1fn_x2),
        [swizzled(stored.to(_FP8[E4M3])), scales.second_level[0].reciprocal()],
        [kinds.BlockWise1x16, kinds.TensorWise],
        [swizzles.SWIZZLE_32_4_4, swizzles.NO_SWIZZLE],
    )


def swizzled(scales: Tensor) -> Tensor:
    """cuBLAS's order for block scales: tiles of 128 rows by 4 blocks, in each of which the rows 32
    apart lie together."""
    rows, blocks = scales.shape
    padded = F.pad(scales.view(torch.uint8), (0, -blocks % 4, 0, -rows % 128))
    tiles = padded.view(-1, 4, 32, padded.shape[1] // 4, 4).permute(0, 3, 2, 1, 4)
    return tiles.flatten().view(scales.dtype)


def problem(inputs: QType, weights: QType, device: torch.device, dtype: torch.dtype) -> str | None:
    """How the real product differs from the simulated one on this device, if it does."""

    def operand(rows: int, qtype: QType) -> Operand:
        generator = torch.Generator().manual_seed(rows)
        sizes = torch.rand(rows, 8, generator=generator, device="cpu").repeat_interleave(32, 1)
        value = (torch.randn(rows, 256, generator=generator, device="cpu") * 8**sizes).to(
            device, dtype
        )
        whole = tensor_range(value, qtype) if qtype.format.has_tensor_scale else None
        return Operand(value, quantize(value, qtype, whole_range=whole, dtype=torch.float32), whole)

    x, weight = operand(144, inputs), operand(160, weights)
    try:
        found = LowBit(encode(x, inputs), encode(weight, weights)).output(
            x.value, weight.value, None
        )
    except Exception as error:  # torch has many ways to say that a device lacks the kernel
        return str(error).strip().split("\n")[0]
    with torch.autocast("cpu", enabled=False):
        expected = x.quantized.cpu() @ weight.quantized.cpu().T
    miss = float((found.cpu() - expected).norm() / expected.norm())
    return None if miss < 0.005 else f"it differs from the simulation by {miss:.1%}"


@cache
def _trusted(inputs: QType, weights: QType, device: torch.device, dtype: torch.dtype) -> bool:
    if (found := problem(inputs, weights, device, dtype)) is not None:
        logger.warning(
            "The product of %s and %s stays simulated on %s: %s", inputs, weights, device, found
        )
    return found is None
