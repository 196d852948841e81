"""The precision that suits a CPU, and where that is said."""

import pytest

from ortdiffusion.runtime import kernels
from ortdiffusion.runtime.engine import machine
from ortdiffusion.runtime.kernels.modes import INSTRUCTION_SETS


@pytest.fixture(autouse=True)
def without_kernels(monkeypatch):
    monkeypatch.setattr(kernels, "available", lambda: kernels.Choice(None))


def test_int8_suits_every_cpu_that_runs_the_kernels(monkeypatch):
    monkeypatch.setattr(machine, "instruction_sets", lambda: ("AVX2",))
    monkeypatch.setattr(kernels, "available", lambda: kernels.Choice(INSTRUCTION_SETS["avx2"]))
    assert machine.suited_precision()[0] == "int8"


@pytest.mark.parametrize(
    ("sets", "precision", "names_openvino"),
    [
        (("AVX2", "AVX-512"), "fp32", False),
        (("AVX2", "VNNI"), "int8", False),
        (("AVX-512", "VNNI", "bf16"), "int8", True),
        (("NEON", "dot product"), "int8", False),
        ((), "fp32", False),
    ],
)
def test_int8_suits_cpus_that_have_its_instructions(monkeypatch, sets, precision, names_openvino):
    monkeypatch.setattr(machine, "instruction_sets", lambda: sets)
    suited, reason = machine.suited_precision()
    assert (suited, "openvino" in reason) == (precision, names_openvino)


def test_vnni_is_found_where_numpy_does_not_know_it(monkeypatch):
    monkeypatch.setattr(machine, "_cpuinfo", lambda key: "fpu avx_vnni")
    assert machine.instruction_sets.__wrapped__().count("VNNI") == 1


@pytest.mark.parametrize(("sets", "is_said"), [(("VNNI",), True), (("AVX2",), False)])
def test_an_export_says_when_another_precision_suits(cli, small, monkeypatch, sets, is_said):
    monkeypatch.setattr(machine, "instruction_sets", lambda: sets)
    flags = ("--only", "unet", "--provider", "cpu", "--validate", "none", "--no-slim")
    status, _, said = cli("export", small("sd15"), "-o", "out", *flags)
    assert (status, "--precision int8 suits this CPU" in said) == (0, is_said)
