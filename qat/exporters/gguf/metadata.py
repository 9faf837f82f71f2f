"""The keys at the head of a GGUF file: its settings, its vocabulary and its sampling defaults."""

import re
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import gguf

from qat.conversion.mixes import MIXES, mix_formats
from qat.exporters import seal
from qat.exporters.base import Tokenizer
from qat.exporters.difference import first_difference
from qat.exporters.gguf import generation
from qat.exporters.gguf.settings import add_settings
from qat.exporters.gguf.tensors import Tensors, tensors_of
from qat.exporters.gguf.vocabulary import PHI3_NAME, vocabulary_of
from qat.exporters.source_card import public_name
from qat.exporters.weights import base_name, rounded_layers, unpacked_shapes

if TYPE_CHECKING:
    from transformers import PreTrainedModel

# Of the keys that begin so, only the architecture and the sampling defaults change the answers.
_DESCRIPTIVE_KEYS = re.compile(r"GGUF\..*|qat\..*|general\.(?!architecture|sampling\.).*")
# The formats that are no file type under their own name.
_FILE_TYPES = {"q3_k": "q3_k_s", "q4_k": "q4_k_s", "q5_k": "q5_k_s", "mxfp4": "mxfp4_moe"}


def writer_for(tensors: Tensors, path: Path, tokenizer: Tokenizer) -> gguf.GGUFWriter:
    """Make a writer that has all the metadata, and no tensors yet."""
    model = tensors.model
    architecture = tensors.architecture
    vocabulary = vocabulary_of(model, tokenizer)
    writer = gguf.GGUFWriter(path, architecture.name)
    writer.add_string("qat.export", seal.UNSEALED)
    writer.add_name(vocabulary.model_name(_model_name(model, architecture.name)))
    writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{_file_type(model).upper()}"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    add_settings(writer, tensors.settings())
    vocabulary.add_to(writer)
    generation.add_generation(writer, model, vocabulary.tokenizer)
    return writer


@contextmanager
def header_file(make_writer: Callable[[Path], gguf.GGUFWriter]) -> Iterator[Path]:
    """Write a temporary file that has a writer's metadata and no tensors."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "header.gguf")
        writer = make_writer(path)
        try:
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
        finally:
            writer.close()
        yield path


def differences(model: "PreTrainedModel", path: Path, tokenizer: Tokenizer) -> Iterator[str]:
    """Compare the file's metadata with what an export of `model` would have."""
    yield from differences_from(partial(writer_for, tensors_of(model), tokenizer=tokenizer), path)


def differences_from(make_writer: Callable[[Path], gguf.GGUFWriter], path: Path) -> Iterator[str]:
    """Compare the file's metadata with a writer's."""
    with header_file(make_writer) as header:
        expected = _read(header)
    difference = first_difference(_read(path), expected)
    if difference is not None:
        yield f"in its metadata, {difference}"


def _read(path: Path) -> dict[str, Any]:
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
    """Name the model's mix, if it is one of llama.cpp's, or else the format of most layers."""
    formats = {name: base_name(layer.spec.weight) for name, layer in rounded_layers(model).items()}
    if not formats:
        return "bf16"
    usual, _ = Counter(formats.values()).most_common(1)[0]
    # Fallbacks can make several mixes alike, so the one that is named for the format goes first.
    with unpacked_shapes(model):
        for mix in sorted(MIXES, key=lambda mix: mix != usual):
            if mix_formats(mix, model) == formats:
                return mix
    return _FILE_TYPES.get(usual, usual)
