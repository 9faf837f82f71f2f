"""Tensors stored at their format's true size."""

from dataclasses import dataclass

import torch
from torch import Tensor

from qat.qtypes import noise, reference
from qat.qtypes.backends import backend_for
from qat.qtypes.blocks import Layout, layout_of, runs
from qat.qtypes.codes import Scaling, Stream, code_values, pack_bits, to_codes
from qat.qtypes.descriptor import QType
from qat.qtypes.elements import levels
from qat.qtypes.ops import check_operand, is_watched, tensor_range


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
        if self.qtype.format.element is None:
            return self.parts["values"].clone()
        codes = self.parts["codes"]
        kernels = (
            reference
            if is_watched(codes) or not codes.numel()
            else backend_for(codes.device.type, None)
        )
        values: Tensor = kernels.unpack(*self.streams(), self.dtype)
        return values.view(self.shape)

    def streams(self) -> tuple[Stream, Scaling, Layout]:
        """What the kernels read."""
        fmt, codes = self.qtype.format, self.parts["codes"]
        assert fmt.element is not None
        layout = layout_of(self.shape, fmt, self.dim)
        if fmt.elementwise:  # any blocks serve
            layout = runs(self.shape, -1, max((1, *self.shape[-1:])))
        elements = Stream(codes, code_values(fmt.element, codes.device))
        return elements, fmt.rule.streams(self.parts, fmt), layout


def pack(
    x: Tensor,
    qtype: QType | str,
    dim: int | None = None,
    *,
    whole_range: Tensor | None = None,
    block_ranges: Tensor | None = None,
) -> PackedTensor:
    """Quantize `x` as `fake_quantize` does, and keep only the codes and scales.

    Args:
        x: A floating-point tensor.
        qtype: A format, or its descriptor.
        dim: The axis along which blocks run; by default the last, or that of `QType.dim`.
        whole_range: Replaces the measured range behind a tensor scale.
        block_ranges: Replace the measured ranges of the blocks.

    Returns:
        The tensor at its format's true size. A block with a NaN or an infinity has a NaN scale.

    Raises:
        ValueError: The format is unknown, or has no way to store a NaN that `x` holds.
    """
    dim = getattr(qtype, "axis", -1) if dim is None else dim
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
