"""Reading a packed export."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from qat.layers.packed import PackedWeight, hold_packed
from qat.qtypes import PackedTensor
from qat.storage import skeleton
from qat.utils.files import check_version
from qat.utils.tensors import read_tensors

FORMAT, VERSION = "qat-packed", 1
WEIGHTS = "model.safetensors"


def read_manifest(path: Path) -> dict[str, Any]:
    try:
        with safe_open(path, "pt") as file:
            manifest: dict[str, Any] = json.loads((file.metadata() or {}).get("qat", "{}"))
    except (SafetensorError, FileNotFoundError, json.JSONDecodeError) as error:
        raise ValueError(f"{path} is missing, truncated or damaged: {error}") from None
    check_version(manifest, FORMAT, VERSION, path)
    return manifest


def fill(model: nn.Module, path: Path, manifest: dict[str, Any]) -> None:
    """Give the file's weights to a model whose layers are converted already."""
    tensors = read_state(path, manifest)
    paths = {module: name for name, module in model.named_modules()}
    for key, entry in manifest["packed"].items():
        layer_name, _, name = key.rpartition(".")
        layer: Any = model.get_submodule(layer_name)
        quantizer = layer.quantizers()[name]
        hold_packed(
            layer, name, stored_weight(tensors, paths[quantizer], entry, quantizer.spec.weight)
        )
    skeleton.fill(
        model, {k: t for k, t in tensors.items() if k not in manifest["ties"]}, manifest["ties"]
    )


def read_state(path: Path, manifest: dict[str, Any]) -> dict[str, Tensor]:
    tensors = read_tensors(path)
    tensors |= {name: tensors[name].float() for name in manifest["widen"]}
    return tensors | {alias: tensors[source] for alias, source in manifest["ties"].items()}


def stored_weight(
    tensors: dict[str, Tensor], owner: str, entry: dict[str, Any], qtype: Any
) -> PackedWeight:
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
