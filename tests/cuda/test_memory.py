"""Memory on the card, without cuDNN's workspace and CUDA's own share."""

import numpy as np
import pytest

from ortdiffusion import Pipeline
from ortdiffusion.manifest import Manifest
from ortdiffusion.runtime import vae
from ortdiffusion.runtime.engine.selection import choose_provider
from ortdiffusion.runtime.engine.session_pool import SessionPool
from ortdiffusion.runtime.model import Model
from tests.support.paths import DEMO_SOURCE


@pytest.fixture(scope="module")
def real_vae(tmp_path_factory):
    """With the layers and widths of SD's and SDXL's."""
    from tests.support.checkpoints import write_network
    from tests.support.configs import VAE

    sizes = {"block_out_channels": [128, 256, 512, 512], "layers_per_block": 2}
    return write_network(tmp_path_factory.mktemp("vae"), VAE | sizes | {"norm_num_groups": 32})


def decode(card, folder):
    """The most memory that 1024 x 1024 takes, and what is held afterwards besides the weights."""
    manifest, graphs = (
        Manifest.read(folder),
        SessionPool(choose_provider("cuda"), 1, low_memory=False),
    )
    before, part = card.used, manifest.parts["vae_decoder"]
    card.take_peak()
    latents = np.zeros((1, 4, 128, 128), np.float32)
    Model(folder, manifest, graphs).run("vae_decoder", {"latent_sample": latents})
    peak, held = card.take_peak() - before, card.used - before
    graphs.unload()
    print(f"{part.target} in {part.precision}: {peak / 1e9:.2f} GB, then {held / 1e9:.2f}")
    return peak, held - part.weight_bytes[part.precision]


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_the_decoder_takes_no_more_than_a_plain_one_and_returns_it(
    card, real_vae, unproven, precision
):
    (plain, _), *tuned = (
        decode(card, unproven(real_vae, only="vae_decoder", precision=precision, target=target))
        for target in ("portable", "ort", "cuda")
    )
    for peak, held in tuned:
        assert 2e9 < peak <= 1.1 * plain
        assert held < 5e6


def test_an_image_leaves_no_working_memory_of_unrecorded_graphs(card, z_image, unproven):
    with Pipeline(unproven(z_image, precision="fp16"), provider="cuda") as pipe:
        pipe.generate("a dog", steps=2, width=64, height=64)
        after_a_small_one = card.used
        steps = pipe.stream("a dog", steps=2, width=1024, height=1024)
        next(steps)
        assert card.used > after_a_small_one + 20e6
        assert next(steps).result
        assert card.used < after_a_small_one + 1e6


def test_memory_is_flat_between_images_and_returned_on_closing(card, unproven):
    def draw(pipe, seed):
        pipe.generate("a dog" + " on blue" * (seed % 2), seed=seed, steps=4)
        return card.used

    after_closing = []
    for _ in range(2):
        with Pipeline(unproven(DEMO_SOURCE, precision="fp32"), provider="cuda") as pipe:
            _, _, *used = (draw(pipe, seed) for seed in range(6))
        assert len(set(used)) == 1
        after_closing.append(card.used)
    # ONNX Runtime keeps the pool that our own buffers came from, for the next ones.
    assert after_closing[0] == after_closing[1] < used[0] - 10e6


@pytest.mark.parametrize("target", ["ort", "cuda"])
def test_tiles_take_less_than_the_whole_image(card, unproven, monkeypatch, target):
    with Pipeline(unproven(DEMO_SOURCE, precision="fp16", target=target), provider="cuda") as pipe:
        pixels, peaks = np.zeros((1, 3, 1024, 1024), np.float32), []
        for gigabytes in ("16", "1"):
            monkeypatch.setenv("ORTDIFFUSION_MEMORY_GB", gigabytes)
            card.take_peak()
            assert (
                vae.decode(pipe._model, vae.encode(pipe._model, pixels).mean).shape == pixels.shape
            )
            peaks.append(card.take_peak())
            pipe.unload()
    assert peaks[1] < peaks[0] / 2
