"""Values as integer codes, and codes as bytes."""

from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from qat.qtypes.elements import Element, Grid, levels


def to_codes(values: Tensor, element: Element) -> Tensor:
    """The int32 code of each value. For the standard floats, it is their bit pattern."""
    if element.grid is Grid.NORMAL:
        return index_in(values, levels(element))
    if not element.sign_bit:  # evenly spaced, so there is no need to search
        steps = (values - element.lowest).mul_(2.0 ** (element.mantissa - element.emin))
        return steps.nan_to_num_(len(levels(element))).int()
    return index_in(values.abs(), levels(element)) | values.signbit().int() << (element.bits - 1)


def from_codes(codes: Tensor, element: Element) -> Tensor:
    if not element.sign_bit:
        return look_up(codes, levels(element))
    sign = 1 << (element.bits - 1)
    magnitude = look_up(codes & (sign - 1), levels(element))
    return torch.where(codes >= sign, -magnitude, magnitude)


def pack_bits(codes: Tensor, bits: int) -> Tensor:
    """Concatenate codes of `bits` bits into bytes, lowest bits first."""
    count = codes.numel()
    groups = F.pad(codes.flatten().int(), (0, -count % 8)).view(-1, 8)
    packed = groups.new_zeros(len(groups), bits)
    for index, byte, shift in _overlaps(bits):
        packed[:, byte] |= _shift_left(groups[:, index], shift) & 0xFF
    return packed.flatten()[: -(-count * bits // 8)].to(torch.uint8)


def unpack_bits(packed: Tensor, bits: int, count: int) -> Tensor:
    groups = F.pad(packed.int(), (0, -len(packed) % bits)).view(-1, bits)
    codes = groups.new_zeros(len(groups), 8)
    for index, byte, shift in _overlaps(bits):
        codes[:, index] |= _shift_left(groups[:, byte], -shift) & ((1 << bits) - 1)
    return codes.flatten()[:count]


def unpack_elements(packed: Tensor, element: Element, count: int) -> Tensor:
    if 8 % element.bits:
        return from_codes(unpack_bits(packed, element.bits, count), element)
    # Whole codes in a byte: one look-up gives all their values, moved as one wide integer.
    table = _byte_table(element).to(packed.device)
    table = table.view(torch.int64)[:, 0] if element.bits == 4 else table.squeeze(1)
    return table.index_select(0, packed.int()).view(torch.float32).flatten()[:count]


@cache
def _byte_table(element: Element) -> Tensor:
    every = torch.arange(256, dtype=torch.uint8, device="cpu")
    codes = unpack_bits(every, element.bits, 256 * 8 // element.bits)
    return from_codes(codes, element).view(256, -1)


def _overlaps(bits: int) -> list[tuple[int, int, int]]:
    """Eight codes fill `bits` bytes. Each (code, byte) that overlap, with the code's offset."""
    return [
        (index, byte, index * bits - byte * 8)
        for index in range(8)
        for byte in range(index * bits // 8, ((index + 1) * bits - 1) // 8 + 1)
    ]


def _shift_left(x: Tensor, shift: int) -> Tensor:
    return x << shift if shift >= 0 else x >> -shift


def index_in(values: Tensor, table: Tensor) -> Tensor:
    """Positions in an ascending table. NaN takes the position after the last."""
    index = torch.bucketize(values.contiguous(), table.to(values.device), out_int32=True)
    return index.masked_fill(values.isnan(), len(table))


def look_up(index: Tensor, table: Tensor) -> Tensor:
    return F.pad(table, (0, 1), value=torch.nan).to(index.device)[index.clamp(max=len(table))]
