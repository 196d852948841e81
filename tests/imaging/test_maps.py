"""Control images: their range, and drawings in dark lines."""

import io
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFilter, ImageOps

from ortdiffusion import add_on_info
from ortdiffusion.imaging import read_image, read_map, read_mask
from ortdiffusion.imaging.masks import as_edge_map
from tests.support.image_files import turned_by, wide_png, with_last_chunk
from tests.support.pictures import photo

SHARES = np.linspace(0, 1, 64 * 48).reshape(48, 64)
LINES = Image.new("L", (128, 128))
ImageDraw.Draw(LINES).polygon([(20, 100), (64, 15), (110, 100)], outline=255, width=2)


def gap(image, shares):
    return np.abs(np.asarray(image.convert("L")) - shares * 255).max()


@pytest.mark.parametrize(
    ("black", "white", "kind"),
    [
        *((0, top, "f4") for top in (1, 1.3, 255, 65535, 0.02)),
        *((0.4, 1.2, "f4"), (2, 9.5, "f4"), (140.5, 160, "f4"), (-1, 1, "f4"), (-30, -2, "f4")),
        *((0, top, "u2") for top in (255, 1023, 4095, 16383, 65535)),
        *((3100, 3900, "u2"), (-0.5, 4, "f4")),
        *((0, 255, "i4"), (0, 2**24, "i4"), (-500, 4000, "i4"), (0, 2**31 - 1, "i4")),
    ],
)
def test_a_map_keeps_its_range(black, white, kind):
    Image.fromarray((black + SHARES * (white - black)).astype(kind)).save("a.tif")
    assert gap(read_map("a.tif"), SHARES) <= 1
    assert gap(read_mask("a.tif"), SHARES) <= 1


@pytest.mark.parametrize(("top", "kind"), [(1, "f4"), (255, "f4"), (4095, "u2"), (65535, "u2")])
def test_a_map_within_a_usual_range_is_not_stretched(top, kind):
    shares = 0.2 + 0.7 * SHARES
    assert gap(read_map(Image.fromarray((shares * top).astype(kind))), shares) <= 1


def test_a_dim_picture_stays_dim():
    dim = Image.fromarray((SHARES * 0.4).astype("f4"))
    assert gap(read_image(dim), SHARES * 0.4) <= 1
    assert gap(read_image(Image.fromarray((SHARES * 4095).astype("u2"))), SHARES / 16) <= 1


@pytest.mark.parametrize("top", [1, 255])
def test_the_ringing_of_a_resized_edge_map_is_cut_off(top):
    lines = Image.fromarray(np.asarray(LINES, "f4") * (top / 255))
    shares = np.asarray(large := lines.resize((300, 300), Image.Resampling.LANCZOS)) / top
    assert shares.min() < -0.1 and shares.max() > 1.1
    assert gap(read_map(large), shares.clip(0, 1)) <= 1


def test_gaps_and_an_endless_background_leave_the_rest_its_range():
    depth, expected = (3 + SHARES * 5).astype("f4"), SHARES.copy()
    depth[10:20], depth[20], depth[21] = 1e10, np.inf, np.nan
    expected[10:21], expected[21] = 1, 0
    assert gap(read_map(Image.fromarray(depth)), expected) <= 1


@pytest.mark.parametrize("channels", [2, 3, 4])
def test_twelve_bits_in_a_colour_png(channels):
    values = np.repeat((SHARES * 4095).round()[..., None], channels, 2)
    values[..., -1] = 65535 if channels != 3 else values[..., -1]
    data = with_last_chunk(wide_png(values), b"eXIf", turned_by(3).tobytes()[6:])
    Path("a.png").write_bytes(data)
    own = Image.open(io.BytesIO(data))
    for source in ("a.png", own, own):
        assert gap(read_map(source), 1 - SHARES) <= 1


@pytest.mark.parametrize("options", [{}, {"byteorder": ">"}, {"compression": "zlib"}])
def test_ten_bits_in_a_colour_tiff(options):
    shares = np.stack([SHARES, 1 - SHARES, SHARES / 2], 2)
    pytest.importorskip("tifffile").imwrite("a.tif", (shares * 1023).astype("u2"), **options)
    assert np.abs(np.asarray(read_map("a.tif")) - shares * 255).max() <= 1


def drawn_with(pen, ground):
    return Image.composite(
        Image.new("RGBA", LINES.size, pen), Image.new("RGBA", LINES.size, ground), LINES
    )


@pytest.mark.parametrize(
    ("pen", "ground"),
    [("black", "white"), ("grey", "ivory"), ("blue", "#ddd"), ("black", 0), ("#224", 0)],
)
def test_a_drawing_becomes_white_lines_on_black(pen, ground):
    assert as_edge_map(drawn_with(pen, ground), is_for_edges=False) == LINES.convert("RGB")


def test_the_grain_of_paper_becomes_black():
    grain = np.random.default_rng(0).normal(215, 5, (128, 128))
    scan = Image.fromarray((grain - np.asarray(LINES) * 0.6).astype("u1")).convert("RGB")
    edges, is_line = np.asarray(as_edge_map(scan, is_for_edges=False))[..., 0], np.array(LINES) > 0
    assert edges[~is_line].mean() < 1 and edges[is_line].min() > 180


def test_other_maps_stay_as_they_are():
    near_wall = Image.new("L", (128, 128), 250)
    ImageDraw.Draw(near_wall).rectangle((40, 30, 90, 100), fill=40)
    floor = Image.fromarray((150 + SHARES * 105).astype("u1"))
    floor.paste(60, (30, 0, 32, 48))
    maps = [LINES, near_wall, near_wall.filter(ImageFilter.BoxBlur(4)), floor, photo(64, 64)]
    maps += [drawn_with("black", (128, 128, 255)), drawn_with("white", 0), drawn_with("red", 0)]
    for each in (*maps, Image.new("L", (8, 8), 255), Image.new("RGBA", (8, 8))):
        assert as_edge_map(read_map(each), is_for_edges=False) is None


def test_an_outline_steers_as_its_edge_map_unless_the_controlnet_takes_shades(demo, caplog):
    def steered(image, controlnet="demo-canny"):
        options = {"steps": 2, "seed": 1, "width": 32, "height": 32}
        return demo.generate("a frog", controlnet=controlnet, control_image=image, **options).image

    thick = LINES.filter(ImageFilter.MaxFilter(15))
    assert steered(ImageOps.invert(thick)) == steered(thick)
    assert steered(drawn_with("black", 0)) == (expected := steered(LINES))
    assert "turned into white ones on black" in caplog.text
    for name in ("mine", "tile", "qr-code"):
        manifest = (
            shutil.copytree(add_on_info("demo-canny").folder, Path(name)) / "ortdiffusion.json"
        )
        manifest.write_text(manifest.read_text().replace("demo-canny-source", "a.pth"))
        assert (steered(ImageOps.invert(LINES), manifest.parent) == expected) == (name == "mine")
