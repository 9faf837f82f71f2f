"""Progress bars with the time left."""

import os
import sys
from collections.abc import Iterable
from typing import Any, TypeVar

from tqdm.auto import tqdm

T = TypeVar("T")


def progress(items: Iterable[T], label: str, **options: Any) -> "tqdm[T]":
    """Shown by the first process only, once the work has taken a moment; seldom in a log file."""
    return tqdm(
        items,
        desc=label,
        disable=os.environ.get("RANK", "0") != "0",
        delay=2,
        mininterval=0.5 if sys.stderr.isatty() else 15,
        maxinterval=60,
        dynamic_ncols=True,
        **options,
    )
