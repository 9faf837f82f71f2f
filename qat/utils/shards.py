"""A state dict in the files that the hub expects: one, or several with an index."""

from collections.abc import Mapping
from pathlib import Path

from torch import Tensor

from qat.utils.files import read_settings, write_json
from qat.utils.tensors import read_tensors, write_tensors

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
SHARD_BYTES = 5 * 10**9


def plan_shards(tensors: Mapping[str, Tensor]) -> dict[str, list[str]]:
    """The names of the tensors in each file."""
    from huggingface_hub import split_state_dict_into_shards_factory

    return split_state_dict_into_shards_factory(
        dict(tensors),
        get_storage_size=lambda tensor: tensor.nbytes,
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=SHARD_BYTES,
    ).filename_to_tensors


def write_shards(folder: Path, tensors: Mapping[str, Tensor], **metadata: str) -> None:
    """`metadata` goes to the header of every file."""
    shards = plan_shards(tensors)
    for file, names in shards.items():
        write_tensors(folder / file, {n: tensors[n] for n in names}, {"format": "pt", **metadata})
    if len(shards) > 1:
        places = {name: file for file, names in shards.items() for name in names}
        size = sum(tensor.nbytes for tensor in tensors.values())
        write_json(folder / INDEX, {"metadata": {"total_size": size}, "weight_map": places})


def shard_files(folder: Path) -> list[Path]:
    if (folder / WEIGHTS).is_file() or not (folder / INDEX).is_file():
        return [folder / WEIGHTS]
    names = set(read_settings(folder / INDEX, max_bytes=2**28)["weight_map"].values())
    return [folder / name for name in sorted(names)]


def read_shards(folder: Path) -> dict[str, Tensor]:
    return {k: t for file in shard_files(folder) for k, t in read_tensors(file).items()}
