"""Strokes on a clear layer, and holes in a filled one."""

import io

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageOps

from ortdiffusion.imaging.masks import marked_part
from tests.support.image_files import saved
from tests.support.pictures import mask_of, photo

SIZE = (160, 120)
STROKES = Image.new("L", SIZE)
ImageDraw.Draw(STROKES).line([(0, 30), (90, 50), (40, 90), (130, 119)], 255, 18)
HOLE = mask_of(SIZE, (30, 20, 140, 105))  # over half of the layer


def layer(fill, alpha):
    image = Image.new("RGB", SIZE, fill) if isinstance(fill, str) else fill.copy()
    image.putalpha(alpha)
    return Image.alpha_composite(Image.new("RGBA", SIZE), image)


@pytest.mark.parametrize("colour", ["black", "white", "#b400ff", "lime", "grey"])
@pytest.mark.parametrize("opacity", [160, 255])
def test_strokes_of_any_colour_mark_the_strokes(colour, opacity, caplog):
    for part in (STROKES, HOLE):
        strokes = layer(colour, part.point([0] + [opacity] * 255))
        for picture in (None, Image.new("RGB", SIZE, colour)):
            assert np.array_equal(marked_part(strokes, picture), part)
    assert not caplog.text


def test_strokes_may_be_in_several_colours_resized_or_lossy():
    paints = Image.new("RGB", SIZE, "red")
    paints.paste("blue", (0, 0, 160, 45))
    paints.paste("black", (0, 90, 160, 120))
    lossy = Image.open(io.BytesIO(saved(layer("#cc3232", STROKES), "webp", quality=80)))
    for strokes in (layer(paints, STROKES), layer(paints, STROKES).resize((400, 300)), lossy):
        assert np.array_equal(marked_part(strokes, photo(*SIZE)), strokes.getchannel("A"))


@pytest.mark.parametrize("fill", ["black", "red", photo(*SIZE)])
@pytest.mark.parametrize("hole", [STROKES, HOLE])
def test_a_hole_in_a_filled_layer_marks_the_hole(fill, hole, caplog):
    assert np.array_equal(marked_part(layer(fill, ImageOps.invert(hole))), hole)
    assert not caplog.text


def test_a_cut_out_marks_its_erased_background():
    cartoon = Image.new("RGB", SIZE, "orange")
    cartoon.paste("brown", (0, 0, 80, 120))
    for subject, picture in ((photo(*SIZE), None), (cartoon, cartoon.resize((320, 240)))):
        assert np.array_equal(marked_part(layer(subject, HOLE), picture), ImageOps.invert(HOLE))


@pytest.mark.parametrize(
    ("colour", "painted", "marks"),
    [
        ("white", ImageOps.invert(HOLE), "painted"),
        ("red", mask_of(SIZE, (0, 70, 160, 120)), "painted"),
        ("black", mask_of(SIZE, (0, 50, 160, 120)), "transparent"),
    ],
)
def test_a_doubtful_mask_says_how_it_was_read(colour, painted, marks, caplog):
    expected = painted if marks == "painted" else ImageOps.invert(painted)
    assert np.array_equal(marked_part(layer(colour, painted)), expected)
    assert f"its {marks} part is repainted" in caplog.text
