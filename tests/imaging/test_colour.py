"""Pictures are read in the colours that a viewer shows."""

import io
import struct
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageCms

from ortdiffusion.errors import InputError
from ortdiffusion.imaging import read_image, read_map, read_mask
from tests.support.image_files import (
    LINEAR_GREY,
    P3,
    P3_GREEN,
    SRGB_GREEN,
    chunks,
    saved,
    wide_png,
    with_last_chunk,
)
from tests.support.pictures import mask_of, photo

GREEN = Image.new("RGB", (16, 16), P3_GREEN)
LINEAR, USUAL = struct.pack(">I", 100_000), struct.pack(">I", 45_455)
SRGB_CHRM = struct.pack(">8I", 31270, 32900, 64000, 33000, 30000, 60000, 15000, 6000)
ADOBE_CHRM = struct.pack(">8I", 31270, 32900, 64000, 33000, 21000, 71000, 15000, 6000)


def colour_of(data, **options):
    Path("picture").write_bytes(data)
    return pytest.approx(read_image("picture", **options).getpixel((0, 0)), abs=2)


@pytest.mark.parametrize(
    ("mode", "image_format"),
    [*(("RGB", each) for each in ("png", "jpeg", "webp", "tiff", "avif")), ("P", "png")],
)
def test_a_profile_is_applied_to_files_and_to_pil_images(mode, image_format):
    image = GREEN.quantize() if mode == "P" else GREEN
    options = {} if image_format == "tiff" else {"quality": 100}
    data = saved(image, image_format, icc_profile=P3, **options)
    assert colour_of(data) == SRGB_GREEN
    own = Image.open(io.BytesIO(data))
    assert read_image(own) == read_image("picture") == read_image(read_image(own))
    assert own.info["icc_profile"] == P3


def test_transparency_lasts_and_is_laid_on_white_afterwards():
    data = saved(Image.new("RGBA", (4, 4), (*P3_GREEN, 102)), icc_profile=P3)
    assert colour_of(data, keeps_alpha=True) == (*SRGB_GREEN, 102)
    assert colour_of(data) == tuple(0.4 * level + 153 for level in SRGB_GREEN)


@pytest.mark.parametrize(
    ("stated", "as_chromium_shows_it"),
    [
        ({"cICP": bytes([12, 13, 0, 1])}, SRGB_GREEN),
        ({"cICP": bytes([9, 14, 0, 1])}, (0, 172, 25)),
        ({"cICP": bytes([1, 13, 0, 1]), "gAMA": LINEAR}, P3_GREEN),
        ({"cICP": bytes([2, 2, 0, 1])}, P3_GREEN),
        ({"gAMA": LINEAR}, (176, 213, 143)),
        ({"gAMA": LINEAR, "sRGB": b"\0"}, P3_GREEN),
        ({"gAMA": USUAL, "cHRM": ADOBE_CHRM}, (67, 172, 59)),
        ({"cHRM": ADOBE_CHRM}, P3_GREEN),
        ({"gAMA": bytes(4)}, P3_GREEN),
    ],
)
def test_the_colour_chunks_of_a_png(stated, as_chromium_shows_it):
    assert colour_of(saved(GREEN, pnginfo=chunks(**stated))) == as_chromium_shows_it


def test_the_colour_codes_of_an_avif():
    data = saved(GREEN, "avif", quality=100)
    assert colour_of(data.replace(b"nclx\0\x01\0\x0d", b"nclx\0\x0c\0\x0d")) == SRGB_GREEN
    assert colour_of(data.replace(b"nclx\0\x01\0\x0d", b"nclx\0\x01\0\x01")) == P3_GREEN


def test_hdr_is_refused():
    with pytest.raises(InputError, match="in HDR"):
        colour_of(saved(GREEN, pnginfo=chunks(cICP=bytes([9, 16, 0, 1]))))


def test_grey_and_sixteen_bits():
    grey = Image.new("L", (4, 4), 55)  # of the light, which sRGB writes as 128
    for image in (grey, grey.convert("LA")):
        assert colour_of(saved(image, icc_profile=LINEAR_GREY)) == (128,) * 3
    assert colour_of(saved(grey, pnginfo=chunks(gAMA=LINEAR))) == (128,) * 3
    shadow = Image.fromarray(np.full((4, 4), 120, np.uint16))  # under half of an 8-bit level
    assert colour_of(saved(shadow, icc_profile=LINEAR_GREY)) == (6,) * 3
    wide = wide_png(np.asarray(GREEN, np.uint16) * 257)
    assert colour_of(with_last_chunk(wide, b"gAMA", LINEAR)) == (176, 213, 143)


def test_cmyk():
    """This press prints only grey: from white paper to a lightness of 50 with black ink."""
    ramp, corners = bytes(range(256)), bytes([255, 128, 128, 128, 128, 128] * 8)
    identity = struct.pack(">9i", *(65536 * np.eye(3, dtype=int)).flat)
    table = b"mft1\0\0\0\0\4\3\2\0" + identity + ramp * 4 + corners + ramp * 3
    header = (
        P3[:12] + b"prtrCMYKLab " + P3[24:128] + struct.pack(">I4sII", 1, b"A2B0", 144, len(table))
    )
    profile = struct.pack(">I4xB", 144 + len(table), 2) + header[9:] + table
    inked = Image.new("CMYK", (4, 4), (200, 0, 0, 0))
    assert colour_of(saved(inked, "tiff", icc_profile=profile)) == (255,) * 3


@pytest.mark.parametrize(
    "options",
    [
        {"icc_profile": ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()},
        {"pnginfo": chunks(gAMA=USUAL, cHRM=SRGB_CHRM)},
        {"pnginfo": chunks(gAMA=LINEAR, cHRM=bytes(32))},
        {"pnginfo": chunks({"icc_profile": "a text", "gamma": "1"})},
        {"icc_profile": P3[:200]},
        {"icc_profile": b"damaged"},
        {"icc_profile": LINEAR_GREY},
    ],
    ids=["sRGB", "sRGB's chunks", "no primaries", "texts", "cut", "damaged", "another space"],
)
def test_what_changes_no_pixel(options):
    photo(40, 30).save("a.png", **options)
    assert read_image("a.png") == photo(40, 30)


def test_a_map_is_data_and_a_mask_is_as_it_looks():
    Image.new("L", (4, 4), 55).save("a.png", icc_profile=LINEAR_GREY)
    assert read_map("a.png").getpixel((0, 0)) == (55, 55, 55)
    assert read_mask("a.png").getpixel((0, 0)) == 128


@pytest.mark.parametrize("image_format", ["png", "jpeg", "webp"])
def test_an_inpainted_photo_keeps_its_look_and_nothing_else(demo, image_format):
    GREEN.resize((32, 32)).save("a.jpg", icc_profile=P3, comment="at home", quality=100)
    mask = mask_of((32, 32), (0, 0, 8, 8))
    data = demo.generate("a dog", image="a.jpg", mask=mask, steps=1).to_bytes(image_format)
    result = Image.open(io.BytesIO(data))
    assert result.getpixel((28, 28)) == pytest.approx(SRGB_GREEN, abs=3)
    assert not result.info.get("icc_profile") and b"at home" not in data
