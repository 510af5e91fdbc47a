"""What all commands share: `--store`, `--json`, and errors without tracebacks."""

from __future__ import annotations

import json
import math
import os
import sys
import warnings
from typing import Annotated, Any

import typer

from featurestore.errors import FeatureStoreError, FeatureStoreWarning
from featurestore.progress import say

StoreOption = Annotated[
    str | None,
    typer.Option(
        "--store",
        help="A folder or s3://…; to read or ask, also a server's http://…. Default: $FEATURESTORE, else ./store.",
    ),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]
ModelOption = Annotated[str | None, typer.Option(help="The model, where the store has several.")]


def new_app(description: str | None = None, **settings: Any) -> typer.Typer:
    return typer.Typer(
        help=description,
        no_args_is_help=True,
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
        **settings,
    )


def print_json(value: Any) -> None:
    def finite(item: Any) -> Any:
        if isinstance(item, dict):
            return {str(key): finite(part) for key, part in item.items()}
        if isinstance(item, list | tuple):
            return [finite(part) for part in item]
        return None if isinstance(item, float) and not math.isfinite(item) else item

    print(json.dumps(finite(value), indent=1, default=str))


def run_app(app: typer.Typer, name: str) -> None:
    usual = warnings.showwarning

    def show(message: Any, category: type[Warning], *where: Any) -> None:
        if issubclass(category, FeatureStoreWarning):
            say(f"Warning: {message}")
        else:
            usual(message, category, *where)

    warnings.showwarning = show  # type: ignore[assignment]
    try:
        app(prog_name=name)
    except BrokenPipeError:  # as after `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except FeatureStoreError as error:
        sys.exit(f"Error: {error}")
    except OSError as error:
        sys.exit(
            f"Error: {error}. Check the path, its permissions and the free space, and run the command again: "
            "nothing committed is lost."
        )
    except MemoryError:
        sys.exit("Error: out of memory. Narrow the slice or the layers.")
