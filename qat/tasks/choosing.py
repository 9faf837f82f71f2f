"""Which task a model is for, and `evaluate`."""

from collections.abc import Collection, Iterable
from typing import TYPE_CHECKING

import torch
from torch import nn

from qat.conversion.modes import evaluating
from qat.tasks import TASKS
from qat.tasks.base import Prediction, Task
from qat.tasks.evaluation import Metrics
from qat.utils.batches import Batch, Inputs, as_dict, each_batch
from qat.utils.devices import device_of

if TYPE_CHECKING:
    from transformers import PreTrainedConfig


def task_name(classes: Collection[str], config: "PreTrainedConfig") -> str:
    """For a model of one of these classes. What no task recognises is taken for a decoder."""
    return next((n for n in TASKS.names if TASKS[n].recognises(classes, config)), "causal-lm")


def task_of(model: nn.Module) -> Task:
    inner = next((m for m in model.modules() if hasattr(type(m), "base_model_prefix")), None)
    # A user's own module may hold a bare encoder or decoder, and add a head.
    if inner is None or not (inner is model or hasattr(model, "peft_config")):
        return TASKS["causal-lm"]()
    return TASKS[task_name([cls.__name__ for cls in type(inner).__mro__], inner.config)]()


@torch.no_grad()
def evaluate(
    model: nn.Module,
    batches: Iterable[Batch],
    reference: nn.Module | None = None,
    *,
    task: str | None = None,
) -> Metrics:
    """Score a model, in eval and fast-forward mode, and change none of its state.

    Args:
        model: The model to score.
        batches: `input_ids` tensors, or dicts of model inputs, with or without `labels`.
        reference: The float model, which may be on another device.
        task: As `--task`. By default the model's class tells, or else it is "causal-lm".

    Returns:
        `perplexity`, and a classifier's `accuracy`, where there are labels. Given a reference,
        `kl`, which is KL(reference ‖ model) in nats, and `top1`, how often both favour the same
        answer; or for embeddings, `cosine_distance`. All but `accuracy` have an `_error`.

    Raises:
        ValueError: There is nothing to predict or to compare with, or the vocabularies differ.
    """
    chosen = task_of(model) if task is None else TASKS[task]()

    def predict(batch: Inputs) -> Prediction:
        if reference is None:
            return batch, chosen.predict(model, batch), None
        expected = chosen.predict(reference, as_dict(batch, device_of(reference)))
        return batch, chosen.predict(model, batch), expected

    with evaluating(model), evaluating(model if reference is None else reference):
        return chosen.score(map(predict, each_batch(batches, device_of(model))))
