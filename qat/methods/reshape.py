"""`reshape`: make a model easier to round without changing its float function."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import nn

from qat.conversion.modes import in_float, quantized_layers, quantizers
from qat.layers import LayerSpec
from qat.layers.linear import Projection
from qat.methods.fisher import input_balance, measured
from qat.methods.rotation import rotate_values
from qat.methods.smoothing import smooth
from qat.pipeline.runner import BlockStep, Method, NotApplicable, run_sequential
from qat.storage.stores import WeightStore
from qat.structure.accessors import Block, blocks
from qat.structure.families import family_of
from qat.structure.folds import EquivalenceCheck, Fold, listed_folds, observed_folds, undoable
from qat.structure.sizes import Cost, Sizes
from qat.structure.stacks import shared_parameters, stacks
from qat.utils.batches import Batch
from qat.utils.processes import Processes

logger = logging.getLogger(__name__)


@dataclass
class Reshape(Method):
    """QuaRot's rotation of attention's values, then smoothing as in SmoothQuant and AWQ."""

    smoothing: float | None = None
    fisher_tokens: int = 0

    name, spoils, keeps_function = "reshape", ("initialise", "reconstruct"), True

    def check(self, model: nn.Module) -> None:
        if self.smoothing is not None and not 0 <= self.smoothing <= 1:
            raise ValueError(f"smoothing must lie between 0 and 1, not {self.smoothing}")
        if self.fisher_tokens < 0:
            raise ValueError(f"fisher_tokens is at least 0, not {self.fisher_tokens}")
        if not stacks(model) and not blocks(model):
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
        self._strength = usual if self.smoothing is None else (self.smoothing, self.smoothing)
        self._shared = shared_parameters(model)

    def begin(
        self, model: nn.Module, store: WeightStore, batches: Sequence[Batch], processes: Processes
    ) -> None:
        self._balances = {}
        layers = [m for m in quantized_layers(model).values() if isinstance(m, Projection)]
        if self.fisher_tokens and (layers := [layer for layer in layers if layer.spec.input]):
            measure = partial(input_balance, model, store, layers=layers)
            self._balances = measured(measure, batches, self.fisher_tokens, processes)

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

    def cost(self, sizes: Sizes, tokens: int) -> Cost:
        memory, operations = super().cost(sizes, tokens)
        return Cost(memory, operations + 6 * sizes.block * min(self.fisher_tokens, tokens))

    def _observe_and_fold(self, step: BlockStep, specs: Mapping[nn.Module, LayerSpec]) -> None:
        run = partial(step.float_inputs[0].run, step.block)
        witness = EquivalenceCheck(step.block, run, step.processes)
        folds = observed_folds(step.block, run, witness, self._shared)
        with undoable([step.block]) as keep:
            self._fold(folds, step, specs)
            keep.append(witness.agrees([fold.modules[0] for fold in folds]))
        if not keep[0]:  # as when a clamp, which the trial did not reach, cuts a scaled channel
            logger.info("%s would compute something else if reshaped, so it stays.", step.name)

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
    run_sequential(model, WeightStore(device), batches, Reshape(smoothing, fisher_tokens))
