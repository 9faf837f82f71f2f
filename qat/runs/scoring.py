"""`qat eval`: the figures of a saved model, or of a float one that is rounded on the spot."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

from torch import nn

from qat.config.checks import check_has_data
from qat.config.command_settings import EvalSettings
from qat.config.export_formats import log_bits
from qat.config.options import data_options
from qat.config.planning import Planning
from qat.config.settings import FormatSettings
from qat.conversion.modes import tensor_scaled
from qat.data.splits import Splits
from qat.methods.observers import InputCalibration
from qat.pipeline.evaluator import Evaluator
from qat.runs.finished import Finished
from qat.runs.inputs import check_inputs
from qat.runs.reading import DataReader, open_for_reading, ready_to_read
from qat.storage.saved import is_saved
from qat.utils.batches import Inputs


def score(settings: EvalSettings) -> dict[str, dict[str, Any]]:
    """Return the metrics of the model, and of its float original if that is known."""
    if is_saved(settings.model):
        saved = open_finished(settings)
        model: nn.Module = saved.model
        batches = held_out_of(saved, settings)
        evaluator = Evaluator(saved.reference, batches, saved.task, saved.placement)
    else:
        model, evaluator = _round_and_read(settings)
    quantized = asdict(evaluator.score(model))
    if evaluator.reference is None:
        return {"quantized": quantized}
    return {"float": asdict(evaluator.score()), "quantized": quantized}


def open_finished(settings: EvalSettings) -> Finished:
    """Open the saved model that `settings` name, which must give it no formats."""
    given = settings.model_fields_set & FormatSettings.model_fields.keys()
    if given:
        raise ValueError(f"{settings.model} has its formats already, so leave out --{min(given)}")
    return Finished(settings, settings.reference)


def round_to_nearest(settings: EvalSettings, reader: DataReader) -> tuple[nn.Module, Splits | None]:
    """Return the float model in the given formats, with the data that calibrated it, if any did."""
    model = reader.source.pretrained.open()
    Planning(settings).apply(model)
    log_bits(settings, model)
    if not (settings.freeze_inputs and tensor_scaled(model)):
        return model, None
    check_has_data(settings, reader.source)
    splits = reader.split()
    InputCalibration(model, reader.placement, splits.small_calibration).finish()
    return model, splits


def _round_and_read(settings: EvalSettings) -> tuple[nn.Module, Evaluator]:
    reader = open_for_reading(settings, needs_data=settings.eval_data is None)
    source = reader.source
    model, splits = round_to_nearest(settings, reader)
    if splits is None and settings.eval_data:
        with ready_to_read(source.task, reader.placement, source.model):
            batches = source.task.evaluation(reader.options, source.model, source.processor)
    else:
        batches = (splits or reader.split()).evaluation
    return model, Evaluator(source.model, batches, source.task, reader.placement)


def held_out_of(saved: Finished, settings: EvalSettings) -> Sequence[Inputs]:
    """Return the given text, or else that on which the model's run was scored."""
    data = settings.eval_data or settings.data
    folder = saved.folder
    if data is not None:
        options = replace(data_options(settings), eval_data=data)
    elif folder is None or saved.original is None:
        raise ValueError(
            f"{settings.model} is not a run's folder, so name the text with --eval-data"
        )
    else:
        stored = folder.read_held_out()
        if stored is not None:
            return stored
        check_inputs(saved.original, folder, ("eval_data", "data"))
        options = data_options(saved.original, folder.started())
        options = replace(options, trust_remote_code=settings.trust_remote_code)
    model = saved.reference or saved.model
    with ready_to_read(saved.task, saved.placement, model):
        if options.eval_data:
            return saved.task.evaluation(options, model, saved.processor)
        return saved.task.split(options, model, saved.processor).evaluation
