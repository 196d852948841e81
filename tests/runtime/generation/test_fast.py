"""Work shared between steps, `guidance_end` and `fast`."""

import json

import pytest

from ortdiffusion import Pipeline, Request
from ortdiffusion.errors import InputError
from tests.support.measures import psnr
from tests.support.runs import count, rows_of, watch


@pytest.fixture
def pipe():
    with Pipeline("demo", provider="cpu") as pipeline:
        yield pipeline


def test_the_prompt_is_prepared_once_and_the_halves_start_as_one(pipe):
    runs = watch(pipe)
    pipe.generate("a cat", steps=3, count=2)
    assert count(runs, "unet/stage.prompt") == 1
    assert rows_of(runs, "unet/stage.first", "sample") == [1] * 6
    assert rows_of(runs, "unet/stage.deep", "first.skip_1") == [2] * 6


@pytest.mark.parametrize(("end", "guided"), [(0, 0), (0.01, 1), (0.3, 3), (0.35, 4), (1, 10)])
def test_guidance_ends_after_its_share_of_the_steps(pipe, end, guided):
    runs = watch(pipe)
    pipe.generate("a cat", steps=10, guidance_end=end, width=32, height=32)
    assert rows_of(runs, "unet/stage.deep", "first.skip_1") == [2] * guided + [1] * (10 - guided)


def test_the_ends_of_the_range_are_no_guidance_and_the_usual(demo):
    def draw(**options):
        return demo.generate("a cat", seed=1, steps=4, **options).image

    assert draw(guidance_end=1) == draw()
    assert psnr(draw(guidance_end=0), draw(guidance=1)) >= 70
    assert psnr(draw(guidance_end=0), draw()) < 50


@pytest.mark.parametrize(("steps", "whole"), [(10, 5), (20, 8)])
def test_fast_leaves_out_deep_work_with_the_same_sessions(pipe, steps, whole):
    pipe.generate("a cat", steps=1)
    loaded, runs = pipe._pool.loaded, watch(pipe)
    result = pipe.generate("a cat", steps=steps, fast=True)
    assert (count(runs, "unet/stage.last"), count(runs, "unet/stage.deep")) == (steps, whole)
    assert pipe._pool.loaded == loaded
    assert pipe.generate(result.request).image == result.image


def test_fast_steps_aside_for_few_steps(demo, caplog):
    result = demo.generate("a cat", seed=1, steps=9, fast=True)
    assert "is ignored below 10 steps" in caplog.text
    assert not result.request.fast
    assert result.image == demo.generate("a cat", seed=1, steps=9).image


@pytest.mark.parametrize("sampler", ["euler-a", "heun", "pndm"])
def test_nothing_is_reused_from_another_image(demo, sampler):
    options = {"steps": 11, "fast": True, "guidance_end": 0.5, "sampler": sampler, "width": 64}
    alone = [demo.generate("a cat", seed=seed, **options).image for seed in (1, 2)]
    assert demo.generate("a cat", seed=1, count=2, **options).images == alone
    streams = [demo.stream("a cat", seed=seed, **options) for seed in (1, 2)]
    *_, last = zip(*streams, strict=True)
    assert [step.result.image for step in last] == alone


@pytest.mark.parametrize(
    "bad", [{"guidance_end": 1.5}, {"guidance_end": "0.5"}, {"fast": "no"}, {"fast": None}]
)
def test_bad_values(bad):
    with pytest.raises(InputError, match=f"{next(iter(bad))} must be"):
        Request("a cat", **bad)


def test_the_flags(cli):
    flags = ("--fast", "--guidance-end", 0.8, "--steps", 10, "--provider", "cpu", "--json")
    status, printed, _ = cli("generate", "a cat", "-m", "demo", *flags)
    request = json.loads(printed)["request"]
    assert (status, request["fast"], request["guidance_end"]) == (0, True, 0.8)
