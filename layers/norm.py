"""Fused RMSNorm and LayerNorm, which keep each family's order of casts."""

from functools import partial
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from qat.layers import apex
from qat.layers.base import shallow_copy
from qat.layers.sources import with_source

# A style says when the fp32 result is cast down; see `_apply_weight`.
RMS_STYLES = ("llama", "olmo", "gemma", "t5")


def epsilon_of(norm: Any) -> float:
    """Return a norm's epsilon, under whichever name its family uses."""
    for name in ("variance_epsilon", "epsilon"):
        if hasattr(norm, name):
            return float(getattr(norm, name))
    return float(norm.eps)


def rms_norm(style: str, x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Return the values of an RMSNorm of this style. No gradient passes through the RMS."""
    return _normalise(style, x, _inverse_rms(x, eps), weight)


class FusedRMSNorm(nn.Module):
    """An RMSNorm in one of the `RMS_STYLES`, on apex's kernel or on torch's.

    Torch fuses it on a GPU only. On a CPU, our own backward needs less memory than torch's.
    """

    weight: Tensor
    eps: float
    style: str
    kernel: nn.Module | None

    @classmethod
    def from_native_module(cls, norm: Any, style: str = "llama", backend: str = "torch") -> Self:
        """Return a fused norm that shares the parameters and hooks of `norm`."""
        fused: Self = shallow_copy(norm, cls)
        fused.eps = epsilon_of(norm)
        fused.style = style
        kernel = None
        if backend == "apex":
            apex_norm = apex.part("normalization.FusedRMSNorm")
            kernel = apex_norm(norm.weight.shape, eps=fused.eps, elementwise_affine=False)
        _set_kernel(fused, kernel)
        return fused

    def forward(self, x: Tensor) -> Tensor:
        if self.kernel is not None:
            with torch.autocast(x.device.type, enabled=False):  # apex would cast its input down
                return _apply_weight(self.style, self.kernel(_upcast(x)), self.weight, x.dtype)
        if not x.is_cpu:
            return self._torch_forward(x)
        inverse_rms = _inverse_rms(x, self.eps)
        if not torch.is_grad_enabled():
            return _normalise(self.style, x, inverse_rms, self.weight)
        y = _RMSNorm.apply(x, inverse_rms, self.weight, self.style)
        return with_source(y, partial(_normalise, self.style), x, inverse_rms, self.weight)

    def _torch_forward(self, x: Tensor) -> Tensor:
        normalised = F.rms_norm(_upcast(x), self.weight.shape, None, self.eps)
        return _apply_weight(self.style, normalised, self.weight, x.dtype)

    def extra_repr(self) -> str:
        return f"{tuple(self.weight.shape)}, eps={self.eps}, style={self.style}"


class FusedLayerNorm(nn.LayerNorm):
    """An `nn.LayerNorm` on torch's kernel, on apex's, or as a `group_norm` of one group."""

    backend: str
    kernel: nn.Module

    @classmethod
    def from_native_module(cls, norm: nn.LayerNorm, backend: str = "torch") -> Self:
        """Return a fused norm that shares the parameters and hooks of `norm`."""
        fused: Self = shallow_copy(norm, cls)
        fused.backend = backend
        # A family's own class may lack the attributes that `nn.LayerNorm` reads.
        fused.eps = epsilon_of(norm)
        fused.elementwise_affine = True
        fused.normalized_shape = tuple(norm.weight.shape)
        if backend == "apex":
            apex_norm = apex.part("normalization.FusedLayerNorm")
            _set_kernel(fused, apex_norm(fused.normalized_shape, eps=fused.eps))
        return fused

    def forward(self, input: Tensor) -> Tensor:
        if self.backend == "apex":
            return self._apex_forward(input)
        if self.backend == "group_norm":
            tokens = input.reshape(-1, len(self.weight))
            return F.group_norm(tokens, 1, self.weight, self.bias, self.eps).view(input.shape)
        return super().forward(input)

    def _apex_forward(self, x: Tensor) -> Tensor:
        parameters = {"weight": _upcast(self.weight), "bias": _upcast(self.bias)}
        with torch.autocast(x.device.type, enabled=False):  # apex would cast its input down
            y: Tensor = torch.func.functional_call(self.kernel, parameters, (_upcast(x),))
        if x.is_cuda and torch.is_autocast_enabled("cuda"):
            return y  # there, torch's own norm gives fp32 too
        return y.to(x.dtype)


class _RMSNorm(torch.autograd.Function):
    """An RMSNorm that saves its input and one number for each token, and recomputes the rest."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, inverse_rms: Tensor, weight: Tensor, style: str) -> Tensor:
        ctx.style = style
        ctx.save_for_backward(x, inverse_rms, weight)
        return _normalise(style, x, inverse_rms, weight)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        """With n = x / rms and g = dy * weight, dx is (g - n * mean(g * n)) / rms."""
        x, inverse_rms, weight = ctx.saved_tensors
        width = x.shape[-1]
        weight = _upcast(weight)
        if ctx.style == "gemma":
            weight = weight + 1
        dy = _upcast(dy)
        normalised = _upcast(x) * inverse_rms
        dw_by_token = dy * normalised
        mean = (dw_by_token @ weight.to(dw_by_token.dtype)).unsqueeze(-1) / width
        dx = torch.addcmul(dy * weight, normalised, mean, value=-1) * inverse_rms
        dw = None
        if ctx.needs_input_grad[2]:
            dw = dw_by_token.reshape(-1, width).sum(0)
        return dx, None, dw, None


def _set_kernel(norm: nn.Module, kernel: nn.Module | None) -> None:
    """Set `norm.kernel` without making it a child, so that the module tree stays as it was."""
    vars(norm)["kernel"] = kernel


def _inverse_rms(x: Tensor, eps: float) -> Tensor:
    return torch.rsqrt(_upcast(x.detach()).pow(2).mean(-1, keepdim=True) + eps)


def _normalise(style: str, x: Tensor, inverse_rms: Tensor, weight: Tensor) -> Tensor:
    return _apply_weight(style, _upcast(x) * inverse_rms, weight, x.dtype)


def _apply_weight(style: str, normalised: Tensor, weight: Tensor, dtype: torch.dtype) -> Tensor:
    """Multiply fp32 values by the weight, and cast them down where the family itself does."""
    if style == "llama":
        return weight * normalised.to(dtype)
    if style == "t5":
        return weight * normalised.to(weight.dtype)
    if style == "gemma":
        return (normalised * (1.0 + _upcast(weight))).to(dtype)
    return (normalised * weight).to(dtype)  # olmo


def _upcast(x: Tensor) -> Tensor:
    """Return `x` in at least fp32."""
    if x.dtype in (torch.float32, torch.float64):
        return x
    return x.float()
