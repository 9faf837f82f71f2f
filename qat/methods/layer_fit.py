"""Sums a group's Hessian H, and solves for its unrounded weights V, as `gptq.py` defines them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from qat.methods.dealing import collect_shares, own_share
from qat.methods.group_rounding import WEIGHT_RANGES, round_group
from qat.methods.rounding import add_product, diagonal_of
from qat.pipeline.block_step import BlockStep
from qat.qtypes.hadamard import rotate_channels
from qat.structure.matrices import ExpertBatch, Group
from qat.utils.devices import full_precision
from qat.utils.processes import ALONE, Processes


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
    """Sums H = Xᵀ D² X and the drift (T - X Wᵀ)ᵀ D² X over a group's calls, in fp32.

    The group may be one `ExpertBatch`. Every tensor then has a first axis over its experts.
    """

    def __init__(self, group: Group) -> None:
        self._group = group
        self._rotation = group.first.quantizer.spec.rotation
        weights = [rotate_channels(matrix.weight(), self._rotation) for matrix in group.matrices]
        self._weight = torch.cat(weights, -2).float().contiguous()
        *batch, _, width = self._weight.shape
        self._tokens = self._weight.new_zeros(batch, dtype=torch.long)
        self.hessian = self._weight.new_zeros(*batch, width, width)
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

        For a batch of experts, the tensors may leave out the last experts, and tokens of weight 0
        are padding.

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
                self._target_products = _add_product(self._target_products, other, x, self._weight)
            else:
                self._input_errors = _add_product(self._input_errors, other, x, self.hessian)
            hessian = _sums_for(x, self.hessian)
            for start in range(0, x.shape[-1], self._strip_rows):
                end = start + self._strip_rows
                strip = hessian[..., start:end, :end]
                add_product(strip, x[..., start:end].mT, x[..., :end], strip)
        if x.ndim == 3 and token_weights is not None:
            _sums_for(x, self._tokens).add_(token_weights.count_nonzero((1, 2)))
        else:
            _sums_for(x, self._tokens).add_(x.shape[-2])

    def solve(self, step: BlockStep, fishers: Mapping[nn.Module, Tensor] = {}) -> None:
        """Solve for V, round it, and store the weights and their scales in the layers.

        If no call was added, all columns count alike. Several processes deal out the experts of a
        batch, or else the rows, and all end with the same weights.

        Args:
            step: It sums the statistics over all processes.
            fishers: G for some of the model's layers, from this process's batches.
        """
        group = self._group
        weight = self._weight
        hessian = self.hessian
        tokens = step.sum(self._tokens).flatten().tolist()
        with full_precision(weight.device):
            self._mirror_hessian()
            drift = self._take_drift()
            step.sum(hessian)
            step.sum(drift)
            if not (hessian.sum() + drift.sum()).isfinite():
                raise self._non_finite_error(step.name)
            if not all(tokens):
                diagonal_of(hessian).masked_fill_(self._tokens[..., None] == 0, 1)

            sharing_rows = step.processes
            dealt = None
            if isinstance(group.first, ExpertBatch) and 1 < step.processes.size <= len(tokens):
                dealt = group.first
                own = own_share(len(tokens), step.processes)
                group = Group((replace(dealt, slots=dealt.slots[own]),))
                weight, hessian, drift, tokens = weight[own], hessian[own], drift[own], tokens[own]
                sharing_rows = ALONE
            diagonal = diagonal_of(hessian).clone()

            _damp(hessian, diagonal, _REPAIR_DAMPING, tokens)
            _repair(weight, hessian, drift, sharing_rows)
            del drift

            _damp(hessian, diagonal, _ROUNDING_DAMPING, tokens)
            round_group(group, weight, hessian, self._damped_fishers(step, fishers), sharing_rows)
        if dealt is not None:
            _collect_experts(dealt, step.processes)

    def _mirror_hessian(self) -> None:
        """Fill in what lies above the strips."""
        for start in range(self._strip_rows, self.hessian.shape[-1], self._strip_rows):
            strip = slice(start, start + self._strip_rows)
            self.hessian[..., :start, strip] = self.hessian[..., strip, :start].mT

    def _take_drift(self) -> Tensor:
        """Return the drift, and free the sum from which it is computed."""
        if self._target_products is not None:
            drift = self._target_products
            add_product(drift, self._weight, self.hessian, drift, alpha=-1)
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
            _damp(fisher, fisher.diagonal().clone(), _FISHER_DAMPING, tokens=[1])
            damped[matrix.module] = fisher
        return damped

    def _non_finite_error(self, block_name: str) -> ValueError:
        message = f"{block_name} has non-finite activations or weights"
        if self._group.first.weight().dtype == torch.float16:
            message += ", as fp16 overflows at 65504; load it in bf16 or fp32"
        return ValueError(message)


def _sums_for(x: Tensor, sums: Tensor) -> Tensor:
    """Return the `sums` to which the rows `x` belong: in a batch, those of the first experts."""
    if x.ndim == 3:
        return sums[: len(x)]
    return sums


def _add_product(total: Tensor | None, other: Tensor, x: Tensor, like: Tensor) -> Tensor:
    """Add otherᵀ x to `total` in place. Without one, start a sum in the shape of `like`."""
    if total is None:
        total = torch.zeros_like(like)
    sums = _sums_for(x, total)
    add_product(sums, other.mT, x, sums)
    return total


def _damp(matrix: Tensor, diagonal: Tensor, damping: Damping, tokens: Sequence[int]) -> None:
    """Give `matrix` a damped form of its true `diagonal`, which makes it positive definite.

    `tokens` has a count for each matrix of a batch.
    """
    shares = [damping.share + min(damping.few_tokens / max(count, 1), 4) for count in tokens]
    share = diagonal.new_tensor(shares).view(*diagonal.shape[:-1], 1)
    # Torch's median along an axis is refused under deterministic algorithms on CUDA.
    median = diagonal.sort().values[..., (diagonal.shape[-1] - 1) // 2, None]
    diagonal_of(matrix).copy_(diagonal + share * (diagonal + median + 1e-12))


def _repair(weight: Tensor, hessian: Tensor, drift: Tensor, processes: Processes) -> None:
    """Turn W into V in place. Each of the `processes` solves for its share of the rows."""
    rows = own_share(weight.shape[-2], processes)
    factor = torch.linalg.cholesky(hessian)
    weight[..., rows, :].add_(torch.cholesky_solve(drift[..., rows, :].mT, factor).mT)
    collect_shares(weight.movedim(-2, 0), processes)


def _collect_experts(batch: ExpertBatch, processes: Processes) -> None:
    """Give every process the weights and scales of the experts that the others have rounded."""
    batch.assign(collect_shares(batch.weight(), processes))
    for name in WEIGHT_RANGES:
        ranges = batch.frozen(name)
        if ranges is not None:
            batch.freeze(name, collect_shares(ranges, processes))
