"""From a slice's name to the datasets and rows that it means."""

import os
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral

from featurestore.errors import InputError, NotFoundError, listing, suggestion
from featurestore.storage.datasets import Dataset, StateSpace, weights_ids
from featurestore.utils.column_names import Names, several
from featurestore.utils.layer_lists import Layers, format_layers, parse_layers


@dataclass(frozen=True)
class Term:
    """A whole dataset, or its rows where `column` equals `value`."""

    dataset: Dataset
    column: str | None = None
    value: str | int | None = None


def find_model(models: Sequence[str], wanted: str) -> str:
    """A model by its full name, its folder, or the last part of its name if that is unique."""
    for exact in (wanted, os.path.realpath(wanted) if wanted.isprintable() else wanted):
        if exact in models:
            return exact
    fits = [model for model in models if model.endswith("/" + wanted)]
    if len(fits) != 1:
        raise NotFoundError(f"No model is named {wanted!r}. The store has: {listing(models)}.")
    return fits[0]


def no_datasets(location: str | None = None) -> str:
    """What to say of an empty store."""
    command = f"ingest run --dataset capitals --store {shlex.quote(location or 'STORE')}"
    return f"The store has no datasets yet. Add one with `{command}`."


def narrow(datasets: Sequence[Dataset], dataset: Names, model: str | None) -> list[Dataset]:
    if not datasets:
        raise NotFoundError(no_datasets())
    if model is not None:
        model = find_model(sorted({item.model for item in datasets}), str(model))
        datasets = [item for item in datasets if item.model == model]
    if dataset is None:
        return list(datasets)
    known = sorted({item.name for item in datasets})
    wanted = several(dataset) or [""]
    for name in wanted:
        if name not in known:
            where = f" for {model}" if model else ""
            raise NotFoundError(
                f"No dataset is named {name!r}{where}.{suggestion(name, known)} There are: {listing(known)}."
            )
    return [item for item in datasets if item.name in wanted]


def one_dataset(datasets: Sequence[Dataset], name: str, model: str | None) -> Dataset:
    return _only([Term(item) for item in narrow(datasets, name, model)], name).dataset


def resolve(datasets: Sequence[Dataset], name: Names) -> list[Term]:
    """The terms of a slice such as `cot_chains:final,capitals`. With no name, every dataset."""
    if name is None:
        if len(models := sorted({item.model for item in datasets})) > 1:
            raise InputError(f"The store has several models: {listing(models)}. Choose one with model=.")
        return [Term(item) for item in datasets]
    return [_term(datasets, piece) for piece in several(name) or [""]]


def _term(datasets: Sequence[Dataset], name: str) -> Term:
    qualifier, colon, part = name.partition(":")
    if colon:
        datasets = narrow(datasets, qualifier, None)
        part = part.strip()
    elif whole := [Term(item) for item in datasets if item.name == name]:
        return _only(whole, name)
    else:
        part = name
    step = re.fullmatch(r"step([0-9]{1,9})", part)
    readings = [("position", part), ("step", int(step[1]) if step else None), ("format", part)]
    for column, value in readings:
        if terms := [Term(d, column, value) for d in datasets if str(value) in d.metadata.slices[column]]:
            return _only(terms, name)
    parts = list(dict.fromkeys(row["slice"] for item in datasets for row in item.slices()))
    names = sorted({item.name for item in datasets})
    raise NotFoundError(
        f"No slice is named {name!r}.{suggestion(part, names + parts)} Datasets: {listing(names)}. "
        f"Positions, steps and formats: {listing(parts)}."
    )


def _only(terms: list[Term], name: str) -> Term:
    if len(terms) == 1:
        return terms[0]
    names = sorted({term.dataset.name for term in terms})
    models = sorted({term.dataset.model for term in terms})
    problems = []
    if len(names) > 1:
        choices = names if terms[0].column is None else [f"{item}:{name}" for item in names]
        problems.append(f"several datasets. Write one of: {listing(choices)}.")
    if len(models) > 1:
        problems.append(f"several models: {listing(models)}. Choose one with --model (model= in Python).")
    raise InputError(f"{name!r} fits " + " It also fits ".join(problems))


def check_comparable(datasets: Sequence[Dataset]) -> None:
    """Refuse states that do not lie in one space."""
    ids = [weights_ids(item.states) for item in datasets]
    is_one_model = any(all(one & other for other in ids) for one in ids)
    for index, key in enumerate(StateSpace._fields):
        if len({item.space[index] for item in datasets}) > 1 and not (key == "weights_id" and is_one_model):
            spaces = listing(dict.fromkeys(f"{d.name} of {d.model} has {d.space[index]}" for d in datasets))
            raise InputError(
                f"These states cannot be mixed, because their {key} differs: {spaces}. "
                "Ingest them with the same model, revision and site."
            )


def shared_layers(datasets: Sequence[Dataset], wanted: Sequence[int] | None = None) -> list[int]:
    """`wanted`, checked against each dataset; by default the layers that they all hold."""
    for item in datasets:
        if absent := [layer for layer in wanted or () if layer not in item.layers]:
            raise NotFoundError(
                f"{item.title} holds layers {format_layers(item.layers)}, not layer {format_layers(absent)}. "
                "Choose one of those, or ingest it again with other --layers."
            )
    if wanted is not None:
        return list(wanted)
    shared = [layer for layer in datasets[0].layers if all(layer in item.layers for item in datasets)]
    if not shared:
        holdings = listing(f"{item.name} holds {format_layers(item.layers)}" for item in datasets)
        raise NotFoundError(f"These datasets have no layer in common: {holdings}. Ingest the same --layers.")
    return shared


def choose_layers(held: list[int], layer: int | None, layers: Layers) -> list[int]:
    """One `layer` or several `layers`, checked against those that a selection holds. By default, all of them."""
    if layer is not None and layers is not None:
        raise InputError("Give layer= for one layer or layers= for several, not both.")
    if layer is not None and not isinstance(layer, Integral):
        raise InputError(f"layer= takes one number, not {layer!r}. Use layers= for several.")
    chosen = [int(layer)] if layer is not None else held if layers is None else parse_layers(layers)
    if absent := [item for item in chosen if item not in held]:
        raise NotFoundError(
            f"These rows hold layers {format_layers(held)}, not layer {format_layers(absent)}. "
            "Choose one of those, or ingest again with other --layers."
        )
    return chosen
