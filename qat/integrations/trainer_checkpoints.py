"""What a trainer's checkpoints would lack: an adapter's base, and a sharded model's scales.

The callback's entry in `trainer_state.json` says where they were written, and by which run.
"""

import os
import uuid
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from safetensors import safe_open
from torch import nn

from qat.conversion.manifest import Manifest, restore, restore_history
from qat.conversion.save_pretrained import prepared_manifest
from qat.integrations.trainer_fsdp import add_scales, scales_of
from qat.integrations.trainer_stages import put_tensor
from qat.storage import adapter_base
from qat.storage.adapter_files import ADAPTER_CONFIG
from qat.storage.plain_model import plain_copy, unwrapped
from qat.structure.stacks import outermost_pretrained
from qat.utils import fsdp
from qat.utils.files import PathLike, check_version, read_settings, write_json
from qat.utils.scratch import scratch_near
from qat.utils.shards import read_shards
from qat.utils.tensors import read_tensors, write_tensors

if TYPE_CHECKING:
    from transformers import PreTrainedModel, TrainingArguments

SCALES_FORMAT = "qat-scales"
SCALES_VERSION = 1
_SCALES = "quantized-scales.safetensors"


def new_entry(args: "TrainingArguments") -> dict[str, str]:
    """Return where the base goes, and what tells this run's base and scales from any other's."""
    folder = Path(args.output_dir, adapter_base.FOLDER)
    return {"base": str(folder), "base_id": uuid.uuid4().hex}


def write_base(model: Any, entry: Mapping[str, str], args: "TrainingArguments") -> None:
    """Write the base of a PEFT model to the output folder, and have each save hold it."""
    folder = Path(entry["base"]).resolve()
    is_sharded = fsdp.is_fsdp(model)
    with unwrapped(model, originals=True) as (base, _adapters), scratch_near(folder):
        if is_sharded:
            twin = plain_copy(base)
            fsdp.on_rank_zero(lambda: adapter_base.write_base(twin, folder, entry["base_id"]))
        elif args.should_save:
            adapter_base.write_base(base, folder, entry["base_id"])
    keep_base_in_saves(model, folder, entry["base_id"])


def find_base(entry: Mapping[str, str], args: "TrainingArguments", step: int) -> Path:
    """Return the folder of the base on which the adapter of that step's checkpoint has trained."""
    for parent in _folders_of_run(entry, args, step):
        folder = parent / adapter_base.FOLDER
        if adapter_base.base_id(folder) == entry.get("base_id", ""):
            return folder
    raise ValueError(
        f"the checkpoint's adapter needs its base, which was in {entry['base']}; "
        "put the checkpoint in the trainer's output_dir"
    )


def read_base(base: "PreTrainedModel", folder: Path, args: "TrainingArguments") -> None:
    """Give `base` the formats, scales and frozen weights of the base in `folder`."""
    manifest = cast(Manifest, prepared_manifest(folder))
    restore(base, manifest)
    trained = {name for name, parameter in base.named_parameters() if parameter.requires_grad}
    for name, values in read_shards(folder).items():
        if name not in trained:  # LoRA may train biases too, and the checkpoint has those.
            put_tensor(base, name, values, args.device)
    restore_history(base, manifest)


def keep_base_in_saves(model: Any, base: Path, identity: str) -> None:
    """Have a PEFT model's `save_pretrained` put its base, now in `base`, beside the adapter."""
    peft_model = getattr(model, "_orig_mod", model)  # `torch.compile` may have wrapped it
    vars(peft_model)["save_pretrained"] = partial(_save_with_base, peft_model, base, identity)


def write_scales(
    model: nn.Module, entry: Mapping[str, str], args: "TrainingArguments", step: int
) -> None:
    """Add the frozen scales to a sharded model's checkpoint, whose state dict lacks them."""
    scales = scales_of(outermost_pretrained(model) or model)
    metadata = {"format": SCALES_FORMAT, "version": str(SCALES_VERSION), "run": entry["base_id"]}
    write_tensors(Path(args.output_dir, f"checkpoint-{step}", _SCALES), scales, metadata)


def read_scales(
    base: nn.Module, entry: Mapping[str, str], args: "TrainingArguments", step: int
) -> None:
    """Give a prepared model the scales that `write_scales` has added to that step's checkpoint."""
    for folder in _folders_of_run(entry, args, step):
        file = folder / _SCALES
        if not file.is_file():
            continue
        with safe_open(file, "pt") as opened:
            metadata = opened.metadata()
        record = {"format": metadata["format"], "version": int(metadata["version"])}
        check_version(record, SCALES_FORMAT, SCALES_VERSION, file)
        if metadata["run"] == entry.get("base_id"):
            for name, values in read_tensors(file).items():
                put_tensor(base, name, values, args.device)
            return
    raise ValueError(
        f"to resume under FSDP2, the checkpoint must be in the trainer's output_dir, with {_SCALES}"
    )


def _folders_of_run(
    entry: Mapping[str, str], args: "TrainingArguments", step: int
) -> Iterator[Path]:
    """Yield today's output folder and the earlier one, and the checkpoint inside each."""
    outputs = [Path(args.output_dir)]
    if "base" in entry:
        outputs.append(Path(entry["base"]).parent)
    for output in outputs:
        yield output.resolve()
        yield output.resolve() / f"checkpoint-{step}"


def _save_with_base(
    model: Any, base: Path, identity: str, save_directory: PathLike, *args: Any, **kwargs: Any
) -> None:
    """Save the adapter, with its base in a subfolder. `identity` is the base's `base_id`."""
    folder = Path(save_directory, adapter_base.FOLDER).resolve()
    is_writer = kwargs.get("is_main_process", True)
    if is_writer and adapter_base.base_id(folder) != identity:
        if adapter_base.base_id(base) == identity:
            adapter_base.link_base(base, folder)
        elif not fsdp.is_fsdp(model):  # It has been removed or replaced since.
            with unwrapped(model, originals=True) as (original, _adapters):
                adapter_base.write_base(original, folder, identity)
    for config in model.peft_config.values():
        config.base_model_name_or_path = str(folder)  # PEFT reads the base's config as it saves.
    add_scales(model, kwargs)
    type(model).save_pretrained(model, save_directory, *args, **kwargs)
    if not is_writer:
        return
    for adapter_folder in (folder.parent, *(folder.parent / name for name in model.peft_config)):
        _name_base_relatively(adapter_folder / ADAPTER_CONFIG, folder)
    if adapter_base.base_id(folder) != identity:
        raise ValueError(
            f"the adapter is saved without its base, which has gone from {base}; copy "
            f"{adapter_base.FOLDER} from one of this run's checkpoints to {folder.parent}"
        )


def _name_base_relatively(adapter_config: Path, base: Path) -> None:
    """Take this machine's path out of an adapter's config, so that its folder can move."""
    if not adapter_config.is_file():
        return
    settings = read_settings(adapter_config)
    if settings["base_model_name_or_path"] == str(base):
        relative = Path(os.path.relpath(base, adapter_config.parent))
        write_json(adapter_config, settings | {"base_model_name_or_path": relative.as_posix()})
