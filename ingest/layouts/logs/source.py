"""Telling a log from any other file, and its exchanges as chains."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from string import ascii_uppercase
from typing import Any

from featurestore.errors import InputError
from featurestore.utils.column_names import with_fields
from featurestore.utils.display import flag
from ingest.layouts.assembly import assemble, bad_rows
from ingest.layouts.chains import Chain, Logged, Response, Source
from ingest.layouts.content import Layout
from ingest.layouts.logs.batch import read_batch
from ingest.layouts.logs.inspect_log import read_inspect_log
from ingest.layouts.logs.lm_eval import read_lm_eval
from ingest.layouts.logs.records import TIMESTAMP, Exchange, Log
from ingest.layouts.messages import as_functions, as_messages, as_reply, transcript, usual_role
from ingest.layouts.questions import answer_column, references_in, written_choices
from ingest.options import GenerateOptions
from ingest.readers.cells import RowError, clean
from ingest.readers.files import read_start, read_table
from ingest.readers.table import Column, Row, Table

# A log has settled all that these options would choose.
_SETTLED = (
    *("question", "response", "template", "choices", "choice_by", "context", "system", "tools"),
    *("temperature", "top_p", "top_k", "samples", "max_new_tokens", "stop"),
)
_LM_EVAL = {"doc_id", "arguments", "resps"}


def read_log(data: Any, options: GenerateOptions, needs_verdicts: bool) -> Log | None:
    """Return the log, or None if the data is none. With a --question or a --response, JSON Lines are a table."""
    path = Path(data).expanduser() if isinstance(data, str | os.PathLike) else None
    log = _read(path, options, needs_verdicts) if path and path.is_file() else None
    if log and path:
        log.title = os.fsencode(path.name).decode(errors="replace")
    if options.requests and not (log and log.task is None):
        raise InputError("--requests goes with the output of a batch, and this is none. Leave it out.")
    if options.scorer and not (log and log.task is not None):
        raise InputError("--scorer goes with a log of Inspect or lm-eval, and this is none. Leave it out.")
    defaults = GenerateOptions()
    if log and (given := [name for name in _SETTLED if getattr(options, name) != getattr(defaults, name)]):
        flags = " and ".join(map(flag, given))
        raise InputError(f"A log's prompts and responses are read as they were. Leave out {flags}.")
    return log


def _read(path: Path, options: GenerateOptions, needs_verdicts: bool) -> Log | None:
    start = "" if path.suffix == ".eval" else read_start(path, options.encoding)
    keys = set(re.findall(r'[{,]\s*"(\w+)"\s*:', start))
    if path.suffix == ".eval" or ({"version", "eval", "task_id"} <= keys and re.match(r"\s*\{", start)):
        return read_inspect_log(path, options.scorer, needs_verdicts)
    is_batch = "custom_id" in keys and (keys >= {"response", "choices"} or keys & {"status_code", "url"})
    if options.question or options.response or not (keys >= _LM_EVAL or is_batch):
        return None
    table = _whole_table(path, options)
    try:
        if set(table.columns) >= _LM_EVAL:
            return _with_bad(read_lm_eval(path, table, options.scorer, needs_verdicts), table)
        if {"custom_id", "body", "url"} <= set(table.columns):
            raise InputError(
                f"{path.name} has a batch's requests. Give it to --requests, beside the batch's output."
            )
        if not ("custom_id" in table.columns and isinstance(table.first(Column("response")), dict)):
            return None
        if not options.requests:
            raise InputError(
                f"{path.name} is the output of a batch, which has no prompts. Add --requests FILE."
            )
        requests = _whole_table(Path(options.requests), options)
        return _with_bad(read_batch(table, requests), table, requests)
    except InputError:
        raise
    except (LookupError, TypeError, AttributeError, ValueError, RowError) as error:
        raise InputError(
            f"{path.name} looks like a log, but is not as its tool writes one ({error!r}). To read it as a table, "
            "name its columns with --question and --response."
        ) from error


def _whole_table(path: Path, options: GenerateOptions) -> Table:
    return read_table(path, options.model_copy(update={"ignore": None}), {"custom_id", "doc_id"})


def _with_bad(log: Log, *tables: Table) -> Log:
    log.exchanges += [Exchange(row.origin, fault=row.reason) for table in tables for row in bad_rows(table)]
    return log


@dataclass
class _Exchanges(Table):
    """A row for each exchange, whose line is its index."""

    exchanges: list[Exchange] = field(default_factory=list)

    def origin(self, line: int) -> str:
        name = self.exchanges[line].id
        return name if re.search(r" line \d+\Z", name) else f"{self.title} sample {name}"


def source_of(log: Log, options: GenerateOptions) -> Source:
    """Return a chain for each exchange. Rows that cannot be used are listed in its `bad`."""
    title = log.title
    stem = re.sub(r"\.(eval|jsonl?)(\.gz)?\Z", "", title)
    name = log.task if log.task and TIMESTAMP.search(stem) else stem
    table = _Exchanges(set(), title=title, name=name, exchanges=log.exchanges, warnings=list(log.warnings))
    table.load(enumerate(map(_cells, log.exchanges)))
    table.notes[:] = [f"Read {title} as {log.form}."]
    has_targets = log.task is not None and not options.answer
    answer = None if has_targets else answer_column(table, options, [], None, is_needed=False)
    if answer:
        table.notes.append(f"Took references from {answer}.")

    def make(row: Row) -> list[Chain]:
        exchange = log.exchanges[row.line]
        target = answer.of(row) if answer else clean(exchange.target)
        return [_chain(exchange, references_in(target, options.answer_separator), log, options)]

    layout = Layout("responses", [answer] if answer else [], make, label_means="error")
    # A column of the log's that is named like a system turn or tools was not shown to the model.
    plain = options.model_copy(update={"system": "none", "tools": "none"})
    source = assemble(table, plain, lambda *_: layout, options.n, options.seed)
    if log.task is not None and not options.group:
        source.notes[-1] = "Each of its samples is a group, with all of its responses."
    if len({bool(chain.messages) for chain in source.chains}) > 1:
        raise InputError(f"{title} has both conversations and plain prompts. Make a dataset of each kind.")
    return source


def _cells(exchange: Exchange) -> dict[str, Any] | RowError:
    """The fields that are values or lists of them. The rest of a sample's metadata can be very large."""
    if exchange.fault:
        return RowError(exchange.fault)
    flat = {
        key: value
        for key, value in exchange.fields.items()
        if not any(isinstance(item, list | dict) for item in (value if isinstance(value, list) else [value]))
    }
    return with_fields(flat, {"id": exchange.id} | ({"group": exchange.group} if exchange.group else {}), {})


def _chain(exchange: Exchange, references: list[str], log: Log, options: GenerateOptions) -> Logged:
    prompt, reply = clean(exchange.prompt), clean(exchange.reply)
    chain = Logged("", "", references=references, outcome=_outcome(exchange, log))
    chain.n_own_turns = exchange.n_own_turns
    if isinstance(prompt, str):
        if not prompt.strip():
            raise RowError("its prompt is empty")
        chain.text = chain.stem = prompt
    else:
        chain.messages = as_messages(prompt, "the prompt")
        if usual_role(chain.messages[-1]["role"]) == "assistant":
            raise RowError(
                "its prompt ends in a turn of the assistant's, which servers treat in different ways"
            )
        chain.text, chain.stem = transcript(chain.messages), chain.messages[-1]["content"]
        chain.tools = as_functions(clean(exchange.tools), "a tool") or None
    if isinstance(reply, dict):
        chain.reply = as_reply(reply)
        reply = chain.reply["content"]
    chain.response = Response(reply, None, exchange.cut_off)
    if references and not log.scorer and options.grade != "none":
        choices, right = written_choices(chain.stem, references)
        if right:
            named = ascii_uppercase if options.grade in ("auto", "choice") else choices
            chain.choices, chain.references = choices, [named[at] for at in right]
        elif choices and all(re.fullmatch(r"\d", text) for text in references):
            raise RowError("its reference may be the index of a choice. Give the choice's letter or text")
    return chain


def _outcome(exchange: Exchange, log: Log) -> str | None:
    if exchange.has_failed:
        return "error"
    if not log.scorer:
        return None
    if exchange.score is None:
        return "undecided"
    return {1.0: "right", 0.0: "wrong"}.get(exchange.score, "partly_right")


def is_same_model(logged: str, own: str) -> bool:
    """Whether a log's name of a model is this hub id or folder. Where only one is a folder, by their last parts."""
    if os.path.isdir(logged) and os.path.isdir(own):
        return os.path.samefile(logged, own)
    theirs, ours = (Path(name.casefold()).parts for name in (logged, own))
    is_folder = [name.startswith(("/", ".", "~")) or os.path.isdir(name) for name in (logged, own)]
    n_parts = min(len(theirs), len(ours), 2 if is_folder[0] == is_folder[1] else 1)
    return theirs[-n_parts:] == ours[-n_parts:]
