"""`history`."""

from __future__ import annotations

from typing import Annotated, Any

import typer

import featurestore
from featurestore.cli.common import JsonOption, StoreOption, print_json
from featurestore.cli.flags import with_flags
from featurestore.errors import InputError
from featurestore.store_options import HistoryOptions
from featurestore.utils.display import option_words, text_table, visible
from featurestore.utils.progress import say

_SHOWN = 30


@with_flags(HistoryOptions)
def history(
    id: Annotated[str | None, typer.Argument(help="Show this one result.")] = None,
    store: StoreOption = None,
    json: JsonOption = False,
    **options: Any,
) -> None:
    """List past results, newest first."""
    asked, opened = HistoryOptions.of(options), featurestore.open(store)
    if id is not None:
        if options:
            raise InputError("An id names one result, so there is nothing to filter. Give the id alone.")
        answer = opened.answer(id)
        return print_json(answer) if json else _show(answer)
    if json:
        return print_json(opened.history_rows(asked))
    rows = opened.history_rows(asked.model_copy(update={"limit": asked.limit or _SHOWN + 1}))
    if not rows:
        return say("No past result fits." if options else "No result has been recorded in this store yet.")
    shown = rows[: asked.limit or _SHOWN]
    print(text_table([_brief(row) for row in shown]))
    if len(shown) < len(rows):
        print(f"These are the newest {_SHOWN}. --limit and --offset give others.")
    most = max(shown, key=lambda row: row["n_on_test"] or 0)
    if (most["n_on_test"] or 0) > 1:
        print(f"\n{_times_tested(most)}")


def _brief(row: dict[str, Any]) -> dict[str, Any]:
    return {
        "id": row["id"],
        "time (UTC)": row["time"][:16].replace("T", " "),
        "data": "changed" if row["changed"] else "same",
        "on test": row["n_on_test"],
        "result": row["headline"],
        "query": " ".join([row["operation"], *option_words(row["options"])]),
    }


def _times_tested(row: dict[str, Any]) -> str:
    said = f"{row['n_on_test']} different queries have been tested on {', '.join(row['test'])}."
    return visible(f"{said} The best of many is optimistic.")


def _show(row: dict[str, Any]) -> None:
    result, brief = row["result"], _brief(row)
    facts = [(key, brief[key]) for key in ("id", "time (UTC)", "query", "result")]
    facts += [("read", f"{d['dataset']} of {d['model']}, {d['fingerprint']}") for d in row["datasets"]]
    facts += [("read", f"{item['kind']} {item['name']}, {item['fingerprint']}") for item in result["inputs"]]
    facts += [("versions", ", ".join(f"{name} {number}" for name, number in result["versions"].items()))]
    facts += [("since then", change) for change in row["changes"] or ["Its data has not changed."]]
    facts += [("warning", warning) for warning in result["warnings"]]
    for key, value in facts:
        print(f"{key:12} {visible(value)}")
    if (row["n_on_test"] or 0) > 1:
        print(f"\n{_times_tested(row)}")
