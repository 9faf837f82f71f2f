"""A float and a quantized model on the same questions of lm-evaluation-harness."""

import difflib
import logging
import math
import statistics
from importlib.util import find_spec
from numbers import Real
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import nn

from qat.config.settings import EvalSettings
from qat.conversion.modes import evaluating
from qat.pipeline.placement import Placement

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

logger = logging.getLogger(__name__)

Results = dict[str, Any]


class Harness:
    """Making one finds the tasks and fetches their data, so that no model has run in vain."""

    def __init__(self, settings: EvalSettings, tokenizer: "PreTrainedTokenizerBase") -> None:
        if find_spec("lm_eval") is None:
            raise ValueError("--tasks needs lm-eval: pip install lm_eval")
        if settings.asks_as_chat and not tokenizer.chat_template:
            raise ValueError("this model has no chat template, so leave out --chat-template")
        from lm_eval.tasks import TaskManager

        self.settings, self.tokenizer = settings, tokenizer
        files = [Path(name) for name in settings.tasks if name.endswith((".yaml", ".yml"))]
        if missing := [file for file in files if not file.is_file()]:
            raise ValueError(f"cannot read the task {missing[0]}: there is no such file")
        if (folder := settings.include_path) is not None and not Path(folder).is_dir():
            raise ValueError(f"cannot read the tasks in {folder}: there is no such folder")
        named = len(files) < len(settings.tasks)  # to list lm-eval's own takes some seconds
        self.manager = TaskManager(include_path=folder, include_defaults=named)
        for name in settings.tasks:
            self._check(name)

    def compare(
        self, reference: nn.Module | None, model: nn.Module, placement: Placement
    ) -> list[dict[str, Any]]:
        """A row for each metric of each task and group. Its `float`, `quantized` and `change` each
        have an `_error`, which is None where it is not known."""
        models = {"float": reference, "quantized": model}
        found = {name: self._run(name, m, placement) for name, m in models.items() if m is not None}
        rows = []
        for task, figures in found["quantized"]["results"].items():
            for key, value in figures.items():
                metric, comma, kind = key.partition(",")
                if not comma or metric.endswith("_stderr") or not isinstance(value, Real):
                    continue
                row: dict[str, Any] = {"task": task, "metric": key.removesuffix(",none")}
                row["questions"] = figures.get("sample_len")
                for name, results in found.items():
                    error = results["results"][task].get(f"{metric}_stderr,{kind}")
                    row[name] = float(results["results"][task][key])
                    row[f"{name}_error"] = float(error) if isinstance(error, Real) else None
                if reference is not None:
                    row["change"] = change = row["quantized"] - row["float"]
                    each = (_scores(results, task, metric, kind) for results in found.values())
                    row["change_error"] = _paired_error(change, *each)
                rows.append(row)
        return rows

    def _check(self, name: str) -> None:
        known = self.manager.all_tasks
        if name not in known and not Path(name).is_file():
            closest = difflib.get_close_matches(name, known, 1, 0)[0]
            raise ValueError(f"lm-eval has no task {name!r}. Did you mean {closest!r}?")
        try:
            tasks = self.manager.load([name])["tasks"]
        except Exception as error:  # of YAML, the hub, the data or the task's own code
            reason = str(error).strip().split("\n")[0]
            raise ValueError(
                f"cannot load the task {name}: {type(error).__name__}: {reason}"
            ) from error
        if any(getattr(task, "UNSAFE_CODE", False) for task in tasks.values()):
            raise ValueError(
                f"the task {name} runs code that the model writes; use lm-eval itself for that"
            )

    def _run(self, name: str, model: nn.Module, placement: Placement) -> Results:
        from lm_eval import simple_evaluate
        from lm_eval.models.huggingface import HFLM

        settings = self.settings
        logger.info("Asking the %s model.", name)
        with placement.whole(model), evaluating(model):
            results: Results = simple_evaluate(
                HFLM(model, tokenizer=self.tokenizer, batch_size=settings.batch_size),
                tasks=list(settings.tasks),
                task_manager=self.manager,
                limit=settings.limit,
                num_fewshot=settings.num_fewshot,
                apply_chat_template=settings.asks_as_chat,
            )
        return results


def _scores(results: Results, task: str, metric: str, kind: str) -> list[Any]:
    """Of each question. A group's are those of its tasks."""
    if members := results["group_subtasks"].get(task):
        return [score for member in members for score in _scores(results, member, metric, kind)]
    return [row.get(metric) for row in results["samples"].get(task, ()) if row["filter"] == kind]


def _paired_error(change: float, before: list[Any], after: list[Any]) -> float | None:
    """The standard error of `change`, if that is the mean over the questions. It is far smaller
    than either model's own, since both find the same questions hard."""
    if len(before) < 2 or not all(isinstance(score, Real) for score in (*before, *after)):
        return None
    changes = [float(b) - float(a) for a, b in zip(before, after, strict=True)]
    if not math.isclose(statistics.fmean(changes), change, rel_tol=1e-6, abs_tol=1e-9):
        return None
    return statistics.stdev(changes) / math.sqrt(len(changes))
