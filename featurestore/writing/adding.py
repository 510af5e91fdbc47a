"""`store.add`: states that were made elsewhere. Columns are found by the names that `ingest` reads."""

import hashlib
import json
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, get_args

import numpy as np
import pyarrow as pa

from featurestore.errors import InputError, emit, listing
from featurestore.storage import tables
from featurestore.storage.datasets import check_name
from featurestore.storage.objects import Storage
from featurestore.storage.records import DefaultTarget
from featurestore.storage.states import BLOCK_ROWS, Floats, require_finite
from featurestore.utils import column_names, labels
from featurestore.utils.column_names import Names, normal, several, usual_column
from featurestore.utils.hashing import text_hash
from featurestore.utils.labels import Task, survey
from featurestore.utils.layer_lists import Layers, parse_layers
from featurestore.utils.machine import cpu_count
from featurestore.utils.progress import say
from featurestore.utils.version import versions
from featurestore.writing.arrays import floats, named_columns, require_one_order, sliceable
from featurestore.writing.dataset_writer import BlockWriter, DatasetWriter, NewDataset, states_record


def add(
    storage: Storage,
    name: str,
    hidden: Any,
    meta: Any,
    *,
    model: str,
    layers: Layers,
    label_means: str,
    task: str,
    target: Names,
    group: Names,
    weights_id: str | None,
    site: str,
    replace: bool,
) -> None:
    check_name(name)
    for option, value in (("model", model), ("label_means", label_means), ("site", site)):
        if not isinstance(value, str) or not value.strip():
            raise InputError(f"{option}= takes some text, not {value!r}.")
    if task not in get_args(Task):
        raise InputError(f"task= takes {listing(get_args(Task))}, not {task!r}.")
    given = named_columns(meta, "meta")
    require_one_order([hidden, *given.values()])
    hidden = sliceable(hidden)
    shape = tuple(hidden.shape)
    if len(shape) not in (2, 3) or 0 in shape:
        raise InputError(f"hidden has shape {shape}. Give (examples, layers, width) or (examples, width).")
    n_rows, n_layers, width = shape[0], shape[1] if len(shape) == 3 else 1, shape[-1]
    numbers = list(range(n_layers)) if layers is None else parse_layers(layers)
    if len(numbers) != n_layers or numbers != sorted(numbers):
        raise InputError(f"layers must be {n_layers} rising numbers from 0 up, one for each layer of hidden.")
    columns = with_usual_names({key: tables.plain(values) for key, values in given.items()})
    for key, values in columns.items():
        if not isinstance(values, list) or len(values) != n_rows:
            raise InputError(f"meta[{key!r}] must have one value for each of the {n_rows} rows of hidden.")
    label_means, notes = take_target(columns, task, target, label_means)

    def block(start: int) -> Floats:
        return floats(hidden[start : start + BLOCK_ROWS]).reshape(-1, n_layers, width)

    def checked(start: int) -> Floats:
        require_finite(rows := block(start), start, numbers)
        return rows

    with ThreadPoolExecutor(
        cpu_count()
    ) as pool:  # `hidden` is read by this thread alone, as it may be a file
        parts = (np.array_split(checked(start), cpu_count()) for start in range(0, n_rows, BLOCK_ROWS))
        vectors = [vector for rows in parts for some in pool.map(_row_hashes, rows) for vector in some]
    states = states_record(
        n_rows=n_rows,
        layers=numbers,
        width=width,
        content=text_hash("".join(vectors)),
        weights_id=weights_id or model,
        dtype=str(hidden.dtype).removeprefix("torch."),
        site=site,
        prompt={},
        last_layer=numbers[-1] if layers is None else None,
        source=None,
        versions=versions(),
    )
    new = NewDataset(
        name, model, states, *to_tables(name, model, columns, group, vectors), label_means, notes
    )
    writer = DatasetWriter(storage, new, replace)
    unwritten, damaged = writer.pending_blocks()
    with BlockWriter(writer.array) as blocks:
        for number in unwritten + damaged:
            blocks.write(number, block(number * BLOCK_ROWS), overwrite=number in damaged)
    writer.commit()


def _row_hashes(rows: Floats) -> list[str]:
    return [hashlib.sha256(row).hexdigest()[:16] for row in rows]


Columns = dict[str, list[Any]]

_WHOLE = ("step", "token_index", "token_start", "char_start", "char_end")
_COPIED = (*_WHOLE, "position", "format", "token", "text_hash")
_QUESTION = [
    *(["question_id"], ["qid"], ["problem_id"], ["prompt_id"], ["query_id"]),
    *(["question"], ["problem"], ["prompt"], ["query"], ["instruction"], ["input"]),
]
_RESPONSE = [["completion"], ["response"], ["output"], ["answer"]]


def with_usual_names(columns: Columns) -> Columns:
    """`Label` as `label`, and so for each column of `examples`."""
    usual = {usual_column(columns, [[name]]): name for name in (*tables.EXAMPLES.names, "text")}
    return {usual.get(name, name): values for name, values in columns.items()}


def _named(columns: Columns, given: Names, option: str) -> list[str]:
    names = [given] if isinstance(given, str) and given in columns else several(given)
    names = [name if name in columns else normal(name) for name in names]
    if not names or not set(names) <= set(columns):
        raise InputError(
            f"meta needs the column that {option}= names, {given!r}. It has: {listing(columns)}."
        )
    return names


def take_target(columns: Columns, task: str, target: Names, label_means: str) -> tuple[str, dict[str, Any]]:
    """Leave binary labels, or none, in `label`. Returns what 1 means, and the record's fields for another target."""
    if target is None:
        target = usual_column(columns, column_names.LABEL, "Name one with target=.") or "label"
    names = _named(columns, target, "target")
    if len(names) > 1 and task != "number":
        raise InputError("target= names one column, or several with task='number'.")
    if "label" in columns and "label" not in names:
        raise InputError(
            "meta has a `label`, so that is the default target. Drop it, or give target= to a query."
        )
    values, means = columns[names[0]], labels.meaning(label_means)
    if task == "binary":
        columns["label"] = labels.binary(
            values, f"meta[{names[0]!r}]", "Or pass task='classes' or task='number'."
        )
        return labels.stated_meaning(names[0], None, None if means == "unknown" else means) or means, {}
    fields = []
    for name in names:
        emit(survey(columns[name], task, f"meta[{name!r}]")[1], stacklevel=5)
        fields.append(tables.free_field_name(name, columns.keys() - {name}))
        columns[fields[-1]] = columns[name]
    columns["label"] = [None] * len(values)
    return means, {"target": DefaultTarget(task=task, fields=fields)}


def _ids(columns: Columns, name: str) -> list[Any]:
    ids = [labels.identifier(value) for value in columns[name]]
    if None in ids:
        raise InputError(f"meta[{name!r}] is empty in row {ids.index(None)}. Fill it in, or leave it out.")
    return ids


def _as_text(value: Any) -> str | None:
    """A cell's text. That of a chat has a line for each message."""
    if isinstance(value, list):
        return "\n".join(filter(None, map(_as_text, value)))
    if isinstance(value, dict):
        return _as_text(value.get("content") or value.get("value") or value.get("text"))
    return None if value is None else str(value)


def _take_texts(columns: Columns, n_rows: int) -> tuple[list[str | None], list[Any] | None]:
    """Each row's text, and the question that it answers if a column holds that."""
    question = usual_column(columns, _QUESTION)
    questions = columns[question] if question else None
    if "text" in columns:
        return list(map(_as_text, columns.pop("text"))), questions
    whole, prompts = column_names.TEXT[:2], column_names.TEXT[2:]
    remedy = "Give each row's whole text as `text`."
    if name := usual_column(columns, whole, remedy):
        cells = columns[name]
    elif name := usual_column(columns, column_names.MESSAGES, remedy):
        cells = columns[name]
        questions = questions or [chat[:-1] or chat if isinstance(chat, list) else chat for chat in cells]
    elif name := usual_column(columns, prompts, remedy):
        response = usual_column(columns, _RESPONSE)
        cells = (
            list(map(list, zip(columns[name], columns[response], strict=True))) if response else columns[name]
        )
    else:
        cells = [None] * n_rows
    return [_as_text(cell) for cell in cells], questions


def _given_groups(columns: Columns, group: Names) -> list[str] | None:
    if group is not None:
        rows = zip(*(_ids(columns, name) for name in _named(columns, group, "group")), strict=True)
        return [row[0] if len(row) == 1 else json.dumps(row, ensure_ascii=False) for row in rows]
    usual = [_ids(columns, name) for tier in column_names.GROUP if (name := usual_column(columns, [tier]))]
    if any(len(set(ids)) != len(set(zip(*usual, strict=True))) for ids in usual):
        raise InputError("meta's `group` and `group_id` put different rows together. Name one with group=.")
    return usual[-1] if usual else None


def _default_groups(
    questions: list[Any] | None, related: list[str] | None, texts: list[str | None], vectors: list[str]
) -> list[str]:
    """The widest tie that is known: the question, else the chain, the text or the states."""
    asked = [labels.identifier(_as_text(question)) for question in questions or ()]
    ties = related or [
        text_hash(text.strip()) if text else vector for text, vector in zip(texts, vectors, strict=True)
    ]
    if len(set(asked)) > 1:
        say("Each distinct question is a group. Name another column with group=.")
        first: dict[str, str] = {}  # a chain lies in one group
        return [
            first.setdefault(tie, text_hash(question) if question else tie)
            for tie, question in zip(ties, asked, strict=True)
        ]
    if not (related or any(texts)):
        say("meta has no group, chain_id or text, so only rows with identical states are kept together.")
    return ties


def _chain_texts(columns: Columns, chain_ids: list[str], texts: list[str | None]) -> dict[str, str | None]:
    """A chain whose rows have different texts gets them all, and each row gets its place in them."""
    parts: dict[str, dict[str, None]] = defaultdict(dict)
    for chain, text in zip(chain_ids, texts, strict=True):
        parts[chain].update({text: None} if text else {})
    chains = {}
    for chain, pieces in parts.items():
        longest = max(pieces, key=len, default="")
        chains[chain] = (longest if all(map(longest.startswith, pieces)) else "\n".join(pieces)) or None
    if any(len(pieces) > 1 for pieces in parts.values()):
        columns[tables.free_field_name("row_text", columns)] = texts
        ends = [
            (chains[chain] or "").index(text) + len(text) if text else None
            for chain, text in zip(chain_ids, texts, strict=True)
        ]
        columns.setdefault("char_end", ends)
    return chains


def _extra(fields: dict[str, Any]) -> str:
    nested = fields.get("extra")  # as in another selection's meta
    if isinstance(nested, str) and nested.startswith("{"):
        with suppress(ValueError):
            nested = json.loads(nested)
    if isinstance(nested, dict):
        fields = nested | {key: value for key, value in fields.items() if key != "extra"}
    return tables.extra_json(fields)


def to_tables(
    name: str, model: str, columns: Columns, group: Names, vectors: list[str]
) -> tuple[pa.Table, pa.Table]:
    """The `examples` and the `chains`. `vectors` has a hash of each row's states."""
    n_rows = len(vectors)
    groups = _given_groups(columns, group)
    texts, questions = _take_texts(columns, n_rows)
    related = chain_ids = _ids(columns, "chain_id") if "chain_id" in columns else None
    if not chain_ids and (id_column := usual_column(columns, column_names.ID)):
        ids = _ids(columns, id_column)
        chain_ids, related = (ids, None) if len(set(ids)) == n_rows else (None, ids)
    groups = groups or _default_groups(questions, related, texts, vectors)
    chain_ids = chain_ids or [str(row) for row in range(n_rows)]
    chain_texts = _chain_texts(columns, chain_ids, texts)
    for key in _WHOLE:  # Arrow would round these down without a word
        if odd := [value for value in columns.get(key, ()) if isinstance(value, float) and value % 1]:
            raise InputError(f"meta[{key!r}] takes whole numbers, not {odd[0]}. Round or rename the column.")
    taken = {"label", "chain_id", *_COPIED}
    if group is None:
        taken.add("group_id")
    if "text_hash" in columns:  # it is a selection's meta, in which these say where the rows were before
        taken |= {"dataset", "model", "row"}
    rest = {key: values for key, values in columns.items() if key not in taken}
    examples = {
        "text_hash": [None if text is None else text_hash(text) for text in texts],
        **columns,
        "dataset": name,
        "model": model,
        "row": range(n_rows),
        "chain_id": chain_ids,
        "group_id": groups,
    }
    whole = list(chain_texts.values())
    chains = {"dataset": name, "model": model, "chain_id": list(chain_texts), "text": whole, "prompt": whole}
    try:
        examples["extra"] = [
            _extra({key: values[row] for key, values in rest.items()}) for row in range(n_rows)
        ]
        return tables.conform(examples, tables.EXAMPLES, n_rows), tables.conform(
            chains, tables.CHAINS, len(whole)
        )
    except (pa.ArrowException, ValueError, OverflowError) as error:
        raise InputError(
            f"meta has a value of the wrong type: {error}. {listing(_WHOLE)} are whole numbers; position, format "
            "and token are text."
        ) from error
