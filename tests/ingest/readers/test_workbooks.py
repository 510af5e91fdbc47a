"""A workbook gives what its sheet gives as CSV, or a message that names the cause."""

import io
import zipfile
from datetime import date, datetime

import openpyxl
import pytest
from source_tools import load, summary

from featurestore.errors import InputError, LimitError
from ingest.readers import limits

ROWS = [
    ["Text", "Label", "Seen", "Score", "Sure"],
    ["Zürich, two\nlines", 1, date(2024, 2, 1), 0.25, True],
    ["007", 0.0, datetime(2024, 2, 1, 9, 30), 3.0, False],
    [1984, None, None, None, None],
]
CSV = (
    'Text,Label,Seen,Score,Sure\n"Zürich, two\nlines",1,2024-02-01,0.25,TRUE\n'
    "007,0,2024-02-01 09:30:00,3,FALSE\n1984,,,,\n"
)


def workbook(hidden=(), **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        sheet.sheet_state = "hidden" if name in hidden else "visible"
        for row in rows:
            sheet.append(row)
    book.save(out := io.BytesIO())
    return out.getvalue()


def edited(content, old, new):
    """The workbook with a change to its first sheet's XML."""
    with zipfile.ZipFile(io.BytesIO(content)) as source, zipfile.ZipFile(out := io.BytesIO(), "w") as copy:
        assert old in source.read("xl/worksheets/sheet1.xml")
        for name in source.namelist():
            copy.writestr(name, source.read(name).replace(old, new))
    return out.getvalue()


SAVED = {
    "clean": lambda: workbook(Data=ROWS),
    "title": lambda: workbook(Data=[["My statements"], ["Exported", date(2024, 1, 1)], [], *ROWS]),
    "empty rows": lambda: workbook(Data=[[], ROWS[0], [], ROWS[1], [" ", ""], *ROWS[2:], [""]]),
    "margin": lambda: workbook(Data=[[None, None, *row] for row in ROWS]),
    "other sheets": lambda: workbook(Notes=[["About"], ["Made by hand"]], Data=ROWS, Blank=[]),
    "hidden sheet": lambda: workbook(Data=ROWS, Old=ROWS[:2], hidden=["Old"]),
    "wrong size": lambda: edited(workbook(Data=ROWS), b'ref="A1:E4"', b'ref="A1:A1"'),
    "formula": lambda: edited(workbook(Data=ROWS), b"<v>0.25</v>", b"<f>1/4</f><v>0.25</v>"),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_workbook_gives_the_chains_of_the_clean_csv(save, name):
    source = load(save("a.xlsx", SAVED[name]()))
    assert summary(source) == summary(load(save("a.csv", CSV)))
    assert source.name == "a" and "'Data'" in source.notes[0]


def test_two_sheets_of_data_are_not_chosen_between(save):
    with pytest.raises(InputError, match=r"sheets 'Train', 'Test'.*Hide"):
        load(save("a.xlsx", workbook(Train=ROWS, Test=ROWS)))


def test_cells_that_lost_their_value_are_bad_rows(save):
    rows = [
        ["text", "label"],
        ["a", "=1-1"],
        [],
        ["#REF!", 1],
        ["x" * 40_000, 0],
        ["b", 1, "stray"],
        ["c", True],
    ]
    source = load(save("a.xlsx", workbook(Data=[*rows, ["Total", 2]])))
    assert [(chain.id, chain.text, chain.label) for chain in source.chains] == [("5", "c", 1)]
    reasons = {2: "formula in B2", 4: "#REF!", 5: "32,767", 6: "3 values", 8: "totals"}
    assert [row.origin for row in source.bad] == [f"a.xlsx row {number}" for number in reasons]
    assert all(word in row.reason for word, row in zip(reasons.values(), source.bad, strict=True))


def test_a_formula_may_give_an_empty_text_and_a_text_may_have_a_carriage_return(save):
    content = workbook(Data=[["text", "label"], ["a_x000D_\nb", 7], ["c", 1]])
    content = edited(content, b't="n"><v>7</v>', b't="str"><f>""</f><v></v>')
    assert summary(load(save("a.xlsx", content))) == [("1", "a\r\nb", None, None), ("2", "c", 1, None)]


def test_what_is_no_usable_workbook_is_refused(save, monkeypatch):
    with zipfile.ZipFile(out := io.BytesIO(), "w") as archive:
        archive.writestr("a.csv", CSV)
    for content, message in [
        (out.getvalue(), "zip archive"),
        (workbook(Data=ROWS)[:-100], "save it again"),
        (edited(workbook(Data=ROWS), b"</sheetData>", b""), "save it again"),
        (workbook(Data=[]), "is empty"),
        (b"\xd0\xcf\x11\xe0", r"\.xls format"),
    ]:
        with pytest.raises(InputError, match=message):
            load(save("a.xlsx", content))
    monkeypatch.setattr(limits, "MAX_WORKBOOK_BYTES", 1000)
    with pytest.raises(LimitError, match="Save it as CSV"):
        load(save("a.xlsx", workbook(Data=ROWS)))
