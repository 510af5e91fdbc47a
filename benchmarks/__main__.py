"""`python -m benchmarks [CASE …]` prints a Markdown table. Run it on an idle machine."""

import shutil
import sys
from collections.abc import Callable, Iterator
from functools import partial

from benchmarks import (
    answers,
    audit,
    cases,
    conversations,
    gpu,
    growth,
    history,
    host,
    intervals,
    live,
    serving,
    targets,
    transfers,
    upkeep,
)
from benchmarks.harness import FOLDER, Line

CASES: dict[str, Callable[[], Iterator[Line]]] = {
    "ingest": cases.extraction,
    "generate": answers.generation,
    "limit": answers.limit,
    "confidence": answers.confidence,
    "p-true": answers.p_true,
    "samples": answers.samples,
    "live": live.overhead,
    "serve": serving.completions,
    "gpu": gpu.gpu,
    "host": host.host,
    "auc": cases.auc,
    "coverage": intervals.coverage,
    "audit": audit.against_script,
    "audit-growth": audit.at_scale,
    "audit-texts": audit.with_texts,
    "hold-out": transfers.hold_out,
    "conversations": conversations.against_probelab,
    "conversation-growth": conversations.at_scale,
    "sweep": cases.sweep,
    "sweep-bare": cases.sweep_without_intervals,
    "targets": targets.sweeps,
    "cross-position": partial(cases.study, "cross-position"),
    "cross-format": partial(cases.study, "cross-format"),
    "read": cases.read,
    "disk": cases.disk,
    "history": history.cost,
    "upkeep": upkeep.many_datasets,
    "startup": cases.startup,
    "ensemble": growth.ensemble_memory,
    "ingest-growth": growth.ingest_growth,
    "probe-growth": growth.probe_growth,
}
WITH_A_FILE: dict[str, Callable[[str], Iterator[Line]]] = {"gsm8k": answers.gsm8k}  # given as CASE=PATH
GROUPS = {"studies": ["cross-position", "cross-format"]}


def main() -> None:
    names = [name for given in sys.argv[1:] for name in GROUPS.get(given, [given])]
    known = dict(CASES)
    for name in names:
        case, _, path = name.partition("=")
        if path and case in WITH_A_FILE:
            known[name] = partial(WITH_A_FILE[case], path)
    if unknown := set(names) - set(known):
        choices = [*CASES, *(f"{case}=PATH" for case in WITH_A_FILE)]
        sys.exit(f"There is no case {', '.join(unknown)}. Choose from: {' '.join(choices)}.")
    print(
        "| Case | Ours | Rival | Result | Target | Met | Check |\n|---|---|---|---|---|---|---|", flush=True
    )
    for name in names or CASES:
        shutil.rmtree(FOLDER / "scratch", ignore_errors=True)
        (FOLDER / "scratch").mkdir(parents=True)
        try:
            for line in known[name]():
                met = {None: "", True: "yes", False: "no"}[None if line.met is None else bool(line.met)]
                cells = (line.case, line.ours, line.rival, line.result, line.target, met, line.note)
                print(f"| {' | '.join(cells)} |", flush=True)
        finally:
            shutil.rmtree(FOLDER / "scratch")


if __name__ == "__main__":
    main()
