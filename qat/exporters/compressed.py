"""The exporters of compressed-tensors: one layout, for stock transformers or for vLLM.

`compressed_rules` and `vllm` say what each runtime can hold. `compressed_schemes` stores one
matrix, and `compressed_config` describes the whole. The experts of gpt-oss have a layout of their
own, in `gpt_oss`.
"""

import logging
import math
import shlex
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from qat.conversion.manifest import describe
from qat.exporters import (
    compressed_guards,
    compressed_rules,
    gpt_oss,
    negative_scales,
    vllm,
    vllm_limits,
)
from qat.exporters.as_source import SourceNames, carried_tensors, changed_dtype, float_tensors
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

logger = logging.getLogger(__name__)


class CompressedTensors(Exporter):
    """Writes a folder that transformers opens with the compressed-tensors library."""

    hub_layout: ClassVar[bool] = False
    """Whether the float tensors that transformers rebuilds as it loads are taken apart again."""

    def problems(self, model: "PreTrainedModel", tokenizer: Tokenizer) -> list[Problem]:
        if gpt_oss.has_quantized_experts(model):
            return _problems_of_gpt_oss(model)
        problems = self._problems_of_formats(model)
        if problems or not negative_scales.layers_with_zero_points(model):
            return problems
        with negative_scales.stored_formats(model):
            problems = self._problems_of_formats(model)
        cause = "negative scales, which need zero points unless it is trained with --export, so "
        return [replace(problem, reason=cause + problem.reason) for problem in problems]

    def _problems_of_formats(self, model: "PreTrainedModel") -> list[Problem]:
        problems = layer_problems(
            model, compressed_rules.nearest, compressed_rules.obstacle, compressed_rules.KV_FORMATS
        )
        return problems or model_problems(compressed_rules.objection(model))

    def write(
        self, model: "PreTrainedModel", folder: Path, tokenizer: Tokenizer
    ) -> tuple[int, int]:
        names = SourceNames(model, origin_of(model))
        if len(carried_tensors(model, names.origin)) < len(names.origin.unused):
            logger.warning("The model was opened without its towers, so the export has none.")
        scratch = Scratch(HELD_BYTES)
        state = self._tensors_without_codes(model, names, scratch)
        nbytes = 0
        for name, tensor in _coded_tensors(model, names):
            nbytes += tensor.nbytes
            state[name] = scratch.keep(_unshared(tensor))

        config_changes = {
            "architectures": [describe(model)["class"]],
            "dtype": torch.bfloat16,
            "quantization_config": _quantization_config(model, names),
        }
        if model.can_generate():
            config_changes["tie_word_embeddings"] = head_is_tied(model)
        folder.mkdir()
        write_shards(folder, state)
        write_side_files(model, tokenizer, folder, config_changes)
        return nbytes, _weight_count(model)

    def verify(self, model: "PreTrainedModel", folder: Path) -> None:
        """Decode each layer with the library's own code, and compare the other tensors too."""
        names = SourceNames(model, origin_of(model))
        stored = read_shards(folder)
        _confirm_weights(model, names, stored)
        for name, tensor in self._tensors_without_codes(model, names, Scratch(HELD_BYTES)).items():
            if name not in names.origin.unused:
                confirm(name, stored[name], tensor)

    def as_served(self, spec: LayerSpec) -> LayerSpec:
        return compressed_rules.as_served(spec)

    def default_weights(self, model: nn.Module) -> str:
        if gpt_oss.is_family(model):
            return "mxfp4"
        return super().default_weights(model)

    def default_exclusions(self, model: nn.Module) -> list[str]:
        if gpt_oss.is_family(model):
            return ["self_attn"]
        return []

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
        if gpt_oss.has_quantized_experts(model):
            return ["On Blackwell, a server may round the inputs of the experts to MXFP8."]
        limits = _limits_of_weights(model)
        reason = self.runtime_objections(model)["vllm"]
        if reason is None:
            limits += vllm_limits.limits(model)
        else:
            limits.append(
                f"This is for transformers alone; to serve it, export to 'vllm'. There, {reason}."
            )
        if negative_scales.layers_with_zero_points(model):
            limits.append(
                "Some kernels misread negative scales, so 4-bit groups are stored with zero points "
                "and the same values. Training with --export saves those 4 bits for each group."
            )
        with negative_scales.stored_formats(model):
            return limits + compressed_guards.limits(model)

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

    def _problems_of_formats(self, model: "PreTrainedModel") -> list[Problem]:
        obstacle = partial(vllm.obstacle, model)
        problems = layer_problems(model, vllm.nearest, obstacle, compressed_rules.KV_FORMATS)
        return problems or model_problems(vllm.objection(model))

    def as_served(self, spec: LayerSpec) -> LayerSpec:
        return vllm.as_served(spec)

    def joined(self, model: nn.Module) -> list[tuple[str, ...]]:
        return vllm.joined_sets(model)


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
        experts = [f"{stored.prefix}.{n}" for n in range(weight_shape(layer, "down_proj")[0])]
        for stack, projections in stored.projections.items():
            linears = [[f"{expert}.{part}" for part in projections] for expert in experts]
            yield _Parameter(layer, stack, linears)


def _coded_tensors(model: nn.Module, names: SourceNames) -> Iterator[tuple[str, Tensor]]:
    """Yield the codes and scales of the quantized weights, with their stored names."""
    if gpt_oss.has_quantized_experts(model):
        for name, layer in rounded_layers(model).items():
            for stack in layer.weight_names():
                for key, tensor in gpt_oss.encode(layer, stack).items():
                    yield f"{names.module(name)}.{key}", tensor
        return
    with_zero_points = negative_scales.layers_with_zero_points(model)
    for layer, name, linears_by_matrix in _quantized_parameters(model, names):
        for matrix, linears in zip(layer.pack(name), linears_by_matrix, strict=True):
            if layer in with_zero_points:
                matrix = negative_scales.with_zero_points(matrix)
            encoded = encode(matrix, layer.spec.input, pieces=len(linears))
            for linear, tensors in zip(linears, encoded, strict=True):
                for key, tensor in tensors.items():
                    yield f"{linear}.{key}", tensor


def _confirm_weights(model: nn.Module, names: SourceNames, stored: dict[str, Tensor]) -> None:
    """Raise unless the stored codes and scales decode to the trained weights."""
    by_module = _by_module(stored)
    if gpt_oss.has_quantized_experts(model):
        for name, layer in rounded_layers(model).items():
            for stack in layer.weight_names():
                decoded = gpt_oss.decode(by_module[names.module(name)], stack)
                confirm(f"{name}.{stack}", decoded.cpu(), layer.rounded(stack, torch.bfloat16))
        return
    with negative_scales.stored_formats(model):
        specs = {layer: layer.spec for layer in rounded_layers(model).values()}
    for layer, name, linears_by_matrix in _quantized_parameters(model, names):
        spec = specs[layer]
        assert spec.weight is not None
        scheme = scheme_of(spec.weight, spec.input)
        trained = layer.rounded(name, torch.bfloat16)
        if not isinstance(layer, QExperts):
            trained = trained[None]
        for matrix, linears in zip(trained, linears_by_matrix, strict=True):
            pieces = [decode(by_module[linear], scheme, scheme.format) for linear in linears]
            confirm(linears[0], torch.cat([piece.bfloat16() for piece in pieces]), matrix)


def _weight_count(model: nn.Module) -> int:
    """Count the quantized weights."""
    count = 0
    for layer in rounded_layers(model).values():
        count += sum(math.prod(weight_shape(layer, name)) for name in layer.weight_names())
    return count


def _quantization_config(model: "PreTrainedModel", names: SourceNames) -> dict[str, Any]:
    if gpt_oss.has_quantized_experts(model):
        return gpt_oss.quantization_config()
    with negative_scales.stored_formats(model):
        return quantization_config(model, names)


def _problems_of_gpt_oss(model: "PreTrainedModel") -> list[Problem]:
    """List what the layout of gpt-oss cannot hold. Both runtimes read it alike."""
    problems = layer_problems(model, vllm.nearest, gpt_oss.obstacle, compressed_rules.KV_FORMATS)
    return problems or model_problems(gpt_oss.objection(model))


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
