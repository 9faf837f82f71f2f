"""Writes what lies beside a model's weights: configs, tokenizer, templates, code and licence."""

import logging
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from qat.storage import known_files as known
from qat.storage.configs import config_files, generation_file, read_generation_config
from qat.storage.json_files import encoded, read_json, without_local_paths
from qat.storage.places import Place, is_hub_blob
from qat.storage.prepared import prepared_base
from qat.storage.provenance import is_transformers_model, source_files, source_of
from qat.storage.tokenizer_files import Files, json_of, with_tokenizer, write_files

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

logger = logging.getLogger(__name__)

_ABSOLUTE_PATH = re.compile(r"(?<![\w:/.])(?:/[\w.-]*\w){2,}")
_SYSTEM_FOLDERS = ("usr", "bin", "dev", "etc", "proc")  # paths in these say nothing of the user


def side_files(
    model: "PreTrainedModel", tokenizer: "PreTrainedTokenizerBase | None" = None
) -> dict[str, Path]:
    """Return the files that `write_side_files` copies unchanged, by their names in the folder."""
    files = _files_to_carry(source_of(model), tokenizer)
    files.pop(known.GENERATION, None)
    return {name: path for name, path in files.items() if isinstance(path, Path)}


def write_side_files(
    model: "PreTrainedModel",
    tokenizer: "PreTrainedTokenizerBase | None",
    folder: Path,
    config_changes: Mapping[str, Any] | None = None,
    *,
    source: Sequence[Place] | None = None,
    replacing: bool = False,
) -> None:
    """Put the configs, the tokenizer and the source's known side files in `folder`.

    Each is as the source has it, but for what has changed in memory and for local paths.

    Args:
        model: Any module. Only a transformers model has configs and a source.
        tokenizer: A tokenizer or processor to write in place of the source's.
        folder: Files of the same names there are replaced.
        config_changes: Attributes of the config that are to have other values than in memory.
            The dtype stays the source's unless it is among them.
        source: Where the model's files lie, if not where it was opened from.
        replacing: Whether `folder` holds an earlier save, whose tokenizer must not show through.

    Raises:
        ValueError: The source has gone, or one of its side files is broken.
    """
    places = source
    if places is None:
        places = source_of(model)
    files = _files_to_carry(places, tokenizer)
    if is_transformers_model(model):
        files = _with_configs(files, model, places, config_changes or {})
    folder.mkdir(parents=True, exist_ok=True)
    if replacing:
        _remove_earlier_tokenizer(folder, files)
    write_files(files, folder)

    if places:
        _log_carried(places, files)
    elif source is None and is_transformers_model(model) and model.config.name_or_path:
        logger.warning(
            "The model was not opened from files that this machine has. If %s has a licence or "
            "other side files, set model.config.name_or_path to its folder.",
            model.config.name_or_path,
        )


def copy_files(files: Mapping[str, Path], folder: Path) -> None:
    """Copy each file to its name in `folder`, without writing through a link that is there."""
    write_files(files, folder)


def check_readable(files: Mapping[str, Path]) -> None:
    """Refuse a side file that a library would fail on later, or pass over in silence."""
    for name, path in files.items():
        if name == known.GENERATION:
            read_generation_config(path)
        elif _holds_settings(name):
            read_json(path)
        elif known.TEMPLATE.fullmatch(name):
            try:
                path.read_bytes().decode("utf-8")
            except UnicodeDecodeError:
                raise ValueError(f"{path} is not UTF-8 text; mend or remove it") from None


def _files_to_carry(places: Sequence[Place], tokenizer: "PreTrainedTokenizerBase | None") -> Files:
    """Return the source's side files, with `tokenizer` if given, and without any local path."""
    originals = source_files(places)
    files: Files = dict(originals)
    if tokenizer is not None:
        files = with_tokenizer(originals, tokenizer)
    check_readable({name: path for name, path in files.items() if isinstance(path, Path)})

    for name, contents in list(files.items()):
        if _holds_settings(name):
            stored = json_of(contents)
            settings = without_local_paths(stored)
            if settings != stored:
                files[name] = encoded(settings)
    for name, path in originals.items():
        if known.CARD.fullmatch(name) and _names_local_files(path):
            logger.info("%s names files of this machine, so it is not carried over.", path)
            del files[name]
    return files


def _with_configs(
    files: Files, model: "PreTrainedModel", places: Sequence[Place], changes: Mapping[str, Any]
) -> Files:
    """Add the model's config and generation config to `files`."""
    source_config = None
    if places:
        source_config = places[0].folder / known.CONFIG
    files = config_files(model.config, source_config, changes) | files
    if model.can_generate():
        source_generation = source_files(places, follow_links=True).get(known.GENERATION)
        files[known.GENERATION] = generation_file(model.generation_config, source_generation)
    return files


def _remove_earlier_tokenizer(folder: Path, files: Files) -> None:
    """If `files` hold a tokenizer, remove the files of another that they would not replace."""
    if not any(map(known.VOCABULARY.fullmatch, files)):
        return
    for name, path in known.known_files(folder).items():
        if known.TOKENIZER.fullmatch(name) and name not in files:
            path.unlink()


def _log_carried(places: Sequence[Place], files: Files) -> None:
    names = " and ".join(place.name for place in places)
    logger.info("Carried over from %s: %s.", names, ", ".join(sorted(files)))
    if prepared_base(places[0].folder):
        logger.warning(
            "The model that this checkpoint was made from cannot be found here, so its licence "
            "and its unused tensors are not among them."
        )


def _holds_settings(name: str) -> bool:
    return name.endswith(("config.json", "special_tokens_map.json", "chat_template.json"))


def _names_local_files(card: Path) -> bool:
    """Return whether a card has a path in it, as the ones that trainers write do."""
    if is_hub_blob(card):  # it is published already
        return False
    text = card.read_bytes().decode("utf-8", errors="replace")
    paths = [Path(match) for match in _ABSOLUTE_PATH.findall(text)]
    return any(path.parts[1] not in _SYSTEM_FOLDERS and path.exists() for path in paths)
