"""A store as of one commit. A query is answered from one snapshot, whatever is committed meanwhile."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING, TypeVar

from featurestore.errors import InputError
from featurestore.storage import entries
from featurestore.storage.commits import Commit
from featurestore.storage.datasets import Dataset, datasets_of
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

    def array(self, dataset: Dataset) -> StatesArray:
        from featurestore.storage.states import states_array

        return states_array(self.storage, dataset.states_id, dataset.states, dataset.title)

    def evaluate(self, dataset: Dataset, expression: str) -> pa.ChunkedArray:
        """An SQL expression's value for each row. It sees `examples`, `text`, `from_end` and `extra`'s fields."""
        from featurestore.catalog.database import FROM_END, literal, quoted
        from featurestore.storage.tables import RESERVED

        taken = set(RESERVED)
        fields = ""
        for name, kind in dataset.metadata.extra_types.items():
            if name and name.isprintable() and name.lower() not in taken:
                taken.add(name.lower())
                value = f"e.extra ->> {literal('/' + name.replace('~', '~0').replace('/', '~1'))}"
                fields += f", TRY_CAST({value} AS {kind}) AS {quoted(name)}"
        if "from_end" in expression.lower() and "from_end" not in taken:
            fields += f", {FROM_END} AS from_end"
        rows = (
            f"SELECT e.*, c.text, c.prompt{fields} FROM examples e JOIN chains c USING (dataset, model, chain_id) "
            f"WHERE e.dataset = {literal(dataset.name)} AND e.model = {literal(dataset.model)}"
        )
        try:
            result = self.sql(f"SELECT row, (\n{expression}\n) AS value FROM ({rows}) examples ORDER BY row")
        except InputError as error:
            raise InputError(f"In {dataset.name}: {error}") from None
        if result.num_columns != 2 or not result["row"].equals(self.examples(dataset)["row"]):
            raise InputError(
                f"{expression!r} does not give one value for each row. Write a plain expression."
            )
        return result.column(1)
