"""Opening what a prepared model's `save_pretrained` wrote, or a PEFT adapter on top of that."""

import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from qat.conversion.manifest import restore, restore_history
from qat.conversion.save_pretrained import prepared_manifest
from qat.storage import adapter_base
from qat.storage.peft_adapter import merge_adapter
from qat.storage.skeleton import fill
from qat.utils.files import read_settings
from qat.utils.shards import read_shards

if TYPE_CHECKING:
    from transformers import PreTrainedModel

RANGES = re.compile(r"quantizer\.\w+_ranges?$")
"""The names of frozen scales."""


def prepared_base(folder: Path) -> Path | None:
    """Return the folder with the weights and formats: this one, or the base of its adapter."""
    candidates = [folder]
    adapter = folder / "adapter_config.json"
    if adapter.is_file():
        named = Path(read_settings(adapter).get("base_model_name_or_path") or folder)
        candidates = [folder / adapter_base.FOLDER, named]
        if named.name == adapter_base.FOLDER:  # the first adapters had their base beside them
            candidates.append(folder.resolve().parent / adapter_base.FOLDER)
    return next((path for path in candidates if prepared_manifest(path)), None)


def fill_prepared(
    model: "PreTrainedModel", folder: Path, base: Path, manifest: dict[str, Any], mapped: bool
) -> None:
    """Give a float model the weights and the formats."""
    if base != folder and adapter_base.base_id(base) is None:
        raise ValueError(
            f"the adapter in {folder} trained in float beside its rounded base, so merging it "
            "would change the model; open it with PEFT, or train it under QuantizationCallback"
        )
    stored, names = read_shards(base), defaultdict[nn.Parameter, list[str]](list)
    weights = {name: tensor for name, tensor in stored.items() if not RANGES.search(name)}
    model.tie_weights()
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names[parameter].append(name)
    alike = (sorted(group, key=lambda name: name not in stored) for group in names.values())
    ties = {alias: kept for kept, *others in alike for alias in others if alias not in stored}
    fill(model, weights, ties, mapped)
    if base != folder:
        dtypes = {name: parameter.dtype for name, parameter in model.named_parameters()}
        merge_adapter(model, str(folder))
        vars(model).pop("peft_config", None)
        for name, parameter in model.named_parameters():  # training rounded the sum so too
            parameter.requires_grad_().data = parameter.data.to(dtypes[name])
    restore(model, manifest)
    fill_ranges(model, stored, manifest)


def fill_ranges(model: nn.Module, stored: Mapping[str, Tensor], manifest: dict[str, Any]) -> None:
    """Give a converted model its frozen scales, in fp32 whatever its own dtype."""
    for key in filter(RANGES.search, stored):
        path, _, name = key.rpartition(".")
        keeper, owner = model.get_submodule(path), model.get_submodule(path.rpartition(".")[0])
        like = next(owner.parameters())
        setattr(keeper, name, stored[key].to("cpu" if like.is_meta else like.device, copy=True))
    restore_history(model, manifest)
