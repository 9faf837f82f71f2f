"""Finding the exports at a path, and the model and the tokenizer that each was made from."""

from contextlib import suppress
from pathlib import Path

import torch
from torch import nn

from qat.config.command_settings import VerifySettings
from qat.exporters import EXPORTERS, unrecorded
from qat.exporters.base import Tokenizer
from qat.exporters.exporting import exporter_for
from qat.exporters.model_notes import remembered_model
from qat.exporters.problems import Problem
from qat.exporters.record import files_in, has_tokenizer, read_record
from qat.storage.known_files import TOKENIZER
from qat.storage.processors import load_processor
from qat.storage.saved import RUN_SUBFOLDER, is_saved, model_folder
from qat.utils.files import PathLike


def find_exports(path: Path) -> dict[Path, list[str]]:
    """Find an export, or those in a run's folder, each with the targets that it may be for."""
    if not path.exists():
        raise ValueError(f"there is no {path}")
    targets = _possible_targets(path)
    if targets:
        return {path: targets}
    exports = {}
    if is_saved(path):
        for inner in sorted(path.iterdir()):
            targets = _possible_targets(inner)
            if targets:
                exports[inner] = targets
            elif inner.name in EXPORTERS.names:  # It is the run's, but damaged beyond recognition.
                exports[inner] = [inner.name]
    if not exports:
        raise ValueError(f"{path} is no export, nor a run's folder with one; see qat export")
    return exports


@torch.no_grad()
def likeliest_target(export: Path, targets: list[str], model: nn.Module) -> str:
    """Tell two targets of one layout apart, by which of them holds the model and reads back."""
    if len(targets) == 1:
        return targets[0]
    possible = [target for target in targets if not unheld_layers(target, model)] or targets
    for target in possible[:-1]:
        with suppress(Exception):  # Each library raises its own errors for a damaged file.
            exporter_for(target).verify(model, export)
            return target
    return possible[-1]


def unheld_layers(target: str, model: nn.Module) -> list[Problem]:
    """Return the problems that a target has with the model's layers."""
    return [problem for problem in exporter_for(target).problems(model, None) if problem.layers]


def find_trained_model(export: Path, named: str | None, flag: str = "--model") -> Path:
    """Return the folder of the model that an export was made from. `flag` gives `named`."""
    candidates: list[PathLike]
    if named is not None:
        candidates = [named]
    else:
        beside = export.resolve().with_name(RUN_SUBFOLDER)
        guesses = [remembered_model(export), unrecorded.carded_model(export), beside]
        candidates = [guess for guess in guesses if guess is not None and is_saved(guess)]
    for candidate in filter(None, candidates):
        folder = model_folder(candidate).resolve()
        if folder != export.resolve():  # A packed export cannot vouch for itself.
            return folder
    raise ValueError(f"name the model that {export} was made from with {flag}")


def recorded_target(path: Path) -> str | None:
    """Name the target of a GGUF file, or of a folder that records one.

    Another tool's checkpoint has no record, even in the same layout.
    """
    if path.is_file():
        return next(iter(_possible_targets(path)), None)
    record = read_record(path)
    if record is None:
        return None
    return record.target


def open_tokenizer(trained: Path, export: Path, settings: VerifySettings) -> Tokenizer:
    """Open the tokenizer to compare the export's with. It is None only if neither has one."""
    if settings.tokenizer is not None:
        place = settings.tokenizer
    elif has_tokenizer(files_in(trained)):
        place = str(trained)
    elif _has_intact_tokenizer(export):  # It was given to the export alone.
        place = str(export)
    elif export.is_file() or has_tokenizer(files_in(export)) or settings.text:
        raise ValueError(
            f"{trained} has no tokenizer to compare that of {export} with; name it with --tokenizer"
        )
    else:
        return None
    return load_processor(place, "AutoTokenizer", settings.trust_remote_code)


def _possible_targets(path: Path) -> list[str]:
    """Name the targets that `path` may have been written for. There are none if it is no export."""
    if path.is_file():
        with path.open("rb") as file:
            if file.read(4) == b"GGUF" or path.suffix == ".gguf":
                return ["gguf"]
        return []
    record = read_record(path)
    if record is not None:
        return [record.target]
    if unrecorded.has_packed_manifest(path):
        return ["packed"]
    if unrecorded.quant_method(path) == "compressed-tensors":
        return ["compressed-tensors", "vllm"]
    return []


def _has_intact_tokenizer(export: Path) -> bool:
    """Tell whether the export has a tokenizer that its record shows to be unchanged."""
    record = read_record(export)
    if record is None or not has_tokenizer(record.files):
        return False
    names = filter(TOKENIZER.fullmatch, {*record.files, *files_in(export)})
    return all(record.is_intact(export, name) for name in names)
