"""RMSNorm and LayerNorm that keep each family's order of casts and save less for backward."""

from functools import partial
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from qat.layers import apex
from qat.layers.base import shallow_copy
from qat.layers.sources import with_source

RMS_STYLES = ("llama", "olmo", "gemma", "t5")


def epsilon_of(norm: Any) -> float:
    name = next((n for n in ("variance_epsilon", "epsilon") if hasattr(norm, n)), "eps")
    return float(getattr(norm, name))


def rms_norm(style: str, x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return _normalise(style, x, _factor(x, eps), weight)


class FusedRMSNorm(nn.Module):
    """`style` says when the fp32 result is narrowed: before the weight ("llama"), after it
    ("olmo"), after 1 + weight ("gemma"), or before the weight and to its dtype ("t5")."""

    weight: Tensor
    eps: float
    style: str
    kernel: nn.Module | None

    @classmethod
    def from_native_module(cls, norm: Any, style: str = "llama", backend: str = "torch") -> Self:
        new: Self = shallow_copy(norm, cls)
        new.eps, new.style = epsilon_of(norm), style
        vars(new)["kernel"] = None  # not a child, so the module tree stays as it was
        if backend == "apex":
            build = apex.part("normalization.FusedRMSNorm")
            vars(new)["kernel"] = build(norm.weight.shape, eps=new.eps, elementwise_affine=False)
        return new

    def forward(self, x: Tensor) -> Tensor:
        if self.kernel is not None:
            with torch.autocast(x.device.type, enabled=False):  # apex would cast its input down
                return _weigh(self.kernel(_wide(x)), self.weight, x.dtype, self.style)
        if not x.is_cpu:  # torch fuses this on a GPU only
            normal = F.rms_norm(_wide(x), self.weight.shape, None, self.eps)
            return _weigh(normal, self.weight, x.dtype, self.style)
        factor = _factor(x, self.eps)
        if not torch.is_grad_enabled():
            return _normalise(self.style, x, factor, self.weight)
        y = _RMSNorm.apply(x, factor, self.weight, self.style)
        return with_source(y, partial(_normalise, self.style), x, factor, self.weight)

    def extra_repr(self) -> str:
        return f"{tuple(self.weight.shape)}, eps={self.eps}, style={self.style}"


class FusedLayerNorm(nn.LayerNorm):
    """`nn.LayerNorm` on torch's kernel, on apex's, or as a `group_norm` of one group."""

    backend: str
    kernel: nn.Module

    @classmethod
    def from_native_module(cls, norm: nn.LayerNorm, backend: str = "torch") -> Self:
        new: Self = shallow_copy(norm, cls)
        new.backend, new.eps, new.elementwise_affine = backend, epsilon_of(norm), True
        new.normalized_shape = tuple(norm.weight.shape)
        if backend == "apex":
            build = apex.part("normalization.FusedLayerNorm")
            vars(new)["kernel"] = build(new.normalized_shape, eps=new.eps)
        return new

    def forward(self, input: Tensor) -> Tensor:
        if self.backend == "apex":
            # Under autocast, torch's gives fp32 on a GPU, and apex would cast its input down.
            widens = input.is_cuda and torch.is_autocast_enabled("cuda")
            own = {"weight": _wide(self.weight), "bias": _wide(self.bias)}
            with torch.autocast(input.device.type, enabled=False):
                result: Tensor = torch.func.functional_call(self.kernel, own, (_wide(input),))
            return result if widens else result.to(input.dtype)
        if self.backend == "group_norm":
            tokens = input.reshape(-1, len(self.weight))
            return F.group_norm(tokens, 1, self.weight, self.bias, self.eps).view(input.shape)
        return super().forward(input)


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, factor: Tensor, weight: Tensor, style: str) -> Tensor:
        ctx.style = style
        ctx.save_for_backward(x, factor, weight)
        return _normalise(style, x, factor, weight)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, factor, weight = ctx.saved_tensors
        gain = _wide(weight) + 1 if ctx.style == "gemma" else _wide(weight)
        normal, dy = _wide(x) * factor, _wide(dy)
        aligned = dy * normal
        along = (aligned @ gain.to(aligned.dtype)).unsqueeze(-1) / x.shape[-1]
        dx = torch.addcmul(dy * gain, normal, along, value=-1) * factor
        dw = aligned.reshape(-1, x.shape[-1]).sum(0) if ctx.needs_input_grad[2] else None
        return dx, None, dw, None


def _factor(x: Tensor, eps: float) -> Tensor:
    return torch.rsqrt(_wide(x.detach()).pow(2).mean(-1, keepdim=True) + eps)


def _normalise(style: str, x: Tensor, factor: Tensor, weight: Tensor) -> Tensor:
    return _weigh(_wide(x) * factor, weight, x.dtype, style)


def _weigh(normal: Tensor, weight: Tensor, dtype: torch.dtype, style: str) -> Tensor:
    if style in ("llama", "t5"):
        return weight * normal.to(dtype if style == "llama" else weight.dtype)
    return (normal * (1.0 + _wide(weight) if style == "gemma" else weight)).to(dtype)


def _wide(x: Tensor) -> Tensor:
    return x if x.dtype in (torch.float32, torch.float64) else x.float()
