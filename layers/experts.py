"""Quantized experts of a mixture-of-experts block, which transformers holds as 3-D parameters."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from qat.layers.base import QuantizedLayer
from qat.layers.grouped import sort_by_expert
from qat.layers.spec import LayerSpec
from qat.qtypes import hadamard


class QExperts(QuantizedLayer):
    """Replaces a module that follows transformers' experts interface.

    Each expert's matrices have their own weight scales. The tensor scales of inputs and gradients
    are shared by all experts, so one that calibration never reached has them too.

    Some models mark a token that goes to no expert with the index after the last expert's.
    """

    # These attributes come from the adopted module.
    has_gate: bool
    has_bias: bool
    is_transposed: bool
    act_fn: Callable[[Tensor], Tensor]
    down_proj: Tensor
    # These are methods of the adopted module's class, so they take the module first.
    apply_gate: Callable[[nn.Module, Tensor], Tensor]
    apply_post_norm: Callable[[nn.Module, Tensor, Tensor], Tensor] | None = None

    @staticmethod
    def accepts(module: nn.Module) -> bool:
        """Return whether `module` follows transformers' experts interface."""
        return all(hasattr(module, name) for name in ("has_gate", "is_transposed", "_apply_gate"))

    @classmethod
    def adopt(cls, layer: nn.Module) -> Self:
        adopted = super().adopt(layer)
        if not isinstance(layer, QExperts):
            float_class: Any = type(layer)
            adopted.apply_gate = float_class._apply_gate
            if getattr(layer, "has_post_expert_norm", False):
                adopted.apply_post_norm = float_class._apply_post_expert_norm
        return adopted

    def weight_names(self) -> tuple[str, ...]:
        if self.has_gate:
            return ("gate_up_proj", "down_proj")
        return ("up_proj", "down_proj")

    def matrices(self, name: str) -> tuple[Tensor, ...]:
        """Return each expert's weight as [out, in]."""
        return self.stacked(name).unbind(0)

    def stacked(self, name: str) -> Tensor:
        """Return a view of the parameter `name` as [experts, out, in]."""
        return self._transpose_if_stored_so(getattr(self, name))

    def from_matrices(self, matrices: Sequence[Tensor], shape: Sequence[int]) -> Tensor:
        return self._transpose_if_stored_so(torch.stack(tuple(matrices)))

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        tokens, top_k = top_k_index.shape
        expert_count = len(self.down_proj)
        # From here on there is a row for each pair of a token and an expert that it chose.
        choices = top_k_index.flatten().clamp(max=expert_count - 1).long()
        is_routed = top_k_index.flatten() < expert_count
        x = hidden_states[:, None].expand(-1, top_k, -1).flatten(0, 1)
        y = self._run_experts(x, choices, is_routed)
        if self.apply_post_norm is not None:
            y = self.apply_post_norm(self, y, choices)
        y = y.unflatten(0, (tokens, top_k)) * top_k_weights[..., None]
        return y.sum(1).to(hidden_states.dtype)

    def activate(self, x: Tensor) -> Tensor:
        """Apply the gate or the activation that lies between an expert's two products."""
        if self.has_gate:
            return self.apply_gate(self, x)
        return self.act_fn(x)

    def routing(
        self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Turn the arguments of a call into its tokens, and routing weights [tokens, experts]."""
        expert_count = len(self.matrices("down_proj"))
        # One more column collects the tokens that go to no expert.
        weights = top_k_weights.new_zeros(len(hidden_states), expert_count + 1)
        weights.scatter_add_(1, top_k_index.clamp(max=expert_count), top_k_weights)
        return hidden_states, weights[:, :-1]

    def bias_of(self, name: str, expert: int | Tensor) -> Tensor | None:
        """Return the bias that an expert, or each of several, adds after its product `name`."""
        biases = self._biases(name)
        if biases is None:
            return None
        return biases[expert]

    def _run_experts(self, x: Tensor, choices: Tensor, is_routed: Tensor) -> Tensor:
        """Send each row of `x` through the expert that `choices` names for it.

        Padding and rows that are not routed are zeroed, so they reach no amax and no gradient.
        """
        (up_name, up), (down_name, down) = self.quantizers().items()
        product, positions = sort_by_expert(choices, len(self.down_proj), _row_alignment(self.spec))
        rows = len(product.row_experts)
        is_used = is_routed.new_zeros(rows).index_copy(0, positions, is_routed)[:, None]

        x = x.new_zeros(rows, x.shape[1]).index_copy(0, positions, x).where(is_used, 0)
        x = up(x, self.stacked(up_name), self._biases(up_name), product, slot=None)
        x = self.activate(x).where(is_used, 0)
        y: Tensor = down(x, self.stacked(down_name), self._biases(down_name), product, slot=None)
        return y.index_select(0, positions).where(is_routed[:, None], 0)

    def _transpose_if_stored_so(self, stack: Tensor) -> Tensor:
        if self.is_transposed:
            return stack.mT
        return stack

    def _biases(self, name: str) -> Tensor | None:
        if not self.has_bias:
            return None
        biases: Tensor = getattr(self, f"{name}_bias")
        return biases


class QDenseExperts(QExperts):
    """Replaces Llama 4's experts, which are called with [experts * tokens, width].

    Each expert is given every token, multiplied by its routing weight, which is mostly zero.
    """

    has_gate = True
    has_bias = False
    is_transposed = True

    @classmethod
    def adopt(cls, layer: nn.Module) -> Self:
        # The module lacks the interface's methods, which `QExperts.adopt` would take over.
        return super(QExperts, cls).adopt(layer)

    def activate(self, x: Tensor) -> Tensor:
        gate, up = x.chunk(2, -1)
        return up * self.act_fn(gate)

    def forward(self, hidden_states: Tensor) -> Tensor:  # type: ignore[override]
        rows = torch.arange(len(hidden_states), device=hidden_states.device)
        tokens = max(len(rows) // len(self.down_proj), 1)
        is_routed = torch.ones_like(rows, dtype=torch.bool)
        return self._run_experts(hidden_states, rows // tokens, is_routed)

    def routing(self, hidden_states: Tensor) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        """Return each token's mean over the experts that it reaches, and a 1 for each of those."""
        by_expert = hidden_states.unflatten(0, (len(self.matrices("down_proj")), -1))
        reached = by_expert.any(-1).T.to(hidden_states.dtype)
        return by_expert.sum(0) / reached.sum(1, keepdim=True).clamp(min=1), reached


def _row_alignment(spec: LayerSpec) -> int:
    """Return the multiple at which experts' rows must start, to share no scale or rotation."""
    sizes = []
    # The operands of dW are blocked along the tokens.
    for qtype in (spec.dw_grad or spec.grad, spec.dw_input):
        if qtype:
            sizes.append(qtype.format.block[1])
    # The others are blocked along the channels, but a 2-D block spans several tokens too.
    for qtype in (spec.input, spec.output, spec.dx_grad or spec.grad):
        if qtype:
            sizes.append(qtype.format.block[0])
    if spec.hadamard:
        sizes.append(hadamard.SIZE)
    return math.lcm(1, *sizes)
