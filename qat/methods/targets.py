"""Collects a group's inputs X, targets T and token weights D, which `gptq.py` defines."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from qat.methods.layer_fit import HessianAccumulator
from qat.pipeline.block_step import BlockStep
from qat.qtypes.hadamard import rotate_channels
from qat.qtypes.ops import tensor_range
from qat.structure.matrices import Group
from qat.structure.trace import capturing_inputs

# A token's weight, and its weighted size, are at most these multiples of the median token's.
_MAX_WEIGHT = 4
_MAX_WEIGHTED_SIZE = 4
# The class token counts for this share of all the tokens of its image.
_CLASS_TOKEN_SHARE = 0.25


@dataclass
class Targets:
    """What the float model did at a group. Each list is empty, or has a tensor for each batch."""

    inputs: list[Tensor] = field(default_factory=list)
    """The group's inputs, unless it adds to the residual stream."""
    streams: list[Tensor] = field(default_factory=list)
    """If it does, the residual stream after that sum, less the layer's bias."""
    input_amaxes: list[Tensor] = field(default_factory=list)
    """The amax of the inputs, if their format has a tensor scale."""


@contextmanager
def recording_targets(step: BlockStep, group: Group) -> Iterator[Targets]:
    """Yield the group's targets, which are filled while the float block runs."""
    targets = Targets()
    matrix = group.first
    spec = matrix.quantizer.spec  # It is read now, since the float run switches it off.
    streams_before: list[Tensor] = []

    def record_input(module: nn.Module, x: Tensor) -> None:
        if module is group.residual:
            streams_before.append(x)
            return
        if spec.input is not None and spec.input.format.has_tensor_scale:
            targets.input_amaxes.append(tensor_range(rotate_channels(x, spec.rotation), spec.input))
        if group.residual is None:
            targets.inputs.append(step.keep(x))

    def record_stream(module: nn.Module, args: object, output: Tensor) -> None:
        if group.residual is None:
            return
        stream = streams_before.pop().float() + output
        if matrix.bias is not None:
            stream = stream - matrix.bias
        targets.streams.append(step.keep(stream))

    with (
        capturing_inputs(_observed_modules(group), record_input),
        matrix.module.register_forward_hook(record_stream),
    ):
        yield targets


def accumulate(
    step: BlockStep, group: Group, targets: Targets, *, has_class_token: bool, keep_inputs: bool
) -> tuple[HessianAccumulator, dict[int, Tensor]]:
    """Run the rounded block up to `group` on each batch, and sum what GPTQ needs of it.

    The inputs' tensor scale is frozen first, and `targets` is emptied afterwards to free its room.

    Returns:
        The sums and, with `keep_inputs`, the group's input by batch.
    """
    matrix = group.first
    accumulator = HessianAccumulator(group)
    _freeze_input_scale(step, group, targets)
    is_paired = len(targets.inputs) == len(step.quantized_inputs)
    kept_inputs: dict[int, Tensor] = {}
    captured: dict[nn.Module, Tensor] = {}

    def capture(module: nn.Module, x: Tensor) -> bool:
        captured[module] = x
        return module is matrix.module

    for batch, block_call in enumerate(step.each_quantized()):
        with capturing_inputs(_observed_modules(group), capture):
            step.run(block_call)
        x = captured.pop(matrix.module, None)
        if x is None:
            continue
        if keep_inputs:
            kept_inputs[batch] = step.keep(x)

        if group.residual is not None:
            outputs = targets.streams[batch].to(x.device) - captured[group.residual]
            outputs = outputs.flatten(0, -2)
            block_output = step.float_outputs[batch].to(x.device)
            weights = _weights_by_size(block_output, matrix.rows(x), outputs)
            accumulator.add(x, token_weights=weights, target_outputs=outputs)
            continue
        float_input = None
        if is_paired:
            float_input = targets.inputs[batch]
        class_weights = None
        if has_class_token and x.ndim == 3:
            class_weights = _weights_for_class_token(x)
        accumulator.add(x, float_input, class_weights)

    targets.inputs.clear()
    targets.streams.clear()
    return accumulator, kept_inputs


def has_class_token(model: nn.Module) -> bool:
    """Return whether `model` is a vision transformer whose first token is a class token."""
    if getattr(model, "main_input_name", None) != "pixel_values":
        return False
    return any("cls_token" in name for name, _ in model.named_parameters())


def _observed_modules(group: Group) -> list[nn.Module]:
    """Return the modules whose inputs are the residual stream, if needed, and the group's input."""
    if group.residual is None:
        return [group.first.module]
    return [group.residual, group.first.module]


def _freeze_input_scale(step: BlockStep, group: Group, targets: Targets) -> None:
    if not targets.input_amaxes:
        return
    amax = step.processes.max(torch.stack(targets.input_amaxes).amax(0))
    for matrix in group.matrices:
        matrix.quantizer.input_range = amax.clone()


def _weights_by_size(stream: Tensor, inputs: Tensor, outputs: Tensor) -> Tensor:
    """Return weights [tokens, 1] that are inverse to each token's size in the float `stream`.

    What reads the stream normalises it, so an error counts relative to that size. Yet a token that
    is small there may be massive in the layer's `inputs` or target `outputs`: where a block takes
    an attention sink's activations out again, or where rounding makes a sink. Such a token must not
    outweigh the rest.
    """
    stream_sizes = _token_sizes(stream)
    weights = (stream_sizes.median() / stream_sizes.clamp(min=1e-12)).clamp(max=_MAX_WEIGHT)
    for values in (inputs, outputs):
        weighted_sizes = weights * _token_sizes(values)
        excess = weighted_sizes / (_MAX_WEIGHTED_SIZE * weighted_sizes.median())
        weights = weights / excess.nan_to_num(1, 1).clamp(min=1)
    return weights


def _token_sizes(values: Tensor) -> Tensor:
    sizes: Tensor = values.flatten(0, -2).float().norm(dim=-1, keepdim=True)
    return sizes


def _weights_for_class_token(x: Tensor) -> Tensor:
    """Return weights [tokens, 1] that favour the first token of each image.

    A vision transformer predicts from that token, which would be lost among the patches.
    """
    weights = x.new_ones(x.shape[:2])
    weights[:, 0] = max(_CLASS_TOKEN_SHARE * x.shape[1], 1) ** 0.5
    return weights.view(-1, 1)
