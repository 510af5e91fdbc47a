"""The `math` grader. It finds where a text states its result, and leaves reading and comparing it to `math-verify`."""

import re
from dataclasses import replace

from ingest.grading import free_text, words
from ingest.grading.answers import SENTENCE_END, marked_statements, opens_working
from ingest.grading.attempt import Attempt, any_right
from ingest.grading.equality import are_equal

_SCALES = {"hundred": 2, "thousand": 3, "million": 6, "billion": 9, "trillion": 12}
_UNIT = r"(?:°\s?[CF]?|(?:[kcm]?m|ft|in)\^?\{?[23²³]\}?|(?<= )[mgshlL](?:/[a-z]+)?)(?![\w^])(?! ?[-+*/=])"
# From what people and models write to LaTeX, in this order.
_SPELLINGS = [
    (
        r"\\boxed\{\}|<<[^<>]*>>|\*\*(?!(?<=\d\*\*)\d)|`|(?im:^\W*step \d+\W)",
        "",
    ),  # calculator notes, Markdown, headings
    (
        r"\\?[$€£¥₹](?=-?[\d.,]*\d(?![^$\n]*[^\s(*-]\$(?!\d))|-?[\d.,]*\d,? [a-z]{2})|\\\$|[€£¥₹]",
        "",
    ),  # currency
    (r"(?<=\d)(?:,\\!|\{,\}|\\,|[\u00a0\u2009\u202f])(?=\d{3}(?!\d))", ","),
    (r"(?<![\d.,(\[{])\d{1,3}(?:,\d{3})+(?![\d,]\d|\d)", lambda number: number[0].replace(",", "")),
    (r"(?<=\d)[eE]\+?(-?)0*(\d+)\b", r"\\times10^{\1\2}"),
    (
        r"\\(?:text|mathrm|mbox)\{[^{}]*\}\^\{?[23]\}?|(?i:confidence\W+[\d.]+%?)|\(If [^()]*\)",
        " ",
    ),  # square units, asides
    (r"\\(?:text|mathrm|mbox|textbf)\{([^{}]*)\}", r" \1 "),
    (r"(?<!\d )\b(?:minus|negative) (?=\d)", "-"),
    (r"(?<=\d\d)[kK]\b(?! ?[-+*/=^])", " thousand"),
    (rf"(?<=\d) *({'|'.join(_SCALES)})\b", lambda scale: rf"\times10^{{{_SCALES[scale[1]]}}}"),
    (rf"(?<=\d) ?{_UNIT}|\^\{{?\\circ\}}?", ""),
    (r"(?<=\d) ?(?:\\?%|percent\b|per cent\b)", r"\\%"),
    (r"(?<![\d.])(\d+) (\d+)/(\d+)", r"\1\\frac{\2}{\3}"),
    (r"(?<![\\a-z])sqrt\(([^()]*)\)|√\(?(\w+)\)?", r"\\sqrt{\1\2}"),
    (r"(?<![\\a-z])pi\b|π", r"\\pi "),
    (r"(?<=\d)\^(\d\d+)", r"^{\1}"),
    (r"(?<=\d) [x×] (?=\d)", r" \\times "),
]
_SYMBOLS = str.maketrans({"−": "-", "–": "-", "⁄": "/", "²": "^2", "³": "^3", "½": r"\frac{1}{2}", "≈": "="})
_DELIMITER = r"\$+|(?<!\\)\\[()\[\]]"
# A word parts two expressions. A command, a function and a product of letters, as in 2xy + 1, are not words.
_WORD = re.compile(
    r"\\(?:begin|end)\{\w+\}|\\[A-Za-z]+|\b(?:sin|cos|tan|log|ln|exp)\b|(?<![A-Za-z])[a-cx-z]{2}(?=\^| ?[-+=] ?\w\b)"
    rf"|(?P<word>[-/]?(?:[A-Z]&)?[^\W\d_]{{2,}}(?:['’/-][^\W\d_]+)*"
    rf"|\b[aAI](?= [^\W\d_]{{2}})|{_DELIMITER}|[;\n]|:(?!\d))"
)
_CHECK = re.compile(r"\b(?:check|verif)", re.IGNORECASE)
_SECOND_THOUGHT = re.compile(r"\b(?:wait|actually|recheck|mistake|correction)\b", re.IGNORECASE)
_DENIAL = re.compile(r"(?:\bnot|n['’]t|instead of|rather than)\W*$", re.IGNORECASE)


def is_math(reference: str) -> bool:
    """Whether a reference is a number or a formula, perhaps with its unit."""
    if re.fullmatch(r"\d{1,4}([-/.])\d{1,2}\1\d{1,4}", reference.strip()):  # a date
        return False
    text = _as_latex(reference)
    prose = [word["word"] for word in _WORD.finditer(text) if word["word"] and word["word"][-1].isalpha()]
    if prose:
        return len(prose) <= 2 and bool(re.match(r"[-\d.\\]+[^A-Za-z]*\s", text))
    return bool(re.search(r"[\d\\^=+]", text)) and not re.fullmatch(r"[A-Z]\w*|[A-Z]\+*", text)


def grade(attempt: Attempt) -> bool | None:
    """Right if the result that the answer states equals a reference."""
    in_words = [text for text in attempt.references if not _expressions(text)]
    verdicts = [_against(text, attempt) for text in attempt.references if text not in in_words]
    if in_words:
        verdicts.append(free_text.grade(replace(attempt, references=in_words)))
    return any_right(verdicts)


def stated_result(answer: str, question: str) -> str | None:
    """What an answer marks as its result, or else ends on, without values that only repeat the question."""
    if not (stated := _marked_results(answer)):
        stated = next(filter(None, map(_results, reversed(SENTENCE_END.split(answer)))), [])
    given = _expressions(question) if len(stated) > 1 else []
    return ", ".join(dict.fromkeys([item for item in stated if item not in given] or stated)) or None


def _marked_results(answer: str) -> list[str]:
    """The values that an answer marks as its result. A mark that only introduces the solution has none."""
    marked = next(filter(None, (_results(item.text) for item in marked_statements(answer))), [])
    if (
        marked
        and _is_calculation_after(answer)
        and not _CHECK.search(next(marked_statements(answer)).rest or "")
    ):
        return []
    return marked


def _against(reference: str, attempt: Attempt) -> bool | None:
    wanted = _results(SENTENCE_END.split(reference.strip())[-1]) or _expressions(reference)
    if len(wanted) > 1 and "\n" in reference.strip():  # a worked solution that marks no result
        return None
    target = ", ".join(wanted)
    if not (marked := _marked_results(attempt.answer)):
        return _by_last_result(target, attempt)
    verdict, rest = (
        _verdict(target, marked, attempt.question),
        next(marked_statements(attempt.answer)).rest or "",
    )

    is_in_doubt = _is_calculation_after(attempt.answer) or _SECOND_THOUGHT.search(rest)
    return None if is_in_doubt and _by_last_result(target, attempt) != verdict else verdict


def _by_last_result(target: str, attempt: Attempt) -> bool | None:
    sentences = [text for text in SENTENCE_END.split(attempt.answer) if _expressions(text)]
    if not sentences:
        return None
    last = _results(sentences[-1])
    verdict = _verdict(target, last, attempt.question)
    # With no mark, the last sentence may be an aside: the answer came first, or just before it.
    others = [sentences[0]] if "=" not in sentences[0] and len(sentences) > 1 else []
    if set(last) <= set(_expressions(attempt.question)):
        others += sentences[-2:-1]
    given = _expressions(attempt.question)
    asides = (item for text in others for item in _results(text) if item not in given)
    return None if verdict is False and any(equal(target, item) for item in asides) else verdict


def _is_calculation_after(answer: str) -> bool:
    """Whether the last mark only introduces a solution, as in "Answer: She has 3 pens. 3 + 4 = 7"."""
    last = next(marked_statements(answer))
    is_sentence = len(re.findall(r"[^\W\d_]{2,}", last.text)) > 2 and "\\" not in last.text
    return (is_sentence or opens_working(last)) and bool(re.search(r"\d", last.rest or ""))


def _verdict(target: str, stated: list[str], question: str) -> bool | None:
    """Of several values in a statement, those that repeat the question are not its result."""
    verdicts = {item: equal(target, item) for item in stated}
    if len(verdicts) > 1 and "," in target:
        return equal(target, ", ".join(verdicts))
    if len(stated) == 2 and not any(verdicts.values()) and are_equal(target, "({})/({})".format(*stated)):
        return None  # as in "1 in 4"
    if all(verdicts.values()) or not any(verdicts.values()):
        return any_right(verdicts.values())
    # If the question has all of them, none stands out as the result.
    new = verdicts.keys() - _expressions(question)
    return True if new and all(verdicts[item] for item in new) else None


def equal(target: str, stated: str) -> bool | None:
    """Of two results. None if that cannot be told."""
    if len(set(re.findall(r"\d_\{?(\d+)", f"{target} {stated}"))) > 1:  # numerals in two bases
        return None
    verdict = are_equal(target, stated)
    if verdict is False and ("matrix" in target) != ("matrix" in stated) and "," in target + stated:
        return None  # a vector may be written as a tuple
    if verdict is not False:
        return verdict
    if r"\%" in target + stated and are_equal(target.replace(r"\%", ""), stated.replace(r"\%", "")):
        return True
    # "5 million" may answer a question that asks how many millions, and 3,5 may be 3.5.
    plain = [re.sub(r"\\times10\^\{(?:3|6|9|12)\}$", "", text) for text in (target, stated)]
    plain = [re.sub(r"^(-?\d+),(\d+)$", r"\1.\2", text) for text in plain]
    is_unclear = plain != [target, stated] and are_equal(*plain)
    return None if is_unclear else False


def _results(statement: str) -> list[str]:
    """The values that a statement ends on. Of a calculation that is only what follows its last equals sign."""
    text = _as_latex(statement)
    conclusion = re.split(r", (?:so|and so|thus|therefore|hence)\b", text)[-1]
    text = conclusion if _split(conclusion) else text
    before, equals, after = text.rpartition("=")
    is_assignment = re.search(r"(?<![\w\\])[A-Za-z] *\Z", before[-4:])
    if equals and not is_assignment and _split(after):
        is_equation = (
            re.search(r"(?<![A-Za-z\\])[a-z](?![A-Za-z'’]| [a-z]{2})", before) and len(_split(text)) == 1
        )
        return _split(text) if is_equation else _split(after)[:1]
    return _split(text) or _split(words.with_digits(text))


def _expressions(text: str) -> list[str]:
    return _split(_as_latex(text))


def _as_latex(text: str) -> str:
    for pattern, replacement in _SPELLINGS:
        text = re.sub(pattern, replacement, text)  # type: ignore[call-overload]
    return text.translate(_SYMBOLS).strip()


def _split(text: str) -> list[str]:
    """The runs of mathematics between a text's words, without those that it denies."""
    runs, start = [], 0
    for word in (*(match for match in _WORD.finditer(text) if match["word"]), None):
        run = (
            text[start : word.start() if word else None]
            .rstrip(" .,!?*\"'")
            .lstrip(" ,=*\"'")
            .removeprefix(". ")
        )
        if run.count("(") + run.count("[") != run.count(")") + run.count(
            "]"
        ):  # it borders on a remark in brackets
            run = run.strip("()[] .,")
        if re.search(r"\d|\\[a-z]{2}|[a-z] ?[-+^=/] ?[a-z]", run) and not _DENIAL.search(
            text, max(0, start - 16), start
        ):
            runs.append(run)
        start = word.end() if word else 0
    return runs
