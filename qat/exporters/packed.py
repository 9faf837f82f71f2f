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
from safetensors.torch import save_file
from torch import Tensor, nn

from qat.conversion.manifest import describe
from qat.exporters.weights import confirm, head_is_tied, rounded_layers
from qat.layers import LayerSpec
from qat.layers.base import QuantizedLayer
from qat.layers.packed import PackedWeight
from qat.qtypes import QType
from qat.storage import packed
from qat.storage.packed import read_manifest, read_state, stored_weight
from qat.storage.saved import MANIFEST, full_state, save_config
from qat.utils.files import write_json
from qat.utils.tensors import untied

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
    state = {k: t for k, t in full_state(model).items() if not k.endswith(_DROPPED)}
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
    tensors, ties = untied(state)
    # A float tensor that came from bf16 and did not train is stored so, without loss.
    wide = [
        k for k, t in tensors.items() if t.dtype == torch.float32 and t.ndim > 1 and _is_bf16(t)
    ]
    tensors |= {name: tensors[name].bfloat16() for name in wide}
    manifest = {"format": packed.FORMAT, "version": packed.VERSION, **describe(model)}
    manifest |= {"ties": ties, "packed": entries, "widen": wide}

    folder.mkdir()
    save_file(tensors, folder / packed.WEIGHTS, {"format": "pt", "qat": json.dumps(manifest)})
    write_json(folder / MANIFEST, {"format": packed.FORMAT, "version": packed.VERSION})
    if manifest["class"] is not None:
        save_config(model, folder)
        config = copy.deepcopy(model.config)
        config.architectures, config.dtype = [manifest["class"]], model.dtype
        config.quantization_config = {"quant_method": "qat", "version": packed.VERSION}
        if model.can_generate():
            config.tie_word_embeddings = head_is_tied(model)
        config.save_pretrained(folder)
    if tokenizer is not None:
        tokenizer.save_pretrained(folder)
    return size, count


def verify(model: nn.Module, folder: Path) -> None:
    manifest = read_manifest(folder / packed.WEIGHTS)
    tensors = read_state(folder / packed.WEIGHTS, manifest)
    paths = {module: name for name, module in model.named_modules()}
    for layer_name, layer in rounded_layers(model).items():
        for name, quantizer in layer.quantizers().items():
            entry = manifest["packed"][f"{layer_name}.{name}"]
            stored = stored_weight(tensors, paths[quantizer], entry, quantizer.spec.weight)
            found = [matrix.unpack() for matrix in stored.matrices(getattr(layer, name).dtype)]
            expected = layer.rounded(name)
            confirm(f"{layer_name}.{name}", layer.from_matrices(found, stored.shape), expected)
    for name, tensor in model.state_dict().items():
        if not name.endswith(_DROPPED) and tensors[name].numel():
            confirm(name, tensors[name].nan_to_num(), tensor.nan_to_num())


def _is_bf16(tensor: Tensor) -> bool:
    return torch.equal(tensor.bfloat16().float(), tensor)
