"""A staged write under signals, beside other writers, and as the disk sees it."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from qat.utils.staging import staged

WRITER = """
import sys
from qat.utils.staging import staged
with staged(sys.argv[1]) as draft:
    draft.mkdir()
    with staged(draft / "weights") as inner:
        inner.write_text("theirs")
        print("writing", flush=True)
        sys.stdin.readline()
"""


@pytest.fixture
def writer(tmp_path):
    """Another process, in the middle of writing `out`."""
    command = [sys.executable, "-c", WRITER, tmp_path / "out"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"writing\n"
        yield process
        process.kill()


def write(path):
    with staged(path) as draft:
        draft.mkdir()
        (draft / "weights").write_text("ours")


def test_sigterm_leaves_nothing_and_still_ends_the_process(writer, tmp_path):
    writer.terminate()
    assert writer.wait() == -signal.SIGTERM
    assert list(tmp_path.iterdir()) == []


def test_the_next_write_clears_what_sigkill_left(writer, tmp_path):
    writer.kill()
    writer.wait()
    (tmp_path / ".out.0123abcd.partial").mkdir()  # Earlier releases had no lock in it.
    (tmp_path / ".out.mine.partial").mkdir()
    write(tmp_path / "out")
    assert sorted(path.name for path in tmp_path.iterdir()) == [".out.mine.partial", "out"]


def test_a_writer_at_work_is_left_alone(writer, tmp_path):
    write(tmp_path / "out")
    writer.communicate(b"\n")
    assert writer.returncode == 0
    assert (tmp_path / "out/weights").read_text() == "theirs"


def test_a_folder_that_was_set_aside_at_the_kill_comes_back(tmp_path):
    for name in ("out", "out.old"):
        (tmp_path / ".out.0123abcd.partial" / name).mkdir(parents=True)
    (tmp_path / ".out.0123abcd.partial/out.old/weights").write_text("earlier")
    with pytest.raises(ZeroDivisionError), staged(tmp_path / "out"):
        raise ZeroDivisionError
    assert (tmp_path / "out/weights").read_text() == "earlier"


def test_the_programs_own_handler_stays_in_charge(tmp_path):
    caught = []
    before = signal.signal(signal.SIGTERM, lambda number, frame: caught.append(number))
    try:
        with staged(tmp_path / "out") as draft:
            signal.raise_signal(signal.SIGTERM)
            draft.write_text("finished")
        signal.raise_signal(signal.SIGTERM)
    finally:
        signal.signal(signal.SIGTERM, before)
    assert len(caught) == 2 and (tmp_path / "out").read_text() == "finished"


def test_contents_reach_the_disk_before_the_name(tmp_path, monkeypatch):
    path = tmp_path / "out"
    synced = []
    monkeypatch.setattr(os, "fsync", lambda fd: synced.append((os.fstat(fd).st_ino, path.exists())))
    write(path)
    inodes = [Path(place).stat().st_ino for place in (path / "weights", path, tmp_path)]
    assert synced == list(zip(inodes, [False, False, True], strict=True))
