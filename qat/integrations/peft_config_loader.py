"""Makes PEFT find the base that an adapter holds in its own folder, wherever that folder is.

PEFT would look for it from the working directory. Importing this module wraps the method that reads
an adapter's config, which changes the name of such a base and nothing else.
"""

import functools
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from peft.config import PeftConfigMixin

_HUB_OPTIONS = ("revision", "cache_dir", "token", "local_files_only")

_original = PeftConfigMixin.from_pretrained.__func__


@functools.wraps(_original)
def _from_pretrained(
    cls: type, pretrained_model_name_or_path: Any, subfolder: str | None = None, **kwargs: Any
) -> Any:
    from qat.storage.adapter_base import FOLDER, own_base  # not while PEFT is half imported

    config = _original(cls, pretrained_model_name_or_path, subfolder, **kwargs)
    named = config.base_model_name_or_path
    root = Path(pretrained_model_name_or_path)
    if named == FOLDER and not root.is_dir():
        options = {name: kwargs[name] for name in _HUB_OPTIONS if name in kwargs}
        files = Path(subfolder or "", FOLDER, "*").as_posix()
        root = Path(snapshot_download(root.as_posix(), allow_patterns=files, **options))
    base = own_base(root / (subfolder or ""), named)
    if base is not None:
        config.base_model_name_or_path = str(base)
    return config


PeftConfigMixin.from_pretrained = classmethod(_from_pretrained)
