"""`Place`: where a model's files lie, in a folder, or in the hub's cache at one commit."""

import logging
from collections.abc import Iterable, Sequence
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

_RECORD = "_qat_source"  # the attribute of a model that says where it was opened from


@dataclass(frozen=True)
class Place:
    """A local folder, or the snapshot of one commit of a repository in the hub's cache."""

    name: str
    """What the user called it."""
    folder: Path
    commit: str | None = None
    """The commit, if `name` is one on the hub."""

    @property
    def address(self) -> str:
        """What transformers' `from_pretrained` takes for it, together with `hub_options`.

        That is the user's name for it, unless a relative path has come to mean another folder.
        """
        if self.commit is None and Path(self.name).absolute() != self.folder:
            return str(self.folder)
        return self.name

    def hub_options(self) -> dict[str, Any]:
        """Return the arguments of `from_pretrained` that pin a name on the hub to this place."""
        if self.commit is None:
            return {}
        snapshot = _snapshot(self.folder)
        options = {"revision": self.commit, "cache_dir": str(_cache_root(snapshot))}
        if self.folder != snapshot:
            options["subfolder"] = self.folder.relative_to(snapshot).as_posix()
        return options

    def files(self) -> dict[str, Path]:
        """Return its known side files. Those on the hub are downloaded first."""
        from huggingface_hub import constants

        if self.commit is not None and not constants.HF_HUB_OFFLINE:
            _download_side_files(self)
        return known_files(self.folder)

    def own_files(self) -> dict[str, Path]:
        """Return its known side files, without links that lead out of the folder."""
        return {name: path for name, path in self.files().items() if self.owns(path)}

    def owns(self, path: Path) -> bool:
        """Return whether a file in the folder is what its name says, and no link elsewhere."""
        target = path.resolve()
        if target.is_relative_to(self.folder.resolve()):
            return target.name == path.name or has_known_name(target.name)
        if is_hub_blob(path):
            return True
        # Several checkpoints often share one tokenizer.
        is_shared = TOKENIZER.fullmatch(path.name) or PROCESSOR.fullmatch(path.name)
        return bool(is_shared) and target.name == path.name

    def fetch(self, file: str) -> Path | None:
        """Return one of its files, downloaded if need be, or None if it has no such file."""
        from transformers.utils import cached_file

        if self.commit is not None:
            options = self.hub_options()
            cached_file(self.name, file, _raise_exceptions_for_missing_entries=False, **options)
        path = self.folder / file
        if not path.is_file():
            return None
        return path

    def fetch_first(self, files: Iterable[str]) -> Path | None:
        """Fetch the first of these files that it has, and no further one."""
        for file in files:
            path = self.fetch(file)
            if path is not None:
                return path
        return None


def record_source(model: "PreTrainedModel", places: Sequence[Place]) -> None:
    """Note on a model where it was opened from."""
    # It is plain data, so that a pickled model needs none of our classes.
    described = [(place.name, str(place.folder), place.commit) for place in places]
    vars(model)[_RECORD] = (model.config.name_or_path, described)
    # Transformers kept the commit here up to version 5.17, and still never saves this attribute.
    if places[0].commit is not None:
        model.config._commit_hash = places[0].commit


def recorded_source(model: "PreTrainedModel") -> list[Place] | None:
    """Return what `record_source` noted, unless the model has got another `name_or_path` since."""
    name_or_path, described = vars(model).get(_RECORD, (None, []))
    if name_or_path != model.config.name_or_path:
        return None
    return [Place(name, Path(folder), commit) for name, folder, commit in described]


def local_place(folder: str | Path) -> Place:
    """Return the place of a folder, which stays the same if the working directory changes."""
    return Place(str(folder), Path(folder).absolute())


def cached_place(name: str, file: Path) -> Place:
    """Return the place of a file that the hub's cache holds for the repository `name`."""
    snapshot = _snapshot(file.parent)
    return Place(name, file.parent, snapshot.name)


def find_place(name: str, revision: str | None, file: str, required: bool = False) -> Place | None:
    """Return the folder `name`, or that revision on the hub; or None if it does not hold `file`.

    If the file is `required`, a hub that cannot be reached is an error.
    """
    from transformers.utils import cached_file

    if Path(name).is_dir():
        if not Path(name, file).is_file():
            return None
        return local_place(name)
    path = cached_file(
        name,
        file,
        revision=revision,
        _raise_exceptions_for_missing_entries=required,
        _raise_exceptions_for_connection_errors=required,
    )
    if path is None:
        return None
    return cached_place(name, Path(path))


def places_named(name: str, file: str = CONFIG) -> list[Place]:
    """Return the folder `name`, or else each cached commit of that name, if it holds `file`."""
    from huggingface_hub import constants

    if not name:
        return []
    if Path(name).is_dir():
        if not Path(name, file).is_file():
            return []
        return [local_place(name)]
    snapshots = Path(constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}", "snapshots")
    return [cached_place(name, path) for path in sorted(snapshots.glob(f"*/{file}"))]


def is_hub_blob(link: Path) -> bool:
    """Return whether `link` is how the hub's cache keeps a file: as a link to its contents."""
    if not link.is_symlink():
        return False
    blobs = (link.parent / link.readlink()).parent.resolve()
    return blobs.name == "blobs" and blobs.parent.name.startswith("models--")


def _snapshot(folder: Path) -> Path:
    """Return the root of the cached commit. A model may lie in a subfolder of its repository."""
    return next(path for path in (folder, *folder.parents) if path.parent.name == "snapshots")


def _cache_root(snapshot: Path) -> Path:
    """Return ROOT of `ROOT/models--owner--name/snapshots/COMMIT`."""
    return snapshot.parents[2]


@cache
def _download_side_files(place: Place) -> None:
    """Download the known side files that the cache lacks, once in a process.

    Opening a model fetches only the files that it runs with, and so not its licence.
    """
    missing = _uncached_files(place)
    while True:  # a downloaded file may refer to further ones
        wanted = set(filter(has_known_name, missing)) | (missing & referenced_names(place.folder))
        if not wanted:
            return
        missing -= wanted
        for name in sorted(wanted):
            _download(place, name)


def _uncached_files(place: Place) -> set[str]:
    """Return the files that the hub lists in the place's folder, and that the cache lacks."""
    from huggingface_hub import list_repo_files

    try:
        listed = list_repo_files(place.name, revision=place.commit)
    except Exception as error:  # the hub has many classes for "cannot be reached"
        message = "The hub cannot be reached (%s), so %s has only the files that are in the cache."
        logger.warning(message, type(error).__name__, place.name)
        return set()
    snapshot = _snapshot(place.folder)
    paths = [snapshot / name for name in listed]
    return {
        path.relative_to(place.folder).as_posix()
        for path in paths
        if path.is_relative_to(place.folder) and not path.is_file()
    }


def _download(place: Place, name: str) -> None:
    from huggingface_hub import hf_hub_download

    snapshot = _snapshot(place.folder)
    file = (place.folder / name).relative_to(snapshot).as_posix()
    try:
        hf_hub_download(place.name, file, revision=place.commit, cache_dir=_cache_root(snapshot))
    except Exception as error:
        raise ValueError(
            f"cannot download {file} of {place.name} ({type(error).__name__}); try again, "
            "or set HF_HUB_OFFLINE=1 to go on with the files that are in the cache"
        ) from error
