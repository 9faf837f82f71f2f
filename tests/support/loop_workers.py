"""Small training loops without a run around them, some for a process of their own."""

import os
import time
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import qat
import stand_in
import tiny
from qat.data.splits import Order
from qat.methods.adapters import merge_adapters
from qat.tasks.causal_lm import CausalLM
from qat.training import loop
from qat.training.checkpoints import Checkpoints
from qat.training.engines import materialise
from qat.training.terms import Listed, Term
from qat.training.token_rows import merge_token_rows
from qat.training.untrained import UntrainedRows, find_untrained_rows
from qat.training.world import World


def small_loop(model, world, checkpoints=None, **options):
    ids = torch.arange(3, 11)[None]
    batch = {"input_ids": ids, "labels": ids}
    term = Term(Listed([batch] * 2), Order(np.arange(2), 0), world.size)
    options = loop.TrainingOptions(seed=0, lr=1e-3, **options)
    return loop.Loop(CausalLM(), model, None, [term], options, world, checkpoints)


def saved_steps(folder, monkeypatch, seconds_a_step, **options):
    """Return the steps of 9 after which a checkpoint was written. Each write takes 100 seconds."""
    world, saves = World(None), []

    def before_save():
        saves.append(len(training.losses))
        assert not (folder / f"step-{saves[-1]}").exists()

    def clock():
        return seconds_a_step * len(training.losses) + 100 * len(saves)

    checkpoints = Checkpoints(folder, world, before_save)
    training = small_loop(tiny.model(), world, checkpoints, steps=9, **options)
    step = training._step

    def clock_after(*args):
        """The step that is under way counts too."""
        timers.monotonic = lambda: clock() + seconds_a_step
        stop_signal = step(*args)
        timers.monotonic = clock
        return stop_signal

    timers = SimpleNamespace(monotonic=clock, perf_counter=time.perf_counter)
    monkeypatch.setattr(loop, "time", timers)
    monkeypatch.setattr(training, "_step", clock_after)
    with world.running():
        training.run()
    return saves


def save_by_the_faster_clock(folder):
    seconds_a_step = 10 * int(os.environ["RANK"])  # The clock of rank 0 stands still.
    saves = saved_steps(folder, pytest.MonkeyPatch(), seconds_a_step, checkpoint_seconds=25)
    assert saves == [3, 6]


def start_on_either_device():
    device = stand_in.install()
    stand_in.use_kernels(True)
    check_uploads(device)
    from_host = train_from("cpu")
    tiny.same(train_from(device), from_host)


def check_uploads(device):
    """A bf16 tensor crosses in bf16, and one that is there already gets memory of its own."""
    to, crossings = torch.Tensor.to, []

    def recording(tensor, *args, **kwargs):
        result = to(tensor, *args, **kwargs)
        if result.device != tensor.device:
            crossings.append(result.dtype)
        return result

    norm = torch.nn.BatchNorm1d(4).bfloat16()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.Tensor, "to", recording)
        materialise(norm, device)
    assert crossings == [torch.bfloat16] * 4 + [torch.int64]
    assert norm.weight.dtype == norm.running_var.dtype == torch.float32

    shared = [norm.weight.detach(), norm.running_var]
    materialise(norm, device)
    norm.weight.data.zero_()
    norm.running_var.zero_()
    assert all(tensor.cpu().all() for tensor in shared)


def train_from(start):
    """Return the weights after two steps of a bf16 model that begins on the device `start`."""
    model = tiny.model(tie_word_embeddings=True).bfloat16()
    model.lm_head.weight.data[5] = 0
    qat.prepare(model, qat.LayerSpec("int4g32"))
    model.to(start)
    untrained = find_untrained_rows(model, [4, 5], added=[])
    assert untrained == UntrainedRows((5,), (5,))
    world = World(None)
    with world.running():
        options = {"trainable": "lora", "untrained_rows": untrained, "policies": True}
        small_loop(model, world, steps=2, **options).run()
    merge_adapters(model)
    merge_token_rows(model, torch.bfloat16)
    assert model.lm_head.weight[5].cpu().any()
    return {name: tensor.cpu() for name, tensor in model.state_dict().items()}
