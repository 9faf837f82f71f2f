"""`qat verify`."""

import json
from collections.abc import Sequence
from dataclasses import asdict

from qat.cli.parsing import parse, set_up_process
from qat.runs.settings import VerifySettings
from qat.utils.tables import table

_HEADER = ("Export", "Runtime", "KL", "Limit", "Same top-1", "Tokens", "Weights", "Result")
_SAME = {True: "agree", False: "differ", None: "-"}


def run(arguments: Sequence[str]) -> int:
    settings = parse(VerifySettings, "verify", arguments, positional="path")
    set_up_process()
    from qat.runs.verification import verify

    verdicts = verify(settings)
    rows = [
        (
            *(found.export, found.runtime),
            *("-" if kl is None else f"{kl:.2g}" for kl in (found.kl, found.limit)),
            "-" if found.top1 is None else f"{found.top1:.1%}",
            *(_SAME[found.same_tokens], _SAME[found.same_weights], found.mismatch or "matches"),
        )
        for found in verdicts
    ]
    as_json = json.dumps([asdict(found) for found in verdicts], indent=1)
    print(as_json if settings.as_json else table(_HEADER, rows))
    return int(any(found.mismatch for found in verdicts))
