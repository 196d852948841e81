"""A model that draws RGBA, in files, filters, edits and the server."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from ortdiffusion import Pipeline, model_info, pack_model
from ortdiffusion.batch import run_batch
from ortdiffusion.imaging.colour import blended
from tests.support import qwen_image
from tests.support.checkpoints import edit_tensors
from tests.support.clients import client_of, decoded, image_of, png
from tests.support.measures import psnr
from tests.support.paths import read_json
from tests.support.pictures import photo
from tests.support.processes import serving_app

SAME = {"steps": 2, "seed": 1, "width": 64, "height": 64}
FLAGS = [f"--{name}={value}" for name, value in SAME.items()]
MASK = Image.new("L", (64, 64))
MASK.paste(255, (0, 0, 32, 64))


def over_white(image):
    levels = np.asarray(image, float)
    opacity = levels[..., 3:] / 255
    return Image.fromarray((levels[..., :3] * opacity + 255 * (1 - opacity)).round().astype("u1"))


def is_over_white(shown, image):
    """Even after JPEG's losses, it is far nearer to that than to the image without its alpha."""
    return shown.mode == "RGB" and psnr(shown, over_white(image)) > 3 + psnr(
        shown, image.convert("RGB")
    )


@pytest.fixture(scope="module")
def folder(small, exported):
    return exported(small(qwen_image.write), precision="fp32", slim=False, validate="none")


@pytest.fixture(scope="module")
def pipe(folder):
    with Pipeline(folder, provider="cpu") as pipeline:
        yield pipeline


@pytest.fixture(scope="module")
def result(pipe):
    result = pipe.generate("a dog", **SAME)
    low, high = result.image.getchannel("A").getextrema()
    assert low < 100 < 150 < high
    return result


@pytest.fixture
def client(pipe):
    pytest.importorskip("openai")
    from ortdiffusion.serve import create_app

    with serving_app(create_app(pipe)) as url, client_of(url) as client:
        yield client


def test_png_and_webp_keep_the_alpha_and_jpeg_is_on_white(result, cli):
    files = {name: Image.open(result.save(f"a.{name}")) for name in ("png", "webp", "jpg")}
    assert files["png"].tobytes() == result.image.tobytes()
    assert files["webp"].tobytes("raw", "A") == result.image.tobytes("raw", "A")
    assert is_over_white(files["jpg"], result.image)
    assert all("a dog" in cli("info", f"a.{name}")[1] for name in files)


def test_the_commands_show_it_on_white(folder, result, cli):
    model = ("-m", folder, "--provider", "cpu", *FLAGS)
    written = json.loads(cli("generate", "a dog", *model, "--grid", "--preview=p.png", "--json")[1])
    assert Image.open(written["images"][0]).tobytes() == result.image.tobytes()
    for path in (written["grid"], "p.png"):
        assert Image.open(path).tobytes() == over_white(result.image).tobytes()
    assert (
        "RGBA" in cli("info", folder)[1]
        and json.loads(cli("info", folder, "--json")[1])["has_alpha"]
    )

    Path("a.txt").write_text("a dog")
    run_batch("a.txt", "out", folder, defaults=SAME, provider="cpu")
    (image,) = read_json(Path("out/results.jsonl"))["images"]
    assert Image.open(Path("out", image)).tobytes() == result.image.tobytes()
    assert "img { background: white;" in Path("out/index.html").read_text("utf-8")


def test_a_pack_for_text_has_no_network_that_reads_images(folder, result):
    pack = pack_model(folder, "pack", provider="cpu", text_only=True)
    assert not list(pack.glob("v*_encoder")) and not model_info(pack).most_references
    with Pipeline(pack) as pipe:
        assert pipe.generate("a dog", **SAME).image == result.image
    assert (pack_model(folder, "whole", provider="cpu") / "vision_encoder").is_dir()


def test_a_filter_sees_it_on_white_and_previews_are_rgba(pipe, result):
    seen = []
    first, last = pipe.stream("a dog", safety_filter=lambda i: bool(seen.append(i)), **SAME)
    assert seen == [over_white(result.image)] and last.result.image == result.image
    assert first.preview().getcolors() == [(64 * 64, (128, 128, 128, 255))]
    step = next(pipe.stream("a dog", **SAME))
    previews = [step.preview(quick=quick) for quick in (False, True)]
    assert [(each.mode, each.size) for each in previews] == [("RGBA", (64, 64))] * 2


@pytest.mark.parametrize("mode", ["RGB", "RGBA"])
def test_starting_from_a_picture(pipe, mode):
    picture = photo(64, 64, mode=mode)
    whole = np.asarray(picture.convert("RGBA"))
    inpainted = np.asarray(pipe.generate("a dog", image=picture, mask=MASK, **SAME).image)
    assert np.array_equal(inpainted[:, 32:], whole[:, 32:])
    assert (inpainted[:, :32] != whole[:, :32]).mean((0, 1)).min() > 0.5
    own, opaque = (
        pipe.generate("a dog", image=each, strength=0.5, **SAME).image
        for each in (picture, picture.convert("RGB").convert("RGBA"))
    )
    assert own.mode == "RGBA" and (own == opaque) == (mode == "RGB")


def test_a_grey_mask_shows_no_colour_that_transparency_hides():
    red, hidden = Image.new("RGBA", (3, 1), "red"), Image.new("RGBA", (3, 1), (0, 255, 0, 0))
    mixed = blended(red, hidden, Image.frombytes("L", (3, 1), bytes([0, 128, 255])))
    assert np.asarray(mixed).tolist() == [[[0, 255, 0, 0], [255, 0, 0, 128], [255, 0, 0, 255]]]


@pytest.mark.parametrize(
    ("background", "kind", "stated"),
    [
        ("auto", "png", "transparent"),
        ("transparent", "webp", "transparent"),
        ("opaque", "png", "opaque"),
        ("auto", "jpeg", "opaque"),
    ],
)
def test_the_servers_background(client, result, background, kind, stated):
    fields = {"prompt": "a dog", "background": background, "output_format": kind}
    answer = client.images.generate(**fields, extra_body=SAME)
    assert (answer.background, answer.warnings) == (stated, [])
    if stated == "opaque":
        assert is_over_white(image_of(answer.data[0]), result.image)
    else:
        assert decoded(answer.data[0]) == result.to_bytes(kind)
    preview, last = client.images.generate(**fields, stream=True, partial_images=1, extra_body=SAME)
    assert image_of(preview).mode == image_of(last).mode and last.background == stated


def test_a_transparent_jpeg_is_refused(client):
    import openai

    with pytest.raises(openai.BadRequestError, match="JPEG can't be transparent"):
        client.images.generate(prompt="a dog", background="transparent", output_format="jpeg")


def test_an_uploads_transparency_is_no_mask(client, pipe):
    picture, options = photo(64, 64, mode="RGBA"), SAME | {"strength": 0.5}
    answer = client.images.edit(image=png(picture), prompt="a dog", extra_body=options)
    assert decoded(answer.data[0]) == pipe.generate("a dog", image=picture, **options).to_bytes()


def test_the_server_says_when_an_image_came_out_opaque(exported, tmp_path):
    pytest.importorskip("openai")
    from ortdiffusion.serve import create_app

    source = qwen_image.write(tmp_path / "opaque")
    edit_tensors(source / "vae", lambda tensors: tensors["decoder.conv_out.bias"][3].fill_(100))
    folder = exported(source, precision="fp32", slim=False, validate="none")
    with Pipeline(folder) as pipe, serving_app(create_app(pipe)) as url, client_of(url) as client:
        answer = client.images.generate(prompt="a dog", background="transparent", extra_body=SAME)
    assert answer.background == "opaque" and "came out opaque" in answer.warnings[0]
