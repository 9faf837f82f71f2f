"""Tensors in safetensors files."""

from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor


def read_tensors(path: Path) -> dict[str, Tensor]:
    try:
        return load_file(path)
    except (SafetensorError, FileNotFoundError) as error:
        raise ValueError(f"{path} is missing, truncated or damaged: {error}") from None


def untied(state: dict[str, Tensor]) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Each tensor once, ready for safetensors, and the first name of each further one."""
    first: dict[int, str] = {}
    tensors, ties, storages = {}, {}, set()
    for name, tensor in state.items():
        if first.setdefault(id(tensor), name) != name:
            ties[name] = first[id(tensor)]
            continue
        tensor = tensor.detach().cpu().contiguous()
        address = tensor.untyped_storage().data_ptr()
        tensors[name] = tensor.clone() if address in storages else tensor
        storages.add(address)
    return tensors, ties
