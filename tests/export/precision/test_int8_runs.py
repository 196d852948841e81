"""int8 on two trained models, away from where it was calibrated and checked."""

import numpy as np
import pytest

from ortdiffusion import Pipeline, Request
from ortdiffusion.export.reference import examples
from ortdiffusion.manifest import Manifest
from ortdiffusion.runtime.model import Stages
from tests.support.environments import draw_on, int8_kernels
from tests.support.graphs import load_graph
from tests.support.loras import random_factors, write_peft
from tests.support.measures import psnr, relative_error
from tests.support.paths import DEMO_SOURCE

pytestmark = pytest.mark.study

PROMPTS = ("a dog", "a rocket on blue", "a strawberry on green", "a cat")
SIZES = ((64, 64), (128, 128), (256, 256), (200, 72), (64, 256), (256, 192), (88, 136))


@pytest.fixture(scope="module", params=["demo", "second", "second, as a large model"])
def pipes(request, exported):
    """In int8, and in fp32."""
    source = DEMO_SOURCE if request.param == "demo" else request.getfixturevalue("second_model")
    with pytest.MonkeyPatch.context() as patch:
        options = {"precision": "int8"}
        if "large" in request.param:  # which calibrates on smaller and fewer guided runs
            patch.setattr(examples, "_ECONOMICAL_AREA", 0)
            options["slim"] = False  # so that the export isn't shared
        folders = exported(source, **options), exported(source)
    return [Pipeline(folder, provider="cpu") for folder in folders]


def test_the_median_call_of_every_run_is_within_4_percent_as_predicted(pipes, monkeypatch):
    rounded, exact = pipes
    picture = exact.generate("a cat", seed=3, steps=10, guidance=3).image
    lora = write_peft("a.safetensors", random_factors(exact._model.folder, "^unet.*blocks?"))
    runs = [{"width": w, "height": h, "guidance": g} for w, h in SIZES for g in (1, 3, 12)]
    runs += [{"image": picture, "strength": strength} for strength in (0.3, 0.7)]
    runs += [{"lora": (lora, 0.3)}, {"lora": (lora, 0.3), "width": 200, "height": 72}]
    call, errors = Stages.__call__, []

    def call_both(stages, inputs):
        twin = Stages(exact._model.adapted(stages._model.adapters), "unet", stages._conditions)
        outputs = [call(each, inputs) for each in (stages, twin)]
        errors[-1].append(relative_error(*(each["out_sample"] for each in outputs)))
        return outputs[0]

    monkeypatch.setattr(Stages, "__call__", call_both)
    for seed, options in enumerate(runs):
        errors.append([])
        rounded.generate(PROMPTS[seed % len(PROMPTS)], seed=seed, steps=10, **options)
    medians = np.array([np.median(each) for each in errors])
    predicted = Manifest.read(rounded._model.folder).parts["unet"].int8_error
    print(f"predicted {predicted:.1%}; runs {np.sort(medians * 100).round(1)}")
    assert medians.max() <= 0.04
    for measured in (np.median(medians), medians.max()):
        assert predicted / 2 <= measured <= predicted * 2


def test_pictures_have_a_median_of_42_db(pipes):
    likeness = [
        psnr(*(pipe.generate(prompt, seed=seed, steps=20, guidance=3).image for pipe in pipes))
        for seed, prompt in enumerate(PROMPTS * 3)
    ]
    print(f"{np.median(likeness):.1f} dB, at worst {min(likeness):.1f}")
    assert np.median(likeness) >= 42


def test_openvino_draws_the_same_pictures_with_int8_kernels(pipes):
    rounded, exact = pipes
    lora = str(write_peft("a.safetensors", random_factors(exact._model.folder, "^unet.*blocks?")))
    usual = [
        {"prompt": p, "seed": n, "steps": 20, "guidance": 3} for n, p in enumerate(PROMPTS * 2)
    ]
    others = [{"guidance": 1}, {"width": 136, "height": 120}, {"lora": [[lora, 0.1]]}]
    requests = usual + [usual[0] | each for each in others]
    images, _ = draw_on("openvino", rounded._model.folder, requests)
    expected = (exact.generate(Request(**each)).image for each in requests)
    likeness = list(map(psnr, images, expected))
    print(f"On OpenVINO: {np.round(likeness, 1)}")
    assert np.median(likeness[: len(usual)]) >= 35 and min(likeness) >= 25

    once = [{"prompt": "a dog", "steps": 1, "guidance": 1}]
    _, printed = draw_on("openvino", rounded._model.folder, once, ONEDNN_VERBOSE="1")
    graphs = [load_graph(rounded._model.folder, part).graph for part in ("unet", "vae_decoder")]
    kinds = [node.op_type for graph in graphs for node in graph.node]
    layers = sum(map(kinds.count, ("QLinearConv", "MatMulIntegerToFloat", "Scan")))
    assert int8_kernels(printed) == layers > 20
