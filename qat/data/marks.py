"""Marks are the keys by which other trainers' layouts exclude a turn or a row from the loss.

A known mark is honoured. A key that may be a mark, but whose meaning is not known, is refused.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from qat.data.columns import Cells, as_number, is_metadata
from qat.data.messages import REASONING, TEXT_KEYS, Message, role_named

# Each mark maps to the value with which the turn or the row is learned.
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
# Keys arrive in lower case, so `lossWeight` is `lossweight`.
_MARKS |= {key.replace("_", ""): value for key, value in _MARKS.items()}
_BOOLEAN_WORDS = {"true": True, "yes": True, "false": False, "no": False}

# A verdict says whether an answer is good. These keys are KTO's, in TRL and in LLaMA-Factory.
_VERDICT_KEYS = ("label", "kto_tag")
_VERDICT_WORDS = {
    "true": True,
    "false": False,
    "bad": False,
    "undesirable": False,
    "rejected": False,
    "incorrect": False,
    "wrong": False,
}
_PREFERENCE_KEYS = (
    "chosen",
    "rejected",
    "preferred_output",
    "non_preferred_output",
    "chosen_response",
    "rejected_response",
    "rejected_messages",
)
_LOOKS_LIKE_MARK = re.compile(
    r"(^|[^a-z])(loss|weights?|mask(s|ed)?|train(ing|able)?|learn|ignored?|skip(ped)?|excluded?"
    r"|(un)?desirable|unwanted)([^a-z]|$)"
)
_KNOWN_TURN_KEYS = {
    "role",
    "content",
    "name",
    "tool_calls",
    "tool_call_id",
    "eot",
    "ipython",
    "prefix",
    "canonical_form",
    "is_error",
}.union(REASONING, _MARKS, _VERDICT_KEYS)
_TOOL_KEYS = ("function_calls", "functions", "tools", "tool_responses")


def is_wanted(message: Message) -> bool:
    """Return whether an assistant's turn is to be learned, and is not only context."""
    if not all(_mark_allows(key, message[key]) for key in _MARKS if key in message):
        return False
    for key in _VERDICT_KEYS:
        value = message.get(key)
        if _verdict(value) is False or as_number(value) == 0:
            return False
    return True


def check_keys(
    message: Message, template_reads: Callable[[str], bool], note: Callable[[str], None]
) -> None:
    """Refuse a turn with a key that may change what is learned, and `note` keys that go unread."""
    is_answer = message["role"] == "assistant"
    for key, value in message.items():
        if key in _KNOWN_TURN_KEYS or is_metadata(key) or value in ("", [], {}):
            continue
        if is_answer and _LOOKS_LIKE_MARK.search(key):
            raise _unknown_mark(key, "turn")
        # Where a template names a key such as `text`, it means that of a part of the content.
        if template_reads(key) and key not in TEXT_KEYS:
            continue
        if key in _TOOL_KEYS:
            raise ValueError(
                f"the chat template leaves out the {key!r} of a turn; pass a template that writes "
                "them as --chat-template FILE"
            )
        if is_answer and value in (0, 1):
            raise _unknown_mark(key, "turn")
        if isinstance(value, str | list | dict):
            note(f"turns whose key {key!r} is not read")


def check_part(part: Mapping[str, Any]) -> None:
    """Refuse a part of a message that is marked as unwanted, since turns are learned whole."""
    for key, value in part.items():
        may_be_mark = key in _VERDICT_KEYS or _LOOKS_LIKE_MARK.search(key)
        if value is None or not may_be_mark:
            continue
        if key not in _MARKS or not _mark_allows(key, value):
            raise ValueError(
                f"a part of a message has the key {key!r}, but turns are learned whole; mark the "
                "turn with a 'weight' of 0 or 1"
            )


class RowMarks:
    """This class reads the marks of the rows of one file.

    Args:
        first_rows: The rows that decide how the file is read.
        has_answers: Whether the rows are chats or pairs. Beside a document, `label` and a `weight`
            of 72.5 are ordinary columns.
    """

    def __init__(self, first_rows: Sequence[Cells], has_answers: bool) -> None:
        self.has_answers = has_answers
        labels = [cells["label"] for cells in first_rows if cells.get("label") is not None]
        self._labels_are_binary = all(as_number(label) in (-1, 0, 1) for label in labels)

    def unwanted_by(self, cells: Cells, read: Sequence[str]) -> str | None:
        """Return the column that marks a row as unwanted, if any. Those `read` are no marks."""
        for key, value in cells.items():
            if key in read or value in (None, ""):
                continue
            if self.has_answers:
                is_allowed = self._allows_answer(key, value)
            else:
                is_allowed = _allows_document(key, value)
            if not is_allowed:
                return key
        return None

    def _allows_answer(self, key: str, value: object) -> bool:
        """Return whether a cell lets the chat or the pair in its row be learned."""
        if key in _MARKS:
            return _mark_allows(key, value)
        if key in _VERDICT_KEYS:
            return self._is_desirable(key, value)
        if key == "mask" and isinstance(value, str):  # NeMo names the roles that are context
            if all(role_named(name) in ("user", "system") for name in value.split(",")):
                return True
            raise _unknown_mark(key, "row")
        is_prose = isinstance(value, str) and _boolean(value) is None
        if _LOOKS_LIKE_MARK.search(key) and not is_prose and not is_metadata(key):
            raise _unknown_mark(key, "row")
        return True

    def _is_desirable(self, key: str, value: object) -> bool:
        verdict = _verdict(value)
        if verdict is not None:
            return verdict
        if as_number(value) not in (0, -1):
            return True
        if key != "label":
            return False
        if self._labels_are_binary:
            raise ValueError(
                f"a 'label' of {value} may be a class, or may mark a bad answer; write it as true "
                "or false to leave bad answers out, or else rename the column"
            )
        return True  # it is one of several classes


def check_not_preferences(first_rows: Sequence[Cells], read: Sequence[str] = ()) -> None:
    """Refuse preference data, unless a column that is `read` repeats the chosen chat."""
    for cells in first_rows:
        keys = [key for key in _PREFERENCE_KEYS if cells.get(key) not in (None, "", [])]
        if not keys:
            continue
        if "chosen" in cells and any(cells.get(name) == cells["chosen"] for name in read):
            continue
        raise ValueError(
            f"this is preference data ({', '.join(map(repr, keys))}), which a run cannot learn "
            "from; to learn the preferred answers alone, name their column with --text-column, and "
            "the prompts' with --prompt-column"
        )


def _allows_document(key: str, value: object) -> bool:
    """Return whether a cell lets the document in its row be learned."""
    if key not in _MARKS:
        return True
    is_surely_mark = key in ("loss_weight", "sample_weight")
    if is_surely_mark or _boolean(value) is not None:
        return _mark_allows(key, value)
    return True


def _mark_allows(key: str, value: object) -> bool:
    """Return whether the value of a known mark means "learn this"."""
    boolean = _boolean(value)
    if boolean is None:
        raise ValueError(
            f"{key!r} is {value!r:.40}, but an answer is either learned or not; give it as 0 or 1"
        )
    return boolean == _MARKS[key]


def _boolean(value: object) -> bool | None:
    """Return what a 0, a 1, a yes or a no means, also as text. Anything else gives None."""
    if isinstance(value, str):
        word = value.strip().casefold()
        if word in _BOOLEAN_WORDS:
            return _BOOLEAN_WORDS[word]
    number = as_number(value)
    if number in (0, 1):
        return bool(number)
    return None


def _verdict(value: object) -> bool | None:
    """Return whether a boolean or a word calls an answer good. Anything else gives None."""
    if isinstance(value, bool):
        return value
    if isinstance(value, str):
        return _VERDICT_WORDS.get(value.strip().casefold())
    return None


def _unknown_mark(key: str, holder: str) -> ValueError:
    return ValueError(
        f"the key {key!r} may say whether this {holder} is learned, and its meaning is not known; "
        "remove it, or give a 'weight' of 0 or 1 in its place"
    )
