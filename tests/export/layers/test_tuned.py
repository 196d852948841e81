"""The exact savings: each against torch, then a wide model against diffusers."""

import functools
import itertools

import numpy as np
import pytest
import torch

from ortdiffusion import Pipeline
from ortdiffusion.export.layers import tuned
from ortdiffusion.export.layers.tuned import TunedLayers
from ortdiffusion.onnxgraph.builder import Graph
from tests.support import oracle
from tests.support.graphs import load_graph, operators, run_graph
from tests.support.measures import relative_error
from tests.support.runs import count, watch

SIDES = [(1, 1), (2, 5), (4, 4), (7, 9), (8, 3)]


def convolution(make_layers):
    torch.manual_seed(0)
    root = torch.nn.Sequential(torch.nn.Conv2d(6, 10, 3, padding=1)).requires_grad_(False)
    graph = Graph("test", 20, fused=True)
    graph.input("x", ["batch", 6, "height", "width"])
    return root[0], make_layers(graph, root, lambda name: root.get_parameter(name).numpy())


@pytest.mark.parametrize("area", [16 * 16, 32 * 32])
def test_winograd_at_any_size(monkeypatch, area):
    monkeypatch.setattr(tuned, "_LEAST_CHANNELS", 1)
    module, layers = convolution(functools.partial(tuned.CpuLayers, area=area))
    layers.graph.output("y", layers.conv(module, "x"), ["batch", 10, "height", "width"])
    assert "Conv" not in operators(layers.graph.to_model())
    for batch, sides in itertools.product((1, 3), SIDES):
        x = torch.randn(batch, 6, *sides)
        assert relative_error(run_graph(layers.graph, x=x.numpy()), module(x)) < 1e-5


@pytest.mark.parametrize("make", [TunedLayers, functools.partial(tuned.CpuLayers, area=256 * 256)])
def test_upsampling_by_taps_to_even_and_odd_sides(make):
    module, layers = convolution(make)
    sides = layers.sides(layers.graph.input("like", [1, 1, "rows", "columns"]))
    y = layers.upsampled_conv(module, "x", sides)
    layers.graph.output("y", y, ["batch", 10, "rows", "columns"])
    for (height, width), less, narrower in itertools.product(SIDES, (0, 1), (0, 1)):
        x, size = torch.randn(2, 6, height, width), (2 * height - less, 2 * width - narrower)
        actual = run_graph(layers.graph, x=x.numpy(), like=np.zeros((1, 1, *size), np.float32))
        assert relative_error(actual, module(torch.nn.functional.interpolate(x, size))) < 1e-6


def test_a_wide_model_runs_its_cpu_graphs_and_matches_diffusers(small, exported):
    folder = exported(small("wide"), validate="none")
    with Pipeline(folder, provider="cpu") as pipe:
        runs = watch(pipe)
        result = pipe.generate("a dog", seed=1, steps=2, width=88, height=40)
    oracle.assert_matches(result, oracle.load(small("wide")))
    assert count(runs, "unet/stage.deep.cpu") and not count(runs, "unet/stage.deep")
    assert "FusedMatMul" in operators(load_graph(folder, "unet", "stage.deep.cpu.onnx"))
    assert "FusedMatMul" not in operators(load_graph(folder, "unet", "stage.deep.onnx"))


def test_stages_share_no_weights_and_hold_them_all(small, exported):
    folder = exported(small("wide"), validate="none")

    def weights(file):
        return [
            t.name for t in load_graph(folder, "unet", file).graph.initializer if t.external_data
        ]

    stages = ("prompt", "time", "first", "deep", "last")
    held = [name for stage in stages for name in weights(f"stage.{stage}.onnx")]
    assert sorted(held) == sorted(weights("model.onnx"))
    assert [path.name for path in (folder / "unet").glob("*.data")] == ["model.onnx.data"]
