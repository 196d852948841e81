"""Our own routes: jobs and their progress, capabilities, upscales and settings."""

import base64
import io
import shlex
import shutil
from pathlib import Path

import pytest
from PIL import Image, PngImagePlugin

from ortdiffusion import Pipeline, upscale
from tests.support.add_ons import OUTPAINTED, STEERED
from tests.support.clients import (
    SAME,
    ask,
    data_url,
    events_of,
    from_data_url,
    next_event,
    png,
    run_job,
    send,
)
from tests.support.paths import SUNSET
from tests.support.processes import serving_app

pytest.importorskip("fastapi")

from ortdiffusion.serve import create_app

JOBS = "/v1/jobs"
DOG = {"prompt": "a dog", **SAME}
ENDLESS = DOG | {"steps": 500, "count": 10, "width": 128, "height": 128}
PICTURE = data_url(Image.radial_gradient("L").resize((64, 64)))
STEER = {"controlnet": [["demo-canny", 1]], "control_image": [PICTURE]}
PICTURES = ("image", "mask", "control_image", "ip_image")


@pytest.fixture(scope="module")
def url():
    with (
        Pipeline("demo", provider="cpu", lora_folder=SUNSET.parent) as pipe,
        serving_app(create_app(pipe, queue=2, max_pixels=128 * 128)) as address,
    ):
        yield address


def until(response, **wanted):
    while not wanted.items() <= (event := next_event(response)).items():
        pass
    return event


def as_upload(path):
    return f"data:,{base64.b64encode(Path(path).read_bytes()).decode()}"


def test_a_jobs_images_are_the_librarys_and_each_ones_settings_draw_it_again(url, demo):
    images, last = run_job(url, DOG | {"count": 2, "seed": str(2**64 - 2)})
    expected = demo.generate("a dog", **SAME | {"count": 2, "seed": 2**64 - 2})
    assert last == {"type": "done", "warnings": []}
    assert [each["seed"] for each in images] == [str(2**64 - 2), str(2**64 - 1)]
    assert [from_data_url(each["image"]).tobytes() for each in images] == [
        each.tobytes() for each in expected.images
    ]
    assert run_job(url, images[1]["settings"])[0][0]["image"] == images[1]["image"]


def test_progress_places_and_cancelling_work_while_the_queue_is_full(url):
    first = send(url, ENDLESS, JOBS).getresponse()
    running = until(first, steps=5000)
    while not (running["preview"] and running["seconds_left"]):
        running = next_event(first)
    assert from_data_url(running["preview"]).size == (128, 128) and running["step"] > 0
    second = send(url, ENDLESS, JOBS).getresponse()
    waiting = until(second, state="queued", place=1)
    third = send(url, DOG, JOBS).getresponse()
    until(third, place=2)
    assert ask(url, JOBS, DOG)[0] == 429
    assert ask(url, f"{JOBS}/{waiting['id']}")[1]["place"] == 1
    assert ask(url, "/v1/settings", {"image": PICTURE})[0] == 200

    # Another client has no id, and the web UI's routes don't know these jobs.
    for method in ("GET", "DELETE"):
        assert ask(url, f"{JOBS}/{running['id'][:-1]}", method=method)[0] == 404
        assert ask(url, JOBS, method=method)[0] == 405
    assert ask(url, "/sdapi/v1/progress")[1]["state"]["job_count"] == 0
    assert ask(url, "/sdapi/v1/interrupt", {}) == (200, {})
    assert ask(url, f"{JOBS}/{running['id']}")[1]["state"] == "running"

    assert ask(url, f"{JOBS}/{waiting['id']}", method="DELETE")[0] == 204
    assert events_of(second)[-1]["error"]["code"] == "cancelled"
    until(third, place=1)
    assert ask(url, f"{JOBS}/{running['id']}", method="DELETE")[0] == 204
    assert events_of(first)[-1]["error"]["code"] == "cancelled"
    assert events_of(third)[-1]["type"] == "done"
    assert ask(url, f"{JOBS}/{running['id']}")[0] == 404


def test_images_come_as_they_finish_and_outlast_a_cancel(url, demo):
    fields = DOG | {"steps": 40, "count": 10}
    answer = send(url, fields, JOBS).getresponse()
    job, first = next_event(answer)["id"], until(answer, type="image")
    assert ask(url, f"{JOBS}/{job}", method="DELETE")[0] == 204
    *events, last = events_of(answer)
    assert last["error"]["code"] == "cancelled"
    assert sum(event["type"] == "image" for event in events) < 9
    expected = demo.generate("a dog", **SAME | {"steps": 40})
    assert base64.b64decode(first["image"].partition(",")[2]) == expected.to_bytes()


def test_settings_tell_of_another_export_with_the_same_name(url, demo):
    data = demo.generate("a dog", **SAME).to_bytes()
    image = Image.open(io.BytesIO(data))
    for fingerprint, count in ((demo.info.fingerprint, 0), ("0" * 64, 1)):
        info = PngImagePlugin.PngInfo()
        record = image.info["ortdiffusion"].replace(demo.info.fingerprint, fingerprint)
        info.add_text("ortdiffusion", record)
        text = f"data:image/png;base64,{base64.b64encode(png(image, pnginfo=info)).decode()}"
        warnings = ask(url, "/v1/settings", {"image": text})[1]["warnings"]
        assert ["another export named 'demo'" in w["message"] for w in warnings] == [True] * count


def test_a_filter_allows_no_preview_and_its_flags_end_the_stream(demo, monkeypatch):
    verdicts, previews = iter([False, True]), []
    monkeypatch.setattr("ortdiffusion.serve.jobs._small", previews.append)  # even if none is sent
    with serving_app(create_app(demo, safety_filter=lambda image: next(verdicts))) as url:
        events = events_of(send(url, DOG | {"count": 2, "steps": 10}, JOBS).getresponse())
    assert not previews and not any(each.get("preview") for each in events)
    assert [each["seed"] for each in events if "image" in each] == ["1"]
    assert events[-1]["error"]["flagged_seeds"] == [2]


BLANK = data_url(Image.new("L", (64, 64)))
FAULTS = [
    ("steps", {"steps": 0}),
    ("steps", {"steps": "many"}),
    ("steps", {"steps": 60, "sampler": "lcm"}),
    ("seed", {"seed": "-5"}),
    ("guidance", {"guidance": -1}),
    ("width", {"width": 65}),
    ("height", {"height": 65}),
    ("width", {"width": 4096, "height": 4096}),
    ("count", {"count": 11}),
    ("model", {"model": "other"}),
    ("sampler", {"sampler": "steps"}),
    ("schedule", {"schedule": "seed"}),
    ("clip_skip", {"clip_skip": 12}),
    ("prompt", {"prompt": "a <lora:width>"}),
    ("prompt", {"prompt": "a <lora:sunset:x>"}),
    ("negative", {"negative": "a" * 100_001}),
    ("hires", {"hires": 0.5}),
    ("hires", {"hires": 4}),
    ("hires_strength", {"hires": 2, "hires_steps": 2, "hires_strength": 0.1}),
    ("hires_steps", {"hires": 2, "hires_steps": 0}),
    ("upscaler", {"hires": 2, "upscaler": "absent"}),
    ("strength", {"strength": 0.5}),
    ("strength", {"image": PICTURE, "strength": 0.1}),
    ("image", {"image": "data:,AAAA"}),
    ("image", {"image": "/etc/hostname"}),
    ("mask", {"image": PICTURE, "mask": BLANK}),
    ("mask", {"mask": PICTURE}),
    ("mask_blur", {"image": PICTURE, "mask_blur": 2}),
    ("outpaint", {"image": PICTURE, "outpaint": [0, 0, 900, 0]}),
    ("reference", {"reference": [PICTURE]}),
    ("refiner_start", {"refiner_start": 0.5}),
    ("controlnet", STEER | {"controlnet": [["../demo-canny", 1]]}),
    ("controlnet", STEER | {"controlnet": [["absent", 1]]}),
    ("controlnet", STEER | {"control_image": []}),
    ("control_image", STEER | {"control_image": ["data:,AAAA"]}),
    ("control_start", STEER | {"control_start": [0.9], "control_end": [0.5]}),
    ("control_mode", STEER | {"control_mode": ["depth"]}),
    ("control_prep", STEER | {"control_prep": ["canny:1"]}),
    ("ip_adapter", {"ip_adapter": [["absent", 1]], "ip_image": [PICTURE]}),
]


@pytest.mark.parametrize(("field", "fields"), FAULTS, ids=lambda value: str(value)[:30])
def test_an_error_names_its_field(url, field, fields):
    images, last = run_job(url, DOG | fields)
    assert (images, last["error"]["param"]) == ([], field), last["error"]["message"]


@pytest.mark.parametrize(
    ("field", "fields"),
    [
        ("fast", {"fast": True}),
        ("negative", {"negative": "a cat", "guidance": 1}),
        ("guidance_rescale", {"guidance_rescale": 0.5, "guidance": 1}),
        ("prompt", {"prompt": "a [dog:cat:9]", "negative": "steps"}),
        ("negative", {"negative": "a [dog:cat:9]"}),
        ("control_image", STEER | {"control_image": [BLANK]}),
        ("control_image", STEER | {"width": 128}),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_warning_names_its_field(url, field, fields):
    warnings = run_job(url, DOG | fields)[1]["warnings"]
    assert [each["param"] for each in warnings] == [field], warnings


@pytest.mark.parametrize(
    "options",
    [
        STEERED | {"prompt": "-a 'dog' $(x) \"\n", "negative": "--debug", "weighting": False},
        OUTPAINTED | {"prompt": "a dog", "rng": "cuda", "fast": True, "steps": 14},
    ],
    ids=["steered", "outpainted"],
)
def test_the_command_the_python_and_the_record_each_give_the_same_image(add_ons, cli, options):
    files = {name: options[name] for name in PICTURES if name in options}
    files = {name: [each] if isinstance(each, str) else each for name, each in files.items()}
    uploads = {name: list(map(as_upload, each)) for name, each in files.items()}
    with Pipeline("base", provider="cpu") as pipe, serving_app(create_app(pipe)) as url:
        (drawn,), _ = run_job(url, {"steps": 2} | options | uploads)
        read = ask(url, "/v1/settings", {"image": drawn["image"]})[1]
    assert (read["settings"], read["warnings"]) == (drawn["settings"], [])
    assert read["pictures"].keys() == drawn["files"].keys() == files.keys()
    for name, wanted in drawn["files"].items():
        list(map(shutil.copy, files[name], wanted))
    expected = from_data_url(drawn["image"]).tobytes()
    command, *arguments = shlex.split(drawn["command"])[1:]
    assert cli(command, "--provider", "cpu", *arguments)[0] == 0
    assert Image.open("result.png").tobytes() == expected
    Path("result.png").unlink()
    exec(drawn["python"].replace("'base'", "'base', provider='cpu'"), {})
    assert Image.open("result.png").tobytes() == expected


def test_settings_turn_loras_into_tags_and_report_what_the_server_lacks(url, demo, add_ons):
    result = demo.generate("a dog", lora=(SUNSET, 0.5), **SAME)
    read = ask(url, "/v1/settings", {"image": as_upload(result.save("a.webp"))})[1]
    assert (read["settings"]["prompt"], read["warnings"]) == ("a dog <lora:sunset:0.5>", [])
    (drawn,), _ = run_job(url, read["settings"])
    assert from_data_url(drawn["image"]).tobytes() == result.image.tobytes()

    with Pipeline("base", provider="cpu") as pipe:
        pipe.generate("a dog", steps=2, **STEERED).save("steered.png")
    shutil.rmtree(add_ons)
    read = ask(url, "/v1/settings", {"image": as_upload("steered.png")})[1]
    lacking = {each["param"] for each in read["warnings"]}
    assert lacking == {"model", "controlnet", "ip_adapter", "upscaler"}
    assert read["pictures"] == {} and run_job(url, read["settings"])[1]["type"] == "done"


def test_settings_read_the_web_uis_record_and_say_when_there_is_none(url):
    (texts := PngImagePlugin.PngInfo()).add_text(
        "parameters",
        "a fox\nSteps: 3, Sampler: DPM++ 2M Karras, Seed: 7, Size: 66x64, Tiling: True",
    )
    Path("a.png").write_bytes(png(Image.new("RGB", (8, 8)), pnginfo=texts))
    read = ask(url, "/v1/settings", {"image": as_upload("a.png")})[1]
    sampling = {"steps": 3, "seed": "7", "sampler": "dpmpp-2m", "schedule": "karras", "rng": "cuda"}
    assert read["settings"] == {"prompt": "a fox", "width": 64, "height": 64, **sampling}
    assert [each["param"] for each in read["warnings"]] == [None, "width"]
    status, read = ask(url, "/v1/settings", {"image": PICTURE})
    assert (status, read["settings"]) == (200, None)
    assert "doesn't say how it was made" in read["warnings"][0]["message"]
    assert ask(url, "/v1/settings", {"image": "a.png"})[0] == 400


def test_upscales_keep_the_record_and_are_those_of_the_library(url, demo, add_ons, cli):
    demo.generate("a dog", **SAME).save("image.png")
    sent = {"image": as_upload("image.png")}
    (large,), _ = run_job(url, sent | {"upscaler": "sharp"}, "/v1/upscales")
    expected = upscale("image.png", "sharp", provider="cpu")
    assert large["settings"] == {"upscaler": "sharp", "scale": expected.scale}
    assert cli(*shlex.split(large["command"])[1:], "--provider", "cpu")[0] == 0
    (plain,), _ = run_job(url, sent, "/v1/upscales")
    assert (plain["width"], plain["command"]) == (128, None)
    for each in (from_data_url(large["image"]), Image.open("result.png")):
        assert each.tobytes() == expected.image.tobytes()
    for each in (large, plain):
        assert from_data_url(each["image"]).info == Image.open("image.png").info
    for fields, cause in (
        ({"upscaler": "../models/sharp/.."}, "no upscaler named"),
        ({"upscaler": "edges"}, "no upscaler named"),
        ({"scale": 9}, "scale: "),
        ({"image": data_url(Image.new("L", (128, 128))), "scale": 8}, "at most"),
        ({"image": data_url(Image.new("L", (129, 128)))}, "more than this server's"),
    ):
        assert cause in run_job(url, sent | fields, "/v1/upscales")[1]["error"]["message"]


@pytest.mark.parametrize("mode", ["1", "LA", "P", "I;16", "CMYK"])
def test_a_picture_in_any_colour_mode_is_resized(url, mode):
    path = Path("a.jpg" if mode == "CMYK" else "a.png")
    Image.new("L", (8, 4)).convert(mode).save(path)
    (large,), _ = run_job(url, {"image": as_upload(path)}, "/v1/upscales")
    assert from_data_url(large["image"]).convert("RGB").getcolors() == [(16 * 8, (0, 0, 0))]


def test_capabilities_offer_only_what_each_model_can_do(url, demo, klein):
    (own,) = ask(url, "/v1/capabilities")[1]["models"]
    assert (own["loras"], own["defaults"]["steps"], len(own["subjects"])) == (["sunset"], 20, 36)
    with Pipeline(klein, provider="cpu") as pipe, serving_app(create_app([demo, pipe])) as both:
        first, second = ask(both, "/v1/capabilities")[1]["models"]
        assert set(second["fields"]) - set(first["fields"]) == {"reference"}
        assert {"negative", "guidance", "clip_skip", "controlnet"}.isdisjoint(second["fields"])
        assert second["add_ons"] == [] and "ddim" not in second["samplers"]
        fields = DOG | {"model": second["id"], "reference": [PICTURE], "image": PICTURE}
        (drawn,), last = run_job(both, fields)
        picture = from_data_url(PICTURE)
        expected = pipe.generate("a dog", reference=picture, image=picture, **SAME).image
    assert from_data_url(drawn["image"]).tobytes() == expected.tobytes() and not last["warnings"]
    assert drawn["files"] == {"image": ["image.png"], "reference": ["reference-1.png"]}
