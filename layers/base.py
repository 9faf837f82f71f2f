"""The base class of quantized layers, which adopts a float layer and assigns formats to it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor, nn

from qat.layers.products import MATMUL, Matmul
from qat.layers.quantizer import Quantizer
from qat.layers.ranges import load_ranges
from qat.layers.spec import LayerSpec
from qat.qtypes import PackedTensor, QType
from qat.qtypes.sharding import is_sharded


class QuantizedLayer(nn.Module):
    """A layer that has one `Quantizer` child for each of its weight parameters."""

    quantizer: Quantizer
    weight: Any
    bias: Any
    follows: frozenset[str]
    """The operands that copy another's format: "input" copies the weight's, and "grad" and
    "output" copy the input's."""

    def _add_quantizers(self) -> None:
        for name in self.weight_names():
            self.add_module(_quantizer_name(name), Quantizer().train(self.training))
        self.follows = frozenset({"input", "grad"})

    @classmethod
    def adopt(cls, layer: nn.Module) -> Self:
        """Return a layer of this class with the parameters, hooks and attributes of `layer`."""
        adopted: Self = shallow_copy(layer, cls)
        if not isinstance(layer, QuantizedLayer):
            adopted._add_quantizers()
            # A script may have set the flag on the float layer, where it is a plain attribute.
            adopted._fast_forward = vars(adopted).pop("_fast_forward", False)
        return adopted

    def weight_names(self) -> tuple[str, ...]:
        """Return the names of the parameters that are quantized."""
        return ("weight",)

    def quantizers(self) -> dict[str, Quantizer]:
        """Return the quantizers, by the name of the parameter that each one quantizes."""
        return {name: getattr(self, _quantizer_name(name)) for name in self.weight_names()}

    @property
    def spec(self) -> LayerSpec:
        """The layer's formats, which all of its quantizers share."""
        return next(iter(self.quantizers().values())).spec

    def configure(self, spec: LayerSpec, follows: frozenset[str] = frozenset()) -> None:
        """Give the layer `spec`, except that the operands in `follows` copy another's format."""
        if "input" in follows:
            spec = replace(spec, input=spec.weight)
        copied_formats: dict[str, Any] = dict.fromkeys(follows - {"input"}, spec.input)
        # Keys and values are quantized by the attention module, not by its layers.
        spec = replace(spec, kv=None, kv_window=0, **copied_formats)
        self.follows = follows
        for quantizer in self.quantizers().values():
            quantizer.configure(spec)

    def product(self) -> Matmul:
        """Return the kind of product that the layer computes."""
        return MATMUL

    def matrices(self, name: str) -> tuple[Tensor, ...]:
        """Return the weights that the parameter `name` holds, laid out as `product` takes them."""
        return (getattr(self, name),)

    def from_matrices(self, matrices: Sequence[Tensor], shape: Sequence[int]) -> Tensor:
        """Assemble a parameter of this shape from matrices that are laid out as `pack` does."""
        return matrices[0]

    def pack(self, name: str) -> list[PackedTensor]:
        """Return the codes and scales of each matrix of the parameter `name`."""
        quantizer = self.quantizers()[name]
        if quantizer.stored is not None:
            return quantizer.stored.matrices()  # type: ignore[operator]
        product = self.product()
        matrices = self.matrices(name)
        return [quantizer.pack(matrix, product, slot) for slot, matrix in enumerate(matrices)]

    @torch.no_grad()
    def rounded(self, name: str = "weight", dtype: torch.dtype | None = None) -> Tensor:
        """Return the parameter `name` with the values that the forward pass multiplies by."""
        quantizer = self.quantizers()[name]
        parameter = getattr(self, name)
        if dtype is None:
            dtype = parameter.dtype

        stored: Any = quantizer.stored
        if stored is not None:
            unpacked = [matrix.unpack() for matrix in stored.matrices(dtype)]
            return self.from_matrices(unpacked, stored.shape)

        product = self.product()
        qtype = quantizer.spec.weight or QType("none")
        rounded = []
        for slot, matrix in enumerate(self.matrices(name)):
            operand = quantizer.weight_operand(matrix, dtype, product, slot)
            rounded.append(product.to_matrices(operand.quantized, qtype))
        return self.from_matrices(rounded, parameter.shape)

    def transfer(self, layer: nn.Module) -> None:
        """Take over the very `Parameter` objects of `layer`, and its train or eval mode."""
        if layer.weight.shape != self.weight.shape:
            raise ValueError(
                f"cannot take a weight of shape {layer.weight.shape} into a layer of shape "
                f"{self.weight.shape}"
            )
        self.weight = layer.weight
        self.bias = layer.bias
        self.train(layer.training)

    def assign_qparams(self, Q: QType | str) -> None:
        """Set the weight's format. Inputs take it too, unless they were given their own."""
        self.configure(replace(self.spec, weight=QType(Q)), self.follows)

    def assign_input_qparams(self, Q: QType | str) -> None:
        """Set the input's format, which from now on does not follow the weight's."""
        self.configure(replace(self.spec, input=QType(Q)), self.follows - {"input"})

    def set_quant_grad(self, flag: bool | QType | str) -> None:
        """Quantize the output's gradient: in the given format, or with True in the input's."""
        self._set_format("grad", flag, replace(self.spec, dx_grad=None, dw_grad=None))

    def set_quant_output(self, flag: bool | QType | str) -> None:
        """Quantize the output: in the given format, or with True in the input's."""
        self._set_format("output", flag, self.spec)

    @property
    def _fast_forward(self) -> bool:
        """This is `set_fastforward` for one layer, under the name that quant_cy's scripts use."""
        return all(quantizer.fastforward for quantizer in self.quantizers().values())

    @_fast_forward.setter
    def _fast_forward(self, value: bool) -> None:
        for quantizer in self.quantizers().values():
            quantizer.fastforward = bool(value)
            quantizer.cache.clear()

    def _set_format(self, operand: str, choice: bool | QType | str, spec: LayerSpec) -> None:
        """Apply `spec`, with `operand` in a format, following the input (True) or in float."""
        follows = self.follows - {operand}
        formats: dict[str, Any] = {operand: None}
        if isinstance(choice, QType | str):
            formats[operand] = QType(choice)
        elif choice:
            follows |= {operand}
        self.configure(replace(spec, **formats), follows)

    def _load_from_state_dict(
        self, state_dict: Any, prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        load_ranges(self, state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


def is_bare(module: nn.Module) -> bool:
    """Return whether a call runs the `forward` of the module's class and nothing else."""
    if "forward" in vars(module):
        return False
    # Torch has no public list of a module's hooks.
    return not (
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
    )


def shallow_copy(module: nn.Module, cls: type[Any]) -> Any:
    """Return an instance of `cls` that shares the parameters, children and hooks of `module`.

    Sharing the hooks' tables keeps the handles that remove them working. Torch has no public way
    to give a module another class.
    """
    copy = object.__new__(cls)
    vars(copy).update(vars(module))
    for table in ("_parameters", "_buffers", "_modules"):
        vars(copy)[table] = vars(module)[table].copy()
    if any(is_sharded(parameter) for parameter in module.parameters(recurse=False)):
        # FSDP2 puts the parameters that it has gathered into the original's table.
        copy._parameters = module._parameters
    return copy


def _quantizer_name(weight_name: str) -> str:
    if weight_name == "weight":
        return "quantizer"
    return f"{weight_name}_quantizer"
