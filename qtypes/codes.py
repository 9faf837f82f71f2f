"""Values as integer codes, and codes as bytes."""

from functools import cache
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from qat.qtypes.elements import Element, Grid, levels


class Stream(NamedTuple):
    """Numbers as a packed tensor holds them: floats, or else bytes with codes into a table."""

    data: Tensor
    table: Tensor | None = None  # an entry for every code
    per_block: int = 1  # 0: one number for the whole tensor

    @property
    def bits(self) -> int:
        return 0 if self.table is None else (len(self.table) - 1).bit_length()

    def read(self, count: int) -> Tensor:
        if self.table is None:
            return self.data.float()
        return self.table.index_select(0, unpack_bits(self.data, self.bits, count))


class Scaling(NamedTuple):
    """value = (element - zero) * product of `factors` - product of `offsets`. In each product, the
    coarsest stream comes first."""

    factors: tuple[Stream, ...]
    zero: Stream | None = None
    offsets: tuple[Stream, ...] = ()

    def slots(self) -> tuple[Stream | None, ...]:
        """As the kernels take them: three factors, the zero points and two offsets."""
        return *(*self.factors, None, None)[:3], self.zero, *(*self.offsets, None, None)[:2]


def to_codes(values: Tensor, element: Element) -> Tensor:
    """The int32 code of each value. For the standard floats, it is their bit pattern."""
    if element.grid is Grid.LISTED:
        return index_in(values, levels(element, values.device))
    if not element.sign_bit:  # evenly spaced, so there is no need to search
        steps = (values - element.lowest).mul_(2.0 ** (element.mantissa - element.emin))
        return steps.nan_to_num_(len(levels(element))).int()
    magnitudes = index_in(values.abs(), levels(element, values.device))
    return magnitudes | values.signbit().int() << (element.bits - 1)


@cache
def code_values(element: Element, device: torch.device) -> Tensor:
    """What each code stands for."""
    values = padded(levels(element, device), element.bits - element.sign_bit)
    return torch.cat((values, -values)) if element.sign_bit else values


def padded(table: Tensor, bits: int) -> Tensor:
    """Codes past its end stand for NaN."""
    return F.pad(table, (0, (1 << bits) - len(table)), value=torch.nan)


def pack_bits(codes: Tensor, bits: int) -> Tensor:
    """Concatenate codes of `bits` bits into bytes, lowest bits first."""
    count = codes.numel()
    groups = F.pad(codes.flatten().int(), (0, -count % 8)).view(-1, 8)
    packed = groups.new_zeros(len(groups), bits)
    for index, byte, shift in _overlaps(bits):
        packed[:, byte] |= _shift_left(groups[:, index], shift) & 0xFF
    return packed.flatten()[: -(-count * bits // 8)].to(torch.uint8)


def unpack_bits(packed: Tensor, bits: int, count: int) -> Tensor:
    if bits == 8:
        return packed.int()[:count]
    groups = F.pad(packed.int(), (0, -len(packed) % bits)).view(-1, bits)
    codes = groups.new_zeros(len(groups), 8)
    for index, byte, shift in _overlaps(bits):
        codes[:, index] |= _shift_left(groups[:, byte], -shift) & ((1 << bits) - 1)
    return codes.flatten()[:count]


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
    index = torch.bucketize(values.contiguous(), table, out_int32=True)
    return index.masked_fill(values.isnan(), len(table))
