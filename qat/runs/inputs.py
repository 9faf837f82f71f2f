"""Records the digests of a run's inputs, and refuses to go on once any of them has changed."""

import hashlib
import tempfile
import zlib
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from torch import nn

from qat.config.base import flag_of
from qat.config.settings import TrainSettings
from qat.config.source import SourceModel
from qat.data.media import SUFFIXES
from qat.data.sources import Source
from qat.data.splits import Splits, digest_of
from qat.runs.folder import RunFolder
from qat.runs.record import ContentDigests, RecordedInput
from qat.storage.pretrained import Pretrained
from qat.storage.processors import load_processor
from qat.storage.saved import WEIGHTS
from qat.tasks import TASKS
from qat.utils.checksums import matches
from qat.utils.tensors import fingerprint

INPUTS = {
    "chat_template": "chat template",
    "plan": "plan",
    "sparsity": "sparsity file",
    "ranking": "ranking file",
    "eval_data": "evaluation data",
    "data": "data",
    "tokenizer": "tokenizer",
    "model": "model",
    "teacher": "teacher",
    "continue_from": "earlier run",
}
"""Every setting that names something to read, and what messages call it."""

# The input from which each of the `ContentDigests` is read.
_READ_FROM = {
    "model": "model",
    "teacher": "teacher",
    "eval_tokens": "eval_data",
    "data": "data",
    "tokens": "data",
}
_MEDIA_SUFFIXES = {suffix for suffixes in SUFFIXES.values() for suffix in suffixes}
_ADVICE = "put it back as it was, or start a new run in another --output"


def describe_inputs(
    settings: TrainSettings, source: SourceModel, folder: RunFolder
) -> dict[str, RecordedInput]:
    """Return the digest of each input, with its hub commit or its path from the run's folder."""
    commits = {"model": source.pretrained.commit}
    if source.other_teacher is not None:
        commits["teacher"] = source.other_teacher.commit
    recorded = folder.inputs()  # Those of a resumed run have just been checked.
    inputs = {}
    for name in INPUTS:
        if name in recorded:
            digest: str | None = recorded[name]["digest"]
        else:
            digest = _digest(name, settings, commits.get(name))
        if digest is not None:
            path = folder.path_to(getattr(settings, name))
            inputs[name] = RecordedInput(digest=digest, commit=commits.get(name), path=path)
    return inputs


def check_inputs(
    settings: TrainSettings, folder: RunFolder, names: Collection[str] = tuple(INPUTS)
) -> None:
    """Refuse to go on from a run if any of these inputs has changed or gone."""
    for name, recorded in folder.inputs().items():
        if name not in names:
            continue
        try:
            digest = _digest(name, settings, recorded["commit"])
        except ValueError as error:
            raise ValueError(
                f"the run in {folder.path} needs its {INPUTS[name]}: {error}; if it has "
                f"moved, give its new place as {flag_of(name)}"
            ) from error
        if digest != recorded["digest"]:
            raise _changed_error(name, settings, folder)


def check_remaining_inputs(settings: TrainSettings, folder: RunFolder) -> None:
    """Refuse to take a finished run for the result of inputs that have changed since.

    Such a run needs none of them any more, so those that have gone are no fault.
    """
    for name, recorded in folder.inputs().items():
        digest = None
        with suppress(ValueError):
            digest = _digest(name, settings, recorded["commit"])
        if digest not in (None, recorded["digest"]):
            raise _changed_error(name, settings, folder)


def check_contents(
    settings: TrainSettings, source: SourceModel, splits: Splits, folder: RunFolder
) -> ContentDigests:
    """Refuse to resume a run that now reads other tokens or weights, and return their digests.

    This covers what has no file to hash, such as a streamed data set, and the runs of earlier
    releases, which recorded no inputs.
    """
    contents: ContentDigests = {"model": _weights_checksum(source.model)}
    if settings.teacher is not None:
        contents["teacher"] = _weights_checksum(source.teacher)
    if settings.eval_data is not None:
        contents["eval_tokens"] = digest_of(splits.evaluation)
    contents["data"] = splits.fingerprint
    contents["tokens"] = splits.digest
    record = folder.record()
    for key, digest in contents.items():
        if record.get(key, digest) != digest:
            raise _changed_error(_READ_FROM[key], settings, folder)
    return contents


def check_float_model(source: Pretrained, folder: RunFolder) -> None:
    """Refuse a float model other than the one that the run in `folder` has quantized."""
    record = folder.record()
    if folder.settings().finetune:
        unchanged = all(
            matches(folder.tuned / name, expected)
            for name, expected in record.get("tuned", {}).items()
            if name.endswith(".safetensors") or name == "config.json"
        )
    elif "model" in folder.inputs():
        unchanged = source.digest() == folder.inputs()["model"]["digest"]
    else:
        unchanged = "model" not in record or _weights_checksum(source.open()) == record["model"]
    if not unchanged:
        raise ValueError(
            f"the float model {folder.float_model()} has changed since the run in {folder.path}; "
            "name the one to compare with as --reference"
        )


def recorded_commits(folder: RunFolder) -> Mapping[str, str | None]:
    """Return the hub commit that the run began with, for each of its models."""
    return {name: recorded["commit"] for name, recorded in folder.inputs().items()}


def _digest(name: str, settings: TrainSettings, commit: str | None) -> str | None:
    """Return an input's digest, or None if it has no files, like a preset or a hub data set."""
    place = getattr(settings, name)
    if place is None:
        return None
    if name == "model":
        return Pretrained(place, settings.trust_remote_code, commit, settings.base_model).digest()
    if name == "teacher":
        return Pretrained(place, settings.trust_remote_code, commit).digest()
    if name == "tokenizer":
        return _processor_digest(place, settings)
    if name in ("data", "eval_data"):
        files = Source(place).files()
    elif name == "continue_from":
        files = list(RunFolder(place).model.glob(WEIGHTS))
    elif Path(place).is_file() and (name == "chat_template" or Path(place).suffix):
        files = [Path(place)]
    else:
        files = []
    if not files:
        return None
    return _files_digest(files)


def _processor_digest(place: str, settings: TrainSettings) -> str:
    """Return the digest of a saved copy, since the processor's folder may hold a model too."""
    auto_class = TASKS[str(settings.task)].auto_processor
    with tempfile.TemporaryDirectory() as saved:
        load_processor(place, auto_class, settings.trust_remote_code).save_pretrained(saved)
        return _files_digest(path for path in sorted(Path(saved).rglob("*")) if path.is_file())


def _files_digest(files: Iterable[Path]) -> str:
    digest = hashlib.sha256()
    for path in files:
        # A run reads few of its images and sounds, and `check_contents` covers those that it does.
        if path.suffix.lower() in _MEDIA_SUFFIXES:
            digest.update(str(path.stat().st_size).encode())
            continue
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()


def _weights_checksum(model: nn.Module) -> int:
    """Return a checksum of a sample of the model's weights."""
    return zlib.crc32(fingerprint(model))


def _changed_error(name: str, settings: TrainSettings, folder: RunFolder) -> ValueError:
    place = getattr(settings, name)
    as_flag = ""
    if place is not None:
        as_flag = f" ({flag_of(name)} {place})"
    return ValueError(
        f"the {INPUTS[name]} has changed since the run in {folder.path} began{as_flag}; {_ADVICE}"
    )
