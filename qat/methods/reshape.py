"""The `reshape` stage, which makes a model easier to round without changing its float function."""

import logging
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from qat.conversion.modes import in_float, quantized_layers, quantizers
from qat.conversion.prepare import reconfigure
from qat.layers import LayerSpec
from qat.layers.linear import Projection
from qat.methods.equalisation import equalise
from qat.methods.fisher import check_fisher_tokens, input_balance, measure_on_sample
from qat.methods.observers import InputCalibration
from qat.methods.rotation import rotate_values
from qat.methods.smoothing import Strengths, smooth
from qat.pipeline.block_step import BlockStep
from qat.pipeline.blockwise import BlockwiseStage, StageOptions
from qat.pipeline.placement import Placement
from qat.pipeline.sequential_cache import is_one_stack
from qat.pipeline.stage import (
    NO_CHECKPOINTS,
    BlockCheckpoints,
    CalibrationData,
    NotApplicable,
    StageLog,
)
from qat.structure.accessors import Block, blocks
from qat.structure.equivalence import EquivalenceCheck, on_trial
from qat.structure.families import family_of
from qat.structure.fold_search import observed_folds
from qat.structure.folds import Fold, listed_folds
from qat.structure.sizes import Cost, Sizes
from qat.structure.stacks import shared_parameters, stacks
from qat.utils.batches import Batch
from qat.utils.tensors import map_tensors

logger = logging.getLogger(__name__)

_FOR_WEIGHTS_ONLY = Strengths(by_magnitude=0.2, by_fisher=0.45)
_FOR_QUANTIZED_INPUTS = Strengths(by_magnitude=0.35, by_fisher=0.45)


class Reshape(BlockwiseStage):
    """Rotates attention's values as QuaRot does, and then smooths as SmoothQuant and AWQ do.

    It also switches on the run's `--rotation`, so that plain rounding is measured without that.
    """

    name = "reshape"
    must_precede = ("initialise", "reconstruct")
    keeps_function = True

    def __init__(self, options: StageOptions) -> None:
        super().__init__(options)
        self._strengths = _FOR_WEIGHTS_ONLY
        self._shared_parameters: Collection[Tensor] = ()
        self._balances: dict[nn.Module, Tensor] = {}
        # Reshaping drops the inputs' frozen scales, and this pass freezes them again.
        self._calibration: InputCalibration | None = None

    def run(
        self,
        model: nn.Module,
        data: CalibrationData,
        placement: Placement,
        checkpoints: BlockCheckpoints = NO_CHECKPOINTS,
    ) -> StageLog:
        options = self.options
        if options.rotation:
            set_rotation(model, options.rotation, options.share_scales)
        if options.calibrates_inputs:
            self._calibration = InputCalibration(
                model, placement, data.small_calibration, self.options.mixed_precision
            )
        log = StageLog()
        # A model without blocks is refused, unless the rotation alone has made the stage of use.
        if _has_blocks(model) or not options.rotation:
            log = super().run(model, data, placement, checkpoints)
        if self._calibration is not None:
            self._calibration.finish(placement.processes)
            self._calibration = None
        return log

    def check(self, model: nn.Module) -> None:
        smoothing = self.options.smoothing
        if smoothing is not None and not 0 <= smoothing <= 1:
            raise ValueError(f"smoothing must lie between 0 and 1, not {smoothing}")
        check_fisher_tokens(self.options.fisher_tokens)
        if not _has_blocks(model):
            raise NotApplicable(
                "reshaping works within blocks, and this model keeps no list of them"
            )
        for name, module in model.named_modules():
            if hasattr(module, "base_layer"):
                raise ValueError(f"{name} has a PEFT adapter; reshape before adding it")
        for quantizer in quantizers(model):
            if quantizer.adapter is not None and quantizer.adapter.has_learned():
                raise ValueError(
                    "reshape must come before adapters train, since it would not move them"
                )

    def begin(self, model: nn.Module, placement: Placement, batches: Sequence[Batch]) -> None:
        self._strengths = _strengths_for(model, self.options.smoothing)
        self._shared_parameters = shared_parameters(model)
        if not self.options.keeps_block_outputs:
            equalise(model, batches, placement, self._strengths.by_magnitude)
        self._balances = {}
        tokens = self.options.fisher_tokens
        converted = quantized_layers(model).values()
        layers = [m for m in converted if isinstance(m, Projection) and m.spec.input]
        if tokens and layers:
            measure = partial(input_balance, model, placement, layers=layers)
            self._balances = measure_on_sample(measure, batches, tokens, placement.processes)
        if self._calibration is not None and is_one_stack(model):
            self._calibration.start()  # It then shares each block's upload.

    def apply(self, step: BlockStep) -> None:
        block = step.block
        family = family_of(block)
        # The specs are read now, since `in_float` switches them off.
        specs: dict[nn.Module, LayerSpec] = {
            layer: layer.spec for layer in quantized_layers(block).values()
        }
        with in_float(block):
            if family is None:
                self._observe_and_fold(step, specs)
            else:
                self._fold(listed_folds(Block("", block, family)), step, specs)
        for quantizer in quantizers(block):
            for name in quantizer.RANGES:
                setattr(quantizer, name, None)

    def after_block(self) -> None:
        if self._calibration is not None:
            self._calibration.advance()

    def cost(self, sizes: Sizes, tokens: int) -> Cost:
        memory, operations = super().cost(sizes, tokens)
        fisher_operations = 6 * sizes.block * min(self.options.fisher_tokens, tokens)
        return Cost(memory, operations + fisher_operations)

    def _observe_and_fold(self, step: BlockStep, specs: Mapping[nn.Module, LayerSpec]) -> None:
        """Find the folds of a block by trial, and use them if it then computes the same."""
        dtype = next(step.block.parameters()).dtype

        def in_dtype_of_block(tensor: torch.Tensor) -> torch.Tensor:
            if tensor.is_floating_point():
                return tensor.to(torch.promote_types(tensor.dtype, dtype))
            return tensor

        # The trials run without autocast, under which a convolutional stem gives 16-bit inputs.
        run = partial(map_tensors(in_dtype_of_block, step.float_inputs[0]).run, step.block)
        check = EquivalenceCheck(step.block, run, step.processes)
        folds = observed_folds(step.block, run, check, self._shared_parameters)
        with on_trial([step.block]) as trial:
            self._fold(folds, step, specs)
            # This can fail where a clamp, which the search did not reach, cuts a scaled channel.
            trial.is_kept = check.passes([fold.source_module for fold in folds])
        if not trial.is_kept:
            logger.info("%s would compute something else if reshaped, so it stays.", step.name)
            step.edits.clear()

    def _fold(
        self, folds: list[Fold], step: BlockStep, specs: Mapping[nn.Module, LayerSpec]
    ) -> None:
        for fold in folds:
            if fold.can_rotate:
                rotate_values(fold, step, specs, self._strengths.by_magnitude)
        smooth(folds, step, specs, self._strengths, self._balances)


def reshape(
    model: nn.Module,
    batches: Iterable[Batch],
    *,
    smoothing: float | None = None,
    fisher_tokens: int = 0,
    device: torch.device | str | None = None,
) -> None:
    """Even out the input channels of each projection, and fold the change into its neighbours.

    This is smoothing as in SmoothQuant and AWQ, with QuaRot's Hadamard rotation of each attention
    head's values. Where those are quantized, a full matrix smooths them in every direction, and a
    random rotation follows. Nothing is left to do at run time. The blocks' frozen scales are
    dropped, since they no longer fit. Outside the known families, each fold is found by trial, and
    kept only if the block computes the same.

    Sparsity needs the very unevenness that this removes. So an input that is sparse but not
    quantized is not smoothed, and if it is attention's output, the values are rotated to their
    principal axes instead. An input with a fixed threshold stays as it is.

    Args:
        model: Any model with a list of blocks, prepared or not. It is changed in place.
        batches: Calibration text, as `input_ids` tensors or dicts of model inputs.
        smoothing: From 0 to 1. By default 0.2; 0.35 if inputs are quantized; and 0.45 where the
            Fisher information is known.
        fisher_tokens: If inputs are quantized, first measure the Fisher information of their
            channels on this many of those tokens, and smooth by that in place of the weights'
            magnitudes. That takes a backward pass through the whole model, on the device where
            the model is.
        device: Where to move the block at work. By default it stays where it is.

    Raises:
        ValueError: There are no blocks, a layer has a PEFT adapter, or the weights were fitted
            already, by `initialise`, `reconstruct` or adapters.
    """
    options = StageOptions(smoothing=smoothing, fisher_tokens=fisher_tokens)
    Reshape(options).run_in_place(model, batches, device)


def set_rotation(model: nn.Module, size: int, share_scales: bool) -> None:
    """Give every converted layer a Hadamard rotation of this size. A size of 0 removes it."""
    layers = quantized_layers(model)
    specs = {name: replace(layer.spec, rotation=size) for name, layer in layers.items()}
    reconfigure(model, specs, share_scales)


def _strengths_for(model: nn.Module, smoothing: float | None) -> Strengths:
    if smoothing is not None:
        return Strengths(by_magnitude=smoothing, by_fisher=smoothing)
    if any(quantizer.spec.input is not None for quantizer in quantizers(model)):
        return _FOR_QUANTIZED_INPUTS
    return _FOR_WEIGHTS_ONLY


def _has_blocks(model: nn.Module) -> bool:
    return bool(stacks(model) or blocks(model))
