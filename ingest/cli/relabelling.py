"""`featurestore relabel`. It lives here because the readers of users' files do."""

from typing import Annotated, Any

import typer

from featurestore.cli.common import JsonOption, ModelOption, StoreOption, print_result
from featurestore.cli.flags import with_flags
from featurestore.errors import emit
from featurestore.opening import open_local
from featurestore.options import RelabelOptions
from featurestore.utils.column_names import normal
from featurestore.utils.labels import MISSING, spelling
from ingest.layouts.assembly import bad_rows
from ingest.layouts.chains import refuse
from ingest.options import FileOptions
from ingest.readers.files import read_table
from ingest.readers.table import Column

_IDS = ("chain_id", "id")


@with_flags(RelabelOptions)
def relabel(
    name: Annotated[str, typer.Argument(help="The dataset.")],
    file: Annotated[
        str, typer.Option("--from", metavar="FILE", help="A file with `chain_id` and a column of labels.")
    ],
    encoding: Annotated[str | None, typer.Option(help="The file's encoding. Default: UTF-8.")] = None,
    columns: Annotated[
        str | None, typer.Option(help="Names for the columns of a file without a header.")
    ] = None,
    model: ModelOption = None,
    store: StoreOption = None,
    json: JsonOption = False,
    **options: Any,
) -> None:
    """Give a dataset new labels from a file, by chain id. No states are rewritten."""
    opened = open_local(store)
    labels = _columns(file, FileOptions(encoding=encoding, columns=columns), RelabelOptions.of(options))
    print_result(opened.relabel(name, labels, model=model, **options), json)


def _columns(file: str, saved: FileOptions, options: RelabelOptions) -> dict[str, list[Any]]:
    """The file's columns by their normal names, and the column of `--label` by the name that was given."""
    label, absent = options.label or "label", MISSING - {options.positive}
    table = read_table(file, saved, {*_IDS, normal(label)})
    if table.bad and not options.skip_bad:
        raise refuse(bad_rows(table))
    emit(f"Skipped {row.origin}: {row.reason}" for row in bad_rows(table))
    table.present(*_IDS, label)  # refuses a name that the header has twice
    columns = {key: Column(key) for key in table.columns}
    if options.label:
        columns[label] = table.named(label, "label")

    def cell(name: str, value: Any) -> Any:
        return None if name not in _IDS and isinstance(value, str) and spelling(value) in absent else value

    return {name: [cell(name, column.of(row)) for row in table.rows] for name, column in columns.items()}
