"""Packed matrices as the bytes of ggml's blocks."""

from collections.abc import Callable

import torch
from gguf import GGML_QUANT_SIZES
from gguf import GGMLQuantizationType as Kind
from torch import Tensor

from qat.exporters.weights import base_name, codes_of
from qat.qtypes import PackedTensor, QType
from qat.qtypes.codes import unpack_bits


class _Parts:
    """The fields of a packed matrix, each as [blocks, bytes]. Codes count up from the lowest."""

    def __init__(self, packed: PackedTensor) -> None:
        self.packed = packed
        self.q = codes_of(packed).view(-1, block_size(packed.qtype))
        self.d = self.raw("scales")

    def raw(self, name: str, negated: bool = False) -> Tensor:
        part = self.packed.parts[name].cpu()
        return (-part if negated else part).view(torch.uint8).view(len(self.q), -1)

    def small(self, name: str) -> Tensor:
        """The integers of the sub-blocks, a byte each."""
        fmt = self.packed.qtype.format
        assert fmt.inner is not None
        count = self.q.numel() // fmt.inner.block[1]
        found = unpack_bits(self.packed.parts[name].cpu(), fmt.scale_bits, count)
        return found.to(torch.uint8).view(len(self.q), -1)


def _woven(values: Tensor, bits: int, apart: int) -> Tensor:
    """The lowest `bits` of each value. A byte holds those that stand `apart`, lowest first."""
    runs = (values & (1 << bits) - 1).view(len(values), -1, 8 // bits, apart)
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8)[:, None]
    return (runs << shifts).sum(2, dtype=torch.uint8).flatten(1)


def _five_bits(p: _Parts) -> tuple[Tensor, ...]:
    return _woven(p.q >> 4, 1, 1), _woven(p.q, 4, 16)


def _affine_scales(p: _Parts) -> tuple[Tensor, ...]:
    """Of Q4_K and Q5_K. The last four sub-blocks keep their top bits with the first four."""
    (s, late_s), (o, late_o) = (p.small(name).chunk(2, 1) for name in ("subscales", "suboffsets"))
    six_bits = s | late_s >> 4 << 6, o | late_o >> 4 << 6, late_s & 15 | late_o << 4
    return p.d, p.raw("offsets"), *six_bits


def _q2_k(p: _Parts) -> tuple[Tensor, ...]:
    scales = p.small("subscales") | p.small("suboffsets") << 4
    return scales, _woven(p.q, 2, 32), p.d, p.raw("offsets")


def _q3_k(p: _Parts) -> tuple[Tensor, ...]:
    s = p.small("subscales")
    return _woven(p.q >> 2, 1, 32), _woven(p.q, 2, 32), _woven(s, 4, 8), _woven(s >> 4, 2, 4), p.d


def _iq4_xs(p: _Parts) -> tuple[Tensor, ...]:
    s = p.small("subscales")
    return p.d, _woven(s >> 4, 2, 1), _woven(s, 4, 1), _woven(p.q, 4, 16)


# A signed byte is its code less the code of zero, which wraps around as two's complement does.
LAYOUTS: dict[str, Callable[[_Parts], tuple[Tensor, ...]]] = {
    "q2_k": _q2_k,
    "q3_k": _q3_k,
    "q4_k": lambda p: (*_affine_scales(p), _woven(p.q, 4, 32)),
    "q5_k": lambda p: (*_affine_scales(p), _woven(p.q >> 4, 1, 32), _woven(p.q, 4, 32)),
    "q6_k": lambda p: (
        _woven(p.q, 4, 64),
        _woven(p.q >> 4, 2, 32),
        p.small("subscales") - 128,
        p.d,
    ),
    "iq4_xs": _iq4_xs,
    "iq4_nl": lambda p: (p.d, _woven(p.q, 4, 16)),
    "q4_0": lambda p: (p.d, _woven(p.q, 4, 16)),
    "q4_1": lambda p: (p.d, p.raw("offsets", negated=True), _woven(p.q, 4, 16)),
    "q5_0": lambda p: (p.d, *_five_bits(p)),
    "q5_1": lambda p: (p.d, p.raw("offsets", negated=True), *_five_bits(p)),
    "q8_0": lambda p: (p.d, p.q - 127),
    "mxfp4": lambda p: (p.d, _woven(p.q, 4, 16)),
    "nvfp4": lambda p: (p.d, _woven(p.q, 4, 8)),
}


def kind_of(qtype: QType | None) -> Kind:
    return Kind[base_name(qtype).upper()]


def block_size(qtype: QType | None) -> int:
    """What a row's length must be a multiple of."""
    return GGML_QUANT_SIZES[kind_of(qtype)][0]


def as_blocks(packed: PackedTensor) -> Tensor:
    """[rows, bytes]."""
    fields = LAYOUTS[base_name(packed.qtype)](_Parts(packed))
    return torch.cat(fields, 1).view(packed.shape[0], -1)
