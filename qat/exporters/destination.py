"""Putting a finished export in its place. Only what an export of ours made is ever replaced."""

import filecmp
import logging
import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from qat.exporters import seal, unrecorded
from qat.exporters.record import (
    RECORD,
    RUNTIME_FILES,
    WEIGHT_FILES,
    digest_of,
    files_in,
    read_record,
    write_record,
)
from qat.exporters.source_card import is_licence, is_readme, read_text
from qat.utils.staging import sync_folder, sync_tree

logger = logging.getLogger(__name__)

_MOST_SPARE_NAMES = 100


class Destination:
    """The place of an export. Making one refuses a place that holds somebody else's work."""

    def __init__(self, path: Path, is_folder: bool, overwrite: bool) -> None:
        self.path = path.resolve()
        # The files that may be replaced, each as it was when that was decided.
        self._stamps: dict[Path, tuple[int, ...]] = {}
        if not path.exists() or (is_folder and path.is_dir() and not any(path.iterdir())):
            return
        if not overwrite:
            raise ValueError(f"{path} exists; choose another path, or ask to overwrite it")
        replaceable = []
        if is_folder and path.is_dir():
            replaceable = _exported_files(self.path)
        elif not is_folder and path.is_file() and _is_exported_file(self.path):
            replaceable = [self.path]
        if not replaceable:
            raise ValueError(
                f"{path} is something that no export made in this form, or it was changed since, "
                "so it is not overwritten; move it away, or choose another path"
            )
        self._stamps = {file: _stamp(file) for file in replaceable}
        for name in filter(RUNTIME_FILES.fullmatch, files_in(self.path)):
            self._check_free(self.path / name)

    def take_file(self, draft: Path, companions: list[Path]) -> None:
        """Move a finished file into place, and the files that go beside it."""
        for file in (draft, *companions):
            sync_tree(file)
        self._check_free(self.path)
        moves = []
        for number, file in enumerate((*companions, draft)):
            place = self.path.with_name(file.name)
            if place.exists():
                moves.append((place, _set_aside(draft, number)))
            moves.append((file, place))
        _move_all(moves)

    def take_folder(self, draft: Path, target: str) -> None:
        """Record a finished folder's files, and move them into place. Other files stay there."""
        for name in files_in(draft):
            self._resolve_clash(draft, name)
        write_record(draft, target)
        sync_tree(draft)
        if not self.path.exists():
            _move_all([(draft, self.path)])
            return
        self._check_free(self.path / RECORD)
        # At every moment the record covers the files that are ours, and the weights that are there
        # belong to the other files. So a crash leaves a folder that the next export can replace.
        moves = []
        earlier = [file for file in self._stamps if self._is_replaceable(file)]
        for number, file in enumerate(sorted(earlier, key=_rank, reverse=True)):
            moves.append((file, _set_aside(draft, number)))
        for name in sorted(files_in(draft), key=lambda name: _rank(Path(name))):
            moves.append((draft / name, self.path / name))
        _move_all(moves)
        for folder in {file.parent for file in earlier} - {self.path}:
            with suppress(OSError):  # It is not empty.
                folder.rmdir()

    def _resolve_clash(self, draft: Path, name: str) -> None:
        """Resolve a clash between the draft's file `name` and a file of the user's.

        The draft's is dropped if the two are equal, and renamed if it is a README or a licence.
        Any other clash is refused.
        """
        place = self.path / name
        for folder in Path(name).parents[:-1]:
            if (self.path / folder).is_symlink() or (self.path / folder).is_file():
                self._check_free(self.path / folder)
        if self._is_free(place):
            return
        if place.is_file() and filecmp.cmp(place, draft / name, shallow=False):
            (draft / name).unlink()
            return
        if not (is_readme(name) or is_licence(name)):
            self._check_free(place)
        names = numbered(f"QAT_{place.stem}", place.suffix)
        unused = [other for other in names if not (draft / other).exists()]
        spare = spare_name(self.path, unused, self._is_replaceable)
        (draft / name).rename(draft / spare)
        logger.info("%s is yours, so it stays; the export's own is %s.", place, spare)

    def _is_replaceable(self, file: Path) -> bool:
        return file.is_file() and self._stamps.get(file) == _stamp(file)

    def _is_free(self, file: Path) -> bool:
        """Tell whether a file can be put at this path without any loss."""
        return not os.path.lexists(file) or self._is_replaceable(file)

    def _check_free(self, file: Path) -> None:
        if not self._is_free(file):
            raise ValueError(
                f"{file} is not as an export wrote it, so it is not overwritten; move it away, or "
                "choose another path"
            )


def card_name(export: Path) -> str:
    """Name the card of an export that is one file: `FILE.md`, unless the user has such a file."""

    def was_exported(card: Path) -> bool:
        return seal.is_intact(card) or unrecorded.is_plain_card(card)

    names = [f"{export.name}.md", *numbered(f"{export.name}.qat", ".md")]
    return spare_name(export.parent, names, was_exported)


def numbered(stem: str, suffix: str) -> list[str]:
    """List `STEM.SUFFIX`, `STEM.2.SUFFIX` and so on."""
    return [stem + suffix] + [f"{stem}.{number}{suffix}" for number in range(2, _MOST_SPARE_NAMES)]


def spare_name(folder: Path, names: list[str], was_exported: Callable[[Path], bool]) -> str:
    """Choose the name that an earlier export used, or else the first that no file has."""
    for name in names:
        file = folder / name
        if file.is_file() and not file.is_symlink() and was_exported(file):
            return name
    for name in names:
        if not os.path.lexists(folder / name):
            return name
    raise ValueError(f"{folder / names[0]} and all its spare names are taken; choose another path")


def _exported_files(folder: Path) -> list[Path]:
    """List the files in a folder that an export wrote, and that nobody has changed since."""
    record = read_record(folder)
    if record is None:
        names = unrecorded.exported_files(folder)
    else:
        names = [name for name in files_in(folder) if record.is_intact(folder, name)]
        names.append(RECORD)
    return [folder / name for name in names if not (folder / name).is_symlink()]


def _is_exported_file(path: Path) -> bool:
    """Tell whether the file is an export that nobody has changed since, or is empty."""
    if path.stat().st_size == 0:  # A script has only reserved the name.
        return True
    if seal.is_intact(path) or unrecorded.is_gguf_export(path):
        return True
    card = path.with_name(card_name(path))  # It vouches for a format that has no place for a seal.
    return seal.is_intact(card) and digest_of(path) in read_text(card)


def _set_aside(draft: Path, number: int) -> Path:
    """Name a place beside the draft for a replaced file, from which it can still be moved back."""
    return draft.with_name(f"{draft.name}.{number}.replaced")


def _stamp(file: Path) -> tuple[int, ...]:
    """Return values that change when the file is edited or replaced."""
    status = file.lstat()
    return status.st_ino, status.st_size, status.st_mtime_ns


def _rank(file: Path) -> int:
    """Order files as they move in, from the record to the weights. They leave in reverse."""
    if file.name == RECORD:
        return 0
    if WEIGHT_FILES.fullmatch(file.name):
        return 2
    return 1


def _move_all(moves: Iterable[tuple[Path, Path]]) -> None:
    """Make all the moves. After an error or a signal, undo those that were made."""
    begun = []
    try:
        for source, place in moves:
            place.parent.mkdir(parents=True, exist_ok=True)
            begun.append((source, place))
            source.rename(place)
    except BaseException:
        for source, place in reversed(begun):
            if not source.exists():
                place.rename(source)
        raise
    for folder in {place.parent for _, place in begun}:
        sync_folder(folder)
