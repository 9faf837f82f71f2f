"""Talking to a causal language model, a turn at a time."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from jinja2 import TemplateError

from qat.data.sampling import plain_generation
from qat.tasks.writing import CUT, end_tokens
from qat.utils.batches import longest_sequence
from qat.utils.devices import device_of

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

logger = logging.getLogger(__name__)


@dataclass
class Conversation:
    """A model without a chat template continues each text, and remembers nothing."""

    model: "PreTrainedModel"
    tokenizer: "PreTrainedTokenizerBase"
    system: str | None
    max_tokens: int
    temperature: float
    turns: list[dict[str, str]] = field(default_factory=list, init=False)

    def __post_init__(self) -> None:
        if self.system is None:
            return
        try:
            kept = self.system.strip() in self._rendered([{"role": "user", "content": "Hello"}])
        except ValueError:
            kept = False
        if not kept:
            raise ValueError("this model has no template with a system prompt; leave out --system")

    @torch.no_grad()
    def reply(self, text: str, write: Callable[[str], object]) -> None:
        """`write` gets the answer piece by piece."""
        from transformers import TextStreamer

        class Pieces(TextStreamer):
            def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
                write(text)

        model, tokenizer = self.model, self.tokenizer
        turns, ids = self._fitted([*self.turns, {"role": "user", "content": text}])
        ends, prompt = end_tokens(model, tokenizer), torch.tensor([ids], device=device_of(model))
        options: dict[str, Any] = {
            "attention_mask": torch.ones_like(prompt),
            "max_new_tokens": min(self.max_tokens, longest_sequence(model) - len(ids)),
            "eos_token_id": ends or None,
            "pad_token_id": 0,
            "streamer": Pieces(tokenizer, skip_prompt=True, skip_special_tokens=True),
        }
        if self.temperature:
            options |= {"do_sample": True, "temperature": self.temperature, "top_k": 0}
        with plain_generation(model):
            made = model.generate(prompt, **options)[0, len(ids) :].tolist()
        if made[-1] not in ends:
            write(CUT)
        if tokenizer.chat_template:
            answer = tokenizer.decode(made, skip_special_tokens=True)
            self.turns = [*turns, {"role": "assistant", "content": answer}]

    def _fitted(self, turns: list[dict[str, str]]) -> tuple[list[dict[str, str]], list[int]]:
        """The latest turns that leave room for an answer, and their tokens."""
        longest, plain = longest_sequence(self.model), not self.tokenizer.chat_template
        for start in range(0, len(turns), 2):
            ids = self.tokenizer.encode(self._rendered(turns[start:]), add_special_tokens=plain)
            if len(ids) + min(self.max_tokens, longest // 2) <= longest:
                break
        if len(ids) >= longest:
            raise ValueError(f"that makes {len(ids):,} tokens, and this model allows {longest:,}")
        if start:
            logger.warning("The model's context is full, so it forgets the first %d turns.", start)
        return turns[start:], ids

    def _rendered(self, turns: list[dict[str, str]]) -> str:
        if not self.tokenizer.chat_template:
            return turns[-1]["content"]
        system = [] if self.system is None else [{"role": "system", "content": self.system}]
        try:
            text: str = self.tokenizer.apply_chat_template(
                [*system, *turns], add_generation_prompt=True, tokenize=False
            )
        except TemplateError as error:
            raise ValueError(f"the chat template refuses this: {error}") from error
        return text
