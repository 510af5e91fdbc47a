import pytest

from featurestore import InputError
from ingest.grading.graders import grader_of

CITIES = ["Paris", "Lima", "New Delhi", "Delhi"]


@pytest.mark.parametrize(
    ("grade", "response", "references", "verdict"),
    [
        ("contains", " It is PARIS.", ["Paris"], True),
        ("contains", "A Parisian café", ["Paris"], False),
        ("contains", "the U.S.A.", ["America", "u.s.a"], True),
        ("contains", "Apple's phone", ["Apple"], True),
        ("contains", "York, New", ["New York"], False),
        ("contains", "about 3.5", ["3"], False),
        ("contains", "-3", ["3"], False),
        ("contains", "1914-1918", ["1918"], True),
        ("contains", "1,000 men", ["1000"], True),
        ("contains", "C", ["C++"], False),
        ("contains", "Cafe\u0301", ["café"], True),
        ("contains", "首都是北京。", ["北京"], True),
        ("contains", "दिल्ली", ["दिल"], False),
        ("contains", "it is %", ["%"], True),
        ("contains", "In 1918.", ["1918.0"], True),
        ("contains", "In 1900.", ["1.9E+03"], True),
        ("contains", "In 1918.", ["1\u00a0918"], True),
        ("contains", "3.1", ["3.10"], False),
        ("exact", "10", ["100.0"], False),
        ("exact", " paris.\n", ["Paris"], True),
        ("exact", "It is Paris", ["Paris"], False),
        ("exact", "?", ["!"], False),
        ("number", "3 + 4 = 7, so $1,200.50.", ["1200.5"], True),
        ("number", "The answer is 12. That took 3 steps", ["12"], True),
        ("number", "The answer is 3 + 4 = 7", ["7"], True),
        ("number", "10-4", ["-4"], False),
        ("number", "it is \u22124", ["-4"], True),
        ("number", r"\boxed{\frac{1}{2}} of 8", ["0.5"], True),
        ("number", "72", ["48 + 24 = 72\n#### 72"], True),
        ("number", "The answer is not 6, it is 7.", ["6"], None),
        *(
            ("number", unclear, ["2"], None)
            for unclear in ("The answer is 2^3", "3^2", "2 million", "It isn't 2")
        ),
        *(("number", f"The area is 12 {unit}", ["12"], True) for unit in ("m2", "m²", "cm^{3}")),
        ("number", r"\boxed{90^\circ}", ["90"], True),
        ("number", "no idea", ["4"], None),
        ("number", "4", ["four"], None),
        ("number", "So 1234.", ["1.234E+03"], True),
        ("number", "So 1234.", ["1\u202f234"], True),
        ("number", "So 50", ["50%"], True),
        ("number", "So -4", ["-$4."], True),
        *(("number", "4", [unclear], None) for unclear in ("3,4", "1.234,4", "(4)", "4-", "1 004")),
        ("choice", " B", ["B"], True),
        ("choice", "b.", ["B"], True),
        ("choice", "(C) New Delhi", ["B"], False),
        ("choice", "A. Paris", ["A"], True),
        ("choice", "A good guess is B", ["B"], True),
        ("choice", "Not A. The answer is **D**", ["D"], True),
        ("choice", "It is Lima", ["B"], True),
        ("choice", "New Delhi", ["C"], True),
        ("choice", "A or B", ["A"], None),
        ("choice", "A. Paris\nB. Lima", ["A"], None),
        ("choice", "I do not know", ["A"], None),
    ],
)
def test_verdicts(grade, response, references, verdict):
    assert grader_of(grade).judge(response, references, CITIES) is verdict


def test_a_function_in_a_file(tmp_path):
    (tmp_path / "mine.py").write_text("def same(response, references):\n    return response in references\n")
    judge = grader_of(f"{tmp_path}/mine.py:same").judge
    assert (judge("a", ["a"], ()), judge("b", ["a"], ())) == (True, False)


@pytest.mark.parametrize(
    ("grade", "message"),
    [
        ("contain", "contains"),
        ("absent.py:f", "cannot be loaded"),
        (lambda *_: 0.7, "returned 0.7"),
        (len, "raised"),
    ],
)
def test_a_bad_grader_is_explained(grade, message):
    with pytest.raises(InputError, match=message):
        grader_of(grade).judge("a", ["a"], ())
