"""The web UI's settings for hires and inpainting, read and written."""

import dataclasses
import json

import pytest
from PIL import Image, PngImagePlugin

from ortdiffusion import Request
from ortdiffusion.interop.records import Record
from ortdiffusion.interop.webui import read_api_fields, read_parameters, write_parameters
from ortdiffusion.manifest import Manifest
from ortdiffusion.runtime.library import DEMO_FOLDER
from ortdiffusion.runtime.sampling.schedules import skipped_steps
from ortdiffusion.runtime.settings import fitted_request
from tests.support.pictures import mask_of, photo

LINE = "Steps: 20, Sampler: Euler a, CFG scale: 7, Seed: 5, Size: 512x768"


def read(settings, prompt="a dog"):
    return read_parameters(f"{prompt}\n{LINE}, {settings}, Version: v1.10.1")


def hires_of(record):
    request = record.request
    return request.hires, request.hires_strength, request.hires_steps, request.upscaler


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        (
            "Denoising strength: 0.7, Hires upscale: 2, Hires upscaler: Latent",
            (2, 0.7, 29, "latent"),
        ),
        ("Hires upscale: 1.5", (1.5, 0.7, 29, "latent")),
        (
            "Denoising strength: 0.4, Hires upscale: 2, Hires steps: 10, Hires upscaler: Lanczos",
            (2, 0.4, 25, "lanczos"),
        ),
        ("Hires resize: 1024x0, Hires upscaler: None", (2, 0.7, 29, "lanczos")),
        ("Hires resize: 768x1152, Hires upscaler: Latent (antialiased)", (1.5, 0.7, 29, "latent")),
        (
            "Hires Module 1: Use same choices, Hires CFG Scale: 7, Hires upscale: 2",
            (2, 0.7, 29, "latent"),
        ),
    ],
)
def test_the_hires_fix(settings, expected):
    record = read(settings)
    assert (hires_of(record), record.unhonoured, record.files) == (expected, {}, {})
    assert (record.request.width, record.request.strength) == (512, None)


@pytest.mark.parametrize(
    ("text", "fields"),
    [
        ("Hires upscale: 1.5, Hires steps: 10", {"hr_scale": 1.5, "hr_second_pass_steps": 10}),
        ("Hires resize: 1024x0", {"hr_resize_x": 1024}),
        ("Hires resize: 1024x1024", {"hr_resize_x": 1024, "hr_resize_y": 1024}),
        ("Hires upscale: 0.5, Hires steps: 0", {"hr_scale": 0.5}),
    ],
)
def test_the_apis_fields_mean_what_the_text_means(text, fields):
    usual = {"steps": 20, "width": 512, "height": 768, "cfg_scale": 7, "distilled_cfg_scale": None}
    usual |= {"enable_hr": True, "denoising_strength": 0.4, "hr_scale": 2}
    usual |= dict.fromkeys(("hr_resize_x", "hr_resize_y", "hr_second_pass_steps"), 0)
    typed, written = read_api_fields(usual | fields), read(f"Denoising strength: 0.4, {text}")
    assert (hires_of(typed), typed.unhonoured) == (hires_of(written), written.unhonoured)
    assert typed.request.guidance == 7


def test_an_upscalers_name_is_left_to_be_looked_up():
    record = read("Hires upscale: 2, Hires upscaler: R-ESRGAN 4x+ Anime6B")
    assert (record.files, record.request.upscaler) == ({"upscaler": "R-ESRGAN 4x+ Anime6B"}, None)
    assert read('Hires upscale: 2, Hires upscaler: "/a/b.pth"').files == {"upscaler": "b"}


@pytest.mark.parametrize(
    ("stated", "size", "scale", "listed"),
    [("256x384", (256, 384), 2, []), ("0x0", (448, 640), 1.2, ["Hires crop"])],
)
def test_the_old_first_pass_size(stated, size, scale, listed):
    record = read(f"Denoising strength: 0.5, First pass size: {stated}")
    assert ((record.request.width, record.request.height), list(record.unhonoured)) == (
        size,
        listed,
    )
    assert hires_of(record) == (scale, 0.5, 40, "latent")


@pytest.mark.parametrize(
    ("settings", "listed"),
    [
        ("Hires checkpoint: other [ab12]", "Hires checkpoint"),
        ("Hires sampler: DDIM", "Hires sampler"),
        ('Hires prompt: "a cat, sharp"', "Hires prompt"),
        ("Hires CFG Scale: 3", "Hires CFG Scale"),
        ("Hires upscaler: Latent (nearest-exact)", "Hires upscaler"),
        ("Hires upscaler: Nearest", "Hires upscaler"),
        ("Hires resize: 1024x1024", "Hires crop"),
        ("Denoising strength: 0.01", "Hires steps"),
        ("Denoising strength: 0", "Denoising strength"),
        ("Hires steps: many", "Hires steps"),
        ('ControlNet 0: "Module: canny, Model: control_canny [d14c], Weight: 1"', "ControlNet 0"),
    ],
)
def test_what_cant_be_honoured_is_listed(settings, listed):
    record = read(f"Hires upscale: 2, {settings}")
    assert list(record.unhonoured) == [listed] and record.request.hires == 2


def test_a_prompt_that_switches_is_listed_and_one_that_alternates_is_not():
    assert list(read("Hires upscale: 2", "a [dog:cat:0.5]").unhonoured.values()) == [
        "[dog:cat:0.5]"
    ]
    assert read("Hires upscale: 2", "a [dog|cat]").unhonoured == {}


@pytest.mark.parametrize("key", ["Hires upscale", "Hires resize", "First pass size"])
@pytest.mark.parametrize("value", ["nan", "0.5", "99", "9999x9999", "-8x-8", "1x2x3", "9" * 400])
def test_a_bad_scale_leaves_one_pass(key, value):
    record = read(f"{key}: {value}")
    assert (record.request.hires, record.request.width, list(record.unhonoured)) == (
        None,
        512,
        [key],
    )


@pytest.mark.parametrize("prediction", ["epsilon", "flow"])
def test_as_many_steps_run_as_in_the_web_ui(prediction):
    manifest = Manifest.read(DEMO_FOLDER)
    training = dataclasses.replace(manifest.recipe.training, prediction=prediction)
    recipe = dataclasses.replace(manifest.recipe, training=training)
    for strength in (0.1, 0.29, 0.35, 0.55, 0.7, 1):
        for run in (1, 7, 10, 33):
            record = read(f"Denoising strength: {strength}, Hires upscale: 2, Hires steps: {run}")
            request, _ = fitted_request(record, dataclasses.replace(manifest, recipe=recipe))
            assert request.hires_steps - skipped_steps(request.hires_steps, strength, recipe) == run


def test_we_write_our_settings_in_its_words():
    base = Request("a dog", steps=20, width=64, height=64, sampler="euler", schedule="karras")
    hires = {"hires": 2, "hires_strength": 0.5, "hires_steps": 30, "upscaler": "lanczos"}
    masked = {"strength": 0.6, "mask_blur": 4, "mask_padding": 0, "outpaint": "1,2,3,4"}
    for options, text in (
        (hires, "strength: 0.5, Hires upscale: 2.0, Hires steps: 15, Hires upscaler: Lanczos"),
        (hires | {"strength": 0.9}, "Denoising strength: 0.5, Image strength: 0.9"),
        (masked, "Mask blur: 4, Inpaint area: Only masked, Masked area padding: 0"),
    ):
        request = dataclasses.replace(base, **options)
        written = write_parameters(Record(request))
        assert text in written and read_parameters(written).request == request
    named = dataclasses.replace(base, **hires | {"upscaler": "/home/me/4x-Sharp"})
    assert "Hires upscaler: 4x-Sharp," in write_parameters(Record(named))


def repeated(cli, settings, *flags):
    info = PngImagePlugin.PngInfo()
    info.add_text("parameters", f"a fox\nSteps: 2, Seed: 3, Size: 32x32, {settings}")
    Image.new("RGB", (8, 8)).save("theirs.png", pnginfo=info)
    status, out, err = cli(
        "generate", "--from", "theirs.png", "--provider", "cpu", "--json", *flags
    )
    assert status == 0, err
    summary = json.loads(out)
    with Image.open(summary["images"][0]) as image:
        return summary, image.copy(), err


def test_from_draws_its_hires_and_then_repeats_our_own_record(cli):
    summary, image, err = repeated(cli, "Denoising strength: 0.5, Hires upscale: 2")
    assert image.size == (64, 64) and "honoured" not in err
    assert (
        cli("generate", "--from", summary["images"][0], "--provider", "cpu", "-o", "b.png")[0] == 0
    )
    with Image.open("b.png") as again:
        assert again.tobytes() == image.tobytes()
    assert repeated(cli, "Hires upscale: 2", "--hires", 0)[1].size == (32, 32)


def test_from_takes_the_mask_settings_once_it_has_the_pictures(cli):
    settings = "Denoising strength: 0.6, Mask blur: 2, Inpaint area: Only masked"
    settings += ", Masked area padding: 5"
    photo(90, 50).save("photo.png")
    mask_of((90, 50), (10, 10, 40, 40)).save("mask.png")
    summary, image, err = repeated(cli, settings, "--image", "photo.png", "--mask", "mask.png")
    request = summary["request"]
    assert (request["strength"], request["mask_blur"], request["mask_padding"]) == (0.6, 2, 5)
    assert image.size == (90, 50) and "honoured" not in err
    err = " ".join(repeated(cli, settings)[2].split())
    assert "strength: 0.6 (needs --image), mask_blur: 2 (needs --image and --mask)" in err


@pytest.mark.parametrize(
    ("stated", "hires", "upscaler", "file"),
    [
        ("Lanczos, Hires scale: 1.500000, Hires resize: 0x0", 1.5, "lanczos", None),
        ("Latent, Hires scale: 2.000000, Hires resize: 192x192", 3, "latent", None),
        ("4x-Sharp, Hires scale: 2.000000, Hires resize: 0x256", 4, None, "4x-Sharp"),
        ("None, Hires scale: 2.000000, Hires resize: 0x0", None, None, None),
    ],
)
def test_stable_diffusion_cpps_own_keys(stated, hires, upscaler, file):
    settings = f"Hires upscale: {stated}, Hires steps: 4, Denoising strength: 0.400000"
    text = f"a kite\nSteps: 8, Seed: 1, Size: 64x64, {settings}, Version: stable-diffusion.cpp"
    record = read_parameters(text)
    request = record.request
    assert (request.hires, request.upscaler, record.files.get("upscaler")) == (
        hires,
        upscaler,
        file,
    )
    assert (request.hires_steps, request.hires_strength) == ((10, 0.4) if hires else (None, None))
    assert not record.unhonoured and request.strength is None
