import copy
import io

import pytest
import torch

import qat
import tiny
from qat.tasks.conversation import Conversation
from qat.tasks.writing import CUT


def said(talk, text):
    pieces = []
    talk.reply(text, pieces.append)
    return "".join(pieces)


def continued(model, tokenizer, ids, tokens):
    made = model.generate(torch.tensor([ids]), max_new_tokens=tokens, do_sample=False)
    return tokenizer.decode(made[0, len(ids) :], skip_special_tokens=True)


def test_each_answer_is_transformers_own_to_the_chat_so_far(tokenizer):
    model, chat = tiny.model(), [{"role": "system", "content": "Be brief."}]
    talk = Conversation(model, tokenizer, "Be brief.", 3, 0)
    for text in ("boats", "nets"):
        chat.append({"role": "user", "content": text})
        ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        chat.append({"role": "assistant", "content": continued(model, tokenizer, ids, 3)})
        assert said(talk, text) == chat[-1]["content"] + CUT
    assert talk.turns == chat[1:]


def test_a_full_context_loses_its_oldest_turns_and_says_so(tokenizer, caplog):
    talk = Conversation(tiny.model(), tokenizer, None, 2, 0)
    for number in range(3):
        said(talk, f"{number}" * 30)
    assert "forgets the first 2 turns" in caplog.text and talk.turns[0]["content"] != "0" * 30
    before = list(talk.turns)
    with pytest.raises(ValueError, match="this model allows 128"):
        said(talk, "7" * 200)
    assert talk.turns == before


def test_without_a_template_each_line_is_continued(tokenizer):
    model, plain = tiny.model(), copy.deepcopy(tokenizer)
    plain.chat_template = None
    talk, expected = (
        Conversation(model, plain, None, 4, 0),
        continued(model, plain, plain.encode("The heron"), 4) + CUT,
    )
    assert said(talk, "The heron") == said(talk, "The heron") == expected


@pytest.mark.parametrize(
    "template", [None, "{{ messages[-1].content }}", "{{ raise_exception('no system role') }}"]
)
def test_a_system_prompt_is_never_dropped(template, tokenizer):
    other = copy.deepcopy(tokenizer)
    other.chat_template = template
    with pytest.raises(ValueError, match="leave out --system"):
        Conversation(tiny.model(), other, "Be brief.", 4, 0)


def test_the_command_on_a_saved_model(model_folder, tokenizer, tmp_path, capsys, monkeypatch):
    qat.prepare(model := tiny.model(), qat.LayerSpec("int2"))
    qat.save(model, tmp_path, tokenizer=tokenizer)

    def chat(*flags):
        monkeypatch.setattr("sys.stdin", io.StringIO("boats\n"))
        status = qat.main(["chat", str(tmp_path), "--max-tokens=40", *flags])
        return capsys.readouterr()[status]

    assert "name it as --reference" in chat("--which=float")
    ours, theirs = chat(), chat("--which=float", f"--reference={model_folder}")
    assert (
        chat("--which=both", f"--reference={model_folder}") == f"float: {theirs}quantized: {ours}"
    )
    first, again, other = (chat("--temperature=9", f"--seed={seed}") for seed in (0, 0, 1))
    assert first == again and len({ours, theirs, first, other}) == 4
    assert "\\x" in first + other and not set(first + other) & set(map(chr, range(9)))
