"""A Hugging Face tokenizer in GGUF's terms. A wrong one would still run, so none is guessed."""

import json
import re
from typing import TYPE_CHECKING, Any

from gguf import GGUFWriter, TokenType

from qat.data.tokens import opening

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


# llama.cpp knows each way of splitting words by a name. These are telling parts of their patterns.
_SPLITS = {
    r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|": "llama-bpe",
    r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|": "qwen2",
    r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|": "tekken",
}


def tokenizer_kind(tokenizer: "PreTrainedTokenizerBase") -> tuple[str, str]:
    """llama.cpp's names for the tokenizer's model and for its splitting of words."""
    described = _described(tokenizer)
    model, splitter = described["model"], described["pre_tokenizer"] or {}
    steps = splitter.get("pretokenizers", [splitter])
    kinds = [step.get("type") for step in steps]
    if model.get("type") == "BPE":
        if model.get("byte_fallback") and "ByteLevel" not in kinds:
            return "llama", "default"
        if kinds == ["ByteLevel"] and steps[0]["use_regex"] and not steps[0]["add_prefix_space"]:
            return "gpt2", "gpt-2"
        if kinds == ["Digits", "ByteLevel"] and steps[0]["individual_digits"]:
            return "gpt2", "smollm"
        if kinds == ["Split", "ByteLevel"]:
            for part, name in _SPLITS.items():
                if part in steps[0]["pattern"].get("Regex", ""):
                    return "gpt2", name
    raise ValueError(
        f"gguf export does not know this tokenizer ({model.get('type')} after {kinds}); export to "
        "'compressed-tensors' or 'packed'"
    )


def add_vocabulary(writer: GGUFWriter, tokenizer: "PreTrainedTokenizerBase", size: int) -> None:
    kind, splitting = tokenizer_kind(tokenizer)
    described = _described(tokenizer)
    by_id = {index: token for token, index in tokenizer.get_vocab().items()}
    if max(by_id) >= size:
        raise ValueError("the tokenizer has more tokens than the model's embedding has rows")
    tokens = [by_id.get(index, f"[PAD{index}]") for index in range(size)]
    types = [TokenType.NORMAL if index in by_id else TokenType.UNUSED for index in range(size)]
    for added in described["added_tokens"]:
        types[added["id"]] = TokenType.CONTROL if added["special"] else TokenType.USER_DEFINED
    merges = [m.split(" ") if isinstance(m, str) else m for m in described["model"]["merges"]]

    writer.add_tokenizer_model(kind)
    writer.add_tokenizer_pre(splitting)
    if kind == "llama":  # SentencePiece merges the pair with the best score first
        ranks = {a + b: rank for rank, (a, b) in reversed(list(enumerate(merges)))}
        writer.add_token_scores([-float(ranks.get(token, len(merges))) for token in tokens])
        for index, token in enumerate(tokens):
            if re.fullmatch(r"<0x[0-9A-F]{2}>", token):
                types[index] = TokenType.BYTE
        if tokenizer.unk_token_id is not None:
            types[tokenizer.unk_token_id] = TokenType.UNKNOWN
        writer.add_add_space_prefix(tokenizer.tokenize("a")[0].startswith("▁"))
    else:
        writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_token_list(tokens)
    writer.add_token_types(types)
    for role in ("bos", "eos", "unk", "pad"):
        if (index := getattr(tokenizer, f"{role}_token_id")) is not None:
            getattr(writer, f"add_{role}_token_id")(index)
    writer.add_add_bos_token(bool(opening(tokenizer)))
    if tokenizer.chat_template:
        writer.add_chat_template(tokenizer.get_chat_template())


def _described(tokenizer: "PreTrainedTokenizerBase") -> dict[str, Any]:
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise ValueError("gguf export needs a fast tokenizer")
    described: dict[str, Any] = json.loads(tokenizer.backend_tokenizer.to_str())
    return described
