"""GGUF, for llama.cpp and Ollama."""

import re
import shlex
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import gguf
import torch
from torch import Tensor, nn

from qat.conversion.mixes import MIXES, mix_formats, row_lengths
from qat.exporters import seal
from qat.exporters.base import Companion, Exporter, Tokenizer
from qat.exporters.difference import first_difference
from qat.exporters.gguf import architectures, generation, ollama, rotary
from qat.exporters.gguf.blocks import LAYOUTS, block_size
from qat.exporters.gguf.reading import check_values, code_differences
from qat.exporters.gguf.tensors import Tensors
from qat.exporters.gguf.vocabulary import PHI3_NAME, Vocabulary
from qat.exporters.source_card import public_name
from qat.exporters.weights import base_name, rounded_layers, unpacked_shapes
from qat.layers import LayerSpec
from qat.layers.base import QuantizedLayer
from qat.qtypes import QType
from qat.storage.saved import origin_of
from qat.structure.sites import tower_modules

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

_WEIGHTS = re.compile("|".join([*LAYOUTS, "mxfp4:(rceil|ceil|even)", "nvfp4:4over6"]))
# Of the keys that begin so, only the architecture and the sampling defaults change the answers.
_DESCRIPTIVE_KEYS = re.compile(r"GGUF\..*|qat\..*|general\.(?!architecture|sampling\.).*")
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
        generation.keyed_end_tokens(model, vocabulary.tokenizer)

    def limits(self, model: "PreTrainedModel", tokenizer: Tokenizer) -> list[str]:
        limits = list(_vocabulary(model, tokenizer).limits())
        if tower_modules(model):
            limits.append("A gguf file holds the language model only, without what sees or hears.")
        unused = origin_of(model).unused
        if unused:
            limits.append(
                f"gguf has no place for {len(unused)} tensors that the model does not use, such as "
                f"{min(unused)}."
            )
        if ollama.lacks_template(_text_side(tokenizer)):
            limits.append(
                "The chat template has no form in Ollama's language, so the Modelfile has none. "
                "Chat with llama.cpp, which runs the template itself."
            )
        return limits

    def float_bytes(self, parameter: Tensor, source: torch.dtype, unchanged: bool) -> int:
        return super().float_bytes(parameter, source, unchanged and parameter.ndim > 1)

    def left_out(self, model: nn.Module) -> set[nn.Module]:
        return tower_modules(model)

    def other_bytes(self, model: "PreTrainedModel", tokenizer: Tokenizer) -> int:
        """Of the file itself, without its card and its Modelfile."""
        tensors = _tensors(model)
        with tempfile.TemporaryDirectory() as folder:
            header = _write_header(tensors, Path(folder), tokenizer)
            return header.stat().st_size + tensors.most_overhead()

    def write(self, model: "PreTrainedModel", path: Path, tokenizer: Tokenizer) -> tuple[int, int]:
        tensors, size, count = _tensors(model), 0, 0
        writer = _described(tensors, path, tokenizer)
        # The library would spool the tensors in the system's folder, which may be small or in RAM.
        writer.temp_file = tempfile.TemporaryFile(dir=path.parent)  # type: ignore[assignment]  # noqa: SIM115
        try:
            for entry in tensors.encoded():
                writer.add_tensor(entry.name, entry.data.numpy(), raw_dtype=entry.kind)
                size += entry.quantized_bytes
                count += entry.quantized_weights
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_tensors_to_file()
        finally:
            writer.close()
            writer.temp_file.close()  # type: ignore[union-attr]
        return size, count

    def verify(self, model: nn.Module, path: Path) -> None:
        check_values(_tensors(model), path)

    def code_differences(self, model: "PreTrainedModel", path: Path) -> Iterator[str]:
        """Compare the file's codes and scales, byte for byte, with those of a new export."""
        return code_differences(_tensors(model), path)

    def metadata_differences(
        self, model: "PreTrainedModel", path: Path, tokenizer: Tokenizer
    ) -> Iterator[str]:
        """Compare the settings, the vocabulary, the chat templates, the ends and the sampling."""
        with tempfile.TemporaryDirectory() as folder:
            expected = _metadata(_write_header(_tensors(model), Path(folder), tokenizer))
        difference = first_difference(_metadata(path), expected)
        if difference is not None:
            yield f"in its metadata, {difference}"

    def usage(self, model: nn.Module, name: str) -> dict[str, str]:
        return {"llama.cpp": f"llama-cli -m {shlex.quote(f'./{name}')}"}

    def companions(self, model: nn.Module, path: Path, tokenizer: Tokenizer) -> list[Companion]:
        tokenizer = _text_side(tokenizer)
        name = ollama.modelfile_name(model, path, tokenizer)
        usage = {}
        if not ollama.lacks_template(tokenizer):
            usage["Ollama"] = f"ollama create my-model -f {shlex.quote(name)}\nollama run my-model"
        return [Companion(name, ollama.modelfile(model, path, tokenizer), usage)]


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
    writer.add_string("qat.export", seal.UNSEALED)
    writer.add_name(vocabulary.model_name(_model_name(model, architecture.name)))
    writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{_file_type(model).upper()}"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    architectures.add_settings(writer, architecture, config)
    rotary.add_settings(writer, architecture, config)
    vocabulary.add_to(writer)
    generation.add_generation(writer, model, vocabulary.tokenizer)
    return writer


def _write_header(tensors: Tensors, folder: Path, tokenizer: Tokenizer) -> Path:
    """Write a file that has the metadata and no tensors."""
    path = folder / "header.gguf"
    writer = _described(tensors, path, tokenizer)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
    finally:
        writer.close()
    return path


def _metadata(path: Path) -> dict[str, Any]:
    """Read the metadata that decides what the model answers."""
    fields = gguf.GGUFReader(path).fields
    metadata = {
        key: field.contents()
        for key, field in fields.items()
        if not _DESCRIPTIVE_KEYS.fullmatch(key)
    }
    name = ""
    if "general.name" in fields:
        name = fields["general.name"].contents()
    # llama.cpp tokenizes differently under that name.
    return metadata | {"general.name names Phi-3": PHI3_NAME.search(name) is not None}


def _model_name(model: "PreTrainedModel", architecture: str) -> str:
    """Return the source's name on the hub. The name of a local folder is nobody's business."""
    name, on_hub = public_name(model.config.name_or_path)
    if on_hub:
        return name.rpartition("/")[2]
    return architecture


def _file_type(model: "PreTrainedModel") -> str:
    """The mix, if it is one of llama.cpp's; or else the format of most layers."""
    used = {name: base_name(layer.spec.weight) for name, layer in rounded_layers(model).items()}
    if not used:
        return "bf16"
    usual = Counter(used.values()).most_common(1)[0][0]
    names = sorted(MIXES, key=lambda name: name != usual)  # fallbacks can make several alike
    with unpacked_shapes(model):
        for name in names:
            if mix_formats(name, model) == used:
                return name
    return _FILE_TYPES.get(usual, usual)


def _vocabulary(model: "PreTrainedModel", tokenizer: Tokenizer) -> Vocabulary:
    return Vocabulary(_text_side(tokenizer), model.config.get_text_config().vocab_size)


def _text_side(tokenizer: Tokenizer) -> "PreTrainedTokenizerBase":
    if tokenizer is None:
        raise ValueError("a gguf file holds the tokenizer; pass one as `tokenizer`")
    return getattr(tokenizer, "tokenizer", tokenizer)
