"""From the statistics of a group's inputs to its frozen scales and rounded weights."""

from collections.abc import Mapping
from typing import cast

import torch
from torch import Tensor, nn

from qat.methods import rounding
from qat.pipeline.block_step import BlockStep
from qat.qtypes import QType
from qat.qtypes.fitting import search_ranges
from qat.qtypes.hadamard import rotate_channels
from qat.qtypes.ops import quantize, tensor_range
from qat.qtypes.scales import Scales
from qat.structure.matrices import Group, Matrix
from qat.utils.devices import full_precision

# (a, b) adds a + b / tokens times the diagonal. Far more than GPTQ's usual 1% is needed: each layer
# also repairs its predecessors' error, and would otherwise learn the calibration text by heart.
_FIT_DAMPING, _ROUNDING_DAMPING = (0.25, 10240), (0.1, 1024)
_FISHER_DAMPING = (0.1, 0)
_TURNS = 8  # more gain little, and each is another sweep over the columns


class HessianAccumulator:
    """XᵀX and (wanted outputs - X Wᵀ)ᵀ X, summed in fp32 over a group's quantized inputs X."""

    def __init__(self, group: Group) -> None:
        self.group, self.rotation, self.tokens = group, group.first.quantizer.spec.rotation, 0
        parts = [rotate_channels(matrix.weight(), self.rotation) for matrix in group.matrices]
        self.weight = weight = torch.cat(parts).float()
        self.hessian = weight.new_zeros(weight.shape[1], weight.shape[1])
        # XᵀX is symmetric, so each strip of it is summed only up to the diagonal.
        self._strip = max(-(-weight.shape[1] // 8), 144)
        self._misses: Tensor | None = None  # (float inputs - X)ᵀ X
        self._outputs: Tensor | None = None  # (wanted outputs)ᵀ X

    def add(
        self,
        quantized: Tensor,
        exact: Tensor | None = None,
        weigh: Tensor | None = None,
        outputs: Tensor | None = None,
    ) -> None:
        """The inputs of one call in the rounded model and in the float one, and how much each token
        counts. In place of the float inputs, all calls may give the `outputs` to aim at."""
        matrix = self.group.first
        x = matrix.quantized_rows(quantized)
        narrow, x = x.dtype == torch.bfloat16, x.float()
        if outputs is None:
            paired = exact is not None and exact.shape == quantized.shape
            rows = matrix.rows(cast(Tensor, exact).to(x.device) if paired else quantized)
            miss = rotate_channels(rows, self.rotation) - x
        with full_precision(x.device, narrow):
            # On both sides, so that the sum stays positive however its operands are rounded.
            weighed = x if weigh is None else x * (weigh := weigh.to(x))
            if outputs is None:
                self._misses = _summed(
                    self._misses, miss if weigh is None else miss * weigh, weighed
                )
            else:
                self._outputs = _summed(
                    self._outputs, outputs.float() * (1 if weigh is None else weigh), weighed
                )
            for start in range(0, x.shape[1], self._strip):
                end = start + self._strip
                self.hessian[start:end, :end].addmm_(weighed[:, start:end].T, weighed[:, :end])
        self.tokens += len(x)

    def solve(self, step: BlockStep, fishers: Mapping[nn.Module, Tensor] = {}) -> None:
        """Aim at the float outputs, round, and store the result. With no input, all columns
        count alike. `fishers` has that of some layers' outputs, from this process's batches."""
        weight, hessian = self.weight, self.hessian
        tokens = int(step.sum(torch.tensor(self.tokens, device=weight.device)))
        with full_precision(weight.device):
            for end in range(self._strip, len(hessian), self._strip):
                strip = slice(end, end + self._strip)
                hessian[:end, strip] = hessian[strip, :end].T
            if self._outputs is not None:
                drift = self._outputs.addmm_(weight, hessian, alpha=-1)
            else:
                drift = torch.zeros_like(weight) if self._misses is None else weight @ self._misses
            self._misses = self._outputs = None
            if not (step.sum(hessian).sum() + step.sum(drift).sum()).isfinite():
                narrow = self.group.first.weight().dtype == torch.float16
                advice = ", as fp16 overflows at 65504; load it in bf16 or fp32" * narrow
                raise ValueError(f"{step.name} has non-finite activations or weights{advice}")
            if not tokens:
                tokens = 1
                hessian.diagonal().fill_(1)
            diagonal = hessian.diagonal().clone()
            _damp(hessian, diagonal, _FIT_DAMPING, tokens)
            weight += torch.cholesky_solve(drift.T, torch.linalg.cholesky(hessian)).T
            del drift
            _damp(hessian, diagonal, _ROUNDING_DAMPING, tokens)
            ours = {}
            for layer in (m.module for m in self.group.matrices if m.module in fishers):
                ours[layer] = fisher = step.sum(fishers[layer].to(weight.device, copy=True))
                fisher.nan_to_num_(0, 0, 0).div_(fisher.diagonal().mean().clamp(min=1e-30))
                _damp(fisher, fisher.diagonal().clone(), _FISHER_DAMPING, 1)
            _round_group(self.group, weight, hessian, ours)


def _summed(total: Tensor | None, a: Tensor, b: Tensor) -> Tensor:
    return a.T @ b if total is None else total.addmm_(a.T, b)


def _damp(hessian: Tensor, diagonal: Tensor, damping: tuple[float, int], tokens: int) -> None:
    """Give `hessian` a diagonal heavier than its own, which also makes it positive definite."""
    share = damping[0] + min(damping[1] / tokens, 4)
    hessian.diagonal().copy_(diagonal + share * (diagonal + diagonal.median() + 1e-12))


def _round_group(
    group: Group, weight: Tensor, hessian: Tensor, fishers: Mapping[nn.Module, Tensor]
) -> None:
    """Round the stacked weights of `group` together, and store them in the layers."""
    spec = group.first.quantizer.spec
    sizes = [len(matrix.weight()) for matrix in group.matrices]
    parts = dict(zip(group.matrices, weight.split(sizes), strict=True))
    if (qtype := spec.weight) is not None:
        columns = rounding.GptqSolver(hessian)
        grids = _Grids(parts, qtype, columns.importance)
        if qtype.format.block[0] == 1 and all(matrix.module in fishers for matrix in parts):
            _round_in_turns(parts, grids, columns, fishers)
        else:
            columns.round(weight, grids.search(parts), qtype.format)
        grids.freeze()
    for matrix, part in parts.items():
        matrix.weight().copy_(rotate_channels(part, spec.rotation))


def _round_in_turns(
    parts: Mapping[Matrix, Tensor],
    grids: "_Grids",
    columns: rounding.GptqSolver,
    fishers: Mapping[nn.Module, Tensor],
) -> None:
    turns = min(_TURNS, *map(len, parts.values()))
    rows = {m: rounding.OutputFeedback(part, fishers[m.module], turns) for m, part in parts.items()}
    latents: dict[Matrix, list[Tensor]] = {matrix: [] for matrix in parts}
    for _ in range(turns):
        targets = {matrix: feedback.next_target() for matrix, feedback in rows.items()}
        stacked = torch.cat(list(targets.values()))
        columns.round(stacked, grids.search(targets), grids.qtype.format)
        sizes = [len(target) for target in targets.values()]
        for matrix, latent in zip(parts, stacked.split(sizes), strict=True):
            rows[matrix].settle(grids.round(matrix, latent))
            latents[matrix].append(latent)
    for matrix, part in parts.items():
        part[rows[matrix].order] = torch.cat(latents[matrix])
        grids.orders[matrix] = rows[matrix].order


class _Grids:
    """The scales of a group's matrices, searched for some rows at a time."""

    def __init__(self, parts: Mapping[Matrix, Tensor], qtype: QType, importance: Tensor) -> None:
        self.qtype, self._importance = qtype, importance
        self.orders: dict[Matrix, Tensor] = {}
        """In which the rows came, if not in their own."""
        self._ranges: dict[Matrix, list[Tensor]] = {matrix: [] for matrix in parts}
        self._wholes: dict[Matrix, Tensor] = {}
        by_layer = {matrix.module: part for matrix, part in parts.items()}
        for matrix, part in parts.items() if qtype.format.has_tensor_scale else ():
            peers = matrix.quantizer.peers
            sharing = [by_layer[peer] for peer in peers if peer in by_layer] or [part]
            largest = torch.stack([tensor_range(shared, qtype) for shared in sharing]).amax(0)
            settled = [peer.quantizer.weight_range for peer in peers if peer not in by_layer]
            self._wholes[matrix] = next((r.clone() for r in settled if r is not None), largest)

    def search(self, parts: Mapping[Matrix, Tensor]) -> Scales:
        """The scale of each of these weights, stacked."""
        fmt, steps, zeros = self.qtype.format, [], []
        for matrix, part in parts.items():
            blocked, whole, ranges = matrix.blocked(part), self._wholes.get(matrix), None
            if not fmt.elementwise:
                ranges = search_ranges(blocked, self.qtype, whole, matrix.blocked(self._importance))
                self._ranges[matrix].append(ranges)
            grid = rounding.grid_of(blocked, fmt, whole, ranges)
            steps.append(matrix.unblocked(grid.step))
            zeros += [] if grid.zero is None else [matrix.unblocked(grid.zero)]
        step = torch.cat(steps)
        return Scales(step, step, zero=torch.cat(zeros) if zeros else None)

    def round(self, matrix: Matrix, latent: Tensor) -> Tensor:
        """The rows that were searched last."""
        whole, ranges = self._wholes.get(matrix), next(reversed(self._ranges[matrix]), None)
        nearest = QType(self.qtype.desc.removesuffix(":sr"))
        return quantize(latent, nearest, whole_range=whole, block_ranges=ranges)

    def freeze(self) -> None:
        for matrix, whole in self._wholes.items():
            matrix.freeze("weight_range", whole)
        for matrix, found in self._ranges.items():
            if found and matrix in self.orders:
                found = [torch.cat(found, 1)[:, self.orders[matrix].argsort()]]
            if found:
                matrix.freeze("block_ranges", found[0])
