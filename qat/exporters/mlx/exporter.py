"""The exporter of MLX folders: a model's tensors under mlx-lm's names, with its config."""

import shlex
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor, nn

from qat.exporters.base import HELD_BYTES, Exporter, Tokenizer
from qat.exporters.mlx import families, schemes
from qat.exporters.mlx.config import complete_config
from qat.exporters.mlx.families import FAMILIES, Family
from qat.exporters.problems import Problem, layer_problems, model_problems
from qat.exporters.weights import (
    confirm,
    float_state,
    head_is_embedding,
    rounded_layers,
    weight_shape,
)
from qat.layers import LayerSpec
from qat.layers.base import QuantizedLayer
from qat.layers.experts import QExperts
from qat.qtypes import QType
from qat.storage.json_files import read_json
from qat.storage.known_files import CONFIG
from qat.storage.saved import origin_of
from qat.storage.side_files import write_side_files
from qat.structure.sites import tower_modules
from qat.utils.scratch import Scratch
from qat.utils.shards import read_shards, write_shards

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_PARTS = ("weight", "scales", "biases")
_ALL_ROWS = slice(None)


class Mlx(Exporter):
    """Writes a folder that `mlx_lm.load` opens."""

    weight_formats = ("affine4", "affine4g32")

    def problems(self, model: nn.Module, tokenizer: Tokenizer) -> list[Problem]:
        problems = layer_problems(model, schemes.nearest, schemes.obstacle)
        return problems or model_problems(families.objection(model))

    def write(
        self, model: "PreTrainedModel", folder: Path, tokenizer: Tokenizer
    ) -> tuple[int, int]:
        scratch = Scratch(HELD_BYTES)
        state = {name: scratch.keep(tensor) for name, tensor in _float_tensors(model)}
        formats: dict[str, QType] = {}
        nbytes = count = 0
        for layer, parameter, modules in _quantized_parameters(model):
            matrices = layer.pack(parameter)
            count += len(matrices) * torch.Size(matrices[0].shape).numel()
            encoded = [schemes.encode(matrix) for matrix in matrices]
            for module, rows in modules.items():
                formats[module] = matrices[0].qtype
                for key in encoded[0]:
                    tensor = torch.stack([parts[key][rows] for parts in encoded])
                    if not isinstance(layer, QExperts):
                        tensor = tensor[0]
                    nbytes += tensor.nbytes
                    state[f"{module}.{key}"] = scratch.keep(tensor)

        folder.mkdir()
        write_shards(folder, state, format="mlx")
        changes = {"tie_word_embeddings": head_is_embedding(model)}
        write_side_files(model, tokenizer, folder, changes)
        complete_config(folder, model.config, formats)
        return nbytes, count

    def verify(self, model: "PreTrainedModel", folder: Path) -> None:
        """Decode each matrix in the format that the config gives it, and compare the rest too."""
        stored = read_shards(folder)
        quantization = read_json(folder / CONFIG).get("quantization", {})
        for layer, parameter, modules in _quantized_parameters(model):
            for index, matrix in enumerate(layer.pack(parameter)):
                trained = replace(matrix, dtype=torch.float32).unpack()
                for module, rows in modules.items():
                    keys = [key for key in _PARTS if f"{module}.{key}" in stored]
                    parts = {key: stored[f"{module}.{key}"] for key in keys}
                    if isinstance(layer, QExperts):
                        parts = {key: stack[index] for key, stack in parts.items()}
                    values = schemes.decode(parts, quantization.get(module, quantization))
                    confirm(module, values, trained[rows])
        for name, tensor in _float_tensors(model):
            confirm(name, stored[name], tensor)

    def as_served(self, spec: LayerSpec) -> LayerSpec:
        if spec.weight is None:
            return spec
        return replace(spec, weight=schemes.served_weight(spec.weight))

    def usage(self, model: nn.Module, name: str) -> dict[str, str]:
        return {"mlx-lm": f"mlx_lm.chat --model {shlex.quote(f'./{name}')}"}

    def limits(self, model: "PreTrainedModel", tokenizer: Tokenizer) -> list[str]:
        limits = []
        if tower_modules(model):
            limits.append("mlx-lm runs the language model only, without what sees or hears.")
        unused = origin_of(model).unused
        if unused:
            limits.append(
                f"mlx-lm has no place for {len(unused)} tensors that the model does not use, such "
                f"as {min(unused)}."
            )
        window = families.ignored_window(model.config)
        if window is not None:
            limits.append(
                f"mlx-lm ignores this model's sliding window, so it is exact only for the first "
                f"{window:,} tokens."
            )
        for weight in dict.fromkeys(layer.spec.weight for layer in rounded_layers(model).values()):
            if weight is not None and weight.format.scale_type == "fp16":
                limits.append(f"{weight} has fp16 scales, so MLX computes slowly, in fp32.")
        return limits

    def float_bytes(self, parameter: Tensor, source: torch.dtype, unchanged: bool) -> int:
        return parameter.numel() * source.itemsize

    def left_out(self, model: nn.Module) -> set[nn.Module]:
        return tower_modules(model)


class _Parameter(NamedTuple):
    """A quantized parameter, which may be a stack of experts."""

    layer: QuantizedLayer
    name: str
    modules: dict[str, slice]
    """The modules of mlx-lm that hold it, each with its rows of every matrix."""


def _quantized_parameters(model: "PreTrainedModel") -> Iterator[_Parameter]:
    family = FAMILIES[model.config.model_type]
    absent = _absent_modules(model)
    for name, layer in rounded_layers(model).items():
        if layer in absent:
            continue
        for parameter in layer.weight_names():
            modules = {family.name(name): _ALL_ROWS}
            if isinstance(layer, QExperts):
                rows = weight_shape(layer, parameter)[2 if layer.is_transposed else 1]
                modules = _expert_modules(family, name, parameter, rows)
            yield _Parameter(layer, parameter, modules)


def _float_tensors(model: "PreTrainedModel") -> Iterator[tuple[str, Tensor]]:
    """Yield the tensors that are not quantized, under mlx-lm's names and in their stored dtypes.

    MLX computes in the widest dtype that a tensor has, so one in fp32 would slow a 16-bit model
    down, as would fp16 beside bf16 scales.
    """
    family = FAMILIES[model.config.model_type]
    absent = _absent_modules(model)
    source_dtypes = origin_of(model).dtypes
    for key, tensor in float_state(model).items():
        name, _, parameter = key.rpartition(".")
        module = model.get_submodule(name)
        if module in absent:
            continue
        tensor = tensor.detach().cpu()
        dtype = source_dtypes.get(key, tensor.dtype)
        if dtype.is_floating_point and dtype != torch.float32:
            dtype = torch.bfloat16
        if not (isinstance(module, QExperts) or QExperts.accepts(module)):
            yield family.name(key), tensor.to(dtype)
            continue
        kind = "bias" if parameter.endswith("_bias") else "weight"
        if kind == "weight" and module.is_transposed:
            tensor = tensor.mT
        for stack, rows in _expert_modules(family, name, parameter, tensor.shape[1]).items():
            yield f"{stack}.{kind}", tensor[:, rows].to(dtype).contiguous()


def _expert_modules(family: Family, name: str, parameter: str, rows: int) -> dict[str, slice]:
    """Name the stacks that hold a parameter of the experts `name`, each with its share of rows."""
    prefix = family.name(f"{name.rpartition('.')[0]}.{family.experts}")
    if parameter.startswith("down_proj"):
        return {f"{prefix}.down_proj": _ALL_ROWS}
    gate, up = slice(rows // 2), slice(rows // 2, None)
    if family.interleaves_experts:
        gate, up = slice(0, None, 2), slice(1, None, 2)
    return {f"{prefix}.gate_proj": gate, f"{prefix}.up_proj": up}


def _absent_modules(model: "PreTrainedModel") -> set[nn.Module]:
    """Return the modules that mlx-lm does not have: the towers, and a head that is tied."""
    absent = tower_modules(model)
    if head_is_embedding(model):
        absent.add(model.get_output_embeddings())
    return absent
