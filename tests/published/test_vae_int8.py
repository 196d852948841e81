"""The published VAEs' decoders in int8, on photographs that took no part in calibration."""

import pytest

from ortdiffusion.export import export_model
from ortdiffusion.export.validate import HELD_OUT_BOUND
from ortdiffusion.manifest import GRAPH_FILE, Manifest
from ortdiffusion.runtime.inspector import Inspector
from tests.support.measures import relative_error
from tests.support.published_vaes import (
    FAMILIES,
    decibels,
    stock_decoded,
    stock_latents,
    vae_folder,
)

pytestmark = pytest.mark.study


@pytest.mark.parametrize("family", FAMILIES)
def test_the_worst_picture_is_within_the_bound(family):
    options = {"only": "vae_decoder", "precision": "int8", "validate": "none", "provider": "cpu"}
    folder = export_model(vae_folder(family), "out", **options)
    part = Manifest.read(folder).parts["vae_decoder"]
    models = {"kernels": Inspector(folder, "cpu"), "plain": Inspector(folder, "cpu", kernels=False)}
    assert part.int8_share > 0.3
    for name in ("astronaut", "hubble_deep_field", "motorcycle_left", "page", "grey"):
        latents = stock_latents(family, name, 256, 192)
        expected = stock_decoded(family, latents)
        for graph, model in models.items():
            actual = model.run("vae_decoder", {"latent_sample": latents}, GRAPH_FILE)["sample"]
            error, likeness = relative_error(actual, expected), decibels(actual, expected)
            print(
                f"{family} {part.int8_share:.0%}, {graph}, {name}: {error:.1%}, {likeness:.1f} dB"
            )
            assert likeness >= 40 and error <= HELD_OUT_BOUND
