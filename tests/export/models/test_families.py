"""Small checkpoints of each architecture, exported and compared with stock diffusers."""

import re
import shutil

import diffusers
import numpy as np
import pytest
import torch
from onnx import numpy_helper
from PIL import Image

from ortdiffusion import Pipeline
from ortdiffusion.errors import InputError, ModelError
from ortdiffusion.manifest import VALIDATION_IMAGE, Manifest
from ortdiffusion.runtime.library import DEMO_FOLDER
from tests.support import oracle
from tests.support.checkpoints import edit_tensors
from tests.support.graphs import load_graph, operators, shapes
from tests.support.measures import relative_error
from tests.support.paths import DEMO_SOURCE, snapshot
from tests.support.runs import watch_loaded

SIZE = {"width": 88, "height": 72}


@pytest.mark.parametrize("name", ["sd15", "sd21", "lcm", "distilled", "sdxl"])
def test_matches_diffusers(name, small, exported):
    folder = exported(small(name))
    validation = Manifest.read(folder).validation
    assert max(validation.graph_errors.values()) <= 1e-4
    assert validation.image.latent_error <= 1e-4
    negatives = [None] if name == "lcm" else [None, "", "a cat!"]
    with Pipeline(folder, provider="cpu") as pipe:
        for options in [{"guidance": 1}, *({"negative": text} for text in negatives)]:
            result = pipe.generate("a dog! on blue", seed=1, **SIZE, **options)
            oracle.assert_matches(result, oracle.cached(small(name)))


def test_the_bundled_demo_is_what_the_exporter_makes(exported, demo):
    """All is equal but the sinusoids' frequencies, whose last bit depends on the CPU."""
    folder = exported(DEMO_SOURCE)
    ours, bundled = Manifest.read(folder), Manifest.read(DEMO_FOLDER)
    assert (ours.parts, ours.recipe.defaults) == (bundled.parts, bundled.recipe.defaults)
    assert ours.files.keys() == bundled.files.keys()
    for name in ours.files.keys() - {VALIDATION_IMAGE}:
        if ours.files[name] != bundled.files[name]:
            assert name.endswith(".onnx")
            new, old = (load_graph(each, *name.split("/")).graph for each in (folder, DEMO_FOLDER))
            assert new.node == old.node
            for pair in zip(new.initializer, old.initializer, strict=True):
                if pair[0] != pair[1]:
                    np.testing.assert_array_max_ulp(*map(numpy_helper.to_array, pair), maxulp=1)
    with Pipeline(folder, provider="cpu") as pipe:
        result = pipe.generate("a dog", seed=1, steps=3)
    expected = demo.generate(result.request)
    assert relative_error(result.latents, expected.latents) < 1e-5
    assert np.abs(np.asarray(result.image, int) - np.asarray(expected.image)).max() <= 1


def test_the_folder_has_the_documented_graphs(small, exported):
    folder = exported(small("sdxl"))
    latents = ["batch", 4, "latent_height", "latent_width"]
    pixels = ["batch", 3, "height", "width"]
    inputs = {
        "text_encoder": {"input_ids": ["batch", "sequence"]},
        "unet": {
            "sample": latents,
            "timestep": ["batch"],
            "encoder_hidden_states": ["batch", "sequence", 64],
            "text_embeds": ["batch", 24],
            "time_ids": ["batch", 6],
        },
        "vae_decoder": {"latent_sample": latents},
        "vae_encoder": {"sample": pixels},
    }
    for part, expected in inputs.items():
        model = load_graph(folder, part)
        assert shapes(model.graph.input) == expected
        assert "MultiHeadAttention" in operators(model) and "Softmax" not in operators(model)
        assert [p.name for p in (folder / part).glob("*.data")] == ["model.onnx.data"]
        assert "MultiHeadAttention" not in operators(load_graph(folder, part, "model.unfused.onnx"))
    unet = load_graph(folder, "unet").graph
    assert shapes(unet.output) == {"out_sample": latents}
    stock = oracle.cached(small("sdxl")).unet
    stored = {re.sub(r"\.(values|gate|[012]{2})$", "", t.name) for t in unet.initializer}
    assert {name for name, _ in stock.named_parameters()} <= stored
    for content in snapshot(folder).values():
        assert str(folder.parent.parent).encode() not in content


def test_a_first_token_a_thousand_times_the_rest(small, exported, tmp_path):
    def inflate(tensors):
        tensors["text_model.embeddings.position_embedding.weight"][0, :2] *= 1000

    source = shutil.copytree(small("sdxl"), tmp_path / "outliers")
    edit_tensors(source / "text_encoder", inflate)
    with Pipeline(exported(source, validate="none"), provider="cpu") as pipe:
        oracle.assert_matches(pipe.generate("a dog", seed=1), oracle.load(source))


def refiner_arguments(request, generator):
    call = oracle.arguments(request) | {"generator": generator}
    del call["width"], call["height"]
    return call


def test_the_refiner_alone_matches_diffusers(small, exported, caplog):
    folder = exported(small("refiner"))
    manifest = Manifest.read(folder)
    assert (manifest.kind, manifest.validation.image.latent_error <= 1e-4) == ("refiner", True)
    result = Pipeline(folder, provider="cpu").generate("a dog", seed=1, **SIZE)
    assert "This is a refiner" in caplog.text
    stock, generator = oracle.load(small("refiner")), torch.Generator().manual_seed(1)
    stock.scheduler.set_timesteps(result.request.steps)
    start = torch.randn(1, 4, 9, 11, generator=generator) * stock.scheduler.init_noise_sigma
    call = refiner_arguments(result.request, generator)
    oracle.assert_matches(result, stock, call | {"image": start, "latents": start, "strength": 1})


@pytest.mark.parametrize(
    ("sampler", "scheduler", "start"),
    [
        ("euler", diffusers.EulerDiscreteScheduler, None),
        ("euler-a", diffusers.EulerAncestralDiscreteScheduler, 0.55),
        ("dpmpp-2m", diffusers.DPMSolverMultistepScheduler, 0.7),
    ],
)
def test_base_and_refiner_match_diffusers(small, exported, sampler, scheduler, start):
    folders = [exported(small(name)) for name in ("sdxl", "refiner")]
    with Pipeline(folders[0], refiner=folders[1], provider="cpu", low_memory=True) as pipe:
        runs = watch_loaded(pipe)
        result = pipe.generate(
            "a dog", seed=1, steps=10, sampler=sampler, refiner_start=start, **SIZE
        )
    assert [path for path, _ in runs if "vae" in path.name] == [folders[1] / "vae_decoder"]
    assert {loaded for _, loaded in runs} == {1}

    base, refiner = oracle.load(small("sdxl")), oracle.load(small("refiner"))
    for stock in (base, refiner):
        stock.scheduler = scheduler.from_config(stock.scheduler.config)
    call = oracle.arguments(result.request)
    latents = base(**call, denoising_end=start or 0.8, output_type="latent").images
    call = refiner_arguments(result.request, call["generator"])
    oracle.assert_matches(
        result, refiner, call | {"image": latents, "denoising_start": start or 0.8}
    )


def test_refiners_that_cannot_work_are_refused(small, exported):
    base, refiner = exported(small("sdxl")), exported(small("refiner"))
    with pytest.raises(ModelError, match="sdxl family, not sd"):
        Pipeline("demo", refiner=refiner)
    with pytest.raises(ModelError, match="latents differ"):
        Pipeline("demo", refiner=exported(small("sd15")))
    with pytest.raises(InputError, match="refiner gets no step"):
        Pipeline(base, refiner=refiner).stream("a dog", refiner_start=0.9999)


def test_supplied_embeddings_in_the_other_families(small, z_image, exported):
    refiner = exported(small("refiner"))
    for pipe, options in (
        (
            Pipeline(exported(small("sdxl")), refiner=refiner, provider="cpu"),
            {"refiner_start": 0.5},
        ),
        (Pipeline(exported(z_image, precision="fp32"), provider="cpu"), {"guidance": 2}),
    ):
        options |= {"seed": 1, "steps": 4, "width": 64, "height": 64}
        own = pipe.encode("a dog") | {f"negative_{n}": v for n, v in pipe.encode("a cat").items()}
        expected = pipe.generate("a dog", negative="a cat", **options)
        result = pipe.generate("", **own, **options)
        # The small refiner's encoder isn't the base model's second, as the published one is.
        assert result.refiner == expected.refiner
        if result.refiner:
            result, expected = (
                pipe.generate(p, **options | {"refiner_start": 1}, **more)
                for p, more in (("", own), ("a dog", {"negative": "a cat"}))
            )
        assert result.image == expected.image


@pytest.mark.parametrize("family", ["sdxl", "z-image"])
def test_compare_draws_side_by_side(cli, small, z_image, exported, family):
    source = small("sdxl") if family == "sdxl" else z_image
    folder = exported(source, **{"precision": "fp32"} if family == "z-image" else {})
    sizes = ("--steps", 2, "--width", 64, "--height", 64)
    status, out, messages = cli("compare", source, "-m", folder, *sizes)
    with Image.open(out.strip()) as sheet:
        assert (status, sheet.width) == (0, 3 * 64)
    assert float(re.search(r"match at ([\d.]+) dB", messages)[1]) >= 70


def test_compare_fails_on_another_model(small, cli):
    status, _, messages = cli("compare", small("sd15"), "-m", "demo", "--steps", 2)
    assert status == 1 and "differ more than they should" in messages
