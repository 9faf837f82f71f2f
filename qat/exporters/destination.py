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
        self._stamps: dict[Path, tuple[int, ...]] = {}
        """The files that may be replaced, each as it was when that was decided."""
        if not path.exists() or (is_folder and path.is_dir() and not any(path.iterdir())):
            return
        if not overwrite:
            raise ValueError(f"{path} exists; choose another path, or ask to overwrite it")
        replaceable = []
        if is_folder and path.is_dir():
            replaceable = _own_files(self.path)
        elif not is_folder and path.is_file() and _is_own_file(self.path):
            replaceable = [self.path]
        if not replaceable:
            raise ValueError(
                f"{path} is something that no export made in this form, or it was changed since, "
                "so it is not overwritten; move it away, or choose another path"
            )
        self._stamps = {file: _stamp(file) for file in replaceable}
        for name in filter(RUNTIME_FILES.fullmatch, files_in(self.path)):
            self._check_replaceable(self.path / name)

    def take_file(self, draft: Path, companions: list[Path]) -> None:
        """Move a finished file into place, and the files that go beside it."""
        for file in (draft, *companions):
            sync_tree(file)
        self._check_replaceable(self.path)
        moves = []
        for number, file in enumerate((*companions, draft)):
            place = self.path.with_name(file.name)
            if place.exists():
                moves.append((place, draft.with_name(f"{draft.name}.{number}.replaced")))
            moves.append((file, place))
        _move_all(moves)

    def take_folder(self, draft: Path, target: str) -> None:
        """Record a finished folder's files, and move them into place. Other files stay there."""
        for name in files_in(draft):
            self._make_way(draft, name)
        write_record(draft, target)
        sync_tree(draft)
        if not self.path.exists():
            _move_all([(draft, self.path)])
            return
        self._check_replaceable(self.path / RECORD)
        # At every moment the record covers the files that are ours, and the weights that are there
        # belong to the other files. So a crash leaves a folder that the next export can replace.
        moves = []
        earlier = [file for file in self._stamps if self._is_replaceable(file)]
        for number, file in enumerate(sorted(earlier, key=_rank, reverse=True)):
            moves.append((file, draft.with_name(f"{draft.name}.{number}.replaced")))
        for name in sorted(files_in(draft), key=lambda name: _rank(Path(name))):
            moves.append((draft / name, self.path / name))
        _move_all(moves)
        for folder in {file.parent for file in earlier} - {self.path}:
            with suppress(OSError):  # It is not empty.
                folder.rmdir()

    def _make_way(self, draft: Path, name: str) -> None:
        """Settle what happens to a new file whose name one of the user's has."""
        place = self.path / name
        for folder in Path(name).parents[:-1]:
            if (self.path / folder).is_symlink() or (self.path / folder).is_file():
                self._check_replaceable(self.path / folder)
        if self._is_free(place):
            return
        if place.is_file() and filecmp.cmp(place, draft / name, shallow=False):
            (draft / name).unlink()
            return
        if not (is_readme(name) or is_licence(name)):
            self._check_replaceable(place)
        names = numbered(f"QAT_{place.stem}", place.suffix)
        unused = [other for other in names if not (draft / other).exists()]
        spare = spare_name(self.path, unused, self._is_replaceable)
        (draft / name).rename(draft / spare)
        logger.info("%s is yours, so it stays; the export's own is %s.", place, spare)

    def _is_replaceable(self, file: Path) -> bool:
        return file.is_file() and self._stamps.get(file) == _stamp(file)

    def _is_free(self, file: Path) -> bool:
        return not os.path.lexists(file) or self._is_replaceable(file)

    def _check_replaceable(self, file: Path) -> None:
        if not self._is_free(file):
            raise ValueError(
                f"{file} is not as an export wrote it, so it is not overwritten; move it away, or "
                "choose another path"
            )


def card_name(export: Path) -> str:
    """Name the card of an export that is one file: `FILE.md`, unless the user has such a file."""

    def is_ours(card: Path) -> bool:
        return seal.is_intact(card) or unrecorded.is_plain_card(card)

    names = [f"{export.name}.md", *numbered(f"{export.name}.qat", ".md")]
    return spare_name(export.parent, names, is_ours)


def numbered(stem: str, suffix: str) -> list[str]:
    """List `STEM.SUFFIX`, `STEM.2.SUFFIX` and so on."""
    return [stem + suffix] + [f"{stem}.{number}{suffix}" for number in range(2, _MOST_SPARE_NAMES)]


def spare_name(folder: Path, names: list[str], is_ours: Callable[[Path], bool]) -> str:
    """Choose the name that an earlier export used, or else the first that no file has."""
    for name in names:
        file = folder / name
        if file.is_file() and not file.is_symlink() and is_ours(file):
            return name
    for name in names:
        if not os.path.lexists(folder / name):
            return name
    raise ValueError(f"{folder / names[0]} and all its spare names are taken; choose another path")


def _own_files(folder: Path) -> list[Path]:
    record = read_record(folder)
    if record is None:
        names = unrecorded.own_files(folder)
    else:
        names = [name for name in files_in(folder) if record.is_intact(folder, name)]
        names.append(RECORD)
    return [folder / name for name in names if not (folder / name).is_symlink()]


def _is_own_file(path: Path) -> bool:
    if path.stat().st_size == 0:  # A script has only reserved the name.
        return True
    if seal.is_intact(path) or unrecorded.is_gguf_export(path):
        return True
    card = path.with_name(card_name(path))  # It vouches for a format that has no place for a seal.
    return seal.is_intact(card) and digest_of(path) in read_text(card)


def _stamp(file: Path) -> tuple[int, ...]:
    status = file.lstat()
    return status.st_ino, status.st_size, status.st_mtime_ns


def _rank(file: Path) -> int:
    """The record comes first and goes last. The weights come last and go first."""
    if file.name == RECORD:
        return 0
    if WEIGHT_FILES.fullmatch(file.name):
        return 2
    return 1


def _move_all(moves: Iterable[tuple[Path, Path]]) -> None:
    """Rename all, or after an error or a signal, none."""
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
