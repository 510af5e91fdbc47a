"""The manual names every option, and its links lead somewhere."""

import re
from pathlib import Path

import pytest

from featurestore import query
from ingest import options

ROOT = Path(__file__).parent.parent
PAGES = {path: path.read_text(encoding="utf-8") for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")]}
MODELS = [getattr(query, name) for name in dir(query) if name.endswith("Query")]


@pytest.mark.parametrize(
    "model", [*MODELS, query.StudyOptions, options.RunOptions, options.SteerOptions, options.ScoreOptions]
)
def test_every_option_is_in_the_manual(model):
    manual = "\n".join(PAGES.values())
    assert [
        name
        for name in model.model_fields
        if f"`{name}" not in manual and f"--{name.replace('_', '-')}" not in manual
    ] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_anchors_exist(page):
    for target, anchor in re.findall(
        r"\]\(([^)#:]*)#?([^):]*)\)", re.sub(r"```.*?```", "", PAGES[page], flags=re.S)
    ):
        path = (page.parent / target).resolve() if target else page
        assert path.exists(), target
        headings = re.findall(r"^#+ (.*)", PAGES.get(path, ""), re.M)
        assert not anchor or anchor in [
            re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings
        ], anchor
