"""A result in words, made from its JSON: the caption of its chart, and its line in the history."""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from featurestore.history.answer import listed
from featurestore.utils.layer_lists import format_layers

Row = dict[str, Any]

# The options that a caption gives in other words, or that move no metric.
_SAID = {"train", "test", "slice", "layer", "test_layer", "layers", "stride", "over", "model", "dataset"}
_SAID |= {"interval", "bootstrap", "metrics", "task"}
METRIC_NAMES = {"auc": "AUC", "accuracy": "accuracy", "r2": "R²"}


def bounded(value: float, low: float | None, high: float | None) -> str:
    """Such as `0.912 (0.876 to 0.946)`."""
    return f"{value:.3f}" + ("" if low is None or high is None else f" ({low:.3f} to {high:.3f})")


def _one(row: Row, metric: str | None = None, key: str = "value") -> str:
    metric = metric or row["metric"]
    return f"{METRIC_NAMES.get(metric, metric)} {bounded(row[key], row['ci_low'], row['ci_high'])}"


def _best(result: Row) -> str:
    cell = max(result["cells"], key=lambda cell: cell["value"])
    where = f"{cell['train']} → {cell['test']}" if result.get("over") == "slices" else _layers([cell])
    return f"best of {len(result['cells'])}: {METRIC_NAMES[cell['metric']]} {cell['value']:.3f}, {where}"


def _applied(result: Row) -> str:
    shown = ("accuracy", "r2") if result["names"] else ("auc",)
    metrics = [_one(result["metrics"][name], name) for name in shown if name in result["metrics"]]
    flagged = [] if result["names"] else [f"flags {result['n_flagged']} of {result['n_scored']}"]
    return ", ".join(metrics + flagged)


def _audited(result: Row) -> str:
    if "transfers" not in result:
        return f"{result['verdict'].replace('_', ' ')}, {_one(result['detectors']['probe'], 'auc', 'auc')}"
    counts = Counter(row["status"] for row in result["transfers"])
    others = (f"{count} {status}" for status, count in counts.items() if status != "holds")
    return ", ".join([f"holds on {counts['holds']} of {counts.total()}", *others])


# An operation that is not listed has its name as its title, and no headline.
_TITLES = {
    "auc": "A probe's AUC",
    "evaluate": "A probe on held-out rows",
    "ensemble": "A probe of several layers",
    "sweep": "A probe at each layer",
    "matrix": "Transfer of a probe",
    "compare": "Two probes compared",
    "controls": "A probe beside its controls",
    "audit": "A probe beside cheaper detectors",
    "project": "States in two dimensions",
    "fit": "A probe that was saved",
    "apply": "Scores of a saved probe",
    "steering": "Steering along a saved probe",
}
_HEADLINES: dict[str, Callable[[Row], str]] = {
    **dict.fromkeys(["auc", "evaluate", "ensemble", "fit"], _one),
    **dict.fromkeys(["sweep", "matrix"], _best),
    "compare": lambda result: _one(result, "difference", "difference"),
    "controls": lambda result: _one(result["probe"]),
    "audit": _audited,
    "apply": _applied,
}


def title(result: Row) -> str:
    if "transfers" in result:
        return "A probe on other data"
    return _TITLES.get(result["operation"]) or (result["operation"] or "result").capitalize()


def headline(result: Row) -> str:
    return _HEADLINES[result["operation"]](result) if result["operation"] in _HEADLINES else ""


def model_names(models: Iterable[str]) -> dict[str, str]:
    """A folder goes by as few of its last parts as tell it from the others: the rest is one machine's business."""
    parts = {model: model.strip("/").split("/") for model in models}

    def short(model: str) -> str:
        path, others = parts[model], [parts[other] for other in parts if other != model]
        distinct = (n for n in range(1, len(path)) if all(other[-n:] != path[-n:] for other in others))
        return "/".join(path[-next(distinct, len(path)) :])

    return {model: short(model) if os.path.isabs(model) else model for model in parts}


def _joined(names: Iterable[Any], between: str = ", ") -> str:
    return between.join(dict.fromkeys(map(str, names)))


def _parts(result: Row) -> list[Row]:
    """The pieces of a result that each have slices and a layer."""
    if "transfers" in result:
        query = result["query"]
        tests = listed(query["test"])
        tests = [f"{len(tests)} test slices"] if len(tests) > 2 else tests  # which the rows name
        tests = ["each held-out value", *tests] if query["hold_out"] else tests
        layers = [row["layer"] for row in result["choices"]]
        return [{"train": query["train"], "test": "; ".join(tests), "layer": layers}]
    cells = result.get("cells") or [result.get(key) for key in ("first", "second", "probe")]
    return [cell for cell in cells if isinstance(cell, dict)] or [{**result["query"], **result}]


def _numbers(part: Row, keys: Sequence[str]) -> list[int]:
    """The layers under the first of these keys that has any."""
    for key in keys:
        nested = [layer for item in listed(part.get(key)) for layer in listed(item)]
        if layers := [layer for layer in nested if isinstance(layer, int)]:
            return layers
    return []


def _layers(parts: Sequence[Row]) -> str:
    keys = ("layer", "chosen_layers", "layers")
    trained, tested = (
        sorted({layer for part in parts for layer in _numbers(part, among)})
        for among in (keys, ("test_layer", *keys))
    )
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
