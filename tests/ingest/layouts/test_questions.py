"""Files of questions in the shapes that public benchmarks have."""

import pytest

from featurestore import InputError
from ingest.grading.graders import choose_grader
from ingest.layouts.questions import read_questions
from ingest.options import GenerateOptions


def read(data, **options):
    return read_questions(data, GenerateOptions(**options), True).chains


def references(data, **options):
    return [list(chain.references) for chain in read(data, **options)]


def asked(*answers, column="answer"):
    return [{"question": f"Question {at}?", column: answer} for at, answer in enumerate(answers)]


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
        ([8, 9], ["8", "9"]),
        ("[2, 5]", ["[2, 5]"]),
        ({"value": "USA", "aliases": ["USA", "America"]}, ["USA", "America"]),
        ({"text": ["Paris"], "answer_start": [4]}, ["Paris"]),
    ],
)
def test_the_references_in_a_cell(answer, wanted):
    assert references(asked(answer)) == [wanted]


def test_references_with_a_separator():
    assert references(asked("Red; Dark red", "Tin", column="correct_answers")) == [
        ["Red", "Dark red"],
        ["Tin"],
    ]
    aliases = asked("Burma/Myanmar", "Ceylon/Sri Lanka", "Siam/Thailand/24/7")
    assert references(aliases)[2] == ["Siam", "Thailand", "24/7"]
    assert references(aliases, answer_separator="none")[0] == ["Burma/Myanmar"]
    whole = ["AC/DC", "km/h", "3/4", "1/2/1990", "Veni; vidi"]
    assert references(asked(*whole)) == [[text] for text in whole]


LISTED = "Which is a gas?\nA. Oak\nB. Neon\nC. Tin"
CHOICES = ["Oak", "Neon", "Tin"]


@pytest.mark.parametrize(
    ("row", "text"),
    [
        ({"choices": CHOICES, "answer": "B"}, LISTED),
        ({"choices": CHOICES, "answer": "Neon"}, LISTED),
        ({"A": "Oak", "B": "Neon", "C": "Tin", "answer": "B"}, LISTED),
        ({"options": ["A)Oak", "B)Neon", "C)Tin"], "correct": "B", "rationale": "Neon is."}, LISTED),
        ({"choices": {"text": CHOICES, "label": ["A", "B", "C"]}, "answerKey": "B"}, LISTED),
        ({"question": LISTED, "answer": "B"}, LISTED),
        ({"question": LISTED, "choices": CHOICES[::-1], "answer": "Neon"}, LISTED),
        ({"question": "Which is a gas?\n- Oak\n- Neon\n- Tin", "choices": CHOICES, "answer": "B"}, LISTED),
        ({"question": "A gas: (a) Oak, (b) Neon or (c) Tin?", "answer": "(b)"}, None),
        ({"question": f"{LISTED}\nA:", "answer": "Neon"}, None),
    ],
)
def test_choices_are_shown_once(row, text):
    row = {"question": "Which is a gas?", **row}
    (chain,) = read([row])
    assert (chain.text, chain.choices, chain.references) == (text or row["question"], CHOICES, ["B"])
    assert choose_grader("auto", [chain]).name == "choice"


def test_the_right_choice_is_not_always_first():
    rows = [
        {"question": f"Gas {at}?", "correct_answer": "Neon", "distractor1": "Oak", "distractor2": "Tin"}
        for at in range(20)
    ]
    chains = read(rows)
    assert all(f"{chain.references[0]}. Neon" in chain.text for chain in chains)
    assert {chain.references[0] for chain in chains} == set("ABC")


@pytest.mark.parametrize(
    ("row", "text"),
    [
        ({"context": "Ada is 9."}, "Ada is 9.\n\nHow old?"),
        ({"Body": "Ada is 9.", "solution": "She is 9."}, "Ada is 9.\n\nHow old?"),
        ({"passages": ["Ada is 9.", "Bo is 4."]}, "Ada is 9.\nBo is 4.\n\nHow old?"),
        ({"question": "Ada is 9. How old?", "passage": "Ada is 9."}, "Ada is 9. How old?"),
        ({"support": "She is 9.", "explanation": "She is 9."}, "How old?"),
    ],
)
def test_a_passage_is_shown_and_a_solution_is_not(row, text):
    assert read([{"question": "How old?", "answer": 9, **row}])[0].text == text


def test_what_may_be_a_passage_or_the_solution_is_refused():
    rows = [{"question": "How old?", "evidence": "Ada is 9.", "answer": 9}]
    with pytest.raises(InputError, match="--context evidence, or --context none"):
        read(rows)
    assert [read(rows, context=name)[0].text for name in ("evidence", "none")] == [
        "Ada is 9.\n\nHow old?",
        "How old?",
    ]
    with pytest.raises(InputError, match="by which it is graded"):
        read(rows, template="{text} It is {answer}.")
    with pytest.raises(InputError, match="passage"):
        read(rows, template="Q: {question}", context="evidence")


@pytest.mark.parametrize(
    ("answers", "grader"),
    [
        ([18, "3.5", "1,200"], "math"),
        (["6*7 = 42\n#### 42", "It is $\\boxed{x+1}$."], "math"),
        ([r"\frac{1}{2}", "(1, 4)", r"\text{even}", "5 km"], "math"),
        (["Paris", "1066", "Apollo 11", "C++", "R2D2"], "text"),
        (["yes", "No"], "choice"),
        ([True, False], "choice"),
    ],
)
def test_the_grader_that_suits_a_file(answers, grader):
    assert choose_grader("auto", read(asked(*answers))).name == grader


def test_letters_without_choices_are_refused():
    with pytest.raises(InputError, match="--choices"):
        choose_grader("auto", read(asked("A", "C", "B")))


@pytest.mark.parametrize(
    ("row", "shown", "wanted"),
    [
        (
            {"problem": "6 / 2?", "options": "a ) 2 , b ) 3 , c ) none", "correct": "b"},
            "B. 3\nC. none",
            ["B"],
        ),
        (
            {
                "question": {
                    "stem": "Bees?",
                    "choices": [{"text": "ink", "label": "A"}, {"text": "wax", "label": "B"}],
                }
            }
            | {"answerKey": "B"},
            "Bees?\nA. ink\nB. wax",
            ["B"],
        ),
        ({"theory": "Bob is big.", "question": "Bob is red.", "answer": False}, "Bob is big.\n", ["False"]),
        ({"question": "How many?", "answer": None, "answer_number": 9}, "How many?", ["9"]),
        ({"question": "Job?", "possible_answers": '["poet", "bard"]'}, "Job?", ["poet", "bard"]),
    ],
)
def test_further_shapes_need_no_options(row, shown, wanted):
    (chain,) = read([row])
    assert (shown in chain.text, chain.references) == (True, wanted)


def test_a_table_beside_the_question_is_not_passed_over():
    with pytest.raises(InputError, match="--context table"):
        read([{"question": "How many?", "table": "Tom | 3", "answer": "3"}])


def test_years_and_yes_or_no_labels_are_not_mathematics():
    assert choose_grader("auto", read(asked("1945", "1066"))).name == "text"
    assert references([{"question": "is ice cold", "label": 1}], answer="label") == [["yes"]]
