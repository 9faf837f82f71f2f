"""A Hugging Face tokenizer in GGUF's terms."""

import json
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from gguf import GGUFWriter, TokenType
from jinja2 import TemplateError

from qat.data.tokens import opening
from qat.exporters.base import Tokenizer
from qat.exporters.gguf.splitting import SENTENCEPIECE, SPACE, kind_of_tokenizer

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

PHI3_NAME = re.compile("phi-?3", re.IGNORECASE)
"""In a model of such a name, llama.cpp drops the spaces after most special tokens."""
_PHI3_UNSTRIPPED = {"<unk>", "<s>", "<|endoftext|>"}
# llama.cpp prints no special token, but must see Gemma 4's marks to find thoughts and tool calls.
_PRINTED = {
    "<|channel>",
    "<channel|>",
    "<|tool_call>",
    "<tool_call|>",
    "<|tool_response>",
    "<tool_response|>",
    '<|"|>',
}


def text_tokenizer(tokenizer: Tokenizer) -> "PreTrainedTokenizerBase":
    """Return the tokenizer itself, or that of a processor."""
    if tokenizer is None:
        raise ValueError("a gguf file holds the tokenizer; pass one as `tokenizer`")
    return getattr(tokenizer, "tokenizer", tokenizer)


def vocabulary_of(model: "PreTrainedModel", tokenizer: Tokenizer) -> "Vocabulary":
    return Vocabulary(text_tokenizer(tokenizer), model.config.get_text_config().vocab_size)


class Vocabulary:
    """A tokenizer, for an embedding of `size` rows. One that llama.cpp cannot run is refused."""

    def __init__(self, tokenizer: "PreTrainedTokenizerBase", size: int) -> None:
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise ValueError("gguf export needs a fast tokenizer")
        self.tokenizer = tokenizer
        self._size = size
        self._backend: dict[str, Any] = json.loads(tokenizer.backend_tokenizer.to_str())
        self._kind = kind_of_tokenizer(self._backend)
        self._is_sentencepiece = self._kind.model == SENTENCEPIECE
        self._ids: dict[str, int] = tokenizer.get_vocab()

        # Gemma 3's small models lack a row for the image token, which they never meet.
        added = self._backend["added_tokens"]
        rowless = {token["id"] for token in added if token["special"] and token["id"] >= size}
        self._added = [token for token in added if token["id"] not in rowless]
        needed = set(self._ids.values()) - rowless
        needed |= {tokenizer.bos_token_id or 0, tokenizer.eos_token_id or 0}
        if max(needed) >= size:
            raise ValueError(
                f"the tokenizer has {len(self._ids)} tokens, and the model's embedding {size} rows"
            )

    def limits(self) -> Iterator[str]:
        """Describe the texts that llama.cpp would tokenize otherwise."""
        if self._spaces_a_text() and not self._needs_space_prefix():
            yield (
                "llama.cpp gives chats this tokenizer's tokens. For that it adds no space to a "
                "plain prompt, as this tokenizer does (legacy=False), so begin one with a space."
            )
        elif self._spaces_only_a_text():
            yield (
                "llama.cpp adds a space after each special token, and this tokenizer does not "
                "(legacy=False), so chats get other tokens there. To train on the tokens that "
                'llama.cpp will give, set "legacy": true in tokenizer_config.json.'
            )
        if self._kind.pre_tokenizer in ("tekken", "gpt-4o"):
            yield (
                "llama.cpp ends a word at a combining mark, and this tokenizer does not, so "
                "scripts such as Devanagari get other tokens there."
            )
        strips_after_too = self._strips_as_phi3()
        stripping = []
        for token in self._added:
            if token["lstrip"] or (token["rstrip"] and not strips_after_too):
                stripping.append(token["content"])
        if stripping:
            examples = ", ".join(stripping[:3])
            yield f"llama.cpp keeps the spaces beside {examples}, which this tokenizer drops."

    def model_name(self, name: str) -> str:
        """Adjust a name, so that it matches `PHI3_NAME` only if this tokenizer is like Phi-3's."""
        if not self._strips_as_phi3():
            return PHI3_NAME.sub("Phi 3", name)
        if PHI3_NAME.search(name):
            return name
        return f"{name} (Phi-3)"

    def add_to(self, writer: GGUFWriter) -> None:
        """Write the tokens, the merges, the special tokens and the chat templates."""
        texts = {index: text for text, index in self._ids.items()}
        tokens = [texts.get(index, f"[PAD{index}]") for index in range(self._size)]
        writer.add_tokenizer_model(self._kind.model)
        writer.add_tokenizer_pre(self._kind.pre_tokenizer)
        if self._is_sentencepiece:
            writer.add_token_scores(self._scores(tokens))
            writer.add_add_space_prefix(self._needs_space_prefix())
        else:
            writer.add_token_merges([" ".join(pair) for pair in self._merges()])
        writer.add_token_list(tokens)
        writer.add_token_types(self._token_types(tokens))
        self._add_special_tokens(writer)
        templates = self.tokenizer.chat_template
        if isinstance(templates, dict):
            writer.add_chat_template([{"name": k, "template": v} for k, v in templates.items()])
        elif templates:
            writer.add_chat_template(templates)

    def _merges(self) -> Iterator[list[str]]:
        for merge in self._backend["model"]["merges"]:
            if isinstance(merge, str):  # Older files join the two with a space.
                merge = merge.split(" ")
            yield merge

    def _scores(self, tokens: list[str]) -> list[float]:
        """Score tokens by their first merge, since SentencePiece makes the best one first."""
        merges = list(self._merges())
        ranks: dict[str, int] = {}
        for rank, (left, right) in enumerate(merges):
            ranks.setdefault(left + right, rank)
        return [-float(ranks.get(token, len(merges))) for token in tokens]

    def _token_types(self, tokens: list[str]) -> list[TokenType]:
        types = [TokenType.UNUSED] * self._size
        for index in self._ids.values():
            if index < self._size:
                types[index] = TokenType.NORMAL
        for token in self._added:
            # llama.cpp prints a user-defined token as it is, so SPACE would not become a space.
            holds_spaces = self._is_sentencepiece and SPACE in token["content"]
            if token["special"] and token["content"] not in _PRINTED:
                types[token["id"]] = TokenType.CONTROL
            elif not holds_spaces:
                types[token["id"]] = TokenType.USER_DEFINED
        if self._is_sentencepiece:
            for index, text in enumerate(tokens):
                if re.fullmatch(r"<0x[0-9A-F]{2}>", text):
                    types[index] = TokenType.BYTE
            if self.tokenizer.unk_token_id is not None:
                types[self.tokenizer.unk_token_id] = TokenType.UNKNOWN
        return types

    def _add_special_tokens(self, writer: GGUFWriter) -> None:
        """Write all but the end tokens, which also depend on the generation config."""
        tokenizer = self.tokenizer
        for role in ("bos", "unk", "pad"):
            index = getattr(tokenizer, f"{role}_token_id")
            if index is not None and index < self._size:
                getattr(writer, f"add_{role}_token_id")(index)
        writer.add_add_bos_token(bool(opening(tokenizer)))
        writer.add_add_eos_token(tokenizer("a")["input_ids"][-1] == tokenizer.eos_token_id)

    def _needs_space_prefix(self) -> bool:
        """Choose whether llama.cpp adds a space both to a text and after each special token.

        It cannot do the first alone. Where the tokenizer does, a chat that opens with a special
        token needs neither.
        """
        if self._spaces_only_a_text() and self._chats_open_with_added_token():
            return False
        return self._spaces_a_text()

    def _spaces_a_text(self) -> bool:
        """Tell whether the tokenizer puts a space before a text."""
        return self._is_sentencepiece and self.tokenizer.tokenize("a")[0].startswith(SPACE)

    def _spaces_only_a_text(self) -> bool:
        """Tell whether the tokenizer puts a space before a text, but none after a special token."""
        special = [token["content"] for token in self._added if token["special"]]
        if not (special and self._spaces_a_text()):
            return False
        return bool(self.tokenizer.tokenize(f"{special[-1]}a")[-1] == "a")

    def _chats_open_with_added_token(self) -> bool:
        chat = [{"role": "user", "content": "a"}]
        try:
            text = self.tokenizer.apply_chat_template(chat, tokenize=False)
        except (TemplateError, TypeError, ValueError):  # Also if there is no template.
            return False
        return bool(text.startswith(tuple(token["content"] for token in self._added)))

    def _strips_as_phi3(self) -> bool:
        """Tell whether the added tokens swallow the spaces after them, just as Phi-3's do."""
        strips = [t["rstrip"] for t in self._added if t["content"] not in _PHI3_UNSTRIPPED]
        has_phi3_tokens = self._ids.keys() >= {"</s>", *_PHI3_UNSTRIPPED}
        return bool(strips) and all(strips) and has_phi3_tokens
