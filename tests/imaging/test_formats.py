"""Long PNG text, HEIC, and orientation."""

import sys
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageOps, PngImagePlugin

from ortdiffusion.errors import InputError
from ortdiffusion.imaging import open_image, read_image, read_map, read_mask
from tests.support.image_files import (
    P3,
    P3_CODES,
    P3_GREEN,
    SRGB_GREEN,
    saved,
    turned_by,
    with_last_chunk,
)
from tests.support.pictures import photo

PICTURE = photo(24, 16)


def test_long_texts_are_read_wherever_they_are_and_pillows_limit_stays():
    limit, prompt, info = PngImagePlugin.MAX_TEXT_CHUNK, "犬, " * 300_000, PngImagePlugin.PngInfo()
    info.add_itxt(
        "parameters", f"{prompt}\nSteps: 3, Seed: 4, CFG scale: 5", "ja", "設定", zip=True
    )
    data = saved(PICTURE, pnginfo=info)
    Path("a.png").write_bytes(
        with_last_chunk(data, b"zTXt", b"a\0\0" + zlib.compress(b"a" * 10**7))
    )
    assert read_image("a.png") == PICTURE
    assert open_image("a.png").info["parameters"].startswith(prompt)
    assert limit == PngImagePlugin.MAX_TEXT_CHUNK == 2**20


def test_a_large_profile_is_read():
    Image.new("RGB", (4, 4), P3_GREEN).save("a.png", icc_profile=P3 + bytes(2 * 10**6))
    assert read_image("a.png").getpixel((0, 0)) == pytest.approx(SRGB_GREEN, abs=1)


def test_beyond_the_limit_the_message_is_true():
    data, body = saved(PICTURE), b"history\0\0" + zlib.compress(b"a" * 33 * 10**6, 1)
    Path("a.png").write_bytes(once := with_last_chunk(data, b"zTXt", body))
    with pytest.raises(InputError, match=r"more text than Pillow takes\. Give the file's path"):
        read_image(Image.open("a.png"))
    Path("a.png").write_bytes(with_last_chunk(once, b"zTXt", body))
    with pytest.raises(InputError, match=r"a\.png: it holds over 64 MB of text.*without metadata"):
        read_image("a.png")


@pytest.mark.parametrize("stated", [{"icc_profile": P3}, P3_CODES])
def test_heic_is_read_upright_and_in_its_colours(stated):
    pillow_heif = pytest.importorskip("pillow_heif")
    image = Image.new("RGB", (64, 32), P3_GREEN)
    image.paste("black", (32, 0, 64, 32))
    heif = pillow_heif.from_pillow(image)
    heif.info.update(stated if "icc_profile" in stated else {})
    heif.save("a.heic", quality=95, exif=turned_by(6).tobytes(), **stated)
    picture = read_image("a.heic")
    assert picture.size == (32, 64) and "HEIF" not in Image.OPEN
    assert picture.getpixel((16, 8)) == pytest.approx(SRGB_GREEN, abs=3)
    Path("cut.heic").write_bytes(Path("a.heic").read_bytes()[:-40])
    with pytest.raises(InputError, match=r"Can't read cut\.heic"):
        read_image("cut.heic")


@pytest.mark.parametrize("brands", [b"heic\0\0\0\0mif1heic", b"mif1\0\0\0\0mif1heix"])
def test_without_the_extra_heic_is_named(monkeypatch, brands):
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    Path("a.jpg").write_bytes(b"\0\0\0\x18ftyp" + brands + bytes(100))
    with pytest.raises(InputError, match=r'a HEIC file.*pip install "ortdiffusion\[heic\]"'):
        read_image("a.jpg")


@pytest.mark.parametrize("read", [read_image, read_map, read_mask])
def test_a_webp_is_turned_upright(read):
    PICTURE.save("a.webp", lossless=True, exif=turned_by(8))
    assert np.array_equal(read("a.webp"), read(PICTURE.rotate(90, expand=True)))
    PICTURE.save("a.webp", lossless=True, exif=turned_by(2))
    assert np.array_equal(read("a.webp"), read(ImageOps.mirror(PICTURE)))
