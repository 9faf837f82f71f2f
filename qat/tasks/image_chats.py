"""Reads rows with images as chats, and marks the tokens of their answers as labels."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from qat.data.columns import CHATS, text_columns, text_of
from qat.data.marks import RowMarks, check_not_preferences, check_part
from qat.data.media import open_image
from qat.data.messages import Message, chat_of, plain_messages
from qat.data.options import DataOptions
from qat.data.rendering import IMAGE, Renderer
from qat.data.rows import Example
from qat.data.samples import template_options
from qat.data.sources import naming
from qat.data.splits import Splits
from qat.data.templates import JOINED_SYSTEM, Chat
from qat.layers.loss import IGNORED
from qat.tasks.base import Processor
from qat.tasks.by_example import ByExample, Reading
from qat.utils.batches import Inputs

_CAPTION_REQUEST = "Describe this image."
_ANSWERS = "answers"


class ImageChats(ByExample):
    """Reads the data of `ImageTextToText` where it has images.

    An interpreted example's `texts` are a rendered chat, and its part before the last answer. Its
    cell `answers` has the spans of characters that are learned, or None if all of them are.
    """

    medium = "image"
    least_tokens = 64

    def interpret(self, examples: list[Example], reading: Reading) -> list[Example]:
        columns = _text_columns(examples, reading.options)
        if not reading.processor.chat_template:
            raise ValueError(
                "images need a chat template; use the model's instruct version, or pass "
                "--chat-template FILE"
            )
        renderer = Renderer(reading.tokenizer, reading.processor, reading.options.today)
        has_answers = len(columns) > 1 or not set(columns).isdisjoint(CHATS)
        marks = RowMarks([example.cells for example in examples], has_answers=has_answers)
        samples = []
        for example in examples:
            with naming(example.place):
                mark = marks.unwanted_by(example.cells, columns)
                if mark is None:
                    samples += _samples(example, columns, renderer, reading)
                else:
                    reading.left_out[f"rows that {mark!r} marks as unwanted"] += 1
        return samples

    def divide(
        self, train: Sequence[Example], held_out: Sequence[Example], reading: Reading
    ) -> Splits:
        used_tokens = set[int]()
        answer_ends = set[int]()
        for example in train:
            tokens, answers = _tokens_and_answers(example, reading.tokenizer)
            used_tokens.update(tokens)
            answer_ends.update(tokens[end - 1] for _, end in answers)
        added_vocabulary = reading.tokenizer.get_added_vocab()
        added_tokens = {token for text, token in added_vocabulary.items() if text.strip()}
        return replace(
            super().divide(train, held_out, reading),
            stop_tokens=tuple(sorted(answer_ends & added_tokens)),
            learned_tokens=tuple(sorted(used_tokens)),
        )

    def inputs(self, examples: Sequence[Example], reading: Reading) -> Inputs:
        texts = [example.texts[0] for example in examples]
        images = []
        for example in examples:
            with naming(example.place):
                images.append([open_image(image) for image in example.media])
        bos_token = reading.tokenizer.bos_token
        template_adds_bos = bool(bos_token) and texts[0].startswith(bos_token)
        encoded = reading.processor(
            text=texts,
            images=images if any(images) else None,
            add_special_tokens=not template_adds_bos,
            padding=True,
            padding_side="right",
            return_tensors="pt",
        )
        return dict(encoded)

    def collate(self, examples: Sequence[Example], reading: Reading) -> Inputs:
        batch = self.inputs(examples, reading)
        ids = batch["input_ids"]
        mask = batch["attention_mask"]
        learned = torch.zeros_like(ids, dtype=torch.bool)
        for row, example in enumerate(examples):
            length = int(mask[row].sum())
            learned[row, :length] = _learned_positions(example, ids[row, :length], reading)
        learned &= ids != getattr(reading.model.config, "image_token_id", -1)
        return batch | {"labels": ids.masked_fill(~learned, IGNORED)}


def _text_columns(examples: Sequence[Example], options: DataOptions) -> tuple[str, ...]:
    """Return the columns that hold the rows' text. Images may also come without any."""
    rows = [example.cells for example in examples]
    if options.text_column is None:
        check_not_preferences(rows, CHATS)
    unlabelled = [{name: cell for name, cell in row.items() if name != "label"} for row in rows]
    if not (any(unlabelled) or options.text_column or options.prompt_column):
        return ()
    return text_columns(unlabelled, options.text_column, options.prompt_column)


def _learned_positions(example: Example, ids: Tensor, reading: Reading) -> Tensor:
    """Return which of `ids`, the example as the processor has encoded it, are learned."""
    if example.cells[_ANSWERS] is None:
        return torch.ones_like(ids, dtype=torch.bool)
    learned = torch.zeros_like(ids, dtype=torch.bool)
    # Each image's one mark has become many tokens, so the answers are sought from the end.
    tokens, answers = _tokens_and_answers(example, reading.tokenizer)
    limit = len(ids)
    for start, end in reversed(answers):
        answer = torch.tensor(tokens[start:end])
        matches = (ids[:limit].unfold(0, len(answer), 1) == answer).all(1).nonzero()
        if not len(matches):
            raise ValueError(f"{example.place}: an answer holds an image; remove it")
        limit = int(matches[-1])
        learned[limit : limit + len(answer)] = True
    return learned


def _samples(
    example: Example, columns: tuple[str, ...], renderer: Renderer, reading: Reading
) -> list[Example]:
    """Return the samples of a row. A chat without any answer is learned whole, as a document is."""

    def note(description: str) -> None:
        if description != JOINED_SYSTEM:
            reading.left_out[description] += 1

    chat = Chat(_messages(example, columns), template_options(example.cells), renderer, note)
    is_answered = any(message["role"] == "assistant" for message in chat.given)
    samples = []
    for sample in chat.samples(reading.options.learn_prompts or not is_answered):
        if sample.learns_prompts:
            answers = None
            before_last_answer = ""
        elif sample.learned:
            answers = sample.learned
            before_last_answer = sample.text[: sample.learned[-1][0]]
        else:
            continue
        images = example.media[: _count_image_marks(chat.given[: sample.messages])]
        texts = (sample.text, before_last_answer)
        samples.append(Example(example.place, {_ANSWERS: answers}, images, texts))
    return samples


def _tokens_and_answers(
    example: Example, tokenizer: Processor
) -> tuple[list[int], list[tuple[int, int]]]:
    """Return a chat's tokens, with one mark for each image, and the spans that are answers."""
    encoded = tokenizer(example.texts[0], add_special_tokens=False, return_offsets_mapping=True)
    starts, ends = zip(*encoded["offset_mapping"], strict=True)
    spans = example.cells[_ANSWERS] or ()
    answers = [(bisect_right(ends, start), bisect_left(starts, end)) for start, end in spans]
    return encoded["input_ids"], answers


def _messages(example: Example, columns: tuple[str, ...]) -> list[Message]:
    """Return a row's chat. Images go where it marks their places, or else before the question."""
    raw_messages = None
    if columns:
        raw_messages = chat_of(example.cells, columns)
    if raw_messages is None:
        texts = [text_of(example.cells, name) for name in columns if name not in CHATS]
        if len(texts) < 2:  # the row has a caption, or no text at all
            texts.insert(0, _CAPTION_REQUEST)
        turns = zip(("user", "assistant"), texts, strict=False)
        raw_messages = [{"role": role, "content": text} for role, text in turns]
    chat = plain_messages(map(_with_image_marks, raw_messages), check_part)
    if not chat:
        raise ValueError("this chat is empty")
    marks = _count_image_marks(chat)
    images = len(example.media)
    if marks not in (0, images):
        raise ValueError(f"this chat has places for {marks} images, and the row has {images}")
    first_question = next((message for message in chat if message["role"] == "user"), chat[0])
    first_question["content"] = IMAGE * (images - marks) + first_question["content"]
    return chat


def _count_image_marks(messages: Sequence[Message]) -> int:
    return sum(message["content"].count(IMAGE) for message in messages)


def _with_image_marks(message: object) -> object:
    """Return the message with a mark in place of each part of its content that is an image."""
    if not isinstance(message, dict) or not isinstance(message.get("content"), list):
        return message
    parts = []
    for part in message["content"]:
        if isinstance(part, dict) and part.get("type") in ("image", "image_url"):
            parts.append(IMAGE)
        else:
            parts.append(part)
    return message | {"content": parts}
