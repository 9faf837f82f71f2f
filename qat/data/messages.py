"""This module converts the many layouts of a chat to plain messages.

A raw message is as the user's file has it. A plain message has a `role`, which is one of `ROLES` if
it is known, text as its `content`, and any tool calls in OpenAI's layout.
"""

import json
from collections.abc import Callable, Iterable
from typing import Any

from qat.data.columns import CHATS, SYSTEMS, Cells, as_list, as_text, first_value, normalized
from qat.data.tools import from_json, is_filled, list_in, plain_call

Message = dict[str, Any]

ROLES = {
    "system": ("developer",),
    "user": ("human", "prompter", "customer"),
    "assistant": ("ai", "gpt", "chatgpt", "bot", "chatbot", "model", "agent"),
    "tool": ("function", "observation", "ipython"),
}
"""Each role maps to its other names."""
REASONING = ("reasoning_content", "thinking", "reasoning", "thought")
CONTENT_KEYS = ("content", "value", "text", "parts", "message", "utterance")
TEXT_KEYS = (*CONTENT_KEYS, "refusal")

_ROLE_KEYS = ("role", "from", "speaker", "author", "sender", "type")
# These are roles of messages in some layouts, and types of their parts in others.
_CALL_TYPES = ("tool_call", "function_call", "tool_use", "functioncall", "tool-call")
_RESULT_TYPES = (
    "tool_result",
    "tool_response",
    "function_response",
    "function_call_output",
    "functionresponse",
    "tool-result",
)
_TEXT_TYPES = ("text", "input_text", "output_text", "refusal")

_ROLE_BY_NAME = {name: role for role, names in ROLES.items() for name in names}
_ROLE_BY_NAME.update(dict.fromkeys(_CALL_TYPES, "assistant"))
_ROLE_BY_NAME.update(dict.fromkeys(_RESULT_TYPES, "tool"))


def chat_of(cells: Cells, columns: tuple[str, ...]) -> list[object] | None:
    """Return the raw messages in one column or in two, or None if they hold no chat."""
    for name in columns:
        if name not in cells:
            raise ValueError(f"this row has no {name!r}")
    messages = cells[columns[0]]
    if columns[0] in CHATS and isinstance(messages, str) and messages.strip():
        messages = from_json(messages, list, f"{columns[0]!r} is not a list of messages in JSON")
    if len(columns) > 1:
        messages = _prompt_with_answer(messages, cells[columns[1]])
    if not isinstance(messages, list):
        return None
    return with_system_and_history(messages, cells)


def with_system_and_history(messages: list[object], cells: Cells) -> list[object]:
    """Return the messages after the system prompt and the history in a row's other columns."""
    system_texts = [_text_in(cells[name], {}) for name in SYSTEMS if is_filled(cells.get(name))]
    if messages and role_of(messages[0]) == "system":
        system_texts.append(_plain_message(messages[0])["content"])
        messages = messages[1:]

    chat: list[object] = []
    if system_texts:
        distinct_texts = dict.fromkeys(system_texts)
        chat.append({"role": "system", "content": "\n\n".join(distinct_texts)})
    for turn in list_in(cells, "history"):
        if isinstance(turn, list) and len(turn) == 2:
            chat.append({"role": "user", "content": turn[0]})
            chat.append({"role": "assistant", "content": turn[1]})
        else:
            chat.append(turn)
    return chat + messages


def plain_messages(
    raw_messages: Iterable[object], check_part: Callable[[dict[str, Any]], None]
) -> list[Message]:
    """Return a chat as plain messages, with a message of its own for each result of a tool.

    `check_part` sees each part of an assistant's message.
    """
    messages: list[Message] = []
    for raw in raw_messages:
        fields = _fields(raw)
        parts_key, parts = _parts_of(fields)
        if role_of(raw) == "assistant":
            for part in parts:
                if isinstance(part, dict):
                    check_part(part)

        results = [part for part in parts if _type_of(part) in _RESULT_TYPES]
        if results:
            messages.extend(map(_result_message, results))
            other_parts = [part for part in parts if _type_of(part) not in _RESULT_TYPES]
            if not other_parts:
                continue
            raw = fields | {parts_key: other_parts}

        message = _plain_message(raw)
        if _is_call(fields) and messages and messages[-1]["role"] == "assistant":
            # Where a call is a message, it belongs to the turn of the words or the call before it.
            turn = messages[-1]
            calls = turn.get("tool_calls", []) + message["tool_calls"]
            messages[-1] = message | turn | {"tool_calls": calls}
        else:
            messages.append(message)
    return messages


def role_of(raw: object) -> str | None:
    """Return the role of a raw message, or None if it has none."""
    return role_named(first_value(_fields(raw), _ROLE_KEYS))


def role_named(name: object) -> str | None:
    """Return one of `ROLES` for any of its names, and any other name in lower case."""
    if not isinstance(name, str) or not name.strip():
        return None
    name = name.strip().casefold()
    return _ROLE_BY_NAME.get(name, name)


def _prompt_with_answer(prompt: object, answer: object) -> list[object] | None:
    """Return a prompt and its answer as one chat, if either of them holds messages."""
    if not isinstance(prompt, list):
        if not _holds_messages(answer):
            return None
        prompt = [{"role": "user", "content": prompt}]
    if not isinstance(answer, list) and not _holds_messages(answer):
        answer = {"role": "assistant", "content": answer}
    answers = as_list(answer)
    # Preference data often repeats the prompt in the column of the answers.
    if len(answers) > 1 and role_of(answers[0]) in ("system", "user"):
        return answers
    return prompt + answers


def _plain_message(raw: object) -> Message:
    """Return one raw message as a plain one, which keeps the keys that are not known."""
    fields = _fields(raw)
    if fields.get("type") in _RESULT_TYPES and "output" in fields:
        return _result_message(fields)
    role = role_of(raw)
    has_content_key = any(key in fields for key in CONTENT_KEYS)
    content = _first_not_none(fields, CONTENT_KEYS)
    if content is None and fields.get("refusal") and not _is_call(fields):
        content = fields.pop("refusal")
    message = _other_fields(fields, content)

    calls = message.pop("tool_calls", None) or message.pop("function_call", None)
    if _is_call(fields) and has_content_key:
        calls = content
        content = ""
    elif _is_call(fields):  # OpenAI's Responses give a call's fields as the message's
        call_id = message.pop("call_id", None)
        calls = {"id": call_id, **message}
        message = {}
    if role == "tool" and isinstance(content, dict | list) and not _are_text_parts(content):
        content = json.dumps(content, ensure_ascii=False)
    if role is None or isinstance(content, dict | bool) or not (has_content_key or calls):
        raise ValueError(f"a message needs a 'role' and text as its 'content': {raw!r:.80}")

    if calls:
        calls = from_json(calls, list | dict, "a message's tool calls are not JSON")
    if calls:
        message["tool_calls"] = [plain_call(call) for call in as_list(calls)]
    text = _text_in(content, message)
    return {**message, "role": role, "content": text}


def _other_fields(fields: Message, content: object) -> Message:
    """Return the filled fields of a message, but for its role and its `content`.

    A second text that differs from the content stays, so that it is counted as unread.
    """
    others = {}
    for key, value in fields.items():
        if value in (None, "") or key in _ROLE_KEYS:
            continue
        is_second_text = isinstance(value, str) and value != content
        if key not in TEXT_KEYS or is_second_text:
            others[key] = value
    return others


def _text_in(content: object, message: Message) -> str:
    """Return the text of a content. Reasoning and tool calls among its parts go to `message`."""
    texts = []
    for part in as_list(content):
        if not isinstance(part, dict):
            texts.append(as_text(part, "content"))
            continue
        part_type = _type_of(part)
        if part_type in REASONING or part.get("thought") is True:
            reasoning = _text_in(first_value(part, (part_type, "text", "value")), {})
            message[REASONING[0]] = message.get(REASONING[0], "") + reasoning
        elif part_type in _CALL_TYPES or part_type == "function":
            message.setdefault("tool_calls", []).append(_call_in(part))
        elif part_type in _TEXT_TYPES:
            texts.append(_text_of_part(part))
        else:
            raise ValueError(f"a message has a part of the type {part_type!r}, which is not text")
    return "".join(texts)


def _text_of_part(part: dict[str, Any]) -> str:
    for key in ("text", "refusal", "content", "value"):
        if part.get(key):
            return as_text(part[key], key)
    return ""


def _call_in(part: dict[str, Any]) -> dict[str, Any]:
    """Return the tool call that a part holds, as fields or as JSON text."""
    fields = _part_fields(part)
    if "name" in fields or "function" in fields:
        return plain_call({key: value for key, value in fields.items() if key not in _CALL_TYPES})
    call_as_text = first_value(fields, (_type_of(part), *CONTENT_KEYS))
    return plain_call(call_as_text or fields)


def _result_message(part: dict[str, Any]) -> Message:
    """Return a tool's message for a part that holds its result."""
    fields = _part_fields(part)
    content_keys = ("content", "output", "response", "result", "text", "value", _type_of(part))
    message = {
        "role": "tool",
        "content": _first_not_none(fields, content_keys),
        "name": fields.get("name"),
        "tool_call_id": first_value(fields, ("tool_call_id", "tool_use_id", "call_id", "id")),
    }
    return _plain_message(message)


def _fields(raw: object) -> Message:
    """Return a message's fields by their keys in lower case. What is no object has none."""
    if not isinstance(raw, dict):
        return {}
    return normalized(raw)


def _parts_of(fields: Message) -> tuple[str, list[Any]]:
    """Return the key under which a message has a list of parts, and the parts, if any."""
    for key in CONTENT_KEYS:
        if isinstance(fields.get(key), list):
            return key, fields[key]
    return "content", []


def _part_fields(part: dict[str, Any]) -> Message:
    """Return the fields of a call or a result, which some layouts nest under the part's type."""
    fields = _fields(part)
    return fields | _fields(fields.get(_type_of(part)))


def _type_of(part: object) -> str:
    """Return the type of a part of a message. Gemini's parts have it as their only key."""
    if not isinstance(part, dict):
        return "text"
    if part.get("type"):
        return str(part["type"]).casefold()
    if "text" in part or not part:
        return "text"
    return str(next(iter(part))).casefold()


def _first_not_none(fields: Message, keys: Iterable[str]) -> Any:
    for key in keys:
        if fields.get(key) is not None:
            return fields[key]
    return None


def _is_call(fields: Message) -> bool:
    """Return whether a whole message is a tool call."""
    return any(fields.get(key) in _CALL_TYPES for key in _ROLE_KEYS)


def _holds_messages(value: object) -> bool:
    """Return whether a value is a message, or a list that starts with one."""
    if isinstance(value, list) and value:
        value = value[0]
    return role_of(value) in ROLES


def _are_text_parts(content: dict[Any, Any] | list[Any]) -> bool:
    """Return whether a tool's result is a list of text parts, and not data of its own."""
    for part in content:
        if not isinstance(part, dict) or "text" not in part or part.keys() - {"type", "text"}:
            return False
    return len(content) > 0
