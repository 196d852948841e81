import errno
import html.parser
import json
import os
import random
import shutil
import time
from pathlib import Path

import pytest
from PIL import Image

from ortdiffusion.batch import folder, run_batch
from ortdiffusion.errors import WriteError
from tests.support.paths import SUNSET, edit_json, read_json, snapshot
from tests.support.processes import QUICK, images, results, start_batch, wait_for_images

pytestmark = pytest.mark.slow


@pytest.fixture
def batch(cli):
    def run(text, *flags, name="a.csv"):
        Path(name).write_text(text, "utf-8")
        status, _, messages = cli("batch", name, "-o", "out", *QUICK, *flags)
        return status, messages

    return run


def test_rows_draw_what_generate_draws_and_bad_ones_are_reported(batch, demo):
    Path("jobs").mkdir()
    shutil.copy(SUNSET, "jobs")
    Image.new("RGB", (64, 64), "red").save("jobs/red.png")
    status, messages = batch(
        "prompt,seed,count,width,lora,image,client\n"
        "a dog,5,2,,,,Ann\na cat,,,65,,,\na fox,,,,sunset.safetensors:0.5,red.png,\n"
        "an owl,x,,,,,\na fish,,,,,absent.png,\n",
        name="jobs/a.csv",
    )
    assert status == 1 and "2 drawn, 0 already done, 3 failed" in messages
    assert all(f"Line {line}: " in messages for line in (3, 5, 6))
    dog, cat, fox, *_ = results("out")
    assert (dog["status"], dog["columns"], len(dog["images"])) == ("done", {"client": "Ann"}, 2)
    assert (cat["status"], cat["images"]) == ("failed", []) and "multiple of 8" in cat["error"]
    files = {"lora": (SUNSET, 0.5), "image": "jobs/red.png"}
    for entry, more in ((dog, {}), (fox, files)):
        result = demo.generate(entry["request"].pop("prompt"), **entry["request"] | more)
        drawn = [Path("out", name).read_bytes() for name in entry["images"]]
        assert drawn == [result.to_bytes(index=n) for n in range(len(drawn))]


def test_the_encoding_and_the_column_can_be_named(cli):
    Path("a.csv").write_text("id,text\n1,рыжая лиса в снегу\n", "cp866")
    status, _, messages = cli("batch", "a.csv", "-o", "out", *QUICK)
    assert status == 2 and "--prompt-column" in messages and not Path("out").exists()
    flags = "--encoding", "cp866", "--prompt-column", "text"
    assert cli("batch", "a.csv", "-o", "out", *QUICK, *flags)[0] == 0
    assert results("out")[0]["request"]["prompt"] == "рыжая лиса в снегу"


def test_a_second_run_redoes_only_what_changed(batch, demo_copy):
    assert batch("prompt,steps\na dog,\na dog,\na cat,\n")[0] == 0
    first, seeds = images("out"), [entry["request"]["seed"] for entry in results("out")]
    assert len(first) == len(set(seeds)) == 3
    Path("out/images/mine.png").write_text("not the batch's")

    changed = "Prompt;Steps;note\na fox;;\na cat;3;\na dog;;x\na dog;;\n"
    assert "2 drawn, 2 already done" in batch(changed)[1]
    assert [entry["request"]["seed"] for entry in results("out")][1:] == [seeds[2], *seeds[:2]]
    assert len(images("out")) == 5 and len(list(Path("out/superseded").iterdir())) == 1

    assert "0 drawn, 3 already done" in batch("prompt\na dog\na dog\na cat\n")[1]
    assert images("out") == first | {"mine.png": b"not the batch's"}
    recipe = read_json(manifest := demo_copy / "ortdiffusion.json")["recipe"]
    edit_json(manifest, recipe=recipe | {"defaults": recipe["defaults"] | {"guidance": 3}})
    assert "1 drawn" in batch("prompt\na cat\n", "-m", demo_copy)[1]


def test_a_changed_input_file_redoes_its_row(batch):
    Path("models/loras").mkdir(parents=True)
    shutil.copy(SUNSET, "models/loras")
    rows = "prompt,image\na dog,a.png\na cat <lora:sunset>,\n"
    for colour, expected in (("red", "2 drawn"), ("red", "0 drawn"), ("blue", "1 drawn")):
        Image.new("RGB", (64, 64), colour).save("a.png")
        assert expected in batch(rows)[1]
    Path("models/loras/sunset.safetensors").write_bytes(SUNSET.read_bytes()[:-2] + b"\0\0")
    assert "1 drawn" in batch(rows)[1]


def test_low_memory_groups_rows_and_draws_the_same(batch):
    rows = "prompt\n" + "a dog\na cat\n" * 5
    assert batch(rows)[0] == 0
    expected = images("out")
    shutil.rmtree("out")
    assert batch(rows, "--low-memory")[0] == 0
    assert images("out") == expected


def test_text_stays_text_in_the_page_and_in_names(batch, monkeypatch):
    monkeypatch.setattr(folder, "_ROWS_A_PAGE", 3)
    prompts = ['"><script>alert(1)</script>', "../../x & CON \u2028 y", "犬" * 500, "<img src=x>"]
    rows = [{"prompt": prompt, "<b>": "<i>\ud800"} for prompt in prompts]
    rows[-1]["sampler"] = "<u>"
    assert batch("\n".join(map(json.dumps, rows)), name="a&b.jsonl")[0] == 1
    assert [entry["request"]["prompt"] for entry in results("out")] == prompts
    assert len(images("out")) == 3 and all(name.isascii() for name in images("out"))
    tags, texts, parser = [], [], html.parser.HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.handle_data = texts.append
    for page in ("index.html", "index-2.html"):
        parser.feed(Path("out", page).read_text("utf-8"))
    assert set(prompts) <= set(texts) and not {"script", "i", "u"} & {tag for tag, _ in tags}
    links = [each.get("src") or each["href"] for tag, each in tags if tag in ("img", "a")]
    assert len(links) == 10 and all(Path("out", link).is_file() for link in links)


@pytest.mark.parametrize(
    ("name", "content"),
    [("index.html", "mine"), ("results.jsonl", "[1]"), ("results.jsonl", '{"format_version": 2}')],
)
def test_files_that_are_not_its_own_are_never_replaced(batch, name, content):
    Path("out").mkdir()
    Path("out", name).write_text(content)
    assert batch("prompt\na dog\n")[0] == 2
    assert snapshot(Path("out")) == {Path(name): content.encode()}


def test_a_full_disk_stops_it_and_loses_nothing(batch, monkeypatch):
    Path("a.txt").write_text("a dog\na cat\na fox\n")

    def fail(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    def fill_disk(done, total):
        if done == 1:
            patch.setattr(os, "fsync", fail)

    defaults = {"steps": 2, "width": 64, "height": 64}
    with monkeypatch.context() as patch, pytest.raises(WriteError, match=r"No space.*Make room"):
        run_batch("a.txt", "out", "demo", defaults=defaults, progress=fill_disk, provider="cpu")
    assert len(images("out")) == 1
    assert "2 drawn, 1 already done" in batch("a dog\na cat\na fox\n", name="a.txt")[1]


def test_killed_at_random_moments_it_ends_as_an_unbroken_run(cli):
    Path("a.txt").write_text("a dog\na cat\na fox\n" * 20)
    assert cli("batch", "a.txt", "-o", "whole", *QUICK)[0] == 0
    rng = random.Random(0)
    for attempt in range(5):
        with start_batch("a.txt", "-o", "out", *QUICK) as child:
            wait_for_images(child, "out", len(list(Path("out").glob("images/*.png"))) + 1)
            if attempt == 0:
                assert "Another batch" in cli("batch", "a.txt", "-o", "out", *QUICK)[2]
            time.sleep(rng.uniform(0, 0.04))
            child.kill()
        assert len(results("out")) == 60
    Path("out/images/.ortdiffusion-1.partial").write_text("half an image")
    assert cli("batch", "a.txt", "-o", "out", *QUICK)[0] == 0
    assert snapshot(Path("out")) == snapshot(Path("whole"))
