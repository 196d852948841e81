"""--hires on the demo."""

import threading
from itertools import groupby

import numpy as np
import pytest

from ortdiffusion import Pipeline, pack_model
from ortdiffusion.errors import CancelledError, InputError, ModelError
from tests.support.hires import assert_as_by_hand
from tests.support.paths import SUNSET
from tests.support.pictures import photo
from tests.support.runs import count, watch, watch_loaded

SMALL = {"seed": 1, "steps": 4, "width": 48, "height": 32}


@pytest.mark.parametrize(
    ("hires", "options"),
    [
        ({"hires": 2}, {"count": 2, "sampler": "euler-a", "negative": "a cat"}),
        ({"hires": 1.4, "hires_strength": 0.7, "hires_steps": 5}, {"image": photo(60, 40)}),
        ({"hires": 2}, {"lora": SUNSET, "rng": "cuda", "sampler": "pndm", "guidance_end": 0.5}),
        ({"hires": 2, "hires_steps": 20}, {"fast": True, "guidance": 1}),
        ({"hires": 2}, {"latents": np.random.default_rng(0).normal(size=(1, 4, 4, 6))}),
    ],
    ids=["two images", "img2img", "LoRA", "fast", "supplied noise"],
)
def test_it_equals_the_two_steps_done_by_hand(demo, hires, options):
    result = assert_as_by_hand(demo, "a [dog:fox:0.5]", hires, **SMALL | options)
    assert result.image.size == ((96, 64) if hires["hires"] == 2 else (64, 40))
    assert demo.generate(result.request, latents=options.get("latents")).images == result.images


@pytest.mark.parametrize(
    ("options", "filled"),
    [
        ({}, ("lanczos", 0.5, 4)),
        ({"upscaler": "Latent"}, ("latent", 0.7, 4)),
        ({"steps": 1}, ("lanczos", 0.5, 2)),
        ({"hires_strength": 0.1}, ("lanczos", 0.1, 10)),
        ({"hires": 0, "hires_steps": 9, "upscaler": "absent"}, (None, None, None)),
    ],
)
def test_the_defaults_are_filled_in(demo, options, filled):
    request = demo.stream("a dog", **SMALL | {"hires": 2} | options).request
    assert (request.upscaler, request.hires_strength, request.hires_steps) == filled
    assert (request.width, request.height, request.strength) == (48, 32, None)


def test_one_count_of_steps_covers_both_passes(demo, caplog):
    stream = demo.stream("a dog", hires=2, count=2, guidance=1, negative="a cat", **SMALL)
    assert stream.image_size == stream.drawn_size == (96, 64)
    steps = list(stream)
    assert [(step.index, step.total) for step in steps] == [(n + 1, 12) for n in range(12)]
    previews = [steps[n].preview(quick=quick) for n in (0, 3, 4, 5) for quick in (False, True)]
    assert {each.size for each in previews} == {(96, 64)}
    assert len(caplog.messages) == 1 and "upscale" in steps[-1].result.timings


def test_it_can_be_cancelled_between_the_passes(demo, monkeypatch):
    monkeypatch.setattr(demo._pool, "observer", None)
    cancel, runs = threading.Event(), watch(demo)
    with pytest.raises(CancelledError):
        for step in demo.stream("a dog", hires=2, cancel=cancel, **SMALL):
            if step.index == 4:
                cancel.set()
    assert count(runs, "vae_encoder/model") == 0


def test_a_filter_sees_only_the_finished_images(demo):
    seen = []
    options = {"hires": 2, "count": 2, "safety_filter": lambda image: bool(seen.append(image))}
    *steps, last = demo.stream("a dog", **options, **SMALL)
    assert seen == last.result.images and not any(step.has_preview for step in steps)
    assert steps[0].preview().getcolors() == [(96 * 64, (128, 128, 128))]


def test_low_memory_loads_each_network_once_for_a_pass():
    with Pipeline("demo", provider="cpu", low_memory=True) as pipe:
        runs = watch_loaded(pipe)
        pipe.generate("a dog", hires=2, count=3, **SMALL)
    order = [name for name, _ in groupby(folder.name for folder, _ in runs)]
    assert order == ["text_encoder", "unet", "vae_decoder", "vae_encoder", "unet", "vae_decoder"]
    assert {loaded for _, loaded in runs} == {1}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"hires_steps": 4}, "`hires_steps` needs a second pass. Add `hires=2`"),
        ({"hires_strength": 0.5}, "`hires_strength` needs"),
        ({"upscaler": "lanczos"}, "`upscaler` needs"),
        ({"hires": 0.5}, "would shrink"),
        ({"hires": 8, "width": 2048}, "16384 x 1024.*Use `hires=4` or less"),
        ({"hires": 8, "width": 1024, "height": 1024, "count": 16}, "at most 15 images"),
        ({"hires": 2, "hires_strength": 0}, "Raise `hires_strength` or `hires_steps`"),
        ({"hires": 2, "hires_steps": 1}, "Raise `hires_strength` or `hires_steps`"),
        ({"hires": 2, "image": photo(8, 8), "mask": photo(8, 8)}, "use `mask_padding`"),
        ({"hires": 2, "image": photo(8, 8), "outpaint": "8,8,8,8"}, "second run"),
        ({"hires": 2, "upscaler": "demo"}, "demo isn't an upscaler"),
    ],
)
def test_refused_before_any_work(demo, options, message):
    with pytest.raises(InputError, match=message):
        demo.stream("a dog", **options)


def test_without_a_vae_encoder_only_latents_are_enlarged(demo):
    with Pipeline(pack_model("demo", "pack", provider="cpu", text_only=True)) as pipe:
        with pytest.raises(ModelError, match=r'no vae_encoder.*`upscaler="latent"`'):
            pipe.stream("a dog", hires=2)
        options = {"hires": 2, "upscaler": "latent", **SMALL}
        assert pipe.generate("a dog", **options).image == demo.generate("a dog", **options).image
