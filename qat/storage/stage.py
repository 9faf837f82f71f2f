"""The folder of a stage: what differs from the float model, in the least room that is exact.

`block-N.safetensors` holds the Nth block that the stage has finished. `stage.safetensors` comes
last, with the formats and all that the blocks' files lack.
"""

import itertools
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from qat.conversion.manifest import Manifest
from qat.storage.saved import MANIFEST, read_saved_weights
from qat.storage.weight_files import flatten, unflatten
from qat.storage.weights import Weight, Weights
from qat.utils.checksums import seal, unseal
from qat.utils.files import check_version
from qat.utils.tensors import read_metadata, read_tensors, write_tensors

# Version 1 has every tensor of a block in fp32, under its name within that block.
FORMAT, VERSION = "qat-stage", 2
_RECORD = "stage.safetensors"


@dataclass(frozen=True)
class Snapshot:
    """A model after some stage."""

    formats: Manifest
    weights: Weights


def write_block(
    folder: Path, index: int, weights: Mapping[str, Weight], source: Mapping[str, Weight]
) -> None:
    """Store a finished block. `source` holds the weights of the float model."""
    _write(_block_file(folder, index), weights, source, {})


def read_block(folder: Path, index: int, source: Mapping[str, Weight]) -> Weights:
    """Return the weights of a finished block that differ from `source`, mapped from their file."""
    path = _block_file(folder, index)
    metadata = read_metadata(path)
    if "qat" in metadata:
        return _read(path, source)[1]
    modules = metadata["module"].split(" ")
    return {_full_name(key, modules): tensor for key, tensor in read_tensors(path).items()}


def count_blocks(folder: Path) -> int:
    """Return how many blocks of a stage are stored."""
    return next(index for index in itertools.count() if not _block_file(folder, index).is_file())


def write_stage(folder: Path, snapshot: Snapshot, source: Mapping[str, Weight]) -> None:
    """Store what a finished stage's folder lacks of `snapshot`."""
    count = count_blocks(folder)
    stored: set[str] = set()
    for index in range(count):
        stored.update(read_block(folder, index, source))
    # The ranges of inputs may be frozen after their block has been stored.
    rest = {
        name: weight
        for name, weight in snapshot.weights.items()
        if name not in stored or name.endswith("_range")
    }
    _write(folder / _RECORD, rest, source, {**snapshot.formats, "blocks": count})


def read_stage(folder: Path, source: Mapping[str, Weight]) -> Snapshot:
    """Return the model of a finished stage, or of a saved model's folder, mapped from its files."""
    if (folder / MANIFEST).is_file():
        return Snapshot(*read_saved_weights(folder))
    manifest, rest = _read(folder / _RECORD, source)
    if manifest["blocks"] > count_blocks(folder):
        raise ValueError(f"{folder} has lost some of its blocks; start the run again")
    weights = dict(source)
    for index in range(manifest["blocks"]):
        weights |= read_block(folder, index, source)
    return Snapshot(manifest, weights | rest)


def _write(
    path: Path,
    weights: Mapping[str, Weight],
    source: Mapping[str, Weight],
    entries: Mapping[str, object],
) -> None:
    tensors, forms = flatten(weights, source)
    manifest = {**entries, "format": FORMAT, "version": VERSION, "forms": forms}
    unseal(path)  # After a kill, an earlier attempt's checksum would condemn this file.
    write_tensors(path, tensors, {"qat": json.dumps(manifest)})
    seal(path)


def _read(path: Path, source: Mapping[str, Weight]) -> tuple[Any, Weights]:
    manifest = json.loads(read_metadata(path).get("qat", "{}"))
    check_version(manifest, FORMAT, VERSION, path)
    return manifest, unflatten(read_tensors(path), manifest.get("forms", {}), source)


def _block_file(folder: Path, index: int) -> Path:
    return folder / f"block-{index}.safetensors"


def _full_name(key: str, modules: Sequence[str]) -> str:
    """In version 1, the keys of several modules that share a file begin with the module's index."""
    if len(modules) == 1:
        return f"{modules[0]}.{key}"
    index, _, name = key.partition(".")
    return f"{modules[int(index)]}.{name}"
