"""A prepared model's `save_pretrained`, which records its formats in the config."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import nn

from qat.conversion.modes import check_merged
from qat.layers.packed import is_packed
from qat.structure.stacks import outermost_pretrained
from qat.utils.files import PathLike, check_version, read_settings

if TYPE_CHECKING:
    from transformers import PreTrainedModel

FORMAT, VERSION = "qat-prepared", 1


def keep_formats_in_saves(model: nn.Module) -> None:
    """Transformers has no hook there, so the outermost of its models gets a method of its own."""
    pretrained = outermost_pretrained(model)
    if pretrained is not None:
        vars(pretrained)["save_pretrained"] = partial(save_pretrained, pretrained)


def save_pretrained(model: "PreTrainedModel", *args: Any, **kwargs: Any) -> None:
    """Save a prepared model as transformers' method of this name does, with its formats."""
    save_prepared(model, {}, *args, **kwargs)


def save_prepared(
    model: "PreTrainedModel", entries: Mapping[str, object], *args: Any, **kwargs: Any
) -> None:
    """Save a prepared model, with further `entries` in its manifest.

    The tensors keep their names in memory, under which `Trainer` loads its checkpoints.
    """
    from qat.conversion.manifest import describe  # which imports the walker, as that does us

    check_merged(model)
    if is_packed(model):
        raise ValueError("a packed model has no master weights to save; use qat.export")
    source = model.config.name_or_path
    source = (prepared_manifest(source) or {"source": source})["source"] if source else None
    manifest = {"format": FORMAT, "version": VERSION, "source": source, **describe(model)}
    model.config.quantization_config = {"quant_method": FORMAT, **manifest, **entries}
    try:
        type(model).save_pretrained(model, *args, **kwargs | {"save_original_format": False})
    finally:
        del model.config.quantization_config


def prepared_manifest(folder: PathLike) -> dict[str, Any] | None:
    """What `save_pretrained` has recorded, if a prepared model wrote this folder."""
    if not (path := Path(folder, "config.json")).is_file():
        return None
    manifest: dict[str, Any] = read_settings(path, 2**28).get("quantization_config") or {}
    if manifest.get("quant_method") != FORMAT:
        return None
    check_version(manifest, FORMAT, VERSION, path)
    return manifest
