"""A result as plain data: from an id, a file or a PNG, and whether a store still holds what it read."""

from __future__ import annotations

import json
import os
import struct
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, Protocol, TypeVar, runtime_checkable

from pydantic import BaseModel, ConfigDict, ValidationError

from featurestore.catalog.snapshot import Snapshot
from featurestore.errors import InputError
from featurestore.options import first_fault
from featurestore.storage.datasets import Dataset
from featurestore.storage.records import LensRecord, ProbeRecord, SteeringRecord
from featurestore.utils.hashing import digest

Row = dict[str, Any]
T = TypeVar("T")


class _Open(BaseModel):
    model_config = ConfigDict(extra="allow", frozen=True, defer_build=True)


class DatasetRead(_Open):
    dataset: str
    model: str
    fingerprint: str
    weights_id: str = ""
    excerpt_of: str | None = None  # the fingerprint of the dataset that this holds some layers of


class Input(_Open):
    """Something that was read beside the datasets. A lens has its dataset's name, and steering its probe's."""

    kind: Literal["probe", "lens", "steering"] | str
    name: str
    fingerprint: str
    model: str | None = None
    layer: int | None = None  # of a probe

    @property
    def title(self) -> str:
        owners = {"lens": "The logit lens of", "steering": "The steering of probe"}
        return f"{owners.get(self.kind, self.kind.capitalize())} {self.name!r}"


class Answer(_Open):
    """The keys of a result's JSON that say what was asked and read. Its values are the other keys."""

    operation: str | None = None
    query: dict[str, Any]
    datasets: list[DatasetRead]
    inputs: list[Input] = []
    versions: dict[str, str] = {}

    @property
    def values(self) -> Row:
        return dict(self.model_extra or {})

    @property
    def probe(self) -> str | None:
        """The name of the saved probe that it is about."""
        names = [item.name for item in self.inputs if item.kind == "probe"] + [self.values.get("probe")]
        return names[0] if isinstance(names[0], str) else None

    @property
    def layers(self) -> list[int] | None:
        """The layers that it names. None if it takes whichever are stored, and so depends on them all."""
        named = [item.layer for item in self.inputs if item.layer is not None]
        for option in ("layer", "test_layer", "layers"):
            named += [layer for layer in listed(self.query.get(option)) if isinstance(layer, int)]
        if any("layer" in str(change).partition("=")[0] for change in listed(self.query.get("versus"))):
            return None
        return sorted(set(named)) or None

    def changes(self, datasets: Iterable[DatasetRead], inputs: Iterable[Input]) -> list[str]:
        """A sentence for each thing that it read and that is not among these."""
        # An excerpt stands for its whole dataset only in a query that names its layers.
        whole = self.layers is not None
        live: dict[tuple[str, str], set[str]] = {}
        for item in datasets:
            live.setdefault((item.dataset, item.weights_id), set()).add(_identity(item, whole))
            live.setdefault((item.dataset, item.model), set()).add(_identity(item, whole))
        sentences = []
        for item in self.datasets:
            held = live.get((item.dataset, item.model)) or live.get((item.dataset, item.weights_id), set())
            if _identity(item, whole) not in held:
                sentences.append(f"Dataset {item.dataset!r} of {item.model} {_fate(held)}.")
        others = list(inputs)
        for needed in self.inputs:
            held = {
                o.fingerprint
                for o in others
                if (o.kind, o.name, o.model) == (needed.kind, needed.name, needed.model)
            }
            if needed.fingerprint not in held:
                sentences.append(f"{needed.title} {_fate(held)}.")
        return sentences

    def changes_in(self, holdings: Holdings) -> list[str]:
        held = [pair for name in {item.dataset for item in self.datasets} for pair in holdings.named(name)]
        return self.changes([read for read, _ in held], holdings.inputs) or [
            f"{dataset.title} lacks some of its layers."
            for read, dataset in held
            if read.excerpt_of
            and any((item.dataset, item.model) == (read.dataset, read.model) for item in self.datasets)
            and not set(self.layers or ()) <= set(dataset.layers)
        ]


def _identity(item: DatasetRead, whole: bool) -> str:
    return item.excerpt_of if whole and item.excerpt_of else item.fingerprint


def _fate(held: set[str]) -> str:
    return "has changed" if held else "is not in the store"


def listed(value: T | list[T] | None) -> list[T]:
    return value if isinstance(value, list) else [] if value is None else [value]


class Holdings:
    """What a snapshot holds, in the terms in which answers name what they read."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._datasets: dict[str, list[tuple[DatasetRead, Dataset]]] = {}
        for item in snapshot.datasets:
            self._datasets.setdefault(item.name, []).append((DatasetRead(**item.provenance()), item))
        lensed = {record.of for record in snapshot.commit.records(LensRecord).values()}
        rows = lens_inputs(snapshot, [item for item in snapshot.datasets if item.states_id in lensed])
        for entry in snapshot.commit.records(ProbeRecord):
            rows += probe_inputs(snapshot, entry, steering=True)
        self.inputs = [Input(**row) for row in rows]

    def named(self, name: str) -> list[tuple[DatasetRead, Dataset]]:
        return self._datasets.get(name, [])


def lens_inputs(snapshot: Snapshot, datasets: Iterable[Dataset]) -> list[Row]:
    """A lens follows from its states and from how many tokens it keeps."""
    return [
        {
            "kind": "lens",
            "name": item.name,
            "model": item.model,
            "fingerprint": digest(lens.top, lens.vocabulary),
        }
        for item in datasets
        for lens in snapshot.derived(LensRecord, item.states_id).values()
    ]


def probe_inputs(snapshot: Snapshot, entry: str, steering: bool = False) -> list[Row]:
    probe = snapshot.commit.record(entry, ProbeRecord)
    records = [probe, *(snapshot.derived(SteeringRecord, entry).values() if steering else ())]
    return [
        {
            "kind": getattr(record, "kind", "probe"),
            "name": probe.name,
            "fingerprint": files_hash(record.files),
        }
        for record in records
    ]


def files_hash(checksums: Mapping[str, str]) -> str:
    return digest(sorted(checksums.values()))


@runtime_checkable
class Recordable(Protocol):
    """The result of a query."""

    def to_record(self) -> Row: ...


Source = str | os.PathLike[str] | Mapping[str, Any] | Recordable

_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_KEYWORD = b"featurestore\0"
_AFTER_HEADER = 33  # the signature and the IHDR chunk
_MOST_BYTES = 2**28
_REMEDY = "Give an id from `featurestore history`, a query's --json output, or a PNG from --plot or a study."


def with_answers(png: bytes, answers: str) -> bytes:
    """The image with a zTXt chunk that holds this ASCII JSON."""
    chunk = b"zTXt" + _KEYWORD + b"\0" + zlib.compress(answers.encode("ascii"))
    framed = struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
    return png[:_AFTER_HEADER] + framed + png[_AFTER_HEADER:]


def _chunks(png: bytes) -> Iterator[tuple[bytes, bytes]]:
    place = len(_SIGNATURE)
    while place + 8 <= len(png):
        size, kind = struct.unpack_from(">I4s", png, place)
        yield kind, png[place + 8 : place + 8 + size]
        place += size + 12


def _carried(png: bytes, name: str) -> bytes:
    """An editor that keeps the text may store it in any of PNG's three kinds of text chunk."""
    for kind, body in _chunks(png):
        if kind in (b"zTXt", b"tEXt", b"iTXt") and body.startswith(_KEYWORD):
            rest = body.removeprefix(_KEYWORD)
            if kind == b"tEXt":
                return rest
            text = rest[1:] if kind == b"zTXt" else rest[2:].split(b"\0", 2)[-1]
            if kind == b"iTXt" and rest[:1] == b"\0":
                return text
            try:
                return zlib.decompressobj().decompress(text, _MOST_BYTES)
            except zlib.error:
                raise InputError(f"The query in {name} is damaged. Get the file again.") from None
    raise InputError(
        f"{name} carries no query. A screenshot has none, and editors and chat programs often strip it. {_REMEDY}"
    )


def _parsed(path: Path) -> Any:
    if path.is_dir():  # a study's
        path = path / "results.json"
    data = path.read_bytes()
    try:
        return json.loads(_carried(data, str(path)) if data.startswith(_SIGNATURE) else data)
    except InputError:
        raise
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is neither a PNG nor whole JSON ({error}). {_REMEDY}") from None


def answers_of(source: Source, recorded: Callable[[str], Row]) -> list[Answer]:
    """`recorded` gives a history's row for an id. A study and its plots hold several answers."""
    if isinstance(source, Mapping | Recordable):
        content, name = source.to_record() if isinstance(source, Recordable) else dict(source), "This"
    elif not isinstance(source, str) or os.path.exists(os.path.expanduser(source)):
        content, name = _parsed(Path(source).expanduser()), os.fspath(source)
    else:
        content, name = recorded(source), f"Answer {source}"
    if isinstance(content, dict):
        content = content.get("answers", [content.get("result", content)])
    try:
        if isinstance(content, list) and content:
            return [Answer.model_validate(item) for item in content]
        why = "it holds no answer"
    except ValidationError as error:
        why = first_fault(error)
    raise InputError(f"{name} is not the result of a query ({why}). {_REMEDY}")
