"""Writes files so that a signal, a crash or a power cut leaves no half of one."""

import os
import re
import shutil
import signal
import threading
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout


class Terminated(SystemExit):
    """SIGTERM has arrived, and the process ends as soon as it has cleaned up."""


@contextmanager
def staged(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a path to write a file or folder to. It replaces `path` only if the block succeeds.

    The contents reach the disk before they get their name.
    """
    path = Path(path).resolve()
    with workspace(path) as scratch:
        draft = scratch / path.name
        yield draft
        sync_tree(draft)
        if path.is_dir():  # A rename cannot replace a folder that has contents.
            path.rename(_set_aside(scratch, path))
        draft.replace(path)
        sync_folder(path.parent)


@contextmanager
def workspace(path: Path) -> Iterator[Path]:
    """Yield a hidden folder beside `path`, which is removed however the block ends.

    Only SIGKILL or a crash leaves it behind, and then the next workspace for `path` removes it.
    A lock in the folder tells one that is in use from one that was abandoned.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    remove_abandoned(path)
    with unwinding_on_sigterm():
        scratch = _new_scratch_name(path)
        lock = _lock_of(scratch, path)
        try:
            while not _claim(scratch, lock):
                scratch = _new_scratch_name(path)
                lock = _lock_of(scratch, path)
            yield scratch
        finally:
            try:
                _discard(scratch, path)
            finally:
                lock.release()
                _discard(scratch, path)  # SIGTERM or Ctrl-C may have cut the first attempt short.


def remove_abandoned(path: Path) -> None:
    """Remove the workspaces for `path` whose processes were killed."""
    if not path.parent.is_dir():
        return
    pattern = re.compile(rf"\.{re.escape(path.name)}\.[0-9a-f]{{8}}\.partial")
    for scratch in list(path.parent.iterdir()):
        if not pattern.fullmatch(scratch.name) or scratch.is_symlink():
            continue
        # A workspace that is in use times out, and one of another user cannot be locked.
        with suppress(Timeout, OSError), _lock_of(scratch, path):
            _discard(scratch, path)


@contextmanager
def unwinding_on_sigterm() -> Iterator[None]:
    """Let SIGTERM run the block's `finally` clauses before it ends the process.

    A handler that the program has installed, such as that of training, is left in charge.
    """
    is_main_thread = threading.current_thread() is threading.main_thread()
    if not is_main_thread or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return
    received = False

    def unwind(number: int, frame: object) -> None:
        nonlocal received
        if not received:  # Launchers may pass the signal on twice.
            received = True
            raise Terminated(128 + number)

    signal.signal(signal.SIGTERM, unwind)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if received:
            signal.raise_signal(signal.SIGTERM)


def sync_tree(path: Path) -> None:
    """Flush a file, or a folder with everything in it, to the disk."""
    if path.is_symlink():
        return
    if not path.is_dir():
        _sync(path)
        return
    for child in path.iterdir():
        sync_tree(child)
    sync_folder(path)


def sync_folder(folder: Path) -> None:
    """Flush the names in a folder to the disk."""
    with suppress(OSError):  # Some file systems cannot do that.
        _sync(folder)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _new_scratch_name(path: Path) -> Path:
    return path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")


def _lock_of(scratch: Path, path: Path) -> FileLock:
    return FileLock(scratch / f"{path.name}.lock", timeout=0)


def _set_aside(scratch: Path, path: Path) -> Path:
    """Return where the folder at `path` waits in the workspace while it is being replaced."""
    return scratch / f"{path.name}.old"


def _claim(scratch: Path, lock: FileLock) -> bool:
    """Make and lock a workspace, and return whether that worked.

    It fails if another process takes the workspace for abandoned between the two steps.
    """
    scratch.mkdir()
    try:
        lock.acquire()
    except (Timeout, FileNotFoundError):
        return False
    return Path(lock.lock_file).exists()


def _discard(scratch: Path, path: Path) -> None:
    """Remove a workspace. A folder that was set aside and never replaced gets its name back."""
    earlier = _set_aside(scratch, path)
    was_replaced = path.exists() or not (scratch / path.name).exists()
    if earlier.exists() and not was_replaced:
        earlier.rename(path)
    shutil.rmtree(scratch, ignore_errors=True)
