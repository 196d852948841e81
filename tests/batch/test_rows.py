"""Prompt files as people save them."""

import csv
import io
import json
import random
import re
from functools import partial
from pathlib import Path

import pytest

from ortdiffusion import Request
from ortdiffusion.batch.jobs import AddOnFinder, ImageNamer, ModelState, plan_jobs
from ortdiffusion.batch.rows import read_cell, read_rows
from ortdiffusion.errors import InputError
from ortdiffusion.options import OPTIONS, Option
from ortdiffusion.runtime.library import locate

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


def read(content, name="a.csv", **choices):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return list(read_rows(Path(name), **choices))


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
    "labelled titles": table([["Prompt:", "for spring"], ["Rows:", "2"], *TABLE]),
    "joined with semicolons": table(TABLE[:2]) + table(TABLE[::2], delimiter=";"),
    "joined in reverse": table(TABLE[:2]) + table([row[::-1] for row in TABLE[::2]]),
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
        ("#NAME?,1,2", "#NAME?, a spreadsheet's error"),
        ("a dog,#BEZUG!,2", "a spreadsheet's error"),
        ("NaN,1,2", "means none"),
        ("text,steps,cfg", "looks like a header"),
        pytest.param("a" * 140_000 + ",1,2", "over 131,072 characters", id="long"),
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
        ("a.csv", b"PK\3\4\0\0\0\0", "isn't plain text"),
        ("a.csv", "prompt\na dog\nand a cat on a mat\0\n" + "a fox\n" * 99, "NUL on line 3"),
        ("a.docx", "", "Choose from: .txt"),
        ("a.ods", "", "Save a.ods as .xlsx"),
        ("a.txt", "Prompt;client\na dog;Ann\n", "looks like a table.*line 1.*end in .csv"),
        ("a.txt", "Spring\n\nsteps | positive\n2 | a dog\n", "looks like a table.*line 3"),
        ("a.txt", '{"Prompt": "a dog", "steps": 2}\n', "looks like JSON.*jsonl"),
        ("a.csv", '[\n  {"prompt": "a dog"}\n]', "looks like JSON"),
        ("a.txt", "{\\rtf1\\ansi a dog}", "rich text"),
        ("a.jsonl", '[{"prompt": "a"}]', "not JSON Lines"),
    ],
)
def test_an_ambiguous_file_says_why(name, content, message):
    with pytest.raises(InputError, match=message):
        read(content, name)


def test_a_mistyped_column_warns(caplog):
    read("prompt,guidence\na,1\nb,2\n")
    assert caplog.text.count("Did you mean 'guidance'") == 1


def options(content, name="a.csv", **choices):
    return [row.error or row.options for row in read(content, name, **choices)]


def prompts_of(content, name, **choices):
    return [row.error or row.options["prompt"] for row in read(content, name, **choices)]


@pytest.mark.parametrize(
    ("name", "content", "columns"),
    [
        ("a.csv", 'Prompts,Category\n"a dog, red",Colors\n', {"Category": "Colors"}),
        ("a.csv", "Prompts\nSpring\n\nPROMPT(S);Note\na dog, red;x\n", {"Note": "x"}),
        ("a.jsonl", '{"positive_prompts": "a dog, red"}', {}),
        ("a.txt", "Prompts\na dog, red\n", {}),
        (
            "a.tsv",
            "Prompt\tCategory\tChallenge\tNote\na dog, red\tAnimals\tBasic\t\n",
            {"Category": "Animals", "Challenge": "Basic"},
        ),
    ],
)
def test_the_layouts_of_published_lists(name, content, columns, caplog):
    assert [row[1:] for row in read(content, name)] == [({"prompt": "a dog, red"}, columns, None)]
    assert all("as a title" in message for message in caplog.messages)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "Spring\nprompt;LÉGENDE ;steps\nold;a dog;2\n"),
        ("a.csv", "steps,Légende,prompt\nsteps,Légende,prompt\n2,a dog,old\n"),
        ("a.txt", "légende,prompt,steps\na dog,old,2\n"),
        ("a.jsonl", '{"prompt": "old", "légende": "a dog", "steps": 2}'),
    ],
)
def test_a_named_column_takes_the_place_of_the_prompts(name, content, caplog):
    (row,) = read(content, name, prompt_column="Légende")
    assert row[1:] == ({"prompt": "a dog", "steps": 2}, {"prompt": "old"}, None)
    assert "column" not in caplog.text


def test_a_named_column_may_be_an_options_or_a_word_of_the_rows():
    assert options("negative,n\na dog,2", prompt_column="negative") == [
        {"prompt": "a dog", "count": 2}
    ]
    assert prompts_of("text\tkind\nsign\tText\n", "a.tsv", prompt_column="text") == ["sign"]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", 'Spring, 2026\n\n"id","caption"\n1,"a dog,big,red"\n'),
        ("a.tsv", "id\tcaption\n1\ta dog, big, red\n"),
        ("a.jsonl", '{"id": 1, "caption": "a dog"}\n'),
    ],
)
@pytest.mark.parametrize("named", [None, "text"])
def test_a_table_without_prompts_names_its_columns_and_the_option(name, content, named):
    message = f"no column named {named or 'prompt'}.* 'id', 'caption'\\..*`prompt_column`"
    with pytest.raises(InputError, match=message) as raised:
        read(content, name, prompt_column=named)
    assert raised.value.field == "prompt_column"


QUOTING = ['"Stop" and "Go"', 'a sign, "OPEN"', '"an open quote', '"To be, or not"', 'a 7" disc']


@pytest.mark.parametrize("name", ["a.tsv", "a.txt"])
@pytest.mark.parametrize("more", [[], ["2"]])
def test_quotes_in_a_tsv_are_text_however_it_was_written(name, more):
    rng = random.Random(0)
    for _ in range(30):
        prompts = rng.sample(QUOTING, 3)
        rows = [["Prompt", *["steps"] * len(more)], *([each, *more] for each in prompts)]
        for quoting in (csv.QUOTE_MINIMAL, csv.QUOTE_ALL):
            assert prompts_of(table(rows, delimiter="\t", quoting=quoting), name) == prompts
        unquoted = "\n".join(map("\t".join, rows))
        if not re.search(r'"an open quote.*\n[^"]*"(\t|\n|$)', unquoted):  # that is one cell too
            assert prompts_of(unquoted, name) == prompts


def test_a_tsv_may_quote_only_its_cells_of_several_lines():
    content = 'prompt\tsteps\n"two\nlines"\t2\n"Hi" on a sign\t3\n'
    assert prompts_of(content, "a.tsv") == ["two\nlines", '"Hi" on a sign']


@pytest.mark.parametrize(
    ("rows", "prompt", "warning"),
    [
        ('"Hi"\t2', "Hi", "Line 2: The quotes around a whole cell are dropped"),
        (
            '"Hi, you"\t2\na 7" disc\t2',
            '"Hi, you"',
            "Line 2: The quotes around a whole cell are kept",
        ),
        ('"Hi, you"\t2\n"a 7"" disc"\t2', "Hi, you", ""),
    ],
)
def test_a_tsv_cell_that_is_all_in_quotes(rows, prompt, warning, caplog):
    assert prompts_of(f"prompt\tsteps\n{rows}", "a.tsv")[0] == prompt
    assert warning in caplog.text and bool(warning) == bool(caplog.text)


@pytest.mark.parametrize("first", ["prompt", "prompt,note", "prompt;cfg;seed;width"])
@pytest.mark.parametrize("count", [2, 40])
@pytest.mark.parametrize(
    ("second", "more"),
    [
        ("prompt,steps,note\nan owl,3,x", {"steps": 3}),
        ("\nSteps\tPositive\n3\tan owl", {"steps": 3}),
        ("id,Prompt\n7,an owl", {}),
        ("Prompts,Category\nan owl,Birds", {}),
    ],
)
def test_each_table_of_joined_files_is_read_by_its_own_header(first, count, second, more, caplog):
    rows = options(f"{first}\n" + "a dog\n" * count + second)
    assert rows == [{"prompt": "a dog"}] * count + [{"prompt": "an owl"} | more]
    assert "is another header" in caplog.text


def test_rows_that_only_mention_a_column_are_no_header(caplog):
    rows = read("prompt,mood,steps\ndog,positive,\na cat,prompt,\nmask,prompt,2\nowl,Prompts,\n")
    assert [row.options["prompt"] for row in rows] == ["dog", "a cat", "mask", "owl"]
    prompts = ["positive", "a mask, fast, positive, red", "a sign, prompt, neon"]
    assert options("\n".join(prompts), "a.txt") == [{"prompt": each} for each in prompts]
    assert options("\n".join(["prompt", *prompts[1:]])) == [{"prompt": p} for p in prompts[1:]]
    assert not caplog.text


@pytest.mark.parametrize(
    ("content", "warning"),
    [
        (
            "a cat,2\nan owl,3\nprompt,steps\na dog,2",
            "above line 3 is skipped as a title: 'a cat,2'",
        ),
        ("prompt,kind\nid,prompt\n1,a dog", "Line 2 is another header"),
        ("prompt,negative\na dog, sitting", "Line 2: Its prompt ends at the first comma"),
        ('prompt\n"a dog\na cat"', "Line 2: An open quote"),
        ('prompt,steps\n"a dog,\na cat",2', "Line 2: An open quote"),
        ("prompt,seed\na dog,1234567890123450000", "a spreadsheet rounded it"),
        ("prompt,negative\na dog,0", "Its negative is 0"),
        ("prompt\na\xa0dog", "no-break spaces"),
        ("prompt,Model\na dog,sdxl", "'Model' is only copied"),
        ("prompt,sd_model_checkpoint\na dog,sdxl", "one batch for each model"),
    ],
)
def test_a_doubtful_row_is_read_with_a_warning(content, warning, caplog):
    assert [row.error for row in read(content)] == [None]
    assert warning in caplog.text


@pytest.mark.parametrize(
    "rows",
    [
        'a dog,"Ann\n\na cat,Bo\nan owl,Cy"',
        '"a dog,Ann,2\na cat,Bo\nan owl",Cy,3',
        '"a dog,Ann,2\na tile of 7",Cy,3',
        '"a dog, big","Ann,2\na cat,Bo,2\nan owl,Cy",3',
    ],
)
def test_a_stray_quote_that_closes_later_is_named(rows):
    header = "prompt,client" + ",steps" * rows.endswith("3")
    first, fault, last = options(f"{header}\na fox\n{rows}\na bee\n")
    assert (first, last) == ({"prompt": "a fox"}, {"prompt": "a bee"})
    assert f"stays open until line {3 + rows.count(chr(10))}" in fault


@pytest.mark.parametrize(
    "prompt", ["best,\nsolo,\nhat", "a dog, big\nin a park, at night\nsharp, 4", "a\n```\nb"]
)
def test_a_prompt_of_several_lines_is_no_stray_quote(prompt):
    for other in (["steps", "2"], ["client", "Ann"]):
        (row,) = read(table([["prompt", other[0]], [prompt, other[1]]]))
        assert row.options["prompt"] == prompt


def test_other_programs_names_are_read_in_tables_and_json():
    cells = {"Positive": "a dog", "neg": "cat", "size": "64x128", "CFG": "5", "n": "2"}
    cells |= {"n_iter": "3", "scheduler": "Karras", "sampler_name": "Euler a", "N°": "9"}
    cells |= {"Sampling steps": "3", "Denoising strength": "0.5", "noise_seed": "-1"}
    expected = {"negative": "cat", "width": 64, "height": 128, "guidance": 5, "count": 6}
    expected |= {"schedule": "karras", "sampler": "euler-a", "steps": 3, "strength": 0.5}
    for (row,) in (read(table([cells, cells.values()])), read(json.dumps(cells), "a.jsonl")):
        assert Request(**row.options) == Request("a dog", **expected)
        assert row.columns == {"N°": "9"}


def test_two_columns_for_one_option_must_agree():
    agreed, filled, *faults = options(
        "prompt,cfg,guidance_scale,size,width,steps,steps,sampler,sampler_name\n"
        "a,5,5.0,64x72,64,2,2,Euler a,euler_ancestral\na,,5,,,2,NA\n"
        "a,5,6\na,,,64x72,72\na,,,,,2,3\n"
    )
    sizes = {"width": 64, "height": 72, "sampler": "euler-a"}
    assert filled == {"prompt": "a", "guidance": 5, "steps": 2} and agreed == filled | sizes
    named = ["'cfg' and 'guidance_scale'", "'width' and 'size'", "'steps' is given twice"]
    assert all(names in fault for names, fault in zip(named, faults, strict=True))
    assert "given twice" in options('{"prompt": "a", "prompt": "b"}', "a.jsonl")[0]


def test_a_missing_negative_prompt_is_the_default():
    rows = options("prompt,negative\na,NA\na,NULL\na,#N/A\na,None\na,nan\na,-\na,No One\n")
    assert rows == [{"prompt": "a"}] * 6 + [{"prompt": "a", "negative": "No One"}]
    assert options('{"prompt": "a", "negative": ""}', "a.jsonl")[0]["negative"] == ""


def test_a_markdown_table_and_a_line_of_flags():
    rows = options("| prompt | steps |\n|:---|---:|\n| a dog | 2 |\n")
    assert rows == [{"prompt": "a dog", "steps": 2}]
    assert "Flags aren't read" in options('--prompt "a dog" --steps 2', "a.txt")[0]


def test_no_json_value_spoils_more_than_its_row():
    values = ["9" * 400, "9" * 5000, "-1e999", "Infinity", "true", "[" * 900 + "]" * 900, "{}"]
    values += ['["a", ' + "9" * 400 + "]", "[[]]", '"\\u0000"', '"\\ud800"', "[null, 1]", '"x"']
    lines = [f'{{"prompt": "a", "{n}": {value}}}' for n in (*OPTIONS, "note") for value in values]
    rows = read("\n".join(lines), "a.jsonl")
    find_add_on = partial(AddOnFinder(locate, ModelState([], Path())).folder, Path())
    jobs = list(plan_jobs(rows, {}, ImageNamer([]), find_add_on))
    assert len(jobs) == len(lines) and json.dumps([job.columns for job in jobs], allow_nan=False)
    # These two are valid: null holds the place of a ControlNet that keeps its default.
    spans = {f'{{"prompt": "a", "control_{side}": [null, 1]}}' for side in ("start", "end")}
    others = [job for job, line in zip(jobs, lines, strict=True) if line not in spans]
    taken = {name for job in others if not job.error for name in job.options}
    assert taken <= {"prompt", "seed", "negative", "fast", "weighting"}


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


@pytest.mark.parametrize(
    ("row", "cell", "expected"),
    [
        (Option("New", str, ""), "Mind THE Case", "Mind THE Case"),
        (Option("New", str, "", choices=("x", "both")), "Both", "both"),
        (Option("New", bool, ""), "Ja", True),
        (Option("New", int, "", is_list=True), "1|2", [1, 2]),
        (Option("New", float, "", is_list=True, blank=1), "0,5|-", [0.5, 1]),
        (Option("New", Path, "", is_list=True, file="image"), "a|b", ["/job/a", "/job/b"]),
        (Option("New", str, "", file="upscaler", add_on="upscaler"), "Sharp", "Sharp"),
    ],
)
def test_a_new_row_of_the_table_says_how_its_cells_are_read(row, cell, expected, monkeypatch):
    monkeypatch.setitem(OPTIONS, "new", row)
    if row.kind is Path:
        expected = [str(Path(path)) for path in expected]
    assert read_cell("new", cell, Path("/job")) == expected


def test_a_default_counts_only_for_the_rows_that_have_what_it_needs(caplog):
    Path("a.png").touch()
    rows = read("prompt,image\na dog,a.png\na cat,\n")
    jobs = plan_jobs(rows, {"strength": 0.5, "mask_blur": 2}, ImageNamer([]))
    assert [job.options.get("strength") for job in jobs] == [0.5, None]
    assert "`mask_blur` has no effect, since no row sets image, and mask or outpaint" in caplog.text
