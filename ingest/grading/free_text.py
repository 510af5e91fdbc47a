"""The `text` grader: whether an answer gives a reference's words. Where words cannot tell, it is undecided."""

import re
from collections.abc import Sequence
from difflib import get_close_matches

from ingest.grading import words
from ingest.grading.answers import SENTENCE_END, marked_statements
from ingest.grading.attempt import Attempt, any_right
from ingest.grading.words import terms

_ENOUGH = 0.6  # of a name's words
_SHORT, _SENTENCE = 8, 7  # words
_MONTHS = terms("january february march april may june july august september october november december")
# Each makes a name another thing's, as in West Virginia and Henry VII.
_BEFORE_NAME, _AFTER_NAME = terms("north south east west new"), terms("ii iii iv vi vii viii ix jr 2 3 4")
# Alone these name nothing, as in Mexico City and The Who.
_GENERIC = terms("city town island river lake sea state republic who what which you me we")
_STATED_NAME = re.compile(r"\b(?:is|was|are|were|by|called) (?:\w+ly |the |a )?[\"“*]*([A-Z]\w+)")
_IGNORANCE = re.compile(r"\bI (?:have no information|(?:do not|don['’]t) know)|\bcould be .*\bor\b")


def grade(attempt: Attempt) -> bool | None:
    """Right if the answer gives a reference, and wrong if it has nothing like any, or another date or number."""
    last = next(marked_statements(attempt.answer), None)
    answer = last.text if last and not (last.rest or "").strip(" .$\\)]\n") else attempt.answer
    bare = (re.sub(r"\([^()]*\)", "", text) for text in attempt.references)  # without remarks in brackets
    references = [
        text if terms(text) else whole for text, whole in zip(bare, attempt.references, strict=True)
    ]
    if any(_is_claim(text, attempt.question) for text in references):
        opening = SENTENCE_END.split(answer, maxsplit=1)[0]
        if any(terms(text) == terms(opening) for text in references):
            return True
        if len(references) > 1 or terms(references[0]) != terms(answer)[-len(terms(references[0])) :]:
            return None
    return any_right(_against(text, answer, attempt.question, references) for text in references)


def _is_claim(reference: str, question: str) -> bool:
    """A sentence in the question's own words. One word can turn it round, and many other sentences can say as much."""
    parts = reference.split()
    is_prose = len(parts) >= _SENTENCE and sum(part.islower() for part in parts) > len(parts) / 2
    return is_prose and len(set(terms(reference)) & set(terms(question))) > 1


def _against(reference: str, answer: str, question: str, references: Sequence[str]) -> bool | None:
    wanted, asked = terms(reference), set(terms(question))
    if not wanted:  # symbols, such as brackets to close
        symbols, given = ("".join(re.findall(r"[^\w\s.,:]", text)) for text in (reference, answer))
        return symbols == given or (None if symbols in given and words.split(answer) else False)
    # A denial counts where the reference has one, as does the song "Not Fair".
    affirmed = answer if words.DENIED.search(reference) else words.without_denials(answer)
    telling = [term for term in wanted if term not in asked]  # "The Amazon river" answers "Which river …?"
    said = terms(affirmed)
    if not telling and len(wanted) > 2:  # the question's own words, so that it is about their order
        said = [term for term in said if term in wanted]
        return None if len(said) < len(wanted) else said[-len(wanted) :] == wanted
    is_whole_needed = set(telling or wanted) <= set(_GENERIC) or re.search(
        r"^(\w+ (\w+ )?[A-Z]|\d+/\d+/\d+)$", reference.strip()
    )
    telling = telling or wanted
    if words.occurs(reference, affirmed) if is_whole_needed else _is_given(telling, said):
        rivals = [terms(text) for text in references]
        is_unclear = _is_extended(wanted, said, asked) or _names_a_rival(answer, question, rivals)
        return None if is_unclear or _opens_with_another(answer, asked, rivals) else True
    everything = terms(answer)
    if _has_another_number(wanted, [term for term in everything if term not in asked]):
        return False
    is_near = any(_is_near(term, everything) for term in telling) or _is_abbreviated(reference, answer)
    return None if is_near else False


def _is_given(wanted: Sequence[str], said: Sequence[str]) -> bool:
    """A name may lack a word or two, but not its last. A date or a number may lack nothing."""
    joined = {"".join(said[at : at + count]) for count in (1, 2, 3) for at in range(len(said))}
    missing = [term for term in wanted if term not in joined]
    if not missing or "".join(wanted) in joined:  # "Spider-Man" and "Spiderman"
        return True
    is_telling = any(
        term[0].isdigit() or term in (*_MONTHS, *_BEFORE_NAME, "not", wanted[-1]) for term in missing
    )
    return len(missing) <= (1 - _ENOUGH) * len(wanted) and not is_telling


def _is_extended(wanted: Sequence[str], said: Sequence[str], asked: set[str]) -> bool:
    """Whether the name occurs only as part of another, which the question does not have either."""
    places = [at for at in range(len(said)) if said[at : at + len(wanted)] == wanted]
    before, after = set(_BEFORE_NAME) - asked, set(_AFTER_NAME) - asked
    return bool(places) and all(
        (at and said[at - 1] in before) or (len(said) <= _SHORT and after & set(said[at + len(wanted) :][:1]))
        for at in places
    )


def _has_another_number(wanted: Sequence[str], said: Sequence[str]) -> bool:
    """Whether the answer has another year or month in place of the reference's."""
    for is_of_kind in (re.compile(r"\d{4}").fullmatch, _MONTHS.__contains__):
        ours, theirs = (set(filter(is_of_kind, side)) for side in (wanted, said))
        if ours - theirs and theirs - ours and any(term[0].isdigit() for term in wanted):
            return True
    return False


def _is_near(term: str, said: Sequence[str]) -> bool:
    """Whether an answer has the word, or what may be another spelling or form of it."""
    if term in said or term[0].isdigit() or len(term) < 4:
        return term in said
    return any(term in word for word in said) or bool(get_close_matches(term, said, 1, 0.8))


def _is_abbreviated(reference: str, answer: str) -> bool:
    """Whether either may be short for the other, as USA and CO2 are."""
    for short, long in ((answer, reference), (reference, answer)):
        initials = "".join(term[0] for term in terms(long)).upper()
        for letters in re.findall(r"\b[A-Z][A-Z\d]{1,5}\b", short.replace(".", "")):
            if len(initials) > 1 and (
                letters == initials or (len(short) <= _SHORT and letters[0] == initials[0])
            ):
                return True
    return False


def _opens_with_another(answer: str, asked: set[str], references: Sequence[Sequence[str]]) -> bool:
    """Whether it first answers with another name or admits ignorance, so that a reference may come up in passing."""
    first = SENTENCE_END.split(answer, maxsplit=1)[0]
    if _IGNORANCE.search(first):
        return True
    if (name := _STATED_NAME.search(first)) is None:
        return False
    clause = re.split(r", (?:an?|who|whose)\b", first[name.end() :])[0]
    said = set(terms(first[: name.end()] + clause))
    if any(term in said for wanted in references for term in wanted):
        return False
    is_answer = (first.startswith("It ") and clause != first[name.end() :]) or len(
        asked & set(terms(first[: name.start()]))
    ) > 1
    return is_answer and not asked & set(terms(name[1]))


def _names_a_rival(answer: str, question: str, references: Sequence[Sequence[str]]) -> bool:
    """Whether a short answer hedges, as in "Sydney or Canberra", or any has both sides of a question with "or"."""
    right = {term for wanted in references for term in wanted}
    sides = [set(terms(side)) for side in re.split(r"\bor\b", answer)]
    if len(sides) > 1 and len(words.split(answer)) <= _SHORT:
        return not all(side & right for side in sides)
    before, _, after = (terms(side) for side in question.partition(" or "))
    offered = {*before[-1:], *after[:1]} if after and right & {*before, *after} >= {*references[0]} else set()
    return bool((offered - right) & set(terms(words.without_denials(answer))))
