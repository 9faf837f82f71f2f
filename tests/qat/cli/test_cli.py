"""The commands as a user types them: flags and configs, errors, and each command's result."""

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
from qat.cli.chat import ChatSettings
from qat.cli.command_line import COMMANDS
from qat.cli.export import ExportSettings
from qat.cli.parsing import parse
from qat.config.planning import Planning
from qat.config.settings import TrainSettings
from workers import flags

ROOT = Path(__file__).parents[3]


@pytest.fixture
def data_flags(run_settings):
    """The flags of a command that only measures the tiny model."""
    keys = ("model", "data", "seq_len", "calibration_tokens", "eval_windows")
    return flags({key: run_settings[key] for key in keys})[1:]


def run_script(path, *arguments):
    """Run one of the repository's scripts as a program, which must succeed."""
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit) as ended:
        patch.setattr(sys, "argv", [path, *arguments])
        runpy.run_path(str(ROOT / path), run_name="__main__")
    assert ended.value.code == 0


def linear_specs(folder):
    modules = qat.load(folder).modules()
    return [module.spec for module in modules if isinstance(module, qat.QLinear)]


def test_help_needs_no_torch_and_qat_needs_no_transformers():
    code = f"""
import contextlib, sys, qat
for arguments in ([], *([command] for command in {list(COMMANDS)})):
    with contextlib.suppress(SystemExit):
        qat.main([*arguments, "--help"])
assert qat.main(["formats"]) == 0 and qat.main(["train", "--wieghts=int8"]) == 1
assert "torch" not in sys.modules
[getattr(qat, name) for name in qat.__all__ if name != "QuantizationCallback"]  # it is theirs too
assert not sys.modules.keys() & {{"transformers", "accelerate", "datasets"}}
"""
    process = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    help_text = " ".join(process.stdout.split())
    assert "--batch-size" in help_text
    assert "Sequences in one optimizer step" in help_text


def test_flags_win_over_yaml_as_people_type_it(tmp_path):
    (tmp_path / "a.yaml").write_text(
        "lr: 1e-4\nseq-len: 64\nsparsity: 2:4\nmixed_precision: no\nsteps: 5"
    )
    arguments = ["--config", str(tmp_path / "a.yaml"), "--steps", "7"]
    arguments += ["--no-policies", "--exclude", "a,b"]
    settings = parse(TrainSettings, "train", arguments)
    assert settings.lr == 1e-4
    assert settings.seq_len == 64
    assert settings.sparsity == "2:4"
    assert settings.mixed_precision == "no"
    assert settings.steps == 7
    assert settings.policies is False
    assert settings.exclude == ["a", "b"]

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


def test_calibrate_train_evaluate_and_export(
    data_flags, run_settings, tmp_path, capsys, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    run_script("scripts/calibrate_sparsity.py", *data_flags, "--target", "0.3")
    run_script("scripts/calibrate_mixfp.py", *data_flags)
    mixed = {"weights": "mxfp4", "inputs": "mxfp4", "grads": "mxfp8", "sparsity": "sparsity.json"}
    mixed["ranking"] = "mix_fp/mixfp_err_mxfp4.json"
    run_script("recipes/llama_qat.py", *flags(run_settings | mixed)[1:])
    assert "Won back" in capsys.readouterr().out
    specs = linear_specs("run")
    assert sum(spec.weight.desc == "mxfp8e4m3" for spec in specs) == 3
    assert any(spec.sparsity for spec in specs)

    metrics = json.loads(Path("run/metrics.json").read_text())
    run_script("scripts/fast_forward_eval.py", "run", "--as-json")
    assert json.loads(capsys.readouterr().out)["quantized"]["kl"] == metrics["trained"]["kl"]
    forward = {name: value for name, value in mixed.items() if name != "grads"}
    assert qat.main(["eval", *data_flags, *flags(forward)[1:], "--as-json"]) == 0
    assert json.loads(capsys.readouterr().out)["quantized"]["kl"] == metrics["rounded"]["kl"]
    assert qat.main(["export", "run", "--output", "packed"]) == 0
    assert qat.main(["eval", "packed", "--eval-data", run_settings["data"]]) == 0
    assert "perplexity" in capsys.readouterr().out
    assert qat.main(["export", "run", "--format", "mlx", "--output", "mlx"]) == 1
    assert f"qat train --model {run_settings['model']} --export mlx" in capsys.readouterr().err
    assert qat.main(["train", "--model", "run", "--dry-run"]) == 1
    assert "give --continue-from run; for other formats" in capsys.readouterr().err

    tiny.model(intermediate_size=64).save_pretrained("other")
    assert qat.main(flags(run_settings | mixed | {"model": "other", "output": "b"})) == 1
    assert qat.main(["calibrate", "sparsity", *data_flags]) == 1
    errors = capsys.readouterr().err
    assert "made for another model" in errors and "--overwrite" in errors


@pytest.mark.parametrize(
    "kind, extra, setting, field",
    [
        ("budget", "--target=0.2", "plan", "sparsity"),
        ("sparsity", "--thresholds", "sparsity", "threshold"),
    ],
)
def test_plans_and_thresholds_feed_the_recipe(
    kind, extra, setting, field, data_flags, run_settings, tmp_path, capsys
):
    file = str(tmp_path / "c.json")
    assert qat.main(["calibrate", kind, *data_flags, extra, "--output", file]) == 0
    assert capsys.readouterr().out.endswith(f" --{setting} {file}\n")
    qat.train(**run_settings, **{setting: file}, stages=[])
    assert any(getattr(spec, field) for spec in linear_specs(run_settings["output"]))


def test_compare_writes_a_page_where_names_stay_text(data_flags, model_folder, tmp_path, capsys):
    (tmp_path / "<b>&model").symlink_to(model_folder)
    arguments = ["--model", str(tmp_path / "<b>&model"), "--formats", "int8,nvfp4/nvfp4,w4a8"]
    arguments += ["--output", str(tmp_path / "page.html")]
    assert qat.main(["compare", *data_flags, *arguments]) == 0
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
    run_script("recipes/resnet_qat.py", *arguments, "--output", str(tmp_path))
    metrics = json.loads((tmp_path / "metrics.json").read_text())
    assert metrics["trained"]["accuracy"] > 0.8 and "rounded" in capsys.readouterr().out
    assert any(isinstance(module, qat.QConv2d) for module in qat.load(tmp_path).modules())


def test_the_image_recipe_on_a_folder(tmp_path):
    from PIL import Image

    for label, (name, red) in enumerate((("a", 0), ("b", 255))):
        folder = tmp_path / "photos" / name
        folder.mkdir(parents=True)
        for index in range(label, 20, 2):
            Image.new("RGB", (20, 24), (red, index, 0)).save(folder / f"{index}.png")
    arguments = [f"--data={tmp_path / 'photos'}", "--image-size=16", "--batch-size=8", "--epochs=1"]
    assert qat.main(["classify", *arguments, "--output", str(tmp_path / "run")]) == 0
    assert qat.load(tmp_path / "run").config.id2label == {0: "a", 1: "b"}


def test_a_classifier_takes_its_processor_from_its_revision(tmp_path, monkeypatch):
    from transformers import ResNetConfig, ResNetForImageClassification, ViTImageProcessorPil

    config = ResNetConfig(layer_type="basic", embedding_size=8, hidden_sizes=[8], depths=[1])
    cached = tmp_path / "hub/models--someone--images"
    (cached / "refs").mkdir(parents=True)
    for revision, commit, mean in (("v1", "1" * 40, 0.25), ("main", "2" * 40, 0.75)):
        (cached / "refs" / revision).write_text(commit)
        snapshot = cached / "snapshots" / commit
        ResNetForImageClassification(config).save_pretrained(snapshot)
        ViTImageProcessorPil(image_mean=[mean] * 3).save_pretrained(snapshot)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))

    arguments = ["--model=someone/images", "--revision=v1", "--image-size=8", "--batch-size=512"]
    arguments += ["--float-epochs=1", "--epochs=1", f"--output={tmp_path / 'run'}"]
    assert qat.main(["classify", *arguments]) == 0
    processor = json.loads((tmp_path / "run/model/preprocessor_config.json").read_text())
    assert processor["image_mean"] == [0.25] * 3


@pytest.mark.parametrize(
    "cls, other", [(ExportSettings, "output"), (ChatSettings, "reference")], ids=["export", "chat"]
)
def test_a_tilde_in_a_config_means_the_home_folder(cls, other, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "a.yaml").write_text(f"model: ~/run\n{other}: ~/other")
    settings = parse(cls, "command", ["--config=~/a.yaml"])
    assert settings.model == str(tmp_path / "run")
    assert getattr(settings, other) == str(tmp_path / "other")


@pytest.mark.parametrize(
    "key, text, value",
    [
        ("steps", "0100", 100),
        ("steps", "1e3", 1000),
        ("output", "1.10", "1.10"),
        ("output", "2024-01-01", "2024-01-01"),
        ("output", "1e3", "1e3"),
        ("output", "no", "no"),
        ("output", "007", "007"),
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
