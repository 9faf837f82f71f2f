"""Scores a float and a quantized model on the same questions of lm-evaluation-harness."""

import difflib
import logging
import math
import statistics
from importlib.util import find_spec
from numbers import Real
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import nn

from qat.config.command_settings import EvalSettings
from qat.conversion.modes import evaluating
from qat.pipeline.placement import Placement
from qat.reports.metrics import TaskScore

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

logger = logging.getLogger(__name__)

Results = dict[str, Any]
"""What lm-eval's `simple_evaluate` returns."""


class _Metric(NamedTuple):
    """A metric of a task or group, on the answers as one of lm-eval's filters has read them."""

    task: str
    name: str
    filter: str


class Harness:
    """The tasks of `--tasks`. Making one finds them and fetches their data, before a model runs."""

    def __init__(self, settings: EvalSettings, tokenizer: "PreTrainedTokenizerBase") -> None:
        if find_spec("lm_eval") is None:
            raise ValueError("--tasks needs lm-eval: pip install lm_eval")
        if settings.asks_as_chat and not tokenizer.chat_template:
            raise ValueError("this model has no chat template, so leave out --chat-template")
        from lm_eval.tasks import TaskManager

        files = [Path(name) for name in settings.tasks if name.endswith((".yaml", ".yml"))]
        for file in files:
            if not file.is_file():
                raise ValueError(f"cannot read the task {file}: there is no such file")
        folder = settings.include_path
        if folder is not None and not Path(folder).is_dir():
            raise ValueError(f"cannot read the tasks in {folder}: there is no such folder")

        self._settings = settings
        self._tokenizer = tokenizer
        # Listing lm-eval's own tasks takes some seconds, and a task in a file needs no list.
        has_named_tasks = len(files) < len(settings.tasks)
        self._manager = TaskManager(include_path=folder, include_defaults=has_named_tasks)
        for name in settings.tasks:
            self._check_task(name)

    def compare(
        self, reference: nn.Module | None, model: nn.Module, placement: Placement
    ) -> list[TaskScore]:
        """Return the score of `model` in each metric, beside that of its float `reference`."""
        float_results = None
        if reference is not None:
            float_results = self._evaluate("float", reference, placement)
        results = self._evaluate("quantized", model, placement)
        return [_task_score(metric, float_results, results) for metric in _metrics_in(results)]

    def _check_task(self, name: str) -> None:
        """Refuse a task that is unknown, does not load, or would run the model's output."""
        known = self._manager.all_tasks
        if name not in known and not Path(name).is_file():
            closest = difflib.get_close_matches(name, known, n=1, cutoff=0)[0]
            raise ValueError(f"lm-eval has no task {name!r}. Did you mean {closest!r}?")
        try:
            tasks = self._manager.load([name])["tasks"]
        except Exception as error:  # It may come from YAML, the hub, the data or the task's code.
            reason = str(error).strip().split("\n")[0]
            raise ValueError(
                f"cannot load the task {name}: {type(error).__name__}: {reason}"
            ) from error
        if any(getattr(task, "UNSAFE_CODE", False) for task in tasks.values()):
            raise ValueError(
                f"the task {name} runs code that the model writes; use lm-eval itself for that"
            )

    def _evaluate(self, name: str, model: nn.Module, placement: Placement) -> Results:
        from lm_eval import simple_evaluate
        from lm_eval.models.huggingface import HFLM

        settings = self._settings
        logger.info("Asking the %s model.", name)
        with placement.whole(model), evaluating(model):
            results: Results = simple_evaluate(
                HFLM(model, tokenizer=self._tokenizer, batch_size=settings.batch_size),
                tasks=list(settings.tasks),
                task_manager=self._manager,
                limit=settings.limit,
                num_fewshot=settings.num_fewshot,
                apply_chat_template=settings.asks_as_chat,
            )
        return results


def _metrics_in(results: Results) -> list[_Metric]:
    """Return the numeric metrics of each task and group, whose keys are "NAME,FILTER"."""
    metrics = []
    for task, figures in results["results"].items():
        for key, value in figures.items():
            name, comma, filter_name = key.partition(",")
            if comma and not name.endswith("_stderr") and isinstance(value, Real):
                metrics.append(_Metric(task, name, filter_name))
    return metrics


def _task_score(metric: _Metric, float_results: Results | None, results: Results) -> TaskScore:
    score: TaskScore = {
        "task": metric.task,
        "metric": f"{metric.name},{metric.filter}".removesuffix(",none"),
        "questions": results["results"][metric.task].get("sample_len"),
    }
    if float_results is not None:
        score["float"], score["float_error"] = _value_and_error(metric, float_results)
    score["quantized"], score["quantized_error"] = _value_and_error(metric, results)
    if float_results is not None:
        score["change"] = score["quantized"] - score["float"]
        before = _question_scores(metric, float_results)
        after = _question_scores(metric, results)
        score["change_error"] = _paired_error(score["change"], before, after)
    return score


def _value_and_error(metric: _Metric, results: Results) -> tuple[float, float | None]:
    figures = results["results"][metric.task]
    value = float(figures[f"{metric.name},{metric.filter}"])
    error = figures.get(f"{metric.name}_stderr,{metric.filter}")
    if not isinstance(error, Real):  # lm-eval writes "N/A".
        return value, None
    return value, float(error)


def _question_scores(metric: _Metric, results: Results) -> list[Any]:
    """Return the score of each question. A group's questions are those of its tasks."""
    subtasks = results["group_subtasks"].get(metric.task)
    if not subtasks:
        samples = results["samples"].get(metric.task, ())
        return [sample.get(metric.name) for sample in samples if sample["filter"] == metric.filter]
    scores = []
    for subtask in subtasks:
        scores += _question_scores(metric._replace(task=subtask), results)
    return scores


def _paired_error(change: float, before: list[Any], after: list[Any]) -> float | None:
    """Return the standard error of `change`, or None if that is no mean over the questions.

    It is far smaller than either model's own error, since both find the same questions hard.
    """
    if len(before) < 2 or not all(isinstance(score, Real) for score in before + after):
        return None
    changes = [float(new) - float(old) for old, new in zip(before, after, strict=True)]
    if not math.isclose(statistics.fmean(changes), change, rel_tol=1e-6, abs_tol=1e-9):
        return None
    return statistics.stdev(changes) / math.sqrt(len(changes))
