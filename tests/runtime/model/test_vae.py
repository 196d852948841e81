import numpy as np
import pytest

from ortdiffusion import Pipeline
from ortdiffusion.errors import OutOfMemoryError
from ortdiffusion.runtime.model import vae
from ortdiffusion.runtime.model.tiles import in_tiles
from ortdiffusion.runtime.results.images import to_image
from tests.support.measures import psnr


@pytest.fixture(scope="module")
def collage(demo):
    """Six by six of the demo's pictures, as pixels."""
    images = [np.asarray(demo.generate(s, seed=0, steps=6).image) for s in ("a dog", "a fox")]
    pixels = np.tile(np.concatenate(images), (3, 6, 1))
    return (pixels.transpose(2, 0, 1)[None] / 127.5 - 1).astype(np.float32)


def test_tiles_cover_any_size_exactly():
    rng = np.random.default_rng(0)
    for height, width, tile in rng.integers(8, 90, (40, 3)).tolist():
        values, sides = rng.random((1, 2, height, width), np.float32), []

        def enlarge(piece, sides=sides):
            sides.extend(piece.shape[2:])
            return piece.repeat(2, 2).repeat(2, 3)

        tiled = in_tiles(enlarge, values, tile, 1, 2)
        assert max(sides) <= tile
        np.testing.assert_allclose(tiled, enlarge(values), rtol=1e-5)


def test_tiles_that_disagree_blend_without_a_step():
    tones = iter([0.0, 1.0, 1.0, 0.0])

    def flat(piece):
        return np.full((1, 1, *(8 * side for side in piece.shape[2:])), next(tones), np.float32)

    blended = in_tiles(flat, np.zeros((1, 4, 160, 160)), vae.TILE, 1, 8)
    assert np.ptp(blended) == pytest.approx(1)
    assert max(np.abs(np.diff(blended, axis=axis)).max() for axis in (2, 3)) < 0.02


def test_large_images_encode_and_decode_in_tiles(collage, monkeypatch):
    model = Pipeline("demo", provider="cpu")._model
    whole = to_image(vae.decode(model, vae.encode(model, collage).mean))
    monkeypatch.setattr(vae, "LARGEST_WHOLE_AREA", 64 * 64)
    monkeypatch.setattr(vae, "TILE", 56)
    runs = []
    model.pool.observer = lambda path, inputs: runs.append(path.parent.name)
    tiled = to_image(vae.decode(model, vae.encode(model, collage).mean))
    assert runs == ["vae_encoder"] * 4 + ["vae_decoder"] * 4
    assert psnr(tiled, whole) > 30
    assert psnr(tiled, to_image(collage)) > 20


@pytest.mark.parametrize("largest", [40, 4])
def test_a_decode_that_runs_out_of_memory_is_retried_in_tiles(largest, caplog):
    model = Pipeline("demo", provider="cpu")._model

    def allocate(path, inputs):
        if max(inputs["latent_sample"].shape) > largest:
            raise RuntimeError("bfc_arena.cc: Failed to allocate memory for requested buffer")

    model.pool.observer = allocate
    latents = np.zeros((1, 4, 48, 48), np.float32)
    if largest == 4:
        with pytest.raises(OutOfMemoryError, match="vae_decoder"):
            vae.decode(model, latents)
    else:
        assert vae.decode(model, latents).shape == (1, 3, 384, 384)
    assert "smaller tiles" in caplog.text
