"""What a real browser lets other sites' pages do. Every name here leads to our own loopback."""

import http.server
import threading
from functools import partial

import pytest

from tests.support.clients import KEY, send
from tests.support.processes import serving_app

pytest.importorskip("fastapi")

from ortdiffusion.serve import create_app

_FETCH = """async ([url, options]) => {
    try {
        const answer = await fetch(url, options);
        await answer.text();
        return answer.status;
    } catch {
        return "blocked";
    }
}"""
DRAW = {"method": "POST", "body": '{"prompt": "a dog", "steps": 2}'}


@pytest.fixture(scope="module")
def browser_arguments():
    return ("--host-resolver-rules=MAP other.test 127.0.0.1", "--no-proxy-server")


@pytest.fixture
def other_site(tmp_path):
    handler = partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture
def fetch(browser):
    with browser.new_page() as page:

        def from_site(site, url, options=None):
            page.goto(site)
            return page.evaluate(_FETCH, [url, options or {}])

        yield from_site


def test_without_a_key_no_other_site_draws_or_reads(demo, fetch, other_site):
    with serving_app(create_app(demo)) as url:
        assert fetch(other_site, f"{url}/jobs", DRAW) == "blocked"
        fetch(
            other_site, f"{url}/jobs", DRAW | {"mode": "no-cors", "referrerPolicy": "no-referrer"}
        )
        # A site that has pointed its name at this machine is the server's origin to the browser.
        rebound = url.replace("127.0.0.1", "other.test").replace("/v1", "/health")
        assert fetch(rebound, "/v1/jobs", DRAW) == 403
        for path in ("/v1/capabilities", "/sdapi/v1/progress", "/metrics"):
            assert fetch(rebound, path, {"referrerPolicy": "no-referrer"}) == 403
        counted = send(url, path="/metrics").getresponse().read().decode()
        assert 'route="/v1/jobs",status="403"} 3.0' in counted and "jobs_total{" not in counted
        assert fetch(url.replace("/v1", "/health"), "/v1/jobs", DRAW) == 200


def test_a_named_origin_passes_its_preflight_and_still_needs_the_key(demo, fetch, other_site):
    keyed = DRAW | {"headers": {"Authorization": f"Bearer {KEY}"}}
    with serving_app(create_app(demo, api_key=KEY, cors=[other_site])) as url:
        assert fetch(other_site, f"{url}/images/generations", keyed) == 200
        assert fetch(other_site, f"{url}/images/generations", DRAW) == 401
        unnamed = other_site.replace("127.0.0.1", "localhost")
        assert fetch(unnamed, f"{url}/images/generations", keyed) == "blocked"
