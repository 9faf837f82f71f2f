"""What the commands share about printing: which process does it, and text that is not ours."""

import os
import re

_CONTROL_CHARACTER = re.compile(r"[\0-\x08\x0b-\x1f\x7f-\x9f]")


def is_rank_zero() -> bool:
    """Return whether this process is the one that prints, of all that a launcher has started."""
    return os.environ.get("RANK", "0") == "0"


def printable(text: str) -> str:
    """Escape the control characters of a model's or a data set's text, which a terminal obeys."""
    return _CONTROL_CHARACTER.sub(lambda match: ascii(match[0]).strip("'"), text)
