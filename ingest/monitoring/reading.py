"""How a saved probe reads new text: as it was trained, with a warning for each way in which it does not."""

from __future__ import annotations

import datetime
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from featurestore.errors import InputError, WarningCode
from featurestore.probes import SavedProbe
from ingest.layouts.messages import usual_role
from ingest.layouts.responses import POSITIONS
from ingest.models.shapes import Shape
from ingest.options import MonitorOptions
from ingest.prompts.chats.template import ChatTemplate
from ingest.prompts.plan import template_for
from ingest.prompts.settings import PromptSettings
from ingest.readers import templates


@dataclass(frozen=True)
class Reading:
    probe: SavedProbe
    tokenizer: Any
    shape: Shape
    end_tokens: frozenset[int]
    asked: MonitorOptions

    @cached_property
    def trained(self) -> PromptSettings:
        return PromptSettings(**self.probe.prompt)

    @property
    def rule(self) -> str:
        return self.asked.read or self.trained.read

    @property
    def has_question(self) -> bool:
        """Whether its texts open with a line that is not judged."""
        trained = self.trained
        is_reply = trained.kind == "completions" and trained.chat
        return bool(trained.preamble) or trained.kind in ("steps", "chats", "responses") or is_reply

    @property
    def text_is_chat(self) -> bool:
        """Whether plain text is taken for the turns of a conversation."""
        trained = self.trained
        return trained.kind == "chats" or bool(self.asked.roles and trained.chat and not trained.template)

    @property
    def _trained_roles(self) -> list[str]:
        is_user_turn = self.trained.chat and not self.has_question
        return self.trained.roles or ["user" if is_user_turn else "assistant"]

    @property
    def roles(self) -> list[str]:
        return self.asked.roles or self._trained_roles

    def reads(self, role: str) -> bool:
        """Whether any token of such a turn can be read."""
        choice = self.probe.token_choice
        if role not in _usual(self.roles):
            return False
        if choice.why_not(live=True) or {"token", "token_index"} & set(choice.columns):
            return True
        return any(choice.keeps({"role": role, "reasoning": kind}) for kind in (False, role == "assistant"))

    @property
    def positions(self) -> Sequence[str]:
        """Those of a response that the probe's training slice names, or else all."""
        everywhere = (*POSITIONS, "response_middle")
        terms = (self.probe.training["query"]["train"] or "").split(",")
        named = {term.rpartition(":")[2].strip() for term in terms}
        if not named <= set(everywhere):
            return everywhere
        return sorted(named | {"response_middle"} if self.asked.read == "every" else named)

    def around_text(self) -> tuple[str, str]:
        """What the probe's template puts before and after a plain text."""
        template = self.trained.template or "{text}"
        if fields := [name for name in templates.field_names(template) if name != "text"]:
            raise InputError(
                f"The probe's template has the field {{{fields[0]}}}. Give a file or table with it."
            )
        filled, at = templates.fill(template, "", None)
        return filled[:at], filled[at:]

    def settings(self, kind: str, has_messages: bool) -> PromptSettings:
        trained = self.trained
        settings = replace(trained, read=self.rule, kind=kind)
        if trained.kind == "responses" and self.rule not in ("span", "every"):
            raise InputError(
                "A probe of responses reads where it was trained, or with --read every. Leave --read out."
            )
        has_turns = has_messages or (trained.chat and kind == "completions")
        if self.asked.roles and (trained.kind == "responses" or not has_turns):
            raise InputError(
                "--roles chooses among the turns of a conversation, and this text is not read as one. Leave it out."
            )
        if has_messages:
            settings = replace(settings, chat=True, template=None)
        if has_turns and (self.asked.roles or self.roles != ["assistant"]):
            settings = replace(settings, roles=self.roles)
        if trained.chat and trained.date is None:  # a template that prints the date was told the real one
            settings = replace(settings, date=datetime.date.today().isoformat())
        return settings

    def template(self, settings: PromptSettings) -> ChatTemplate:
        return template_for(self.tokenizer, settings, self.probe.model)

    def warnings(self, has_messages: bool) -> list[str]:
        probe, trained, notes = self.probe, self.trained, []
        own = probe.metrics[probe.metric]
        if min(own["value"], own["value"] if own["ci_low"] is None else own["ci_low"]) <= own.get(
            "chance", 0.5
        ):
            title, what = ("AUC", "flags") if probe.task == "binary" else (probe.metric, "predictions")
            notes.append(
                f"The probe is not above chance out of fold ({title} {own['value']:.3f}), so {what} mean little."
            )
        if {WarningCode.TEMPLATE_DIFFERS, WarningCode.READ_RULE_DIFFERS} & set(probe.warning_codes):
            first = probe.training["datasets"][0]["dataset"]
            notes.append(
                f"The probe's datasets were read in different ways. This text is read as {first} was."
            )
        if has_messages and not trained.chat:
            notes.append("The probe was fitted on plain text, and these chats go through the chat template.")
        elif has_messages and trained.template:
            notes.append("The probe was fitted with a --template, which is not put around messages.")
        roles = [",".join(sorted(_usual(own))) for own in (self._trained_roles, self.roles)]
        changes = [("read", trained.read, self.rule), ("roles", roles[0], roles[1])]
        return notes + [
            f"The probe was fitted with --{name} {was}, so its threshold and probabilities do not hold for "
            f"--{name} {now}."
            for name, was, now in changes
            if was != now
        ]

    def length_warnings(self, lengths: Sequence[int]) -> list[str]:
        """`lengths` count each chain's read points."""
        longest = max((part["longest"] for part in self.probe.by_length), default=None)
        if longest is None or self.probe.per != "chain" or max(lengths) <= longest:
            return []
        return [
            f"The threshold was set on chains of at most {longest} read points, so its false-positive rate may not "
            "hold for the longer ones here."
        ]


def _usual(roles: Sequence[str]) -> set[str]:
    return {usual_role(role.strip().lower()) for role in roles}
