"""From the statistics of a group's inputs to its frozen scales and rounded weights."""

from collections.abc import Mapping
from typing import cast

import torch
from torch import Tensor

from qat.methods import rounding
from qat.qtypes import QType
from qat.qtypes.hadamard import rotate_channels
from qat.qtypes.ops import tensor_range
from qat.qtypes.scales import Scales
from qat.sequential.runner import BlockStep
from qat.structure.matrices import Group, Matrix

# (a, b) adds a + b / tokens times the diagonal. Far more than GPTQ's usual 1% is needed: each layer
# also repairs its predecessors' error, and would otherwise learn the calibration text by heart.
_FIT_DAMPING, _ROUNDING_DAMPING = (0.25, 10240), (0.1, 1024)


class Statistics:
    """XᵀX and (float outputs - X Wᵀ)ᵀ X, summed over a group's quantized inputs X."""

    def __init__(self, group: Group) -> None:
        self.group, self.rotation, self.tokens = group, group.first.quantizer.spec.rotation, 0
        parts = [rotate_channels(matrix.weight(), self.rotation) for matrix in group.matrices]
        self.weight = weight = torch.cat(parts).float()
        self.hessian, self.cross = (
            weight.new_zeros(weight.shape[1], weight.shape[1]) for _ in range(2)
        )
        self.drift = torch.zeros_like(weight)

    def add(
        self,
        quantized: Tensor,
        exact: Tensor | None = None,
        weigh: Tensor | None = None,
        residual: Tensor | None = None,
    ) -> None:
        """The inputs of one call in the rounded model and in the float one; how much each token
        counts; and the error of what the output is added to."""
        matrix = self.group.first
        x = matrix.quantized_rows(quantized)
        paired = exact is not None and exact.shape == quantized.shape
        exact = matrix.rows(cast(Tensor, exact).to(x.device) if paired else quantized)
        miss = rotate_channels(exact, self.rotation) - x
        if weigh is not None:
            weigh = weigh.to(x)
            x, miss = x * weigh, miss * weigh
            if residual is not None:
                self.drift += (residual * weigh).T @ x
        self.cross += miss.T @ x
        self.hessian += x.T @ x
        self.tokens += len(x)

    def solve(self, step: BlockStep) -> None:
        """Aim at the float outputs, round, and store the result. With no input, all columns
        count alike."""
        weight, hessian = self.weight, step.sum(self.hessian)
        tokens = int(step.sum(torch.tensor(self.tokens, device=weight.device)))
        with torch.autocast(weight.device.type, enabled=False):
            drift = step.sum(self.drift.add_(weight @ self.cross))
            del self.drift, self.cross
            if not (hessian.sum().isfinite() and drift.sum().isfinite()):
                raise ValueError(f"{step.name} has non-finite activations or weights")
            if not tokens:
                tokens = 1
                hessian.diagonal().fill_(1)
            diagonal = hessian.diagonal().clone()
            weight += torch.cholesky_solve(
                drift.T, _damp(hessian, diagonal, _FIT_DAMPING, tokens)
            ).T
            del drift
            _damp(hessian, diagonal, _ROUNDING_DAMPING, tokens)
            _round_group(self.group, weight, hessian)


def _damp(hessian: Tensor, diagonal: Tensor, damping: tuple[float, int], tokens: int) -> Tensor:
    """Give `hessian` a diagonal heavier than its own, and enough so to make it positive definite
    even if it was summed in bf16. Returns its Cholesky factor."""
    share = damping[0] + min(damping[1] / tokens, 4)
    while True:
        hessian.diagonal().copy_(diagonal + share * (diagonal + diagonal.median() + 1e-12))
        factor, failed = torch.linalg.cholesky_ex(hessian)
        if not failed:
            return cast(Tensor, factor)
        share *= 2


def _round_group(group: Group, weight: Tensor, hessian: Tensor) -> None:
    """Round the stacked weights of `group` together, and store them in the layers."""
    spec = group.first.quantizer.spec
    sizes = [len(matrix.weight()) for matrix in group.matrices]
    parts = dict(zip(group.matrices, weight.split(sizes), strict=True))
    if spec.weight is not None:
        grid = _grid(parts, spec.weight, hessian.diagonal())
        rounding.compensate(weight, hessian, grid, spec.weight.format)
    for matrix, part in parts.items():
        matrix.weight().copy_(rotate_channels(part, spec.rotation))


def _grid(parts: Mapping[Matrix, Tensor], qtype: QType, importance: Tensor) -> Scales:
    """Search and freeze the scales of each matrix. Returns those of every weight, stacked."""
    fmt, steps, zeros = qtype.format, [], []
    by_layer = {matrix.module: part for matrix, part in parts.items()}
    for matrix, part in parts.items():
        peers, blocked, whole, ranges = matrix.quantizer.peers, matrix.blocked(part), None, None
        if fmt.has_tensor_scale:
            sharing = [by_layer[peer] for peer in peers if peer in by_layer] or [part]
            largest = torch.stack([tensor_range(shared, qtype) for shared in sharing]).amax(0)
            settled = [peer.quantizer.weight_range for peer in peers if peer not in by_layer]
            whole = next((r.clone() for r in settled if r is not None), largest)
            matrix.freeze("weight_range", whole)
        if not fmt.elementwise:
            ranges = rounding.search_ranges(blocked, qtype, whole, matrix.blocked(importance))
            matrix.freeze("block_ranges", ranges)
        grid = rounding.grid_of(blocked, fmt, whole, ranges)
        steps.append(matrix.unblocked(grid.step))
        zeros += [] if grid.zero is None else [matrix.unblocked(grid.zero)]
    step = torch.cat(steps)
    return Scales(step, step, zero=torch.cat(zeros) if zeros else None)
