"""The probes that a store holds."""

from collections.abc import Callable, Iterator

import numpy as np

from featurestore.catalog.snapshot import Snapshot
from featurestore.errors import NotFoundError, listing, suggestion
from featurestore.probes.checks import check_space, direction_of, space_of
from featurestore.probes.saved_probe import SavedProbe, from_bytes, to_bytes
from featurestore.storage import commits
from featurestore.storage.objects import Storage
from featurestore.storage.records import ProbeRecord
from featurestore.writing.small_entries import free_probe_name, write_entry

_FILE = "probe.safetensors"


def probe_entries(snapshot: Snapshot) -> dict[str, str]:
    """By the probes' names, in order."""
    return dict(
        sorted((record.name, entry) for entry, record in snapshot.commit.records(ProbeRecord).items())
    )


def probe_entry(snapshot: Snapshot, name: str) -> str:
    entries = probe_entries(snapshot)
    if name not in entries:
        raise NotFoundError(
            f"No probe is named {name!r}.{suggestion(name, entries)} There are: {listing(entries)}. "
            "`featurestore probe fit` saves one."
        )
    return entries[name]


def read_probe(snapshot: Snapshot, name: str) -> SavedProbe:
    data = snapshot.file(probe_entry(snapshot, name), _FILE, f"Probe {name!r}")
    return from_bytes(
        data, f"Probe {name!r} cannot be read", "Remove it with `featurestore probe rm`, and fit it again."
    )


class Probes:
    """`store.probes`: iterate for the names, index for a probe."""

    def __init__(
        self, storage: Storage, snapshot: Callable[[], Snapshot], refresh: Callable[[], None]
    ) -> None:
        self._storage, self._snapshot, self._refresh = storage, snapshot, refresh

    def __iter__(self) -> Iterator[str]:
        """The names, in order."""
        return iter(probe_entries(self._snapshot()))

    def __repr__(self) -> str:
        return f"<Probes: {listing(self)}>"

    def __len__(self) -> int:
        """How many probes are saved."""
        return sum(1 for _ in self)

    def __getitem__(self, name: str) -> SavedProbe:
        """The probe of this name.

        Raises:
            NotFoundError: If there is none.
        """
        return read_probe(self._snapshot(), name)

    def add(self, probe: SavedProbe, *, name: str | None = None, replace: bool = False) -> SavedProbe:
        """Save a probe in the store.

        Args:
            probe: Such as one from `SavedProbe.load`.
            name: By default, the probe's own.
            replace: Replace a probe of that name, and drop its steering measurement.

        Returns:
            The probe under that name.

        Raises:
            ConflictError: If the name is taken.
        """
        named = probe.model_copy(update={"name": name or probe.name})
        write_entry(
            self._storage,
            f"probe {named.name!r}",
            ProbeRecord(name=named.name, created=commits.now()),
            {_FILE: to_bytes(named)},
            lambda commit: free_probe_name(commit, named.name, replace),
        )
        self._refresh()
        return named

    def remove(self, name: str) -> None:
        """Remove a probe, and its steering measurement."""
        probe_entry(self._snapshot(), name)
        commits.append(
            self._storage,
            f"remove probe {name!r}",
            lambda commit: free_probe_name(commit, name, True),
            frees=True,
        )
        self._refresh()

    def cosine(self, first: str, second: str) -> float:
        """The cosine between the directions of the probes with these names.

        Raises:
            InputError: If they are of different models, or one has no single direction.
        """
        one, other = self[first], self[second]
        check_space(one, other.model, space_of(other))
        ours, theirs = direction_of(one), direction_of(other)
        norms = np.linalg.norm(ours) * np.linalg.norm(theirs)
        return float(ours @ theirs / norms) if norms else 0.0
