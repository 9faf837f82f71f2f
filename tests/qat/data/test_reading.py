"""However a file was saved, it gives the clean file's tokens or a message that names the cause."""

import csv
import gzip
import io
import json
import socket
import tracemalloc
from collections import Counter

import datasets
import numpy as np
import pytest

import tiny
from qat.data import tokens
from qat.data.samples import Interpreter
from qat.data.sources import Source

TEXTS = [*tiny.sentences(5), 'She said "so; be it",\nand left.']
ROWS = [{"id": index, "text": text} for index, text in enumerate(TEXTS)]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def table(separator=",", header=("id", "text")):
    out = io.StringIO()
    csv.writer(out, delimiter=separator, lineterminator="\n").writerows([header, *enumerate(TEXTS)])
    return out.getvalue()


def read(name, tokenizer, counts=None, **columns):
    counts = Counter() if counts is None else counts
    pieces = tokens.pieces_of(Source(str(name)), Interpreter(tokenizer, **columns), counts)
    return np.concatenate([piece.tokens for piece in pieces])


def ids(stored):
    return (stored & tokens.ID).tolist()


def learned(stored, tokenizer):
    return tokenizer.decode(ids(stored[stored & tokens.LEARNED != 0]))


def written(folder, name, contents):
    (folder / name).write_bytes(contents.encode() if isinstance(contents, str) else contents)
    return folder / name


SAVED = {
    "clean.jsonl": JSONL,
    "UPPER.JSONL": JSONL.replace('"text"', '"Text"'),
    "blank.jsonl": "\n" + JSONL.replace("}\n", "}\r\n\r\n"),
    "marked.jsonl": JSONL.encode("utf-8-sig"),
    "zipped.jsonl.gz": gzip.compress(JSONL.encode()),
    "lines.json": JSONL,
    "array.json": json.dumps(ROWS).encode("utf-16"),
    "array.jsonl": json.dumps(ROWS, indent=1),
    "spaced.csv": "id, text\n"
    + "".join(f'1, "{t.replace(chr(34), 2 * chr(34))}"\n' for t in TEXTS),
    "strings.json": json.dumps(TEXTS),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}),
    "columns.json": json.dumps({"text": TEXTS}),
    "clean.csv": table(),
    "semicolons.csv": table(";"),
    "hinted.csv": "sep=;\n" + table(";"),
    "tabs.tsv": table("\t"),
    "excel.csv": table(";").replace("\n", "\r\n").encode("cp1252"),
    "unicode.tsv": table("\t").encode("utf-16"),
    "unmarked.csv": table().encode("utf-16-le"),
    "titled.csv": "Harbour notes, spring\n,\n" + table() + ",\n\n",
    "CASE.CSV": table(header=("ID", " TEXT ")).encode("utf-8-sig"),
    "other.csv": table(header=("id", "review")),
    "noted.csv": "Author,Jane\nDate,2024-01-01\n\n" + table(header=("id", "review")),
    "indexed.csv": table(header=("", "text")),
    "indexed-other.csv": table(header=("", "review")),
    "rows.txt": JSONL,
    "indented.txt": json.dumps(ROWS, indent=1),
    "single.csv": "sep=,\nreview\n"
    + "".join(f'"{t.replace(chr(34), 2 * chr(34))}"\n' for t in TEXTS),
}


@pytest.fixture
def expected(tokenizer):
    return [i for text in TEXTS for i in (*tokenizer(text).input_ids, tokenizer.eos_token_id)]


@pytest.mark.parametrize("name", SAVED)
def test_saved_variations(name, tmp_path, tokenizer, expected):
    assert ids(read(written(tmp_path, name, SAVED[name]), tokenizer)) == expected


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_a_text_file_is_one_document(encoding, ending, tmp_path, tokenizer):
    text = "\n".join(TEXTS)
    path = written(tmp_path, "notes.anything", text.replace("\n", ending).encode(encoding))
    assert ids(read(path, tokenizer)) == [*tokenizer(text).input_ids, tokenizer.eos_token_id]


def test_a_long_file_tokenizes_as_if_whole(tmp_path, tokenizer, monkeypatch):
    monkeypatch.setattr(tokens, "_CHUNK_CHARACTERS", 301)
    monkeypatch.setattr(tokens, "_OVERLAP_CHARACTERS", 40)
    text = "\n".join(tiny.sentences(200)) + " 日本語" * 200
    stored = read(written(tmp_path, "long.txt", text), tokenizer)
    assert ids(stored) == [*tokenizer(text).input_ids, tokenizer.eos_token_id]
    assert np.flatnonzero(stored & tokens.FIRST).tolist() == [0]


def test_parquet_folders_globs_and_saved_data_sets(tmp_path, tokenizer, expected):
    (tmp_path / "parts").mkdir()
    datasets.Dataset.from_list(ROWS[:2]).to_parquet(tmp_path / "parts/a.parquet")
    written(tmp_path, "parts/b.json", json.dumps(ROWS[2:]))
    assert ids(read(tmp_path / "parts/*", tokenizer)) == expected
    written(tmp_path, "parts/README.md", "About the data")
    written(tmp_path, "parts/logo.png", b"\x89PNG\0\0")
    counts = Counter()
    assert ids(read(tmp_path / "parts", tokenizer, counts)) == expected
    assert +counts == {"files that describe the data": 1, "files that are not text": 1}
    datasets.Dataset.from_list(ROWS).save_to_disk(tmp_path / "saved")
    assert ids(read(tmp_path / "saved", tokenizer)) == expected


@pytest.mark.parametrize(
    "name, contents, message",
    [
        ("a.jsonl", JSONL + '{"text": "cut', "a.jsonl, line 7: broken JSON"),
        ("a.jsonl", JSONL + '{"txet": "x"}', "line 7: this row has no 'text'"),
        ("a.jsonl", '{"text": {"a": 1}}', "line 1: 'text' holds a dict"),
        ("a.jsonl", '{"title": "A", "plot": "B"}', "title, plot. Name it with --text-column"),
        ("a.jsonl", '{"messages": [{"role": "user"}]}', "line 1: a message needs"),
        ("a.csv", "id,text\n1,fine\n2,one, two\n", "line 3: 3 cells under a header of 2"),
        ("a.csv", 'id,text\n1,"open\n2,more\n', "line 2: a quotation is not closed"),
        ("a.csv", "1,no header here\n2,nor here\n", "needs a header row"),
        ("a.txt", "café\n".encode() + b"caf\xe9\n", "line 2: not valid utf-8"),
        ("a.csv", "```csv\ntext\nfine\n```\n", "line 1: a Markdown code fence"),
        ("a.txt", "version https://example.org/spec/v1\noid sha256:0f\nsize 9\n", "git lfs pull"),
        ("a.txt", '{"text": "cut\n{"text": "whole"}\n', "line 1: broken JSON"),
        ("a.xlsx", b"PK\3\4...", "not a text file"),
        ("a.txt.gz", gzip.compress(JSONL.encode())[:-20], "damaged gzip"),
        ("a.parquet", b"PAR1", "not a readable parquet"),
        ("a.csv", "id,product,review\n1,Kettle,\n2,Lamp,Too dim\n", "product, review. Name it"),
        (
            "a.jsonl",
            '{"problem": "Add", "solution": "4"}\n{"problem": "Go", "solution": "No"}',
            "problem, solution",
        ),
        ("a.csv", f"By,Jane\nFor,all\n\nmood,review\ngood,{TEXTS[0][:24]}\n", "line 1 or line 4"),
        ("a.csv", "messages\n" + "[" * 100_000, "line 2: .* nest less than [\\d,]+ levels"),
        ("a.jsonl", '{"a":' + "[" * 100_000, "line 1: .* nest less than"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_broken_files_are_named(name, contents, message, tmp_path, tokenizer):
    with pytest.raises(ValueError, match=message):
        read(written(tmp_path, name, contents), tokenizer)


def test_what_is_dropped_is_counted(tmp_path, tokenizer):
    counts, user = Counter(), {"messages": [{"role": "user", "content": "Hello?"}]}
    written(tmp_path, "a.jsonl", '{"text": "kept"}\n\n{"text": " "}\n{"text": null}\n')
    written(tmp_path, "b.jsonl", json.dumps(user))
    read(tmp_path, tokenizer, counts)
    assert +counts == {"blank rows": 1, "samples with nothing to learn": 3}


@pytest.mark.parametrize(
    "keys", [("messages", "role", "content"), ("conversations", "from", "value")]
)
def test_chats_learn_the_assistants_turns_with_their_eos(keys, tmp_path, tokenizer):
    turns = [
        ("system", "Be brief."),
        ("user", "Yes?"),
        ("assistant", "Yes."),
        ("user", "No?"),
        ("assistant", "No."),
    ]
    path = written(
        tmp_path,
        "a.jsonl",
        json.dumps({keys[0]: [dict(zip(keys[1:], t, strict=True)) for t in turns]}),
    )
    stored = read(path, tokenizer)
    assert learned(stored, tokenizer) == "Yes.<eos>No.<eos>"
    assert ids(stored).count(tokenizer.bos_token_id) == 1
    assert "Be brief" in learned(read(path, tokenizer, learn_prompts=True), tokenizer)


def test_prompts_are_context_only(tmp_path, tokenizer):
    path = written(tmp_path, "a.csv", "Ask,Reply\n<bos>Who?, A heron\n")
    stored = read(path, tokenizer, prompt_column="ask", text_column="reply")
    assert tokenizer.decode(ids(stored)) == "<bos>Who? A heron<eos>"
    assert learned(stored, tokenizer).endswith(" A heron<eos>") and "Who" not in learned(
        stored, tokenizer
    )


@pytest.mark.parametrize("text", ["Zoë’s café", "It costs 5 €.", "Plain.\n" * 40 + "A naïve view"])  # noqa: RUF001
@pytest.mark.parametrize("encoding", ["cp1252", "utf-8", "utf-16"])
def test_short_and_late_accents(text, encoding, tmp_path, tokenizer, monkeypatch):
    monkeypatch.setattr("qat.data.decoding._PART", 50)
    stored = read(written(tmp_path, "a.txt", text.encode(encoding)), tokenizer)
    assert tokenizer.decode(ids(stored)) == f"<bos>{text}<eos>"


@pytest.mark.parametrize("part", [2**22, 100])
@pytest.mark.parametrize("damage, message", [(b"a\0b", "a NUL"), (b"caf\xe9", "not valid utf-8")])
def test_late_damage_is_named_with_its_line(
    damage, message, part, tmp_path, tokenizer, monkeypatch
):
    monkeypatch.setattr("qat.data.decoding._PART", part)
    with pytest.raises(ValueError, match=f"line 1001: {message}"):
        read(written(tmp_path, "a.txt", "a café\n".encode() * 1000 + damage), tokenizer)


def test_a_quotation_mark_joins_no_rows_of_a_plain_tsv(tmp_path, tokenizer):
    path = written(tmp_path, "a.tsv", 'id\ttext\n1\t"Oh, he said\n2\tand left\n3\tall of 5"\n')
    assert tokenizer.decode(ids(read(path, tokenizer))).count("<eos>") == 3


def test_the_chosen_column_is_logged(tmp_path, tokenizer, caplog):
    caplog.set_level("INFO", "qat")
    read(written(tmp_path, "a.csv", "id,review\n1,\n2,Too dim\n"), tokenizer)
    assert "a.csv from 'review'" in caplog.text


def test_local_tables_cause_no_request(tmp_path, tokenizer, expected, monkeypatch):
    datasets.Dataset.from_list(ROWS).to_parquet(tmp_path / "a.parquet")
    datasets.Dataset.from_list(ROWS).save_to_disk(tmp_path / "saved")
    asked = []
    for place in ("datasets.config.HF_HUB_OFFLINE", "huggingface_hub.constants.HF_HUB_OFFLINE"):
        monkeypatch.setattr(place, False)
    monkeypatch.setattr(socket, "getaddrinfo", lambda *given, **_: asked.append(given) or [])
    for path in (tmp_path / "a.parquet", *tmp_path.glob("saved/*.arrow")):
        assert ids(read(path, tokenizer)) == expected
    assert not asked


@pytest.mark.parametrize(
    "splits, held_out, chosen",
    [
        ("train validation test", True, "test"),
        ("train validation", True, "validation"),
        ("train other", True, "train"),
        ("train validation test", False, "train"),
    ],
)
def test_a_hub_data_set_is_shuffled_and_its_split_named(
    splits, held_out, chosen, monkeypatch, caplog
):
    def load(*_, **__):
        rows = {name: {"split": [name] * 400, "place": list(range(400))} for name in splits.split()}
        return {k: datasets.Dataset.from_dict(v).to_iterable_dataset(8) for k, v in rows.items()}

    def first(seed):
        rows = Source("someone/sorted", seed=seed, held_out=held_out).read((), Counter())
        return [row.values for row in rows][:40]

    caplog.set_level("INFO", "qat")
    monkeypatch.setattr(datasets, "load_dataset", load)
    assert {row["split"] for row in first(0)} == {chosen} and f"split {chosen!r}" in caplog.text
    assert len({row["place"] // 50 for row in first(0)}) > 4 and first(0) == first(0) != first(1)


def rows_of(path, known=("text", "user", "question")):
    return [row.values for row in Source(str(path)).read(known)]


@pytest.mark.parametrize(
    "header, rows",
    [
        ("speaker,words", ["user,Hi there", "bot,Hello", "user,Bye"]),
        ("kind,review", ["other,Fine", "question,Why does the lamp not work at all?", "other,Dim"]),
    ],
)
def test_a_value_that_is_also_a_columns_name_makes_no_header(header, rows, tmp_path):
    contents = "\n".join([header, *rows])
    expected = list(csv.DictReader(io.StringIO(contents)))
    assert rows_of(written(tmp_path, "a.csv", contents)) == expected


def test_one_json_row_is_not_taken_for_the_list_in_it(tmp_path):
    row = {"text": "The heron", "entities": [{"text": "heron", "start": 4}]}
    assert rows_of(written(tmp_path, "a.json", json.dumps(row, indent=1))) == [row]


def test_a_source_counts_what_its_latest_reading_passed_over(tmp_path):
    written(tmp_path, "a.csv", "Title\nid,,text\n1,aside,one\n\nid,,text\n2,aside,two\n")
    written(tmp_path, "b.json", json.dumps({"version": 1, "data": ROWS}))
    source = Source(str(tmp_path))
    for _ in range(2):
        assert len(list(source.read({"text"}))) == 2 + len(ROWS)
        assert source.left_out == {
            "lines above a header": 1,
            "blank rows": 1,
            "repeated headers": 1,
            "cells in a column without a name": 2,
            "fields beside the rows of a JSON file": 1,
        }


def traced_peak(function):
    tracemalloc.start()
    try:
        return function(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.txt"])
def test_a_row_of_ten_megabytes_takes_a_few_times_its_size(name, tmp_path):
    rows = [{"id": 0, "text": "The heron counts boats. " * 420_000}, {"id": 1, "text": "Short"}]
    path = written(tmp_path, name, "\n".join(map(json.dumps, rows)))
    read_rows, peak = traced_peak(lambda: rows_of(path))
    assert read_rows == rows
    assert peak < 5 * path.stat().st_size


@pytest.mark.parametrize("name, encoding", [("a.json", "utf-8"), ("a.jsonl", "utf-16")])
def test_json_lines_are_never_read_whole(name, encoding, tmp_path):
    line = json.dumps({"text": "The heron counts boats. " * 400}) + "\n"
    path = written(tmp_path, name, (line * 2000).encode(encoding))
    count, peak = traced_peak(lambda: sum(1 for _ in Source(str(path)).read({"text"})))
    assert count == 2000
    assert peak < path.stat().st_size / 2


def test_a_long_cell_leaves_the_limit_of_the_csv_module_alone(tmp_path):
    limit = csv.field_size_limit()
    path = written(tmp_path, "a.csv", f"id,text\n1,{'a' * (limit + 1)}\n")
    for row in Source(str(path)).read({"text"}):
        assert len(row.values["text"]) == limit + 1
        assert csv.field_size_limit() == limit


def test_a_code_fence_around_json_is_named(tmp_path, tokenizer):
    with pytest.raises(ValueError, match="line 1: a Markdown code fence"):
        read(written(tmp_path, "a.jsonl", f"```json\n{JSONL}```\n"), tokenizer)
