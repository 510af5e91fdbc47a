"""The `choice` grader: which of several choices an answer names, by its letter or its text."""

import re
import unicodedata
from collections.abc import Sequence
from string import ascii_uppercase

from ingest.grading import words
from ingest.grading.answers import SENTENCE_END, marked_statements
from ingest.grading.attempt import Attempt

YES_NO = {"yes": "yes", "true": "yes", "no": "no", "false": "no", "maybe": "maybe"}
_YES_NO = re.compile(
    rf"\b({'|'.join(YES_NO)})\b(?=[ *]*(?:[^\w\s*-]|\s[-–]|$|(?:and|or|it|because|since)\b))", re.I | re.M
)
_MARKUP = re.compile(r"\\(?:text\w*|math\w*|boxed)|[*{}$`]|\\[()]")
_CONCLUDING = re.compile(r"\b(?:so|thus|therefore|hence|correct|best|choose|pick|select)\b", re.IGNORECASE)
_REJECTING = re.compile(
    r"\b(?:incorrect|wrong|ruled? out|eliminate\w*)\b|\b(?:is|are)(?: not|n['’]t)\b", re.IGNORECASE
)
_MOST_LETTERS = 10  # where the choices are not known


def yes_or_no(reference: str) -> str | None:
    return YES_NO.get(reference.strip(" .").lower())


def grade(attempt: Attempt) -> bool | None:
    """Right if the final answer names the right choice, and no other."""
    if not attempt.choices and all(map(yes_or_no, attempt.references)):
        wanted, stated = set(map(yes_or_no, attempt.references)), said_yes_or_no(attempt.answer)
    else:
        wanted = {chosen(text, attempt.choices) for text in attempt.references} - {None}
        stated = chosen(attempt.answer, attempt.choices)
    return stated in wanted if stated and wanted else None


def said_yes_or_no(answer: str) -> str | None:
    for text in (*(statement.text for statement in marked_statements(answer)), answer):
        if said := {YES_NO[word.lower()] for word in _YES_NO.findall(words.without_denials(text))}:
            return said.pop() if len(said) == 1 else None
    return None


def chosen(answer: str, choices: Sequence[str]) -> str | None:
    """The letter of the one choice that an answer settles on."""
    answer = unicodedata.normalize("NFKC", answer)
    for statement in marked_statements(answer):
        if named := _named(statement.text, choices):
            return named.pop() if len(named) == 1 else None
    if len(named := _named(answer, choices, whole=True)) == 1:
        return named.pop()
    sentences = [text for text in SENTENCE_END.split(answer) if _named(text, choices)]
    upheld = [text for text in sentences if not _REJECTING.search(text)]
    if upheld and _CONCLUDING.search(upheld[-1]):
        upheld = upheld[-1:]
    named = set().union(*(_named(text, choices) for text in upheld))
    return named.pop() if len(named) == 1 else None


def _named(text: str, choices: Sequence[str], whole: bool = False) -> set[str]:
    """The letters of the choices that a text names. With `whole`, only one that it is, or opens with."""
    letters = ascii_uppercase[: len(choices) or _MOST_LETTERS]
    texts = dict(zip(letters, choices, strict=False))
    is_text = {letter for letter, choice in texts.items() if words.same(choice, text)}
    text = _MARKUP.sub("", text).strip()
    if (bare := text.strip(" .:()[]\"'").upper()) in {*letters}:
        return {bare}
    if is_text:
        return is_text
    listed = re.findall(rf"(?m)(?:^|\b(?:or|and) )[^\w\n]{{0,4}}([{letters}])(?:[.):]|$)", text)
    if len(set(listed)) == 1 and (
        opening := re.match(rf"\W*([{letters}])(?:[.):\]]|$)(.*)", text, re.MULTILINE)
    ):
        # "B. Mars" names two choices if Mars is not B.
        return {opening[1]} | {letter for letter, choice in texts.items() if words.same(choice, opening[2])}
    if whole:
        return set()
    text = words.without_denials(text)
    # A and I are words too, so before another word they are no letters. Nor is the C of "vitamin C" or of 5 °C.
    without_choices = re.sub(
        "|".join(re.escape(choice) for choice in choices if len(choice) > 1) or "$^", " ", text
    )
    letter = rf"(?<![\w'’.°-])(?![AI] (?!is\b|or\b|and\b|because\b)[^\W\d])([{letters}])(?![\w'’+#-]|\.\w)"
    by_letter = {
        *re.findall(letter, without_choices),
        *map(str.upper, re.findall(rf"\(([{letters.lower()}])\)", text)),
    }
    by_text = {letter for letter, choice in texts.items() if words.occurs(choice, text)}
    # "New Delhi" does not name "Delhi".
    return by_letter or {
        letter
        for letter in by_text
        if not any(words.occurs(texts[letter], texts[other]) for other in by_text - {letter})
    }
