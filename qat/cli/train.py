"""`qat train`: starts or resumes a run, and prints its results or its forecast."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, cast

from qat.cli.parsing import parse, set_up_process
from qat.cli.terminal import is_rank_zero
from qat.config.settings import TrainSettings
from qat.utils.tables import table

if TYPE_CHECKING:
    from qat.config.forecast import DryRun
    from qat.reports.metrics import RunMetrics


def run(arguments: Sequence[str]) -> int:
    """Run on every process, and print on rank 0. A run that stops early gives its own status."""
    settings = parse(TrainSettings, "train", _with_resumed_output(arguments))
    set_up_process()
    from qat.config.forecast import forecast_table
    from qat.runs.run import run as run_training
    from qat.training.loop import Stopped
    from qat.training.world import disconnect

    try:
        result = run_training(settings)
    except Stopped as stopped:
        if is_rank_zero():
            print(stopped)
        disconnect()
        return stopped.status
    if is_rank_zero():
        if settings.dry_run:
            print()
            print(forecast_table(cast("DryRun", result)))
        else:
            _print_summary(cast("RunMetrics", result))
    disconnect()
    return 0


def _with_resumed_output(arguments: Sequence[str]) -> list[str]:
    """Read `--resume FOLDER` as `--resume --output FOLDER`."""
    words = list(arguments)
    if "--resume" in words[:-1]:
        following = words.index("--resume") + 1
        if not words[following].startswith("-"):
            words.insert(following, "--output")
    return words


def _print_summary(metrics: "RunMetrics") -> None:
    from qat.reports.tables import run_table
    from qat.reports.verdict import verdict

    header, rows = run_table(metrics)
    print(f"\n{table(header, rows)}\n")
    sample = metrics["sample"]
    if sample:
        print(f"Sample: {sample['prompt']!r} -> {sample['continuation']!r}")
    print(f"The model, metrics.json and report.html are in {metrics['output']}\n")
    print("\n".join(verdict(metrics)))
