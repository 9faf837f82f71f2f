"""`reshape`: make a model easier to round without changing its float function."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import nn

from qat.conversion.modes import in_float, quantized_layers, quantizers
from qat.layers import LayerSpec
from qat.methods.rotation import rotate_values
from qat.methods.smoothing import smooth
from qat.sequential.runner import BlockStep, Method, NotApplicable, run_sequential
from qat.storage.stores import WeightStore
from qat.structure.accessors import Block, blocks
from qat.structure.families import family_of, role_paths
from qat.utils.batches import Batch


@dataclass(frozen=True)
class Reshape(Method):
    """QuaRot's rotation of attention's values, then smoothing as in SmoothQuant and AWQ."""

    smoothing: float | None = None

    name, spoils, keeps_function = "reshape", ("initialise", "reconstruct"), True

    def check(self, model: nn.Module) -> None:
        if self.smoothing is not None and not 0 <= self.smoothing <= 1:
            raise ValueError(f"smoothing must lie between 0 and 1, not {self.smoothing}")
        if not blocks(model):
            raise NotApplicable("reshaping needs this model's family; see qat.register_family")
        for block in blocks(model):
            for path in role_paths(block.family).values():
                if hasattr(block.module.get_submodule(path), "base_layer"):
                    raise ValueError(
                        f"{block.name}.{path} has a PEFT adapter; reshape before adding it"
                    )
        if any(q.adapter is not None and q.adapter.has_learned() for q in quantizers(model)):
            raise ValueError(
                "reshape must come before adapters train, since it would not move them"
            )

    def apply(self, step: BlockStep) -> None:
        family = family_of(step.block)
        if family is None:
            return
        block = Block("", step.block, family)
        specs: dict[nn.Module, LayerSpec] = {
            m: m.spec for m in quantized_layers(step.block).values()
        }
        strength = self.smoothing
        if strength is None:
            with_inputs = any(q.spec.input is not None for q in quantizers(step.inputs.blocks))
            strength = 0.35 if with_inputs else 0.2
        with in_float(step.block):
            rotate_values(block, step, specs)
            smooth(block, step, specs, strength)
        for quantizer in quantizers(step.block):
            for name in quantizer.RANGES:
                setattr(quantizer, name, None)


def reshape(
    model: nn.Module,
    batches: Iterable[Batch],
    *,
    smoothing: float | None = None,
    device: torch.device | str | None = None,
) -> None:
    """Even out the input channels of each projection, and fold the change into its neighbours.

    This is smoothing as in SmoothQuant and AWQ, with QuaRot's Hadamard rotation of each attention
    head's values. Nothing is left to do at run time. The blocks' frozen scales are dropped, since
    they no longer fit.

    Sparsity needs the very unevenness that this removes. So an input that is sparse but not
    quantized is not smoothed, and if it is attention's output, the values turn to their principal
    axes instead. An input with a fixed threshold stays as it is.

    Args:
        model: A model of a known family, prepared or not. It is changed in place.
        batches: Calibration text, as `input_ids` tensors or dicts of model inputs.
        smoothing: From 0 to 1. By default 0.2, or 0.35 if inputs are quantized.
        device: Where to move the block at work. By default it stays where it is.

    Raises:
        ValueError: The family is unknown, a layer has a PEFT adapter, or the weights were fitted
            already, by `initialise`, `reconstruct` or adapters.
    """
    run_sequential(model, WeightStore(device), batches, Reshape(smoothing))
