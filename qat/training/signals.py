"""Putting off SIGTERM and Ctrl-C until a training step has ended, in all processes alike."""

import signal
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)


@contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Yield a list that collects the stop signals which arrive within the block.

    A second signal does not force an exit, since launchers may pass one on twice. Outside the main
    thread Python allows no handlers, and the list stays empty.
    """
    caught: list[int] = []

    def record(number: int, frame: object) -> None:
        caught.append(number)

    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in _STOP_SIGNALS:
                previous_handler = signal.signal(number, record)
                stack.callback(signal.signal, number, previous_handler)
        yield caught


def signal_votes(caught: Sequence[int]) -> list[bool]:
    """Return, for each stop signal, whether it is among those that this process has `caught`."""
    return [number in caught for number in _STOP_SIGNALS]


def agreed_signal(vote_counts: Sequence[float]) -> int:
    """Return the first stop signal that any process has caught, or 0.

    `vote_counts` is the sum of `signal_votes` over all processes.
    """
    for number, count in zip(_STOP_SIGNALS, vote_counts, strict=True):
        if count:
            return number
    return 0
