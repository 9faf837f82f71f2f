"""GGUF, for llama.cpp and Ollama."""

import logging
import re
import shlex
import tempfile
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING

import gguf
import torch
from torch import Tensor, nn

from qat.conversion.mixes import MIXES, mix_formats, row_lengths
from qat.exporters.base import Exporter, Tokenizer
from qat.exporters.gguf import architectures, generation, rotary
from qat.exporters.gguf.blocks import LAYOUTS, block_size
from qat.exporters.gguf.ollama import modelfile, modelfile_name
from qat.exporters.gguf.tensors import Tensors
from qat.exporters.gguf.vocabulary import Vocabulary
from qat.exporters.weights import base_name, confirm, rounded_layers
from qat.layers import LayerSpec
from qat.layers.base import QuantizedLayer
from qat.qtypes import QType
from qat.structure.sites import tower_modules

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

logger = logging.getLogger(__name__)

_WEIGHTS = re.compile("|".join([*LAYOUTS, "mxfp4:(rceil|ceil|even)", "nvfp4:4over6"]))
_FILE_TYPES = {"q3_k": "q3_k_s", "q4_k": "q4_k_s", "q5_k": "q5_k_s", "mxfp4": "mxfp4_moe"}


class Gguf(Exporter):
    file_name, vocabulary_bytes = "model.gguf", 36

    def nearest(self, spec: LayerSpec) -> LayerSpec:
        """llama.cpp itself rounds inputs to q8_0, so that is the one input format that it holds."""
        weight = spec.weight
        if weight is not None and not _WEIGHTS.fullmatch(weight.desc):
            base = base_name(weight)
            weight = QType(base if base in LAYOUTS else "q4_0" if weight.bits < 6 else "q8_0")
        return LayerSpec(weight, spec.input if weight and str(spec.input) == "q8_0" else None)

    def obstacle(self, layer: QuantizedLayer) -> str | None:
        size = 1 if layer.spec.weight is None else block_size(layer.spec.weight)
        if not (widths := [width for width in row_lengths(layer) if width % size]):
            return None
        way_out = "a mix such as --plan q4_k_m falls back there" if size > 64 else "exclude it"
        return f"a width of {min(widths)}, which {size} does not divide; {way_out}"

    def check(self, model: "PreTrainedModel", tokenizer: Tokenizer) -> None:
        vocabulary = _vocabulary(_tensors(model).model, tokenizer)
        vocabulary.warn()
        generation.check_ends(model, vocabulary.tokenizer)
        if tower_modules(model):
            logger.warning("A gguf file holds the language model only, without what sees or hears.")

    def float_bytes(self, parameter: Tensor, source: torch.dtype, unchanged: bool) -> int:
        return super().float_bytes(parameter, source, unchanged and parameter.ndim > 1)

    def left_out(self, model: nn.Module) -> set[nn.Module]:
        return tower_modules(model)

    def other_bytes(self, model: "PreTrainedModel", tokenizer: Tokenizer) -> int:
        """Of the file itself, without its card and its Modelfile."""
        tensors = _tensors(model)
        with tempfile.TemporaryDirectory() as folder:
            writer = _described(tensors, path := Path(folder, "header"), tokenizer)
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.close()
            return path.stat().st_size + tensors.most_overhead()

    def write(self, model: "PreTrainedModel", path: Path, tokenizer: Tokenizer) -> tuple[int, int]:
        tensors, size, count = _tensors(model), 0, 0
        writer = _described(tensors, path, tokenizer)
        try:
            for entry in tensors.entries():
                writer.add_tensor(entry.name, entry.data.numpy(), raw_dtype=entry.kind)
                if entry.kind.name.lower() in LAYOUTS:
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
        for entry in _tensors(model).entries():
            found = gguf.dequantize(written[entry.name].data, written[entry.name].tensor_type)
            confirm(entry.name, torch.tensor(found).view(entry.values.shape), entry.values)

    def usage(self, model: nn.Module, name: str) -> dict[str, str]:
        return {
            "llama.cpp": f"llama-cli -m {shlex.quote(f'./{name}')}",
            "Ollama": "ollama create my-model -f Modelfile\nollama run my-model",
        }

    def companions(self, model: nn.Module, path: Path, tokenizer: Tokenizer) -> dict[str, str]:
        return {modelfile_name(path): modelfile(model, path, _text_side(tokenizer))}


def _tensors(model: "PreTrainedModel") -> Tensors:
    """For the first architecture that computes this model."""
    config = model.config.get_text_config() if hasattr(model, "lm_head") else None
    if (kind := getattr(config, "model_type", None)) not in architectures.ARCHITECTURES:
        raise ValueError(
            f"gguf export knows the causal models {', '.join(architectures.ARCHITECTURES)}, not "
            f"{kind or type(model).__name__}; export to 'packed' or 'compressed-tensors'"
        )
    for architecture in architectures.ARCHITECTURES[kind]:
        tensors = Tensors(model, architecture)
        parts = (part.objections(architecture, config) for part in (architectures, rotary))
        objection = next((o for part in (*parts, tensors.objections()) for o in part), None)
        if objection is None:
            return tensors
    raise ValueError(f"gguf cannot hold this {kind}: {objection}")


def _described(tensors: Tensors, path: Path, tokenizer: Tokenizer) -> gguf.GGUFWriter:
    """A writer that has everything but the tensors."""
    model, architecture, config = tensors.model, tensors.architecture, tensors.config
    vocabulary = _vocabulary(model, tokenizer)
    writer = gguf.GGUFWriter(path, architecture.name, use_temp_file=True)
    writer.add_name(
        vocabulary.model_name(Path(model.config.name_or_path).name or config.model_type)
    )
    writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{_file_type(model).upper()}"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    architectures.add_settings(writer, architecture, config)
    rotary.add_settings(writer, architecture, config)
    vocabulary.add_to(writer)
    generation.add_generation(writer, model, vocabulary.tokenizer)
    return writer


def _file_type(model: "PreTrainedModel") -> str:
    """The mix, if it is one of llama.cpp's; or else the format of most layers."""
    used = {name: base_name(layer.spec.weight) for name, layer in rounded_layers(model).items()}
    if not used:
        return "bf16"
    usual = Counter(used.values()).most_common(1)[0][0]
    names = sorted(MIXES, key=lambda name: name != usual)  # fallbacks can make several alike
    return next((n for n in names if mix_formats(n, model) == used), _FILE_TYPES.get(usual, usual))


def _vocabulary(model: "PreTrainedModel", tokenizer: Tokenizer) -> Vocabulary:
    return Vocabulary(_text_side(tokenizer), model.config.get_text_config().vocab_size)


def _text_side(tokenizer: Tokenizer) -> "PreTrainedTokenizerBase":
    if tokenizer is None:
        raise ValueError("a gguf file holds the tokenizer; pass one as `tokenizer`")
    return getattr(tokenizer, "tokenizer", tokenizer)
