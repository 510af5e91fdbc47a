"""`make demo`: fill the store with the three built-in datasets, show AUC by layer, and run both studies."""

import sys
import warnings

import analyses
import featurestore
import ingest

DATASETS = ("cot_chains", "arithmetic", "capitals")
LARGER_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"


def main() -> None:
    store = featurestore.open(create=True)
    # Where the demo has run before, it keeps to the model that it used then.
    earlier = sorted((item["created"], item["model"]) for item in store.datasets())
    model = earlier[0][1] if earlier else None
    for name in DATASETS:
        model = ingest.run(name, store=store, model=model).model
    ingest.lens("arithmetic,capitals", store=store, model=model)

    warnings.simplefilter("ignore", featurestore.FeatureStoreWarning)  # the reports list them
    slices = ["capitals", "arithmetic", "cot_chains:final"]
    cells = analyses.sweep(store, train=slices, model=model).cells
    print(f"\nAUC of an error probe at each layer of {model}, cross-fitted. Chance is 0.5.\n")
    print("layer" + "".join(f"  {name:24}" for name in slices))
    for start in range(0, len(cells), len(slices)):
        row = cells[start : start + len(slices)]
        bars = (f"{cell.auc:.3f} " + "█" * round(max(0, cell.auc - 0.5) * 36) for cell in row)
        print(f"{row[0].layer:5}" + "".join(f"  {bar:24}" for bar in bars).rstrip())
    print(flush=True)
    best = {name: max((c for c in cells if c.train == name), key=lambda c: c.auc) for name in slices}
    for name in ("cross-position", "cross-format"):
        analyses.study(store, name, out=f"reports/{name}", model=model)

    print("\nBest layers: " + "; ".join(f"{name} {c.auc:.2f} at {c.layer}" for name, c in best.items()) + ".")
    if cells[0].auc < 0.4:
        print(
            "capitals starts far below 0.5 because each city recurs in another fold with the opposite label."
        )
    if best["cot_chains:final"].auc < 0.7:
        print(
            "This model can hardly add, so it shows little or nothing for wrong sums. For a model that can, try\n"
            f"  ingest run --dataset cot_chains --model {LARGER_MODEL} --store store-1.7b\n"
            "  featurestore sweep --train final --store store-1.7b"
        )
    print(
        "\nTry next, after `source .venv/bin/activate`:\n"
        f"  featurestore auc --layer {best['capitals'].layer} --train capitals --metrics\n"
        '  featurestore sql "SELECT position, count(*), avg(label) FROM examples GROUP BY 1"\n'
        "  featurestore serve                      # the explorer, at http://127.0.0.1:8000\n"
        "  ingest run --dataset YOURS.csv --dry-run\n"
        "\nThe two papers' reports:\n  reports/cross-position/report.html\n  reports/cross-format/report.html"
    )


if __name__ == "__main__":
    try:
        main()
    except featurestore.FeatureStoreError as error:
        sys.exit(f"Error: {error}")
