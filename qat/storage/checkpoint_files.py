"""Finds and reads a pretrained model's weight files, and keeps a model on those very tensors."""

from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn

from qat.storage.dequantize import dequantized
from qat.storage.json_files import read_json
from qat.storage.known_files import CONFIG
from qat.storage.places import Place
from qat.utils.files import MAX_RECORD_BYTES, read_settings
from qat.utils.scratch import Scratch
from qat.utils.shards import INDEX, WEIGHTS
from qat.utils.tensors import read_tensors

# The files that hold or list the weights, in the order in which transformers looks for them.
_ENTRY_FILES = (WEIGHTS, INDEX, "pytorch_model.bin", "pytorch_model.bin.index.json")


class Checkpoint(dict[str, Tensor]):
    """A folder's tensors, mapped from disk and in float."""


_OPEN_CHECKPOINTS: WeakValueDictionary[object, Checkpoint] = WeakValueDictionary()


def read_checkpoint(folder: Path) -> Checkpoint:
    """Return a folder's tensors in float, or none if it has no weight files.

    While anything holds the result, a further call gives it again and dequantizes nothing.
    """
    files = weight_files(folder)
    if not files or files[0].suffix != ".safetensors":
        return Checkpoint(read_stored(folder))
    key = tuple((file.resolve(), file.stat().st_mtime_ns) for file in files if file.is_file())
    checkpoint = _OPEN_CHECKPOINTS.get(key)
    if checkpoint is None:
        config = read_settings(folder / CONFIG, MAX_RECORD_BYTES)
        dtype = torch.bfloat16
        if (config.get("dtype") or config.get("torch_dtype")) == "float16":
            dtype = torch.float16
        quantization = config.get("quantization_config") or {}
        checkpoint = Checkpoint(dequantized(read_stored(folder), quantization, dtype))
        _OPEN_CHECKPOINTS[key] = checkpoint
    return checkpoint


def read_stored(folder: Path) -> dict[str, Tensor]:
    """Return a folder's tensors as its files have them, even if those are codes and scales."""
    tensors: dict[str, Tensor] = {}
    for file in weight_files(folder):
        tensors |= read_weight_file(file)
    return tensors


def read_weight_file(file: Path) -> dict[str, Tensor]:
    """Map a safetensors file, or read a pickled one as plain data."""
    if file.suffix == ".safetensors":
        return read_tensors(file)
    tensors: dict[str, Tensor] = torch.load(file, "cpu", weights_only=True)
    return tensors


def weight_files(folder: Path) -> list[Path]:
    """Return the files that transformers would load, and no others that lie beside them."""
    for name in _ENTRY_FILES:
        if (folder / name).is_file():
            return [folder / file for file in _files_named_by(folder / name)]
    return []


def fetch_weights(place: Place) -> list[Path]:
    """Return the `weight_files` of a place, after downloading them if need be."""
    entry = place.fetch_first(_ENTRY_FILES)
    if entry is None:
        return []
    for name in _files_named_by(entry):
        if place.fetch(name) is None:
            raise ValueError(f"{entry.name} names {name}, which is missing")
    return weight_files(place.folder)


def check_finite(tensors: Mapping[str, Tensor], owner: str) -> None:
    """Refuse a NaN or an infinity. This reads each tensor once, and copies none."""
    for name, tensor in tensors.items():
        # Torch cannot reduce 8-bit floats, which are checked once they are decoded.
        if not tensor.is_floating_point() or tensor.itemsize == 1 or tensor.numel() == 0:
            continue
        extremes = torch.stack(torch.aminmax(tensor.detach()))
        # A single number may be the bound of a clamp, as in Gemma 4, and so infinite.
        if extremes.isnan().any() or (tensor.ndim > 0 and extremes.isinf().any()):
            raise ValueError(f"{name} of {owner} holds a NaN or an infinity; use a sound copy")


def _files_named_by(entry: Path) -> list[str]:
    """Return the names of the shards that an index lists, or of a single weight file itself."""
    if entry.suffix != ".json":
        return [entry.name]
    shards = read_json(entry).get("weight_map")
    if not isinstance(shards, dict):
        raise ValueError(f"{entry} has no weight_map; mend it")
    names = sorted(set(shards.values()))
    for name in names:
        if Path(name).is_absolute() or ".." in Path(name).parts:
            raise ValueError(f"{entry} names {name}, which lies outside the model's folder")
    return names


def usual_dtype(stored: Mapping[str, Tensor]) -> torch.dtype:
    """Return the floating-point dtype that most values have, or fp32 if there are none."""
    counts = Counter({torch.float32: 0})
    for tensor in stored.values():
        if tensor.is_floating_point():
            counts[tensor.dtype] += tensor.numel()
    return counts.most_common(1)[0][0]


def restore_dtypes(model: nn.Module, stored: Mapping[str, Tensor]) -> bool:
    """Give back their own dtype to the tensors that were cast to the usual one on loading.

    A router's fp32 bias in a bf16 model is such a tensor.

    Returns:
        False if the cast has changed a tensor that the model holds under another name or shape.
    """
    usual = usual_dtype(stored)
    if usual == torch.float32:
        return True
    state = model.state_dict(keep_vars=True)
    for name, tensor in stored.items():
        if not tensor.is_floating_point() or tensor.dtype == usual:
            continue
        if name in state and state[name].shape == tensor.shape:
            state[name].data = tensor
        elif not torch.equal(tensor.to(usual).to(tensor.dtype), tensor):
            return False
    return True


def map_the_rest(model: nn.Module, stored: Mapping[str, Tensor]) -> None:
    """Move to disk what transformers has built in memory, such as stacks of experts."""
    mapped = {tensor.data_ptr() for tensor in stored.values()}
    scratch = Scratch()
    for parameter in model.parameters():
        if parameter.data_ptr() not in mapped:
            parameter.data = scratch.keep(parameter.data)
