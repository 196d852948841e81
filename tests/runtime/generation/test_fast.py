"""Work shared between steps, `guidance_end` and `fast`."""

import json

import numpy as np
import pytest

from ortdiffusion import Pipeline, Request
from ortdiffusion.errors import InputError
from tests.support.measures import SUBJECTS, psnr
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


@pytest.mark.parametrize(("steps", "calls"), [(10, 5), (20, 8), (50, 18)])
def test_fast_leaves_out_whole_calls_with_the_same_sessions(pipe, steps, calls):
    pipe.generate("a cat", steps=1)
    loaded, runs = pipe._pool.loaded, watch(pipe)
    every = list(pipe.stream("a cat", steps=steps, fast=True, width=32, height=32))
    assert len(every) == steps
    assert rows_of(runs, "unet/stage.deep", "first.skip_1") == [2] * calls, "all are guided"
    assert count(runs, "unet/stage.first") == count(runs, "unet/stage.last") == calls
    assert pipe._pool.loaded == loaded
    assert pipe.generate(every[-1].result.request).image == every[-1].result.image


@pytest.mark.parametrize(
    ("texts", "is_fast"),
    [
        ({"prompt": "a [dog|cat|fox]"}, False),
        ({"prompt": "a dog", "negative": "[red|blue]"}, False),
        ({"prompt": "a [dog|dog|dog|cat]"}, True),
    ],
)
def test_fast_says_when_it_can_skip_nothing_and_is_recorded_as_off(demo, caplog, texts, is_fast):
    steps = demo.stream(Request(**texts, steps=12, fast=True))
    assert steps.request.fast is is_fast
    assert ("`fast` is ignored: the prompt" in caplog.text) is not is_fast


def test_under_fast_guidance_ends_at_the_same_step_and_no_forecast_crosses_it(pipe, demo):
    runs, options = watch(pipe), {"seed": 1, "steps": 20, "guidance_end": 0.5}
    image = pipe.generate("a cat", fast=True, **options).image
    assert rows_of(runs, "unet/stage.deep", "first.skip_1") == [2] * 4 + [1] * 5
    assert psnr(image, demo.generate("a cat", **options).image) >= 45


@pytest.mark.parametrize(
    ("sampler", "schedule", "guidance"),
    [
        *((sampler, None, 3) for sampler in (None, "dpmpp-2m", "euler-a")),
        (None, None, 7.5),
        ("dpmpp-2m", "karras", 7.5),
    ],
)
@pytest.mark.parametrize("model", ["demo", "second"])
@pytest.mark.study
def test_fast_is_nearer_to_the_full_run_than_fewer_steps_of_the_same_cost(
    request, exported, model, sampler, schedule, guidance
):
    """Forecasts cost nothing at full size, so 20 steps with 8 calls cost what 8 steps do."""
    folder = model if model == "demo" else exported(request.getfixturevalue("second_model"))
    subjects = SUBJECTS[:: 2 if sampler else 1]
    settings, likeness = {"sampler": sampler, "schedule": schedule, "guidance": guidance}, []
    with Pipeline(folder, provider="cpu") as pipe:
        for seed, subject in enumerate(subjects, 1000):
            prompt = f"a {subject}{('', ' on blue', ' on green')[seed % 3]}"
            full, *others = (
                pipe.generate(prompt, seed=seed, **settings, **options).image
                for options in ({"steps": 20}, {"steps": 20, "fast": True}, {"steps": 8})
            )
            likeness.append([psnr(each, full) for each in others])
    fast, fewer = np.percentile(likeness, [50, 10], axis=0).T
    wins = np.mean([ours > theirs for ours, theirs in likeness])
    print(f"Median and tenth percentile: {fast.round(1)} to {fewer.round(1)}; nearer in {wins:.0%}")
    assert fast[0] > fewer[0] + 3 and fast[1] > fewer[1] and wins >= 0.75


def test_fast_is_ignored_for_few_steps(demo, caplog):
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
    with pytest.raises(InputError, match=f"`{next(iter(bad))}` must be"):
        Request("a cat", **bad)


def test_the_flags(cli):
    flags = ("--fast", "--guidance-end", 0.8, "--steps", 10, "--provider", "cpu", "--json")
    status, printed, _ = cli("generate", "a cat", "-m", "demo", *flags)
    request = json.loads(printed)["request"]
    assert (status, request["fast"], request["guidance_end"]) == (0, True, 0.8)
