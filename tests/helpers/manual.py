"""The manual's pages, and the examples on them."""

import re
import shlex
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PAGES = {
    path.relative_to(ROOT).as_posix(): path.read_text(encoding="utf-8")
    for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
}
PROGRAMS = ("featurestore", "ingest")
SHELLS = ("sh", "bash", "shell", "console")
_FENCE = re.compile(r"(<!-- not run: [^\n]+ -->\s*)?^( *)```(\w*)\n(.*?)^ *```", re.M | re.S)
_VARIABLE = re.compile(r"\w+=.*", re.S)


@dataclass(frozen=True)
class Example:
    """A fenced piece of code. `<!-- not run: REASON -->` on the line above it keeps the tests from running it."""

    page: str
    line: int
    language: str
    code: str
    is_run: bool

    def commands(self):
        """Each shell command's words. In a `console` example, commands follow a `$` and the rest is output."""
        found, pending = [], ""
        for line in self.code.splitlines() if self.language in SHELLS else ():
            if not pending and self.language == "console" and not line.startswith("$ "):
                continue
            pending += line.removeprefix("$ ").removesuffix("\\")
            if line.endswith("\\"):
                continue
            try:
                found += split(pending)
                pending = ""
            except ValueError:  # a quote that goes on to the next line
                pending += "\n"
        assert not pending, f"{self.page}:{self.line} has an unfinished command"
        return found


def split(line):
    """The words of each command in a line, without leading variables. `> FILE` stays as two words."""
    line = re.sub(r"\$'([^']*)'", lambda found: shlex.quote(found[1].replace("\\n", "\n")), line)
    lexer = shlex.shlex(line, posix=True, punctuation_chars="|&;>")
    lexer.whitespace_split = True
    commands = [[]]
    for word in lexer:
        if word in ("|", "||", "&", "&&", ";"):
            commands.append([])
        elif commands[-1] or not _VARIABLE.fullmatch(word):
            commands[-1].append(word)
    return [words for words in commands if words]


def examples(page):
    text = PAGES[page]
    return [
        Example(
            page,
            text.count("\n", 0, found.start(4)),
            found[3],
            re.sub(f"^{found[2]}", "", found[4], flags=re.M),
            not found[1],
        )
        for found in _FENCE.finditer(text)
    ]


def prose(page):
    return _FENCE.sub("", PAGES[page])


def inline_code(page):
    return [" ".join(span.split()) for span in re.findall(r"`([^`]+)`", prose(page))]
