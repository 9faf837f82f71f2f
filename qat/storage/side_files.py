"""What lies beside a model's weights: its configs, tokenizer, templates, code and licence."""

import json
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
from qat.storage.tokenizer_files import Files, with_tokenizer, write_files

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

logger = logging.getLogger(__name__)


def side_files(
    model: "PreTrainedModel", tokenizer: "PreTrainedTokenizerBase | None" = None
) -> dict[str, Path]:
    """The files that `write_side_files` copies unchanged, by their names in the folder."""
    files = _carried(source_of(model), tokenizer)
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
    places = source_of(model) if source is None else source
    files = _carried(places, tokenizer)
    if is_transformers_model(model):
        stored = places[0].folder / known.CONFIG if places else None
        changes = dict(config_changes or {})
        files = config_files(model.config, stored, changes) | files
        if model.can_generate():
            stored = source_files(places, follow_links=True).get(known.GENERATION)
            files[known.GENERATION] = generation_file(model.generation_config, stored)
    folder.mkdir(parents=True, exist_ok=True)
    if replacing and any(map(known.VOCABULARY.fullmatch, files)):
        for name, path in known.known_files(folder).items():
            if known.TOKENIZER.fullmatch(name) and name not in files:
                path.unlink()
    write_files(files, folder)

    if places:
        names = " and ".join(place.name for place in places)
        logger.info("Carried over from %s: %s.", names, ", ".join(sorted(files)))
        if prepared_base(places[0].folder):
            logger.warning(
                "The model that this checkpoint was made from cannot be found here, so its licence "
                "and its unused tensors are not among them."
            )
    elif source is None and is_transformers_model(model) and model.config.name_or_path:
        logger.warning(
            "The model was not opened from files that this machine has. If %s has a licence or "
            "other side files, set model.config.name_or_path to its folder.",
            model.config.name_or_path,
        )


def local_folder(model: "PreTrainedModel") -> Path | None:
    """The folder of the model's source: an adapter's or a checkpoint's, if that has a tokenizer."""
    places = source_of(model)
    for place in reversed(places[1:]):
        if any(map(known.VOCABULARY.fullmatch, place.files())):
            return place.folder
    return places[0].folder if places else None


def copy_files(files: Mapping[str, Path], folder: Path) -> None:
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


def _carried(places: Sequence[Place], tokenizer: "PreTrainedTokenizerBase | None") -> Files:
    originals = source_files(places)
    files: Files = dict(originals)
    if tokenizer is not None:
        files = with_tokenizer(originals, tokenizer)
    check_readable({name: path for name, path in files.items() if isinstance(path, Path)})

    for name, contents in list(files.items()):
        if _holds_settings(name):
            stored = read_json(contents) if isinstance(contents, Path) else json.loads(contents)
            settings = without_local_paths(stored)
            if settings != stored:
                files[name] = encoded(settings)
        elif (
            known.CARD.fullmatch(name)
            and isinstance(contents, Path)
            and _names_local_files(contents)
        ):
            logger.info("%s names files of this machine, so it is not carried over.", contents)
            del files[name]
    return files


def _holds_settings(name: str) -> bool:
    return name.endswith(("config.json", "special_tokens_map.json", "chat_template.json"))


def _names_local_files(card: Path) -> bool:
    """Whether a card has a path in it, as the ones that trainers write do."""
    if is_hub_blob(card):  # it is published already
        return False
    text = card.read_bytes().decode("utf-8", errors="replace")
    for path in map(Path, re.findall(r"(?<![\w:/.])(?:/[\w.-]*\w){2,}", text)):
        is_the_systems = path.parts[1] in ("usr", "bin", "dev", "etc", "proc")
        if not is_the_systems and path.exists():
            return True
    return False
