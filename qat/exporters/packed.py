"""Our own checkpoint: codes and scales of any format, in safetensors files.

Each quantized parameter keeps its name, as an empty tensor. Transformers without our quantizer
then fails on its shape, where a missing one would be filled at random.
"""

import json
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, cast

import torch
from torch import Tensor, nn

from qat.conversion.manifest import describe
from qat.exporters.base import HELD_BYTES, Exporter, Tokenizer
from qat.exporters.weights import confirm, head_is_tied, rounded_layers
from qat.layers import LayerSpec
from qat.layers.base import QuantizedLayer
from qat.layers.packed import PackedWeight
from qat.qtypes import QType
from qat.storage import packed
from qat.storage.packed import read_manifest, read_state, stored_weight
from qat.storage.saved import MANIFEST, full_state, origin_of
from qat.storage.side_files import write_side_files
from qat.utils.files import write_json
from qat.utils.scratch import Scratch
from qat.utils.shards import plan_shards, write_shards
from qat.utils.tensors import untied

if TYPE_CHECKING:
    from transformers import PreTrainedModel


_DROPPED = ("weight_range", "block_ranges")  # the stored scales take their place


class Packed(Exporter):
    runs_our_layers = True

    def nearest(self, spec: LayerSpec) -> LayerSpec:
        """A weight that is rounded at random has no one value to store."""
        return replace(spec, weight=spec.weight and QType(spec.weight.desc.removesuffix(":sr")))

    def check(self, model: nn.Module, tokenizer: Tokenizer) -> None:
        if any(hasattr(module, "base_layer") for module in model.modules()):
            raise ValueError(
                "a PEFT adapter cannot be packed; use qat's own LoRA mode, or qat.save"
            )

    def write(
        self, model: "PreTrainedModel", folder: Path, tokenizer: Tokenizer
    ) -> tuple[int, int]:
        state = {k: t for k, t in full_state(model).items() if not k.endswith(_DROPPED)}
        paths = {module: name for name, module in model.named_modules()}
        seen: dict[tuple[int, QType], PackedWeight] = {}
        entries, size, count, scratch = {}, 0, 0, Scratch(HELD_BYTES)
        for layer_name, layer in rounded_layers(model).items():
            for name, quantizer in layer.quantizers().items():
                parameter: Tensor = getattr(layer, name)
                weight = cast(PackedWeight | None, quantizer.stored) or _packed(
                    layer, name, scratch
                )
                twin = seen.setdefault((id(parameter), weight.qtype), weight)
                if twin is not weight and all(map(torch.equal, twin.buffers(), weight.buffers())):
                    weight = twin  # a tied head and embedding that round alike
                else:
                    size += sum(part.nbytes for part in weight.buffers())
                    count += torch.Size(weight.shape).numel()
                state |= {
                    f"{paths[quantizer]}.stored.{k}": part for k, part in weight.named_buffers()
                }
                for alias in (
                    n for n, m in model.named_modules(remove_duplicate=False) if m is layer
                ):
                    state[f"{alias}.{name}"] = torch.empty(0, dtype=parameter.dtype)
                entries[f"{layer_name}.{name}"] = {
                    "shape": weight.shape,
                    "matrix": weight.matrix_shape,
                    "parts": {
                        k: str(kind).removeprefix("torch.") for k, kind in weight.types.items()
                    },
                }
        tensors, ties = untied(state)
        origin = origin_of(model)
        narrowed = {
            name: scratch.keep(tensor.to(dtype))
            for name, tensor in tensors.items()
            if (dtype := _lossless_dtype(tensor, origin.dtypes.get(name))) != tensor.dtype
        }
        own = {k: origin.names.get(k, k) if t.numel() else k for k, t in tensors.items()}
        tensors = {own[name]: tensor for name, tensor in (tensors | narrowed).items()}
        origin = replace(
            origin, unused={k: t for k, t in origin.unused.items() if k not in tensors}
        )
        renamed = {stored: name for name, stored in own.items() if stored != name}
        tensors |= origin.unused
        # Where it can be, it is written as version 1, which the first release opens too.
        plain = len(plan_shards(tensors)) == 1 and not (renamed or origin.unused)
        version = 1 if plain else packed.VERSION
        manifest = {"format": packed.FORMAT, "version": version, **describe(model)}
        manifest |= {"ties": ties, "packed": entries, "widen": list(narrowed)}
        manifest |= {"renamed": renamed, "origin": origin.record()}

        folder.mkdir()
        write_shards(folder, tensors, qat=json.dumps(manifest))
        write_json(folder / MANIFEST, {"format": packed.FORMAT, "version": version})
        changes: dict[str, object] = {}
        if manifest["class"] is not None:
            changes["architectures"], changes["dtype"] = [manifest["class"]], model.dtype
            changes["quantization_config"] = {"quant_method": "qat", "version": version}
            if model.can_generate():
                changes["tie_word_embeddings"] = head_is_tied(model)
        write_side_files(model, tokenizer, folder, changes)
        return size, count

    def verify(self, model: nn.Module, folder: Path) -> None:
        manifest = read_manifest(folder)
        tensors = read_state(folder, manifest)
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


def _lossless_dtype(tensor: Tensor, source: torch.dtype | None) -> torch.dtype:
    """The source's, if the tensor has not changed since; with no source, a matrix may fit bf16."""
    dtype = source or (torch.bfloat16 if tensor.ndim > 1 else tensor.dtype)
    fits = tensor.dtype == torch.float32 and dtype.is_floating_point and tensor.numel()
    return dtype if fits and torch.equal(tensor.to(dtype).float(), tensor) else tensor.dtype


def _packed(layer: QuantizedLayer, name: str, scratch: Scratch) -> PackedWeight:
    weight = PackedWeight(layer.pack(name), getattr(layer, name).shape)
    for part, values in list(weight.named_buffers()):
        setattr(weight, part, scratch.keep(values))
    return weight
