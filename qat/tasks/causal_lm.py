"""The task of predicting the next token, and its public loss function."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from qat.data.lengths import fitting_length, quietly, rounded_up
from qat.data.options import DataOptions
from qat.data.prompts import holds_only_prompts
from qat.data.sampling import Engine
from qat.data.splits import Splits
from qat.data.text import read_evaluation, read_text, sample_text
from qat.layers.loss import IGNORED, Logits
from qat.structure.stacks import head_of
from qat.tasks.base import Processor, Task
from qat.tasks.heads import has_plain_head, logits_of
from qat.utils.batches import Batch, Inputs, as_dict, next_tokens
from qat.utils.devices import device_of

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel


class CausalLM(Task):
    """A language model that predicts each token from those before it."""

    auto_model = "AutoModelForCausalLM"
    mapping = "FOR_CAUSAL_LM_MAPPING"
    needs_data = False

    @torch.no_grad()
    def check(self, model: "PreTrainedModel") -> None:
        if getattr(model.config, "is_decoder", True):
            return
        # Some decoders, such as Pythia, have that flag and ignore it. So see whether the logits
        # at the first position depend on the second token.
        device = device_of(model)
        first = model(torch.tensor([[5, 6]], device=device)).logits[0, 0]
        second = model(torch.tensor([[5, 7]], device=device)).logits[0, 0]
        if not torch.allclose(first, second, rtol=1e-4, atol=1e-5):
            raise ValueError(
                f"{model.name_or_path} is an encoder, not a causal language model; see --task"
            )

    def fitting_length(
        self, options: DataOptions, config: "PreTrainedConfig", processor: Processor
    ) -> int:
        return fitting_length(options, config, processor)

    def trimmed(self, batch: Inputs) -> Inputs:
        # Nothing after the last label bears on the loss. Only chats with images have a mask, and
        # those are padded no further than they must be.
        if "attention_mask" in batch:
            return batch
        labelled_positions = (batch["labels"] != IGNORED).any(0).nonzero()
        last_position = 0
        if len(labelled_positions):
            last_position = int(labelled_positions.max())
        width = rounded_up(last_position + 1)
        return {name: tensor[:, :width].contiguous() for name, tensor in batch.items()}

    def synthesize(
        self,
        options: DataOptions,
        model: "PreTrainedModel",
        processor: Processor,
        batch_size: int,
        engine: Engine,
    ) -> Tensor:
        return sample_text(options, model, processor, batch_size, engine)

    def answers_prompts(self, options: DataOptions) -> bool:
        if options.own_answers:
            return True
        if options.data is None or options.learns:
            return False
        with quietly():
            return holds_only_prompts(options)

    def split(
        self,
        options: DataOptions,
        model: "PreTrainedModel",
        processor: Processor,
        batch_size: int = 1,
        steps: int = 0,
        synthetic: Tensor | None = None,
    ) -> Splits:
        return read_text(options, model, processor, batch_size, steps, synthetic)

    def evaluation(
        self, options: DataOptions, model: "PreTrainedModel", processor: Processor
    ) -> Sequence[Inputs]:
        return read_evaluation(options, model, processor).batches

    def labels(self, batch: Inputs) -> Tensor:
        return next_tokens(batch)

    def predict(self, model: nn.Module, batch: Inputs, chunked: bool = True) -> Logits:
        return logits_of(model, batch, chunked)

    def head(self, model: "PreTrainedModel") -> nn.Module | None:
        if not has_plain_head(model):
            return None
        return head_of(model)


def lm_loss(model: nn.Module, batch: Batch, teacher: nn.Module | None = None) -> Tensor:
    """Compute the loss of a causal language model. Its head runs on a few tokens at a time.

    Args:
        model: Any causal language model, prepared or not.
        batch: `input_ids`, or a dict of model inputs. Padding and labels of -100 do not count.
        teacher: A model to distil from, on the same device.

    Returns:
        The mean next-token loss or, given a teacher, the mean KL(teacher ‖ model).

    Raises:
        ValueError: `batch` is neither a tensor nor a dict.
    """
    task = CausalLM()
    inputs = as_dict(batch, device_of(model))
    target = None
    if teacher is not None:
        with torch.no_grad():
            target = task.predict(teacher, inputs)
    return task.loss(model, inputs, target) / task.count(inputs).clamp(min=1)
