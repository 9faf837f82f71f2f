"""`reshape`: make a model easier to round without changing its float function."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import nn

from qat.conversion.modes import in_float, quantized_layers, quantizers
from qat.conversion.prepare import reconfigure
from qat.layers import LayerSpec
from qat.layers.linear import Projection
from qat.methods.fisher import input_balance, measured
from qat.methods.observers import InputCalibration
from qat.methods.rotation import rotate_values
from qat.methods.smoothing import smooth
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
from qat.structure.families import family_of
from qat.structure.folds import EquivalenceCheck, Fold, listed_folds, observed_folds, undoable
from qat.structure.sizes import Cost, Sizes
from qat.structure.stacks import shared_parameters, stacks
from qat.utils.batches import Batch

logger = logging.getLogger(__name__)


class Reshape(BlockwiseStage):
    """QuaRot's rotation of attention's values, then smoothing as in SmoothQuant and AWQ.

    It also switches on the run's `--rotation`, so that plain rounding is measured without that.
    """

    name = "reshape"
    must_precede = ("initialise", "reconstruct")
    keeps_function = True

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
        self._calibration = None
        if options.calibrates_inputs:
            self._calibration = InputCalibration(model, placement, data.small_calibration)
        log = StageLog()
        if _has_blocks(model) or not options.rotation:
            log = super().run(model, data, placement, checkpoints)
        if self._calibration is not None:
            self._calibration.finish(placement.processes)
            self._calibration = None
        return log

    def check(self, model: nn.Module) -> None:
        if self.options.smoothing is not None and not 0 <= self.options.smoothing <= 1:
            raise ValueError(f"smoothing must lie between 0 and 1, not {self.options.smoothing}")
        if self.options.fisher_tokens < 0:
            raise ValueError(f"fisher_tokens is at least 0, not {self.options.fisher_tokens}")
        if not _has_blocks(model):
            raise NotApplicable(
                "reshaping works within blocks, and this model keeps no list of them"
            )
        for name, module in model.named_modules():
            if hasattr(module, "base_layer"):
                raise ValueError(f"{name} has a PEFT adapter; reshape before adding it")
        if any(q.adapter is not None and q.adapter.has_learned() for q in quantizers(model)):
            raise ValueError(
                "reshape must come before adapters train, since it would not move them"
            )
        with_inputs = any(quantizer.spec.input is not None for quantizer in quantizers(model))
        usual = (0.35 if with_inputs else 0.2), 0.45
        self._strength = (
            usual
            if self.options.smoothing is None
            else (self.options.smoothing, self.options.smoothing)
        )
        self._shared = shared_parameters(model)

    def begin(self, model: nn.Module, placement: Placement, batches: Sequence[Batch]) -> None:
        self._balances = {}
        layers = [m for m in quantized_layers(model).values() if isinstance(m, Projection)]
        if self.options.fisher_tokens and (
            layers := [layer for layer in layers if layer.spec.input]
        ):
            measure = partial(input_balance, model, placement, layers=layers)
            self._balances = measured(
                measure, batches, self.options.fisher_tokens, placement.processes
            )
        if self._calibration is not None and is_one_stack(model):
            self._calibration.start()  # It then shares each block's upload.

    def apply(self, step: BlockStep) -> None:
        block, family = step.block, family_of(step.block)
        specs: dict[nn.Module, LayerSpec] = {m: m.spec for m in quantized_layers(block).values()}
        with in_float(block):
            if family is not None:
                self._fold(listed_folds(Block("", block, family)), step, specs)
            else:
                self._observe_and_fold(step, specs)
        for quantizer in quantizers(block):
            for name in quantizer.RANGES:
                setattr(quantizer, name, None)

    def after_block(self) -> None:
        if self._calibration is not None:
            self._calibration.advance()

    def cost(self, sizes: Sizes, tokens: int) -> Cost:
        memory, operations = super().cost(sizes, tokens)
        return Cost(memory, operations + 6 * sizes.block * min(self.options.fisher_tokens, tokens))

    def _observe_and_fold(self, step: BlockStep, specs: Mapping[nn.Module, LayerSpec]) -> None:
        run = partial(step.float_inputs[0].run, step.block)
        witness = EquivalenceCheck(step.block, run, step.processes)
        folds = observed_folds(step.block, run, witness, self._shared)
        with undoable([step.block]) as keep:
            self._fold(folds, step, specs)
            keep.append(witness.agrees([fold.modules[0] for fold in folds]))
        if not keep[0]:  # as when a clamp, which the trial did not reach, cuts a scaled channel
            logger.info("%s would compute something else if reshaped, so it stays.", step.name)
            step.edits.clear()

    def _fold(
        self, folds: list[Fold], step: BlockStep, specs: Mapping[nn.Module, LayerSpec]
    ) -> None:
        for fold in folds:
            if fold.turns:
                rotate_values(fold, step, specs, self._strength[0])
        smooth(folds, step, specs, self._strength, self._balances)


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
    head's values. Where those are quantized, a whole matrix smooths them in every direction, and a
    random rotation follows. Nothing is left to do at run time. The blocks' frozen scales are
    dropped, since they no longer fit. Outside the known families, each fold is found by trial, and
    kept only if the block computes the same.

    Sparsity needs the very unevenness that this removes. So an input that is sparse but not
    quantized is not smoothed, and if it is attention's output, the values turn to their principal
    axes instead. An input with a fixed threshold stays as it is.

    Args:
        model: Any model with a list of blocks, prepared or not. It is changed in place.
        batches: Calibration text, as `input_ids` tensors or dicts of model inputs.
        smoothing: From 0 to 1. By default 0.2; 0.35 if inputs are quantized; and 0.45 where the
            Fisher information is known.
        fisher_tokens: If inputs are quantized, first measure on so many of those tokens which
            channels' errors change the model's answers, and weigh by that in place of the
            weights. It takes a backward pass through the whole model, where that is.
        device: Where to move the block at work. By default it stays where it is.

    Raises:
        ValueError: There are no blocks, a layer has a PEFT adapter, or the weights were fitted
            already, by `initialise`, `reconstruct` or adapters.
    """
    options = StageOptions(smoothing=smoothing, fisher_tokens=fisher_tokens)
    Reshape(options).run_in_place(model, batches, device)


def set_rotation(model: nn.Module, size: int, share_scales: bool) -> None:
    """Give every converted layer a Hadamard rotation of this size, or with 0 none."""
    layers = quantized_layers(model)
    specs = {name: replace(layer.spec, rotation=size) for name, layer in layers.items()}
    reconfigure(model, specs, share_scales)


def _has_blocks(model: nn.Module) -> bool:
    return bool(stacks(model) or blocks(model))
