"""Which fields of `extra` SQL can name as columns, and their types."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from featurestore.storage.datasets import Dataset

# Each field's SQL type. It is None where the datasets disagree, so that no one column can stand for it.
Fields = Mapping[str, str | None]


def fields_of(datasets: Iterable[Dataset]) -> Fields:
    """Those that SQL can name. It ignores case, so of a dataset's `Size` and `size` it sees the first."""
    from featurestore.storage.tables import RESERVED  # it imports pyarrow, which is slow

    spellings: dict[str, set[tuple[str, str]]] = defaultdict(set)
    for dataset in datasets:
        taken = set(RESERVED)
        for name, kind in dataset.metadata.extra_types.items():
            if name and name.isprintable() and name.lower() not in taken:
                taken.add(name.lower())
                spellings[name.lower()].add((name, kind))
    fields = {}
    for pairs in spellings.values():
        name, kind = min(pairs)
        is_numeric = pairs == {(name, "BIGINT"), (name, "DOUBLE")}
        fields[name] = kind if len(pairs) == 1 else "DOUBLE" if is_numeric else None
    return fields
