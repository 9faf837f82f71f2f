"""`qat eval` of an export: the same figures as for the model that it was made from."""

from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from qat.config.command_settings import EvalSettings
from qat.conversion.modes import evaluating
from qat.pipeline.evaluator import Evaluator
from qat.pipeline.forward import ForwardPass
from qat.runs.scoring import held_out_of, open_finished, score
from qat.tasks.base import Prediction
from qat.utils.batches import Inputs, as_dict
from qat.utils.devices import device_of
from qat.verification.opening import confirm_weights, in_runtime, trained_folder


def for_trained_model(settings: EvalSettings, named: str | None) -> EvalSettings:
    """Return the settings that score the trained model in place of the export, if they agree."""
    trained = trained_folder(Path(settings.model), named)
    confirm_weights(settings, trained)
    return settings.model_copy(update={"model": str(trained)})


@torch.no_grad()
def score_export(settings: EvalSettings, named: str | None) -> dict[str, dict[str, Any]]:
    """Return the metrics of an export. Its trained model gives the task, data and float model."""
    trained = trained_folder(Path(settings.model), named)
    saved = open_finished(settings.model_copy(update={"model": str(trained)}))
    served = in_runtime(settings)
    if served is None:
        return score(for_trained_model(settings, named))
    task, reference = saved.task, saved.reference
    batches = held_out_of(saved, settings)

    def predict(model: nn.Module, batch: Inputs, expected: Any = None) -> Prediction:
        batch = as_dict(batch, device_of(model))
        return batch, task.predict(model, batch, chunked=False), expected

    if reference is None:
        return {"quantized": asdict(task.score(predict(served, batch) for batch in batches))}
    with evaluating(reference):
        forward_pass = ForwardPass(reference, saved.placement, batches)
        outputs = forward_pass.outputs(partial(task.predict, reference))
        quantized = task.score(predict(served, batch, expected) for batch, expected in outputs)
    in_float = Evaluator(reference, batches, task, saved.placement).score()
    return {"float": asdict(in_float), "quantized": asdict(quantized)}
