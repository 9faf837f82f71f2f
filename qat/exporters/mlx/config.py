"""The `config.json` of an MLX folder: the source's, with what mlx-lm reads in other places."""

import json
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from qat.exporters.mlx.families import FAMILIES, derived_settings
from qat.exporters.mlx.schemes import scheme_of
from qat.qtypes import QType
from qat.storage.configs import older_rope_keys
from qat.storage.json_files import encoded, read_json
from qat.storage.known_files import CONFIG

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

_NO_SETTINGS = ("_name_or_path", "transformers_version", "dtype")


def complete_config(folder: Path, config: "PreTrainedConfig", formats: Mapping[str, QType]) -> None:
    """Add to the folder's config the `formats` of its layers, and all that mlx-lm would miss."""
    settings = read_json(folder / CONFIG)
    text = config.get_text_config()
    if text is config:
        settings = _spelled_out(settings, text) | derived_settings(config)
    else:
        stored_text = settings.get("text_config", {})
        settings["text_config"] = _spelled_out(stored_text, text) | derived_settings(config)
        settings["vocab_size"] = text.vocab_size  # Gemma's classes put this in place of the inner.
    settings["model_type"] = FAMILIES[config.model_type].model_type or config.model_type
    if formats:
        # mlx-lm reads the first key. The hub reads the second, and transformers refuses it.
        settings["quantization"] = settings["quantization_config"] = _quantization(formats)
    (folder / CONFIG).write_bytes(encoded(settings))


def _quantization(formats: Mapping[str, QType]) -> dict[str, Any]:
    """Describe the commonest format, and by name each layer that has another."""
    usual = scheme_of(Counter(formats.values()).most_common(1)[0][0])
    schemes = {name: scheme_of(qtype) for name, qtype in formats.items()}
    return {**usual, **{name: scheme for name, scheme in schemes.items() if scheme != usual}}


def _spelled_out(stored: Mapping[str, Any], config: "PreTrainedConfig") -> dict[str, Any]:
    """Return the settings of a language model with nothing left to a default.

    mlx-lm has other defaults than transformers. Most of its classes also know only the older keys
    for rotary embeddings, and would take their own base without a word.
    """
    defaults = json.loads(config.to_json_string(use_diff=False))
    for key in _NO_SETTINGS:
        defaults.pop(key, None)
    return defaults | dict(stored) | older_rope_keys(defaults.get("rope_parameters"))
