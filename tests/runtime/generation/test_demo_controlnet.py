"""The demo's trained ControlNet, and control images as people save them."""

import logging
import sys

import numpy as np
import pytest
from PIL import Image, ImageOps

from ortdiffusion.errors import InputError, SetupError
from ortdiffusion.manifest import Manifest
from ortdiffusion.runtime.library import BUNDLED
from tests.support.measures import overlap, psnr
from tests.support.paths import EDGES, snapshot
from tests.support.runs import count, watch

CONTROL = {"controlnet": "demo-canny", "control_image": EDGES, "seed": 1}


@pytest.fixture(scope="module")
def frog(demo):
    return demo.generate("Draw a frog on white", **CONTROL)


def test_it_is_whole_and_small():
    Manifest.read(folder := BUNDLED["demo-canny"]).check_files(folder, hashes=True)
    assert sum(map(len, snapshot(folder).values())) <= 3e6


@pytest.mark.parametrize(
    ("outline", "asked"), [("cat", "apple"), ("rocket", "frog"), ("car", "fox")]
)
def test_the_demo_follows_another_subjects_outline(demo, outline, asked):
    pytest.importorskip("cv2")
    shape, own = (demo.generate(f"Draw a {n} on white", seed=1).image for n in (outline, asked))
    control = CONTROL | {"control_image": shape, "control_prep": "canny"}
    image = demo.generate(f"Draw a {asked} on white", **control).image
    assert overlap(image, shape) > 0.8 > 0.65 > overlap(own, shape)


def test_canny_takes_its_thresholds_and_a_record_keeps_them(demo, frog):
    cv2 = pytest.importorskip("cv2")
    control = CONTROL | {"control_image": frog.image, "steps": 2}
    edges = Image.fromarray(cv2.Canny(np.asarray(frog.image), 20, 40))
    expected = demo.generate("a dog", **control | {"control_image": edges}).image.tobytes()
    result = demo.generate("a dog", control_prep="Canny:20:40", **control)
    assert result.image.tobytes() == expected and b'["canny:20:40"]' in result.to_bytes()
    assert demo.generate("a dog", control_prep="canny", **control).image.tobytes() != expected
    for faulty in ("canny:20", "canny:a:b", "none:1:2"):
        with pytest.raises(InputError, match="canny:100:200"):
            demo.generate("a dog", control_prep=faulty, **control)


def test_fast_skips_it_too_and_keeps_the_picture(demo, frog):
    runs = watch(demo)
    assert psnr(demo.generate(frog.request, fast=True).image, frog.image) >= 30
    assert count(runs, "controlnet/model") == count(runs, "unet/stage.last") == 8
    runs.clear()
    demo.generate(frog.request, fast=True, control_end=0.5)
    assert count(runs, "unet/stage.last") == 9  # it runs where the span ends too


def white_on_clear(edges):
    image = Image.new("RGBA", edges.size, "white")
    image.putalpha(edges)
    return image


def rotated(edges):
    exif = Image.Exif()
    exif[0x0112] = 6
    edges.rotate(90).save("turned.png", exif=exif)
    return "turned.png"


@pytest.mark.parametrize(
    "saved",
    [
        lambda edges: edges.convert("P"),
        lambda edges: edges.convert("RGBA"),
        lambda edges: edges.convert("CMYK"),
        lambda edges: Image.fromarray(np.asarray(edges).astype(np.uint16) * 257),
        lambda edges: Image.fromarray(np.asarray(edges, np.float32) / 255),
        white_on_clear,
        rotated,
    ],
)
def test_any_way_of_saving_the_edges_gives_the_same_image(demo, frog, saved):
    result = demo.generate(frog.request, control_image=saved(Image.open(EDGES).convert("L")))
    assert np.array_equal(result.latents, frog.latents)


@pytest.mark.parametrize(
    ("picture", "options", "message"),
    [
        (Image.new("RGBA", (128, 128)), {}, "nothing to follow: it is one flat colour"),
        (ImageOps.pad(Image.open(EDGES), (256, 128)), {"width": 128, "height": 128}, "stretched"),
    ],
)
def test_a_doubtful_control_image_is_reported(demo, caplog, picture, options, message):
    with caplog.at_level(logging.WARNING):
        demo.generate("a frog", steps=1, **CONTROL | {"control_image": picture}, **options)
    assert message in caplog.text


def test_without_opencv_canny_names_its_extra_before_any_work(demo, monkeypatch):
    monkeypatch.setitem(sys.modules, "cv2", None)
    runs = watch(demo)
    with pytest.raises(SetupError, match=r"ortdiffusion\[canny\]"):
        demo.generate("a frog", control_prep="canny", **CONTROL)
    assert not runs
