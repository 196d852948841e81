"""Images remember how they were made."""

import dataclasses
import random
from pathlib import Path

import pytest
from PIL import Image, PngImagePlugin

from ortdiffusion import Request
from ortdiffusion.errors import InputError
from ortdiffusion.interop.metadata import read_record
from ortdiffusion.interop.records import Record
from ortdiffusion.interop.webui import read_parameters, write_parameters
from ortdiffusion.runtime.results import save_image
from tests.support.texts import PROMPTS, prompt_files

PIECES = [
    *'\n\r\0\t ,:"\\(){}aé犬🐕\u2028',
    "Steps: 5, ",
    "Seed: 1, ",
    "Negative prompt: ",
    "Size: ",
]
SETTINGS = {"steps": 7, "seed": 2**64 - 1, "guidance": 0.1 + 0.2, "width": 8, "height": 16}
SETTINGS |= {"sampler": "dpmpp-2m", "schedule": "karras", "clip_skip": 2}
PIXELS = Image.new("RGB", (8, 16))


def texts(count):
    rng = random.Random(0)
    return ["".join(rng.choices(PIECES, k=rng.randrange(15))) for _ in range(count)]


@pytest.mark.parametrize("extension", ["png", "jpg", "webp"])
def test_any_text_comes_back_exactly(extension):
    path, many = Path(f"image.{extension}"), texts(200)
    for prompt, negative in zip(many, [None, *many[:0:-1]], strict=True):
        record = Record(Request(prompt, negative=negative, **SETTINGS), f"m{prompt}")
        save_image(PIXELS, path, record)
        assert read_record(path) == record


def test_no_prompt_changes_what_the_web_ui_reads_as_settings():
    for prompt in texts(1000):
        request = Request(prompt, **SETTINGS)
        read = read_parameters(write_parameters(Record(request, prompt or "m")))
        assert dataclasses.replace(read.request, prompt=prompt) == request
        assert (read.model, read.unhonoured) == (prompt or "m", {})
        assert read.request.prompt.lower().split() == prompt.lower().replace("\0", " ").split()


def test_any_text_can_be_read_as_parameters():
    hard = [unit * 20_000 for unit in ("a", " ", 'a: "', "a: ,", '\\"', "a ")]
    for text in (*texts(2000), *hard):
        assert read_parameters(text).request.rng == "cuda"


@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_the_web_uis_own_text(line_end):
    lines = (
        "a (dog:1.2),",
        "Steps: many",
        "Negative prompt: blurry",
        "dark",
        "Steps: 25, Sampler: DPM++ 2M, Schedule type: Karras, CFG scale: 7, Seed: 42, "
        "Size: 512x768, Model hash: 0123456789, Model: dream_8, Denoising strength: 0.4, "
        'Clip skip: 2, Lora hashes: "a: 12, b: 34", Emphasis: No norm, Version: v1.10.1',
    )
    record = read_parameters(line_end.join(lines))
    expected = {"steps": 25, "sampler": "dpmpp-2m", "schedule": "karras", "guidance": 7, "seed": 42}
    expected |= {"width": 512, "height": 768, "clip_skip": 2, "rng": "cuda", "strength": 0.4}
    assert record.request == Request(
        "a (dog:1.2),\nSteps: many", negative="blurry\ndark", **expected
    )
    assert record.model == "dream_8"
    assert list(record.unhonoured) == ["Emphasis"]


def test_values_that_we_lack_are_listed():
    record = read_parameters("a\nSteps: 0, Sampler: DPM fast, Seed: -2, Size: 5, CFG scale: 3")
    assert list(record.unhonoured) == ["Steps", "Sampler", "Seed", "Size"]


@pytest.mark.parametrize("encoding", ["utf-16-be", "utf-16-le"])
def test_the_web_uis_jpeg(encoding):
    prompts = [text for language in PROMPTS for text in prompt_files(language, 10)]
    for prompt in (*prompts, "犬", "犬" * 5000, "собака" * 2000, "🐕" * 2000):
        exif = Image.Exif()
        text = f"{prompt}\nSteps: 3, Seed: 4, CFG scale: 5"
        exif[0x8769] = {0x9286: b"UNICODE\0" + text.encode(encoding)}
        PIXELS.save("a.jpg", exif=exif)
        assert read_record(Path("a.jpg")) == read_parameters(text)


def test_a_prompt_too_long_for_a_jpeg_loses_no_picture(caplog):
    record = Record(Request("犬" * 100_000, negative="🐕" * 100_000, **SETTINGS))
    for name in ("a.png", "a.webp", "a.jpg"):
        save_image(PIXELS, Path(name), record)
    assert read_record(Path("a.png")) == read_record(Path("a.webp")) == record
    assert "too long for a JPEG" in caplog.text and Path("a.jpg").exists()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "doesn't say how"),
        ('{"ortdiffusion": "0.1", "format_ver', "damaged"),
        ('{"ortdiffusion": "9", "format_version": 2, "request": {}}', "Upgrade"),
        ('{"ortdiffusion": "1", "format_version": 1, "request": {"steps": 3}}', "must be text"),
    ],
)
def test_bad_records(text, message):
    info = PngImagePlugin.PngInfo()
    if text:
        info.add_text("ortdiffusion", text)
    PIXELS.save("odd.png", pnginfo=info)
    with pytest.raises(InputError, match=rf"odd\.png.*{message}"):
        read_record(Path("odd.png"))


def test_files_that_are_cut_huge_or_absent_are_refused_by_name():
    save_image(Image.effect_noise((64, 64), 50), Path("whole.png"), Record(Request("a")))
    Path("cut.png").write_bytes(Path("whole.png").read_bytes()[:-2000])
    Image.new("1", (10_000, 10_000)).save("huge.png")
    for name in ("cut.png", "huge.png", "absent.png"):
        with pytest.raises(InputError, match=f"Can't read {name}"):
            read_record(Path(name))
