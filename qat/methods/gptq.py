"""`initialise`: searched scales and GPTQ's error-compensated rounding, layer after layer."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor, nn

from qat.conversion.modes import check_merged, check_prepared, quantized_layers
from qat.methods import rounding
from qat.qtypes import QType
from qat.qtypes.hadamard import rotate_channels
from qat.qtypes.ops import tensor_range
from qat.qtypes.scales import Scales
from qat.sequential.runner import BlockStep, Method, run_sequential
from qat.storage.stores import WeightStore
from qat.structure.matrices import Group, Matrix
from qat.structure.sizes import Cost, Sizes
from qat.structure.stacks import stack_of
from qat.structure.trace import watching
from qat.utils.batches import Batch

logger = logging.getLogger(__name__)

# (a, b) adds a + b / tokens times the diagonal. Far more than GPTQ's usual 1% is needed: each layer
# also repairs its predecessors' error, and would otherwise learn the calibration text by heart.
_FIT_DAMPING, _ROUNDING_DAMPING = (0.25, 10240), (0.1, 1024)

_FOR_A_WEIGHT = 20_000  # searching and rounding it take about as long as so many operations

Activations = dict[nn.Module, list[Tensor]]


@dataclass
class Gptq(Method):
    """GPTQ that, as GPTAQ does, aims at the float model's outputs from the rounded one's inputs."""

    name, spoils = "initialise", ("reconstruct",)

    def check(self, model: nn.Module) -> None:
        check_merged(model)
        check_prepared(model)
        self._left: list[str] = []

    def apply(self, step: BlockStep) -> None:
        groups = step.groups()
        exact: Activations = defaultdict(list)
        watched = [g.first.module for g in groups] + [g.residual for g in groups if g.residual]
        with watching(watched, lambda m, x: exact[m].append(step.keep(x.flatten(0, -2)))):
            step.run_float()
        for group in groups:
            _solve(step, group, exact)
        treated = {matrix.module for group in groups for matrix in group.matrices}
        self._left += [n for n, m in quantized_layers(step.block).items() if m not in treated]

    def cost(self, sizes: Sizes, tokens: int) -> Cost:
        widths = {inputs for _, inputs in sizes.matrices}
        factoring = max(rounding.peak_bytes(*shape) for shape in sizes.matrices)
        products = (12 * sizes.block + 8 * sum(width**2 for width in widths)) * tokens
        solving = 4 * sum(width**3 for width in widths) + 8 * sizes.block * max(widths)
        running = super().cost(sizes, tokens).memory
        return Cost(max(factoring, running), products + solving + _FOR_A_WEIGHT * sizes.block)

    def finish(self, model: nn.Module) -> None:
        inside = set(stack_of(model).modules())
        left = self._left + [n for n, m in quantized_layers(model).items() if m not in inside]
        if left:
            logger.info("%d layers, such as %s, keep plain rounding.", len(left), left[0])


def initialise(
    model: nn.Module, batches: Iterable[Batch], *, device: torch.device | str | None = None
) -> None:
    """Round each linear layer of the blocks with GPTQ, on scales that are searched first.

    Each layer's outputs stay close to the float model's, on the inputs that the rounded model gives
    it. The weights move onto their grid, and the scales become state of the layers. Per-tensor
    input scales are frozen on the way.

    Args:
        model: A prepared model. It is changed in place.
        batches: Calibration text, as `input_ids` tensors or dicts of model inputs.
        device: Where to move the block at work. By default it stays where it is.

    Raises:
        ValueError: The model is not prepared, is no plain stack of blocks, has adapters, was
            reconstructed already, or has non-finite activations.
    """
    run_sequential(model, WeightStore(device), batches, Gptq())


def _solve(step: BlockStep, group: Group, exact: Activations) -> None:
    spec = group.first.quantizer.spec
    weight = torch.cat([rotate_channels(m.weight(), spec.rotation) for m in group.matrices]).float()
    inputs = exact.pop(group.first.module)
    if spec.input is not None and spec.input.format.has_tensor_scale:
        turned = (rotate_channels(x.to(weight.device), spec.rotation) for x in inputs)
        largest = torch.stack([tensor_range(x, spec.input) for x in turned]).amax(0)
        largest = step.processes.max(largest)
        for matrix in group.matrices:
            matrix.quantizer.input_range = largest.clone()

    tokens = int(step.sum(torch.tensor(sum(map(len, inputs)), device=weight.device)))
    residuals = [] if group.residual is None else exact.pop(group.residual)
    hessian, drift = _statistics(step, group, inputs, residuals, weight)
    if not (hessian.sum().isfinite() and drift.sum().isfinite()):
        raise ValueError(f"block {step.index} has non-finite activations or weights")
    diagonal = hessian.diagonal().clone()
    with torch.autocast(weight.device.type, enabled=False):
        weight += torch.cholesky_solve(drift.T, _damp(hessian, diagonal, _FIT_DAMPING, tokens)).T
        del drift, inputs, residuals
        _damp(hessian, diagonal, _ROUNDING_DAMPING, tokens)
        _round_group(group, weight, hessian)


def _statistics(
    step: BlockStep, group: Group, inputs: list[Tensor], residuals: list[Tensor], weight: Tensor
) -> tuple[Tensor, Tensor]:
    """XᵀX and (float outputs - X Wᵀ)ᵀ X, over the quantized inputs X.

    `inputs` are the float model's. A layer that adds to the residual stream also repairs the error
    built up there, for which it gets the float model's `residuals`.
    """
    matrix, norm, width = group.first, group.residual, weight.shape[1]
    hessian, cross = weight.new_zeros(width, width), weight.new_zeros(width, width)
    drift, rotation = torch.zeros_like(weight), matrix.quantizer.spec.rotation
    seen: dict[nn.Module, Tensor] = {}

    def see(module: nn.Module, x: Tensor) -> bool:
        seen[module] = matrix.rows(x)
        return module is matrix.module

    for batch, hidden in enumerate(step.quantized_inputs):
        with watching([matrix.module] if norm is None else [norm, matrix.module], see):
            step.run(batch, hidden)
        x = seen.pop(matrix.module)
        x = matrix.quantizer.input_operand(x, x.dtype).quantized
        miss = rotate_channels(inputs[batch].to(x.device), rotation) - x
        if norm is not None:
            # What follows is normalised, so an error counts relative to its token's size.
            size = step.float_outputs[batch].flatten(0, -2).float().norm(dim=-1, keepdim=True)
            weigh = (size.median() / size.clamp(min=1e-12)).clamp(max=4).to(x)
            x, miss = x * weigh, miss * weigh
            drift += ((residuals[batch].to(x.device) - seen[norm]) * weigh).T @ x
        cross += miss.T @ x
        hessian += x.T @ x
    with torch.autocast(weight.device.type, enabled=False):
        return step.sum(hessian), step.sum(drift.add_(weight @ cross))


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
    fmt, grids = qtype.format, []
    by_layer = {matrix.module: part for matrix, part in parts.items()}
    for matrix, part in parts.items():
        quantizer = matrix.quantizer
        if fmt.has_tensor_scale:
            sharing = [by_layer[peer] for peer in quantizer.peers if peer in by_layer] or [part]
            ranges = [tensor_range(shared, qtype) for shared in sharing]
            settled = [p.quantizer.weight_range for p in quantizer.peers if p not in by_layer]
            quantizer.weight_range = next(
                (r.clone() for r in settled if r is not None), torch.stack(ranges).amax(0)
            )
        if not fmt.elementwise:
            quantizer.block_ranges = rounding.search_ranges(
                part, qtype, quantizer.weight_range, importance
            )
        grids.append(rounding.grid_of(part, fmt, quantizer.weight_range, quantizer.block_ranges))
    step = torch.cat([grid.step for grid in grids])
    zeros = [grid.zero for grid in grids if grid.zero is not None]
    return Scales(step, step, zero=torch.cat(zeros) if zeros else None)
