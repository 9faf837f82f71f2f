"""What lies beside a model's weights: processors, chat templates, code and its licence."""

import copy
import logging
import re
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

logger = logging.getLogger(__name__)

SIDE_FOLDERS = re.compile(
    r"additional_chat_templates|\d+_\w+"
)  # the last are sentence-transformers'
_NOT_SIDE = re.compile(
    r"\..*|.*\.(safetensors|bin|pt|pth|ckpt|h5|msgpack|ot|onnx|onnx_data|gguf|tflite|index\.json)"
    r"|(config|qat|hf_quant_config|quanti[sz]\w*_config|adapter_config|trainer_state)\.json"
    r"|recipe\.yaml|.*\.(jsonl|parquet|arrow|csv|tsv|log)|events\.out\..*"
)
# An old tokenizer keeps these apart, and they would override what a newer one has written.
_SPECIAL_TOKENS = ("special_tokens_map.json", "added_tokens.json")
_TOKENIZER = re.compile(
    r"tokenizer.*|vocab\..*|merges\.txt|.*\.(model|tiktoken|spm)|chat_template\.jinja"
    r"|additional_chat_templates/.*"
)


def local_folder(model: object) -> Path | None:
    """The folder that `model` was opened from, or the hub's copy of it on this machine."""
    config = getattr(model, "config", None)
    name = getattr(config, "name_or_path", "") if hasattr(type(model), "base_model_prefix") else ""
    return folder_named(name, _revision(model)) if name else None


def folder_named(name: str | None, revision: str | None = None) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    if not name or Path(name).is_dir():
        return Path(name) if name else None
    try:
        found = try_to_load_from_cache(name, "config.json", revision=revision)
    except ValueError:  # it is no name on the hub, but a folder that has gone
        found = None
    if not isinstance(found, str):
        logger.warning("%s is gone, so nothing more of it can be carried over.", name)
        return None
    return Path(found).parent


def side_files(model: object, tokenizer: object = None) -> dict[str, Path]:
    """By their names in the source's folder. `tokenizer` is one that is written beside them."""
    if (folder := local_folder(model)) is None:
        return {}
    source = model.config.name_or_path  # type: ignore[attr-defined]
    if not Path(source).is_dir():
        _download(source, folder.name)
    inner = (
        p for sub in folder.iterdir() if SIDE_FOLDERS.fullmatch(sub.name) for p in sub.glob("*")
    )
    files = {
        p.relative_to(folder).as_posix(): p for p in (*folder.iterdir(), *inner) if p.is_file()
    }
    is_text = hasattr(tokenizer, "get_vocab")
    foreign = is_text and getattr(tokenizer, "name_or_path", None) != source
    return {
        name: path
        for name, path in sorted(files.items())
        if _is_side(name)
        and not (is_text and name in _SPECIAL_TOKENS)
        and not (foreign and _TOKENIZER.fullmatch(name))
    }


def write_side_files(
    model: "PreTrainedModel",
    tokenizer: "PreTrainedTokenizerBase | None",
    folder: Path,
    config_changes: Mapping[str, object] | None = None,
) -> None:
    """Put the config, the generation config, the tokenizer and the side files in `folder`."""
    copy_files(side_files(model, tokenizer), folder)
    config = copy.deepcopy(model.config)
    config.update(dict(config_changes or {}))
    config.save_pretrained(folder)
    if model.can_generate():
        model.generation_config.to_json_file(folder / "generation_config.json")
    if tokenizer is not None:
        tokenizer.save_pretrained(folder)


def copy_files(files: dict[str, Path], folder: Path) -> None:
    for name, path in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if not ((folder / name).exists() and path.samefile(folder / name)):
            shutil.copyfile(path, folder / name)


def _is_side(name: str) -> bool:
    outer, _, inner = name.partition("/")
    return bool(SIDE_FOLDERS.fullmatch(outer)) if inner else not _NOT_SIDE.fullmatch(name)


def _revision(model: object) -> str | None:
    return getattr(getattr(model, "config", None), "_commit_hash", None)  # its only record


def _download(name: str, revision: str) -> None:
    """Opening a model fetches only the files that it needs."""
    from huggingface_hub import hf_hub_download, list_repo_files

    try:
        for file in filter(_is_side, list_repo_files(name, revision=revision)):
            hf_hub_download(name, file, revision=revision)
    except Exception as error:  # the hub has many classes for "cannot be reached"
        message = "Only those side files of %s that are on this machine are carried over (%s)."
        logger.warning(message, name, type(error).__name__)
