"""Holds a chat with a causal language model, one turn at a time."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from jinja2 import TemplateError

from qat.data.generation import plain_generation
from qat.tasks.writing import CUT, end_tokens
from qat.utils.batches import longest_sequence
from qat.utils.devices import device_of

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

logger = logging.getLogger(__name__)

Turn = dict[str, str]


@dataclass
class Conversation:
    """A chat that remembers as many turns as the model's context holds.

    A model without a chat template continues each text, and remembers nothing.
    """

    model: "PreTrainedModel"
    tokenizer: "PreTrainedTokenizerBase"
    system: str | None
    max_tokens: int
    temperature: float
    turns: list[Turn] = field(default_factory=list, init=False)

    def __post_init__(self) -> None:
        if self.system is not None and not self._template_keeps(self.system):
            raise ValueError("this model has no template with a system prompt; leave out --system")

    @torch.no_grad()
    def reply(self, text: str, write: Callable[[str], object]) -> None:
        """Answer `text`, and hand the answer to `write` piece by piece."""
        turns, prompt = self._fit_to_context([*self.turns, {"role": "user", "content": text}])
        ends = end_tokens(self.model, self.tokenizer)
        answer_ids = self._generate(prompt, ends, write)
        if answer_ids[-1] not in ends:
            write(CUT)
        if self.tokenizer.chat_template:
            answer = self.tokenizer.decode(answer_ids, skip_special_tokens=True)
            self.turns = [*turns, {"role": "assistant", "content": answer}]

    def _generate(
        self, prompt: list[int], ends: list[int], write: Callable[[str], object]
    ) -> list[int]:
        """Return the tokens that follow `prompt`, and stream their text to `write`."""
        from transformers import TextStreamer

        class Streamer(TextStreamer):
            def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
                write(text)

        ids = torch.tensor([prompt], device=device_of(self.model))
        options: dict[str, Any] = {
            "attention_mask": torch.ones_like(ids),
            "max_new_tokens": min(self.max_tokens, longest_sequence(self.model) - len(prompt)),
            "eos_token_id": ends or None,
            "pad_token_id": 0,
            "streamer": Streamer(self.tokenizer, skip_prompt=True, skip_special_tokens=True),
        }
        if self.temperature:
            options |= {"do_sample": True, "temperature": self.temperature, "top_k": 0}
        with plain_generation(self.model):
            sequence: list[int] = self.model.generate(ids, **options)[0].tolist()
        return sequence[len(prompt) :]

    def _fit_to_context(self, turns: list[Turn]) -> tuple[list[Turn], list[int]]:
        """Return the latest turns that leave room for an answer, and their tokens."""
        context = longest_sequence(self.model)
        answer_room = min(self.max_tokens, context // 2)
        has_template = bool(self.tokenizer.chat_template)  # which adds the special tokens itself
        for start in range(0, len(turns), 2):  # a question and its answer are dropped together
            text = self._render(turns[start:])
            ids = self.tokenizer.encode(text, add_special_tokens=not has_template)
            if len(ids) + answer_room <= context:
                break
        if len(ids) >= context:
            raise ValueError(f"that makes {len(ids):,} tokens, and this model allows {context:,}")
        if start:
            logger.warning("The model's context is full, so it forgets the first %d turns.", start)
        return turns[start:], ids

    def _template_keeps(self, system: str) -> bool:
        try:
            return system.strip() in self._render([{"role": "user", "content": "Hello"}])
        except ValueError:
            return False

    def _render(self, turns: list[Turn]) -> str:
        if not self.tokenizer.chat_template:
            return turns[-1]["content"]
        if self.system is not None:
            turns = [{"role": "system", "content": self.system}, *turns]
        try:
            text: str = self.tokenizer.apply_chat_template(
                turns, add_generation_prompt=True, tokenize=False
            )
        except TemplateError as error:
            raise ValueError(f"the chat template refuses this: {error}") from error
        return text
