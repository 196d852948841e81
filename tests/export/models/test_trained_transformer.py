"""A small trained Z-Image, on which a wrong image can be told from a right one."""

import diffusers
import numpy as np
import pytest

from ortdiffusion import Pipeline
from ortdiffusion.manifest import Manifest
from ortdiffusion.runtime.sampling.samplers import FLOW_SAMPLERS
from ortdiffusion.runtime.sampling.schedules import FLOW_SCHEDULES
from tests.support import oracle
from tests.support.measures import SUBJECTS, nearest_emoji, psnr
from tests.support.paths import TRANSFORMER_SOURCE, snapshot
from tests.support.pictures import mask_of

pytestmark = pytest.mark.study

SOME = SUBJECTS[::4]


@pytest.fixture(scope="module")
def folder(exported):
    return exported(TRANSFORMER_SOURCE, precision="fp32")


@pytest.fixture(scope="module")
def pipe(folder):
    with Pipeline(folder, provider="cpu") as pipeline:
        yield pipeline


def draw(pipe, subjects=SOME, **options):
    return [
        pipe.generate(f"a cute {subject} on green", seed=seed, **options).image
        for seed, subject in enumerate(subjects, 100)
    ]


def on_green(subjects):
    return [(subject, "green") for subject in subjects]


def test_the_checkpoint_is_small_and_draws_at_its_own_size(folder):
    assert sum(map(len, snapshot(TRANSFORMER_SOURCE).values())) <= 8e6
    defaults = Manifest.read(folder).recipe.defaults
    assert (defaults.width, defaults.height) == (128, 128)


@pytest.mark.parametrize("guidance", [0, 4])
def test_matches_diffusers(pipe, guidance):
    result = pipe.generate("Draw a dog", seed=1, steps=8, guidance=guidance)
    oracle.assert_matches(result, oracle.cached(TRANSFORMER_SOURCE))


def test_every_subject_comes_out_on_its_background(pipe):
    assert nearest_emoji(draw(pipe, SUBJECTS, steps=8)) == on_green(SUBJECTS)


@pytest.mark.parametrize(
    ("options", "provider", "least"),
    [
        # Portable, so that attention too runs on the adapter, even on lavapipe.
        pytest.param({"precision": "fp16", "target": "portable"}, "webgpu", 50, id="fp16"),
        pytest.param({"precision": "int8"}, "cpu", 40, id="int8"),
        pytest.param({"precision": "int8", "target": "portable"}, "cpu", 40, id="QDQ"),
        pytest.param({"precision": "int4"}, "cpu", 30, id="int4"),
    ],
)
def test_each_precision_draws_the_same_subjects(request, exported, pipe, options, provider, least):
    subjects = SOME
    if provider == "webgpu":  # a software adapter is slow
        subjects, provider = SOME[:2], request.getfixturevalue("webgpu")
    with Pipeline(
        exported(TRANSFORMER_SOURCE, slim=False, **options), provider=provider
    ) as reduced:
        images = draw(reduced, subjects, steps=8)
    likeness = list(map(psnr, images, draw(pipe, subjects, steps=8)))
    print(f"{np.median(likeness):.1f} dB, at worst {min(likeness):.1f}")
    assert np.median(likeness) >= least
    assert nearest_emoji(images) == on_green(subjects)


@pytest.mark.parametrize(
    "options",
    [{"sampler": name} for name in FLOW_SAMPLERS] + [{"schedule": name} for name in FLOW_SCHEDULES],
    ids=str,
)
def test_each_sampler_and_schedule_draws_what_euler_does(pipe, options):
    images = draw(pipe, SOME[:3], steps=10, **options)
    likeness = list(map(psnr, images, draw(pipe, SOME[:3], steps=10)))
    print(f"at worst {min(likeness):.1f} dB")
    assert min(likeness) >= 25  # fresh noise changes the details
    assert nearest_emoji(images) == on_green(SOME[:3])


@pytest.mark.parametrize(("sampler", "guidance"), [("euler", 0), ("euler", 4), ("dpmpp-2m", 4)])
def test_fast_is_nearer_to_the_full_run_than_fewer_steps_of_the_same_cost(pipe, sampler, guidance):
    full, fast, fewer = (
        draw(pipe, sampler=sampler, guidance=guidance, **options)
        for options in ({"steps": 20}, {"steps": 20, "fast": True}, {"steps": 8})
    )
    ours, theirs = (np.median(list(map(psnr, each, full))) for each in (fast, fewer))
    print(f"{ours:.1f} dB to {theirs:.1f}")
    assert ours > theirs
    assert nearest_emoji(fast) == on_green(SOME)


def test_img2img_keeps_the_image_at_a_low_strength_and_follows_the_prompt_at_a_high_one(pipe):
    (dog,) = draw(pipe, ["dog"])
    (kept,), (changed,) = (draw(pipe, ["frog"], image=dog, strength=each) for each in (0.1, 0.95))
    assert nearest_emoji([kept, changed]) == on_green(["dog", "frog"])


def test_inpainting_completes_a_subject_whose_half_was_erased(pipe):
    (fox,), box = draw(pipe, ["fox"]), (64, 0, 128, 128)
    erased = fox.copy()
    erased.paste("black", box)
    (painted,) = draw(pipe, ["fox"], image=erased, mask=mask_of(fox.size, box), strength=1)
    print(f"{psnr(painted, fox):.1f} dB")
    assert psnr(painted, fox) >= 25


@pytest.mark.parametrize("masked", [False, True], ids=["img2img", "inpainting"])
def test_img2img_and_inpainting_match_diffusers(pipe, masked):
    (image,) = draw(pipe, ["dog"])
    mask = mask_of(image.size, (64, 0, 128, 128)) if masked else None
    result = pipe.generate("a cat", image=image, mask=mask, strength=0.8, steps=8, seed=1)
    kind = diffusers.ZImageInpaintPipeline if masked else diffusers.ZImageImg2ImgPipeline
    call = oracle.arguments(result.request) | {"image": image, "strength": 0.8}
    call |= {"mask_image": mask} if masked else {}
    error, _ = oracle.distance(result, kind(**oracle.cached(TRANSFORMER_SOURCE).components), call)
    assert error <= 1e-4
