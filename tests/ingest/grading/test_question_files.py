"""Files of questions as people save them."""

import pytest

from ingest.layouts.questions import read_questions
from ingest.options import GenerateOptions


def references(data):
    return [list(chain.references) for chain in read_questions(data, GenerateOptions(), True).chains]


def test_a_spreadsheets_file(tmp_path):
    lines = [
        "Quiz",
        "",
        "Question;Answer",
        "Où?;Zürich",
        "Who?;#N/A",
        "When?;NaN",
        "Which?;['a', 'b']",
        "What?;",
    ]
    (tmp_path / "quiz.csv").write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    assert references(tmp_path / "quiz.csv") == [["Zürich"], [], [], ["a", "b"], []]


@pytest.mark.parametrize(
    ("answer", "wanted"),
    [
        (1918.0, ["1918"]),
        (0, ["0"]),
        ({"value": "USA", "aliases": ["USA", "America"]}, ["USA", "America"]),
        ({"text": ["Paris"], "answer_start": [4]}, ["Paris"]),
    ],
)
def test_the_references_in_a_cell(answer, wanted):
    assert references([{"question": "Well?", "answer": answer}]) == [wanted]
