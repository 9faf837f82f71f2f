"""A Hugging Face tokenizer in GGUF's terms. A wrong one would still run, so none is guessed."""

import json
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from gguf import GGUFWriter, TokenType
from jinja2 import TemplateError

from qat.data.tokens import opening

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_SHORT = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD, _SPACES = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_WORDS = rf"{_SHORT}|{_LEAD}\p{{L}}+|%s| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}"
_CASED = (
    rf"{_LEAD}{_UPPER}*{_LOWER}+%s|{_LEAD}{_UPPER}+{_LOWER}*%s|%s"
    rf"| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"
)
# llama.cpp knows each way of splitting words by a name: one that merges every word from its
# bytes, and one that first looks the whole word up.
SPLITS = {
    _WORDS % r"\p{N}{1,3}": ("dbrx", "llama-bpe"),
    _WORDS % r"\p{N}": ("qwen2", "qwen2"),
    _CASED % ("", "", r"\p{N}"): ("tekken", "tekken"),
    _CASED % (f"{_SHORT}?", f"{_SHORT}?", r"\p{N}{1,3}"): ("gpt-4o", "gpt-4o"),
}
_SPACE = "▁"
PHI3_NAME = re.compile("phi-?3", re.IGNORECASE)
_PHI3_PLAIN = {"<unk>", "<s>", "<|endoftext|>"}


class Vocabulary:
    """Making one raises if llama.cpp has no tokenizer of this kind."""

    def __init__(self, tokenizer: "PreTrainedTokenizerBase", size: int) -> None:
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise ValueError("gguf export needs a fast tokenizer")
        self.tokenizer, self.size = tokenizer, size
        self.described: dict[str, Any] = json.loads(tokenizer.backend_tokenizer.to_str())
        self.kind, self.splitting = _kind(self.described)
        self.ids: dict[str, int] = tokenizer.get_vocab()
        added = self.described["added_tokens"]
        # Gemma 3's small models lack a row for the image token, which they never meet.
        self.added = [token for token in added if token["id"] < size or not token["special"]]
        unusable = {token["id"] for token in added} - {token["id"] for token in self.added}
        needed = tokenizer.bos_token_id, tokenizer.eos_token_id
        if max({*self.ids.values()} - unusable | {index or 0 for index in needed}) >= size:
            raise ValueError(
                f"the tokenizer has {len(self.ids)} tokens, and the model's embedding {size} rows"
            )
        self.spaces_a_text = self.kind == "llama" and tokenizer.tokenize("a")[0].startswith(_SPACE)
        # llama.cpp adds a space both to a text and after each special token, or to neither. Where
        # the tokenizer does only the first, a chat that opens with a special token needs neither.
        self.space_prefix = self.spaces_a_text and not (
            self._spaces_only_a_text and self._chats_open_with_added_token
        )

    def limits(self) -> Iterator[str]:
        """Describe the texts that llama.cpp would tokenize otherwise."""
        if self.spaces_a_text and not self.space_prefix:
            yield (
                "llama.cpp gives chats this tokenizer's tokens. For that it adds no space to a "
                "plain prompt, as this tokenizer does (legacy=False), so begin one with a space."
            )
        elif self._spaces_only_a_text:
            yield (
                "llama.cpp adds a space after each special token, and this tokenizer does not "
                "(legacy=False), so chats get other tokens there. To train on the tokens that "
                'llama.cpp will give, set "legacy": true in tokenizer_config.json.'
            )
        right = not self._strips_as_phi3
        greedy = [t["content"] for t in self.added if t["lstrip"] or (t["rstrip"] and right)]
        if greedy:
            named = ", ".join(greedy[:3])
            yield f"llama.cpp keeps the spaces beside {named}, which this tokenizer drops."

    def model_name(self, name: str) -> str:
        """llama.cpp drops the spaces after special tokens if the model is named as Phi-3 is."""
        if self._strips_as_phi3:
            return name if PHI3_NAME.search(name) else f"{name} (Phi-3)"
        return PHI3_NAME.sub("Phi 3", name)

    def add_to(self, writer: GGUFWriter) -> None:
        tokenizer, by_id = self.tokenizer, {index: token for token, index in self.ids.items()}
        tokens = [by_id.get(index, f"[PAD{index}]") for index in range(self.size)]
        types = [TokenType.NORMAL if i in by_id else TokenType.UNUSED for i in range(self.size)]
        for added in self.added:
            if added["special"]:
                types[added["id"]] = TokenType.CONTROL
            elif self.kind != "llama" or _SPACE not in added["content"]:  # or it would print so
                types[added["id"]] = TokenType.USER_DEFINED
        listed = self.described["model"]["merges"]
        merges = [m.split(" ") if isinstance(m, str) else m for m in listed]

        writer.add_tokenizer_model(self.kind)
        writer.add_tokenizer_pre(self.splitting)
        if self.kind == "llama":  # SentencePiece merges the pair with the best score first
            ranks = {a + b: rank for rank, (a, b) in reversed(list(enumerate(merges)))}
            writer.add_token_scores([-float(ranks.get(token, len(merges))) for token in tokens])
            for index, token in enumerate(tokens):
                if re.fullmatch(r"<0x[0-9A-F]{2}>", token):
                    types[index] = TokenType.BYTE
            if tokenizer.unk_token_id is not None:
                types[tokenizer.unk_token_id] = TokenType.UNKNOWN
            writer.add_add_space_prefix(self.space_prefix)
        else:
            writer.add_token_merges([" ".join(pair) for pair in merges])
        writer.add_token_list(tokens)
        writer.add_token_types(types)
        for role in ("bos", "unk", "pad"):
            if (index := getattr(tokenizer, f"{role}_token_id")) is not None and index < self.size:
                getattr(writer, f"add_{role}_token_id")(index)
        writer.add_add_bos_token(bool(opening(tokenizer)))
        writer.add_add_eos_token(tokenizer("a")["input_ids"][-1] == tokenizer.eos_token_id)
        if isinstance(templates := tokenizer.chat_template, dict):
            writer.add_chat_template([{"name": k, "template": v} for k, v in templates.items()])
        elif templates:
            writer.add_chat_template(templates)

    @property
    def _spaces_only_a_text(self) -> bool:
        marks = [token["content"] for token in self.added if token["special"]]
        if not (self.spaces_a_text and marks):
            return False
        return bool(self.tokenizer.tokenize(f"{marks[-1]}a")[-1] == "a")

    @property
    def _chats_open_with_added_token(self) -> bool:
        chat = [{"role": "user", "content": "a"}]
        try:
            text = self.tokenizer.apply_chat_template(chat, tokenize=False)
        except (TemplateError, TypeError, ValueError):  # Also if there is no template.
            return False
        return bool(text.startswith(tuple(token["content"] for token in self.added)))

    @property
    def _strips_as_phi3(self) -> bool:
        stripping = [t["rstrip"] for t in self.added if t["content"] not in _PHI3_PLAIN]
        return bool(stripping) and all(stripping) and self.ids.keys() >= {"</s>", *_PHI3_PLAIN}


def _kind(described: dict[str, Any]) -> tuple[str, str]:
    """llama.cpp's names for the tokenizer's model and for its splitting of words."""
    model, steps = described["model"], list(_steps(described["pre_tokenizer"], "pretokenizers"))
    kinds = [step["type"] for step in steps]
    for step in _steps(described["normalizer"], "normalizers"):
        if step["type"] != "NFC" and _SPACE not in (step.get("prepend"), step.get("content")):
            raise ValueError(f"llama.cpp cannot apply this tokenizer's {step['type']} normalizer")
    if model.get("type") == "BPE":
        spaces = (s["type"] == "Metaspace" or s.get("pattern") == {"String": " "} for s in steps)
        if model.get("byte_fallback") and all(spaces):
            return "llama", "default"
        if kinds[-1:] == ["ByteLevel"] and not steps[-1]["add_prefix_space"]:
            own_split = steps[-1]["use_regex"]
            if own_split and len(steps) == 1:
                return "gpt2", "gpt-2"
            if own_split and kinds[:-1] == ["Digits"] and steps[0]["individual_digits"]:
                return "gpt2", "smollm"
            regex = steps[0].get("pattern", {}).get("Regex", "")
            for known, names in SPLITS.items() if len(steps) == 2 and not own_split else ():
                if regex.endswith(known.removeprefix(_SHORT)):  # which has several spellings
                    return "gpt2", names[bool(model.get("ignore_merges"))]
    raise ValueError(
        f"gguf export does not know this tokenizer ({model.get('type')} after {kinds}); export to "
        "'compressed-tensors' or 'packed'"
    )


def _steps(step: dict[str, Any] | None, sequence: str) -> Iterator[dict[str, Any]]:
    if step is not None and sequence in step:
        for inner in step[sequence]:
            yield from _steps(inner, sequence)
    elif step is not None:
        yield step
