"""Comparing an export's files with the trained model: all that decides what it answers.

A runtime's KL cannot do this. Quantized inputs hide small faults from it, and a short text meets
few of the tokens and none of the templates.
"""

import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from qat.exporters import comparison
from qat.exporters.base import Tokenizer
from qat.exporters.drafts import write_draft
from qat.exporters.exporting import exporter_for
from qat.exporters.record import read_record
from qat.storage.processors import load_processor
from qat.storage.side_files import write_side_files
from qat.utils.scratch import scratch_near
from qat.utils.staging import workspace
from qat.verification.finding import unheld_layers

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase


@dataclass
class Findings:
    """The first difference in each part of an export."""

    weights: list[str] = field(default_factory=list)
    settings: list[str] = field(default_factory=list)
    absent: list[str] = field(default_factory=list)
    """The parts that were not there to compare, and that an export can do without."""


@torch.no_grad()
def inspect(
    path: Path, target: str, model: "PreTrainedModel", tokenizer: Tokenizer, trust_remote_code: bool
) -> Findings:
    """Compare the export at `path` with `model` and its `tokenizer`."""
    path = path.resolve()
    findings = Findings(weights=weight_differences(path, target, model))
    if target == "gguf":
        assert tokenizer is not None
        _inspect_gguf(path, model, tokenizer, findings)
        return findings
    if tokenizer is None:
        if model.main_input_name == "input_ids":
            findings.absent.append("tokenizer")
    else:
        findings.settings += _first(_tokenizer_differences(path, tokenizer, trust_remote_code))
    _inspect_folder(path, target, model, tokenizer, findings)
    return findings


def weight_differences(path: Path, target: str, model: "PreTrainedModel") -> list[str]:
    """Return the first difference between an export's decoded weights and those of `model`."""
    return _first(_decoding_differences(path, target, model))


def _inspect_gguf(
    path: Path, model: "PreTrainedModel", tokenizer: "PreTrainedTokenizerBase", findings: Findings
) -> None:
    """Compare a GGUF file's codes, its metadata, and the Modelfile and mmproj beside it."""
    from qat.exporters.gguf import metadata, ollama, projector, reading

    if not findings.weights:
        findings.weights = _first(reading.code_differences(model, path))
    findings.settings += _first(metadata.differences(model, path, tokenizer))
    modelfile = ollama.modelfile_of(path)
    if modelfile is None:
        findings.absent.append("Modelfile")
    else:
        findings.settings += _first(ollama.modelfile_differences(modelfile, model, path, tokenizer))
    tower = projector.tower_of(model, tokenizer)
    if tower is None:
        return
    mmproj = projector.projector_of(path)
    if mmproj is None:
        findings.absent.append("mmproj")
    else:
        findings.weights += _first(tower.differences(mmproj))


def _inspect_folder(
    path: Path, target: str, model: "PreTrainedModel", tokenizer: Tokenizer, findings: Findings
) -> None:
    """Export the model once more, so that nothing that an export holds is left uncompared."""
    problems = unheld_layers(target, model)
    if problems:
        findings.weights.append(f"{target} cannot hold the trained model's {problems[0].reason}")
        findings.settings.append("its settings are not those of the trained model")
        return
    with _second_export(path, target, model, tokenizer) as fresh:
        if not findings.weights and target == "onnx":
            findings.weights = _first(_graph_differences(path))
        elif not findings.weights:
            findings.weights = _first(comparison.tensor_differences(path, fresh))
        findings.settings += _first(comparison.config_differences(path, fresh, model))
        findings.settings += _first(comparison.generation_differences(path, fresh, model))
        findings.settings += _first(comparison.side_file_differences(path, fresh))


@contextmanager
def _second_export(
    path: Path, target: str, model: "PreTrainedModel", tokenizer: Tokenizer
) -> Iterator[Path]:
    """Write a temporary export, beside `path` if that is allowed."""
    with ExitStack() as stack:
        if os.access(path.parent, os.W_OK):  # The system's own folder may be small, or in RAM.
            scratch = stack.enter_context(workspace(path))
        else:
            scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        stack.enter_context(scratch_near(scratch))
        fresh = scratch / path.name
        if target == "onnx":  # Each version of torch traces another graph, so none is compared.
            write_side_files(model, tokenizer, fresh)
        else:
            write_draft(model, exporter_for(target), fresh, tokenizer, source=None)
        yield fresh


def _graph_differences(path: Path) -> Iterator[str]:
    """Name the ONNX graphs that are no longer as they were written."""
    record = read_record(path)
    assert record is not None
    for name in record.files:
        if name.endswith(".onnx") and not record.is_intact(path, name):
            yield f"{name} has changed since it was exported"


def _decoding_differences(path: Path, target: str, model: "PreTrainedModel") -> Iterator[str]:
    """Decode the weights with the format's own library."""
    try:
        exporter_for(target).verify(model, path)
    except KeyError as error:
        yield f"the file lacks {error}"


def _tokenizer_differences(
    path: Path, tokenizer: "PreTrainedTokenizerBase", trust_remote_code: bool
) -> Iterator[str]:
    exported = load_processor(str(path), "AutoTokenizer", trust_remote_code)
    yield from comparison.tokenizer_differences(exported, tokenizer)


def _first(differences: Iterable[str]) -> list[str]:
    """Return the first difference, if there is one. A part that cannot be read differs."""
    try:
        for difference in differences:
            return [difference]
    except MemoryError:
        raise
    except Exception as error:  # Each library raises its own errors for a damaged file.
        return [str(error).strip().partition("\n")[0] or type(error).__name__]
    return []
