"""Users' own files and tables, read as chains. docs/inputs.md describes what is accepted.

`files` and `memory` turn any input into a `Table` of rows; `steps` and `texts` turn rows into chains.
"""

from __future__ import annotations

import os
from typing import Any

from featurestore.errors import InputError
from ingest.chains import Source, refuse
from ingest.options import ReadOptions
from ingest.readers import names
from ingest.readers.files import read_file
from ingest.readers.memory import read_memory
from ingest.readers.sampling import sample
from ingest.readers.steps import has_steps, read_steps
from ingest.readers.texts import read_texts

__all__ = ["read", "sample"]


def read(data: Any, options: ReadOptions, *, labels_required: bool = True) -> Source:
    """Read a path, or a table held in memory.

    Rows that cannot be used are listed in `Source.bad`; only a problem with the whole input raises.
    Without `labels_required`, a label column that is absent, or unusable and not named, is passed over.
    """
    if isinstance(data, str | os.PathLike):
        table = read_file(data, options.encoding, names.expected(options))
    else:
        table = read_memory(data)
    if not table.rows:
        if table.bad:
            raise refuse(table.bad_rows())
        raise InputError(f"{table.title} has no rows of data. Check that it is the one you meant.")
    reader = read_steps if has_steps(table, options) else read_texts
    return reader(table, options, labels_required)
