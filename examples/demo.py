"""`make demo`: audit a probe of the model's own mistakes, then fill the store for both papers' studies."""

import sys
import warnings
from pathlib import Path

import analyses
import featurestore
import ingest

QUESTIONS = Path(__file__).with_name("questions.csv")
TEMPLATE = (
    "Q: Which fruit is cider made from?\nA: Apple\n\nQ: Who invented dynamite?\nA: Nobel\n\nQ: {text}\nA:"
)
ANSWERS = "questions:response"
LARGER_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"


def own_mistakes(store: featurestore.Store, model: str | None) -> tuple[str, str]:
    """The model that answered, and a summary of the audit."""
    print(
        "The model answers 304 questions, and we ask whether its states show when it is wrong.\n", flush=True
    )
    made = ingest.generate(QUESTIONS, store=store, model=model, template=TEMPLATE, stop="\n")
    report = analyses.study(store, "audit", train=ANSWERS, by="topic", out="reports/audit", model=made.model)
    right, wrong = made.responses["right"], made.responses["wrong"]
    lines = [
        f"{made.model} got {right} answers right and {wrong} wrong. The AUC of each detector of wrong ones:\n"
    ]
    for name, detector in report.to_dict()["detectors"].items():
        if detector["auc"] is not None:
            bar = "█" * round(max(0, detector["auc"] - 0.5) * 60)
            lines.append(f"  {name:11} {analyses.Detector(**detector)}  {bar}")
    return made.model, "\n".join([*lines, "", report.verdict])


def planted_errors(store: featurestore.Store, model: str) -> str:
    """A summary of where probes find the errors of the built-in datasets."""
    print("\nNext come the datasets of the two papers, whose errors are planted.\n", flush=True)
    for name in ("capitals", "arithmetic", "cot_chains"):
        ingest.run(name, store=store, model=model, confidence=name == "cot_chains")
    positions, formats = (
        analyses.study(store, name, out=f"reports/{name}", model=model, stride=3).tables
        for name in ("cross-position", "cross-format")
    )
    capitals = max(formats["by_layer"].to_pylist(), key=lambda row: row["capitals, folds by group"])
    sums = max(row["auc"] for row in positions["depth_profile"].to_pylist())
    summary = (
        f"At its best layer, {capitals['layer']}, a probe finds wrong capitals with AUC "
        f"{capitals['capitals, folds by group']:.2f}. For wrong steps of a sum the best is {sums:.2f}."
    )
    if sums < 0.7:
        summary += (
            "\nThis model can hardly add. For one that can, try\n"
            f"  ingest run --dataset cot_chains --confidence --model {LARGER_MODEL} --store store-1.7b\n"
            "  featurestore study cross-position --store store-1.7b --out reports/1.7b"
        )
    return summary


def elsewhere(store: featurestore.Store, model: str) -> str:
    """Whether the probe of its own mistakes also finds the planted ones."""
    across = analyses.audit(
        store, train=ANSWERS, test=["arithmetic", "capitals", "cot_chains:final"], model=model
    )
    return f"Does the probe of its own mistakes find these too? {across.opening}"


def main() -> None:
    warnings.simplefilter("ignore", featurestore.FeatureStoreWarning)  # the reports list them
    store = featurestore.open(create=True)
    # Where the demo has run before, it keeps to the model that it used then.
    earlier = sorted((item["created"], item["model"]) for item in store.datasets())
    model, audit = own_mistakes(store, earlier[0][1] if earlier else None)
    print(f"\n{audit}")
    print(
        f"\n{planted_errors(store, model)}\n\n{elsewhere(store, model)}\n"
        "\nTry next, after `source .venv/bin/activate`:\n"
        f"  featurestore sweep --train {ANSWERS}\n"
        '  featurestore sql "SELECT position, count(*), avg(label) FROM examples GROUP BY 1"\n'
        "  featurestore serve                      # the explorer, at http://127.0.0.1:8000\n"
        "  ingest generate --dataset YOURS.csv --dry-run\n"
        "  ingest lens --dataset arithmetic,capitals   # adds the black-box probe to `study cross-format`\n"
        "\nThe reports:\n"
        "  reports/audit/report.html               # the model's own mistakes\n"
        "  reports/cross-position/report.html\n  reports/cross-format/report.html"
    )


if __name__ == "__main__":
    sys.stdout.reconfigure(errors="replace")  # not every encoding has the bars
    try:
        main()
    except featurestore.FeatureStoreError as error:
        sys.exit(f"Error: {error}")
