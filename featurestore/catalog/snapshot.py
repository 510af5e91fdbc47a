"""A store as of one commit. A query is answered from one snapshot, whatever is committed meanwhile."""

from __future__ import annotations

import json
from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeVar

from featurestore.errors import InputError, listing, suggestion
from featurestore.storage import entries
from featurestore.storage.commits import Commit
from featurestore.storage.datasets import Dataset, datasets_of, fields_of
from featurestore.storage.objects import Storage
from featurestore.storage.records import DerivedRecord

if TYPE_CHECKING:
    import pyarrow as pa

    from featurestore.catalog.database import Catalog
    from featurestore.storage.states import StatesArray

Derived = TypeVar("Derived", bound=DerivedRecord)
# Runs SQL that cannot be trusted, somewhere that it can do no harm.
SqlRunner = Callable[["Snapshot", str], "pa.Table"]


class Snapshot:
    def __init__(self, storage: Storage, commit: Commit, runner: SqlRunner | None = None) -> None:
        self.storage = storage
        self.commit = commit
        self.checksum = commit.checksum
        self.datasets = datasets_of(commit)
        self._runner = runner
        self._examples: dict[str, pa.Table] = {}

    @cached_property
    def catalog(self) -> Catalog:
        from featurestore.catalog.database import Catalog

        return Catalog(self.storage, self.commit)

    def sql(self, query: str) -> pa.Table:
        if self._runner is not None:
            return self._runner(self, query)
        return self.catalog.query(query, lambda rows: rows.to_arrow_table())

    def find(self, name: str, model: str) -> Dataset | None:
        return next((item for item in self.datasets if (item.name, item.model) == (name, model)), None)

    def derived(self, kind: type[Derived], of: str) -> dict[str, Derived]:
        """The live measurements of this kind on the entry `of`."""
        return {entry: record for entry, record in self.commit.records(kind).items() if record.of == of}

    def file(self, entry: str, name: str, owner: str) -> bytes:
        return entries.read_file(self.storage, entry, self.commit.entries[entry], name, owner)

    def table(self, entry: str, name: str, owner: str) -> pa.Table:
        return entries.from_parquet(self.file(entry, name, owner))

    def examples(self, dataset: Dataset) -> pa.Table:
        entry = dataset.metadata_id
        if entry not in self._examples:
            self._examples[entry] = dataset.table(self.storage, "examples")
        return self._examples[entry]

    def chains(self, dataset: Dataset) -> pa.Table:
        return dataset.table(self.storage, "chains")

    def rows(self, dataset: Dataset) -> list[dict[str, Any]]:
        """Those of `examples`, each with its chain's row under `chain`. `extra` is parsed."""
        chains = {chain["chain_id"]: chain for chain in self.chains(dataset).to_pylist()}
        return [
            {**row, "extra": json.loads(row["extra"] or "{}"), "chain": chains[row["chain_id"]]}
            for row in self.examples(dataset).to_pylist()
        ]

    def array(self, dataset: Dataset) -> StatesArray:
        from featurestore.storage.states import states_array

        return states_array(self.storage, dataset.states_id, dataset.states, dataset.title)

    def evaluate(self, dataset: Dataset, expression: str) -> pa.ChunkedArray:
        """An SQL expression's value for each row. It sees `examples`, `text`, `from_end` and `extra`'s fields."""
        from featurestore.catalog.database import FROM_END, NO_COLUMN, literal, typed_columns
        from featurestore.storage.tables import RESERVED

        fields = fields_of([dataset])
        columns = typed_columns(fields)
        if "from_end" in expression.lower() and "from_end" not in map(str.lower, fields):
            columns += f", {FROM_END} AS from_end"
        rows = (
            f"SELECT e.*, c.text, c.prompt{columns} "
            "FROM catalog.main.examples e JOIN chains c USING (dataset, model, chain_id) "
            f"WHERE e.dataset = {literal(dataset.name)} AND e.model = {literal(dataset.model)}"
        )
        try:
            result = self.sql(f"SELECT row, (\n{expression}\n) AS value FROM ({rows}) examples ORDER BY row")
        except InputError as error:
            # Further lines would point into the query around the expression, which the user did not write.
            cause = str(error).partition("\n")[0]
            if missing := NO_COLUMN.search(cause):
                known = [*fields, *sorted(RESERVED)]
                cause = (
                    f"There is no column {missing[1]!r}.{suggestion(missing[1], known)} Text goes in single "
                    f"quotes. The columns are: {listing(known, 60)}."
                )
            raise InputError(f"In {dataset.name}: {cause}") from None
        if result.num_columns != 2 or not result["row"].equals(self.examples(dataset)["row"]):
            raise InputError(
                f"{expression!r} does not give one value for each row. Write a plain expression."
            )
        return result.column(1)
