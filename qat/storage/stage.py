"""A finished stage of a run, as what differs from the float model."""

import json
from pathlib import Path
from typing import TYPE_CHECKING

from torch import nn

from qat.conversion.manifest import describe, restore, restore_history
from qat.layers.ranges import Observer
from qat.storage.saved import MANIFEST, open_saved
from qat.storage.stores import adopt_blocks
from qat.utils.checksums import seal
from qat.utils.files import check_version
from qat.utils.tensors import read_metadata, read_tensors, write_tensors

if TYPE_CHECKING:
    from transformers import PreTrainedModel


FORMAT, VERSION = "qat-stage", 1
_RECORD = "stage.safetensors"


def save_stage(model: nn.Module, folder: Path) -> None:
    """The formats and the small ranges. A `FileStore` has put any changed blocks there already."""
    state = model.state_dict()
    keepers = [(n, m) for n, m in model.named_modules() if isinstance(m, Observer)]
    names = [f"{n}.{r}" for n, m in keepers for r in m.RANGES if r != "block_ranges"]
    manifest = {"format": FORMAT, "version": VERSION, **describe(model)}
    manifest["blocks"] = len(list(folder.glob("block-*")))
    ranges = {name: state[name] for name in names if name in state}
    write_tensors(folder / _RECORD, ranges, {"qat": json.dumps(manifest)})
    seal(folder / _RECORD)


def open_stage(folder: Path, model: "PreTrainedModel") -> "PreTrainedModel":
    """Converts the float `model`, and lets it rest on the stage's files."""
    if (folder / MANIFEST).is_file():  # the first release saved the whole model
        return open_saved(folder, model, mapped=True)
    manifest = json.loads(read_metadata(folder / _RECORD).get("qat", "{}"))
    check_version(manifest, FORMAT, VERSION, folder / _RECORD)
    restore(model, manifest)
    if manifest["blocks"] != len(list(folder.glob("block-*"))):
        raise ValueError(f"{folder} has lost some of its blocks; start the run again")
    adopt_blocks(folder, model)
    for key, values in read_tensors(folder / _RECORD).items():
        owner, _, name = key.rpartition(".")
        setattr(model.get_submodule(owner), name, values.clone())
    restore_history(model, manifest)
    return model
