"""Chats in the layouts that people keep them in, as plain messages."""

import json
from typing import Any

from qat.data.columns import CHATS, SYSTEMS, TOOLS, Cells, text_of
from qat.data.sources import TOO_DEEP

Message = dict[str, Any]

ROLES = {
    "system": ("developer",),
    "user": ("human", "prompter", "customer"),
    "assistant": ("ai", "gpt", "chatgpt", "bot", "chatbot", "model", "agent", "function_call"),
    "tool": ("function", "function_response", "tool_response", "observation", "ipython"),
}
REASONING = ("reasoning_content", "thinking", "reasoning", "thought")

_ROLE_OF = {name: role for role, names in ROLES.items() for name in names}
_ROLE_KEYS = ("role", "from", "speaker", "author", "type")
_CONTENT_KEYS = ("content", "value", "text", "parts", "message")


def chat_of(cells: Cells, columns: tuple[str, ...]) -> list[object] | None:
    """The messages, as they are given, if these columns hold a chat."""
    if missing := [name for name in columns if name not in cells]:
        raise ValueError(f"this row has no {missing[0]!r}")
    parts = [cells[name] for name in columns]
    if columns[0] in CHATS and isinstance(parts[0], str) and parts[0].strip():
        parts = [_decoded(parts[0], list, f"{columns[0]!r} is not a list of messages in JSON")]
    if not isinstance(parts[0], list):
        return None
    turns = [p if isinstance(p, list) else [{"role": "assistant", "content": p}] for p in parts]
    return introduced([message for part in turns for message in part], cells)


def introduced(messages: list[object], cells: Cells) -> list[object]:
    """After the system prompt and the earlier turns that a row has in columns of their own."""
    own = [m for m in messages[:1] if isinstance(m, dict) and _role(_fields(m)) == "system"]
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
    return [
        {"type": "function", "function": tool} if "name" in tool and "type" not in tool else tool
        for tool in tools
    ] or None


def plain_message(given: object) -> Message:
    """With one of `ROLES` if its own is known, text as its content, and objects as arguments."""
    message = _fields(given) if isinstance(given, dict) else {}
    role, calling = _role(message), "function_call" in map(message.get, _ROLE_KEYS)
    keys = [key for key in _CONTENT_KEYS if key in message]
    content = next((message[key] for key in keys if message[key] is not None), None)
    message = {k: v for k, v in message.items() if v is not None and k not in (*_ROLE_KEYS, *keys)}
    calls = message.pop("tool_calls", None) or message.pop("function_call", None)
    if calling:
        calls, content = content, ""
    if role == "tool" and isinstance(content, dict | list) and not _are_parts(content):
        content = json.dumps(content, ensure_ascii=False)
    if role is None or isinstance(content, dict | bool) or not (keys or calls):
        raise ValueError(f"a message needs a 'role' and text as its 'content': {given!r:.80}")
    if calls:
        calls = _decoded(calls, list | dict, "a message's tool calls are not JSON")
        message["tool_calls"] = [*map(_call, calls if isinstance(calls, list) else [calls])]
    text = _joined(content, message)
    return {**message, "role": role, "content": text}


def _fields(given: dict[Any, Any]) -> Message:
    return {str(key).strip().casefold(): value for key, value in given.items()}


def _role(message: Message) -> str | None:
    role = next(filter(None, map(message.get, _ROLE_KEYS)), None)
    name = role.strip().casefold() if isinstance(role, str) else None
    return name and _ROLE_OF.get(name, name)


def _joined(content: object, message: Message) -> str:
    """The text of a list of parts. Reasoning among them goes to `message`."""
    texts = []
    for part in content if isinstance(content, list) else [content]:
        if not isinstance(part, dict):
            texts.append(text_of({"content": part}, "content"))
            continue
        kind = part.get("type") or ("text" if "text" in part else next(iter(part), "text"))
        if kind in REASONING:
            thought = _joined(part.get(kind) or part.get("text"), {})
            message[REASONING[0]] = message.get(REASONING[0], "") + thought
        elif kind in ("text", "input_text", "output_text", "refusal"):
            key = next((k for k in ("text", "refusal", "content", "value") if part.get(k)), None)
            texts.append(text_of(part, key) if key else "")
        else:
            raise ValueError(f"a message has a part of the type {kind!r}, which is not text")
    return "".join(texts)


def _call(given: object) -> dict[str, Any]:
    call = dict(_decoded(given, dict, "a tool call is not a JSON object"))
    function = call.pop("function", None) or {k: call.pop(k, None) for k in ("name", "arguments")}
    if not isinstance(function, dict) or not isinstance(name := function.get("name"), str):
        raise ValueError(f"a tool call needs a 'name': {given!r:.80}")
    others = (function.get("parameters"), call.pop("parameters", None), call.pop("args", None))
    arguments: Any = next(filter(_filled, (function.get("arguments"), *others)), {})
    arguments = _decoded(arguments, dict, f"the arguments of {name!r} are not a JSON object")
    return {**call, "type": "function", "function": {"name": name, "arguments": arguments}}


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
