"""A network has the precisions that its table of methods names, and no others."""

import pytest

from ortdiffusion.errors import InputError
from ortdiffusion.export import export_model
from ortdiffusion.export.networks.clip import ClipText
from ortdiffusion.export.precision.methods import LARGE_DENOISER
from ortdiffusion.manifest import Manifest
from tests.support.graphs import load_graph, operators


def test_naming_a_table_gives_a_network_its_precisions(small, monkeypatch):
    options = {"only": "text_encoder", "precision": "int8", "provider": "cpu", "slim": False}
    with pytest.raises(InputError, match=r"model's text_encoder\. Use fp32 or fp16\.$"):
        export_model(small("sd15"), "out", **options)
    monkeypatch.setattr(ClipText, "methods", LARGE_DENOISER)
    folder = export_model(small("sd15"), "out", **options)
    manifest = Manifest.read(folder)
    assert "MatMulIntegerToFloat" in operators(load_graph(folder, "text_encoder"))
    assert 1e-4 < manifest.validation.graph_errors["text_encoder"] < 0.05
    assert list(manifest.parts["text_encoder"].weight_bytes) == list(LARGE_DENOISER)
    assert manifest.providers == ["cpu"]


@pytest.mark.parametrize(
    ("target", "offered"),
    [
        ("ort", "fp32 or fp16 or bf16 or int8"),
        ("portable", "fp32 or fp16 or int8"),
        ("cuda", "fp32 or fp16"),
    ],
)
def test_a_refusal_offers_what_the_target_can_have(small, target, offered):
    precision = "int4" if target == "ort" else "bf16"
    with pytest.raises(InputError, match=rf"{precision}.` doesn't apply.* Use {offered}\.$"):
        export_model(small("sd15"), "out", precision=precision, target=target, validate="none")
