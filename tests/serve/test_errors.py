"""Each API names the field at fault, and words options in its own terms."""

import asyncio
import base64
import json
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context

import pytest
from PIL import Image, PngImagePlugin

from ortdiffusion import Pipeline, Request
from ortdiffusion.interop.records import Record
from ortdiffusion.messages import option, warn
from tests.support.clients import SAME, ask, data_url, events_of, png, run_job, send
from tests.support.processes import serving_app

pytest.importorskip("fastapi")

JOBS, GENERATIONS, EDITS = "/v1/jobs", "/v1/images/generations", "/v1/images/edits"
TXT2IMG, IMG2IMG = "/sdapi/v1/txt2img", "/sdapi/v1/img2img"
DOG = {"prompt": "a dog", "steps": 2}
IMAGE = data_url(Image.new("RGB", (64, 64)))


@pytest.mark.parametrize(
    ("path", "fields", "param"),
    [
        (GENERATIONS, {"n": 11}, "n"),
        (GENERATIONS, {"batch_size": 11}, "batch_size"),
        (GENERATIONS, {"size": "65x64"}, "size"),
        (GENERATIONS, {"size": "512x512"}, "size"),
        (GENERATIONS, {"width": 65}, "width"),
        (GENERATIONS, {"cfg_scale": -1}, "cfg_scale"),
        (GENERATIONS, {"scheduler": "absent"}, "scheduler"),
        (GENERATIONS, {"output_format": "gif"}, "output_format"),
        (GENERATIONS, {"model": "absent"}, "model"),
        (GENERATIONS, {"steps\ud800": 0}, "steps\ud800"),
        (EDITS, {"images": [IMAGE, IMAGE]}, "images"),
        (EDITS, {"image": IMAGE, "mask_image": "data:,AAAA"}, "mask_image"),
        (JOBS, {"cfg_scale": "high"}, "guidance"),
        (JOBS, {"mood": "calm"}, "mood"),
        (TXT2IMG, {"sampler_name": "Restart"}, "sampler_name"),
        (TXT2IMG, {"cfg_scale": -1}, "cfg_scale"),
        (TXT2IMG, {"enable_hr": True, "hr_scale": 2}, "hr_scale"),
        (TXT2IMG, {"enable_hr": True, "hr_resize_x": 8}, "hr_resize_x"),
        (TXT2IMG, {"tiling": True}, "tiling"),
        (IMG2IMG, {"init_images": [IMAGE], "denoising_strength": 2}, "denoising_strength"),
        (IMG2IMG, {"init_images": ["AAAA"]}, "init_images"),
        ("/sdapi/v1/png-info", {"image": "AAAA"}, "image"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_param_is_the_name_that_the_client_knows(url, path, fields, param):
    assert ask(url, path, DOG | fields)[1]["error"]["param"] == param


def test_each_api_words_a_warning_in_its_own_terms(demo):
    from ortdiffusion.serve import create_app

    def warning_filter(image):
        options = (option("hires", 2), option("count"), option("weighting", False))
        warn(" ".join([*options, option("provider", "cpu")]), "count")
        return False

    fields = DOG | SAME
    with serving_app(create_app(demo, safety_filter=warning_filter)) as url:
        ours, page = (
            events_of(send(url, fields, JOBS, headers).getresponse())[-1]["warnings"]
            for headers in ({}, {"Prefer": "labels"})
        )
        openai = ask(url, GENERATIONS, fields | {"hires_scale": 0})[1]["warnings"]
        web_ui = json.loads(ask(url, TXT2IMG, fields)[1]["info"])["warnings"]
    text = "`hires: 2` `count` `weighting: false` --provider cpu"
    assert ours == [{"message": text, "param": "count"}]
    labels = "“Hires scale: 2” “Count” “Brackets set weights: off” --provider cpu"
    assert page == [{"message": labels, "param": "count"}]
    assert openai == ["`hires_scale: 2` `n` `weighting: false` --provider cpu"]
    assert web_ui == ["`hr_scale: 2` `batch_size` `weighting: false` --provider cpu"]


def test_an_error_keeps_the_routes_that_it_names(url):
    for fields, route in (({"lora": "a"}, EDITS), ({"upscaler": "/a/b"}, "/v1/add-ons")):
        assert route in ask(url, JOBS, DOG | fields)[1]["error"]["message"]


def test_a_thread_that_inherits_its_context_gives_no_client_anothers_warnings():
    from ortdiffusion.messages import collecting
    from ortdiffusion.serve.jobs import Job, JobQueue, gathered

    class Inheriting(ThreadPoolExecutor):  # as in free-threaded Python
        def submit(self, function, *arguments):
            return super().submit(copy_context().run, function, *arguments)

    def work(text):
        warn(text)
        yield text

    async def serve(first, second):
        asyncio.get_running_loop().set_default_executor(Inheriting())
        queue = JobQueue(lambda job, outcome: None)
        with collecting(first.warnings):
            queue.add(first, work("first"))
        await gathered(queue.add(second, work("second")))

    jobs = [Job(terms=None), Job(terms=None)]
    asyncio.run(serve(*jobs))
    assert [list(map(str, job.warnings)) for job in jobs] == [["first"], ["second"]]


def test_a_lora_whose_name_two_files_have_is_not_called_lacking(tmp_path):
    from ortdiffusion.serve import create_app

    for folder in ("a", "b"):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "ink.safetensors").touch()
    record = Record(Request("a dog", lora=["ink.safetensors", "oil.safetensors"]), "other")
    (texts := PngImagePlugin.PngInfo()).add_text("ortdiffusion", record.to_json())
    image = "data:," + base64.b64encode(png(Image.new("RGB", (8, 8)), pnginfo=texts)).decode()
    pipe = Pipeline("demo", provider="cpu", lora_folder=tmp_path)
    with pipe, serving_app(create_app(pipe)) as url:
        answer = ask(url, "/v1/settings", {"image": image})[1]
        error = run_job(url, answer["settings"])[1]["error"]
    assert [warning["message"] for warning in answer["warnings"]] == [
        "It was made with the model 'other', which this server lacks, so the image will differ.",
        "It was made with the LoRA 'oil.safetensors', which this server lacks.",
    ]
    assert "are named 'ink'" in error["message"]
