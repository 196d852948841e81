import logging
import os
import subprocess
import sys

import pytest

from ortdiffusion import Pipeline
from ortdiffusion.errors import SetupError
from ortdiffusion.runtime import memory, providers


@pytest.fixture
def fresh_import():
    providers.onnxruntime.cache_clear()
    yield
    providers.onnxruntime.cache_clear()


def test_a_provider_that_is_not_installed_is_an_error():
    if providers.is_installed(providers.PROVIDERS["directml"]):
        pytest.skip("DirectML is installed")
    with pytest.raises(SetupError, match=r"\[directml\]"):
        Pipeline("demo", provider="directml")


@pytest.mark.filterwarnings("ignore:Specified provider")
def test_a_silent_fall_back_to_the_cpu_is_an_error_and_auto_says_so(monkeypatch, caplog):
    if providers.is_installed(providers.PROVIDERS["directml"]):
        pytest.skip("DirectML is installed")
    monkeypatch.setattr(providers, "is_installed", lambda p: p.name in ("directml", "cpu"))
    with pytest.raises(SetupError, match="directml provider didn't start"):
        Pipeline("demo", provider="directml")
    with caplog.at_level(logging.INFO, "ortdiffusion"):
        assert Pipeline("demo").provider == "cpu"
    assert "didn't start" in caplog.text
    assert "Provider: cpu" in caplog.text


def test_two_wheels_are_refused(monkeypatch, fresh_import):
    monkeypatch.setattr(providers, "installed_wheels", lambda: ["onnxruntime", "onnxruntime-gpu"])
    with pytest.raises(SetupError, match="pip uninstall onnxruntime onnxruntime-gpu"):
        Pipeline("demo")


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


def test_free_memory_is_known():
    assert 10**7 < memory.free_host_memory() < 10**14


@pytest.mark.skipif(sys.platform != "linux", reason="cgroups, and a shell script as nvidia-smi")
def test_free_memory_follows_the_container_and_the_card(tmp_path, monkeypatch):
    (tmp_path / "memory.max").write_text("3000\n")
    (tmp_path / "memory.stat").write_text("anon 1000\nfile 500\n")
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 7500\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setattr(memory, "_CGROUP", tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert memory.free_memory(providers.PROVIDERS["cpu"]) == 2000
    assert memory.free_memory(providers.PROVIDERS["cuda"]) == 7500 * 2**20
