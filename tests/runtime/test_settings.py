"""Applying a record to a model, with the differences as data."""

import shutil
from pathlib import Path

from ortdiffusion import Request, add_on_info, model_info
from ortdiffusion.interop.records import Record
from ortdiffusion.interop.webui import read_parameters
from ortdiffusion.messages import option
from ortdiffusion.runtime.library import BUNDLED, named_exports
from ortdiffusion.runtime.settings import Difference, Repetition
from tests.support.paths import SUNSET


def test_our_record_finds_what_is_installed_and_lists_the_rest():
    files = {
        "lora": ((SUNSET.name, 0.5),),
        "image": "a.png",
        "controlnet": (("old", 0.8),),
        "control_image": ("b.png",),
        "upscaler": "gone",
    }
    fingerprints = {"old": add_on_info("demo-canny").fingerprint}
    request = Request("a dog", hires=2, control_end=0.5)
    repetition = Repetition(Record(request, "../demo", files=files, fingerprints=fingerprints))
    assert repetition.find_export("model", "../demo", named_exports()) is None
    repetition.find_files({"lora": SUNSET.parent})
    request = repetition.request_for(model_info("demo"))
    assert request.controlnet == ((str(BUNDLED["demo-canny"]), 0.8),)
    assert (request.lora, request.upscaler) == (((str(SUNSET), 0.5),), "lanczos")
    assert repetition.differences == [
        Difference("model", "../demo", "not installed"),
        Difference("image", ["a.png"], "not given"),
        Difference("controlnet", "old", "renamed", "demo-canny"),
        Difference("control_image", ["b.png"], "not given"),
        Difference("upscaler", "gone", "not installed"),
    ]


def test_a_missing_controlnet_takes_its_settings_and_images_with_it():
    outside = shutil.copytree(BUNDLED["demo-canny"], Path("net").absolute())
    files = {"controlnet": (("demo-canny", 1.0), (str(outside), 1.0)), "control_image": ("a", "b")}
    repetition = Repetition(Record(Request("a dog", control_end=0.5), files=files))
    repetition.find_files({})
    assert repetition.request_for(model_info("demo")) == Request("a dog")
    assert repetition.differences == [Difference("controlnet", str(outside), "not installed")]


def test_another_programs_setting_says_what_it_needs():
    record = read_parameters("a fox\nSteps: 2, Seed: 3, Size: 32x32, Denoising strength: 0.6")
    repetition = Repetition(record)
    assert repetition.request_for(model_info("demo")).strength is None
    needs = f"needs {option('image')}"
    assert repetition.differences == [Difference("strength", 0.6, "unsupported", needs)]
    assert Repetition(record, {"image": "a.png"}).request_for(model_info("demo")).strength == 0.6
