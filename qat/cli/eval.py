"""`qat eval`."""

import json
from collections.abc import Sequence

from qat.cli.parsing import parse, set_up_process
from qat.runs.settings import EvalSettings
from qat.utils.tables import table


def run(arguments: Sequence[str]) -> None:
    settings = parse(EvalSettings, "eval", arguments, positional="model")
    set_up_process()
    from qat.runs.pages import metrics_table
    from qat.runs.scoring import score

    results = score(settings)
    print(json.dumps(results, indent=1) if settings.as_json else table(*metrics_table(results)))
