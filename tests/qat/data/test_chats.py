"""The loss falls on what the assistant wrote, after the prompt that it would get for it."""

import copy
import json
import re
from collections import Counter
from itertools import pairwise

import datasets
import pytest

import tiny
from qat.data import tokens
from qat.data.samples import Interpreter
from qat.data.sources import Source

# Each has the traits of the family that it is named for.
TEMPLATES = {
    # Reasoning stays only after the last question, and the last turn gets an empty block.
    "qwen3": """
        {% set last = namespace(question=0) %}
        {% for m in messages %}{% if m.role == 'user' %}
            {% set last.question = loop.index %}{% endif %}{% endfor %}
        {% if tools %}<open>system¶{{ tools | tojson }}<close>¶{% endif %}
        {% for m in messages %}<open>{{ m.role }}¶
            {% set parts = m.content.split('</think>') %}
            {% set thought = m.reasoning_content or parts[:-1] | join | replace('<think>', '') %}
            {% if m.role == 'assistant' and loop.index > last.question and (thought or loop.last) %}
                <think>¶{{ thought | trim }}¶</think>¶¶{% endif %}
            {{ parts[-1] | trim }}
            {% for c in m.tool_calls %}
                <call>{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}
            <close>¶{% endfor %}
        {% if add_generation_prompt %}<open>assistant¶
            {% if enable_thinking is false %}<think>¶¶</think>¶¶{% endif %}{% endif %}""",
    # A system turn of its own, trimmed content, and no words beside a call.
    "llama3": """
        {{ bos_token }}<open>system¶¶Today is Monday.{{ tools | tojson if tools }}<close>
        {% for m in messages %}<open>{{ m.role }}¶¶
            {% if m.tool_calls %}{% set f = m.tool_calls[0].function %}
                <call>{{ f.name }}{{ f.arguments | tojson }}
            {% elif m.role == 'tool' %}{{ m.content | tojson }}
            {% else %}{{ m.content | trim }}{% endif %}<close>{% endfor %}
        {% if add_generation_prompt %}<open>assistant¶¶{% endif %}""",
    # No system role, no tools, another name for the assistant, and a line end after each turn.
    "gemma": """
        {{ bos_token }}{% for m in messages %}
            {% if (m.role == 'user') != (loop.index is odd) %}
                {{ raise_exception('roles must alternate') }}{% endif %}
            <open>{{ 'user' if m.role == 'user' else 'model' }}¶{{ m.content | trim }}<close>¶
        {% endfor %}{% if add_generation_prompt %}<open>model¶{% endif %}""",
    # No header for the assistant. The system prompt shows only in a question that comes last.
    "mistral": """
        {{ bos_token }}{% for m in messages %}
            {% if m.role == 'user' %}<open>{{ tools | tojson if tools }}
                {{ messages[0].content ~ '\\n' if loop.last and messages[0].role == 'system' }}
                {{ m.content }}</open>
            {% elif m.role == 'tool' %}<open>{{ m.content }}</open>
            {% elif m.role == 'assistant' %}{{ m.content }}{% for c in m.tool_calls %}
                <call>{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}<close>
            {% endif %}{% endfor %}""",
    # It strips all reasoning, opens the block itself, and takes arguments only as text.
    "r1": """
        {{ bos_token }}{{ tools | tojson if tools }}{% for m in messages %}
            {% if m.role == 'assistant' %}<open>assistant{{ m.content.split('</think>')[-1] }}
                {% for c in m.tool_calls %}
                    {{ '<call>' + c.function.name + c.function.arguments }}{% endfor %}<close>
            {% elif m.role in ('system', 'user', 'tool') %}<open>{{ m.role }}{{ m.content }}
            {% endif %}{% endfor %}
        {% if add_generation_prompt %}<open>assistant<think>¶{% endif %}""",
    # Channels; only the last answer keeps its reasoning, and ends in the token that stops.
    "gpt-oss": """
        {{ tools | tojson if tools }}{% for m in messages %}<open>{{ m.role }}
            {% if m.tool_calls %}{% set f = m.tool_calls[0].function %}
                <call>{{ f.name }}{{ f.arguments | tojson }}<close>
            {% elif m.role != 'assistant' %}<say>{{ m.content }}<pause>
            {% else %}{% if loop.last and m.thinking %}
                    :aside<say>{{ m.thinking }}<pause><open>assistant{% endif %}
                :final<say>{{ m.content }}{{ '<close>' if loop.last else '<pause>' }}
            {% endif %}{% endfor %}{% if add_generation_prompt %}<open>assistant{% endif %}""",
    # The whole chat ends in a further token.
    "phi3": """
        {% for m in messages %}<open>{{ m.role }}¶{{ m.content }}<close>¶{% endfor %}
        {{ '<open>assistant\\n' if add_generation_prompt else eos_token }}""",
    # A turn ends only by the next one's role.
    "glm": """
        {% for m in messages %}{{ '<say>' if m.role == 'assistant' else '<close>' }}¶{{ m.content }}
        {% endfor %}{% if add_generation_prompt %}<say>¶{% endif %}""",
}
WITH_TOOLS = ["qwen3", "llama3", "mistral", "r1", "gpt-oss"]
FUNCTION = {"name": "tide", "description": "High water", "parameters": {"type": "object"}}
ARGUMENTS = {"port": 'Tromsø "north"', "days": 2}


@pytest.fixture(scope="module")
def using():
    plain = tiny.tokenizer()
    plain.add_tokens(["<open>", "</open>", "<close>", "<pause>", "<say>", "<call>"], True)

    def with_template(name):
        tokenizer = copy.copy(plain)
        # Jinja would trim a line end after a tag, so each is written as an expression.
        source = re.sub(r"\n *", "", TEMPLATES.get(name, ""))
        tokenizer.chat_template = source.replace("¶", "{{ '\\n' }}") or None
        return tokenizer

    return with_template


@pytest.fixture
def read(using, tmp_path):
    """Each sample of some rows, with its learned tokens between « and »."""

    def marked(template, *rows, name="chats.jsonl", counts=None, **options):
        tokenizer, found = using(template), []
        if rows:
            (tmp_path / name).write_text("\n".join(map(json.dumps, rows)))
        source, counts = Source(str(tmp_path / name)), Counter() if counts is None else counts
        for piece in tokens.pieces_of(source, Interpreter(tokenizer, **options), counts):
            learned = (piece.tokens & tokens.LEARNED != 0).tolist()
            cuts = [0, *(n for n in range(1, len(learned)) if learned[n] != learned[n - 1]), None]
            parts = [
                ("«{}»" if learned[a] else "{}").format(
                    tokenizer.decode((piece.tokens[a:b] & tokens.ID).tolist())
                )
                for a, b in pairwise(cuts)
            ]
            found.append("".join(parts))
        return found

    return marked


def chat(*texts, system=None):
    turns = [
        {"role": ("user", "assistant")[n % 2], **(t if isinstance(t, dict) else {"content": t})}
        for n, t in enumerate(texts)
    ]
    return {"messages": [{"role": "system", "content": system}] * bool(system) + turns}


def calling(arguments=ARGUMENTS, **others):
    call = {"id": "1", "type": "function", "function": {"name": "tide", "arguments": arguments}}
    return {"content": None, "tool_calls": [call], **others}


def learned(samples):
    """Without the empty block of reasoning that some templates want before an answer."""
    return re.findall(r"«(?:(?:<think>)?\s*</think>\s*)?(.*?)»", "".join(samples), re.DOTALL)


def written(template, answer):
    return (":final<say>" if template == "gpt-oss" else "") + answer + "<close>"


@pytest.mark.parametrize("template", TEMPLATES)
@pytest.mark.parametrize("answer", ["a", "assistant", "think", "model", "final", "<", "Why?"])
def test_an_answer_is_found_wherever_else_its_words_occur(template, answer, read):
    samples = read(template, chat("Why?", answer, answer, answer, system="Be brief."))
    assert learned(samples) == [written(template, answer)] * 2
    # Each answer follows the system prompt, even where the template drops or refuses that.
    assert all(sample.index("Be brief.") < sample.rindex("«") for sample in samples)


@pytest.mark.parametrize("template", TEMPLATES)
def test_each_answer_follows_the_prompt_that_generation_gets(template, read, using):
    row, prompts = chat("One?", "First", "Two?", "Second", "Three?", "Third"), []
    for sample in read(template, row):
        prompts += [re.sub("[«»]", "", sample[: m.start()]) for m in re.finditer("«", sample)]
    expected = [
        using(template).apply_chat_template(
            row["messages"][:count], tokenize=False, add_generation_prompt=True
        )
        for count in (1, 3, 5)
    ]
    assert prompts == expected


@pytest.mark.parametrize("template", ["qwen3", "llama3", "gemma", "mistral", "phi3"])
def test_a_chat_that_is_not_rewritten_is_one_sample(template, read, using):
    row = chat("One?", "First", "Two?", "Second", "Unanswered?")
    (sample,) = read(template, row)
    text = using(template).apply_chat_template(row["messages"], tokenize=False)
    assert re.sub("[«»]", "", sample) == text
    assert read(template, row, learn_prompts=True) == [f"«{text}»"]


@pytest.mark.parametrize(
    "template, expected",
    [
        ("qwen3", "assistant\n«<think>\n{}\n</think>\n\n{}<close>»\n"),
        ("r1", "assistant<think>\n«{}\n</think>\n\n{}<close>»"),
        ("gpt-oss", "assistant«:aside<say>{}<pause><open>assistant:final<say>{}<close>»"),
    ],
)
@pytest.mark.parametrize(
    "form",
    [
        lambda thought, answer: f"<think>\n{thought}\n</think>\n\n{answer}",
        lambda thought, answer: f"{thought}</think>{answer}",
        lambda thought, answer: {"reasoning_content": thought, "content": answer},
        lambda thought, answer: {"thinking": thought, "content": answer},
        lambda thought, answer: {"content": [{"type": "thinking", "thinking": thought}, answer]},
    ],
)
def test_reasoning_is_learned_in_every_turn_and_is_no_context(template, expected, form, read):
    first, second = read(template, chat("One?", form("Hm", "First"), "Two?", form("Ah", "Second")))
    assert first.endswith(expected.format("Hm", "First")) and first.count("«") == 1
    assert second.endswith(expected.format("Ah", "Second")) and second.count("«") == 1
    assert "First" in second and "Hm" not in second


def test_tags_are_plain_text_to_other_templates_and_within_an_answer(read):
    text = "<think>Hm</think> First"
    assert learned(read("llama3", chat("One?", text))) == [f"{text}<close>"]
    text = "Write <think> and then </think> around it."
    assert learned(read("gpt-oss", chat("One?", text))) == [written("gpt-oss", text)]


def test_a_rows_options_reach_the_template(read):
    row = chat("One?", "First") | {"chat_template_kwargs": {"enable_thinking": False}}
    assert read("qwen3", row)[0].endswith("<think>\n\n</think>\n\n«First<close>»\n")


@pytest.mark.parametrize("template", WITH_TOOLS)
@pytest.mark.parametrize("as_text", [False, True])
def test_a_tool_call_is_learned_and_its_result_is_not(template, as_text, read):
    arguments = json.dumps(ARGUMENTS) if as_text else ARGUMENTS
    result = {"role": "tool", "content": {"at": "06:10"}}
    row = chat("When?", calling(arguments), result, "At dawn.", "Thanks.", "Welcome.")
    row["tools"] = json.dumps([FUNCTION]) if as_text else [{"function": FUNCTION}]
    samples = read(template, row, counts=(counts := Counter()))
    call = f"<call>tide{json.dumps(ARGUMENTS, ensure_ascii=False)}<close>"
    answers = [written(template, text) for text in ("At dawn.", "Welcome.")]
    assert sorted(learned(samples)) == sorted([call, *answers])
    assert all("High water" in sample for sample in samples)
    assert all("06:10" in sample for sample in samples if "At dawn." in sample)
    assert not any("leaves out" in name for name in +counts)


@pytest.mark.parametrize(
    "turn",
    [
        {"function_call": {"name": "tide", "arguments": json.dumps(ARGUMENTS)}},
        {"tool_calls": [{"name": "tide", "args": ARGUMENTS}]},
        {"role": "function_call", "content": json.dumps({"name": "tide", "arguments": ARGUMENTS})},
    ],
)
def test_other_layouts_of_a_call(turn, read):
    assert read("qwen3", chat("When?", turn)) == read("qwen3", chat("When?", calling()))


def test_parquet_adds_no_arguments_of_other_calls(read, tmp_path):
    rows = [chat("When?", calling(arguments)) for arguments in ({"port": "Bergen"}, {"days": 2})]
    datasets.Dataset.from_list(rows).to_parquet(tmp_path / "chats.parquet")
    assert read("qwen3", name="chats.parquet") == read("qwen3", *rows)


PLAIN = chat("Who?", "A heron", system="Be brief.")
SHAREGPT = [{"from": "human", "value": "Who?"}, {"from": "gpt", "value": "A heron"}]


@pytest.mark.parametrize(
    "row",
    [
        {"conversations": SHAREGPT, "system": "Be brief."},
        {"conversations": json.dumps(SHAREGPT), "System_Prompt": "Be brief."},
        PLAIN | {"system": "Be brief."},
        PLAIN | {"system": None, "tools": ""},
        {"instruction": "Who?", "input": "", "output": "A heron", "system": "Be brief."},
        {"question": "Who?", "response": "A heron", "system_prompt": "Be brief."},
        {"prompt": "Who?", "completion": "A heron", "system": "Be brief."},
        chat("Who?", {"role": " AI", "content": "A heron"}, system="Be brief."),
        {"messages": [{"role": "developer", "text": "Be brief."}, *SHAREGPT]},
        chat("Who?", {"role": "model", "parts": [{"text": "A heron"}]}, system="Be brief."),
        chat(
            {"content": [{"type": "input_text", "text": "Who?"}]},
            {"content": ["A ", {"type": "text", "text": None}, {"text": "heron"}]},
            system=[{"type": "text", "text": "Be brief."}],
        ),
    ],
    ids=range(11),
)
def test_layouts_of_one_chat(row, read):
    assert read("qwen3", row) == read("qwen3", PLAIN)


@pytest.mark.parametrize(
    "row, turns",
    [
        ({"instruction": "Add.", "input": "2, 3", "output": 5, "text": "x"}, ["Add.\n\n2, 3", "5"]),
        ({"instruction": "Add.", "context": "2, 3", "response": "5"}, ["Add.\n\n2, 3", "5"]),
        ({"context": "It flew.", "question": "Who?", "answer": "It"}, ["It flew.\n\nWho?", "It"]),
        ({"context": ["A.", "B."], "question": "Who?", "answer": "It"}, ["A.\n\nB.\n\nWho?", "It"]),
        ({"instruction": "C", "output": "D", "history": [["A", "B"]]}, ["A", "B", "C", "D"]),
    ],
)
def test_a_request_is_a_chat_if_the_model_has_a_template(row, turns, read):
    assert read("llama3", row) == read("llama3", chat(*turns))
    assert read(None, row) == ["<bos>{}\n\n«{}<eos>»".format("\n\n".join(turns[:-1]), turns[-1])]


def test_a_prompt_is_taken_as_it_is(read):
    assert read("llama3", {"prompt": "2+3=", "completion": "5"}) == ["<bos>2+3=«5<eos>»"]


@pytest.mark.parametrize("name", ["chats.jsonl.txt", "chats.txt", "chats", "chats.jsonl (1)"])
def test_rows_are_read_as_rows_under_any_name(name, read, tmp_path):
    expected = read("qwen3", PLAIN, PLAIN)
    assert read("qwen3", PLAIN, PLAIN, name=name) == expected
    (tmp_path / name).write_text(json.dumps([PLAIN, PLAIN], indent=1))
    assert read("qwen3", name=name) == expected


def test_a_spreadsheets_text_file_is_a_table_and_other_text_stays_text(read, tmp_path):
    (tmp_path / "a.txt").write_text("Question\tAnswer\nWho?\tA heron\n", "utf-16")
    assert read("qwen3", name="a.txt") == read("qwen3", chat("Who?", "A heron"))
    for text in ("[1] A note", '{"port": 80}', "Text, as ever, is text", "{braces} first"):
        (tmp_path / "b.txt").write_text(text)
        assert read("qwen3", name="b.txt") == [f"«<bos>{text}<eos>»"]


@pytest.mark.parametrize(
    "template, turns, note, kept",
    [
        ("llama3", [calling(content="Wait.")], "words beside a tool call that the chat", 1),
        ("llama3", [{"content": "It", "thinking": "Hm"}], "turns whose reasoning the chat", 1),
        ("r1", [{"role": "critic", "content": "No."}], "turns of 'critic' that the chat", 0),
        ("qwen3", [{"role": "Bob", "content": "No."}], "turns of the unknown role 'bob'", 0),
        ("qwen3", [" "], "empty answers", 0),
    ],
)
def test_what_is_not_learned_is_counted_and_placed(template, turns, note, kept, read, caplog):
    row, counts = chat("Who?", *turns, "And?", "Yes"), Counter()
    samples = read(template, chat("Who?", "It"), row, row, counts=counts)
    assert [count for name, count in counts.items() if name.startswith(note)] == [2]
    assert caplog.text.count(f"line 2 has the first of the {note}") == 1
    assert len(learned(samples)) == 3 + 2 * kept


RESULT = {"role": "tool", "content": "06:10"}


@pytest.mark.parametrize(
    "template, row, missing",
    [
        ("phi3", chat("When?", calling(), RESULT, "At dawn."), "tool calls"),
        ("phi3", chat("When?", calling(weight=0), RESULT, "At dawn."), "tool calls"),
        ("phi3", chat("The tide?", calling(content="The tide.")), "tool calls"),
        ("llama3", chat("When?", {"tool_calls": calling()["tool_calls"] * 2}), "tool calls"),
        (
            "mistral",
            chat("When?", "Wait.", RESULT | {"role": "environment"}, "Now."),
            "the results",
        ),
        ("phi3", PLAIN | {"tools": [FUNCTION]}, "the list of tools"),
        (
            "phi3",
            chat("When?", {"content": "", "function_calls": "tide()"}),
            "the 'function_calls'",
        ),
    ],
)
def test_tools_that_the_template_leaves_out_are_refused(template, row, missing, read):
    with pytest.raises(ValueError, match=f"line 2: .*leaves out {missing}.*--chat-template FILE"):
        read(template, PLAIN, row)


def test_columns_that_go_unread_are_named_and_counted(read, caplog):
    row = PLAIN | {"id": "a7", "source": "the web", "documents": ["A tide table"]}
    read("phi3", row, counts=(counts := Counter()))
    assert "'documents'." in caplog.text
    assert +counts == {"cells of the column 'documents', which is not read": 1}


def test_a_turn_without_weight_is_context_and_a_greeting_is_learned(read):
    row = chat("One?", {"content": "Wrong", "weight": 0}, "Sure?", "Right")
    assert learned(read("qwen3", row)) == ["Right<close>"]
    row = {"messages": chat("", "Hello", "Who?", "It")["messages"][1:]}
    assert learned(read("llama3", row)) == ["Hello<close>", "It<close>"]


@pytest.mark.parametrize(
    "turn, message",
    [
        (calling('{"port": '), "the arguments of 'tide' are not a JSON object"),
        ({"tool_calls": [{"function": {}}]}, "a tool call needs a 'name'"),
        ({"content": [{"type": "image", "text": None}]}, "a part of the type 'image'"),
        ({"content": {"a": 1}}, "a message needs"),
        ({"role": 3, "content": "It"}, "a message needs"),
    ],
)
def test_a_broken_turn_is_named(turn, message, read):
    with pytest.raises(ValueError, match=f"line 2: .*{message}"):
        read("qwen3", PLAIN, chat("Who?", turn))


def corrected(**marks):
    return chat("2+2?", {"content": "Five", **marks}, "No.", "Four")


@pytest.mark.parametrize(
    "mark",
    [
        *({key: 0.0} for key in ("weight", "loss_weight", "loss_scale", "loss_mask", "label")),
        *({key: False} for key in ("train", "training", "trainable", "loss", "label")),
        {"masked": True},
        {"Train": "False"},
    ],
    ids=str,
)
@pytest.mark.parametrize("learn_prompts", [False, True])
def test_a_turn_that_is_marked_as_unwanted_is_only_context(mark, learn_prompts, read):
    counts = Counter()
    samples = read("llama3", corrected(**mark), counts=counts, learn_prompts=learn_prompts)
    assert learned(samples) == ["Four<close>"] and "Five" in samples[0]
    assert +counts == {"answers that are marked as context only": 1}


@pytest.mark.parametrize(
    "keys",
    [
        {"weight": 1, "train": True, "masked": False, "eot": True, "label": None},
        {"weight": float("nan"), "tool_calls": float("nan"), "reasoning_content": float("nan")},
        {"name": "Ada", "id": 7, "timestamp": "noon", "toxic": False, "turn_identifier": 1},
    ],
    ids=range(3),
)
def test_harmless_keys_of_a_turn_change_nothing(keys, read):
    assert read("qwen3", corrected(**keys)) == read("qwen3", corrected())


@pytest.mark.parametrize(
    "row, key",
    [
        (corrected(weight=0.5), "weight"),
        (corrected(mask=1), "mask"),
        (corrected(use=False), "use"),
        (corrected(train_detail=[{"begin_offset": 0, "train": False}]), "train_detail"),
        (chat("2+2?", {"content": [{"text": "Five", "train": False}]}), "train"),
        (PLAIN | {"loss_weight": 2}, "loss_weight"),
        (PLAIN | {"use_for_training": False}, "use_for_training"),
        (PLAIN | {"mask": "Assistant"}, "mask"),
        (PLAIN | {"label": 0}, "label"),
        ({"prompt": "2+2?", "chosen": "Four", "rejected": "Five"}, "rejected"),
        ({"conversations": SHAREGPT[:1], "chosen": SHAREGPT[1], "rejected": SHAREGPT[1]}, "chosen"),
        (PLAIN | {"rejected_response": "Five"}, "rejected_response"),
    ],
    ids=range(12),
)
def test_a_mark_that_cannot_be_honoured_is_refused_by_its_key(row, key, read):
    with pytest.raises(ValueError, match=f"line 1: .*'{key}'"):
        read("qwen3", row)


@pytest.mark.parametrize("key", ["label", "kto_tag", "train", "weight"])
@pytest.mark.parametrize("as_pair", [False, True])
def test_a_row_that_is_marked_as_unwanted_is_left_out(key, as_pair, read):
    rows = [{"question": "2+2?", "answer": a} if as_pair else chat("2+2?", a) for a in "54"]
    counts = Counter()
    samples = read("llama3", rows[0] | {key: False}, rows[1] | {key: True}, counts=counts)
    assert learned(samples) == ["4<close>"]
    assert +counts == {f"rows that {key!r} marks as unwanted": 1}


def test_ordinary_columns_are_no_marks(read):
    others = {"id": 0, "category": "birds", "score": 0, "skip_prompt_formatting": False}
    assert read("qwen3", PLAIN | others | {"mask": "User"}) == read("qwen3", PLAIN)
    assert len(read("qwen3", *(PLAIN | {"label": number} for number in range(4)))) == 4
    assert read(None, {"text": "A heron", "label": 0, "weight": 2.5}) == ["«<bos>A heron<eos>»"]


def test_the_chosen_answers_of_preference_data_can_be_learned(read):
    good, bad = chat("2+2?", "Four"), chat("2+2?", "Five")
    row = {"prompt": "2+2?", "chosen": good["messages"], "rejected": bad["messages"]}
    expected, flags = read("llama3", good), {"prompt_column": "prompt", "text_column": "chosen"}
    assert read("llama3", row | good) == read("llama3", row, **flags) == expected
    row["chosen"] = good["messages"][1:]
    assert read("llama3", row, **flags) == expected
    with pytest.raises(ValueError, match="--prompt-column prompt"):
        read("llama3", row, text_column="chosen")


def test_the_answers_within_a_prompt_are_context(read):
    *prompt, completion = corrected()["messages"]
    assert learned(read("llama3", {"prompt": prompt, "completion": [completion]})) == [
        "Four<close>"
    ]


def test_nan_is_an_empty_cell(read):
    nan, counts = float("nan"), Counter()
    row = {"instruction": "Who?", "input": nan, "output": "It", "system": nan, "tools": nan}
    rows = row, row | {"output": nan}, row | {"instruction": nan}
    assert read("llama3", *rows, counts=counts) == read("llama3", chat("Who?", "It"))
    assert counts["empty answers"] == counts["answers without a question"] == 1
    assert read(None, {"text": nan}, {"text": "A heron"}) == ["«<bos>A heron<eos>»"]
    assert read("qwen3", chat("When?", calling(content=nan))) == read(
        "qwen3", chat("When?", calling())
    )


def test_a_message_on_each_row(read, tmp_path):
    chats = chat("One?", "First", system="Be brief."), chat("Two?", "Second", system="Be kind.")
    expected = read("qwen3", *chats)
    assert read("qwen3", *(m for row in chats for m in row["messages"])) == expected
    lines = [
        f"{turn},{m['role']},{m['content']},{name},{name}{turn}"
        for turn in (0, 2, 1)
        for name, m in zip("ab", (row["messages"][turn] for row in chats), strict=True)
    ]
    (tmp_path / "log.csv").write_text("\n".join(["turn,speaker,text,ticket_id,id", *lines]))
    assert read("qwen3", name="log.csv") == expected
    people = ({"role": role, "text": "A life"} for role in ("user", "miller", "sailor"))
    assert read("qwen3", *people) == ["«<bos>A life<eos>»"] * 3


def numbered_turns(numbers, **columns):
    """The four messages of two exchanges, with these numbers."""
    messages = chat("One?", "First", "Two?", "Second")["messages"]
    return [m | {"turn": number} | columns for m, number in zip(messages, numbers, strict=True)]


@pytest.mark.parametrize("numbers", [(1.0, 2.0, 3.0, 4.0), (1, 1, 2, 2), ("9", "10", "11", "12")])
def test_messages_on_rows_are_sorted_by_any_kind_of_number(numbers, read):
    rows = numbered_turns(numbers, chat_id=7)
    expected = read("llama3", chat("One?", "First", "Two?", "Second"))
    assert read("llama3", *rows[2:], *rows[:2]) == expected


def test_numbers_that_restart_begin_a_chat(read):
    expected = read("llama3", chat("One?", "First"), chat("Two?", "Second"))
    assert read("llama3", *numbered_turns((0, 1, 0, 1))) == expected


@pytest.mark.parametrize("column", ["conv", "conversation_no", "dialogue_idx", "Session Number"])
def test_names_of_the_column_that_groups_messages(column, read):
    chats = [chat("One?", "First"), chat("Two?", "Second")]
    rows = [m | {column: number} for number, row in enumerate(chats) for m in row["messages"]]
    assert read("llama3", *rows) == read("llama3", *chats)


def test_a_verdict_in_a_table_of_messages_is_honoured(read, tmp_path):
    lines = ["chat_id,role,content,label", "1,user,2+2?,", "1,assistant,5,0"]
    lines += ["2,user,2+2?,", "2,assistant,4,1"]
    (tmp_path / "log.csv").write_text("\n".join(lines))
    assert learned(read("llama3", name="log.csv")) == ["4<close>"]


def test_a_mark_in_camel_case_is_honoured(read):
    rows = [chat("2+2?", "5") | {"lossWeight": 0}, chat("2+2?", "4") | {"lossWeight": 1}]
    assert learned(read("llama3", *rows)) == ["4<close>"]


@pytest.mark.parametrize("key", ["text", "refusal"])
def test_a_second_text_of_a_turn_is_counted(key, read):
    expected = read("llama3", chat("Who?", "It"))
    for value, count in (("Another", 1), ("It", 0), (False, 0), (None, 0)):
        row = chat("Who?", "It")
        row["messages"][-1][key] = value
        counts = Counter()
        assert read("llama3", row, counts=counts) == expected
        assert counts[f"turns whose key {key!r} is not read"] == count


def test_an_unread_object_with_words_is_counted(read):
    counts = Counter()
    others = {"table": {"port": "Bergen"}, "scores": {"length": 3}, "metadata": {"by": "me"}}
    read("llama3", chat("Who?", "It") | others, counts=counts)
    assert +counts == {"cells of the column 'table', which is not read": 1}


TIDE = {"name": "tide", "arguments": ARGUMENTS}


@pytest.mark.parametrize(
    "call, result",
    [
        ({"content": [{"type": "tool_call", "tool_call": TIDE}]}, RESULT),
        ({"content": [{"type": "tool_call", **TIDE}]}, RESULT),
        ({"content": [{"type": "tool_call", "value": json.dumps(TIDE)}]}, RESULT),
        (
            {"content": [{"type": "tool_use", "id": "1", "name": "tide", "input": ARGUMENTS}]},
            {"content": [{"type": "tool_result", "tool_use_id": "1", "content": "06:10"}]},
        ),
        (
            {"parts": [{"functionCall": {"name": "tide", "args": ARGUMENTS}}]},
            {"parts": [{"functionResponse": {"name": "tide", "response": "06:10"}}]},
        ),
        (
            {"role": None, "type": "function_call", "call_id": "1", **TIDE},
            {"role": None, "type": "function_call_output", "call_id": "1", "output": "06:10"},
        ),
        ({"role": "tool_call", "content": json.dumps(TIDE)}, RESULT | {"role": "tool_response"}),
    ],
    ids=range(7),
)
def test_calls_and_results_as_parts(call, result, read):
    expected = read("qwen3", chat("When?", calling(), RESULT, "At dawn."))
    assert read("qwen3", chat("When?", call, result, "At dawn.")) == expected


def test_rows_of_token_ids(read, using):
    question, reply = (using(None).encode(t, add_special_tokens=False) for t in ("Who?", "It<eos>"))
    ids, mask = question + reply, [0] * len(question) + [1] * len(reply)
    labels, expected = [-100] * len(question) + reply, ["Who?«It<eos>»"]
    assert read(None, {"input_ids": ids}) == ["«Who?It<eos>»"]
    assert read(None, {"input_ids": ids, "labels": labels, "text": "Who?It"}) == expected
    assert read(None, {"input_ids": ids, "assistant_masks": mask}) == expected
    padded = {
        "input_ids": [0, *ids],
        "labels": [0, *labels],
        "attention_mask": [0] + [1] * len(ids),
    }
    assert read(None, padded) == expected
    packed = {"input_ids": ids * 2, "completion_mask": mask * 2, "seq_lengths": [len(ids)] * 2}
    assert read(None, packed) == expected * 2
    with pytest.raises(ValueError, match="without a shift"):
        read(None, {"input_ids": ids, "labels": [*labels[1:], -100]})
    with pytest.raises(ValueError, match="whole numbers"):
        read(None, {"input_ids": ["Who"]})


def test_a_prompt_has_the_tokens_that_generation_gives_it(tmp_path):
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = tiny.CHAT_TEMPLATE.replace("]", "] ")
    row = chat("Who?", "painted the boats")
    (tmp_path / "a.jsonl").write_text(json.dumps(row))
    (piece,) = tokens.pieces_of(
        Source(str(tmp_path / "a.jsonl")), Interpreter(tokenizer), Counter()
    )
    prompt = tokenizer.apply_chat_template(row["messages"][:1], add_generation_prompt=True)
    context, answer = (piece.tokens[(piece.tokens & tokens.LEARNED != 0) == on] for on in (0, 1))
    assert (context & tokens.ID).tolist() == prompt["input_ids"]
    assert tokenizer.decode((answer & tokens.ID).tolist()) == "painted the boats<eos>"


@pytest.mark.parametrize("as_chat", [False, True])
def test_a_long_row_is_tokenized_in_pieces(as_chat, read, monkeypatch):
    text, sizes, tokenize = " ".join(tiny.sentences(200)), [], tokens._tokenize
    row = chat(text, text, "And?", text) if as_chat else {"text": text}
    expected = "".join(read("phi3", row))

    def watched(tokenizer, texts, offsets):
        sizes.extend(map(len, texts))
        return tokenize(tokenizer, texts, offsets)

    monkeypatch.setattr(tokens, "_CHUNK_CHARACTERS", 1000)
    monkeypatch.setattr(tokens, "_OVERLAP_CHARACTERS", 100)
    monkeypatch.setattr(tokens, "_tokenize", watched)
    assert "".join(read("phi3", row)).replace("»«", "") == expected
    assert max(sizes) < 1500 < len(text) / 4
