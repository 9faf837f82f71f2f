"""`qat eval`."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from qat.cli.parsing import parse, set_up_process
from qat.runs.settings import DataSettings, FormatSettings, TrainSettings
from qat.utils.tables import table


class EvalSettings(FormatSettings, DataSettings):
    """Score a run, a saved or packed model, or a float model rounded to the given formats.

    A run is scored on its own held-out text unless other text is given. For a float model,
    --data also calibrates input scales.
    """

    reference: str | None = None
    """The float model for a saved one; a run knows its own."""
    freeze_inputs: bool = True
    """Calibrate per-tensor input scales; otherwise they follow each window."""
    as_json: bool = False
    """Print JSON in place of a table."""


def run(arguments: Sequence[str]) -> None:
    settings = parse(EvalSettings, "eval", arguments, positional="model")
    set_up_process()
    from qat.data.text import check_sources
    from qat.runs.pages import metrics_table
    from qat.storage.saved import is_saved
    from qat.tasks.evaluation import Yardstick, evaluate

    check_sources(settings)
    model, reference, batches = (_saved if is_saved(settings.model) else _rounded)(settings)
    if reference is None:
        results = {"quantized": asdict(evaluate(model, batches))}
    else:
        yardstick = Yardstick(reference, batches)
        results = {"float": asdict(yardstick.score()), "quantized": asdict(yardstick.score(model))}
    print(json.dumps(results, indent=1) if settings.as_json else table(*metrics_table(results)))


def _rounded(settings: EvalSettings) -> tuple[Any, Any, Any]:
    from qat.conversion.modes import sharing_copy, tensor_scaled
    from qat.data.text import read_evaluation, read_text
    from qat.methods.observers import calibrate_inputs
    from qat.runs.planning import Planning
    from qat.storage.pretrained import load_float, tokenizer_for
    from qat.utils.devices import best_device

    planning = Planning(settings)
    reference, tokenizer = load_float(settings).to(best_device()), tokenizer_for(settings)
    model = sharing_copy(reference)
    planning.apply(model)
    calibrates = settings.freeze_inputs and tensor_scaled(model)
    if settings.eval_data and not calibrates:
        return model, reference, read_evaluation(settings, reference, tokenizer)
    text = read_text(settings, reference, tokenizer)
    if calibrates:
        calibrate_inputs(model, text.few)
    return model, reference, text.evaluation


def _saved(settings: EvalSettings) -> tuple[Any, Any, Any]:
    from qat.data.text import read_evaluation
    from qat.runs.folder import RunFolder
    from qat.storage.pretrained import load_float, tokenizer_for
    from qat.storage.saved import load, model_folder
    from qat.utils.devices import best_device

    if given := settings.model_fields_set & FormatSettings.model_fields.keys():
        raise ValueError(f"{settings.model} has its formats already, so leave out --{min(given)}")
    path = Path(settings.model)
    folder = next((f for f in map(RunFolder, (path, path.parent)) if f.read()), None)
    original = folder and TrainSettings.checked((folder.read() or {})["settings"])
    name = settings.reference or (
        original.model if original and not original.from_scratch else None
    )
    text = settings.eval_data or settings.data
    if text is None and folder is None:
        raise ValueError(f"{path} is not a run's folder, so name the text with --eval-data")

    model = load(path).to(best_device())
    reference = name and load_float(settings.model_copy(update={"model": name})).to(best_device())
    if text is None:
        assert folder is not None
        return model, reference, folder.read_held_out()
    local = settings.model_copy(update={"model": str(model_folder(path)), "eval_data": text})
    return model, reference, read_evaluation(local, model, tokenizer_for(local))
