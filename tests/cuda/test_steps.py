"""What a denoising step asks of the card: its copies, recordings and kernels."""

import shutil

import numpy as np
import onnxruntime
import pytest

from ortdiffusion import Pipeline
from tests.support import flux, flux2, qwen_image
from tests.support.loras import random_factors, write_peft
from tests.support.paths import DEMO_SOURCE, edit_json, read_json
from tests.support.pictures import photo

SMALL = {"seed": 1, "steps": 8, "width": 64, "height": 96}
HALF = {"precision": "fp16"}
FOR_CUDA = {"precision": "fp16", "target": "cuda"}


def follow(card, folder, **options):
    """The events of a whole image, and of one step after the replays have been checked."""
    with Pipeline(folder, provider="cuda") as pipe, card.counting() as image:
        steps = pipe.stream("a dog", **SMALL | options)
        for _ in range(5):
            next(steps)
        with card.counting() as step:
            next(steps)
        assert [*steps][-1].result
    return image, step


def kernels(events, word):
    return [event for event in events if event.startswith("kernel") and word in event]


@pytest.mark.parametrize("with_lora", [False, True])
@pytest.mark.parametrize("options", [{"precision": "fp32"}, HALF, FOR_CUDA], ids=str)
@pytest.mark.parametrize("model", ["demo", "sdxl"])
def test_only_latents_and_timestep_cross_in_an_sd_step(
    card, small, unproven, model, options, with_lora
):
    folder = unproven(DEMO_SOURCE if model == "demo" else small(model), **options)
    lora = {"lora": write_peft("a.safetensors", random_factors(folder))} if with_lora else {}
    image, step = follow(card, folder, width=88, **lora)
    assert (step["copy to card"], step["copy to host"]) == (2, 1)
    assert image["capture"] == step["replay"] == 3
    assert not image["recorded copy to card"] + image["recorded copy to host"]


def test_guidance_inside_the_graph_is_recorded_too(card, small, unproven):
    image, step = follow(card, unproven(small("sdxl"), precision="fp32", cfg="split"))
    assert (step["copy to card"], step["copy to host"], step["replay"]) == (2, 1, 1)
    assert not image["recorded copy to card"]


@pytest.mark.parametrize("options", [{"precision": "fp32"}, FOR_CUDA], ids=str)
def test_no_recording_touches_a_value_in_use(card, unproven, options):
    """Across generations that take turns, with other prompts, sizes and numbers of rows."""
    touched, seen, uneven = set(), set(), {"guidance_end": 0.6}

    def check(graph, inputs):
        for name, value in inputs.items():
            if not isinstance(value, np.ndarray):
                seen.add(name)
                if card.is_recorded(value):
                    touched.add(name)

    with Pipeline(unproven(DEMO_SOURCE, **options), provider="cuda") as pipe:
        pipe._pool.observer = check
        with card.counting() as events:
            for sides in ((64, 64, 96), (128, 32, 64)):
                streams = [
                    pipe.stream(prompt, seed=side, steps=10, width=side, height=64, **uneven)
                    for prompt, side in zip(("a dog", "an apple", "a cat"), sides, strict=True)
                ]
                assert len([*zip(*streams, strict=True)]) == 10
    assert events["capture"] > 12 and {"first.skip_0", "deep.features"} <= seen
    assert not touched


def test_an_older_export_is_recorded_only_by_wheels_that_can(card, unproven, tmp_path, caplog):
    folder = shutil.copytree(unproven(DEMO_SOURCE, precision="fp32"), tmp_path / "older")
    manifest = read_json(folder / "ortdiffusion.json")
    files = {name: file for name, file in manifest["files"].items() if ".cuda." not in name}
    for part in manifest["parts"].values():
        del part["written_for_cuda"]
    edit_json(folder / "ortdiffusion.json", files=files, parts=manifest["parts"])

    is_able = tuple(map(int, onnxruntime.__version__.split(".")[:2])) >= (1, 30)
    image, _ = follow(card, folder)
    assert bool(image["replay"]) == is_able
    assert ("needs onnxruntime-gpu 1.30" in caplog.text) != is_able


@pytest.mark.parametrize("options", [HALF, FOR_CUDA], ids=str)
def test_fp16_convolutions_take_tensor_cores(card, unproven, options):
    pipe = Pipeline(unproven(DEMO_SOURCE, **options), provider="cuda")
    with pipe, card.counting() as events:
        pipe.generate("a cat", image=pipe.generate("a dog", **SMALL).image, **SMALL)
    assert events["convolution on tensor cores"] and not events["convolution"]


def test_fp32_graphs_stay_exact_beside_fp16_ones(card, small, unproven):
    with Pipeline(unproven(small("sdxl"), **HALF), provider="cuda") as pipe:
        with card.counting() as events:
            pipe.generate("a cat", image=pipe.generate("a dog", **SMALL).image, **SMALL)
        with_tf32 = {
            f"{path.parent.name}/{path.name.split('.')[1]}"
            for path, each in pipe._pool._sessions.items()
            if each._session.get_provider_options()["CUDAExecutionProvider"]["use_tf32"] == "1"
        }
    assert with_tf32 == {"unet/first", "unet/deep", "unet/last", "vae_decoder/cuda"}
    assert events["convolution"], "of the VAE's encoder, which is marked force_upcast"
    image, _ = follow(card, unproven(small("sdxl"), precision="fp32"))
    assert image["convolution"] and not image["convolution on tensor cores"]


Z_EXPORTS = [HALF, {"precision": "bf16"}, {"precision": "int4"}, FOR_CUDA | {"precision": "int8"}]


@pytest.mark.parametrize("options", Z_EXPORTS, ids=str)
def test_z_images_products_are_in_16_bits_and_its_sizes_stay_put(card, z_image, unproven, options):
    image, step = follow(card, unproven(z_image, **options), width=80)
    products = 3 * 7 * (2 if options["precision"] == "int4" else 1)  # which rotates each input
    assert step["cublasGemmEx"] == products, "the products of its three blocks, and not cublasSgemm"
    if options["precision"].startswith("int"):
        assert kernels(step, "Dequantize") == kernels(step, "BitsKernel<__half") != []
        assert kernels(step, "flash_fwd")
    # Each of three stages is given the latents, and one the timestep.
    assert (step["copy to card"], step["copy to host"]) == (4, 1)
    assert not image["capture"]


def test_a_static_z_image_is_recorded(card, z_image, unproven):
    sizes = {"static": True, "width": 64, "height": 96, "sequence_length": 64}
    image, step = follow(card, unproven(z_image, precision="int4", **sizes))
    assert (step["copy to card"], step["copy to host"], step["replay"]) == (4, 1, 3)
    assert not image["recorded copy to card"]


@pytest.mark.parametrize("options", Z_EXPORTS, ids=str)
def test_a_two_stream_step_is_recorded_with_its_references(card, small, unproven, options):
    folder = unproven(small(flux2.write), slim=False, **options)
    image, step = follow(card, folder, reference=photo(64, 64))
    assert (step["copy to card"], step["copy to host"], step["replay"]) == (2, 1, 1)
    assert not image["recorded copy to card"] + image["recorded copy to host"]


def test_a_step_of_flux_1_is_recorded(card, small, unproven):
    image, step = follow(card, unproven(small(flux.write), precision="int4", slim=False))
    assert (step["copy to card"], step["copy to host"], step["replay"]) == (2, 1, 1)
    assert not image["recorded copy to card"] + image["recorded copy to host"]


@pytest.mark.parametrize("options", [HALF, {"precision": "int4"}], ids=str)
def test_qwen_images_cache_stays_on_the_card(card, small, unproven, options):
    folder = unproven(small(qwen_image.write), slim=False, **options)
    _, step = follow(card, folder, reference=photo(64, 64))
    assert step["bytes to card"] + step["bytes to host"] < 10_000, "the cache has megabytes"
