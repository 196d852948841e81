"""The faulty providers here are plugins that put a fault around the CPU's kernels."""

import os
import re
import sys

import pytest

from ortdiffusion import doctor
from ortdiffusion.onnxgraph.layouts import to_packed
from ortdiffusion.runtime import kernels
from ortdiffusion.runtime.engine import selection
from tests.support.kernels import require_kernels

pytestmark = pytest.mark.slow

PLUGIN = """
import os, time, onnxruntime

get_ep_name = lambda: "CPUExecutionProvider"
usual = onnxruntime.InferenceSession.run

def run(session, names, feeds, options=None):
    outputs = usual(session, names, feeds, options)
    # Only the last two checks draw at this size.
    if "latent_sample" in feeds and feeds["latent_sample"].shape[-1] == 9:
        {fault}
    return outputs

onnxruntime.InferenceSession.run = run
"""


@pytest.fixture
def install(tmp_path, monkeypatch):
    (folder := tmp_path / "Jane Doe").mkdir()
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(folder), *filter(None, sys.path)]))
    monkeypatch.chdir(folder)
    return lambda name, code: (folder / f"onnxruntime_ep_{name}.py").write_text(code)


def rows_of(printed):
    """Each provider's rows by their labels, with its verdict under its own name."""
    sections = re.findall(r"^Provider (\S+ .*\n(?:  .*\n)*)", printed, re.MULTILINE)
    rows = ([re.split(r"  +", row.strip(), maxsplit=1) for row in s.splitlines()] for s in sections)
    return {each[0][0]: dict(each) for each in rows}


def test_doctor_generates_and_a_provider_that_does_not_start_is_no_fault(cli, install, monkeypatch):
    install("absent", "raise OSError(f'{__file__} finds no card')")
    usual = selection.installed_providers
    monkeypatch.setattr(
        selection, "installed_providers", lambda: [n for n in usual() if n in ("cpu", "absent")]
    )
    status, out, _ = cli("doctor")
    cpu, absent = rows_of(out).values()
    assert status == 0 and "generated on cpu" in out
    assert cpu["cpu"] == "works" and "against the stored image" in cpu["image"]
    assert absent["absent"] == "doesn't start"
    assert ".../onnxruntime_ep_absent.py finds no card" in absent["cause"]
    assert f"onnxruntime {selection.onnxruntime().__version__}" in out
    assert "Jane" not in out and sys.prefix not in out


def test_the_kernels_are_checked_against_plain_operators(monkeypatch):
    instructions, findings = require_kernels(), doctor.Findings()
    doctor._check_kernels(findings)
    assert findings.details[0][1].startswith(f"ok with {instructions.name}: int8 off by ")
    assert not findings.faults

    from ortdiffusion.runtime.kernels import check

    monkeypatch.setattr(check, "to_packed", lambda weight: to_packed(weight[:, ::-1]))
    doctor._check_kernels(findings)
    assert findings.faults == ["has wrong kernels"] and "--no-kernels" in findings.details[1][1]
    monkeypatch.setattr(kernels, "loaded", lambda _: kernels.Choice(None, "Numba isn't installed."))
    doctor._check_kernels(findings)
    assert findings.details[2][1].endswith("the plain graph. Numba isn't installed.")


def test_each_fault_is_named_and_the_next_provider_is_still_checked(cli, install):
    faults = {
        "crashing": "os.abort()",
        "failing": "raise RuntimeError('no such kernel')",
        "mirroring": "outputs = [outputs[0][..., ::-1]]",
    }
    for name, fault in faults.items():
        install(name, PLUGIN.format(fault=fault))
    status, out, _ = cli("doctor", *(f"--provider={name}" for name in faults))
    _, crashing, failing, mirroring = rows_of(out).values()
    assert status == 1
    assert re.fullmatch(r"crashes \(.+\) at: --fast", crashing["crashing"])
    assert failing["failing"] == "fails" and "no such kernel" in failing["img2img"]
    assert mirroring["mirroring"] == "wrong" and mirroring["--fast"].startswith("wrong")
    for rows in (crashing, failing, mirroring):
        assert rows["image"].startswith("ok") and rows["second image"].startswith("ok")


def test_a_provider_that_hangs_is_stopped(install, tmp_path):
    install("hanging", "import ctypes; ctypes.pythonapi.sleep(600)")  # keeps the GIL
    verdict = doctor.judge("hanging", tmp_path, seconds=1)
    assert verdict.summary == "hangs (stopped after 1 s) at: starting"


def test_a_provider_that_is_asked_for_must_start_and_must_exist(cli):
    status, out, _ = cli("doctor", "--provider", "ROCMExecutionProvider")
    assert status == 1 and "isn't installed" in rows_of(out)["rocm"]["cause"]
    status, _, said = cli("doctor", "--provider", "cdua")
    assert status == 2 and "Did you mean 'cuda'" in said


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Can't run /srv/acme/unet/model.onnx: no", "Can't run .../model.onnx: no"),
        (r'Error loading "C:\Users\Jane Doe\venv\cuda.dll"', 'Error loading ".../cuda.dll"'),
        (r"in \\acme\share\a.dll and D:/a/b/c.cc:12", "in .../a.dll and .../c.cc:12"),
        ("see https://onnxruntime.ai/docs/install, and/or read on", None),
    ],
)
def test_the_report_names_no_folders(text, expected):
    assert doctor.anonymised(text) == (expected or text)
