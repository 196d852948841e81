"""Rows whose images a filter flags."""

import json
import pickle
from pathlib import Path

import pytest

from ortdiffusion.batch import Summary, run_batch
from ortdiffusion.batch.jobs import ImageNamer, ModelState
from ortdiffusion.batch.workers import BatchPlan, RayWorker
from tests.support.paths import snapshot
from tests.support.processes import images, results

QUICK = {"steps": 2, "width": 64, "height": 64}
ROWS = "prompt,seed,count\na dog,1,3\na cat,1,\na fox,1,\n"


@pytest.fixture(scope="module")
def safety_filter(demo):
    """It flags the second dog and the cat."""
    pairs = (("a dog", 2), ("a cat", 1))
    unwanted = {demo.generate(text, seed=seed, **QUICK).image.tobytes() for text, seed in pairs}
    return lambda image: image.tobytes() in unwanted


def batch(rows=ROWS, output="out", **options):
    Path("a.csv").write_text(rows)
    return run_batch("a.csv", output, "demo", defaults=QUICK, provider="cpu", **options)


def test_flagged_images_are_listed_and_not_drawn_again(safety_filter, demo):
    flagged = {2: [2], 3: [1]}
    assert batch(safety_filter=safety_filter) == Summary(3, 0, {}, flagged)
    dog, cat, fox = results("out")
    assert (dog["status"], dog["flagged_seeds"], dog["error"]) == ("flagged", [2], None)
    assert (cat["status"], cat["flagged_seeds"], cat["images"]) == ("flagged", [1], [])
    assert fox["status"] == "done" and "flagged_seeds" not in fox
    expected = [demo.generate("a dog", seed=seed, **QUICK).to_bytes() for seed in (1, 3)]
    assert [Path("out", name).read_bytes() for name in dog["images"]] == expected
    assert sorted(map(bool, images("out").values())) == [False] * 2 + [True] * 3

    page = Path("out/index.html").read_text("utf-8")
    cards = page.split("<figure>")[1:]
    assert "1 done, 2 flagged" in page and "seed:\xa03" in cards[2]
    assert ["<img" in card for card in cards] == [True, False, True, False, True]
    assert ["withheld" in card for card in cards] == [False, True, False, True, False]

    before = snapshot(Path("out"))
    assert batch("prompt,seed\na fox,1\n", safety_filter=safety_filter) == Summary(0, 1, {})
    assert len(images("out")) == 1
    assert batch(safety_filter=safety_filter) == Summary(0, 3, {}, flagged)
    assert snapshot(Path("out")) == before


def test_images_drawn_without_a_filter_do_not_count_as_checked(safety_filter):
    batch()
    assert batch(safety_filter=safety_filter).drawn == 3
    assert sum(name.endswith(".png") for name in images("out")) == 3


def test_an_image_is_checked_again_once_its_flag_is_deleted(safety_filter):
    batch(safety_filter=safety_filter)
    next(Path("out/images").glob("a-dog-*.flagged")).unlink()
    verdicts = iter([False])
    assert batch(safety_filter=lambda image: next(verdicts)).flagged == {3: [1]}
    assert len(images("out")) == 5 and len(results("out")[0]["images"]) == 3


def test_a_row_whose_filter_fails_is_tried_again(safety_filter):
    assert list(batch(safety_filter=lambda image: 1 / 0).failures) == [2, 3, 4]
    assert not images("out") and "ZeroDivisionError" in results("out")[0]["error"]
    assert batch(safety_filter=safety_filter).drawn == 3


def test_a_seed_of_none_is_taken_from_the_prompt():
    Path("a.txt").write_text("a dog\n")
    for defaults, drawn in ((QUICK | {"seed": None}, 1), (QUICK, 0)):
        assert run_batch("a.txt", "out", "demo", defaults=defaults, provider="cpu").drawn == drawn


def test_a_restarted_ray_worker_takes_a_flag_as_done(safety_filter):
    batch(safety_filter=safety_filter)
    dog = results("out")[0]
    stem, folder = Path(dog["images"][0]).stem, Path("out/images").absolute()
    plan = BatchPlan(
        {"model": "demo", "provider": "cpu"}, ModelState([], folder), ImageNamer([]), folder
    )
    (reply,) = RayWorker(plan, {})({"item": [json.dumps([stem, dog["request"]])]})["reply"]
    files = [f"{stem}.png", f"{stem}-2.flagged", f"{stem}-3.png"]
    assert pickle.loads(reply) == ([(stem, None, files)], [])
