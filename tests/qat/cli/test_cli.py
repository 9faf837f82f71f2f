import errno
import json
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

import qat
import tiny
from qat.cli.command_line import COMMANDS
from qat.cli.parsing import parse
from qat.config.planning import Planning
from qat.config.settings import TrainSettings
from workers import flags

ROOT = Path(__file__).parents[3]


@pytest.fixture
def measured(run_settings):
    keys = ("model", "data", "seq_len", "calibration_tokens", "eval_windows")
    return flags({key: run_settings[key] for key in keys})[1:]


def script(path, *arguments):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit) as ended:
        patch.setattr(sys, "argv", [path, *arguments])
        runpy.run_path(str(ROOT / path), run_name="__main__")
    assert ended.value.code == 0


def test_help_needs_no_torch_and_qat_needs_no_transformers():
    code = f"""
import contextlib, sys, qat
for arguments in ([], *([command] for command in {list(COMMANDS)})):
    with contextlib.suppress(SystemExit):
        qat.main([*arguments, "--help"])
assert "torch" not in sys.modules
[getattr(qat, name) for name in qat.__all__ if name != "QuantizationCallback"]  # it is theirs too
assert not sys.modules.keys() & {{"transformers", "accelerate", "datasets"}}
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "--batch-size" in done.stdout and "Sequences in one optimizer step" in " ".join(
        done.stdout.split()
    )


def test_flags_win_over_yaml_as_people_type_it(tmp_path):
    (tmp_path / "a.yaml").write_text(
        "lr: 1e-4\nseq-len: 64\nsparsity: 2:4\nmixed_precision: no\nsteps: 5"
    )
    arguments = [
        "--config",
        str(tmp_path / "a.yaml"),
        "--steps",
        "7",
        "--no-policies",
        "--exclude",
        "a,b",
    ]
    settings = parse(TrainSettings, "train", arguments)
    assert (settings.lr, settings.seq_len, settings.sparsity, settings.steps) == (
        1e-4,
        64,
        "2:4",
        7,
    )
    assert (settings.policies, settings.exclude, settings.mixed_precision) == (
        False,
        ["a", "b"],
        "no",
    )
    (tmp_path / "a.yaml").write_text("bach_size: 2")
    with pytest.raises(ValueError, match="Did you mean 'batch_size'"):
        parse(TrainSettings, "train", arguments)


@pytest.mark.parametrize(
    "path", sorted(ROOT.glob("recipes/configs/*.yaml")), ids=lambda path: path.name
)
def test_shipped_configs_convert_a_model(path):
    settings = parse(TrainSettings, "train", ["--config", str(path)])
    files = {"ranking": None, "sparsity": settings.sparsity and "0.5"}  # what calibration writes
    changed = Planning(settings.model_copy(update=files)).apply(tiny.model()).changed
    formats = settings.weights, settings.inputs, settings.grads
    wanted = qat.LayerSpec(
        *formats, rotation=settings.rotation, sparsity=float(files["sparsity"] or 0)
    )
    assert list(changed.values()) == [wanted] * 14 and wanted != qat.LayerSpec()


@pytest.mark.parametrize(
    "change, message",
    [
        ({"weights": "nvpf4"}, "Closest: "),
        ({"wieghts": "nvfp4"}, "Did you mean --weights"),
        ({"steps": -1}, "--steps: "),
        ({"stages": "gtpq"}, "Did you mean 'gptq'"),
        ({"model": "./missing"}, "no such folder"),
        ({"model": "someone/missing"}, "the hub cannot be reached"),
        ({"data": "missing.txt"}, "no such file"),
        ({"exclude": "qq_proj"}, "matches no layer"),
        ({"batch_size": 5000}, "add text, or lower"),
        ({"seq_len": 129}, "this model allows 128"),
        ({"sparsity": 1.5}, "ratio in [0, 1)"),
        ({"plan": "w4a4", "inputs": "int8"}, "leave out --inputs"),
        ({"log_with": "nothing"}, "is unknown"),
        ({"export": "gguf", "weights": "int4g32"}, "would work is weight=q4_0"),
    ],
    ids=str,
)
def test_bad_input_gets_one_line_before_any_work(change, message, run_settings, capsys):
    assert qat.main(flags(run_settings | change)) == 1
    last = capsys.readouterr().err.splitlines()[-1]
    assert last.startswith("qat: error: ") and message in last
    assert not Path(run_settings["output"]).exists()


@pytest.mark.parametrize(
    "error, message",
    [(OSError(errno.ENOSPC, "full"), "disk is full"), (MemoryError(), "out of memory")],
)
def test_running_out_loses_no_earlier_result(error, message, run_settings, capsys, monkeypatch):
    def fail(*args, **kwargs):
        raise error

    with monkeypatch.context() as patch:
        patch.setattr("qat.training.loop.Loop._step", fail)
        assert qat.main(flags(run_settings)) == 1 and message in capsys.readouterr().err
        with pytest.raises(type(error)):
            qat.main([*flags(run_settings), "--resume", "--traceback"])
    monkeypatch.setattr("qat.methods.gptq.Gptq.apply", fail)
    assert qat.main(["train", "--resume", run_settings["output"]]) == 0


def test_a_gated_model_and_remote_code_are_explained(run_settings, tmp_path, capsys, monkeypatch):
    config = {
        "model_type": "mystery",
        "auto_map": {"AutoConfig": "own.C", "AutoModelForCausalLM": "own.M"},
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "own.py").write_text("raise SystemExit('this must not run')")
    assert qat.main(flags(run_settings | {"model": tmp_path})) == 1
    assert "--trust-remote-code" in capsys.readouterr().err

    def gated(*args, **kwargs):
        raise OSError("401") from type("GatedRepoError", (Exception,), {})()

    monkeypatch.setattr("transformers.PreTrainedConfig.get_config_dict", gated)
    assert qat.main(flags(run_settings)) == 1 and "hf auth login" in capsys.readouterr().err


def test_calibrate_train_evaluate_and_export(measured, run_settings, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    script("scripts/calibrate_sparsity.py", *measured, "--target", "0.3")
    script("scripts/calibrate_mixfp.py", *measured)
    mixed = {"weights": "mxfp4", "inputs": "mxfp4", "grads": "mxfp8", "sparsity": "sparsity.json"}
    mixed["ranking"] = "mix_fp/mixfp_err_mxfp4.json"
    script("recipes/llama_qat.py", *flags(run_settings | mixed)[1:])
    assert "Won back" in capsys.readouterr().out
    specs = [m.spec for m in qat.load("run").modules() if isinstance(m, qat.QLinear)]
    assert sum(spec.weight.desc == "mxfp8e4m3" for spec in specs) == 3 and any(
        s.sparsity for s in specs
    )

    metrics = json.loads(Path("run/metrics.json").read_text())
    script("scripts/fast_forward_eval.py", "run", "--as-json")
    assert json.loads(capsys.readouterr().out)["quantized"]["kl"] == metrics["trained"]["kl"]
    assert qat.main(["eval", *measured, *flags(mixed)[1:], "--as-json"]) == 0
    assert json.loads(capsys.readouterr().out)["quantized"]["kl"] == metrics["rounded"]["kl"]
    assert qat.main(["export", "run", "--output", "packed"]) == 0
    assert qat.main(["eval", "packed", "--eval-data", run_settings["data"]]) == 0
    assert "perplexity" in capsys.readouterr().out

    tiny.model(intermediate_size=64).save_pretrained("other")
    assert qat.main(flags(run_settings | mixed | {"model": "other", "output": "b"})) == 1
    assert qat.main(["calibrate", "sparsity", *measured]) == 1
    errors = capsys.readouterr().err
    assert "made for another model" in errors and "--overwrite" in errors


@pytest.mark.parametrize(
    "kind, extra, flag",
    [("budget", "--target=0.2", "plan"), ("sparsity", "--thresholds", "sparsity")],
)
def test_plans_and_thresholds_feed_the_recipe(kind, extra, flag, measured, run_settings, tmp_path):
    assert (
        qat.main(["calibrate", kind, *measured, extra, "--output", str(tmp_path / "c.json")]) == 0
    )
    qat.train(**run_settings, **{flag: str(tmp_path / "c.json")}, stages=[])
    specs = [
        m.spec for m in qat.load(run_settings["output"]).modules() if isinstance(m, qat.QLinear)
    ]
    assert any(spec.threshold if kind == "sparsity" else spec.sparsity for spec in specs)


def test_compare_writes_a_page_where_names_stay_text(measured, model_folder, tmp_path, capsys):
    (tmp_path / "<b>&model").symlink_to(model_folder)
    arguments = ["--model", str(tmp_path / "<b>&model"), "--formats", "int8,nvfp4/nvfp4,w4a8"]
    assert (
        qat.main(["compare", *measured, *arguments, "--output", str(tmp_path / "page.html")]) == 0
    )
    page = (tmp_path / "page.html").read_text()
    assert "nvfp4/nvfp4" in capsys.readouterr().out and page.count(">nvfp4/nvfp4</text>") == 1
    assert "&lt;b&gt;&amp;model" in page and "<b>" not in page
    assert not re.search(r'<script|src=|href="[^#]', page)


def test_formats_and_info(capsys):
    assert qat.main(["formats"]) == qat.main(["info"]) == 0
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert any(line.startswith("nvfp4 4.5 16 0.5 to 6 9.") for line in lines)
    assert any(line.startswith("CPU quantizer fused kernel") for line in lines)


def test_the_image_recipe_on_digits(tmp_path, capsys):
    arguments = ["--float-epochs=2", "--epochs=1", "--image-size=16", "--lr=5e-3"]
    script("recipes/resnet_qat.py", *arguments, "--output", str(tmp_path))
    metrics = json.loads((tmp_path / "metrics.json").read_text())
    assert metrics["trained"]["accuracy"] > 0.8 and "rounded" in capsys.readouterr().out
    assert any(isinstance(module, qat.QConv2d) for module in qat.load(tmp_path).modules())


def test_the_image_recipe_on_a_folder(tmp_path):
    from PIL import Image

    for index in range(20):
        (tmp_path / f"photos/{'ab'[index % 2]}").mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (20, 24), (index % 2 * 255, index, 0)).save(
            tmp_path / f"photos/{'ab'[index % 2]}/{index}.png"
        )
    arguments = [
        "--data",
        str(tmp_path / "photos"),
        "--image-size=16",
        "--batch-size=8",
        "--epochs=1",
    ]
    assert qat.main(["classify", *arguments, "--output", str(tmp_path / "run")]) == 0
    assert qat.load(tmp_path / "run").config.id2label == {0: "a", 1: "b"}


@pytest.mark.parametrize(
    "key, text, value",
    [
        ("steps", "0100", 100),
        ("steps", "1e3", 1000),
        *(("output", text, text) for text in ("1.10", "2024-01-01", "1e3", "no", "007")),
    ],
)
def test_a_config_means_what_the_flag_does(key, text, value, tmp_path):
    (tmp_path / "a.yaml").write_text(f"{key}: {text}")
    for arguments in ([f"--config={tmp_path / 'a.yaml'}"], [f"--{key}={text}"]):
        assert getattr(parse(TrainSettings, "train", arguments), key) == value


@pytest.mark.parametrize(
    "name, text",
    [("a.yaml", "seq_len: 8\nseq-len: 9"), ("a.json", '{"seq_len": 8, "seq_len": 9}')],
)
def test_a_repeated_key_is_refused(name, text, tmp_path):
    (tmp_path / name).write_text(text)
    with pytest.raises(ValueError, match="'seq_len' is given twice"):
        parse(TrainSettings, "train", [f"--config={tmp_path / name}"])
