"""Stage 2: searched scales and error-compensated rounding, layer after layer."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from qat.conversion.modes import (
    check_merged,
    check_prepared,
    evaluating,
    in_float,
    quantized_layers,
    quantizers,
)
from qat.layers import LayerSpec
from qat.layers.linear import Projection
from qat.methods import rounding
from qat.qtypes.hadamard import rotate_channels
from qat.qtypes.ops import tensor_range
from qat.sequential.inputs import Stream, on_device, watching
from qat.structure.families import family_of
from qat.utils.batches import Batch
from qat.utils.progress import progress

logger = logging.getLogger(__name__)

# (a, b) adds a + b / tokens times the diagonal. Far more than GPTQ's usual 1% is needed: each layer
# also repairs its predecessors' error, and would otherwise learn the calibration text by heart.
_FIT_DAMPING, _ROUNDING_DAMPING = (0.25, 10240), (0.1, 1024)


@torch.no_grad()
def initialise(
    model: nn.Module, batches: Iterable[Batch], *, device: torch.device | str | None = None
) -> None:
    """Round each linear layer of the blocks so that, on the inputs that the rounded model gives
    it, its outputs stay close to the float model's.

    The weights move onto their grid, and the searched scales become state of the layers. Per-tensor
    input scales are frozen on the way. With `device`, only the block at work is moved there.
    """
    check_merged(model)
    check_prepared(model)
    done: set[nn.Module] = set()
    with evaluating(model):
        stream = Stream(model, batches)
        exact = rounded = stream.inputs
        for index, block in enumerate(progress(stream.blocks, "Initialising")):
            with on_device(block, device):
                work = _BlockWork(stream, index, exact, rounded)
                for group in work.groups:
                    work.solve(group)
                    done.update(group)
                exact, rounded = work.exact_outputs, stream.advance(block, index, rounded)
            for quantizer in quantizers(block):
                quantizer.cache.clear()
    if rest := [name for name, layer in quantized_layers(model).items() if layer not in done]:
        logger.info("%d layers, such as %s, keep plain rounding.", len(rest), rest[0])


class _BlockWork:
    def __init__(self, stream: Stream, index: int, exact: list[Tensor], rounded: list[Tensor]):
        self.stream, self.index, self.rounded = stream, index, rounded
        self.block = block = stream.blocks[index]
        self.groups = self._find_groups()

        # A layer that adds to the residual stream can also repair the error built up there.
        self.stream_before: dict[nn.Module, nn.Module] = {}
        family = family_of(block)
        if family is not None and family.placement == "pre":
            for writer, norm in zip((family.out, family.down), family.norms, strict=True):
                if writer is not None:
                    self.stream_before[block.get_submodule(writer)] = block.get_submodule(norm)

        self.exact: dict[nn.Module, list[Tensor]] = defaultdict(list)
        watched = [*(group[0] for group in self.groups), *self.stream_before.values()]
        with (
            in_float(block),
            watching(watched, lambda m, x: self.exact[m].append(x.flatten(0, -2))),
        ):
            self.exact_outputs = stream.advance(block, index, exact)

    def _find_groups(self) -> list[list[Projection]]:
        """The layers in the order in which they run; together if they treat one input alike."""
        calls: list[tuple[Any, Tensor]] = []
        layers = [m for m in self.block.modules() if isinstance(m, Projection)]
        with watching(layers, lambda layer, x: calls.append((layer, x))):
            self.stream.run(self.block, self.index, 0, self.rounded[0])
        groups: dict[Any, list[Projection]] = defaultdict(list)
        for layer, x in calls:
            spec = layer.spec
            whole_batch = x.shape[:-1].numel() == self.rounded[0].shape[:-1].numel()
            if spec != LayerSpec() and whole_batch and sum(m is layer for m, _ in calls) == 1:
                groups[id(x), spec.weight, layer.quantizer.input_treatment].append(layer)
        return list(groups.values())

    def solve(self, group: Sequence[Projection]) -> None:
        spec = group[0].spec
        exact = [rotate_channels(x, spec.rotation) for x in self.exact.pop(group[0])]
        if spec.input is not None and spec.input.format.has_tensor_scale:
            largest = torch.stack([tensor_range(x, spec.input) for x in exact]).amax(0)
            for layer in group:
                layer.quantizer.input_range = largest.clone()

        weight = torch.cat([rotate_channels(m.matrix(), spec.rotation) for m in group]).float()
        hessian, drift = self._statistics(group[0], exact, weight)
        if not (hessian.isfinite().all() and drift.isfinite().all()):
            raise ValueError(f"block {self.index} has non-finite activations or weights")
        tokens = sum(len(x) for x in exact)
        with torch.autocast(weight.device.type, enabled=False):
            factor = torch.linalg.cholesky(_damped(hessian, _FIT_DAMPING, tokens))
            weight += torch.cholesky_solve(drift.T, factor).T
            _round_group(group, weight, _damped(hessian, _ROUNDING_DAMPING, tokens))

    def _statistics(
        self, layer: Projection, exact: list[Tensor], weight: Tensor
    ) -> tuple[Tensor, Tensor]:
        """XᵀX and (float outputs - X Wᵀ)ᵀ X, over the quantized inputs X."""
        norm = self.stream_before.get(layer)
        hessian, cross = weight.new_zeros(2, weight.shape[1], weight.shape[1])
        drift = torch.zeros_like(weight)
        seen: dict[nn.Module, Tensor] = {}

        def see(module: nn.Module, x: Tensor) -> bool:
            seen[module] = x.flatten(0, -2)
            return module is layer

        for batch, hidden in enumerate(self.rounded):
            with watching([layer] if norm is None else [norm, layer], see):
                self.stream.run(self.block, self.index, batch, hidden)
            x = layer.quantizer.input_operand(seen[layer], seen[layer].dtype).quantized
            miss = exact[batch] - x
            if norm is not None:
                # What follows is normalised, so an error counts relative to its token's size.
                size = self.exact_outputs[batch].flatten(0, -2).float().norm(dim=-1, keepdim=True)
                weigh = (size.median() / size.clamp(min=1e-12)).clamp(max=4).to(x)
                x, miss = x * weigh, miss * weigh
                drift += ((self.exact[norm][batch] - seen[norm]) * weigh).T @ x
            cross += miss.T @ x
            hessian += x.T @ x
        with torch.autocast(weight.device.type, enabled=False):
            return hessian, drift + weight @ cross


def _damped(hessian: Tensor, damping: tuple[float, int], tokens: int) -> Tensor:
    """With a heavier diagonal, and positive definite even if it was summed in bf16."""
    diagonal, share = hessian.diagonal(), damping[0] + min(damping[1] / tokens, 4)
    while True:
        damped = hessian + (share * (diagonal + diagonal.median() + 1e-12)).diag()
        if not torch.linalg.cholesky_ex(damped).info:
            return damped
        share *= 2


def _round_group(group: Sequence[Projection], weight: Tensor, hessian: Tensor) -> None:
    """Round the stacked weights of `group` together, and store them in the layers."""
    spec = group[0].spec
    sizes = [len(layer.matrix()) for layer in group]
    if spec.weight is not None:
        fmt, grids = spec.weight.format, []
        parts = dict(zip(group, weight.split(sizes), strict=True))
        for layer, part in parts.items():
            quantizer = layer.quantizer
            if fmt.has_tensor_scale:
                sharing = [parts[peer] for peer in quantizer.peers if peer in parts] or [part]
                ranges = [tensor_range(matrix, spec.weight) for matrix in sharing]
                settled = [p.quantizer.weight_range for p in quantizer.peers if p not in parts]
                quantizer.weight_range = next(
                    (r.clone() for r in settled if r is not None), torch.stack(ranges).amax(0)
                )
            if not fmt.elementwise:
                quantizer.block_ranges = rounding.search_ranges(
                    part, spec.weight, quantizer.weight_range, hessian.diagonal()
                )
            grids.append(
                rounding.grid_of(part, fmt, quantizer.weight_range, quantizer.block_ranges)
            )
        step = torch.cat([grid.step for grid in grids])
        zeros = [grid.zero for grid in grids if grid.zero is not None]
        zero = torch.cat(zeros) if zeros else None
        weight = rounding.compensated(weight, hessian, rounding.Scales(step, step, zero=zero), fmt)
    for layer, part in zip(group, weight.split(sizes), strict=True):
        layer.matrix().copy_(rotate_channels(part, spec.rotation))
