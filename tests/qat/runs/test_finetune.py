"""Fine-tuning, other teachers, lengths in epochs, and what the report says."""

import io
import json
import math
import shlex
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import transformers
from bs4 import BeautifulSoup

import launching
import qat
import tiny
import workers
from qat.cli.parsing import parse
from qat.config.settings import TrainSettings
from qat.runs.folder import RunFolder
from qat.tasks.writing import CUT, greedy_answers, held_out_prompts
from tiny import close, same

FACTS = {"boats": "at dawn", "nets": "by the river", "apples": "<b>in winter"}


def opened(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


@pytest.fixture(scope="module")
def chats(tmp_path_factory):
    path = tmp_path_factory.mktemp("chats") / "my chats.jsonl"
    turns = (
        [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
        for question, answer in [*FACTS.items()] * 12
    )
    path.write_text("\n".join(json.dumps({"messages": chat}) for chat in turns))
    return str(path)


@pytest.fixture
def tuning(run_settings, chats):
    changes = {"data": chats, "seq_len": 100, "batch_size": 2, "calibration_tokens": 200}
    return run_settings | changes | {"finetune": True, "weights": "int3g32", "qat_steps": 2}


@pytest.fixture(scope="module")
def finished(model_folder, chats, tmp_path_factory):
    given = {"model": str(model_folder), "data": chats, "eval_data": chats, "eval_len": 128}
    given |= {"seq_len": 100, "weights": "int3g32", "finetune": True, "train_embeddings": True}
    given |= {"epochs": 8, "lr": 5e-3, "qat_steps": 4, "eval_every": 20, "eval_windows": 3}
    output = str(tmp_path_factory.mktemp("run"))
    return qat.train(**given, mixed_precision="no", export="packed", output=output)


def test_the_quantized_model_has_learned_the_data(finished, model_folder):
    folder = Path(finished["output"])
    batches = RunFolder(folder).read_held_out()
    models = {"source": opened(model_folder), "float": opened(folder / "tuned")}
    for name, model in (models | {"trained": qat.load(folder / "packed")}).items():
        found = qat.evaluate(model, batches).perplexity
        assert finished[name]["perplexity"] == pytest.approx(found, rel=1e-4)
    source, rounded, ours = (finished[k]["perplexity"] for k in ("source", "rounded", "trained"))
    assert ours < rounded < source / 10
    assert len(finished["generations"]) == len(FACTS)
    for row in finished["generations"]:
        answer = FACTS[row["prompt"].split("[user]")[1].split("<")[0]]
        assert row["data"] == row["float"] == row["quantized"] == answer != row["source"]


def test_epochs_and_scores_on_the_way(finished):
    steps = finished["about"]["steps"]
    assert steps == {"tune": 8 * finished["about"]["sequences"] / 2, "train": 4}
    *on_the_way, last = finished["tuning"]["held_out"]
    assert [step for step, _ in on_the_way] == list(range(20, steps["tune"], 20))
    assert last == [steps["tune"], pytest.approx(math.log(finished["float"]["perplexity"]), 1e-3)]
    assert finished["held_out"] == [[4, pytest.approx(finished["stages"]["train"]["kl"], 1e-3)]]


def test_the_report_says_what_was_run(finished):
    folder = Path(finished["output"])
    page = BeautifulSoup((folder / "report.html").read_text(), "html.parser")
    cells = [cell.text for cell in page.select("td, dd")]
    assert {"source", "tuned float", "rounded", "<b>in winter"} <= set(cells)
    assert not page.select("b") and "does not learn" not in page.text
    assert "int3g32" in page.text and torch.__version__ in page.text
    size = sum(file.stat().st_size for file in (folder / "packed").iterdir())
    assert finished["about"]["files"]["packed"] == size
    command = page.select("pre.command")[-1].text
    again = parse(TrainSettings, "train", shlex.split(command)[2:])
    assert again.record() == RunFolder(folder).read()["settings"]


def test_eval_compares_with_the_tuned_model(finished, capsys):
    assert qat.main(["eval", finished["output"], "--as-json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert found["quantized"]["kl"] == pytest.approx(finished["trained"]["kl"])


@pytest.mark.parametrize("which", ["quantized", "float", "both"])
def test_chat_gives_the_learned_answers(which, finished, capsys, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("boats\n\n/new\nnets\n"))
    assert qat.main(["chat", finished["output"], "--which", which]) == 0
    names = ("float: ", "quantized: ") if which == "both" else ("",)
    expected = [name + FACTS[question] for question in ("boats", "nets") for name in names]
    assert capsys.readouterr().out.splitlines() == expected


def test_a_run_that_does_not_tune_says_so(tuning, capsys):
    given = {k: v for k, v in tuning.items() if k not in ("finetune", "qat_steps")}
    assert qat.main(workers.flags(given | {"dry_run": True})) == 0
    assert "does not learn" in capsys.readouterr().err
    assert qat.main(workers.flags(given | {"stages": "rtn"})) == 0
    page = Path(given["output"], "report.html").read_text()
    printed, logged = capsys.readouterr()
    assert "does not learn" in logged
    assert all(text.index("does not learn") < text.index("Your data") for text in (printed, page))


def test_tuning_says_what_it_held_out_and_did_not_learn(tuning, finished, capsys):
    assert qat.main(workers.flags(tuning | {"steps": 1, "stages": "rtn", "eval_windows": 1})) == 0
    rows = finished["about"]["sequences"]  # with --eval-data, all of them
    assert f"1 of the data's {rows} sequences were held out" in capsys.readouterr().out


def test_a_run_that_dies_in_any_phase_resumes_to_the_same_bits(tuning, tmp_path, monkeypatch):
    del tuning["steps"]
    given = tuning | {"epochs": 0.5, "trainable": "lora", "retain": 1, "sample_tokens": 200}
    given |= {"stages": "gptq,train", "eval_windows": 1}
    whole = qat.train(**given | {"output": str(tmp_path / "whole")})
    steps, again = whole["about"]["steps"]["tune"], {"output": given["output"], "resume": True}

    def die(*_):
        raise SystemExit

    with pytest.raises(qat.Stopped, match=f"step 1 of {steps}.*--output {given['output']}$"):
        qat.train(**given, stop_after=1, eval_every=1)
    for place in (
        "runs.tuning.tuned_card",
        "runs.tuning.write_json",
        "pipeline.blockwise._Runner.run",
    ):
        with monkeypatch.context() as patch, pytest.raises(SystemExit):
            patch.setattr(f"qat.{place}", die)
            qat.train(**again)
    monkeypatch.setattr("qat.runs.tuning.prepare", die)  # tuning is not done twice
    with pytest.raises(qat.Stopped, match="step 1 of 2"):
        qat.train(**again, stop_after=steps + 1)
    resumed = qat.train(**again)
    assert resumed["tuning"]["losses"] == whole["tuning"]["losses"]
    assert resumed["losses"] == whole["losses"] and len(resumed["tuning"]["held_out"]) == steps
    same(qat.load(given["output"]).state_dict(), qat.load(whole["output"]).state_dict())


def test_retaining_limits_forgetting(tuning, model_folder, tmp_path):
    given = tuning | {"steps": 20, "lr": 1e-3, "stages": "rtn", "seq_len": 50, "eval_windows": 1}
    given |= {"batch_size": 8}  # With less of the model's own text, the result follows the seed.
    moved, source = [], opened(model_folder)
    for weight in (0, 10):
        metrics = qat.train(**given | {"output": f"{tmp_path}/{weight}"}, retain=weight)
        assert metrics["float"]["perplexity"] < metrics["source"]["perplexity"] / 3
        moved.append(qat.evaluate(opened(f"{tmp_path}/{weight}/tuned"), tiny.batches(), source).kl)
    assert moved[1] < 0.7 * moved[0]


def test_own_text_is_not_learned_but_keeps_the_rounding_good_on_other_text(tuning, tmp_path):
    given = tuning | {"steps": 4, "seq_len": 50, "eval_windows": 1, "calibration_tokens": 2000}
    runs = [qat.train(**given | {"output": f"{tmp_path}/{m}", "mix": m}) for m in (0, 0.5)]
    assert runs[0]["tuning"]["losses"] == runs[1]["tuning"]["losses"]
    tuned = opened(tmp_path / "0/tuned")
    narrow, broad = (qat.evaluate(qat.load(r["output"]), tiny.batches(), tuned).kl for r in runs)
    assert broad < 0.9 * narrow


@pytest.fixture(scope="module")
def larger(tokenizer, tmp_path_factory):
    """Wider, and with a padded vocabulary."""
    folder = tmp_path_factory.mktemp("larger")
    tiny.model(hidden_size=96, vocab_size=tiny.VOCABULARY + 16).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize("finetune, cached", [(False, True), (True, False)])
def test_the_loss_with_a_teacher_is_plain_torchs(finetune, cached, run_settings, larger):
    given = run_settings | {"teacher": larger, "weights": "none", "stages": "train", "lr": 1e-3}
    given |= {"finetune": True, "qat_steps": 0} if finetune else {}
    splits = tiny.reader(given).split(4, 6)
    batch = splits.examples.batch(splits.order.take(0, 4))
    labels = batch.pop("labels")[:, 1:]
    ours, theirs = (
        opened(name)(**batch, use_cache=False).logits[:, :-1, : tiny.VOCABULARY][labels >= 0]
        for name in (given["model"], larger)
    )
    expected = F.kl_div(ours.log_softmax(-1), theirs.softmax(-1), reduction="batchmean")
    expected += F.cross_entropy(ours, labels[labels >= 0]) * finetune
    metrics = qat.train(**given, cache_teacher=cached)
    assert (metrics["tuning"] or metrics)["losses"][0] == pytest.approx(expected.item(), 1e-4)
    assert finetune or metrics["trained"]["teacher_kl"] < metrics["float"]["teacher_kl"]


def test_a_teacher_with_other_tokens_is_refused(run_settings, tmp_path):
    tiny.model().save_pretrained(tmp_path / "other")
    tokenizer = tiny.tokenizer().train_new_from_iterator(["other words altogether"], 300)
    tokenizer.save_pretrained(tmp_path / "other")
    with pytest.raises(ValueError, match="another vocabulary"):
        qat.train(**run_settings, teacher=str(tmp_path / "other"))
    assert not Path(run_settings["output"]).exists()


@pytest.mark.parametrize(
    "given, message",
    [
        ({"finetune": True}, "needs --data"),
        ({"epochs": 2, "steps": 48}, "not in both"),
        ({"qat_steps": 5}, "goes with --finetune"),
        ({"retain": 1}, "--retain needs --data"),
        ({"teacher": "large", "stages": "gptq"}, "--teacher needs the stage"),
    ],
)
def test_settings_that_would_do_nothing_are_refused(given, message):
    with pytest.raises(ValueError, match=message):
        TrainSettings.checked(given)


def test_a_dry_run_counts_tuning_and_fits_it(tuning, monkeypatch):
    monkeypatch.setattr("qat.config.machine.own_memory", lambda: 0)
    monkeypatch.setattr("qat.config.machine._LATER_BYTES_ON_CPU", 0)
    config = tiny.model().config
    config.update({"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16})
    config.save_pretrained(folder := f"{tuning['output']}-config")
    del tuning["steps"]
    given = tuning | {"model": folder, "stages": "rtn", "optimizer": "adamw", "dry_run": True}
    roomy, tight = (qat.train(**given, max_memory=limit) for limit in ("50GB", "8GB"))
    assert roomy["stages"]["tune"]["memory"] > 16 * 16 * 3 * 2048 * 8192 and not roomy["choices"]
    assert tight["choices"] == {"trainable": "lora"} and tight["memory"] < 8e9


def test_a_dry_run_says_that_it_guesses_the_epoch_and_follows_the_length(tuning, caplog):
    del tuning["steps"]
    with caplog.at_level("INFO", "qat"):
        short, long = (qat.train(**tuning, epochs=n, dry_run=True)["stages"] for n in (2, 20))
    assert "The data is not read yet" in caplog.text and not Path(tuning["output"]).exists()
    assert long["tune"]["seconds"] == pytest.approx(10 * short["tune"]["seconds"])
    assert long["train"]["seconds"] == short["train"]["seconds"]


def test_two_processes_tune_as_one_does(tuning, tmp_path):
    given = tuning | {"steps": 2, "retain": 1, "eval_every": 1, "stages": "train"}
    given |= {"sample_tokens": 200, "eval_windows": 1, "weights": "int8"}
    one = qat.train(**given)
    launching.run(2, workers.train, given | {"parallel": "fsdp", "output": str(tmp_path / "two")})
    two = json.loads((tmp_path / "two/metrics.json").read_text())
    for key in ("losses", "held_out"):
        close(*(torch.tensor(found["tuning"][key]) for found in (two, one)), 1e-4)
    assert len(two["losses"]) == 2


def test_a_prompt_ends_where_the_answer_begins_even_if_all_is_learned(tokenizer):
    chat = [{"role": "system", "content": "Be brief, " * 5}, {"role": "user", "content": "boats"}]
    asked = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    ids = torch.tensor([tokenizer.encode(f"{asked}7 lanterns", add_special_tokens=False)])
    prompts = held_out_prompts([{"input_ids": ids}, {"input_ids": tiny.ids(1)}], tokenizer)
    assert [(prompt.text, prompt.answer) for prompt in prompts] == [(asked, "7 lanterns")]
    assert greedy_answers(tiny.model(), prompts, 2, [0])[0].text(tokenizer).endswith(CUT)
