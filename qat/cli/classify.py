"""`qat classify`: trains a quantized image classifier, and prints its accuracy."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from qat.cli.parsing import parse, set_up_process
from qat.cli.terminal import is_rank_zero
from qat.config.command_settings import ClassifySettings
from qat.utils.tables import table

if TYPE_CHECKING:
    from qat.reports.metrics import ClassifierMetrics


def run(arguments: Sequence[str]) -> None:
    """Train on every process, and print the result on rank 0."""
    settings = parse(ClassifySettings, "classify", arguments)
    set_up_process()
    from qat.runs.classify import train_classifier
    from qat.training.world import disconnect

    metrics = train_classifier(settings)
    disconnect()
    if is_rank_zero():
        _print_summary(metrics)


def _print_summary(metrics: "ClassifierMetrics") -> None:
    rows = []
    for name in ("float", "rounded", "trained"):
        figures = metrics[name]
        rows.append((name, f"{figures['accuracy']:.1%}", f"{figures['kl']:.4f}"))
    print(table(("model", "accuracy", "KL to float"), rows))
    if metrics["undone"]:
        print("Training made things worse on held-out images, and so is undone.")
    print(f"The model and metrics.json are in {metrics['output']}")
