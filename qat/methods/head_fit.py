"""Fitting what stands at a model's two ends: its output head and its embeddings."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from qat.conversion.modes import quantized_layers
from qat.layers.base import QuantizedLayer
from qat.layers.linear import Projection
from qat.methods.layer_fit import HessianAccumulator
from qat.pipeline.block_step import BlockStep
from qat.qtypes.fitting import search_ranges
from qat.structure.matrices import Group, Matrix
from qat.structure.stacks import head_of

_WEIGHTS_AT_ONCE = 2**23  # a vocabulary's matrix is far larger than any in a block
_WITH_POSITIONS = ("gpt2", "gpt_neo", "gpt_bigcode")
_OUTLIER = 8  # times the median channel
_DISTURBANCE = 2e-3  # of the embeddings' variance: about as much as rounding them to 5 bits


@dataclass(frozen=True, kw_only=True)
class _Tokens(Matrix):
    """The rows of some tokens in a head."""

    part: slice = field(compare=False)
    frozen: dict[str, Tensor] = field(default_factory=dict, compare=False)

    def weight(self) -> Tensor:
        return super().weight()[self.part]

    def freeze(self, name: str, ranges: Tensor) -> None:
        self.frozen[name] = ranges


def ends_of(model: nn.Module) -> list[str]:
    """The modules that `fit_ends` changes."""
    changed = {*_quantized_ends(model), *(_levelled(model) or ())}
    return [name for name, module in model.named_modules() if module in changed]


def fit_ends(model: nn.Module, step: BlockStep) -> None:
    """A head is rounded as any linear layer is. Scales are only searched for an embedding, and for
    a head whose weight another layer reads in another way. `step` has the head's inputs."""
    ends = _quantized_ends(model)
    for layer in ends:
        readers = [m for m in model.modules() if getattr(m, "weight", None) is layer.weight]
        alike = [m for m in readers if _grid_kind(m) == _grid_kind(layer)]
        if (first := next(m for m in ends if m in alike)) is not layer:
            for name in ("weight_range", "block_ranges"):  # one weight, so one grid
                ranges = getattr(first.quantizer, name)
                setattr(layer.quantizer, name, None if ranges is None else ranges.clone())
        elif isinstance(layer, Projection) and step.quantized_inputs and alike == readers:
            others = _levelled(model)
            divisor = _level(layer, *others, step) if others else None
            _round_head(layer, step, len(readers) > 1, divisor)
        else:
            _search_scales(layer)
        layer.quantizer.cache.clear()


def _quantized_ends(model: nn.Module) -> list[QuantizedLayer]:
    """The head comes first, since a tied embedding takes its grid."""
    head, layers = head_of(model), quantized_layers(model).values()
    found = [layer for layer in layers if layer is head and isinstance(layer, Projection)]
    tables = [layer for layer in layers if isinstance(layer, nn.Embedding)]
    return [layer for layer in (*found, *tables) if layer.spec.weight is not None]


def _levelled(model: nn.Module) -> tuple[nn.Module, nn.Module] | None:
    """The table of positions and the last norm, if this is a GPT-2 with a tied, quantized head."""
    head, kind = head_of(model), getattr(getattr(model, "config", None), "model_type", None)
    if kind not in _WITH_POSITIONS or not isinstance(head, Projection) or not head.spec.weight:
        return None
    if head.quantizer.input_range is not None or head.spec.threshold:  # made for this input
        return None
    table, places, norm = (model.get_submodule(f"transformer.{n}") for n in ("wte", "wpe", "ln_f"))
    return (places, norm) if table.weight is head.weight else None


def _level(head: QuantizedLayer, positions: Any, norm: Any, step: BlockStep) -> Tensor | None:
    """Shrink the outliers of the head's input. Returns what each channel is divided by.

    A few channels are hundreds of times the others, and llama.cpp, which rounds that input to 8
    bits, loses all the rest beside them. Their columns are nearly constant, so they mostly shift
    all logits alike. The constants move to the positions' table, which changes no probability.
    What is left of those columns is so small that the embeddings hardly notice its growth.
    """
    rows = (given.args[0].to(head.weight.device).flatten(0, -2) for given in step.quantized_inputs)
    size = step.sum(torch.stack([x.float().square().sum(0) for x in rows]).sum(0)).sqrt()
    size, variance = size / size.median().clamp(min=1e-30), head.weight.var(0).float()
    for limit in (_OUTLIER * 2 ** (n / 4) for n in range(64)):
        divisor = (size / limit).clamp(min=1)
        if (divisor - 1).square() @ variance <= _DISTURBANCE * variance.sum():
            break
    if not divisor.max() > 1:
        return None
    constants = head.weight.mean(0) * (size > _OUTLIER)
    positions.weight.add_(constants)
    head.weight.sub_(constants).mul_(divisor)
    for parameter in norm.parameters():
        parameter.div_(divisor)
    return divisor


def _round_head(head: QuantizedLayer, step: BlockStep, tied: bool, divisor: Tensor | None) -> None:
    """A tied head does not make up for the blocks' error: that would move the embeddings too."""
    parts = [_Tokens(head, part=rows) for rows in _slices(head)]
    for part in parts:
        statistics = HessianAccumulator(Group((part,)))
        for exact, rounded in zip(step.float_inputs, step.quantized_inputs, strict=True):
            x = rounded.args[0].to(head.weight.device)
            statistics.add(x if divisor is None else x / divisor, None if tied else exact.args[0])
        statistics.solve(step)
    for name in parts[0].frozen:
        found = [part.frozen[name] for part in parts]
        setattr(head.quantizer, name, torch.cat(found, 1) if found[1:] else found[0])


def _search_scales(layer: QuantizedLayer) -> None:
    quantizer, qtype = layer.quantizer, layer.spec.weight
    if qtype is None or qtype.format.elementwise:
        return
    weight = quantizer.latent(layer.matrices("weight")[0])[0]
    quantizer.weight_range = whole = quantizer.tensor_amax(weight)
    even = weight.new_ones(())
    found = [search_ranges(weight[rows], qtype, whole, even) for rows in _slices(layer)]
    quantizer.block_ranges = torch.cat(found, 1)


def _slices(layer: QuantizedLayer) -> Iterator[slice]:
    """Of whole blocks; and just one, if all rows share a scale."""
    assert layer.spec.weight is not None
    (rows, width), fmt = layer.matrices("weight")[0].shape, layer.spec.weight.format
    size = max(_WEIGHTS_AT_ONCE // width // fmt.block[0], 1) * fmt.block[0]
    size = rows if fmt.has_tensor_scale else size
    return (slice(start, start + size) for start in range(0, rows, size))


def _grid_kind(layer: nn.Module) -> object:
    return isinstance(layer, QuantizedLayer) and (layer.spec.weight, layer.spec.rotation)
