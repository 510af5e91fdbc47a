"""An audit as one page, which opens with its verdict."""

from __future__ import annotations

from analyses import charts
from analyses.results import AuditResult, Detector, interval, interval_note
from analyses.results.audit import COMBINED
from analyses.studies.report import Section
from analyses.studies.runner import Runner
from featurestore.errors import InputError, WarningCode, listing
from featurestore.query import AuditQuery
from featurestore.utils.layer_lists import format_layers

_HEADLINE = {"verdict", "summary", "missing_baselines", "detectors", "gain"}
_HEADLINE |= {"n_unlabelled", "unlabelled_share", "unlabelled"}


def _figure(own: Detector) -> str:
    return f"{own.auc:.3f} ({interval(own.ci_low, own.ci_high) or 'no interval'})"


def _penalties(words: str, result: AuditResult) -> str:
    if not result.Cs:
        return ""
    *rest, last = (f"{C:g}" for C in result.Cs)
    return words + (f"{listing(rest)} or {last}" if rest else last)


def _gain(result: AuditResult) -> str:
    gain = result.gain
    return f"{gain.value:+.3f} ({interval(gain.ci_low, gain.ci_high) or 'no interval'})"


def audit(run: Runner) -> None:
    run.refuse("test")
    if run.options.train is None:
        raise InputError("The audit needs the slice to judge. Name it with --train.")
    run.check_out()
    report, options = (
        run.report,
        run.options.model_dump(include=set(AuditQuery.model_fields), exclude_none=True),
    )
    section = run.section(
        "The probe beside the baselines",
        "Every score is out of fold. The baselines are combined by a logistic regression, which each fold fits on "
        "out-of-fold scores of its own training rows. The gain is how much the probe's score adds to their AUC.",
    )
    result: AuditResult = run.ask("audit", **options)
    report.title, report.headline = f"Audit of a probe on {run.options.train}.", "detectors"
    report.verdict, report.results = result.summary, result.model_dump(mode="json", include=_HEADLINE)
    unlabelled = f", and {result.n_unlabelled} unlabelled rows are left out" if result.n_unlabelled else ""
    thinned = " At this size the candidates are thinned to save time; --layers names others."
    report.method = (
        f"{result.n_rows} {result.level}s in {result.n_groups} groups, of which {result.n_positive} have label 1 "
        f"({result.label_means}){unlabelled}. Each of five folds by group chooses, on its own training rows, one of "
        f"layers {format_layers(result.layers)}{_penalties(' and a C of ', result)}."
        f"{thinned if result.is_thinned else ''}"
    )
    for code, message in result.cautions:
        report.warn(WarningCode(code), message)
    section.cautions.clear()
    _detectors(section, result)
    if result.is_thinned:
        section.find(
            f"The candidates are thinned to layers {format_layers(result.layers)}{_penalties(', and C to ', result)}."
        )
    if run.options.by:
        _kinds(run, result, run.options.by)
    _learning_curve(run, result)
    _mistakes(run, result)


def _detectors(section: Section, result: AuditResult) -> None:
    both = {**result.detectors, **result.others}
    words = {
        "probe": "The probe",
        "text": "The text alone",
        "length": "Length alone",
        "confidence": f"The model's confidence ({result.confidence_field})",
    }
    for name, subject in words.items():
        if name not in result.missing_baselines:
            section.find(f"{subject} has AUC {_figure(both[name])}.")
    if chance := result.shuffled:
        section.find(
            f"On shuffled labels the same procedure has mean AUC {chance.auc:.3f}, and its middle 95% is "
            f"{interval(chance.low, chance.high)} (p = {chance.p_value:.3f})."
        )
    section.find(
        f"The baselines combined have AUC {_figure(both[COMBINED])}, and the probe's gain over them is {_gain(result)}."
    )
    Cs = f", and for C {listing(format(own['C'], 'g') for own in result.choices)}" if result.Cs else ""
    section.find(f"The folds chose the layers {listing(str(own['layer']) for own in result.choices)}{Cs}.")
    section.find(*interval_note("refit"))
    section.is_brief = True
    section.figures["detectors"] = result.plot()
    section.table("detectors", result.table.to_pylist())
    if chance:
        section.table("shuffled_labels", [chance.model_dump(exclude_none=True)])
    section.table("choices", result.choices)


def _kinds(run: Runner, result: AuditResult, by: str) -> None:
    section = run.section(
        f"By {by}",
        "Within a kind, knowing which kinds tend to have label 1 is of no help. Held out, a kind is scored by a probe "
        "that saw none of its rows. The table has the largest kinds, with refit intervals; a kind with one label has "
        "no AUC.",
    )
    within, apart = result.within_kinds, result.kinds_held_out
    section.find(
        f"Within kinds, the probe has AUC {_figure(within)}." if within else "No kind has both labels."
    )
    if apart:
        section.find(
            f"With whole kinds held out it has {_figure(apart)}. That interval is of the test rows alone, and "
            "leaves out the luck of the training rows and of which kinds there are."
        )
    overall = {"within kinds": (within, "refit"), "kinds held out": (apart, "test")}
    rows = [
        {"analysis": name, **own.model_dump(), "interval": how} for name, (own, how) in overall.items() if own
    ]
    if rows:
        section.table("kinds_overall", rows)
    section.table("kinds", result.kinds)


def _learning_curve(run: Runner, result: AuditResult) -> None:
    section = run.section(
        "Learning curve",
        "The mean AUC on all rows when each fit has only a share of its training groups, and chooses its layer and "
        "C anew.",
    )
    curve = result.learning_curve
    steps = (f"{own['probe']:.3f} with {own['n_train']}" for own in curve)
    unit = result.level if result.query["aggregate"] == "none" else "row"
    section.find(f"The probe's AUC is {listing(steps)} training {unit}s.")
    section.is_brief = True
    section.figure("learning_curve", charts.learning_curve(curve))
    section.table("learning_curve", curve)


def _mistakes(run: Runner, result: AuditResult) -> None:
    section = run.section(
        "Calibration",
        "Each fold turns its probe's scores into probabilities by Platt scaling on its own training rows. Points on "
        "the diagonal are well calibrated.",
    )
    rate = result.n_positive / result.n_rows
    section.find(
        f"The Brier score is {result.brier:.3f}; always giving the base rate has {rate * (1 - rate):.3f}."
    )
    section.is_brief = True
    section.figure("calibration", charts.calibration(result.calibration))
    section.table("calibration", result.calibration)
    section = run.section(
        "The worst examples",
        "The rows with label 1 that score lowest, and those with label 0 that score highest. Wrong labels often "
        "show up here.",
    )
    section.find(f"The report lists {len(result.worst)} rows, each with the probe's probability of label 1.")
    section.table("worst_examples", result.worst)
