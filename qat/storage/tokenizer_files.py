"""A tokenizer's or processor's files: those that it was opened from, but for what has changed.

Transformers 5 rewrites a tokenizer in a form that transformers 4 and other runtimes cannot all
read. So we open the original files again, compare that tokenizer with the one in memory, and edit
only the files in which they differ.
"""

import json
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from qat.storage import known_files as known
from qat.storage.json_files import Json, encoded, patched
from qat.storage.places import places_named

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Files = dict[str, Path | bytes]
"""By name: a file to copy, or the contents to write."""

_FAST, _SPECIAL, _ADDED = "tokenizer.json", "special_tokens_map.json", "added_tokens.json"
_TEMPLATE = "chat_template.jinja"
_TOKEN_KEYS = ("_token", "additional_special_tokens")
# A call leaves its truncation and padding in the tokenizer. The others say how it was opened.
_INCIDENTAL = {
    _FAST: ("truncation", "padding"),
    known.TOKENIZER_CONFIG: ("is_local", "local_files_only", "processor_class", "_commit_hash"),
}


def with_tokenizer(files: Mapping[str, Path], tokenizer: "PreTrainedTokenizerBase") -> Files:
    """A source's side files, with those of `tokenizer` in place of its own tokenizer's."""
    fresh = _saved(tokenizer)
    kinds = [kind for kind in (known.TOKENIZER, known.PROCESSOR) if any(map(kind.fullmatch, fresh))]

    def is_its_own(name: str) -> bool:
        return any(kind.fullmatch(name) for kind in kinds)

    chosen: Files = dict(fresh)
    is_edited = False
    after = _parsed(fresh)
    for candidate in _candidates(files, tokenizer):
        originals = {name: path for name, path in candidate.items() if is_its_own(name)}
        # Code that comes with a tokenizer is saved with it, and so are unusual vocabularies.
        code: Files = {name: raw for name, raw in fresh.items() if not is_its_own(name)}
        before = _reopened(tokenizer, code | originals) if originals else None
        if before == after:
            chosen = code | originals
            break
        if before is not None and not is_edited and _same_vocabulary(before, after):
            edited = code | _edited(originals, before, after, tokenizer)
            if _reopened(tokenizer, edited) == after:
                chosen, is_edited = edited, True

    others: Files = {name: path for name, path in files.items() if not is_its_own(name)}
    if any(known.TEMPLATE.fullmatch(name) and isinstance(chosen[name], bytes) for name in chosen):
        others.pop("chat_template.json", None)  # a processor would prefer it to the new template
    return chosen | others


def write_files(files: Mapping[str, Path | bytes], folder: Path) -> None:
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


def _candidates(
    files: Mapping[str, Path], tokenizer: "PreTrainedTokenizerBase"
) -> Iterator[Mapping[str, Path]]:
    """The files that the tokenizer may have come from: the model's, or those of its own name."""
    yield files
    name = getattr(getattr(tokenizer, "tokenizer", tokenizer), "name_or_path", "")
    tried = {path.parent for path in files.values()}
    for place in places_named(name, known.TOKENIZER_CONFIG):
        if place.folder not in tried:
            yield place.own_files()


def _saved(tokenizer: "PreTrainedTokenizerBase") -> dict[str, bytes]:
    """The files that transformers writes for it."""
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save_pretrained(folder)
        paths = (path for path in Path(folder).rglob("*") if path.is_file())
        return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


def _parsed(files: Mapping[str, bytes]) -> dict[str, Any]:
    contents: dict[str, Any] = dict(files)
    for name, raw in files.items():
        if name.endswith(".json"):
            contents[name] = json.loads(raw)
            for key in _INCIDENTAL.get(name, ()):
                contents[name].pop(key, None)
    return contents


def _reopened(tokenizer: "PreTrainedTokenizerBase", files: Files) -> dict[str, Any] | None:
    """What transformers would write for a tokenizer of the same class, opened from `files`.
    None if they are not the files of such a tokenizer."""
    kind = type(tokenizer)
    is_trusted = kind.__module__.startswith("transformers_modules.")  # its code runs already
    with tempfile.TemporaryDirectory() as folder:
        write_files(files, Path(folder))
        try:
            twin = kind.from_pretrained(folder, trust_remote_code=is_trusted)
        except Exception:  # each class of tokenizer fails in its own way on another's files
            return None
        if getattr(tokenizer, "_auto_class", None):
            twin._auto_class = tokenizer._auto_class
        return _parsed(_saved(twin))


def _same_vocabulary(before: Mapping[str, Any], after: Mapping[str, Any]) -> bool:
    """Whether the two differ at most in added tokens, settings and templates."""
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
    before: Mapping[str, Any],
    after: Mapping[str, Any],
    tokenizer: "PreTrainedTokenizerBase",
) -> Files:
    """The original files, with the changes that lead from `before` to `after`."""
    edited: Files = {
        name: path for name, path in originals.items() if name in after or name not in before
    }

    def stored(name: str) -> Json:
        contents = edited[name]
        return dict(json.loads(contents.read_bytes() if isinstance(contents, Path) else contents))

    def edit(name: str, settings: Json) -> None:
        if settings != stored(name):
            edited[name] = encoded(settings)

    for name, contents in after.items():
        if contents == before.get(name):
            continue
        if not name.endswith(".json"):
            edited[name] = contents
        elif name in originals and name in before:
            edit(name, patched(stored(name), before[name], contents))
        else:
            edited[name] = encoded(contents)

    config = known.TOKENIZER_CONFIG
    if config not in originals or config not in before:
        return edited
    # Older files repeat the templates and the tokens, and the repeats must follow.
    settings, original = stored(config), json.loads(originals[config].read_bytes())
    inner = getattr(tokenizer, "tokenizer", tokenizer)
    templates = set(filter(known.TEMPLATE.fullmatch, before.keys() | after.keys()))
    if any(before.get(name) != after.get(name) for name in templates):
        edited.pop("chat_template.json", None)
        edited |= {name: after[name] for name in templates & after.keys()}
        if settings.pop("chat_template", None) and templates & after.keys() == {_TEMPLATE}:
            settings["chat_template"] = after[_TEMPLATE].decode()
    if before.get(_FAST) != after.get(_FAST):
        if "added_tokens_decoder" in settings:
            added = sorted(inner.added_tokens_decoder.items())
            settings["added_tokens_decoder"] = {str(n): token.__getstate__() for n, token in added}
        if _ADDED in edited:
            edit(_ADDED, stored(_ADDED) | inner.get_added_vocab())
    extra = "extra_special_tokens"
    if isinstance(settings.get(extra), list) and not isinstance(original.get(extra), list):
        settings["additional_special_tokens"] = settings.pop(extra)  # transformers 4's name
    edit(config, settings)
    if _SPECIAL in edited:
        changed = {key: value for key, value in settings.items() if value != original.get(key)}
        tokens = {key: value for key, value in changed.items() if key.endswith(_TOKEN_KEYS)}
        edit(_SPECIAL, stored(_SPECIAL) | tokens)
    return edited
