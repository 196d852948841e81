import tarfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from ortdiffusion import Pipeline
from ortdiffusion.errors import OutOfMemoryError
from ortdiffusion.runtime import vae
from ortdiffusion.runtime.engine import binding
from ortdiffusion.runtime.tiles import in_tiles
from ortdiffusion.runtime.vae import TILE, SharedNorms
from tests.support.paths import DEMO_SOURCE, FIXTURES
from tests.support.runs import whole_and_tiled

pytestmark = pytest.mark.slow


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

    blended = in_tiles(flat, np.zeros((1, 4, 160, 160)), TILE, 1, 8)
    assert np.ptp(blended) == pytest.approx(1)
    assert max(np.abs(np.diff(blended, axis=axis)).max() for axis in (2, 3)) < 0.02


def test_tiles_give_the_whole_image_whether_maps_are_kept_or_computed_again(collage, monkeypatch):
    model, pixels = Pipeline("demo", provider="cpu")._model, collage[..., :200, :328]
    *errors, runs = whole_and_tiled(model, pixels, monkeypatch, 0.1)
    assert max(errors) < 1e-3
    monkeypatch.delenv("ORTDIFFUSION_MEMORY_GB")
    run = SharedNorms.run
    monkeypatch.setattr(SharedNorms, "run", lambda s, x: run(replace(s, memory=3 * 10**6), x))
    *errors, more_runs = whole_and_tiled(model, pixels, monkeypatch, 0.1)
    assert max(errors) < 1e-3 and more_runs > runs


def test_an_image_above_the_usual_sizes_runs_whole_if_memory_allows(monkeypatch):
    model, runs = Pipeline("demo", provider="cpu")._model, []
    monkeypatch.setenv("ORTDIFFUSION_MEMORY_GB", "16")
    model.pool.observer = lambda path, inputs: runs.append(path.name)
    vae.decode(model, np.zeros((1, 4, 128, 160), np.float32))
    assert len(runs) == 1


@pytest.mark.parametrize(("archive", "name"), [("format-1", None), ("optimum", "sd15")])
def test_stored_exports_and_optimums_share_their_norms_too(archive, name, collage, monkeypatch):
    with tarfile.open(FIXTURES / f"{archive}.tar.xz") as stored:
        stored.extractall(filter="data")
    folder = Path(name) if name else min(Path().glob("**/vae_encoder")).parent
    model = Pipeline(folder, provider="cpu")._model
    assert max(whole_and_tiled(model, collage[..., :64, :320], monkeypatch, 0.001)[:2]) < 1e-3


@pytest.mark.parametrize(
    ("options", "provider", "bound"),
    [
        ({"precision": "fp16"}, "webgpu", 0.02),
        ({"precision": "int8"}, "cpu", 0.02),
        ({"target": "portable", "opset": 14}, "cpu", 1e-3),
    ],
)
def test_tiles_in_other_exports(exported, options, provider, bound, collage, monkeypatch, request):
    provider = request.getfixturevalue(provider) if provider == "webgpu" else provider
    model = Pipeline(exported(DEMO_SOURCE, **options), provider=provider)._model
    assert max(whole_and_tiled(model, collage[..., :32, :256], monkeypatch, 0.001)[:2]) < bound


def test_tiles_where_a_latent_is_a_patch(klein, collage, monkeypatch):
    model = Pipeline(klein, provider="cpu")._model
    assert max(whole_and_tiled(model, collage[..., :64, :320], monkeypatch, 0.001)[:2]) < 1e-3


@pytest.fixture(scope="module")
def with_taesd(small, exported, tmp_path_factory):
    from tests.support.checkpoints import write_network
    from tests.support.configs import TINY_VAE

    taesd = write_network(tmp_path_factory.mktemp("vae") / "taesd", TINY_VAE)
    return exported(small("sd15"), vae=taesd, slim=False)


@pytest.mark.parametrize(
    ("side", "low_memory", "is_returned"),
    [(64, False, False), (100, False, True), (64, True, True)],
)
def test_taesd_keeps_its_working_memory_only_if_that_is_little(
    with_taesd, monkeypatch, side, low_memory, is_returned
):
    model, calls = Pipeline(with_taesd, provider="cpu", low_memory=low_memory)._model, []
    monkeypatch.setattr(binding, "shrink", lambda: calls.append("shrink"))
    vae.decode(model, np.zeros((1, 4, side, side), np.float32))
    assert bool(calls) == is_returned
    calls.clear()
    monkeypatch.setattr(vae, "_first_tile", lambda *arguments: 24)
    vae.decode(model, np.zeros((1, 4, side, side), np.float32))
    assert calls


def test_a_vae_without_group_norms_is_blended(with_taesd, collage, monkeypatch):
    model = Pipeline(with_taesd, provider="cpu")._model
    assert max(whole_and_tiled(model, collage[..., :64, :320], monkeypatch, 0.001)[:2]) < 0.02


@pytest.mark.parametrize("largest", [40, 4])
def test_a_decode_that_runs_out_of_memory_is_retried_in_tiles(largest, caplog):
    model = Pipeline("demo", provider="cpu")._model

    def allocate(path, inputs):
        if "latent_sample" in inputs and max(inputs["latent_sample"].shape) > largest:
            raise RuntimeError("bfc_arena.cc: Failed to allocate memory for requested buffer")

    model.pool.observer = allocate
    latents = np.zeros((1, 4, 48, 48), np.float32)
    if largest == 4:
        with pytest.raises(OutOfMemoryError, match="vae_decoder"):
            vae.decode(model, latents)
    else:
        assert vae.decode(model, latents).shape == (1, 3, 384, 384)
    assert "smaller tiles" in caplog.text
