"""`pack` and `PackedTensor`, which store a quantized tensor at its format's true size."""

from dataclasses import dataclass

import torch
from torch import Tensor

from qat.qtypes import noise, reference
from qat.qtypes.blocks import Layout, layout_of, layout_of_runs
from qat.qtypes.codes import Scaling, Stream, code_values
from qat.qtypes.descriptor import QType
from qat.qtypes.elements import Element, levels
from qat.qtypes.ops import check_operand, kernel_for, tensor_range


@dataclass(frozen=True, eq=False)
class PackedTensor:
    """The codes and scales of a quantized tensor."""

    qtype: QType
    shape: tuple[int, ...]
    dtype: torch.dtype
    dim: int
    """The axis along which the blocks run."""
    parts: dict[str, Tensor]
    """The stored arrays. `codes` is in the tensor's order; the rule's own parts, such as `scales`,
    `zeros` and doubling bits, are in the blocks' order."""

    @property
    def nbytes(self) -> int:
        """The size of all the parts together."""
        return sum(part.nbytes for part in self.parts.values())

    def unpack(self) -> Tensor:
        """Return the values that `fake_quantize` gives."""
        if self.qtype.format.element is None:
            return self.parts["values"].clone()
        codes = self.parts["codes"]
        unpack = reference.unpack
        if codes.numel() > 0:  # a kernel needs some memory to point at
            unpack = kernel_for(codes, "unpack")
        elements, scaling, layout = self.streams()
        return unpack(elements, scaling, layout, self.dtype).view(self.shape)

    def streams(self) -> tuple[Stream, Scaling, Layout]:
        """Return the elements, their scaling and their layout, as the kernels read them."""
        fmt = self.qtype.format
        assert fmt.element is not None
        if fmt.elementwise:
            # Any blocks give the same values, so make each row one block.
            row_length = max((1, *self.shape[-1:]))
            layout = layout_of_runs(self.shape, -1, row_length)
        else:
            layout = layout_of(self.shape, fmt, self.dim)
        codes = self.parts["codes"]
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
        whole_range: Replaces the measured range (usually the amax) behind a tensor scale.
        block_ranges: Replace the measured ranges of the blocks.

    Returns:
        The tensor at its format's true size. A block with a NaN or an infinity has a NaN scale.

    Raises:
        ValueError: The format is unknown, or has no way to store a NaN that `x` holds.
    """
    if dim is None:
        dim = getattr(qtype, "axis", -1)
    check_operand(x, dim)
    x = x.detach()
    qtype = QType(qtype)
    fmt = qtype.format
    if fmt.element is None:
        return PackedTensor(qtype, tuple(x.shape), x.dtype, dim, {"values": x.clone()})

    if not fmt.has_tensor_scale:
        whole_range = None
    elif whole_range is None:
        whole_range = tensor_range(x, qtype)
    seed = None
    if fmt.stochastic:
        seed = noise.new_seed(x.device)
    if fmt.elementwise and not _has_code_for_nan(fmt.element) and not x.isfinite().all():
        raise ValueError(f"{qtype} has no code for the NaN or infinity in this tensor")
    parts = kernel_for(x, "pack")(x, fmt, dim, whole_range, block_ranges, seed)
    return PackedTensor(qtype, tuple(x.shape), x.dtype, dim, parts)


def _has_code_for_nan(element: Element) -> bool:
    """Return whether the levels of `element` leave a code unused."""
    magnitude_bits = element.bits - int(element.sign_bit)
    return len(levels(element)) != 1 << magnitude_bits
