"""Opens what a prepared model's `save_pretrained` wrote, or a PEFT adapter on top of that."""

import re
from collections import defaultdict
from collections.abc import Container, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from torch import Tensor, nn

from qat.conversion.manifest import Manifest, restore, restore_history
from qat.conversion.save_pretrained import prepared_manifest
from qat.storage import adapter_base
from qat.storage.adapter_files import ADAPTER_CONFIG, Adapter
from qat.storage.peft_adapter import merge
from qat.storage.places import local_place
from qat.storage.skeleton import fill
from qat.utils.files import read_settings
from qat.utils.shards import read_shards

if TYPE_CHECKING:
    from transformers import PreTrainedModel

RANGES = re.compile(r"quantizer\.\w+_ranges?$")
"""Matches the state-dict keys of frozen scales."""


def prepared_base(folder: Path) -> Path | None:
    """Return the folder with the weights and formats: this one, or the base of its adapter.

    The result is None if `folder` is neither a prepared checkpoint nor an adapter on one.
    """
    candidates = [folder]
    adapter_config = folder / ADAPTER_CONFIG
    if adapter_config.is_file():
        named = Path(read_settings(adapter_config).get("base_model_name_or_path") or folder)
        candidates = [folder / adapter_base.FOLDER, named]
        if named.name == adapter_base.FOLDER:  # the first adapters had their base beside them
            candidates.append(folder.resolve().parent / adapter_base.FOLDER)
    return next((path for path in candidates if prepared_manifest(path)), None)


def fill_prepared(
    model: "PreTrainedModel", folder: Path, base: Path, manifest: Manifest, mapped: bool
) -> None:
    """Give a float model the weights, formats and scales of the checkpoint in `folder`.

    Args:
        model: It is changed in place, and may be on the meta device.
        folder: A prepared checkpoint, or an adapter on one, which is merged.
        base: What `prepared_base` gives for `folder`.
        manifest: The manifest in `base`.
        mapped: Whether the tensors stay in their files.
    """
    is_adapter = base != folder
    if is_adapter and adapter_base.base_id(base) is None:
        raise ValueError(
            f"the adapter in {folder} trained in float beside its rounded base, so merging it "
            "would change the model; open it with PEFT, or train it under QuantizationCallback"
        )
    stored = read_shards(base)
    weights = {name: tensor for name, tensor in stored.items() if not RANGES.search(name)}
    model.tie_weights()
    fill(model, weights, _omitted_ties(model, stored), mapped)
    if is_adapter:
        _merge_as_trained(model, folder)
    restore(model, manifest)
    fill_ranges(model, stored, manifest)


def fill_ranges(model: nn.Module, stored: Mapping[str, Tensor], manifest: Manifest) -> None:
    """Give a converted model its frozen scales, in fp32 whatever its own dtype, and its history."""
    for key in filter(RANGES.search, stored):
        observer_name, _, name = key.rpartition(".")
        layer = model.get_submodule(observer_name.rpartition(".")[0])
        parameter = next(layer.parameters())
        device = "cpu" if parameter.is_meta else parameter.device
        setattr(model.get_submodule(observer_name), name, stored[key].to(device, copy=True))
    restore_history(model, manifest)


def _omitted_ties(model: nn.Module, stored: Container[str]) -> dict[str, str]:
    """Map each name of a tied parameter that transformers did not save to the one that it did."""
    names_by_parameter: dict[nn.Parameter, list[str]] = defaultdict(list)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names_by_parameter[parameter].append(name)
    ties = {}
    for names in names_by_parameter.values():
        saved_name = next((name for name in names if name in stored), names[0])
        for name in names:
            if name != saved_name and name not in stored:
                ties[name] = saved_name
    return ties


def _merge_as_trained(model: "PreTrainedModel", folder: Path) -> None:
    """Merge the adapter in `folder`, and round each sum to its weight's dtype, as training did."""
    dtypes = {name: parameter.dtype for name, parameter in model.named_parameters()}
    merge(model, Adapter(local_place(folder)))
    for name, parameter in model.named_parameters():
        parameter.requires_grad_()
        parameter.data = parameter.data.to(dtypes[name])
