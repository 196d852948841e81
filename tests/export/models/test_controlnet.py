"""A UNet's ControlNet against diffusers, with every other feature."""

import copy
import re
import tarfile
from pathlib import Path

import numpy as np
import pytest

from ortdiffusion import Pipeline
from ortdiffusion.errors import InputError, ModelError, OrtDiffusionError
from ortdiffusion.export import export_model
from ortdiffusion.runtime import memory
from ortdiffusion.runtime.engine.sessions import Session
from tests.support import controlnets, oracle
from tests.support.controlnets import hint
from tests.support.loras import merge_into, random_factors, write_peft
from tests.support.measures import relative_error
from tests.support.paths import FIXTURES
from tests.support.pictures import photo
from tests.support.runs import count, rows_of, watch, watch_loaded

QUICK = {"slim": False, "validate": "none"}


@pytest.fixture(scope="module")
def sd(small, exported):
    with Pipeline(exported(small("sd15"), **QUICK), provider="cpu") as pipeline:
        yield pipeline


@pytest.fixture(scope="module")
def sdxl(small, exported):
    with Pipeline(exported(small("sdxl"), **QUICK), provider="cpu") as pipeline:
        yield pipeline


def call(result, **more):
    return oracle.arguments(result.request) | more


def test_one_matches_diffusers(sd, small, exported):
    source = small(controlnets.write)
    result = sd.generate(
        "a dog", seed=3, controlnet=f"{exported(source)}:0.8", control_image=hint()
    )
    assert result.image.size == hint().size
    stock = controlnets.pipeline(small("sd15"), source)
    oracle.assert_matches(
        result, stock, call(result, image=hint(), controlnet_conditioning_scale=0.8)
    )
    assert oracle.distance(result, stock, call(result, image=hint()))[0] > 1e-2


def test_sdxls_matches_diffusers(sdxl, small, exported):
    source = small(controlnets.write_sdxl)
    result = sdxl.generate("a dog", seed=3, controlnet=exported(source), control_image=hint())
    stock = controlnets.pipeline(small("sdxl"), source)
    oracle.assert_matches(result, stock, call(result, image=hint()))


def test_a_union_matches_diffusers(sdxl, small, exported):
    source = small(controlnets.write_union)
    control = {"controlnet": (exported(source), 0.7), "control_image": hint()}
    result = sdxl.generate("a dog", seed=3, control_mode="Line Art", **control)
    stock = controlnets.pipeline(small("sdxl"), source)
    given = call(result, control_image=hint(), controlnet_conditioning_scale=0.7)
    oracle.assert_matches(result, stock, given | {"control_mode": 3})
    assert oracle.distance(result, stock, call(result, **given | {"control_mode": 1}))[0] > 1e-2


def test_two_unions_at_once_match_diffusers(sdxl, small, exported):
    source, pictures = small(controlnets.write_union), [hint(), hint(1)]
    control = {"controlnet": [(exported(source), n) for n in (0.7, 0.4)], "control_image": pictures}
    result = sdxl.generate("a dog", seed=3, control_mode=["pose", "segment"], **control)
    stock = controlnets.pipeline(small("sdxl"), source, source)
    given = {"control_image": pictures, "control_mode": [0, 5]}
    oracle.assert_matches(
        result, stock, call(result, **given, controlnet_conditioning_scale=[0.7, 0.4])
    )


def test_two_with_their_own_scales_and_spans_match_diffusers(small, exported):
    sources = [small(controlnets.write), small(controlnets.write_second)]
    spans = {"control_start": [0, 0.4], "control_end": [0.65, 0.8]}
    with Pipeline(exported(small("sd21"), **QUICK), provider="cpu") as pipeline:
        runs = watch(pipeline)
        result = pipeline.generate(
            "a dog",
            seed=3,
            steps=5,
            controlnet=[(exported(sources[0]), 0.9), (exported(sources[1], **QUICK), 0.5)],
            control_image=[hint(), hint(1)],
            **spans,
        )
    assert (count(runs, "hint_encoder/model"), count(runs, "controlnet/stage.last")) == (2, 3 + 2)
    assert count(runs, "controlnet/stage.prompt") == 2
    # OpenVINO may run that stage in bf16, which can't tell timesteps apart.
    assert not any("timestep" in given for graph, given in runs if graph.endswith("stage.last"))
    assert set(rows_of(runs, "controlnet/stage.last", "sample")) == {1}
    given = call(result, image=[hint(), hint(1)], controlnet_conditioning_scale=[0.9, 0.5])
    stock = controlnets.pipeline(small("sd21"), *sources)
    stock_spans = {name.replace("_", "_guidance_"): values for name, values in spans.items()}
    oracle.assert_matches(result, stock, given | stock_spans)


@pytest.mark.parametrize(
    ("model", "changes"),
    [
        ("sd15", {"global_pool_conditions": True}),
        ("sd15", {"controlnet_conditioning_channel_order": "bgr"}),
        ("sdxl", {"down_block_types": ["DownBlock2D"] * 2, "mid_block_type": "UNetMidBlock2D"}),
        ("sdxl", {"transformer_layers_per_block": [0, 1], "down_block_types": ["DownBlock2D"] * 2}),
    ],
)
def test_other_published_layouts_match_diffusers(small, exported, request, model, changes):
    source = controlnets.write(Path("source").absolute(), model, **changes)
    pipeline = request.getfixturevalue(model.removesuffix("15"))
    folder = export_model(source, provider="cpu", slim=False)
    result = pipeline.generate("a dog", seed=3, controlnet=folder, control_image=hint())
    stock = controlnets.pipeline(small(model), source)
    oracle.assert_matches(result, stock, call(result, image=hint()))


@pytest.fixture(scope="module")
def control(small, exported):
    return {"controlnet": exported(small(controlnets.write)), "control_image": hint()}


@pytest.fixture(scope="module")
def controlled(sd, control):
    return sd.generate("a dog", seed=3, **control)


@pytest.mark.parametrize(
    ("name", "task"), [("sd21", "Img2Img"), ("sd21", "Inpaint"), ("inpaint", "Inpaint")]
)
def test_from_a_picture_it_matches_diffusers(small, exported, control, name, task):
    given = {"image": photo(72, 56), "strength": 0.75}
    mask = (
        {"mask": hint(2).convert("L").point(lambda n: 255 * (n > 127))} if task == "Inpaint" else {}
    )
    model, end = small(name), 0.7 if name == "sd21" else 1.0
    with Pipeline(exported(model, **QUICK), provider="cpu") as pipeline:
        result = pipeline.generate("a dog", seed=3, control_end=end, **given, **mask, **control)
    given |= {"control_image": hint(), "controlnet_conditioning_scale": 1.0}
    given |= {"control_guidance_end": end} | ({"mask_image": mask["mask"]} if mask else {})
    stock = controlnets.pipeline(model, small(controlnets.write), task=task)
    assert oracle.distance(result, stock, call(result, **given))[0] <= 1e-4


def test_with_a_lora_it_matches_diffusers(sd, small, control):
    factors = random_factors(sd.info.folder, "unet")
    result = sd.generate("a dog", seed=3, lora=write_peft("a.safetensors", factors), **control)
    stock = controlnets.pipeline(small("sd15"), small(controlnets.write))
    stock.unet = copy.deepcopy(stock.unet)
    oracle.assert_matches(result, merge_into(stock, factors), call(result, image=hint()))


def test_a_scale_of_0_is_none_and_an_unused_one_is_unloaded(sd, control, controlled):
    sd.generate("a dog", steps=1, **control)
    assert any(path.parent.name == "controlnet" for path in sd._pool.loaded)
    runs = watch(sd)
    plain = sd.generate("a dog", seed=3)
    assert not any(path.parent.name == "controlnet" for path in sd._pool.loaded)
    off = control | {"controlnet": (control["controlnet"], 0), "width": 64, "height": 64}
    assert np.array_equal(sd.generate("a dog", seed=3, **off).latents, plain.latents)
    assert not any("control" in name for graph, inputs in runs for name in (graph, *inputs))
    assert np.array_equal(sd.generate(controlled.request).latents, controlled.latents)


@pytest.mark.parametrize(
    "options",
    [
        {"cfg": "if"},
        {"cfg": "split"},
        {"target": "portable", "opset": 14},
        {"static": True, "width": 72, "height": 56},
        {"static": True, "width": 72, "height": 56, "batch": 2, "cfg": "if"},
    ],
    ids=str,
)
def test_every_kind_of_export_takes_it(small, exported, controlled, options):
    with Pipeline(exported(small("sd15"), **QUICK, **options), provider="cpu") as pipeline:
        assert (
            relative_error(pipeline.generate(controlled.request).latents, controlled.latents) < 1e-4
        )


def test_in_fp16_on_webgpu(small, exported, controlled, webgpu):
    model, control = (
        exported(small(name), precision="fp16", **QUICK) for name in ("sd15", controlnets.write)
    )
    with Pipeline(model, provider=webgpu) as pipeline:
        result = pipeline.generate(controlled.request, controlnet=control, control_end=0.9)
        plain = pipeline.generate(result.request, controlnet=(control, 0))
    with Pipeline(exported(small("sd15"), **QUICK), provider="cpu") as pipeline:
        expected = pipeline.generate(controlled.request, control_end=0.9).latents
    assert relative_error(result.latents, expected) < 0.02 < relative_error(plain.latents, expected)


def test_under_low_memory_it_stays_loaded_with_the_denoiser(sd, controlled, monkeypatch):
    loads, start = [], Session.__init__
    monkeypatch.setattr(
        Session,
        "__init__",
        lambda s, graph, *rest: loads.append(graph.path) or start(s, graph, *rest),
    )
    with Pipeline(sd.info.folder, provider="cpu", low_memory=True) as pipeline:
        runs = watch_loaded(pipeline)
        result = pipeline.generate(controlled.request, count=2)
    assert len(loads) == len(set(loads))
    most = {folder.name: max(n for each, n in runs if each == folder) for folder, _ in runs}
    assert most == {
        "text_encoder": 1,
        "hint_encoder": 1,
        "controlnet": 2,
        "unet": 2,
        "vae_decoder": 1,
    }
    assert np.array_equal(result.latents[:1], controlled.latents)


def test_one_that_doesnt_fit_beside_the_rest_turns_low_memory_on(sd, control, monkeypatch):
    with Pipeline(sd.info.folder, provider="cpu") as pipeline:
        monkeypatch.setattr(memory, "free_memory", lambda *_, **__: 0)
        pipeline.generate("a dog", steps=1)
        assert not pipeline.low_memory
        pipeline.generate("a dog", steps=1, **control)
        assert pipeline.low_memory


def test_a_refiner_draws_on_without_it(sdxl, small, exported):
    control = {"controlnet": exported(small(controlnets.write_sdxl)), "control_image": hint()}
    with Pipeline(sdxl.info.folder, refiner=exported(small("refiner"), **QUICK)) as pipeline:
        runs = watch(pipeline)
        pipeline.generate("a dog", steps=4, refiner_start=0.5, **control)
    assert 0 < count(runs, "controlnet/stage.last") < count(runs, "unet/stage.last") == 4


def test_an_export_of_format_1_takes_one(controlled):
    with tarfile.open(FIXTURES / "format-1.tar.xz") as archive:
        archive.extractall(filter="data")
    with Pipeline("format-1", provider="cpu") as pipeline:
        assert (
            relative_error(pipeline.generate(controlled.request).latents, controlled.latents) < 1e-4
        )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"control_image": None}, "needs one image, and none came for 1. Give one `control_image`"),
        ({"control_image": [hint()] * 2}, "2 came for 1"),
        ({"control_image": "absent.png"}, "Can't read absent.png"),
        ({"controlnet": None}, "`control_image` needs a model to act on. Add `controlnet`"),
        ({"controlnet": "demo"}, "demo isn't a ControlNet, but a text-to-image export"),
        ({"controlnet": "dmeo-canny"}, "Did you mean 'demo-canny'"),
        ({"control_mode": "depth"}, "has no modes, so it lacks 'depth'. Leave out `control_mode`"),
        ({"control_mode": "dept"}, "Did you mean 'depth'"),
        ({"control_prep": "depth"}, "Choose from: canny, none"),
        ({"control_end": [0.5, 0.6]}, "`control_end` has 2 values, and `controlnet` has 1"),
        ({"control_start": 0.6, "control_end": 0.5}, "must be below `control_end`"),
        ({"control_start": 0.1, "control_end": 0.2}, "gets none of 4 steps"),
        ({"control_end": 50}, "a number from 0 to 1"),
    ],
)
def test_what_cannot_be_done_is_refused_before_any_work(sd, control, changes, message):
    runs = watch(sd)
    with pytest.raises(OrtDiffusionError, match=re.escape(message)):
        sd.generate("a dog", **control | changes)
    assert not runs


def test_one_for_another_model_is_refused_before_any_work(
    sd, sdxl, small, exported, control, klein
):
    union = control | {"controlnet": exported(small(controlnets.write_union))}
    narrow = controlnets.write(Path("narrow"), block_out_channels=[16, 16, 32])
    narrow = control | {"controlnet": export_model(narrow, provider="cpu", **QUICK)}
    for pipeline, options, message in (
        (sdxl, control, "for the sd family, and sdxl is of the sdxl family. Use one that was made"),
        (sdxl, union, "Add `control_mode` with one of: pose, depth"),
        (sdxl, union | {"control_mode": "tile"}, "lacks the mode 'tile'. Choose from: pose"),
        (sd, narrow, "doesn't fit sd15: their blocks differ"),
        (Pipeline("demo"), control, "it reads prompts of 32 channels, not 64"),
        (Pipeline(klein), control, "flux2 family take no ControlNet"),
    ):
        runs = watch(pipeline)
        with pytest.raises(InputError, match=message):
            pipeline.generate("a dog", **options)
        assert not runs
    with pytest.raises(ModelError, match=r"can't generate alone\. Choose a model with `model`"):
        Pipeline(control["controlnet"])


def test_an_export_without_sites_is_told_to_export_again(small, control):
    folder = export_model(small("sd15"), provider="cpu", external_data=False, validate="none")
    with Pipeline(folder, provider="cpu") as pipeline:
        runs = watch(pipeline)
        with pytest.raises(ModelError, match=r"a ControlNet.*Export the model again"):
            pipeline.generate("a dog", **control)
    assert not runs
