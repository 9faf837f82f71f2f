"""The `initialise` stage: GPTQ on searched scales, one group of layers after another.

A group is the layers of a block that read one input, such as q, k and v. Their weights are stacked.

    W  [out, in]         the float weights
    Q  [out, in]         the rounded weights, which must lie on the format's grid
    X  [tokens, in]      the input in the model as rounded so far, after the input's own quantizer
    T  [tokens, out]     the targets: what the group should give
    D  [tokens, tokens]  a diagonal matrix with the weight of each token
    G  [out, out]        the Fisher information of the outputs, or the identity

With E = D (X Qᵀ - T), the stage looks for the Q that minimises tr(E G Eᵀ). Up to a constant that is

    tr(G (Q - V) H (Q - V)ᵀ),  where  H = Xᵀ D² X                    [in, in]   is the Hessian,
                               and    V = W + (T - X Wᵀ)ᵀ D² X H⁻¹   [out, in]  is the best Q
                                                                                without a grid.

So `layer_fit.py` first solves for V, and `rounding.py` then rounds V column by column, on scales
that `group_rounding.py` has searched. A layer's Hadamard rotation is applied to W and X beforehand.

Repair of earlier error. Plain GPTQ (Frantar et al., 2022) has T = X Wᵀ, and so V = W. Here, as in
GPTAQ, T is what the float model gives on its own inputs. V then makes up for the error of earlier
layers, and for that of the input's quantizer. `targets.py` records T.

The residual stream. If a layer's output is added to the residual stream, T is the float model's
stream after that sum, less the rounded model's stream before it and the layer's bias. The layer
then also repairs the error that has built up in the stream.

Token weights. D is the identity, with three exceptions. In a layer that adds to the residual
stream, a token counts inversely to its size there. In a vision transformer, the class token counts
for more. In an expert, a token counts by its routing weight (`expert_fit.py`).

Batches and processes. Experts are solved many at a time, by the same code with one more axis.
Several processes sum H over their tokens, and then deal out a batch's experts, or a group's rows.

Fisher information. With `fisher_tokens`, G is the sum of g gᵀ over the tokens, where g is the
gradient of the loss at the layer's output (`fisher.py`). The rows of Q then depend on each other,
and are rounded in turns, as in YAQA (Tseng et al., 2025). Otherwise each row is rounded by itself.

Damping. H and G get a heavier diagonal before they are factored. For V, that pulls the solution
towards W, so that it does not overfit the calibration data. The damping of H is heavier for V than
for the rounding, and falls as the tokens grow in number. `layer_fit.py` has the values.
"""

import logging
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from contextlib import ExitStack
from functools import partial

import torch
from torch import Tensor, nn

from qat.conversion.modes import check_merged, check_prepared, quantized_layers
from qat.layers import LayerSpec
from qat.layers.experts import QExperts
from qat.layers.linear import Projection
from qat.methods import rounding
from qat.methods.expert_fit import fit_experts, recording_routes
from qat.methods.fisher import check_fisher_tokens, measure_on_sample, output_fisher
from qat.methods.group_rounding import WEIGHT_RANGES
from qat.methods.head_fit import embedding_and_head_names, fit_embedding_and_head
from qat.methods.layer_fit import HessianAccumulator
from qat.methods.targets import Targets, accumulate, has_class_token, recording_targets
from qat.pipeline.block_step import BlockStep
from qat.pipeline.blockwise import BlockwiseStage, StageOptions
from qat.pipeline.placement import Placement
from qat.structure.matrices import Group, Matrix, matrix_of
from qat.structure.sizes import Cost, Sizes
from qat.structure.trace import capturing_inputs
from qat.utils.batches import Batch
from qat.utils.devices import device_of

logger = logging.getLogger(__name__)

# Searching a weight's scale and rounding it take about as long as this many operations.
_OPERATIONS_A_WEIGHT = 6_000


class Gptq(BlockwiseStage):
    """Rounds each block's layers in their running order, and then the head and the embeddings."""

    name = "initialise"
    must_precede = ("reconstruct",)
    leaves_codes = True

    def __init__(self, options: StageOptions) -> None:
        super().__init__(options)
        # A weight that several layers share is fitted once, through the first matrix that has it.
        # An embedding's weight has None here, since it is not fitted with any block.
        self._fitted_through: dict[object, Matrix | None] = {}
        self._has_class_token = False
        self._fishers: dict[nn.Module, Tensor] = {}

    def check(self, model: nn.Module) -> None:
        check_fisher_tokens(self.options.fisher_tokens)
        check_merged(model)
        check_prepared(model)

    def begin(self, model: nn.Module, placement: Placement, batches: Sequence[Batch]) -> None:
        embeddings = [module for module in model.modules() if isinstance(module, nn.Embedding)]
        self._fitted_through = {embedding.weight: None for embedding in embeddings}
        self._has_class_token = has_class_token(model)
        self._fishers = {}
        tokens = self.options.fisher_tokens
        if not tokens:
            return
        layers = _layers_for_fisher(model)
        if layers:
            measure = partial(output_fisher, model, placement, layers=layers)
            self._fishers = measure_on_sample(measure, batches, tokens, placement.processes)

    def apply(self, step: BlockStep) -> None:
        converted = quantized_layers(step.block).values()
        layers = [layer for layer in converted if layer.spec != LayerSpec()]
        expert_layers = [layer for layer in layers if isinstance(layer, QExperts)]
        all_matrices = _matrices_of(layers)
        matrices = self._claim_weights(all_matrices)
        groups = [group for group in step.groups() if set(group.matrices) <= set(matrices)]
        grouped = {matrix for group in groups for matrix in group.matrices}
        ungrouped = [matrix for matrix in matrices if matrix not in grouped]

        with ExitStack() as hooks, recording_routes(step, expert_layers) as float_routes:
            targets = [hooks.enter_context(recording_targets(step, group)) for group in groups]
            step.run_float()

        waiting = {matrix.module for matrix in matrices}
        for group in groups:
            waiting -= {matrix.module for matrix in group.matrices}
            final_part = None
            if not ungrouped and not expert_layers:  # Those change later, wherever they run.
                final_part = _part_completed_by(group, step.block, waiting)
            self._fit_group(step, group, targets.pop(0), final_part)
        _fit_ungrouped(step, ungrouped)
        for matrix in all_matrices:
            self._share_scales(matrix, device_of(step.block))
        for layer in expert_layers:
            float_tokens = [route.tokens for route in float_routes.pop(layer)]
            self.counts += fit_experts(step, layer, float_tokens)

    def skip(self, block: nn.Module) -> None:
        self._claim_weights(_matrices_of(quantized_layers(block).values()))

    def outer_modules(self, model: nn.Module) -> list[str]:
        return embedding_and_head_names(model)

    def apply_to_outer(self, model: nn.Module, step: BlockStep) -> None:
        fit_embedding_and_head(model, step)

    def finish(self, model: nn.Module) -> None:
        self._fishers = {}
        unfitted = _layers_without_searched_scales(model)
        if unfitted:
            logger.info("%d layers, such as %s, keep plain rounding.", len(unfitted), unfitted[0])
        if self.counts["experts"]:
            logger.info(
                "%d of %d experts saw few tokens, and were also fitted on their layer's others.",
                self.counts["experts with few tokens"],
                self.counts["experts"],
            )

    def cost(self, sizes: Sizes, tokens: int) -> Cost:
        rounding_bytes = max(rounding.peak_bytes(*shape) for shape in sizes.matrices)
        running_bytes = super().cost(sizes, tokens).memory

        widths = {inputs for _, inputs in sizes.matrices}
        hessians = (6 * sizes.block + 4 * sum(width**2 for width in widths)) * tokens
        fishers = (6 * sizes.block + 8 * sizes.width**2) * min(self.options.fisher_tokens, tokens)
        solving = 4 * sum(width**3 for width in widths) + 8 * sizes.block * max(widths)
        operations = hessians + fishers + solving + _OPERATIONS_A_WEIGHT * sizes.block
        return Cost(max(rounding_bytes, running_bytes), operations)

    def _claim_weights(self, matrices: Iterable[Matrix]) -> list[Matrix]:
        """Return those of `matrices` whose weight no other has claimed, and note them for it."""
        claimed = []
        for matrix in matrices:
            if matrix.module.weight not in self._fitted_through:
                self._fitted_through[matrix.module.weight] = matrix
                claimed.append(matrix)
        return claimed

    def _fit_group(
        self, step: BlockStep, group: Group, targets: Targets, final_part: nn.Module | None
    ) -> None:
        """Round a group. If that makes a part of the block final, have its outputs cached.

        Attention then need not run again for each layer of the MLP, nor the MLP for the next block.
        """
        accumulator, inputs = accumulate(
            step,
            group,
            targets,
            has_class_token=self._has_class_token,
            keep_inputs=final_part is not None,
        )
        accumulator.solve(step, self._fishers)
        if final_part is not None:
            step.cache_outputs(final_part, group.first.module, inputs)

    def _share_scales(self, matrix: Matrix, device: torch.device) -> None:
        """If the weight was fitted through another layer, give `matrix` the same grid."""
        fitted = self._fitted_through[matrix.module.weight]
        if fitted is None or fitted == matrix or fitted.quantizer.spec != matrix.quantizer.spec:
            return
        for name in WEIGHT_RANGES:
            ranges = getattr(fitted.quantizer, name)
            if ranges is not None:
                matrix.freeze(name, ranges.to(device, copy=True))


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
        fisher_tokens: On this many of those tokens, first measure the Fisher information of each
            layer's outputs, and weight the rounding errors by it. That takes a backward pass
            through the whole model, on the device where the model is.
        device: Where to move the block at work. By default it stays where it is.

    Raises:
        ValueError: The model is not prepared, has adapters, was reconstructed already, or has
            non-finite activations.
    """
    Gptq(StageOptions(fisher_tokens=fisher_tokens)).run_in_place(model, batches, device)


def _matrices_of(layers: Iterable[nn.Module]) -> list[Matrix]:
    matrices = [matrix_of(layer) for layer in layers]
    return [matrix for matrix in matrices if matrix is not None]


def _layers_for_fisher(model: nn.Module) -> list[nn.Module]:
    """Return the linear layers with quantized weights, except those that widen the MLP.

    The Fisher information of such a layer is the largest of all, and nearly diagonal.
    """
    shapes: dict[nn.Module, torch.Size] = {}
    for layer in quantized_layers(model).values():
        if isinstance(layer, Projection) and layer.spec.weight:
            shapes[layer] = layer.matrix().shape
    widest = max((inputs for _, inputs in shapes.values()), default=0)
    return [layer for layer, (out, inputs) in shapes.items() if out <= inputs or out < widest]


def _part_completed_by(
    group: Group, block: nn.Module, waiting: Collection[nn.Module]
) -> nn.Module | None:
    """Return the child of `block` that holds `group`, unless it holds a `waiting` layer too."""
    for part in block.children():
        modules = set(part.modules())
        if group.first.module in modules:
            if modules.isdisjoint(waiting):
                return part
            return None
    return None


def _fit_ungrouped(step: BlockStep, matrices: Sequence[Matrix]) -> None:
    """Round layers that run several times, or on tokens that the float model may route elsewhere.

    Their calls cannot be paired with the float model's, so they repair no earlier layer's error.
    """
    if not matrices:
        return
    inputs: dict[nn.Module, list[Tensor]] = defaultdict(list)

    def record(layer: nn.Module, x: Tensor) -> None:
        inputs[layer].append(step.keep(x))

    with capturing_inputs([matrix.module for matrix in matrices], record):
        for block_call in step.quantized_inputs:
            step.run(block_call)
    for matrix in matrices:
        accumulator = HessianAccumulator(Group((matrix,)))
        for x in inputs.pop(matrix.module, ()):
            accumulator.add(x.to(device_of(step.block)))
        accumulator.solve(step)


def _layers_without_searched_scales(model: nn.Module) -> list[str]:
    names = []
    for name, layer in quantized_layers(model).items():
        qtype = layer.spec.weight
        if qtype is None or qtype.format.elementwise:
            continue
        if any(quantizer.block_ranges is None for quantizer in layer.quantizers().values()):
            names.append(name)
    return names
