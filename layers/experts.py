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
            x = up(x, ups[expert], self.bias_of(up_name, expert), slot=expert)
            x = self.activate(x)
            x = x * used if tokens is None else x
            x = down(x, downs[expert], self.bias_of(down_name, expert), slot=expert) * share
            x = x.to(total.dtype)
            total = total + x if tokens is None else total.index_add_(0, tokens, x)
        return total

    def activate(self, x: Tensor) -> Tensor:
        """What lies between an expert's two products."""
        return self.gating(self, x) if self.has_gate else self.act_fn(x)

    def routing(
        self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
    ) -> tuple[Tensor, Tensor]:
        """From the arguments of a call: the tokens, and each expert's share in each of them."""
        shares = top_k_weights.new_zeros(len(hidden_states), len(self.matrices("down_proj")) + 1)
        # Some models mark a token that goes to no expert with the next index.
        indices = top_k_index.clamp(max=shares.shape[1] - 1)
        return hidden_states, shares.scatter_add_(1, indices, top_k_weights)[:, :-1]

    def bias_of(self, name: str, expert: int) -> Tensor | None:
        return getattr(self, f"{name}_bias")[expert] if self.has_bias else None


class QDenseExperts(QExperts):
    """Llama 4's. Each is given every token, multiplied by its share in it, which is mostly zero."""

    has_gate, has_bias, is_transposed = True, False, True

    @classmethod
    def adopt(cls, layer: nn.Module) -> Self:
        return super(QExperts, cls).adopt(layer)

    def activate(self, x: Tensor) -> Tensor:
        gate, up = x.chunk(2, -1)
        return up * self.act_fn(gate)

    def forward(self, hidden_states: Tensor) -> Tensor:  # type: ignore[override]
        (up_name, up), (down_name, down) = self.quantizers().items()
        ups, downs = self.matrices(up_name), self.matrices(down_name)
        outputs = [
            down(self.activate(up(x, ups[n], None, slot=n)), downs[n], None, slot=n)
            for n, x in enumerate(hidden_states.chunk(len(ups)))
        ]
        return torch.cat(outputs)

    def routing(self, hidden_states: Tensor) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        by_expert = hidden_states.unflatten(0, (len(self.matrices("down_proj")), -1))
        used = by_expert.any(-1).T.to(hidden_states.dtype)
        return by_expert.sum(0) / used.sum(1, keepdim=True).clamp(min=1), used
