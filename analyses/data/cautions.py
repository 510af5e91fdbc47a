"""Warnings about a query's splits, and about what may move scores between datasets.

What makes the scores meaningless is a difference in `StateSpace`, and that is refused.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from analyses.data import duplicates
from analyses.data.examples import Examples
from analyses.data.splits import Pair, Splitter
from analyses.data.targets import Target
from analyses.utils.arrays import Array
from featurestore.errors import Caution, InputError, WarningCode, listing
from featurestore.probes import SavedProbe
from featurestore.storage.datasets import Dataset

_SETTINGS = {
    WarningCode.DTYPE_DIFFERS: "dtype",
    WarningCode.TEMPLATE_DIFFERS: "template",
    WarningCode.READ_RULE_DIFFERS: "read rule",
    WarningCode.LABEL_MEANING_DIFFERS: "meaning of label 1",
}


def _settings(dtype: str, prompt: Mapping[str, Any], label_means: str) -> dict[WarningCode, str | None]:
    template = repr(prompt["template"]) if prompt.get("template") else "none"
    if prompt.get("chat"):
        arguments = f" {prompt['chat_args']}" if prompt.get("chat_args") else ""
        template = f"the chat template{arguments}" + (f" around {template}" if prompt.get("template") else "")
    return dict(zip(_SETTINGS, (dtype, template, prompt.get("read"), label_means), strict=True))


def _of_dataset(examples: Examples, dataset: Dataset) -> dict[WarningCode, str | None]:
    return _settings(dataset.states.dtype, dataset.states.prompt, examples.meaning(dataset))


def _changed(
    examples: Examples, dataset: Dataset, usual: Mapping[WarningCode, str | None]
) -> list[tuple[WarningCode, str | None]]:
    return [(code, value) for code, value in _of_dataset(examples, dataset).items() if value != usual[code]]


def probe_cautions(examples: Examples, probe: SavedProbe) -> Iterator[Caution]:
    """How each dataset differs from the probe's training data."""
    fitted_on = _settings(probe.dtype, probe.prompt, probe.label_means)
    for dataset in examples.datasets:
        for code, value in _changed(examples, dataset, fitted_on):
            if code != WarningCode.LABEL_MEANING_DIFFERS:
                yield Caution(
                    code,
                    f"{dataset.name} has another {_SETTINGS[code]} than the probe was fitted on, so the threshold "
                    "may not hold.",
                )
            elif value != "NULL" and probe.task == "binary":  # or else the rows have no target at all
                yield Caution(
                    code, f"Label 1 means {probe.label_means} to the probe and {value} in {dataset.name}."
                )


def control_cautions(trained: Examples, control: Examples, labelled: Array) -> Iterator[Caution]:
    """How each of a control's datasets differs from the training data. Labels that negate its own are refused."""
    fitted_on = _of_dataset(trained, trained.datasets[0])
    for dataset in control.datasets:
        for code, value in _changed(control, dataset, fitted_on):
            if code != WarningCode.LABEL_MEANING_DIFFERS:
                yield Caution(
                    WarningCode.CONTROL_READ_DIFFERS,
                    f"The control {dataset.name} has another {_SETTINGS[code]} than the probe was fitted on, so the "
                    "threshold may not hold for text that the probe reads.",
                )
            elif dataset in control.datasets_of(labelled):
                difference = (
                    f"Label 1 means {fitted_on[code]} to the probe and {value} in the control {dataset.name}"
                )
                if value == f"not {fitted_on[code]}" or fitted_on[code] == f"not {value}":
                    raise InputError(
                        f"{difference}, so the threshold would be set on the rows to flag. Name both datasets in "
                        "--flip, or neither."
                    )
                yield Caution(
                    code,
                    f"{difference}, whose rows with label 1 are left out. The threshold is right only if the others "
                    "should pass.",
                )


def untrained_classes(target: Target, is_new: Array, name: str) -> Iterator[Caution]:
    """For the test rows of a slice, and whether each one's class is new to the probe that scores it."""
    if counts := Counter(target.names[label] for label in target.strata[is_new]):
        commonest = listing((f"{text[:40]!r} ({count})" for text, count in counts.most_common()), 5)
        yield Caution(
            WarningCode.CLASS_NOT_TRAINED,
            f"{counts.total()} of the {len(is_new)} test rows of {name} have a class that their probe was not "
            f"trained on, and count as wrong: {commonest}.",
        )


def _differences(examples: Examples, pair: Pair) -> Iterator[Caution]:
    settings = {
        dataset.name: _of_dataset(examples, dataset)
        for dataset in examples.datasets
        if dataset in pair.train.datasets + pair.test.datasets
    }
    for code, name in _SETTINGS.items():
        if len({values[code] for values in settings.values()}) > 1:
            facts = listing(f"{dataset} has {values[code]}" for dataset, values in settings.items())
            yield Caution(code, f"The {name} differs: {facts}.")
    trained, tested = examples.token_kinds(pair.train), examples.token_kinds(pair.test)
    if trained and tested and sum(min(share, tested.get(kind, 0)) for kind, share in trained.items()) < 0.5:
        yield Caution(
            WarningCode.TOKEN_KIND_DIFFERS,
            f"{pair.train.name} is read mostly at {max(trained, key=trained.__getitem__)}, and {pair.test.name} at "
            f"{max(tested, key=tested.__getitem__)}. A weak transfer may come from the kind of token alone; "
            "--read at ingest chooses the token.",
        )


def _pair_cautions(splitter: Splitter, pair: Pair) -> Iterator[Caution]:
    examples, target, groups = splitter.examples, splitter.examples.target, splitter.examples.groups
    of_test_rows = f"of the {len(pair.rows)} test rows of {pair.test.name}"
    if splitter.options.group_by:  # which may part the stored groups
        groups = duplicates.codes(examples.meta["group_id"])[0]
    if splitter.options.split == "rows" or splitter.options.group_by:
        is_leaked = pair.gathered(lambda fit, rows: np.isin(groups[rows], groups[fit.rows]))
        if is_leaked.any():
            yield Caution(
                WarningCode.GROUPS_LEAK,
                f"{is_leaked.sum()} {of_test_rows} share a group with their probe's training rows from "
                f"{pair.train.name}.",
            )
    yield from _differences(examples, pair)
    if target.kind == "classes":
        is_new = pair.gathered(lambda fit, rows: ~np.isin(target.values[rows], target.values[fit.rows]))
        yield from untrained_classes(target.take(pair.rows), is_new, pair.test.name)
    if concept := splitter.concept(pair.train):
        yield from concept.cautions
        is_new = pair.gathered(lambda fit, rows: concept.is_new(rows, splitter.eraser_rows(fit)))
        if is_new.any():
            yield Caution(
                WarningCode.ERASURE_INCOMPLETE,
                f"{is_new.sum()} {of_test_rows} have a value of {splitter.options.erase!r} that their eraser never "
                "saw, and it may be left in their states.",
            )
    if pair.n_dropped:
        yield Caution(
            WarningCode.TRAINED_ROWS_LEFT_OUT,
            f"{pair.n_dropped} rows of {pair.test.name} were dropped because they repeat the text, states or "
            f"question of their probe's training rows from {pair.train.name}.",
        )


def split_cautions(splitter: Splitter, pairs: Iterable[Pair]) -> Iterator[Caution]:
    """About the target, the options that decide a split, and these pairs."""
    options, examples = splitter.options, splitter.examples
    yield from examples.cautions
    if options.split == "rows":
        yield Caution(
            WarningCode.SPLIT_IGNORES_GROUPS,
            "split=rows ignores groups, so related rows may lie on both the train and the test side.",
        )
    if options.center != "none":
        yield Caution(
            WarningCode.CENTER_SEES_TEST_ROWS,
            f"center={options.center} takes its means over test rows too, without their labels.",
        )
    if unused := examples.flipped - {dataset.name for dataset in examples.datasets}:
        yield Caution(
            WarningCode.OPTION_HAS_NO_EFFECT,
            f"flip has no effect on {listing(sorted(unused))}, which these slices do not use.",
        )
    for pair in pairs:
        yield from _pair_cautions(splitter, pair)
