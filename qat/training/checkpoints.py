"""Checkpoints on `torch.distributed.checkpoint`, keyed by name so that any mode can read them.

The schedule, the place in the data and all randomness follow from the step's number.
"""

import pickle
import shutil
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.metadata import Metadata

from qat.training.world import World
from qat.utils.checksums import seal
from qat.utils.files import check_version, read_settings, write_json
from qat.utils.staging import sync_folder

FORMAT, VERSION = "qat-checkpoint", 1
_PROGRESS = "progress.json"
_INDEX = ".metadata"


class Checkpoints:
    """A checkpoint gets its name only once it is whole, and the one before goes only then."""

    def __init__(self, folder: Path, world: World) -> None:
        self.folder, self.world = folder, world

    def latest(self) -> Path | None:
        return max(self.folder.glob("step-*"), key=lambda p: int(p.name[5:]), default=None)

    def trained(self) -> set[str]:
        """The names of the parameters in the latest."""
        path = self.latest()
        keys = _Reader(path).read_metadata().state_dict_metadata if path else ()
        return {key.removeprefix("value/") for key in keys if key.startswith("value/")}

    def save(self, step: int, tensors: Mapping[str, Tensor], progress: dict[str, Any]) -> None:
        draft = self.folder / ".checkpoint.partial"
        with _plain_errors(draft):
            dcp.save(dict(tensors), checkpoint_id=draft, no_dist=self.world.size == 1)
        for path in list(draft.glob(f"__{self.world.rank}_*")):  # Each process has written its own.
            seal(path)
        self.world.wait()

        def commit() -> None:
            older = list(self.folder.glob("step-*"))
            write_json(draft / _PROGRESS, {"format": FORMAT, "version": VERSION, **progress})
            seal(draft / _PROGRESS)
            seal(draft / _INDEX)
            draft.rename(self.folder / f"step-{step}")
            sync_folder(self.folder)
            for path in older:
                shutil.rmtree(path)

        self.world.on_rank_zero(commit)

    def load(self, path: Path, tensors: Mapping[str, Tensor]) -> dict[str, Any]:
        """Fill `tensors` in place, and return the progress. Each process reads for itself."""
        progress: dict[str, Any] = read_settings(path / _PROGRESS, max_bytes=2**28)
        check_version(progress, FORMAT, VERSION, path)
        with _plain_errors(path):
            dcp.load(dict(tensors), storage_reader=_Reader(path), no_dist=True)
        return progress


@contextmanager
def _plain_errors(path: Path) -> Iterator[None]:
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
            yield
    except CheckpointException as error:
        cause = next(iter(error.failures.values()))[0]
        raise ValueError(f"the checkpoint {path} cannot be written or read: {cause}") from error


class _Reader(dcp.FileSystemReader):
    """Torch's reader would unpickle anything that the index names."""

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
    def find_class(self, module: str, name: str) -> object:
        if "." not in name and (
            (module == "torch.distributed.checkpoint.metadata" and name in _INDEX_CLASSES)
            or (module == "torch.distributed.checkpoint.filesystem" and name == "_StorageInfo")
            or (module == "torch.serialization" and name == "_get_layout")
            or (module == "torch" and name in ("Size", "float32", "uint8"))
            or (module in ("pathlib", "pathlib._local") and name in ("PosixPath", "WindowsPath"))
        ):
            return super().find_class(module, name)
        raise pickle.UnpicklingError(f"its index names {module}.{name}")


_INDEX_CLASSES = (
    *("Metadata", "MetadataIndex", "StorageMeta", "TensorStorageMetadata", "TensorProperties"),
    *("ChunkStorageMetadata", "_MEM_FORMAT_ENCODING"),
)
