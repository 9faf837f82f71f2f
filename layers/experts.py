"""The experts of a mixture-of-experts block, as transformers fuses them into 3-D parameters."""

from collections.abc import Callable, Sequence
from typing import Self

import torch
from torch import Tensor, nn

from qat.layers.base import QuantizedLayer


class QExperts(QuantizedLayer):
    """Each expert's matrices have their own weight scales. Frozen input scales are shared by all,
    so an expert that calibration never reached has one too."""

    has_gate: bool
    has_bias: bool
    is_transposed: bool
    act_fn: Callable[[Tensor], Tensor]
    gating: Callable[[nn.Module, Tensor], Tensor]

    @staticmethod
    def accepts(module: nn.Module) -> bool:
        """Whether `module` follows transformers' experts interface."""
        known = all(hasattr(module, a) for a in ("has_gate", "is_transposed", "_apply_gate"))
        return known and not getattr(module, "has_post_expert_norm", False)

    @classmethod
    def adopt(cls, layer: nn.Module) -> Self:
        new = super().adopt(layer)
        if not isinstance(layer, QExperts):
            new.gating = type(layer)._apply_gate  # type: ignore[attr-defined]
        return new

    def weight_names(self) -> tuple[str, ...]:
        return ("gate_up_proj" if self.has_gate else "up_proj", "down_proj")

    def matrices(self, name: str) -> tuple[Tensor, ...]:
        """Each expert's weight as [out, in]."""
        stack: Tensor = getattr(self, name)
        return (stack.mT if self.is_transposed else stack).unbind(0)

    def from_matrices(self, matrices: Sequence[Tensor], shape: Sequence[int]) -> Tensor:
        stack = torch.stack(tuple(matrices))
        return stack.mT if self.is_transposed else stack

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        (up_name, up), (down_name, down) = self.quantizers().items()
        ups, downs = self.matrices(up_name), self.matrices(down_name)
        total = torch.zeros_like(hidden_states)
        # An expert without tokens runs too: it then has a gradient, which other processes await.
        for expert in range(len(ups)):
            routed = top_k_index == expert
            share = (top_k_weights * routed).sum(-1, keepdim=True)
            used = routed.any(-1, keepdim=True)
            if torch.compiler.is_compiling():  # shapes must not depend on the routing
                tokens, x = None, hidden_states * used
            else:
                tokens = used[:, 0].nonzero()[:, 0]
                x, share = hidden_states[tokens], share[tokens]
            x = up(x, ups[expert], self._bias(up_name, expert), slot=expert)
            x = self.gating(self, x) if self.has_gate else self.act_fn(x)
            x = x * used if tokens is None else x
            x = down(x, downs[expert], self._bias(down_name, expert), slot=expert) * share
            x = x.to(total.dtype)
            total = total + x if tokens is None else total.index_add_(0, tokens, x)
        return total

    def _bias(self, name: str, expert: int) -> Tensor | None:
        return getattr(self, f"{name}_bias")[expert] if self.has_bias else None
