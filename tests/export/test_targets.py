"""A graph's variant is one row of the table of targets."""

from dataclasses import replace

import onnx

from ortdiffusion.export import export_model
from ortdiffusion.export.layers.tuned import TunedLayers
from ortdiffusion.export.targets import ORT, TARGETS, Target
from tests.support.graphs import operators
from tests.support.paths import DEMO_SOURCE


class ReluLayers(TunedLayers):
    def activation(self, name, x):
        return self.op("Relu", x)


def test_a_new_row_adds_its_graphs_where_its_precision_and_provider_apply(monkeypatch):
    passed = []
    rows = (
        Target("relu", ReluLayers, provider="cpu", passes=(passed.append,)),
        Target("half", ReluLayers, precisions=("fp16",)),
        Target("absent", ReluLayers, provider="absent"),
    )
    monkeypatch.setitem(TARGETS, "ort", replace(ORT, variants=rows))
    options = {"only": "unet", "provider": "cpu", "validate": "none", "slim": False}
    folder = export_model(DEMO_SOURCE, "out", **options) / "unet"
    assert {path.name for path in folder.glob("model*.onnx")} == {"model.onnx", "model.relu.onnx"}
    assert (folder / "stage.deep.relu.onnx").exists() and len(passed) == 1
    plain, variant = (
        operators(onnx.load(folder / name, load_external_data=False))
        for name in ("model.onnx", "model.relu.onnx")
    )
    assert "Relu" in variant and "Relu" not in plain
