"""A caller learns that its picture was scaled down."""

import pytest

from tests.support.clients import client_of, png
from tests.support.pictures import photo
from tests.support.processes import serving_app

pytest.importorskip("openai")


def test_the_answer_has_the_warning(demo):
    from ortdiffusion.serve import create_app

    with serving_app(create_app(demo, max_pixels=512 * 512)) as url, client_of(url) as client:
        answer = client.images.edit(image=png(photo(300, 300)), prompt="a", extra_body={"steps": 2})
    assert answer.size == "128x128"
    assert "The start image is scaled down from 300 x 300 to 128 x 128" in answer.warnings[0]
