"""What all quantized layers share: adopting a float layer, and assigning formats."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Self, cast

import torch
from torch import Tensor, nn

from qat.layers.products import MATMUL, Matmul
from qat.layers.quantizer import Quantizer
from qat.layers.ranges import load_ranges
from qat.layers.spec import LayerSpec
from qat.qtypes import PackedTensor, QType
from qat.qtypes.sharding import is_sharded


class QuantizedLayer(nn.Module):
    """A layer with one `Quantizer` child for each of its weight matrices."""

    quantizer: Quantizer
    weight: Any
    bias: Any
    # Which of "input" (after the weight), "grad" and "output" (after the input) copy a format.
    follows: frozenset[str]

    def _attach(self) -> None:
        for name in self.weight_names():
            self.add_module(_quantizer_name(name), Quantizer().train(self.training))
        self.follows = frozenset({"input", "grad"})

    @classmethod
    def adopt(cls, layer: nn.Module) -> Self:
        """A layer of this class with the parameters, hooks and attributes of `layer`."""
        new: Self = shallow_copy(layer, cls)
        if not isinstance(layer, QuantizedLayer):
            new._attach()
            new._fast_forward = vars(new).pop("_fast_forward", False)
        return new

    def weight_names(self) -> tuple[str, ...]:
        return ("weight",)

    def quantizers(self) -> dict[str, Quantizer]:
        """By the name of the parameter that each one quantizes."""
        return {name: getattr(self, _quantizer_name(name)) for name in self.weight_names()}

    @property
    def spec(self) -> LayerSpec:
        return next(iter(self.quantizers().values())).spec

    def configure(self, spec: LayerSpec, follows: frozenset[str] = frozenset()) -> None:
        if "input" in follows:
            spec = replace(spec, input=spec.weight)
        followers: dict[str, Any] = dict.fromkeys(follows - {"input"}, spec.input)
        spec = replace(spec, kv=None, **followers)
        self.follows = follows
        for quantizer in self.quantizers().values():
            quantizer.configure(spec)

    def product(self) -> Matmul:
        return MATMUL

    def matrices(self, name: str) -> tuple[Tensor, ...]:
        """The weights that the parameter `name` holds, as `product` takes them."""
        return (getattr(self, name),)

    def from_matrices(self, matrices: Sequence[Tensor], shape: Sequence[int]) -> Tensor:
        """The parameter of this shape, from what `pack` has packed."""
        return matrices[0]

    def pack(self, name: str) -> list[PackedTensor]:
        quantizer = self.quantizers()[name]
        if quantizer.stored is not None:
            return quantizer.stored.matrices()  # type: ignore[operator]
        return [quantizer.pack(m, self.product(), i) for i, m in enumerate(self.matrices(name))]

    @torch.no_grad()
    def rounded(self, name: str = "weight", dtype: torch.dtype | None = None) -> Tensor:
        """The parameter as the forward pass multiplies by it."""
        quantizer, parameter, product = self.quantizers()[name], getattr(self, name), self.product()
        dtype, stored = dtype or parameter.dtype, cast(Any, quantizer.stored)
        if stored is not None:
            return self.from_matrices([m.unpack() for m in stored.matrices(dtype)], stored.shape)
        operands = (
            quantizer.weight_operand(m, dtype, product, i)
            for i, m in enumerate(self.matrices(name))
        )
        qtype = quantizer.spec.weight or QType("none")
        return self.from_matrices(
            [product.to_matrices(w.quantized, qtype) for w in operands], parameter.shape
        )

    def transfer(self, layer: nn.Module) -> None:
        """Take over the very `Parameter` objects of `layer`, and its train or eval mode."""
        ours, theirs = self.weight.shape, layer.weight.shape
        if ours != theirs:
            raise ValueError(f"cannot take a weight of shape {theirs} into a layer of shape {ours}")
        self.weight, self.bias = layer.weight, layer.bias
        self.train(layer.training)

    def assign_qparams(self, Q: QType | str) -> None:
        """Set the weight's format. Inputs take it too, unless they were given their own."""
        self.configure(replace(self.spec, weight=QType(Q)), self.follows)

    def assign_input_qparams(self, Q: QType | str) -> None:
        self.configure(replace(self.spec, input=QType(Q)), self.follows - {"input"})

    def set_quant_grad(self, flag: bool | QType | str) -> None:
        """Quantize the output's gradient: in the given format, or with True in the input's."""
        self._set_format("grad", flag, replace(self.spec, dx_grad=None, dw_grad=None))

    def set_quant_output(self, flag: bool | QType | str) -> None:
        """Quantize the output: in the given format, or with True in the input's."""
        self._set_format("output", flag, self.spec)

    @property
    def _fast_forward(self) -> bool:
        """`set_fastforward` for one layer, as quant_cy's scripts spell it."""
        return all(quantizer.fastforward for quantizer in self.quantizers().values())

    @_fast_forward.setter
    def _fast_forward(self, value: bool) -> None:
        for quantizer in self.quantizers().values():
            quantizer.fastforward = bool(value)
            quantizer.cache.clear()

    def _set_format(self, operand: str, given: bool | QType | str, spec: LayerSpec) -> None:
        follows = self.follows - {operand}
        formats: dict[str, Any] = {operand: None}
        if isinstance(given, QType | str):
            formats[operand] = QType(given)
        elif given:
            follows |= {operand}
        self.configure(replace(spec, **formats), follows)

    def _load_from_state_dict(
        self, state_dict: Any, prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        load_ranges(self, state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


def is_bare(module: nn.Module) -> bool:
    """Whether a call runs the `forward` of the module's class and nothing else.

    Torch has no public list of a module's hooks.
    """
    forward = module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module)
    return not (forward or module._backward_hooks or module._backward_pre_hooks)


def shallow_copy(module: nn.Module, cls: type[Any]) -> Any:
    """An instance of `cls` that shares the parameters, children and hooks of `module`.

    Sharing the hooks' tables keeps the handles that remove them working. Torch has no public way
    to give a module another class.
    """
    new = object.__new__(cls)
    new.__dict__.update(module.__dict__)
    for table in ("_parameters", "_buffers", "_modules"):
        new.__dict__[table] = module.__dict__[table].copy()
    if any(map(is_sharded, module.parameters(recurse=False))):
        new._parameters = module._parameters  # where FSDP2 puts what it has gathered
    return new


def _quantizer_name(weight_name: str) -> str:
    return "quantizer" if weight_name == "weight" else f"{weight_name}_quantizer"
