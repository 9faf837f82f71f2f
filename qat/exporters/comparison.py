"""Comparing an exported folder with one that was just written from the trained model.

Tensors are compared bit for bit. Settings are compared as transformers reads them, so that the
layout of a JSON file, or the version of the library that wrote it, makes no difference.
"""

import filecmp
import json
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from qat.exporters.difference import first_difference
from qat.exporters.record import RUNTIME_FILES, WEIGHT_FILES, files_in, read_record
from qat.exporters.source_card import is_licence, is_readme
from qat.exporters.unrecorded import has_packed_manifest
from qat.storage import packed
from qat.storage.known_files import CONFIG, GENERATION, TOKENIZER
from qat.storage.saved import MANIFEST
from qat.utils.shards import read_shards

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

_NO_EFFECT = ("transformers_version", "_name_or_path", "_from_model_config", "use_cache")
_DTYPES = ("dtype", "torch_dtype")
_LAYOUT_KEYS = (
    "formats",
    "class",
    "layers",
    "shared_scales",
    "keys_and_values",
    "kv_windows",
    "packed",
)
_TOKENIZER_SETTINGS = (
    "chat_template",
    "response_schema",
    "response_template",
    "special_tokens_map",
    "model_max_length",
    "model_input_names",
    "padding_side",
    "truncation_side",
    "split_special_tokens",
    "clean_up_tokenization_spaces",
)


def tensor_differences(export: Path, fresh: Path) -> Iterator[str]:
    """Compare every tensor, and for a packed export the formats that its header gives them."""
    actual = _tensors(export)
    expected = _tensors(fresh)
    for name, tensor in expected.items():
        if name not in actual:
            yield f"the file lacks {name}"
        elif not _are_equal(actual[name], tensor):
            yield f"{name} did not read back as it was trained"
    for name in sorted(actual.keys() - expected.keys()):
        yield f"the file has {name}, which the trained model has not"
    if has_packed_manifest(fresh):
        difference = first_difference(_layout(export), _layout(fresh), ignored=["history"])
        yield from _within("the header of the weights", difference)


def config_differences(export: Path, fresh: Path, model: "PreTrainedModel") -> Iterator[str]:
    """Compare the config, with its quantization config."""
    actual = _loaded_config(export, model)
    expected = _loaded_config(fresh, model)
    # transformers gives a config's parts the dtype of the whole, so only that one counts.
    difference = first_difference(actual.get("dtype"), expected.get("dtype"), key="dtype")
    if difference is None:
        difference = first_difference(actual, expected, ignored=_NO_EFFECT + _DTYPES)
    if difference is None:  # Other runtimes read keys that transformers now passes over.
        difference = first_difference(
            _json(export / CONFIG),
            _json(fresh / CONFIG),
            ignored=(*_NO_EFFECT, *_DTYPES, "quantization_config"),
            only_shared=True,
        )
    yield from _within(CONFIG, difference)


def generation_differences(export: Path, fresh: Path, model: "PreTrainedModel") -> Iterator[str]:
    """Compare the end tokens, the sampling defaults and the rest of the generation config."""
    if model.can_generate():
        actual = _generation(export, model)
        expected = _generation(fresh, model)
        yield from _within(GENERATION, first_difference(actual, expected, _NO_EFFECT))


def tokenizer_differences(
    actual: "PreTrainedTokenizerBase", expected: "PreTrainedTokenizerBase"
) -> Iterator[str]:
    """Compare the vocabulary, its rules, the special tokens and every chat template."""
    yield from _within("the tokenizer", first_difference(_described(actual), _described(expected)))


def side_file_differences(export: Path, fresh: Path) -> Iterator[str]:
    """Compare the processors, the code and the rest, and look for files that would override any."""
    present = files_in(export)
    wanted = files_in(fresh)
    for name in wanted:
        if _is_compared_as_a_file(name, present):
            yield from _file_differences(export, fresh, name)
    record = read_record(export)
    for name in filter(RUNTIME_FILES.fullmatch, present):
        if name in wanted or (record is not None and record.is_intact(export, name)):
            continue
        if not (TOKENIZER.fullmatch(name) or WEIGHT_FILES.fullmatch(name)):
            yield f"it has {name}, which the trained model has not"


def _is_compared_as_a_file(name: str, present: list[str]) -> bool:
    """Tell whether a file matters to the model's answers, and no other comparison covers it."""
    if WEIGHT_FILES.fullmatch(name) or name in (CONFIG, GENERATION):
        return False
    if is_readme(name) or is_licence(name):
        return False
    if TOKENIZER.fullmatch(name):
        # A tokenizer has several ways to store the same, so it is compared once it is opened.
        # Other runtimes may read its SentencePiece model instead.
        return name in present and ".model" in name
    return True


def _file_differences(export: Path, fresh: Path, name: str) -> Iterator[str]:
    if not (export / name).is_file():
        yield f"it lacks {name}"
    elif name == MANIFEST:
        if not has_packed_manifest(export):
            yield f"{name} is damaged"
    elif name.endswith(".json"):
        difference = first_difference(_json(export / name), _json(fresh / name), _NO_EFFECT)
        yield from _within(name, difference)
    elif not filecmp.cmp(export / name, fresh / name, shallow=False):
        yield f"{name} differs"


def _within(place: str, difference: str | None) -> Iterator[str]:
    if difference is not None:
        yield f"in {place}, {difference}"


def _tensors(folder: Path) -> dict[str, Tensor]:
    """Read an export's tensors. Those of a packed one come under the model's own names."""
    stored = read_shards(folder)
    if not has_packed_manifest(folder):
        return stored
    manifest = packed.read_manifest(folder)
    unused = {name: stored[name] for name in manifest.get("origin", {}).get("unused", ())}
    return unused | packed.read_state(folder, manifest)


def _are_equal(actual: Tensor, expected: Tensor) -> bool:
    """Compare two tensors. A float one may be in any dtype that holds its values exactly."""
    if actual.shape != expected.shape:
        return False
    if actual.dtype == expected.dtype and actual.element_size() == 1:
        return torch.equal(actual.view(torch.uint8), expected.view(torch.uint8))
    if actual.dtype == expected.dtype:
        return torch.equal(actual, expected)
    if not (actual.is_floating_point() and expected.is_floating_point()):
        return False
    wider = max(actual.dtype, expected.dtype, torch.float32, key=lambda dtype: dtype.itemsize)
    return torch.equal(actual.to(wider), expected.to(wider))


def _layout(folder: Path) -> dict[str, Any]:
    """Return the part of a packed export's manifest that decides what the model computes."""
    manifest = packed.read_manifest(folder)
    layout = {key: manifest.get(key) or None for key in _LAYOUT_KEYS}
    return layout | {"eager attention": manifest.get("attention") == "eager"}


def _json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except FileNotFoundError:
        raise ValueError(f"it lacks {path.name}") from None
    except ValueError:
        raise ValueError(f"{path.name} is damaged") from None


def _loaded_config(folder: Path, model: "PreTrainedModel") -> dict[str, Any]:
    """Return an export's config with every default filled in."""
    stored = _json(folder / CONFIG)
    loaded = json.loads(type(model.config).from_pretrained(folder).to_json_string(use_diff=False))
    quantization = dict(stored.get("quantization_config") or {})
    if quantization.get("quant_method") == "compressed-tensors":
        from compressed_tensors.quantization import QuantizationConfig

        # The library fills in the settings that are newer than the file.
        quantization |= QuantizationConfig.model_validate(quantization).model_dump(mode="json")
    quantization.pop("version", None)
    return loaded | {"model_type": stored.get("model_type"), "quantization_config": quantization}


def _generation(folder: Path, model: "PreTrainedModel") -> dict[str, Any]:
    """Return the generation config that transformers would use for an export."""
    from transformers import GenerationConfig

    if (folder / GENERATION).exists():
        config = GenerationConfig.from_dict(_json(folder / GENERATION))
    else:
        config = GenerationConfig.from_model_config(type(model.config).from_pretrained(folder))
    settings: dict[str, Any] = config.to_dict()
    if isinstance(settings.get("eos_token_id"), int):
        settings["eos_token_id"] = [settings["eos_token_id"]]
    return settings


def _described(tokenizer: "PreTrainedTokenizerBase") -> dict[str, Any]:
    """Return all that decides a tokenizer's output, as plain data."""
    described = {name: getattr(tokenizer, name, None) for name in _TOKENIZER_SETTINGS}
    described["special tokens"] = sorted(tokenizer.all_special_tokens)
    described["the tokens around a text"] = tokenizer("").input_ids
    if hasattr(tokenizer, "backend_tokenizer"):
        backend = json.loads(tokenizer.backend_tokenizer.to_str())
        # These two only say how the tokenizer was called last.
        return described | backend | {"padding": None, "truncation": None}
    return described | {"class": type(tokenizer).__name__, "vocab": tokenizer.get_vocab()}
