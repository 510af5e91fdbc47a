"""Shorthands for the tests of reading users' data."""

import json
import re
import shlex

import pytest
from hypothesis import settings, strategies as st

from featurestore.errors import InputError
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


def as_options(flags):
    words = shlex.split(flags)
    pairs = zip(words[::2], words[1::2], strict=True)
    return {flag[2:].replace("-", "_"): value.replace("\\n", "\n") for flag, value in pairs}


def hints(data, **options):
    """The options that the refusal of some data suggests: each way to read it, or one set for several causes."""
    with pytest.raises(InputError) as refusal:
        load(data, **options)
    suggested = re.findall(
        r"[Pp]ass (--.*)\.$", str(refusal.value).partition(" cannot be used:")[0], re.MULTILINE
    )
    return [as_options(flags) for flags in suggested[-1].split(", or ")]
