"""The official client against an app that has a filter."""

import base64
import io

import pytest
from PIL import Image

from ortdiffusion.errors import InputError
from tests.support.clients import client_of
from tests.support.processes import serving_app

openai = pytest.importorskip("openai")
pytest.importorskip("uvicorn")

SAME = {"steps": 4, "width": 64, "height": 64}
STREAM = {"stream": True, "partial_images": 3}


def ask(seed, **fields):
    return {"prompt": "a dog", "extra_body": SAME | {"seed": seed}, **fields}


@pytest.fixture(scope="module")
def plain(demo):
    return demo.generate("a dog", seed=1, count=4, **SAME)


@pytest.fixture(scope="module")
def client(demo, plain):
    """Its server passes seeds 1 and 3, fails on seed 4, and flags everything else."""
    from ortdiffusion.serve import create_app

    first, _, third, fourth = (image.tobytes() for image in plain.images)

    def safety_filter(image):
        if image.tobytes() == fourth:
            raise ValueError("/srv/classifier.onnx is missing")
        return image.tobytes() not in (first, third)

    with (
        serving_app(create_app(demo, safety_filter=safety_filter)) as url,
        client_of(url) as client,
    ):
        yield client


def test_a_flagged_image_is_openais_moderation_error(client):
    Image.new("RGB", (64, 64), "red").save(file := io.BytesIO(), "png")
    for call, more in ((client.images.generate, {}), (client.images.edit, {"image": file})):
        with pytest.raises(openai.BadRequestError, match="seed 2 was flagged") as caught:
            call(**ask(2), **more, moderation="low")
        error = caught.value
        assert (error.code, error.type) == ("moderation_blocked", "image_generation_user_error")
        assert error.body["flagged_seeds"] == [2]


def test_the_images_that_pass_come_with_the_seeds_of_the_others(client, plain):
    answer = client.images.generate(**ask(1, n=3))
    assert ([each.seed for each in answer.data], answer.flagged_seeds) == ([1, 3], [2])
    assert base64.b64decode(answer.data[1].b64_json) == plain.to_bytes(index=2)
    assert "flagged_seeds" not in client.images.generate(**ask(1)).model_dump()


@pytest.mark.parametrize(("seed", "n", "passed"), [(2, 1, []), (1, 3, [1, 3])])
def test_a_stream_has_no_partial_images_and_ends_in_the_error(client, seed, n, passed):
    events = []
    with pytest.raises(openai.APIError) as caught:
        events.extend(client.images.generate(**ask(seed, n=n), **STREAM))
    assert caught.value.code == "moderation_blocked"
    assert [(e.type, e.seed) for e in events] == [("image_generation.completed", s) for s in passed]
    assert all("partial_images is ignored" in event.warnings[0] for event in events)


def test_a_filter_that_fails_gives_no_image_and_tells_only_the_log(client, caplog):
    with pytest.raises(openai.InternalServerError) as caught:
        client.images.generate(**ask(3, n=2))
    assert "classifier" not in str(caught.value) and "classifier" in caplog.text


def test_the_filter_is_the_apps_own(demo, client):
    from ortdiffusion.serve import create_app

    assert demo.generate("a dog", seed=2, **SAME).seeds == [2]
    with pytest.raises(InputError, match="plain function"):
        create_app(demo, safety_filter="nsfw")
    with pytest.raises(openai.BadRequestError, match="Unknown field"):
        client.images.generate(prompt="a dog", extra_body={"safety_filter": "none"})
