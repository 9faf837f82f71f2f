"""A library call leaves the process as it found it, and the command reads only its environment."""

import os
import random
import signal

import numpy as np
import pytest
import torch

import qat
from qat.cli.parsing import set_up_process
from qat.training import launcher, loop
from qat.training.world import World

# Torch and scikit-learn set these when some of their modules are first imported.
SET_BY_IMPORTS = ("TORCHINDUCTOR_", "KMP_", "TRITON_")


def process_state():
    environment = {k: v for k, v in os.environ.items() if not k.startswith(SET_BY_IMPORTS)}
    return {
        "environment": environment,
        "threads": torch.get_num_threads(),
        "handlers": [signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGINT)],
        "torch": torch.get_rng_state().tolist(),
        "python": random.getstate(),
        "numpy": np.random.get_state()[1].tolist(),
    }


def test_a_run_leaves_the_process_as_it_was(run_settings, monkeypatch):
    monkeypatch.setenv("FSDP_CPU_RAM_EFFICIENT_LOADING", "true")
    monkeypatch.setenv("ACCELERATE_DYNAMO_BACKEND", "NO")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    step, visible = loop.Loop._step, []

    def watching(*args):
        visible.append("FSDP_CPU_RAM_EFFICIENT_LOADING" in os.environ)
        return step(*args)

    monkeypatch.setattr(loop.Loop, "_step", watching)
    before = process_state()
    with pytest.raises(qat.Stopped):
        qat.train(**run_settings | {"steps": 2}, trainable="lora", stop_after=1)
    assert process_state() == before
    qat.train(output=run_settings["output"], resume=True)
    assert process_state() == before
    assert visible == [False, False]


@pytest.mark.parametrize(
    "environment, expected",
    [
        ({}, [8]),
        ({"OMP_NUM_THREADS": "2"}, []),
        ({"MKL_NUM_THREADS": "1"}, []),
        ({"WORLD_SIZE": "2"}, []),
    ],
    ids=str,
)
def test_the_command_undoes_only_accelerates_default_thread(environment, expected, monkeypatch):
    thread_counts = []
    monkeypatch.setattr(torch, "set_num_threads", thread_counts.append)
    monkeypatch.setattr(launcher, "physical_cores", lambda: 8)
    monkeypatch.setattr(os, "environ", launched_environment(monkeypatch) | environment)
    set_up_process()
    assert thread_counts == expected


def test_without_that_launcher_one_thread_is_the_users_choice(monkeypatch):
    monkeypatch.setattr(os, "environ", {"OMP_NUM_THREADS": "1"})
    assert not launcher.has_accelerates_default_thread()


def test_several_cpu_processes_are_not_silently_one(monkeypatch):
    one = launched_environment(monkeypatch, "--cpu")
    two = launched_environment(monkeypatch, "--cpu", "--num_processes", "2")
    monkeypatch.setattr(os, "environ", one)
    launcher.check_launch()
    monkeypatch.setattr(os, "environ", two)
    with pytest.raises(ValueError, match="launch them with torchrun"):
        World(None)


def launched_environment(monkeypatch, *flags):
    """Return the environment that `accelerate launch` would give to a single process."""
    from accelerate.commands import launch

    environments = []

    def record(args):
        environments.append(launch.prepare_simple_launcher_cmd_env(args)[1])

    with monkeypatch.context() as patch:
        patch.setattr(launch, "simple_launcher", record)
        patch.setattr(launch, "default_config_file", "no-such-config.yaml")
        for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "MASTER_ADDR", "MASTER_PORT"):
            patch.delenv(name, raising=False)
        arguments = ["--num_processes", "1", *flags, "x.py"]
        launch.launch_command(launch.launch_command_parser().parse_args(arguments))
    return environments[0]
