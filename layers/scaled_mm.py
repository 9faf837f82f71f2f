"""FP8, MXFP8 and NVFP4 operands in the layout that torch's `scaled_mm` takes, and their product."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from qat.layers.core import Operand
from qat.layers.products import Matmul
from qat.qtypes import QType, reference
from qat.qtypes.blocks import layout_of
from qat.qtypes.codes import to_codes
from qat.qtypes.elements import E2M1, E4M3, E5M2
from qat.qtypes.rules import AbsMax, Nvfp4, PowerOfTwo

_FP8_DTYPES = {E4M3: torch.float8_e4m3fn, E5M2: torch.float8_e5m2}
_FP8_RECIPES = {"tensor": "TensorWise", "row": "RowWise"}


class Encoded(NamedTuple):
    """An operand as `scaled_mm` takes it, with a recipe and a swizzle for each level of scales."""

    data: Tensor
    scales: list[Tensor]
    recipes: list[Any]
    swizzles: list[Any]


@dataclass(frozen=True, eq=False)
class ScaledMatmul(Matmul):
    """The forward product of two encoded operands. Backward stays simulated."""

    x: Encoded
    weight: Encoded

    def output(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """Multiply the encoded operands. Of the simulated ones, only the dtype of `x` is used."""
        weight_scales = []
        for scale, recipe in zip(self.weight.scales, self.weight.recipes, strict=True):
            if recipe == F.ScalingType.RowWise:
                scale = scale.T  # as the weight itself is transposed
            weight_scales.append(scale)
        y = F.scaled_mm(
            self.x.data,
            self.weight.data.T,
            self.x.scales,
            self.x.recipes,
            weight_scales,
            self.weight.recipes,
            self.x.swizzles,
            self.weight.swizzles,
            output_dtype=x.dtype,
        )
        if bias is None:
            return y
        return y + bias


def recipe_of(qtype: QType | None) -> str | None:
    """Return the format's name among torch's `ScalingType`s, or None if no hardware has it."""
    if qtype is None or qtype.format.stochastic:
        return None
    fmt = qtype.format
    if type(fmt.rule) is AbsMax and fmt.element in _FP8_DTYPES:
        return _FP8_RECIPES.get(fmt.span)
    if isinstance(fmt.rule, PowerOfTwo) and fmt.element == E4M3 and fmt.block == (1, 32):
        return "BlockWise1x32"
    is_nvfp4 = isinstance(fmt.rule, Nvfp4) and fmt.element == E2M1 and fmt.scale_element == E4M3
    if is_nvfp4 and fmt.block in ((1, 16), (16, 16)) and fmt.tensor_top:
        return "BlockWise1x16"
    return None


def encode(operand: Operand, qtype: QType) -> Encoded:
    """Return the very codes and scales that the simulation multiplies out."""
    fmt = qtype.format
    assert fmt.element is not None
    recipe = recipe_of(qtype)
    value = operand.value.detach()
    elements, scales, not_finite = reference.encode(
        value, fmt, -1, operand.amax, operand.block_ranges
    )
    elements = layout_of(value.shape, fmt, -1).join(elements, value.shape)
    unswizzled = F.SwizzleType.NO_SWIZZLE
    swizzled = F.SwizzleType.SWIZZLE_32_4_4

    if recipe == "TensorWise":
        elements = elements.masked_fill(not_finite.view(value.shape), torch.nan)
        data = elements.to(_FP8_DTYPES[fmt.element])
        return Encoded(data, [scales.step], [F.ScalingType.TensorWise], [unswizzled])

    block_scales = scales.stored.masked_fill(not_finite, torch.nan)[0, :, :, 0]
    if recipe == "RowWise":
        data = elements.to(_FP8_DTYPES[fmt.element])
        return Encoded(data, [block_scales], [F.ScalingType.RowWise], [unswizzled])

    # The kernels know only blocks within a row, so each row of a 2-D block repeats its scale.
    block_scales = block_scales.repeat_interleave(fmt.block[0], 0)[: len(value)]
    if recipe == "BlockWise1x32":
        data = elements.to(torch.float8_e4m3fn)
        tiles = _swizzle(block_scales.to(torch.float8_e8m0fnu))
        return Encoded(data, [tiles], [F.ScalingType.BlockWise1x32], [swizzled])

    # NVFP4 has two codes in a byte, and a tensor scale above the blocks' scales.
    codes = to_codes(elements, E2M1).to(torch.uint8)
    data = (codes[:, ::2] | (codes[:, 1::2] << 4)).view(torch.float4_e2m1fn_x2)
    tiles = _swizzle(block_scales.to(torch.float8_e4m3fn))
    tensor_scale = scales.second_level[0].reciprocal()
    recipes = [F.ScalingType.BlockWise1x16, F.ScalingType.TensorWise]
    return Encoded(data, [tiles, tensor_scale], recipes, [swizzled, unswizzled])


def _swizzle(scales: Tensor) -> Tensor:
    """Put block scales in cuBLAS's order.

    That is tiles of 128 rows by 4 blocks, in each of which the rows 32 apart lie together.
    """
    rows, blocks = scales.shape
    padded = F.pad(scales.view(torch.uint8), (0, -blocks % 4, 0, -rows % 128))
    tiles = padded.view(-1, 4, 32, padded.shape[1] // 4, 4).permute(0, 3, 2, 1, 4)
    return tiles.flatten().view(scales.dtype)
