"""An adapter trains in place of a frozen weight: it learns block scales, and a low-rank update."""

from typing import Any

import torch
from torch import Tensor, nn

from qat.layers.core import Operand
from qat.layers.sources import Source
from qat.qtypes import QType, reference
from qat.qtypes.blocks import Adaptation, Layout, layout_of
from qat.qtypes.kernels.operands import FLOATS
from qat.qtypes.ops import detached, is_watched, kernel_for
from qat.qtypes.sharding import is_sharded

# On a CPU, keeping the adapted values of a smaller weight is faster than making them again in
# backward. From this size on, their allocation alone costs more.
_LEAST_FUSED_ON_CPU = 2**23


class Adapter(nn.Module):
    """Turns W into (W + up @ down) * exp(log_gain), which is then quantized as one matrix.

    `log_gain` is the logarithm of a learned multiplier for each block's scale. It multiplies the
    block's values and its range alike, so it changes the scale and leaves the codes alone. Since
    the quantizer sees only the result, merging the adapter changes no bit.

    W may be held here, as a child called `compact`, in less memory than the layer's own parameter
    would take. It then takes the place of the `weight` that the methods are given.
    """

    def __init__(self, weight: Tensor, qtype: QType | None, rank: int) -> None:
        super().__init__()
        self.layout: Layout | None = None
        self.log_gain: nn.Parameter | None = None
        self.down: nn.Parameter | None = None
        self.up: nn.Parameter | None = None
        device = weight.device
        if qtype is not None and not qtype.format.elementwise:
            self.layout = layout_of(weight.shape, qtype.format, -1)
            zeros = torch.zeros(*self.layout.counts, 1, device=device, dtype=torch.float32)
            self.log_gain = nn.Parameter(zeros)
        if rank:
            rows, columns = weight.shape
            self.down = nn.Parameter(_random_start(rank, columns, device))
            self.up = nn.Parameter(torch.zeros(rows, rank, device=device, dtype=torch.float32))

    def has_learned(self) -> bool:
        """Return whether the adapter changes the weight, which a new one does not."""
        for parameter in (self.log_gain, self.up):
            if parameter is not None and parameter.any():
                return True
        return False

    def forward(self, weight: Tensor, block_ranges: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """Return the adapted weight, and the ranges of its blocks if some were given."""
        dtype = self._dtype(weight)
        weight = self._base(weight)
        layout = self._layout(weight)
        if self._has_kernels(weight):
            adaptation = _adaptation(*self._detached_parameters())
            values = kernel_for(weight, "adapt")(detached(weight), layout, adaptation, dtype)
            adapted = self._with_gradients(values, weight)
        else:  # autograd differentiates plain torch, which a compiler or a DTensor can follow
            adaptation = _adaptation(*map(_with_reduced_gradient, self._all_parameters()))
            adapted = reference.adapt(weight, layout, adaptation, dtype)
        if block_ranges is not None and adaptation.multipliers is not None:
            block_ranges = block_ranges * _local_shard(adaptation.multipliers.detach())
        return adapted, block_ranges

    def can_round(self, weight: Tensor) -> bool:
        """Return whether `rounded` gives what rounding the result of `forward` would."""
        return self._dtype(weight) == torch.float32 and self._has_kernels(weight)

    def rounded(
        self,
        weight: Tensor,
        qtype: QType | None,
        amax: Tensor | None,
        block_ranges: Tensor | None,
        dtype: torch.dtype,
    ) -> Operand:
        """Adapt and round the weight in one pass, without ever holding the adapted values.

        The operand's `value` is the rounded weight too, with a straight-through gradient.
        """
        weight = self._base(weight)
        layout = self._layout(weight)
        parameters = self._detached_parameters()

        def adapt_and_round(weight: Tensor) -> Tensor:
            adaptation = _adaptation(*parameters)
            if qtype is None:
                return kernel_for(weight, "adapt")(weight, layout, adaptation, dtype)
            quantize = kernel_for(weight, "quantize_adapted")
            return quantize(weight, qtype.format, amax, block_ranges, adaptation, dtype)

        source = Source(adapt_and_round, (detached(weight),))
        rounded = adapt_and_round(*source.parts)
        if getattr(self._modules.get("compact"), "makes_a_copy", False):
            # Backward holds that copy anyway, so a little more memory spares it a pass.
            source = Source(detached, (rounded,))
        return Operand(self._with_gradients(rounded, weight), rounded, amax, source=source)

    def straight_through(self, weight: Tensor, rounded: Tensor) -> Tensor:
        """Return the values of `rounded`, with the gradients of the adapted `weight`."""
        return self._with_gradients(rounded, self._base(weight))

    def _with_gradients(self, values: Tensor, base: Tensor) -> Tensor:
        if not torch.is_grad_enabled():
            return values
        adapted: Tensor = _Adapted.apply(values, self._layout(base), base, *self._all_parameters())
        return adapted

    def _base(self, weight: Tensor) -> Tensor:
        """Return W."""
        compact = self._modules.get("compact")
        if compact is None:
            return weight
        base: Tensor = compact()
        return base

    def _dtype(self, weight: Tensor) -> torch.dtype:
        """Return the dtype of the adapted weight."""
        if "compact" in self._modules:
            return torch.float32
        return weight.dtype

    def _layout(self, weight: Tensor) -> Layout:
        if self.layout is None:
            return Layout(1, weight.shape[0], weight.shape[1], 1, 1)
        return self.layout

    def _all_parameters(self) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
        return self.log_gain, self.up, self.down

    def _detached_parameters(self) -> list[Tensor | None]:
        return [None if tensor is None else tensor.detach() for tensor in self._all_parameters()]

    def _has_kernels(self, weight: Tensor) -> bool:
        """Return whether the fused kernels serve. They need plain tensors that nothing traces."""
        parameters = [tensor for tensor in self._all_parameters() if tensor is not None]
        if not parameters or weight.dtype not in FLOATS or is_watched(weight):
            return False
        if weight.is_cpu and weight.numel() < _LEAST_FUSED_ON_CPU:
            return False
        return all(
            tensor.dtype == torch.float32 and not is_sharded(tensor) for tensor in parameters
        )


class _Adapted(torch.autograd.Function):
    """Takes given values for the adapted weight, and differentiates the adapter in one pass."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, layout: Layout, *inputs: Tensor | None) -> Tensor:
        ctx.layout = layout
        ctx.save_for_backward(*inputs)
        return values.detach()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Any) -> tuple[Tensor | None, ...]:
        weight, log_gain, up, down = ctx.saved_tensors
        trains_weight = ctx.needs_input_grad[2]
        dtype = None
        if up is not None and grad.dtype == torch.bfloat16 and not trains_weight:
            dtype = torch.bfloat16  # only two thin products read it
        elif up is not None or trains_weight:
            dtype = torch.float32

        weight_grad = log_grad = up_grad = down_grad = None
        if log_gain is not None:
            gradients = kernel_for(grad, "adapted_gradients")
            adaptation = _adaptation(log_gain, up, down)
            grad, log_grad = gradients(grad, weight, ctx.layout, adaptation, dtype)
        if up is not None:
            grad = grad.to(dtype)
            up_grad = grad @ down.to(dtype).T
            down_grad = up.to(dtype).T @ grad
        if trains_weight:
            weight_grad = grad
        return None, None, weight_grad, log_grad, up_grad, down_grad


def _adaptation(log_gain: Tensor | None, up: Tensor | None, down: Tensor | None) -> Adaptation:
    if log_gain is None:
        return Adaptation(None, up, down)
    return Adaptation(log_gain.exp(), up, down)


def _random_start(rank: int, columns: int, device: torch.device) -> Tensor:
    """Return the first values of `down`.

    They are drawn on the CPU, since each kind of device gives other numbers for the same seed.
    """
    if device.type == "meta":  # a model without values must not advance the random state
        return torch.empty(rank, columns, device=device, dtype=torch.float32)
    values = torch.randn(rank, columns, device="cpu", dtype=torch.float32) * rank**-0.5
    return values.to(device)


def _with_reduced_gradient(parameter: Any) -> Tensor | None:
    """Return the parameter such that, under tensor parallelism, backward sums partial gradients."""
    if is_sharded(parameter):
        return parameter.redistribute(placements=parameter.placements)
    return parameter


def _local_shard(tensor: Any) -> Tensor:
    if is_sharded(tensor):
        return tensor.to_local()
    return tensor
