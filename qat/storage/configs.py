"""Writes `config.json` and `generation_config.json` as the source has them, but for changes.

Transformers writes a config anew under the names of its own version, so that other versions and
other runtimes miss values, such as `rope_theta`. So we compare the config in memory with what the
source's file gives, and apply only the difference to that file.
"""

import copy
import json
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from qat.storage.errors import one_line
from qat.storage.json_files import Json, encoded, patched, read_json, without_local_paths
from qat.storage.known_files import CONFIG

if TYPE_CHECKING:
    from transformers import GenerationConfig, PreTrainedConfig

_DTYPE_KEYS = ("dtype", "torch_dtype")
# These say how and from where a model was opened, not what it is.
_INCIDENTAL_KEYS = ("_name_or_path", "transformers_version", *_DTYPE_KEYS)
# These describe the source's weight files.
_ABOUT_WEIGHT_FILES = ("transformers_weights", "compression_config")


def set_tied(config: "PreTrainedConfig", tied: bool) -> None:
    """Say whether the head is the embedding. Runtimes differ in where they look for that."""
    config.tie_word_embeddings = tied
    text = config.get_text_config(decoder=True)
    if not tied or hasattr(text, "tie_word_embeddings"):
        text.tie_word_embeddings = tied


def config_files(
    config: "PreTrainedConfig", source: Path | None, changes: Mapping[str, Any]
) -> dict[str, bytes]:
    """Return the contents of `config.json`, and of the config class's code if it has its own.

    Args:
        config: The model's config in memory. Its dtype does not count if there is a source.
        source: The source's `config.json`.
        changes: Attributes that are to have other values than in `config`.
    """
    config = copy.deepcopy(config)
    config.update(dict(changes))
    if "tie_word_embeddings" in changes:
        set_tied(config, changes["tie_word_embeddings"])
    with tempfile.TemporaryDirectory() as folder:
        config.save_pretrained(folder)
        files = {path.name: path.read_bytes() for path in Path(folder).iterdir()}

    settings = json.loads(files[CONFIG])
    stored = None
    if source is not None:
        stored = read_json(source)
        settings = _as_stored(type(config), stored, settings)
    if "dtype" in changes:
        settings = _with_dtype(settings, str(changes["dtype"]).removeprefix("torch."))
    settings = without_local_paths(settings)
    if source is not None and settings == stored:
        return files | {CONFIG: source.read_bytes()}
    return files | {CONFIG: encoded(settings)}


def read_generation_config(path: Path) -> "GenerationConfig":
    """Read a generation config, and refuse a broken one.

    Transformers passes over such a file in silence, and the model then never stops.
    """
    from transformers import GenerationConfig

    settings = read_json(path)
    for key in ("bos_token_id", "eos_token_id", "pad_token_id"):
        tokens = settings.get(key)
        if tokens is not None and not _are_token_ids(tokens):
            raise ValueError(f"{path} gives {tokens!r} as {key}, which is no token id; mend it")
    try:
        return GenerationConfig.from_dict(settings)
    except (TypeError, ValueError, AttributeError) as error:
        reason = one_line(error)
        raise ValueError(f"{path} is no valid generation config ({reason}); mend it") from None


def generation_file(generation: "GenerationConfig", source: Path | None) -> bytes:
    """Return the contents of `generation_config.json`. `source` is the source's file, if any."""
    if source is None:
        return str(generation.to_json_string()).encode()
    stored = read_json(source)
    before = json.loads(read_generation_config(source).to_json_string(ignore_metadata=True))
    after = json.loads(generation.to_json_string(ignore_metadata=True))
    settings = without_local_paths(patched(stored, before, after))
    if settings == stored:
        return source.read_bytes()
    settings.pop("_from_model_config", None)  # it lets transformers 4 prefer config.json's values
    return encoded(settings)


def _are_token_ids(value: object) -> bool:
    if isinstance(value, list):
        return all(type(token) is int for token in value)
    return type(value) is int


def _as_stored(config_class: type["PreTrainedConfig"], stored: Json, rewritten: Json) -> Json:
    """Return the `stored` settings with our changes. Transformers would write `rewritten`."""
    model_type = rewritten.get("model_type")
    stored_text = stored.get("text_config")
    if isinstance(stored_text, dict) and stored_text.get("model_type") == model_type:
        stored = stored_text  # the language model was opened without its towers

    if stored.get("model_type", config_class.model_type) == model_type:
        stored = {key: value for key, value in stored.items() if key not in _ABOUT_WEIGHT_FILES}
        before = _values_read(config_class, stored)
        after = _values_read(config_class, rewritten)
        for key in _ABOUT_WEIGHT_FILES:
            after.pop(key, None)
        settings = patched(stored, before, after)
        _respell(settings, stored, before, after)
        if _values_read(config_class, settings) == after:
            return settings
    # No edit of the source's file gives this model, so it is written whole, for both versions.
    return rewritten | older_rope_keys(rewritten.get("rope_parameters"))


def _values_read(config_class: type["PreTrainedConfig"], settings: Json) -> Json:
    """Return every value that transformers takes from a file with these settings, defaults too."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, CONFIG)
        path.write_bytes(encoded(settings))
        config = config_class.from_json_file(path)
    return _without_incidentals(json.loads(config.to_json_string(use_diff=False)))


def _without_incidentals(settings: Json) -> Json:
    kept = {key: value for key, value in settings.items() if key not in _INCIDENTAL_KEYS}
    for key, value in kept.items():
        if isinstance(value, dict) and "model_type" in value:
            kept[key] = _without_incidentals(value)
    return kept


def _respell(settings: Json, stored: Json, before: Json, after: Json) -> None:
    """Put changed values into `settings` also under the names that the source's file uses.

    The other arguments are those from which `patched` has made `settings`.
    """
    for key, value in after.items():
        if value == before.get(key) or not isinstance(value, dict):
            continue
        if key == "rope_parameters":
            if key not in stored:
                del settings[key]
            if key not in stored or "rope_theta" in stored or "rope_scaling" in stored:
                settings.update(older_rope_keys(value))
        elif isinstance(stored.get(key), dict) and isinstance(before.get(key), dict):
            _respell(settings[key], stored[key], before[key], value)
        elif key == "text_config":  # older files have its values at the top
            for text_key, text_value in value.items():
                if text_key in stored and text_value != before[key].get(text_key):
                    settings[text_key] = text_value


def older_rope_keys(rope: Json | None) -> Json:
    """Translate transformers 5's `rope_parameters` to the keys that transformers 4 reads."""
    if not rope:
        return {}
    if "rope_theta" not in rope:  # each kind of layer has its own, as in Gemma 3
        keys = older_rope_keys(rope.get("full_attention"))
        if rope.get("sliding_attention"):
            keys["rope_local_base_freq"] = rope["sliding_attention"].get("rope_theta")
        return keys
    scaling = dict(rope)
    keys = {key: scaling.pop(key) for key in ("rope_theta", "partial_rotary_factor") if key in rope}
    if scaling in ({}, {"rope_type": "default"}):
        return keys | {"rope_scaling": None}
    return keys | {"rope_scaling": scaling}


def _with_dtype(settings: Json, dtype: str) -> Json:
    """Set the dtype under the names that the file uses, also in each nested config that has one."""
    keys = [key for key in _DTYPE_KEYS if key in settings]
    if keys and all(settings[key] == dtype for key in keys):
        return settings
    settings = settings | dict.fromkeys(keys or _DTYPE_KEYS, dtype)
    for key, value in settings.items():
        is_nested_config = key.endswith("_config") and isinstance(value, dict)
        if is_nested_config and any(value.get(name) for name in _DTYPE_KEYS):
            settings[key] = _with_dtype(value, dtype)
    return settings
