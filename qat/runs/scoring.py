"""`qat eval`: the figures of a saved model, or of a float one that is rounded on the spot."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from torch import nn

from qat.conversion.modes import tensor_scaled
from qat.data.options import DataOptions
from qat.methods.observers import freeze_input_scales
from qat.runs.folder import RunFolder, recorded_settings
from qat.runs.planning import Planning
from qat.runs.settings import EvalSettings, FormatSettings
from qat.runs.subject import Subject, store_for
from qat.sequential.evaluator import Evaluator
from qat.storage.pretrained import Pretrained, load_processor
from qat.storage.saved import is_saved, model_folder, open_saved
from qat.tasks import TASKS
from qat.tasks.choosing import task_of
from qat.utils.batches import Inputs

Scoring = tuple[nn.Module, Evaluator]


def score(settings: EvalSettings) -> dict[str, dict[str, Any]]:
    """The metrics of the model, and of its float original if that is known."""
    model, evaluator = (_saved if is_saved(settings.model) else _rounded)(settings)
    results = {} if evaluator.reference is None else {"float": asdict(evaluator.score())}
    return results | {"quantized": asdict(evaluator.score(model))}


def _rounded(settings: EvalSettings) -> Scoring:
    planning, subject = Planning(settings), Subject(settings)
    planning.apply(model := subject.source.open())
    calibrates = settings.freeze_inputs and tensor_scaled(model)
    if settings.eval_data and not calibrates:
        with subject.store.running(subject.model):
            batches = subject.task.evaluation(subject.options, subject.model, subject.processor)
        return model, subject.evaluator(batches)
    splits = subject.split()
    if calibrates:
        freeze_input_scales(model, subject.store, splits.few)
    return model, subject.evaluator(splits.evaluation)


def _saved(settings: EvalSettings) -> Scoring:
    if given := settings.model_fields_set & FormatSettings.model_fields.keys():
        raise ValueError(f"{settings.model} has its formats already, so leave out --{min(given)}")
    path, data = Path(settings.model), settings.eval_data or settings.data
    folder = RunFolder.around(path)
    original = recorded_settings(folder.read() or {}) if folder else None
    if data is None and folder is None:
        raise ValueError(f"{path} is not a run's folder, so name the text with --eval-data")
    store, trusted = store_for(settings), settings.trust_remote_code
    options = settings.build(DataOptions, eval_data=data)
    model = open_saved(model_folder(path), None, True, trusted)
    named = (original or settings).task
    task = TASKS[named]() if named else task_of(model)
    name = settings.reference or (folder.float_model() if folder else None)
    reference = Pretrained(name, trusted).opened_by(task.auto_model).open() if name else None

    batches: Sequence[Inputs] | None = folder.read_held_out() if folder and not data else None
    if batches is None:
        place = settings.tokenizer or str(model_folder(path))
        processor, reader = load_processor(place, task.auto_processor, trusted), reference or model
        if original and not data:
            options = original.build(DataOptions, trust_remote_code=trusted)
        with store.running(reader):
            parts = options, reader, processor
            batches = (
                task.evaluation(*parts) if options.eval_data else task.split(*parts).evaluation
            )
    return model, Evaluator(reference, batches, task, store)
