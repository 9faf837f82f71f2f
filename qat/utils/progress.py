"""Progress bars that show the time left."""

import os
import sys
from collections.abc import Iterable
from typing import Any, TypeVar

from tqdm.auto import tqdm

T = TypeVar("T")

_TERMINAL_SECONDS = 0.5
_LOG_FILE_SECONDS = 15.0  # each update stays in the file


def progress(items: Iterable[T], label: str, **options: Any) -> "tqdm[T]":
    """Wrap `items` in a bar. Only rank 0 shows it, and only once the work has taken a moment."""
    interval = _LOG_FILE_SECONDS
    if sys.stderr.isatty():
        interval = _TERMINAL_SECONDS
    return tqdm(
        items,
        desc=label,
        disable=os.environ.get("RANK", "0") != "0",
        delay=2,
        mininterval=interval,
        maxinterval=60,
        dynamic_ncols=True,
        **options,
    )
