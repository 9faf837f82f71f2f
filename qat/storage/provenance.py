"""Tells which files a model in memory was opened from.

A model's `name_or_path` does not say at which revision it was opened, from which cache, or with
which adapter. So whoever opens one records that on the model.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from qat.conversion.save_pretrained import prepared_manifest
from qat.storage import known_files as known
from qat.storage.places import Place, local_place, places_named, recorded_source
from qat.storage.prepared import prepared_base

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_ADVICE = 'set model.config.name_or_path to the folder with its files, or to "" to go without'


def is_transformers_model(model: object) -> bool:
    """Return whether `model` is one of transformers', without importing that library."""
    return hasattr(type(model), "base_model_prefix")


def source_of(model: "PreTrainedModel") -> list[Place]:
    """Return the places that a model was opened from, or none if they are not known.

    The first holds its config and weights. Each further one holds something on top of them: an
    adapter, or a `Trainer`'s checkpoint.

    Raises:
        ValueError: The source has gone, or its revision cannot be told.
    """
    if not is_transformers_model(model):
        return []
    name = model.config.name_or_path
    places = recorded_source(model)
    if places is None:
        places = _places_at(name, getattr(model.config, "_commit_hash", None))
        if len(places) > 1:
            raise ValueError(
                f"the cache holds {len(places)} revisions of {name}, and the model does not say "
                f"which it is; import qat before you open it, or {_ADVICE}"
            )
    for place in places:
        if not place.folder.is_dir():
            raise ValueError(f"the model's source {place.folder} is gone; {_ADVICE}")
    if len(places) == 1:
        return _under_checkpoint(places[0]) + places
    return places


def source_files(places: Sequence[Place], follow_links: bool = False) -> dict[str, Path]:
    """Return the known side files of a source. A later place's replace an earlier one's.

    Links that lead out of a folder may be followed to read a model, but not to publish one.
    """
    files: dict[str, Path] = {}
    for index, place in enumerate(places):
        new_files = place.files() if follow_links else place.own_files()
        if index > 0:
            new_files = _beside_the_base(new_files, place)
            files = {
                name: path for name, path in files.items() if not _is_replaced(name, new_files)
            }
        files |= new_files
    return dict(sorted(files.items()))


def _places_at(name: str, commit: str | None) -> list[Place]:
    """Return the places called `name`, without the hub's other commits if one is given."""
    places = places_named(name)
    if commit is None:
        return places
    return [place for place in places if place.commit in (None, commit)]


def _under_checkpoint(place: Place) -> list[Place]:
    """Return the places beneath a prepared checkpoint or its adapter; none for anything else."""
    base = prepared_base(place.folder)
    if base is None:
        return []
    manifest = prepared_manifest(base)
    assert manifest is not None
    originals = _places_at(manifest.get("source") or "", manifest.get("revision"))
    if len(originals) != 1 or prepared_base(originals[0].folder):
        originals = []  # a checkpoint is a whole model, and must open wherever it is taken
    if base == place.folder:
        return originals
    return [*originals, local_place(base)]


def _beside_the_base(files: dict[str, Path], place: Place) -> dict[str, Path]:
    """Rename an adapter's licence and card, so that they do not replace those of its base."""
    renamed: dict[str, Path] = {}
    for name, path in files.items():
        if known.CARD.fullmatch(name) and place.commit is None:
            continue  # PEFT writes it unasked, with the base's path in it
        if known.CARD.fullmatch(name) or known.LICENCE.fullmatch(name):
            renamed[f"ADAPTER_{name}"] = path
        else:
            renamed[name] = path
    return renamed


def _is_replaced(name: str, later: dict[str, Path]) -> bool:
    """Return whether an earlier place's file must go, given the files of a `later` place.

    Files of two tokenizers must not be mixed, nor two sets of templates.
    """
    if known.TOKENIZER.fullmatch(name) and any(map(known.VOCABULARY.fullmatch, later)):
        return True
    is_template = known.TEMPLATE.fullmatch(name) or name == "chat_template.json"
    return bool(is_template) and any(map(known.TEMPLATE.fullmatch, later))
