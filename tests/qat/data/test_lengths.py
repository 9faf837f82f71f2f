"""No answer is learned without its context, and what is dropped for that is counted."""

import json
from dataclasses import replace

import pytest

import tiny
from qat.data.lengths import fitting_length
from qat.data.options import DataOptions
from qat.data.templates import use_chat_template
from qat.data.text import read_text
from qat.tasks.causal_lm import CausalLM
from qat.tasks.seq2seq import Seq2Seq


def chat(*texts):
    turns = [{"role": ("user", "assistant")[n % 2], "content": t} for n, t in enumerate(texts)]
    return {"messages": turns}


def question(sentences):
    return "Order 9? " + " ".join(tiny.sentences(sentences))


@pytest.fixture(scope="module")
def net():
    return tiny.model(max_position_embeddings=2048)


@pytest.fixture
def options(tmp_path):
    def of_rows(rows, **given):
        (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
        return DataOptions(str(tmp_path / "rows.jsonl"), **{"finetune": True} | given)

    return of_rows


def texts(splits, tokenizer):
    batches = splits.examples.unpadded(range(len(splits.examples)))
    return [tokenizer.decode(batch["input_ids"][0]) for batch in batches]


@pytest.mark.parametrize("as_pair", [False, True])
def test_the_length_follows_the_data(as_pair, options, net, tokenizer):
    row = (
        {"prompt": question(40), "completion": "Here."} if as_pair else chat(question(40), "Here.")
    )
    given = options([row] * 4)
    length = fitting_length(given, net.config, tokenizer)
    splits = read_text(replace(given, seq_len=length), net, tokenizer)
    assert 256 < splits.examples.tokens / 4 <= length < splits.examples.tokens / 4 + 64
    assert all("Order 9?" in t and t.endswith("Here.<eos>") for t in texts(splits, tokenizer))
    assert not splits.left_out and splits.stop_tokens == (tokenizer.eos_token_id,)
    assert fitting_length(given, tiny.model().config, tokenizer) == 128
    assert fitting_length(options([{"text": question(99)}]), net.config, tokenizer) == 256


def test_what_does_not_fit_with_its_context_is_left_out_and_counted(options, net, tokenizer):
    rows = [chat("Who?", "It.", question(20), "Lost."), chat(question(20), "Lost.")] * 3
    given = options([*rows, chat("Who?", question(20))], seq_len=48)
    splits = read_text(replace(given, eval_data=given.data), net, tokenizer)
    assert all(
        t.startswith("<bos>[user]Who?") and "Lost" not in t for t in texts(splits, tokenizer)
    )
    assert splits.left_out == {
        "answers that begin after the first 48 tokens": 6,
        "answers that are cut short at 48 tokens": 1,
    }
    scored = "".join(tokenizer.decode(batch["input_ids"][0]) for batch in splits.evaluation)
    assert scored.count("Lost.") == 6
    with pytest.raises(ValueError, match=r"begin after the first 48 tokens: 4.*raise --seq-len"):
        read_text(options(rows[1:2] * 4, seq_len=48), net, tokenizer)


def test_a_run_that_only_distils_keeps_its_length_and_every_answer(options, net, tokenizer):
    given = options([chat(question(20), "Here.")] * 4, seq_len=48, finetune=False)
    splits = read_text(given, net, tokenizer)
    assert "".join(texts(splits, tokenizer)).count("Here.") == 4
    assert splits.examples.batch([0])["input_ids"].shape == (1, 48)


def test_one_long_chat_does_not_lengthen_the_other_rows(options, net, tokenizer):
    given = options([*[chat("Who?", "It.")] * 100, chat(question(120), "Here.")])
    given = replace(given, seq_len=fitting_length(given, net.config, tokenizer))
    corpus, task = read_text(given, net, tokenizer).examples, CausalLM()
    widths = [task.trimmed(corpus.batch([n]))["input_ids"].shape[1] for n in range(len(corpus))]
    assert given.seq_len == widths.pop() > 1000 and max(widths) == 256
    batch = corpus.batch([0, -1])
    tiny.close(task.loss(net, task.trimmed(batch)), task.loss(net, batch))


def test_the_digest_covers_prompts(options, net, tokenizer):
    first, second = (
        read_text(options([chat(asked, "It.")] * 9, seq_len=32), net, tokenizer) for asked in "xz"
    )
    assert first.fingerprint == second.fingerprint and first.digest != second.digest


def test_only_a_token_that_the_data_uses_needs_a_row(options, net):
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens([f"<extra{n}>" for n in range(tiny.VOCABULARY - len(tokenizer))], True)
    tokenizer.add_tokens(["<picture>"], True)
    assert read_text(options([{"text": question(40)}], seq_len=32), net, tokenizer).order.size
    with pytest.raises(ValueError, match=r"token 384 \(<picture>\).* 384 rows"):
        read_text(options([{"text": "A <picture>"}]), net, tokenizer)


def test_a_target_is_not_learned_from_a_part_of_its_source(options, tokenizer):
    rows = [{"source": question(n), "target": "Here."} for n in (1, 1, 1, 1, 40)]
    given, task, net = options(rows, seq_len=64), Seq2Seq(), tiny.model("t5")
    splits = task.split(given, net, tokenizer)
    assert splits.left_out == {"pairs whose source has more than 64 tokens": 1}
    splits = task.split(replace(given, finetune=False), net, tokenizer)
    assert splits.left_out == {"ends of texts that have more than 64 tokens": 1}
    length = task.fitting_length(given, net.config, tokenizer)
    assert not task.split(replace(given, seq_len=length), net, tokenizer).left_out


@pytest.mark.parametrize("source", ["", "{% for m in messages %}", "Plain words", None])
def test_a_file_that_is_no_chat_template_is_named(source, tmp_path):
    if source is not None:
        (tmp_path / "mine.jinja").write_text(source)
    with pytest.raises(ValueError, match=r"mine\.jinja"):
        use_chat_template(tiny.tokenizer(), tmp_path / "mine.jinja")
