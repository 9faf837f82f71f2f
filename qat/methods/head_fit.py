"""What `initialise` does for a quantized head and quantized embeddings, after the last block."""

from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from qat.conversion.modes import quantized_layers
from qat.layers.base import QuantizedLayer
from qat.layers.linear import Projection
from qat.methods.group_rounding import WEIGHT_RANGES
from qat.methods.head_outliers import outlier_absorbers, shrink_outliers
from qat.methods.layer_fit import HessianAccumulator
from qat.pipeline.block_step import BlockStep
from qat.qtypes.fitting import search_ranges
from qat.structure.matrices import Group, Matrix
from qat.structure.stacks import head_of

# A vocabulary's matrix is far larger than any in a block, so it is fitted in slices of rows.
_WEIGHTS_AT_ONCE = 2**23


@dataclass(frozen=True, kw_only=True)
class _HeadSlice(Matrix):
    """Some rows of a head. It keeps their frozen ranges, to be joined with the other slices'."""

    row_slice: slice = field(compare=False)
    frozen: dict[str, Tensor] = field(default_factory=dict, compare=False)

    def weight(self) -> Tensor:
        return super().weight()[self.row_slice]

    def freeze(self, name: str, ranges: Tensor) -> None:
        self.frozen[name] = ranges


def embedding_and_head_names(model: nn.Module) -> list[str]:
    """Return the names of the modules that `fit_embedding_and_head` may change."""
    changed: set[nn.Module] = set(_quantized_head_and_embeddings(model))
    absorbers = outlier_absorbers(model)
    if absorbers is not None:
        changed.update(absorbers)
    return [name for name, module in model.named_modules() if module in changed]


def fit_embedding_and_head(model: nn.Module, step: BlockStep) -> None:
    """Round a head with GPTQ, as any linear layer is, on the inputs that `step` has for it.

    An embedding only gets searched scales. So does a head whose weight another layer reads on
    another grid or in float, since GPTQ would move that weight.
    """
    layers = _quantized_head_and_embeddings(model)
    for layer in layers:
        readers = [m for m in model.modules() if getattr(m, "weight", None) is layer.weight]
        first_on_grid = next(m for m in layers if m in readers and rounds_alike(layer, m))
        all_round_alike = all(rounds_alike(layer, reader) for reader in readers)
        if first_on_grid is not layer:
            _copy_grid(first_on_grid, layer)
        elif isinstance(layer, Projection) and step.quantized_inputs and all_round_alike:
            divisors = shrink_outliers(model, layer, step)
            _round_head(layer, step, divisors, is_tied=len(readers) > 1)
        else:
            _search_scales(layer)
        layer.quantizer.cache.clear()


def rounds_alike(layer: QuantizedLayer, other: nn.Module) -> bool:
    """Return whether `other` rounds its weight in the format and rotation that `layer` has."""
    if not isinstance(other, QuantizedLayer):
        return False
    return other.spec.weight == layer.spec.weight and other.spec.rotation == layer.spec.rotation


def _quantized_head_and_embeddings(model: nn.Module) -> list[QuantizedLayer]:
    """Return them with the head first, since a tied embedding takes the head's grid."""
    head = head_of(model)
    layers = [layer for layer in quantized_layers(model).values() if layer.spec.weight is not None]
    heads = [layer for layer in layers if layer is head and isinstance(layer, Projection)]
    embeddings = [layer for layer in layers if isinstance(layer, nn.Embedding)]
    return [*heads, *embeddings]


def _copy_grid(source: QuantizedLayer, destination: QuantizedLayer) -> None:
    for name in WEIGHT_RANGES:
        ranges = getattr(source.quantizer, name)
        if ranges is not None:
            ranges = ranges.clone()
        setattr(destination.quantizer, name, ranges)


def _round_head(
    head: QuantizedLayer, step: BlockStep, divisors: Tensor | None, is_tied: bool
) -> None:
    """Round the head with GPTQ. Its input has been divided by `divisors` since it was recorded."""
    head_slices = [_HeadSlice(head, row_slice=rows) for rows in _row_slices(head)]
    for head_slice in head_slices:
        accumulator = HessianAccumulator(Group((head_slice,)))
        for float_call, call in zip(step.float_inputs, step.quantized_inputs, strict=True):
            x = call.args[0].to(head.weight.device)
            if divisors is not None:
                x = x / divisors
            if is_tied:  # Repairing the blocks' error would move the embeddings too.
                accumulator.add(x)
            else:
                accumulator.add(x, float_call.args[0])
        accumulator.solve(step)
    for name, ranges in head_slices[0].frozen.items():
        if len(head_slices) > 1:
            ranges = torch.cat([head_slice.frozen[name] for head_slice in head_slices], 1)
        setattr(head.quantizer, name, ranges)


def _search_scales(layer: QuantizedLayer) -> None:
    """Freeze the scales that give the weight the least squared error. The weight stays."""
    quantizer = layer.quantizer
    qtype = layer.spec.weight
    if qtype is None or qtype.format.elementwise:
        return
    weight, _ = quantizer.latent(layer.matrices("weight")[0])
    amax = quantizer.tensor_amax(weight)
    quantizer.weight_range = amax
    importance = weight.new_ones(())
    ranges = [search_ranges(weight[rows], qtype, amax, importance) for rows in _row_slices(layer)]
    quantizer.block_ranges = torch.cat(ranges, 1)


def _row_slices(layer: QuantizedLayer) -> list[slice]:
    """Return slices of the weight's rows that share no scale with each other."""
    assert layer.spec.weight is not None
    fmt = layer.spec.weight.format
    rows, width = layer.matrices("weight")[0].shape
    if fmt.has_tensor_scale:
        return [slice(0, rows)]
    block_rows = fmt.block[0]
    rows_at_once = max(_WEIGHTS_AT_ONCE // width // block_rows, 1) * block_rows
    return [slice(start, start + rows_at_once) for start in range(0, rows, rows_at_once)]
