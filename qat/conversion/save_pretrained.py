"""A prepared model's `save_pretrained`, which records the model's manifest in its config."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NotRequired

from torch import nn

from qat.conversion.description import Manifest, describe
from qat.conversion.modes import check_merged
from qat.layers.packed import is_packed
from qat.structure.stacks import outermost_pretrained
from qat.utils.files import MAX_RECORD_BYTES, PathLike, check_version, read_settings

if TYPE_CHECKING:
    from transformers import PreTrainedModel

FORMAT = "qat-prepared"
VERSION = 2  # version 1 has no "kv_windows"


class PreparedManifest(Manifest):
    """The `quantization_config` in the `config.json` that a prepared model saves."""

    format: str
    version: int
    source: str | None
    """The folder or hub name of the float model that it was made from."""
    revision: NotRequired[str | None]
    """That model's commit on the hub."""
    adapter_base: NotRequired[str]
    """A unique id, if it is the base of a LoRA adapter."""


def keep_formats_in_saves(model: nn.Module) -> None:
    """Make `save_pretrained` of the outermost transformers model in `model` keep its formats."""
    pretrained = outermost_pretrained(model)
    if pretrained is not None:
        # Transformers has no hook for saving, so the instance gets a method of its own.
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
    check_merged(model)
    if is_packed(model):
        raise ValueError("a packed model has no master weights to save; use qat.export")
    source, revision = _float_source(model)
    model.config.quantization_config = {
        "quant_method": FORMAT,
        "format": FORMAT,
        "version": VERSION,
        "source": source,
        "revision": revision,
        **describe(model),
        **entries,
    }
    kwargs["save_original_format"] = False
    try:
        type(model).save_pretrained(model, *args, **kwargs)
    finally:
        del model.config.quantization_config


def prepared_manifest(folder: PathLike) -> PreparedManifest | None:
    """Return the manifest in `folder`, if a prepared model's `save_pretrained` wrote it."""
    path = Path(folder, "config.json")
    if not path.is_file():
        return None
    manifest: Any = read_settings(path, MAX_RECORD_BYTES).get("quantization_config") or {}
    if manifest.get("quant_method") != FORMAT:
        return None
    check_version(manifest, FORMAT, VERSION, path)
    return manifest


def _float_source(model: "PreTrainedModel") -> tuple[str | None, str | None]:
    """Return the name and the commit of the float model, also through an earlier checkpoint."""
    name = model.config.name_or_path
    if not name:
        return None, None
    checkpoint = prepared_manifest(name)
    if checkpoint is not None:
        return checkpoint["source"], checkpoint.get("revision")
    return name, getattr(model.config, "_commit_hash", None)
