"""The manual names no option that does not exist, its links lead somewhere, and its reference is current."""

import re

import manual
import pytest

from tools import interface, reference

COMMANDS = interface.commands()
EVERY_FLAG = {"--help"}.union(*map(interface.flags, COMMANDS.values()))


def flags_in(words):
    return {found[0] for word in words if (found := re.match(r"--[A-Za-z][\w-]*", word))}


def unknown_words(words):
    """What is wrong in a command, which prose may give without its first words, or as flags alone."""
    if words[0].startswith("--"):
        return flags_in(words) - EVERY_FLAG
    meant = [
        (path, words[len(tail) :])
        for path in COMMANDS
        for start in range(len(path.split()))
        if words[: len(tail := path.split()[start:])] == tail
    ]
    shortest = min((len(rest) for _, rest in meant), default=0)
    faults = [
        {rest[0]}
        if interface.is_group(COMMANDS[path]) and rest and rest[0][0].islower()
        else flags_in(rest) - interface.flags(COMMANDS[path]) - {"--help"}
        for path, rest in meant
        if len(rest) == shortest
    ]
    return min(faults, key=len, default=set())


@pytest.mark.parametrize("page", manual.PAGES)
def test_every_command_and_flag_in_the_manual_exists(page):
    commands = [piece.split() for piece in manual.inline_code(page) if piece]
    for words in (words for example in manual.examples(page) for words in example.commands()):
        starts = [place for place, word in enumerate(words) if word in manual.PROGRAMS]
        commands += [words[starts[0] :]] if starts else []  # also after `docker compose run` or `srun`
    assert {" ".join(words): unknown for words in commands if (unknown := unknown_words(words))} == {}


def test_a_near_miss_does_not_count():
    for wrong, unknown in {
        "featurestore auc --lay=3": "--lay",
        "featurestore ls --layer 3": "--layer",
        "featurestore probe fits": "fits",
        "apply NAME --train SLICE": "--train",
        "--skip": "--skip",
    }.items():
        assert unknown_words(wrong.split()) == {unknown}


@pytest.mark.parametrize("page", manual.PAGES)
def test_links_and_anchors_exist(page):
    for target, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", manual.prose(page)):
        path = ((manual.ROOT / page).parent / target).resolve() if target else manual.ROOT / page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", manual.prose(path.relative_to(manual.ROOT).as_posix()), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


@pytest.mark.parametrize("page", reference.PAGES)
def test_the_reference_is_current(page):
    assert manual.PAGES[page] == reference.PAGES[page](), "Run: make docs"


def test_every_flag_is_described():
    options = ((path, option) for path, command in COMMANDS.items() for option in interface.options(command))
    assert [
        (path, option.name) for path, option in options if (option.help or "None").startswith("None")
    ] == []


def test_every_class_that_a_public_call_returns_is_exported():
    annotations = re.findall(r"→ `([^`]*)`", manual.PAGES["docs/api.md"])
    returned = set(re.findall(r"[A-Z]\w+", " ".join(annotations)))
    exported = {path.partition(".")[2] for path in interface.public_names()}
    assert returned - exported == {"Any", "Iterator", "Path", "Self", "Table"}  # other libraries'
