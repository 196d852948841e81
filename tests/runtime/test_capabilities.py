"""What a pipeline says that it can do, an image's settings, and unloading."""

import shutil

import pytest
from PIL import Image

from ortdiffusion import Pipeline, Request, Settings
from ortdiffusion.errors import InputError
from tests.support.paths import SUNSET

SMALL = {"steps": 2, "seed": 1, "width": 32, "height": 32}


def test_capabilities_follow_the_export_its_refiner_and_its_folders(demo, demo_copy):
    whole = demo.capabilities()
    assert (whole.loras, whole.refiner, whole.side_multiple) == ((), None, 8)
    assert {"refiner_start", "reference"}.isdisjoint(whole.fields)
    for schedule in whole.schedules:
        assert demo.stream("a dog", schedule=schedule).request.schedule == schedule
    shutil.rmtree(demo_copy / "vae_encoder")
    with Pipeline(demo_copy, provider="cpu", refiner="demo", lora_folder=SUNSET.parent) as pipe:
        able = pipe.capabilities()
    assert (able.loras, able.refiner) == (("sunset",), "demo")
    starts = {"image", "mask", "strength", "mask_blur", "mask_padding", "outpaint"}
    assert {*able.fields} ^ {*whole.fields} == {"refiner_start", *starts}


def test_an_images_settings_draw_it_again(demo):
    result = demo.generate("a dog", negative="a cat", lora=(SUNSET, 0.5), **SMALL)
    for image in (result.save("a.jpg"), Image.open(result.save("a.png"))):
        settings = Settings.of_image(image)
        request, unhonoured = settings.request_for(demo.info)
        assert (settings.model, settings.refiner, unhonoured) == ("demo", None, {})
        assert settings.files == {"lora": ((SUNSET.name, 0.5),)}
        assert (settings.stated["Negative prompt"], settings.stated["Seed"]) == ("a cat", "1")
        assert demo.generate(request, lora=(SUNSET, 0.5)).image.tobytes() == result.image.tobytes()
    with pytest.raises(InputError, match="This image doesn't say how it was made"):
        Settings.of_image(Image.new("RGB", (8, 8)))


def test_the_web_uis_text_keeps_a_strength_only_for_a_caller_that_has_a_picture(demo):
    settings = Settings.of_text("a dog\nSteps: 4, Seed: 2, Denoising strength: 0.5")
    assert list(settings.request_for(demo.info)[1]) == ["strength"]
    request, unhonoured = settings.request_for(demo.info, given=["image"])
    assert (request.steps, request.strength, unhonoured) == (4, 0.5, {})


def test_an_unloaded_pipeline_goes_on_with_its_loras_and_its_streams():
    with Pipeline("demo", provider="cpu", threads=1) as pipe:
        pipe.set_loras(SUNSET)
        assert (pipe.is_loaded, pipe.threads) == (False, 1)
        expected = pipe.generate("a dog", **SMALL).image.tobytes()
        next(steps := pipe.stream("a dog", **SMALL))
        assert pipe.is_loaded
        pipe.unload()
        assert not pipe.is_loaded
        assert next(steps).result.image.tobytes() == expected


def test_making_room_counts_the_requests_size_and_add_ons(monkeypatch):
    """The demo's graphs take 13 MB, its ControlNet 3 MB, and 32 x 32 pixels 6 MB."""
    with Pipeline("demo", provider="cpu") as pipe:
        monkeypatch.setenv("ORTDIFFUSION_MEMORY_GB", "0.0325")
        for options, is_kept in (
            ({}, True),
            ({"hires": 2}, False),
            ({"controlnet": "demo-canny"}, False),
        ):
            with Pipeline("demo", provider="cpu", low_memory=False) as other:
                other.generate("a dog", **SMALL)
                pipe.make_room(Request("a dog", **SMALL, **options), [pipe, other])
                assert other.is_loaded == is_kept
