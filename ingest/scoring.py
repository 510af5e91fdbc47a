"""Scoring new text with a saved probe. It takes the path that an ingest takes, so the scores are the same."""

from __future__ import annotations

import os
import re
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from featurestore.errors import FeatureStoreWarning, InputError, NotFiniteError, NotFoundError
from featurestore.opening import open_local
from featurestore.options import takes
from featurestore.probes import SavedProbe
from featurestore.progress import say
from ingest import loading, probed_model, readers, templates
from ingest.chains import Chain, Source, Span
from ingest.forward import Extractor
from ingest.options import ReadOptions, ScoreOptions
from ingest.plan import make_plan
from ingest.prompts import PromptSettings, trimmed
from ingest.scored import Scored

_ROWS_AT_ONCE = 4096
_FILE_NAME = re.compile(r"\S+\.(csv|tsv|jsonl?|parquet|txt)(\.gz)?", re.IGNORECASE)


class Monitor:
    """A saved probe with its model loaded, for scoring many texts. Use one from one thread at a time.

    `probe` is a name in `store`, or a SavedProbe. `model` is needed only if the probe's own has moved, or was a
    model in memory. Monitors of one model share its weights.
    """

    def __init__(
        self,
        probe: str | SavedProbe,
        *,
        store: Any = None,
        model: Any = None,
        tokenizer: Any = None,
        device: str | None = None,
    ) -> None:
        self.probe = probe if isinstance(probe, SavedProbe) else open_local(store).probes[probe]
        if not self.probe.prompt:
            raise InputError(
                f"Probe {self.probe.name!r} was fitted on states made elsewhere, so it is not known where to read "
                "new text. Make the states in the same way, and give them to store.probes[name].score."
            )
        weights, self._tokenizer = probed_model.load(self.probe, model, tokenizer, device)
        self._shape = loading.shape_of(weights.config)
        self._extractor = Extractor(weights, [self.probe.layer], self.probe.site, None, say)

    @takes(ScoreOptions)
    def score(self, data: Any, **options: Any) -> Scored:
        """Score a text, a list of texts, or a file or table of any kind that `ingest.run` reads."""
        asked = ScoreOptions.of(options)
        if isinstance(data, str) and not _is_file(data) and _FILE_NAME.fullmatch(data):
            raise NotFoundError(f"There is no file {data}. Check the path.")
        is_text = isinstance(data, str) and not _is_file(data)
        is_list = (
            isinstance(data, list | tuple) and bool(data) and all(isinstance(item, str) for item in data)
        )
        is_text_file = not is_text and isinstance(data, str | os.PathLike) and Path(data).suffix == ".txt"
        if (is_text or is_list or is_text_file) and (
            asked.text or asked.steps or (asked.encoding and not is_text_file)
        ):
            raise InputError(
                "--text, --steps and --encoding describe a file or table, and this is plain text. Leave them out."
            )
        if is_text or is_text_file:
            return self.score_text(
                data if is_text else _read_text(Path(data).expanduser(), asked.encoding), asked.read
            )
        if is_list:
            return self._score(self._from_texts(list(data)), asked.read)
        template = self.probe.prompt["template"]
        reading = ReadOptions(text=asked.text, steps=asked.steps, encoding=asked.encoding)
        return self._score(
            readers.read(data, reading.model_copy(update={"template": template}), labels_required=False),
            asked.read,
        )

    def score_text(self, text: str, read: str | None = None) -> Scored:
        """Score a text, never taken for a file's name. For a probe of one-line statements, each line is one."""
        by_line = self.probe.prompt["kind"] == "statements" and not self.probe.training["has_line_breaks"]
        texts = [line for line in text.splitlines() if line.strip()] if by_line else []
        return self._score(self._from_texts(texts or [text]), ScoreOptions.of({"read": read}).read)

    def _from_texts(self, texts: list[str]) -> Source:
        prompt = self.probe.prompt
        if fields := [name for name in templates.field_names(prompt["template"] or "") if name != "text"]:
            raise InputError(
                f"The probe's template has the field {{{fields[0]}}}. Give a file or table with it."
            )
        chains = [_chain(str(number), text, prompt) for number, text in enumerate(texts, start=1)]
        has_question = prompt["kind"] in ("steps", "chats") and not prompt["preamble"]
        notes = ["The first line is taken for the question, and is not scored."] * has_question
        return Source(None, prompt["kind"], chains, warnings=notes)

    def _score(self, source: Source, read: str | None) -> Scored:
        probe, trained, notes = self.probe, PromptSettings(**self.probe.prompt), list(source.warnings)
        settings = replace(trained, read=read or trained.read, kind=source.kind)
        if (auc := probe.metrics["auc"])["value"] <= 0.5 or (auc["ci_low"] or 1) <= 0.5:
            notes.append(
                f"The probe is not above chance out of fold (AUC {auc['value']:.3f}), so flags mean little."
            )
        if any(
            warning.startswith(("The template differs", "The read rule differs"))
            for warning in probe.warnings
        ):
            first = probe.training["datasets"][0]["dataset"]
            notes.append(
                f"The probe's datasets were read in different ways. This text is read as {first} was."
            )
        if source.kind == "chats" and not trained.chat:
            settings = replace(settings, chat=True, template=None)
            notes.append("The probe was fitted on plain text, and these chats go through the chat template.")
        if settings.read != trained.read:
            notes.append(
                f"The probe was fitted with --read {trained.read}, so its threshold and probabilities do not "
                f"hold for --read {settings.read}."
            )
        plan = make_plan([*source.chains], settings, self._tokenizer, self._shape, "scored", probe.model)
        if bad := source.bad + plan.bad:
            raise InputError(
                "\n".join(["This cannot be scored:", *(f"  {r.origin}: {r.reason}" for r in bad[:50])])
            )
        scores = np.empty(len(plan.examples))
        for start in range(0, len(scores), _ROWS_AT_ONCE):
            rows = np.arange(start, min(start + _ROWS_AT_ONCE, len(scores)))
            states = np.empty((len(rows), 1, self._shape.width), dtype=np.float32)
            self._extractor.run(plan.items(rows, start), states)
            scores[rows] = probe.score(states[:, 0])
        if not np.isfinite(scores).all():
            raise NotFiniteError(
                "The model's states for this text are NaN or infinite. Check its weights and dtype."
            )
        notes += probe._unfamiliar(plan.examples["token"].to_pylist())
        return Scored.of(probe, plan, scores, notes)


def _is_file(text: str) -> bool:
    return "\n" not in text and os.path.isfile(os.path.expanduser(text))


def _read_text(path: Path, encoding: str | None) -> str:
    try:
        return path.read_text(encoding or "utf-8-sig")
    except (UnicodeError, LookupError) as error:
        raise InputError(f"{path} cannot be decoded ({error}). Name its encoding with --encoding.") from None


def _chain(number: str, text: str, prompt: dict[str, Any]) -> Chain:
    """Plain text in the shape of the probe's training data: a statement, a reply, or one step on each line."""
    kind, preamble, origin = prompt["kind"], prompt["preamble"], f"text {number}"
    text = text.replace("\r\n", "\n").strip("\n")
    if not text.strip():
        raise InputError(f"{origin.capitalize()} is empty. Give something to score.")
    if kind == "statements":
        return Chain(number, number, text, origin=origin)
    if preamble and text.partition("\n")[0].strip() != preamble:
        text = f"{preamble}\n{text}"
    question, _, reply = text.partition("\n")
    has_question = bool(preamble or kind in ("steps", "chats"))
    if has_question and not reply.strip():
        raise InputError(
            "This probe reads what follows a question. Put that on the first line, and the rest below it."
        )
    if kind == "chats":
        turns = [{"role": "user", "content": question}, {"role": "assistant", "content": reply}]
        return Chain(number, number, messages=turns, origin=origin)
    start = len(question) + 1 if has_question else 0
    bounds = [trimmed(text, *line.span()) for line in re.compile(r".*\S.*").finditer(text, start)]
    spans = [
        Span(*bound, step=step, position="final" if step == len(bounds) else "intermediate")
        for step, bound in enumerate(bounds, start=1)
    ]
    return Chain(number, number, text, spans, reply_start=start or None, origin=origin)


@takes(ScoreOptions)
def score(
    data: Any,
    *,
    probe: str | SavedProbe,
    store: Any = None,
    model: Any = None,
    tokenizer: Any = None,
    device: str | None = None,
    **options: Any,
) -> Scored:
    """Load a saved probe's model, and score a text, a list of texts, a file or a table. See also `Monitor`."""
    ScoreOptions.of(options)
    scored = Monitor(probe, store=store, model=model, tokenizer=tokenizer, device=device).score(
        data, **options
    )
    for message in scored.warnings:
        warnings.warn(message, FeatureStoreWarning, stacklevel=2)
    return scored
