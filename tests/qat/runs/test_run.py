import json
import pickle
import shutil
from pathlib import Path

import pytest
import torch

import qat
import tiny
import workers
from qat.config.settings import TrainSettings
from qat.conversion.modes import quantized_layers
from qat.runs.folder import RunFolder
from qat.training import loop
from qat.utils.checksums import seal
from tiny import close, same


def test_a_run_wins_back_kl_and_reloads_to_the_same_figure(run_settings):
    stages = ["reshape", "initialise", "reconstruct", "train"]
    metrics = qat.train(**run_settings, inputs="nvfp4", stages=stages, log_with="tensorboard")
    folder = Path(run_settings["output"])
    assert metrics == json.loads((folder / "metrics.json").read_text())
    assert (
        metrics["float"]["kl"] == 0 and metrics["trained"]["kl"] < 0.85 * metrics["rounded"]["kl"]
    )
    assert list(metrics["stages"]) == stages and len(metrics["losses"]) == 6
    again = qat.evaluate(qat.load(folder), RunFolder(folder).read_held_out(), tiny.model())
    assert again.kl == metrics["trained"]["kl"]
    assert list(folder.glob("logs/events*")) and not (folder / "work").exists()
    assert " (saved)</td>" in (folder / "report.html").read_text()


@pytest.mark.parametrize("precision", ["no", "bf16", "fp16"])
def test_quantized_gradients_lower_the_loss(precision, run_settings):
    changes = dict.fromkeys(("weights", "inputs", "grads"), "hif4") | {"mixed_precision": precision}
    metrics = qat.train(**run_settings | changes | {"steps": 30, "stages": "train", "lr": 1e-3})
    assert sum(metrics["losses"][-8:]) < sum(metrics["losses"][:8])


@pytest.mark.parametrize("kind", ["gpt2", "gpt_neox", "mixtral", "opt"])
def test_other_families_train_on_text_that_they_sample(kind, run_settings, tokenizer, tmp_path):
    tiny.model(kind).save_pretrained(tmp_path / kind)
    given = {"model": str(tmp_path / kind), "tokenizer": run_settings["model"], "data": None}
    metrics = qat.train(**run_settings | given, sample_tokens=1024, weights="int3g32")
    assert metrics["trained"]["kl"] < metrics["rounded"]["kl"]


def test_an_encoder_is_refused(run_settings, tmp_path):
    tiny.model("bert").save_pretrained(tmp_path / "bert")
    with pytest.raises(ValueError, match="is an encoder"):
        qat.train(**run_settings | {"model": str(tmp_path / "bert")}, task="causal-lm")


def test_from_scratch(run_settings):
    metrics = qat.train(**run_settings | {"steps": 30}, from_scratch=True, plan="nvfp4-training")
    assert metrics["trained"]["perplexity"] < metrics["rounded"]["perplexity"] / 2


def test_any_split_into_micro_batches_gives_the_same_step(run_settings, tmp_path):
    rows = (
        {"prompt": "Say:", "completion": text[: 4 + 3 * (i % 9)]}
        for i, text in enumerate(tiny.sentences(90))
    )
    (tmp_path / "rows.json").write_text(json.dumps(list(rows)))
    base = run_settings | {
        "data": str(tmp_path / "rows.json"),
        "stages": "train",
        "loss": "next-token",
    }
    found = [
        qat.train(
            **base | {"output": str(tmp_path / str(size))},
            weights="none",
            micro_batch_size=size,
            lr=1e-3,
        )
        for size in (4, 3, 1)
    ]
    for other in found[1:]:
        close(torch.tensor(other["losses"]), torch.tensor(found[0]["losses"]))


def test_small_updates_to_a_bf16_checkpoint_are_kept(run_settings, tmp_path):
    original = tiny.model().bfloat16()
    original.save_pretrained(tmp_path / "bf16")
    given = {
        "model": str(tmp_path / "bf16"),
        "tokenizer": run_settings["model"],
        "mixed_precision": "bf16",
    }
    qat.train(**run_settings | given, stages="train", weights="none", loss="next-token", lr=1e-6)
    before, after = (
        m.model.layers[0].mlp.up_proj.weight for m in (original, qat.load(run_settings["output"]))
    )
    assert (after != before).float().mean() > 0.9 > (after.bfloat16() != before).float().mean()


def test_training_that_does_harm_is_undone(run_settings, caplog):
    metrics = qat.train(**run_settings, stages="train", lr=0.5)
    assert "made things worse" in caplog.text and metrics["stages"]["train"]["kept"] is False
    assert metrics["trained"] == metrics["rounded"]
    same(qat.load(run_settings["output"]).model.norm.weight, tiny.model().model.norm.weight)


def test_a_rotation_is_no_part_of_plain_rounding(run_settings, tmp_path):
    turned = qat.train(**run_settings, rotation=16)
    assert qat.load(run_settings["output"]).model.layers[0].mlp.up_proj.spec.rotation == 16
    assert (
        turned["rounded"]
        == qat.train(**run_settings | {"output": str(tmp_path / "b")}, stages=[])["rounded"]
    )


def test_a_non_finite_loss_leaves_the_last_good_checkpoint(run_settings, monkeypatch):
    step = loop.Loop._step

    def poisoned(self, number, caught):
        if number == 3:
            next(iter(self.parameters.values())).data.fill_(torch.nan)
        return step(self, number, caught)

    with (
        monkeypatch.context() as patch,
        pytest.raises(ValueError, match=r"step 4.*step-2 is the last good"),
    ):
        patch.setattr(loop.Loop, "_step", poisoned)
        qat.train(**run_settings, checkpoint_every=2)
    assert len(qat.train(output=run_settings["output"], resume=True)["losses"]) == 6


def test_resuming_checks_settings_data_lock_and_index(run_settings, tmp_path):
    data = tmp_path / "text.txt"
    data.write_bytes(Path(run_settings["data"]).read_bytes())
    base = run_settings | {"data": str(data), "stages": "train"}
    with pytest.raises(loop.Stopped):
        qat.train(**base, stop_after=2)
    with pytest.raises(ValueError, match="in use; pass --resume"):
        qat.train(**base)
    with pytest.raises(ValueError, match="--weights was nvfp4, not int4"):
        qat.train(**base, resume=True, weights="int4")
    other = RunFolder(base["output"])
    other.claim()
    with pytest.raises(ValueError, match="another run"):
        qat.train(**base, resume=True)
    other.release()
    index = Path(base["output"], "work/step-2/.metadata")
    index.write_bytes(pickle.dumps(print))
    seal(index)  # Otherwise it counts as damaged, and is never read.
    with pytest.raises(ValueError, match=r"names builtins\.print"):
        qat.train(**base, resume=True)
    data.write_text("\n".join(tiny.sentences(500, seed=1)))
    with pytest.raises(ValueError, match="data has changed"):
        qat.train(**base, resume=True)


def test_export_trains_with_the_runtimes_numerics(run_settings):
    qat.train(**run_settings, weights="mxfp4", inputs="mxfp4", export="compressed-tensors")
    assert (
        qat.load(run_settings["output"]).model.layers[0].mlp.up_proj.spec.input.desc == "mxfp4:even"
    )
    assert Path(run_settings["output"], "compressed-tensors/tokenizer.json").is_file()


def test_stages_go_by_the_fields_names(run_settings):
    settings = TrainSettings(stages="Distillation,GPTQ,awq,smoothquant,quarot,initialize")
    assert settings.stages == ["reshape", "initialise", "train"]
    metrics = qat.train(**run_settings, stages="rtn")
    assert metrics["stages"] == {} and metrics["trained"] == metrics["rounded"]


def test_a_changed_model_is_not_resumed(run_settings, tmp_path):
    given = run_settings | {"model": str(shutil.copytree(run_settings["model"], tmp_path / "m"))}
    with pytest.raises(qat.Stopped):
        qat.train(**given, stop_after=1)
    other = tiny.model()
    other.model.norm.weight.data += 1
    other.save_pretrained(tmp_path / "m")
    with pytest.raises(ValueError, match="model has changed"):
        qat.train(**given, resume=True)


@pytest.mark.parametrize(
    "part",
    [
        "qat.runs.generation_check.greedy_answers",
        "qat.reports.reporting.find_repeats",
        "qat.reports.reporting.measure_sensitivity",
    ],
)
def test_a_failing_part_of_the_report_costs_nothing_else(part, run_settings, monkeypatch, caplog):
    monkeypatch.setattr(part, lambda *_: 1 / 0)
    assert qat.main(workers.flags(run_settings)) == 0 and "ZeroDivisionError" in caplog.text
    assert quantized_layers(qat.load(run_settings["output"]))


@pytest.mark.parametrize("last", ["qat.storage.saved.write_json", "qat.runs.folder.RunFolder.tidy"])
def test_a_run_that_dies_while_it_saves_resumes_to_the_same_folder(
    last, run_settings, tmp_path, monkeypatch
):
    def contents(folder):
        return {p.relative_to(folder): p.stat().st_mode for p in Path(folder).rglob("*")}

    def die(*_):
        (tmp_path / "b/model/.qat.json.1234.partial").mkdir()
        raise SystemExit

    qat.train(**run_settings)
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(last, die)
        qat.train(**run_settings | {"output": str(tmp_path / "b")})
    qat.train(output=str(tmp_path / "b"), resume=True)
    found = contents(tmp_path / "b")
    assert found == contents(run_settings["output"])
    assert found[Path("model/qat.safetensors")] == found[Path("model/config.json")]
