"""The spans of a chain file, checked against the text that they point into."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from featurestore.labels import identifier
from ingest.chains import Chain, Span
from ingest.readers.cells import RowError, as_integer, as_list, as_name, brief, is_empty, keyword
from ingest.readers.labelling import Labels

_KEYS = {"start", "end", "step", "position", "message"}
_POSITIONS = {"intermediate", "final", "answer", "last"}
_MAX_STEP = 2**31 - 1  # the catalog's column is 32 bits wide


def span_labels(value: Any) -> Iterator[Any]:
    """The labels in a cell of spans. What is wrong with the cell is reported when its row is read."""
    with suppress(RowError):
        yield from (item.get("label") for item in as_list(value, "spans") if isinstance(item, dict))


def as_spans(value: Any, chain: Chain, labels: Labels | None) -> list[Span]:
    """Without `labels`, a span's label is one more of its extra keys."""
    items = as_list(value, "'spans'")
    return [_span(item, f"span {number}", chain, labels) for number, item in enumerate(items, 1)]


def _span(item: Any, what: str, chain: Chain, labels: Labels | None) -> Span:
    if not isinstance(item, dict):
        raise RowError(f"{what} is {brief(item)}, not an object with a start and an end")
    span = Span(
        as_integer(item.get("start"), f"the start of {what}"),
        as_integer(item.get("end"), f"the end of {what}"),
    )
    if chain.messages is not None:
        span.message = as_integer(item.get("message"), f"the message index of {what}")
        if not 0 <= span.message < len(chain.messages):
            raise RowError(
                f"{what} is in message {span.message}, but they are 0 to {len(chain.messages) - 1}"
            )
        length, unit = len(chain.messages[span.message]["content"]), f"characters of message {span.message}"
    elif not is_empty(item.get("message")):
        raise RowError(f"{what} has a message index, but the chain has no messages")
    elif chain.input_ids is not None:
        length, unit = len(chain.input_ids), "token ids"
    else:
        length, unit = len(chain.text), "characters of the text"
    if span.start >= span.end:
        raise RowError(f"{what} is [{span.start}, {span.end}), which is empty; its end is exclusive")
    if span.start < 0 or span.end > length:
        raise RowError(f"{what} is [{span.start}, {span.end}), outside the {length} {unit}")
    if not is_empty(item.get("step")):
        span.step = as_integer(item["step"], f"the step of {what}")
        if not 1 <= span.step <= _MAX_STEP:
            raise RowError(f"the step of {what} is {span.step}; steps count from 1")
    span.position = identifier(as_name(item.get("position"), f"the position of {what}"))
    if span.position and keyword(span.position) in _POSITIONS:
        span.position = keyword(span.position)
    if labels:
        span.label = labels(item.get("label"), f"the label of {what}")
    others = item.keys() - _KEYS - ({"label"} if labels else set())
    span.extra = {key: item[key] for key in sorted(others) if item[key] is not None} or None
    return span
