"""Our own checkpoint: codes and scales of any format, in safetensors files.

Each quantized parameter keeps its name, as an empty tensor. Transformers without our quantizer
then fails on its shape, where a missing one would be filled at random.
"""

import json
from collections import defaultdict
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from qat.conversion.manifest import describe
from qat.exporters.base import HELD_BYTES, Exporter, Tokenizer
from qat.exporters.loading import loading_lines
from qat.exporters.problems import Problem, format_problems, peft_layers
from qat.exporters.weights import (
    WEIGHT_RANGES,
    DistinctWeights,
    confirm,
    head_is_tied,
    rounded_layers,
    stored_weight,
)
from qat.layers import LayerSpec
from qat.layers.base import QuantizedLayer
from qat.layers.packed import PackedWeight
from qat.qtypes import QType
from qat.storage import packed
from qat.storage.origin import Origin
from qat.storage.provenance import is_transformers_model
from qat.storage.saved import MANIFEST, full_state, origin_of
from qat.storage.side_files import write_side_files
from qat.utils.files import write_json
from qat.utils.scratch import Scratch
from qat.utils.shards import write_shards
from qat.utils.tensors import untied

if TYPE_CHECKING:
    from transformers import PreTrainedModel


class Packed(Exporter):
    """Writes a folder that `qat.load` opens, and `from_pretrained` after `import qat`."""

    holds_dynamic_scales = True

    def problems(self, model: nn.Module, tokenizer: Tokenizer) -> list[Problem]:
        problems = format_problems(model, _nearest)
        if peft_layers(model):
            reason = "a PEFT adapter cannot be packed; use qat's own LoRA mode, or qat.save"
            problems.append(Problem(reason))
        return problems

    def write(
        self, model: "PreTrainedModel", folder: Path, tokenizer: Tokenizer
    ) -> tuple[int, int]:
        scratch = Scratch(HELD_BYTES)
        encoded = _encode(model, scratch)
        tensors, ties = untied(_state_without_codes(model) | encoded.tensors)
        origin = origin_of(model)
        narrowed = _narrowed(tensors, origin, scratch)
        tensors, renamed = _under_source_names(tensors | narrowed, origin)
        unused = {name: tensor for name, tensor in origin.unused.items() if name not in tensors}
        header = {"format": packed.FORMAT, "version": packed.VERSION}
        manifest = {
            **header,
            **describe(model),
            "ties": ties,
            "packed": encoded.layouts,
            "widen": list(narrowed),
            "renamed": renamed,
            "origin": replace(origin, unused=unused).record(),
        }
        folder.mkdir()
        write_shards(folder, tensors | unused, qat=json.dumps(manifest))
        write_json(folder / MANIFEST, header)
        write_side_files(model, tokenizer, folder, _config_changes(model, manifest["class"]))
        return encoded.nbytes, encoded.count

    def verify(self, model: nn.Module, folder: Path) -> None:
        manifest = packed.read_manifest(folder)
        tensors = packed.read_state(folder, manifest)
        paths = {module: name for name, module in model.named_modules()}
        for layer_name, layer in rounded_layers(model).items():
            for name, quantizer in layer.quantizers().items():
                key = f"{layer_name}.{name}"
                layout = manifest["packed"][key]
                stored = packed.stored_weight(tensors, paths[quantizer], layout, layer.spec.weight)
                dtype = getattr(layer, name).dtype
                matrices = [matrix.unpack() for matrix in stored.matrices(dtype)]
                confirm(key, layer.from_matrices(matrices, stored.shape), layer.rounded(name))
        for name, tensor in model.state_dict().items():
            if not name.endswith(WEIGHT_RANGES) and tensors[name].numel():
                confirm(name, tensors[name].nan_to_num(), tensor.nan_to_num())

    def usage(self, model: nn.Module, name: str) -> dict[str, str]:
        if is_transformers_model(model):
            return {"transformers, with qat": "import qat\n" + loading_lines(model, name)}
        return {"qat": f"import qat\n\nmodel = qat.load({f'./{name}'!r}, model=float_model)"}


def _nearest(spec: LayerSpec) -> LayerSpec:
    """Return `spec` without stochastic rounding of its weight, which has no one value to store."""
    if spec.weight is None:
        return spec
    return replace(spec, weight=QType(spec.weight.desc.removesuffix(":sr")))


@dataclass
class _Encoded:
    """What the file holds of a model's quantized weights."""

    tensors: dict[str, Tensor] = field(default_factory=dict)
    """The codes and scales, and an empty tensor under the name of each parameter."""
    layouts: dict[str, dict[str, Any]] = field(default_factory=dict)
    """For the manifest: the shapes and dtypes of each parameter's parts."""
    nbytes: int = 0
    count: int = 0
    """The number of weights. Like `nbytes`, it counts a tied matrix once."""


def _encode(model: nn.Module, scratch: Scratch) -> _Encoded:
    """Pack each quantized weight that is not packed yet. Equal ones share their tensors."""
    paths = defaultdict(list)  # A module may be registered under several names.
    for path, module in model.named_modules(remove_duplicate=False):
        paths[module].append(path)
    encoded = _Encoded()
    distinct = DistinctWeights()
    counted = set()
    for layer_name, layer in rounded_layers(model).items():
        for name, quantizer in layer.quantizers().items():
            weight = distinct.first_equal(stored_weight(layer, name) or _pack(layer, name, scratch))
            if weight not in counted:
                counted.add(weight)
                encoded.nbytes += sum(part.nbytes for part in weight.buffers())
                encoded.count += torch.Size(weight.shape).numel()
            for part_name, part in weight.named_buffers():
                encoded.tensors[f"{paths[quantizer][0]}.stored.{part_name}"] = part
            for path in paths[layer]:
                encoded.tensors[f"{path}.{name}"] = torch.empty(0, dtype=getattr(layer, name).dtype)
            encoded.layouts[f"{layer_name}.{name}"] = _layout(weight)
    return encoded


def _pack(layer: QuantizedLayer, name: str, scratch: Scratch) -> PackedWeight:
    weight = PackedWeight(layer.pack(name), getattr(layer, name).shape)
    for part_name, part in list(weight.named_buffers()):
        setattr(weight, part_name, scratch.keep(part))
    return weight


def _layout(weight: PackedWeight) -> dict[str, Any]:
    dtypes = {name: str(dtype).removeprefix("torch.") for name, dtype in weight.types.items()}
    return {"shape": weight.shape, "matrix": weight.matrix_shape, "parts": dtypes}


def _state_without_codes(model: nn.Module) -> dict[str, Tensor]:
    """Return the model's state without the weights' ranges, and without what packed layers hold."""
    return {
        name: tensor
        for name, tensor in full_state(model).items()
        if not name.endswith(WEIGHT_RANGES) and "quantizer.stored." not in name
    }


def _narrowed(tensors: dict[str, Tensor], origin: Origin, scratch: Scratch) -> dict[str, Tensor]:
    """Return the fp32 tensors that a narrower dtype holds exactly, in that dtype.

    That dtype is the source's. Where there is no source, a matrix may still fit bf16.
    """
    narrowed = {}
    for name, tensor in tensors.items():
        if tensor.dtype != torch.float32 or not tensor.numel():
            continue
        dtype = origin.dtypes.get(name)
        if dtype is None and tensor.ndim > 1:
            dtype = torch.bfloat16
        if dtype is None or dtype == torch.float32 or not dtype.is_floating_point:
            continue
        converted = tensor.to(dtype)
        if torch.equal(converted.float(), tensor):
            narrowed[name] = scratch.keep(converted)
    return narrowed


def _under_source_names(
    tensors: dict[str, Tensor], origin: Origin
) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Rename tensors as the source has them, and also return the model's name for each new one."""
    stored = {}
    renamed = {}
    for name, tensor in tensors.items():
        stored_name = name
        if tensor.numel():  # An empty parameter keeps the model's name.
            stored_name = origin.names.get(name, name)
        stored[stored_name] = tensor
        if stored_name != name:
            renamed[stored_name] = name
    return stored, renamed


def _config_changes(model: "PreTrainedModel", class_name: object) -> dict[str, object]:
    """Return what the export's `config.json` says otherwise than the source's."""
    if class_name is None:  # It is no transformers model.
        return {}
    changes = {
        "architectures": [class_name],
        "dtype": model.dtype,
        "quantization_config": {"quant_method": "qat", "version": packed.VERSION},
    }
    if model.can_generate():
        changes["tie_word_embeddings"] = head_is_tied(model)
    return changes
