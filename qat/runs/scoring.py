"""`qat eval`: the figures of a saved model, or of a float one that is rounded on the spot."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from torch import nn

from qat.conversion.modes import tensor_scaled
from qat.data.text import TextOptions, read_evaluation
from qat.methods.observers import freeze_input_scales
from qat.runs.folder import RunFolder
from qat.runs.planning import Planning
from qat.runs.settings import EvalSettings, FormatSettings, TrainSettings
from qat.runs.subject import Subject, store_for
from qat.sequential.evaluator import Evaluator
from qat.storage.pretrained import Pretrained, load_processor
from qat.storage.saved import is_saved, model_folder, open_saved
from qat.tasks import TASKS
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
    if settings.eval_data and not calibrates and isinstance(subject.options, TextOptions):
        with subject.store.running(subject.model):
            batches = read_evaluation(subject.options, subject.model, subject.processor)
        return model, subject.evaluator(batches)
    splits = subject.split()
    if calibrates:
        freeze_input_scales(model, subject.store, splits.few)
    return model, subject.evaluator(splits.evaluation)


def _saved(settings: EvalSettings) -> Scoring:
    if given := settings.model_fields_set & FormatSettings.model_fields.keys():
        raise ValueError(f"{settings.model} has its formats already, so leave out --{min(given)}")
    path, text = Path(settings.model), settings.eval_data or settings.data
    folder = next((f for f in map(RunFolder, (path, path.parent)) if f.read()), None)
    original = TrainSettings.checked((folder.read() or {})["settings"]) if folder else None
    if text is None and folder is None:
        raise ValueError(f"{path} is not a run's folder, so name the text with --eval-data")
    task, store = TASKS[(original or settings).task](), store_for(settings.max_memory)
    data = settings if text or original is None else original
    options = data.build(
        task.options, eval_data=text, data=text if task.options is TextOptions else data.data
    )
    name = settings.reference or (
        original.model if original and not original.from_scratch else None
    )
    trusted = settings.trust_remote_code
    reference = Pretrained(name, task.auto_model, trusted).open() if name else None
    model = open_saved(model_folder(path), None, True, trusted)

    batches: Sequence[Inputs]
    if text is None and folder is not None and isinstance(options, TextOptions):
        batches = folder.read_held_out()
    else:
        processor = load_processor(
            settings.tokenizer or str(model_folder(path)), task.auto_processor, trusted
        )
        with store.running(model):
            if isinstance(options, TextOptions):
                batches = read_evaluation(options, model, processor)
            else:
                batches = task.split(options, model, processor).evaluation
    return model, Evaluator(reference, batches, task, store)
