"""Excel workbooks as people and programs save them."""

import datetime
import random
import re
import sys
import zipfile
from pathlib import Path

import pytest

from ortdiffusion.batch.rows import read_rows
from ortdiffusion.errors import InputError, SetupError
from tests.support.processes import QUICK, images, linux_only, run_with_little_memory

openpyxl = pytest.importorskip("openpyxl")

SHEET = "xl/worksheets/sheet1.xml"
TABLE = [["prompt", "seed", "client"], ["a dog", 1, "Ann"], ["a cat", 2, "Bo"]]
EXPECTED = [{"prompt": "a dog", "seed": 1}, {"prompt": "a cat", "seed": 2}]


def workbook(rows=TABLE, **others):
    book = openpyxl.Workbook()
    for sheet, content in [
        (book.active, rows),
        *((book.create_sheet(n), others[n]) for n in others),
    ]:
        for row in content:
            sheet.append(row)
    return book


def rewrite(book, *changes, name="a.xlsx", **added):
    """Save it with a pattern replaced in some of its parts."""
    book.save(name)
    with zipfile.ZipFile(name) as archive:
        parts = {each: archive.read(each).decode() for each in archive.namelist()}
    for part, pattern, new in changes:
        parts[part], count = re.subn(pattern, lambda match, new=new: new, parts[part], count=1)
        assert count
    with zipfile.ZipFile(name, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for part, content in (parts | added).items():
            archive.writestr(part, content)
    return Path(name)


def read(book, *changes, sheet=None):
    return [row.error or row.options for row in read_rows(rewrite(book, *changes), sheet=sheet)]


def cell(place, xml):
    return SHEET, rf'<c r="{place}".*?</c>', f'<c r="{place}" {xml}</c>'


def test_a_workbook_draws_what_its_csv_draws(cli):
    rows = [["prompt", "cfg", "fast", "seed"], ["a dog,\nbig", 0.1 + 0.2, False, str(2**63)]]
    workbook(Prompts=[*rows, [1984, "7,5", None, 5.0]]).save("a.xlsx")
    Path("a.csv").write_text(f'prompt,cfg,fast,seed\n"a dog,\nbig",0.3,no,{2**63}\n1984,7.5,,5')
    status, _, messages = cli("batch", "a.xlsx", "-o", "out", *QUICK)
    assert status == 2 and "'Sheet', 'Prompts'. Name one with --sheet" in messages
    assert cli("batch", "a.xlsx", "-o", "out", "--sheet", "Prompts", *QUICK)[0] == 0
    assert cli("batch", "a.csv", "-o", "text", *QUICK)[0] == 0
    assert len(images("out")) == 2 and images("out") == images("text")


def test_other_sheets_and_titles_are_skipped_with_a_warning(caplog):
    titled = [["Spring"], [], *([None, *row] for row in TABLE)]
    book = workbook([["Notes"]], Old=TABLE[:2], New=titled, Empty=[])
    book["Old"].sheet_state = "hidden"
    book["New"].merge_cells("A1:D1")
    book.create_chartsheet()
    assert read(book) == EXPECTED
    assert [row.line for row in read_rows(Path("a.xlsx"))] == [4, 5]
    for warning in ("'Sheet' has no column of prompts", "'Old' is hidden", "title: 'Spring'"):
        assert warning in caplog.text
    assert "Empty" not in caplog.text and read(book, sheet="Old") == EXPECTED[:1]
    with pytest.raises(InputError, match="Choose from: Sheet, Old, New"):
        read(book, sheet="Newer")


def test_the_column_of_prompts_may_have_another_name():
    assert (
        read(workbook([["Prompts"], ["Spring"], ["Prompts", "seed"], *(r[:2] for r in TABLE[1:])]))
        == EXPECTED
    )
    path = rewrite(workbook([["Spring"], ["Caption", *TABLE[0][1:]], *TABLE[1:]]))
    assert [row.options for row in read_rows(path, prompt_column="caption")] == EXPECTED
    with pytest.raises(InputError, match=r"'Caption', 'seed', 'client'\..*`prompt_column`"):
        list(read_rows(path))


def test_a_second_table_has_its_own_header():
    rows = [*TABLE, [], ["steps", "prompt"], [3, "an owl"]]
    assert read(workbook(rows)) == [*EXPECTED, {"prompt": "an owl", "steps": 3}]


def test_hidden_rows_and_columns_are_read_with_a_warning(caplog):
    sheet = (book := workbook()).active
    sheet.row_dimensions[3].hidden = sheet.column_dimensions["B"].hidden = True
    assert read(book) == EXPECTED
    assert "rows are read too: 1, from line 3" in caplog.text and "Hidden columns" in caplog.text


def test_a_merged_cell_holds_for_each_of_its_rows():
    rows = [*TABLE, ["an owl"], [None, 4], ["Birds"], ["a hen"], [], ["a bee", 5, "a long note"]]
    sheet = (book := workbook(rows)).active
    for cells in ("B3:B4", "A4:A5", "A6:C6", "A7:A8", "C9:F9"):
        sheet.merge_cells(cells)
    *first, heading, hen, bee = read(book)
    assert first == [*EXPECTED, {"prompt": "an owl", "seed": 2}, {"prompt": "an owl", "seed": 4}]
    assert "merged" in heading and (hen, bee["seed"]) == ({"prompt": "a hen"}, 5)


def test_a_header_of_two_merged_rows(caplog):
    rows = [["prompt", "Details"], [None, "seed", "client"], *TABLE[1:]]
    sheet = (book := workbook(rows)).active
    sheet.merge_cells("A1:A2")
    sheet.merge_cells("B1:C1")
    assert read(book) == EXPECTED and not caplog.text


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("=1+1", "formula with no saved value"),
        ("#REF!", "#REF!, a spreadsheet's error"),
        (datetime.date(2026, 5, 7), "date or time 2026-05-07. Format that column as text"),
        (datetime.time(16, 9), "date or time 16:09"),
        (1234567890123450000, "15 digits"),
    ],
)
@pytest.mark.parametrize("place", ["A2", "B2", "C2"])
def test_a_cell_that_lost_its_value_fails_its_row_if_it_is_an_option(value, message, place):
    (book := workbook()).active[place] = value
    first, second = read(book)
    assert second == EXPECTED[1] and (first == EXPECTED[0] if place == "C2" else message in first)


def test_formulas_give_their_saved_values():
    calculated = ("xl/workbook.xml", 'fullCalcOnLoad="1"', "")
    zero = cell("B2", "><f>1-1</f><v>0</v>")
    text = cell("A2", 't="str"><f>X1</f><v>a_x000D_\nfox</v>')
    for blank in ('t="str"><f>""</f><v></v>', 't="e"><f>NA()</f><v>#N/A</v>'):
        rows = read(workbook(), calculated, zero, text, cell("B3", blank))
        assert rows == [{"prompt": "a\nfox", "seed": 0}, {"prompt": "a cat"}]
    assert "no saved value" in read(workbook(), zero)[0]  # as XlsxWriter leaves a formula


@pytest.mark.parametrize("stated", ["A1:A1", "A1:XFD1048576"])
def test_neither_the_stated_size_nor_the_order_of_rows_matters(stated):
    size = SHEET, "<dimension .*?>", f'<dimension ref="{stated}"/>'
    late = '<row r="2"><c r="B2"><v>1</v></c></row></sheetData>'
    assert read(workbook(), size, cell("B2", ">"), (SHEET, "</sheetData>", late)) == EXPECTED


def test_a_far_corner_costs_nothing():
    (book := workbook()).active["XFD1048576"] = "x"
    merged = '</sheetData><mergeCells><mergeCell ref="C3:XFC1048575"/></mergeCells>'
    *rows, corner = read(book, (SHEET, "</sheetData>", merged))
    assert rows == EXPECTED and "no prompt" in corner


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"prompt\na dog\n", "rename it to end in .csv"),
        (b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1", "has a password, or is in the old .xls format"),
        (b"PK\3\4" + bytes(26) + b"mimetypeapplication/vnd.oasis.opendocument", "OpenDocument"),
        (b"PK\3\4 and no more", "Can't read a.xlsx as a workbook"),
    ],
)
def test_a_file_that_is_no_workbook_says_what_it_is(content, message):
    Path("a.xlsx").write_bytes(content)
    with pytest.raises(InputError, match=message):
        list(read_rows(Path("a.xlsx")))


def test_a_workbook_under_another_name_or_without_its_library(monkeypatch):
    with pytest.raises(InputError, match=r"perhaps a workbook.*Save it as text"):
        list(read_rows(rewrite(workbook(), name="a.csv")))
    monkeypatch.setitem(sys.modules, "openpyxl", None)
    with pytest.raises(SetupError, match=r'pip install "ortdiffusion\[xlsx\]"'):
        list(read_rows(Path("a.xlsx")))


@linux_only
def test_what_is_past_a_limit_is_refused_in_little_memory():
    def with_rows(rows):
        return SHEET, "</sheetData>", f"{rows}</sheetData>"

    letters = map(openpyxl.utils.get_column_letter, range(4, 4000))
    diagonal = "".join(f'<row><c r="{x}{n}"><v>1</v></c></row>' for n, x in enumerate(letters, 4))
    column = "".join(f'<row r="{n}"><c><v>1</v></c></row>' for n in range(4, 1000))
    merged = '</sheetData><mergeCells><mergeCell ref="C3:C999"/></mergeCells>'
    long = cell("C3", f't="str"><v>{"a" * 10**5}</v>')
    cases = {
        "unpacks to over 50.0 MB": [with_rows(" " * 51 * 10**6)],
        "2,000,000 XML elements": [with_rows("<a/>" * 3 * 10**6)],
        "XML elements": [("xl/styles.xml", "</cellXfs>", "<xf/>" * 10**6 + "</cellXfs>")],
        "5,000,000 cells": [with_rows(diagonal)],
        "50,000,000 characters": [with_rows(column), (SHEET, "</sheetData>", merged), long],
        "DOCTYPE": [(SHEET, "<worksheet", '<!DOCTYPE a [<!ENTITY b "c">]><worksheet')],
    }
    for number, changes in enumerate(cases.values()):
        rewrite(workbook(), *changes, name=f"{number}.xlsx")
    rewrite(workbook(), name="6.xlsx", **{f"{n:060000}": "" for n in range(80)})
    rewrite(workbook(), name="7.xlsx", **{"xl/media/image1.png": bytes(60 * 10**6)})
    *refusals, with_picture = run_with_little_memory(
        "from pathlib import Path\nfrom ortdiffusion.batch.rows import read_rows\n"
        "for n in range(8): attempt(lambda: print(len(list(read_rows(Path(f'{n}.xlsx'))))))"
    )
    for expected, refusal in zip([*cases, "too many parts"], refusals, strict=True):
        assert refusal.startswith("InputError") and expected in refusal
    assert with_picture == "2"


def test_no_damage_crashes_the_reader():
    rng, outcomes = random.Random(0), set()
    (book := workbook()).active.merge_cells("C2:C3")
    with zipfile.ZipFile(rewrite(book)) as archive:
        parts = {name: archive.read(name) for name in archive.namelist()}
    values = [b"", b"0", b"-1", b"A1", b"1e999", b"nan", b"9" * 400, b"B:B", b"d", b"e", b"s", b"b"]
    for _ in range(200):
        name = rng.choice([SHEET, SHEET, *parts])
        start, end = rng.choice([m.span() for m in re.finditer(rb'(?<=[">])[^"<>]+', parts[name])])
        damaged = parts[name][:start] + rng.choice(values) + parts[name][end:]
        with zipfile.ZipFile("a.xlsx", "w") as archive:
            for part, content in (parts | {name: damaged}).items():
                archive.writestr(part, content)
        try:
            outcomes.add(len(list(read_rows(Path("a.xlsx")))))
        except InputError:
            outcomes.add("refused")
    assert {2, "refused"} <= outcomes
