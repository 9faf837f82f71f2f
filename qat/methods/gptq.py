"""`initialise`: searched scales and GPTQ's error-compensated rounding, layer after layer."""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from qat.conversion.modes import check_merged, check_prepared, quantized_layers
from qat.layers import LayerSpec
from qat.layers.experts import QExperts
from qat.methods import rounding
from qat.methods.expert_fit import fit_experts, routed
from qat.methods.layer_fit import Statistics
from qat.qtypes.hadamard import rotate_channels
from qat.qtypes.ops import tensor_range
from qat.sequential.runner import BlockStep, Method, run_sequential
from qat.storage.stores import WeightStore
from qat.structure.matrices import Group, Matrix, matrix_of
from qat.structure.sizes import Cost, Sizes
from qat.structure.trace import watching
from qat.utils.batches import Batch
from qat.utils.devices import device_of

logger = logging.getLogger(__name__)

_FOR_A_WEIGHT = 20_000  # searching and rounding it take about as long as so many operations
_CLASS_TOKEN = 0.25  # what it counts for, against all the tokens of its image

Activations = dict[nn.Module, list[Tensor]]


@dataclass
class Gptq(Method):
    """GPTQ that, as GPTAQ does, aims at the float model's outputs from the rounded one's inputs."""

    notes: Counter[str] = field(init=False)

    name, spoils = "initialise", ("reconstruct",)

    def check(self, model: nn.Module) -> None:
        check_merged(model)
        check_prepared(model)
        tables = (module for module in model.modules() if isinstance(module, nn.Embedding))
        # A weight is fitted once, and not at all if it is an embedding too.
        self._done: dict[object, Matrix | None] = {table.weight: None for table in tables}
        self.notes = Counter[str]()
        sees = getattr(model, "main_input_name", None) == "pixel_values"
        self._class_token = sees and any("cls_token" in n for n, _ in model.named_parameters())

    def apply(self, step: BlockStep) -> None:
        layers = [m for m in quantized_layers(step.block).values() if m.spec != LayerSpec()]
        experts = [layer for layer in layers if isinstance(layer, QExperts)]
        found = list(filter(None, map(matrix_of, layers)))
        matrices = [m for m in found if self._done.setdefault(m.module.weight, m) is m]
        groups = [group for group in step.groups() if set(group.matrices) <= set(matrices)]

        exact: Activations = defaultdict(list)
        watched = [g.first.module for g in groups] + [g.residual for g in groups if g.residual]
        with (
            watching(watched, lambda m, x: exact[m].append(step.keep(x))),
            routed(step, experts) as routes,
        ):
            step.run_float()
        unpaired = [m for m in matrices if not any(m in group.matrices for group in groups)]
        waiting = {matrix.module for matrix in matrices}
        for group in groups:
            _solve(step, group, exact, self._class_token)
            waiting -= {matrix.module for matrix in group.matrices}
            for part in step.block.children() if waiting and not (unpaired or experts) else ():
                inside = set(part.modules())
                if group.first.module in inside and waiting.isdisjoint(inside):
                    step.settle(part)  # attention need not run again for each layer of the MLP
        _solve_unpaired(step, unpaired)
        for matrix in found:
            first = self._done[matrix.module.weight]
            if first and first != matrix and first.quantizer.spec == matrix.quantizer.spec:
                for name in ("weight_range", "block_ranges"):  # one weight, so one grid
                    if (ranges := getattr(first.quantizer, name)) is not None:
                        matrix.freeze(name, ranges.to(device_of(step.block), copy=True))
        for layer in experts:
            self.notes += fit_experts(step, layer, [tokens for tokens, _ in routes.pop(layer)])

    def cost(self, sizes: Sizes, tokens: int) -> Cost:
        widths = {inputs for _, inputs in sizes.matrices}
        factoring = max(rounding.peak_bytes(*shape) for shape in sizes.matrices)
        products = (12 * sizes.block + 8 * sum(width**2 for width in widths)) * tokens
        solving = 4 * sum(width**3 for width in widths) + 8 * sizes.block * max(widths)
        running = super().cost(sizes, tokens).memory
        return Cost(max(factoring, running), products + solving + _FOR_A_WEIGHT * sizes.block)

    def finish(self, model: nn.Module) -> None:
        plain = [
            name
            for name, layer in quantized_layers(model).items()
            if layer.spec.weight is not None
            and not layer.spec.weight.format.elementwise
            and any(quantizer.block_ranges is None for quantizer in layer.quantizers().values())
        ]
        if plain:
            logger.info("%d layers, such as %s, keep plain rounding.", len(plain), plain[0])
        if self.notes["experts"]:
            message = (
                "%d of %d experts saw few tokens, and were also fitted on their layer's others."
            )
            logger.info(message, self.notes["experts with few tokens"], self.notes["experts"])


def initialise(
    model: nn.Module, batches: Iterable[Batch], *, device: torch.device | str | None = None
) -> None:
    """Round each linear layer, convolution and expert with GPTQ, on scales that are searched first.

    Each layer's outputs stay close to the float model's, on the inputs that the rounded model gives
    it. The weights move onto their grid, and the scales become state of the layers. Per-tensor
    input scales are frozen on the way.

    Args:
        model: A prepared model. It is changed in place.
        batches: Calibration text, as `input_ids` tensors or dicts of model inputs.
        device: Where to move the block at work. By default it stays where it is.

    Raises:
        ValueError: The model is not prepared, has adapters, was
            reconstructed already, or has non-finite activations.
    """
    run_sequential(model, WeightStore(device), batches, Gptq())


def _solve(step: BlockStep, group: Group, exact: Activations, class_token: bool) -> None:
    """A layer that adds to the residual stream also repairs the error built up there."""
    matrix, norm, statistics = group.first, group.residual, Statistics(group)
    inputs, residuals = exact.pop(matrix.module), exact.pop(norm) if norm else []
    _freeze_input_scale(step, group, inputs)
    seen: dict[nn.Module, Tensor] = {}

    def see(module: nn.Module, x: Tensor) -> bool:
        seen[module] = x
        return module is matrix.module

    for batch, given in enumerate(step.each_quantized()):
        with watching([matrix.module] if norm is None else [norm, matrix.module], see):
            step.run(given)
        if (x := seen.pop(matrix.module, None)) is None:
            continue
        paired = inputs[batch] if len(inputs) == len(step.quantized_inputs) else None
        if norm is None:
            statistics.add(x, paired, _favouring_first(x) if class_token and x.ndim == 3 else None)
            continue
        # What follows is normalised, so an error counts relative to its token's size.
        size = step.float_outputs[batch].flatten(0, -2).float().norm(dim=-1, keepdim=True)
        weigh = (size.median() / size.clamp(min=1e-12)).clamp(max=4)
        statistics.add(
            x, paired, weigh, (residuals[batch].to(x.device) - seen[norm]).flatten(0, -2)
        )
    del inputs, residuals
    statistics.solve(step)


def _favouring_first(x: Tensor) -> Tensor:
    """A vision transformer answers from its class token, which would be lost among the patches."""
    weigh = x.new_ones(x.shape[:2])
    weigh[:, 0] = max(_CLASS_TOKEN * x.shape[1], 1) ** 0.5
    return weigh.view(-1, 1)


def _freeze_input_scale(step: BlockStep, group: Group, inputs: list[Tensor]) -> None:
    spec, device = group.first.quantizer.spec, device_of(step.block)
    if spec.input is not None and spec.input.format.has_tensor_scale:
        turned = (rotate_channels(x.to(device), spec.rotation) for x in inputs)
        largest = torch.stack([tensor_range(x, spec.input) for x in turned]).amax(0)
        largest = step.processes.max(largest)
        for matrix in group.matrices:
            matrix.quantizer.input_range = largest.clone()


def _solve_unpaired(step: BlockStep, matrices: Sequence[Matrix]) -> None:
    """For layers that run several times, or on tokens that the float model may send elsewhere."""
    inputs: Activations = defaultdict(list)
    with watching([m.module for m in matrices], lambda m, x: inputs[m].append(step.keep(x))):
        for given in step.quantized_inputs if matrices else ():
            step.run(given)
    for matrix in matrices:
        statistics = Statistics(Group((matrix,)))
        for x in inputs.pop(matrix.module, ()):
            statistics.add(x.to(device_of(step.block)))
        statistics.solve(step)
