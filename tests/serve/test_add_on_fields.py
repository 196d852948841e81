"""ControlNets, IP-Adapters, hires and outpainting on the server, where no field names a path."""

import base64
import io
import json
import shutil
from pathlib import Path

import pytest
from PIL import Image

from ortdiffusion import Pipeline
from ortdiffusion.options import FILE_FIELDS, OPTIONS, PIPELINE_OPTIONS
from ortdiffusion.serve import create_app, uploads
from ortdiffusion.serve.openai_api import edited_images, read_call
from tests.support.add_ons import OUTPAINTED, STEERED
from tests.support.clients import data_url, image_of, send
from tests.support.processes import serving_app

openai = pytest.importorskip("openai")

FEW = {"steps": 2, "seed": 1}
GENERATIONS, EDITS = "/v1/images/generations", "/v1/images/edits"
PICTURE = data_url(Image.radial_gradient("L").resize((32, 32)))


@pytest.fixture
def base(add_ons):
    with Pipeline("base", provider="cpu") as pipeline:
        yield pipeline


@pytest.fixture
def url(base):
    with serving_app(create_app(base, max_pixels=64 * 64)) as address:
        yield address


def uploaded(options):
    named = {name: options[name] for name in ("control_image", "ip_image") if name in options}
    return options | {n: [data_url(Image.open(f)) for f in files] for n, files in named.items()}


def refusal(url, fields, path=GENERATIONS, status=400):
    answer = send(url, {"prompt": "a dog", **FEW, **fields}, path).getresponse()
    message = json.loads(answer.read())["error"]["message"]
    assert answer.status == status, (fields, message)
    return message


def post_form(url, parts):
    """Each part is a name, and text or a file's bytes."""
    body = b""
    for name, value in parts:
        file = '; filename="x.png"' if isinstance(value, bytes) else ""
        head = f'--cut\r\nContent-Disposition: form-data; name="{name}"{file}\r\n\r\n'
        body += head.encode() + (value if file else str(value).encode()) + b"\r\n"
    headers = {"Content-Type": "multipart/form-data; boundary=cut"}
    return json.loads(send(url, body + b"--cut--\r\n", headers=headers).getresponse().read())


def test_the_client_sends_every_field_in_a_generation_and_in_an_edit(client, base):
    answer = client.images.generate(prompt="a dog", extra_body=uploaded(STEERED) | FEW)
    assert answer.size == "48x48"
    image = image_of(answer.data[0])
    assert image.tobytes() == base.generate("a dog", **STEERED, **FEW).image.tobytes()
    recorded = json.loads(image.text["ortdiffusion"])["request"]
    assert (recorded["controlnet"], recorded["upscaler"]) == (
        [["edges", 0.8], ["depth", 1]],
        "sharp",
    )
    assert str(Path.cwd()) not in repr(image.text)

    options = {
        n: v for n, v in STEERED.items() if "hires" not in n and n != "upscaler"
    } | OUTPAINTED
    options["strength"] = 1
    extra = {name: value for name, value in uploaded(options).items() if name != "image"}
    answer = client.images.edit(image=Path("a.png"), prompt="a dog", extra_body=extra | FEW)
    expected = base.generate("a dog", **options, **FEW).image
    assert (answer.size, image_of(answer.data[0]).tobytes()) == ("48x32", expected.tobytes())


@pytest.mark.parametrize("ending", ["", "[]", "[{}]"])
def test_a_generation_takes_a_form_with_files_and_lists(url, base, ending):

    options = {name: value for name, value in STEERED.items() if name.startswith(("con", "ip"))}
    parts = [
        (name + ending.format(n), Path(each).read_bytes() if name.endswith("image") else each)
        for name, values in options.items()
        for n, each in enumerate(values)
    ]
    (item,) = post_form(url, [("prompt", "a dog"), *FEW.items(), *parts])["data"]
    image = Image.open(io.BytesIO(base64.b64decode(item["b64_json"])))
    assert image.tobytes() == base.generate("a dog", **options, **FEW).image.tobytes()


def test_json_takes_pairs_single_values_and_other_names(client, base):
    expected = base.generate("a dog", controlnet="edges:0.5", control_image="a.png", **FEW).image
    picture = data_url(Image.open("a.png"))
    for fields in (
        {"controlnet": [["edges", 0.5]], "control_image": [{"image_url": picture}]},
        {
            "controlnet_model": ["edges", 0.5],
            "controlnet_image": picture,
            "control_guidance_end": 1,
        },
    ):
        answer = client.images.generate(prompt="a dog", extra_body=fields | FEW)
        assert image_of(answer.data[0]).tobytes() == expected.tobytes()


def test_the_list_has_the_add_ons_that_suit_the_model_and_follows_the_folder(url, client, add_ons):
    def listed():
        return {each.pop("id"): each for each in client.get("/add-ons", cast_to=object)["data"]}

    found = listed()
    assert found.keys() - {"demo-canny"} == {"edges", "depth", "style", "sharp"}
    assert found["edges"] == {"object": "add_on", "kind": "controlnet", "scale": 1, "modes": []}
    manifest = add_ons / "depth" / "ortdiffusion.json"
    manifest.write_text(manifest.read_text().replace('"family": "sd"', '"family": "sdxl"'))
    (add_ons / "style" / "ortdiffusion.json").write_text("{")
    (add_ons / "edges").rename(add_ons / "lines")
    assert listed().keys() - {"demo-canny"} == {"lines", "sharp"}
    assert "for the sdxl family" in refusal(url, {"controlnet": "depth", "control_image": PICTURE})


def test_no_field_opens_a_path_or_starts_a_download(url, base, add_ons, hub, monkeypatch):
    """Each name here would find a usable file or export if a command were given it."""
    monkeypatch.setenv("HOME", str(Path.cwd()))
    reached = []
    monkeypatch.setattr(base, "stream", lambda request, **_: reached.append(request) or 1 / 0)
    hub.repositories["me/edges"] = Path(shutil.copytree(add_ons / "edges", "outside")).absolute()
    shutil.copytree("outside", add_ons / ".hidden")
    names = ["outside", "../outside", "~/outside", str(Path("outside").absolute()), "..\\outside"]
    names += [
        "me/edges",
        f"{hub.url}/me/edges",
        ".hidden",
        "./edges",
        "..",
        "",
        "~",
        "~\0",
        "a.png",
    ]
    for field in FILE_FIELDS:
        for spelling in (
            field,
            field.upper().replace("_", "-"),
            f"{field}[]",
            *OPTIONS[field].aliases,
        ):
            for name in names if spelling == field else names[:1]:
                forms = [name, f"{name}:0.5", ["edges", name], [name, 0.5], [[name, None]]]
                for value in (*forms, [[[name]]], {"image_url": name}):
                    for path, more in ((GENERATIONS, {}), (EDITS, {"images": [PICTURE]})):
                        message = refusal(url, {spelling: value, **more}, path)
                        assert Path.cwd().name not in message
            assert "error" in post_form(url, [("prompt", "a dog"), (spelling, "outside")])
    for name in OPTIONS.keys() - {*FILE_FIELDS, *PIPELINE_OPTIONS, "prompt", "negative"}:
        refusal(url, {name: "me/edges"})
    assert (reached, hub.downloads) == ([], [])


def test_what_cant_be_drawn_is_refused_with_its_cause_and_no_path(url, add_ons, monkeypatch):
    steered = {"controlnet": "edges", "control_image": PICTURE}
    assert "Did you mean 'edges'?" in refusal(url, steered | {"controlnet": "edge"})
    assert "no controlnet named 'sharp'" in refusal(url, steered | {"controlnet": "sharp"})
    assert "sharp, lanczos, latent" in refusal(url, {"hires": 2, "upscaler": "base"})
    assert "needs one image" in refusal(url, {"controlnet": "edges"})
    assert "has no modes" in refusal(url, steered | {"control_mode": "depth"})
    assert "at most 8" in refusal(url, steered | {"control_image": [PICTURE] * 9})
    assert "Can't read `ip_image`" in refusal(url, {"ip_image": "data:,AAAA"})
    assert "/v1/images/edits" in refusal(url, {"image": PICTURE})
    next((add_ons / "edges").rglob("*.data")).unlink()
    assert "edges" not in refusal(url, steered, status=500)
    monkeypatch.setattr(uploads, "MAX_TOTAL_UPLOAD_PIXELS", 32 * 32)
    assert "megapixels together" in refusal(url, steered | {"ip_image": PICTURE})


def test_hires_and_outpainting_count_toward_the_size_limit(url, client):
    assert "With `hires`, 80x80 is more" in refusal(url, {"size": "32x32", "hires": 2.5})
    steered = {"controlnet": "edges", "control_image": PICTURE}
    assert "With `hires`, 72x72 is more" in refusal(url, steered | {"hires": 2.25})
    assert "About 8192x8192 is more" in refusal(url, steered | {"width": 1024, "hires": 8})
    fields = {"images": [PICTURE], "outpaint": "0,8,72,0"}
    assert "With `outpaint`, 104x40 is more" in refusal(url, fields, EDITS)
    # 2.1 times 32 is rounded down to 64.
    answer = client.images.generate(prompt="a dog", size="32x32", extra_body=FEW | {"hires": 2.1})
    assert (answer.size, answer.usage.output_tokens) == ("64x64", 64)
    large = data_url(Image.open("a.png").resize((256, 256)))
    answer = client.images.generate(prompt="a", extra_body=FEW | steered | {"control_image": large})
    assert answer.size == "64x64"


def test_outpainting_starts_from_the_first_image_of_a_model_that_takes_references():
    fields = [("image", PICTURE), ("image", PICTURE), *(("outpaint[]", "8") for _ in range(4))]
    _, request, sent = read_call([("prompt", "a dog"), *fields], is_edit=True)
    taken = edited_images(sent, request, most_references=4)
    assert (len(taken["image"]), len(taken["reference"])) == (1, 1)
