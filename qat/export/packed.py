"""Our own checkpoint: codes and scales of any format, in one safetensors file.

Each quantized parameter keeps its name, as an empty tensor. Transformers without our quantizer
then fails on its shape, where a missing one would be filled at random.
"""

import copy
import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from qat import storage
from qat.export.weights import confirm, head_is_tied, rounded_layers
from qat.files import check_version, write_json
from qat.layers import LayerSpec
from qat.layers.base import QuantizedLayer
from qat.layers.packed import PackedWeight, hold_packed
from qat.qtypes import PackedTensor, QType

FORMAT, VERSION = storage.PACKED_FORMAT, 1
WEIGHTS = "model.safetensors"
_DROPPED = ("weight_range", "block_ranges")  # the stored scales take their place


def nearest(spec: LayerSpec) -> LayerSpec:
    """A weight that is rounded at random has no one value to store."""
    return replace(spec, weight=spec.weight and QType(spec.weight.desc.removesuffix(":sr")))


def obstacle(layer: QuantizedLayer) -> None:
    return None


def check(model: nn.Module, tokenizer: Any) -> None:
    if any(hasattr(module, "base_layer") for module in model.modules()):
        raise ValueError("a PEFT adapter cannot be packed; use qat's own LoRA mode, or qat.save")


def write(model: Any, folder: Path, tokenizer: Any) -> tuple[int, int]:
    state = {k: t for k, t in storage.full_state(model).items() if not k.endswith(_DROPPED)}
    paths = {module: name for name, module in model.named_modules()}
    seen: dict[tuple[int, QType], PackedWeight] = {}
    entries, size, count = {}, 0, 0
    for layer_name, layer in rounded_layers(model).items():
        for name, quantizer in layer.quantizers().items():
            parameter: Tensor = getattr(layer, name)
            weight: Any = quantizer.stored or PackedWeight(layer.pack(name), parameter.shape)
            twin = seen.setdefault((id(parameter), weight.qtype), weight)
            if twin is not weight and all(map(torch.equal, twin.buffers(), weight.buffers())):
                weight = twin  # a tied head and embedding that round alike
            else:
                size += sum(part.nbytes for part in weight.buffers())
                count += torch.Size(weight.shape).numel()
            state |= {f"{paths[quantizer]}.stored.{k}": part for k, part in weight.named_buffers()}
            for alias in (n for n, m in model.named_modules(remove_duplicate=False) if m is layer):
                state[f"{alias}.{name}"] = torch.empty(0, dtype=parameter.dtype)
            entries[f"{layer_name}.{name}"] = {
                "shape": weight.shape,
                "matrix": weight.matrix_shape,
                "parts": {k: str(kind).removeprefix("torch.") for k, kind in weight.types.items()},
            }
    tensors, ties = storage.untied(state)
    # A float tensor that came from bf16 and did not train is stored so, without loss.
    wide = [
        k for k, t in tensors.items() if t.dtype == torch.float32 and t.ndim > 1 and _is_bf16(t)
    ]
    tensors |= {name: tensors[name].bfloat16() for name in wide}
    manifest = {"format": FORMAT, "version": VERSION, **storage.describe(model)}
    manifest |= {"ties": ties, "packed": entries, "widen": wide}

    folder.mkdir()
    save_file(tensors, folder / WEIGHTS, {"format": "pt", "qat": json.dumps(manifest)})
    write_json(folder / storage.MANIFEST, {"format": FORMAT, "version": VERSION})
    if manifest["class"] is not None:
        storage.save_config(model, folder)
        config = copy.deepcopy(model.config)
        config.architectures, config.dtype = [manifest["class"]], model.dtype
        config.quantization_config = {"quant_method": "qat", "version": VERSION}
        if model.can_generate():
            config.tie_word_embeddings = head_is_tied(model)
        config.save_pretrained(folder)
    if tokenizer is not None:
        tokenizer.save_pretrained(folder)
    return size, count


def verify(model: nn.Module, folder: Path) -> None:
    manifest = read_manifest(folder / WEIGHTS)
    tensors = _read(folder / WEIGHTS, manifest)
    paths = {module: name for name, module in model.named_modules()}
    for layer_name, layer in rounded_layers(model).items():
        for name, quantizer in layer.quantizers().items():
            entry = manifest["packed"][f"{layer_name}.{name}"]
            stored = _stored(tensors, paths[quantizer], entry, quantizer.spec.weight)
            found = [matrix.unpack() for matrix in stored.matrices(getattr(layer, name).dtype)]
            expected = layer.rounded(name)
            confirm(f"{layer_name}.{name}", layer.from_matrices(found, stored.shape), expected)
    for name, tensor in model.state_dict().items():
        if not name.endswith(_DROPPED) and tensors[name].numel():
            confirm(name, tensors[name].nan_to_num(), tensor.nan_to_num())


def read_manifest(path: Path) -> dict[str, Any]:
    try:
        with safe_open(path, "pt") as file:
            manifest: dict[str, Any] = json.loads((file.metadata() or {}).get("qat", "{}"))
    except (SafetensorError, FileNotFoundError, json.JSONDecodeError) as error:
        raise ValueError(f"{path} is missing, truncated or damaged: {error}") from None
    check_version(manifest, FORMAT, VERSION, path)
    return manifest


def fill(model: nn.Module, path: Path, manifest: dict[str, Any]) -> None:
    """Give the file's weights to a model whose layers are converted already."""
    tensors = _read(path, manifest)
    paths = {module: name for name, module in model.named_modules()}
    for key, entry in manifest["packed"].items():
        layer_name, _, name = key.rpartition(".")
        layer: Any = model.get_submodule(layer_name)
        quantizer = layer.quantizers()[name]
        hold_packed(layer, name, _stored(tensors, paths[quantizer], entry, quantizer.spec.weight))
    storage.fill(
        model, {k: t for k, t in tensors.items() if k not in manifest["ties"]}, manifest["ties"]
    )


def _read(path: Path, manifest: dict[str, Any]) -> dict[str, Tensor]:
    tensors = storage.read_tensors(path)
    tensors |= {name: tensors[name].float() for name in manifest["widen"]}
    return tensors | {alias: tensors[source] for alias, source in manifest["ties"].items()}


def _stored(
    tensors: dict[str, Tensor], owner: str, entry: dict[str, Any], qtype: Any
) -> PackedWeight:
    parts = {
        k: tensors[f"{owner}.stored.{k}"].view(getattr(torch, t)) for k, t in entry["parts"].items()
    }
    matrices = [
        PackedTensor(
            qtype, tuple(entry["matrix"]), torch.float32, -1, dict(zip(parts, row, strict=True))
        )
        for row in zip(*parts.values(), strict=True)
    ]
    return PackedWeight(matrices, entry["shape"])


def _is_bf16(tensor: Tensor) -> bool:
    return torch.equal(tensor.bfloat16().float(), tensor)
