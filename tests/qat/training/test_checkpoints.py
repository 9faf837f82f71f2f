"""Checkpoints that are written while training goes on."""

import threading

import pytest
import step_workers
import torch

import launching
import tiny
from qat.training import tensor_writer
from qat.training.checkpoints import Checkpoints
from qat.training.world import World
from qat.utils.checksums import damaged_files


@pytest.fixture
def disk(monkeypatch):
    """Writes wait until this is set."""
    is_ready, write = threading.Event(), tensor_writer.TensorWriter._write

    def waiting(*args):
        assert is_ready.wait(60)
        return write(*args)

    monkeypatch.setattr(tensor_writer.TensorWriter, "_write", waiting)
    return is_ready


def test_it_holds_the_state_at_its_start_and_counts_only_once_it_is_whole(tmp_path, disk):
    checkpoints = Checkpoints(tmp_path, World(None))
    weight, losses = torch.arange(6.0), [0.5]
    checkpoints.save(1, {"value/w": weight}, {"losses": losses}, background=True)
    weight.zero_()
    losses.append(0.25)
    checkpoints.finish_if_written()
    assert checkpoints.latest() is None
    disk.set()
    checkpoints.finish()
    path = checkpoints.latest()
    assert checkpoints.load(path, {"value/w": weight})["losses"] == [0.5]
    tiny.same(weight, torch.arange(6.0))
    assert len(list(path.glob("*.checksum"))) == 3 and not damaged_files(path)


def test_a_failure_is_raised_by_the_next_save_and_leaves_the_last_checkpoint(tmp_path, monkeypatch):
    checkpoints, tensors = Checkpoints(tmp_path, World(None)), {"value/w": torch.ones(2)}
    checkpoints.save(1, tensors, {})
    monkeypatch.setattr(tensor_writer, "seal", step_workers.fill_the_disk)
    checkpoints.save(2, tensors, {}, background=True)
    with pytest.raises(ValueError, match=r"cannot be written.*No space"):
        checkpoints.save(3, tensors, {}, background=True)
    assert checkpoints.latest().name == "step-1"


def test_without_room_for_a_copy_the_save_waits(tmp_path, monkeypatch, disk):
    monkeypatch.setattr(tensor_writer, "spare_host_memory", lambda: 4)
    checkpoints = Checkpoints(tmp_path, World(None))
    threading.Timer(0.1, disk.set).start()
    checkpoints.save(1, {"value/w": torch.ones(2)}, {}, background=True)
    checkpoints.finish_if_written()
    assert checkpoints.latest().name == "step-1"


def test_an_error_in_training_does_not_lose_it(tmp_path):
    checkpoints = Checkpoints(tmp_path, World(None))
    with pytest.raises(MemoryError), checkpoints.finishing_on_failure():
        checkpoints.save(1, {"value/w": torch.ones(2)}, {}, background=True)
        raise MemoryError
    assert checkpoints.latest().name == "step-1"


def test_processes_write_their_shards_and_share_a_failure(tmp_path):
    launching.run(2, step_workers.save_shards, tmp_path)
