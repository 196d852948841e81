"""Several models, other sites, the access log, metrics and the OpenAPI description."""

import os
import shutil
import sys
import time
from pathlib import Path

import pytest

from ortdiffusion import Pipeline
from ortdiffusion.errors import InputError
from ortdiffusion.options import OPTIONS
from tests.support.clients import KEY, QUICK, SAME, ask, client_of, decoded, image_of, run_job, send
from tests.support.processes import linux_only, serving, serving_app

openai = pytest.importorskip("openai")

from ortdiffusion.serve import create_app  # noqa: E402

DOG = {"prompt": "a dog", **SAME}
BROWSER = {"User-Agent": "Mozilla/5.0 (X11; Linux x86_64; rv:140.0) Gecko/20100101 Firefox/140.0"}


def metrics(url):
    from prometheus_client.parser import text_string_to_metric_families

    text = send(url, path="/metrics").getresponse().read().decode()
    samples = (each for family in text_string_to_metric_families(text) for each in family.samples)
    return {(s.name.removeprefix("ortdiffusion_"), *s.labels.values()): s.value for s in samples}


@pytest.mark.parametrize(
    ("gigabytes", "loaded"), [("9", ["abc"] * 2), ("0.132", ["bc", "ab"]), ("0.12", ["c", "a"])]
)
def test_models_load_on_demand_and_the_longest_idle_makes_room(
    demo, demo_copy, monkeypatch, gigabytes, loaded
):
    """The demo's graphs take 13 MB, and drawing an image is reckoned at 101 MB."""
    monkeypatch.setenv("ORTDIFFUSION_MEMORY_GB", gigabytes)
    pipes = [Pipeline(shutil.copytree(demo_copy, name), provider="cpu") for name in "abc"]
    expected = demo.generate("a dog", **(one := {"steps": 1, "seed": 1})).image.tobytes()
    with serving_app(create_app(pipes)) as url, client_of(url) as client:

        def after_drawing(names):
            for name in names:
                answer = client.images.generate(model=name, prompt="a dog", extra_body=one)
                assert (answer.model, image_of(answer.data[0]).tobytes()) == (name, expected)
            return "".join(name for name in "abc" if metrics(url)["model_loaded", name])

        assert [each.id for each in client.models.list()] == list("abc")
        assert [after_drawing(""), after_drawing("a")] == ["", "a"]
        assert [after_drawing("bc"), after_drawing("ba")] == loaded
        assert client.images.generate(model="dall-e-3", prompt="a", **QUICK).model == "a"
        with pytest.raises(openai.NotFoundError, match="'a', 'b', 'c'"):
            client.images.generate(model="d", prompt="a")
    assert not any(each.low_memory for each in pipes)
    for each in pipes:
        each.close()


def test_bad_settings_are_refused(demo):
    for arguments, cause in (
        ({"pipeline": [demo, demo]}, "Two models are named 'demo'"),
        ({"pipeline": []}, "needs a model"),
        ({"cors": "localhost:3000"}, "isn't an origin"),
        ({"cors": ["http://localhost:3000/app"]}, "isn't an origin"),
        ({"cors": "*"}, "Add `api_key`"),
    ):
        with pytest.raises(InputError, match=cause):
            create_app(**{"pipeline": demo} | arguments)


def test_without_a_key_only_our_own_page_and_named_origins_may_call(demo):
    with serving_app(create_app(demo, cors=["HTTPS://Draw.example:443/"])) as url:
        for host, origin, status in (
            ("127.0.0.1:8000", "http://127.0.0.1:8000", 200),
            ("localhost:9000", "http://localhost:9000", 200),
            ("[::1]:8000", "http://[::1]:8000", 200),
            ("192.168.1.5", "http://192.168.1.5", 200),
            ("127.0.0.1:8000", "https://draw.example", 200),
            ("draw.example", None, 200),
            ("127.0.0.1:8000", "http://127.0.0.1:3000", 403),
            ("127.0.0.1:8000", "http://draw.example", 403),
            ("127.0.0.1:8000", "null", 403),
            ("other.example:8000", "http://other.example:8000", 403),
            ("127.0.0.1.other.example", "http://127.0.0.1.other.example", 403),
            ("other.example:8000", None, 403),
        ):
            headers = {"Host": host, **BROWSER, **({"Origin": origin} if origin else {})}
            assert ask(url, "/v1/capabilities", **headers)[0] == status, (host, origin)
            if origin:
                assert ask(url, "/sdapi/v1/interrupt", {}, **headers)[0] == status, (host, origin)
        # A program may know the server by any name.
        assert ask(url, "/v1/models", Host="host.docker.internal:8000")[0] == 200


def test_preflights_need_no_key_and_errors_can_be_read(demo):
    asking = {"Access-Control-Request-Method": "POST"}
    asking |= {"Access-Control-Request-Headers": "authorization, x-stainless-os"}
    with serving_app(create_app(demo, api_key=KEY, cors="http://localhost:3000")) as url:
        for origin, allowed in (("http://localhost:3000",) * 2, ("http://localhost:3001", None)):
            for method, headers, status in (
                ("OPTIONS", asking, 200 if allowed else 400),
                ("POST", {"Authorization": ""}, 401),
            ):
                answer = send(url, b"", headers=headers | {"Origin": origin}, method=method)
                answer = answer.getresponse()
                assert answer.status == status
                assert answer.headers["Access-Control-Allow-Origin"] == allowed


def test_the_pages_files_need_no_key_and_no_other_file_is_served(demo):
    with serving_app(create_app(demo, api_key="other")) as url:
        page = send(url, path="/").getresponse()
        assert (page.status, page.headers.get_content_type()) == (200, "text/html")
        assert "default-src 'self'" in page.headers["Content-Security-Policy"]
        for path in ("/page/../app.py", "/page/..%2Fapp.py", "/page/..%5Capp.py", "/metrics"):
            assert send(url, path=path).getresponse().status in (401, 404), path


def test_metrics_count_requests_jobs_and_images(demo):
    with serving_app(create_app(demo, api_key=KEY)) as url:
        run_job(url, DOG | {"count": 2})
        run_job(url, DOG | {"width": 65})
        assert ask(url, "/v1/jobs", DOG, Authorization="")[0] == 401
        assert [ask(url, f"/{n}", method=f"{m}")[0] for n, m in enumerate(("GET", "PUT"))] == [
            404
        ] * 2
        found = metrics(url)
    assert {key[1:]: count for key, count in found.items() if key[0] == "requests_total"} == {
        ("POST", "/v1/jobs", "200"): 2,
        ("POST", "/v1/jobs", "401"): 1,
        ("-", "-", "404"): 2,
    }
    assert [found["jobs_total", "demo", outcome] for outcome in ("done", "failed")] == [1, 1]
    assert (found["images_total", "demo"], found["queue_length",]) == (2, 0)
    assert found["job_seconds_sum", "demo"] > 0


@linux_only
def test_the_command_opens_the_page_and_logs_no_prompt_or_key():
    Path("browser").write_text(
        f"#!{sys.executable}\nimport sys\nopen('opened', 'w').write(sys.argv[1])"
    )
    Path("browser").chmod(0o755)
    environment = os.environ | {"BROWSER": str(Path("browser").absolute())}
    flags = ("-m", "demo", "--provider", "cpu", "--api-key", KEY, "--open")
    with Path("log").open("w") as log, serving(*flags, stderr=log, env=environment) as url:
        assert run_job(url, DOG | {"prompt": "a [private:x:9]"})[1]["warnings"]
        assert "error" in run_job(url, DOG | {"prompt": "<lora:private>"})[1]
        assert decoded(client_of(url).images.generate(prompt="private", **QUICK).data[0])
        assert ask(url, f"/v1/models/private?key={KEY}")[0] == 404
        while not (Path("opened").exists() and Path("opened").read_text()):
            time.sleep(0.01)
    assert Path("opened").read_text() == url.removesuffix("v1")
    text = Path("log").read_text()
    assert "private" not in text and KEY not in text
    assert [line.split()[1:5] for line in text.splitlines()[1:]] == [
        *[["127.0.0.1", "POST", "/v1/jobs", "200"]] * 2,
        ["127.0.0.1", "POST", "/v1/images/generations", "200"],
        ["127.0.0.1", "GET", "/v1/models/{name}", "404"],
    ]


def test_a_program_gets_the_access_log_under_its_documented_name(demo, caplog):
    caplog.set_level("INFO", "ortdiffusion.serve.access")
    with serving_app(create_app(demo)) as url:
        ask(url, "/v1/models")
    [line] = [r.getMessage() for r in caplog.records if r.name == "ortdiffusion.serve.access"]
    assert line.split()[2:5] == ["GET", "/v1/models", "200"]


def test_the_openapi_description_has_every_route_and_its_fields(demo):
    with serving_app(app := create_app(demo, api_key="other")) as url:
        status, described = ask(url, "/openapi.json")
    assert status == 200 and described["security"] == [{"bearer": []}, {"basic": []}]
    others = {route.path for route in app.routes} - described["paths"].keys()
    assert others == {"/", "/page/{name}", "/openapi.json"}
    for path, field in (
        ("/v1/jobs", "hires_steps"),
        ("/v1/images/edits", "mask"),
        ("/sdapi/v1/txt2img", "cfg_scale"),
    ):
        content = described["paths"][path]["post"]["requestBody"]["content"]
        assert field in content["application/json"]["schema"]["properties"]


def test_the_openapi_description_has_the_tables_ranges_choices_and_help(url):
    paths = ask(url, "/openapi.json")[1]["paths"]

    def fields(path):
        content = paths[path]["post"]["requestBody"]["content"]
        return content["application/json"]["schema"]["properties"]

    for path in ("/v1/jobs", "/v1/images/generations", "/sdapi/v1/txt2img"):
        row = OPTIONS["guidance_end"]
        rules = {"type": "number", "minimum": 0, "maximum": 1}
        assert fields(path)["guidance_end"] == {"title": row.label, "description": row.help} | rules
    ours = fields("/v1/jobs")
    assert ours["sampler"]["enum"] == list(OPTIONS["sampler"].choices)
    assert (ours["count"]["maximum"], ours["seed"]["minimum"]) == (10, -1)
    assert "white where `image` is" in ours["mask"]["description"] and "lora" not in ours
