"""`qat verify`: prints a verdict for each export in each of its runtimes."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING

from qat.cli.parsing import parse, set_up_process
from qat.config.command_settings import VerifySettings
from qat.utils.tables import table

if TYPE_CHECKING:
    from qat.verification.verify import Verdict

_HEADER = ("Export", "Runtime", "KL", "Limit", "Same top-1", "Tokens", "Weights", "Result")
_SAME = {True: "agree", False: "differ", None: "-"}


def run(arguments: Sequence[str]) -> int:
    """Run the command, and return 1 if any export does not match."""
    settings = parse(VerifySettings, "verify", arguments, positional="path")
    set_up_process()
    from qat.utils.staging import unwinding_on_sigterm
    from qat.verification.verify import verify

    with unwinding_on_sigterm():  # A runtime's process and its files go with ours.
        verdicts = verify(settings)
    if settings.as_json:
        print(json.dumps([asdict(verdict) for verdict in verdicts], indent=1))
    else:
        print(table(_HEADER, [_row(verdict) for verdict in verdicts]))
    return int(any(verdict.mismatch for verdict in verdicts))


def _row(verdict: "Verdict") -> tuple[str, ...]:
    """Return a verdict's cells under `_HEADER`."""
    result = verdict.mismatch or "matches"
    if verdict.absent:
        result += f" (there is no {' or '.join(verdict.absent)} to compare)"
    return (
        verdict.export,
        verdict.runtime,
        _figure(verdict.kl, ".2g"),
        _figure(verdict.limit, ".2g"),
        _figure(verdict.top1, ".1%"),
        _SAME[verdict.same_tokens],
        _SAME[verdict.same_weights],
        result,
    )


def _figure(value: float | None, style: str) -> str:
    if value is None:
        return "-"
    return format(value, style)
