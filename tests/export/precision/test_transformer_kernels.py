"""Each large transformer on the CPU kernels, beside its plain graph and fp32."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from ortdiffusion import Pipeline
from ortdiffusion.errors import SetupError
from ortdiffusion.export.networks.network import Network
from ortdiffusion.manifest import MANIFEST_FILE
from ortdiffusion.onnxgraph import RMS_NORM, reading
from ortdiffusion.runtime import vae
from ortdiffusion.runtime.kernels.fusion import fuse
from tests.support import flux, flux2, qwen_image
from tests.support.kernels import require_kernels
from tests.support.measures import relative_error
from tests.support.paths import edit_json, read_json
from tests.support.runs import watch

REQUEST = {"seed": 1, "steps": 2, "width": 96, "height": 64}
QUICK = {"validate": "none", "slim": False}
BLOCKS = ("transformer_blocks.", "single_transformer_blocks.", "layers.", "noise_refiner.")
WRITERS = {
    "z-image": "z-image",
    "flux": flux.write,
    "flux2": flux2.write,
    "qwen-image": qwen_image.write,
}


@pytest.fixture(scope="module", params=WRITERS)
def source(request, small):
    require_kernels()
    return small(WRITERS[request.param])


def latents(folder, **setup):
    with Pipeline(folder, provider="cpu", **setup) as pipe:
        runs = watch(pipe)
        result = pipe.generate("Draw a dog", **REQUEST)
    return result.latents, {graph.partition("/")[0] for graph, _ in runs if "kernels" in graph}


@pytest.mark.parametrize(("precision", "bound"), [("bf16", 0.01), ("int8", 0.03), ("int4", 0.2)])
def test_both_graphs_are_near_fp32(source, exported, precision, bound):
    exact, _ = latents(exported(source, precision="fp32", **QUICK))
    folder = exported(source, precision=precision, **QUICK)
    (plain, none), (fused, parts) = latents(folder, kernels=False), latents(folder)
    assert not none and {"transformer", "vae_decoder"} <= parts
    assert any("text_encoder" in part for part in parts)
    assert max(relative_error(plain, exact), relative_error(fused, exact)) < bound
    assert relative_error(fused, plain) < 0.03, "they have the same weights"
    assert (fused == latents(folder, threads=5)[0]).all()


def test_the_decoder_is_near_fp32_and_its_norms_are_fused(source, exported):
    folders = [exported(source, precision=name, **QUICK) for name in ("int8", "fp32")]
    with Pipeline(folders[0], provider="cpu") as own, Pipeline(folders[1], provider="cpu") as exact:
        values = exact.generate("Draw a dog", **REQUEST).latents
        pixels = [vae.decode(pipe._model, values) for pipe in (own, exact)]
    assert relative_error(*pixels) < Network.bf16_bound
    with reading(folders[0] / "vae_decoder/model.kernels.onnx") as file:
        fuse(file, threads=1)
        assert not {node.op_type for node in file.model.graph.node} & {"Sigmoid", "Conv", RMS_NORM}


def test_the_decoder_runs_in_tiles(source, exported, monkeypatch):
    pixels = []
    for precision in ("int8", "fp32"):
        with Pipeline(exported(source, precision=precision, **QUICK), provider="cpu") as pipe:
            shape = (1, pipe._model.recipe.latents.channels, 30, 14)
            values = np.random.default_rng(0).standard_normal(shape, np.float32)
            monkeypatch.setattr(vae, "_first_tile", lambda *_: 16)
            pixels.append(vae.decode(pipe._model, values))
    assert relative_error(*pixels) < Network.bf16_bound


def test_nothing_passes_over_the_tokens_between_a_blocks_layers(source, exported):
    folder = exported(source, precision="int8", **QUICK)
    with reading(folder / "transformer/model.kernels.onnx") as file:
        fuse(file, threads=1)
        nodes = list(file.model.graph.node)
    made = {node.output[0] for node in nodes if node.op_type in ("Layer", "Attention")}
    readers = (n for n in nodes if made & set(n.input) and n.name.startswith(BLOCKS))
    assert {node.op_type for node in readers} <= {
        *("Layer", "Attention", "RotaryNorm"),
        *("Concat", "Slice", "Shape"),  # of two streams, a cache or the modulations
    }


def test_bf16_from_before_the_kernels_is_still_refused_on_the_cpu(z_image, exported):
    folder = shutil.copytree(exported(z_image, precision="bf16", **QUICK), "old")
    parts = read_json(Path(folder, MANIFEST_FILE))["parts"]
    edit_json(
        Path(folder, MANIFEST_FILE), parts={n: p | {"providers": {}} for n, p in parts.items()}
    )
    with pytest.raises(SetupError, match="runs on cuda, tensorrt, not on cpu"):
        Pipeline(folder, provider="cpu")
