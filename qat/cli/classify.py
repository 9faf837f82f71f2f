"""`qat classify`."""

import os
from collections.abc import Sequence

from qat.cli.parsing import parse, set_up_process
from qat.config.settings import ClassifySettings
from qat.utils.tables import table


def run(arguments: Sequence[str]) -> None:
    settings = parse(ClassifySettings, "classify", arguments)
    set_up_process()
    from qat.runs.classify import train_classifier
    from qat.training.world import disconnect

    metrics = train_classifier(settings)
    disconnect()
    if os.environ.get("RANK", "0") == "0":
        results = ((name, metrics[name]) for name in ("float", "rounded", "trained"))
        rows = [(name, f"{r['accuracy']:.1%}", f"{r['kl']:.4f}") for name, r in results]
        print(table(("model", "accuracy", "KL to float"), rows))
        if metrics["undone"]:
            print("Training made things worse on held-out images, and so is undone.")
        print(f"The model and metrics.json are in {metrics['output']}")
