"""The official client against the running command."""

import json
import shutil
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import save_file

from ortdiffusion.options import FILE_FIELDS, OPTIONS
from tests.support.clients import ENDLESS, KEY, QUICK, SAME, decoded, image_of, png, send
from tests.support.paths import SUNSET
from tests.support.processes import serving

openai = pytest.importorskip("openai")

QUEUE = 3
VECTORS = np.random.default_rng(0).standard_normal((2, 64), np.float32)
FILE_SPELLINGS = [
    each for name in FILE_FIELDS for each in (name, name.upper(), *OPTIONS[name].aliases)
]


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    shutil.copytree(SUNSET.parent, folder / "models" / "loras")
    (embeddings := folder / "models" / "embeddings").mkdir()
    save_file({"emb_params": VECTORS}, embeddings / "My Style (1).safetensors")
    save_file({"emb_params": VECTORS[:, :7].copy()}, embeddings / "narrow.safetensors")
    (embeddings / "damaged.safetensors").write_text("cut")
    flags = ("-m", "demo", "--provider", "cpu", "--api-key", KEY, "--queue", QUEUE)
    with serving(*flags, folder=folder) as address:
        yield address


def test_it_is_on_loopback_and_all_but_health_needs_the_key(url, client):
    assert urlsplit(url).hostname == "127.0.0.1"
    assert [model.id for model in client.models.list()] == [client.models.retrieve("demo").id]
    wrong = client.with_options(api_key="secre")
    for call in (wrong.models.list, lambda: wrong.images.generate(prompt="a dog")):
        with pytest.raises(openai.AuthenticationError):
            call()
    assert send(url, path="/health", headers={"Authorization": ""}).getresponse().status == 200


def test_generations_are_those_of_the_library(client, demo):
    extras = {"steps": 2, "seed": 1, "negative": "a cat", "sampler": "Euler a"}
    answer = client.images.generate(
        model="gpt-image-1", prompt="a dog", n=2, size="64x72", quality="high", extra_body=extras
    )
    result = demo.generate("a dog", count=2, width=64, height=72, **extras)
    assert list(map(decoded, answer.data)) == [result.to_bytes(index=n) for n in range(2)]
    assert (answer.size, [item.seed for item in answer.data]) == ("64x72", [1, 2])
    linked = client.images.generate(
        prompt="a", output_format="webp", response_format="url", **QUICK
    )
    assert linked.data[0].url.startswith("data:image/webp;base64,UklGR")


def test_edits_with_and_without_a_mask(client, demo):
    picture, white = demo.generate("a dog", **SAME).image, Image.new("L", (64, 64))
    white.paste(255, (8, 8, 40, 40))
    holed = Image.new("RGBA", (64, 64), "white")
    holed.paste((0, 0, 0, 0), (8, 8, 40, 40))
    for mask, meant in ((None, None), (white, white), (holed, white)):
        masks = {"mask": png(mask)} if mask else {}
        answer = client.images.edit(image=[png(picture)], prompt="a cat", **masks, **QUICK)
        expected = demo.generate("a cat", image=picture, mask=meant, **SAME)
        assert decoded(answer.data[0]) == expected.to_bytes()


@pytest.mark.parametrize("kind", ["generation", "edit"])
def test_streams_give_partial_images_and_then_the_image(client, kind):
    options = {"prompt": "a dog", "size": "64x64", "extra_body": {"steps": 8, "seed": 1}}
    call = client.images.generate
    if kind == "edit":
        call, options["image"] = client.images.edit, png(Image.new("RGB", (64, 64)))
    *partials, last = call(stream=True, partial_images=2, **options)
    assert [(each.type, each.partial_image_index) for each in partials] == [
        (f"image_{kind}.partial_image", n) for n in range(2)
    ]
    assert image_of(partials[0]).size == (64, 64)
    assert (last.type, decoded(last)) == (
        f"image_{kind}.completed",
        decoded(call(**options).data[0]),
    )


def test_a_lora_is_found_by_name_in_the_servers_folder(client, demo):
    (item,) = client.images.generate(prompt="a dog <lora:sunset:0.5>", **QUICK).data
    expected = demo.generate("a dog", lora=(SUNSET, 0.5), **SAME).image
    assert image_of(item).tobytes() == expected.tobytes()


def test_an_embedding_is_found_by_name_and_a_faulty_one_is_a_warning_each_time(client, demo):
    save_file({"emb_params": VECTORS}, "word.safetensors")
    answer = client.images.generate(prompt="a dog, My Style (1)", **QUICK)
    expected = demo.generate("a dog, word", embedding="word.safetensors", **SAME).image
    assert (image_of(answer.data[0]).tobytes(), answer.warnings) == (expected.tobytes(), [])
    for _ in range(2):
        prompt = "narrow, damaged <lora:sunset:1:1:lbw=MIDD>"
        warnings = client.images.generate(prompt=prompt, **QUICK).warnings
        assert [each.split()[0] for each in warnings] == ["'lbw=MIDD'", "'damaged'", "'narrow'"]
        assert not any("/" in each for each in warnings)


@pytest.mark.parametrize(
    ("body", "status", "message"),
    [
        *(({name: str(SUNSET)}, 400, "can't name a file") for name in FILE_SPELLINGS),
        ({"embedding": [str(SUNSET)]}, 400, "can't name a file"),
        ({"prompt": f"<lora:{SUNSET}>"}, 400, "There is no LoRA"),
        ({"prompt": "<lora:../loras/sunset>"}, 400, "There is no LoRA"),
        ({"model": "someone/model"}, 404, "only 'demo'"),
        ({"refiner": "someone/model"}, 400, "Unknown field"),
        ({"latents": [[[[0]]]]}, 400, "Unknown field"),
        ({"size": "2048x2048"}, 400, "pixels"),
        ({"width": 8192, "height": 232}, 400, "pixels"),
        ({"size": "65x64", "stream": True}, 400, "multiple of 8"),
        ({"size": "large"}, 400, "512x768"),
        ({"n": 11}, 400, "n: "),
        ({"steps": "many"}, 400, "steps: "),
        ({"prompt": None}, 400, "prompt: "),
        ({"prompt": "\ud800"}, 400, ""),
        ({"output_format": "svg"}, 400, "'png', 'jpeg' or 'webp'"),
        ({"steps": 2, "num_inference_steps": 3}, 400, "both set the steps"),
        ({"size": "64x64", "width": 72}, 400, "both set the width"),
        ({"batch_size": 4, "n_iter": 3}, 400, "n: "),
        ({"cfg_scale": "high"}, 400, "cfg_scale: "),
        (dict.fromkeys(map(str, range(101))), 400, "100 fields"),
        ("[" * 100_000, 400, "JSON object"),
        (" " * 3_000_000, 413, "2 MB"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_calls_get_openais_form_of_error(url, body, status, message):
    answer = send(url, {"prompt": "a dog"} | body if isinstance(body, dict) else body).getresponse()
    assert answer.status == status
    assert message in json.load(answer)["error"]["message"]


def test_bad_uploads(url, client):
    whole = png(Image.effect_noise((64, 64), 50))
    for image, message in (
        (b"text", "Can't read `image`"),
        (whole[:500], "truncated"),
        (png(Image.new("1", (6000, 5000))), "megapixels"),
        (png(Image.new("1", (1, 70_000))), "a side of over"),
        (png(Image.effect_noise((2000, 1000), 50))[:500], "truncated"),
        ([whole, whole], "one image"),
    ):
        with pytest.raises(openai.BadRequestError, match=message):
            client.images.edit(image=image, prompt="a dog")
    assert send(url, b"", headers={"Content-Length": str(10**9)}).getresponse().status == 413
    unannounced = (bytes(10**6) for _ in range(26))
    assert send(url, unannounced).getresponse().status == 413


def test_a_full_queue_answers_429_and_leaving_frees_it(url, client):
    drawing = send(url, ENDLESS)
    stream = drawing.getresponse()
    assert stream.status == 200  # it would take many minutes
    waiting = [send(url, ENDLESS | {"stream": n == 0}) for n in range(QUEUE)]
    while (answer := send(url, {}).getresponse()).status != 429:
        time.sleep(0.01)
    assert int(answer.headers["Retry-After"]) >= 1
    assert send(url, path="/health").getresponse().status == 200
    for each in (*waiting, stream, drawing):
        each.close()
    while send(url, {}).getresponse().status == 429:
        time.sleep(0.01)
    assert client.images.generate(prompt="a dog", **QUICK).data


def test_each_of_32_clients_gets_its_own_image_or_a_429(client, demo):
    def ask(seed):
        try:
            options = {"size": "64x64", "extra_body": {"steps": 2, "seed": seed}}
            return decoded(client.images.generate(prompt="a dog", **options).data[0])
        except openai.RateLimitError:
            return None

    with ThreadPoolExecutor(32) as threads:
        drawn = {seed: data for seed, data in enumerate(threads.map(ask, range(32))) if data}
    assert len(drawn) > QUEUE
    assert drawn == {s: demo.generate("a dog", **SAME | {"seed": s}).to_bytes() for s in drawn}


def test_without_a_key_web_pages_are_refused_and_faults_name_no_path(demo_copy):
    with serving("-m", demo_copy, "--provider", "cpu") as url:
        page = {"Origin": "http://localhost:3000"}
        assert send(url, {"prompt": "a"}, headers=page).getresponse().status == 403
        (demo_copy / "unet" / "model.onnx.data").unlink()
        answer = send(url, {"prompt": "a"}).getresponse()
        assert answer.status == 500 and demo_copy.name.encode() not in answer.read()
        streamed = send(url, {"prompt": "a", "stream": True}).getresponse()
        assert streamed.read().startswith(b"event: error")


def test_a_taken_port_and_an_empty_key_are_refused(cli):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        status, _, messages = cli("serve", "--port", taken.getsockname()[1])
    assert status == 2 and "Change --host or --port" in messages
    assert "API key" in cli("serve", "-m", "demo", "--port", 0, "--api-key", "")[2]
