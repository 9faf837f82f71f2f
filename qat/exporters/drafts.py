"""A draft is an export in a hidden folder. It is written, given its card, and moved into place."""

import logging
from pathlib import Path

from torch import nn

from qat.exporters import seal
from qat.exporters.base import Exporter, Tokenizer
from qat.exporters.card import Card
from qat.exporters.destination import Destination, card_name
from qat.exporters.record import RECORD, digest_of, files_in
from qat.exporters.source_card import README, is_readme, kept_names, publishable
from qat.storage.provenance import source_files, source_of
from qat.storage.side_files import copy_files, side_files

logger = logging.getLogger(__name__)


def write_draft(
    model: nn.Module, exporter: Exporter, draft: Path, tokenizer: Tokenizer, source: str | None
) -> tuple[int, int]:
    """Write all of an export but its card and its record, and return what `Exporter.write` does."""
    sizes = exporter.write(model, draft, tokenizer)
    if draft.is_dir():
        _carry_over_files(model, draft, tokenizer, source)
    return sizes


def finish_folder(
    exporter: Exporter, draft: Path, destination: Destination, card: Card, tokenizer: Tokenizer
) -> int:
    """Add the card, move the folder into place, and return its size."""
    text = card.text(
        nbytes=_folder_bytes(draft),
        usage=exporter.usage(card.model, draft.name),
        limits=exporter.limits(card.model, tokenizer),
    )
    _write_text(draft / README, text)
    nbytes = _folder_bytes(draft)
    destination.take_folder(draft, card.format)
    return nbytes + (destination.path / RECORD).stat().st_size


def finish_file(
    exporter: Exporter, draft: Path, destination: Destination, card: Card, tokenizer: Tokenizer
) -> int:
    """Write the card and the companions, move all into place, and return the file's size."""
    seal.seal(draft)
    nbytes = draft.stat().st_size
    usage = exporter.usage(card.model, draft.name)
    contents = {}
    for companion in exporter.companions(card.model, destination.path, tokenizer):
        contents[companion.name] = companion.content
        usage |= companion.usage
    contents[card_name(destination.path)] = card.text(
        nbytes=nbytes,
        usage=usage,
        limits=exporter.limits(card.model, tokenizer),
        checksum=seal.stated_checksum(draft) or digest_of(draft),
    )
    for name, content in contents.items():
        if isinstance(content, str):
            _write_text(draft.with_name(name), content)
        else:
            content(draft.with_name(name))
        seal.seal(draft.with_name(name))
    destination.take_file(draft, [draft.with_name(name) for name in contents])
    logger.info("Beside %s: %s.", draft.name, ", ".join(contents))
    return nbytes


def _carry_over_files(
    model: nn.Module, draft: Path, tokenizer: Tokenizer, source: str | None
) -> None:
    """Add the source's side files that the draft lacks. Of its READMEs, only public ones go in."""
    for name in filter(is_readme, files_in(draft)):
        (draft / name).unlink()
    readmes = {
        name: path for name, path in source_files(source_of(model)).items() if is_readme(name)
    }
    files = publishable(side_files(model, tokenizer) | readmes, source)
    missing = {}
    for name, name_in_source in kept_names(files).items():
        if not (draft / name).exists():
            missing[name] = files[name_in_source]
    copy_files(missing, draft)


def _write_text(path: Path, text: str) -> None:
    path.write_bytes(text.encode(errors="replace"))  # A file's name need not be valid UTF-8.


def _folder_bytes(folder: Path) -> int:
    return sum((folder / name).stat().st_size for name in files_in(folder))
