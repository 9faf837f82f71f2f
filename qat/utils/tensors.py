"""Handles many tensors at once: in safetensors files, in nested arguments and in a model."""

import copy
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.utils._pytree import tree_map  # its public twin needs another package

from qat.utils.staging import staged

T = TypeVar("T")

_FINGERPRINT_VALUES = 4096  # of each parameter


def read_tensors(path: Path) -> dict[str, Tensor]:
    """Map a safetensors file. Its tensors take no memory of ours until they are written to."""
    with _reporting_damage(path):
        return load_file(path)


def untied(state: dict[str, Tensor]) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Split a state dict into what safetensors can write, and the ties that it cannot.

    Returns:
        Each tensor under its first name, contiguous, on the CPU and in a storage of its own; and
        the first name for each further name of a tensor.
    """
    tensors: dict[str, Tensor] = {}
    ties: dict[str, str] = {}
    first_names: dict[int, str] = {}
    storages: set[int] = set()
    for name, tensor in state.items():
        first_name = first_names.setdefault(id(tensor), name)
        if first_name != name:
            ties[name] = first_name
            continue
        tensor = tensor.detach().cpu().contiguous()
        address = tensor.untyped_storage().data_ptr()
        if address in storages:
            tensor = tensor.clone()
        storages.add(address)
        tensors[name] = tensor
    return tensors, ties


def write_tensors(
    path: Path, tensors: Mapping[str, Tensor], metadata: dict[str, str] | None = None
) -> None:
    """Write a safetensors file whole or not at all, as readable to others as any new file."""
    # Detaching makes a new object for each name, so tied tensors are written as copies.
    separate, _ = untied({name: tensor.detach() for name, tensor in tensors.items()})
    with staged(path) as draft:
        draft.touch()
        mode = draft.stat().st_mode
        save_file(separate, draft, metadata)
        draft.chmod(mode)  # safetensors makes it private


def read_metadata(path: Path) -> dict[str, str]:
    """Return the text entries in the header of a safetensors file."""
    with _reporting_damage(path), safe_open(path, "pt") as file:
        return file.metadata() or {}


@contextmanager
def _reporting_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except (SafetensorError, FileNotFoundError) as error:
        raise ValueError(f"{path} is missing, truncated or damaged: {error}") from None


def map_tensors(function: Callable[[Tensor], Tensor], value: T) -> T:
    """Copy `value`, and apply `function` to each tensor in its tuples, lists and dicts."""

    def convert(leaf: object) -> object:
        if isinstance(leaf, Tensor):
            return function(leaf)
        if isinstance(leaf, MutableMapping):  # torch does not look into a model's own classes
            mapping = copy.copy(leaf)
            mapping.update({key: map_tensors(function, part) for key, part in leaf.items()})
            return mapping
        return leaf

    result: T = tree_map(convert, value)
    return result


def fingerprint(model: nn.Module) -> bytes:
    """Return a few values of every parameter, which are enough to tell two checkpoints apart."""
    samples = []
    for parameter in model.parameters():
        values = parameter.detach().flatten()
        stride = max(len(values) // _FINGERPRINT_VALUES, 1)
        samples.append(values[::stride].float().cpu().numpy().tobytes())
    return b"".join(samples)
