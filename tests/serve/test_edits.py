"""Edits: their uploads in each form, their masks, and the bound on their size."""

import io
import json
import threading

import numpy as np
import pytest
from PIL import Image, ImageOps

from ortdiffusion import Result
from tests.support.clients import QUICK, SAME, data_url, decoded, image_of, png, send
from tests.support.paths import SUNSET

openai = pytest.importorskip("openai")

EDITS = "/v1/images/edits"
PICTURE = Image.linear_gradient("L").resize((64, 64)).convert("RGB")
LEFT = Image.new("L", (64, 64))
LEFT.paste(255, (0, 0, 32, 64))
RIGHT, WHITE = ImageOps.invert(LEFT), Image.new("L", (64, 64), 255)
SOFT_EDGE = ImageOps.expand(Image.new("L", (62, 62), 255), 1, 90)
SPOT = ImageOps.expand(Image.new("L", (24, 24), 255), 20)


def test_a_json_edit_is_the_uploaded_one(client):
    expected = client.images.edit(image=png(PICTURE), mask=png(LEFT), prompt="a dog", **QUICK)
    images, mask = [{"image_url": data_url(PICTURE)}], {"image_url": data_url(LEFT)}
    for fields in (
        {"images": images, "extra_body": SAME | {"mask": mask}},
        {"images": images, "mask": png(LEFT), **QUICK},  # which the client sends as a form
        {"extra_body": SAME | {"init_image": data_url(PICTURE), "mask_image": data_url(LEFT)}},
    ):
        assert client.images.edit(prompt="a dog", **fields).data == expected.data


def test_a_data_url_may_be_longer_than_the_limit_on_text(client):
    noise = np.random.default_rng(0).integers(0, 256, (900, 900, 3), np.uint8)
    images = [{"image_url": data_url(Image.fromarray(noise))}]
    for more in ({}, {"mask": png(LEFT)}):
        assert client.images.edit(images=images, prompt="a dog", **more, **QUICK).data


@pytest.mark.parametrize(
    ("fields", "status", "message"),
    [
        ({"images": [{"image_url": "URL"}]}, 400, "fetches nothing"),
        ({"images": [{"file_id": "file-1"}]}, 400, "fetches nothing"),
        ({"images": None, "init_image": str(SUNSET)}, 400, "can't name a file"),
        ({"mask_image": str(SUNSET)}, 400, "can't name a file"),
        ({"loras": [str(SUNSET)]}, 400, "can't name a file"),
        ({"images": [{"image_url": "data:image/png;base64,a"}]}, 400, "base64"),
        ({"images": [{"image_url": "data:text/plain;base64,YWJj"}]}, 400, "Can't read `images`"),
        ({"images": [], "previous_request_id": "req_1"}, 400, "keeps none"),
        ({"image": data_url(PICTURE)}, 400, "one image"),
        ({"user": [[]] * 600_000}, 413, "2 MB"),
        ({"sampler": "a" * 3_000_000}, 413, "2 MB"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_json_edits(url, fields, status, message):
    body = {"prompt": "a dog", "images": [{"image_url": data_url(PICTURE)}]} | fields
    answer = send(url, json.dumps(body).replace('"URL"', f'"{url}/models"'), EDITS).getresponse()
    assert answer.status == status and message in json.load(answer)["error"]["message"]


@pytest.mark.parametrize(
    ("layers", "by_the_server", "by_generate"),
    [
        ((LEFT, WHITE), LEFT, LEFT),
        ((LEFT, SOFT_EDGE), LEFT, LEFT),
        ((Image.new("L", (64, 64)), RIGHT), LEFT, LEFT),
        ((WHITE, LEFT.point(lambda level: level // 3)), LEFT, LEFT),
        ((WHITE, LEFT), RIGHT, LEFT),
        ((LEFT, LEFT), RIGHT, LEFT),
        ((Image.new("L", (64, 64)), SPOT), ImageOps.invert(SPOT), SPOT),
    ],
    ids=[
        *("opaque", "soft edge", "hole", "faint strokes"),
        *("white strokes", "white on clear black", "black strokes"),
    ],
)
def test_the_two_conventions_for_masks(client, demo, layers, by_the_server, by_generate):
    def drawn(mask):
        return demo.generate("a dog", image=PICTURE, mask=mask, **SAME).to_bytes()

    mask = Image.merge("LA", layers).convert("RGBA")
    (item,) = client.images.edit(image=png(PICTURE), mask=png(mask), prompt="a dog", **QUICK).data
    assert (decoded(item), drawn(mask)) == (drawn(by_the_server), drawn(by_generate))


@pytest.mark.parametrize(("alpha", "mask"), [(RIGHT, LEFT), (SOFT_EDGE, None)])
def test_without_a_mask_a_hole_is_repainted_but_a_soft_edge_is_none(client, demo, alpha, mask):
    picture = Image.merge("RGBA", (*PICTURE.split(), alpha))
    (item,) = client.images.edit(image=png(picture), prompt="a dog", **QUICK).data
    assert decoded(item) == demo.generate("a dog", image=picture, mask=mask, **SAME).to_bytes()


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "P", "1", "I;16", "CMYK"])
def test_a_large_upload_is_shrunk_to_the_limit_and_stays_upright(client, mode):
    upright = RIGHT.resize((1024, 256)).point(lambda level: level if mode == "1" else level // 2)
    stored, exif = upright.rotate(90, expand=True), Image.Exif()
    exif[0x0112] = 6
    if mode == "I;16":
        stored = Image.fromarray(np.asarray(stored, np.uint16) * 257)
    stored.convert(mode).save(file := io.BytesIO(), "jpeg" if mode == "CMYK" else "png", exif=exif)
    mask = png(Image.merge("LA", (WHITE, RIGHT)).resize((1024, 256)))
    answer = client.images.edit(image=file, mask=mask, prompt="a dog", **QUICK)
    assert answer.size == "256x64" and "shrunk to 256x64" in answer.warnings[0]
    assert "keeps its own size, 256x64" in answer.warnings[1]
    kept = np.asarray(image_of(answer.data[0]), float)[:, 140:]
    assert np.abs(kept - upright.getpixel((1023, 0))).max() <= 2


def test_a_client_that_leaves_stops_the_encoding_before_the_next_request(url, client, monkeypatch):
    from ortdiffusion.serve.jobs import Job

    encoding, jobs, encoded = threading.Event(), [], []
    check_wanted, to_bytes = Job.check_wanted, Result.to_bytes

    def until_it_has_left(result, *arguments):
        encoding.set()
        assert jobs[0].cancel.wait(60)
        encoded.append(result.request.prompt)
        return to_bytes(result, *arguments)

    monkeypatch.setattr(Job, "check_wanted", lambda job: jobs.append(job) or check_wanted(job))
    monkeypatch.setattr(Result, "to_bytes", until_it_has_left)
    leaving = send(url, {"prompt": "left", "image": data_url(PICTURE), "n": 5, **SAME}, EDITS)
    assert encoding.wait(60)
    leaving.close()
    assert client.images.generate(prompt="next", **QUICK).data
    assert encoded == ["left", "next"]
