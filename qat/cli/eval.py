"""`qat eval`: scores a quantized model against its float one, on text or on lm-eval's tasks."""

import json
from collections.abc import Sequence

from qat.cli.parsing import parse, set_up_process
from qat.config.command_settings import EvalSettings
from qat.utils.tables import table


def run(arguments: Sequence[str]) -> None:
    """Print the scores as a table, or as JSON."""
    settings = parse(EvalSettings, "eval", _with_template_value(arguments), positional="model")
    set_up_process()
    from qat.reports.tables import metrics_table, tasks_table
    from qat.runs.scoring import score
    from qat.verification.task_scores import score_tasks

    if settings.tasks:
        task_rows = score_tasks(settings)
        as_json = json.dumps(task_rows, indent=1)
        header, rows = tasks_table(task_rows)
    else:
        figures = score(settings)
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
