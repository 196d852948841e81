"""A UNet's ControlNet in int8 and fp16."""

import functools
import logging
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from ortdiffusion import Pipeline, Request
from ortdiffusion.errors import ExportError, GenerationError
from ortdiffusion.export import export_model, validate
from ortdiffusion.export.measure import int8
from ortdiffusion.export.models import controlnet as network
from ortdiffusion.manifest import Manifest
from ortdiffusion.runtime.inspector import Inspector
from tests.support import controlnets, oracle
from tests.support.checkpoints import edit_tensors
from tests.support.controlnets import hint
from tests.support.environments import draw_on, int8_kernels
from tests.support.graphs import load_graph, operators
from tests.support.measures import psnr, relative_error
from tests.support.paths import CANNY_SOURCE, DEMO_SOURCE, EDGES

QUICK = {"slim": False, "validate": "none"}
export = functools.partial(export_model, output="out", provider="cpu", slim=False)
# Calibration has none of these prompts, and makes its own edges.
REQUESTS = [
    {"prompt": f"Draw a {subject}", "seed": seed, "steps": 10, "control_image": str(EDGES)}
    for seed, subject in enumerate(("frog", "strawberry", "penguin", "robot", "pumpkin"))
]
BLOCK = "mid_block.attentions.0.transformer_blocks.0"


def edited(source, factors):
    """Return a copy whose tensors under these names are so many times as large."""

    def multiply(tensors):
        for prefix, factor in factors.items():
            names = [name for name in tensors if name.startswith(prefix)]
            assert names
            tensors.update({name: tensors[name] * factor for name in names})

    edit_tensors(copy := Path(shutil.copytree(source, "source")).absolute(), multiply)
    return copy


def distance(base, controlnet, source, model, provider="cpu"):
    """Return how far its latents are from those that diffusers draws with the source."""
    with Pipeline(base, provider=provider) as pipe:
        result = pipe.generate(
            "a dog", seed=3, steps=2, controlnet=controlnet, control_image=hint()
        )
    call = oracle.arguments(result.request) | {"image": hint()}
    return oracle.distance(result, controlnets.pipeline(model, source), call)[0]


@pytest.fixture(scope="module")
def canny(exported):
    """The trained ControlNet in int8, calibrated with the demo in int8."""
    return exported(CANNY_SOURCE, precision="int8", base=exported(DEMO_SOURCE, precision="int8"))


def likeness(images, demo):
    """Return the median and the worst PSNR of `REQUESTS`, against the demo and its ControlNet."""
    expected = (demo.generate(Request(**each), controlnet="demo-canny").image for each in REQUESTS)
    scores = list(map(psnr, images, expected))
    print(f"{np.median(scores):.1f} dB, and at worst {min(scores):.1f} dB")
    return np.median(scores), min(scores)


def test_the_trained_controlnet_is_mostly_int8(canny):
    manifest = Manifest.read(canny)
    assert [part.precision for part in manifest.parts.values()] == ["fp32", "int8"]
    assert manifest.parts["controlnet"].int8_share > 0.7
    assert manifest.providers == ["cpu", "openvino"]
    assert operators(load_graph(canny, "controlnet")) >= {"QLinearConv"}


@pytest.mark.parametrize("options", [{}, {"precision": "int8"}])
def test_it_keeps_the_pictures_of_either_demo(canny, exported, demo, options):
    with Pipeline(exported(DEMO_SOURCE, **options), provider="cpu") as pipe:
        images = [pipe.generate(Request(**each), controlnet=canny).image for each in REQUESTS]
    median, worst = likeness(images, demo)
    assert median >= 35 and worst >= 30


def test_openvino_runs_it_in_int8(canny, demo):
    requests = [each | {"controlnet": str(canny)} for each in REQUESTS]
    images, printed = draw_on("openvino", "demo", requests, ONEDNN_VERBOSE="1")
    assert int8_kernels(printed)
    assert likeness(images, demo)[0] >= 35


def test_it_can_be_qdq(demo):
    folder = export(CANNY_SOURCE, precision="int8", target="portable", base="demo")
    assert Manifest.read(folder).parts["controlnet"].int8_share > 0.4
    used = operators(load_graph(folder, "controlnet"))
    assert "DequantizeLinear" in used and "QLinearConv" not in used
    images = [demo.generate(Request(**each), controlnet=folder).image for each in REQUESTS]
    assert likeness(images, demo)[0] >= 35


def test_a_union_in_int8_is_written_again_if_it_misses_on_held_out_runs(
    small, exported, monkeypatch, caplog
):
    caplog.set_level(logging.INFO)
    source, base = small(controlnets.write_union), exported(small("sdxl"), **QUICK)
    monkeypatch.setattr(validate, "HELD_OUT_BOUND", 0.006)
    folder = export(source, precision="int8", base=base)
    parts = Manifest.read(folder).parts
    assert "Writing controlnet again" in caplog.text
    assert [part.precision for part in parts.values()] == ["fp32", "int8"]
    assert parts["controlnet"].int8_share > 0 and parts["controlnet"].int8_error < 0.006
    asked = {"seed": 3, "control_image": hint(), "control_mode": "depth"}
    with Pipeline(base, provider="cpu") as pipe:
        rounded, exact = (
            pipe.generate("a dog", controlnet=each, **asked).latents
            for each in (folder, exported(source))
        )
    assert 0 < relative_error(rounded, exact) < 0.02


def test_each_residual_counts_the_same_in_choosing_layers_unless_it_is_tiny():
    sizes = (5.0, 0.5, 0.001)
    residuals = [torch.full((1, count), size) for count, size in zip((4, 9, 1), sizes, strict=True)]
    joined = int8._evenly_weighted(residuals, 0.02).split([4, 9, 1], 1)
    assert [float(each.norm()) for each in joined] == pytest.approx([1, 1, 0.01])
    untrained = torch.zeros(1, 4, requires_grad=True)
    int8._evenly_weighted([untrained], 0.02).backward(torch.full((1, 4), 1e20))
    assert untrained.grad.isfinite().all()


@pytest.mark.parametrize(("size", "precision"), [(1e-3, "fp32"), (1e-2, "fp16")])
def test_validation_finds_a_small_residual_that_is_wrong(small, monkeypatch, size, precision):
    run = network._run_controlnet

    def negated(levels, module, inputs):
        outputs = run(levels, module, inputs)
        return outputs | {"skip_1": -outputs["skip_1"]}

    monkeypatch.setattr(network, "_run_controlnet", negated)
    source = edited(small(controlnets.write), {"controlnet_down_blocks.1.": size})
    with pytest.raises(ExportError, match="controlnet differs from torch"):
        export(source, precision=precision)


def largest_on_outliers(folder, provider):
    """Run it on a prompt whose first token is like that of SDXL's encoders."""
    rng, widths = np.random.default_rng(0), Manifest.read(folder).parts["controlnet"].interface
    sides = {"sample": (8, 8), "hint": (8, 8), "text_embeds": (), "time_ids": ()}
    inputs = {name: rng.standard_normal((1, widths[name], *v)) for name, v in sides.items()}
    states = rng.standard_normal((1, 77, widths["encoder_hidden_states"]))
    states[0, 0, [3, 20]] = 800, -800
    inputs |= {"encoder_hidden_states": states, "timestep": np.ones(1), "scale": np.ones((1, 1))}
    outputs = Inspector(folder, provider).run("controlnet", inputs, "model.onnx")
    return max(np.abs(each).max() for each in outputs.values())


def test_outliers_survive_fp16_without_a_base(small, exported, webgpu, caplog, monkeypatch):
    """Its values overflow only on CLIP's outliers, and one residual is too small for fp16."""
    factors = {f"{BLOCK}.attn2.to_v.": 1000, f"{BLOCK}.attn2.to_out.0.weight": 1e-3}
    source = edited(small(controlnets.write_sdxl), factors | {"controlnet_down_blocks.1.": 1e-7})
    folder = export(source, provider=webgpu)
    manifest = Manifest.read(folder)
    assert "made-up inputs" in caplog.text and "`base`" in caplog.text
    assert manifest.precision == "fp16"
    assert 0 < manifest.parts["controlnet"].nodes_kept_in_fp32 < 12
    model = small("sdxl")
    assert distance(exported(model, **QUICK), folder, source, model, webgpu) < 0.02

    monkeypatch.setattr(network, "_with_outliers", lambda inputs: inputs)
    mild = export(source, output="mild", precision="fp16", validate="none")
    assert np.isfinite(largest_on_outliers(folder, webgpu))
    with pytest.raises(GenerationError, match="NaN"):
        largest_on_outliers(mild, webgpu)


def test_outliers_survive_fp16_with_a_base(small, exported, webgpu):
    """The hint's embedding is far past 65,504, so the layers that carry it must stay in fp32."""
    factors = {"controlnet_cond_embedding.conv_out.": 2**20, "controlnet_down_blocks.": 2**-20}
    source = edited(small(controlnets.write), factors | {"controlnet_mid_block.": 2**-20})
    base = exported(small("sd15"), **QUICK)
    folder = export(source, provider=webgpu, base=base)
    assert Manifest.read(folder).parts["controlnet"].nodes_kept_in_fp32
    assert distance(base, folder, source, small("sd15"), webgpu) < 0.02
