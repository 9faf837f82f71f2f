"""Conversions between values and integer codes, and between codes and packed bytes."""

from functools import cache
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from qat.qtypes.elements import Element, Grid, levels


class Stream(NamedTuple):
    """One array of numbers in a packed tensor, such as its elements or its scales."""

    data: Tensor
    """The numbers as floats or, if there is a `table`, as bit-packed codes."""
    table: Tensor | None = None
    """The value of every possible code."""
    per_block: int = 1
    """How many numbers each block has. With 0, the whole tensor shares one number."""

    @property
    def bits(self) -> int:
        """The width of a code, or 0 for a stream of floats."""
        if self.table is None:
            return 0
        return (len(self.table) - 1).bit_length()

    def read(self, count: int) -> Tensor:
        """Decode the stream, which holds `count` numbers, to fp32."""
        if self.table is None:
            return self.data.float()
        return self.table.index_select(0, unpack_bits(self.data, self.bits, count))


class Scaling(NamedTuple):
    """The streams that turn the elements of a packed tensor into its values.

        value = (element - zero) * product(factors) - product(offsets)

    In each product, the coarsest stream comes first.
    """

    factors: tuple[Stream, ...]
    zero: Stream | None = None
    offsets: tuple[Stream, ...] = ()

    def slots(self) -> tuple[Stream | None, ...]:
        """Return the kernels' six slots: three factors, the zero points and two offsets.

        An unused slot holds None.
        """
        factors = (*self.factors, None, None)[:3]
        offsets = (*self.offsets, None, None)[:2]
        return (*factors, self.zero, *offsets)


def to_codes(values: Tensor, element: Element) -> Tensor:
    """Return the int32 code of each value. For the standard floats, that is the bit pattern."""
    if element.grid is Grid.LISTED:
        return index_in(values, levels(element, values.device))
    if not element.sign_bit:  # the levels are evenly spaced, so there is no need to search
        steps = (values - element.lowest).mul_(2.0 ** (element.mantissa - element.emin))
        return steps.nan_to_num_(len(levels(element))).int()
    magnitudes = index_in(values.abs(), levels(element, values.device))
    signs = values.signbit().int() << (element.bits - 1)
    return magnitudes | signs


@cache
def code_values(element: Element, device: torch.device) -> Tensor:
    """Return the table of the value that each code stands for, which inverts `to_codes`."""
    if not element.sign_bit:
        return pad_with_nan(levels(element, device), element.bits)
    magnitudes = pad_with_nan(levels(element, device), element.bits - 1)
    return torch.cat((magnitudes, -magnitudes))


def pad_with_nan(table: Tensor, bits: int) -> Tensor:
    """Extend `table` to 2**bits entries, so that the unused codes stand for NaN."""
    return F.pad(table, (0, (1 << bits) - len(table)), value=torch.nan)


def index_in(values: Tensor, table: Tensor) -> Tensor:
    """Return each value's position in an ascending table. NaN takes the one after the last."""
    index = torch.bucketize(values.contiguous(), table, out_int32=True)
    return index.masked_fill(values.isnan(), len(table))


def pack_bits(codes: Tensor, bits: int) -> Tensor:
    """Concatenate codes of `bits` bits into bytes, lowest bits first."""
    count = codes.numel()
    groups = F.pad(codes.flatten().int(), (0, -count % 8)).view(-1, 8)
    packed = groups.new_zeros(len(groups), bits)
    for index, byte, shift in _overlaps(bits):
        packed[:, byte] |= _shift_left(groups[:, index], shift) & 0xFF
    return packed.flatten()[: packed_bytes(count, bits)].to(torch.uint8)


def unpack_bits(packed: Tensor, bits: int, count: int) -> Tensor:
    """Undo `pack_bits`: return the first `count` codes as int32."""
    if bits == 8:
        return packed.int()[:count]
    groups = F.pad(packed.int(), (0, -len(packed) % bits)).view(-1, bits)
    codes = groups.new_zeros(len(groups), 8)
    for index, byte, shift in _overlaps(bits):
        codes[:, index] |= _shift_left(groups[:, byte], -shift) & ((1 << bits) - 1)
    return codes.flatten()[:count]


def packed_bytes(count: int, bits: int) -> int:
    """Return how many bytes `count` codes of `bits` bits take."""
    return (count * bits + 7) // 8


def _overlaps(bits: int) -> list[tuple[int, int, int]]:
    """List which codes touch which bytes, in a group of eight codes that fills `bits` bytes.

    Each entry is (code, byte, shift), where the code starts `shift` bits after the byte does.
    """
    overlaps = []
    for index in range(8):
        first_bit = index * bits
        last_bit = first_bit + bits - 1
        for byte in range(first_bit // 8, last_bit // 8 + 1):
            overlaps.append((index, byte, first_bit - byte * 8))
    return overlaps


def _shift_left(x: Tensor, shift: int) -> Tensor:
    """Shift `x` left, or right if `shift` is negative."""
    if shift < 0:
        return x >> -shift
    return x << shift
