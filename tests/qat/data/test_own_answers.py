"""Data of prompts, which the model answers itself."""

import json

import pytest
import sampling_workers
import torch

import launching
import qat
import tiny
from qat.data.options import DataOptions
from qat.data.prompts import holds_only_prompts
from qat.layers.loss import IGNORED
from qat.runs import writers
from qat.runs.reading import STEPS_FOR_ALL_DATA
from qat.training.loop import Stopped
from qat.utils.tensors import read_tensors

QUESTIONS = list(dict.fromkeys(tiny.sentences(40)))[:32]
ENDS = [0, *range(300, 340)]


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


def written(folder, rows, name="data.jsonl"):
    (folder / name).write_text("\n".join(map(json.dumps, rows)))
    return str(folder / name)


@pytest.fixture
def settings(run_settings, tokenizer, tmp_path):
    """A run on prompts, of a model that ends an answer after about ten tokens."""
    net = tiny.model()
    net.generation_config.eos_token_id = ENDS
    net.save_pretrained(tmp_path / "model")
    tokenizer.save_pretrained(tmp_path / "model")
    data = written(tmp_path, [{"prompt": text} for text in QUESTIONS])
    return run_settings | {"model": str(tmp_path / "model"), "data": data, "seq_len": 128}


def reader_of(settings, **options):
    return tiny.reader(settings | options)


def chats_in(batches, tokenizer):
    """Return the text of each chat's prompt, and the tokens that have a loss."""
    chats = []
    for batch in batches:
        ids, labels = batch["input_ids"][0], batch["labels"][0]
        starts = (batch.get("position_ids", torch.ones(1, 1))[0, 1:] == 0).nonzero()[:, 0] + 1
        for chat, its in zip(ids.tensor_split(starts), labels.tensor_split(starts), strict=True):
            chats.append((tokenizer.decode(chat[its == IGNORED]), its[its != IGNORED].tolist()))
    return chats


def trained_chats(splits, tokenizer):
    return chats_in(splits.examples.unpadded(range(len(splits.examples))), tokenizer)


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"prompt": "Why?", "id": "a1"}, True),
        ({"instruction": "Add.", "input": "one and two", "system": "Be brief."}, True),
        ({"messages": [user("Why?")]}, True),
        ({"prompt": [user("Why?"), assistant("So."), user("And?")]}, True),
        ({"messages": [user("Why?"), assistant("So."), user("Thanks")]}, False),
        ({"prompt": "Why?", "completion": "So."}, False),
        ({"question": "Why?", "answer": 7}, False),
        ({"question": "Why?", "solution": "So."}, False),
        ({"text": "Why?"}, False),
    ],
    ids=str,
)
def test_only_data_without_answers_is_taken_for_prompts(row, expected, tmp_path):
    assert holds_only_prompts(DataOptions(data=written(tmp_path, [row]))) == expected
    (tmp_path / "notes.txt").write_text("A document.")
    assert not holds_only_prompts(DataOptions(data=str(tmp_path)))


def test_the_loss_is_on_whole_answers_and_held_out_prompts_are_not_trained_on(settings, tokenizer):
    splits = reader_of(settings).split(4, 8)
    trained = trained_chats(splits, tokenizer)
    held_out = chats_in(splits.validation, tokenizer)
    prompts = {f"<bos>[user]{text}<eos>[assistant]" for text in QUESTIONS}
    assert {prompt for prompt, _ in trained} == prompts - {prompt for prompt, _ in held_out}
    assert len(held_out) == 4 and held_out == chats_in(splits.whole_chats, tokenizer)
    for _, answer in trained:
        assert answer[-1] in ENDS and not set(answer[:-1]) & set(ENDS)

    # The run needs more tokens than one answer to each prompt gives.
    assert 4 * 8 * 128 <= splits.examples.tokens < 1.3 * 4 * 8 * 128
    assert len({tuple(answer) for _, answer in trained}) > 0.8 * len(trained) > 2 * len(QUESTIONS)
    epoch = reader_of(settings).split(4, STEPS_FOR_ALL_DATA)
    assert len(trained_chats(epoch, tokenizer)) == len(QUESTIONS) - 4


def test_a_chats_last_answer_is_written_anew_with_reasoning(settings, tokenizer, tmp_path):
    template = (
        tiny.CHAT_TEMPLATE + "{% if add_generation_prompt and enable_thinking %}<t>{% endif %}"
    )
    (tmp_path / "chat.jinja").write_text(template)
    turns = [[user("Hi"), assistant("Yes"), user(text), assistant("OLD")] for text in QUESTIONS]
    data = written(tmp_path, [{"messages": chat} for chat in [*turns, turns[0], []]])
    given = settings | {"data": data, "chat_template": str(tmp_path / "chat.jinja")}
    splits = reader_of(given, own_answers=True, answer_tokens=5).split()
    chats = trained_chats(splits, tokenizer) + chats_in(splits.validation, tokenizer)
    for prompt, answer in chats:
        assert prompt.startswith("<bos>[user]Hi<eos>[assistant]Yes<eos>[user]") and len(answer) <= 5
        assert prompt.endswith("<eos>[assistant]<t>") and "OLD" not in prompt
    cut = sum(answer[-1] not in ENDS for _, answer in chats)
    assert sorted(splits.left_out.values()) == [1, 1, cut] and cut > 1


def test_lines_are_prompts_for_a_model_without_a_template(settings, tokenizer, tmp_path):
    (tmp_path / "lines.txt").write_text("\n".join([*QUESTIONS, "x" * 200]))
    reader = reader_of(settings | {"data": str(tmp_path / "lines.txt")}, own_answers=True)
    reader.source.processor.chat_template = None
    splits = reader.split()
    assert {prompt for prompt, _ in trained_chats(splits, tokenizer)} < {
        f"<bos>{text}" for text in QUESTIONS
    }
    assert splits.left_out == {"prompts that leave the model no room to answer": 1}


def test_too_few_prompts_are_refused_before_any_is_answered(settings, tmp_path, monkeypatch):
    monkeypatch.setattr(writers, "generate", None)
    with pytest.raises(ValueError, match="gives 1 distinct prompts"):
        reader_of(settings | {"data": written(tmp_path, [{"prompt": "Why?"}] * 9)}).split()


@pytest.mark.parametrize("other", [{"data": None}, {"finetune": True}, {"loss": "labels"}], ids=str)
def test_own_answers_need_prompts_and_a_run_that_distils(other, run_settings):
    with pytest.raises(ValueError, match="--own-answers needs"):
        qat.train(**run_settings | other, own_answers=True)


def test_a_run_distils_on_its_answers_and_resumes_with_them(settings, tmp_path, monkeypatch):
    given = settings | {"weights": "int3g32", "mix": 0.25, "steps": 2, "stages": "initialise,train"}
    whole = qat.train(**given | {"output": str(tmp_path / "whole")})
    assert whole["trained"]["kl"] < whole["rounded"]["kl"]
    with pytest.raises(Stopped):
        qat.train(**given, stop_after=1)
    monkeypatch.setattr(writers.Writers, "describe", None)
    assert qat.train(**given, resume=True)["losses"] == whole["losses"]


def test_a_named_column_of_prompts_does_not_hide_answers(settings, tmp_path):
    data = written(tmp_path, [{"task": text} for text in QUESTIONS])
    other = written(tmp_path, [{"text": "A heron sold the nets."}], "other.jsonl")
    given = settings | {"data": data, "prompt_column": "Task", "eval_data": other}
    assert reader_of(given).split().whole_chats
    written(tmp_path, [{"task": text, "reply": "Yes."} for text in QUESTIONS])
    with pytest.raises(ValueError, match="--prompt-column needs --text-column"):
        reader_of(given).split()


def test_two_processes_write_the_answers_of_one(settings, tmp_path):
    given = settings | {"stages": "train", "steps": 2, "seed": 1}
    launching.run(2, sampling_workers.train_and_note_shares, given | {"stop_after": 1}, tmp_path)
    assert len((tmp_path / "1").read_text().split()) > 1  # It helped with each job.
    alone = reader_of(given)
    alone.split(4, 2)
    stored = read_tensors(tmp_path / "run/work/samples.safetensors")
    tiny.same({name: stored[name] for name in alone.written}, alone.written)
