"""What may move a probe's scores between datasets, or between its training data and a dataset.

These draw warnings. What makes the scores meaningless is `StateSpace`, and is refused.
"""

from __future__ import annotations

from typing import Any

from analyses.data.examples import Examples, Slice
from featurestore.errors import Caution, WarningCode, listing
from featurestore.probes import SavedProbe
from featurestore.storage.datasets import Dataset

_NAMES = {
    WarningCode.DTYPE_DIFFERS: "dtype",
    WarningCode.TEMPLATE_DIFFERS: "template",
    WarningCode.READ_RULE_DIFFERS: "read rule",
    WarningCode.LABEL_MEANING_DIFFERS: "meaning of label 1",
}


def _template(prompt: dict[str, Any]) -> str:
    plain = repr(prompt["template"]) if prompt.get("template") else "none"
    arguments = f" {prompt['chat_args']}" if prompt.get("chat_args") else ""
    inside = f" around {plain}" if prompt.get("template") else ""
    return f"the chat template{arguments}{inside}" if prompt.get("chat") else plain


def _facts(dtype: str, prompt: dict[str, Any], label_means: str) -> dict[WarningCode, str | None]:
    return dict(zip(_NAMES, (dtype, _template(prompt), prompt.get("read"), label_means), strict=True))


def _facts_of(examples: Examples, dataset: Dataset) -> dict[WarningCode, str | None]:
    return _facts(dataset.states.dtype, dataset.states.prompt, examples.meaning(dataset))


def between_slices(examples: Examples, train: Slice, test: Slice) -> list[Caution]:
    facts = {d.name: _facts_of(examples, d) for d in examples.datasets if d in train.datasets + test.datasets}
    cautions = [
        Caution(code, f"The {name} differs: {listing(f'{d} has {fact[code]}' for d, fact in facts.items())}.")
        for code, name in _NAMES.items()
        if len({fact[code] for fact in facts.values()}) > 1
    ]
    ours, theirs = examples.token_kinds(train), examples.token_kinds(test)
    if ours and theirs and sum(min(share, theirs.get(kind, 0)) for kind, share in ours.items()) < 0.5:
        message = (
            f"{train.name} is read mostly at {max(ours, key=lambda k: ours[k])}, and {test.name} at "
            f"{max(theirs, key=lambda k: theirs[k])}. A weak transfer may come from the kind of token "
            "alone; --read at ingest chooses the token."
        )
        cautions.append(Caution(WarningCode.TOKEN_KIND_DIFFERS, message))
    return cautions


def from_probe(examples: Examples, dataset: Dataset, probe: SavedProbe) -> list[Caution]:
    cautions, fitted_on = [], _facts(probe.dtype, probe.prompt, probe.label_means)
    for code, value in _facts_of(examples, dataset).items():
        if value == fitted_on[code]:
            continue
        if code != WarningCode.LABEL_MEANING_DIFFERS:
            message = f"{dataset.name} has another {_NAMES[code]} than the probe was fitted on"
            cautions.append(Caution(code, f"{message}, so the threshold may not hold."))
        elif value != "NULL" and probe.task == "binary":  # the rows have no target at all
            cautions.append(
                Caution(
                    code, f"Label 1 means {probe.label_means} to the probe and {value} in {dataset.name}."
                )
            )
    return cautions
