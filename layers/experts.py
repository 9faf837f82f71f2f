"""The experts of a mixture-of-experts block, as transformers fuses them into 3-D parameters."""

import math
from collections.abc import Callable, Sequence
from typing import Self

import torch
from torch import Tensor, nn

from qat.layers.base import QuantizedLayer
from qat.layers.grouped import sort_by_expert
from qat.layers.spec import LayerSpec
from qat.qtypes import hadamard


class QExperts(QuantizedLayer):
    """Each expert's matrices have their own weight scales. The tensor scales of inputs and
    gradients are shared by all, so an expert that calibration never reached has one too."""

    has_gate: bool
    has_bias: bool
    is_transposed: bool
    act_fn: Callable[[Tensor], Tensor]
    gating: Callable[[nn.Module, Tensor], Tensor]
    finishing: Callable[[nn.Module, Tensor, Tensor], Tensor] | None = None
    down_proj: Tensor

    @staticmethod
    def accepts(module: nn.Module) -> bool:
        """Whether `module` follows transformers' experts interface."""
        return all(hasattr(module, a) for a in ("has_gate", "is_transposed", "_apply_gate"))

    @classmethod
    def adopt(cls, layer: nn.Module) -> Self:
        new = super().adopt(layer)
        if not isinstance(layer, QExperts):
            new.gating = type(layer)._apply_gate  # type: ignore[attr-defined]
            if getattr(layer, "has_post_expert_norm", False):
                new.finishing = type(layer)._apply_post_expert_norm  # type: ignore[attr-defined]
        return new

    def weight_names(self) -> tuple[str, ...]:
        return ("gate_up_proj" if self.has_gate else "up_proj", "down_proj")

    def matrices(self, name: str) -> tuple[Tensor, ...]:
        """Each expert's weight as [out, in]."""
        return self._stack(name).unbind(0)

    def from_matrices(self, matrices: Sequence[Tensor], shape: Sequence[int]) -> Tensor:
        stack = torch.stack(tuple(matrices))
        return stack.mT if self.is_transposed else stack

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        (tokens, each), count = top_k_index.shape, len(self.down_proj)
        # Some models mark a token that goes to no expert with the next index.
        choices, real = (
            top_k_index.flatten().clamp(max=count - 1).long(),
            top_k_index.flatten() < count,
        )
        y = self._run(hidden_states[:, None].expand(-1, each, -1).flatten(0, 1), choices, real)
        if self.finishing is not None:
            y = self.finishing(self, y, choices)
        y = y.unflatten(0, (tokens, each)) * top_k_weights[..., None]
        return y.sum(1).to(hidden_states.dtype)

    def _run(self, x: Tensor, choices: Tensor, real: Tensor) -> Tensor:
        """Each row through its expert. Those that are not `real` reach no range and no gradient."""
        (up_name, up), (down_name, down) = self.quantizers().items()
        product, places = sort_by_expert(choices, len(self.down_proj), _token_block(self.spec))
        rows = len(product.owners)
        used = real.new_zeros(rows).index_copy(0, places, real)[:, None]
        x = x.new_zeros(rows, x.shape[1]).index_copy(0, places, x).where(used, 0)
        x = self.activate(up(x, self._stack(up_name), self._biases(up_name), product, None))
        y: Tensor = down(
            x.where(used, 0), self._stack(down_name), self._biases(down_name), product, None
        )
        return y.index_select(0, places).where(real[:, None], 0)

    def _stack(self, name: str) -> Tensor:
        stack: Tensor = getattr(self, name)
        return stack.mT if self.is_transposed else stack

    def _biases(self, name: str) -> Tensor | None:
        return getattr(self, f"{name}_bias") if self.has_bias else None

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
        rows = torch.arange(len(hidden_states), device=hidden_states.device)
        choices = rows // max(len(rows) // len(self.down_proj), 1)
        return self._run(hidden_states, choices, torch.ones_like(rows, dtype=torch.bool))

    def routing(self, hidden_states: Tensor) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        by_expert = hidden_states.unflatten(0, (len(self.matrices("down_proj")), -1))
        used = by_expert.any(-1).T.to(hidden_states.dtype)
        return by_expert.sum(0) / used.sum(1, keepdim=True).clamp(min=1), used


def _token_block(spec: LayerSpec) -> int:
    """How many rows in a run may share a scale or a rotation."""
    by_token = [spec.dw_grad or spec.grad, spec.dw_input]
    by_channel = [spec.input, spec.output, spec.dx_grad or spec.grad]
    sizes = [q.format.block[1] for q in by_token if q] + [
        q.format.block[0] for q in by_channel if q
    ]
    return math.lcm(*sizes, hadamard.SIZE if spec.hadamard else 1)
