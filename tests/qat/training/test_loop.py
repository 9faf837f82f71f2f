"""When the loop saves, and how it brings a model to its device."""

import launching
import loop_workers


def test_a_checkpoint_is_due_some_time_after_the_last(tmp_path, monkeypatch):
    saves = loop_workers.saved_steps(tmp_path, monkeypatch, 10, checkpoint_seconds=25)
    assert saves == [3, 6]
    assert [path.name for path in tmp_path.glob("step-*")] == ["step-6"]


def test_a_number_of_steps_overrules_the_timer(tmp_path, monkeypatch):
    options = {"checkpoint_seconds": 25, "checkpoint_every": 5}
    assert loop_workers.saved_steps(tmp_path, monkeypatch, 10, **options) == [5]


def test_without_either_nothing_is_saved(tmp_path, monkeypatch):
    assert loop_workers.saved_steps(tmp_path, monkeypatch, 10) == []


def test_processes_with_different_clocks_save_together(tmp_path):
    launching.run(2, loop_workers.save_by_the_faster_clock, tmp_path)


def test_a_model_may_start_on_the_host_or_on_the_device():
    launching.run(1, loop_workers.start_on_either_device)
