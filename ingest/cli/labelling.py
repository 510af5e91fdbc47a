"""`ingest judge`."""

from __future__ import annotations

from dataclasses import asdict
from typing import Annotated, Any

import typer

import ingest
from featurestore.cli.common import JsonOption, StoreOption, print_json
from featurestore.cli.flags import with_flags
from featurestore.errors import needs_extra
from ingest.options import JudgeOptions


@with_flags(JudgeOptions)
def judge(
    name: Annotated[str, typer.Argument(help="The dataset.")],
    store: StoreOption = None,
    json: JsonOption = False,
    **options: Any,
) -> None:
    """Have a model label a dataset by a rubric, or only the responses that the grader left undecided."""
    with needs_extra("ingest"):
        result = ingest.judge(name, store=store, **options)
    if json:
        return print_json(asdict(result))
    print(result)
