"""`qat eval`."""

import json
from collections.abc import Sequence
from typing import Any

from qat.cli.parsing import parse, set_up_process
from qat.config.settings import EvalSettings
from qat.utils.tables import table


def run(arguments: Sequence[str]) -> None:
    settings = parse(EvalSettings, "eval", _with_template_value(arguments), positional="model")
    set_up_process()
    from qat.reports.pages import metrics_table, tasks_table
    from qat.runs.scoring import score
    from qat.verification.task_scores import score_tasks

    results: Any = score_tasks(settings) if settings.tasks else score(settings)
    as_table = tasks_table if settings.tasks else metrics_table
    print(json.dumps(results, indent=1) if settings.as_json else table(*as_table(results)))


def _with_template_value(arguments: Sequence[str]) -> list[str]:
    """`--chat-template` takes a file, and is a switch without one."""
    words = list(arguments)
    for index, word in enumerate(words):
        flag = word.replace("_", "-")
        is_last = index == len(words) - 1
        if flag == "--no-chat-template":
            words[index] = "--chat-template=false"
        elif flag == "--chat-template" and (is_last or words[index + 1].startswith("-")):
            words[index] = "--chat-template=true"
    return words
