"""A past result, in any form, is asked again; and a wrong number never passes."""

import json
import shutil
import struct
import zlib

import pytest
from sklearn.linear_model import LogisticRegression
from store_tools import command
from support import add, planted_store

import analyses
import featurestore
from analyses.api import ask
from analyses.operations import OPERATIONS

pytestmark = pytest.mark.filterwarnings("ignore::featurestore.FeatureStoreWarning")
QUICK = {"bootstrap": 50, "folds": 2, "probe": "ridge"}
# With the layers that each figure must name. An operation that is not here is asked its model's examples.
QUERIES = {
    "auc": ({"layer": 2, "test_layer": 3, "train": "final", "test": "facts", **QUICK}, "layer 2 → 3"),
    "sweep": ({"train": ["final", "facts"], **QUICK}, "layers 0-4"),
    "matrix": ({"train": "final", "test": "facts", "stride": 2, **QUICK}, "layers 0,2,4"),
    "ensemble": ({"train": "final", "layers": "2,3", **QUICK}, "layers 2-3"),
    "compare": ({"train": "final", "layer": [2, 3], "versus": "probe=lda", **QUICK}, "layers 2-3"),
    "controls": ({"train": "final", "layer": 2, "shuffles": 2, "directions": 2, **QUICK}, "layer 2"),
    "project": ({"slice": "final", "layer": 2}, "layer 2"),
    "apply": ({"probe": "kept", "test": "final", "bootstrap": 50}, "layer 2"),
    "audit": ({"train": "final", "layers": "2", "bootstrap": 100}, "layer 2"),
}


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return planted_store(tmp_path_factory.mktemp("replay") / "store", n_chains=40, width=6)


@pytest.fixture
def copy(store, tmp_path):
    return featurestore.open(shutil.copytree(store.location, tmp_path / "copy"))


def newest(store):
    return store.history(limit=1)["id"][0].as_py()


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=pytest.mark.slow if name in ("audit", "controls") else ())
        for name in OPERATIONS
    ],
)
def test_every_operation_is_recorded_captioned_and_replayed(store, name):
    fields = OPERATIONS[name].query.model_fields
    usual = {key: 2 if key == "layer" else "final" for key, field in fields.items() if field.is_required()}
    options, layers = QUERIES.get(name, (usual, "layer 2"))
    if name == "apply":
        analyses.fit_probe(store, "kept", train="facts", layer=2, bootstrap=0)
    result = ask(name, store, options)
    assert store.history(limit=1)["operation"].to_pylist() == [name]
    id = newest(store)
    found = analyses.replay(store, id)
    assert (found.matches, found.largest_difference, found.changes) == (True, 0, [])
    assert newest(store) == id  # a replay asks nothing new
    title = result.plot().to_dict()["title"]
    assert title["text"] and title["subtitle"][0].startswith("toy · chains")
    assert "final" in title["subtitle"][1] and title["subtitle"][1].endswith(layers)


def numbers(value, path=()):
    if isinstance(value, dict | list):
        for key, part in value.items() if isinstance(value, dict) else enumerate(value):
            yield from numbers(part, (*path, key))
    elif type(value) in (int, float):
        yield path


def test_each_altered_number_is_found(store):
    plain = analyses.auc(store, layer=2, train="final", metrics=True, scores=True, **QUICK).to_dict()
    figures = {key: value for key, value in plain.items() if key not in ("query", "options")}
    paths = list(numbers(figures))
    for *path, last in paths:
        holder = plain
        for key in path:
            holder = holder[key]
        holder[last] += 1 if isinstance(holder[last], int) else 1e-3 * max(1, abs(holder[last]))
    found = analyses.replay(store, plain)
    assert not found and len(found.differences) == found.n_numbers == len(paths) > 100


def test_changed_data_is_named_and_the_command_fails(copy, tmp_path):
    words = ["--store", copy.location]
    printed = command(
        "featurestore", "auc", "--layer", 2, "--train", "final", "--test", "facts", "--json", *words
    )
    (file := tmp_path / "r.json").write_text(printed.stdout, "utf-16")  # as PowerShell's > saves it
    assert "The numbers match" in command("featurestore", "replay", file, *words).stdout
    rows, id = copy.select("facts"), newest(copy)
    labels = rows.meta["label"].to_numpy()
    # Doubled states leave every AUC as it was, but not the scores.
    add(copy, "facts", 2 * rows.array(), settings={"replace": True}, label=labels)
    found = json.loads(command("featurestore", "replay", id, "--json", *words, ok=False).stdout)
    assert found["changes"] == ["Dataset 'facts' of toy has changed."]
    assert "summaries.scores.score.sd" in [item["field"] for item in found["differences"]]
    assert "auc" not in [item["field"] for item in found["differences"]]
    copy.remove("facts")
    assert "'facts' of toy, which is not" in command("featurestore", "replay", file, *words, ok=False).stderr


def test_a_store_that_has_grown_reads_the_same_rows(copy):
    result = analyses.auc(copy, layer=2, train="final", **QUICK)
    rows = copy.select("final")
    for name, model in (("more", "toy"), ("chains", "other")):
        add(
            copy,
            name,
            -rows.array(),
            model,
            label=rows.meta["label"].to_numpy(),
            position=["final"] * len(rows),
        )
    with pytest.raises(featurestore.InputError, match="several"):
        analyses.auc(copy, **result.query)
    assert analyses.replay(copy, result).matches
    both = analyses.sweep(copy, train="chains:final", model=["toy", "other"], layers="2", **QUICK)
    assert analyses.replay(copy, both).matches


def test_a_saved_probe_replays_and_its_replacement_is_noticed(copy):
    saved = analyses.fit_probe(copy, "p", train="final", layer=2, **QUICK)
    assert analyses.replay(copy, newest(copy)).matches
    results = [analyses.apply_probe(copy, probe, test="facts", bootstrap=50) for probe in ("p", saved)]
    assert [(found.matches, found.changes) for found in (analyses.replay(copy, r) for r in results)] == [
        (True, [])
    ] * 2
    assert results[0].plot().title.subtitle[:2] == ["toy · facts", "probe p · facts · layer 2"]
    analyses.fit_probe(copy, "p", train="answer", layer=2, replace=True, **QUICK)
    found = analyses.replay(copy, results[0])
    assert (found.matches, found.changes) == (False, ["Probe 'p' has changed."])


def chunks(png):
    """As the PNG specification has it, with each checksum checked."""
    place = 8
    while place < len(png):
        (size,) = struct.unpack_from(">I", png, place)
        body, crc = png[place + 4 : place + 8 + size], png[place + 8 + size : place + 12 + size]
        assert zlib.crc32(body) == int.from_bytes(crc)
        yield body[:4], body[4:]
        place += size + 12


@pytest.mark.slow
def test_a_png_carries_its_query(store, copy, tmp_path):
    result = analyses.sweep(store, train="final", train_where="even", layers="2,3", **QUICK)
    result.plot().properties(width=200).save(figure := tmp_path / "figure.png")
    assert analyses.replay(copy, figure).matches
    parts = list(chunks(figure.read_bytes()))
    assert (parts[0][0], parts[-1][0]) == (b"IHDR", b"IEND")
    text = zlib.decompress(dict(parts)[b"zTXt"].removeprefix(b"featurestore\0\0"))
    assert json.loads(text)["answers"][0]["query"] == result.query
    assert "train_where=even" in result.plot().title.subtitle[2]

    def resaved(kind, body):
        kept = [(kind, b"featurestore\0" + body) if old == b"zTXt" else (old, own) for old, own in parts]
        framed = (struct.pack(">I", len(b)) + k + b + struct.pack(">I", zlib.crc32(k + b)) for k, b in kept)
        figure.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(framed))
        return figure

    for kind, body in (
        (b"tEXt", text),
        (b"iTXt", b"\0\0\0\0" + text),
        (b"iTXt", b"\1\0\0\0" + zlib.compress(text)),
    ):
        assert analyses.replay(copy, resaved(kind, body)).matches
    for kind, body, cause in (
        (b"tIME", b"", "carries no query"),
        (b"zTXt", b"\0spoilt", "damaged"),
        (b"zTXt", b"\0" + zlib.compress(text)[:200], "whole JSON"),
    ):
        with pytest.raises(featurestore.InputError, match=cause):
            analyses.replay(copy, resaved(kind, body))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "whole JSON"),
        ("[" * 100_000, "whole JSON"),
        ("[]", "holds no answer"),
        ('{"auc": 1}', "query"),
        ('{"query": {}, "datasets": [], "operation": "dream"}', "later release"),
        ('{"query": {"layer": 2, "train": "final"}, "datasets": [], "operation": "auc"}', "no numbers"),
        ('{"query": {"layer": 2, "model": 5}, "datasets": [], "operation": "auc"}', "train"),
    ],
    ids=range(7),
)
def test_what_is_not_a_result_is_refused(store, tmp_path, content, cause):
    (file := tmp_path / "r.json").write_text(content)
    with pytest.raises(featurestore.InputError, match=cause):
        analyses.replay(store, file)


def test_a_classifier_from_python_is_recorded_but_never_rebuilt(store):
    analyses.auc(store, layer=2, train="final", probe=LogisticRegression(C=2), bootstrap=0)
    with pytest.raises(featurestore.InputError, match=r"LogisticRegression\(C=2\)"):
        analyses.replay(store, newest(store))


@pytest.mark.slow
def test_models_in_folders_are_named_briefly_but_apart(tmp_path, store):
    own, rows = featurestore.open(tmp_path, create=True), store.select("facts")
    models = ["/srv/runs/base/final", "/srv/runs/tuned/final", "/srv/other"]
    for model in models:
        add(own, "facts", rows.array(), model, label=rows.meta["label"].to_numpy())
    spec = analyses.sweep(own, train="facts", model=models, layers="2", **QUICK).plot().to_dict()
    assert spec["title"]["subtitle"][0] == "base/final, tuned/final, other · facts"
    assert len(spec["layer"][0]["encoding"]["color"]["scale"]["domain"]) == 3
