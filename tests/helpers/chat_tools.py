"""Real chat templates, from the files of the `trl` package, and a plan of rows in any layout."""

import json
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from tiny_models import make_tokenizer

from ingest.layouts.registry import read
from ingest.models.shapes import Shape
from ingest.options import RunOptions
from ingest.prompts.plan import make_plan
from ingest.prompts.settings import TurnFields, prompt_settings

TEMPLATES = ["qwen2_5", "qwen3", "llama3", "llama3_1", "llama3_2", "gemma", "gemma3", "gptoss"]
ADD = {
    "type": "function",
    "function": {
        "name": "add",
        "description": "Adds numbers",
        "parameters": {"type": "object", "properties": {"a": {"type": "number", "description": "One"}}},
    },
}


def template_source(name):
    return (Path(find_spec("trl").origin).parent / "chat_templates" / f"{name}.jinja").read_text("utf-8")


@cache
def tokenizer_with(name):
    """The tiny tokenizer, with a real template or, for None, its own."""
    return make_tokenizer(chat_template=template_source(name)) if name else make_tokenizer()


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


def call(arguments, name="add"):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


class Planned:
    """What an ingest of these rows would read."""

    def __init__(self, rows, template=None, *, prompt_template=None, **options):
        asked, tokenizer = RunOptions.of({**options, "template": prompt_template}), tokenizer_with(template)
        source = read(rows, asked)
        settings, shape = prompt_settings(source, asked), Shape(1, 1, 10**6, len(tokenizer))
        plan = make_plan(
            source.chains, settings, tokenizer, shape, "d", "m", TurnFields.beside(source.chains)
        )
        self.bad = [row.reason for row in source.bad + plan.bad]
        self.warnings = " ".join(source.warnings + plan.warnings)
        self.prompts = plan.chains["prompt"].to_pylist()
        self.rows = plan.examples.to_pylist()
        for row, chain in zip(self.rows, plan.chain_of, strict=True):
            row.update(
                json.loads(row["extra"]), text=self.prompts[chain][row["char_start"] : row["char_end"]]
            )
            row["seen"] = tokenizer.decode(plan.ids[chain][: row["token_index"] + 1])

    def column(self, *names, **where):
        assert self.bad == []
        rows = [row for row in self.rows if all(row[key] == value for key, value in where.items())]
        return [row[names[0]] if len(names) == 1 else tuple(row[name] for name in names) for row in rows]

    def tokens(self, **where):
        return "".join(self.column("token", **where))
