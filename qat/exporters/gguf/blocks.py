"""Packed matrices as the bytes of ggml's blocks.

Each layout lists the fields of one of ggml's `block_*` structs, in order.
"""

from collections.abc import Callable

import torch
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType
from torch import Tensor

from qat.exporters.weights import base_name, codes_of
from qat.qtypes import PackedTensor, QType
from qat.qtypes.codes import unpack_bits


class _Parts:
    """The parts of a packed matrix, each as [blocks, bytes]."""

    def __init__(self, packed: PackedTensor) -> None:
        self._packed = packed
        # One byte each, counting up from the lowest value.
        self.codes = codes_of(packed).view(-1, block_size(packed.qtype))
        self.scale = self._as_bytes(packed.parts["scales"])

    def offset(self) -> Tensor:
        """Return what is subtracted in each block, as the K-quants store it."""
        return self._as_bytes(self._packed.parts["offsets"])

    def minimum(self) -> Tensor:
        """Return what is added in each block, as Q4_1 and Q5_1 store it."""
        return self._as_bytes(-self._packed.parts["offsets"])

    def sub_scales(self) -> Tensor:
        return self._of_sub_blocks("subscales")

    def sub_offsets(self) -> Tensor:
        return self._of_sub_blocks("suboffsets")

    def _as_bytes(self, part: Tensor) -> Tensor:
        return part.cpu().view(torch.uint8).view(len(self.codes), -1)

    def _of_sub_blocks(self, name: str) -> Tensor:
        """Unpack the small integers that each sub-block has one of, to a byte each."""
        fmt = self._packed.qtype.format
        assert fmt.inner is not None
        count = self.codes.numel() // fmt.inner.block[1]
        integers = unpack_bits(self._packed.parts[name].cpu(), fmt.scale_bits, count)
        return integers.to(torch.uint8).view(len(self.codes), -1)


def _interleaved(values: Tensor, bits: int, stride: int) -> Tensor:
    """Pack the lowest `bits` of each value. A byte holds values `stride` apart, lowest first."""
    mask = (1 << bits) - 1
    runs = (values & mask).view(len(values), -1, 8 // bits, stride)
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8)[:, None]
    return (runs << shifts).sum(2, dtype=torch.uint8).flatten(1)


def _six_bit_scales(parts: _Parts) -> Tensor:
    """Pack the eight sub-block scales and offsets of Q4_K and Q5_K into 12 bytes.

    The last four sub-blocks keep their top two bits in the bytes of the first four.
    """
    early_scales, late_scales = parts.sub_scales().chunk(2, 1)
    early_offsets, late_offsets = parts.sub_offsets().chunk(2, 1)
    fields = [
        early_scales | (late_scales >> 4 << 6),
        early_offsets | (late_offsets >> 4 << 6),
        (late_scales & 15) | (late_offsets << 4),
    ]
    return torch.cat(fields, 1)


def _q2_k(parts: _Parts) -> list[Tensor]:
    sub_blocks = parts.sub_scales() | (parts.sub_offsets() << 4)
    return [sub_blocks, _interleaved(parts.codes, 2, 32), parts.scale, parts.offset()]


def _q3_k(parts: _Parts) -> list[Tensor]:
    sub_scales = parts.sub_scales()
    return [
        _interleaved(parts.codes >> 2, 1, 32),
        _interleaved(parts.codes, 2, 32),
        _interleaved(sub_scales, 4, 8),
        _interleaved(sub_scales >> 4, 2, 4),
        parts.scale,
    ]


def _q4_k(parts: _Parts) -> list[Tensor]:
    return [parts.scale, parts.offset(), _six_bit_scales(parts), _interleaved(parts.codes, 4, 32)]


def _q5_k(parts: _Parts) -> list[Tensor]:
    return [
        parts.scale,
        parts.offset(),
        _six_bit_scales(parts),
        _interleaved(parts.codes >> 4, 1, 32),
        _interleaved(parts.codes, 4, 32),
    ]


def _q6_k(parts: _Parts) -> list[Tensor]:
    return [
        _interleaved(parts.codes, 4, 64),
        _interleaved(parts.codes >> 4, 2, 32),
        _signed(parts.sub_scales(), zero=128),
        parts.scale,
    ]


def _iq4_xs(parts: _Parts) -> list[Tensor]:
    sub_scales = parts.sub_scales()
    return [
        parts.scale,
        _interleaved(sub_scales >> 4, 2, 1),
        _interleaved(sub_scales, 4, 1),
        _interleaved(parts.codes, 4, 16),
    ]


def _q4_0(parts: _Parts) -> list[Tensor]:
    return [parts.scale, _interleaved(parts.codes, 4, 16)]


def _q4_1(parts: _Parts) -> list[Tensor]:
    return [parts.scale, parts.minimum(), _interleaved(parts.codes, 4, 16)]


def _q5_0(parts: _Parts) -> list[Tensor]:
    return [parts.scale, _interleaved(parts.codes >> 4, 1, 1), _interleaved(parts.codes, 4, 16)]


def _q5_1(parts: _Parts) -> list[Tensor]:
    scale, high_bits, low_bits = _q5_0(parts)
    return [scale, parts.minimum(), high_bits, low_bits]


def _q8_0(parts: _Parts) -> list[Tensor]:
    return [parts.scale, _signed(parts.codes, zero=127)]


def _nvfp4(parts: _Parts) -> list[Tensor]:
    return [parts.scale, _interleaved(parts.codes, 4, 8)]


def _signed(codes: Tensor, zero: int) -> Tensor:
    """Subtract the code of zero. Unsigned bytes wrap around, which gives two's complement."""
    return codes - zero


LAYOUTS: dict[str, Callable[[_Parts], list[Tensor]]] = {
    "q2_k": _q2_k,
    "q3_k": _q3_k,
    "q4_k": _q4_k,
    "q5_k": _q5_k,
    "q6_k": _q6_k,
    "iq4_xs": _iq4_xs,
    "iq4_nl": _q4_0,
    "q4_0": _q4_0,
    "q4_1": _q4_1,
    "q5_0": _q5_0,
    "q5_1": _q5_1,
    "q8_0": _q8_0,
    "mxfp4": _q4_0,
    "nvfp4": _nvfp4,
}


def kind_of(qtype: QType | None) -> GGMLQuantizationType:
    """Return ggml's type for one of the formats in `LAYOUTS`."""
    return GGMLQuantizationType[base_name(qtype).upper()]


def block_size(qtype: QType | None) -> int:
    """Return what the length of a row must be a multiple of."""
    return GGML_QUANT_SIZES[kind_of(qtype)][0]


def as_blocks(packed: PackedTensor) -> Tensor:
    """Return a matrix as ggml stores it, in the shape [rows, bytes]."""
    fields = LAYOUTS[base_name(packed.qtype)](_Parts(packed))
    return torch.cat(fields, 1).view(packed.shape[0], -1)
