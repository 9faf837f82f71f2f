"""Hashes the files that decide what a model does."""

import hashlib
import json
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from qat.storage import known_files as known
from qat.storage.adapter_files import Adapter
from qat.storage.checkpoint_files import weight_files
from qat.storage.places import Place, is_hub_blob

_READERS = 4  # hashing releases the GIL, and one thread is slower than a good disk


def source_digest(base: Place, adapter: Adapter | None) -> str:
    """Hash a model and its adapter, whatever else their folders hold and wherever those lie."""
    base_files = [base.folder / known.CONFIG, *weight_files(base.folder)]
    parts: list[object] = [_file_hashes(base, base_files)]
    if adapter is not None:
        settings = adapter.settings | {"base_model_name_or_path": None}
        parts += [settings, _file_hashes(adapter.place, [adapter.file])]
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


def _file_hashes(place: Place, main_files: list[Path]) -> str | dict[str, str]:
    """Return the hash of each main file, and of each side file but cards and licences.

    On the hub, the commit stands for all files, however many of them have been downloaded.
    """
    if place.commit is not None:
        return place.commit
    files = {path.relative_to(place.folder).as_posix(): path for path in main_files}
    for name, path in place.files().items():
        if not (known.CARD.fullmatch(name) or known.LICENCE.fullmatch(name)):
            files[name] = path
    with ThreadPoolExecutor(_READERS) as pool:
        return dict(zip(files, pool.map(_sha256, files.values()), strict=True))


def _sha256(path: Path) -> str:
    if is_hub_blob(path) and re.fullmatch(r"[0-9a-f]{64}", path.readlink().name):
        return path.readlink().name  # the cache names a large file by this very hash
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
