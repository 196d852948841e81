"""The column of reference images."""

import datetime
import json
import pickle
from pathlib import Path

import pytest
from PIL import Image

from ortdiffusion import Pipeline
from ortdiffusion.batch import run_batch
from ortdiffusion.batch.rows import read_rows
from ortdiffusion.batch.workers import RayWorker
from tests.support.pictures import photo
from tests.support.processes import QUICK, images, results

OPTIONS = {"defaults": {"steps": 1, "seed": 1}, "provider": "cpu"}


@pytest.fixture
def job():
    Path("job/in").mkdir(parents=True)
    for seed, name in enumerate(("a.png", "b c.jpg")):
        photo(96, 64, seed).save(f"job/in/{name}")
    table = "prompt,reference\nJoin,in/a.png|in/b c.jpg\nWinter,in/a.png\n"
    Path("job/a.csv").write_text(table)
    return Path("job/a.csv")


def write_workbook(path, rows):
    book = pytest.importorskip("openpyxl").Workbook()
    for row in rows:
        book.active.append(row)
    book.save(path)


@pytest.mark.parametrize(
    ("name", "cell"),
    [
        ("a.csv", "in/a.png | in\\b c.jpg|"),
        ("a.csv", '"in/a.png\r\nin/b c.jpg"'),
        ("a.jsonl", "in/a.png|in/b c.jpg"),
        ("a.jsonl", ["in/a.png", "in/b c.jpg"]),
        ("a.xlsx", 'in/a.png\n"in\\b c.jpg"\n'),
    ],
)
def test_several_files_in_a_cell(job, name, cell):
    path = job.with_name(name)
    if path.suffix == ".xlsx":
        write_workbook(path, [["Prompt", "Reference images"], ["Join", cell]])
    elif path.suffix == ".csv":
        path.write_text(f"prompt,references\nJoin,{cell}\n")
    else:
        path.write_text(json.dumps({"prompt": "Join", "reference": cell}))
    (row,) = read_rows(path)
    expected = [Path("job/in", each).absolute() for each in ("a.png", "b c.jpg")]
    assert list(map(Path, row.options["reference"])) == expected


def test_rows_are_drawn_again_when_a_reference_or_their_order_changes(job, klein):
    def drawn():
        summary = run_batch(job, "out", klein, **OPTIONS)
        return summary.drawn, summary.failures

    assert drawn() == (2, {})
    row, files = results("out")[0], ["job/in/a.png", "job/in/b c.jpg"]
    assert row["request"]["reference"] == ["a.png", "b c.jpg"]
    assert "a.png, b c.jpg" in Path("out/index.html").read_text("utf-8")
    with Pipeline(klein, provider="cpu") as pipe:
        expected = pipe.generate("Join", reference=files, **OPTIONS["defaults"]).image
    assert Image.open(Path("out", row["images"][0])).tobytes() == expected.tobytes()

    job = Path("job").rename("moved") / job.name
    assert drawn() == (0, {})
    photo(96, 64, seed=2).save("moved/in/b c.jpg")
    assert drawn() == (1, {})
    table = "prompt;reference\nJoin;in/b c.jpg|in/a.png\nWinter;in/a.png\nBoth;in/a.png, in/a.png\n"
    job.write_text(table)
    count, failures = drawn()
    assert count == 1 and "Put | between several files" in failures[4]


def test_a_ray_worker_gets_the_references(job, klein, monkeypatch):
    def in_one_worker(address, workers, plan, tasks):
        worker = RayWorker(pickle.loads(pickle.dumps(plan)), {})
        (reply,) = worker({"item": list(map(json.dumps, tasks))})["reply"]
        yield from pickle.loads(reply)[0]

    pytest.importorskip("ray")
    monkeypatch.setattr("ortdiffusion.batch.generate_on_ray", in_one_worker)
    assert run_batch(job, "ray", klein, ray="local", **OPTIONS).drawn == 2
    run_batch(job, "local", klein, **OPTIONS)
    assert images("ray") == images("local")


def test_for_a_model_that_takes_none_the_column_is_copied_as_it_always_was(cli):
    Path("a.csv").write_text("prompt,order\na dog,A-17\na cat,2025-01-02\n")
    assert cli("batch", "a.csv", "-o", "out", *QUICK)[0] == 0
    Path("a.jsonl").write_text('{"prompt": "a dog", "Reference": "A-17"}')
    rows = [["prompt", "Reference"], ["a dog", "A-17"], ["a cat", datetime.date(2025, 1, 2)]]
    write_workbook("a.xlsx", rows)
    for name, done in (("a.xlsx", 2), ("a.jsonl", 1)):
        status, _, err = cli("batch", name, "-o", "out", *QUICK)
        assert status == 0 and f"0 drawn, {done} already done" in err
        assert "'Reference' is only copied to the results. This model takes no" in err
        assert results("out")[0]["columns"] == {"Reference": "A-17"}
