"""How the processes of a run load, wait, reduce and stop."""

import json
import shlex
import signal
from pathlib import Path

import pytest
import torch

import launching
import qat
import workers
from qat.training import loop
from qat.training.checkpoints import Checkpoints
from tiny import close

RECIPES = Path(__file__).parents[3] / "recipes/configs/accelerate"


def losses(folder):
    return torch.tensor(json.loads(Path(folder, "metrics.json").read_text())["losses"])


def test_ram_efficient_loading_gives_every_process_the_weights(run_settings, tmp_path):
    given = run_settings | {"weights": "int4g32", "stages": "train", "steps": 2}
    expected = qat.train(**given)["losses"]
    as_launched = {"ACCELERATE_USE_FSDP": "true", "FSDP_CPU_RAM_EFFICIENT_LOADING": "true"}
    launching.run(2, workers.train, given | {"output": str(tmp_path / "two")}, **as_launched)
    close(losses(tmp_path / "two"), torch.tensor(expected), 1e-3)


def test_the_norm_of_offloaded_gradients_is_summed_on_the_device():
    launching.run(2, workers.compare_gradient_norms)


def test_processes_wait_without_gloo_and_with_keepalive():
    launching.run(2, workers.wait_without_gloo)


def test_a_slow_process_does_not_hide_a_dead_one():
    first, slow, dead = launching.start(3, workers.wait_for_slow_and_dead)
    assert launching.finish([first, dead], 60) == [0, -signal.SIGKILL]
    assert slow.is_alive()
    slow.kill()


def test_a_process_that_never_joins_is_given_up():
    assert launching.finish(launching.start(2, workers.wait_for_absent), 60) == [0, 0]


@pytest.mark.parametrize("recipe", ["fsdp-8-gpus.yaml", "fsdp-2-machines.yaml"])
def test_the_recipes_give_a_stopped_run_time_for_its_checkpoint(recipe, monkeypatch):
    from accelerate.commands.launch import launch_command, launch_command_parser
    from torch.distributed import run as torchrun

    if "--shutdown-timeout" not in torchrun.get_args_parser().format_help():
        pytest.skip("this torchrun always allows 30 seconds")
    launched = []
    monkeypatch.setattr(torchrun, "run", launched.append)
    flags = ["--config_file", str(RECIPES / recipe), "--main_process_ip", "127.0.0.1"]
    launch_command(launch_command_parser().parse_args([*flags, "--main_process_port", "0", "x.py"]))
    assert launched[0].shutdown_timeout == 900


@pytest.mark.parametrize("owner, name, at_step", [(Checkpoints, "save", 2), (loop.Loop, "_log", 3)])
def test_a_late_signal_stops_the_run_at_that_step(owner, name, at_step, run_settings, monkeypatch):
    """It comes while a checkpoint is written, or after the last step has looked for one."""
    original = getattr(owner, name)

    def signalling(self, step, *args, **kwargs):
        if step == 2:
            signal.raise_signal(signal.SIGTERM)
        original(self, step, *args, **kwargs)

    monkeypatch.setattr(owner, name, signalling)
    with pytest.raises(qat.Stopped, match=f"after step {at_step} of 3") as stopped:
        qat.train(**run_settings | {"stages": "train", "steps": 3}, checkpoint_every=2)
    assert stopped.value.status == 128 + signal.SIGTERM
    assert Path(run_settings["output"], f"work/step-{at_step}").is_dir()


def test_the_resume_command_survives_the_shell(run_settings, tmp_path):
    output = str(tmp_path / "Zoë's run $1; (a)")
    with pytest.raises(qat.Stopped) as stopped:
        qat.train(**run_settings | {"stages": "train", "output": output}, stop_after=1)
    assert shlex.split(str(stopped.value).partition("add: ")[2]) == ["--resume", "--output", output]


def test_the_advice_after_divergence_works(run_settings, tmp_path):
    given = run_settings | {"stages": "train", "weights": "none", "loss": "labels"}
    with pytest.raises(ValueError, match=r"in a new --output with a lower --lr$"):
        qat.train(**given, lr=1e30)
    assert qat.train(**given | {"output": str(tmp_path / "new")}, lr=1e-3)["losses"]
