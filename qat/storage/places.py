"""Where a model's files lie: in a folder, or in the hub's cache at one commit."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from qat.storage.known_files import (
    CONFIG,
    PROCESSOR,
    TOKENIZER,
    has_known_name,
    known_files,
    referenced_names,
)

if TYPE_CHECKING:
    from transformers import PreTrainedModel

logger = logging.getLogger(__name__)

_RECORD = "_qat_source"


@dataclass(frozen=True)
class Place:
    name: str
    """What the user called it."""
    folder: Path
    commit: str | None = None
    """The commit, if `name` is one on the hub."""

    @property
    def address(self) -> str:
        """What transformers' `from_pretrained` takes for it, together with `hub_options`."""
        if self.commit is None and Path(self.name).absolute() != self.folder:
            return str(self.folder)
        return self.name

    def hub_options(self) -> dict[str, Any]:
        if self.commit is None:
            return {}
        snapshot = _snapshot(self.folder)
        options = {"revision": self.commit, "cache_dir": str(snapshot.parents[2])}
        if self.folder != snapshot:
            options["subfolder"] = self.folder.relative_to(snapshot).as_posix()
        return options

    def files(self) -> dict[str, Path]:
        """Its known side files. Those on the hub are downloaded first."""
        from huggingface_hub import constants

        if self.commit is not None and not constants.HF_HUB_OFFLINE:
            _download_side_files(self)
        return known_files(self.folder)

    def own_files(self) -> dict[str, Path]:
        """The same, without links that lead out of the folder."""
        return {name: path for name, path in self.files().items() if self.owns(path)}

    def owns(self, path: Path) -> bool:
        """Whether a file in the folder is what its name says, and no link to something else."""
        target = path.resolve()
        if target.is_relative_to(self.folder.resolve()):
            return target.name == path.name or has_known_name(target.name)
        if is_hub_blob(path):
            return True
        # Several checkpoints often share one tokenizer.
        is_shared = TOKENIZER.fullmatch(path.name) or PROCESSOR.fullmatch(path.name)
        return bool(is_shared) and target.name == path.name

    def fetch(self, file: str) -> Path | None:
        """One of its files, downloaded if need be. None if it has no such file."""
        from transformers.utils import cached_file

        if self.commit is not None:
            options = self.hub_options()
            cached_file(self.name, file, _raise_exceptions_for_missing_entries=False, **options)
        path = self.folder / file
        return path if path.is_file() else None


def record_source(model: "PreTrainedModel", places: Sequence[Place]) -> None:
    """Note on a model where it was opened from."""
    # Plain data, so that a pickled model needs none of our classes.
    described = [(place.name, str(place.folder), place.commit) for place in places]
    vars(model)[_RECORD] = (model.config.name_or_path, described)
    # Transformers kept the commit here up to version 5.17, and still never saves this attribute.
    if places[0].commit is not None:
        model.config._commit_hash = places[0].commit


def recorded_source(model: "PreTrainedModel") -> list[Place] | None:
    """What `record_source` noted, unless the model has been given another `name_or_path` since."""
    name, described = vars(model).get(_RECORD, (None, []))
    if name != model.config.name_or_path:
        return None
    return [Place(given, Path(folder), commit) for given, folder, commit in described]


def local_place(folder: str | Path) -> Place:
    """It stays the same if the working directory changes."""
    return Place(str(folder), Path(folder).absolute())


def cached_place(name: str, file: Path) -> Place:
    """The place of a file that the hub's cache holds for the repository `name`."""
    snapshot = _snapshot(file.parent)
    return Place(name, file.parent, snapshot.name)


def find_place(name: str, revision: str | None, file: str, required: bool = False) -> Place | None:
    """The folder `name`, or that revision on the hub. None if it does not hold `file`.

    If the file is `required`, a hub that cannot be reached is an error.
    """
    from transformers.utils import cached_file

    if Path(name).is_dir():
        return local_place(name) if Path(name, file).is_file() else None
    path = cached_file(
        name,
        file,
        revision=revision,
        _raise_exceptions_for_missing_entries=required,
        _raise_exceptions_for_connection_errors=required,
    )
    return None if path is None else cached_place(name, Path(path))


def places_named(name: str, file: str = CONFIG) -> list[Place]:
    """The folder `name`, or else each cached commit of that repository, if it holds `file`."""
    from huggingface_hub import constants

    if not name:
        return []
    if Path(name).is_dir():
        return [local_place(name)] if Path(name, file).is_file() else []
    snapshots = Path(constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}", "snapshots")
    return [cached_place(name, path) for path in sorted(snapshots.glob(f"*/{file}"))]


def is_hub_blob(link: Path) -> bool:
    """Whether `link` is how the hub's cache keeps a file: as a link to its contents."""
    if not link.is_symlink():
        return False
    blobs = (link.parent / link.readlink()).parent.resolve()
    return blobs.name == "blobs" and blobs.parent.name.startswith("models--")


def _snapshot(folder: Path) -> Path:
    """A model may lie in a subfolder of its repository."""
    return next(path for path in (folder, *folder.parents) if path.parent.name == "snapshots")


@cache
def _download_side_files(place: Place) -> None:
    """Opening a model fetches only the files that it runs with, and so not its licence."""
    from huggingface_hub import hf_hub_download, list_repo_files

    try:
        listed = list_repo_files(place.name, revision=place.commit)
    except Exception as error:  # the hub has many classes for "cannot be reached"
        message = "The hub cannot be reached (%s), so %s has only the files that are in the cache."
        logger.warning(message, type(error).__name__, place.name)
        return

    snapshot = _snapshot(place.folder)
    paths = [snapshot / name for name in listed]
    missing = {
        path.relative_to(place.folder).as_posix()
        for path in paths
        if path.is_relative_to(place.folder) and not path.is_file()
    }
    while True:  # a downloaded file may refer to further ones
        wanted = set(filter(has_known_name, missing)) | (missing & referenced_names(place.folder))
        if not wanted:
            return
        missing -= wanted
        for name in sorted(wanted):
            file = (place.folder / name).relative_to(snapshot).as_posix()
            try:
                hf_hub_download(
                    place.name, file, revision=place.commit, cache_dir=snapshot.parents[2]
                )
            except Exception as error:
                raise ValueError(
                    f"cannot download {file} of {place.name} ({type(error).__name__}); try again, "
                    "or set HF_HUB_OFFLINE=1 to go on with the files that are in the cache"
                ) from error
