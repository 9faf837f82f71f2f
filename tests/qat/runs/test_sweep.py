"""Several plans beside a float baseline."""

import json
import math
import statistics
from pathlib import Path

import pytest

from qat.cli import sweep
from qat.config.base import as_flags


def gaps_in(settings):
    plans = json.loads(Path(settings["output"], "sweep.json").read_text())["plans"]
    return {plan["label"]: plan for plan in plans}


def test_each_gap_is_to_the_float_run_with_the_same_seed(run_settings, capsys):
    settings = run_settings | {"from_scratch": True, "steps": 5, "plans": "int2:tensor", "seeds": 2}
    assert sweep.run(as_flags(settings)) == 0
    output = Path(settings["output"])

    def recorded(folder, seed, file):
        return json.loads((output / folder / f"seed-{seed}" / file).read_text())

    def loss(folder, seed):
        return math.log(recorded(folder, seed, "metrics.json")["trained"]["perplexity"])

    gaps = [loss("int2_tensor", seed) - loss("float", seed) for seed in (0, 1)]
    plan = gaps_in(settings)["int2:tensor"]
    assert gaps[0] != gaps[1] and plan["gap"] == pytest.approx(statistics.mean(gaps))
    assert plan["gap_error"] == pytest.approx(abs(gaps[0] - gaps[1]) / 2)
    assert f"{plan['gap']:+.3g} ± {plan['gap_error']:.2g}" in capsys.readouterr().out
    plain, rounded = (
        recorded(name, 1, "run.json")["settings"] for name in ("float", "int2_tensor")
    )
    assert {name for name in plain if plain[name] != rounded[name]} == {"plan", "stages", "output"}
    assert "Gap to float" in (output / "sweep.html").read_text()

    with pytest.raises(ValueError, match="in use"):
        sweep.run(as_flags(settings))
    assert sweep.run(as_flags(settings | {"resume": True})) == 0
    assert gaps_in(settings)["int2:tensor"] == plan


def test_under_distillation_the_float_model_is_the_baseline(run_settings):
    settings = run_settings | {"stages": "train", "train_tokens": 128, "plans": "int3", "seeds": 1}
    del settings["steps"]
    assert sweep.run(as_flags(settings)) == 0
    metrics = json.loads(Path(settings["output"], "int3/seed-0/metrics.json").read_text())
    ratio = metrics["trained"]["perplexity"] / metrics["float"]["perplexity"]
    ((label, plan),) = gaps_in(settings).items()
    assert (label, plan["gap"], plan["gap_error"]) == ("int3", pytest.approx(math.log(ratio)), None)


@pytest.mark.parametrize(
    "given, message",
    [
        ({"plans": "int4,itn4"}, "'itn4'.*Closest: int4"),
        ({"plans": "int4,int4"}, "two of the runs"),
        ({"plans": "int4", "grads": "int8"}, "leave out --grads"),
        ({"plans": "int4", "steps": 0}, "needs the stage"),
    ],
)
def test_a_bad_sweep_is_refused_before_any_run(run_settings, given, message):
    with pytest.raises(ValueError, match=message):
        sweep.run(as_flags(run_settings | given))
    assert not Path(run_settings["output"]).exists()
