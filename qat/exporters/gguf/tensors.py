"""A model's tensors under llama.cpp's names, and in its arrangement."""

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

import gguf
import torch
from gguf import GGMLQuantizationType as Kind
from torch import Tensor, nn

from qat.exporters.gguf import rotary
from qat.exporters.gguf.architectures import Architecture
from qat.exporters.gguf.blocks import as_blocks, kind_of
from qat.exporters.weights import base_name, confirm, float_state, rounded_layers
from qat.layers.base import QuantizedLayer
from qat.layers.experts import QExperts
from qat.layers.packed import is_packed
from qat.structure.sites import tower_modules

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_ABOUT_A_TENSOR = 112  # bytes, with its padding
_EXPERTS = {"gate_up_proj": ("ffn_gate_exps", "ffn_up_exps"), "down_proj": ("ffn_down_exps",)}


class Entry(NamedTuple):
    name: str
    data: Tensor  # bytes, or fp32
    kind: Kind
    values: Tensor  # what `data` must decode to


class Tensors:
    """Only `entries` reads any values."""

    def __init__(self, model: "PreTrainedModel", architecture: Architecture) -> None:
        self.model, self.architecture = model, architecture
        self.config = model.config.get_text_config()
        code = next(k for k, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture.name)
        self._names = gguf.get_tensor_name_map(code, self.config.num_hidden_layers)

        sides = model.get_input_embeddings(), model.get_output_embeddings()
        self.tied = _are_one(*sides)
        left_out = tower_modules(model) | ({sides[1]} if self.tied else set())
        kept = {name for name, module in model.named_modules() if module not in left_out}
        self.floats = {k: t for k, t in float_state(model).items() if _owner(k) in kept}
        self.layers = {name: m for name, m in rounded_layers(model).items() if name in kept}

    def names(self, key: str) -> list[str]:
        """Of the tensors that a parameter's rows are divided among."""
        owner, _, leaf = key.replace("language_model.", "").rpartition(".")
        if leaf in _EXPERTS:
            block = next(part for part in owner.split(".") if part.isdigit())
            return [f"blk.{block}.{kind}.weight" for kind in _EXPERTS[leaf]]
        # The library's table knows GPT-2 under both names of its checkpoints, but not all of each.
        for known in (owner, owner.removeprefix("transformer.")):
            if name := self._names.get_name(known):
                return [f"{name}.{leaf}"]
        raise ValueError(f"llama.cpp has no place for {key}")

    def objections(self) -> Iterator[str]:
        for key in self.floats:
            self.names(key)
        if not (self.tied or self.architecture.own_head):
            yield "llama.cpp takes its embedding for its head, so tie them and give them one format"
        for name, layer in self.layers.items():
            kinds = {
                n.split(".")[-2] for w in layer.weight_names() for n in self.names(f"{name}.{w}")
            }
            if base_name(layer.spec.weight) != "nvfp4":
                continue
            # It would scale an MLP's bias together with the product.
            biased = getattr(layer, "bias", None) is not None and min(kinds).startswith("ffn")
            if biased or not kinds <= set(self.architecture.scaled):
                yield (
                    f"llama.cpp has no tensor scale for {name}{' with its bias' * biased}, which "
                    "nvfp4 needs; iq4_nl and q4_k are as small"
                )

    def most_overhead(self) -> int:
        """The tensors' descriptions and padding, rotary factors, and routers widened to fp32."""
        weights = (f"{name}.{w}" for name, m in self.layers.items() for w in m.weight_names())
        names = {key: self.names(key) for key in (*self.floats, *weights)}
        routers = (t for key, t in self.floats.items() if "ffn_gate_inp" in names[key][0])
        factors = rotary.factors(self.architecture, self.config).values()
        count = sum(map(len, names.values())) + len(factors) + 1
        return _ABOUT_A_TENSOR * count + 4 * sum(t.numel() for t in (*routers, *factors))

    def entries(self) -> Iterator[Entry]:
        for key, tensor in self.floats.items():
            values = self._as_matrix(key, tensor.detach().cpu().float())
            names = self.names(key)
            for name, part in zip(names, _divided(values, len(names)), strict=True):
                if name.endswith("norm.weight"):
                    part = part + self.architecture.norm_offset
                yield _float_entry(name, self._arranged(name, part))
        for name, layer in self.layers.items():
            for weight in layer.weight_names():
                yield from self._quantized(f"{name}.{weight}", layer, weight)
        for name, values in rotary.factors(self.architecture, self.config).items():
            yield _float_entry(name, values)

    def _quantized(self, key: str, layer: QuantizedLayer, weight: str) -> Iterator[Entry]:
        matrices, names = layer.pack(weight), self.names(key)
        values = self._as_matrix(key, layer.rounded(weight, torch.float32).cpu())
        data = torch.stack([as_blocks(packed) for packed in matrices])
        if "gain" in matrices[0].parts:  # llama.cpp applies the tensor scale to the product
            found = torch.stack([packed.unpack().cpu() for packed in matrices]).view(values.shape)
            confirm(key, found, values.to(found.dtype))
            gains = torch.cat([packed.parts["gain"].cpu().flatten() for packed in matrices])
            for name in names:
                yield _float_entry(name.removesuffix("weight") + "scale", gains.reciprocal())
            one = {"gain": torch.ones_like(matrices[0].parts["gain"])}
            plain = (replace(m, parts=m.parts | one, dtype=torch.float32) for m in matrices)
            values = torch.stack([packed.unpack().cpu() for packed in plain]).view(values.shape)
        both = (
            _divided(t, len(names))
            for t in (data if isinstance(layer, QExperts) else data[0], values)
        )
        for name, rows, part in zip(names, *both, strict=True):
            kind = kind_of(layer.spec.weight)
            yield Entry(name, self._arranged(name, rows), kind, self._arranged(name, part))

    def _as_matrix(self, key: str, values: Tensor) -> Tensor:
        """As [out, in]. Only GPT-2's layers have an `nx`, and keep it as [in, out]."""
        transposed = values.ndim == 2 and hasattr(self.model.get_submodule(_owner(key)), "nx")
        return values.T if transposed else values

    def _arranged(self, name: str, rows: Tensor) -> Tensor:
        kind = name.split(".")[-2]
        if self.architecture.pairs_neighbours and kind in ("attn_q", "attn_k"):
            config = self.config
            heads = config.num_attention_heads if kind == "attn_q" else config.num_key_value_heads
            rows = rows.unflatten(0, (heads, 2, -1)).transpose(1, 2).flatten(0, 2)
        return rows.contiguous()


def _are_one(table: nn.Module, head: nn.Module) -> bool:
    formats = [getattr(getattr(side, "spec", None), "weight", None) for side in (table, head)]
    if formats[0] != formats[1] or not is_packed(table):
        return formats[0] == formats[1] and table.weight is head.weight
    pairs = zip(table.buffers(), head.buffers(), strict=True)  # packing has untied them
    return all(torch.equal(ours, theirs) for ours, theirs in pairs)


def _owner(key: str) -> str:
    return key.rpartition(".")[0]


def _divided(values: Tensor, count: int) -> tuple[Tensor, ...]:
    return values.chunk(count, -2) if count > 1 else (values,)


def _float_entry(name: str, values: Tensor) -> Entry:
    """In 16 bits where that loses nothing. llama.cpp would then round a router's input too."""
    narrow = values.ndim > 1 and "ffn_gate_inp" not in name
    for dtype, kind in ((torch.bfloat16, Kind.BF16), (torch.float16, Kind.F16)) if narrow else ():
        if torch.equal(values.to(dtype).float(), values):
            return Entry(name, values.to(dtype).view(torch.uint8), kind, values)
    return Entry(name, values, Kind.F32, values)
