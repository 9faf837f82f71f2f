"""Showing text that a model or a data set wrote."""

import re

_CONTROL = re.compile(r"[\0-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Its own control characters must not reach the terminal."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)
