"""Columns that any layout may have beside its own: several under one option, and a chat's system text and tools."""

from __future__ import annotations

from collections.abc import Sequence

from ingest.layouts.chains import Chain
from ingest.layouts.messages import as_messages, as_tools, usual_role
from ingest.options import ReadOptions
from ingest.readers import names
from ingest.readers.cells import RowError, as_text, is_empty
from ingest.readers.table import Column, Row, Table


def is_none(option: str | None) -> bool:
    """Whether an option that names a column says that there is none."""
    return option is not None and option.strip().lower() == "none"


def columns_named(table: Table, given: str | Sequence[str] | None, option: str) -> list[Column]:
    """The columns of an option that takes several. A comma parts them, unless a column has it in its name."""
    items = [given] if isinstance(given, str) else given or []
    return [
        table.named(name, option)
        for item in items
        for name in ([item] if {item, names.normal(item)} & set(table.columns) else names.several(item))
    ]


class ChatSettings:
    """The columns of system text and of tools. Both stay in `extra` too."""

    def __init__(self, table: Table, options: ReadOptions, used: Sequence[Column | None]) -> None:
        def find(name: str | None, tiers: names.Tiers, option: str) -> Column | None:
            column = None if is_none(name) else table.find(name, tiers, option if name else "")
            return None if name is None and column in used else column

        self.table, self.options = table, options
        self.system = find(options.system, names.SYSTEM, "--system")
        self.tools = find(options.tools, names.TOOLS, "--tools")
        self.n_systems = self.n_tools = self.n_overruled = self.n_unusable = 0

    def add_to(self, chain: Chain, row: Row) -> None:
        turns = chain.messages or []
        own = next((turn["content"] for turn in turns if usual_role(turn["role"]) == "system"), None)
        value = self.system.of(row) if self.system else None
        if isinstance(value, list) and value and all(isinstance(part, dict) for part in value):
            value = as_messages({"role": "system", "content": value}, str(self.system))[0]["content"]
        if not is_empty(value) and (isinstance(value, str) or self.options.system):
            system = as_text(value, str(self.system))
            chain.system = system if own is None else None
            self.n_systems += own is None
            self.n_overruled += own is not None and system.strip() not in own
        if self.tools is None:
            return
        try:
            tools = as_tools(self.tools.of(row), str(self.tools))
        except RowError:
            if self.options.tools:
                raise
            self.n_unusable += 1
            return
        # Some files have the tools in the system text already, in a form of their own.
        written = own or chain.system or ""
        descriptions = [tool["function"].get("description") for tool in tools]
        if not all(isinstance(text, str) and text and text in written for text in descriptions):
            chain.tools = tools
            self.n_tools += 1

    def report(self, is_chat: bool) -> None:
        notes, warnings = self.table.notes, self.table.warnings
        if self.n_systems:
            notes.append(
                f"Took the system turn, for the chat template, from {self.system}; --system none leaves it out."
            )
        if self.n_tools:
            notes.append(
                f"Took the tools, for the chat template, from {self.tools}; --tools none leaves them out."
            )
        if self.n_overruled:
            warnings.append(
                f"{self.n_overruled} chat(s) have a system turn that differs from {self.system}. The turn is "
                "used and the column is not. Remove the turn to use the column, or pass --system none."
            )
        if self.n_unusable and is_chat:
            warnings.append(
                f"In {self.n_unusable} chat(s), {self.tools} is not a list of objects with a name, so the chat "
                "template does not get it. Write the tools as JSON schemas, or pass --tools none."
            )
