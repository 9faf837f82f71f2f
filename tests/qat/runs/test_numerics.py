"""The monitor, schedules and the message on divergence, in runs."""

import json
from pathlib import Path

import monitor_workers
import pandas as pd
import pytest
import torch

import launching
import qat
import tiny
from qat import LayerSpec, Plan
from qat.config.base import as_flags
from qat.conversion.modes import quantized_layers

LAYER = "model.layers.1.mlp.up_proj"


def numerics(settings):
    return pd.read_parquet(Path(settings["output"], "numerics.parquet"))


def scheduled(tmp_path, spec, **change):
    Plan([("layers", spec)], [change]).save(tmp_path / "plan.json")
    return {"plan": str(tmp_path / "plan.json"), "stages": "train"}


def test_a_monitored_scheduled_and_resumed_run_trains_the_same_bits(run_settings, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    settings = run_settings | scheduled(tmp_path, "nvfp4-training", at=0.5, set={"grad": "hif4"})
    settings["activation_checkpointing"] = True
    plain = qat.train(**settings | {"output": str(tmp_path / "plain")})
    assert not (tmp_path / "plain/numerics.parquet").exists()
    settings |= {"monitor_every": 2, "log_with": "tensorboard"}
    with pytest.raises(qat.Stopped):
        qat.train(**settings, stop_after=4)
    metrics = qat.train(**settings, resume=True)
    assert metrics["losses"] == plain["losses"]
    tiny.same(*(qat.load(each["output"]).state_dict() for each in (metrics, plain)))

    rows = numerics(settings).query(f"layer == '{LAYER}' and operand == 'dw_grad'")
    assert rows.step.tolist() == [1, 3, 5]
    assert rows.format.tolist() == ["nvfp4:sr", "nvfp4:sr", "hif4"]
    output = Path(settings["output"])
    events = EventAccumulator(str(output / "logs")).Reload()
    logged = events.Scalars(f"numerics/dw_grad/snr_db/{LAYER}")
    assert [event.value for event in logged] == pytest.approx(rows.snr_db.tolist())
    page = (output / "report.html").read_text()
    assert "Signal-to-noise ratio (dB), by layer" in page and "grad=hif4" in page


def test_a_run_from_scratch_ships_its_last_formats(run_settings, tmp_path, monkeypatch):
    change = {"weight": "nvfp4", "input": "nvfp4"}
    settings = run_settings | scheduled(tmp_path, LayerSpec(), at=2, set=change)
    with pytest.raises(ValueError, match="only with --from-scratch"):
        qat.train(**settings)
    settings |= {"from_scratch": True, "steps": 3}
    with pytest.raises(ValueError, match="would not come in 2 steps"):
        qat.train(**settings | {"steps": 2})
    # The second attempt finds the saved model, and trains no more.
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("qat.runs.run.finish", lambda *_: 1 / 0)
        qat.train(**settings)
    metrics = qat.train(**settings, resume=True)
    assert metrics["about"]["formats"] == {"weight=nvfp4, input=nvfp4": 14}
    layer = quantized_layers(qat.load(settings["output"]))[LAYER]
    assert layer.spec == LayerSpec("nvfp4", "nvfp4") and layer.quantizer.input_range is not None


@pytest.fixture
def planted_fault(monkeypatch):
    """In the third step of training with gradient formats, one weight turns to NaN."""
    from qat.training.loop import Loop

    take_step = Loop._step

    def step(loop, number, *args):
        layer = loop.objective.student.get_submodule(LAYER)
        if number == 2 and layer.spec.grad is not None:
            layer.weight.data[0, 0] = torch.nan
        return take_step(loop, number, *args)

    monkeypatch.setattr(Loop, "_step", step)


def test_a_divergence_names_its_layer_even_without_the_monitor(run_settings, planted_fault):
    with pytest.raises(ValueError, match=rf"at step 3\. .* not finite is weight of {LAYER} \(hif4"):
        qat.train(**run_settings, plan="hif4-training", stages="train")
    page = Path(run_settings["output"]).with_name("page.html")
    assert qat.main(["compare", run_settings["output"], "--output", str(page)]) == 0
    assert f"weight of {LAYER} (hif4) is not finite" in page.read_text()


def test_a_sweep_goes_on_after_a_divergence(run_settings, planted_fault):
    given = {"from_scratch": True, "steps": 3, "plans": "hif4-training,int8", "seeds": 1}
    assert qat.main(["sweep", *as_flags(run_settings | given), "--monitor-every=1"]) == 0
    output = Path(run_settings["output"])
    _, broken, sound = json.loads((output / "sweep.json").read_text())["plans"]
    assert LAYER in broken["diverged"]["0"] and broken["gap"] is None and abs(sound["gap"]) < 0.1
    assert f"weight of {LAYER} (hif4) is not finite" in (output / "sweep.html").read_text()


def test_every_kind_of_parallelism_measures_the_whole_model(run_settings, tmp_path):
    settings = run_settings | scheduled(tmp_path, "int8", at=1, set={"dx_grad": "mxfp8"})
    settings |= {"monitor_every": 1, "steps": 2, "micro_batch_size": 1, "from_scratch": True}
    modes = ["ddp", "fsdp", "tp", "shard"]
    launching.run(2, monitor_workers.train_in_each_mode, settings, modes)
    qat.train(**settings)
    columns = ["step", "layer", "operand", "format", "count", "snr_db"]
    whole = numerics(settings)[columns]
    for mode in modes:
        output = f"{settings['output']}-{mode}"
        pd.testing.assert_frame_equal(numerics({"output": output})[columns], whole, rtol=0.03)
        assert quantized_layers(qat.load(output))[LAYER].spec == LayerSpec("int8", dx_grad="mxfp8")


def test_the_image_recipe_takes_both(tmp_path):
    Plan([("encoder", "mxfp4-training")], [{"at": 1, "set": {"grad": "none"}}]).save(
        tmp_path / "plan.json"
    )
    settings = {"output": tmp_path / "run", "plan": tmp_path / "plan.json", "monitor_every": 1}
    settings |= {"float_epochs": 0, "epochs": 1, "image_size": 8, "batch_size": 512}
    assert qat.main(["classify", *as_flags(settings)]) == 0
    formats = numerics(settings).query("operand == 'dw_grad'").groupby("step").format.first()
    assert formats.tolist()[:2] == ["mxfp4:rceil:sr", "none"]
