"""Tensors in bulk: in safetensors files, in nested arguments and in a model."""

import copy
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.utils._pytree import tree_map  # its public twin needs another package

from qat.utils.files import staged

T = TypeVar("T")


def read_tensors(path: Path) -> dict[str, Tensor]:
    """Mapped from the file, so they take no memory of ours until they are written to."""
    with _readable(path):
        return load_file(path)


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


def write_tensors(
    path: Path, tensors: Mapping[str, Tensor], metadata: dict[str, str] | None = None
) -> None:
    """Whole or not at all, and as readable to others as any new file."""
    with staged(path) as draft:
        draft.touch()
        mode = draft.stat().st_mode
        save_file(untied({k: t.detach() for k, t in tensors.items()})[0], draft, metadata)
        draft.chmod(mode)  # safetensors makes it private


def read_metadata(path: Path) -> dict[str, str]:
    with _readable(path), safe_open(path, "pt") as file:
        return file.metadata() or {}


@contextmanager
def _readable(path: Path) -> Iterator[None]:
    try:
        yield
    except (SafetensorError, FileNotFoundError) as error:
        raise ValueError(f"{path} is missing, truncated or damaged: {error}") from None


def map_tensors(function: Callable[[Tensor], Tensor], value: T) -> T:
    """A copy of `value`, with `function` applied to each tensor in its tuples, lists and dicts."""

    def convert(leaf: object) -> object:
        if isinstance(leaf, MutableMapping):  # of a model's own class
            twin = copy.copy(leaf)
            twin.update({key: map_tensors(function, part) for key, part in leaf.items()})
            return twin
        return function(leaf) if isinstance(leaf, Tensor) else leaf

    result: T = tree_map(convert, value)
    return result


def fingerprint(model: nn.Module) -> bytes:
    """A few values of every parameter: enough to tell two checkpoints apart."""
    rows = (parameter.detach().flatten() for parameter in model.parameters())
    return b"".join(v[:: max(len(v) // 4096, 1)].float().cpu().numpy().tobytes() for v in rows)
