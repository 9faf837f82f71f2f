"""`export`, and what all targets share: checks first, a staged write, and reading it back.

A target is a module with:
- `nearest(spec)`: the closest `LayerSpec` that its runtime computes exactly;
- `obstacle(layer)`: why else it cannot hold a layer, or None;
- `check(model, tokenizer)`: raises if it cannot hold the model as a whole;
- `write(model, path, tokenizer)` and `verify(model, path)`.
"""

import importlib
import logging
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import nn

from qat.conversion.modes import check_merged, check_prepared, quantized_layers, tensor_scaled
from qat.conversion.prepare import reconfigure
from qat.layers import LayerSpec
from qat.storage import packed
from qat.storage.pretrained import load_tokenizer
from qat.storage.saved import MANIFEST
from qat.utils.files import PathLike, staged

logger = logging.getLogger(__name__)

# Each target's module, and the library and extra that it needs.
TARGETS = {
    "packed": ("packed", None),
    "compressed-tensors": ("compressed", "compressed_tensors"),
    "gguf": ("gguf.exporter", "gguf"),
}


@dataclass(frozen=True)
class Exported:
    path: Path
    format: str
    nbytes: int
    """Everything that was written."""
    bits: float
    """Stored bits for each quantized weight, scales included."""

    def __str__(self) -> str:
        return (
            f"Wrote and verified {self.path} ({self.format}): {self.nbytes / 1e6:,.1f} MB, "
            f"{self.bits:.2f} bits for each quantized weight."
        )


@torch.no_grad()
def export(
    model: nn.Module,
    path: PathLike,
    format: str = "packed",
    *,
    tokenizer: Any = None,
    overwrite: bool = False,
) -> Exported:
    """Write the very codes and scales that `model` computes with, and check them on disk.

    `format` is "packed" or "compressed-tensors", which write a folder, or "gguf", which writes a
    file. The tokenizer is by default the one beside the model's own files. If this raises,
    nothing at `path` has changed.
    """
    target, path = target_of(format), Path(path)
    if path.exists() and (path.is_file() or any(path.iterdir())):
        if not overwrite:
            raise ValueError(f"{path} exists; choose another path, or ask to overwrite it")
        if path.is_dir() and (format == "gguf" or not _is_export(path)):
            raise ValueError(f"{path} is a folder that no export made, so it is not overwritten")
    tokenizer = _own_tokenizer(model) if tokenizer is None else tokenizer
    check(model, format, tokenizer)
    check_merged(model)
    if format != "packed":
        for name, keeper in tensor_scaled(model).items():
            if keeper.input_range is None:
                raise ValueError(
                    f"{name} has a dynamic input scale; call qat.calibrate_inputs first"
                )
    with staged(path) as draft:
        stored_bytes, weights = target.write(model, draft, tokenizer)
        target.verify(model, draft)
    files = [p for p in path.rglob("*") if p.is_file()] if path.is_dir() else [path]
    size = sum(file.stat().st_size for file in files)
    return Exported(path, format, size, 8 * stored_bytes / max(weights, 1))


def check(model: nn.Module, format: str, tokenizer: Any) -> None:
    """Refuse, by layer name, what the target cannot hold."""
    target, layers = target_of(format), quantized_layers(model)
    check_prepared(model)
    problems = defaultdict(list)
    for name, layer in layers.items():
        spec = _forward(layer.spec)
        if (nearest := target.nearest(spec)) != spec:
            problems[f"{spec}; the nearest that would work is {nearest}"].append(name)
        elif obstacle := target.obstacle(layer):
            problems[obstacle].append(name)
    if format != "packed":
        for name, module in model.named_modules():
            if getattr(module, "kv_quantizer", None) is not None:
                problems["quantized keys and values; leave out `kv`"].append(name)
            if hasattr(module, "base_layer"):
                problems["a PEFT adapter; qat's own LoRA mode merges exactly"].append(name)
    if problems:
        lines = [
            f"{names[0]}{f' and {len(names) - 1} more' if names[1:] else ''}: {problem}"
            for problem, names in problems.items()
        ]
        raise ValueError(f"{format} cannot hold {'. Nor '.join(lines)}")
    target.check(model, tokenizer)


def adapt(model: nn.Module, format: str, share_scales: bool) -> None:
    """Give each layer the runtime's variant of its formats: its scale rules and scale types."""
    served = getattr(target_of(format), "as_served", None)
    if served is None:
        return
    layers = quantized_layers(model)
    specs = {name: served(layer.spec) for name, layer in layers.items()}
    for old, new in {layers[name].spec: spec for name, spec in specs.items()}.items():
        if old != new:
            logger.info("For %s, %s becomes %s.", format, old, new)
    reconfigure(model, specs, share_scales)


def target_of(format: str) -> ModuleType:
    if format not in TARGETS:
        raise ValueError(f"unknown export format {format!r}; choose from {', '.join(TARGETS)}")
    module, library = TARGETS[format]
    try:
        return importlib.import_module(f"qat.exporters.{module}")
    except ImportError as error:
        if library is None or not (error.name or "").startswith(library):
            raise
        raise ValueError(f"this export needs a library; run: pip install {format}") from None


def _forward(spec: LayerSpec) -> LayerSpec:
    """Without what only backward uses."""
    backward: dict[str, Any] = dict.fromkeys(
        ("grad", "dx_grad", "dx_weight", "dw_grad", "dw_input")
    )
    return replace(spec, hadamard=False, **backward)


def _is_export(folder: Path) -> bool:
    plain = all(p.is_file() or p.name == "additional_chat_templates" for p in folder.iterdir())
    marks = (folder / MANIFEST, folder / "config.json")
    texts = (mark.read_text(errors="replace") for mark in marks if mark.is_file())
    return plain and any(packed.FORMAT in text or "quantization_config" in text for text in texts)


def _own_tokenizer(model: nn.Module) -> Any:
    name = getattr(getattr(model, "config", None), "name_or_path", "")
    if not name or not hasattr(model, "generate"):
        return None
    try:
        return load_tokenizer(name)
    except ValueError as error:
        logger.warning("Exporting without a tokenizer: %s", error)
        return None
