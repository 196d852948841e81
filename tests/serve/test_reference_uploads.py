"""Edits with a model that takes references."""

import json

import pytest
from PIL import Image

from ortdiffusion import Pipeline
from tests.support.clients import client_of, data_url, decoded, png, send
from tests.support.paths import SUNSET
from tests.support.pictures import photo
from tests.support.processes import serving_app

openai = pytest.importorskip("openai")

FIRST, SECOND, CUT_OUT = photo(96, 64), photo(64, 80, seed=1), photo(64, 64, mode="RGBA")
MASK = Image.linear_gradient("L").resize(FIRST.size).point(lambda level: 255 * (level > 127))
SAME = {"steps": 1, "seed": 1}


@pytest.fixture(scope="module")
def pipe(klein):
    with Pipeline(klein, provider="cpu") as pipeline:
        yield pipeline


@pytest.fixture(scope="module")
def editing_url(pipe):
    from ortdiffusion.serve import create_app

    with serving_app(create_app(pipe, max_pixels=160 * 128)) as address:
        yield address


@pytest.fixture
def edit(editing_url):
    with client_of(editing_url) as client:

        def call(*pictures, extra=None, **fields):
            files = list(map(png, pictures))
            image = files if files[1:] else files[0]
            return client.images.edit(
                image=image, prompt="Join", extra_body=SAME | (extra or {}), **fields
            )

        yield call


@pytest.mark.parametrize(
    ("pictures", "fields", "meant", "tokens"),
    [
        ([FIRST], {}, {"reference": [FIRST]}, 24),
        ([CUT_OUT], {}, {"reference": [CUT_OUT]}, 16),
        ([SECOND, FIRST], {"size": "auto"}, {"reference": [SECOND, FIRST]}, 20 + 24),
        ([FIRST], {"size": "32x48"}, {"reference": [FIRST], "size": "32x48"}, 24),
        ([FIRST], {"extra": {"denoise": 1}}, {"image": FIRST, "strength": 1}, 24),
        (
            [FIRST, SECOND],
            {"mask": png(MASK)},
            {"image": FIRST, "mask": MASK, "reference": [SECOND]},
            24 + 24 + 20,  # it also reads the picture that it repaints as a reference
        ),
    ],
    ids=["one", "transparent", "two", "sized", "strength", "mask"],
)
def test_what_the_uploads_mean(edit, pipe, pictures, fields, meant, tokens):
    answer, expected = edit(*pictures, **fields), pipe.generate("Join", **meant, **SAME)
    assert (decoded(answer.data[0]), answer.warnings) == (expected.to_bytes(), [])
    assert answer.size == "{}x{}".format(*expected.image.size)
    assert answer.usage.input_tokens_details.image_tokens == tokens


def test_json_has_them_as_images_or_by_name(editing_url, edit):
    first, second = ({"image_url": data_url(each)} for each in (FIRST, SECOND))
    expected = edit(FIRST, SECOND).data[0].b64_json
    for fields in ({"images": [first, second]}, {"reference": [second], "images": [first]}):
        body = {"prompt": "Join", **fields, **SAME}
        answer = json.load(send(editing_url, body, "/v1/images/edits").getresponse())
        assert answer["data"][0]["b64_json"] == expected


@pytest.mark.parametrize("route", ["edits", "generations"])
@pytest.mark.parametrize("name", ["reference", "reference_images"])
def test_a_reference_is_never_a_path(editing_url, route, name):
    body = {"prompt": "Join", name: [str(SUNSET)]}
    answer = send(editing_url, body, f"/v1/images/{route}").getresponse()
    assert answer.status == 400 and "can't name a file" in json.load(answer)["error"]["message"]


def test_the_limits_count_references(edit):
    assert edit(FIRST, FIRST, FIRST, size="32x64").data  # just as many pixels as are allowed
    for pictures, fields, message in (
        ([FIRST] * 3, {}, "96x64 and the 18,432 pixels that the model reads as references"),
        ([FIRST] * 2, {"mask": png(MASK), "size": "96x96"}, "and the 15,360 pixels"),
        ([FIRST] * 17, {}, "`image` has 17 images. Send at most 16"),
        ([Image.new("1", (5000, 5000))] * 5, {}, "over 100 megapixels together"),
        ([photo(32, 32)], {}, "at least 64 pixels"),
    ):
        with pytest.raises(openai.BadRequestError, match=message):
            edit(*pictures, **fields)


def test_a_model_that_takes_none_says_so(client):
    with pytest.raises(openai.BadRequestError, match="model takes no reference images"):
        client.images.edit(image=[png(FIRST), png(SECOND)], prompt="Join")
