"""The text that an example was read in."""

from analyses.data.examples import Examples
from analyses.utils.arrays import Array


def texts_read(examples: Examples, rows: Array, column: str = "prompt") -> list[str | None]:
    """Each row's prompt up to its read point, or with `column="text"` its chain's whole text. None if not stored."""
    chains = {
        (dataset.name, chain["chain_id"]): chain[column]
        for dataset in examples.datasets
        for chain in examples.snapshot.chains(dataset).select(["chain_id", column]).to_pylist()
    }
    places = examples.meta.select(["dataset", "chain_id", "char_end"]).take(rows).to_pylist()
    texts = [
        (chains[at["dataset"], at["chain_id"]], at["char_end"] if column == "prompt" else None)
        for at in places
    ]
    return [text and text[:end] for text, end in texts]


def ending(text: str | None, length: int) -> str | None:
    """At most its last `length` characters, after a mark that the rest was cut."""
    return "…" + text[-length:] if text and len(text) > length else text
