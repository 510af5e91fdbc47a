"""The interface as lists of facts, which a release records in tests/fixtures/released/ and later code must keep.

| Fact | Meaning |
|---|---|
| `name=1`, `--name=1` | An argument, flag or HTTP parameter, and its default |
| `name!` | One that is required |
| `0:name` | One that can also be given by position |
| `--name?` | A flag that takes no value |
| `is:name` | The module that defines a public name |
| `name` | A field, property or base class |
| `cells[].auc:number` | A key of a JSON answer, and its type. `cells[].{ a b }` is two keys |
"""

import inspect
import itertools
import json
import os
import re
import tempfile
import textwrap
import warnings
from contextlib import chdir
from pathlib import Path
from pkgutil import resolve_name

import interface
from serving import served
from store_tools import command, write_lines
from tiny_models import save_model

import analyses
import featurestore
import ingest

FOLDER = Path(__file__).parents[1] / "fixtures" / "released"
_ASKED = "--train final --bootstrap 20"
# In this order, each with --json. They also ask for whatever adds keys, warnings among them.
_COMMANDS = [
    "ingest run --dataset steps.jsonl --model model --skip-bad --dry-run",
    "ingest run --dataset steps.jsonl --model model --skip-bad",
    "ingest lens --dataset steps",
    "featurestore ls",
    "featurestore show steps",
    "featurestore export --out rows.npz",
    f"featurestore auc {_ASKED} --layer cv --C cv --metrics --scores --repeats 2 --split rows",
    f"featurestore auc {_ASKED} --layer 1 --scores",
    f"featurestore sweep {_ASKED}",
    f"featurestore matrix {_ASKED}",
    f"featurestore ensemble {_ASKED} --scores",
    f"featurestore compare {_ASKED} --layer 1 --layer 2",
    f"featurestore controls {_ASKED} --layer 1 --shuffles 3 --directions 3",
    f"featurestore probe fit p {_ASKED} --layer 1 --train-where row<40",
    "featurestore probe ls",
    "featurestore probe show p",
    "featurestore probe apply p --test final --scores --bootstrap 20",
    "featurestore probe export p --out p.json",
    "featurestore probe import p.json --name q",
    "featurestore probe cosine",
    "featurestore probe rm q",
    "ingest steer --probe p --n 4 --strengths 1 --directions 1",
    "featurestore steering p",
    "featurestore score --probe p steps.json",
    "featurestore copy store other",
    "featurestore rm steps --store other",
    "featurestore gc --dry-run --store other",
]
_QUESTION = "train=final&bootstrap=20"
_REQUESTS = [
    *("/health", "/datasets", "/probes", "/sql?q=SELECT 1 AS a", "/examples?text=true&limit=1", "/absent"),
    *(f"/{name}?{_QUESTION}" for name in ("sweep", "matrix", "ensemble")),
    *(f"/{name}?{_QUESTION}&layer=1" for name in ("auc", "controls")),
    f"/compare?{_QUESTION}&layer=1&layer=2",
]
# Keys whose content depends on the data, or on what is installed.
_VARYING = ("versions", "token_kinds", "cautions", "notes", "questions")
_TYPES = {bool: "boolean", int: "number", float: "number", str: "string"}


def _parameter(name, default, place=None, is_required=False):
    return (
        ("" if place is None else f"{place}:")
        + name
        + ("!" if is_required else f"={default!r}".replace(" ", ""))
    )


def _signature(function):
    return [
        _parameter(p.name, p.default, None if p.kind is p.KEYWORD_ONLY else place, p.default is p.empty)
        for place, p in enumerate(interface.parameters(function))
        if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)
    ]


def python_facts(path, value):
    if not inspect.isclass(value):
        return {f"{path}()": _signature(value)}
    members = interface.members(value)
    if path in interface.public_names() and "__init__" in vars(value):
        members["__init__"] = value.__init__
    bases = [base.__name__ for base in value.__mro__[1:-3]] if issubclass(value, Exception) else []
    return {
        path: [*bases, *interface.fields(value), *(name for name, m in members.items() if not callable(m))],
        **{f"{path}.{name}()": _signature(member) for name, member in members.items() if callable(member)},
    }


def _python(paths):
    """Each public name, in its package and in the module that defines it, and whatever else `paths` finds."""
    names = interface.public_names()
    homes = {f"{value.__module__}.{value.__name__}": [f"is:{path}"] for path, value in names.items()}
    facts = {}
    for path, value in (names | interface.result_classes()).items():
        facts |= python_facts(path, value)
    for path in [*homes, *(path for path in paths if re.fullmatch(r"[\w.]+", path) and path not in facts)]:
        try:
            value = resolve_name(path)
        except (ImportError, AttributeError):
            continue
        facts[path] = [f"is:{name}" for name, public in names.items() if public is value]
    return facts | python_facts("Store.probes", type(featurestore.open().probes))


def _flags(found):
    arguments = [p for p in found.params if p not in interface.options(found)]
    return [_parameter("", p.default, place, p.required) for place, p in enumerate(arguments)] + [
        f"{flag}?" if p.is_flag else _parameter(flag, p.default, None, p.required)
        for p in interface.options(found)
        for flag in p.opts + p.secondary_opts
    ]


def _routes(schema):
    facts = {}
    for path, methods in schema["paths"].items():
        for method, route in methods.items():
            given = [(p["name"], p["schema"], p.get("required", False)) for p in route.get("parameters", ())]
            if "requestBody" in route:
                name = route["requestBody"]["content"]["application/json"]["schema"]["$ref"].rpartition("/")[
                    2
                ]
                body = schema["components"]["schemas"][name]
                given += [(f"body.{k}", v, k in body["required"]) for k, v in body["properties"].items()]
            facts[f"{method.upper()} {path}"] = [
                _parameter(name, about.get("default"), None, is_required)
                for name, about, is_required in given
            ]
    return facts


def json_keys(value, path=""):
    if path.endswith(_VARYING) or path == "folds":
        return [path]
    if path.endswith("warnings") and value == []:  # whether there are any depends on the data
        value = [""]
    if isinstance(value, dict):
        inner = {f"{path}.{name}".lstrip(".").replace(" ", "_"): item for name, item in value.items()}
        return [key for name, item in inner.items() for key in json_keys(item, name)]
    if isinstance(value, list) and value:
        return list(dict.fromkeys(key for item in value for key in json_keys(item, f"{path}[]")))
    is_typed = type(value) in _TYPES and not path.startswith("tables.")  # a study's cell may be null
    return [f"{path}:{_TYPES[type(value)]}" if is_typed else path]


def _answers():
    save_model("model", decoder_layers=2)
    rows = [
        {
            "question": f"{n}?",
            "steps": [f"{n} + 1", f"= {n + 1 + n % 2}"],
            "mistake_index": 1 if n % 2 else -1,
        }
        for n in range(40)
    ]
    write_lines(Path("steps.jsonl"), [*rows, {**rows[0], "steps": []}])
    Path("steps.json").write_text(json.dumps(rows[:2]), encoding="utf-8")
    paths = list(interface.commands())
    for line in _COMMANDS:
        program, *words = line.split()
        name = max((path for path in paths if f"{line} ".startswith(f"{path} ")), key=len)
        yield f"{name} --json", json.loads(command(program, *words, "--json").stdout)
    Path("other/head.json").write_bytes(b"?")
    damage = command("featurestore", "verify", "--store", "other", "--json", ok=False)
    yield "featurestore verify --json", json.loads(damage.stdout)
    for name, n in (("cot_chains", 24), ("arithmetic", 40), ("capitals", 40)):
        ingest.run(name, store="papers", model="model", n=n)
    ingest.lens("arithmetic,capitals", store="papers")
    for name in ("cross-position", "cross-format"):  # without the time that drawing the figures takes
        report = analyses.study("papers", name, bootstrap=100).to_dict()
        yield f"featurestore study {name} --json", report


def _http(client):
    for path in _REQUESTS:
        yield f"GET {path.partition('?')[0]} answer", client.get(path).json()
    job = client.finish(client.start("auc", train="final", layer=2, bootstrap=20).json())
    yield "GET /jobs/{id} answer", {**job, "result": None}
    yield "POST /score answer", client.post("/score", json={"probe": "p", "text": "1?\n1 + 1"}).json()


def facts(paths=()):
    """{subject: its facts}, from using the code in the working folder, which must be empty."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", featurestore.FeatureStoreWarning)
        answers = list(_answers())
    with served(featurestore.open(), with_model=True) as client:
        answers += _http(client)
        routes = _routes(client.ok("/openapi.json").json())
    found = _python(paths) | {path: _flags(item) for path, item in interface.commands().items()} | routes
    for subject, answer in answers:
        found[subject] = list(dict.fromkeys([*found.get(subject, ()), *json_keys(answer)]))
    return found


def _implied(fact):
    """What else is true of code that has this fact: an optional argument serves where a required one did."""
    forms = {fact, re.sub(r"^\d+:(?=\w)", "", fact)}
    forms |= {re.sub("=.*", "!", form) for form in forms}
    return forms | {fact[: found.start()] for found in re.finditer(r"[.:\[]", fact) if "=" not in fact}


def breaks(released, current):
    """How `current` would break a program that was written against `released`."""
    found = []
    for subject, old in released.items():
        if subject not in current:
            found.append(f"{subject} is gone")
            continue
        kept = set().union(*map(_implied, current[subject]))
        found += [f"{subject} has lost {fact}" for fact in old if fact not in kept]
        required = (fact for fact in current[subject] if fact.endswith("!"))
        found += [f"{subject} requires {fact}" for fact in required if not _implied(fact) & set(old)]
    return found


def _folded(own):
    """`a.b a.c` as `a.{ b c }`."""
    for prefix, run in itertools.groupby(own, lambda fact: re.match(r"([^=]*\.)?", fact)[0]):
        run = list(run)
        yield from [f"{prefix}{{", *(f.removeprefix(prefix) for f in run), "}"] if prefix and run[1:] else run


def _unfolded(words):
    prefix = ""
    for word in words:
        if word == "}" or word.endswith(".{"):
            prefix = word[:-1]
        else:
            yield prefix + word


def write(path, subjects):
    """A subject on a line, and its facts indented below."""
    wrap = textwrap.TextWrapper(120, "  ", "  ", break_long_words=False, break_on_hyphens=False).wrap
    with path.open("x", encoding="utf-8") as file:
        for subject, own in subjects.items():
            file.writelines(f"{line}\n" for line in [subject, *wrap(" ".join(_folded(own)))])
    assert read(path) == subjects


def read(path):
    entries = re.findall(r"^(\S.*)\n((?: .*\n)*)", path.read_text(encoding="utf-8"), re.M)
    return {subject: list(_unfolded(own.split())) for subject, own in entries}


if __name__ == "__main__":
    target = FOLDER.resolve() / f"{featurestore.__version__}.txt"
    os.environ.pop("FEATURESTORE", None)
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        write(target, facts())
    print(f"Wrote {target}.")
