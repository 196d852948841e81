import pytest

from tests.support.clients import client_of
from tests.support.processes import serving_app


@pytest.fixture(scope="module")
def url(demo):
    from ortdiffusion.serve import create_app

    with serving_app(create_app(demo, max_pixels=128 * 128)) as address:
        yield address


@pytest.fixture
def client(url):
    with client_of(url) as client:
        yield client
