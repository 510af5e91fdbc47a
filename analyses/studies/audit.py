"""An audit as one page, which opens with its verdict, or with where the probe holds."""

from analyses import charts
from analyses.results import AuditResult, TransferResult
from analyses.results.audit import COMBINED
from analyses.results.base import interval, metric_columns
from analyses.studies.runner import Runner
from featurestore.errors import InputError, listing
from featurestore.query import AuditQuery
from featurestore.utils.layer_lists import format_layers

_OPENING = {
    "verdict",
    "summary",
    "missing_baselines",
    "detectors",
    "not_run",
    "commands",
    "gain",
    "leads",
    "cost",
    "cascade",
    "model_labelled",
    "other_writers",
    "n_unlabelled",
    "unlabelled_share",
    "unlabelled",
}


def audit(run: Runner) -> None:
    run.accept(AuditQuery.model_fields)
    if run.options.train is None:
        raise InputError("The audit needs the slice to judge. Name it with --train.")
    run.make_folder()
    given = run.options.model_fields_set & set(AuditQuery.model_fields)
    result: AuditResult | TransferResult = run.ask(
        "audit", **{name: getattr(run.options, name) for name in given}
    )
    read = {(item["fingerprint"], item["dataset"]) for item in result.datasets}
    run.read([item for item in run.store.datasets() if (item["fingerprint"], item["dataset"]) in read])
    report = run.report
    report.verdict, report.options["probe"] = result.summary, result.query["probe"]
    report.warnings, report.warning_codes = result.warnings, result.warning_codes
    if isinstance(result, TransferResult):
        _transfers(run, result)
    else:
        _verdict(run, result)
    report.sections[0].cautions.clear()  # they open the page


def _verdict(run: Runner, result: AuditResult) -> None:
    report = run.report
    penalties = f", and C among {listing(f'{C:g}' for C in result.Cs)}" if result.Cs else ""
    report.title, report.headline = f"Audit of a probe on {run.options.train}.", "detectors"
    report.results = result.model_dump(mode="json", include=_OPENING)
    candidates = f"layers {format_layers(result.layers)}{penalties}"
    report.method = (
        f"{result.n_rows} {result.level}s in {result.n_groups} groups, of which {result.n_positive} have label 1 "
        f"({result.label_means}). Each of five folds by group chooses, on its own training rows, among {candidates}."
    )
    _detectors(run, result, candidates)
    if result.cascade:
        _cascade(run, result)
    if run.options.by:
        _kinds(run, result)
    _diagnostics(run, result)


def _detectors(run: Runner, result: AuditResult, candidates: str) -> None:
    detectors, chance = result.detectors | result.others, result.shuffled
    subjects = {
        "probe": "The probe",
        "text": "The text alone",
        "length": "Length alone",
        "confidence": f"The model's confidence ({result.confidence_field})",
    }
    findings = [f"{subjects.get(name, name)} has AUC {detectors[name]}." for name in result.cost]
    if chance:
        findings.append(
            f"On shuffled labels the same procedure has mean AUC {chance.auc:.3f}, and its middle 95% is "
            f"{interval(chance.low, chance.high)} (p = {chance.p_value:.3f})."
        )
    Cs = f", and for C {listing(format(choice['C'], 'g') for choice in result.choices)}" if result.Cs else ""
    findings += [
        f"The baselines combined have AUC {detectors[COMBINED]}, and the probe's gain over them is {result.gain}.",
        f"The folds chose the layers {listing(choice['layer'] for choice in result.choices)}{Cs}.",
    ]
    if result.is_thinned:
        findings.append(f"At this size the candidates are thinned to {candidates}. --layers names others.")
    run.section(
        "The probe beside the baselines",
        "Every score is out of fold, and every interval is a refit one. Each fold takes the best baseline on its own "
        "training rows, and adds as much of the others as those support, by logistic regression. The gain is how "
        "much the probe's score adds to that AUC. The cost is extra model tokens for one example.",
        findings,
        {
            "detectors": result.table.to_pylist(),
            "verdict": [{"verdict": result.verdict, **metric_columns({"gain": result.gain})}],
            "shuffled_labels": [chance.model_dump(exclude_none=True)] if chance else [],
            "choices": result.choices,
        },
        {"detectors": result},
        is_brief=True,
    )


def _cascade(run: Runner, result: AuditResult) -> None:
    steps = listing(f"{point['auc']:.3f} at {point['share']:.0%}" for point in result.cascade)
    run.section(
        "The cascade",
        "The probe scores every row, and hands those that it is least sure of to the best costly baseline. Both "
        "give log-odds that are calibrated inside the folds.",
        [f"By the share of rows handed on to {result.cascade[0]['baseline']}, the AUC is {steps}."],
        {"cascade": result.cascade},
        {"cascade": charts.cascade(result.cascade)},
        also=run.report.sections[0].answers,
        is_brief=True,
    )


def _kinds(run: Runner, result: AuditResult) -> None:
    overall = {
        "within kinds": (result.within_kinds, "refit"),
        "kinds held out": (result.kinds_held_out, "test"),
    }
    overall = {name: (auc, kind) for name, (auc, kind) in overall.items() if auc}
    run.section(
        f"By {run.options.by}",
        "Within a kind, knowing which kinds tend to have label 1 is of no help. Held out, a kind is scored by a probe "
        "that saw none of its rows; that interval leaves out the variance from the training rows and from which "
        "kinds there are. The table has the largest kinds, with refit intervals. A kind with one label has no AUC.",
        [
            f"{name.capitalize()}, the probe has AUC {auc}, with a {kind} interval."
            for name, (auc, kind) in overall.items()
        ]
        or ["No kind has both labels."],
        {
            "kinds_overall": [
                {"analysis": name, **dict(auc or ()), "interval": kind}
                for name, (auc, kind) in overall.items()
            ],
            "kinds": result.kinds,
        },
    )


def _diagnostics(run: Runner, result: AuditResult) -> None:
    answers, rate = run.report.sections[0].answers, result.n_positive / result.n_rows
    steps = listing(f"{point['probe']:.3f} with {point['n_train']}" for point in result.learning_curve)
    run.section(
        "Learning curve",
        "The mean AUC on all rows when each fit has only a share of its training groups, and chooses its layer and "
        "C anew.",
        [
            f"The probe's AUC is {steps} training {result.level if run.options.aggregate == 'none' else 'row'}s."
        ],
        {"learning_curve": result.learning_curve},
        {"learning_curve": charts.learning_curve(result.learning_curve)},
        also=answers,
        is_brief=True,
    )
    run.section(
        "Calibration",
        "Each fold turns its probe's scores into probabilities by Platt scaling on its own training rows. Points on "
        "the diagonal are well calibrated.",
        [f"The Brier score is {result.brier:.3f}; always giving the base rate has {rate * (1 - rate):.3f}."],
        {"calibration": result.calibration},
        {"calibration": charts.calibration(result.calibration)},
        also=answers,
        is_brief=True,
    )
    run.section(
        "The worst examples",
        "The rows with label 1 that score lowest, and those with label 0 that score highest. Wrong labels often "
        "show up here.",
        [f"The report lists {len(result.worst)} rows, each with the probe's probability of label 1."],
        {"worst_examples": result.worst},
    )


_STATUSES = (
    "The ceiling is the AUC of a probe that is cross-fitted on the test itself; its band and the probe's line are "
    "refit intervals. A probe holds if it beats chance and is surely within 0.1 of the ceiling. Surely below the "
    "ceiling, it degrades if it beats chance and otherwise fails. It is reversed below chance, and the signal is "
    "absent where the ceiling is at chance."
)


def _transfers(run: Runner, result: TransferResult) -> None:
    report, query = run.report, result.query
    report.title, report.headline = f"Will a probe of {query['train']} hold elsewhere?", "transfers"
    report.results = result.model_dump(mode="json", include={"summary", "transfers", "chosen"})
    criterion = f"how well it transfers between the other values of {query['hold_out']}"
    report.method = (
        f"Label 1 means {result.label_means}. Each probe chose among layers {format_layers(result.layers)}"
        f"{' (thinned for the size of the data)' if result.is_thinned else ''} on its training rows alone, "
        f"by {criterion if query['hold_out'] else 'cross-validation'}."
    )
    run.section(
        "The probe on other data",
        _STATUSES,
        [result.opening, *result.notes],
        {"transfers": result.transfers.to_pylist(), "choices": result.choices},
        {"transfers": result},
        is_brief=True,
    )
