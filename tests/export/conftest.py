import dataclasses
import functools

import onnx
import onnxslim
import pytest

from ortdiffusion.runtime.engine.providers import PROVIDERS


@pytest.fixture(scope="session", autouse=True)
def slim_each_graph_once():
    """Most exports share some graphs, and onnxslim takes a third of their time."""
    slim = onnxslim.slim

    @functools.cache
    def slimmed(model, **options):
        return slim(onnx.load_from_string(model), **options).SerializeToString()

    def recalled(model, **options):
        return onnx.load_from_string(slimmed(model.SerializeToString(), **options))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(onnxslim, "slim", recalled)
        yield


@pytest.fixture(scope="session", autouse=True)
def on_any_cpu(auto_without_bf16):
    """Every export here, whichever fixtures its test takes."""


@pytest.fixture
def cuda_graphs_on(monkeypatch):
    """cuda_graphs_on(provider): that provider's name. It now runs the graphs written for CUDA."""

    def patch(name):
        monkeypatch.setitem(PROVIDERS, name, dataclasses.replace(PROVIDERS[name], variant="cuda"))
        return name

    return patch
