import dataclasses
import logging
import os
import re
import subprocess
import sys
import tomllib

import pytest

from ortdiffusion import Pipeline
from ortdiffusion.errors import InputError, SetupError
from ortdiffusion.runtime.engine import selection
from ortdiffusion.runtime.engine.providers import PROVIDERS
from ortdiffusion.runtime.library import DEMO_FOLDER
from tests.support.measures import relative_error
from tests.support.paths import ROOT, edit_json, read_json
from tests.support.runs import as_if

CATALOG = """
from types import SimpleNamespace as Entry
import onnxruntime_ep_webgpu as plugin

def fail():
    raise OSError("the download failed")

class EpCatalog:
    def find_all_providers(self):
        path = plugin.get_library_path()
        return [
            Entry(name="QNNExecutionProvider", ensure_ready=fail),
            Entry(name=plugin.get_ep_name(), ensure_ready=lambda: None, library_path=path),
        ]
"""
ON_WINDOWS_ML = """
import dataclasses, ortdiffusion
from ortdiffusion.runtime.engine.providers import PROVIDERS

picks = ("qnn", "webgpu", "directml")
PROVIDERS["windowsml"] = dataclasses.replace(PROVIDERS["windowsml"], candidates=picks)
pipe = ortdiffusion.Pipeline("demo", provider="windowsml")
print(pipe.provider, pipe._pool.provider.ort_name)
"""


@pytest.fixture
def fresh_import():
    selection.onnxruntime.cache_clear()
    yield
    selection.onnxruntime.cache_clear()


def test_a_provider_that_is_not_installed_is_an_error():
    if selection.is_installed(PROVIDERS["directml"]):
        pytest.skip("DirectML is installed")
    with pytest.raises(SetupError, match=r"\[directml\]"):
        Pipeline("demo", provider="directml")


@pytest.mark.filterwarnings("ignore:Specified provider")
def test_a_silent_fall_back_to_the_cpu_is_an_error_and_auto_says_so(monkeypatch, caplog):
    if selection.is_installed(PROVIDERS["directml"]):
        pytest.skip("DirectML is installed")
    monkeypatch.setattr(selection, "is_installed", lambda p: p.name in ("directml", "cpu"))
    with pytest.raises(SetupError, match="directml provider didn't start"):
        Pipeline("demo", provider="directml")
    with caplog.at_level(logging.INFO, "ortdiffusion"):
        assert Pipeline("demo").provider == "cpu"
    assert "didn't start" in caplog.text
    assert "Provider: cpu" in caplog.text


def test_no_wheel_names_the_extras(monkeypatch, fresh_import):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(SetupError, match=r"\[cpu\]"):
        Pipeline("demo")


@pytest.mark.parametrize(("given", "expected"), [({}, "1"), ({"ORT_DISABLE_TELEMETRY": "0"}, "0")])
def test_telemetry_is_off_unless_the_user_set_it(given, expected):
    environment = {k: v for k, v in os.environ.items() if k != "ORT_DISABLE_TELEMETRY"} | given
    script = (
        "import os, sys, ortdiffusion; assert 'onnxruntime' not in sys.modules;"
        "print(os.environ['ORT_DISABLE_TELEMETRY'])"
    )
    printed = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert printed.strip() == expected


@pytest.mark.parametrize("other", ["gpu", "windowsml", "migraphx", "not-known-yet"])
def test_two_wheels_are_refused(monkeypatch, fresh_import, tmp_path, other):
    (tmp_path / "onnxruntime").mkdir()
    (tmp_path / "onnxruntime" / "__init__.py").touch()
    packages = {"onnxruntime": "onnxruntime", f"onnxruntime_{other}": "onnxruntime"}
    for wheel, package in (packages | {"onnxruntime_qnn": "onnxruntime_qnn"}).items():
        (folder := tmp_path / f"{wheel.replace('-', '_')}-1.0.dist-info").mkdir()
        (folder / "RECORD").write_text(f"{package}/LICENSE,,\n{package}/__init__.py,,\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "onnxruntime", raising=False)
    with pytest.raises(SetupError, match=f"`pip uninstall onnxruntime onnxruntime-{other}`"):
        Pipeline("demo")


def test_the_one_wheel_is_found():
    assert len(selection.installed_wheels()) == 1


@pytest.mark.parametrize(
    ("given", "name"),
    [
        ("CPUExecutionProvider", "cpu"),
        ("CUDA", "cuda"),
        ("dml", "directml"),
        ("NvTensorRTRTXExecutionProvider", "tensorrt-rtx"),
        ("TensorrtExecutionProvider", "tensorrt"),
        ("OpenVINOExecutionProvider", "openvino"),
        ("openvino_npu", "openvino-npu"),
        ("MIGraphX", "migraphx"),
    ],
)
def test_a_provider_goes_by_our_name_or_its_own(given, name):
    assert selection.find_provider(given).name == name


@pytest.mark.parametrize("name", ["", "ExecutionProvider", "AzureExecutionProvider", None, 3])
def test_what_is_no_provider_is_refused(name):
    with pytest.raises(InputError, match="Unknown provider"):
        Pipeline("demo", provider=name)


def test_an_export_takes_the_same_names(small):
    from ortdiffusion.export import export_model

    with pytest.raises(InputError, match="Did you mean 'cuda'"):
        export_model("nobody/nothing", "out", provider="cdua")
    folder = export_model(small("sd15"), "out", provider="CPUExecutionProvider", only="vae_decoder")
    assert read_json(folder / "ortdiffusion.json")["validation"]["provider"] == "cpu"


def test_each_row_that_is_absent_says_how_to_get_it():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    for name in PROVIDERS.keys() - selection.installed_providers():
        row = PROVIDERS[name]
        assert row.how_to_get or row.extra in project["optional-dependencies"]
        with pytest.raises(SetupError, match=re.escape(row.how_to_get or f"[{row.extra}]")):
            Pipeline("demo", provider=name)


def test_a_plugin_without_a_row_draws_with_an_older_export(demo, webgpu, table):
    del table[webgpu]
    with Pipeline("demo", provider="WebGpuExecutionProvider") as pipe:
        result = pipe.generate("a dog", seed=1, steps=1, width=16, height=16)
        assert (pipe.provider, table[webgpu].variant) == (webgpu, "unfused")
    assert relative_error(result.latents, demo.generate(result.request).latents) < 1e-4


def test_a_built_in_provider_without_a_row_gets_one_for_floats(monkeypatch, table):
    monkeypatch.setattr(selection, "_REMOTE", None)  # the only other one in the plain wheel
    assert "azure" in selection.installed_providers()
    assert "azure" not in read_json(DEMO_FOLDER / "ortdiffusion.json")["providers"]
    assert Pipeline("demo", provider="AzureExecutionProvider").provider == "azure"
    assert not PROVIDERS["azure"].can_run("int4", "ort")


def test_a_plugin_goes_by_either_name_and_a_broken_one_is_explained(tmp_path, monkeypatch, table):
    (tmp_path / "onnxruntime_ep_broken.py").write_text("raise OSError('no libbroken.so')")
    for module, name in (("new_card", "Makers"), ("migraphx", "MIGraphX")):
        (tmp_path / f"onnxruntime_ep_{module}.py").write_text(
            f"get_ep_name = lambda: '{name}ExecutionProvider'\nget_library_path = lambda: 'no.so'"
        )
    monkeypatch.syspath_prepend(tmp_path)
    assert {"broken", "newcard", "migraphx"} <= set(selection.installed_providers())
    assert selection.find_provider("MakersExecutionProvider") == selection.find_provider("new-card")
    with pytest.raises(SetupError, match=r"broken provider didn't start: no libbroken\.so"):
        Pipeline("demo", provider="broken")
    for name in ("newcard", "migraphx"):
        with pytest.raises(SetupError, match=rf"{name} provider didn't start: .*no\.so"):
            Pipeline("demo", provider=name)


def test_a_plugin_takes_the_device_that_is_asked_for(webgpu, table):
    assert Pipeline("demo", provider=webgpu, provider_options={"device_id": 0}).provider == webgpu
    with pytest.raises(SetupError, match=r"no device_id 99\. Choose from: 0"):
        Pipeline("demo", provider=webgpu, provider_options={"device_id": 99})
    table[webgpu] = dataclasses.replace(table[webgpu], hardware="NPU")
    with pytest.raises(SetupError, match="found no NPU"):
        Pipeline("demo", provider=webgpu)


def test_windows_ml_runs_the_first_of_its_catalog_that_has_a_device(webgpu, tmp_path):
    """In a new process, where only a stand-in catalog registers WebGPU's real library."""
    (tmp_path / "windowsml.py").write_text(CATALOG)
    done = subprocess.run([sys.executable, "-c", ON_WINDOWS_ML], capture_output=True, text=True)
    assert done.stdout.split() == ["windowsml", "WebGpuExecutionProvider"], done.stderr
    assert "can't provide QNNExecutionProvider: the download failed" in done.stderr


def test_what_can_run_an_export_follows_from_its_parts(demo_copy, table, caplog):
    path = demo_copy / "ortdiffusion.json"
    assert as_if(table, "coreml") in read_json(path)["providers"]
    parts = read_json(path)["parts"]
    parts["text_encoder"]["precision"] = "int4"  # MatMulNBits, which Core ML and TensorRT lack
    edit_json(path, parts=parts)
    with pytest.raises(SetupError, match=r"runs on cpu, cuda, .*not on coreml"):
        Pipeline(demo_copy, provider="coreml")
    assert Pipeline(demo_copy, provider=as_if(table, "tensorrt")).provider == "tensorrt"
    assert "leaves the text_encoder's int4 matmuls" in caplog.text


def test_an_error_keeps_its_cause_and_not_its_place_in_onnx_runtime(monkeypatch):
    """That place can be longer than all that a message has room for."""
    monkeypatch.setattr(selection, "open_session", fail_in_cpp)
    with pytest.raises(SetupError, match=r"didn't start: libcard\.so is missing\. Check"):
        Pipeline("demo", provider="cpu")


def fail_in_cpp(*arguments):
    signature = f"onnxruntime::Status onnxruntime::Load({'const OrtValue&, ' * 30}int) const"
    raise RuntimeError(
        f"/onnxruntime_src/core/session/bridge.cc:1988 {signature} libcard.so is missing"
    )
