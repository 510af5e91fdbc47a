"""A program that was written against a release still works: its names, arguments, flags, routes and JSON keys."""

import pytest
import released


def test_nothing_that_was_released_is_lost(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    releases = [released.read(path) for path in sorted(released.FOLDER.glob("*.txt"))]
    assert releases
    current = released.facts({subject for release in releases for subject in release})
    assert [fault for release in releases for fault in released.breaks(release, current)] == []


def breaks(old, new):
    if callable(old):
        return released.breaks(released.python_facts("f", old), released.python_facts("f", new))
    return released.breaks({"answer": released.json_keys(old)}, {"answer": released.json_keys(new)})


def function(a, b=1, *, c=2): ...


ANSWER = {"auc": 0.5, "layer": None, "cells": [{"n": 1}], "warnings": ["few rows"], "notes": []}


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (function, lambda a, b=1, *, c=2, d=3: None),
        (function, lambda a=0, b=1, c=2: None),
        (ANSWER, {**ANSWER, "more": 1, "layer": 3, "notes": ["x"], "cells": [{"n": 1.5, "m": 2}]}),
    ],
)
def test_an_addition_is_no_break(old, new):
    assert breaks(old, new) == []


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (function, lambda a, b=1: None),
        (function, lambda a, b=2, *, c=2: None),
        (function, lambda a, *, b=1, c=2: None),
        (function, lambda a, d=0, b=1, *, c=2: None),
        (function, lambda z, b=1, *, c=2: None),
        (function, lambda a, b=1, *, c=2, d: None),
        (ANSWER, {**ANSWER, "cells": [{"count": 1}]}),
        (ANSWER, {**ANSWER, "warnings": [{"message": "few rows"}]}),
        (ANSWER, {key: value for key, value in ANSWER.items() if key != "layer"}),
    ],
)
def test_a_removal_or_a_change_is_a_break(old, new):
    assert breaks(old, new) != []
