"""Z-Image's ControlNets against diffusers' modules in their authors' order, with all features."""

import dataclasses
import shutil
from collections import Counter
from pathlib import Path

import diffusers
import numpy as np
import pytest
import torch
from PIL import Image

from ortdiffusion import Pipeline, pack_model
from ortdiffusion.errors import InputError, ModelError
from ortdiffusion.export import export_model
from ortdiffusion.files import CACHE_VARIABLE
from ortdiffusion.manifest import Manifest
from ortdiffusion.runtime.engine.providers import PROVIDERS
from ortdiffusion.runtime.engine.sessions import SessionFactory
from tests.support import loras, oracle, z_controlnets
from tests.support.checkpoints import edit_tensors
from tests.support.controlnets import hint
from tests.support.measures import relative_error
from tests.support.paths import edit_json, read_json
from tests.support.pictures import photo
from tests.support.runs import as_if, count, watch
from tests.support.z_controlnets import writer

QUICK = {"precision": "fp32", "slim": False, "validate": "none"}
SIZE = (80, 48)  # 15 tokens
HINT = hint(size=SIZE)
LONG = " ".join(["cat"] * 30)  # is padded to 64 tokens, where "a dog" has 32
ASKED = {"seed": 3, "steps": 3, "control_image": HINT}
GUIDED = ASKED | {"guidance": 2, "negative": LONG}


@pytest.fixture(scope="module")
def source(small):
    return small(z_controlnets.write_base)


@pytest.fixture(scope="module")
def base(source, exported):
    return exported(source, **QUICK)


@pytest.fixture(scope="module")
def pipe(base):
    with Pipeline(base, provider="cpu") as pipeline:
        yield pipeline


@pytest.fixture(scope="module")
def net(small, exported):
    return lambda version, **options: exported(small(writer(version)), **QUICK | options)


@pytest.fixture(scope="module")
def stock(small, source):
    def get(version, task="", others=None):
        return z_controlnets.authors_pipeline(source, small(writer(version)), task, others)

    return get


def call(result, **more):
    return oracle.arguments(result.request) | {"control_image": HINT} | more


def draw(folder, provider="cpu", **request):
    with Pipeline(folder, provider=provider) as pipeline:
        return pipeline.generate("a dog", **request)


@pytest.mark.parametrize(
    ("version", "size"),
    [("1.0", SIZE), ("2.0", (112, 80)), ("2.1", (48, 176)), ("lite", (128, 64))],
)
def test_each_version_matches_its_authors(pipe, net, stock, version, size):
    picture = {"control_image": hint(size=size)}
    result = pipe.generate("a dog", controlnet=net(version), **GUIDED | picture)
    assert result.image.size == size
    oracle.assert_matches(result, stock(version), call(result, **picture))
    other = call(result, control_image=hint(1, size))
    assert oracle.distance(result, stock(version), other)[0] > 1e-2


@pytest.mark.parametrize(("version", "is_same"), [("1.0", True), ("2.0", False), ("lite", False)])
def test_only_version_1_is_the_same_in_diffusers(pipe, net, source, small, version, is_same):
    result = pipe.generate("a dog", controlnet=net(version), **ASKED)
    theirs = z_controlnets.pipeline(source, small(writer(version)))
    error, _ = oracle.distance(result, theirs, call(result))
    assert error <= 1e-4 if is_same else error > 1e-2


@pytest.mark.parametrize(
    ("version", "name", "steps", "scale"),
    [
        ("1.0", "Union", 8, 0.75),
        ("2.0", "Union-2.0", 25, 0.75),
        ("2.1", "Union-2.1", 25, 0.75),
        ("lite", "Union-2.1-lite-2601-8steps", 8, 0.85),
    ],
)
def test_the_default_steps_and_scale_are_its_authors(pipe, small, version, name, steps, scale):
    copy = shutil.copytree(small(writer(version)), f"Z-Image-Turbo-Fun-Controlnet-{name}")
    folder = export_model(copy, "out", provider="cpu", **QUICK | {"target": "portable"})

    def settled(controlnet=folder, **asked):
        with pipe.stream("a dog", controlnet=controlnet, control_image=HINT, **asked) as stream:
            return stream.request

    assert (settled().steps, settled().controlnet[0][1]) == (steps, scale)
    assert settled(hires=1.5).hires_steps == steps
    assert (settled(steps=5).steps, settled((folder, 0)).steps) == (5, 8)


def test_a_model_with_more_steps_keeps_them(base, net):
    folder = shutil.copytree(base, "base")
    recipe = read_json(Path(folder, "ortdiffusion.json"))["recipe"]
    recipe["defaults"]["steps"] = 28
    edit_json(Path(folder, "ortdiffusion.json"), recipe=recipe)
    assert draw(folder, controlnet=net("lite"), control_image=HINT).request.steps == 28


def test_a_scale_of_0_is_the_plain_picture(pipe, net):
    plain = pipe.generate("a dog", seed=3, steps=3, width=80, height=48)
    runs = watch(pipe)
    result = pipe.generate("a dog", controlnet=(net("2.1"), 0), width=80, height=48, **ASKED)
    assert np.array_equal(result.latents, plain.latents)
    assert {name.partition("/")[0] for name, _ in runs} == {"transformer", "vae_decoder"}


@pytest.mark.parametrize("version", ["1.0", "lite"])
def test_two_add_up_each_in_its_own_span(pipe, net, stock, small, version):
    pictures = [HINT, hint(1, SIZE)]
    spans = {"control_start": [0, 0.25], "control_end": [0.5, 0.75], "steps": 4}
    both = {"controlnet": [(net("2.1"), 0.4), (net(version), 1.2)], "control_image": pictures}
    runs = watch(pipe)
    result = pipe.generate("a dog", **ASKED | spans | both)
    graphs = ("transformer/stage.first.cpu.embedders", "controlnet/model.cpu", "vae_encoder/model")
    assert [count(runs, graph) for graph in graphs] == [3, 4, 2]

    scales = iter([(1, 0), (1, 1.2), (0, 1.2), (0, 0)])

    def with_second(first_scale):
        share, scale = next(scales)
        return first_scale * share, [(second, control, scale)]

    first = stock("2.1", others=with_second)
    second = diffusers.ZImageControlNetModel.from_pretrained(small(writer(version)))
    pixels = first.image_processor.preprocess(pictures[1])
    latents = first.vae.encode(pixels).latent_dist.mode() - first.vae.config.shift_factor
    control = torch.zeros(1, second.config.control_in_dim, 1, *latents.shape[2:])
    control[:, :16, 0] = latents * first.vae.config.scaling_factor
    oracle.assert_matches(result, first, call(result, controlnet_conditioning_scale=0.4))


def test_a_mask_gives_version_2_its_inpainting_channels(pipe, net, stock):
    picture, mask = photo(*SIZE), Image.new("L", SIZE)
    mask.paste(255, (19, 5, 60, 33))
    result = pipe.generate("a dog", controlnet=net("2.1"), image=picture, mask=mask, **ASKED)
    theirs = stock("2.1", "Inpaint")
    vae, generator = theirs.vae, torch.Generator().manual_seed(3)
    encoded = vae.encode(theirs.image_processor.preprocess(picture)).latent_dist.sample(generator)
    clean = (encoded.detach() - vae.config.shift_factor) * vae.config.scaling_factor
    noise = torch.randn(clean.shape, generator=generator)
    repainted = torch.from_numpy(np.asarray(mask)[::8, ::8] > 0)

    def restore(pipeline, index, timestep, tensors):
        """As ZImageInpaintPipeline does. The ControlNet's pipeline redraws all of the picture."""
        share = pipeline.scheduler.sigmas[index + 1]
        return {"latents": tensors["latents"].where(repainted, clean.lerp(noise, share))}

    given = call(result, image=picture, mask_image=mask, latents=noise, output_type="latent")
    expected = theirs(**given, callback_on_step_end=restore).images
    assert relative_error(result.latents[..., repainted], expected[..., repainted]) <= 1e-4


def test_img2img_matches_its_authors(pipe, net, stock):
    picture = photo(*SIZE)
    asked = ASKED | {"steps": 4, "strength": 0.5, "image": picture}
    result = pipe.generate("a dog", controlnet=net("lite"), **asked)
    theirs = stock("lite")
    vae, generator = theirs.vae, torch.Generator().manual_seed(3)
    encoded = vae.encode(theirs.image_processor.preprocess(picture)).latent_dist.sample(generator)
    clean = (encoded.detach() - vae.config.shift_factor) * vae.config.scaling_factor
    start = clean.lerp(torch.randn(clean.shape, generator=generator), 0.75)  # 0.5, shifted by 3
    oracle.assert_matches(result, theirs, call(result, latents=start, sigmas=[0.5, 0.25]))


def test_a_lora_reaches_the_borrowed_layers(pipe, base, small, source, net):
    factors = loras.random_factors(base, "^transformer")
    lora = loras.write_peft("a.safetensors", factors)
    result = pipe.generate("a dog", controlnet=net("2.1"), lora=lora, **ASKED)
    merged = loras.merge_into(oracle.load(source), factors)
    oracle.assert_matches(
        result, z_controlnets.authors_pipeline(merged, small(writer("2.1"))), call(result)
    )


def test_a_forecast_step_does_not_run_it(pipe, net):
    runs = watch(pipe)
    pipe.generate("a dog", controlnet=net("lite"), fast=True, **ASKED | {"steps": 10})
    assert count(runs, "controlnet/model.cpu") == count(runs, "transformer/stage.deep.cpu") < 10


def test_with_low_memory_each_graph_loads_once(base, net, monkeypatch):
    loads, open_graph = Counter(), SessionFactory.open

    def counted(factory, graph, more):
        loads[graph.key] += 1
        return open_graph(factory, graph, more)

    monkeypatch.setattr(SessionFactory, "open", counted)
    both = {"controlnet": [net("2.0"), net("2.1")], "control_image": [HINT, HINT]}
    with Pipeline(base, provider="cpu", low_memory=True) as pipeline:
        pipeline.generate("a dog", **GUIDED | both)
        assert {path.parent.name for path in pipeline._pool.loaded} == {"vae_decoder"}
    assert set(loads.values()) == {1}


def test_the_excerpts_hold_only_the_borrowed_layers_and_go_with_the_controlnet(pipe, net):
    pipe.generate("a dog", controlnet=net("2.1"), **ASKED)
    graphs = (each.graph for each in pipe._pool._sessions.values())
    held = {graph.excerpt.name: graph.changed() for graph in graphs if graph.excerpt}
    weights = (b"noise_refiner.1.feed_forward.w2.weight", b"layers.0.feed_forward.w2.weight")
    assert [name in held["embedders"] for name in weights] == [False, False]
    assert [name in held["refiners"] for name in weights] == [True, False]
    pipe.generate("a dog", steps=1, width=16, height=16)
    assert not any(each.graph.excerpt for each in pipe._pool._sessions.values())


@pytest.mark.parametrize(
    "options",
    [
        {"target": "portable", "opset": 14},
        {"static": True, "width": 80, "height": 48, "sequence_length": 96, "batch": 2},
    ],
    ids=["portable", "static"],
)
def test_other_exports_take_it(source, net, stock, options):
    folder = export_model(source, "out", provider="cpu", **QUICK | options)
    controlnet = net("2.0", **{} if "static" in options else options)
    result = draw(folder, controlnet=controlnet, **GUIDED)
    oracle.assert_matches(result, stock("2.0"), call(result))


@pytest.mark.parametrize("name", ["cuda", "coreml"])
def test_other_providers_graphs_take_it(base, net, stock, name, monkeypatch):
    """As a pack has them: CUDA's stages, and a compiler's whole graph with fixed shapes."""
    folder, row = pack_model(base, "pack", provider=name), PROVIDERS[name]
    monkeypatch.setitem(PROVIDERS, name, row)
    monkeypatch.setenv(CACHE_VARIABLE, "cache")
    as_if(PROVIDERS, name)
    if row.device:  # so that values pass from graph to graph in buffers
        PROVIDERS[name] = dataclasses.replace(PROVIDERS[name], device="cpu", capture=None)
    with Pipeline(folder, provider=name) as pipeline:
        result = pipeline.generate("a dog", controlnet=net("2.1"), **GUIDED)
        graphs = [each.graph for each in pipeline._pool._sessions.values()]
    assert not any(graph.has_padded_prompts for graph in graphs), "CUDA would record each length"
    oracle.assert_matches(result, stock("2.1"), call(result))


@pytest.mark.parametrize(("precision", "bound"), [("int8", 0.05), ("int4", 0.5), ("fp16", 0.01)])
def test_both_in_a_lower_precision(pipe, source, net, precision, bound, request):
    provider = request.getfixturevalue("webgpu") if precision == "fp16" else "cpu"
    controlnet = net("2.1", precision=precision, validate="quick", provider=provider)
    parts = Manifest.read(controlnet).parts
    assert [part.precision for part in parts.values()] == ["fp32", precision, precision]
    folder = export_model(source, "out", **QUICK | {"precision": precision, "provider": provider})
    exact, other = (
        pipe.generate("a dog", controlnet=(net("2.1"), scale), **ASKED).latents for scale in (1, -1)
    )
    result = draw(folder, provider, controlnet=(controlnet, 1), **ASKED)
    assert relative_error(result.latents, exact) < min(bound, relative_error(other, exact) / 2)


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"dim": 64, "n_heads": 2}, "its width is 64, not 96"),
        ({"n_heads": 2}, "its heads have a width of 48, not 32"),
        ({"control_layers_places": [0, 4]}, "it needs the block layers.4, which"),
        ({"control_in_dim": 20}, "it reads 20 channels, not 16 or 33"),
    ],
)
def test_one_for_another_transformer_is_refused(pipe, tmp_path, changes, reason):
    written = z_controlnets.write("1.0", tmp_path / "other", **changes)
    folder = export_model(written, "out", provider="cpu", **QUICK | {"target": "portable"})
    with pytest.raises(InputError, match=f"doesn't fit .*: {reason}"):
        pipe.stream("a dog", controlnet=folder, **ASKED)


def test_what_cannot_be_honoured_is_refused_before_any_work(pipe, base, net):
    with pytest.raises(InputError, match="has no modes"):
        pipe.stream("a dog", controlnet=net("2.1"), control_mode="pose", **ASKED)
    shutil.copytree(base, "copy", ignore=shutil.ignore_patterns("vae_encoder"))
    with Pipeline("copy", provider="cpu") as bare, pytest.raises(ModelError, match="--text-only"):
        bare.stream("a dog", controlnet=net("2.1"), **ASKED)


def test_an_export_that_cannot_be_edited_is_refused(source, net):
    options = {"target": "portable", "slim": True, "external_data": False}
    folder = export_model(source, "out", provider="cpu", **QUICK | options)
    with Pipeline(folder, provider="cpu") as inline, pytest.raises(ModelError, match="again"):
        inline.stream("a dog", controlnet=net("2.1"), **ASKED)


def test_fp16_holds_tokens_beyond_its_range(tmp_path, webgpu):
    def enlarge(tensors):
        for name, values in tensors.items():
            if name.endswith(("_norm2.weight", "w3.weight")):
                values[:3] *= 1e5

    edit_tensors(written := z_controlnets.write("2.0", tmp_path / "loud"), enlarge)
    folder = export_model(written, "out", precision="fp16", provider=webgpu, slim=False)
    validation = Manifest.read(folder).validation
    assert validation.graph_errors["controlnet"] < 0.05
    assert validation.largest_errors["controlnet"] > 10, "so the values were that large"
