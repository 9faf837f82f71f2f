"""Training checkpoints, written with `torch.distributed.checkpoint`.

A checkpoint is a folder `step-N`. Its tensors are keyed by parameter name, so that any kind of
parallelism can read what another wrote. It holds no scheduler, data loader or generator: those all
follow from the step's number.
"""

import copy
import pickle
import shutil
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.metadata import Metadata

from qat.training.tensor_writer import TensorWriter
from qat.training.world import World
from qat.utils.checksums import seal
from qat.utils.files import check_version, read_settings, write_json
from qat.utils.staging import sync_folder

FORMAT = "qat-checkpoint"
VERSION = 1
_PROGRESS = "progress.json"
_INDEX = ".metadata"
_DRAFT = ".checkpoint.partial"
_MAX_PROGRESS_BYTES = 2**28  # The file holds the loss of every step.

# All that the pickled index of a checkpoint may name, by module.
_INDEX_GLOBALS = {
    "torch.distributed.checkpoint.metadata": (
        "Metadata",
        "MetadataIndex",
        "StorageMeta",
        "TensorStorageMetadata",
        "TensorProperties",
        "ChunkStorageMetadata",
        "_MEM_FORMAT_ENCODING",
    ),
    "torch.distributed.checkpoint.filesystem": ("_StorageInfo",),
    "torch.serialization": ("_get_layout",),
    "torch": ("Size", "float32", "uint8"),
    "pathlib": ("PosixPath", "WindowsPath"),
    "pathlib._local": ("PosixPath", "WindowsPath"),
}


class _Draft(NamedTuple):
    """A checkpoint that does not have its name yet."""

    step: int
    progress: dict[str, Any]
    writer: TensorWriter


class Checkpoints:
    """The checkpoints in `folder`, of which only the latest is kept.

    A checkpoint gets its name only once it is complete, and the one before is removed only then.
    Every process calls `before_save` before each save, to store what the checkpoint builds on.
    """

    def __init__(
        self, folder: Path, world: World, before_save: Callable[[], object] | None = None
    ) -> None:
        self.folder = folder
        self.world = world
        self.before_save = before_save
        self._draft: _Draft | None = None

    def latest(self) -> Path | None:
        """Return the checkpoint with the highest step, or None if there is none."""
        return max(self.folder.glob("step-*"), key=_step_of, default=None)

    def trained(self) -> set[str]:
        """Return the names of the parameters in the latest checkpoint."""
        path = self.latest()
        if path is None:
            return set()
        keys = _Reader(path).read_metadata().state_dict_metadata
        return {key.removeprefix("value/") for key in keys if key.startswith("value/")}

    def save(
        self,
        step: int,
        tensors: Mapping[str, Tensor],
        progress: dict[str, Any],
        background: bool = False,
    ) -> None:
        """Write `tensors`, and `progress` as JSON. Every process must call this.

        With `background`, the checkpoint counts only after `finish`. The arguments may change as
        soon as this returns.
        """
        self.finish()
        if self.before_save is not None:
            self.before_save()
        writer = TensorWriter(self.folder / _DRAFT, tensors, self.world, background)
        self._draft = _Draft(step, copy.deepcopy(progress), writer)
        if not background:
            self.finish()

    def finish(self) -> None:
        """Wait for a checkpoint that is being written, and name it. Every process must call this.

        Raises:
            ValueError: Some process could not write its part.
        """
        if self._draft is None:
            return
        step, progress, writer = self._draft
        self._draft = None
        writer.finish()
        self.world.on_rank_zero(lambda: self._commit(step, progress))

    def finish_if_written(self) -> None:
        """Do as `finish` if that need not wait for any process's disk."""
        if self._draft is None:
            return
        is_writing = float(self._draft.writer.is_writing())
        if not self.world.sum(torch.full((), is_writing, device=self.world.device)):
            self.finish()

    @contextmanager
    def finishing_on_failure(self) -> Iterator[None]:
        """Let no write outlast an error. A process that is alone still names its checkpoint.

        One of several cannot, since the others may not have met the error.
        """
        try:
            yield
        except BaseException:
            if self.world.size == 1:
                self.finish()
            elif self._draft is not None:
                self._draft.writer.wait()
                self._draft = None
            raise

    def load(self, path: Path, tensors: Mapping[str, Tensor]) -> dict[str, Any]:
        """Fill `tensors` in place, and return the progress. Each process reads for itself."""
        progress: dict[str, Any] = read_settings(path / _PROGRESS, max_bytes=_MAX_PROGRESS_BYTES)
        check_version(progress, FORMAT, VERSION, path)
        with _plain_errors(path):
            dcp.load(dict(tensors), storage_reader=_Reader(path), no_dist=True)
        return progress

    def _commit(self, step: int, progress: dict[str, Any]) -> None:
        """Complete the draft, give it its name, and remove the older checkpoints."""
        draft = self.folder / _DRAFT
        older = list(self.folder.glob("step-*"))
        write_json(draft / _PROGRESS, {"format": FORMAT, "version": VERSION, **progress})
        seal(draft / _PROGRESS)
        seal(draft / _INDEX)
        draft.rename(self.folder / f"step-{step}")
        sync_folder(self.folder)
        for path in older:
            shutil.rmtree(path)


def _step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("step-"))


@contextmanager
def _plain_errors(path: Path) -> Iterator[None]:
    """Turn torch's report of every rank's traceback into a `ValueError` with the first cause."""
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
            yield
    except CheckpointException as error:
        cause, _ = next(iter(error.failures.values()))
        raise ValueError(f"the checkpoint {path} cannot be written or read: {cause}") from error


class _Reader(dcp.FileSystemReader):
    """A reader that is safe on a stranger's checkpoint. Torch's own would unpickle anything."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        try:
            with (path / _INDEX).open("rb") as file:
                self._index: Metadata = _IndexUnpickler(file).load()
        except (OSError, EOFError, pickle.UnpicklingError) as error:
            raise ValueError(f"the checkpoint {path} cannot be read: {error}") from None

    def read_metadata(self, *args: object, **kwargs: object) -> Metadata:
        return self._index


class _IndexUnpickler(pickle.Unpickler):
    """Refuses every class and function that a checkpoint's index has no need of."""

    def find_class(self, module: str, name: str) -> object:
        if name not in _INDEX_GLOBALS.get(module, ()):
            raise pickle.UnpicklingError(f"its index names {module}.{name}")
        return super().find_class(module, name)
