"""`qat eval`: the figures of a saved model, or of a float one that is rounded on the spot."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from torch import nn

from qat.config.planning import Planning
from qat.config.settings import EvalSettings, FormatSettings
from qat.config.subject import Subject
from qat.conversion.modes import tensor_scaled
from qat.data.options import DataOptions
from qat.data.splits import Splits
from qat.methods.observers import freeze_input_scales
from qat.pipeline.evaluator import Evaluator
from qat.runs.finished import Finished
from qat.runs.inputs import check_inputs
from qat.storage.saved import is_saved
from qat.utils.batches import Inputs

Scoring = tuple[nn.Module, Evaluator]


def score(settings: EvalSettings) -> dict[str, dict[str, Any]]:
    """The metrics of the model, and of its float original if that is known."""
    model, evaluator = (_saved if is_saved(settings.model) else _rounded)(settings)
    results = {} if evaluator.reference is None else {"float": asdict(evaluator.score())}
    return results | {"quantized": asdict(evaluator.score(model))}


def _round(settings: EvalSettings, subject: Subject) -> tuple[nn.Module, Splits | None]:
    """With the data that calibrated it, if it needed any."""
    Planning(settings).apply(model := subject.source.open())
    if not (settings.freeze_inputs and tensor_scaled(model)):
        return model, None
    splits = subject.split()
    freeze_input_scales(model, subject.store, splits.small_calibration)
    return model, splits


def _rounded(settings: EvalSettings) -> Scoring:
    model, splits = _round(settings, subject := Subject(settings))
    if settings.eval_data and splits is None:
        with subject.store.running(subject.model):
            batches = subject.task.evaluation(subject.options, subject.model, subject.processor)
        return model, subject.evaluator(batches)
    return model, subject.evaluator((splits or subject.split()).evaluation)


def _finished(settings: EvalSettings) -> Finished:
    if given := settings.model_fields_set & FormatSettings.model_fields.keys():
        raise ValueError(f"{settings.model} has its formats already, so leave out --{min(given)}")
    return Finished(settings, settings.reference)


def _saved(settings: EvalSettings) -> Scoring:
    saved, data = _finished(settings), settings.eval_data or settings.data
    folder, task, store = saved.folder, saved.task, saved.store
    if data is None and folder is None:
        raise ValueError(
            f"{settings.model} is not a run's folder, so name the text with --eval-data"
        )
    options = settings.build(DataOptions, eval_data=data)
    batches: Sequence[Inputs] | None = folder.read_held_out() if folder and not data else None
    if batches is None:
        if folder and saved.original and not data:
            check_inputs(saved.original, folder, ("eval_data", "data"))
            trusted = settings.trust_remote_code
            options = saved.original.build(DataOptions, trust_remote_code=trusted)
        with store.running(reader := saved.reference or saved.model):
            parts = options, reader, saved.processor
            batches = (
                task.evaluation(*parts) if options.eval_data else task.split(*parts).evaluation
            )
    return saved.model, Evaluator(saved.reference, batches, task, store)
