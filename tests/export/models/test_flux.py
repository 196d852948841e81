"""A small FLUX.1 in fp32, against stock diffusers."""

import re
import shutil
from pathlib import Path

import diffusers
import numpy as np
import pytest
from diffusers.pipelines.flux import pipeline_flux_kontext as kontext
from PIL import Image
from safetensors.torch import load_file, save_file

from ortdiffusion import Pipeline
from ortdiffusion.errors import InputError, ModelError
from ortdiffusion.export import export_model
from ortdiffusion.export.sources.presets import PRESETS
from ortdiffusion.manifest import Manifest
from ortdiffusion.runtime.models.flux import FLUX
from tests.support import flux, oracle
from tests.support.checkpoints import write_network
from tests.support.configs import TINY_VAE
from tests.support.graphs import load_graph, shapes
from tests.support.paths import edit_json
from tests.support.pictures import photo
from tests.support.reading import contents_of
from tests.support.runs import watch
from tests.support.single_files import published_listing, write_hollow

SIZE = {"width": 80, "height": 48}
QUICKLY = {"precision": "fp32", "slim": False, "validate": "none"}
CHINESE, OVER_LONG = "一只在草地上奔跑的狗", "a dog, a cat. " * 150


@pytest.fixture(scope="module")
def source(small):
    return small(flux.write)


@pytest.fixture(scope="module")
def folder(source, exported):
    return exported(source, precision="fp32", slim=False)


@pytest.fixture(scope="module")
def pipe(folder):
    with Pipeline(folder, provider="cpu") as pipeline:
        yield pipeline


@pytest.fixture(scope="module")
def editor(small, exported):
    with Pipeline(exported(small(flux.write_kontext), **QUICKLY), provider="cpu") as pipeline:
        yield pipeline


def assert_matches(result, stock):
    oracle.assert_matches(result, stock, flux.call(stock, result.request))


def assert_sigmas_match(folder, source):
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler.from_pretrained(source / "scheduler")
    for size in ((16, 16), (512, 768), (1024, 1024), (2048, 2048)):
        for steps in (1, 4, 28):
            mu = kontext.calculate_shift(size[0] * size[1] // 256)
            scheduler.set_timesteps(sigmas=np.linspace(1, 1 / steps, steps), mu=mu)
            times = oracle.flow_times(folder, size, steps)
            np.testing.assert_allclose(times, scheduler.sigmas[:-1], rtol=1e-6)


def half_mask():
    mask = Image.new("L", (96, 64))
    mask.paste(255, (21, 10, 70, 64))
    return mask


def test_the_export_has_the_documented_graphs(folder):
    manifest = Manifest.read(folder)
    assert max(manifest.validation.graph_errors.values()) <= 1e-4
    assert manifest.validation.image.latent_error <= 1e-4
    defaults = manifest.recipe.defaults
    assert (defaults.width, defaults.steps, defaults.guidance) == (1024, 28, 3.5)
    clip, t5, transformer = (
        shapes([*graph.input, *graph.output])
        for part in ("text_encoder", "text_encoder_2", "transformer")
        for graph in [load_graph(folder, part).graph]
    )
    assert clip == {"input_ids": ["batch", 77], "pooler_output": ["batch", 32]}
    assert t5 == {"input_ids": ["batch", "sequence"], "prompt_embeds": ["batch", "sequence", 48]}
    assert transformer == {
        "hidden_states": ["batch", "tokens", 64],
        "timestep": ["batch"],
        "encoder_hidden_states": ["batch", "sequence", 48],
        "img_ids": ["batch", "tokens", 3],
        "pooled_projections": ["batch", 32],
        "guidance": ["batch"],
        "sample": ["batch", "tokens", 64],
    }


@pytest.mark.parametrize(
    ("prompt", "options"),
    [
        ("Draw a dog", {"width": 128, "height": 128}),
        ("a </s> dog <|endoftext|> a <pad> cat", {"width": 16, "height": 16, "guidance": 0}),
        (OVER_LONG, SIZE | {"guidance": 7.3}),
    ],
    ids=["plain", "markers", "over-long"],
)
def test_matches_diffusers(pipe, source, prompt, options):
    assert_matches(pipe.generate(prompt, seed=1, steps=3, **options), flux.cached(source))


def test_sigmas_match_at_each_size(folder, source):
    assert_sigmas_match(folder, source)


@pytest.mark.parametrize(
    ("name", "defaults"),
    [("flux-schnell", (4, 0)), ("flux-dev", (28, 3.5)), ("flux-kontext", (28, 2.5))],
)
def test_the_published_tokenizers_and_configs_match_diffusers(model_configs, name, defaults):
    source = flux.write_published(model_configs, Path("source"), name)
    stock, folder = flux.load(source), export_model(source, "out", **QUICKLY)
    manifest = Manifest.read(folder)
    assert (manifest.recipe.defaults.steps, manifest.recipe.defaults.guidance) == defaults
    assert manifest.most_references == (name == "flux-kontext")
    assert_sigmas_match(folder, source)
    requests = [
        ("", {"width": 64, "height": 64}),
        (CHINESE, {"width": 128, "height": 48, "guidance": 6}),
        (OVER_LONG, {"width": 32, "height": 96}),
    ]
    if manifest.most_references:
        requests.append(("Make it  winter\n", {"reference": [photo(90, 70)], "steps": 2, **SIZE}))
    with Pipeline(folder, provider="cpu") as pipe:
        for prompt, options in requests:
            assert_matches(pipe.generate(prompt, **{"seed": 1, "steps": 3} | options), stock)


def test_the_published_tensor_names_are_all_known(model_configs, checkpoint_keys):
    for part in flux.copy_published(model_configs, Path("dev"), "flux-dev"):
        stem = "model" if part.startswith("text") else "diffusion_pytorch_model"
        listing = published_listing(checkpoint_keys / f"diffusers/flux-dev/{part}.txt")
        write_hollow(Path("dev", part, f"{stem}.safetensors"), *listing)
    for network in contents_of("dev").networks.values():
        network.check_weights()
        assert network.weights.alterations() == []


@pytest.mark.parametrize("name", ["flux-schnell", "flux-dev", "flux-kontext"])
def test_only_schnell_may_be_used_commercially(model_configs, name):
    flux.copy_published(model_configs, Path(name), name)
    for licence in (PRESETS[name].licence, contents_of(Path(name)).denoiser.licence):
        assert bool(licence and licence.is_non_commercial) == (name != "flux-schnell")


def test_the_preset_of_schnell_exports_in_int8_and_takes_no_guidance(small, hub, cli):
    hub.repositories["black-forest-labs/FLUX.1-schnell"] = small(flux.write_schnell)
    status, _, messages = cli("export", "flux-schnell", "--provider", "cpu", "--no-slim")
    assert status == 0 and "text_encoder_2 in int8: relative error" in messages
    weights = load_graph(Path("models/flux-schnell"), "transformer").graph.initializer
    floats = {
        w.name for w in weights if w.name.endswith("linear.weight") and w.data_type == w.FLOAT
    }
    assert floats == {"norm_out.linear.weight"}, "the blocks' modulations are quantised"
    nodes = load_graph(Path("models/flux-schnell"), "text_encoder_2").graph.node
    levels = {a.i for node in nodes for a in node.attribute if a.name == "accuracy_level"}
    assert levels == {1}, "T5's activations stay in fp32"
    sides = ("--width", 64, "--height", 64)
    status, _, messages = cli("generate", "a dog", "--guidance", 4, *sides, "-o", "a.png")
    assert status == 0 and "--guidance has no effect" in messages


def test_an_int4_export_takes_t5_in_int8(source):
    export_model(source, "out", **QUICKLY | {"precision": "int4"})
    with pytest.raises(InputError, match=r"int4.` doesn't apply.* or int8\."):
        export_model(source, "t5", only="text_encoder_2", **QUICKLY | {"precision": "int4"})
    parts = Manifest.read(Path("out")).parts
    assert (parts["text_encoder_2"].precision, parts["transformer"].precision) == ("int8", "int4")
    with Pipeline("out", provider="cpu") as pipe:
        result = pipe.generate("a dog", seed=1, steps=2, **SIZE)
    assert oracle.distance(result, flux.cached(source))[0] < 0.2


def test_it_warns_only_of_what_t5_does_not_read(pipe, caplog):
    pipe.encode("a dog, a cat. " * 30)
    assert not caplog.text
    pipe.encode(OVER_LONG)
    assert len(caplog.records) == 1 and "the model reads 512" in caplog.text
    pipe.encode("a 狗, a 猫")
    assert "T5 has no tokens for '狗猫'" in caplog.text
    pipe.generate("a dog", negative="a cat", steps=1, **SIZE)
    assert "The negative prompt has no effect" in caplog.text


def test_an_embedding_reaches_clip(pipe, source):
    (word,) = flux.cached(source).tokenizer("dog", add_special_tokens=False).input_ids
    tensors = load_file(source / "text_encoder" / "model.safetensors")
    vector = tensors["text_model.embeddings.token_embedding.weight"][[word]]
    save_file({"emb_params": vector.float()}, "rex.safetensors")
    pooled = (
        pipe.encode(prompt, **options)["pooled_prompt_embeds"]
        for prompt, options in (("a rex", {"embedding": "rex.safetensors"}), ("a dog", {}))
    )
    np.testing.assert_allclose(*pooled, atol=1e-5)


@pytest.mark.parametrize(("has_mask", "strength"), [(False, 0.6), (True, 0.6), (True, 1)])
def test_img2img_and_inpainting_match_diffusers(pipe, source, has_mask, strength):
    options, mask = {"image": photo(96, 64), "strength": strength}, has_mask and half_mask()
    result = pipe.generate("a dog", mask=mask or None, seed=1, steps=4, **options)
    kind = diffusers.FluxInpaintPipeline if mask else diffusers.FluxImg2ImgPipeline
    call = oracle.arguments(result.request) | options | ({"mask_image": mask} if mask else {})
    error, likeness = oracle.distance(result, kind(**flux.cached(source).components), call)
    assert error <= 1e-4
    assert likeness >= 70 or mask  # ours keeps the pixels outside the mask


def test_kontext_matches_diffusers(editor, small):
    result = editor.generate("a dog", reference=photo(70, 130), seed=1, steps=1, **SIZE)
    assert_matches(result, flux.cached(small(flux.write_kontext)))


def test_a_reference_gets_the_size_that_diffusers_gives_it(small, caplog):
    processor = flux.cached(small(flux.write_kontext)).image_processor
    preferred = kontext.PREFERRED_KONTEXT_RESOLUTIONS
    for size in (*preferred, *((width, 300) for width in range(131, 700, 23))):
        height, width = processor.get_default_height_width(picture := Image.new("1", size))
        _, *expected = min((abs(width / height - w / h), w, h) for w, h in preferred)
        assert list(FLUX.references.size([picture])) == expected
    assert FLUX.references.fit(photo(400, 300)).size == (1184, 880) and not caplog.text
    assert FLUX.references.fit(photo(90, 9)).size == (1568, 672) and "stretched" in caplog.text


def test_kontext_sees_the_picture_that_it_inpaints(editor):
    runs = watch(editor)
    editor.generate("a dog", image=photo(96, 64), mask=half_mask(), steps=1)
    (inputs,) = (inputs for graph, inputs in runs if graph.startswith("transformer/"))
    assert inputs["img_ids"][0, :, 0].tolist() == [0] * 24 + [1] * 24
    both = {"image": photo(96, 64), "mask": half_mask(), "reference": photo(64, 64)}
    with editor.stream("a dog", **both) as steps:
        assert steps.reference_sizes == [(1024, 1024)], "a reference takes its place"


def test_compare_matches_at_kontexts_own_size_and_length(small, cli):
    source = small(flux.write_kontext)
    export_model(source, "out", static=True, sequence_length=256, **SIZE, **QUICKLY)
    status, _, messages = cli("compare", source, "-m", "out", "--steps", 2, "--provider", "cpu")
    assert status == 0 and float(re.search(r"match at ([\d.]+|inf) dB", messages)[1]) >= 70


def test_taesd(source):
    swap = write_network(Path("taef1"), TINY_VAE | {"latent_channels": 16, "scaling_factor": 1.0})
    stock = flux.load(source, vae=diffusers.AutoencoderTiny.from_pretrained(swap))
    with Pipeline(export_model(source, "out", vae=swap, **QUICKLY), provider="cpu") as pipe:
        assert_matches(pipe.generate("a dog", seed=1, steps=2, **SIZE), stock)


def test_it_shares_a_vae_with_z_image(source, z_image):
    for model, other in ((source, z_image), (z_image, source)):
        decoder = contents_of(model, vae=other).networks["vae_decoder"]
        assert decoder.component.folder == other / "vae"


def test_a_static_export_keeps_clips_77_tokens(source):
    folder = export_model(source, "out", static=True, **SIZE, **QUICKLY)
    for part, length in (("text_encoder", 77), ("text_encoder_2", 512)):
        assert shapes(load_graph(folder, part).graph.input) == {"input_ids": [1, length]}
    with Pipeline(folder, provider="cpu") as pipe:
        assert_matches(pipe.generate(OVER_LONG, seed=1, steps=2), flux.cached(source))
    with pytest.raises(InputError, match="at least 3"):
        export_model(source, "short", static=True, sequence_length=2)


def test_requests_that_do_not_suit_it(pipe, editor):
    for pipeline, options, message in (
        (pipe, {"width": 72}, "Use 64 or 80"),
        (pipe, {"clip_skip": 2}, "Leave out `clip_skip`"),
        (pipe, {"reference": photo(64, 64)}, "takes no reference images"),
        (pipe, {"prompt_embeds": np.ones((1, 4, 48))}, "with pooled_prompt_embeds"),
        (editor, {"reference": [photo(64, 64)] * 2}, "Use at most 1"),
    ):
        with pytest.raises(InputError, match=message):
            pipeline.generate("a dog", **options)


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("model_index.json", {"_class_name": "FluxFillPipeline"}, "FLUX.1 Fill.*--mask"),
        ("model_index.json", {"_class_name": "FluxControlPipeline"}, "Canny or Depth"),
        ("model_index.json", {"_class_name": "FluxPriorReduxPipeline"}, "Redux.*flux-kontext"),
        ("transformer/config.json", {"in_channels": 384, "out_channels": 64}, "as Fill"),
        ("transformer/config.json", {"patch_size": 2}, "patch_size=2"),
        ("text_encoder_2/config.json", {"feed_forward_proj": "relu"}, "feed_forward_proj='relu'"),
        ("text_encoder_2/config.json", {"model_type": "umt5"}, "the class"),
    ],
)
def test_other_architectures_are_refused(source, file, change, message):
    source = shutil.copytree(source, Path("source"))
    edit_json(source / file, **change)
    with pytest.raises(ModelError, match=message):
        export_model(source, "out")
