"""Tables as pandas DataFrames."""

import json
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from featurestore.errors import needs_extra
from featurestore.storage.tables import extra_types

_TYPED = {"BIGINT": (int, pa.int64()), "DOUBLE": (float, pa.float64()), "BOOLEAN": (bool, pa.bool_())}


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def to_pandas(table: pa.Table) -> Any:
    """With a column for each field of `extra`, of the type that SQL gives it. Whole numbers with gaps stay whole.

    A field that has the name of another column becomes `extra.NAME`.
    """
    with needs_extra("pandas"):
        import pandas as pd

    def series(column: pa.Array | pa.ChunkedArray) -> Any:
        has_gaps = {pa.int32(): pd.Int32Dtype(), pa.int64(): pd.Int64Dtype(), pa.bool_(): pd.BooleanDtype()}
        return column.to_pandas(types_mapper=has_gaps.get if column.null_count else None)

    columns = {name: series(table[name]) for name in table.column_names if name != "extra"}
    if "extra" in table.column_names:
        documents = table["extra"].unique()
        places, rows = pc.index_in(table["extra"], documents), list(map(json.loads, documents.to_pylist()))
        for name, kind in extra_types(documents.to_pylist()).items():
            cells = [row.get(name) for row in rows]
            if kind == "JSON":
                column = pd.Series([cells[place] for place in places.to_pylist()], dtype=object)
            else:
                convert, arrow_type = _TYPED.get(kind, (_text, pa.string()))
                values = [None if cell is None or cell == "" else convert(cell) for cell in cells]
                column = series(pa.array(values, arrow_type).take(places))
            while name in columns:
                name = f"extra.{name}"
            columns[name] = column
    return pd.DataFrame(columns)
