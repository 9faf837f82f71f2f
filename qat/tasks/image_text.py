"""Language models that also see images. On text alone they are causal language models."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from qat.data.columns import CHATS, known_names, text_columns, text_of
from qat.data.media import open_image
from qat.data.options import DataOptions
from qat.data.rows import Example, has_media
from qat.data.samples import chat_of, plain_message
from qat.data.sources import Source, naming
from qat.data.splits import Splits
from qat.layers.loss import IGNORED
from qat.tasks.base import Processor
from qat.tasks.by_example import ByExample, Reading
from qat.tasks.causal_lm import CausalLM
from qat.utils.batches import Inputs

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel

_REQUEST = "Describe this image."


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
        return replace(splits, evaluation=self.evaluation(options, model, processor))

    def evaluation(
        self, options: DataOptions, model: "PreTrainedModel", processor: Processor
    ) -> Sequence[Inputs]:
        if _has_images(options.eval_source(), options):
            return _Chats().evaluation(options, model, _processor(model, options))
        return super().evaluation(options, model, processor)


class _Chats(ByExample):
    """Each example's `texts` are a whole chat, and what precedes its last answer."""

    medium, least_tokens = "image", 64

    def interpret(self, examples: list[Example], reading: Reading) -> list[Example]:
        options, rows = reading.options, [example.cells for example in examples]
        rows = [{k: v for k, v in row.items() if k != "label"} for row in rows]
        flags = options.text_column, options.prompt_column
        columns = text_columns(rows, *flags) if any(rows) or any(flags) else ()
        if not reading.processor.chat_template:
            raise ValueError("images need a chat template; use the model's instruct version")
        found = []
        for example in examples:
            with naming(example.place):
                chat, render = _chat(example, columns), reading.processor.apply_chat_template
                answered = (
                    chat[-1]["role"] == "assistant" and chat[1:] and not options.learn_prompts
                )
                before = render(chat[:-1], add_generation_prompt=True) if answered else ""
                found.append(replace(example, texts=(render(chat), before)))
        return found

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
        # An image's one mark has become many tokens, so the answer is counted from the end.
        counts = (tokenizer(list(e.texts), add_special_tokens=False)["input_ids"] for e in examples)
        answers = torch.tensor([len(whole) - len(before) for whole, before in counts])
        unprompted = torch.tensor([not example.texts[1] for example in examples])
        learned = (mask.flip(1).cumsum(1).flip(1) <= answers[:, None]) | unprompted[:, None]
        learned &= (mask != 0) & (ids != getattr(reading.model.config, "image_token_id", -1))
        return batch | {"labels": ids.masked_fill(~learned, IGNORED)}


def _chat(example: Example, columns: tuple[str, ...]) -> list[dict[str, Any]]:
    """An image goes where a message marks its place, or else before the first user's words."""
    given = chat_of(example.cells, columns) if columns else None
    if given is None:
        texts = [text_of(example.cells, name) for name in columns if name not in CHATS]
        turns = zip(("user", "assistant"), texts if texts[1:] else [_REQUEST, *texts], strict=False)
        given = [{"role": role, "content": text} for role, text in turns]
    chat = []
    for message in given:
        content = message.get("content") if isinstance(message, dict) else None
        if isinstance(message, dict) and isinstance(content, list):
            parts = (p if isinstance(p, dict) else {"text": p} for p in content)
            words = ("<image>" if p.get("type") == "image" else p.get("text") or "" for p in parts)
            message = message | {"content": "".join(words)}
        chat.append(plain_message(message))
    if not chat:
        raise ValueError("this chat is empty")
    marks, count = sum(message["content"].count("<image>") for message in chat), len(example.media)
    if marks not in (0, count):
        raise ValueError(f"this chat has places for {marks} images, and the row has {count}")
    first = next((message for message in chat if message["role"] == "user"), chat[0])
    first["content"] = "<image>" * (count - marks) + first["content"]
    return [message | {"content": _parts(message["content"])} for message in chat]


def _parts(content: str) -> list[dict[str, str]]:
    parts = [
        p
        for text in content.split("<image>")
        for p in ({"type": "text", "text": text}, {"type": "image"})
    ]
    return [part for part in parts[:-1] if part.get("text") != ""]


def _has_images(source: Source, options: DataOptions) -> bool:
    return has_media(source, "image", known_names(options.text_column, options.prompt_column))


def _processor(model: "PreTrainedModel", options: DataOptions) -> Processor:
    from transformers import AutoProcessor

    try:
        return AutoProcessor.from_pretrained(
            model.name_or_path, trust_remote_code=options.trust_remote_code
        )
    except (OSError, ImportError, ValueError) as error:
        reason = " ".join(str(error).split())
        raise ValueError(
            f"the data has images, but the model's processor fails: {reason}"
        ) from error
