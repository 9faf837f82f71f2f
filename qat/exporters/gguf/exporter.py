"""GGUF, for llama.cpp and Ollama."""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import gguf
import torch
from gguf import GGMLQuantizationType as Kind
from torch import Tensor, nn

from qat.exporters.base import Exporter, Tokenizer
from qat.exporters.gguf.vocabulary import add_vocabulary, tokenizer_kind
from qat.exporters.weights import base_name, codes_of, confirm, float_state, rounded_layers
from qat.layers import LayerSpec
from qat.layers.base import QuantizedLayer
from qat.qtypes import PackedTensor, QType
from qat.structure.accessors import blocks
from qat.structure.families import roles

if TYPE_CHECKING:
    from transformers import PreTrainedModel


_ARCHITECTURES = {"llama": "llama", "mistral": "llama", "qwen2": "qwen2", "qwen3": "qwen3"}
_KINDS = {"q4_0": Kind.Q4_0, "q8_0": Kind.Q8_0, "mxfp4": Kind.MXFP4, "nvfp4": Kind.NVFP4}
_FILE_TYPES = {"q4_0": "Q4_0", "q8_0": "Q8_0", "mxfp4": "MXFP4_MOE", "nvfp4": "NVFP4"}
_WEIGHTS = re.compile(r"q4_0|q8_0|mxfp4(:(rceil|ceil|even))?|nvfp4(:4over6)?")


class _Entry(NamedTuple):
    name: str
    data: Tensor  # bytes, or fp32
    kind: Kind
    values: Tensor  # what `data` must decode to


class Gguf(Exporter):
    file_name, vocabulary_bytes = "model.gguf", 36

    def nearest(self, spec: LayerSpec) -> LayerSpec:
        """llama.cpp itself rounds inputs to q8_0, so that is the one input format that it holds."""
        weight = spec.weight
        if weight is not None and not _WEIGHTS.fullmatch(weight.desc):
            base = base_name(weight)
            weight = QType(base if base in _KINDS else "q4_0" if weight.bits < 6 else "q8_0")
        return LayerSpec(weight, spec.input if weight and str(spec.input) == "q8_0" else None)

    def obstacle(self, layer: QuantizedLayer) -> str | None:
        if layer.spec.weight is None:
            return None
        size = gguf.GGML_QUANT_SIZES[_KINDS[base_name(layer.spec.weight)]][0]
        width = getattr(layer, "in_features", None) or getattr(layer, "embedding_dim", 0)
        return (
            f"a width of {width}, which {size} does not divide; exclude it"
            if width % size
            else None
        )

    def check(self, model: "PreTrainedModel", tokenizer: Tokenizer) -> None:
        kind = getattr(getattr(model, "config", None), "model_type", type(model).__name__)
        if kind not in _ARCHITECTURES or not hasattr(model, "lm_head"):
            raise ValueError(
                f"gguf export knows the causal models {', '.join(_ARCHITECTURES)}, not {kind}; "
                "export to 'packed' or 'compressed-tensors'"
            )
        config = model.config
        rope = config.rope_parameters.get("rope_type", "default")
        if rope != "default" and (
            rope not in ("llama3", "linear") or _ARCHITECTURES[kind] != "llama"
        ):
            raise ValueError(f"gguf export cannot write rotary embeddings of type {rope!r}")
        if config.hidden_act != "silu":
            raise ValueError(f"llama.cpp runs {kind} with SiLU, not {config.hidden_act}")
        for name, layer in rounded_layers(model).items():
            if name not in roles(model) and base_name(layer.spec.weight) == "nvfp4":
                raise ValueError(f"gguf cannot hold {name}: it has no tensor scale there; use q8_0")
        if tokenizer is None:
            raise ValueError("a gguf file holds the tokenizer; pass one as `tokenizer`")
        tokenizer_kind(tokenizer)

    def write(self, model: "PreTrainedModel", path: Path, tokenizer: Tokenizer) -> tuple[int, int]:
        config, layers = model.config, rounded_layers(model)
        head_dim = blocks(model)[0].hidden_heads().head_dim
        writer = gguf.GGUFWriter(path, _ARCHITECTURES[config.model_type], use_temp_file=True)
        try:
            writer.add_name(Path(config.name_or_path).name or config.model_type)
            # llama.cpp gives these families no sliding window, which is the same up to its size.
            window = getattr(config, "sliding_window", None) or config.max_position_embeddings
            writer.add_context_length(min(window, config.max_position_embeddings))
            writer.add_block_count(config.num_hidden_layers)
            writer.add_embedding_length(config.hidden_size)
            writer.add_feed_forward_length(config.intermediate_size)
            writer.add_head_count(config.num_attention_heads)
            writer.add_head_count_kv(config.num_key_value_heads)
            writer.add_key_length(head_dim)
            writer.add_value_length(head_dim)
            writer.add_rope_dimension_count(head_dim)
            writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
            writer.add_layer_norm_rms_eps(config.rms_norm_eps)
            writer.add_vocab_size(config.vocab_size)
            used = [base_name(layer.spec.weight) for layer in layers.values()]
            usual = _FILE_TYPES[max(sorted(set(used)), key=used.count)] if used else "BF16"
            writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{usual}"])
            writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
            add_vocabulary(writer, tokenizer, config.vocab_size)

            size = count = 0
            for entry in _entries(model):
                writer.add_tensor(entry.name, entry.data.numpy(), raw_dtype=entry.kind)
                if entry.kind in _KINDS.values():
                    size, count = size + entry.data.nbytes, count + entry.values.numel()
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_tensors_to_file()
        finally:
            writer.close()
        return size, count

    def verify(self, model: nn.Module, path: Path) -> None:
        """Decodes each tensor with the library's own code."""
        written = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}
        for entry in _entries(model):
            found = gguf.dequantize(written[entry.name].data, written[entry.name].tensor_type)
            confirm(entry.name, torch.tensor(found).view(entry.values.shape), entry.values)


def _entries(model: "PreTrainedModel") -> Iterator[_Entry]:
    config, layers = model.config, rounded_layers(model)
    architecture = _ARCHITECTURES[config.model_type]
    code = next(k for k, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(code, config.num_hidden_layers)
    heads = {"attention_q": config.num_attention_heads, "attention_k": config.num_key_value_heads}
    role_of = roles(model) if architecture == "llama" else {}

    def arranged(layer: str, rows: Tensor) -> Tensor:
        """llama.cpp's Llama rotates neighbouring channels, where transformers pairs two halves."""
        rows = rows.detach().cpu()
        if (count := heads.get(role_of.get(layer, ""))) is not None:
            rows = rows.unflatten(0, (count, 2, -1)).transpose(1, 2).flatten(0, 2)
        return rows.contiguous()

    def named(key: str) -> str:
        if (name := names.get_name(key, try_suffixes=(".weight", ".bias"))) is None:
            raise ValueError(f"llama.cpp has no place for {key}")
        return str(name)

    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    formats = [getattr(getattr(side, "spec", None), "weight", None) for side in (embedding, head)]
    left_out = "lm_head" if embedding.weight is head.weight and formats[0] == formats[1] else None
    for key, tensor in float_state(model).items():
        if key != f"{left_out}.weight":
            yield _float_entry(named(key), arranged(key.rpartition(".")[0], tensor).float())
    for name, layer in layers.items():
        if name == left_out:
            continue
        (packed,), values = layer.pack("weight"), layer.rounded("weight", torch.float32)
        if "gain" in packed.parts:  # llama.cpp applies the tensor scale to the product
            confirm(name, packed.unpack().cpu(), values.to(packed.dtype))
            gain = packed.parts["gain"]
            yield _float_entry(named(f"{name}.weight")[:-6] + "scale", gain.cpu().reciprocal())
            parts = packed.parts | {"gain": torch.ones_like(gain)}
            values = replace(packed, parts=parts, dtype=torch.float32).unpack()
        data, kind = arranged(name, _blocks(packed)), _KINDS[base_name(packed.qtype)]
        yield _Entry(named(f"{name}.weight"), data, kind, arranged(name, values))

    if config.rope_parameters.get("rope_type", "default") != "default":
        actual = model.base_model.rotary_emb.inv_freq.float().cpu()
        plain = config.rope_parameters["rope_theta"] ** -(torch.arange(len(actual)) / len(actual))
        yield _float_entry("rope_freqs.weight", plain / actual)


def _float_entry(name: str, values: Tensor) -> _Entry:
    if values.ndim > 1 and torch.equal(values.bfloat16().float(), values):
        return _Entry(name, values.bfloat16().view(torch.uint8), Kind.BF16, values)
    return _Entry(name, values, Kind.F32, values)


def _blocks(packed: PackedTensor) -> Tensor:
    """Each row as ggml's blocks: the scale, then the codes."""
    rows, base = packed.shape[0], base_name(packed.qtype)
    codes = codes_of(packed).view(rows, -1, packed.qtype.format.block[1])
    scales = packed.parts["scales"].cpu().view(torch.uint8).view(*codes.shape[:2], -1)
    if base == "q8_0":
        codes = (codes.int() - 127).to(torch.int8).view(torch.uint8)
    else:  # a byte holds one code from each half of the block
        low, high = codes.chunk(2, -1)
        codes = low | high << 4
    if base == "nvfp4":  # four blocks go together
        scales, codes = scales.view(rows, -1, 4), codes.view(rows, -1, 32)
    return torch.cat((scales, codes), -1).flatten(1)
