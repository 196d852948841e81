"""Uploads are read as the library reads files, on every route."""

import base64
import io
import sys
import zlib

import numpy as np
import pytest
from PIL import Image

from tests.support import image_files as files
from tests.support.clients import SAME, ask, data_url, from_data_url, run_job
from tests.support.pictures import mask_of, photo

EDITS, IMG2IMG, EXTRAS = "/v1/images/edits", "/sdapi/v1/img2img", "/sdapi/v1/extra-single-image"
CORNER = mask_of((64, 64), (0, 0, 16, 16))
RECORD = "a dog\nSteps: 3, Seed: 4, CFG scale: 5"


def sent(data):
    return f"data:;base64,{base64.b64encode(data).decode()}"


def drawn(url, **fields):
    (image,), _ = run_job(url, {"prompt": "a dog", **SAME, **fields})
    return from_data_url(image["image"])


def upscales(url, data):
    """The files from both routes that enlarge."""
    (event,), _ = run_job(url, {"image": sent(data)}, "/v1/upscales")
    answer = ask(url, EXTRAS, {"image": sent(data), "upscaler_1": "Lanczos"})[1]
    return [base64.b64decode(each["image"].rpartition(",")[2]) for each in (event, answer)]


def refusal(url, data):
    return run_job(url, {"image": sent(data)}, "/v1/upscales")[1]["error"]["message"]


@pytest.mark.parametrize("size", [(64, 64), (300, 200)], ids=["as it is", "shrunk"])
def test_a_wide_gamut_photo_keeps_its_look(url, size):
    green = Image.new("RGB", size, files.P3_GREEN)
    image = sent(files.saved(green, "jpeg", icc_profile=files.P3, quality=100))
    fields = {"prompt": "a dog", "mask": data_url(CORNER), **SAME}
    results = [drawn(url, image=image, mask=data_url(CORNER))]
    results.append(
        from_data_url(ask(url, EDITS, fields | {"image": image})[1]["data"][0]["b64_json"])
    )
    fields |= {"init_images": [image], "resize_mode": 2, "inpainting_fill": 0}
    results.append(from_data_url(ask(url, IMG2IMG, fields)[1]["images"][0]))
    for result in results:
        assert result.getpixel((60, 50)) == pytest.approx(files.SRGB_GREEN, abs=2)
        assert "icc_profile" not in result.info


def test_a_map_keeps_its_range_and_its_values(url):
    ramp = np.tile(np.linspace(0, 1, 64), (64, 1))
    plain = Image.fromarray((ramp * 255).round().astype("u1"))
    expected = drawn(url, controlnet="demo-canny", control_image=data_url(plain))
    wide = files.wide_png(np.repeat((ramp * 4095).round()[..., None], 3, 2))
    for data in (wide, files.saved(plain, icc_profile=files.LINEAR_GREY)):
        assert np.array_equal(
            drawn(url, controlnet="demo-canny", control_image=sent(data)), expected
        )


def test_a_turned_webp_with_strokes_and_a_png_with_long_text(url):
    picture, strokes = photo(64, 48), Image.new("RGBA", (64, 48))
    strokes.paste("red", (10, 10, 30, 20))
    expected = drawn(url, image=data_url(picture), mask=data_url(strokes.getchannel("A")))
    stored = files.saved(
        picture.rotate(90, expand=True), "webp", lossless=True, exif=files.turned_by(6)
    )
    mask = files.with_last_chunk(
        files.saved(strokes), b"zTXt", b"a\0\0" + zlib.compress(bytes(10**7))
    )
    assert np.array_equal(drawn(url, image=sent(stored), mask=sent(mask)), expected)
    assert {Image.open(io.BytesIO(each)).height for each in upscales(url, stored)} == {96}


@pytest.mark.parametrize("image_format", ["png", "jpeg", "webp"])
def test_an_upscale_keeps_the_record_and_no_place(url, image_format):
    for data in upscales(url, files.with_a_place(photo(16, 16), image_format, RECORD)):
        assert not files.has_the_place(data)
        assert Image.open(io.BytesIO(data)).text == {"parameters": RECORD}


def test_png_info_gives_only_the_record(url):
    image = sent(files.with_a_place(photo(16, 16), "png", RECORD))
    assert ask(url, "/sdapi/v1/png-info", {"image": image})[1]["items"] == {"parameters": RECORD}


def test_an_upscale_keeps_frames_bits_and_profile_or_refuses(url):
    for data in upscales(url, files.animation("webp", loop=3)):
        assert files.frames_in(data) == (files.ANIMATION, 3)
    depth = np.full((8, 8, 3), 30_001)
    for data in upscales(url, files.wide_png(depth[..., :1])):
        assert Image.open(io.BytesIO(data)).getextrema() == (30_001, 30_001)
    for data in upscales(url, files.saved(photo(8, 8), icc_profile=files.P3)):
        assert Image.open(io.BytesIO(data)).info["icc_profile"] == files.P3
    assert "16-bit colour" in refusal(url, files.wide_png(depth + np.arange(3)))
    assert "3 frames of 100x100" in refusal(url, files.animation("png", (100, 100)))


def test_an_upscaler_gets_every_frame(url, add_ons):
    for source in ("png", "webp"):
        fields = {"image": sent(files.animation(source, loop=2)), "upscaler": "sharp"}
        (event,), _ = run_job(url, fields, "/v1/upscales")
        assert files.frames_in(base64.b64decode(event["image"][22:])) == (files.ANIMATION, 2)


def test_heic_is_read_or_named(url, monkeypatch):
    picture = Image.new("RGB", (32, 32), "teal")
    pytest.importorskip("pillow_heif").from_pillow(picture).save(file := io.BytesIO(), quality=95)
    result = drawn(url, image=sent(file.getvalue()), mask=data_url(CORNER))
    assert result.getpixel((30, 30)) == pytest.approx((0, 128, 128), abs=3)
    assert [Image.open(io.BytesIO(each)).size for each in upscales(url, file.getvalue())] == [
        (64, 64)
    ] * 2
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    message = refusal(url, file.getvalue())
    assert "HEIC" in message and 'pip install "ortdiffusion[heic]"' in message
