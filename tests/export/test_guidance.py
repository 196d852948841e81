import numpy as np
import pytest

from ortdiffusion import Pipeline
from ortdiffusion.errors import InputError
from ortdiffusion.export import export_model
from ortdiffusion.manifest import Manifest
from tests.support.graphs import load_graph, operators, session
from tests.support.measures import relative_error


@pytest.mark.parametrize("mode", ["split", "if"])
@pytest.mark.parametrize("name", ["sd15", "sdxl"])
def test_modes_agree(small, exported, name, mode):
    folder = exported(small(name), cfg=mode)
    assert Manifest.read(folder).validation.graph_errors["unet"] < 1e-4
    host, pipe = Pipeline(exported(small(name)), provider="cpu"), Pipeline(folder, provider="cpu")
    for guidance in (0, 7.5, 1):
        result = pipe.generate("a dog", seed=1, guidance=guidance)
        assert relative_error(result.latents, host.generate(result.request).latents) <= 1e-5
        denoisers = [path.name for path in pipe._pool.loaded if path.parent.name == "unet"]
        assert denoisers == ["guided.onnx" if mode == "split" and guidance > 1 else "model.onnx"]


def test_fast_works_with_an_if_graph(small, exported):
    pipes = (Pipeline(exported(small("sdxl"), **o), provider="cpu") for o in ({}, {"cfg": "if"}))
    host, merged = (pipe.generate("a dog", seed=1, steps=10, fast=True).latents for pipe in pipes)
    assert relative_error(merged, host) <= 1e-5


def test_split_shares_one_weights_file(small, exported):
    folder = exported(small("sd15"), cfg="split")
    files = sorted(path.name for path in (folder / "unet").iterdir())
    assert {"guided.onnx", "model.onnx"} <= set(files)
    assert [name for name in files if not name.endswith(".onnx")] == [
        "layers.json",
        "model.onnx.data",
    ]
    assert "If" not in operators(load_graph(folder, "unet", "guided.onnx"))


def test_the_if_graph_by_itself(small, exported):
    folder = exported(small("sd15"), cfg="if")
    assert "If" in operators(load_graph(folder, "unet"))
    graph, rng = session(folder / "unet" / "model.onnx"), np.random.default_rng(0)
    prompt, negative = rng.standard_normal((2, 2, 9, 32), np.float32)
    inputs = {"sample": rng.standard_normal((2, 4, 8, 8), np.float32)}
    inputs |= {"timestep": np.float32([500, 20]), "encoder_hidden_states": prompt}

    def run(scale=None, **more):
        more |= {} if scale is None else {"cfg_scale": np.array(scale, np.float32)}
        return graph.run(None, inputs | more)[0]

    plain, other = run(), run(encoder_hidden_states=negative)
    for scale in (0, 1):
        assert np.array_equal(run(scale, negative_encoder_hidden_states=negative), plain)
    guided = run(3, negative_encoder_hidden_states=negative)
    assert relative_error(guided, other + 3 * (plain - other)) < 1e-5
    with pytest.raises(Exception, match="Concat"):
        run(3)


def test_a_model_with_guidance_built_in_is_refused(small):
    with pytest.raises(InputError, match="guidance built in"):
        export_model(small("lcm"), "out", cfg="if")
