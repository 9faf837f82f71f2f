"""`qat eval`: scores a quantized model against its float one, on text or on lm-eval's tasks."""

import json
from collections.abc import Sequence
from typing import Self

from pydantic import model_validator

from qat.cli.parsing import parse, set_up_process
from qat.config.base import Location
from qat.config.command_settings import EvalSettings
from qat.utils.tables import table


class EvalCommandSettings(EvalSettings):
    """Score a run, a saved model, an export, or a float model rounded to the given formats.

    A run is scored on its own held-out text unless other text is given. For a float model,
    --data also calibrates input scales.
    """

    trained: Location | None = None
    """For an export: the run or the saved model that it was made from, if that has moved."""

    @model_validator(mode="after")
    def _no_gradients(self) -> Self:
        if self.grads != "none":
            raise ValueError(
                "qat eval runs no backward pass, so --grads would change nothing; "
                "qat compare measures gradient formats"
            )
        return self


def run(arguments: Sequence[str]) -> None:
    """Print the scores as a table, or as JSON."""
    arguments = _with_template_value(arguments)
    settings = parse(EvalCommandSettings, "eval", arguments, positional="model")
    set_up_process()
    from qat.reports.tables import metrics_table, tasks_table
    from qat.runs.scoring import score
    from qat.verification.export_scores import for_trained_model, score_export
    from qat.verification.opening import is_export
    from qat.verification.task_scores import score_tasks

    of_export = is_export(settings.model)
    if settings.trained is not None and not of_export:
        raise ValueError(f"--trained goes with an export, and {settings.model} is none")
    if settings.tasks:
        scored: EvalSettings = settings
        if of_export:
            scored = for_trained_model(settings, settings.trained)
        task_rows = score_tasks(scored)
        as_json = json.dumps(task_rows, indent=1)
        header, rows = tasks_table(task_rows)
    else:
        figures = score_export(settings, settings.trained) if of_export else score(settings)
        as_json = json.dumps(figures, indent=1)
        header, rows = metrics_table(figures)
    if settings.as_json:
        print(as_json)
    else:
        print(table(header, rows))


def _with_template_value(arguments: Sequence[str]) -> list[str]:
    """Give `--chat-template` a value where it is used as a switch, and names no file."""
    words = list(arguments)
    for index, word in enumerate(words):
        flag = word.replace("_", "-")
        is_last = index == len(words) - 1
        if flag == "--no-chat-template":
            words[index] = "--chat-template=false"
        elif flag == "--chat-template" and (is_last or words[index + 1].startswith("-")):
            words[index] = "--chat-template=true"
    return words
