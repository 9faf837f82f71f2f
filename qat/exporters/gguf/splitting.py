"""Recognising a tokenizer as one of the kinds that llama.cpp has built in.

A wrong kind would still run, so none is guessed.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

SENTENCEPIECE = "llama"
BYTE_LEVEL = "gpt2"
SPACE = "▁"
"""What SentencePiece puts in place of a space."""

_CONTRACTIONS = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"


def _by_words(number: str, letter: str = r"\p{L}") -> str:
    letters = letter.strip("[]")
    return rf"{_CONTRACTIONS}|{_LEAD}{letter}+|{number}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_SPACES}"


def _by_case(number: str, ending: str = "") -> str:
    return (
        rf"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}|{number}"
        rf"| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"
    )


SPLITS = {
    _by_words(r"\p{N}{1,3}"): ("dbrx", "llama-bpe"),
    _by_words(r"\p{N}"): ("qwen2", "qwen2"),
    _by_words(r"\p{N}", letter=r"[\p{L}\p{M}]"): ("qwen35", "qwen35"),
    _by_case(r"\p{N}"): ("tekken", "tekken"),
    _by_case(r"\p{N}{1,3}", ending=f"{_CONTRACTIONS}?"): ("gpt-4o", "gpt-4o"),
}
"""llama.cpp's names for each pattern that splits a text into words. Under the first it merges every
word from its bytes, and under the second it first looks the whole word up."""


class TokenizerKind(NamedTuple):
    """llama.cpp's names for a tokenizer."""

    model: str
    pre_tokenizer: str


def kind_of_tokenizer(backend: dict[str, Any]) -> TokenizerKind:
    """Recognise the contents of a `tokenizer.json`, or raise if llama.cpp has nothing like it."""
    for step in _flattened(backend["normalizer"], "normalizers"):
        marks_spaces = SPACE in (step.get("prepend"), step.get("content"))
        if step["type"] != "NFC" and not marks_spaces:
            raise ValueError(f"llama.cpp cannot apply this tokenizer's {step['type']} normalizer")
    model = backend["model"]
    steps = list(_flattened(backend["pre_tokenizer"], "pretokenizers"))
    if model.get("type") == "BPE":
        if model.get("byte_fallback") and all(map(_splits_at_spaces, steps)):
            return TokenizerKind(SENTENCEPIECE, "default")
        pre_tokenizer = _byte_level_splitting(steps, bool(model.get("ignore_merges")))
        if pre_tokenizer is not None:
            return TokenizerKind(BYTE_LEVEL, pre_tokenizer)
    step_types = [step["type"] for step in steps]
    raise ValueError(
        f"gguf export does not know this tokenizer ({model.get('type')} after {step_types}); "
        "export to 'compressed-tensors' or 'packed'"
    )


def _splits_at_spaces(step: dict[str, Any]) -> bool:
    return step["type"] == "Metaspace" or step.get("pattern") == {"String": " "}


def _byte_level_splitting(steps: list[dict[str, Any]], looks_words_up: bool) -> str | None:
    """Name the steps of a byte-level pre-tokenizer, if llama.cpp knows them."""
    if not steps or steps[-1]["type"] != "ByteLevel" or steps[-1]["add_prefix_space"]:
        return None
    *earlier, byte_level = steps
    if byte_level["use_regex"] and not earlier:  # That is GPT-2's pattern.
        return "gpt-2"
    if len(earlier) != 1:
        return None
    (first,) = earlier
    if byte_level["use_regex"]:
        if first["type"] == "Digits" and first["individual_digits"]:
            return "smollm"
        return None
    regex = first.get("pattern", {}).get("Regex", "")
    for pattern, (merging, looking_up) in SPLITS.items():
        if regex.endswith(pattern.removeprefix(_CONTRACTIONS)):  # Those have several spellings.
            return looking_up if looks_words_up else merging
    return None


def _flattened(step: dict[str, Any] | None, sequence_key: str) -> Iterator[dict[str, Any]]:
    """Yield the steps of a normalizer or a pre-tokenizer, which may be nested in sequences."""
    if step is None:
        return
    if sequence_key not in step:
        yield step
        return
    for inner in step[sequence_key]:
        yield from _flattened(inner, sequence_key)
