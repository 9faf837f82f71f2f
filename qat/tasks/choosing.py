"""Tells which task a model is for, and scores the model on that task."""

from collections.abc import Collection, Iterable
from contextlib import ExitStack
from typing import TYPE_CHECKING

import torch
from torch import nn

from qat.conversion.modes import evaluating
from qat.structure.stacks import outermost_pretrained
from qat.tasks import TASKS
from qat.tasks.base import Prediction, Task
from qat.tasks.evaluation import Metrics
from qat.utils.batches import Batch, Inputs, as_dict, each_batch
from qat.utils.devices import device_of

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel

_DEFAULT_TASK = "causal-lm"


def task_name(classes: Collection[str], config: "PreTrainedConfig") -> str:
    """Return the task for a model of one of these classes. An unknown one counts as a decoder."""
    for name in TASKS.names:
        if TASKS[name].recognises(classes, config):
            return name
    return _DEFAULT_TASK


def task_of(model: nn.Module) -> Task:
    """Return the task for a transformers model, also inside PEFT's wrapper, or else the default."""
    pretrained: PreTrainedModel | None = outermost_pretrained(model)
    # A user's own module may hold a bare encoder or decoder and add a head, so what it holds
    # does not tell its task.
    if pretrained is None or not (pretrained is model or hasattr(model, "peft_config")):
        return TASKS[_DEFAULT_TASK]()
    classes = [cls.__name__ for cls in type(pretrained).__mro__]
    return TASKS[task_name(classes, pretrained.config)]()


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
        `kl`, which is KL(reference ‖ model) in nats, and `top1`, how often both predict the same
        class; or for embeddings, `cosine_distance`. All but `accuracy` have an `_error`.

    Raises:
        ValueError: There is nothing to predict or to compare with, or the vocabularies differ.
    """
    chosen = task_of(model) if task is None else TASKS[task]()

    def predict(batch: Inputs) -> Prediction:
        reference_logits = None
        if reference is not None:
            reference_logits = chosen.predict(reference, as_dict(batch, device_of(reference)))
        return batch, chosen.predict(model, batch), reference_logits

    with ExitStack() as modes:
        modes.enter_context(evaluating(model))
        if reference is not None:
            modes.enter_context(evaluating(reference))
        return chosen.score(map(predict, each_batch(batches, device_of(model))))
