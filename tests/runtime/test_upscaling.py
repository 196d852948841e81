"""`upscale`, as a function and as a command."""

import dataclasses
import io
import json
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageCms, PngImagePlugin

from ortdiffusion import upscale
from ortdiffusion.errors import CancelledError, InputError, OutOfMemoryError
from ortdiffusion.imaging import read_image
from ortdiffusion.interop.metadata import read_record
from ortdiffusion.runtime import upscaling
from ortdiffusion.runtime.engine.sessions import Session
from ortdiffusion.runtime.tiles import with_margins
from tests.interop.test_foreign import COMFY, INVOKE, LINE, SWARM
from tests.support import image_files as files
from tests.support.measures import psnr
from tests.support.pictures import photo
from tests.support.processes import linux_only

pytest.importorskip("torch")
from tests.support import upscalers

QUICK = {"slim": False, "validate": "none"}
CPU = ("--provider", "cpu")
FORMATS = ("png", "jpg", "webp")
PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()


@pytest.fixture(scope="module")
def compact(small, exported):
    return exported(small(upscalers.write_compact), **QUICK)


@pytest.fixture(scope="module")
def x2(small, exported):
    return exported(small(upscalers.write_x2), **QUICK)


@pytest.fixture
def runs(monkeypatch):
    """A list that gets each run's height and width. Those over `runs.room` pixels fail."""

    class Runs(list):
        room = np.inf

    def watched(session, values, *others):
        seen.append(values["image"].shape[2:])
        if np.prod(seen[-1]) > seen.room:
            raise RuntimeError("Failed to allocate memory for requested buffer")
        return run(session, values, *others)

    seen, run = Runs(), Session.run
    monkeypatch.setattr(Session, "run", watched)
    return seen


def enlarged(image, model, **options):
    return upscale(image, model, provider="cpu", **options)


def write_deep(folder):
    return upscalers.save(folder / "deep.pth", upscalers.esrgan(blocks=23, features=8, growth=4))


@pytest.mark.parametrize(
    ("write", "weights", "size"),
    [
        (write_deep, {"blocks": 23, "features": 8, "growth": 4}, (101, 75)),
        (upscalers.write_x2, {"unshuffle": 2}, (203, 151)),
    ],
)
def test_equal_tiles_agree_with_the_whole(small, exported, monkeypatch, runs, write, weights, size):
    model, image = exported(small(write), **QUICK), photo(*size)
    whole = upscalers.upscale(upscalers.esrgan(**weights), image)
    monkeypatch.setattr(upscaling, "TILE", 64)
    assert psnr(enlarged(image, model).image, whole) > 50
    assert (len(runs), len(set(runs))) == (6, 1)
    monkeypatch.setattr(upscaling, "MARGIN", 0)
    assert psnr(enlarged(image, model).image, whole) < 50


@pytest.mark.parametrize("tile", [48, 113, 256])
def test_tiles_cover_any_length_once_and_keep_their_margins(tile):
    for length in (*range(1, 700), 2048, 8191):
        spans = [(whole.rows, kept.rows) for whole, kept in with_margins(length, 1, tile, 16)]
        assert [kept.start for _, kept in spans] + [length] == [0] + [k.stop for _, k in spans]
        (size,) = {span.stop - span.start for span, _ in spans}
        assert size <= tile
        for span, kept in spans:
            assert span.start == 0 or kept.start - span.start >= 16
            assert span.stop == length or span.stop - kept.stop >= 16


@pytest.mark.parametrize("size", [(1, 1), (1, 5), (3, 2)])
def test_tiny_pictures(compact, x2, size):
    image = photo(*size, mode="RGBA")
    assert enlarged(image, x2).image.size == (2 * size[0], 2 * size[1])
    whole = upscalers.upscale(upscalers.compact(), photo(*size))
    assert np.abs(np.asarray(enlarged(photo(*size), compact).image, int) - whole).max() <= 1


def test_too_little_memory_gives_smaller_tiles_and_at_last_an_error(compact, runs, caplog):
    image, runs.room = photo(150, 120), 80 * 80
    assert psnr(enlarged(image, compact).image, upscalers.upscale(upscalers.compact(), image)) > 50
    assert "smaller tiles" in caplog.text
    runs.room = 100
    with pytest.raises(OutOfMemoryError, match="even in small tiles"):
        enlarged(image, compact)


def test_a_provider_that_compiles_loads_one_shape(compact, table, monkeypatch):
    table["cpu"], loads = dataclasses.replace(table["cpu"], static_shapes=True), []
    load = Session.__init__
    monkeypatch.setattr(Session, "__init__", lambda *a: loads.append(a[1].sizes) or load(*a))
    image = photo(515, 37)
    assert psnr(enlarged(image, compact).image, upscalers.upscale(upscalers.compact(), image)) > 50
    assert loads == [{"batch": 1, "height": 37, "width": 193}]


def test_openvino_gives_the_same_picture(compact, x2, monkeypatch):
    if not (python := os.environ.get("ORTDIFFUSION_OPENVINO_PYTHON")):
        pytest.skip("ORTDIFFUSION_OPENVINO_PYTHON names no Python that has the [openvino] extra")
    monkeypatch.setenv("ORTDIFFUSION_CACHE", "cache")
    photo(40, 30).save("a.png")
    for model in (compact, x2):
        flags = ["-m", model, "-o", "b.png", "--provider", "openvino"]
        subprocess.run([python, "-m", "ortdiffusion", "upscale", "a.png", *flags], check=True)
        assert psnr(Image.open("b.png"), enlarged("a.png", model).image) > 60


@pytest.mark.parametrize("hidden", [(0, 0, 0), (0, 255, 0)])
def test_hidden_colour_leaves_no_fringe(x2, hidden):
    alpha = (
        Image.radial_gradient("L").resize((41, 37)).point(lambda v: min(max(640 - 5 * v, 0), 255))
    )
    plain = Image.new("RGB", alpha.size, (240, 120, 200))
    cut_out = Image.composite(
        plain, Image.new("RGB", alpha.size, hidden), alpha.point([0] + [255] * 255)
    )
    cut_out.putalpha(alpha)
    result = enlarged(cut_out, x2).image
    assert psnr(result.convert("RGB"), enlarged(plain, x2).image) > 50
    assert psnr(result.getchannel("A").reduce(2), alpha) > 35
    assert (result.getpixel((0, 0))[3], result.getpixel((41, 37))[3]) == (0, 255)


def test_a_faint_dark_rim_is_not_made_stronger(compact):
    """Drawing on transparent black leaves such a rim."""
    image = Image.new("RGBA", (16, 16))
    image.paste((20, 20, 20, 20), (4, 4, 12, 12))
    image.paste("white", (5, 5, 11, 11))
    plain = enlarged(Image.new("RGB", image.size, "white"), compact).image
    assert enlarged(image, compact).image.convert("RGB").tobytes() == plain.tobytes()


def test_each_edge_is_continued_by_its_own_colour(compact):
    image = Image.new("RGBA", (64, 16))
    for left, colour in ((4, "red"), (44, "blue")):
        image.paste(colour, (left, 4, left + 16, 12))
    result = np.asarray(enlarged(image, compact).image, int)
    for half, colour in ((slice(128), "red"), (slice(128, None), "blue")):
        plain = np.asarray(enlarged(Image.new("RGB", image.size, colour), compact).image)
        opacity = result[:, half, 3:] / 255
        assert np.abs((result[:, half, :3] - plain[:, half]) * opacity).max() <= 2


GREY = photo(20, 12, mode="L")


@pytest.mark.parametrize(
    ("image", "name", "options", "mode"),
    [
        (GREY, "a.png", {}, "L"),
        (GREY.convert("1"), "a.png", {}, "L"),
        (photo(20, 12, mode="RGBA").convert("LA"), "a.png", {}, "LA"),
        (photo(20, 12, mode="P"), "a.gif", {}, "RGB"),
        (photo(20, 12, mode="P"), "a.png", {"transparency": 255}, "RGBA"),
        (photo(20, 12, mode="CMYK"), "a.tif", {}, "RGB"),
    ],
)
def test_other_colour_modes(compact, image, name, options, mode):
    image.save(name, **options)
    result = enlarged(name, compact)
    expected = enlarged(Image.open(name).convert("RGBA"), compact).image.convert(mode)
    assert (result.image.mode, result.image.tobytes()) == (mode, expected.tobytes())
    assert result.image.info == {}
    for suffix in FORMATS:
        assert Image.open(result.save(f"out.{suffix}")).size == (80, 48)


@pytest.mark.parametrize(("top", "channels"), [(65535, 1), (4095, 1), (65535, 3)])
def test_sixteen_bit_grey_stays_so(compact, top, channels):
    values = (np.asarray(GREY) / 255 * (top - 1)).round()
    Path("a.png").write_bytes(files.wide_png(np.repeat(values[..., None], channels, 2)))
    result = Image.open(enlarged("a.png", compact).save("b.png"))
    assert result.mode == "I;16" and len(np.unique(result)) > 1000
    assert np.abs(np.asarray(result) / top * 255 - enlarged(GREY, compact).image).max() < 1.5


def test_eight_bits_in_a_wider_file_are_not_refused(compact):
    Path("a.png").write_bytes(files.wide_png(np.asarray(photo(8, 8), np.uint16) * 257))
    assert enlarged("a.png", compact).image == enlarged(photo(8, 8), compact).image
    assert enlarged(GREY.convert("I"), compact).image == enlarged(GREY, compact).image


@pytest.mark.parametrize(
    ("source", "options", "plays"),
    [("gif", {"loop": 2}, 3), ("gif", {}, 1), ("png", {"loop": 0}, 0), ("webp", {"loop": 4}, 4)],
)
def test_an_animation_keeps_its_frames_and_timing(compact, source, options, plays):
    Path("clip").write_bytes(data := files.animation(source, **options))
    reports, own = [], Image.open(io.BytesIO(data))
    for image in ("clip", own):
        result = enlarged(image, compact, on_progress=lambda *counts: reports.append(counts))
        assert [frame.size for frame in result.frames] == [(48, 32)] * 3
        for target in ("png", "webp"):
            assert files.frames_in(result.to_bytes(target)) == (files.ANIMATION, plays)
    assert (reports[-1], own.tell()) == ((3, 3), 0)
    with pytest.raises(InputError, match="a JPEG can't hold"):
        result.save("a.jpg")
    own.seek(1)
    assert enlarged(own, compact).image == enlarged(own.copy(), compact).image


def test_a_transparent_animation_leaves_no_trail(compact):
    frames = [Image.new("RGBA", (16, 8)) for _ in range(2)]
    for left, frame in zip((0, 8), frames, strict=True):
        frame.paste("red", (left, 0, left + 8, 8))
    frames[0].save("a.gif", save_all=True, append_images=frames[1:], disposal=2, duration=40)
    for name in ("b.png", "b.webp"):
        (result := Image.open(enlarged("a.gif", compact).save(name))).seek(1)
        assert [result.getpixel((x, 16))[3] for x in (8, 56)] == [0, 255]


def test_a_phones_jpeg_with_a_second_image_is_no_animation(compact):
    photo(8, 8).save("a.jpg", "mpo", save_all=True, append_images=[Image.new("RGB", (4, 4))])
    result = enlarged("a.jpg", compact, image_format="jpeg")
    assert (result.frames, Image.open(result.save("b.jpg")).size) == ((), (32, 32))


@pytest.mark.parametrize(
    ("data", "output", "message"),
    [
        (files.animation("gif"), "b.jpg", "3 frames, which a JPEG can't hold"),
        (files.animation("tiff"), "b.png", "3 separate images"),
        (files.wide_png(np.full((4, 4, 1), 1000)), "b.webp", "only a PNG can hold"),
        (files.wide_png(np.arange(48).reshape(4, 4, 3)), "b.png", "16-bit colour"),
        (files.wide_png(np.arange(32).reshape(4, 4, 2)), "b.png", "or transparency"),
        (files.saved(Image.new("F", (4, 4), 0.3), "tiff"), "b.png", "32 bits"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_would_be_lost_is_refused_before_any_work(cli, compact, runs, data, output, message):
    Path("a").write_bytes(data)
    status, _, messages = cli("upscale", "a", "-m", compact, "-o", output, *CPU)
    assert (status, runs, Path(output).exists()) == (2, [], False)
    assert message in " ".join(messages.split())


def test_the_command_keeps_the_frames_in_a_folder_too(cli, compact):
    Path("a.gif").write_bytes(files.animation("gif", loop=0))
    assert cli("upscale", "a.gif", "-m", compact, *CPU)[0] == 0
    assert files.frames_in(Path("a-x4.png").read_bytes()) == (files.ANIMATION, 0)


@pytest.mark.parametrize("source", ["png", "jpeg", "webp", "tiff"])
def test_a_place_is_dropped_wherever_it_is_written(compact, source):
    Path("a").write_bytes(data := files.with_a_place(photo(8, 8), source, f"a dog\n{LINE}"))
    result = enlarged("a", compact)
    assert files.has_the_place(data)
    assert result.image.info == ({} if source == "tiff" else {"parameters": f"a dog\n{LINE}"})
    assert not any(files.has_the_place(result.to_bytes(target)) for target in FORMATS)


@pytest.mark.parametrize("comment", [files.PLACE, json.dumps({"lat": files.PLACE})])
def test_a_comment_is_kept_only_if_it_is_a_record(compact, comment):
    photo(8, 8).save("a.jpg", comment=comment)
    assert enlarged("a.jpg", compact).image.info == {}


@pytest.mark.parametrize(
    ("image", "options"),
    [
        (GREY, {"icc_profile": files.LINEAR_GREY}),
        (GREY, {"pnginfo": files.chunks(gAMA=(100_000).to_bytes(4))}),
        (photo(20, 12), {"pnginfo": files.chunks(cICP=bytes([12, 13, 0, 1]))}),
        (photo(20, 12, mode="P"), {"icc_profile": files.P3}),
    ],
)
def test_the_result_looks_as_the_original_in_every_format(compact, image, options):
    image.save("a.png", **options)
    plain = enlarged(image, compact).image
    plain.info = {"icc_profile": files.LINEAR_GREY if image.mode == "L" else files.P3}
    expected, result = np.mean(read_image(plain), (0, 1)), enlarged("a.png", compact)
    for target in FORMATS:
        seen = np.mean(read_image(result.save(f"b.{target}")), (0, 1))
        assert np.abs(seen - expected).max() < 3  # JPEG and WebP are lossy


@pytest.mark.parametrize("source", FORMATS)
def test_it_is_turned_upright_once_and_keeps_its_profile(compact, source):
    exif = Image.Exif()
    exif.update({ExifTags.Base.Orientation: 6, ExifTags.Base.ImageDescription: "A CAMERA"})
    photo(20, 12).save(f"in.{source}", exif=exif, icc_profile=PROFILE)
    result = enlarged(f"in.{source}", compact)
    upright = Image.fromarray(np.rot90(Image.open(f"in.{source}"), -1))
    assert result.image.tobytes() == enlarged(upright, compact).image.tobytes()
    for suffix in FORMATS:
        saved = Image.open(io.BytesIO(result.to_bytes(suffix)))
        assert (saved.size, saved.info["icc_profile"]) == ((48, 80), PROFILE)
        assert ExifTags.Base.Orientation not in saved.getexif()
        assert "ortdiffusion" not in saved.info


@pytest.mark.parametrize(
    ("mode", "space", "kept_in"), [("L", b"GRAY", ["png", "jpg"]), ("CMYK", b"CMYK", [])]
)
def test_a_profile_is_kept_only_with_its_own_colour_space(compact, mode, space, kept_in):
    photo(8, 8, mode=mode).save("in.jpg", icc_profile=PROFILE[:16] + space + PROFILE[20:])
    result = enlarged("in.jpg", compact)
    kept = [s for s in FORMATS if Image.open(result.save(f"out.{s}")).info.get("icc_profile")]
    assert kept == kept_in


def with_texts(**texts):
    chunks = PngImagePlugin.PngInfo()
    for name, text in texts.items():
        chunks.add_text(
            name, text if isinstance(text, str) else json.dumps(text, ensure_ascii=False)
        )
    photo(8, 8).save("in.png", pnginfo=chunks)
    return Path("in.png")


def assert_record_lasts(source, model):
    """Through each format, and from there through each again."""
    record, result = read_record(source), enlarged(source, model)
    for first in FORMATS:
        again = enlarged(Image.open(result.save(f"first.{first}")), model)
        assert read_record(Path(f"first.{first}")) == record
        for second in FORMATS:
            assert read_record(again.save(f"second.{second}")) == record


def test_our_record_lasts(demo, x2):
    drawn = demo.generate("a dog, 犬", steps=1, width=32, height=32)
    assert_record_lasts(drawn.save("in.png"), x2)


@pytest.mark.parametrize(
    "texts",
    [
        {"parameters": f"a dog, 犬\nNegative prompt: café\n{LINE}"},
        {"prompt": json.dumps(COMFY).replace("dog", "dog é 🐕"), "workflow": {"nodes": []}},
        {"invokeai_metadata": INVOKE},
        {"parameters": SWARM},
    ],
)
def test_other_programs_records_last(x2, texts):
    assert_record_lasts(source := with_texts(**texts), x2)
    assert Image.open(enlarged(source, x2).save("out.png")).text == Image.open(source).text


def test_the_web_uis_jpeg_becomes_a_png_that_it_reads(x2):
    enlarged(with_texts(parameters=f"a dog\n{LINE}"), x2).save("a.jpg")
    assert Image.open(enlarged("a.jpg", x2).save("a.png")).text == {"parameters": f"a dog\n{LINE}"}


def test_a_jpeg_says_what_it_has_no_room_for(x2, caplog):
    source = with_texts(prompt=COMFY, workflow={"notes": "a" * 70_000})
    assert read_record(enlarged(source, x2).save("a.jpg")) == read_record(source)
    assert "ComfyUI workflow" in caplog.text


def test_progress_and_cancelling(compact, runs):
    reports, cancel = [], threading.Event()
    enlarged(photo(500, 8), compact, on_progress=lambda *counts: reports.append(counts))
    assert reports == [(0, 3), (1, 3), (2, 3), (3, 3)]
    runs.clear()
    with pytest.raises(CancelledError):
        enlarged(photo(500, 8), compact, cancel=cancel, on_progress=lambda n, _: n and cancel.set())
    assert len(runs) == 1


@pytest.mark.parametrize(
    ("image", "options", "message"),
    [
        (
            Image.new("L", (2049, 8)),
            {},
            r"8196 x 32.* to 2048 a side, or use an upscaler of a lower",
        ),
        (Image.new("L", (8, 5000)), {}, r"to 2048 a side\.$"),
        ("absent.png", {}, "Can't read absent.png"),
        (np.zeros((8, 8, 3)), {}, "a path or a PIL image"),
        (GREY, {"model": "demo"}, "demo isn't an upscaler"),
        (GREY, {"threads": 0}, "`threads` must be"),
        (GREY, {"on_progress": 3}, "on_progress must be"),
    ],
)
def test_bad_input_is_refused_before_any_work(compact, runs, image, options, message):
    with pytest.raises(InputError, match=message):
        enlarged(image, **{"model": compact} | options)
    assert runs == []


def test_the_command_writes_new_files_that_info_and_from_read(cli, compact, demo):
    drawn = demo.generate("a dog", steps=1, width=32, height=32)
    before = drawn.save("in/dog.png").read_bytes()
    printed = [cli("upscale", "in/dog.png", "-m", compact, *CPU)[1] for _ in range(2)]
    printed += [
        cli("upscale", "in/dog.png", "-m", compact, "-o", o, *CPU)[1] for o in ("big/", "b.jpg")
    ]
    names = ["in/dog-x4.png", "in/dog-x4-2.png", "big/dog-x4.png", "b.jpg"]
    assert printed == [f"{Path(name)}\n" for name in names]
    assert Path("in/dog.png").read_bytes() == before
    assert Image.open(names[0]).tobytes() == enlarged(drawn.image, compact).image.tobytes()
    assert "a dog" in cli("info", "b.jpg")[1]
    assert cli("generate", "--from", names[0], "-o", "again.png", *CPU)[0] == 0
    assert Image.open("again.png").tobytes() == drawn.image.tobytes()


def test_the_command_takes_the_newest_upscaler(cli, small, runs):
    GREY.save("a.png")
    status, _, messages = cli("upscale", "a.png")
    assert status == 2
    assert "ortdiffusion export RealESRGAN_x4plus.pth" in messages
    for write in (upscalers.write_compact, upscalers.write_x2):
        cli("export", small(write), "--validate", "none", "--no-slim", *CPU)
    status, _, messages = cli("upscale", "a.png", "-o", "a.gif")
    assert (status, runs) == (2, [])
    assert cli("upscale", "a.png", *CPU)[:2] == (0, "a-x2.png\n")


_WITHOUT_TORCH = """
import signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
sys.modules.update(torch=None, onnx=None)
from ortdiffusion.cli import main
from ortdiffusion.runtime.engine.sessions import Session
run = Session.run
Session.run = lambda *given: print(flush=True) or run(*given)
main()
"""


@linux_only
def test_ctrl_c_loses_nothing_and_torch_is_not_needed(compact):
    Image.new("RGB", (2048, 2048)).save("a.png")
    Path("b.png").write_text("earlier")
    arguments = ["upscale", "a.png", "-m", compact, "-o", "b.png", "--threads", "1", *CPU]
    command = [sys.executable, "-c", _WITHOUT_TORCH, *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as child:
        assert child.stdout.readline() == child.stdout.readline() == b"\n"  # a tile is done
        child.send_signal(signal.SIGINT)
        assert (child.wait(), child.stderr.read()) == (130, b"")
    assert (sorted(p.name for p in Path().iterdir()), Path("b.png").read_text()) == (
        ["a.png", "b.png"],
        "earlier",
    )
