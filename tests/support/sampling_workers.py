"""What the tests of sampling run in processes of their own."""

import os
from pathlib import Path

import pytest
import torch

import qat
import stand_in
import tiny
from qat.runs import writers
from qat.training.loop import Stopped
from qat.training.world import disconnect


def count_calls_for_a_million_tokens(settings, length):
    stand_in.has_float64 = False
    device = stand_in.install()
    reader = tiny.reader(settings | {"seq_len": length, "sample_tokens": 2**20})
    assert reader.placement.device == device
    calls = []
    reader.source.model.register_forward_pre_hook(lambda *_: calls.append(1))
    splits = reader.split()
    assert splits.order.size * length == 2**20
    assert length // 2 < len(calls) <= 4 * length, len(calls)


def train_and_note_shares(settings, notes):
    """Each rank writes down how many rows it has sampled."""
    generate = writers.generate

    def noting(model, job, capacity):
        with Path(notes, os.environ["RANK"]).open("a") as file:
            print(len(job.requests), file=file)
        return generate(model, job, capacity)

    writers.generate = noting
    with pytest.raises(Stopped):
        qat.train(**settings)
    disconnect()


def fail_on_rank_zero_while_sampling(settings):
    def refuse(*_):
        raise ValueError("no room")

    if os.environ["RANK"] == "0":
        writers.generate = refuse
    with pytest.raises(ValueError, match="no room"):
        qat.train(**settings)
    assert torch.distributed.get_world_size() == 2
    disconnect()
