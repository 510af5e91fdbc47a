"""The manual names every option and no other, its links lead somewhere, and its API reference is current."""

import re

import api_reference
import interface
import manual
import pytest

COMMANDS = interface.commands()
EVERY_FLAG = {"--help"}.union(*map(interface.flags, COMMANDS.values()))
WRITTEN = [page for page in manual.PAGES if page != api_reference.PAGE]


def flags_in(words):
    return {found[0] for word in words if (found := re.match(r"--[A-Za-z][\w-]*", word))}


def unnamed_options(command, code):
    """An option is named by its flag, or by a piece of code that starts with its Python name: `layer=cv`."""
    named = flags_in(word for piece in code for word in re.split(r"[\s\[]", piece))
    named |= {found[1] for piece in code if (found := re.match(r"(\w+)(=|$)", piece))}
    return [
        option.opts[0]
        for option in interface.options(command)
        if not named & {*option.opts, *option.secondary_opts, option.name}
    ]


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
    assert unnamed_options(COMMANDS["featurestore rm"], ["--model-name", "store.add", "--json"]) == [
        "--model",
        "--store",
    ]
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


def test_the_api_reference_is_current():
    assert manual.PAGES[api_reference.PAGE] == api_reference.text(), f"Run: {api_reference.COMMAND}"
