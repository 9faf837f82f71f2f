"""However a file was saved, it gives the clean file's tokens or a message that names the cause."""

import csv
import gzip
import io
import json
import socket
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
    monkeypatch.setattr(tokens, "_PIECE", 301)
    monkeypatch.setattr(tokens, "_CONTEXT", 40)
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
    assert counts["files that hold no data"] == 2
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


@pytest.mark.parametrize("text", ["é", "5 €", "Zoë’s café", "plain\n" * 40 + "naïve"])  # noqa: RUF001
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
