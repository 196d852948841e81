"""Pictures and masks as people have them."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageOps

from ortdiffusion.errors import InputError
from ortdiffusion.imaging import read_image, read_mask

RAMP = Image.linear_gradient("L").resize((45, 27))
PICTURE = Image.merge("RGB", (RAMP, ImageOps.flip(RAMP), RAMP.point(lambda _: 90)))
MASK = Image.new("L", PICTURE.size)
MASK.paste(255, (10, 5, 30, 25))


def rotated_exif():
    exif = Image.Exif()
    exif[0x0112] = 6
    return exif


@pytest.mark.parametrize(
    ("name", "image", "options", "expected"),
    [
        ("a.jpg", PICTURE.rotate(90, expand=True), {"exif": rotated_exif()}, PICTURE),
        ("a.jpg", PICTURE.convert("CMYK"), {"icc_profile": b"damaged"}, PICTURE),
        ("a.webp", PICTURE, {}, PICTURE),
        ("really a png.jpg", PICTURE.convert("RGBA"), {"format": "PNG"}, PICTURE),
        ("a.png", PICTURE.quantize(), {}, PICTURE),
        ("a.png", RAMP, {}, RAMP),
        ("a.png", Image.fromarray(np.asarray(RAMP, np.uint16) * 257), {}, RAMP),
        ("a.tiff", Image.fromarray(np.asarray(RAMP, np.float32) / 255), {}, RAMP),
        ("a.png", Image.merge("LA", (MASK.point(lambda _: 0), MASK)), {}, ImageOps.invert(MASK)),
        ("a.gif", MASK.convert("P"), {"transparency": 0}, MASK.point(lambda _: 255)),
    ],
)
def test_pictures(name, image, options, expected):
    image.save(name, **options)
    gap = np.asarray(read_image(name), float) - np.asarray(expected.convert("RGB"))
    assert np.abs(gap).mean() < 4


@pytest.mark.parametrize(
    "mask",
    [
        MASK.convert("1"),
        MASK.convert("RGBA"),
        Image.merge("RGBA", (*PICTURE.split(), ImageOps.invert(MASK))),
        Image.merge("LA", (MASK.point(lambda _: 0), ImageOps.invert(MASK))),
        Image.merge("LA", (MASK.point(lambda _: 255), MASK)),
    ],
    ids=["bits", "opaque", "hole in the picture", "hole in black", "white strokes"],
)
def test_masks(mask):
    assert np.array_equal(read_mask(mask), MASK)


def layer(colour, alpha, opacity=255):
    image = Image.new("RGB", alpha.size, colour) if isinstance(colour, str) else colour
    return Image.merge("RGBA", (*image.convert("RGB").split(), alpha.point([0] + [opacity] * 255)))


def with_edge(image, opacity):
    alpha = Image.new("L", (image.width - 2, image.height - 2), 255)
    return Image.merge("LA", (image, ImageOps.expand(alpha, 1, opacity)))


@pytest.mark.parametrize("colour", ["white", "red", "black"])
@pytest.mark.parametrize("opacity", [5, 77, 128])
def test_faint_strokes_are_repainted_in_full_even_where_they_cross(colour, opacity, caplog):
    cross = Image.new("L", MASK.size)
    cross.paste(255, (20, 10, 40, 20))
    strokes = layer(colour, MASK, opacity)
    assert np.array_equal(read_mask(strokes), MASK)
    if opacity == 77:
        crossed = Image.alpha_composite(strokes, layer(colour, cross, opacity))
        assert np.array_equal(read_mask(crossed), np.maximum(MASK, cross))
    assert not caplog.text


@pytest.mark.parametrize("opacity", [0, 100, 200, 254])
def test_a_black_and_white_mask_may_have_a_soft_edge_or_be_translucent(opacity, caplog):
    large = MASK.resize((450, 270), Image.Resampling.NEAREST)
    for mask in (MASK, large):
        assert np.array_equal(read_mask(with_edge(mask, opacity)), mask)
    if opacity:
        assert np.array_equal(read_mask(layer(MASK, MASK.point([255] * 256), opacity)), MASK)
    assert not caplog.text


def test_white_strokes_may_have_a_dark_fringe():
    soft = MASK.resize((100, 60), Image.Resampling.BILINEAR)
    assert np.array_equal(read_mask(Image.merge("LA", (soft, soft))), soft)


def test_a_mask_with_two_readings_has_its_hole_repainted_with_a_warning(caplog):
    drawing = RAMP.point(lambda level: 255 * (level > 127))
    for mask in (layer(drawing, ImageOps.invert(MASK)), layer("red", ImageOps.invert(MASK), 200)):
        caplog.clear()
        assert np.array_equal(read_mask(mask), MASK) and "two ways" in caplog.text


@pytest.mark.parametrize("scale", [1, 20])
def test_pixels_outside_the_mask_come_back_at_any_size(demo, scale):
    picture = PICTURE.resize((45 * scale, 27 * scale))
    result = demo.generate("a dog", image=picture, mask=MASK, steps=2, seed=1)
    changed = (np.asarray(result.image) != np.asarray(picture)).any(2)
    assert changed[6 * scale : 24 * scale, 11 * scale : 29 * scale].mean() > 0.99
    assert not changed[np.asarray(MASK.resize(picture.size, Image.Resampling.BILINEAR)) == 0].any()
    assert (result.request.width, result.request.height) == {1: (40, 24), 20: (160, 96)}[scale]
    assert demo.generate(result.request).image == result.image


def test_one_side_keeps_the_proportions_and_strength_skips_steps(demo):
    steps = list(demo.stream("a dog", image=PICTURE, height=64, steps=10, strength=0.35))
    assert (len(steps), steps[-1].total, steps[-1].result.image.size) == (3, 3, (104, 64))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mask": MASK}, "`mask` needs"),
        ({"strength": 0.5}, "`strength` needs"),
        ({"image": PICTURE, "strength": 0.01}, "leaves none"),
        ({"image": PICTURE, "mask": Image.new("L", (4, 4))}, "marks nothing"),
        ({"image": np.zeros((8, 8, 3))}, "path or a PIL image"),
        ({"image": "absent.png"}, "Can't read absent.png"),
        ({"image": PICTURE, "mask": "cut.jpg"}, "Can't read cut.jpg"),
    ],
)
def test_bad_input(demo, options, message):
    PICTURE.save("cut.jpg")
    Path("cut.jpg").write_bytes(Path("cut.jpg").read_bytes()[:-100])
    with pytest.raises(InputError, match=message):
        demo.generate("a dog", **options)


def test_a_record_names_the_picture_but_not_its_folder(cli, tmp_path):
    PICTURE.save(tmp_path / "start.png")
    flags = ("--image", tmp_path / "start.png", "--provider", "cpu")
    out = cli(
        "generate", "a dog", "--steps", 4, "--strength", 0.5, "-o", "a.png", "--json", *flags
    )[1]
    assert json.loads(out)["request"]["strength"] == 0.5
    assert tmp_path.name.encode() not in Path("a.png").read_bytes()
    assert "made from 'start.png'" in cli("generate", "--from", "a.png")[2]
    assert cli("generate", "--from", "a.png", "-o", "b.png", *flags)[0] == 0
    assert Path("a.png").read_bytes() == Path("b.png").read_bytes()
