"""Shorthands for the tests of reading users' data."""

import json

from hypothesis import settings
from hypothesis import strategies as st

from ingest.layouts.registry import read
from ingest.options import ReadOptions

seeded = settings(derandomize=True, deadline=None, max_examples=100, database=None)
characters = st.one_of(st.sampled_from(list('",;\t|\r\n {}[]\\\u2028é😀0')), st.characters(codec="utf-8"))
texts = st.text(characters, min_size=1, max_size=12).filter(str.strip)


def jsonl(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def load(data, labels_required=True, **options):
    return read(data, ReadOptions(**options), labels_required=labels_required)


def summary(source):
    assert source.bad == []
    return [(chain.id, chain.text, chain.label, chain.extra) for chain in source.chains]


def labelled(*values):
    return [{"text": f"t{number}", "label": value} for number, value in enumerate(values)]


def saver(folder):
    """A function that writes text or bytes to a named file in the folder, and returns its path."""

    def save(name, content):
        path = folder / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return save
