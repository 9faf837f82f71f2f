"""The exporter of GGUF files: what llama.cpp can hold, and writing the file."""

import re
import shlex
from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from qat.conversion.mixes import column_runs, row_lengths
from qat.exporters.base import Companion, Exporter, Tokenizer
from qat.exporters.gguf import generation, metadata, ollama, projector, rotary
from qat.exporters.gguf.blocks import LAYOUTS, block_size
from qat.exporters.gguf.reading import check_values
from qat.exporters.gguf.tensors import tensors_of
from qat.exporters.gguf.vocabulary import text_tokenizer, vocabulary_of
from qat.exporters.problems import Problem, layer_problems
from qat.exporters.weights import base_name, weight_format
from qat.layers import LayerSpec
from qat.layers.base import QuantizedLayer
from qat.qtypes import QType
from qat.structure.sites import tower_modules

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

_WEIGHTS = re.compile("|".join([*LAYOUTS, "mxfp4:(rceil|ceil|even)", "nvfp4:4over6"]))


class Gguf(Exporter):
    """Writes a file of the weights and the tokenizer, and beside it a Modelfile and any mmproj."""

    file_name = "model.gguf"
    vocabulary_bytes = 36
    weight_formats = ("q4_k", "iq4_nl")

    def problems(self, model: "PreTrainedModel", tokenizer: Tokenizer) -> list[Problem]:
        problems = layer_problems(model, _nearest, _obstacle) or _order_problems(model)
        if problems:
            return problems
        try:  # Each part of the file refuses what it cannot describe.
            tensors_of(model)
            vocabulary = vocabulary_of(model, tokenizer)
            generation.keyed_end_tokens(model, vocabulary.tokenizer)
        except ValueError as error:
            return [Problem(str(error))]
        return []

    def write(self, model: "PreTrainedModel", path: Path, tokenizer: Tokenizer) -> tuple[int, int]:
        tensors = tensors_of(model)
        return tensors.write(metadata.writer_for(tensors, path, tokenizer), path.parent)

    def verify(self, model: "PreTrainedModel", path: Path) -> None:
        check_values(tensors_of(model), path)

    def default_weights(self, model: nn.Module) -> str:
        descriptor = super().default_weights(model)
        size = block_size(QType(descriptor))
        if any(run % size for run in column_runs(model).values()):
            return "iq4_nl"
        return descriptor

    def usage(self, model: "PreTrainedModel", name: str) -> dict[str, str]:
        command = f"llama-cli -m {shlex.quote(f'./{name}')}"
        usage = {"llama.cpp": command}
        if tensors_of(model).has_prediction_head():
            usage["llama.cpp, drafting with the prediction head"] = (
                f"{command} --spec-type draft-mtp"
            )
        return usage

    def limits(self, model: "PreTrainedModel", tokenizer: Tokenizer) -> list[str]:
        tensors = tensors_of(model)
        limits = list(vocabulary_of(model, tokenizer).limits())
        limits += rotary.limits(tensors.architecture, tensors.config)
        if tower_modules(model):
            limits += _tower_limits(model, tokenizer)
        unused = tensors.without_a_place()
        if unused:
            limits.append(
                f"gguf has no place for {len(unused)} tensors that the model does not use, such as "
                f"{min(unused)}."
            )
        if ollama.needs_new_ollama(model, text_tokenizer(tokenizer)):
            limits.append(
                "Ollama must be 0.30 or later. An older one may load this model and answer wrongly."
            )
        return limits

    def companions(
        self, model: "PreTrainedModel", path: Path, tokenizer: Tokenizer
    ) -> list[Companion]:
        companions = [_modelfile(model, path, text_tokenizer(tokenizer))]
        tower = projector.tower_of(model, tokenizer)
        if tower is not None:
            name = projector.projector_name(path)
            files = shlex.join(["-m", f"./{path.name}", "--mmproj", f"./{name}"])
            usage = {"llama.cpp, with images": f"llama-server {files}"}
            companions.insert(0, Companion(name, tower.write_file, usage))
        return companions

    def float_bytes(self, parameter: Tensor, source: torch.dtype, unchanged: bool) -> int:
        is_narrow = unchanged and parameter.ndim > 1  # llama.cpp takes vectors in fp32 only.
        return super().float_bytes(parameter, source, is_narrow)

    def left_out(self, model: nn.Module) -> set[nn.Module]:
        return tower_modules(model)

    def other_bytes(self, model: "PreTrainedModel", tokenizer: Tokenizer) -> int:
        """Bound the overhead of the file itself, without its card and its Modelfile."""
        tensors = tensors_of(model)
        make_writer = partial(metadata.writer_for, tensors, tokenizer=tokenizer)
        with metadata.header_file(make_writer) as header:
            return header.stat().st_size + tensors.most_overhead()


def _modelfile(
    model: "PreTrainedModel", path: Path, tokenizer: "PreTrainedTokenizerBase"
) -> Companion:
    name = ollama.modelfile_name(model, path, tokenizer)
    usage = {"Ollama": f"ollama create my-model -f {shlex.quote(name)}\nollama run my-model"}
    return Companion(name, ollama.modelfile(model, path, tokenizer), usage)


def _tower_limits(model: "PreTrainedModel", tokenizer: Tokenizer) -> list[str]:
    """Say where the mmproj file is not exact, or why there is none."""
    try:
        return list(projector.ProjectorTensors(model, tokenizer).limits())
    except ValueError as error:
        return [f"gguf holds the language model only, without what sees or hears, since {error}."]


def _nearest(spec: LayerSpec) -> LayerSpec:
    """Return the closest spec that llama.cpp computes."""
    if spec.weight is None:
        return LayerSpec()
    weight = _nearest_weight(spec.weight)
    if str(spec.input) == "q8_0":  # llama.cpp itself rounds inputs to this format.
        return LayerSpec(weight, spec.input)
    return LayerSpec(weight)


def _nearest_weight(weight: QType) -> QType:
    if _WEIGHTS.fullmatch(weight.desc):
        return weight
    if base_name(weight) in LAYOUTS:
        return QType(base_name(weight))
    return QType("q4_0" if weight.bits < 6 else "q8_0")


def _obstacle(layer: QuantizedLayer) -> str | None:
    """Say why a layer's rows do not divide into the blocks of its format."""
    if layer.spec.weight is None:
        return None
    size = block_size(layer.spec.weight)
    odd_widths = [width for width in row_lengths(layer) if width % size]
    if not odd_widths:
        return None
    way_out = "exclude it"
    if size > 64:
        way_out = "take iq4_nl, or a mix such as --plan q4_k_m, which falls back there"
    return f"a width of {min(odd_widths)}, which {size} does not divide; {way_out}"


def _order_problems(model: nn.Module) -> list[Problem]:
    """Find the layers whose columns llama.cpp wants in an order that would cut their blocks."""
    names = defaultdict(list)
    for name, run in column_runs(model).items():
        qtype = weight_format(model.get_submodule(name))
        if qtype is not None and run % block_size(qtype):
            reason = (
                f"{qtype}, whose blocks of {block_size(qtype)} would be cut, since llama.cpp "
                f"reorders its heads of {run} columns; a mix such as --plan q4_k_m falls back there"
            )
            names[reason].append(name)
    return [Problem(reason, tuple(layers)) for reason, layers in names.items()]
