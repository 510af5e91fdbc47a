"""Which of a text's tokens a saved probe reads: an SQL condition, as in `train_where`."""

import json
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from featurestore.errors import InputError, listing

# What is known of a token as soon as it is written, and what only once the text is finished.
OF_TURNS = {"role", "reasoning", "turn_role", "turn_reasoning"}  # fields of `extra`
_AT_ONCE = {"token", "token_index", *OF_TURNS}
_AT_THE_END = {"from_end", "chain_id", "row", "step", "position", "token_start", "char_start", "char_end"}


def _query(sql: str, parameters: list[Any] | None = None, tokens: pa.Table | None = None) -> list[Any]:
    """The first column. The condition may come from somebody else's file, so the connection can reach nothing."""
    import duckdb

    from featurestore.catalog.database import scratch_connection

    with scratch_connection() as connection:
        try:
            if tokens is not None:
                connection.register("examples", tokens)
            if len(connection.extract_statements(sql)) != 1:
                raise InputError("A choice of tokens must be one SQL condition. Fit the probe again.")
            return [row[0] for row in connection.execute(sql, parameters).fetchall()]
        except duckdb.Error as error:
            raise InputError(f"The probe's choice of tokens cannot be applied. {error}") from None


def _parsed(condition: str) -> dict[str, Any]:
    (text,) = _query("SELECT json_serialize_sql(?::VARCHAR)", [f"SELECT (\n{condition}\n)"])
    tree: dict[str, Any] = json.loads(text)
    if tree["error"]:
        raise InputError(f"{condition!r:.200} is not an SQL condition: {tree['error_message']}.")
    return tree


def _nodes(tree: Any) -> Iterator[dict[str, Any]]:
    if isinstance(tree, dict):
        yield tree
    for child in tree.values() if isinstance(tree, dict) else tree if isinstance(tree, list) else ():
        yield from _nodes(child)


def conjuncts(condition: str) -> list[str]:
    """The conditions that AND joins at its top."""
    tree = _parsed(condition)
    selected = tree["statements"][0]["node"]["select_list"]
    if selected[0]["type"] != "CONJUNCTION_AND":
        return [condition]
    parts = []
    for child in selected[0]["children"]:
        selected[0] = child
        (sql,) = _query("SELECT json_deserialize_sql(?::JSON)", [json.dumps(tree)])
        parts += conjuncts(sql.removeprefix("SELECT "))
    return parts


@lru_cache(maxsize=4096)
def _meets(where: str, fields: tuple[tuple[str, Any], ...]) -> bool:
    table = pa.Table.from_pylist([{"_place": 0, **dict(fields)}])
    return bool(_query(f"SELECT (\n{where}\n)::BOOLEAN IS TRUE FROM examples", tokens=table)[0])


class TokenChoice:
    """`where` is None for a probe that reads every token that its read rule gives. It looks at `columns`."""

    def __init__(self, where: str | None) -> None:
        self.where, nodes = where, list(_nodes(_parsed(where))) if where else []
        references = (node for node in nodes if node.get("class") == "COLUMN_REF")
        self.columns: list[str] = sorted({node["column_names"][-1].lower() for node in references})
        self._sees_others = any(node.get("class") in ("WINDOW", "SUBQUERY") for node in nodes)

    def why_not(self, live: bool = False) -> str | None:
        """Why it cannot be applied to new text or, with `live`, to text that is still being written."""
        start = f"The probe reads the tokens where {self.where}, and "
        if lacking := set(self.columns) - _AT_ONCE - _AT_THE_END:
            return (
                f"{start}new text has no {listing(sorted(lacking))}. Ingest the text with those columns and use "
                "`probe apply`, or choose the tokens by role, reasoning or from_end."
            )
        if live and (self._sees_others or set(self.columns) - _AT_ONCE):
            return (
                f"{start}which those are is known only once the text is finished. Score the finished text, or "
                "choose the tokens by role or reasoning. probe=rolling follows a window of tokens."
            )
        return None

    def mask(self, examples: pa.Table) -> NDArray[np.bool_]:
        """Which rows it reads, of a table with the columns of the catalog's `examples`."""
        if not self.where or not len(examples):
            return np.ones(len(examples), dtype=bool)
        if reason := self.why_not():
            raise InputError(reason)
        from featurestore.catalog.database import FROM_END

        table = examples.append_column("_place", pa.array(np.arange(len(examples))))
        for name in OF_TURNS.intersection(self.columns):
            values = [json.loads(text or "{}").get(name) for text in examples["extra"].to_pylist()]
            if all(value is None for value in values):
                raise InputError(
                    f"The probe reads the tokens where {self.where}, and this text has no {name}. "
                    "Give it as a conversation."
                )
            table = table.append_column(name, pa.array(values))
        rows = f"SELECT *, {FROM_END} AS from_end FROM examples e"
        sql = f"SELECT (\n{self.where}\n)::BOOLEAN IS TRUE FROM ({rows}) examples ORDER BY _place"
        return np.array(_query(sql, tokens=table), dtype=bool)

    def keeps(self, token: Mapping[str, Any]) -> bool:
        """Whether it reads a token just written, given its `role`, `reasoning`, `token` and `token_index`."""
        if reason := self.why_not(live=True):
            raise InputError(reason)
        fields = tuple((name, token[name.removeprefix("turn_")]) for name in self.columns)
        return not self.where or _meets(self.where, fields)
