"""OpenAI's fields and types, other programs' names, and the warnings of each request."""

import json
import logging
import threading
import typing

import pytest
from PIL import Image

from ortdiffusion.messages import collecting, warn
from tests.support.clients import QUICK, SAME, client_of, data_url, decoded, events_of, png, send
from tests.support.processes import serving_app

types = pytest.importorskip("openai.types")

PICTURE = Image.new("RGB", (64, 64), "teal")
EDITS = "/v1/images/edits"


def choices(annotation):
    """Each literal value of a type, or else a value of each plain type in it."""
    if typing.get_origin(annotation) is typing.Literal:
        return list(typing.get_args(annotation))
    plain = {int: [2], bool: [True], str: ["x"]}.get(annotation, [])
    return plain + [value for each in typing.get_args(annotation) for value in choices(each)]


def test_every_field_and_value_of_the_client_is_read():
    from ortdiffusion.serve.openai_api import read_call

    fields = typing.get_type_hints(types.image_generate_params.ImageGenerateParamsBase)
    fields |= typing.get_type_hints(types.image_edit_params.ImageEditParamsBase)
    for name in fields.keys() - {"image", "images", "mask", "markup", "prompt", "size"}:
        for value in {*choices(fields[name])} - {"gif", "svg"} or [{"model": "x"}]:
            with collecting(warnings := []):
                call, *_ = read_call({"prompt": "a dog", name: value}.items())
            is_reported = any(name in warning.message for warning in warnings)
            assert is_reported or value == "auto" or getattr(call, name) == value, (name, value)


def test_openais_sizes_and_models_pass_by_default(demo):
    from ortdiffusion.serve import create_app

    sizes = typing.get_type_hints(types.image_generate_params.ImageGenerateParamsBase)["size"]
    with serving_app(create_app(demo)) as url, client_of(url) as client:
        for size in {*choices(sizes)} - {"x"}:  # a stream starts once its request has passed
            connection = send(url, {"prompt": "a dog", "size": size, "stream": True})
            assert connection.getresponse().status == 200, size
            connection.close()
        for name in choices(types.ImageModel):
            assert client.models.retrieve(name).id == "demo"
        types.Model.model_validate_json(send(url, path="/v1/models/demo").getresponse().read())


@pytest.mark.parametrize("is_edit", [False, True])
def test_answers_and_events_have_the_clients_types_and_true_counts(url, demo, is_edit):
    from tokenizers import Tokenizer

    body = {"prompt": "a red dog", "negative": "blurry", "n": 2, "size": "64x80", "steps": 8}
    path, (partial, completed) = (
        "/v1/images/generations",
        typing.get_args(
            typing.get_args(types.ImageEditStreamEvent if is_edit else types.ImageGenStreamEvent)[0]
        ),
    )
    if is_edit:
        path, body["images"] = EDITS, [{"image_url": data_url(PICTURE)}]
    answer = send(url, body, path).getresponse().read()
    usage = types.ImagesResponse.model_validate_json(answer, strict=True).usage
    tokenizer = Tokenizer.from_file(str(next(demo.info.folder.rglob("tokenizer.json"))))
    tokenizer.no_padding()
    text = len(tokenizer.encode("a red dog blurry", add_special_tokens=False))
    image = 8 * 10 * is_edit
    assert usage.model_dump(exclude_none=True) == {
        "input_tokens": text + image,
        "input_tokens_details": {"text_tokens": text, "image_tokens": image},
        "output_tokens": 2 * 8 * 10,
        "total_tokens": text + image + 2 * 8 * 10,
    }
    stream = send(url, body | {"stream": True, "partial_images": 1}, path).getresponse()
    first, *rest = events_of(stream)
    assert partial.model_validate(first, strict=True).partial_image_index == 0
    totals = [completed.model_validate(each, strict=True).usage.total_tokens for each in rest]
    assert (len(totals), sum(totals)) == (2, usage.total_tokens)


def test_other_programs_names_work_in_json_and_in_forms(client, demo):
    theirs = {"negative_prompt": "a cat", "num_inference_steps": 4, "CFG scale": 3, "seed": 1}
    theirs |= {"sampler_name": "DPM++ 2M", "scheduler": "Karras", "batch_size": 1, "n_iter": 2}
    ours = {"negative": "a cat", "steps": 4, "guidance": 3, "sampler": "dpmpp-2m", "count": 2}
    ours = SAME | ours | {"schedule": "karras"}
    answer = client.images.generate(prompt="a dog", size="64x64", extra_body=theirs)
    assert decoded(answer.data[1]) == demo.generate("a dog", **ours).to_bytes(index=1)
    theirs["denoising_strength"] = 0.5
    answer = client.images.edit(image=png(PICTURE), prompt="a dog", extra_body=theirs)
    expected = demo.generate("a dog", image=PICTURE, strength=0.5, **ours)
    assert (decoded(answer.data[1]), answer.warnings) == (expected.to_bytes(index=1), [])
    any_seed = {"prompt": "a dog", "extra_body": SAME | {"seed": -1}}
    assert len({client.images.generate(**any_seed).data[0].seed for _ in range(3)}) > 1


@pytest.mark.parametrize("depth", range(900, 1000, 7))
def test_nested_values_are_ignored_or_refused(url, depth):
    nested = "[" * depth + "]" * depth
    answer = send(url, f'{{"prompt": "a dog", "user": {nested}, "size": {nested}}}').getresponse()
    assert answer.status == 400


@pytest.mark.parametrize("stream", [False, True])
def test_warnings_reach_each_request_that_causes_them(client, stream):
    def warnings(**fields):
        answer = client.images.generate(prompt="a dog", stream=stream, **QUICK | fields)
        return (list(answer)[-1] if stream else answer).warnings

    idle = {"extra_body": SAME | {"fast": True, "guidance": 1, "negative": "a cat"}}
    for _ in range(2):
        found = warnings(model="dall-e-3", background="transparent", quality="high", **idle)
        starts = ("quality", "The background", "model", "`fast`", "The negative prompt")
        assert len(found) == len(starts) and all(map(str.startswith, found, starts)), found
        assert warnings(model="demo", background="auto", quality="auto") == []


def test_warnings_name_no_folder_and_are_none_of_another_threads(demo, tmp_path, caplog):
    from ortdiffusion.serve import create_app

    other = {"fast": True, **SAME}

    def meanwhile(image):
        """Runs on the pipeline's thread, in the middle of the request."""
        lora = tmp_path / "O'Brien's loras" / "ink v2.safetensors"
        warn(f"Part of {lora} is unused.")
        warn(r"'C:\Users\A B\x.pt' and /srv/y.pt differ: 1 / 2, and/or \(z\).")
        logging.getLogger("ortdiffusion.runtime.engine.session_pool").warning("Out of memory.")
        (thread := threading.Thread(target=warn, args=["Another thread's."])).start()
        thread.join()
        return False

    with serving_app(create_app(demo, safety_filter=meanwhile)) as url:
        waiting = send(url, {"prompt": "a dog", **SAME, "steps": 30, "stream": True}).getresponse()
        demo.generate("a cat", **other)  # takes turns with it on the same thread
        (event,) = events_of(waiting)
    assert event["warnings"] == [
        "Part of ink v2.safetensors is unused.",
        r"'x.pt' and y.pt differ: 1 / 2, and/or \(z\).",
    ]
    assert all(each in caplog.text for each in ("O'Brien", "Out of memory", "`fast`", "Another"))
    assert str(tmp_path) not in json.dumps(event)
