"""A request's errors and warnings: the field that each names, and whose result has them."""

import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import load_file, save_file

from ortdiffusion import Pipeline, Request
from ortdiffusion.errors import InputError
from ortdiffusion.messages import Message, as_flag, collecting
from ortdiffusion.options import OPTIONS
from tests.support.paths import SUNSET
from tests.support.pictures import mask_of, photo

SMALL = {"seed": 1, "steps": 2, "width": 32, "height": 32}
PHOTO, BLANK, MASK = photo(32, 32), Image.new("L", (32, 32)), mask_of((32, 32), (8, 8, 24, 24))
EDGES = {"controlnet": "demo-canny", "control_image": MASK}
OWN_SIZE = {"width": None, "height": None, "steps": 1}
FLAG = re.compile(rf"({'|'.join(map(as_flag, OPTIONS))}|--no-weighting)(?![\w-])|[\ufdd0\ufdd1]")

ERRORS = [
    ("prompt", {"prompt": "a (dog:1000)"}),
    ("negative", {"negative": "a (cat:1000)"}),
    ("negative", {"negative": "a BREAK " * 201}),
    ("prompt", {"prompt": "a <lora:absent>"}),
    ("lora", {"lora": "absent.safetensors"}),
    ("embedding", {"embedding": "absent.safetensors"}),
    ("clip_skip", {"clip_skip": 12}),
    ("width", {"width": 33}),
    ("height", {"height": 33}),
    ("count", {"count": 1000, "width": 2048, "height": 2048}),
    ("steps", {"steps": 60, "sampler": "lcm"}),
    ("refiner_start", {"refiner_start": 0.5}),
    ("latents", {"latents": np.zeros((2, 4, 4, 4))}),
    ("negative_prompt_embeds", {"negative_prompt_embeds": np.zeros((1, 77, 3))}),
    ("image", {"image": "absent.png"}),
    ("strength", {"strength": 0.5}),
    ("strength", {"image": PHOTO, "strength": 0.1}),
    ("mask", {"mask": MASK}),
    ("mask", {"image": PHOTO, "mask": "absent.png"}),
    ("mask", {"image": PHOTO, "mask": BLANK}),
    ("mask_blur", {"image": PHOTO, "mask_blur": 2}),
    ("outpaint", {"image": PHOTO, "outpaint": (0, 0, 0, 0)}),
    ("outpaint", {"image": PHOTO, "outpaint": (0, 0, 8190, 0)}),
    ("outpaint", {"image": PHOTO, "outpaint": (0, 0, 1, 0)}),
    ("reference", {"image": PHOTO, "reference": PHOTO}),
    ("controlnet", EDGES | {"controlnet": "absent"}),
    ("controlnet", EDGES | {"controlnet": "demo"}),
    ("controlnet", EDGES | {"control_image": None}),
    ("control_image", {"control_image": MASK}),
    ("control_image", EDGES | {"control_image": [MASK, MASK]}),
    ("control_image", EDGES | {"image": PHOTO, "control_image": "absent.png"}),
    ("control_mode", EDGES | {"control_mode": "depth"}),
    ("control_start", EDGES | {"control_start": 0.9, "control_end": 0.5}),
    ("control_end", EDGES | {"control_end": 0.1}),
    ("control_end", EDGES | {"control_end": [0.5, 1]}),
    ("ip_adapter", {"ip_adapter": "demo-canny", "ip_image": PHOTO}),
    ("ip_image", {"ip_image": PHOTO}),
    ("hires", {"hires": 0.5}),
    ("hires", {"hires": 8, "width": 2048}),
    ("hires", {"hires": 2, "image": PHOTO, "mask": MASK}),
    ("hires_steps", {"hires_steps": 2}),
    ("hires_steps", {"hires": 2, "hires_steps": 60, "sampler": "lcm"}),
    ("hires_strength", {"hires": 2, "hires_steps": 2, "hires_strength": 0.1}),
    ("upscaler", {"hires": 2, "upscaler": "absent"}),
]
WARNINGS = [
    ("prompt", {"prompt": "a [dog:cat:9]", "negative": "steps"}),
    ("negative", {"negative": "a [dog:cat:9]"}),
    ("prompt", {"prompt": "a dog AND a cat"}),
    ("negative", {"negative": "a dog AND a cat"}),
    ("negative", {"negative": "a cat", "guidance": 1, "hires": 1}),
    ("guidance_rescale", {"guidance_rescale": 0.5, "guidance": 1}),
    ("fast", {"fast": True}),
    ("image", OWN_SIZE | {"image": photo(400, 100), "strength": 1}),
    ("control_image", OWN_SIZE | EDGES | {"control_image": MASK.resize((400, 100))}),
    ("control_image", EDGES | {"control_image": BLANK}),
    ("control_image", EDGES | {"width": 64}),
]


def request(**options):
    return Request(**{"prompt": "a dog"} | SMALL | options)


def fields(holder):
    return [warning.field for warning in holder.warnings]


@pytest.mark.parametrize(
    ("kind", "field", "options"),
    [*(("error", *row) for row in ERRORS), *(("warning", *row) for row in WARNINGS)],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_message_names_its_field_and_no_flag(demo, caplog, kind, field, options):
    options = {"prompt": "a dog"} | SMALL | options
    prompt = options.pop("prompt")
    if kind == "error":
        with pytest.raises(InputError) as caught:
            demo.generate(prompt, **options)
        message = caught.value
    else:
        (message,) = demo.generate(prompt, **options).warnings
        assert isinstance(message, Message) and caplog.messages == [message.message]
    assert message.field == field and not FLAG.search(str(message))


def test_an_unreadable_reference_or_adapter_image_does_not_blame_the_start_image(klein, add_ons):
    for model, field, options in (
        (klein, "reference", {}),
        ("base", "ip_image", {"ip_adapter": "style"}),
    ):
        with Pipeline(model, provider="cpu") as pipe, pytest.raises(InputError) as caught:
            pipe.stream("a dog", image=PHOTO, **options, **{field: "absent.png"})
        assert caught.value.field == field and "Can't read absent.png" in str(caught.value)


def test_a_step_has_the_warnings_so_far_and_a_collector_gets_them_all(demo):
    verdicts = iter([False, True])
    with collecting(collected := []):
        stream = demo.stream(request(fast=True, count=2), safety_filter=lambda _: next(verdicts))
        first = next(stream)
        first.preview()
        second, _, last = stream
    assert fields(first) == ["fast"]
    assert fields(second) == fields(second.finished) == ["fast", None]
    assert fields(last) == ["fast", None, "seed"]
    assert last.warnings == last.result.warnings == collected


def test_requests_that_take_turns_each_get_their_own_warnings(demo):
    requests = [request(prompt="a AND b"), request(), request(fast=True, negative="a AND b")] * 2
    expected = [["prompt"], [], ["fast", "negative"]] * 2
    assert list(map(fields, demo.generate_many(requests))) == expected
    with ThreadPoolExecutor(len(requests)) as threads:
        assert list(map(fields, threads.map(demo.generate, requests))) == expected
    *_, last_steps = zip(*map(demo.stream, requests), strict=True)
    assert list(map(fields, last_steps)) == expected


def test_a_cached_lora_or_prompt_warns_every_request_that_uses_it(demo):
    save_file(load_file(SUNSET) | {"stray": np.ones((2, 2), np.float32)}, "a.safetensors")
    first, again = (demo.generate(request(prompt="a AND b", lora="a.safetensors")) for _ in "12")
    assert fields(first) == ["lora", "prompt"] and again.warnings == first.warnings
    assert demo.generate(request()).warnings == []
