"""Reading a packed export."""

import json
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor, nn

from qat.layers.base import QuantizedLayer
from qat.layers.packed import PackedWeight, hold_packed
from qat.qtypes import PackedTensor, QType
from qat.qtypes.custom import register_all
from qat.storage import skeleton
from qat.utils.files import check_version
from qat.utils.scratch import Scratch
from qat.utils.shards import read_shards, shard_files
from qat.utils.tensors import read_metadata

FORMAT, VERSION = "qat-packed", 2  # version 1 is one file, with only the model's own names in it


def read_manifest(folder: Path) -> dict[str, Any]:
    path = shard_files(folder)[0]
    try:
        manifest: dict[str, Any] = json.loads(read_metadata(path).get("qat", "{}"))
    except json.JSONDecodeError as error:
        raise ValueError(f"{path} is missing, truncated or damaged: {error}") from None
    check_version(manifest, FORMAT, VERSION, path)
    register_all(manifest.get("formats", {}))
    return manifest


def fill(model: nn.Module, folder: Path, manifest: dict[str, Any], mapped: bool = False) -> None:
    """Give the file's weights to a model whose layers are converted already."""
    tensors = read_state(folder, manifest)
    paths = {module: name for name, module in model.named_modules()}
    for key, entry in manifest["packed"].items():
        layer_name, _, name = key.rpartition(".")
        layer = cast(QuantizedLayer, model.get_submodule(layer_name))
        quantizer = layer.quantizers()[name]
        hold_packed(
            layer, name, stored_weight(tensors, paths[quantizer], entry, quantizer.spec.weight)
        )
    skeleton.fill(
        model,
        {k: t for k, t in tensors.items() if k not in manifest["ties"]},
        manifest["ties"],
        mapped,
    )


def read_state(folder: Path, manifest: dict[str, Any]) -> dict[str, Tensor]:
    """By the model's names, and without what its class does not load."""
    unused, renamed = set(manifest.get("origin", {}).get("unused", ())), manifest.get("renamed", {})
    tensors = {renamed.get(k, k): t for k, t in read_shards(folder).items() if k not in unused}
    scratch = Scratch(2**28)
    tensors |= {name: scratch.keep(tensors[name].float()) for name in manifest["widen"]}
    return tensors | {alias: tensors[source] for alias, source in manifest["ties"].items()}


def stored_weight(
    tensors: dict[str, Tensor], owner: str, entry: dict[str, Any], qtype: QType | None
) -> PackedWeight:
    assert qtype is not None
    parts = {
        k: tensors[f"{owner}.stored.{k}"].view(getattr(torch, t)) for k, t in entry["parts"].items()
    }
    matrices = [
        PackedTensor(
            qtype, tuple(entry["matrix"]), torch.float32, -1, dict(zip(parts, row, strict=True))
        )
        for row in zip(*parts.values(), strict=True)
    ]
    return PackedWeight(matrices, entry["shape"])
