"""The published VAEs in fp16. SDXL's has values of over 400,000."""

import re

import numpy as np
import onnx
import pytest

from ortdiffusion.export import export_model
from ortdiffusion.manifest import GRAPH_FILE, Manifest
from ortdiffusion.runtime.inspector import Inspector
from tests.support.graphs import fp16_peaks, load_graph
from tests.support.pictures import as_pixels
from tests.support.published_vaes import (
    FAMILIES,
    decibels,
    photograph,
    stock_decoded,
    stock_latents,
    vae_folder,
)

pytestmark = [pytest.mark.study, pytest.mark.parametrize("family", FAMILIES)]


@pytest.fixture
def half(exported, family):
    return exported(vae_folder(family), only="vae_decoder", precision="fp16", validate="none")


@pytest.mark.parametrize(
    ("name", "side"),
    [
        ("grey", 512),
        pytest.param("astronaut", 512, marks=pytest.mark.full_size),
        pytest.param("grey", 1024, marks=pytest.mark.full_size),
    ],
)
def test_no_value_passes_half_of_the_range(half, family, name, side):
    latents = stock_latents(family, name, side, side)
    decoded, peaks = fp16_peaks(half / "vae_decoder" / GRAPH_FILE, latents)
    print(f"{family}, {name} at {side}: {len(peaks)} values peak at {peaks.max():.0f}")
    assert decibels(decoded, as_pixels(photograph(name, side, side))) > 25
    assert peaks.max() < np.finfo(np.float16).max / 2


def test_the_convolutions_that_do_most_of_the_work_are_in_fp16(half):
    weights = load_graph(half, "vae_decoder").graph.initializer
    large = [each for each in weights if re.search(r"up_blocks\.[123].*conv", each.name)]
    assert {each.data_type for each in large} == {onnx.TensorProto.FLOAT16}


def test_the_decoder_on_webgpu(half, family, webgpu):
    latents = stock_latents(family, "astronaut", 96, 64)
    decoded = Inspector(half, webgpu).run("vae_decoder", {"latent_sample": latents}, GRAPH_FILE)
    likeness = decibels(decoded["sample"], stock_decoded(family, latents))
    print(f"{family} in fp16 on WebGPU: {likeness:.1f} dB")
    assert likeness > 45


def test_the_encoder_stays_in_fp32_since_its_config_lacks_force_upcast(family, caplog):
    options = {"precision": "fp16", "validate": "none", "slim": False}
    folder = export_model(vae_folder(family), "out", only="vae_encoder", **options)
    assert Manifest.read(folder).parts["vae_encoder"].precision == "fp32"
    assert "stays in fp32" in caplog.text
