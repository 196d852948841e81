"""Clients of the web UI's API that share an address."""

import http.client
import json
import time

import pytest

from tests.support.clients import SAME, ask, from_data_url, send
from tests.support.processes import serving_app

TXT2IMG, OPTIONS, PROGRESS, INTERRUPT = (
    f"/sdapi/v1/{name}" for name in ("txt2img", "options", "progress", "interrupt")
)
ENDLESS = {"prompt": "a dog", **SAME, "steps": 500, "batch_size": 10}
ANNA = {"Authorization": "Basic YW5uYTp4"}


@pytest.fixture(scope="module")
def url(demo):
    from ortdiffusion.serve import create_app

    with serving_app(create_app(demo, cors=["https://a.test", "https://b.test"])) as address:
        yield address


def progress_when(url, holds, headers):
    for _ in range(3000):
        if holds(progress := ask(url, PROGRESS, **headers)[1]):
            return progress
        time.sleep(0.01)
    pytest.fail(f"The progress stayed at {progress['state']}.")


def assert_no_preview_comes(url, headers):
    start = progress_when(url, lambda now: now["state"]["sampling_step"], headers)
    step = start["state"]["sampling_step"]
    later = progress_when(url, lambda now: now["state"]["sampling_step"] > step + 3, headers)
    assert start["current_image"] is later["current_image"] is None


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({"User-Agent": "krita/5"}, {"User-Agent": "node-fetch"}),
        ({"X-Forwarded-For": "10.0.0.1, 10.9.9.9"}, {"X-Forwarded-For": "10.0.0.2, 10.9.9.9"}),
        ({"Forwarded": "for=10.0.0.1"}, {"Forwarded": "for=10.0.0.2"}),
        ({"X-Real-IP": "2001:db8::1"}, {"X-Real-IP": "2001:db8::2"}),
        ({"Origin": "https://a.test"}, {"Origin": "https://b.test"}),
    ],
)
def test_clients_that_differ_in_one_header_share_nothing(url, first, second):
    ask(url, OPTIONS, {"randn_source": "GPU"}, **first)
    sources = [ask(url, OPTIONS, **each)[1]["randn_source"] for each in (first, second)]
    assert sources == ["GPU", "CPU"]
    drawing = send(url, ENDLESS, TXT2IMG, first)
    progress_when(url, lambda now: now["current_image"], first)
    seen = ask(url, PROGRESS, **second)[1]
    assert (seen["progress"], seen["current_image"]) == (0, None)
    ask(url, INTERRUPT, {}, **second)
    assert not ask(url, PROGRESS, **first)[1]["state"]["interrupted"]
    ask(url, INTERRUPT, {}, **first)
    assert json.loads(json.load(drawing.getresponse())["info"])["interrupted"]


@pytest.mark.parametrize(
    ("first", "later"),
    [
        ({"Forwarded": 'for="10.0.0.7:5001"'}, {"Forwarded": 'for="10.0.0.7:5002"'}),
        (
            {"User-Agent": "x", "X-Request-Id": "1", "Cookie": "t=1"},
            {"User-Agent": "x", "X-Request-Id": "2", "Cookie": "t=2"},
        ),
        ({"User-Agent": "python-requests/2.32"}, {"User-Agent": "Python/3.13 aiohttp/3.12"}),
    ],
)
def test_a_client_keeps_its_options_whatever_changes_between_requests(url, first, later):
    ask(url, OPTIONS, {"samples_format": "webp"}, **first)
    assert ask(url, OPTIONS, **later)[1]["samples_format"] == "webp"


def test_jobs_that_may_be_two_users_have_no_previews_and_no_interrupt(url):
    one = send(url, ENDLESS, TXT2IMG, ANNA)
    progress_when(url, lambda now: now["current_image"], ANNA)
    other = send(url, ENDLESS, TXT2IMG, ANNA)
    progress_when(url, lambda now: now["state"]["job_count"] == 2, ANNA)
    assert_no_preview_comes(url, ANNA)
    status, answer = ask(url, INTERRUPT, {}, **ANNA)
    assert status == 409 and "close its connection" in answer["detail"]
    other.close()  # as SillyTavern does, before it interrupts
    progress_when(url, lambda now: now["state"]["job_count"] == 1, ANNA)
    assert ask(url, INTERRUPT, {}, **ANNA)[0] == 409
    assert_no_preview_comes(url, ANNA)
    one.close()
    progress_when(url, lambda now: not now["state"]["job_count"], ANNA)


@pytest.mark.parametrize("proxy", [{"Via": "1.1 gateway"}, {}])
def test_behind_a_proxy_that_hides_addresses_only_a_named_client_has_previews(
    url, proxy, monkeypatch
):
    if not proxy:  # nginx, as it comes
        monkeypatch.setattr(http.client.HTTPConnection, "_http_vsn_str", "HTTP/1.0")
    drawing = send(url, ENDLESS, TXT2IMG, proxy)
    assert_no_preview_comes(url, proxy)
    assert ask(url, INTERRUPT, {}, **proxy)[0] == 409
    drawing.close()
    drawing = send(url, ENDLESS, TXT2IMG, proxy | ANNA)
    progress_when(url, lambda now: now["current_image"], proxy | ANNA)
    assert ask(url, INTERRUPT, {}, **proxy | ANNA)[0] == 200
    assert drawing.getresponse().status == 200


def test_an_interrupted_job_answers_with_its_finished_images(url, demo):
    drawing = send(url, ENDLESS | {"steps": 40}, TXT2IMG)
    progress_when(url, lambda now: now["state"]["sampling_step"] > 40, {})
    ask(url, INTERRUPT, {})
    answer = json.load(drawing.getresponse())
    info, count = json.loads(answer["info"]), len(answer["images"])
    assert 0 < count < 10 and info["interrupted"] and info["all_seeds"] == [*range(1, count + 1)]
    expected = demo.generate("a dog", **SAME | {"steps": 40}).image
    assert from_data_url(answer["images"][0]).tobytes() == expected.tobytes()
