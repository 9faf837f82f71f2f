"""Reads and writes a state dict as the hub expects it: in one file, or in shards with an index."""

from collections.abc import Mapping
from pathlib import Path

from torch import Tensor

from qat.utils.files import MAX_RECORD_BYTES, read_settings, write_json
from qat.utils.tensors import read_tensors, write_tensors

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
SHARD_BYTES = 5 * 10**9


def plan_shards(tensors: Mapping[str, Tensor]) -> dict[str, list[str]]:
    """Return the names of the tensors that go to each file."""
    from huggingface_hub import split_state_dict_into_shards_factory

    return split_state_dict_into_shards_factory(
        dict(tensors),
        get_storage_size=lambda tensor: tensor.nbytes,
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=SHARD_BYTES,
    ).filename_to_tensors


def write_shards(folder: Path, tensors: Mapping[str, Tensor], **metadata: str) -> None:
    """Write the tensors, and an index if they need several files. Each header gets `metadata`."""
    shards = plan_shards(tensors)
    for file, names in shards.items():
        shard = {name: tensors[name] for name in names}
        write_tensors(folder / file, shard, {"format": "pt", **metadata})
    if len(shards) > 1:
        weight_map = {name: file for file, names in shards.items() for name in names}
        size = sum(tensor.nbytes for tensor in tensors.values())
        write_json(folder / INDEX, {"metadata": {"total_size": size}, "weight_map": weight_map})


def shard_files(folder: Path) -> list[Path]:
    """Return the files that hold the folder's tensors. A single file comes before an index."""
    if (folder / WEIGHTS).is_file() or not (folder / INDEX).is_file():
        return [folder / WEIGHTS]
    weight_map = read_settings(folder / INDEX, MAX_RECORD_BYTES)["weight_map"]
    return [folder / name for name in sorted(set(weight_map.values()))]


def read_shards(folder: Path) -> dict[str, Tensor]:
    """Return the folder's tensors, mapped from their files."""
    tensors: dict[str, Tensor] = {}
    for file in shard_files(folder):
        tensors |= read_tensors(file)
    return tensors
