"""Prompt files as people save them."""

import csv
import io
import json
import random
from pathlib import Path

import pytest

from ortdiffusion.batch.rows import read_rows
from ortdiffusion.errors import InputError

TABLE = [
    ["prompt", "steps", "guidance", "fast", "client"],
    ['a café, "chez" Zoë; €5\nat night', "20", "7.5", "true", "007"],
    ["=a dog", "", "3", "", ""],
]
EXPECTED = [
    ({"prompt": TABLE[1][0], "steps": 20, "guidance": 7.5, "fast": True}, {"client": "007"}),
    ({"prompt": "=a dog", "guidance": 3}, {}),
]


def table(rows=TABLE, **dialect):
    csv.writer(text := io.StringIO(), **{"lineterminator": "\n"} | dialect).writerows(rows)
    return text.getvalue()


def read(content, name="a.csv"):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return list(read_rows(Path(name)))


SEMICOLONS = table(delimiter=";").replace("7.5", "7,5").replace("true", "WAHR")
FORMS = {
    "clean": table(),
    **{name: table().encode(name) for name in ("utf-8-sig", "utf-16", "utf-32", "cp1252")},
    **{name: table().encode(name) for name in ("utf-16-le", "utf-16-be")},
    "decomposed": table().replace("é", "e\u0301"),
    "crlf": table().replace("\n", "\r\n"),
    "cr": table().replace("\n", "\r"),
    "semicolons": SEMICOLONS,
    "stated separator": "sep=;\n" + SEMICOLONS,
    "tabs": table(delimiter="\t"),
    "all quoted": table(quoting=csv.QUOTE_ALL),
    "header": table([[" Prompt", "STEPS ", "CFG Scale", "Fast", " client "], *TABLE[1:]]),
    "blank rows": table([[], TABLE[0], [""] * 5, TABLE[1], [" "], TABLE[2], []]),
    "titles": table([["Prompt"], ["Spring, 2026", "", ""], [], *TABLE]),
    "spare columns": table([["", *row, "", ""] for row in TABLE]),
    "joined": table(TABLE[:2]) + "\ufeff" + table(TABLE[::2]),
    "fenced": f"```csv\n{table()}```\n",
    "full width": table().replace("7.5", "\uff17\uff0e\uff15"),
    "floats": table().replace("20", "20.0").replace(",,3", ",NaN,3"),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_reads_as_the_clean_one(form):
    rows = read(FORMS[form])
    assert [(row.options, row.columns, row.error) for row in rows] == [(*e, None) for e in EXPECTED]


def test_the_other_formats():
    lines = "\n\n".join(json.dumps(options | columns) for options, columns in EXPECTED)
    for rows in (read(lines, "a.jsonl"), read(table(delimiter="\t").encode("utf-16"), "a.txt")):
        assert [(row.options, row.columns) for row in rows] == EXPECTED
    prompts = ['"a dog", #1', "a\tcat\u2028too", "prompt"]
    assert [r.options["prompt"] for r in read("\r\n\r\n".join(prompts), "a.TXT")] == prompts
    rows = read('prompt\na dog, sitting\n"a cat; ""Tom"""')
    assert [row.options["prompt"] for row in rows] == ["a dog, sitting", 'a cat; "Tom"']


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("a dog, sitting,1,2", "4 cells, and the header 3"),
        ('"a dog,1,2', "quotes don't pair up"),
        ('"Hi" on a sign,1,2', "quotes don't pair up"),
        ("a dog,1.23457E+11,2", "lost digits"),
        ('a dog,1,"1,000"', "1 or 1000"),
        (",1,2", "no prompt"),
        ("Total,3,1026", "row of totals"),
    ],
)
def test_an_ambiguous_row_says_why_and_spoils_no_other(row, message):
    rows = read(f'prompt,seed,width\n"two\nlines",1,"1,024"\n{row}\n"last",1,2\n')
    assert [(each.line, bool(each.error)) for each in rows] == [(2, False), (4, True), (5, False)]
    assert message in rows[1].error and rows[0].options["width"] == 1024


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "a dog,20\n", "no column named prompt"),
        ("a.csv", "prompt,Steps,steps\n", "two steps columns"),
        ("a.csv", "prompt\n рыжая лиса".encode("cp1251"), "may be cp1251.*--encoding"),
        ("a.csv", b"PK\3\4\0\0\0\0", "isn't plain text"),
        ("a.xlsx", "", "Choose from: .txt"),
        ("a.jsonl", '[{"prompt": "a"}]', "not JSON Lines"),
    ],
)
def test_an_ambiguous_file_says_why(name, content, message):
    with pytest.raises(InputError, match=message):
        read(content, name)


def test_a_mistyped_column_warns(caplog):
    read("prompt,guidence\na,1\nb,2\n")
    assert caplog.text.count("Did you mean 'guidance'") == 1


def test_any_text_survives_a_table_and_no_file_crashes_the_reader():
    rng, letters = random.Random(0), "ab ,;\t|\"\n'é犬\\{}:[]1."
    for _ in range(300):
        prompts = ["x" + "".join(rng.choices(letters, k=12)) + "x" for _ in range(3)]
        rows = [["prompt", "steps"], *([prompt, "2"] for prompt in prompts)]
        text = table(rows, delimiter=rng.choice(",;\t"))
        assert [row.options["prompt"] for row in read(text)] == prompts
        noise = "".join(rng.choices(letters, k=60))
        for name, start in (("a.csv", "prompt,seed,lora\n"), ("a.jsonl", "{}\n")):
            assert all(row.error or row.options["prompt"] for row in read(start + noise, name))
