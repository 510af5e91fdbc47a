"""Bytes become the text that was saved."""

import os
import threading

import pytest
from source_tools import load

from featurestore.errors import InputError
from ingest.readers.files import read_plain_text

WESTERN = ["Zürich", "née à Århus", "naïve – €5", "5°C", "½", "© 2020", "2×3", "it’s", "¿Qué?", "é"]
OTHERS = [
    "Москва",
    "東京",
    "😀",
    "\x1b[31mred\x1b[0m",
    "+AGE- ~{ab~}",
    "é\x00",
    "<meta charset=koi8-r> é",
    "Ã©",
]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32", "cp1252"])
def test_short_files_keep_their_text(save, encoding):
    for text in WESTERN + OTHERS * (encoding != "cp1252"):
        source = load(save("a.csv", f"text,label\n{text},1\n".encode(encoding)))
        assert [chain.text for chain in source.chains] == [text]
        assert len(source.warnings) == (encoding == "cp1252")


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_the_first_accent_may_come_late(save, encoding):
    content = "text,label\n" + f"{'x' * 10_000},1\n" * 100 + "café,0\n"
    assert load(save("a.csv", content.encode(encoding))).chains[-1].text == "café"


def test_a_damaged_first_accent_draws_a_warning_whose_remedy_works(save):
    path = save("a.csv", b"text,label\ncaf\xe9,0\n" + "née,1\n".encode())
    assert "utf-8" in load(path).warnings[0]
    source = load(path, encoding="utf-8")
    assert [chain.text for chain in source.chains] == ["née"]
    assert [row.origin for row in source.bad] == ["a.csv line 2"]


def test_a_file_cut_within_a_character_is_refused(save):
    with pytest.raises(InputError, match=r"a\.csv is not valid utf-16.*--encoding"):
        load(save("a.csv", "text,label\nab,1\ncd,0\n".encode("utf-16")[:-1]))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_plain_text_is_decoded_in_the_same_way(save, encoding):
    warnings = []
    path = save("a.txt", "Où?\r\nÀ Zürich.\rOui.".encode(encoding))
    assert read_plain_text(path, None, warnings) == "Où?\nÀ Zürich.\nOui."
    assert len(warnings) == (encoding == "cp1252")


def test_damaged_plain_text_is_refused(save):
    with pytest.raises(InputError, match="--encoding"):
        read_plain_text(save("a.txt", "née\n".encode() + b"caf\xe9\n"), None, [])


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_a_pipe_is_read(tmp_path):
    os.mkfifo(path := tmp_path / "a.csv")
    threading.Thread(target=path.write_bytes, args=["text,label\né,1\n".encode()], daemon=True).start()
    assert load(path).chains[0].text == "é"


def test_an_accent_at_the_edge_of_what_is_examined(save):
    for length in range(2**16 - 3, 2**16 + 1):
        text = "x" * length + "é"
        assert load(save("a.csv", f"text,label\n{text},1\n")).chains[0].text == text


def test_utf16_may_begin_with_a_blank_line_or_another_script(save):
    for top in ("\n", "\r\n", "上下\n", "東京\n"):
        assert load(save("a.csv", f"{top}text,label\né,1\n".encode("utf-16"))).chains[0].text == "é"
