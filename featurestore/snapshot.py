"""A store as of one commit. A question is answered from one snapshot, whatever is committed meanwhile."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING

from featurestore.dataset import Dataset, datasets_of
from featurestore.disk import commits, entries
from featurestore.disk.commits import Commit, Record
from featurestore.disk.storage import Storage
from featurestore.errors import InputError

if TYPE_CHECKING:
    import pyarrow as pa

    from featurestore.catalog import Catalog
    from featurestore.disk.states import StatesArray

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

    def is_latest(self) -> bool:
        return commits.newest_number(self.storage) == self.commit.number

    def newest(self) -> Snapshot:
        return Snapshot(self.storage, commits.latest(self.storage), self._runner)

    @cached_property
    def catalog(self) -> Catalog:
        from featurestore.catalog import Catalog

        return Catalog(self)

    def sql(self, query: str) -> pa.Table:
        if self._runner is not None:
            return self._runner(self, query)
        return self.catalog.query(query, lambda rows: rows.to_arrow_table())

    def find(self, name: str, model: str) -> Dataset | None:
        return next((item for item in self.datasets if (item.name, item.model) == (name, model)), None)

    def entries(self, **fields: str) -> dict[str, Record]:
        """The live entries whose records have these values."""
        return {
            entry: record
            for entry, record in self.commit.entries.items()
            if all(record.get(key) == value for key, value in fields.items())
        }

    def file(self, entry: str, name: str, owner: str) -> bytes:
        return entries.read_file(self.storage, entry, self.commit.entries[entry], name, owner)

    def table(self, entry: str, name: str, owner: str) -> pa.Table:
        return entries.from_parquet(self.file(entry, name, owner))

    def examples(self, dataset: Dataset) -> pa.Table:
        entry = dataset.metadata_id
        if entry not in self._examples:
            self._examples[entry] = self.table(entry, "examples.parquet", dataset.title)
        return self._examples[entry]

    def chains(self, dataset: Dataset) -> pa.Table:
        return self.table(dataset.metadata_id, "chains.parquet", dataset.title)

    def array(self, dataset: Dataset) -> StatesArray:
        from featurestore.disk.writing import states_array

        return states_array(self.storage, dataset.states_id, dataset.states, dataset.title)

    def evaluate(self, dataset: Dataset, expression: str) -> pa.ChunkedArray:
        """An SQL expression's value for each row. It sees `examples`, `text`, and `extra`'s fields by name."""
        from featurestore.catalog import literal, quoted
        from featurestore.disk.tables import EXAMPLES

        taken = {*EXAMPLES.names, "text", "prompt"}
        fields = ""
        for name, kind in dataset.metadata["extra_types"].items():
            if name and name.isprintable() and name.lower() not in taken:
                taken.add(name.lower())
                value = f"e.extra ->> {literal('/' + name.replace('~', '~0').replace('/', '~1'))}"
                fields += f", TRY_CAST({value} AS {kind}) AS {quoted(name)}"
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
