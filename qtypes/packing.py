"""Tensors stored at their format's true size."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from qat.qtypes import noise, reference
from qat.qtypes.blocks import layout_of
from qat.qtypes.codes import pack_bits, to_codes, unpack_elements
from qat.qtypes.descriptor import QType
from qat.qtypes.elements import levels
from qat.qtypes.ops import check_operand, tensor_range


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
        elements = layout.split(unpack_elements(parts["codes"], fmt.element, math.prod(self.shape)))
        scales = fmt.rule.load(parts, (1, 1, 1) if fmt.elementwise else layout.counts, fmt)
        encoded = reference.Encoded(elements, scales, scales.stored.isnan())
        return layout.join(reference.decode(encoded, fmt, self.dtype), self.shape)


def pack(
    x: Tensor,
    qtype: QType | str,
    dim: int = -1,
    *,
    whole_range: Tensor | None = None,
    block_ranges: Tensor | None = None,
) -> PackedTensor:
    """Quantize `x` as `fake_quantize` does, and keep only the codes and scales.

    Args:
        x: A floating-point tensor.
        qtype: A format, or its descriptor.
        dim: The axis along which blocks run.
        whole_range: Replaces the measured range behind a tensor scale.
        block_ranges: Replace the measured ranges of the blocks.

    Returns:
        The tensor at its format's true size. A block with a NaN or an infinity has a NaN scale.

    Raises:
        ValueError: The format is unknown, or has no way to store a NaN that `x` holds.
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
    elements, scales, broken = reference.encode(x, fmt, dim, whole_range, block_ranges, seed)

    if not fmt.elementwise:
        scales = scales._replace(stored=scales.stored.masked_fill(broken, torch.nan))
    elif broken.any():
        if len(levels(fmt.element)) == 1 << (fmt.element.bits - fmt.element.sign_bit):
            raise ValueError(f"{qtype} has no code for the NaN or infinity in this tensor")
        elements = elements.masked_fill(broken, torch.nan)
    codes = to_codes(layout_of(x.shape, fmt, dim).join(elements, x.shape), fmt.element)
    parts = {"codes": pack_bits(codes, fmt.element.bits), **fmt.rule.store(scales, fmt)}
    return PackedTensor(qtype, tuple(x.shape), x.dtype, dim, parts)
