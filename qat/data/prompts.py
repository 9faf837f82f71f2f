"""This module reads data as prompts, which the model is to answer itself."""

import heapq
import random
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import groupby, islice
from typing import TYPE_CHECKING, cast

import xxhash

from qat.data.columns import (
    CHATS,
    CONTEXTS,
    DECIDING_ROWS,
    INSTRUCTION_PAIRS,
    PAIRS,
    TEXTS,
    Cells,
    cells_of,
    check_unicode,
    column_names,
    count_unread_cells,
    known_names,
    text_columns,
    text_of,
)
from qat.data.marks import check_part
from qat.data.messages import chat_of, plain_messages, with_system_and_history
from qat.data.options import DataOptions
from qat.data.pretokenized import TOKEN_IDS
from qat.data.rows import rows_and_lines
from qat.data.samples import (
    BESIDE_CHATS,
    QUESTIONS,
    Interpreter,
    prompt_with_context,
    template_options,
)
from qat.data.sources import Row, naming
from qat.data.templates import Chat
from qat.data.tokens import opening
from qat.data.transcripts import Sample

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_ANSWERS = {answer for _, answer in PAIRS + INSTRUCTION_PAIRS}
_EMPTY = "rows without a prompt"
_REPEATED = "prompts that repeat another"


def holds_only_prompts(options: DataOptions) -> bool:
    """Return whether every row asks something, and has no answer. Of the hub's, the first tell."""
    if options.text_column:
        return False
    source = replace(options.source(), shuffle=False)
    items = source.read(known_names(None, options.prompt_column))
    if source.is_on_hub():
        items = islice(items, DECIDING_ROWS)
    has_rows = False
    for item in items:
        if not isinstance(item, Row) or not _is_only_a_prompt(item, options.prompt_column):
            return False
        has_rows = True
    return has_rows


def read_prompts(
    options: DataOptions, tokenizer: "PreTrainedTokenizerBase", count: int, counts: Counter[str]
) -> list[list[int]]:
    """Return the tokens of up to `count` distinct prompts, in a random order.

    `counts` receives all that is left out.
    """
    source = options.source()
    reader = _PromptReader(
        tokenizer,
        text_column=options.text_column,
        prompt_column=options.prompt_column,
        today=options.today,
    )

    def samples() -> Iterator[Sample]:
        rows = rows_and_lines(source, known_names(options.text_column, options.prompt_column))
        in_order = not (source.shuffle and source.is_on_hub())
        for _, of_one_origin in groupby(rows, lambda row: row.origin):
            yield from cast(Iterator[Sample], reader.samples(of_one_origin, counts, in_order))

    distinct = _distinct(samples(), counts)
    if source.is_on_hub():
        drawn = list(islice(distinct, count))
    else:
        generator = random.Random(options.seed)
        drawn = heapq.nsmallest(count, distinct, key=lambda _: generator.random())
    counts.update(source.left_out)

    bos = opening(tokenizer)
    prompts = []
    for sample in drawn:
        ids: list[int] = tokenizer.encode(sample.text, add_special_tokens=False, verbose=False)
        if not sample.templated and ids[:1] != bos:
            ids = bos + ids
        prompts.append(ids)
    return prompts


class _PromptReader(Interpreter):
    """Turns each row into the text after which a model writes the row's last answer."""

    def _columns(self, first_cells: list[Cells]) -> tuple[str, ...]:
        names = column_names(first_cells)
        column = self.prompt_column or self.text_column or _prompt_column(names)
        if column is None:
            raise ValueError(
                f"it is not clear which column holds the prompts: {', '.join(names)}. Name it with "
                "--prompt-column"
            )
        return text_columns(first_cells, column, None, beside=self._columns_beside)

    def _columns_beside(self, columns: tuple[str, ...], is_chat: bool) -> set[str]:
        # The model's own answers take the place of those in the data, as the user has asked.
        beside = {*BESIDE_CHATS, *_ANSWERS}
        if self.text_column:
            beside.add(self.text_column.casefold())
        if not is_chat:
            beside.update(CONTEXTS)
        return beside

    def _samples_of_row(
        self, cells: Cells, columns: tuple[str, ...], counts: Counter[str]
    ) -> Iterator[Sample]:
        raw_messages = chat_of(cells, columns)
        is_chat = raw_messages is not None
        if raw_messages is None:
            if not text_of(cells, columns[0]).strip():
                self._notes.append(_EMPTY)
                return
            question = {"role": "user", "content": prompt_with_context(cells, columns)}
            raw_messages = with_system_and_history([question], cells)
        messages = plain_messages(raw_messages, check_part)
        while messages and messages[-1]["role"] == "assistant":
            messages.pop()
        if all(message["role"] == "system" for message in messages):
            self._notes.append(_EMPTY)
            return

        if is_chat or self.tokenizer.chat_template:
            chat = Chat(messages, template_options(cells), self._renderer, self._notes.append)
            sample = Sample(chat.next_prompt(), templated=True)
        else:
            sample = Sample("\n\n".join(message["content"] for message in messages))
        check_unicode(sample.text)
        yield sample


def _prompt_column(names: list[str]) -> str | None:
    """Return the first of the usual names for a prompt's column that the data has."""
    for name in (*CHATS, *QUESTIONS, "user", *TEXTS):
        if name in names:
            return name
    return None


def _is_only_a_prompt(row: Row, named_column: str | None) -> bool:
    cells = cells_of(row)
    column = _prompt_column(list(cells))
    if named_column is not None:
        column = named_column.strip().casefold()
    elif column in TEXTS:
        return False
    if column is None or column not in cells or TOKEN_IDS in cells:
        return False
    unread: Counter[str] = Counter()
    count_unread_cells(cells, {column, *BESIDE_CHATS, *CONTEXTS}, unread)
    if unread or not _ANSWERS.isdisjoint(cells):
        return False
    with naming(row.place):
        raw_messages = chat_of({column: cells[column]}, (column,))
        if raw_messages is None:
            return column not in CHATS
        roles = {message["role"] for message in plain_messages(raw_messages, check_part)}
    # As in TRL, the answers within a column of prompts are context.
    return "user" in roles and (column not in CHATS or "assistant" not in roles)


def _distinct(samples: Iterable[Sample], counts: Counter[str]) -> Iterator[Sample]:
    """Yield each prompt once, so that none is both held out and trained on."""
    seen = set()
    for sample in samples:
        digest = xxhash.xxh3_64_intdigest(sample.text.encode())
        if digest in seen:
            counts[_REPEATED] += 1
        else:
            seen.add(digest)
            yield sample
