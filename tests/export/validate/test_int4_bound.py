"""int4's validation bound, which is measured for each graph."""

import pytest
import torch

from ortdiffusion.errors import ExportError
from ortdiffusion.export import export_model
from ortdiffusion.export.precision import blocks
from ortdiffusion.export.reference.in_torch import INT4_NOISE, weight_noise
from ortdiffusion.manifest import Manifest
from tests.support.graphs import matmul_errors
from tests.support.measures import relative_error

OPTIONS = {"only": "transformer", "precision": "int4", "provider": "cpu", "slim": False}


@pytest.mark.parametrize(("method", "block"), [("int4", 32), ("coarse", 128)])
def test_the_noise_is_as_large_as_real_rounding(tmp_path, method, block):
    torch.manual_seed(0)
    root = torch.nn.Sequential(torch.nn.Linear(512, 512, bias=False)).requires_grad_(False)
    weight, x = root[0].weight.normal_(), torch.randn(16, 512)
    with weight_noise(root, ["0"], block):
        noisy = root(x)
    real = matmul_errors(method, weight.numpy(), x.numpy(), tmp_path)
    assert relative_error(noisy, root(x)) == pytest.approx(INT4_NOISE[block], rel=0.05)
    assert sum(real) / len(real) == pytest.approx(INT4_NOISE[block], rel=0.1)


def test_a_quantiser_that_loses_one_bit_is_refused(z_image, monkeypatch):
    sound = Manifest.read(export_model(z_image, "sound", **OPTIONS)).validation
    assert sound.graph_errors["transformer"] > 0.05
    packing = blocks.to_blocks
    monkeypatch.setattr(blocks, "to_blocks", lambda levels, bits: packing(levels, bits) & 0xEE)
    with pytest.raises(ExportError, match=r"by [2-4]\.\de-01, and the bound for int4 is [12]\."):
        export_model(z_image, "coarse", **OPTIONS)
