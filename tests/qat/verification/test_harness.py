"""`qat eval --tasks`, against the same questions scored by hand."""

import json
import statistics

import pytest
import torch
import yaml

import qat
import tiny

pytest.importorskip("lm_eval")

CHOICES = ["boats", "nets", "dawn"]
QUESTIONS = tiny.sentences(12)


@pytest.fixture(scope="module")
def task(tmp_path_factory):
    folder = tmp_path_factory.mktemp("task")
    rows = ({"question": text, "answer": n % 3} for n, text in enumerate(QUESTIONS))
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return {
        "task": "birds",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(folder / "rows.jsonl")}},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "question",
        "doc_to_choice": CHOICES,
        "doc_to_target": "answer",
        "metric_list": [{"metric": "acc", "aggregation": "mean", "higher_is_better": True}],
    }


@pytest.fixture
def evaluate(tmp_path, capsys, monkeypatch):
    from lm_eval.tasks import TaskManager

    # Each of these takes seconds.
    monkeypatch.setattr("lm_eval.evaluator.add_env_info", lambda _: None)
    monkeypatch.setattr(
        "lm_eval.tasks.TaskManager",
        lambda **given: TaskManager(**given | {"include_defaults": False}),
    )

    def run(task, *flags, tasks=str(tmp_path / "task.yaml")):
        (tmp_path / "task.yaml").write_text(yaml.safe_dump(task))
        status = qat.main(["eval", *map(str, flags), "--tasks", tasks])
        return capsys.readouterr()[status]

    return run


@torch.no_grad()
def right(model, tokenizer):
    def chance(question, choice):
        start, ids = len(tokenizer.encode(question)), tokenizer.encode(f"{question} {choice}")
        logs = model(torch.tensor([ids])).logits[0].log_softmax(-1)
        return sum(logs[at - 1, ids[at]] for at in range(start, len(ids)))

    best = (max(CHOICES, key=lambda choice: chance(text, choice)) for text in QUESTIONS)
    return [float(choice == CHOICES[n % 3]) for n, choice in enumerate(best)]


def test_both_models_and_their_paired_change(task, evaluate, model_folder, tokenizer, tmp_path):
    qat.prepare(model := tiny.model(), qat.LayerSpec("int2"))
    before, after = right(tiny.model(), tokenizer), right(model, tokenizer)
    changes = [b - a for a, b in zip(before, after, strict=True)]
    assert any(changes)
    expected = {"task": "birds", "metric": "acc", "questions": 12}
    for name, scores in {"float": before, "quantized": after, "change": changes}.items():
        expected[name] = pytest.approx(statistics.mean(scores))
        expected[f"{name}_error"] = pytest.approx(statistics.stdev(scores) / 12**0.5)
    assert json.loads(evaluate(task, model_folder, "--weights=int2", "--as-json")) == [expected]

    qat.save(model, tmp_path / "saved", tokenizer=tokenizer)
    group = {"group": "all", "task": ["birds"], "aggregate_metric_list": [{"metric": "acc"}]}
    (tmp_path / "group.yaml").write_text(yaml.safe_dump(group))
    flags = tmp_path / "saved", "--reference", model_folder, "--include-path", tmp_path
    assert "Did you mean 'birds'" in evaluate(task, *flags, tasks="bird")
    rows = json.loads(evaluate(task, *flags, "--as-json", tasks="all"))
    assert len(rows) == 2 and "all" in {row["task"] for row in rows}
    assert all(row["change_error"] == expected["change_error"] for row in rows)

    header, _, row = evaluate(task, tmp_path / "saved", "--limit=5").splitlines()
    assert header.split() == ["task", "metric", "questions", "quantized"]
    assert row.split()[:4] == ["birds", "acc", "5", f"{statistics.mean(after[:5]):.4f}"]


def test_a_task_that_generates_through_the_template(task, evaluate, model_folder, tokenizer):
    chat = [{"role": "user", "content": QUESTIONS[0]}]
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    made = tiny.model().generate(**inputs, max_new_tokens=2, do_sample=False)[0, -2:]
    task = task | {"output_type": "generate_until", "doc_to_choice": None}
    task["doc_to_target"] = "{{ " + json.dumps(tokenizer.decode(made), ensure_ascii=False) + " }}"
    task["generation_kwargs"] = {"until": ["<eos>"], "max_gen_toks": 2}
    task["metric_list"] = [{"metric": "exact_match", "aggregation": "mean"}]
    flags = model_folder, "--weights=int2", "--limit=1", "--as-json"
    (row,) = json.loads(evaluate(task, *flags, "--chat-template"))
    assert (row["float"], row["change_error"]) == (1, None)
    assert json.loads(evaluate(task, *flags))[0]["float"] == 0


@pytest.mark.parametrize(
    "change, flags, message",
    [
        ({"dataset_kwargs": {"data_files": "missing.jsonl"}}, [], "cannot load the task"),
        ({"unsafe_code": True}, [], "runs code that the model writes"),
        ({}, ["--tasks=missing.yaml"], "no such file"),
        ({}, ["--eval-data=a.txt"], "leave out --eval-data"),
    ],
)
def test_a_bad_task_is_refused_before_a_model_opens(
    change, flags, message, task, evaluate, model_folder, monkeypatch
):
    monkeypatch.delattr("qat.storage.pretrained.Pretrained.open")
    assert message in evaluate(task | change, model_folder, *flags).splitlines()[-1]
