"""A store behind `featurestore serve`."""

from __future__ import annotations

from contextlib import suppress
from typing import TYPE_CHECKING, Any, NoReturn

from featurestore.catalog.slices import check_label
from featurestore.errors import LimitError
from featurestore.history import records
from featurestore.history.listing import as_table
from featurestore.history.options import HistoryOptions
from featurestore.options import comma_separated, takes
from featurestore.remote.connection import Connection
from featurestore.utils.layer_lists import Layers, format_layers, parse_layers

if TYPE_CHECKING:
    import pyarrow as pa

    from featurestore.probes.collection import Probes
    from featurestore.selection import Selection


class RemoteStore:
    """Reads as a `Store` does, and `analyses` sends its questions to the server. Get one from `open`."""

    def __init__(self, location: str, token: str | None = None) -> None:
        self.location = location.rstrip("/")
        self._connection = Connection(self.location, token)
        self.datasets()  # a wrong address or token is told now

    def __repr__(self) -> str:
        names = ", ".join(sorted({item["dataset"] for item in self.datasets()}))
        return f"<RemoteStore {self.location}: {names or 'empty'}>"

    def datasets(self) -> list[dict[str, Any]]:
        """Each dataset's row of the `datasets` table, with its `slices` and whether it has a logit `lens`."""
        response = self._connection.request("GET", "datasets")
        with suppress(ValueError):
            if isinstance(found := response.json(), list):
                return found
        raise self._connection.not_a_server("no list of datasets")

    def show(self, name: str, *, model: str | None = None) -> dict[str, Any]:
        """A dataset's row with its `origin`, `versions`, `slices`, first `examples`, `skipped` rows and `notes`."""
        return dict(self._connection.request("GET", "show", name=name, model=model).json())

    @takes(HistoryOptions)
    def history(self, **options: Any) -> pa.Table:
        """The questions that were asked of the store, newest first, and whether their data has changed since."""
        return as_table(past_questions(self._connection, HistoryOptions.of(options)))

    def answer(self, id: str) -> dict[str, Any]:
        """One past question by its id in `history`, with its `result` as it was."""
        return dict(self._connection.request("GET", f"history/{records.checked_id(id)}").json())

    def sql(self, query: str) -> pa.Table:
        """Run one SELECT on the tables `examples`, `chains` and `datasets`. A cut result is an error."""
        return self._table("sql", q=query)

    def select(
        self,
        name: str | None = None,
        *,
        dataset: str | None = None,
        model: str | None = None,
        label: int | None = None,
        where: str | None = None,
        layers: Layers = None,
    ) -> Selection:
        """The rows of a slice such as `final` or `cot_chains:step2`, narrowed by the other arguments."""
        from featurestore.remote.selection import RemoteSelection

        check_label(label)
        examples = self._table(
            "examples",
            slice=comma_separated(name),
            dataset=comma_separated(dataset),
            model=model,
            label=None if label is None else int(label),
            where=where,
            layers=None if layers is None else format_layers(parse_layers(layers)),
        )
        return RemoteSelection(self._connection, examples)

    def _table(self, path: str, **parameters: Any) -> pa.Table:
        import pyarrow as pa

        from featurestore.remote.protocol import TRUNCATED

        response = self._connection.request("GET", path, format="arrow", **parameters)
        if TRUNCATED in response.headers:
            raise LimitError(response.headers[TRUNCATED])
        return pa.ipc.open_stream(response.content).read_all()

    def _needs_files(self, what: str) -> NoReturn:
        self._connection.needs_files(what)

    def add(self, *_: Any, **__: Any) -> NoReturn:
        """A server is read-only."""
        self._needs_files("add")

    def relabel(self, *_: Any, **__: Any) -> NoReturn:
        """A server is read-only."""
        self._needs_files("relabel")

    def remove(self, *_: Any, **__: Any) -> NoReturn:
        """A server is read-only."""
        self._needs_files("remove")

    def gc(self, *_: Any, **__: Any) -> NoReturn:
        """A server is read-only."""
        self._needs_files("gc")

    def verify(self, *_: Any, **__: Any) -> NoReturn:
        """Only where the files are."""
        self._needs_files("verify")

    def copy_to(self, *_: Any, **__: Any) -> NoReturn:
        """Only where the files are."""
        self._needs_files("copy_to")

    @property
    def probes(self) -> Probes:
        """The saved probes, by name, to read."""
        from featurestore.remote.probes import RemoteProbes

        return RemoteProbes(self._connection)


def past_questions(connection: Connection, asked: HistoryOptions) -> list[dict[str, Any]]:
    return list(connection.request("GET", "history", **asked.model_dump(mode="json")).json())


def connection_of(store: RemoteStore) -> Connection:
    """For the other packages of this project. It is not part of the promised interface."""
    return store._connection  # noqa: SLF001
