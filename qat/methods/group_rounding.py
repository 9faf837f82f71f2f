"""Searches the scales of a group's matrices, rounds their weights, and stores both in the layers.

`gptq.py` defines V, H and G. For an `ExpertBatch`, each tensor has a first axis over the experts.
"""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from qat.methods.rounding import GptqSolver, OutputFeedback, grid_of
from qat.qtypes import QType
from qat.qtypes.fitting import search_ranges
from qat.qtypes.hadamard import rotate_channels
from qat.qtypes.ops import matrix_ranges, quantize, tensor_range
from qat.qtypes.scales import Scales
from qat.structure.matrices import Group, Matrix
from qat.utils.processes import Processes

WEIGHT_RANGES = ("weight_range", "block_ranges")
"""The buffers of a quantizer that fix its weight's grid."""

# More turns gain little, and each is another sweep over the columns.
_TURNS = 8


def round_group(
    group: Group,
    weight: Tensor,
    hessian: Tensor,
    fishers: Mapping[nn.Module, Tensor],
    processes: Processes,
) -> None:
    """Round the matrices of `group` together. All the tensors are overwritten.

    Args:
        group: The matrices, which get the latent weights and the frozen scales.
        weight: V, with the rows of all the matrices stacked.
        hessian: The damped H.
        fishers: The damped G, by layer. It is used if every layer has one, and if no scale's block
            spans several rows.
        processes: They all make this call with the same arguments, and share the rows.
    """
    spec = group.first.quantizer.spec
    row_counts = [matrix.weight().shape[-2] for matrix in group.matrices]
    weights = dict(zip(group.matrices, weight.split(row_counts, -2), strict=True))
    qtype = spec.weight
    if qtype is not None:
        solver = GptqSolver(hessian, processes)
        scales = _ScaleSearch(weights, qtype, solver.importance)
        if qtype.format.block[0] == 1 and all(matrix.module in fishers for matrix in weights):
            _round_in_turns(weights, scales, solver, fishers)
        else:
            solver.round(weight, scales.search(weights), qtype.format)
        scales.freeze()
    for matrix, latent in weights.items():
        matrix.assign(rotate_channels(latent, spec.rotation))


class _ScaleSearch:
    """Searches the scales of a group's matrices, for all of their rows or for some at a time."""

    def __init__(self, weights: Mapping[Matrix, Tensor], qtype: QType, importance: Tensor) -> None:
        self.qtype = qtype
        self.row_orders: dict[Matrix, Tensor] = {}
        """The order in which a matrix's rows were searched, if that was not their own."""
        self._importance = importance
        self._block_ranges: dict[Matrix, list[Tensor]] = {matrix: [] for matrix in weights}
        self._tensor_amaxes: dict[Matrix, Tensor] = {}
        if qtype.format.has_tensor_scale:
            for matrix in weights:
                self._tensor_amaxes[matrix] = _tensor_amax(matrix, weights, qtype)

    def search(self, weights: Mapping[Matrix, Tensor]) -> Scales:
        """Return the scale of every single weight in these rows, stacked as the matrices are."""
        fmt = self.qtype.format
        steps = []
        zeros = []
        for matrix, rows in weights.items():
            blocked = matrix.blocked(rows)
            amax = self._tensor_amaxes.get(matrix)
            ranges = None
            if not fmt.elementwise:
                ranges = self._search_ranges(matrix, blocked, amax)
                self._block_ranges[matrix].append(ranges)
            grid = grid_of(blocked, fmt, amax, ranges)
            steps.append(matrix.unblocked(grid.step))
            if grid.zero is not None:
                zeros.append(matrix.unblocked(grid.zero))
        step = torch.cat(steps, -2)
        if not zeros:
            return Scales(step, step)
        return Scales(step, step, zero=torch.cat(zeros, -2))

    def _search_ranges(self, matrix: Matrix, blocked: Tensor, amax: Tensor | None) -> Tensor:
        importance = matrix.blocked(self._importance[..., None, :])
        if amax is None or amax.ndim == 1:
            return search_ranges(blocked, self.qtype, amax, importance)
        # A search takes one amax for all experts. Their grids are proportional to it, so each is
        # searched in units of its own.
        units = amax.clamp(min=1e-30)[:, None]
        ranges = search_ranges(blocked / units, self.qtype, amax.new_ones(1), importance)
        return (ranges.view(len(units), -1, 1) * units).view(ranges.shape)

    def round_to_nearest(self, matrix: Matrix, latent: Tensor) -> Tensor:
        """Round the latent values of the rows that were searched last."""
        ranges = None
        if self._block_ranges[matrix]:
            ranges = self._block_ranges[matrix][-1]
        nearest = QType(self.qtype.desc.removesuffix(":sr"))
        amax = self._tensor_amaxes.get(matrix)
        return quantize(latent, nearest, whole_range=amax, block_ranges=ranges)

    def freeze(self) -> None:
        """Store the scales in the layers' quantizers."""
        for matrix, amax in self._tensor_amaxes.items():
            matrix.freeze("weight_range", amax)
        for matrix, searches in self._block_ranges.items():
            if not searches:
                continue
            ranges = searches[0]
            if matrix in self.row_orders:
                ranges = torch.cat(searches, 1)[:, self.row_orders[matrix].argsort()]
            matrix.freeze("block_ranges", ranges)


def _tensor_amax(matrix: Matrix, weights: Mapping[Matrix, Tensor], qtype: QType) -> Tensor:
    """Return the amax behind the tensor scale of `matrix`, which it shares with its peers."""
    if weights[matrix].ndim == 3:  # Experts have no peers.
        return matrix_ranges(weights[matrix], qtype)
    by_layer = {member.module: weight for member, weight in weights.items()}
    peers = matrix.quantizer.peers
    for peer in peers:
        if peer not in by_layer and peer.quantizer.weight_range is not None:
            frozen_earlier: Tensor = peer.quantizer.weight_range
            return frozen_earlier.clone()
    sharing = [by_layer[peer] for peer in peers if peer in by_layer]
    if not sharing:
        sharing = [weights[matrix]]
    return torch.stack([tensor_range(weight, qtype) for weight in sharing]).amax(0)


def _round_in_turns(
    weights: Mapping[Matrix, Tensor],
    scales: _ScaleSearch,
    solver: GptqSolver,
    fishers: Mapping[nn.Module, Tensor],
) -> None:
    """Round some rows of each matrix at a time, so that later rows make up for earlier ones."""
    turns = min(_TURNS, min(len(weight) for weight in weights.values()))
    feedbacks = {
        matrix: OutputFeedback(weight, fishers[matrix.module], turns)
        for matrix, weight in weights.items()
    }
    latents: dict[Matrix, list[Tensor]] = {matrix: [] for matrix in weights}
    for _ in range(turns):
        targets = {matrix: feedback.next_target() for matrix, feedback in feedbacks.items()}
        stacked = torch.cat(list(targets.values()))
        solver.round(stacked, scales.search(targets), scales.qtype.format)
        row_counts = [len(target) for target in targets.values()]
        for matrix, latent in zip(weights, stacked.split(row_counts), strict=True):
            feedbacks[matrix].record_rounded(scales.round_to_nearest(matrix, latent))
            latents[matrix].append(latent)
    for matrix, weight in weights.items():
        order = feedbacks[matrix].order
        weight[order] = torch.cat(latents[matrix])
        scales.row_orders[matrix] = order
