"""The task of language models that also see images."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from torch import Tensor

from qat.data.columns import known_names
from qat.data.options import DataOptions
from qat.data.rows import has_media
from qat.data.sources import Source
from qat.data.splits import Splits, digest_of
from qat.data.templates import use_chat_template
from qat.tasks.base import Processor, Task
from qat.tasks.causal_lm import CausalLM
from qat.tasks.image_chats import ImageChats
from qat.utils.batches import Inputs

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel


class ImageTextToText(CausalLM):
    """A causal language model with a vision tower. `ImageChats` reads data that has images."""

    auto_model = "AutoModelForImageTextToText"
    mapping = "FOR_IMAGE_TEXT_TO_TEXT_MAPPING"

    @classmethod
    def recognises(cls, classes: Collection[str], config: "PreTrainedConfig") -> bool:
        return super().recognises(classes, config) and not config.is_encoder_decoder

    def answers_prompts(self, options: DataOptions) -> bool:
        if options.data is not None and _has_images(options.source(), options):
            return Task.answers_prompts(self, options)
        return super().answers_prompts(options)

    def split(
        self,
        options: DataOptions,
        model: "PreTrainedModel",
        processor: Processor,
        batch_size: int = 1,
        steps: int = 0,
        synthetic: Tensor | None = None,
    ) -> Splits:
        # `eval_data` is read apart, since it may have images or not, whatever `data` has.
        without_eval = replace(options, eval_data=None)
        if options.data is not None and _has_images(options.source(), options):
            image_processor = _open_processor(model, options)
            splits = ImageChats().split(without_eval, model, image_processor, batch_size, steps)
        else:
            splits = super().split(without_eval, model, processor, batch_size, steps, synthetic)
        if options.eval_data is None:
            return splits
        evaluation = self.evaluation(options, model, processor)
        tokens = ({"ids": batch["input_ids"], "labels": batch["labels"]} for batch in evaluation)
        return replace(splits, evaluation=evaluation, digest=digest_of(tokens, splits.digest))

    def evaluation(
        self, options: DataOptions, model: "PreTrainedModel", processor: Processor
    ) -> Sequence[Inputs]:
        if _has_images(options.eval_source(), options):
            return ImageChats().evaluation(options, model, _open_processor(model, options))
        return super().evaluation(options, model, processor)


def _has_images(source: Source, options: DataOptions) -> bool:
    return has_media(source, "image", known_names(options.text_column, options.prompt_column))


def _open_processor(model: "PreTrainedModel", options: DataOptions) -> Processor:
    """Open the processor of texts with images. A run on text alone needs only the tokenizer."""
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
