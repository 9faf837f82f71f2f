"""Chats in the layouts that people keep them in, as plain messages."""

import json
from collections.abc import Callable, Iterable
from typing import Any

from qat.data.columns import CHATS, SYSTEMS, TOOLS, Cells, none_for_nan, text_of
from qat.data.sources import TOO_DEEP

Message = dict[str, Any]

ROLES = {
    "system": ("developer",),
    "user": ("human", "prompter", "customer"),
    "assistant": ("ai", "gpt", "chatgpt", "bot", "chatbot", "model", "agent"),
    "tool": ("function", "observation", "ipython"),
}
REASONING = ("reasoning_content", "thinking", "reasoning", "thought")
ROLE_KEYS = ("role", "from", "speaker", "author", "sender", "type")
CONTENT_KEYS = ("content", "value", "text", "parts", "message", "utterance")

# These are roles of messages in some layouts, and types of their parts in others.
_CALLS = ("tool_call", "function_call", "tool_use", "functioncall", "tool-call")
_RESULTS = ("tool_result", "tool_response", "function_response", "function_call_output")
_RESULTS += ("functionresponse", "tool-result")
_ROLE_OF = {name: role for role, names in ROLES.items() for name in names}
_ROLE_OF |= dict.fromkeys(_CALLS, "assistant") | dict.fromkeys(_RESULTS, "tool")


def chat_of(cells: Cells, columns: tuple[str, ...]) -> list[object] | None:
    """The messages, as they are given, if these columns hold a chat."""
    if missing := [name for name in columns if name not in cells]:
        raise ValueError(f"this row has no {missing[0]!r}")
    first = cells[columns[0]]
    if columns[0] in CHATS and isinstance(first, str) and first.strip():
        first = _decoded(first, list, f"{columns[0]!r} is not a list of messages in JSON")
    if len(columns) == 1:
        return introduced(first, cells) if isinstance(first, list) else None

    answer = cells[columns[1]]
    if not isinstance(first, list) and not _are_messages(answer):
        return None
    if not isinstance(first, list):
        first = [{"role": "user", "content": first}]
    if not isinstance(answer, list):
        answer = [answer if _are_messages(answer) else {"role": "assistant", "content": answer}]
    # Preference data often repeats the prompt in the column of the answers.
    if len(answer) > 1 and _role_of(answer[0]) in ("system", "user"):
        return introduced(answer, cells)
    return introduced([*first, *answer], cells)


def introduced(messages: list[object], cells: Cells) -> list[object]:
    """After the system prompt and the earlier turns that a row has in columns of their own."""
    own = [message for message in messages[:1] if _role_of(message) == "system"]
    prompts = (_joined(cells[name], {}) for name in SYSTEMS if _filled(cells.get(name)))
    texts = dict.fromkeys([*prompts, *(plain_message(message)["content"] for message in own)])
    system = [{"role": "system", "content": "\n\n".join(texts)}] if texts else []
    earlier: list[object] = []
    for turn in _listed(cells, "history"):
        pair = zip(("user", "assistant"), turn, strict=True) if _is_pair(turn) else ()
        earlier += [{"role": role, "content": text} for role, text in pair] or [turn]
    return [*system, *earlier, *messages[len(own) :]]


def tools_of(cells: Cells) -> list[dict[str, Any]] | None:
    """In OpenAI's layout, which templates expect."""
    tools = [
        _decoded(tool, dict, "a tool is not a JSON object")
        for name in TOOLS
        for tool in _listed(cells, name)
    ]
    return [_tool(tool) for tool in tools] or None


def plain_messages(
    given: Iterable[object], check_part: Callable[[dict[str, Any]], None]
) -> list[Message]:
    """Each as `plain_message` gives it, with a message of its own for each result of a tool.

    `check_part` sees each part of an assistant's message.
    """
    messages: list[Message] = []
    for item in given:
        fields = _fields(item)
        key = next((key for key in CONTENT_KEYS if isinstance(fields.get(key), list)), None)
        parts = fields[key] if key else []
        if _role_of(item) == "assistant":
            for part in parts:
                if isinstance(part, dict):
                    check_part(part)
        if key and any(_kind(part) in _RESULTS for part in parts):
            messages += [_result(part) for part in parts if _kind(part) in _RESULTS]
            item = fields | {key: [part for part in parts if _kind(part) not in _RESULTS]}
            if not item[key]:
                continue
        message = plain_message(item)
        if _is_call(fields) and messages and messages[-1]["role"] == "assistant":
            # Where a call is a message, it belongs to the turn of the words or the call before it.
            calls = [*messages[-1].get("tool_calls", []), *message["tool_calls"]]
            messages[-1] = message | messages[-1] | {"tool_calls": calls}
        else:
            messages.append(message)
    return messages


def plain_message(given: object) -> Message:
    """With one of `ROLES` if its own is known, text as its content, and objects as arguments."""
    fields, role = _fields(given), _role_of(given)
    if fields.get("type") in _RESULTS and "output" in fields:
        return _result(fields)
    keys = [key for key in CONTENT_KEYS if key in fields]
    content = next((fields[key] for key in keys if fields[key] is not None), None)
    message = {
        key: value
        for key, value in fields.items()
        if value not in (None, "") and key not in (*ROLE_KEYS, *keys)
    }
    refusal = message.pop("refusal", None)
    calls = message.pop("tool_calls", None) or message.pop("function_call", None)
    if _is_call(fields) and not keys:  # OpenAI's Responses give a call's fields as the message's
        calls, message = {"id": message.pop("call_id", None)} | message, {}
    elif _is_call(fields):
        calls, content = content, ""
    if role == "tool" and isinstance(content, dict | list) and not _are_parts(content):
        content = json.dumps(content, ensure_ascii=False)
    if role is None or isinstance(content, dict | bool) or not (keys or calls):
        raise ValueError(f"a message needs a 'role' and text as its 'content': {given!r:.80}")
    if calls:
        calls = _decoded(calls, list | dict, "a message's tool calls are not JSON")
    if calls:
        message["tool_calls"] = [*map(_call, calls if isinstance(calls, list) else [calls])]
    text = _joined(refusal if content is None else content, message)
    return {**message, "role": role, "content": text}


def role_named(name: object) -> str | None:
    """One of `ROLES` for any of its names, and any other name in lower case."""
    if not isinstance(name, str) or not name.strip():
        return None
    name = name.strip().casefold()
    return _ROLE_OF.get(name, name)


def _fields(given: object) -> Message:
    if not isinstance(given, dict):
        return {}
    return {str(key).strip().casefold(): none_for_nan(value) for key, value in given.items()}


def _role_of(given: object) -> str | None:
    return role_named(next(filter(None, map(_fields(given).get, ROLE_KEYS)), None))


def _is_call(fields: Message) -> bool:
    return any(fields.get(key) in _CALLS for key in ROLE_KEYS)


def _are_messages(value: object) -> bool:
    first = value[0] if isinstance(value, list) and value else value
    return _role_of(first) in ROLES


def _kind(part: object) -> str:
    """The type of a part of a message. Gemini's parts have it as their only key."""
    if not isinstance(part, dict) or ("text" in part and not part.get("type")):
        return "text"
    return str(part.get("type") or next(iter(part), "text")).casefold()


def _inside(part: dict[str, Any]) -> Message:
    """The fields of a call or a result, which some layouts put under the name of its type."""
    fields = _fields(part)
    inner = fields.get(_kind(part))
    return fields | _fields(inner) if isinstance(inner, dict) else fields


def _joined(content: object, message: Message) -> str:
    """The text of a list of parts. Reasoning and tool calls among them go to `message`."""
    texts = []
    for part in content if isinstance(content, list) else [content]:
        if not isinstance(part, dict):
            texts.append(text_of({"content": part}, "content"))
            continue
        kind = _kind(part)
        if kind in REASONING or part.get("thought") is True:
            thought = _joined(part.get(kind) or part.get("text") or part.get("value"), {})
            message[REASONING[0]] = message.get(REASONING[0], "") + thought
        elif kind in (*_CALLS, "function"):
            message["tool_calls"] = [*message.get("tool_calls", []), _call_in(part)]
        elif kind in ("text", "input_text", "output_text", "refusal"):
            key = next((k for k in ("text", "refusal", "content", "value") if part.get(k)), None)
            texts.append(text_of(part, key) if key else "")
        else:
            raise ValueError(f"a message has a part of the type {kind!r}, which is not text")
    return "".join(texts)


def _call_in(part: dict[str, Any]) -> dict[str, Any]:
    fields = _inside(part)
    if "name" in fields or "function" in fields:
        return _call({key: value for key, value in fields.items() if key not in _CALLS})
    as_text = (fields.get(key) for key in (_kind(part), *CONTENT_KEYS))
    return _call(next(filter(None, as_text), fields))


def _call(given: object) -> dict[str, Any]:
    call = dict(_decoded(given, dict, "a tool call is not a JSON object"))
    function = call.get("function") or call
    if not isinstance(function, dict) or not isinstance(name := function.get("name"), str):
        raise ValueError(f"a tool call needs a 'name': {given!r:.80}")
    keys = ("arguments", "parameters", "args", "input")
    given_as = (none_for_nan(holder.get(key)) for holder in (function, call) for key in keys)
    arguments: Any = next(filter(_filled, given_as), {})
    arguments = _decoded(arguments, dict, f"the arguments of {name!r} are not a JSON object")
    others = {k: v for k, v in call.items() if k not in ("name", *keys) and v is not None}
    return {**others, "type": "function", "function": {"name": name, "arguments": arguments}}


def _result(part: dict[str, Any]) -> Message:
    """A tool's message, from a part that holds its result."""
    fields = _inside(part)
    keys = ("content", "output", "response", "result", "text", "value", _kind(part))
    content = next((fields[key] for key in keys if fields.get(key) is not None), "")
    ids = (fields.get(key) for key in ("tool_call_id", "tool_use_id", "call_id", "id"))
    message = {"role": "tool", "content": content, "name": fields.get("name")}
    return plain_message(message | {"tool_call_id": next(filter(None, ids), None)})


def _tool(given: dict[str, Any]) -> dict[str, Any]:
    if "name" not in given or given.get("type", "function") != "function":
        return given
    # Anthropic's layout has another name for the parameters.
    names = {"input_schema": "parameters"}
    function = {names.get(key, key): value for key, value in given.items() if key != "type"}
    return {"type": "function", "function": function}


def _listed(cells: Cells, name: str) -> list[Any]:
    given = cells[name] if _filled(cells.get(name)) else []
    found = _decoded(given, list | dict, f"{name!r} is not a list in JSON")
    return found if isinstance(found, list) else [found]


def _decoded(value: object, kind: Any, problem: str) -> Any:
    """A table's cell holds JSON as text, and so do OpenAI's arguments."""
    try:
        value = json.loads(value) if isinstance(value, str) else value
    except json.JSONDecodeError:
        raise ValueError(problem) from None
    except RecursionError:
        raise ValueError(f"{problem}: {TOO_DEEP}") from None
    if not isinstance(value, kind):
        raise ValueError(problem)
    return value


def _filled(value: object) -> bool:
    return bool(value.strip() if isinstance(value, str) else value)


def _is_pair(turn: object) -> bool:
    return isinstance(turn, list) and len(turn) == 2


def _are_parts(content: dict[Any, Any] | list[Any]) -> bool:
    parts = [isinstance(p, dict) and "text" in p and p.keys() <= {"type", "text"} for p in content]
    return bool(parts) and all(parts)
