"""Language models that also see images. On text alone they are causal language models."""

from bisect import bisect_left, bisect_right
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from qat.data.columns import CHATS, known_names, text_columns, text_of
from qat.data.marks import RowMarks, check_not_preferences, check_part
from qat.data.media import open_image
from qat.data.messages import Message, chat_of, plain_messages
from qat.data.options import DataOptions
from qat.data.rendering import IMAGE, Renderer
from qat.data.rows import Example, has_media
from qat.data.samples import template_options
from qat.data.sources import Source, naming
from qat.data.splits import Splits, digest_of
from qat.data.templates import JOINED_SYSTEM, Chat, use_chat_template
from qat.layers.loss import IGNORED
from qat.tasks.base import Processor
from qat.tasks.by_example import ByExample, Reading
from qat.tasks.causal_lm import CausalLM
from qat.utils.batches import Inputs

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel

_REQUEST = "Describe this image."
_ANSWERS = "answers"


class ImageTextToText(CausalLM):
    auto_model, mapping = "AutoModelForImageTextToText", "FOR_IMAGE_TEXT_TO_TEXT_MAPPING"

    @classmethod
    def recognises(cls, classes: Collection[str], config: "PreTrainedConfig") -> bool:
        return super().recognises(classes, config) and not config.is_encoder_decoder

    def split(
        self,
        options: DataOptions,
        model: "PreTrainedModel",
        processor: Processor,
        batch_size: int = 1,
        steps: int = 0,
        synthetic: Tensor | None = None,
    ) -> Splits:
        own = replace(options, eval_data=None)  # which may have images or not, whatever `data` has
        if options.data is not None and _has_images(options.source(), options):
            splits = _Chats().split(own, model, _processor(model, options), batch_size, steps)
        else:
            splits = super().split(own, model, processor, batch_size, steps, synthetic)
        if options.eval_data is None:
            return splits
        evaluation = self.evaluation(options, model, processor)
        tokens = ({"ids": batch["input_ids"], "labels": batch["labels"]} for batch in evaluation)
        return replace(splits, evaluation=evaluation, digest=digest_of(tokens, splits.digest))

    def evaluation(
        self, options: DataOptions, model: "PreTrainedModel", processor: Processor
    ) -> Sequence[Inputs]:
        if _has_images(options.eval_source(), options):
            return _Chats().evaluation(options, model, _processor(model, options))
        return super().evaluation(options, model, processor)


class _Chats(ByExample):
    """Each example's `texts` are a chat and what precedes its last answer. Its cell `answers` has
    the spans of characters that are learned, or None if all are."""

    medium, least_tokens = "image", 64

    def interpret(self, examples: list[Example], reading: Reading) -> list[Example]:
        options, rows = reading.options, [example.cells for example in examples]
        if options.text_column is None:
            check_not_preferences(rows, CHATS)
        unlabelled = [{k: v for k, v in row.items() if k != "label"} for row in rows]
        flags = options.text_column, options.prompt_column
        columns = text_columns(unlabelled, *flags) if any(unlabelled) or any(flags) else ()
        if not reading.processor.chat_template:
            raise ValueError(
                "images need a chat template; use the model's instruct version, or pass "
                "--chat-template FILE"
            )
        renderer = Renderer(reading.processor.tokenizer, reading.processor, options.today)
        marks = RowMarks(rows, has_answers=len(columns) > 1 or not set(columns).isdisjoint(CHATS))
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
        tokenizer = reading.processor.tokenizer
        ids, last_tokens = set[int](), set[int]()
        for example in train:
            tokens, answers = _tokens_and_answers(example, tokenizer)
            ids.update(tokens)
            last_tokens.update(tokens[end - 1] for _, end in answers)
        added = {number for text, number in tokenizer.get_added_vocab().items() if text.strip()}
        return replace(
            super().divide(train, held_out, reading),
            stop_tokens=tuple(sorted(last_tokens & added)),
            learned_tokens=tuple(sorted(ids)),
        )

    def inputs(self, examples: Sequence[Example], reading: Reading) -> Inputs:
        images, texts = [], [example.texts[0] for example in examples]
        for example in examples:
            with naming(example.place):
                images.append([open_image(image) for image in example.media])
        start = reading.processor.tokenizer.bos_token
        options = {"padding": True, "padding_side": "right", "return_tensors": "pt"}
        options["add_special_tokens"] = not (start and texts[0].startswith(start))
        return dict(
            reading.processor(text=texts, images=images if any(images) else None, **options)
        )

    def collate(self, examples: Sequence[Example], reading: Reading) -> Inputs:
        batch, tokenizer = self.inputs(examples, reading), reading.processor.tokenizer
        ids, mask = batch["input_ids"], batch["attention_mask"]
        learned = torch.zeros_like(ids, dtype=torch.bool)
        for row, example in enumerate(examples):
            if example.cells[_ANSWERS] is None:
                learned[row] = True
                continue
            # An image's one mark has become many tokens, so answers are sought from the end.
            tokens, answers = _tokens_and_answers(example, tokenizer)
            limit = int(mask[row].sum())
            for start, end in reversed(answers):
                sought = torch.tensor(tokens[start:end])
                places = (ids[row, :limit].unfold(0, len(sought), 1) == sought).all(1).nonzero()
                if not len(places):
                    raise ValueError(f"{example.place}: an answer holds an image; remove it")
                limit = int(places[-1])
                learned[row, limit : limit + len(sought)] = True
        learned &= (mask != 0) & (ids != getattr(reading.model.config, "image_token_id", -1))
        return batch | {"labels": ids.masked_fill(~learned, IGNORED)}


def _samples(
    example: Example, columns: tuple[str, ...], renderer: Renderer, reading: Reading
) -> list[Example]:
    """The samples of a row. A chat without any answer is learned whole, as a document is."""

    def note(description: str) -> None:
        if description != JOINED_SYSTEM:
            reading.left_out[description] += 1

    chat = Chat(_messages(example, columns), template_options(example.cells), renderer, note)
    is_answered = any(message["role"] == "assistant" for message in chat.given)
    samples = []
    for sample in chat.samples(reading.options.learn_prompts or not is_answered):
        if sample.learns_prompts:
            answers, before = None, ""
        elif sample.learned:
            answers, before = sample.learned, sample.text[: sample.learned[-1][0]]
        else:
            continue
        images = sum(message["content"].count(IMAGE) for message in chat.given[: sample.messages])
        texts, media = (sample.text, before), example.media[:images]
        samples.append(Example(example.place, {_ANSWERS: answers}, media, texts))
    return samples


def _tokens_and_answers(
    example: Example, tokenizer: Processor
) -> tuple[list[int], list[tuple[int, int]]]:
    """The tokens of a chat with one mark for each image, and the spans of them that are answers."""
    encoded = tokenizer(example.texts[0], add_special_tokens=False, return_offsets_mapping=True)
    starts, ends = zip(*encoded["offset_mapping"], strict=True)
    spans = example.cells[_ANSWERS] or ()
    answers = [(bisect_right(ends, start), bisect_left(starts, end)) for start, end in spans]
    return encoded["input_ids"], answers


def _messages(example: Example, columns: tuple[str, ...]) -> list[Message]:
    """An image goes where a message marks its place, or else before the first user's words."""
    given = chat_of(example.cells, columns) if columns else None
    if given is None:
        texts = [text_of(example.cells, name) for name in columns if name not in CHATS]
        turns = zip(("user", "assistant"), texts if texts[1:] else [_REQUEST, *texts], strict=False)
        given = [{"role": role, "content": text} for role, text in turns]
    chat = plain_messages(map(_with_image_marks, given), check_part)
    if not chat:
        raise ValueError("this chat is empty")
    marks, count = sum(message["content"].count(IMAGE) for message in chat), len(example.media)
    if marks not in (0, count):
        raise ValueError(f"this chat has places for {marks} images, and the row has {count}")
    first = next((message for message in chat if message["role"] == "user"), chat[0])
    first["content"] = IMAGE * (count - marks) + first["content"]
    return chat


def _with_image_marks(message: object) -> object:
    if not isinstance(message, dict) or not isinstance(message.get("content"), list):
        return message
    parts = []
    for part in message["content"]:
        is_image = isinstance(part, dict) and part.get("type") in ("image", "image_url")
        parts.append(IMAGE if is_image else part)
    return message | {"content": parts}


def _has_images(source: Source, options: DataOptions) -> bool:
    return has_media(source, "image", known_names(options.text_column, options.prompt_column))


def _processor(model: "PreTrainedModel", options: DataOptions) -> Processor:
    from transformers import AutoProcessor

    try:
        processor: Processor = AutoProcessor.from_pretrained(
            model.name_or_path,
            revision=options.revision,
            trust_remote_code=options.trust_remote_code,
        )
    except (OSError, ImportError, ValueError) as error:
        reason = " ".join(str(error).split())
        raise ValueError(
            f"the data has images, but the model's processor fails: {reason}"
        ) from error
    if options.chat_template is not None:
        use_chat_template(processor, options.chat_template)
    return processor
