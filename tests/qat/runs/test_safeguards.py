"""What a run refuses, what it leaves behind, and what it says of its result."""

import json
import re
from pathlib import Path

import pytest
import reading_once
import transformers

import launching
import qat
import tiny
import workers
from qat.runs import claiming, run
from qat.runs.reading import DataReader
from qat.training.world import World


@pytest.fixture
def rounding(run_settings):
    return run_settings | {"stages": "rtn", "weights": "int3g32"}


def test_a_second_run_is_refused_from_the_moment_that_the_first_checks_its_folder(
    rounding, monkeypatch
):
    plan, refusals = run.resolve, []

    def start_another(*arguments):
        monkeypatch.setattr(run, "resolve", plan)
        for more in ({}, {"resume": True}):
            with pytest.raises(ValueError, match="another run is working") as refusal:
                qat.train(**rounding | {"weights": "int8"} | more)
            refusals.append(refusal)
        return plan(*arguments)

    monkeypatch.setattr(run, "resolve", start_another)
    assert list(qat.train(**rounding)["about"]["formats"]) == ["weight=int3g32"] and refusals


def test_runs_that_start_in_the_same_second_get_a_folder_each(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(claiming.time, "strftime", lambda _: "now")
    world = World(None)
    with (
        claiming.claimed_folder(None, "org/model", world) as first,
        claiming.claimed_folder(None, "org/model", world) as second,
    ):
        assert [first.path, second.path] == [Path("runs/model-now"), Path("runs/model-now-1")]
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("output", [None, "new/deep/run", "empty"])
def test_a_refused_run_leaves_nothing(output, rounding, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("empty").mkdir()
    with pytest.raises(ValueError, match="--batch-size"):
        qat.train(**rounding | {"output": output, "batch_size": 10_000})
    assert list(tmp_path.rglob("*")) == [tmp_path / "empty"]


@pytest.mark.parametrize(
    "changes",
    [
        {"export": "gguf", "weights": "int4g32"},
        {"export": "vllm", "weights": "hif4"},
        {"seq_len": 10**6},
        {"chat_template": "missing.jinja"},
        {"tokenizer": "./missing"},
    ],
    ids=str,
)
def test_a_dry_run_refuses_as_the_run_does(changes, rounding):
    messages = []
    for dry_run in (True, False):
        with pytest.raises(ValueError) as refusal:
            qat.train(**rounding | changes, dry_run=dry_run)
        messages.append(str(refusal.value))
    assert messages[0] == messages[1]


def test_tuning_that_does_harm_stops_before_the_stages(rounding, tmp_path):
    folder, narrow = Path(rounding["output"]), tmp_path / "narrow.txt"
    narrow.write_text("seven boats " * 500)
    given = rounding | {"data": narrow, "eval_data": rounding["data"], "eval_len": 32}
    with pytest.raises(ValueError, match=r"held-out loss worse.*lower --lr") as refusal:
        qat.train(**given, finetune=True, lr=0.05, export="packed")
    assert not (folder / "packed").exists() and not (folder / "model").exists()
    with pytest.raises(ValueError, match="held-out loss worse"):
        qat.train(output=folder, resume=True)
    tuned = re.search(r"--model (\S+)", str(refusal.value))[1]
    assert qat.train(**rounding | {"model": tuned, "output": f"{folder}-anyway"})


@pytest.mark.parametrize(
    "changes",
    [{"mix": 0}, {"retain": 1, "stages": "train", "steps": 2, "sample_tokens": 128}],
    ids=["no mix", "retain"],
)
def test_the_card_gives_the_kl_on_general_text_too(changes, rounding, tmp_path):
    narrow = tmp_path / "narrow.txt"
    narrow.write_text("seven boats " * 2000)
    metrics = qat.train(**rounding | changes | {"data": narrow}, export="packed")
    folder, trained = Path(metrics["output"]), metrics["trained"]
    source = transformers.AutoModelForCausalLM.from_pretrained(rounding["model"])
    elsewhere = qat.evaluate(qat.load(folder / "packed"), tiny.batches(), source).kl
    assert trained["kl_own_text"] == pytest.approx(elsewhere, rel=0.5)
    card = (folder / "packed/README.md").read_text()
    assert f"{trained['kl']:.4g}" in card and f"{trained['kl_own_text']:.4g}" in card


def test_the_card_says_so_where_the_model_cannot_sample(rounding, monkeypatch):
    monkeypatch.setattr(DataReader, "sample", lambda *_: 1 / 0)
    metrics = qat.train(**rounding, export="packed")
    card = Path(metrics["output"], "packed/README.md").read_text()
    assert re.search("general text.*Not measured", card)


def test_the_length_follows_the_data_that_is_learned(rounding, tokenizer, tmp_path):
    tiny.model(max_position_embeddings=2048).save_pretrained(tmp_path / "long")
    tokenizer.save_pretrained(tmp_path / "long")
    question = " ".join(tiny.sentences(40))[:1500]
    assert len(tokenizer.encode(question)) > 256
    rows = [{"prompt": f"{n} {question}", "completion": "seven"} for n in range(8)]
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    given = rounding | {"model": tmp_path / "long", "data": tmp_path / "rows.json", "steps": 2}
    given |= {"batch_size": 1, "eval_windows": 1}
    del given["seq_len"]
    with pytest.raises(qat.Stopped):
        qat.train(**given, finetune=True, stop_after=1)
    qat.train(output=given["output"], resume=True)
    (batch,) = json.loads(Path(given["output"], "held_out.json").read_text())["batches"]
    assert question in tokenizer.decode(batch["input_ids"][0])


def test_what_is_left_out_and_each_operands_format_are_reported(rounding, tmp_path, capsys):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/text.txt").write_bytes(Path(rounding["data"]).read_bytes())
    (tmp_path / "data/README.md").write_text("About this data")
    given = rounding | {"data": tmp_path / "data", "stages": "train", "steps": 1}
    assert qat.main(workers.flags(given | {"loss": "labels", "grads": "hif8"})) == 0
    left_out = json.loads(Path(given["output"], "metrics.json").read_text())["left_out"]
    assert left_out["sequences that were held out, and so not learned"] == 4
    page = Path(given["output"], "report.html").read_text()
    for text in (page, capsys.readouterr().out):
        assert all(f"{what}: {count:,}" in text for what, count in left_out.items())
    assert "weights int3g32, inputs float, gradients hif8" in page


def test_an_export_over_the_target_size_fails_the_run(run_settings, monkeypatch):
    monkeypatch.setattr("qat.exporters.base.Exporter.other_bytes", lambda *_: -(10**6))
    given = run_settings | {"stages": "rtn", "export": "packed", "target_size": 1000}
    for resume in (False, True):
        with pytest.raises(ValueError, match="bytes over --target-size"):
            qat.train(**given, resume=resume)


@pytest.mark.parametrize("command", [["compare", "--formats=int8"], ["calibrate", "mixfp"]])
def test_overwrite_replaces_only_a_file_of_the_same_kind(command, run_settings, tmp_path):
    given = [f"--{name}={run_settings[name]}" for name in ("model", "data", "seq_len")]
    given += ["--calibration-tokens=64", "--eval-windows=1", "--overwrite"]
    others = {"rows.json": '[{"text": "mine"}]', "page.html": "<html>mine"}
    others["plan.json"] = json.dumps(qat.Plan([("mlp", "w4a4")]).to_dict())
    for name, text in others.items():
        (tmp_path / name).write_text(text)
        assert qat.main([*command, *given, f"--output={tmp_path / name}"]) == 1
        assert (tmp_path / name).read_text() == text
    result = "result.json"
    if command[0] == "compare":  # It names its page, and writes the JSON beside that.
        result = "result.html"
        assert qat.main([*command, *given, f"--output={tmp_path / 'rows.html'}"]) == 1
        assert (tmp_path / "rows.json").read_text() == others["rows.json"]
    for _ in range(2):
        assert qat.main([*command, *given, f"--output={tmp_path / result}"]) == 0


def test_the_first_process_alone_reads_the_data(run_settings, tmp_path):
    given = run_settings | {"stages": "train", "weights": "int3g32", "steps": 2, "batch_size": 3}
    given |= {"mix": 0.5, "sample_tokens": 256}
    one = qat.train(**given)
    launching.run(2, reading_once.train, given | {"output": str(tmp_path / "two")})
    two = json.loads((tmp_path / "two/metrics.json").read_text())
    assert two["losses"] == pytest.approx(one["losses"], rel=1e-3)
