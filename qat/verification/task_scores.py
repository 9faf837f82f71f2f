"""`qat eval --tasks`: the scores of a quantized model and its float one in lm-eval."""

from qat.config.command_settings import EvalSettings
from qat.config.machine import reading_placement
from qat.config.options import data_options
from qat.config.source import SourceModel
from qat.reports.metrics import TaskScore
from qat.runs.reading import DataReader
from qat.runs.scoring import open_finished, round_to_nearest
from qat.storage.saved import is_saved
from qat.tasks.base import Task
from qat.tasks.causal_lm import CausalLM
from qat.verification.harness import Harness


def score_tasks(settings: EvalSettings) -> list[TaskScore]:
    """Return a row for each metric of each of `--tasks`, as `Harness.compare` gives them."""
    if is_saved(settings.model):
        saved = open_finished(settings)
        _check_task(saved.task)
        harness = Harness(settings, saved.processor)
        return harness.compare(saved.reference, saved.model, saved.placement)
    placement = reading_placement(settings)
    source = SourceModel(settings)
    _check_task(source.task)
    harness = Harness(settings, source.processor)  # It refuses a bad task before the model opens.
    reader = DataReader(source, placement, data_options(settings))
    model, _ = round_to_nearest(settings, reader)
    return harness.compare(source.model, model, placement)


def _check_task(task: Task) -> None:
    if not isinstance(task, CausalLM):
        raise ValueError("--tasks is for causal language models")
