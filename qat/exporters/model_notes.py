"""Notes in this machine's cache, which lead `qat verify` from an export to its trained model.

An export may be published, so it cannot hold that path itself.
"""

import json
import logging
import os
from pathlib import Path

from qat.data.sample_cache import cache_folder
from qat.exporters.record import RECORD, digest_of
from qat.exporters.seal import stated_checksum
from qat.storage.saved import is_saved
from qat.utils.files import check_version, write_json

logger = logging.getLogger(__name__)

FORMAT = "qat-export-note"
VERSION = 1


def remember_model(export: Path, saved: Path) -> None:
    """Note that `export` was made from the model in the folder `saved`."""
    note = _note_of(export)
    if note is None:
        return
    saved = saved.resolve()
    # The relative path still holds after both were moved together.
    paths = [str(saved)]
    if saved.anchor == export.resolve().anchor:
        paths.insert(0, os.path.relpath(saved, export.resolve().parent))
    try:
        write_json(note, {"format": FORMAT, "version": VERSION, "paths": paths})
    except OSError as error:
        logger.info("qat verify may need --model, since the cache cannot be written: %s", error)


def remembered_model(export: Path) -> Path | None:
    """Return the saved model that this machine made the export from, if it is still there."""
    note = _note_of(export)
    if note is None or not note.is_file():
        return None
    contents = json.loads(note.read_bytes())
    check_version(contents, FORMAT, VERSION, note)
    folders = [export.resolve().parent / path for path in contents["paths"]]
    return next(filter(is_saved, folders), None)


def _note_of(export: Path) -> Path | None:
    """Name a note after the export's contents, so that it survives a move or a copy."""
    key = stated_checksum(export)
    if (export / RECORD).is_file():
        key = digest_of(export / RECORD)
    if key is None:
        return None
    return cache_folder() / "exports" / f"{key}.json"
