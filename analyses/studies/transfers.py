"""An audit across datasets as one page, which opens with where the probe holds."""

from analyses.results import TransferResult
from analyses.studies.runner import Runner
from featurestore.utils.layer_lists import format_layers

_STATUSES = (
    "The ceiling is the AUC of a probe that is cross-fitted on the test itself; its band and the probe's line are "
    "refit intervals. A probe holds if it beats chance and is surely within 0.1 of the ceiling. Surely below the "
    "ceiling, it degrades if it beats chance and otherwise fails. It is reversed below chance, and the signal is "
    "absent where the ceiling is at chance."
)


def transfers(run: Runner, result: TransferResult) -> None:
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
