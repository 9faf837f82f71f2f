"""The exporters of compressed-tensors: one layout, for stock transformers or for vLLM.

`compressed_rules` and `vllm` say what each runtime can hold. `compressed_schemes` stores one
matrix, and `compressed_config` describes the whole.
"""

import shlex
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from qat.conversion.manifest import describe
from qat.exporters import compressed_rules, vllm
from qat.exporters.as_source import SourceNames, changed_dtype, float_tensors
from qat.exporters.base import HELD_BYTES, Exporter, Tokenizer
from qat.exporters.compressed_config import quantization_config, rotation_name
from qat.exporters.compressed_schemes import encode, input_tensors, scheme_of, static_scale
from qat.exporters.loading import loading_lines, needs_remote_code
from qat.exporters.problems import Problem, layer_problems, model_problems
from qat.exporters.weights import (
    confirm,
    head_is_tied,
    key_value_quantizers,
    rounded_layers,
    weight_shape,
)
from qat.layers import LayerSpec
from qat.layers.base import QuantizedLayer
from qat.layers.experts import QExperts
from qat.qtypes.hadamard import rotate_channels
from qat.storage.compressed import decode
from qat.storage.saved import origin_of
from qat.storage.side_files import write_side_files
from qat.utils.scratch import Scratch
from qat.utils.shards import read_shards, write_shards

if TYPE_CHECKING:
    from transformers import PreTrainedModel


class CompressedTensors(Exporter):
    """Writes a folder that transformers opens with the compressed-tensors library."""

    hub_layout: ClassVar[bool] = False
    """Whether the float tensors that transformers rebuilds as it loads are taken apart again."""

    def problems(self, model: "PreTrainedModel", tokenizer: Tokenizer) -> list[Problem]:
        problems = layer_problems(
            model, compressed_rules.nearest, compressed_rules.obstacle, compressed_rules.KV_FORMATS
        )
        return problems or model_problems(compressed_rules.objection(model))

    def write(
        self, model: "PreTrainedModel", folder: Path, tokenizer: Tokenizer
    ) -> tuple[int, int]:
        names = SourceNames(model, origin_of(model))
        scratch = Scratch(HELD_BYTES)
        state = self._tensors_without_codes(model, names, scratch)
        nbytes = count = 0
        for layer, name, linears_by_matrix in _quantized_parameters(model, names):
            for matrix, linears in zip(layer.pack(name), linears_by_matrix, strict=True):
                count += torch.Size(matrix.shape).numel()
                encoded = encode(matrix, layer.spec.input, pieces=len(linears))
                for linear, tensors in zip(linears, encoded, strict=True):
                    for key, tensor in tensors.items():
                        nbytes += tensor.nbytes
                        state[f"{linear}.{key}"] = scratch.keep(_unshared(tensor))

        config_changes = {
            "architectures": [describe(model)["class"]],
            "dtype": torch.bfloat16,
            "quantization_config": quantization_config(model, names),
        }
        if model.can_generate():
            config_changes["tie_word_embeddings"] = head_is_tied(model)
        folder.mkdir()
        write_shards(folder, state)
        write_side_files(model, tokenizer, folder, config_changes)
        return nbytes, count

    def verify(self, model: "PreTrainedModel", folder: Path) -> None:
        """Decode each layer with the library's own code, and compare the other tensors too."""
        names = SourceNames(model, origin_of(model))
        stored = read_shards(folder)
        by_module = _by_module(stored)
        for layer, name, linears_by_matrix in _quantized_parameters(model, names):
            assert layer.spec.weight is not None
            scheme = scheme_of(layer.spec.weight, layer.spec.input)
            trained = layer.rounded(name, torch.bfloat16)
            if not isinstance(layer, QExperts):
                trained = trained[None]
            for matrix, linears in zip(trained, linears_by_matrix, strict=True):
                pieces = [decode(by_module[linear], scheme, scheme.format) for linear in linears]
                confirm(linears[0], torch.cat([piece.bfloat16() for piece in pieces]), matrix)
        for name, tensor in self._tensors_without_codes(model, names, Scratch(HELD_BYTES)).items():
            if name not in names.origin.unused:
                confirm(name, stored[name], tensor)

    def as_served(self, spec: LayerSpec) -> LayerSpec:
        return compressed_rules.as_served(spec)

    def usage(self, model: "PreTrainedModel", name: str) -> dict[str, str]:
        objections = self.runtime_objections(model)
        lines = {}
        if objections["transformers"] is None:
            lines["transformers"] = loading_lines(model, name)
        if objections["vllm"] is None:
            lines["vLLM"] = f"vllm serve {shlex.quote(f'./{name}')}"
            if needs_remote_code(model):
                lines["vLLM"] += " --trust-remote-code"
        return lines

    def limits(self, model: "PreTrainedModel", tokenizer: Tokenizer) -> list[str]:
        limits = _limits_of_weights(model)
        reason = self.runtime_objections(model)["vllm"]
        if reason is not None:
            limits.append(
                f"This is for transformers alone; to serve it, export to 'vllm'. There, {reason}."
            )
        return limits

    def float_bytes(self, parameter: Tensor, source: torch.dtype, unchanged: bool) -> int:
        if unchanged:
            return parameter.numel() * source.itemsize
        return parameter.numel() * changed_dtype(source).itemsize

    def runtime_objections(self, model: "PreTrainedModel") -> dict[str, str | None]:
        """Say for both runtimes why each would not compute from this export what was trained."""
        objections = {
            "transformers": _first_reason(CompressedTensors().problems(model, None)),
            "vllm": _first_reason(Vllm().problems(model, None)),
        }
        rebuilt = _first_rebuilt_float(model)
        other_runtime = "transformers" if self.hub_layout else "vllm"
        if rebuilt is not None and objections[other_runtime] is None:
            objections[other_runtime] = f"{rebuilt} is not stored as that runtime expects it"
        return objections

    def _tensors_without_codes(
        self, model: "PreTrainedModel", names: SourceNames, scratch: Scratch
    ) -> dict[str, Tensor]:
        floats = float_tensors(model, names, scratch, self.hub_layout)
        return floats | _input_tensors(model, names) | _cache_scales(model, names)


class Vllm(CompressedTensors):
    """Writes the same layout, in the schemes that vLLM has kernels for and with its numerics."""

    hub_layout = True

    def problems(self, model: "PreTrainedModel", tokenizer: Tokenizer) -> list[Problem]:
        problems = layer_problems(model, vllm.nearest, vllm.obstacle, compressed_rules.KV_FORMATS)
        return problems or model_problems(vllm.objection(model))

    def as_served(self, spec: LayerSpec) -> LayerSpec:
        return vllm.as_served(spec)

    def joined(self, model: nn.Module) -> list[tuple[str, ...]]:
        return vllm.joined_sets(model)

    def limits(self, model: "PreTrainedModel", tokenizer: Tokenizer) -> list[str]:
        limits = _limits_of_weights(model)
        for spec in dict.fromkeys(layer.spec for layer in rounded_layers(model).values()):
            if spec.input is None and str(spec.weight).startswith("mx"):
                limits.append(f"On Blackwell, vLLM also rounds the inputs of {spec.weight} layers.")
            if vllm.fuses_rotation(spec):
                limits.append("On Blackwell, vLLM does not run rotated nvfp4 with float inputs.")
        return list(dict.fromkeys(limits))


class _Parameter(NamedTuple):
    """A quantized parameter. The layout knows only Linears, so a stack of experts becomes many."""

    layer: QuantizedLayer
    name: str
    linears_by_matrix: list[list[str]]
    """For each of its matrices, the stored names of the Linears that share its rows."""


def _quantized_parameters(model: nn.Module, names: SourceNames) -> Iterator[_Parameter]:
    for name, layer in rounded_layers(model).items():
        if not isinstance(layer, QExperts):
            yield _Parameter(layer, "weight", [[names.layer(name)]])
            continue
        stored = names.experts(name)
        assert stored is not None
        gate, up, down = stored.projections
        experts = [f"{stored.prefix}.{n}" for n in range(weight_shape(layer, "down_proj")[0])]
        yield _Parameter(layer, "gate_up_proj", [[f"{e}.{gate}", f"{e}.{up}"] for e in experts])
        yield _Parameter(layer, "down_proj", [[f"{e}.{down}"] for e in experts])


def _input_tensors(model: nn.Module, names: SourceNames) -> dict[str, Tensor]:
    """Return the frozen scale and the rotation matrix of each Linear's input."""
    state: dict[str, Tensor] = {}
    for layer, name, linears_by_matrix in _quantized_parameters(model, names):
        tensors = input_tensors(layer.spec.input, layer.quantizers()[name].input_range)
        size = layer.spec.rotation
        if size:  # Only the signs are stored: the runtime divides them by the root of the size.
            signs = rotate_channels(torch.eye(size), size).sign().bfloat16()
            tensors[f"{rotation_name(size)}_input.weight"] = signs
        for linears in linears_by_matrix:
            for linear in linears:
                state |= {f"{linear}.{key}": _unshared(t) for key, t in tensors.items()}
    return state


def _cache_scales(model: nn.Module, names: SourceNames) -> dict[str, Tensor]:
    """Return the frozen scales of keys and values."""
    state = {}
    for name, quantizer in key_value_quantizers(model).items():
        for key, amax in (("k_scale", quantizer.key_range), ("v_scale", quantizer.value_range)):
            scale = static_scale(quantizer.qtype, amax)  # type: ignore[arg-type]
            state[f"{names.module(name)}.{key}"] = _unshared(scale)
    return state


def _by_module(tensors: dict[str, Tensor]) -> dict[str, dict[str, Tensor]]:
    modules = defaultdict[str, dict[str, Tensor]](dict)
    for key, tensor in tensors.items():
        module, _, name = key.rpartition(".")
        modules[module][name] = tensor
    return dict(modules)


def _limits_of_weights(model: nn.Module) -> list[str]:
    """Return the limits that the weights' formats have in both runtimes."""
    limits = []
    for weight in dict.fromkeys(layer.spec.weight for layer in rounded_layers(model).values()):
        assert weight is not None and weight.format.element is not None
        if weight.format.rule.is_free and weight.format.scale_type != "bf16":
            exact = compressed_rules.served_weight(weight)
            limits.append(
                f"The runtime may round the scales of {weight} to bf16; {exact} is exact there."
            )
        if 32 % weight.format.element.bits:  # Its codes straddle the layout's 32-bit words.
            limits.append(f"To read {weight}, transformers needs compressed-tensors 0.21.")
    return limits


def _first_reason(problems: list[Problem]) -> str | None:
    if not problems:
        return None
    problem = problems[0]
    if problem.layers:
        return f"{problem.layers[0]} cannot have {problem.reason}"
    return problem.reason


def _first_rebuilt_float(model: "PreTrainedModel") -> str | None:
    """Name a float parameter that transformers rebuilds, which the two runtimes want otherwise."""
    names = SourceNames(model, origin_of(model))
    quantized = rounded_layers(model)
    for name, _ in model.named_parameters():
        if name.rpartition(".")[0] not in quantized and names.is_rebuilt(name):
            return name
    return None


def _unshared(tensor: Tensor) -> Tensor:
    """Copy a tensor to the CPU, since no two tensors of a file may share memory."""
    return tensor.cpu().clone(memory_format=torch.contiguous_format)
