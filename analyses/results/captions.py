"""A result in words, made from its JSON: the caption of its figure, and its line in the history."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from featurestore.history.answer import listed
from featurestore.utils.layer_lists import format_layers

Row = dict[str, Any]

# The options that a caption gives in other words, or that move no figure.
_SAID = {"train", "test", "slice", "layer", "test_layer", "layers", "stride", "over", "model", "dataset"}
_SAID |= {"interval", "bootstrap", "metrics", "task"}
_METRICS = {"auc": "AUC", "r2": "R²"}


def _bounded(name: str, value: float, row: Row) -> str:
    low, high = row.get("ci_low"), row.get("ci_high")
    return f"{name} {value:.3f}" + ("" if low is None or high is None else f" ({low:.3f} to {high:.3f})")


def _metric(row: Row) -> tuple[str, float]:
    name = str(row.get("metric", "auc"))
    return _METRICS.get(name, name), row["value"] if "value" in row else row["auc"]


def _one(result: Row) -> str:
    return _bounded(*_metric(result), result)


def _best(result: Row) -> str:
    cell = max(result["cells"], key=lambda cell: _metric(cell)[1])
    name, value = _metric(cell)
    where = f"{cell['train']} → {cell['test']}" if result.get("over") == "slices" else _layers([cell])
    return f"best of {len(result['cells'])}: {name} {value:.3f}, {where}"


def _applied(result: Row) -> str:
    if result.get("names"):
        figures = [(name, own) for name, own in result["metrics"].items() if name in ("accuracy", "r2")]
        return "".join(_bounded(_METRICS.get(name, name), own["value"], own) for name, own in figures)
    own = result["metrics"].get("auc")
    flagged = f"flags {result['n_flagged']} of {result['n_scored']}"
    return f"{_bounded('AUC', own['value'], own)}, {flagged}" if own else flagged


class _About(NamedTuple):
    title: str
    headline: Callable[[Row], str] = lambda _: ""


# An operation that is not listed has its name as its title, and no headline.
_ABOUT = {
    "auc": _About("A probe's AUC", _one),
    "evaluate": _About("A probe on held-out rows", _one),
    "ensemble": _About("A probe of several layers", _one),
    "sweep": _About("A probe at each layer", _best),
    "matrix": _About("Transfer of a probe", _best),
    "compare": _About("Two probes compared", lambda r: _bounded("difference", r["difference"], r)),
    "controls": _About("A probe beside its controls", lambda r: _one(r["probe"])),
    "audit": _About(
        "A probe beside cheaper detectors", lambda r: f"{r['verdict']}, {_one(r['detectors']['probe'])}"
    ),
    "project": _About("States in two dimensions"),
    "apply": _About("Scores of a saved probe", _applied),
    "steering": _About("Steering along a saved probe"),
}


def _about(result: Row) -> _About:
    name = result["operation"] or "result"
    return _ABOUT.get(name) or _About(name.capitalize())


def title(result: Row) -> str:
    return _about(result).title


def headline(result: Row) -> str:
    return _about(result).headline(result)


def model_names(models: Iterable[str]) -> dict[str, str]:
    """A folder goes by as few of its last parts as tell it from the others: the rest is one machine's business."""
    parts = {model: model.strip("/").split("/") for model in models}

    def short(model: str) -> str:
        own, others = parts[model], [parts[other] for other in parts if other != model]
        distinct = (n for n in range(1, len(own)) if all(other[-n:] != own[-n:] for other in others))
        return "/".join(own[-next(distinct, len(own)) :])

    return {model: short(model) if os.path.isabs(model) else model for model in parts}


def _joined(names: Iterable[Any], between: str = ", ") -> str:
    return between.join(dict.fromkeys(map(str, names)))


def _parts(result: Row) -> list[Row]:
    """The pieces of a result that each have slices and a layer."""
    cells = result.get("cells") or [result.get(key) for key in ("first", "second", "probe")]
    return [cell for cell in cells if isinstance(cell, dict)] or [{**result["query"], **result}]


def _numbers(parts: Sequence[Row], *keys: str) -> list[int]:
    """The layers under the first of these keys that a part has."""
    found: list[int] = []
    for part in parts:
        for key in keys:
            nested = [layer for own in listed(part.get(key)) for layer in listed(own)]
            if own := [layer for layer in nested if isinstance(layer, int)]:
                found += own
                break
    return sorted(set(found))


def _layers(parts: Sequence[Row]) -> str:
    keys = ("layer", "chosen_layers", "layers")
    trained, tested = _numbers(parts, *keys), _numbers(parts, "test_layer", *keys)
    onto = "" if tested == trained else f" → {format_layers(tested)}"
    return f"layer{'s' * (len(trained) > 1)} {format_layers(trained)}{onto}" if trained else ""


def _slices(parts: Sequence[Row]) -> str:
    pairs = [
        (part.get("train"), part.get("test") or part.get("slice") or part.get("train")) for part in parts
    ]
    if len(set(pairs)) <= 2:
        return _joined((f"{train} → {test}" if train else test for train, test in pairs), "; ")
    return " → ".join(_joined(filter(None, side), "; ") for side in zip(*pairs, strict=True))


def subjects(results: Sequence[Row]) -> tuple[str, str]:
    """The slices and the layers that these results are about."""
    parts = [part for result in results for part in _parts(result)]
    return _slices(parts), _layers(parts) or _layers(
        [item for result in results for item in result["inputs"]]
    )


def caption(results: Sequence[Row]) -> list[str]:
    """Lines that name the model, datasets, slices and layers, and the other options that all results were given."""
    read = [item for result in results for item in result["datasets"]]
    probes = [f"probe {i['name']}" for result in results for i in result["inputs"] if i["kind"] == "probe"]
    shared = {
        name: value
        for name, value in results[0]["options"].items()
        if name not in _SAID and all(result["options"].get(name) == value for result in results)
    }
    lines = [
        [
            _joined(model_names(item["model"] for item in read).values()),
            _joined(item["dataset"] for item in read),
        ],
        [*probes, *subjects(results)],
        [f"{name}={_joined(listed(value))}" for name, value in shared.items()],
    ]
    return [" · ".join(filter(None, line)) for line in lines if any(line)]
