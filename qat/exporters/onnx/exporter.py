"""The exporter of ONNX graphs: it puts the trained weights into the traced graphs."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import onnx_ir as ir
import onnxscript  # noqa: F401  (torch's exporter needs it, and a run must learn that early)
import torch
from torch import Tensor, nn

from qat.exporters.base import HELD_BYTES, Exporter, Tokenizer
from qat.exporters.onnx import graphs, schemes
from qat.exporters.onnx.operators import Codes, StandIn
from qat.exporters.onnx.tracing import hollow_twin, trace
from qat.exporters.problems import Problem, layer_problems, model_problems
from qat.exporters.weights import confirm, rounded_layers
from qat.layers import LayerSpec, QConv2d
from qat.layers.base import QuantizedLayer
from qat.storage.side_files import write_side_files
from qat.structure.sites import tower_modules
from qat.structure.stacks import is_pretrained
from qat.utils.scratch import Scratch

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_GRAPH_BYTES_FOR_EACH_MODULE = 2**12
_TRIED: dict[tuple[object, ...], str | None] = {}
"""Why each meta model that was traced has no graph. A run asks about the same one several times."""


class Onnx(Exporter):
    """Writes a folder with a graph, or one for an encoder and one for a decoder."""

    weight_formats = ("int4g32",)

    def problems(self, model: nn.Module, tokenizer: Tokenizer) -> list[Problem]:
        return self.problems_of_layers(model) or model_problems(_objection(model))

    def problems_of_layers(self, model: nn.Module) -> list[Problem]:
        return layer_problems(model, schemes.nearest, schemes.obstacle)

    def write(
        self, model: "PreTrainedModel", folder: Path, tokenizer: Tokenizer
    ) -> tuple[int, int]:
        write_side_files(model, tokenizer, folder)
        parameters = dict(model.named_parameters(remove_duplicate=False))
        sizes: dict[QuantizedLayer, int] = {}
        for file, traced in trace(model).items():
            scratch = Scratch(HELD_BYTES)
            initializers = traced.graph.initializers
            for name in initializers.keys() & parameters.keys():
                value = initializers[name]
                read = partial(_as_onnx, parameters[name], value.dtype)
                value.const_value = ir.LazyTensor(read, value.dtype, value.shape, name=name)
            for name, layer in _stored_layers(model, traced):
                sizes[layer] = 0
                for key, part in schemes.encode(layer).items():
                    value = initializers[f"{name}.stored.{key}"]
                    if key != "scales":
                        value.dtype = schemes.code_type(layer)
                    value.const_value = _as_onnx(scratch.keep(part), value.dtype)
                    sizes[layer] += value.const_value.nbytes
            ir.save(traced, folder / file, external_data=f"{file}.data")
        count = sum(torch.Size(schemes.matrix_shape(layer)).numel() for layer in sizes)
        return sum(sizes.values()), count

    def verify(self, model: "PreTrainedModel", folder: Path) -> None:
        """Decode each quantized weight, and compare every other tensor of the model too."""
        twin = hollow_twin(model)
        expected = dict(model.named_parameters(remove_duplicate=False))
        for name, buffer in twin.named_buffers(remove_duplicate=False):
            if not isinstance(twin.get_submodule(name.rpartition(".")[0]), Codes):
                expected[name] = buffer
        for file in graphs.file_names(model):
            loaded = ir.load(folder / file)
            initializers = loaded.graph.initializers
            for name, layer in _stored_layers(model, loaded):
                stand_in = twin.get_submodule(name)
                assert isinstance(stand_in, StandIn)
                keys = dict(stand_in.stored.named_buffers())
                parts = {key: _as_torch(initializers[f"{name}.stored.{key}"]) for key in keys}
                confirm(name, schemes.decode(layer, parts), layer.rounded(dtype=torch.float32))
            for name in sorted(initializers.keys() & expected.keys()):
                stored, trained = _as_torch(initializers[name]), expected[name].detach().cpu()
                if stored.shape != trained.shape or not torch.equal(
                    stored, trained.to(stored.dtype)
                ):
                    raise ValueError(f"{name} did not read back as it was trained")

    def as_served(self, spec: LayerSpec) -> LayerSpec:
        return schemes.as_served(spec)

    def usage(self, model: "PreTrainedModel", name: str) -> dict[str, str]:
        lines = ["from onnxruntime import InferenceSession", ""]
        for file in graphs.file_names(model):
            variable = file.partition("_")[0].removesuffix(".onnx")
            lines.append(f"{variable} = InferenceSession({f'./{name}/{file}'!r})")
        return {"ONNX Runtime": "\n".join(lines)}

    def limits(self, model: "PreTrainedModel", tokenizer: Tokenizer) -> list[str]:
        limits = []
        if tower_modules(model):
            limits.append("The graph holds the language model only, without what sees or hears.")
        layers = rounded_layers(model).values()
        if any(isinstance(layer, QConv2d) and layer.spec.output is None for layer in layers):
            limits.append(
                "ONNX Runtime's CPU multiplies a convolution in integers only if its outputs are "
                "quantized too. These run in fp32, on the quantized values."
            )
        return limits

    def float_bytes(self, parameter: Tensor, source: torch.dtype, unchanged: bool) -> int:
        return parameter.numel() * torch.float32.itemsize

    def left_out(self, model: nn.Module) -> set[nn.Module]:
        return tower_modules(model)

    def other_bytes(self, model: nn.Module, tokenizer: Tokenizer) -> int:
        graph_bytes = _GRAPH_BYTES_FOR_EACH_MODULE * len(list(model.modules()))
        return super().other_bytes(model, tokenizer) + graph_bytes


def _objection(model: nn.Module) -> str | None:
    """Say why a model has no graph. A meta model is traced, so that no training is lost to that."""
    if not is_pretrained(model):
        return f"onnx holds models of transformers, not {type(model).__name__}"
    if not any(parameter.is_meta for parameter in model.parameters()):
        return None
    pretrained: PreTrainedModel = model
    key = (type(model), pretrained.config.to_json_string(), *rounded_layers(model))
    if key not in _TRIED:
        try:
            trace(pretrained)
            _TRIED[key] = None
        except ValueError as error:
            _TRIED[key] = str(error)
    return _TRIED[key]


def _stored_layers(model: nn.Module, traced: ir.Model) -> Iterator[tuple[str, QuantizedLayer]]:
    """Yield the layers whose codes a graph holds, each under the name that it has there."""
    for name in traced.graph.initializers:
        if name.endswith(".stored.codes"):
            name = name.removesuffix(".stored.codes")
            layer = model.get_submodule(name)
            if not isinstance(layer, QuantizedLayer) or layer.spec.weight is None:
                raise ValueError(f"{name} is quantized, but not in the trained model")
            yield name, layer


def _as_onnx(tensor: Tensor, dtype: ir.DataType) -> ir.Tensor:
    """Return a tensor in an ONNX type. One of 4 bits is packed as it is written."""
    tensor = tensor.detach().cpu()
    if dtype == ir.DataType.FLOAT:
        tensor = tensor.float()
    if dtype == ir.DataType.BFLOAT16:  # numpy has no such type.
        tensor = tensor.view(torch.uint16)
    return ir.Tensor(tensor.contiguous().numpy(), dtype)


def _as_torch(value: ir.Value) -> Tensor:
    """Copy an initializer, with 4-bit codes as bytes and 16-bit floats in fp32."""
    stored = value.const_value
    dtype: type[np.generic] | None = None
    if stored.dtype == ir.DataType.UINT4:
        dtype = np.uint8
    elif stored.dtype.is_floating_point():
        dtype = np.float32
    tensor = torch.from_numpy(np.array(stored.numpy(), dtype=dtype))
    if isinstance(stored, ir.ExternalTensor):
        stored.release()  # Each holds a map of the whole file, and a descriptor.
    return tensor
