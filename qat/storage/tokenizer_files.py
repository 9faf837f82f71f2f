"""Gives a tokenizer or processor the files that it was opened from, but for what has changed.

Transformers 5 rewrites a tokenizer in a form that transformers 4 and other runtimes cannot all
read. So we open the original files again, compare that tokenizer with the one in memory, and edit
only the files in which they differ.
"""

import json
import re
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from qat.storage import known_files as known
from qat.storage.json_files import Json, encoded, patched
from qat.storage.places import places_named

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Files = dict[str, Path | bytes]
"""Maps a name in a folder to the file to copy there, or to the contents to write."""

Parsed = dict[str, Any]
"""The files that transformers would write for a tokenizer, as JSON values or else as bytes."""

_FAST = "tokenizer.json"
_SPECIAL = "special_tokens_map.json"
_ADDED = "added_tokens.json"
_TEMPLATE = "chat_template.jinja"
_PROCESSOR_TEMPLATE = "chat_template.json"
_TOKEN_KEYS = ("_token", "additional_special_tokens")
# A call leaves its truncation and padding in the tokenizer. The others say how it was opened.
_INCIDENTAL = {
    _FAST: ("truncation", "padding"),
    known.TOKENIZER_CONFIG: ("is_local", "local_files_only", "processor_class", "_commit_hash"),
}


def with_tokenizer(files: Mapping[str, Path], tokenizer: "PreTrainedTokenizerBase") -> Files:
    """Return a source's side files, with those of `tokenizer` in place of its own tokenizer's."""
    rewritten = _saved(tokenizer)
    kinds = [
        kind for kind in (known.TOKENIZER, known.PROCESSOR) if any(map(kind.fullmatch, rewritten))
    ]
    chosen = _closest_to_originals(tokenizer, rewritten, files, kinds)
    others: Files = {name: path for name, path in files.items() if not _is_of(kinds, name)}
    if any(known.TEMPLATE.fullmatch(name) and isinstance(chosen[name], bytes) for name in chosen):
        others.pop(_PROCESSOR_TEMPLATE, None)  # a processor would prefer it to the new template
    return chosen | others


def json_of(contents: Path | bytes) -> Json:
    """Parse an entry of `Files` that is a JSON object."""
    if isinstance(contents, Path):
        contents = contents.read_bytes()
    return dict(json.loads(contents))


def write_files(files: Mapping[str, Path | bytes], folder: Path) -> None:
    """Write each file to its name in `folder`, in place of any that is there."""
    for name, contents in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(contents, Path) and path.exists() and contents.samefile(path):
            continue
        path.unlink(missing_ok=True)  # it may be a link, to a file that is not ours to change
        if isinstance(contents, Path):
            shutil.copyfile(contents, path)
        else:
            path.write_bytes(contents)


def _is_of(kinds: Sequence[re.Pattern[str]], name: str) -> bool:
    return any(kind.fullmatch(name) for kind in kinds)


def _closest_to_originals(
    tokenizer: "PreTrainedTokenizerBase",
    rewritten: Mapping[str, bytes],
    source_files: Mapping[str, Path],
    kinds: Sequence[re.Pattern[str]],
) -> Files:
    """Return files that open as `tokenizer`: original ones, else edited ones, else `rewritten`.

    Args:
        tokenizer: A tokenizer or a processor.
        rewritten: What transformers writes for it.
        source_files: The side files of the model's source.
        kinds: The kinds of side file that it consists of.
    """
    after = _parsed(rewritten)
    # Code that comes with a tokenizer is saved with it, and so are unusual vocabularies.
    extras: Files = {name: raw for name, raw in rewritten.items() if not _is_of(kinds, name)}
    first_edit = None
    for candidate in _candidates(source_files, tokenizer):
        originals = {name: path for name, path in candidate.items() if _is_of(kinds, name)}
        if not originals:
            continue
        before = _reopened(tokenizer, extras | originals)
        if before == after:
            return extras | originals
        if first_edit is None and before is not None and _same_vocabulary(before, after):
            edited = extras | _edited(originals, before, after, tokenizer)
            if _reopened(tokenizer, edited) == after:
                first_edit = edited
    return first_edit or dict(rewritten)


def _candidates(
    files: Mapping[str, Path], tokenizer: "PreTrainedTokenizerBase"
) -> Iterator[Mapping[str, Path]]:
    """Yield the files that a tokenizer may have come from: the model's, then those of its name."""
    yield files
    name = getattr(_text_tokenizer(tokenizer), "name_or_path", "")
    tried = {path.parent for path in files.values()}
    for place in places_named(name, known.TOKENIZER_CONFIG):
        if place.folder not in tried:
            yield place.own_files()


def _text_tokenizer(tokenizer: Any) -> Any:
    """Return the tokenizer inside a processor, or the tokenizer itself."""
    return getattr(tokenizer, "tokenizer", tokenizer)


def _saved(tokenizer: "PreTrainedTokenizerBase") -> dict[str, bytes]:
    """Return the files that transformers writes for a tokenizer."""
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save_pretrained(folder)
        paths = (path for path in Path(folder).rglob("*") if path.is_file())
        return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


def _parsed(files: Mapping[str, bytes]) -> Parsed:
    """Parse the JSON among `files`, without the keys that do not describe the tokenizer."""
    contents: Parsed = dict(files)
    for name, raw in files.items():
        if name.endswith(".json"):
            contents[name] = json.loads(raw)
            for key in _INCIDENTAL.get(name, ()):
                contents[name].pop(key, None)
    return contents


def _reopened(tokenizer: "PreTrainedTokenizerBase", files: Files) -> Parsed | None:
    """Open `files` with the class of `tokenizer`, and return what transformers would then write.

    The result is None if they are not the files of such a tokenizer.
    """
    cls = type(tokenizer)
    is_trusted = cls.__module__.startswith("transformers_modules.")  # its code runs already
    with tempfile.TemporaryDirectory() as folder:
        write_files(files, Path(folder))
        try:
            reopened = cls.from_pretrained(folder, trust_remote_code=is_trusted)
        except Exception:  # each class of tokenizer fails in its own way on another's files
            return None
        if getattr(tokenizer, "_auto_class", None):
            reopened._auto_class = tokenizer._auto_class
        return _parsed(_saved(reopened))


def _same_vocabulary(before: Parsed, after: Parsed) -> bool:
    """Return whether two tokenizers differ at most in added tokens, settings and templates."""
    for name in filter(known.VOCABULARY.fullmatch, before.keys() | after.keys()):
        if name not in before or name not in after:
            return False
        if name == _FAST and before[name]["model"] == after[name]["model"]:
            continue
        if before[name] != after[name]:
            return False
    return True


def _edited(
    originals: Mapping[str, Path],
    before: Parsed,
    after: Parsed,
    tokenizer: "PreTrainedTokenizerBase",
) -> Files:
    """Return the original files, with the changes that lead from `before` to `after`."""
    files: Files = {
        name: path for name, path in originals.items() if name in after or name not in before
    }
    for name, contents in after.items():
        if contents == before.get(name):
            continue
        if not name.endswith(".json"):
            files[name] = contents
        elif name in originals and name in before:
            _replace_json(files, name, patched(json_of(files[name]), before[name], contents))
        else:
            files[name] = encoded(contents)

    if known.TOKENIZER_CONFIG in originals and known.TOKENIZER_CONFIG in before:
        # Older files repeat the templates and the tokens, and the repeats must follow.
        original_config = json_of(originals[known.TOKENIZER_CONFIG])
        config = json_of(files[known.TOKENIZER_CONFIG])
        _update_templates(files, config, before, after)
        if before.get(_FAST) != after.get(_FAST):
            _update_added_tokens(files, config, _text_tokenizer(tokenizer))
        _update_special_tokens(files, config, original_config)
        _replace_json(files, known.TOKENIZER_CONFIG, config)
    return files


def _replace_json(files: Files, name: str, settings: Json) -> None:
    """Give a file these settings. One that has them already stays as it is, byte for byte."""
    if settings != json_of(files[name]):
        files[name] = encoded(settings)


def _update_templates(files: Files, config: Json, before: Parsed, after: Parsed) -> None:
    """If any chat template has changed, put the present ones in `files` and in the `config`."""
    old = {name: before[name] for name in filter(known.TEMPLATE.fullmatch, before)}
    new = {name: after[name] for name in filter(known.TEMPLATE.fullmatch, after)}
    if old == new:
        return
    files.pop(_PROCESSOR_TEMPLATE, None)
    files.update(new)
    had_template = config.pop("chat_template", None)
    if had_template and new.keys() == {_TEMPLATE}:
        config["chat_template"] = new[_TEMPLATE].decode()


def _update_added_tokens(files: Files, config: Json, tokenizer: Any) -> None:
    """Bring the lists of added tokens up to date, where the `config` or `files` have one."""
    if "added_tokens_decoder" in config:
        config["added_tokens_decoder"] = {
            str(token_id): token.__getstate__()
            for token_id, token in sorted(tokenizer.added_tokens_decoder.items())
        }
    if _ADDED in files:
        _replace_json(files, _ADDED, json_of(files[_ADDED]) | tokenizer.get_added_vocab())


def _update_special_tokens(files: Files, config: Json, original_config: Json) -> None:
    """Put changed special tokens where transformers 4 looks for them."""
    key = "extra_special_tokens"
    if isinstance(config.get(key), list) and not isinstance(original_config.get(key), list):
        config["additional_special_tokens"] = config.pop(key)
    if _SPECIAL in files:
        changed_tokens = {
            key: value
            for key, value in config.items()
            if key.endswith(_TOKEN_KEYS) and value != original_config.get(key)
        }
        _replace_json(files, _SPECIAL, json_of(files[_SPECIAL]) | changed_tokens)
