"""Makes `from_pretrained` record on a model which files it was opened from.

Since version 5.18, transformers keeps neither the revision nor the cache that it used. An export
needs both, to find that revision's tokenizer, licence and unused tensors. Importing this module
wraps the method. The wrapper only looks in the local cache, and passes everything on as it is,
except for an adapter that holds its own base.
"""

import functools
from pathlib import Path
from typing import Any

from huggingface_hub import try_to_load_from_cache
from transformers.modeling_utils import PreTrainedModel

from qat.integrations.loading import base_inside, with_adapter
from qat.storage.known_files import CONFIG
from qat.storage.places import Place, cached_place, record_source

_original = PreTrainedModel.from_pretrained.__func__


@functools.wraps(_original)
def _from_pretrained(
    cls: type, pretrained_model_name_or_path: Any, *args: Any, **kwargs: Any
) -> Any:
    base = base_inside(pretrained_model_name_or_path, kwargs)
    if base is not None:
        return with_adapter(cls, base, pretrained_model_name_or_path, args, kwargs)
    result = _original(cls, pretrained_model_name_or_path, *args, **kwargs)
    model = result
    if isinstance(result, tuple):  # with `output_loading_info`
        model = result[0]
    name = model.config.name_or_path
    if pretrained_model_name_or_path is not None and name == str(pretrained_model_name_or_path):
        place = _opened_place(name, kwargs)
        if place is not None:
            record_source(model, [place])
    return result


def _opened_place(name: str, options: dict[str, Any]) -> Place | None:
    """Return where `from_pretrained`, called with these options, found the model's config."""
    file = Path(options.get("subfolder") or "", CONFIG)
    if Path(name).exists():
        config = Path(name).absolute() / file
        if not config.is_file():
            return None
        return Place(name, config.parent)
    revision = options.get("revision")
    # An auto class hands on a revision that it has resolved to a commit already.
    revision = getattr(revision, "resolved", revision)
    cached = try_to_load_from_cache(name, file.as_posix(), options.get("cache_dir"), revision)
    if not isinstance(cached, str):
        return None
    return cached_place(name, Path(cached))


PreTrainedModel.from_pretrained = classmethod(_from_pretrained)
