"""Keeping a pretrained model on the very tensors of its safetensors files."""

from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn

from qat.storage.dequantize import dequantized
from qat.storage.json_files import read_json
from qat.storage.places import Place
from qat.utils.files import read_settings
from qat.utils.scratch import Scratch
from qat.utils.shards import INDEX, WEIGHTS
from qat.utils.tensors import read_tensors

# In the order in which transformers looks for them.
_ENTRY_FILES = (WEIGHTS, INDEX, "pytorch_model.bin", "pytorch_model.bin.index.json")


class Checkpoint(dict[str, Tensor]):
    """A folder's tensors, mapped from disk and in float."""


_OPEN: WeakValueDictionary[object, Checkpoint] = WeakValueDictionary()


def read_checkpoint(folder: Path) -> Checkpoint:
    """Empty if there are no weights. While one is held, it is not dequantized again."""
    files = weight_files(folder)
    if not files or files[0].suffix != ".safetensors":
        return Checkpoint(read_stored(folder))
    key = tuple((file.resolve(), file.stat().st_mtime_ns) for file in files if file.is_file())
    if (found := _OPEN.get(key)) is None:
        config = read_settings(folder / "config.json", 2**28)
        half = (config.get("dtype") or config.get("torch_dtype")) == "float16"
        settings, dtype = config.get("quantization_config") or {}, torch.bfloat16
        found = _OPEN[key] = Checkpoint(
            dequantized(read_stored(folder), settings, torch.float16 if half else dtype)
        )
    return found


def read_stored(folder: Path) -> dict[str, Tensor]:
    """The tensors as the files have them."""
    tensors: dict[str, Tensor] = {}
    for file in weight_files(folder):
        if file.suffix == ".safetensors":
            tensors |= read_tensors(file)
        else:
            tensors |= torch.load(file, "cpu", weights_only=True)
    return tensors


def weight_files(folder: Path) -> list[Path]:
    """The files that transformers would load, and no others that lie beside them."""
    for name in _ENTRY_FILES:
        if (folder / name).is_file():
            return [folder / file for file in _files_named_by(folder / name)]
    return []


def fetch_weights(place: Place) -> list[Path]:
    """`weight_files`, downloaded if need be."""
    entry = next(filter(None, map(place.fetch, _ENTRY_FILES)), None)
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
        if tensor.is_floating_point() and tensor.itemsize > 1 and tensor.numel():
            extremes = torch.stack(torch.aminmax(tensor.detach()))
            # A single number may be the bound of a clamp, as in Gemma 4, and so infinite.
            if extremes.isnan().any() or (tensor.ndim > 0 and extremes.isinf().any()):
                raise ValueError(f"{name} of {owner} holds a NaN or an infinity; use a sound copy")


def _files_named_by(entry: Path) -> list[str]:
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
    counts: Counter[torch.dtype] = Counter({torch.float32: 0})
    for tensor in stored.values():
        counts[tensor.dtype] += tensor.numel() * tensor.is_floating_point()
    return counts.most_common(1)[0][0]


def restore_dtypes(model: nn.Module, stored: Mapping[str, Tensor]) -> bool:
    """Undo the cast of tensors that are not of the usual dtype, such as a router's fp32 bias.
    False if the model has renamed one."""
    usual, state = usual_dtype(stored), model.state_dict(keep_vars=True)
    for name, tensor in stored.items():
        if usual != torch.float32 and tensor.is_floating_point() and tensor.dtype != usual:
            if name in state and state[name].shape == tensor.shape:
                state[name].data = tensor
            elif not torch.equal(tensor.to(usual).to(tensor.dtype), tensor):
                return False
    return True


def map_the_rest(model: nn.Module, stored: Mapping[str, Tensor]) -> None:
    """Move to disk what transformers has built in memory, such as stacks of experts."""
    mapped, scratch = {tensor.data_ptr() for tensor in stored.values()}, Scratch()
    for parameter in model.parameters():
        if parameter.data_ptr() not in mapped:
            parameter.data = scratch.keep(parameter.data)
