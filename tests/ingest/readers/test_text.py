"""Bytes become the text that was saved."""

import os
import threading

import pytest
from source_tools import load

from featurestore.errors import InputError
from ingest.readers.files import read_plain_text

LEGACY = {
    "cp1250": "Łódź",
    "cp1252": "naïve – €5",
    "cp1251": "Москва",
    "shift_jis": "東京",
    "mac_roman": "café",
}
WIDE = dict.fromkeys(["utf-16", "utf-16-le", "utf-16-be", "utf-32"], "Oslo")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_utf8_needs_no_option(save, encoding):
    for text in [*LEGACY.values(), "😀", "\x1b[31mred", "é\x00", "Ã©"]:
        path = save("a.csv", f"text,label\n{text},1\n".encode(encoding))
        assert load(path).chains[0].text == load(path, encoding="utf-8").chains[0].text == text


@pytest.mark.parametrize(("encoding", "text"), (LEGACY | WIDE).items())
@pytest.mark.parametrize("name", ["a.csv", "a.jsonl", "a.json"])
def test_another_encoding_is_refused_until_it_is_named(save, name, encoding, text):
    row = f'{{"text": "{text}", "label": 1}}'
    path = save(
        name,
        {"a.csv": f"text,label\n{text},1\n", "a.jsonl": row, "a.json": f"[{row}]"}[name].encode(encoding),
    )
    with pytest.raises(InputError, match="--encoding"):
        load(path, skip_bad=True)
    assert load(path, encoding=encoding).chains[0].text == text


def test_a_late_or_cut_character_refuses_the_file(save):
    late = ("text,label\n" + f"{'x' * 10_000},1\n" * 100 + "café,0\n").encode("cp1252")
    for content, encoding in (
        (late, None),
        ("text,label\nab,1".encode("utf-16")[:-1], "utf-16"),
        (b"a", "klingon"),
    ):
        with pytest.raises(InputError, match="--encoding"):
            load(save("a.csv", content), encoding=encoding)


def test_plain_text_is_decoded_in_the_same_way(save):
    text = "Où?\r\nÀ Zürich.\rOui."
    assert read_plain_text(save("a.txt", text.encode("utf-8-sig")), None) == "Où?\nÀ Zürich.\nOui."
    with pytest.raises(InputError, match="--encoding"):
        read_plain_text(path := save("b.txt", text.encode("cp1252")), None)
    assert read_plain_text(path, "cp1252") == "Où?\nÀ Zürich.\nOui."


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_a_pipe_is_read(tmp_path):
    os.mkfifo(path := tmp_path / "a.csv")
    threading.Thread(target=path.write_bytes, args=["text,label\né,1\n".encode()], daemon=True).start()
    assert load(path).chains[0].text == "é"
