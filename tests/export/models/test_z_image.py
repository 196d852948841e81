"""A small Z-Image in fp32, against stock diffusers."""

import json
import re
import runpy
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from PIL import Image, PngImagePlugin
from safetensors.torch import save_file

from ortdiffusion import Pipeline
from ortdiffusion.errors import InputError, ModelError
from ortdiffusion.export import export_model
from ortdiffusion.manifest import Manifest
from tests.support import oracle
from tests.support.checkpoints import copy_configs, write_network, write_z_image
from tests.support.configs import TINY_VAE, Z_IMAGE
from tests.support.graphs import load_graph, operators, session, shapes
from tests.support.measures import relative_error
from tests.support.paths import ROOT, edit_json, read_json
from tests.support.runs import count, watch

TEMPLATE_TOKENS = 8
SIZE = {"width": 80, "height": 48}  # 15 tokens
SIZE_KEYS = r"dim|heads|layers|block_out_channels|groups|(hidden|intermediate)_size"


def caption(tokens):
    return " ".join(["dog"] * (tokens - TEMPLATE_TOKENS))


@pytest.fixture(scope="module")
def folder(z_image, exported):
    return exported(z_image, precision="fp32")


@pytest.fixture(scope="module")
def pipe(folder):
    with Pipeline(folder, provider="cpu") as pipeline:
        yield pipeline


def test_the_export_has_the_documented_graphs(folder):
    manifest = Manifest.read(folder)
    assert max(manifest.validation.graph_errors.values()) <= 1e-4
    assert manifest.validation.image.latent_error <= 1e-4
    defaults = manifest.recipe.defaults
    assert (defaults.width, defaults.steps, defaults.guidance) == (1024, 8, 0)
    encoder, transformer = (load_graph(folder, part) for part in ("text_encoder", "transformer"))
    latents = ["batch", 16, "frames", "latent_height", "latent_width"]
    embeds = {"prompt_embeds": ["batch", "sequence", 32]}
    assert shapes(encoder.graph.output) == embeds
    assert shapes(transformer.graph.output) == {"sample": latents}
    assert shapes(transformer.graph.input) == {
        "latent_model_input": latents,
        "timestep": ["batch"],
        **embeds,
    }
    for model in (encoder, transformer):
        assert {"MultiHeadAttention", "SimplifiedLayerNormalization"} <= operators(model)
        assert not {"Softmax", "Pow"} & operators(model)
    layers = {t.name.split(".")[1] for t in encoder.graph.initializer if "_proj.weight" in t.name}
    assert layers == {"0", "1"}


@pytest.mark.parametrize(
    ("prompt", "options"),
    [
        ("Draw a dog", {"width": 128, "height": 128}),
        ("Draw a dog", {"width": 128, "height": 64}),
        ("Draw a dog", {"width": 112, "height": 112, "steps": 1}),
        ("", {"width": 16, "height": 16}),
        ("一只在草地上奔跑的狗", SIZE),
        ("a dog", SIZE | {"guidance": 0.5}),
        ("a dog", SIZE | {"guidance": 4, "negative": caption(40)}),
    ],
)
def test_matches_diffusers(pipe, z_image, prompt, options):
    oracle.assert_matches(pipe.generate(prompt, seed=1, **options), oracle.cached(z_image))


@pytest.mark.parametrize("tokens", [31, 32, 33, 512, 513, 600])
def test_captions_around_the_padding_and_the_limit(pipe, z_image, tokens, caplog):
    result = pipe.generate(caption(tokens), seed=1, steps=3, **SIZE)
    assert ("Left out" in caplog.text) == (tokens > 512)
    stock = oracle.cached(z_image)
    assert len(stock.encode_prompt(caption(tokens))[0][0]) == min(tokens, 512)
    oracle.assert_matches(result, stock)


def test_the_published_tokenizer_template_and_configs_match_diffusers(model_configs, tmp_path):
    published, source = model_configs / "z-image-turbo", tmp_path / "z-image"
    configs = {
        part: read_json(published / part / "config.json")
        | {key: value for key, value in Z_IMAGE[part].items() if re.search(SIZE_KEYS, key)}
        for part in ("text_encoder", "transformer", "vae")
    }
    write_z_image(source, Z_IMAGE | configs)
    for name in ("tokenizer", "scheduler"):
        shutil.rmtree(source / name)
        copy_configs(published / name, source / name)
    stock = oracle.load(source)
    folder = export_model(source, "out", precision="fp32", provider="cpu", slim=False)
    with Pipeline(folder, provider="cpu") as pipe:
        for prompt in ("Draw a dog", "", "一只在草地上奔跑的狗", *map(caption, (32, 33, 512, 513))):
            oracle.assert_matches(pipe.generate(prompt, seed=1, steps=3, **SIZE), stock)


def test_batch_and_frames(folder, z_image):
    latents, embeds = torch.randn(2, 16, 3, 6, 10), torch.randn(2, 37, 32)
    time = torch.tensor([0.1, 0.8])
    inputs = {"latent_model_input": latents, "timestep": time, "prompt_embeds": embeds}
    graph = session(folder / "transformer" / "model.onnx")
    (actual,) = graph.run(None, {name: values.numpy() for name, values in inputs.items()})
    with torch.no_grad():
        expected = oracle.cached(z_image).transformer(list(latents), time, list(embeds)).sample
    assert relative_error(actual, torch.stack(expected)) < 1e-5


def test_a_repeated_prompt_does_not_load_the_encoder_again(folder):
    with Pipeline(folder, provider="cpu", low_memory=True) as pipe:
        runs = []
        pipe._pool.observer = lambda path, _: runs.append(path.parent.name)
        prompts = ["a dog", "a cat", "a dog"]
        images = [pipe.generate(prompt, seed=1, steps=1, **SIZE).image for prompt in prompts]
    assert runs.count("text_encoder") == 2
    assert images[0] == images[2] != images[1]


def test_fast_and_guidance_end_reach_each_caption(folder):
    pipe = Pipeline(folder, provider="cpu")
    runs = watch(pipe)
    pipe.generate("a dog", steps=10, guidance=2, guidance_end=0.5, fast=True, **SIZE)
    calls = [count(runs, f"transformer/stage.{name}.cpu") for name in ("prompt", "deep", "last")]
    assert calls == [2, 2 * 2 + 3, 2 * 2 + 3]


def test_requests_that_do_not_suit_it(pipe, caplog):
    for options, message in (
        ({"width": 72}, "Use 64 or 80"),
        ({"sampler": "heun"}, "flow-matching"),
        ({"schedule": "karras"}, "choose from: trailing"),
    ):
        with pytest.raises(InputError, match=message):
            pipe.stream("a dog", **options)
    pipe.generate("a dog", negative="a cat", steps=1, **SIZE)
    assert "no effect" in caplog.text


@pytest.mark.parametrize(
    "options",
    [
        {"batch": 2},
        {"target": "portable", "opset": 14, "sequence_length": 96, "scalar_timestep": True},
    ],
)
def test_static_draws_the_same_picture(z_image, options):
    folder = export_model(z_image, "out", precision="fp32", static=True, **SIZE, **options)
    model, batch = load_graph(folder, "transformer"), options.get("batch", 1)
    inputs = shapes(model.graph.input)
    assert inputs["prompt_embeds"] == [batch, options.get("sequence_length", 512), 32]
    assert inputs["prompt_length"] == [batch]
    assert not {"Shape", "Range"} & operators(model)
    with Pipeline(folder, provider="cpu") as pipe:
        for tokens in (32, 33, 96):
            result = pipe.generate(caption(tokens), seed=1, steps=2, guidance=2)
            oracle.assert_matches(result, oracle.cached(z_image))


def test_without_a_prompt_length_every_row_is_caption(z_image, caplog):
    options = {"static": True, "sequence_length": 64, "prompt_length": False, **SIZE}
    folder = export_model(z_image, "out", precision="fp32", external_data=False, **options)
    assert "padding counts as caption" in caplog.text
    assert len(load_graph(folder, "transformer").graph.input) == 3
    assert Manifest.read(folder).validation.image.latent_error <= 1e-4
    result = Pipeline(folder, provider="cpu").generate(caption(64), seed=1)
    oracle.assert_matches(result, oracle.cached(z_image))


@pytest.mark.parametrize("opset", [14, 17, 18, 23])
@pytest.mark.parametrize("part", ["text_encoder", "transformer"])
def test_bare_portable_parts(z_image, part, opset):
    options = {"only": part, "target": "portable", "opset": opset, "slim": opset != 18}
    folder = export_model(z_image / part, "out", provider="cpu", **options)
    onnx.checker.check_model(folder / part / "model.onnx", full_check=True)
    manifest = Manifest.read(folder)
    assert manifest.precision == "fp32" and manifest.validation.graph_errors[part] <= 1e-4


def test_other_patch_sizes(z_image):
    folder = export_model(z_image, "wide", precision="fp32", patch_size=4, slim=False)
    assert Manifest.read(folder).validation.image.latent_error <= 1e-4
    with pytest.raises(InputError, match="multiple of 32"):
        Pipeline(folder).stream("a dog", **SIZE)
    deep = {"only": "transformer", "f_patch_size": 2, "static": True, "frames": 4, **SIZE}
    folder = export_model(z_image, "deep", precision="fp32", **deep)
    assert Manifest.read(folder).validation.graph_errors["transformer"] <= 1e-4
    assert shapes(load_graph(folder, "transformer").graph.output) == {"sample": [1, 16, 4, 6, 10]}


def test_a_checkpoint_and_a_tiny_vae_replace_graphs(z_image, folder, tmp_path):
    folder, stock = shutil.copytree(folder, tmp_path / "out"), oracle.load(z_image)
    tuned = {k: v * 0.5 for k, v in stock.transformer.state_dict().items() if "adaLN" in k}
    save_file({f"transformer.{name}": values for name, values in tuned.items()}, "a.safetensors")
    options = {"precision": "fp32", "save_parameters": "p.npz", "checkpoint": "a.safetensors"}
    export_model(z_image, folder, only="transformer", force=True, **options)
    stock.transformer.load_state_dict(tuned, strict=False)
    before = Pipeline(folder, provider="cpu").generate("a dog", seed=1, **SIZE)
    oracle.assert_matches(before, stock)
    with np.load("p.npz") as saved:
        name = "layers.0.adaLN_modulation.0.bias"
        assert np.array_equal(saved[f"transformer/{name}"], tuned[name])

    tiny = write_network(tmp_path / "taef1", TINY_VAE | {"latent_channels": 16})
    export_model(z_image, folder, only="vae_decoder", force=True, vae=tiny)
    after = Pipeline(folder, provider="cpu").generate(before.request)
    assert np.array_equal(after.latents, before.latents) and after.image != before.image


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cfg": "if"}, "captions differ in length"),
        ({"cfg": "split"}, "captions differ in length"),
        ({"static": True, "sequence_length": 77}, "Use 64 or 96"),
        ({"static": True, "sequence_length": 2048}, "up to 1504"),
        ({"static": True, "width": 72}, "Use 64 or 80"),
        ({"prompt_length": False}, "needs `static=True`"),
        ({"patch_size": 3}, "`patch_size=4` with `f_patch_size=1` or"),
        ({"f_patch_size": 2}, "an image has one"),
        ({"static": True, "frames": 2}, "an image has one"),
        ({"static": True, "frames": 3, "f_patch_size": 2}, "multiple of"),
        ({"precision": "int4", "target": "portable"}, "conflicts"),
        ({"precision": "int4", "only": "vae_decoder"}, "model's vae_decoder. Use fp32"),
        ({"precision": "bf16", "provider": "cpu", "target": "portable"}, "runs on cuda"),
        ({"precision": "bf16", "io_dtype": "native"}, "conflicts"),
        ({"only": "unet"}, "has no unet"),
    ],
)
def test_conflicts_are_refused(z_image, options, message):
    with pytest.raises(InputError, match=message):
        export_model(z_image, "out", **options)
    assert not list(Path().iterdir())


def test_its_flags_and_other_families_do_not_mix(z_image, small):
    with pytest.raises(InputError, match="`patch_size` has no effect on a model of the sd family"):
        export_model(small("sd15"), "out", patch_size=2)
    with pytest.raises(
        InputError, match=r"int4.` doesn't apply.* Use fp32 or fp16 or bf16 or int8"
    ):
        export_model(small("sd15"), "out", precision="int4")
    with pytest.raises(ModelError, match="4 latent channels"):
        export_model(z_image, "out", vae=small("sd15") / "vae")


def test_a_chat_template_that_edits_the_prompt_is_refused(z_image, tmp_path):
    source = shutil.copytree(z_image, tmp_path / "trimming")
    template = "{{ messages[0].content | trim }}"
    edit_json(source / "tokenizer" / "tokenizer_config.json", chat_template=template)
    with pytest.raises(ModelError, match="does more than wrap"):
        export_model(source, "out")


def test_the_preset_comes_from_the_hub_in_shards_as_int8(z_image, hub, cli):
    hub.repositories["Tongyi-MAI/Z-Image-Turbo"] = z_image
    assert len(list(z_image.glob("*/*-of-*.safetensors"))) > 3
    status, _, messages = cli("export", "z-image-turbo", "--provider", "cpu")
    assert status == 0 and "transformer in int8: relative error" in messages
    size = ("--width", 496, "--height", 864, "--steps", 1)
    assert cli("generate", "Draw a dog", *size, "-o", "dog.png")[0] == 0
    assert Path("dog.png").exists()


@pytest.mark.parametrize("form", ["scaled", "plain"])
def test_recipe_for_an_npu(z_image, form):
    runpy.run_path(ROOT / "export" / "z_image_transformer.py")["main"](str(z_image), "out", form)
    path = Path("out/transformer/model.onnx")
    onnx.checker.check_model(path, full_check=True)
    model = load_graph(Path("out"), "transformer")
    assert [(entry.domain, entry.version) for entry in model.opset_import] == [("", 17)]
    declared = shapes(model.graph.input)
    assert declared == {
        "latent_model_input": [1, 16, 1, 108, 62],
        "timestep": [1],
        "prompt_embeds": [1, 512, 32],
    }
    assert Manifest.read(Path("out")).parts["transformer"].precision == "fp16"
    ends = (*model.graph.input, *model.graph.output)
    wide = [e.name for e in ends if e.type.tensor_type.elem_type != onnx.TensorProto.FLOAT16]
    assert wide == ["timestep"]
    assert any(node.op_type == "ReduceL2" for node in model.graph.node) == (form == "scaled")
    saved = [dict(np.load(each)) for each in sorted(Path("out-calibration/transformer").iterdir())]
    assert len(saved) == 4 * 8
    assert {name: list(values.shape) for name, values in saved[0].items()} == declared
    assert [name for name, values in saved[0].items() if values.dtype != np.float16] == wide
    assert [inputs["timestep"][0] for inputs in saved[:8:4]] == [0, 0.25]


@pytest.mark.parametrize(
    ("settings", "expected", "lost"),
    [
        ("Sampler: Euler, CFG scale: 1, Size: 80x48", ("euler", "trailing", 0), ""),
        (
            "Sampler: DPM++ SDE, Schedule type: Beta, CFG scale: 4, Size: 80x48",
            ("dpmpp-sde", "beta", 3),
            "",
        ),
        (
            "Sampler: LMS Karras, Clip skip: 2, Size: 88x48",
            ("euler", "trailing", 0),
            "width: 88, sampler: lms, schedule: karras",
        ),
    ],
)
def test_from_a_web_ui_image(folder, cli, settings, expected, lost):
    info = PngImagePlugin.PngInfo()
    info.add_text("parameters", f"a \\(dog\\)\nSteps: 2, Seed: 5, {settings}")
    Image.new("RGB", (8, 8)).save("theirs.png", pnginfo=info)
    status, out, err = cli("generate", "--from", "theirs.png", "-m", folder, "--json")
    request = json.loads(out)["request"]
    assert (status, request["prompt"], request["width"]) == (0, "a (dog)", 80)
    assert (request["sampler"], request["schedule"], request["guidance"]) == expected
    assert "".join(re.findall("can't be honoured: (.*)", err)) == lost


def test_square_brackets_are_words(pipe):
    options = {"steps": 2, "seed": 1, **SIZE}
    supplied = pipe.generate("", **pipe.encode("a [dog|cat]"), **options)
    assert pipe.generate("a [dog|cat]", **options).image == supplied.image
