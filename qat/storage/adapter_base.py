"""The quantized base of a LoRA that trained under `QuantizationCallback`.

Such an adapter means Q(W + BA) for the very W that the stages made, and is of no use without it. So
each saved adapter holds its base in a subfolder, as hard links where the file system has them.
"""

import os
import shutil
from pathlib import Path
from typing import TYPE_CHECKING

from qat.conversion.save_pretrained import prepared_manifest, save_prepared
from qat.utils.staging import staged

if TYPE_CHECKING:
    from transformers import PreTrainedModel

FOLDER = "quantized-base"


def base_id(folder: Path) -> str | None:
    """Return what tells the base in `folder` from any other, or None if it holds no base."""
    manifest = prepared_manifest(folder)
    if manifest is None:
        return None
    if "adapter_base" in manifest:
        return str(manifest["adapter_base"])
    if folder.name == FOLDER:  # the first bases had no id, and are known by this name alone
        return ""
    return None


def own_base(adapter: Path, named: str | None) -> Path | None:
    """Return the base that the adapter in this folder holds, given the name in its config.

    That name leads from the adapter's folder. Earlier adapters have the whole path that the base
    had when they were saved.
    """
    if not named or Path(named).name != FOLDER:
        return None
    for folder in (adapter / FOLDER, adapter / named):
        if base_id(folder) is not None:
            return folder.resolve()
    return None


def write_base(model: "PreTrainedModel", folder: Path, identity: str) -> None:
    """Save `model` as a base, in new files: links to an earlier base there keep their contents."""
    with staged(folder) as draft:
        save_prepared(model, {"adapter_base": identity}, draft)


def link_base(source: Path, folder: Path) -> None:
    """Give `folder` the files of the base in `source`."""
    with staged(folder) as draft:
        shutil.copytree(source, draft, copy_function=_link_or_copy)


def _link_or_copy(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copy2(source, target)
