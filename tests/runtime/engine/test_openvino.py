"""These need the [openvino] extra, which can't share an environment with the others."""

import dataclasses
import json
import os
import shutil

import pytest

from ortdiffusion import Pipeline
from ortdiffusion.files import CACHE_VARIABLE
from ortdiffusion.runtime.engine import machine, selection, sessions
from ortdiffusion.runtime.engine.providers import PROVIDERS
from tests.support.measures import psnr, relative_error
from tests.support.paths import SUNSET


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    is_there = selection.is_installed(PROVIDERS["openvino"])
    if not is_there and not os.environ.get("ORTDIFFUSION_REQUIRE_OPENVINO"):
        pytest.skip("needs the [openvino] extra")
    monkeypatch.setenv(CACHE_VARIABLE, str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_fp32_is_exact_at_any_size_and_no_cache_is_written_twice(demo, cache, monkeypatch):
    monkeypatch.setattr(sessions, "has_bf16", lambda: False)
    written = []
    for options in ({}, {"width": 72, "height": 136, "fast": True}):
        with Pipeline("demo", provider="openvino", threads=2) as pipe:
            result = pipe.generate("Draw a dog", seed=1, steps=10, **options)
            assert "stage.deep.unfused.onnx" in [path.name for path in pipe._pool.loaded]
        expected = demo.generate(result.request)
        assert relative_error(result.latents, expected.latents) <= 1e-4
        assert psnr(result.image, expected.image) >= 70
        written.append({path: path.stat().st_mtime_ns for path in cache.rglob("*.blob")})
    assert written[0] == written[1]
    assert bool(written[0]) == sessions.can_read_cache()


@pytest.mark.parametrize("has_bf16", [False, True])
def test_auto_takes_it_only_where_it_is_faster(monkeypatch, has_bf16):
    monkeypatch.setattr(machine, "has_bf16", lambda: has_bf16)
    assert Pipeline("demo").provider == ("openvino" if has_bf16 else "cpu")
    assert selection.choose_provider("auto", for_qdq=True).name == "openvino"
    assert selection.choose_provider("auto", ["cpu"]).name == "cpu"


def test_bf16_is_asked_for_only_where_it_is_safe(demo, monkeypatch):
    monkeypatch.setattr(sessions, "has_bf16", lambda: True)
    asked, open_session = {}, sessions.open_session

    def note(model, provider, options, settings, *more):
        hint = json.loads(settings["load_config"])["CPU"]["INFERENCE_PRECISION_HINT"]
        asked.setdefault(hint, []).append(model.split(os.sep, model.count(os.sep) - 1)[-1])
        return open_session(model, provider, options, settings, *more)

    expected = demo.generate("Draw a dog", seed=1, steps=10)
    monkeypatch.setattr(sessions, "open_session", note)
    assert (
        psnr(Pipeline("demo", provider="openvino").generate(expected.request).image, expected.image)
        >= 35
    )
    exact = ("text_encoder/model.unfused.onnx", "unet/stage.prompt.onnx", "unet/stage.time.onnx")
    assert asked["f32"] == list(map(os.path.normpath, exact))
    assert len(asked["bf16"]) == 4


def test_compiled_graphs_are_kept_if_there_is_a_place(cache, caplog, monkeypatch):
    monkeypatch.setattr(sessions, "can_read_cache", lambda: True)
    Pipeline("demo", provider="openvino").generate("a dog", steps=1)
    assert len({path.parent for path in cache.rglob("*.blob")}) == 7
    shutil.rmtree(cache)
    cache.write_text("a file is in the way")
    assert Pipeline("demo", provider="openvino").generate("a dog", steps=1).image.size == (128, 128)
    assert "Compiled graphs can't be kept" in caplog.text


def test_a_lora_is_exact(demo, monkeypatch):
    monkeypatch.setattr(sessions, "has_bf16", lambda: False)
    expected = demo.generate("Draw a dog", seed=1, steps=3, lora=SUNSET)
    assert (
        relative_error(
            Pipeline("demo", provider="openvino").generate(expected.request).latents,
            expected.latents,
        )
        <= 1e-4
    )


@pytest.mark.parametrize("name", ["openvino-gpu", "openvino-npu"])
def test_the_rows_for_other_devices_work_on_the_cpu_device(demo, table, monkeypatch, name):
    options = table[name].built_in_options | {"device_type": "CPU"}
    table[name] = dataclasses.replace(table[name], built_in_options=options)
    shapes, open_session = [], sessions.open_session

    def note(*arguments):
        session = open_session(*arguments)
        shapes.extend(size for entry in session.get_inputs() for size in entry.shape)
        return session

    expected = demo.generate("Draw a dog", seed=1, steps=3, width=64, height=64)
    monkeypatch.setattr(sessions, "open_session", note)
    image = Pipeline("demo", provider=name).generate(expected.request).image
    assert psnr(image, expected.image) >= 35
    assert all(isinstance(size, int) for size in shapes) == (name == "openvino-npu")
