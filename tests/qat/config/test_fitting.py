"""What a run says that it will take, and what it chooses. The benchmarks check the memory."""

import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import transformers

import qat
import tiny
import workers
from qat.config import costs, fitting, forecast, machine
from qat.runs.folder import RunFolder

LLAMA_3 = {"vocab_size": 128256, "num_key_value_heads": 8, "max_position_embeddings": 8192}
SIZES = {
    "8B": {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32},
    "70B": {
        "hidden_size": 8192,
        "intermediate_size": 28672,
        "num_hidden_layers": 80,
        "num_attention_heads": 64,
    },
}


@pytest.fixture(autouse=True)
def _a_fresh_process(monkeypatch):
    monkeypatch.setattr(machine, "own_memory", lambda: 0.35e9)


@pytest.fixture
def dry_run(tmp_path, text_file):
    def run(size, **given):
        transformers.LlamaConfig(**LLAMA_3, **SIZES[size], dtype="bfloat16").save_pretrained(
            tmp_path / size
        )
        where = {
            "model": str(tmp_path / size),
            "output": str(tmp_path / "run"),
            "data": str(text_file),
        }
        return qat.train(**where, weights="int4g128", dry_run=True, **given)

    return run


def test_llama_3_fits_24_gb_by_its_config_alone(dry_run, tmp_path, caplog):
    caplog.set_level("INFO", "qat")
    small = dry_run("8B", max_memory="24GB")
    assert (
        small["choices"]["trainable"] in ("lora", "scales") and "Chose --trainable" in caplog.text
    )
    large = dry_run(
        "70B", max_memory="24GB", stages="reshape,initialise", export="compressed-tensors"
    )
    assert 8e9 < small["memory"] <= 24e9 and 12e9 < large["memory"] <= 24e9
    assert large["export"] == pytest.approx(39.5e9, rel=0.02)
    assert large["disk"] <= 150e9 and not large["resident"]
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["70B", "8B", *["config.json"] * 2]


def test_less_memory_changes_more(dry_run):
    given = {"seq_len": 2048, "batch_size": 8, "max_memory": "1TB"}
    found = [
        dry_run("8B", **given | {"max_memory": m})["choices"]
        for m in ("1TB", "138GB", "100GB", "30GB", "18GB")
    ]
    assert found == [
        {},
        {"activation_checkpointing": True},
        {"optimizer": "adamw-8bit", "activation_checkpointing": True},
        {"trainable": "lora"},
        {"trainable": "scales"},
    ]


@pytest.mark.parametrize(
    "size, given, way_out",
    [
        ("8B", {"trainable": "all", "max_memory": "18GB"}, "--trainable scales, or --max-memory"),
        ("70B", {"max_memory": "24GB"}, "--stages reshape,initialise, or --max-memory"),
        ("70B", {"max_memory": "4GB", "stages": "gptq"}, "is --max-memory"),
    ],
)
def test_what_cannot_fit_is_refused_with_what_would(size, given, way_out, dry_run):
    with pytest.raises(ValueError, match=way_out) as refusal:
        dry_run(size, **given)
    for flag, value in re.findall(r"--([\w-]+) ([\w.]+(?:,\w+)*)", str(refusal.value)):
        assert dry_run(size, **given | {flag: value})["memory"]


@pytest.mark.parametrize(
    "target, weights",
    [
        ("packed", "hif4"),
        ("compressed-tensors", "uint4g32"),
        ("compressed-tensors", "fp8"),
        ("gguf", "q4_0"),
    ],
)
def test_the_exports_size_is_known_beforehand(target, weights, run_settings, tmp_path, capsys):
    sizes = {"hidden_size": 512, "intermediate_size": 1024, "head_dim": 128, "vocab_size": 400}
    tiny.model(**sizes).bfloat16().save_pretrained(tmp_path / "m")
    given = run_settings | {"model": str(tmp_path / "m"), "tokenizer": run_settings["model"]}
    given |= {"export": target, "weights": weights, "stages": "reshape"}
    said = qat.train(**given, dry_run=True)["export"]
    assert qat.main([*workers.flags(given), "--dry-run"]) == 0
    assert (
        f"Export: {said / 1e6:.1f} MB" in capsys.readouterr().out
        and not Path(given["output"]).exists()
    )
    qat.train(**given)
    files = [*Path(given["output"]).glob(f"{target}/*"), *Path(given["output"]).glob("*.gguf")]
    assert said == pytest.approx(sum(file.stat().st_size for file in files), rel=0.02)


def test_a_full_disk_is_refused_at_the_start_and_a_tight_one_keeps_the_live_teacher(
    run_settings, monkeypatch
):
    def leave(room):
        monkeypatch.setattr(fitting.shutil, "disk_usage", lambda _: SimpleNamespace(free=room))

    leave(1000)
    with pytest.raises(ValueError, match="of disk"):
        qat.train(**run_settings)
    assert not Path(run_settings["output"]).exists()
    leave(5e6)
    assert qat.train(**run_settings | {"steps": 1000}, dry_run=True)["choices"] == {
        "cache_teacher": False
    }


def test_a_resumed_run_keeps_what_was_chosen(run_settings, monkeypatch):
    estimate = costs.Costs.training

    def only_scales_fit(self, settings):
        return estimate(self, settings)._replace(
            memory=1 if settings.options.trainable == "scales" else 10**15
        )

    with monkeypatch.context() as patch, pytest.raises(qat.Stopped):
        patch.setattr(costs.Costs, "training", only_scales_fit)
        qat.train(**run_settings, stop_after=2)
    qat.train(**run_settings, resume=True)
    assert RunFolder(run_settings["output"]).read()["settings"]["trainable"] == "scales"


@pytest.mark.parametrize(("error", "least", "most"), [(1, 60, 60), (50, 60, 120), (0.02, 20, 60)])
def test_the_time_left_follows_the_pace_however_wrong_the_forecast(
    error, least, most, monkeypatch, caplog
):
    minutes = {"evaluate": 0, "reshape": 5, "initialise": 60}
    parts = [costs.Estimate(name, 0, 60 * error * length) for name, length in minutes.items()]
    clock = forecast.Clock(forecast.Forecast(parts, 0, None, 0, {}))
    monkeypatch.setattr(forecast, "time", SimpleNamespace(perf_counter=iter((0, 300)).__next__))
    monkeypatch.setattr(forecast, "duration", lambda seconds: round(seconds / 60))
    with caplog.at_level("INFO", "qat"):
        clock.announce("reshape")
        clock.announce("initialise")
    assert least <= caplog.records[-1].args[1] <= most


def test_calibration_is_forecast_at_its_own_precision(dry_run, monkeypatch):
    rates = {"no": 1e12, "bf16": 1e13, "fp16": 1e13}
    monkeypatch.setattr(machine, "_measure_rate", lambda device, precision: rates[precision])
    monkeypatch.setattr("qat.config.resolve.precision_of", lambda precision, device: precision)
    given = {"stages": "initialise", "max_memory": "1TB", "calibration_tokens": 2**17}
    seconds = {
        name: dry_run("8B", **given, mixed_precision=name)["stages"]["initialise"]["seconds"]
        for name in rates
    }
    assert seconds["fp16"] == seconds["no"]
    assert seconds["no"] / 10 < seconds["bf16"] < seconds["no"] / 3  # The solve stays in fp32.


def test_tokens_pass_through_few_experts_but_all_are_solved(tmp_path, text_file, monkeypatch):
    monkeypatch.setattr(machine, "_measure_rate", lambda device, precision: 1e12)

    def seconds(experts, top_k):
        sizes = {"num_experts": experts, "num_experts_per_tok": top_k, "num_hidden_layers": 2}
        config = transformers.Qwen3MoeConfig(**sizes, hidden_size=2048, moe_intermediate_size=768)
        config.save_pretrained(tmp_path / "moe")
        given = {"model": tmp_path / "moe", "data": text_file, "output": tmp_path / "run"}
        given |= {"max_memory": "1TB", "calibration_tokens": 1024, "steps": 8, "seq_len": 4096}
        stages = qat.train(**given, mixed_precision="no", dry_run=True)["stages"]
        return stages["initialise"]["seconds"], stages["train"]["seconds"]

    few, many, all_active = seconds(8, 8), seconds(128, 8), seconds(128, 128)
    assert many[1] < 1.2 * few[1] and all_active[1] > 2 * many[1]
    factoring = 2 * 120 * 4 * (2048**3 + 768**3) / 1e12
    sweeping = 2 * 120 * 8 * (3 * 768 * 2048) * 2048 / 1e12
    assert many[0] - few[0] > factoring + sweeping
