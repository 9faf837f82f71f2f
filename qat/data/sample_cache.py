"""The cache of sampled text, under a key of everything that decides the sample."""

import json
import os
from collections.abc import Iterable
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch
import xxhash
from safetensors import SafetensorError
from torch import Tensor

from qat.data.generation import Tokens
from qat.utils.tensors import read_metadata, read_tensors, write_tensors

if TYPE_CHECKING:
    from transformers import PreTrainedModel

FORMAT = "qat-samples"
# The version is part of the key. Raise it when a change to sampling gives other tokens.
VERSION = 5


def key_of(model: "PreTrainedModel", request: object) -> str:
    """Return a hash of the `request`, and of the model's tensors and settings."""
    facts = [VERSION, request, _settings(model)]
    tensors = chain(model.named_parameters(), model.named_buffers())
    return _digest(json.dumps(facts, default=repr), tensors)


def read(key: str) -> list[Tokens] | None:
    """Return the rows under this key, unless they are missing or damaged."""
    path = _path(key)
    try:
        tensors = read_tensors(path)
        is_intact = read_metadata(path)["checksum"] == _checksum(key, tensors)
    except (ValueError, KeyError, OSError):
        return None
    if not is_intact:
        return None
    return np.split(tensors["tokens"].clone().numpy(), tensors["ends"][:-1].tolist())


def write(key: str, rows: list[Tokens]) -> None:
    """Store rows under this key, if the cache can be written."""
    tensors = {
        "tokens": torch.from_numpy(np.concatenate(rows)),
        "ends": torch.tensor([len(row) for row in rows]).cumsum(0),
    }
    metadata = {"format": FORMAT, "version": str(VERSION), "checksum": _checksum(key, tensors)}
    with suppress(OSError, SafetensorError):  # a run does not depend on its cache
        write_tensors(_path(key), tensors, metadata)


def cache_folder() -> Path:
    """Return `$QAT_CACHE`, or else the folder `qat` in the user's cache."""
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    return Path(os.environ.get("QAT_CACHE") or user_cache / "qat").expanduser()


def _path(key: str) -> Path:
    return cache_folder() / f"samples-{key}.safetensors"


def _checksum(key: str, tensors: dict[str, Tensor]) -> str:
    return _digest(key, sorted(tensors.items()))


def _digest(text: str, tensors: Iterable[tuple[str, Tensor]]) -> str:
    digest = xxhash.xxh3_128(text.encode())
    for name, tensor in tensors:
        digest.update(repr((name, tensor.dtype, tensor.shape)).encode())
        digest.update(_bytes(tensor))
    return digest.hexdigest()


def _bytes(tensor: Tensor) -> memoryview:
    return tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data


def _settings(model: "PreTrainedModel") -> list[object]:
    """Return what decides a model's outputs, beside its tensors."""
    config = model.config.to_dict()
    config.pop("_name_or_path", None)  # a model that is moved samples the same text
    # The config has no public names for these, and leaves them out of its dictionary.
    text_config = model.config.get_text_config()
    attention = getattr(text_config, "_attn_implementation", None)
    experts = getattr(text_config, "_experts_implementation", None)
    # The module of a model's own code is named after that code's hash.
    code = type(model).__module__
    return [code, repr(model), config, model.generation_config.to_dict(), attention, experts]


def platform(device: torch.device) -> list[object]:
    """Return what decides the last bits of the logits, and so now and then a token."""
    import transformers

    facts: list[object] = [torch.__version__, transformers.__version__, device.type]
    if device.type == "cpu":
        facts += [torch.backends.cpu.get_cpu_capability(), torch.get_num_threads()]
        facts.append(torch.backends.mkldnn.matmul.fp32_precision)  # type: ignore[attr-defined]
    elif device.type == "cuda":
        facts += [torch.cuda.get_device_name(device), torch.backends.cuda.matmul.fp32_precision]
    if torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type):
        facts.append(torch.get_autocast_dtype(device.type))
    return facts
