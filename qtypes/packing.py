"""Tensors stored at their format's true size."""

import math
from dataclasses import dataclass
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from qat.qtypes import noise, reference
from qat.qtypes.blocks import layout_of
from qat.qtypes.descriptor import QType
from qat.qtypes.elements import E4M3, E6M2, Element, levels
from qat.qtypes.ops import check_operand, tensor_range
from qat.qtypes.scales import Scales, exponent_limit, tensor_gain
from qat.qtypes.table import Format, Rule

_SCALE_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True, eq=False)
class PackedTensor:
    """The codes and scales of a quantized tensor."""

    qtype: QType
    shape: tuple[int, ...]
    dtype: torch.dtype
    dim: int
    parts: dict[str, Tensor]
    """`codes` in the tensor's order; `scales`, `zeros` and doubling bits in the blocks' order."""

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.parts.values())

    def unpack(self) -> Tensor:
        """The values that `fake_quantize` gives."""
        fmt, parts = self.qtype.format, self.parts
        if fmt.element is None:
            return parts["values"].clone()
        layout = layout_of(self.shape, fmt, self.dim)
        counts = (1, 1, 1) if fmt.elementwise else layout.counts

        def per_block(name: str, bits: int, each: int = 1) -> Tensor:
            return unpack_bits(parts[name], bits, math.prod(counts) * each).view(*counts, each)

        elements = layout.split(_elements(parts["codes"], fmt.element, math.prod(self.shape)))
        if fmt.rule is Rule.NONE:
            stored = elements.new_ones(())
        elif (table := _scale_table(fmt)) is not None:
            stored = _look_up(per_block("scales", _scale_bits(fmt)), table)
        else:
            stored = parts["scales"].float().view(*counts, 1)
        step = stored / parts["gain"] if "gain" in parts else stored
        zero = doublings = None
        if fmt.rule is Rule.MINMAX:
            zero = from_codes(per_block("zeros", fmt.element.bits), fmt.element)
        if fmt.rule is Rule.HIFX:
            doublings = per_block("by_eight", 1, 8), per_block("by_four", 1, 16)
        scales = Scales(stored, step, zero=zero)
        encoded = reference.Encoded(elements, scales, doublings, stored.isnan())
        return layout.join(reference.decode(encoded, self.dtype), self.shape)


def pack(
    x: Tensor,
    qtype: QType | str,
    dim: int = -1,
    *,
    whole_range: Tensor | None = None,
    block_ranges: Tensor | None = None,
) -> PackedTensor:
    """Quantize `x` as `fake_quantize` does, and keep only the codes and scales.

    A block with a NaN or an infinity is stored under a NaN scale. Integers under one tensor scale
    have no way to store one, and raise. The ranges, if given, replace the measured ones.
    """
    check_operand(x, dim)
    qtype, x = QType(qtype), x.detach()
    fmt = qtype.format
    if fmt.element is None:
        return PackedTensor(qtype, tuple(x.shape), x.dtype, dim, {"values": x.clone()})
    if not fmt.has_tensor_scale:
        whole_range = None
    elif whole_range is None:
        whole_range = tensor_range(x, qtype)
    seed = noise.new_seed(x.device) if fmt.stochastic else None
    elements, scales, doublings, broken = reference.encode(
        x, fmt, dim, whole_range, block_ranges, seed
    )

    stored = scales.stored
    if not fmt.elementwise:
        stored = stored.masked_fill(broken, torch.nan)
    elif broken.any():
        if len(levels(fmt.element)) == 1 << (fmt.element.bits - fmt.element.sign_bit):
            raise ValueError(f"{qtype} has no code for the NaN or infinity in this tensor")
        elements = elements.masked_fill(broken, torch.nan)
    codes = to_codes(layout_of(x.shape, fmt, dim).join(elements, x.shape), fmt.element)
    parts = {"codes": pack_bits(codes, fmt.element.bits)}
    if (table := _scale_table(fmt)) is not None:
        parts["scales"] = pack_bits(_index_in(stored, table), _scale_bits(fmt))
    elif fmt.rule is not Rule.NONE:
        kind = "fp16" if fmt.rule is Rule.GGML else fmt.scale_type
        parts["scales"] = stored.flatten().to(_SCALE_DTYPES[kind])
    if fmt.tensor_top and whole_range is not None:
        parts["gain"] = tensor_gain(whole_range, fmt)
    if scales.zero is not None:
        parts["zeros"] = pack_bits(to_codes(scales.zero, fmt.element), fmt.element.bits)
    if doublings is not None:
        parts["by_eight"], parts["by_four"] = (pack_bits(flags, 1) for flags in doublings)
    return PackedTensor(qtype, tuple(x.shape), x.dtype, dim, parts)


def to_codes(values: Tensor, element: Element) -> Tensor:
    """The int32 code of each value. For the standard floats, it is their bit pattern."""
    if not element.sign_bit:
        return _index_in(values, levels(element))
    return _index_in(values.abs(), levels(element)) | values.signbit().int() << (element.bits - 1)


def from_codes(codes: Tensor, element: Element) -> Tensor:
    if not element.sign_bit:
        return _look_up(codes, levels(element))
    sign = 1 << (element.bits - 1)
    magnitude = _look_up(codes & (sign - 1), levels(element))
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


def _elements(packed: Tensor, element: Element, count: int) -> Tensor:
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


def _index_in(values: Tensor, table: Tensor) -> Tensor:
    """Positions in an ascending table. NaN takes the position after the last."""
    index = torch.bucketize(values.contiguous(), table.to(values.device), out_int32=True)
    return index.masked_fill(values.isnan(), len(table))


def _look_up(index: Tensor, table: Tensor) -> Tensor:
    return F.pad(table, (0, 1), value=torch.nan).to(index.device)[index.clamp(max=len(table))]


def _scale_table(fmt: Format) -> Tensor | None:
    """The values of a scale that is stored as a code (E8M0, E4M3, E6M2), not as a float."""
    if fmt.rule is Rule.POW2:
        limit = exponent_limit(fmt)
        return torch.tensor([2.0**e for e in range(-limit, limit + 1)], dtype=torch.float32)
    if fmt.rule is Rule.HIFX:
        return levels(E6M2)[4:]  # it has no zero and no subnormals
    return levels(E4M3) if fmt.rule is Rule.NVFP4 else None


def _scale_bits(fmt: Format) -> int:
    return fmt.scale_bits if fmt.rule is Rule.POW2 else 8
