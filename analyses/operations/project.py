"""`project`: a slice's states in two dimensions."""

from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa

from analyses.data.examples import Examples
from analyses.data.features import HiddenStates
from analyses.results import Axes, ProjectResult
from analyses.solvers.lapack import gram, top_eigenpairs
from analyses.utils.arrays import Array
from analyses.utils.execution import Execution
from featurestore.catalog.snapshot import Snapshot
from featurestore.errors import Caution, InputError, LimitError, WarningCode, warning_fields
from featurestore.probes import SavedProbe
from featurestore.probes.checks import check_space, direction_of, model_in
from featurestore.probes.collection import read_probe
from featurestore.query import ProjectQuery, described
from featurestore.storage.tables import plain
from featurestore.utils.display import ending

_TEXT_CHARACTERS = 200
_MOST_POINTS = 10**6  # in all layers
_MOST_VALUES = 2**27  # of one layer's states


def _components(centred: Array, count: int, whole: float) -> Array:
    """(width, count), signed as scikit-learn's PCA signs them. One along which nothing varies is zero."""
    is_wide, axes = len(centred) < centred.shape[1], np.zeros((centred.shape[1], count))
    values, vectors = top_eigenpairs(gram(centred, is_wide), min(count, *centred.shape))
    for index in np.flatnonzero(values > 1e-12 * whole):
        axis = vectors[:, index] @ centred / np.sqrt(values[index]) if is_wide else vectors[:, index]
        axes[:, index] = axis * np.sign(axis[np.abs(axis).argmax()])
    return axes


def _plane(
    drawn: Array, fitted: Array, layer: int, standardize: bool, probe: SavedProbe | None
) -> tuple[Array, Axes]:
    """The (rows, 2) places of the `drawn` states, in a plane that the `fitted` ones decide."""
    scores = None if probe is None else drawn @ direction_of(probe) + probe.bias
    mean = fitted[0] + (fitted - fitted[0]).mean(axis=0)  # exact in a constant column
    drawn, fitted = drawn - mean, fitted - mean
    scale = np.where(fitted.any(axis=0), fitted.std(axis=0), 1) if standardize else np.ones(len(mean))
    drawn, fitted = drawn / scale, fitted / scale
    whole = float(np.square(fitted).sum())
    if probe is None:
        axes, names = _components(fitted, 2, whole), ("Component 1", "Component 2")
    else:
        unit = direction_of(probe) * scale
        unit = unit / (np.linalg.norm(unit) or 1)
        axes = np.column_stack([unit, _components(fitted - np.outer(fitted @ unit, unit), 1, whole)])
        names = (f"Score of probe {probe.name}", "Top component of what remains")
    places = drawn @ axes
    shares = places.var(axis=0) / (drawn.var(axis=0).sum() or 1)
    if scores is not None:
        places[:, 0] = scores
    x, y = (f"{name} ({share:.1%})" for name, share in zip(names, shares, strict=True))
    return places, Axes(layer=layer, x=x, y=y, x_share=shares[0], y_share=shares[1])


def _texts(examples: Examples, rows: Array) -> list[str | None]:
    """A chain's text or, where it has several rows, the prompt up to each."""
    is_alone = np.bincount(examples.chains)[examples.chains[rows]] == 1
    choices = zip(is_alone, examples.chain_texts(rows, "text"), examples.texts_read(rows), strict=True)
    return [
        ending((alone and whole) or so_far or None, _TEXT_CHARACTERS - 1) for alone, whole, so_far in choices
    ]


def _column(examples: Examples, expression: str | None, rows: Array) -> pa.Array:
    if expression is None:
        return pa.nulls(len(rows))
    everything = examples.values(expression)
    values = [plain(float(v) if isinstance(v, Decimal) else v) for v in map(everything.__getitem__, rows)]
    kinds = {type(value) for value in values if value is not None}
    is_plain = kinds <= {int, float} or kinds == {bool}
    return pa.array(values if is_plain else [None if value is None else str(value) for value in values])


def _probe_cautions(examples: Examples, probe: SavedProbe, rows: Array, layers: list[int]) -> list[Caution]:
    for dataset in examples.datasets:
        check_space(probe, dataset.model, dataset.space)
    cautions = []
    if seen := int(examples.seen_by(probe, rows).sum()):
        message = (
            f"{seen} of the {len(rows)} rows share a group or a text with the probe's training rows. A probe can "
            "part those by any labels, so draw other rows to judge it."
        )
        cautions.append(Caution(WarningCode.TRAINED_ROWS_DRAWN, message))
    if layers != [probe.layer]:
        message = f"Probe {probe.name!r} was fitted at layer {probe.layer}, and its score may mean nothing at others."
        cautions.append(Caution(WarningCode.LAYER_DIFFERS, message))
    return cautions


def project(snapshot: Snapshot, query: ProjectQuery, execution: Execution) -> ProjectResult:
    probe = read_probe(snapshot, query.probe) if query.probe else None
    wanted = [(query.slice, query.where), *([(query.fit_on, None)] if query.fit_on else [])]
    model = query.model or (model_in(probe, snapshot.datasets) if probe else None)
    examples = Examples(
        snapshot,
        wanted,
        execution,
        model=model,
        dataset=query.dataset,
        flip=None,
        target="NULL",
        group_by=None,
    )
    layers = examples.layers(query.layer or ([probe.layer] if probe else None))
    chosen, cautions = {}, []
    for key, part in examples.slices.items():
        rows = np.random.default_rng([query.seed, 5]).permutation(part.unlabelled)
        chosen[key] = np.sort(rows[: query.max_points])
        if len(rows) > query.max_points:
            message = (
                f"Only {query.max_points} of the {len(rows)} rows of {part.name} are used. Raise max_points."
            )
            cautions.append(Caution(WarningCode.ROWS_SAMPLED, message))
    drawn, fitted = chosen[wanted[0]], chosen[wanted[-1]]
    needed, width = np.union1d(drawn, fitted), examples.selection.width
    if len(fitted) < 3:
        raise InputError(
            f"Two components need three rows, and {wanted[-1][0]!r} has {len(fitted)}. Set fit_on."
        )
    if len(drawn) * len(layers) > _MOST_POINTS or max(len(drawn), len(fitted)) * width > _MOST_VALUES:
        raise LimitError(
            f"{len(needed)} rows of width {width} at {len(layers)} layers are too many to draw. Lower max_points."
        )
    cautions += _probe_cautions(examples, probe, drawn, layers) if probe else []

    def at_layer(layer: int) -> tuple[Array, Axes]:
        states = HiddenStates(examples, [layer], needed, query.center, execution)
        sides = (states.take(rows).astype(np.float64) for rows in (drawn, fitted))
        execution.advance()
        return _plane(next(sides), next(sides), layer, query.standardize, probe)

    marks: dict[str, Any] = {"color": query.color, "shape": query.shape}
    if not query.shape and len(np.unique(examples.dataset_index[drawn])) > 1:
        marks["shape"] = "dataset"
    if query.color == "label" and (target := examples.datasets[0].target):
        marks["color"] = target.fields[0]
    columns = {key: _column(examples, expression, drawn) for key, expression in marks.items()}
    meta = examples.meta.take(drawn)
    after = {
        "label": meta["label"],
        **columns,
        "text": pa.array(_texts(examples, drawn), pa.string()),
        **{name: meta[name] for name in ("chain_id", "group_id", "extra")},
    }
    execution.expect(len(layers))
    planes = execution.map(at_layer, layers, most=_MOST_VALUES // (4 * len(needed) * width))
    tables = (
        pa.table(
            {"dataset": meta["dataset"], "row": meta["row"], "x": xy[:, 0], "y": xy[:, 1]}
            | {"layer": np.full(len(drawn), axes.layer), **after}
        )
        for xy, axes in planes
    )
    return ProjectResult(
        query=described(query),
        datasets=examples.provenance(),
        **warning_fields(cautions),
        axes=[axes for _, axes in planes],
        points=pa.concat_tables(tables),
        **{key: marks[key] if column.null_count < len(column) else None for key, column in columns.items()},
    )
