"""A small FLUX.2-klein in fp32, against stock diffusers."""

import re
import shutil

import diffusers
import numpy as np
import pytest
import torch
from diffusers.pipelines.flux2.pipeline_flux2_klein import compute_empirical_mu
from PIL import Image

from ortdiffusion import Pipeline
from ortdiffusion.errors import InputError, ModelError
from ortdiffusion.export import export_model
from ortdiffusion.manifest import Manifest
from tests.support import flux2, oracle
from tests.support.graphs import load_graph, shapes
from tests.support.paths import edit_json
from tests.support.pictures import photo

SIZE = {"width": 80, "height": 48}
CHINESE, OVER_LONG = "一只在草地上奔跑的狗", "a dog " * 300


@pytest.fixture(scope="module")
def source(small):
    return small(flux2.write)


@pytest.fixture(scope="module")
def folder(source, exported):
    return exported(source, precision="fp32", slim=False)


@pytest.fixture(scope="module")
def pipe(folder):
    with Pipeline(folder, provider="cpu") as pipeline:
        yield pipeline


def assert_matches(result, stock):
    oracle.assert_matches(result, stock, flux2.call(stock, result.request))


def test_the_export_has_the_documented_graphs(folder):
    manifest = Manifest.read(folder)
    assert max(manifest.validation.graph_errors.values()) <= 1e-4
    assert manifest.validation.image.latent_error <= 1e-4
    defaults = manifest.recipe.defaults
    assert (defaults.width, defaults.steps, defaults.guidance) == (1024, 4, 1)
    assert shapes(load_graph(folder, "transformer").graph.input) == {
        "hidden_states": ["batch", "tokens", 32],
        "timestep": ["batch"],
        "encoder_hidden_states": ["batch", "sequence", 96],
        "img_ids": ["batch", "tokens", 4],
    }
    weights = load_graph(folder, "text_encoder").graph.initializer
    assert len({each.name.split(".")[1] for each in weights if "_proj.weight" in each.name}) == 27


@pytest.mark.parametrize(
    ("prompt", "options"),
    [
        ("Draw a dog", {"width": 128, "height": 128}),
        ("a <|endoftext|> dog", {"width": 16, "height": 16, "steps": 1}),
        (OVER_LONG, SIZE | {"reference": [photo(90, 70)]}),
        (CHINESE, SIZE | {"reference": [photo(64, 64), photo(71, 100, seed=1)]}),
    ],
    ids=["plain", "a pad token", "one reference", "two references"],
)
def test_matches_diffusers(pipe, source, prompt, options):
    assert_matches(pipe.generate(prompt, seed=1, **options), flux2.cached(source))


def test_the_published_tokenizer_and_configs_match_diffusers(model_configs, tmp_path):
    source = flux2.write_published(model_configs, tmp_path / "klein")
    edit_json(source / "model_index.json", is_distilled=False)  # so that it can be guided too
    stock = flux2.load(source)
    folder = export_model(source, "out", precision="fp32", slim=False, validate="none")
    rules = Manifest.read(folder).parts["text_encoder"].tokenization
    assert (rules.pad_id, rules.length) == (151643, 512)
    assert rules.suffix.endswith("<think>\n\n</think>\n\n")
    with Pipeline(folder, provider="cpu") as pipe:
        for prompt, options in (
            ("", {"width": 64, "height": 64, "guidance": 1}),
            (CHINESE, {"width": 128, "height": 48, "guidance": 4}),
            (OVER_LONG, {"width": 32, "height": 96, "guidance": 1}),
            ("Make it winter", {"reference": [photo(90, 70)], "guidance": 1}),
            ("Join them", {"reference": [photo(64, 80), photo(70, 64, seed=1)], "guidance": 4}),
        ):
            assert_matches(pipe.generate(prompt, seed=1, steps=3, **options), stock)


def test_the_base_model_is_guided(small):
    source = small(flux2.write_base)
    folder = export_model(source, "out", precision="fp32", slim=False, validate="none")
    defaults = Manifest.read(folder).recipe.defaults
    assert (defaults.steps, defaults.guidance) == (50, 4)
    with Pipeline(folder, provider="cpu") as pipe:
        for negative in (None, "a cat"):
            result = pipe.generate("a dog", negative=negative, seed=1, steps=3, **SIZE)
            assert_matches(result, flux2.cached(source))


def test_the_distilled_model_says_that_it_ignores_guidance(pipe, source, caplog):
    result = pipe.generate("a dog", guidance=4, seed=1, **SIZE)
    assert "`guidance` has no effect" in caplog.text
    assert_matches(result, flux2.cached(source))


@pytest.mark.parametrize("steps", [1, 4, 50, 300])
@pytest.mark.parametrize("size", [(16, 16), (512, 768), (1024, 1024), (1056, 1056), (2048, 2048)])
def test_sigmas_match_at_each_size(folder, source, size, steps):
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler.from_pretrained(source / "scheduler")
    mu = compute_empirical_mu(size[0] * size[1] // 256, steps)
    scheduler.set_timesteps(sigmas=np.linspace(1, 1 / steps, steps), mu=mu)
    times = oracle.flow_times(folder, size, steps)
    np.testing.assert_allclose(times, scheduler.sigmas[:-1], rtol=1e-6)


def test_a_large_reference_is_shrunk_and_cropped_and_sets_the_size(pipe, source):
    large = photo(1500, 900)
    request = pipe.generate("a dog", reference=[photo(90, 70), photo(64, 64)], steps=1).request
    assert (request.width, request.height) == (80, 64)
    request = pipe.generate("a dog", reference=photo(128, 64), width=64, steps=1).request
    assert (request.width, request.height) == (64, 32)
    result = pipe.generate("a dog", reference=large, seed=1, steps=1, **SIZE)
    assert_matches(result, flux2.cached(source))


@pytest.mark.parametrize(("strength", "references"), [(1, []), (0.6, [photo(64, 80, seed=1)])])
def test_inpainting_matches_diffusers(pipe, source, strength, references):
    image, mask = photo(96, 64), Image.new("L", (96, 64))
    mask.paste(255, (21, 10, 70, 64))
    options = {"image": image, "mask": mask, "strength": strength, "reference": references}
    result = pipe.generate("a dog", seed=1, **options)
    stock = diffusers.Flux2KleinInpaintPipeline.from_pretrained(source).to(dtype=torch.float32)
    call = oracle.arguments(result.request) | {"image": image, "mask_image": mask}
    call |= {"strength": strength, "image_reference": references[0] if references else None}
    del call["negative_prompt"]
    error, _ = oracle.distance(result, stock, call)  # ours keeps the pixels outside the mask
    assert error <= 1e-4


def test_requests_that_do_not_suit_it(pipe, demo):
    for options, message in (
        ({"width": 72}, "Use 64 or 80"),
        ({"clip_skip": 2}, "Leave out `clip_skip`"),
        ({"reference": photo(63, 64)}, "at least 64 pixels"),
        ({"reference": photo(600, 64)}, "neither over 8 times"),
        ({"reference": [photo(64, 64)] * 17}, "Use at most 16"),
        ({"reference": "absent.png"}, "Can't read absent.png"),
        ({"reference": [3]}, "must be a path or a PIL image"),
    ):
        with pytest.raises(InputError, match=message):
            pipe.generate("a dog", **options)
    with pytest.raises(InputError, match="takes no reference images"):
        demo.generate("a dog", reference=photo(64, 64))


@pytest.mark.parametrize(
    ("part", "change", "message"),
    [
        ("transformer", {"guidance_embeds": True}, "FLUX.2-dev"),
        ("transformer", {"patch_size": 2}, "patch_size=2"),
        ("text_encoder", {"num_hidden_layers": 27}, "fewer than 28 layers"),
        ("vae", {"patch_size": [1, 1]}, "patch_size=1"),
    ],
)
def test_other_architectures_are_refused(source, tmp_path, part, change, message):
    source = shutil.copytree(source, tmp_path / "source")
    edit_json(source / part / "config.json", **change)
    with pytest.raises(ModelError, match=message):
        export_model(source, "out")


def test_compare_gives_diffusers_a_static_exports_length(source, cli):
    options = {"precision": "fp32", "validate": "none", "slim": False}
    export_model(source, "out", static=True, sequence_length=64, **SIZE, **options)
    status, _, messages = cli("compare", source, "-m", "out", "--provider", "cpu")
    assert status == 0 and float(re.search(r"match at ([\d.]+|inf) dB", messages)[1]) >= 70


def test_the_preset_exports_in_int8_and_edits(source, hub, cli):
    hub.repositories["black-forest-labs/FLUX.2-klein-4B"] = source
    status, _, messages = cli("export", "flux2-klein", "--provider", "cpu")
    assert status == 0 and "transformer in int8: relative error" in messages
    photo(100, 70).save("photo.jpg")
    assert cli("generate", "Make it winter", "--reference", "photo.jpg", "-o", "a.png")[0] == 0
    assert Image.open("a.png").size == (96, 64)
