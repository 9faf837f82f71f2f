"""`initialise`: searched scales and GPTQ's error-compensated rounding, layer after layer."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor, nn

from qat.conversion.modes import check_merged, check_prepared, quantized_layers
from qat.layers import LayerSpec
from qat.layers.experts import QExperts
from qat.layers.linear import Projection
from qat.methods import rounding
from qat.methods.expert_fit import fit_experts, routed
from qat.methods.fisher import measured, output_fisher
from qat.methods.head_fit import ends_of, fit_ends
from qat.methods.layer_fit import HessianAccumulator
from qat.pipeline.block_step import BlockStep
from qat.pipeline.blockwise import BlockwiseStage, StageOptions
from qat.pipeline.placement import Placement
from qat.qtypes.hadamard import rotate_channels
from qat.qtypes.ops import tensor_range
from qat.structure.matrices import Group, Matrix, matrix_of
from qat.structure.sizes import Cost, Sizes
from qat.structure.trace import capturing_inputs
from qat.utils.batches import Batch
from qat.utils.devices import device_of

logger = logging.getLogger(__name__)

_FOR_A_WEIGHT = 6_000  # searching and rounding it take about as long as so many operations
_OUTSTANDING = 4  # the most that a token weighs in, as a multiple of the median one's size
_CLASS_TOKEN = 0.25  # what it counts for, against all the tokens of its image

Activations = dict[nn.Module, list[Tensor]]


@dataclass
class _Aim:
    """What the float model did at a group."""

    values: list[Tensor] = field(default_factory=list)
    """For each batch: its inputs; or, if it adds to the residual stream, the sum without a bias."""
    ranges: list[Tensor] = field(default_factory=list)
    """Of its inputs, if they have a tensor scale."""


class Gptq(BlockwiseStage):
    """GPTQ that, as GPTAQ does, aims at the float model's outputs from the rounded one's inputs."""

    name = "initialise"
    must_precede = ("reconstruct",)
    leaves_codes = True

    def check(self, model: nn.Module) -> None:
        if self.options.fisher_tokens < 0:
            raise ValueError(f"fisher_tokens is at least 0, not {self.options.fisher_tokens}")
        check_merged(model)
        check_prepared(model)
        tables = (module for module in model.modules() if isinstance(module, nn.Embedding))
        # A weight is fitted once, and not with its block if it is an embedding too.
        self._done: dict[object, Matrix | None] = {table.weight: None for table in tables}
        sees = getattr(model, "main_input_name", None) == "pixel_values"
        self._class_token = sees and any("cls_token" in n for n, _ in model.named_parameters())

    def begin(self, model: nn.Module, placement: Placement, batches: Sequence[Batch]) -> None:
        self._fishers = {}
        layers = [m for m in quantized_layers(model).values() if isinstance(m, Projection)]
        shapes = {layer: layer.matrix().shape for layer in layers if layer.spec.weight}
        if not (self.options.fisher_tokens and shapes):
            return
        # A layer that widens the MLP is left out: its matrix is the largest, and nearly diagonal.
        widest = max(inputs for _, inputs in shapes.values())
        layers = [m for m, (out, inputs) in shapes.items() if out <= inputs or out < widest]
        measure = partial(output_fisher, model, placement, layers=layers)
        self._fishers = measured(measure, batches, self.options.fisher_tokens, placement.processes)

    def apply(self, step: BlockStep) -> None:
        layers = [m for m in quantized_layers(step.block).values() if m.spec != LayerSpec()]
        experts = [layer for layer in layers if isinstance(layer, QExperts)]
        found = list(filter(None, map(matrix_of, layers)))
        matrices = [m for m in found if self._done.setdefault(m.module.weight, m) is m]
        groups = [group for group in step.groups() if set(group.matrices) <= set(matrices)]

        with ExitStack() as hooks, routed(step, experts) as routes:
            aims = [hooks.enter_context(_aiming(step, group)) for group in groups]
            step.run_float()
        unpaired = [m for m in matrices if not any(m in group.matrices for group in groups)]
        waiting = {matrix.module for matrix in matrices}
        for group in groups:
            waiting -= {matrix.module for matrix in group.matrices}
            # Attention need not run again for each layer of the MLP, nor that for the next block.
            part = next(
                (p for p in step.block.children() if group.first.module in p.modules()), None
            )
            if unpaired or experts or part is None or not waiting.isdisjoint(part.modules()):
                part = None
            statistics, inputs = _gather(
                step, group, aims.pop(0), self._class_token, part is not None
            )
            statistics.solve(step, self._fishers)
            del statistics
            if part is not None:
                step.cache_outputs(part, group.first.module, inputs)
        _solve_unpaired(step, unpaired)
        for matrix in found:
            first = self._done[matrix.module.weight]
            if first and first != matrix and first.quantizer.spec == matrix.quantizer.spec:
                for name in ("weight_range", "block_ranges"):  # one weight, so one grid
                    if (ranges := getattr(first.quantizer, name)) is not None:
                        matrix.freeze(name, ranges.to(device_of(step.block), copy=True))
        for layer in experts:
            self.counts += fit_experts(step, layer, [tokens for tokens, _ in routes.pop(layer)])

    def skip(self, block: nn.Module) -> None:
        for matrix in filter(None, map(matrix_of, quantized_layers(block).values())):
            self._done.setdefault(matrix.module.weight, matrix)

    def outer_modules(self, model: nn.Module) -> list[str]:
        return ends_of(model)

    def apply_to_outer(self, model: nn.Module, step: BlockStep) -> None:
        fit_ends(model, step)

    def cost(self, sizes: Sizes, tokens: int) -> Cost:
        widths = {inputs for _, inputs in sizes.matrices}
        factoring = max(rounding.peak_bytes(*shape) for shape in sizes.matrices)
        products = (6 * sizes.block + 4 * sum(width**2 for width in widths)) * tokens
        solving = 4 * sum(width**3 for width in widths) + 8 * sizes.block * max(widths)
        running = super().cost(sizes, tokens).memory
        products += (6 * sizes.block + 8 * sizes.width**2) * min(self.options.fisher_tokens, tokens)
        return Cost(max(factoring, running), products + solving + _FOR_A_WEIGHT * sizes.block)

    def finish(self, model: nn.Module) -> None:
        self._fishers = {}
        plain = [
            name
            for name, layer in quantized_layers(model).items()
            if layer.spec.weight is not None
            and not layer.spec.weight.format.elementwise
            and any(quantizer.block_ranges is None for quantizer in layer.quantizers().values())
        ]
        if plain:
            logger.info("%d layers, such as %s, keep plain rounding.", len(plain), plain[0])
        if self.counts["experts"]:
            message = (
                "%d of %d experts saw few tokens, and were also fitted on their layer's others."
            )
            logger.info(message, self.counts["experts with few tokens"], self.counts["experts"])


def initialise(
    model: nn.Module,
    batches: Iterable[Batch],
    *,
    fisher_tokens: int = 0,
    device: torch.device | str | None = None,
) -> None:
    """Round each linear layer, convolution and expert with GPTQ, on scales that are searched first.

    Each layer's outputs stay close to the float model's, on the inputs that the rounded model gives
    it. The weights move onto their grid, and the scales become state of the layers. Per-tensor
    input scales are frozen on the way. A quantized head is rounded last, and quantized embeddings
    get searched scales.

    Args:
        model: A prepared model. It is changed in place.
        batches: Calibration text, as `input_ids` tensors or dicts of model inputs.
        fisher_tokens: On so many of those tokens, first measure which errors of each layer's
            outputs change the model's answers, and round to avoid those. It takes a backward
            pass through the whole model, where that is.
        device: Where to move the block at work. By default it stays where it is.

    Raises:
        ValueError: The model is not prepared, has adapters, was
            reconstructed already, or has non-finite activations.
    """
    Gptq(StageOptions(fisher_tokens=fisher_tokens)).run_in_place(model, batches, device)


@contextmanager
def _aiming(step: BlockStep, group: Group) -> Iterator[_Aim]:
    aim, matrix, spec, residuals = _Aim(), group.first, group.first.quantizer.spec, list[Tensor]()

    def see(module: nn.Module, x: Tensor) -> None:
        if module is group.residual:
            return residuals.append(x)
        if spec.input is not None and spec.input.format.has_tensor_scale:
            aim.ranges.append(tensor_range(rotate_channels(x, spec.rotation), spec.input))
        if group.residual is None:
            aim.values.append(step.keep(x))

    def see_output(module: nn.Module, args: object, y: Tensor) -> None:
        if group.residual is not None:
            total = residuals.pop().float() + y
            aim.values.append(step.keep(total if matrix.bias is None else total - matrix.bias))

    modules = filter(None, (group.residual, matrix.module))
    with capturing_inputs(modules, see), matrix.module.register_forward_hook(see_output):
        yield aim


def _gather(
    step: BlockStep, group: Group, aim: _Aim, class_token: bool, keep: bool
) -> tuple[HessianAccumulator, dict[int, Tensor]]:
    """A layer that adds to the residual stream also repairs the error built up there. With `keep`,
    also returns its input for each batch."""
    matrix, norm, statistics = group.first, group.residual, HessianAccumulator(group)
    if aim.ranges:
        largest = step.processes.max(torch.stack(aim.ranges).amax(0))
        for member in group.matrices:
            member.quantizer.input_range = largest.clone()
    seen, inputs = dict[nn.Module, Tensor](), dict[int, Tensor]()

    def see(module: nn.Module, x: Tensor) -> bool:
        seen[module] = x
        return module is matrix.module

    for batch, given in enumerate(step.each_quantized()):
        with capturing_inputs([matrix.module] if norm is None else [norm, matrix.module], see):
            step.run(given)
        if (x := seen.pop(matrix.module, None)) is None:
            continue
        if keep:
            inputs[batch] = step.keep(x)
        if norm is None:
            paired = aim.values[batch] if len(aim.values) == len(step.quantized_inputs) else None
            statistics.add(x, paired, _favouring_first(x) if class_token and x.ndim == 3 else None)
            continue
        wanted = (aim.values[batch].to(x.device) - seen[norm]).flatten(0, -2)
        weigh = _by_size(step.float_outputs[batch].to(x.device), matrix.rows(x), wanted)
        statistics.add(x, None, weigh, wanted)
    aim.values.clear()
    return statistics, inputs


def _by_size(stream: Tensor, *others: Tensor) -> Tensor:
    """What follows is normalised, so an error counts relative to its token's size in the float
    `stream`. Yet a token that is small there may be massive in `others`: where a block takes an
    attention sink's activations out again, or rounding makes a sink. It must not outweigh the rest.
    """
    size, *sizes = (t.flatten(0, -2).float().norm(dim=-1, keepdim=True) for t in (stream, *others))
    weigh = (size.median() / size.clamp(min=1e-12)).clamp(max=4)
    for size in sizes:
        excess = weigh * size / (_OUTSTANDING * (weigh * size).median())
        weigh = weigh / excess.nan_to_num(1, 1).clamp(min=1)
    return weigh


def _favouring_first(x: Tensor) -> Tensor:
    """A vision transformer answers from its class token, which would be lost among the patches."""
    weigh = x.new_ones(x.shape[:2])
    weigh[:, 0] = max(_CLASS_TOKEN * x.shape[1], 1) ** 0.5
    return weigh.view(-1, 1)


def _solve_unpaired(step: BlockStep, matrices: Sequence[Matrix]) -> None:
    """For layers that run several times, or on tokens that the float model may send elsewhere."""
    inputs: Activations = defaultdict(list)
    with capturing_inputs(
        [m.module for m in matrices], lambda m, x: inputs[m].append(step.keep(x))
    ):
        for given in step.quantized_inputs if matrices else ():
            step.run(given)
    for matrix in matrices:
        statistics = HessianAccumulator(Group((matrix,)))
        for x in inputs.pop(matrix.module, ()):
            statistics.add(x.to(device_of(step.block)))
        statistics.solve(step)
