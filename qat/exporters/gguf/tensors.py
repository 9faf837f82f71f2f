"""A model's tensors under llama.cpp's names, and in its arrangement."""

from collections.abc import Iterator
from itertools import chain
from typing import TYPE_CHECKING, NamedTuple

import gguf
import torch
from gguf import GGMLQuantizationType as GgmlType
from torch import Tensor

from qat.exporters.gguf import architectures, rotary
from qat.exporters.gguf.architectures import ARCHITECTURES, Architecture
from qat.exporters.gguf.blocks import as_blocks, kind_of
from qat.exporters.weights import base_name, float_state, head_is_embedding, rounded_layers
from qat.layers.base import QuantizedLayer
from qat.layers.experts import QExperts
from qat.structure.sites import tower_modules

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_TENSOR_HEADER_BYTES = 112  # Its description, and its padding.
_EXPERT_ROLES = {"gate_up_proj": ("ffn_gate_exps", "ffn_up_exps"), "down_proj": ("ffn_down_exps",)}
_ROUTER = "ffn_gate_inp"
_NARROW_FLOATS = {torch.bfloat16: GgmlType.BF16, torch.float16: GgmlType.F16}


class Entry(NamedTuple):
    """A tensor as the file stores it."""

    name: str
    data: Tensor
    """Bytes, or fp32 values."""
    kind: GgmlType
    quantized_weights: int = 0
    """How many weights it holds as codes."""

    @property
    def quantized_bytes(self) -> int:
        if self.quantized_weights:
            return self.data.nbytes
        return 0


class Trained(NamedTuple):
    """The fp32 values that a tensor of the file must decode to."""

    name: str
    values: Tensor
    has_tensor_scale: bool = False


class Tensors:
    """The tensors that a model has as one of llama.cpp's architectures.

    Making one, and asking for names, objections or sizes, also works on a meta model.
    """

    def __init__(self, model: "PreTrainedModel", architecture: Architecture) -> None:
        self.model = model
        self.architecture = architecture
        self.config = model.config.get_text_config()
        codes = {name: code for code, name in gguf.MODEL_ARCH_NAMES.items()}
        self._name_map = gguf.get_tensor_name_map(
            codes[architecture.name], self.config.num_hidden_layers
        )
        self._is_tied = head_is_embedding(model)
        left_out = tower_modules(model)
        if self._is_tied:
            left_out.add(model.get_output_embeddings())
        kept = {name for name, module in model.named_modules() if module not in left_out}
        self._floats = {key: t for key, t in float_state(model).items() if _owner(key) in kept}
        self._layers = {name: m for name, m in rounded_layers(model).items() if name in kept}

    def names(self, key: str) -> list[str]:
        """Return the names of the tensors among which the rows of the parameter `key` go."""
        owner, _, leaf = key.replace("language_model.", "").rpartition(".")
        if leaf in _EXPERT_ROLES:
            block = next(part for part in owner.split(".") if part.isdigit())
            return [f"blk.{block}.{role}.weight" for role in _EXPERT_ROLES[leaf]]
        # The library's table knows GPT-2 under both names of its checkpoints, but not all of each.
        for known in (owner, owner.removeprefix("transformer.")):
            name = self._name_map.get_name(known)
            if name:
                return [f"{name}.{leaf}"]
        raise ValueError(f"llama.cpp has no place for {key}")

    def objections(self) -> Iterator[str]:
        """Say where the architecture would compute otherwise. Raise for a tensor that it lacks."""
        for key in self._floats:
            self.names(key)
        if not (self._is_tied or self.architecture.has_separate_head):
            yield "llama.cpp takes its embedding for its head, so tie them and give them one format"
        for name, layer in self._layers.items():
            roles = set()
            for weight_name in layer.weight_names():
                roles |= set(map(_role, self.names(f"{name}.{weight_name}")))
            if not _has_tensor_scale(layer):
                continue
            advice = "which nvfp4 needs; iq4_nl and q4_k are as small"
            if getattr(layer, "bias", None) is not None and min(roles).startswith("ffn"):
                # It would scale an MLP's bias together with the product.
                yield f"llama.cpp has no tensor scale for {name} with its bias, {advice}"
            elif not roles <= set(self.architecture.scaled_roles):
                yield f"llama.cpp has no tensor scale for {name}, {advice}"

    def most_overhead(self) -> int:
        """Bound the bytes of tensor headers, of rotary factors, and of routers widened to fp32."""
        keys = [*self._floats, *(key for key, _, _ in self._quantized_parameters())]
        factors = list(rotary.factors(self.architecture, self.config).values())
        routers = [t for key, t in self._floats.items() if _ROUTER in self.names(key)[0]]
        count = sum(len(self.names(key)) for key in keys) + len(factors) + 1
        return _TENSOR_HEADER_BYTES * count + 4 * sum(t.numel() for t in routers + factors)

    def encoded(self) -> Iterator[Entry]:
        """Yield every tensor of the file, one at a time."""
        for name, values in self._float_values():
            yield _float_entry(name, values)
        yield from self.encoded_layers()
        for name, values in rotary.factors(self.architecture, self.config).items():
            yield _float_entry(name, values)

    def encoded_layers(self) -> Iterator[Entry]:
        """Yield the blocks and tensor scales of quantized weights. Unpacked ones are encoded."""
        for key, layer, weight_name in self._quantized_parameters():
            matrices = layer.pack(weight_name)
            names = self.names(key)
            if _has_tensor_scale(layer):  # llama.cpp applies it to the product.
                global_scales = torch.cat([m.parts["gain"].cpu().flatten() for m in matrices])
                for name in names:
                    yield _float_entry(scale_name(name), global_scales.reciprocal())
            blocks = torch.stack([as_blocks(matrix) for matrix in matrices])
            if not isinstance(layer, QExperts):
                blocks = blocks[0]
            count = len(matrices) * torch.Size(matrices[0].shape).numel() // len(names)
            for name, rows in self._split(key, blocks):
                yield Entry(name, rows, kind_of(layer.spec.weight), count)

    def trained(self) -> Iterator[Trained]:
        """Yield what the model computes with, one tensor at a time. This encodes nothing."""
        for name, values in self._float_values():
            yield Trained(name, values)
        for key, layer, weight_name in self._quantized_parameters():
            rounded = self._as_matrix(key, layer.rounded(weight_name, torch.float32).cpu())
            for name, values in self._split(key, rounded):
                yield Trained(name, values, _has_tensor_scale(layer))
        for name, values in rotary.factors(self.architecture, self.config).items():
            yield Trained(name, values)

    def _quantized_parameters(self) -> Iterator[tuple[str, QuantizedLayer, str]]:
        """Yield each one's key in the state dict, its layer, and its name in that layer."""
        for name, layer in self._layers.items():
            for weight_name in layer.weight_names():
                yield f"{name}.{weight_name}", layer, weight_name

    def _float_values(self) -> Iterator[tuple[str, Tensor]]:
        for key, tensor in self._floats.items():
            matrix = self._as_matrix(key, tensor.detach().cpu().float())
            for name, values in self._split(key, matrix):
                if name.endswith("norm.weight"):
                    values = values + self.architecture.norm_offset
                yield name, values

    def _as_matrix(self, key: str, values: Tensor) -> Tensor:
        """Return a weight as [out, in]. Only GPT-2's layers have an `nx`, and keep [in, out]."""
        if values.ndim == 2 and hasattr(self.model.get_submodule(_owner(key)), "nx"):
            return values.T
        return values

    def _split(self, key: str, rows: Tensor) -> Iterator[tuple[str, Tensor]]:
        """Divide a parameter's rows among its tensors in the file, and arrange each of those."""
        names = self.names(key)
        parts: tuple[Tensor, ...] = (rows,)
        if len(names) > 1:
            parts = rows.chunk(len(names), -2)
        for name, part in zip(names, parts, strict=True):
            yield name, self._arranged(name, part).contiguous()

    def _arranged(self, name: str, rows: Tensor) -> Tensor:
        """Interleave the halves of each query and key head, if llama.cpp rotates neighbours."""
        if not self.architecture.pairs_neighbours:
            return rows
        if _role(name) == "attn_q":
            heads = self.config.num_attention_heads
        elif _role(name) == "attn_k":
            heads = self.config.num_key_value_heads
        else:
            return rows
        return rows.unflatten(0, (heads, 2, -1)).transpose(1, 2).flatten(0, 2)


def tensors_of(model: "PreTrainedModel") -> Tensors:
    """Return a model's tensors in the first architecture that computes it. Raise if none does."""
    model_type = None
    if hasattr(model, "lm_head"):
        model_type = getattr(model.config.get_text_config(), "model_type", None)
    if model_type not in ARCHITECTURES:
        raise ValueError(
            f"gguf export knows the causal models {', '.join(ARCHITECTURES)}, not "
            f"{model_type or type(model).__name__}; export to 'packed' or 'compressed-tensors'"
        )
    for architecture in ARCHITECTURES[model_type]:
        tensors = Tensors(model, architecture)
        objections = chain(
            architectures.objections(architecture, tensors.config),
            rotary.objections(architecture, tensors.config),
            tensors.objections(),
        )
        objection = next(objections, None)
        if objection is None:
            return tensors
    raise ValueError(f"gguf cannot hold this {model_type}: {objection}")


def scale_name(name: str) -> str:
    """Name the tensor that holds the tensor scale of the weight `name`."""
    return name.removesuffix("weight") + "scale"


def _has_tensor_scale(layer: QuantizedLayer) -> bool:
    return base_name(layer.spec.weight) == "nvfp4"


def _owner(key: str) -> str:
    return key.rpartition(".")[0]


def _role(name: str) -> str:
    """Return the "attn_q" of "blk.0.attn_q.weight"."""
    return name.split(".")[-2]


def _float_entry(name: str, values: Tensor) -> Entry:
    """Store a matrix in 16 bits where that loses nothing.

    A router stays in fp32, since llama.cpp would round its input to the same type.
    """
    if values.ndim > 1 and _ROUTER not in name:
        for dtype, kind in _NARROW_FLOATS.items():
            narrow = values.to(dtype)
            if torch.equal(narrow.float(), values):
                return Entry(name, narrow.view(torch.uint8), kind)
    return Entry(name, values, GgmlType.F32)
