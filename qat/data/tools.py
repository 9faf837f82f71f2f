"""This module converts tools and tool calls to OpenAI's layout, which chat templates expect."""

import json
from typing import Any

from qat.data.columns import TOOLS, Cells, as_list, none_for_nan
from qat.data.json_rows import TOO_DEEP

_ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")


def tools_of(cells: Cells) -> list[dict[str, Any]] | None:
    """Return the tools that a row offers, or None if it has none."""
    tools = []
    for name in TOOLS:
        for tool in list_in(cells, name):
            tools.append(_plain_tool(from_json(tool, dict, "a tool is not a JSON object")))
    return tools or None


def plain_call(raw_call: object) -> dict[str, Any]:
    """Return a tool call with its name and its arguments, as an object, under `function`."""
    call = from_json(raw_call, dict, "a tool call is not a JSON object")
    function = call.get("function") or call
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise ValueError(f"a tool call needs a 'name': {raw_call!r:.80}")
    name = function["name"]
    problem = f"the arguments of {name!r} are not a JSON object"
    arguments = from_json(_raw_arguments(function, call), dict, problem)

    plain = {}
    for key, value in call.items():
        if key != "name" and key not in _ARGUMENT_KEYS and value is not None:
            plain[key] = value
    plain["type"] = "function"
    plain["function"] = {"name": name, "arguments": arguments}
    return plain


def list_in(cells: Cells, name: str) -> list[Any]:
    """Return the list in a cell, which may be empty, hold JSON text, or hold a single object."""
    if not is_filled(cells.get(name)):
        return []
    return as_list(from_json(cells[name], list | dict, f"{name!r} is not a list in JSON"))


def from_json(value: object, expected_type: Any, problem: str) -> Any:
    """Return a value of `expected_type`, or raise an error that says `problem`.

    Text is parsed first, since a table's cell and OpenAI's arguments hold JSON as text.
    """
    if isinstance(value, str):
        try:
            value = json.loads(value)
        except json.JSONDecodeError:
            raise ValueError(problem) from None
        except RecursionError:
            raise ValueError(f"{problem}: {TOO_DEEP}") from None
    if not isinstance(value, expected_type):
        raise ValueError(problem)
    return value


def is_filled(value: object) -> bool:
    """Return whether a value is neither empty nor blank."""
    if isinstance(value, str):
        return bool(value.strip())
    return bool(value)


def _raw_arguments(function: dict[str, Any], call: dict[str, Any]) -> object:
    for holder in (function, call):
        for key in _ARGUMENT_KEYS:
            if is_filled(none_for_nan(holder.get(key))):
                return holder[key]
    return {}


def _plain_tool(tool: dict[str, Any]) -> dict[str, Any]:
    """Return a tool with its fields under `function`, if it has them at the top."""
    if "name" not in tool or tool.get("type", "function") != "function":
        return tool
    function = {}
    for key, value in tool.items():
        if key == "input_schema":  # Anthropic's name for the parameters
            function["parameters"] = value
        elif key != "type":
            function[key] = value
    return {"type": "function", "function": function}
