"""A text file gives the text that was saved, or a message that names `--encoding`."""

# ruff: noqa: RUF001

import gzip
import json

import chardet
import pytest

from qat.data.decoding import open_text
from qat.data.sources import Source

TEXTS = {
    "cp1250": "Příliš žluťoučký kůň úpěl ďábelské ódy. Loď připluje do přístavu zítra ráno.",
    "cp1251": "Цапля считает лодки в гавани. Паром придёт завтра утром.",
    "cp1252": "Le héron compte les bateaux à l’aube, près de la jetée — c’est très tôt.",
    "cp1253": "Ο ερωδιός μετράει τις βάρκες στο λιμάνι. Το πλοίο θα φτάσει αύριο.",
    "cp1254": "Balıkçıl limandaki kayıkları sayıyor. Vapur yarın sabah gelecek, değil mi?",
    "koi8-r": "Цапля считает лодки в гавани. Паром придёт завтра утром.",
    "gbk": "苍鹭在港口数船。渡轮明天早上就会到，谢谢您的耐心等待。",
    "shift_jis": "鷺が港で船を数えています。フェリーは明日の朝に着きます。",
}
ENGLISH = "The heron counts the boats in the harbour every day.\n"


def texts_of(path, encoding=None):
    texts = []
    for file in Source(str(path), encoding=encoding).read(()):
        with open_text(*file) as stream:
            texts.append(stream.read())
    return texts


@pytest.mark.parametrize("lines_of_ascii", [0, 30_000])
@pytest.mark.parametrize("encoding", TEXTS)
def test_code_pages(encoding, lines_of_ascii, tmp_path):
    text = ENGLISH * lines_of_ascii + f"{TEXTS[encoding]}\n" * 3
    (tmp_path / "a.txt").write_bytes(text.encode(encoding))
    assert texts_of(tmp_path / "a.txt") == [text]


@pytest.mark.parametrize("encoding", ["cp1250", "cp1251", "cp1254"])
def test_rows_in_code_pages(encoding, tmp_path):
    rows = [{"id": str(index), "text": TEXTS[encoding]} for index in range(5)]
    lines = "\n".join(json.dumps(row, ensure_ascii=False) for row in rows)
    table = "id;text\r\n" + "".join(f"{row['id']};{row['text']}\r\n" for row in rows)
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(lines.encode(encoding)))
    (tmp_path / "b.csv").write_bytes(table.encode(encoding))
    assert [row.values for row in Source(str(tmp_path)).read({"text"})] == rows + rows


@pytest.mark.parametrize("text", ["é", "Ã©", "\x1b$B\x1b[32m ~{", "+AGE-", *TEXTS.values()])
def test_valid_utf8_is_never_put_to_a_guess(text, tmp_path, monkeypatch):
    monkeypatch.setattr(chardet, "detect", None)
    (tmp_path / "a.txt").write_bytes(text.encode())
    assert texts_of(tmp_path / "a.txt") == [text]


@pytest.mark.parametrize(
    "encoding, text",
    [
        ("mac-roman", TEXTS["cp1252"]),
        ("Windows-1252", "é"),
        ("cp866", TEXTS["cp1251"]),
        ("utf-16-le", "Цапля считает"),
        ("iso-2022-jp", TEXTS["shift_jis"]),
    ],
)
def test_a_given_encoding_overrules_detection(encoding, text, tmp_path):
    (tmp_path / "a.txt").write_bytes(text.encode(encoding))
    assert texts_of(tmp_path / "a.txt", encoding) == [text]


def test_a_given_encoding_garbles_no_unicode_file_beside_the_others(tmp_path):
    for encoding in ("cp1251", "utf-8", "utf-16"):
        (tmp_path / f"{encoding}.txt").write_bytes(TEXTS["cp1251"].encode(encoding))
    assert texts_of(tmp_path, "cp1251") == [TEXTS["cp1251"]] * 3


@pytest.mark.parametrize(
    "contents, encoding, message",
    [
        (b"fine\n\xe9\n", "ascii", "line 2: not valid ascii.*--encoding"),
        (b"fine", "klingon", "--encoding klingon is not known"),
        (b"fine", "base64", "--encoding base64 is not known"),
        ("one\ntwo\n".encode("utf-16") + b"x", None, "line 3: not valid utf-16"),
        (
            f"{TEXTS['cp1251']}\n".encode("cp1251") * 900 + f"{TEXTS['cp1251']}\n".encode() * 200,
            None,
            "line 1: not valid utf-8.*--encoding",
        ),
    ],
    ids=["wrong", "unknown", "not for text", "cut", "joined"],
)
def test_what_does_not_decode_is_refused(contents, encoding, message, tmp_path):
    (tmp_path / "a.txt").write_bytes(contents)
    with pytest.raises(ValueError, match=message):
        texts_of(tmp_path / "a.txt", encoding)
