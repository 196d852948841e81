"""Uploads that stall, and a server that stops."""

import json
import select

import pytest

from ortdiffusion import Pipeline
from tests.support.clients import ENDLESS, SAME, events_of, send
from tests.support.processes import linux_only, serving, serving_app

pytest.importorskip("fastapi")


def stalled(url, sent=10):
    return send(url, bytes(sent), headers={"Content-Length": str(24 * 10**6)})


def refusal(connection):
    answer = connection.getresponse()
    assert answer.headers["Content-Type"] == "application/json"
    return answer.status, json.load(answer)["error"]["code"]


def test_stalled_uploads_hold_no_place_and_the_oldest_give_up_their_memory(demo):
    from ortdiffusion.serve import create_app

    with serving_app(create_app(demo, queue=0)) as url:  # with room for 50 MB of uploads
        uploads = [stalled(url, 20 * 10**6) for _ in range(5)] + [stalled(url) for _ in range(20)]
        assert list(map(refusal, uploads[:3])) == [(408, "upload_too_slow")] * 3
        assert send(url, {"prompt": "a dog", **SAME}).getresponse().status == 200
        assert select.select([each.sock for each in uploads[3:]], [], [], 0)[0] == []
        for each in uploads:
            each.close()


def wait_until_full(url, *unanswered):
    while send(url, {}).getresponse().status != 429:
        assert select.select([each.sock for each in unanswered], [], [], 0.01)[0] == []


def start_requests(url):
    """Return the request that is drawn, once two more fill the queue, and those two."""
    running = send(url, ENDLESS).getresponse()
    assert running.status == 200
    waiting = [send(url, ENDLESS | {"stream": stream}) for stream in (False, True)]
    wait_until_full(url, *waiting)
    return running, waiting


@linux_only
def test_a_command_that_is_ended_answers_503():
    with serving("-m", "demo", "--provider", "cpu", "--threads", 1, "--queue", 2) as url:
        uploading = stalled(url)
        running, waiting = start_requests(url)
    assert list(map(refusal, [uploading, *waiting])) == [(503, "shutting_down")] * 3
    assert [event["error"]["code"] for event in events_of(running)] == ["shutting_down"]


def test_an_app_that_is_stopped_answers_503_to_the_request_that_it_draws(demo):
    from ortdiffusion.serve import create_app

    with serving_app(create_app(demo, queue=0), timeout_graceful_shutdown=0) as url:
        running = send(url, ENDLESS | {"stream": False})
        wait_until_full(url, running)
    assert refusal(running) == (503, "shutting_down")


def test_an_app_whose_pipeline_is_closed_answers_503():
    from ortdiffusion.serve import create_app

    with Pipeline("demo", provider="cpu") as pipe, serving_app(create_app(pipe, queue=2)) as url:
        running, waiting = start_requests(url)
        pipe.close()
        assert list(map(refusal, waiting)) == [(503, "shutting_down")] * 2
        assert [event["error"]["code"] for event in events_of(running)] == ["shutting_down"]
