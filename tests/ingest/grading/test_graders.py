"""Each verdict is what a careful reader would say. None is undecided."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from featurestore import InputError
from ingest.grading.answers import answer_of
from ingest.grading.attempt import Attempt
from ingest.grading.graders import choose_grader, final_answer

CITIES = ["Paris", "Lima", "New Delhi", "Delhi"]


def verdict_of(grade, answer, reference, choices=(), question=""):
    references = [reference] if isinstance(reference, str) else reference
    return choose_grader(grade, []).judge(
        Attempt(answer, [*map(final_answer, references)], choices, question)
    )


@pytest.mark.parametrize(
    ("grade", "answer", "reference", "verdict"),
    [
        ("contains", " It is PARIS.", "Paris", True),
        ("contains", "A Parisian café", "Paris", False),
        ("contains", "the U.S.A.", ["America", "u.s.a"], True),
        ("contains", "Apple's phone", "Apple", True),
        ("contains", "York, New", "New York", False),
        ("contains", "about 3.5", "3", False),
        ("contains", "-3", "3", False),
        ("contains", "1914-1918", "1918", True),
        ("contains", "1,000 men", "1000", True),
        ("contains", "C", "C++", False),
        ("contains", "Cafe\u0301", "café", True),
        ("contains", "首都是北京。", "北京", True),
        ("contains", "दिल्ली", "दिल", False),
        ("contains", "it is %", "%", True),
        ("contains", "In 1918.", "1918.0", True),
        ("contains", "In 1900.", "1.9E+03", True),
        ("contains", "In 1918.", "1\u00a0918", True),
        ("contains", "3.1", "3.10", False),
        ("exact", "10", "100.0", False),
        ("exact", " paris.\n", "Paris", True),
        ("exact", "It is Paris", "Paris", False),
        ("exact", "?", "!", False),
    ],
)
def test_whole_words(grade, answer, reference, verdict):
    assert verdict_of(grade, answer, reference) is verdict


@pytest.mark.parametrize(
    ("answer", "reference", "verdict"),
    [
        ("Each holds 8, so there are 56 eggs.", "7*8 = <<7*8=56>>56 eggs.\n#### 56", True),
        ("40 - 10 = 30. Half is 15, and 30 + 15 = 45. The answer is 45.", "30/2 = 15\n#### 15", False),
        ("They cost $3600.", "4*900 = 3600\n#### 3,600", True),
        ("So 5 + 7 = 12.\nA: 12", "She has 5 + 7 = 12.\nA: 12", True),
        (r"$\boxed{6}$", r"Adding, we get $2 + 4 = \boxed{6}$. That took 2 steps.", True),
        ("3 + 4 = 7, so $1,200.50.", "1200.5", True),
        ("The answer is 12. That took 3 steps", "12", True),
        ("The answer is 3 + 4 = 7", "7", True),
        ("Answer: She has 3 pens. She buys 4, so 3 + 4 = 7.", "7", True),
        ("**Final Answer**\n\n\\[\n\\frac{1}{8}\n\\]", "0.125", True),
        ("<answer>41</answer> in 2 steps", "41", True),
        ("She makes **$18** a day.", "18", True),
        ("It costs $5 and $6 in tax, so $5 + $6 = $11.", "11", True),
        ("Step 4: she pays 18/month.", "18", True),
        ("10-4", "-4", False),
        ("it is \u22124", "-4", True),
        (r"\boxed{\frac{1}{2}} of 8", "0.5", True),
        (r"So we get $\boxed{3}$.", "3", True),
        (r"$\boxed{0.25}$", r"\frac{1}{4}", True),
        (r"\boxed{\dfrac14}", "1/4", True),
        (r"$\boxed{4,\!900}$", "4900", True),
        (r"\boxed{18 \text{ eggs}}", "18", True),
        (r"\boxed{\$1{,}250}", "1250", True),
        (r"$\boxed{7}$", r"7\pi", False),
        ("It is 7π.", r"7\pi", True),
        (r"$\boxed{2\sqrt{6}}$", r"2\sqrt{3}", False),
        (r"The side is $\sqrt{12}$ long.", r"2\sqrt{3}", True),
        (r"$\boxed{(2, 5)}$", "(1, 5)", False),
        ("They cross at (1, 5).", r"\left( 1, 5 \right)", True),
        (r"\boxed{[2, 5)}", "[2, 5]", False),
        (r"\boxed{(x+1)^2}", "x^2 + 2x + 1", True),
        ("So it is x^2 + 1.", "x^2+1", True),
        (r"\boxed{y = 2x + 3}", "y=3+2x", True),
        (r"\boxed{x = 4}", "4", True),
        (r"\boxed{3} and \boxed{-2}", "-2, 3", True),
        (r"\boxed{3}. No, \boxed{4}", "4", True),
        (r"\boxed{\begin{pmatrix} 1 \\ 2 \end{pmatrix}}", r"\begin{pmatrix} 1 \\ 3 \end{pmatrix}", False),
        (r"\boxed{\text{Evelyn}}", r"\text{Evelyn}", True),
        (r"\boxed{\text{Carla}}", r"\text{Evelyn}", False),
        (r"\boxed{90^\circ}", "90", True),
        ("It takes 2 1/2 hours.", "2.5", True),
        ("The answer is 2^3", "8", True),
        ("The answer is 2^3", "2", False),
        ("It is 5 million.", "5000000", True),
        ("It is 5 million.", "5", None),
        ("The answer is three.", "3", True),
        ("The answer is not 6, it is 7.", "6", False),
        ("It isn't 2", "2", None),
        ("It is 5 or 6.", "5", None),
        ("It is 5 or 6.", "7", False),
        (r"\boxed{0.33}", r"\frac{1}{3}", None),
        (r"\boxed{0.34}", r"\frac{1}{3}", False),
        (r"\boxed{0.00000002}", "0.00000001", False),
        ("It was in 1958. It ran until 1972.", "1958", None),
        *((f"The area is 12 {unit}", "12", True) for unit in ("m2", "m²", "cm^{3}", "m", "square feet")),
        ("no idea", "4", None),
        ("4", "four", True),
        ("So 1234.", "1.234E+03", True),
        ("So 1234.", "1\u202f234", True),
        ("So 50", "50%", True),
        ("So 12.5 percent", "12.5", True),
        ("So -4", "-$4.", True),
        ("So 3.5", "3,5", None),
    ],
)
def test_mathematics(answer, reference, verdict):
    assert verdict_of("math", answer, reference) is verdict


def test_a_number_that_repeats_the_question_is_not_the_result():
    asked = {"question": "What does she earn in 3 weeks?"}
    assert verdict_of("math", "She earns $54 in 3 weeks.", "54", **asked) is True
    assert verdict_of("math", "She earns $54 in 3 weeks.", "3", **asked) is None


@pytest.mark.slow
def test_an_endless_calculation_is_undecided_in_a_thread_too():
    with ThreadPoolExecutor(2) as pool:
        answers = [r"\boxed{9^{9^{9^{9}}}}", "The answer is 9^9^9^9", r"\boxed{3+2}"]
        verdicts = list(pool.map(lambda answer: verdict_of("math", answer, "5"), answers))
    assert verdicts[0] is None and verdicts[1] is not True and verdicts[2] is True


@pytest.mark.parametrize(
    ("answer", "reference", "verdict"),
    [
        ("Rolling Stones", "The Rolling Stones", True),
        ("In Bogotá.", "Bogota", True),
        ("Lodz", "Łódź", True),
        ("The U.K.", "UK", True),
        ("Nests.", "nest", True),
        ("wolves", "Wolf", True),
        ("Mice", "mouse", True),
        ("cherries", "a cherry", True),
        ("By swimming", "swim", True),
        ("Spiderman", "Spider-Man", True),
        ("It has eight.", "8", True),
        ("Mercury", "Mercury (planet)", True),
        ("首都是北京。", "北京", True),
        ("It is Lyon.", "Paris", False),
        ("Austria", "Australia", None),
        ("Apollo 13", "Apollo 11", None),
        ("Charlotte Brontë", "Emily Brontë", None),
        ("Not Mark Twain; it was Jack London.", "Mark Twain", None),
        ("It isn't Lyon but Paris.", "Paris", True),
        ('The song is "Not Fair".', "Not Fair", True),
        ("Sydney or Canberra", "Canberra", None),
        ("Perhaps Canberra is too small.\nThe answer is Sydney.", "Canberra", False),
        ("18 / 2 = 9, and 18 + 9 = 27", "9", False),
        ("Yes, there is no doubt.", "no", False),
    ],
)
def test_text(answer, reference, verdict):
    assert verdict_of("text", answer, reference) is verdict


def test_a_reference_that_comes_up_after_another_answer_is_undecided():
    asked = {"question": "What is the capital of Australia?"}
    answers = [
        "The capital of Australia is Sydney. Other cities include Perth and Canberra.",
        "Australia is a Commonwealth country. Its capital is Canberra.",
    ]
    assert [verdict_of("text", text, "Canberra", **asked) for text in answers] == [None, True]


def test_the_questions_own_words_do_not_count():
    river = {"question": "Which river flows through Cairo?"}
    assert verdict_of("text", "The Nile", "River Nile", **river) is True
    assert verdict_of("text", "The river Congo", "River Nile", **river) is False
    either = {"question": "Which is larger, Lyon or Paris?"}
    verdicts = [
        verdict_of("text", text, "Paris", **either)
        for text in ("Paris.", "Lyon.", "Lyon is larger than Paris.")
    ]
    assert verdicts == [True, False, None]


@pytest.mark.parametrize(
    ("answer", "reference", "verdict"),
    [
        (" B", "B", True),
        ("b.", "B", True),
        ("**B**", "B", True),
        (r"\boxed{\text{B}}", "B", True),
        ("(C) New Delhi", "B", False),
        ("A. Paris", "A", True),
        ("B. Lima\n\nParis is in France, and Delhi in India.", "B", True),
        ("B. Paris", "B", None),
        ("B. It lies further south than D.", "B", True),
        ("A good guess is B", "B", True),
        ("A city in Peru is Lima, so B.", "A", False),
        ("Not A. The answer is **D**", "D", True),
        ("The correct option is (b).", "B", True),
        ("The answer is a city in Peru: Lima.", "B", True),
        ("Paris is not in Peru. Lima is.", "B", True),
        ("A is in France. C and D are in India. Therefore B.", "B", True),
        ("It is Lima", "B", True),
        ("New Delhi", "C", True),
        ("It is New Delhi.", "C", True),
        ("A or B", "A", None),
        ("Answer: A or B", "A", None),
        ("A. Paris\nB. Lima", "A", None),
        ("It is not Lima.", "B", None),
        ("I do not know", "A", None),
    ],
)
def test_choices(answer, reference, verdict):
    assert verdict_of("choice", answer, reference, CITIES) is verdict


@pytest.mark.parametrize(
    ("answer", "reference", "verdict"),
    [
        ("Yes.", "yes", True),
        ("No, it is a mammal.", "False", True),
        ("Yes, there is no doubt.", "no", False),
        ("No doubt, yes.", "yes", True),
        ("No it is not", "no", True),
        ("That is true.", "Yes", True),
        ("That is not true.", "yes", None),
        ("Yes and no.", "yes", None),
        ("It has no gills.", "no", None),
        ("One may think yes, but it has lungs.\nAnswer: No", "no", True),
    ],
)
def test_yes_and_no(answer, reference, verdict):
    assert verdict_of("choice", answer, reference) is verdict


@pytest.mark.parametrize(
    ("response", "cut_off", "answer", "is_final"),
    [
        ("<think>Bern? Or Zurich.</think>Zurich.", False, "Zurich.", True),
        ("Bern or Zurich.</think>\n\nZurich.", False, "Zurich.", True),
        ("[THINK]Bern?[/THINK]Zurich", False, "Zurich", True),
        (
            "<|channel|>analysis<|message|>Bern?<|end|><|channel|>final<|message|>Zurich<|return|>",
            False,
            "Zurich",
            True,
        ),
        ("<think>The answer is Bern.\nOr is it", False, "", False),
        ("Bern<|im_end|>\n<|im_start|>user", True, "Bern", True),
        ("It is 13.\n\nQuestion: What is 5 + 2?\nAnswer: 7", True, "It is 13.", True),
        (" 13. Q: And 5 + 2? A: 7", False, "13.", True),
        (
            "### Solution\nQuestion: 4 + 9?\nIt is 13.",
            False,
            "### Solution\nQuestion: 4 + 9?\nIt is 13.",
            True,
        ),
        ("4 + 9 = 13, and then", True, "4 + 9 = 13, and then", False),
        ("The answer is 1", True, "The answer is 1", False),
        (r"\boxed{1", True, r"\boxed{1", False),
        ("The answer is 13.\nI hope that", True, "The answer is 13.\nI hope that", True),
        ("The answer is 13. Wait, no", True, "The answer is 13. Wait, no", False),
    ],
)
def test_what_is_graded(response, cut_off, answer, is_final):
    assert answer_of(response, cut_off) == (answer, is_final)


def test_a_function_in_a_file(tmp_path):
    (tmp_path / "mine.py").write_text("def same(response, references):\n    return response in references\n")
    assert [verdict_of(f"{tmp_path}/mine.py:same", answer, "a") for answer in "ab"] == [True, False]


@pytest.mark.parametrize(
    ("grade", "cause"),
    [("contain", "contains"), ("absent.py:f", "loaded"), (lambda *_: 0.7, "0.7"), (len, "raised")],
)
def test_a_bad_grader_is_explained(grade, cause):
    with pytest.raises(InputError, match=cause):
        verdict_of(grade, "a", "a")


@pytest.mark.parametrize(
    ("question", "reference", "answer", "verdict"),
    [
        ("When?", "March 5, 1998", "May 5, 1998", False),
        ("When?", "December 1972", "December 1969", False),
        ("When?", "7/4/1776", "4/7/1776", None),
        ("What is the capital of Mexico?", "Mexico City", "The capital city is Guadalajara.", None),
        ("Which war?", "World War I", "I think it was World War II.", None),
        ("Which band?", "The Who", "Queen, who made it in 1969.", None),
        ("Who?", "Martin Luther King", "Martin Luther", None),
        ("Who?", "Robert Louis Stevenson", "Louis Stevenson", True),
        ("Where?", "New South Wales", "South Wales", None),
        ("Where?", "Virginia", "West Virginia", None),
        ("Which film?", "Toy Story", "Toy Story 3", None),
        ("Which country?", "United States", "USA", None),
        ("Who painted it?", "Leonardo", "It was painted by Raphael, a friend of Leonardo.", None),
        ("Sort: pear apple fig", "apple fig pear", "1. apple\n2. fig\n3. pear", True),
        ("Sort: pear apple fig", "apple fig pear", "fig apple pear", False),
        ("Close: [ [", "] ]", "] ] ]", False),
        ("Close: [ [", "] ]", "So the answer is ] ]", True),
        ("Can owls see ice?", "No, owls can not see the ice", "Owls can see the ice.", None),
        ("Can owls see ice?", "No, owls can not see the ice", "No, owls can not see the ice. Why?", True),
    ],
)
def test_sharing_words_with_the_reference_is_not_enough(question, reference, answer, verdict):
    assert verdict_of("text", answer, reference, question=question) is verdict


@pytest.mark.parametrize(
    ("answer", "reference", "verdict"),
    [
        ("**Answer:**\n\nStep 1: 16-7 = 9\nStep 2: 9*2 = 18\n\nShe makes $18.", "18", True),
        ("Answer:\n1. She has 9 eggs.\n2. So she makes 18 dollars.", "18", True),
        ("The answer is 9*2 = 18.\n\nCheck: 18 / 2 = 9.", "18", None),
        ("\\boxed{18}\n\nIf she ate none, the answer would be 32.", "18", True),
        ("The answer is 20. Wait, 9*2 = 18. So she makes $18.", "18", None),
        ("She makes $18.\nConfidence: 95%", "18", True),
        (r"\boxed{1.6 \times 10^{-19}}", r"3.2 \times 10^{-19}", False),
        (r"\boxed{1.6 \times 10^{-19}}", "1.6e-19", True),
        (r"\boxed{0}", r"\frac{1}{2^{99}}", False),
        ("The answer is minus 10.", "10", False),
        ("The answer is negative 10.", "-10", True),
        ("The profit is $70k.", "70000", True),
        ("It makes 100 barrels.\n\nFinal Answer: \\boxed{}", "100", True),
        (r"\boxed{52_6}", "52_8", None),
        (r"\boxed{-2 \le x \le 7}", r"x \in [-2,7]", True),
        (r"\boxed{864}", r"864 \mbox{ inches}^2", True),
    ],
)
def test_headings_asides_signs_and_tiny_numbers(answer, reference, verdict):
    assert verdict_of("math", answer, reference) is verdict


@pytest.mark.parametrize(
    ("response", "cut_off", "expected"),
    [
        ("#### 18\n\nQuestion: Bob has 5 pens\nAnswer: #### 5", False, ("#### 18", True)),
        ("B\n\nWhich is red?\nA. Mars\nB. Io\nAnswer: A", False, ("B", True)),
        ("Answer: 16 - 7 = 9 are left. She", True, ("Answer: 16 - 7 = 9 are left. She", False)),
        (r"Step 1: $\boxed{9}$. Step 2: we", True, (r"Step 1: $\boxed{9}$. Step 2: we", False)),
    ],
)
def test_run_ons_and_marks_before_the_end(response, cut_off, expected):
    assert answer_of(response, cut_off) == expected
