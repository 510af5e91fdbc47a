"""`python -m benchmarks [CASE …]` prints a Markdown table. Run it on an idle machine."""

import shutil
import sys

from benchmarks import cases, growth
from benchmarks.harness import FOLDER

CASES = {
    "ingest": cases.extraction,
    "gpu": cases.gpu,
    "auc": cases.auc,
    "sweep": cases.sweep,
    "studies": cases.studies,
    "read": cases.read,
    "disk": cases.disk,
    "startup": cases.startup,
    "ensemble": growth.ensemble_memory,
    "ingest-growth": growth.ingest_growth,
    "probe-growth": growth.probe_growth,
}


def main() -> None:
    if unknown := set(sys.argv[1:]) - set(CASES):
        sys.exit(f"There is no case {', '.join(unknown)}. Choose from: {' '.join(CASES)}.")
    print(
        "| Case | Ours | Rival | Result | Target | Met | Check |\n|---|---|---|---|---|---|---|", flush=True
    )
    for name in sys.argv[1:] or CASES:
        shutil.rmtree(FOLDER / "scratch", ignore_errors=True)
        (FOLDER / "scratch").mkdir(parents=True)
        try:
            for line in CASES[name]():
                met = {None: "", True: "yes", False: "no"}[None if line.met is None else bool(line.met)]
                cells = (line.case, line.ours, line.rival, line.result, line.target, met, line.note)
                print(f"| {' | '.join(cells)} |", flush=True)
        finally:
            shutil.rmtree(FOLDER / "scratch")


if __name__ == "__main__":
    main()
