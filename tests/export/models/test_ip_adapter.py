"""Drawing with an IP-Adapter, against diffusers and with every other feature."""

import shutil
import tarfile

import diffusers
import numpy as np
import pytest
import torch
from PIL import Image

from ortdiffusion import Pipeline
from ortdiffusion.errors import InputError
from tests.support import controlnets, ip_adapters, loras, oracle
from tests.support.configs import SMALL
from tests.support.measures import relative_error
from tests.support.paths import FIXTURES
from tests.support.pictures import photo
from tests.support.runs import watch, watch_loaded

QUICK = {"slim": False, "validate": "none"}
WIDE, TALL = photo(90, 50), photo(47, 80, seed=1)
PLAIN, PLUS = "sd15.bin", "sd15-plus.safetensors"


@pytest.fixture(scope="module")
def files(small):
    return small(ip_adapters.write)


@pytest.fixture(scope="module")
def adapter(files, exported):
    return lambda name: exported(files / name, **QUICK)


@pytest.fixture(scope="module")
def sd(small, exported):
    with Pipeline(exported(small("sd15"), **QUICK), provider="cpu") as pipeline:
        yield pipeline


@pytest.fixture(scope="module")
def both(adapter):
    return {
        "seed": 3,
        "ip_adapter": [f"{adapter(PLAIN)}:0.6", (adapter(PLUS), 1.3)],
        "ip_image": [WIDE, TALL],
    }


@pytest.fixture
def stock(small, files):
    return ip_adapters.pipeline(small("sd15"), [files / PLAIN, files / PLUS], [0.6, 1.3])


def call(result, pictures=(WIDE, TALL), **more):
    return oracle.arguments(result.request) | {"ip_adapter_image": list(pictures)} | more


@pytest.mark.parametrize("model", ["deep-sd", "sdxl"])
def test_plain_and_plus_match_diffusers(model, small, exported, files, adapter):
    with Pipeline(exported(small(model), **QUICK), provider="cpu") as pipeline:
        for name, picture in ((f"{model}.bin", WIDE), (f"{model}-plus.safetensors", TALL)):
            result = pipeline.generate("a dog", seed=3, ip_adapter=adapter(name), ip_image=picture)
            stock = ip_adapters.pipeline(small(model), [files / name])
            oracle.assert_matches(result, stock, call(result, [picture]))
            mirrored = picture.transpose(0)
            assert oracle.distance(result, stock, call(result, [mirrored]))[0] > 1e-3


def test_two_at_once_match_diffusers_and_each_request_reads_its_own_pictures(sd, both, stock):
    for pictures, guidance in (([WIDE, TALL], 7.5), ([TALL, WIDE], 1)):
        result = sd.generate("a dog", guidance=guidance, **both | {"ip_image": pictures})
        oracle.assert_matches(result, stock, call(result, pictures))


def test_a_scale_of_0_equals_none_and_encodes_nothing(sd, adapter):
    plain = sd.generate("a dog", seed=3)
    runs = watch(sd)
    result = sd.generate("a dog", seed=3, ip_adapter=(adapter(PLUS), 0), ip_image=WIDE)
    assert np.array_equal(result.latents, plain.latents)
    assert runs and not [graph for graph, _ in runs if graph.startswith("image_encoder")]


def test_a_lora_changes_the_queries_that_read_the_picture(sd, small, exported, both, stock):
    factors = loras.random_factors(exported(small("sd15"), **QUICK), "attn2")
    result = sd.generate("a dog", lora=loras.write_peft("a.safetensors", factors), **both)
    oracle.assert_matches(result, loras.merge_into(stock, factors), call(result))


def test_it_matches_diffusers_beside_a_controlnet(sd, small, exported, both, stock):
    source, hint = small(controlnets.write), controlnets.hint()
    control = {"controlnet": exported(source, **QUICK), "control_image": hint}
    result = sd.generate("a dog", **control, **both)
    controlled = diffusers.StableDiffusionControlNetPipeline.from_pipe(
        stock, controlnet=controlnets.load(source)
    )
    oracle.assert_matches(result, controlled, call(result, image=hint))


def test_img2img_and_inpainting_match_diffusers(sd, both, stock):
    source, mask = photo(64, 64, seed=2), Image.new("L", (64, 64))
    mask.paste(255, (16, 8, 48, 40))
    result = sd.generate("a dog", image=source, strength=0.75, **both)
    redraws = diffusers.StableDiffusionImg2ImgPipeline.from_pipe(stock)
    oracle.assert_matches(result, redraws, call(result, image=source, strength=0.75))
    result = sd.generate("a dog", image=source, mask=mask, **both)
    inpaints = diffusers.StableDiffusionInpaintPipeline.from_pipe(stock)
    latents, _ = oracle.draw(inpaints, call(result, image=source, mask_image=mask))
    assert relative_error(result.latents, latents) <= 1e-4


@pytest.mark.parametrize(
    "options",
    [
        {"cfg": "if", "slim": True},
        {"cfg": "split", "target": "portable", "opset": 14},
        {"static": True, "batch": 3},
    ],
    ids=str,
)
def test_every_form_of_the_unet_takes_them(options, small, exported, both, stock):
    with Pipeline(exported(small("sd15"), **QUICK | options), provider="cpu") as pipeline:
        for guidance in (7.5, 1):
            result = pipeline.generate("a dog", guidance=guidance, **both)
            oracle.assert_matches(result, stock, call(result))


def test_prompts_of_different_lengths_each_get_their_own_row(sd, both, stock):
    rng = np.random.default_rng(0)
    long, short = (rng.standard_normal((1, tokens, 32), np.float32) for tokens in (154, 77))
    # Keys that come twice get the same attention as once, which diffusers can run as one batch.
    given = {"prompt_embeds": long, "negative_prompt_embeds": np.tile(short, (1, 2, 1))}
    result = sd.generate("", prompt_embeds=long, negative_prompt_embeds=short, **both)
    tensors = {name: torch.from_numpy(values) for name, values in given.items()}
    oracle.assert_matches(result, stock, call(result, prompt=None, **tensors))


def test_a_picture_is_encoded_once_for_all_images_and_passes(sd, adapter):
    runs, asked = watch(sd), {"ip_adapter": adapter(PLUS), "ip_image": WIDE}
    result = sd.generate("a [dog:cat:0.5]", count=2, hires=2, steps=10, fast=True, **asked)
    assert [image.size for image in result.images] == [(128, 128)] * 2
    names = [graph.partition("/")[0] for graph, _ in runs]
    assert names.count("image_encoder") == names.count("ip_adapter") == 1
    steps = [inputs for graph, inputs in runs if graph.startswith("unet/stage.deep")]
    assert steps and all(any(name.startswith("ip.") for name in inputs) for inputs in steps)


def test_low_memory_holds_one_graph_at_a_time(sd, small, exported, both):
    folder = exported(small("sd15"), **QUICK)
    with Pipeline(folder, provider="cpu", low_memory=True) as pipeline:
        runs = watch_loaded(pipeline)
        result = pipeline.generate("a dog", **both)
    assert {loaded for _, loaded in runs} == {1}
    assert relative_error(result.latents, sd.generate("a dog", **both).latents) < 1e-5


def test_an_export_of_the_released_version_takes_them(both):
    with tarfile.open(FIXTURES / "format-1.tar.xz") as archive:
        archive.extractall(filter="data")
    with Pipeline("models/format-1", provider="cpu") as pipeline:
        runs, result = watch(pipeline), pipeline.generate("a dog", **both)
        assert relative_error(result.latents, pipeline.generate("a dog", seed=3).latents) > 1e-2
    fed = {name for _, inputs in runs for name in inputs if name.startswith("ip.")}
    assert len(fed) == 2 * 2 * 4  # adapters, keys and values, and layers


def test_fp16_on_webgpu_bears_scores_beyond_its_range(webgpu, small, exported, files, tmp_path):
    tensors = ip_adapters.tensors_for(SMALL["sd15"][1]["unet"], plus=True)
    tensors["ip_adapter.7.to_k_ip.weight"] *= 3e4
    file = ip_adapters.save(tmp_path / "outliers.safetensors", tensors)
    shutil.copytree(files / "image_encoder", "image_encoder")
    half = QUICK | {"precision": "fp16"}
    asked = {"seed": 3, "steps": 2, "guidance": 2, "ip_image": WIDE}
    with Pipeline(exported(small("sd15"), **half), provider=webgpu) as pipeline:
        result = pipeline.generate("a dog", ip_adapter=exported(file, **half), **asked)
    stock = ip_adapters.pipeline(small("sd15"), [file])
    error, _ = oracle.distance(result, stock, call(result, [WIDE]))
    assert error < 0.02 < oracle.distance(result, stock, call(result, [TALL]))[0]


@pytest.mark.parametrize(
    ("name", "reason"),
    [("sdxl.bin", "prompts of 64 channels, not 32"), ("deep-sd.bin", "16 cross-attention layers")],
)
def test_one_that_does_not_fit_is_refused_before_any_work(sd, adapter, name, reason):
    runs = watch(sd)
    with pytest.raises(InputError, match=f"doesn't fit sd15: .*{reason}"):
        sd.generate("a dog", ip_adapter=adapter(name), ip_image=WIDE)
    assert not runs
