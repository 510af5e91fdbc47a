"""How a saved probe reads new text: as its training rows were read, or not at all."""

import datetime
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from featurestore.errors import InputError
from featurestore.probes import SavedProbe
from ingest.layouts.chains import POSITIONS
from ingest.layouts.messages import usual_role
from ingest.models.loading import end_tokens
from ingest.models.shapes import shape_of
from ingest.options import MonitorOptions
from ingest.prompts.chats.template import Separators
from ingest.prompts.plan import template_for
from ingest.prompts.settings import PromptSettings, Unreadable
from ingest.readers import templates

STEP_KINDS = ("steps", "spans")
STOPPED = (
    "A response is read up to a stop string, as in the probe's training. The text after that is not scored."
)


def check_applicable(probe: SavedProbe) -> None:
    """Refuse a probe for which no one way of reading new text is known to be that of its training rows."""
    prompt, name = probe.prompt, f"Probe {probe.name!r}"
    if not prompt:
        raise InputError(
            f"{name} was fitted on states made elsewhere, so it is not known where to read new text. Make the "
            "states in the same way, and give them to store.probes[name].score."
        )
    if {"template_differs", "read_rule_differs"} & set(probe.warning_codes):
        raise InputError(
            f"{name} was fitted on datasets that were read in different ways, so new text could be read in either. "
            "Ingest them with one --template, --chat and --read, or ingest the new text and use `probe apply`."
        )
    is_bare = not any(map(prompt.get, ("chat", "template", "margins", "token_ids")))
    if prompt["read"] == "last" and is_bare and probe.training["token_kinds"].get("white space", 0) > 0.5:
        raise InputError(
            f"{name} was read at white space after its texts, and it does not record which. Ingest its data again "
            "with --replace, and fit it again."
        )
    is_unrecorded = prompt["kind"] == "responses" and not (probe.token_where or "positions" in probe.training)
    if is_unrecorded and "position" in (probe.training["query"]["train_where"] or "").lower():
        raise InputError(f"{name} does not record which positions its --train-where chose. Fit it again.")
    if reason := probe.token_choice.why_not():
        raise InputError(reason)


class ProbeReader:
    """The probe's own prompt settings, with any other `read` or `roles` that the caller asks for.

    Attributes:
        overridden: The training options that were replaced. A threshold and a calibration then do not hold.
        has_question: Whether a text opens with a line or turn that is not judged.
    """

    def __init__(self, probe: SavedProbe, model: Any, tokenizer: Any, options: MonitorOptions) -> None:
        self.probe, self.tokenizer, self.shape = probe, tokenizer, shape_of(model.config)
        self.end_tokens = set(end_tokens(getattr(model, "generation_config", None), model.config, tokenizer))
        trained = PromptSettings(**probe.prompt)
        self.has_question = (
            bool(trained.preamble)
            or trained.kind in ("steps", "chats", "responses")
            or (trained.kind == "completions" and trained.chat)
        )
        self.roles = _usual(
            trained.roles or ["user" if trained.chat and not self.has_question else "assistant"]
        )
        self.rule, self.overridden = options.read or trained.read, list[str]()
        self.settings = replace(
            trained,
            read=self.rule,
            drop=[*(trained.drop or ()), *(options.drop or ())],
            date=trained.date or datetime.date.today().isoformat(),  # a template was then told the real one
        )
        if self.rule != trained.read:
            if trained.kind == "responses" and self.rule not in ("span", "every"):
                raise InputError(
                    "A probe of responses reads where it was trained, or with --read every. Leave --read out."
                )
            self.overridden.append(f"--read {trained.read}")
        if options.roles and _usual(options.roles) != self.roles:
            if trained.kind == "responses" or trained.template or not trained.chat:
                raise InputError(
                    "--roles chooses among the turns of a conversation, and this text is not read as one. "
                    "Leave it out."
                )
            self.overridden.append(f"--roles {','.join(sorted(self.roles))}")
            self.roles, self.has_question = _usual(options.roles), True
            self.settings = replace(self.settings, kind="chats", roles=options.roles)
        self.kind, self.template = self.settings.kind, template_for(tokenizer, self.settings, probe.model)
        self.threshold = None if self.overridden else probe.threshold

    def reads(self, role: str) -> bool:
        """Whether any token of such a turn can be read."""
        choice = self.probe.token_choice
        depends_on_token = choice.why_not(live=True) or {"token", "token_index"} & set(choice.columns)
        parts = ({"role": role, "reasoning": reasoning} for reasoning in (False, role == "assistant"))
        return role in self.roles and bool(depends_on_token or any(map(choice.keeps, parts)))

    @cached_property
    def reads_reply(self) -> bool:
        """Whether a conversation's score depends on its last reply."""
        if self.kind == "responses":
            return list(self.positions) != ["prompt"]
        reads_the_end = self.rule == "last" or self.kind in STEP_KINDS
        return self.kind != "statements" and (reads_the_end or self.reads("assistant"))

    @cached_property
    def reply_marker(self) -> str:
        """What the chat template writes before a reply, if that can be told."""
        try:
            return Separators(self.template, self.tokenizer).to_reply.strip()
        except Unreadable:
            return ""

    @cached_property
    def positions(self) -> Sequence[str]:
        """Those of a response that the probe was trained on. Without a record, those that its slice names, or all."""
        terms = (self.probe.training["query"]["train"] or "").split(",")
        named = set(self.probe.training.get("positions") or (t.rpartition(":")[2].strip() for t in terms))
        if self.overridden:
            named.add("response_middle")
        return sorted(named) if named <= set(POSITIONS) else POSITIONS

    def check_reads_lines(self) -> None:
        """For text without spans, whose lines or turns must stand for them."""
        if self.probe.training.get("reads_inside_lines") and self.rule == self.probe.prompt["read"]:
            raise Unreadable(
                "the probe was fitted on spans inside lines, and this text marks none. Give a file with spans, or "
                "pass --read step-end for scores without flags"
            )

    def around_text(self) -> tuple[str, str]:
        """What the probe's template puts before and after a plain text. One that needs a column is refused."""
        template = self.settings.template or "{text}"
        if fields := [name for name in templates.field_names(template) if name != "text"]:
            raise InputError(
                f"The probe's template has the field {{{fields[0]}}}. Give a file or table with that column."
            )
        filled, at = templates.fill(template, "", None)
        return filled[:at], filled[at:]

    def warnings(self, n_points: int = 0) -> list[str]:
        """What limits the meaning of scores, where the longest chain has `n_points` read points."""
        probe = self.probe
        coded = zip(probe.warnings, probe.warning_codes, strict=False)
        notes = [message for message, code in coded if code == "not_above_chance"]
        if self.overridden:
            return [
                *notes,
                f"The probe was fitted with {' and '.join(self.overridden)}, so these scores have no threshold, "
                "flags or probabilities. For those, fit a probe on text that is read in this way.",
            ]
        longest = max((band["longest"] for band in probe.by_length), default=n_points)
        if probe.per == "chain" and n_points > longest:
            notes.append(
                f"The threshold was set on chains of at most {longest} read points, so its false-positive rate is "
                "not known for the longer ones here."
            )
        return [*(caution.message for caution in probe.threshold_cautions()), *notes]


def _usual(roles: Sequence[str]) -> set[str]:
    return {usual_role(role.strip().lower()) for role in roles}
