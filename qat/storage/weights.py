"""The forms in which a weight rests while its layer is not at work.

A plain tensor is the weight itself. The other two forms stand for an fp32 weight, give it back bit
for bit, and take far less room: `Edited` is a checkpoint's tensor with the edits of smoothing, and
`Coded` is a weight that lies on its format's grid.

While a parameter rests in one of those, its own values are NaN, so that code which reads it without
a `Placement` cannot give a result that looks right.
"""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar, cast

import torch
from torch import Tensor, nn

from qat.layers.base import QuantizedLayer
from qat.layers.packed import PackedWeight
from qat.layers.ranges import Observer
from qat.qtypes import PackedTensor, QType
from qat.qtypes.hadamard import rotate_channels
from qat.structure.edits import Edit

M = TypeVar("M", bound=nn.Module)

_FORM = "_resting_form"


@dataclass(frozen=True, eq=False)
class Edited:
    """The fp32 weight that `edits` make of `base`. With none, it only rests in fewer bits."""

    base: Tensor
    edits: tuple[Edit, ...] = ()


@dataclass(frozen=True, eq=False)
class Coded:
    """An fp32 weight that says no more than its codes and scales do."""

    qtype: QType
    shape: tuple[int, ...]
    matrix_shape: tuple[int, ...]
    parts: Mapping[str, Tensor]
    """Those of a `PackedTensor`, stacked over the parameter's matrices, such as its experts."""

    @staticmethod
    def of(matrices: Sequence[PackedTensor], shape: Sequence[int]) -> "Coded":
        """Return the form of a parameter of this shape, from what `QuantizedLayer.pack` gives."""
        first = matrices[0]
        parts = {
            name: torch.stack([matrix.parts[name] for matrix in matrices]) for name in first.parts
        }
        return Coded(first.qtype, tuple(shape), first.shape, parts)

    def matrices(self) -> list[PackedTensor]:
        matrices = []
        for tensors in zip(*self.parts.values(), strict=True):
            parts = dict(zip(self.parts, tensors, strict=True))
            matrices.append(PackedTensor(self.qtype, self.matrix_shape, torch.float32, -1, parts))
        return matrices

    def as_module(self) -> PackedWeight:
        """Return the weight of a packed layer, which shares the memory of this one."""
        packed = PackedWeight(self.matrices(), self.shape)
        for name, part in self.parts.items():
            setattr(packed, name, part.view(torch.uint8))
        return packed


Weight = Tensor | Edited | Coded
Weights = dict[str, Weight]
"""A model's parameters and persistent buffers, by name."""


def weight_of(parameter: Tensor) -> Weight:
    """Return what a parameter holds, or stands for."""
    form: Edited | Coded | None = getattr(parameter, _FORM, None)
    if form is None:
        return parameter.data
    return form


def set_weight(parameter: Tensor, weight: Weight) -> None:
    """Let a parameter hold, or stand for, `weight`. Nothing is copied."""
    if isinstance(weight, Tensor):
        vars(parameter).pop(_FORM, None)
        parameter.data = weight
        return
    parameter.data = placeholder(parameter.shape)
    setattr(parameter, _FORM, weight)


def placeholder(shape: Sequence[int]) -> Tensor:
    """Return what a parameter holds while it rests in another form: NaNs that take no memory."""
    return torch.full((), torch.nan, dtype=torch.float32).expand(tuple(shape))


def shape_of(weight: Edited | Coded) -> tuple[int, ...]:
    """Return the shape of the parameter that a form stands for."""
    if isinstance(weight, Edited):
        return tuple(weight.base.shape)
    return weight.shape


def tensors_of(weight: Weight) -> list[Tensor]:
    """Return the tensors that must be on a device for `decode` to run there."""
    if isinstance(weight, Edited):
        return [weight.base, *(edit.operand for edit in weight.edits)]
    if isinstance(weight, Coded):
        return list(weight.parts.values())
    return [weight]


def map_weight(function: Callable[[Tensor], Tensor], weight: Weight) -> Weight:
    """Return the weight in the same form, with `function` applied to each of its tensors."""
    if isinstance(weight, Edited):
        return Edited(function(weight.base), tuple(edit.map(function) for edit in weight.edits))
    if isinstance(weight, Coded):
        return replace(weight, parts={name: function(part) for name, part in weight.parts.items()})
    return function(weight)


@torch.no_grad()
def decode(weight: Edited | Coded, owner: nn.Module) -> Tensor:
    """Return a new fp32 tensor with the values of a parameter of the module `owner`."""
    if isinstance(weight, Edited):
        values = weight.base.to(torch.float32, copy=True)
        for edit in weight.edits:
            edit.apply(values)
        return values
    layer = cast(QuantizedLayer, owner)
    fmt = weight.qtype.format
    matrices = []
    for packed in weight.matrices():
        rounded = packed.unpack()
        matrices.append(
            rotate_channels(fmt.rule.latent(rounded, rounded, fmt), layer.spec.rotation)
        )
    return layer.from_matrices(matrices, weight.shape).contiguous()


def owned_parameters(module: nn.Module) -> Iterator[tuple[nn.Module, nn.Parameter]]:
    """Yield each parameter once, with the first module that holds it."""
    seen = set()
    for owner in module.modules():
        for parameter in owner.parameters(recurse=False):
            if parameter not in seen:
                seen.add(parameter)
                yield owner, parameter


def weights_of(model: nn.Module, prefix: str = "") -> Weights:
    """Return the state of a model, or of its module `prefix`, as it rests. Nothing is copied."""
    state = model.get_submodule(prefix).state_dict(prefix=f"{prefix}.".lstrip("."), keep_vars=True)
    weights: Weights = {}
    seen = set()
    for name, tensor in state.items():
        if isinstance(tensor, nn.Parameter) and tensor in seen:
            continue  # A tied weight goes by its first name.
        seen.add(tensor)
        weights[name] = weight_of(tensor)
    return weights


def assign_weights(model: nn.Module, weights: Mapping[str, Weight]) -> None:
    """Let the named parameters and buffers of a model rest on `weights`."""
    for name, weight in weights.items():
        path, _, attribute = name.rpartition(".")
        owner = model.get_submodule(path)
        current = getattr(owner, attribute)
        if isinstance(current, nn.Parameter):
            set_weight(current, weight)
        else:
            setattr(owner, attribute, weight)


def clear_ranges(module: nn.Module) -> None:
    """Drop the frozen ranges of every observer in `module`."""
    for observer in module.modules():
        if isinstance(observer, Observer):
            for name in observer.RANGES:
                setattr(observer, name, None)


def mark_as_fp32(model: nn.Module) -> None:
    """Have each parameter that rests in 16 bits stand for an fp32 one, as it does when it runs."""
    for parameter in model.parameters():
        if parameter.is_floating_point() and parameter.itemsize < 4:
            set_weight(parameter, Edited(parameter.data))


def resting_copy(model: M) -> M:
    """Return a model with modules and parameters of its own, which rest on the same tensors."""
    memo: dict[int, object] = {id(buffer): buffer for buffer in model.buffers()}
    for parameter in model.parameters():
        twin = nn.Parameter(parameter.data, parameter.requires_grad)
        set_weight(twin, weight_of(parameter))
        memo[id(parameter)] = twin
    return copy.deepcopy(model, memo)
