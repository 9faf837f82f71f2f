"""What makes a GGUF file behave like its source: tokens, ends, templates and sampling."""

import json
import re
import subprocess
from functools import cache, partial

import gguf
import pytest
import transformers
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers, trainers

import for_gguf
import qat
import tiny
from for_gguf import exported, fields, needs_llama_cpp
from qat.exporters import exporting
from qat.exporters.gguf import llama_cpp
from qat.exporters.gguf.ollama_template import chat_template
from qat.exporters.gguf.splitting import SPLITS

TEXTS = [
    "The miller's 1234567 apples, DON'T they'LL cost €5.50?",
    "camelCase HTTPServer a/b//\n\n\tif x:\r\n        return  'é' \\n 你好 🙂  ",
    "<|user|>The heron<|end|> mended\n<|user|>\nZoë<|end|><|end|> <tool>x",
]
COMBINING = "हिन्दी में"
_LESSONS = [*tiny.sentences(100), *[*TEXTS[:2], COMBINING] * 20]
_MARKS = ["<|endoftext|>", "<|user|>", "<|end|>"]


def byte_level(*steps, **options):
    core = Tokenizer(models.BPE(**options))
    last = pre_tokenizers.ByteLevel(False, use_regex=not any("Split" in repr(s) for s in steps))
    # Merges that were learned across words tell one way of splitting from another.
    core.pre_tokenizer = pre_tokenizers.ByteLevel(False, use_regex=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    lessons = {"initial_alphabet": alphabet, "show_progress": False, "max_token_length": 4}
    core.train_from_iterator(_LESSONS, trainers.BpeTrainer(vocab_size=500, **lessons))
    core.pre_tokenizer = pre_tokenizers.Sequence([*steps, last])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token=_MARKS[0])


@cache
def _pieces():
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.Metaspace()
    marks = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    trainer = trainers.BpeTrainer(vocab_size=400, special_tokens=marks, show_progress=False)
    core.train_from_iterator(tiny.sentences(100), trainer)
    found = json.loads(core.to_str())["model"]
    return found["vocab"] | {"▁▁": len(found["vocab"])}, [("▁", "▁"), *map(tuple, found["merges"])]


def sentencepiece(cls=transformers.LlamaTokenizer, **options):
    vocab, merges = _pieces()
    return cls(vocab=dict(vocab), merges=merges, add_bos_token=True, **options)


TOKENIZERS = {
    "gpt-2": byte_level,
    "smollm": lambda: byte_level(pre_tokenizers.Digits(individual_digits=True)),
    **{
        name: partial(
            byte_level,
            pre_tokenizers.Split(Regex(pattern), "isolated"),
            ignore_merges=name in ("llama-bpe", "tekken"),
        )
        for pattern, names in SPLITS.items()
        for name in names
    },
    "llama": partial(sentencepiece, legacy=True),
    "gemma": partial(sentencepiece, transformers.GemmaTokenizer),
    "with-eos": partial(sentencepiece, legacy=True, add_eos_token=True),
}


def marked(tokenizer, **options):
    tokenizer.add_tokens([AddedToken(m, normalized=False, special=True, **options) for m in _MARKS])
    tokenizer.add_tokens([AddedToken("<tool>", normalized=False, **options)])
    return tokenizer


def small(**generation):
    net = tiny.model(vocab_size=512, num_hidden_layers=1)
    qat.prepare(net, "q8_0")
    net.generation_config.update(**generation)
    return net


@needs_llama_cpp
@pytest.mark.parametrize("kind", TOKENIZERS)
def test_llama_tokenize_gives_our_tokens(kind, tmp_path, caplog):
    tokenizer = marked(TOKENIZERS[kind]())
    path = exported(small(), tmp_path, tokenizer)
    texts = TEXTS
    if kind in ("tekken", "gpt-4o"):
        assert "ends a word at a combining mark" in caplog.text
    else:
        assert "llama.cpp" not in caplog.text
        texts = [*TEXTS, COMBINING]
    assert fields(path)["tokenizer.ggml.pre"] in (kind, "default")
    for text in texts:
        # There transformers takes a space after a special token for the one that it would add.
        text = text.replace("> ", ">") if kind in ("llama", "with-eos") else text
        assert llama_cpp.tokens(path, text) == tokenizer(text).input_ids


@needs_llama_cpp
def test_phi_3s_special_tokens_swallow_the_spaces_after_them(tmp_path, caplog):
    tokenizer = marked(
        sentencepiece(legacy=True, eos_token=AddedToken("</s>", rstrip=True)), rstrip=True
    )
    path = exported(small(), tmp_path, tokenizer)
    assert llama_cpp.tokens(path, TEXTS[2]) == tokenizer(TEXTS[2]).input_ids
    assert "keeps the spaces" not in caplog.text


def test_tokenizers_that_llama_cpp_follows_only_in_part_are_warned_of(caplog):
    exporting.check(small(), "gguf", marked(sentencepiece(legacy=True)))
    assert not caplog.text
    exporting.check(small(), "gguf", marked(sentencepiece(legacy=False), lstrip=True))
    assert "adds a space after each special token" in caplog.text
    assert "keeps the spaces beside <|endoftext|>" in caplog.text


def test_patterns_are_those_of_real_tokenizers():
    from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX
    from transformers.models.qwen3_5 import tokenization_qwen3_5

    assert SPLITS[PRETOKENIZE_REGEX][0] == "qwen2"
    assert SPLITS[tokenization_qwen3_5.PRETOKENIZE_REGEX][0] == "qwen35"


def test_an_unknown_tokenizer_stops_a_run_before_it_begins(run_settings, tmp_path):
    tokenizer = tiny.tokenizer()
    tokenizer.backend_tokenizer.normalizer = normalizers.Lowercase()
    tokenizer.save_pretrained(tmp_path / "lower")
    with pytest.raises(ValueError, match="Lowercase normalizer"):
        qat.train(**run_settings, tokenizer=str(tmp_path / "lower"), plan="q8_0", export="gguf")
    assert not (tmp_path / "run").exists()
    with pytest.raises(ValueError, match="does not know this tokenizer"):
        exporting.check(small(), "gguf", byte_level(pre_tokenizers.Split(Regex("a+"), "isolated")))


def test_runs_of_spaces_that_gemma_adds_print_as_spaces(tmp_path):
    tokenizer = sentencepiece(transformers.GemmaTokenizer)
    tokenizer.add_tokens([AddedToken("▁▁", normalized=False)])
    types = fields(exported(small(), tmp_path, tokenizer))["tokenizer.ggml.token_type"]
    assert types[tokenizer.convert_tokens_to_ids("▁▁")] == gguf.TokenType.NORMAL


def test_ends_templates_and_sampling_are_carried_over(tmp_path):
    tokenizer = marked(tiny.tokenizer())
    tokenizer.chat_template = {"default": tiny.CHAT_TEMPLATE, "tool_use": "{{ tools }}"}
    ends = tokenizer.convert_tokens_to_ids(["<|end|>", "<eos>", "<|user|>"])
    net = small(eos_token_id=ends, do_sample=True, temperature=0.5, top_k=7)
    found = fields(exported(net, tmp_path, tokenizer))
    assert {found[f"tokenizer.ggml.{key}_token_id"] for key in ("eos", "eot", "eom")} == set(ends)
    assert found["tokenizer.chat_template"] == tiny.CHAT_TEMPLATE
    assert found["tokenizer.chat_template.tool_use"] == "{{ tools }}"
    assert [found[f"general.sampling.{key}"] for key in ("temp", "top_k", "top_p")] == [0.5, 7, 1]
    lines = (tmp_path / "Modelfile").read_text().splitlines()
    stated = 'stop "<|end|>"', 'stop "<|user|>"', "temperature 0.5", "top_k 7", "repeat_penalty 1.0"
    assert {"FROM ./m.gguf", *(f"PARAMETER {line}" for line in stated)} <= set(lines)
    found = fields(exported(small(do_sample=False), tmp_path, tokenizer))
    assert found["general.sampling.temp"] == 0


@needs_llama_cpp
def test_llama_cpp_stops_at_every_end_token(tokenizer, tmp_path):
    ends = tokenizer.convert_tokens_to_ids(list("abcde"))
    path = exported(small(eos_token_id=ends), tmp_path, tokenizer)
    done = subprocess.run(["llama-tokenize", "-m", path, "-p", "a"], capture_output=True)
    found = re.findall(rb"EOG token += (\d+)", done.stderr)
    assert set(map(int, found)) == {*ends, tokenizer.eos_token_id}


@needs_llama_cpp
def test_end_tokens_that_llama_cpp_knows_by_their_text_need_no_key(tmp_path):
    tokenizer = tiny.tokenizer()
    known = ["<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "<|endoftext|>"]
    known += ["<|end_of_text|>", "<end_of_turn>"]
    tokenizer.add_tokens(known, special_tokens=True)
    ends = tokenizer.convert_tokens_to_ids([*known, *"abcde"])
    path = exported(small(eos_token_id=ends), tmp_path, tokenizer)
    done = subprocess.run(["llama-tokenize", "-m", path, "-p", "a"], capture_output=True)
    stops = re.findall(rb"EOG token += (\d+)", done.stderr)
    assert set(map(int, stops)) == {*ends, tokenizer.eos_token_id}


def test_more_end_tokens_than_llama_cpp_stops_at_are_refused(tokenizer):
    net = small(eos_token_id=tokenizer.convert_tokens_to_ids(list("abcdef")))
    with pytest.raises(ValueError, match=r"would not stop at \['f'\]"):
        exporting.check(net, "gguf", tokenizer)


def test_every_stop_reaches_the_modelfile(tmp_path):
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(['<|"|>'], special_tokens=True)
    net = small(eos_token_id=[len(tokenizer) - 1], stop_strings=["\nUser:"])
    exported(net, tmp_path, tokenizer)
    stops = 'stop "<eos>"', 'stop """<|"|>"""', 'stop """\nUser:"""'
    assert all(stop in (tmp_path / "Modelfile").read_text() for stop in stops)


def test_a_template_that_go_cannot_hold_needs_a_new_ollama(tmp_path):
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = "{% for m in messages %}{{ loop.index }}. {{ m.content }}{% endfor %}"
    exported(small(), tmp_path, tokenizer)
    assert "Ollama must be 0.30" in (tmp_path / "m.gguf.md").read_text()
    assert "TEMPLATE" not in (tmp_path / "Modelfile").read_text()


def test_a_family_that_needs_a_new_ollama_keeps_its_own_template(tokenizer, tmp_path, caplog):
    qat.prepare(net := for_gguf.model("ministral3"), "q8_0")
    exported(net, tmp_path, tokenizer)
    assert "Ollama must be 0.30" in caplog.text
    assert "TEMPLATE" not in (tmp_path / "Modelfile").read_text()


def test_gemma_4s_marks_of_thoughts_and_tools_are_printed(tmp_path):
    tokenizer = sentencepiece(transformers.GemmaTokenizer)
    marks = ["<|channel>", '<|"|>', "<turn|>"]
    tokenizer.add_tokens(marks, special_tokens=True)
    types = fields(exported(small(), tmp_path, tokenizer))["tokenizer.ggml.token_type"]
    kinds = [gguf.TokenType(types[index]).name for index in tokenizer.convert_tokens_to_ids(marks)]
    assert kinds == ["USER_DEFINED", "USER_DEFINED", "CONTROL"]


@needs_llama_cpp
def test_chats_keep_their_tokens_where_no_space_follows_a_special_token(tmp_path):
    tokenizer = marked(sentencepiece(legacy=False))
    tokenizer.chat_template = "{% for m in messages %}<|user|>{{ m.content }}<|end|>{% endfor %}"
    chat = [{"role": "user", "content": text} for text in ("The heron", " mended")]
    text = tokenizer.apply_chat_template(chat, tokenize=False)
    path = exported(small(), tmp_path, tokenizer)
    assert llama_cpp.tokens(path, text) == tokenizer(text).input_ids
    assert llama_cpp.tokens(path, " The heron") == tokenizer("The heron").input_ids


def test_ollamas_template_has_the_text_between_the_messages():
    tokenizer = tiny.tokenizer()
    texts = [json.loads(text) for text in re.findall(r'{{ (".*?") }}', chat_template(tokenizer))]
    assert texts == ["[system]", "<eos>[user]", "[user]", *["<eos>[assistant]"] * 2, "<eos>[user]"]
    tokenizer.chat_template = "{% for m in messages %}{{ loop.index }}. {{ m.content }}{% endfor %}"
    assert chat_template(tokenizer) is None


def test_another_modelfile_is_kept(tokenizer, tmp_path):
    (tmp_path / "Modelfile").write_text("FROM ./m.gguf\nSYSTEM mine")
    exported(small(), tmp_path, tokenizer)
    assert (tmp_path / "Modelfile").read_text().endswith("mine")
    assert "TEMPLATE" in (tmp_path / "m.Modelfile").read_text()
