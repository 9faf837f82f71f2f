"""Integer formats as ONNX and MLX store them: unsigned codes, with a scale for each group."""

from typing import NamedTuple

import torch
from torch import Tensor

from qat.qtypes import PackedTensor, QType
from qat.qtypes.codes import unpack_bits
from qat.qtypes.elements import Grid
from qat.qtypes.rules import AbsMax, Ggml, MinMax


class Integers(NamedTuple):
    """A tensor whose values are (codes - zeros) * scales, in groups along its last axis."""

    codes: Tensor
    """One byte for each value, in the tensor's shape."""
    scales: Tensor
    """In the format's own dtype, as [..., groups]. A tensor scale is repeated for each row."""
    zeros: Tensor
    """One byte for each scale. A symmetric format has the middle code throughout."""


def is_integer(qtype: QType) -> bool:
    """Tell whether `integers_of` can read a format."""
    fmt = qtype.format
    if fmt.element is None or fmt.element.sign_bit or fmt.element.grid is Grid.LISTED:
        return False
    has_plain_scale = type(fmt.rule) in (AbsMax, MinMax, Ggml) and fmt.block[0] == 1
    is_signed = fmt.element.highest == 2 ** (fmt.element.bits - 1) - 1
    return has_plain_scale and is_signed and not fmt.stochastic


def is_symmetric(qtype: QType) -> bool:
    """Tell whether an integer format has no zero points of its own."""
    return not isinstance(qtype.format.rule, MinMax)


def element_bits(qtype: QType) -> int:
    """Return the width of one code, without its share of the scales."""
    element = qtype.format.element
    if element is None:
        return 32
    return element.bits


def integers_of(packed: PackedTensor) -> Integers:
    """Read a tensor in a format that `is_integer`."""
    element = packed.qtype.format.element
    assert element is not None
    middle = 2 ** (element.bits - 1)
    codes = unpack_bits(packed.parts["codes"].cpu(), element.bits, torch.Size(packed.shape).numel())
    codes = codes + int(middle + element.lowest)  # Our codes count from the lowest level in use.
    scales = packed.parts["scales"].cpu()
    zeros = torch.full(scales.shape, middle)
    if "zeros" in packed.parts:
        zeros = unpack_bits(packed.parts["zeros"].cpu(), element.bits, len(scales))

    rows = packed.shape[:-1]
    if packed.qtype.format.span == "tensor":
        scales, zeros = scales.expand(*rows, 1), zeros.expand(*rows, 1)
    return Integers(
        codes=codes.to(torch.uint8).view(packed.shape),
        scales=scales.reshape(*rows, -1),
        zeros=zeros.to(torch.uint8).reshape(*rows, -1),
    )
