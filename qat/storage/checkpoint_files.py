"""Keeping a pretrained model on the very tensors of its safetensors files."""

from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn

from qat.storage.dequantize import dequantized
from qat.utils.files import read_settings
from qat.utils.scratch import Scratch
from qat.utils.shards import INDEX, WEIGHTS, read_shards, shard_files


class Checkpoint(dict[str, Tensor]):
    """A folder's tensors, mapped from disk and in float."""


_OPEN: WeakValueDictionary[object, Checkpoint] = WeakValueDictionary()


def read_checkpoint(folder: Path) -> Checkpoint:
    """Empty if there are no weights. While one is held, it is not dequantized again."""
    if not (first := shard_files(folder)[0]).is_file():
        parts = sorted(folder.glob("pytorch_model*.bin"))
        states = (torch.load(part, "cpu", weights_only=True) for part in parts)
        return Checkpoint({name: tensor for state in states for name, tensor in state.items()})
    key = first.resolve(), first.stat().st_mtime_ns
    if (found := _OPEN.get(key)) is None:
        config = read_settings(folder / "config.json", 2**28)
        half = (config.get("dtype") or config.get("torch_dtype")) == "float16"
        settings, dtype = config.get("quantization_config") or {}, torch.bfloat16
        found = _OPEN[key] = Checkpoint(
            dequantized(read_shards(folder), settings, torch.float16 if half else dtype)
        )
    return found


def folder_of(name: str) -> Path | None:
    """Where the safetensors files are, downloaded if need be; None if the model has none."""
    from transformers.utils import cached_file

    for file in (WEIGHTS, INDEX):
        try:
            found = cached_file(name, file)
        except OSError:
            continue
        if found is not None:
            for shard in shard_files(Path(found).parent):
                cached_file(name, shard.name)
            return Path(found).parent
    return None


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
