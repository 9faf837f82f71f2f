"""The keys by which other trainers' layouts say that a turn or a row is not to be learned.

A known mark is honoured. A key that may be a mark, but whose meaning is not known, is refused.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from qat.data.columns import Cells, is_metadata
from qat.data.messages import REASONING, Message, role_named

# Whether a true value means that the turn or the row is learned.
_MARKS = {
    "weight": True,  # OpenAI, Mistral and ShareGPT
    "loss_weight": True,
    "sample_weight": True,
    "train": True,  # Axolotl
    "training": True,
    "trainable": True,
    "learn": True,
    "loss": True,  # ms-swift and XTuner
    "loss_scale": True,
    "loss_mask": True,
    "step_loss_mask": True,
    "masked": False,  # torchtune
}
_VERDICTS = ("label", "kto_tag")  # KTO's, in TRL and in LLaMA-Factory
_TRUTHS = {"true": True, "yes": True, "false": False, "no": False}
_VERDICT_WORDS = {"true": True, "false": False, "bad": False, "undesirable": False}
_VERDICT_WORDS |= {"rejected": False, "incorrect": False, "wrong": False}
_PREFERENCES = ("chosen", "rejected", "preferred_output", "non_preferred_output")
_PREFERENCES += ("chosen_response", "rejected_response", "rejected_messages")
_MARK_WORD = re.compile(
    r"(^|[^a-z])(loss|weights?|mask(s|ed)?|train(ing|able)?|learn|ignored?|skip(ped)?|excluded?"
    r"|(un)?desirable|unwanted)([^a-z]|$)"
)
_TURN_KEYS = {"role", "content", "name", "tool_calls", "tool_call_id", "eot", "ipython", "prefix"}
_TURN_KEYS |= {*REASONING, *_MARKS, *_VERDICTS, "canonical_form", "is_error"}
_TOOL_KEYS = ("function_calls", "functions", "tools", "tool_responses")


def is_wanted(message: Message) -> bool:
    """Whether an assistant's turn is to be learned, and is not only context."""
    wanted = all(_allows(key, message[key]) for key in _MARKS if key in message)
    for key in _VERDICTS:
        verdict = message.get(key)
        if _verdict(verdict) is False or verdict == 0:
            wanted = False
    return wanted


def check_keys(message: Message, reads: Callable[[str], bool], note: Callable[[str], None]) -> None:
    """Refuse a turn with a key that may change what is learned, and note those that go unread.

    `reads` tells whether the chat template reads a key.
    """
    is_answer = message["role"] == "assistant"
    for key, value in message.items():
        if key in _TURN_KEYS or is_metadata(key) or value in ("", [], {}):
            continue
        if is_answer and _MARK_WORD.search(key):
            raise _unknown(key, "turn")
        if reads(key):
            continue
        if key in _TOOL_KEYS:
            raise ValueError(
                f"the chat template leaves out the {key!r} of a turn; pass a template that writes "
                "them as --chat-template FILE"
            )
        if is_answer and value in (0, 1):
            raise _unknown(key, "turn")
        if isinstance(value, str | list | dict):
            note(f"turns whose key {key!r} is not read")


def check_part(part: Mapping[str, Any]) -> None:
    """Refuse a part of a message that is marked as unwanted, since turns are learned whole."""
    for key, value in part.items():
        if value is None or not (key in _VERDICTS or _MARK_WORD.search(key)):
            continue
        if key not in _MARKS or not _allows(key, value):
            raise ValueError(
                f"a part of a message has the key {key!r}, but turns are learned whole; mark the "
                "turn with a 'weight' of 0 or 1"
            )


class RowMarks:
    """Reads the marks of the rows of one file, of which `deciding` are the first.

    `has_answers` tells chats and pairs from documents, beside which `label` and a `weight` of 72.5
    are ordinary columns.
    """

    def __init__(self, deciding: Sequence[Cells], has_answers: bool) -> None:
        self.has_answers = has_answers
        labels = [cells["label"] for cells in deciding if cells.get("label") is not None]
        self._labels_are_binary = all(_number(label) in (-1, 0, 1) for label in labels)

    def unwanted_by(self, cells: Cells, read: Sequence[str]) -> str | None:
        """The column that marks this row as unwanted, if any. The columns `read` are no marks."""
        for key, value in cells.items():
            if key in read or value in (None, ""):
                continue
            if not self._allows(key, value):
                return key
        return None

    def _allows(self, key: str, value: object) -> bool:
        if not self.has_answers:
            is_weight = key in ("loss_weight", "sample_weight")
            if key in _MARKS and (is_weight or _truth(value) is not None):
                return _allows(key, value)
            return True
        if key in _MARKS:
            return _allows(key, value)
        if key in _VERDICTS:
            return self._is_desirable(key, value)
        if key == "mask" and isinstance(value, str):  # NeMo names the roles that are context
            if all(role_named(name) in ("user", "system") for name in value.split(",")):
                return True
            raise _unknown(key, "row")
        is_prose = isinstance(value, str) and _truth(value) is None
        if _MARK_WORD.search(key) and not is_prose and not is_metadata(key):
            raise _unknown(key, "row")
        return True

    def _is_desirable(self, key: str, value: object) -> bool:
        verdict = _verdict(value)
        if verdict is not None:
            return verdict
        if _number(value) not in (0, -1):
            return True
        if key == "label" and self._labels_are_binary:
            raise ValueError(
                f"a 'label' of {value} may be a class, or may mark a bad answer; write it as true "
                "or false to leave bad answers out, or else rename the column"
            )
        return key == "label"


def check_not_preferences(deciding: Sequence[Cells], read: Sequence[str] = ()) -> None:
    """Refuse preference data, unless the chat that is `read` is the chosen one."""
    for cells in deciding:
        given = [key for key in _PREFERENCES if cells.get(key) not in (None, "", [])]
        if not given or any(cells.get(name) == cells.get("chosen", ...) for name in read):
            continue
        raise ValueError(
            f"this is preference data ({', '.join(map(repr, given))}), which a run cannot learn "
            "from; to learn the preferred answers alone, name their column with --text-column, and "
            "the prompts' with --prompt-column"
        )


def _allows(key: str, value: object) -> bool:
    truth = _truth(value)
    if truth is None:
        raise ValueError(
            f"{key!r} is {value!r:.40}, but an answer is either learned or not; give it as 0 or 1"
        )
    return truth == _MARKS[key]


def _truth(value: object) -> bool | None:
    """What a yes or a no means, also as the text of a table's cell."""
    if isinstance(value, str) and value.strip().casefold() in _TRUTHS:
        return _TRUTHS[value.strip().casefold()]
    number = _number(value)
    return bool(number) if number in (0, 1) else None


def _verdict(value: object) -> bool | None:
    if isinstance(value, str):
        return _VERDICT_WORDS.get(value.strip().casefold())
    return value if isinstance(value, bool) else None


def _number(value: Any) -> float | None:
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        return None


def _unknown(key: str, holder: str) -> ValueError:
    return ValueError(
        f"the key {key!r} may say whether this {holder} is learned, and its meaning is not known; "
        "remove it, or give a 'weight' of 0 or 1 in its place"
    )
