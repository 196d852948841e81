"""What TensorRT, DirectML, Core ML and NPUs are given. Only QNN's emulator is one of them."""

import dataclasses
import logging
import os
import weakref
from pathlib import Path

import onnx
import pytest

from ortdiffusion import Pipeline
from ortdiffusion.runtime.engine import selection, sessions
from tests.support.measures import psnr, relative_error
from tests.support.paths import SUNSET
from tests.support.runs import as_if

pytestmark = pytest.mark.slow

SMALL = {"seed": 1, "steps": 2, "width": 32, "height": 40}


@pytest.fixture
def opened(monkeypatch):
    """The model, options and provider's options of each session that is opened."""
    calls, usual = [], sessions.open_session

    def note(model, provider, options, settings, *more):
        calls.append((model, options, settings))
        return usual(model, provider, options, settings, *more)

    monkeypatch.setattr(sessions, "open_session", note)
    return calls


def operators_on_load(caplog):
    return {
        op for each in caplog.records for ops in vars(each).get("nodes", {}).values() for op in ops
    }


@pytest.mark.parametrize("name", ["coreml", "directml", "tensorrt", "migraphx"])
def test_no_shape_is_left_to_compute_and_the_picture_is_the_same(demo, table, caplog, name):
    expected = demo.generate("a dog", image=demo.generate("a cat", **SMALL).image, **SMALL)
    with caplog.at_level(logging.DEBUG, "ortdiffusion"):
        result = Pipeline("demo", provider=as_if(table, name)).generate(expected.request)
    assert relative_error(result.latents, expected.latents) < 1e-4
    assert "Reshape" in operators_on_load(caplog)
    assert "Shape" not in operators_on_load(caplog)


@pytest.mark.parametrize(
    "options",
    [
        {"fast": True, "steps": 10},
        {"negative": "a cat " * 50},  # a call for each prompt, at every step
        {"lora": SUNSET},
    ],
    ids=lambda options: next(iter(options)),
)
def test_a_second_image_loads_nothing(demo, table, opened, options):
    expected = demo.generate("a dog", **SMALL | options)
    pipe = Pipeline("demo", provider=as_if(table, "directml"))
    assert relative_error(pipe.generate(expected.request).latents, expected.latents) < 1e-4
    opened.clear()
    pipe.generate(expected.request, seed=2)
    assert not opened


@pytest.mark.parametrize(
    ("name", "option"),
    [
        ("coreml", "ModelCacheDirectory"),
        ("tensorrt", "trt_engine_cache_path"),
        ("tensorrt-rtx", "nv_runtime_cache_path"),
        ("migraphx", "migraphx_model_cache_dir"),
    ],
)
def test_each_size_has_a_cache_of_its_own_and_only_two_stay_loaded(table, opened, name, option):
    pipe = Pipeline("demo", provider=as_if(table, name))
    for width in (16, 24, 16, 32, 24):
        pipe.generate("a dog", steps=1, width=width, height=16)
    folders = [settings[option] for model, _, settings in opened if "vae_decoder" in model]
    assert [folders.index(folder) for folder in folders] == [0, 1, 2, 1]
    assert all(Path(folder).is_dir() for folder in folders)


def test_a_device_with_room_for_one_copy_of_a_graph_takes_two_shapes(table, monkeypatch):
    loaded, usual = weakref.WeakValueDictionary(), sessions.open_session

    def open_if_alone(model, *more):
        if model in loaded:
            raise RuntimeError("Failed to allocate memory")
        loaded[model] = session = usual(model, *more)
        return session

    monkeypatch.setattr(sessions, "open_session", open_if_alone)
    pipe = Pipeline("demo", provider=as_if(table, "coreml"), low_memory=True)
    assert pipe.generate("a dog", negative="a cat " * 50, **SMALL).image.size == (32, 40)


@pytest.mark.parametrize("options", [{"cfg": "if"}, {"static": True}, {"external_data": False}])
def test_other_kinds_of_export_run(small, exported, table, options):
    folder = exported(small("sd15"), validate="none", **options)
    pipes = [Pipeline(folder, provider=name) for name in ("cpu", as_if(table, "directml"))]
    for guidance in (1, 5):
        expected, result = (p.generate("a dog", seed=1, steps=2, guidance=guidance) for p in pipes)
        assert relative_error(result.latents, expected.latents) < 1e-4


def test_shapes_are_read_from_values_on_a_device(demo, table, webgpu):
    """TensorRT's stages hand each other buffers, as WebGPU's do."""
    table[webgpu] = dataclasses.replace(table[webgpu], static_shapes=True, variant="unfused")
    expected = demo.generate("a dog", seed=1, steps=2, width=16, height=16)
    with Pipeline("demo", provider=webgpu) as pipe:
        assert relative_error(pipe.generate(expected.request).latents, expected.latents) < 1e-4
        assert "stage.last.onnx" in [path.name for path in pipe._pool.loaded]


def test_directml_gets_the_gelu_that_it_has(table, opened):
    Pipeline("demo", provider=as_if(table, "directml")).generate("a dog", **SMALL)
    nodes = [node for model, *_ in opened for node in onnx.load_from_string(model).graph.node]
    assert {node.domain for node in nodes if node.op_type == "Gelu"} == {"com.microsoft"}


def test_z_image_on_directml_has_no_fused_attention_and_keeps_its_shapes_open(
    z_image, exported, table, opened, caplog
):
    folder, options = exported(z_image, precision="fp32"), {"steps": 2, "width": 32, "height": 32}
    expected = Pipeline(folder, provider="cpu").generate("a dog", **options)
    pipe = Pipeline(folder, provider=as_if(table, "directml"))
    assert relative_error(pipe.generate(expected.request).latents, expected.latents) < 1e-4
    assert folder / "transformer" / "model.unfused.onnx" in pipe._pool.loaded
    assert "Export it with --static" in caplog.text
    opened.clear()
    pipe.generate("a much longer prompt about a dog", **options)
    assert not opened


def test_qnns_emulator_takes_the_whole_unet_and_draws_the_picture(demo, caplog):
    if "qnn" not in selection.installed_providers() and not os.environ.get(
        "ORTDIFFUSION_REQUIRE_QNN"
    ):
        pytest.skip("needs the [qnn] extra")
    expected = demo.generate("a dog", **SMALL)
    snapdragon_x_elite = {"soc_model": 60, "htp_arch": 73}
    pipe = Pipeline("demo", provider="QNNExecutionProvider", provider_options=snapdragon_x_elite)
    with caplog.at_level(logging.DEBUG, "ortdiffusion"):
        assert psnr(pipe.generate(expected.request).image, expected.image) >= 35
    _, unet, decoder = (each.nodes for each in caplog.records if hasattr(each, "nodes"))
    assert set(unet) == set(decoder) == {"QNNExecutionProvider"}
