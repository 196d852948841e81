"""Device buffers and recorded graphs. WebGPU stands in for CUDA: the code is the same."""

import dataclasses
import logging

import numpy as np

from ortdiffusion import Pipeline
from ortdiffusion.files import CACHE_VARIABLE
from ortdiffusion.runtime.engine import cuda_graphs
from ortdiffusion.runtime.engine.providers import PROVIDERS
from ortdiffusion.runtime.engine.sessions import SessionFactory
from tests.support.measures import relative_error
from tests.support.paths import edit_json, read_json
from tests.support.runs import watch

SMALL = {"steps": 4, "width": 32, "height": 40}


def with_capture(monkeypatch, option):
    provider = dataclasses.replace(PROVIDERS["webgpu"], capture=option)
    monkeypatch.setitem(PROVIDERS, "webgpu", provider)


def assert_same_as_on_the_cpu(demo, result):
    assert relative_error(result.latents, demo.generate(result.request).latents) < 1e-4


def test_features_and_conditions_stay_on_the_device(demo, webgpu):
    with Pipeline("demo", provider=webgpu) as pipe:
        runs = watch(pipe)
        assert_same_as_on_the_cpu(demo, pipe.generate("a dog", seed=1, **SMALL))
        deep = [inputs for graph, inputs in runs if graph == "unet/stage.deep"]
        assert {value.device_name() for value in deep[0].values()} == {"webgpu"}
        keys = [name for name in deep[0] if name.startswith("prompt.")]
        assert keys and all(deep[0][name] is deep[-1][name] for name in keys)
        (first,) = (s for path, s in pipe._pool._sessions.items() if "first" in path.name)
        _, buffer = first._on_device._seen["encoder_hidden_states"]
        assert buffer.device_name() == "webgpu"


def test_fixed_buffers_serve_interleaved_runs_and_several_shapes(demo, webgpu, monkeypatch):
    with_capture(monkeypatch, "an option that it ignores")
    with Pipeline("demo", provider=webgpu) as pipe:
        options = SMALL | {"steps": 10, "fast": True, "guidance_end": 0.5}
        streams = [pipe.stream(p, seed=len(p), **options) for p in ("a dog", "an apple")]
        *_, last = zip(*streams, strict=True)
        for step in last:
            assert_same_as_on_the_cpu(demo, step.result)
        replays = {path.name: s._on_device for path, s in pipe._pool._sessions.items()}
    for stage in ("first", "last"):
        recordings = replays[f"stage.{stage}.onnx"]._recordings.values()
        assert [bool(each._followed) for each in recordings] == [True, True], "guided, and not"


def test_a_replay_that_misses_a_new_prompt_is_dropped(demo, webgpu, monkeypatch, caplog):
    with_capture(monkeypatch, "an option that it ignores")
    run = cuda_graphs._Recording.run

    def with_the_first_prompt(self, feeds, keep):
        old = {name: value for name, value in self._held.items() if name.startswith("prompt.")}
        return run(self, feeds | old, keep)

    monkeypatch.setattr(cuda_graphs._Recording, "run", with_the_first_prompt)
    with Pipeline("demo", provider=webgpu) as pipe:
        pipe.generate("a dog", seed=1, **SMALL)
        assert "without CUDA graphs" not in caplog.text
        assert_same_as_on_the_cpu(demo, pipe.generate("an apple on blue", seed=1, **SMALL))
    assert "without CUDA graphs: a replay gave another result" in caplog.text


def test_real_capture_is_right_or_dropped(demo, webgpu, monkeypatch):
    with_capture(monkeypatch, "enableGraphCapture")
    result = Pipeline("demo", provider=webgpu).generate("a dog", seed=1, **SMALL)
    assert_same_as_on_the_cpu(demo, result)


def test_an_if_graph_is_not_captured(demo_copy, webgpu, monkeypatch, caplog):
    with_capture(monkeypatch, "enableGraphCapture")
    parts = read_json(demo_copy / "ortdiffusion.json")["parts"]
    parts["unet"]["cfg"] = "if"
    edit_json(demo_copy / "ortdiffusion.json", parts=parts)
    with caplog.at_level(logging.INFO, "ortdiffusion"):
        result = Pipeline(demo_copy, provider=webgpu).generate("a dog", guidance=1, **SMALL)
    assert "No CUDA graphs for the unet" in caplog.text
    assert np.isfinite(result.latents).all()


def test_engine_caches_are_keyed_on_the_graph_and_its_weights(demo_copy, tmp_path, monkeypatch):
    monkeypatch.setenv(CACHE_VARIABLE, str(tmp_path / "cache"))
    tensorrt = SessionFactory(PROVIDERS["tensorrt"], threads=None, exact=False)

    def cache(model, file="model.onnx"):
        graph = Pipeline(model, provider="cpu")._model.graph("unet", file)
        return tensorrt.provider_options(graph)["trt_engine_cache_path"]

    assert cache("demo") == cache(demo_copy) != cache("demo", "stage.deep.onnx")
    assert cache("demo").startswith(str(tmp_path / "cache" / "tensorrt"))
    files = read_json(demo_copy / "ortdiffusion.json")["files"]
    files["unet/model.onnx.data"]["sha256"] = "0" * 64
    edit_json(demo_copy / "ortdiffusion.json", files=files)
    assert cache("demo") != cache(demo_copy)
