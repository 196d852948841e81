"""The published VAEs' encoders, which stay in fp32 on the CPU kernels."""

import pytest

from ortdiffusion.export import export_model
from ortdiffusion.manifest import GRAPH_FILE
from ortdiffusion.runtime.inspector import Inspector
from tests.support.kernels import require_kernels
from tests.support.measures import relative_error
from tests.support.pictures import as_pixels
from tests.support.published_vaes import FAMILIES, photograph, stock_latents, vae_folder

pytestmark = [pytest.mark.study, pytest.mark.parametrize("family", FAMILIES)]


def test_winograds_method_keeps_the_encoder_exact(family, caplog):
    require_kernels()
    options = {"precision": "bf16", "provider": "cpu", "validate": "none", "slim": False}
    folder = export_model(vae_folder(family), "out", only="vae_encoder", **options)
    assert "stays in fp32" in caplog.text
    graphs = set()
    inspector = Inspector(folder, "cpu", lambda path, inputs: graphs.add(path.name))
    for name in ("astronaut", "grey"):
        pixels, expected = (
            as_pixels(photograph(name, 136, 88)),
            stock_latents(family, name, 136, 88),
        )
        encoded = inspector.run("vae_encoder", {"sample": pixels}, GRAPH_FILE)["latent_parameters"]
        error = relative_error(encoded[:, : expected.shape[1]], expected)
        print(f"{family}, {name}: {error:.1e}")
        assert error < 1e-4
    assert graphs == {"model.kernels.onnx"}
