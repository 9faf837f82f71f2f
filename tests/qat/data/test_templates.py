"""Every chat template that TRL ships, against transformers' own rendering."""

import copy
import re
from datetime import datetime
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import pytest

import tiny
from qat.data.rendering import Renderer
from qat.data.templates import Chat

FOLDER = Path(find_spec("trl").origin).parent / "chat_templates"
NAMES = sorted(path.stem for path in FOLDER.glob("*.jinja"))

# The tokens at which these families' published models stop, after an answer or after a call.
STOPS = {
    "cohere": "<|END_OF_TURN_TOKEN|>",
    "deepseek": "<｜end▁of▁sentence｜>",  # noqa: RUF001
    "diffusion_gemma|gemma4": "<turn|> <|tool_response>",
    "gemma": "<end_of_turn>",
    "glm": "<|user|> <|observation|>",
    "gptoss": "<|return|> <|call|>",
    "idefics|smolvlm": "<end_of_utterance>",
    "inkling": "<|content_model_end_sampling|>",
    "laguna": "</assistant>",
    "llama3": "<|eot_id|>",
    "llava": "</s>",
    "mistral": "<eos>",
    "muse": "<|eot|>",
    "olmo3": "<eos> <|im_end|>",
    "phi3|phi4_mini": "<|end|>",
    "lfm2|nemotron|phi4|qwen|smollm": "<|im_end|>",
}
ONLY_PARTS = ("idefics", "llava", "smolvlm")
PARAMETERS = {"type": "object", "properties": {"port": {"type": "string", "description": "Where"}}}
TOOL = {"name": "tide", "description": "High water", "parameters": PARAMETERS}


def user(text):
    return {"role": "user", "content": text}


def answer(text, **others):
    return {"role": "assistant", "content": text, **others}


def call(port, text="", **others):
    function = {"name": "tide", "arguments": {"port": port}}
    calls = [{"id": port.ljust(9, "0"), "type": "function", "function": function}]
    return answer(text, tool_calls=calls, **others)


def result(port, text):
    return {"role": "tool", "content": text, "name": "tide", "tool_call_id": port.ljust(9, "0")}


def exchanges(count):
    return [m for n in range(count) for m in (user(f"Ask {n}?"), answer(f"Reply {n}."))]


def thinking(thought):
    return {"reasoning_content": thought, "thinking": thought, "reasoning": thought}


CHATS = {
    "plain": exchanges(1),
    "system": [{"role": "system", "content": "Be brief."}, *exchanges(2)],
    "long": exchanges(11),
    "reasoning": [
        *(user("One?"), answer("Alpha.", **thinking("Ponder"))),
        *(user("Two?"), answer("Beta.", **thinking("Muse"))),
    ],
    "calls": [
        *(user("Tide?"), call("Oban"), result("Oban", "high"), answer("At six.")),
        *(user("And?"), call("Wick"), result("Wick", "low"), answer("At ten.")),
    ],
}


@cache
def plain_tokenizer():
    return tiny.tokenizer()


def tokenizer_with(name):
    tokenizer = copy.copy(plain_tokenizer())
    tokenizer.chat_template = (FOLDER / f"{name}.jinja").read_text(encoding="utf-8")
    return tokenizer


def rendered(name, chat, **options):
    """By transformers alone, from the forms that the family's own documentation asks for."""
    chat = copy.deepcopy(chat)
    for message in chat:
        if name.startswith(ONLY_PARTS):
            message["content"] = [{"type": "text", "text": message["content"]}]
        if "tool_calls" in message and re.match("deepseek(_r1|v3)", name):
            if "message.get('content') is none" in tokenizer_with(name).chat_template:
                message["content"] = None
            function = message["tool_calls"][0]["function"]
            if "['arguments'] + " in tokenizer_with(name).chat_template:
                function["arguments"] = str(function["arguments"]).replace("'", '"')
    return tokenizer_with(name).apply_chat_template(chat, tokenize=False, **options)


def learned(name, chat, **options):
    """Each learned answer with all that precedes it, and the notes on what was left out."""
    notes = []
    samples = Chat(chat, options, Renderer(tokenizer_with(name)), notes.append).samples()
    pairs = [(s.text[:start], s.text[start:end]) for s in samples for start, end in s.learned]
    return pairs, notes


def test_trl_ships_templates():
    assert len(NAMES) > 20


@pytest.mark.parametrize("name", NAMES)
def test_an_answer_is_learned_after_its_generation_prompt_up_to_its_stop(name):
    stops = next(tuple(v.split()) for family, v in STOPS.items() if re.match(family, name))
    for kind, chat in CHATS.items():
        try:
            whole = rendered(name, chat)
        except Exception:
            whole = ""
        if kind == "calls" and not all(word in whole for word in ("Oban", "high")):
            with pytest.raises(ValueError, match="--chat-template FILE"):
                learned(name, chat)
            continue
        pairs, notes = learned(name, chat)
        places = [n for n, message in enumerate(chat) if message["role"] == "assistant"]
        assert len(pairs) == len(places), kind
        for place, (prompt, written) in zip(places, pairs, strict=True):
            message, earlier = chat[place], chat[:place]
            if kind == "system" and "Be brief." not in whole:
                earlier = [user("Be brief.\n\nAsk 0?"), *earlier[2:]]
            switches = [{}]
            if kind == "reasoning":  # a prompt that rules out reasoning is not that of this answer
                switches += [{"enable_thinking": True}, {"thinking": True}]
            prompts = [rendered(name, earlier, add_generation_prompt=True, **s) for s in switches]
            assert prompt in prompts, (kind, place)
            assert written.endswith(stops), (kind, written)
            assert sum(map(written.count, stops)) == 1, (kind, written)
            assert message["content"] in written and "Ask" not in written, (kind, written)
            if "tool_calls" in message:
                assert message["tool_calls"][0]["function"]["arguments"]["port"] in written
            if kind == "reasoning" and message["thinking"] in rendered(name, chat[: place + 1]):
                assert message["thinking"] in written and not notes
            last_turn = prompt[prompt.rfind("?") :] + written
            assert last_turn.rfind("<think>") <= last_turn.rfind("</think>"), (kind, last_turn)
    check_tools_are_shown_or_refused(name)


@pytest.mark.parametrize(
    "name, chat, expected",
    [
        ("glm4moe", CHATS["calls"][:3], "</tool_call><|observation|>»"),
        ("glm4_7", CHATS["plain"], "<|assistant|><think>«</think>Reply 0.<|user|>»"),
        ("gemma4_v10", CHATS["plain"], "model\n<|channel>thought\n<channel|>«Reply 0.<turn|>»"),
        (
            "gemma4_v10",
            CHATS["reasoning"],
            "model\n«<|channel>thought\nMuse\n<channel|>Beta.<turn|>»",
        ),
        ("qwen3_5_nothink", CHATS["reasoning"], "<think>\n«Muse\n</think>\n\nBeta.<|im_end|>»"),
        ("olmo3_think", CHATS["reasoning"], "assistant\n<think>«Muse</think>Beta.<eos>»"),
    ],
)
def test_some_templates_in_full(name, chat, expected):
    prompt, written = learned(name, chat)[0][-1]
    assert f"{prompt}«{written}»".endswith(expected)


def check_tools_are_shown_or_refused(name):
    tools, chat = [{"type": "function", "function": TOOL}], CHATS["plain"]
    try:
        prompt = rendered(name, chat[:1], tools=tools, add_generation_prompt=True)
    except Exception:
        prompt = ""
    if "tide" in prompt:
        assert learned(name, chat, tools=tools)[0][0][0] == prompt
    else:
        with pytest.raises(ValueError, match="--chat-template FILE"):
            learned(name, chat, tools=tools)


@pytest.mark.parametrize("name", ["smollm2", "qwen3", "llama3_1", "glm4moe"])
@pytest.mark.parametrize("with_calls", [False, True])
def test_a_long_chat_takes_linear_work(name, with_calls, monkeypatch):
    def messages_rendered(count):
        chat, sizes, tokenizer = exchanges(count), [], tokenizer_with(name)
        if with_calls and name != "smollm2":
            steps = ((call(f"P{n}"), result(f"P{n}", "high")) for n in range(count))
            chat = [user("Tides?"), *(m for step in steps for m in step), answer("All high.")]
        render = tokenizer.apply_chat_template
        tokenizer.apply_chat_template = lambda c, **k: sizes.append(len(c)) or render(c, **k)
        (sample,) = Chat(chat, {}, Renderer(tokenizer), print).samples()
        assert len(sample.learned) == sum(m["role"] == "assistant" for m in chat)
        assert sample.text.startswith(rendered(name, chat))
        return sum(sizes)

    assert messages_rendered(120) < 4.5 * messages_rendered(30)


def test_a_template_that_numbers_its_turns_is_not_judged_by_excerpts():
    tokenizer, chat = copy.copy(plain_tokenizer()), exchanges(12)
    tokenizer.chat_template = (
        "{% for m in messages %}[{{ loop.index }}]{{ m.content }}<eos>{% endfor %}"
        "{% if add_generation_prompt %}[{{ messages | length + 1 }}]{% endif %}"
    )
    (sample,) = Chat(chat, {}, Renderer(tokenizer), print).samples()
    assert sample.text == tokenizer.apply_chat_template(chat, tokenize=False)
    assert [sample.text[a:b] for a, b in sample.learned] == [f"Reply {n}.<eos>" for n in range(12)]


@pytest.mark.parametrize("name, date", [("llama3_2", "05 Mar 2021"), ("gptoss", "2021-03-05")])
def test_a_template_writes_the_date_that_it_is_given(name, date):
    renderer = Renderer(tokenizer_with(name), today=datetime(2021, 3, 5))
    assert date in renderer.render(CHATS["plain"], {})
