"""Reads a packed export: the codes and scales of quantized weights, beside the float tensors."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NotRequired, TypedDict, cast

import torch
from torch import Tensor, nn

from qat.conversion.manifest import Manifest
from qat.layers.base import QuantizedLayer
from qat.layers.packed import PackedWeight, hold_packed
from qat.qtypes import PackedTensor, QType
from qat.qtypes.custom import register_all
from qat.storage import skeleton
from qat.utils.files import check_version
from qat.utils.scratch import Scratch
from qat.utils.shards import read_shards, shard_files
from qat.utils.tensors import read_metadata

FORMAT = "qat-packed"
# Version 2 has no "kv_windows". Version 1 is one file, with only the model's own names in it.
VERSION = 3
_UPCAST_BYTES_IN_MEMORY = 2**28  # further upcast tensors go to disk


class PackedEntry(TypedDict):
    """Describes one packed weight, which is a stack of matrices if it belongs to experts."""

    shape: list[int]
    """The parameter's shape."""
    matrix: list[int]
    """The shape of each matrix."""
    parts: dict[str, str]
    """The dtype of each of its tensors, such as the codes and the scales."""


class PackedManifest(Manifest):
    """The JSON in the header of each weight file of a packed export."""

    format: str
    version: int
    packed: dict[str, PackedEntry]
    """The packed weights, by the names of their parameters."""
    ties: dict[str, str]
    """The stored name for each further name of a tensor."""
    widen: list[str]
    """The fp32 tensors that are stored in a narrower dtype, which holds them exactly."""
    renamed: NotRequired[dict[str, str]]
    """The model's name for each tensor that is stored under its source's."""
    origin: NotRequired[dict[str, Any]]
    """What `Origin.record` gave."""


def read_manifest(folder: Path) -> PackedManifest:
    """Read an export's manifest, and register the number formats that it defines."""
    path = shard_files(folder)[0]
    try:
        manifest: PackedManifest = json.loads(read_metadata(path).get("qat", "{}"))
    except json.JSONDecodeError as error:
        raise ValueError(f"{path} is missing, truncated or damaged: {error}") from None
    check_version(manifest, FORMAT, VERSION, path)
    register_all(manifest.get("formats", {}))
    return manifest


def unused_names(manifest: PackedManifest) -> set[str]:
    """Return the names of the stored tensors that the model's class does not load."""
    return set(manifest.get("origin", {}).get("unused", ()))


def fill(model: nn.Module, folder: Path, manifest: PackedManifest, mapped: bool = False) -> None:
    """Give an export's weights to a model whose layers are converted already.

    With `mapped`, the tensors stay in their files.
    """
    tensors = read_state(folder, manifest)
    module_names = {module: name for name, module in model.named_modules()}
    for key, entry in manifest["packed"].items():
        layer_name, _, name = key.rpartition(".")
        layer = cast(QuantizedLayer, model.get_submodule(layer_name))
        quantizer = layer.quantizers()[name]
        weight = stored_weight(tensors, module_names[quantizer], entry, quantizer.spec.weight)
        hold_packed(layer, name, weight)
    ties = manifest["ties"]
    distinct = {name: tensor for name, tensor in tensors.items() if name not in ties}
    skeleton.fill(model, distinct, ties, mapped)


def read_state(folder: Path, manifest: PackedManifest) -> dict[str, Tensor]:
    """Return the tensors that the model loads, under its own names and in its own dtypes."""
    unused = unused_names(manifest)
    renamed = manifest.get("renamed", {})
    tensors = {
        renamed.get(name, name): tensor
        for name, tensor in read_shards(folder).items()
        if name not in unused
    }
    scratch = Scratch(_UPCAST_BYTES_IN_MEMORY)
    for name in manifest["widen"]:
        tensors[name] = scratch.keep(tensors[name].float())
    for alias, stored_name in manifest["ties"].items():
        tensors[alias] = tensors[stored_name]
    return tensors


def stored_weight(
    tensors: Mapping[str, Tensor], quantizer_name: str, entry: PackedEntry, qtype: QType | None
) -> PackedWeight:
    """Assemble a packed weight from the tensors that are stored under its quantizer's name."""
    assert qtype is not None
    stacks = {
        part: tensors[f"{quantizer_name}.stored.{part}"].view(getattr(torch, dtype))
        for part, dtype in entry["parts"].items()
    }
    matrices = []
    for matrix_parts in zip(*stacks.values(), strict=True):  # a stack has a row for each matrix
        parts = dict(zip(stacks, matrix_parts, strict=True))
        matrices.append(PackedTensor(qtype, tuple(entry["matrix"]), torch.float32, -1, parts))
    return PackedWeight(matrices, entry["shape"])
