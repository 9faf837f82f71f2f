"""`qat train`."""

import os
from collections.abc import Sequence
from typing import Any

from qat.cli.parsing import parse, set_up_process
from qat.config.settings import TrainSettings
from qat.utils.tables import table


def run(arguments: Sequence[str]) -> int:
    arguments = list(arguments)
    after = arguments.index("--resume") + 1 if "--resume" in arguments[:-1] else 0
    if after and not arguments[after].startswith("-"):  # --resume FOLDER
        arguments.insert(after, "--output")
    settings = parse(TrainSettings, "train", arguments)
    set_up_process()
    from qat.config.forecast import forecast_table
    from qat.runs.run import run as run_training
    from qat.training.loop import Stopped
    from qat.training.world import disconnect

    speaks = os.environ.get("RANK", "0") == "0"
    try:
        metrics = run_training(settings)
    except Stopped as stopped:
        if speaks:
            print(stopped)
        disconnect()
        return stopped.status
    if speaks and settings.dry_run:
        print(f"\n{forecast_table(metrics)}")
    elif speaks:
        _summarise(metrics)
    disconnect()
    return 0


def _summarise(metrics: dict[str, Any]) -> None:
    from qat.reports.pages import run_table, verdict

    print(f"\n{table(*run_table(metrics))}\n", *verdict(metrics), sep="\n")
    if metrics["sample"]:
        print("Sample: {prompt!r} -> {continuation!r}".format(**metrics["sample"]))
    print(f"The model, metrics.json and report.html are in {metrics['output']}")
