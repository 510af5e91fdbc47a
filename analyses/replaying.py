"""`replay`: running a past query again, and comparing the numbers."""

import math
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

from analyses.api import ask
from analyses.dose_response import steering
from analyses.operations import OPERATIONS
from analyses.results import Replay, Result
from analyses.results.base import Row
from analyses.saving import fitted
from featurestore.errors import FeatureStoreWarning, InputError, NotFoundError, listing
from featurestore.history import records
from featurestore.history.answer import Answer, DatasetRead, Source, answers_of, listed
from featurestore.opening import StoreLike, open_local, opened
from featurestore.query import FitQuery

# Another processor or BLAS rounds differently. This is of a number's size, or of 1 if that is larger.
TOLERANCE = 1e-5
# Messages may be reworded, and a model's folder may lie elsewhere.
_NOT_COMPARED = ("options", "warnings", "warning_codes", "model", "summary")
# What a result that does not name these options was computed with.
_EARLIER_DEFAULTS = {"interval": "test", "auc_method": "pooled"}
_BOUNDS = {"ci_low", "ci_high", "low", "high", "lead_low", "lead_high"}


def _model_here(item: DatasetRead, stored: Sequence[Row]) -> str:
    """The same weights may be stored under another folder's name."""
    named = [row for row in stored if row["dataset"] == item.dataset]
    for key in ("model", "weights_id"):
        for row in named:
            if row[key] == getattr(item, key):
                return str(row["model"])
    raise NotFoundError(
        f"The result read the dataset {item.dataset!r} of {item.model}, which is not in this store. Ask its owner "
        "for `featurestore copy STORE NEW_STORE --result ID_OR_FILE`."
    )


def options_of(answer: Answer, stored: Sequence[Row]) -> Row:
    """Its options, held to the datasets that it read: a store that has grown could read a slice's name otherwise."""
    fields = OPERATIONS[answer.operation].query.model_fields if answer.operation in OPERATIONS else {}
    options = {name: value for name, value in _EARLIER_DEFAULTS.items() if name in fields} | answer.query
    if answer.operation == "apply":
        options["probe"] = answer.probe
    elif "(" in str(options.get("probe")):
        raise InputError(
            f"This query used a classifier from Python, {options['probe']!s:.200}, which a record cannot rebuild. "
            "Ask it again in Python."
        )
    models = list(dict.fromkeys(_model_here(item, stored) for item in answer.datasets))
    names = list(dict.fromkeys(item.dataset for item in answer.datasets))
    if len(models) == 1:
        options |= {"model": models[0], "dataset": ",".join(names)}
    elif models and len(listed(options.get("model"))) == len(models):
        options["model"] = models
    elif models:  # the second side of a comparison names the other
        options["model"] = models[0]
    if isinstance(flip := options.get("flip"), str):
        options["flip"] = ",".join(name for name in flip.split(",") if name.strip() in names) or None
    return options


def _run_again(store: Any, answer: Answer) -> Result:
    if answer.operation == "steering":
        return steering(store, str(answer.probe))
    if answer.operation == "fit":  # which saves nothing here
        query = FitQuery.of(options_of(answer, store.datasets()))
        return fitted(open_local(store).snapshot(), query)[1]
    if answer.operation not in OPERATIONS:
        raise InputError(
            f"This is not a result of {listing([*OPERATIONS, 'fit', 'steering'])}. If a later release made it, "
            "upgrade featurestore. If it names no operation, run the query again."
        )
    return ask(answer.operation, store, options_of(answer, store.datasets()))


def _pairs(old: Any, new: Any, field: str) -> Iterator[tuple[str, Any, Any]]:
    """Each recorded value with its new one. What a later release adds to a result is passed over."""
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old:
            if key not in _NOT_COMPARED:
                yield from _pairs(old[key], new.get(key), f"{field}.{key}" if field else key)
    elif isinstance(old, list) and isinstance(new, list):
        if field.rpartition(".")[2] == "controls":  # by name, since there may be more baselines now
            names = [item.get("control") for item in old if isinstance(item, dict)]
            new = [item for item in new if item["control"] in names]
        if len(old) != len(new):
            yield f"length of {field}", len(old), len(new)
        else:
            for place, (one, other) in enumerate(zip(old, new, strict=True)):
                yield from _pairs(one, other, f"{field}[{place}]")
    elif old is not None:
        old, new = ("…" if isinstance(value, dict | list) else value for value in (old, new))
        yield field, old, new


def _gap(old: Any, new: Any) -> float | None:
    """None unless both are numbers."""
    if type(old) not in (int, float) or type(new) not in (int, float):
        return None
    gap = abs(old - new) if abs(old) < 1e300 else math.inf
    return gap if math.isfinite(gap) else None


def _is_same(old: Any, new: Any) -> bool:
    gap = _gap(old, new)
    if gap is None or type(old) is type(new) is int:
        return bool(old == new)
    return gap <= TOLERANCE * max(1, abs(old))


def compared(answers: Sequence[Answer], results: Sequence[Result]) -> Replay:
    pairs, changes = [], []
    for place, (old, result) in enumerate(zip(answers, results, strict=True)):
        new = Answer.model_validate(result.to_dict() | result.to_record())
        values = list(_pairs(old.values, new.values, f"answers[{place}]" if len(answers) > 1 else ""))
        if not any(type(value) in (int, float) for _, value, _ in values):
            raise InputError("This result holds a query but no numbers. Give the whole of its --json output.")
        moved = {field.rpartition(".")[2] for field, *both in values if not _is_same(*both)}
        is_earlier = old.versions.get("featurestore") == "0.2.0" and "auc_method" not in old.query
        if is_earlier and moved and moved <= _BOUNDS:
            values = [pair for pair in values if _is_same(*pair[1:])]
            changes.append("Its intervals were computed by an earlier method, so they are not compared.")
        pairs += values
        changes += old.changes(new.datasets, new.inputs)
        changes += [
            f"It was computed with {package} {number}, and now with {new.versions[package]}."
            for package, number in old.versions.items()
            if new.versions.get(package, number) != number
        ]
    differences = [
        {"field": field, "recorded": old, "replayed": new}
        for field, old, new in pairs
        if not _is_same(old, new)
    ]
    return Replay(
        matches=not differences,
        n_questions=len(answers),
        n_numbers=sum(type(old) in (int, float) for _, old, _ in pairs),
        largest_difference=max((_gap(old, new) or 0 for _, old, new in pairs), default=0),
        differences=differences,
        changes=list(dict.fromkeys(changes)),
    )


def replay(store: StoreLike, result: Source) -> Replay:
    """Run a past query again, with the options of its time, and compare every number.

    Args:
        store: An open store, or where one is.
        result: A history id, a file of `--json` output, a PNG that this package wrote, a study's folder, or a result.

    Returns:
        Whether the numbers match, those that do not, and what has changed in the store since.

    Raises:
        NotFoundError: If the store lacks a dataset that the result read.
        InputError: If this is no result, or it used a classifier from Python.
    """
    store = opened(store)
    answers = answers_of(result, store.answer)
    with records.paused(), warnings.catch_warnings():
        warnings.simplefilter("ignore", FeatureStoreWarning)  # they are the recorded result's own
        return compared(answers, [_run_again(store, answer) for answer in answers])
