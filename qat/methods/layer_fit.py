"""Sums a group's Hessian H, and solves for its unrounded weights V, as `gptq.py` defines them."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from qat.methods.group_rounding import round_group
from qat.pipeline.block_step import BlockStep
from qat.qtypes.hadamard import rotate_channels
from qat.structure.matrices import Group
from qat.utils.devices import full_precision


class Damping(NamedTuple):
    """Adds `share + min(few_tokens / tokens, 4)` times (the diagonal + its median) to a matrix."""

    share: float
    few_tokens: int


# Far more than GPTQ's usual 1% is needed: each layer also repairs its predecessors' error, and
# would otherwise overfit the calibration data.
_REPAIR_DAMPING = Damping(0.25, 10240)
_ROUNDING_DAMPING = Damping(0.1, 1024)
_FISHER_DAMPING = Damping(0.1, 0)


class HessianAccumulator:
    """Sums H = Xᵀ D² X and the drift (T - X Wᵀ)ᵀ D² X over a group's calls, in fp32."""

    def __init__(self, group: Group) -> None:
        self._group = group
        self._rotation = group.first.quantizer.spec.rotation
        self._tokens = 0
        weights = [rotate_channels(matrix.weight(), self._rotation) for matrix in group.matrices]
        self._weight = torch.cat(weights).float()
        width = self._weight.shape[1]
        self.hessian = self._weight.new_zeros(width, width)
        """H is symmetric, so until `solve` each strip of rows is summed only up to the diagonal."""
        self._strip_rows = max(-(-width // 8), 144)
        # The drift follows from one of these two, according to what `add` is given.
        self._input_errors: Tensor | None = None  # (float inputs - X)ᵀ D² X
        self._target_products: Tensor | None = None  # Tᵀ D² X

    def add(
        self,
        quantized_input: Tensor,
        float_input: Tensor | None = None,
        token_weights: Tensor | None = None,
        target_outputs: Tensor | None = None,
    ) -> None:
        """Add one call of the group.

        Args:
            quantized_input: Its input in the rounded model, before the input's own quantizer.
            float_input: Its input in the float model, whose product with W is T. If there is none
                of the same shape, `quantized_input` takes its place.
            token_weights: The diagonal of D, as [tokens, 1].
            target_outputs: T itself, in place of `float_input`. All calls must give it, or none.
        """
        matrix = self._group.first
        x = matrix.quantized_rows(quantized_input)
        is_bf16 = x.dtype == torch.bfloat16
        x = x.float()
        if target_outputs is not None:
            other = target_outputs.float()
        else:
            if float_input is None or float_input.shape != quantized_input.shape:
                float_input = quantized_input
            other = rotate_channels(matrix.rows(float_input.to(x.device)), self._rotation) - x

        with full_precision(x.device, is_bf16):
            if token_weights is not None:
                # D goes on both sides, so that H stays positive however its operands are rounded.
                token_weights = token_weights.to(x)
                x = x * token_weights
                other = other * token_weights
            if target_outputs is not None:
                self._target_products = _add_product(self._target_products, other, x)
            else:
                self._input_errors = _add_product(self._input_errors, other, x)
            for start in range(0, x.shape[1], self._strip_rows):
                end = start + self._strip_rows
                self.hessian[start:end, :end].addmm_(x[:, start:end].T, x[:, :end])
        self._tokens += len(x)

    def solve(self, step: BlockStep, fishers: Mapping[nn.Module, Tensor] = {}) -> None:
        """Solve for V, round it, and store the weights and their scales in the layers.

        If no call was added, all columns count alike.

        Args:
            step: It sums the statistics over all processes.
            fishers: G for some of the model's layers, from this process's batches.
        """
        weight = self._weight
        hessian = self.hessian
        tokens = int(step.sum(torch.tensor(self._tokens, device=weight.device)))
        with full_precision(weight.device):
            self._mirror_hessian()
            drift = self._take_drift()
            step.sum(hessian)
            step.sum(drift)
            if not (hessian.sum() + drift.sum()).isfinite():
                raise self._non_finite_error(step.name)
            if not tokens:
                tokens = 1
                hessian.diagonal().fill_(1)
            diagonal = hessian.diagonal().clone()

            _damp(hessian, diagonal, _REPAIR_DAMPING, tokens)
            weight += torch.cholesky_solve(drift.T, torch.linalg.cholesky(hessian)).T
            del drift

            _damp(hessian, diagonal, _ROUNDING_DAMPING, tokens)
            round_group(self._group, weight, hessian, self._damped_fishers(step, fishers))

    def _mirror_hessian(self) -> None:
        """Fill in what lies above the strips."""
        for start in range(self._strip_rows, len(self.hessian), self._strip_rows):
            strip = slice(start, start + self._strip_rows)
            self.hessian[:start, strip] = self.hessian[strip, :start].T

    def _take_drift(self) -> Tensor:
        """Return the drift, and free the sum from which it is computed."""
        if self._target_products is not None:
            drift = self._target_products.addmm_(self._weight, self.hessian, alpha=-1)
        elif self._input_errors is not None:
            drift = self._weight @ self._input_errors
        else:
            drift = torch.zeros_like(self._weight)
        self._target_products = None
        self._input_errors = None
        return drift

    def _damped_fishers(
        self, step: BlockStep, fishers: Mapping[nn.Module, Tensor]
    ) -> dict[nn.Module, Tensor]:
        """Return G for those of the group's layers that have one, summed over all processes."""
        damped = {}
        for matrix in self._group.matrices:
            if matrix.module not in fishers:
                continue
            fisher = step.sum(fishers[matrix.module].to(self._weight.device, copy=True))
            fisher.nan_to_num_(0, 0, 0)
            fisher.div_(fisher.diagonal().mean().clamp(min=1e-30))
            _damp(fisher, fisher.diagonal().clone(), _FISHER_DAMPING, tokens=1)
            damped[matrix.module] = fisher
        return damped

    def _non_finite_error(self, block_name: str) -> ValueError:
        message = f"{block_name} has non-finite activations or weights"
        if self._group.first.weight().dtype == torch.float16:
            message += ", as fp16 overflows at 65504; load it in bf16 or fp32"
        return ValueError(message)


def _add_product(total: Tensor | None, a: Tensor, b: Tensor) -> Tensor:
    """Add aᵀ b to `total` in place, or start the sum with it."""
    if total is None:
        return a.T @ b
    return total.addmm_(a.T, b)


def _damp(matrix: Tensor, diagonal: Tensor, damping: Damping, tokens: int) -> None:
    """Give `matrix` a damped form of its true `diagonal`, which makes it positive definite."""
    share = damping.share + min(damping.few_tokens / tokens, 4)
    matrix.diagonal().copy_(diagonal + share * (diagonal + diagonal.median() + 1e-12))
