"""This module finds what a chat template leaves out of a chat.

Each text and each tool's name is replaced by a numbered marker, which the rendered chat must show.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from qat.data.messages import ROLES, Message
from qat.data.rendering import MARKER, TEMPLATE_ADVICE, Renderer

_NUMBERED_MARKER = re.compile(rf"{MARKER}(\d+)Z")
_RESULT_ROLES = ("tool", "environment")


def check_omissions(
    messages: Sequence[Message],
    options: Mapping[str, Any],
    renderer: Renderer,
    note: Callable[[str], None],
) -> None:
    """Refuse a chat whose tools, calls or results the template omits, and `note` other omissions.

    A model that learned the answers without those would learn to invent results.
    """
    marked, call_numbers = _with_markers(messages)
    if call_numbers and not call_numbers <= _numbers_in(renderer.render(marked, options)):
        raise ValueError(f"the chat template leaves out tool calls; {TEMPLATE_ADVICE}")

    # Some templates write the system prompt and the tools only if a question comes last.
    while marked and marked[-1]["role"] == "assistant":
        marked.pop()
    if not marked:
        return
    text = renderer.render(marked, options, prompt=True)
    _check_turns(marked, _numbers_in(text), note)

    tools = options.get("tools")
    if tools and not _system_prompt_names(tools, messages):
        text_without_tools = renderer.render(marked, {**options, "tools": None}, prompt=True)
        if text == text_without_tools:
            raise ValueError(f"the chat template leaves out the list of tools; {TEMPLATE_ADVICE}")


def _with_markers(messages: Sequence[Message]) -> tuple[list[Message], set[int]]:
    """Return the chat with markers, and the numbers of those that stand for tool calls.

    The marker in another role's turn has the index of that message. The calls' numbers follow.
    """
    marked = []
    call_numbers: set[int] = set()
    for index, message in enumerate(messages):
        if message["role"] != "assistant":
            message = message | {"content": _marker(index)}
        elif "tool_calls" in message:
            calls = []
            for call in message["tool_calls"]:
                number = len(messages) + len(call_numbers)
                call_numbers.add(number)
                calls.append(call | {"function": call["function"] | {"name": _marker(number)}})
            message = message | {"tool_calls": calls}
        marked.append(message)
    return marked, call_numbers


def _check_turns(
    messages: Sequence[Message], rendered_indices: set[int], note: Callable[[str], None]
) -> None:
    for index, message in enumerate(messages):
        role = message["role"]
        if role == "assistant":
            continue
        if index in rendered_indices:
            if role not in ROLES and role not in _RESULT_ROLES:
                note(f"turns of the unknown role {role!r}, not learned")
        elif role in _RESULT_ROLES:
            raise ValueError(
                f"the chat template leaves out the results of tools; {TEMPLATE_ADVICE}"
            )
        else:
            note(f"turns of {role!r} that the chat template leaves out")


def _system_prompt_names(tools: Sequence[dict[str, Any]], messages: Sequence[Message]) -> bool:
    """Return whether the chat's own system prompt names all of its tools."""
    system = "".join(message["content"] for message in messages if message["role"] == "system")
    names = [tool.get("function", tool).get("name") for tool in tools]
    return all(name and f'"{name}"' in system for name in names)


def _marker(number: int) -> str:
    return f"{MARKER}{number}Z"


def _numbers_in(text: str) -> set[int]:
    return {int(number) for number in _NUMBERED_MARKER.findall(text)}
