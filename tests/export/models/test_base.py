"""`--base`, and the export's other options and checks, on an add-on."""

import functools
import logging
import shutil
from pathlib import Path

import numpy as np
import pytest

from ortdiffusion.errors import ExportError, InputError, ModelError
from ortdiffusion.export import export_model, plan
from ortdiffusion.manifest import Manifest
from ortdiffusion.options import MODES
from ortdiffusion.runtime.library import DEMO_FOLDER
from tests.support import controlnets, ip_adapters, upscalers, z_controlnets
from tests.support.graphs import session
from tests.support.paths import DEMO_SOURCE, edit_json, read_json

QUICK = {"slim": False, "validate": "none"}
export = functools.partial(export_model, output="out", provider="cpu", **QUICK)


@pytest.fixture
def source(small):
    return small(controlnets.write)


@pytest.fixture
def local(small, exported):
    """local(name, year): a copy of the small SD 1.5's export, among the user's models."""

    def copy(name, year, folder=None):
        folder = shutil.copytree(folder or exported(small("sd15"), **QUICK), Path("models", name))
        edit_json(folder / "ortdiffusion.json", created=f"{year}-01-01")
        return folder

    return copy


def test_the_newest_export_that_fits_is_the_base(source, local, caplog):
    caplog.set_level(logging.INFO)
    local("old", 2020), local("new", 2021), local("other", 2022, DEMO_FOLDER)
    (local("damaged", 2023) / "unet" / "model.onnx.data").unlink()
    export(source, precision="fp16")
    assert "Generating with new," in caplog.text
    assert "Passing over other" in caplog.text and "Passing over damaged" in caplog.text
    assert "made-up" not in caplog.text


@pytest.mark.parametrize("options", [{"precision": "int8"}, {"save_calibration": "inputs"}])
def test_what_needs_real_steps_is_refused_without_a_base(source, options):
    with pytest.raises(InputError, match=r"needs real steps.*Export the sd model.*`base`"):
        export(source, **options)
    assert not list(Path().iterdir())


def test_a_base_that_cannot_draw_with_it_is_refused(source, small, exported, cli):
    for base, message in (
        ("demo", "reads prompts of 32 channels, not 64"),
        (exported(small("sdxl"), **QUICK), "of the sdxl family. Name a model of the sd family"),
        (exported(source), "Its kind is controlnet"),
    ):
        status, _, said = cli("export", source, "--precision", "int8", "--base", base)
        assert status and message in " ".join(said.split())
    with pytest.raises(ModelError, match="No model 'absent'"):
        export(source, precision="int8", base="absent")
    with pytest.raises(InputError, match="With `offline=True`"):
        export(source, precision="int8", base="owner/export", offline=True)


def test_it_is_refused_where_it_has_no_effect(source):
    for model in (DEMO_SOURCE, source):
        with pytest.raises(InputError, match="`base` has no effect"):
            export(model, base="demo")


@pytest.mark.parametrize(
    ("write", "file"),
    [(upscalers.write, ""), (ip_adapters.write, "sd15.bin"), (z_controlnets.writer("2.1"), "")],
)
def test_other_add_ons_save_their_parameters_but_no_inputs(small, write, file):
    source = small(write) / file
    with pytest.raises(InputError, match="`base` has no effect"):
        export(source, precision="fp16", base="demo")
    with pytest.raises(InputError, match=r"`save_calibration` .* Leave it out"):
        export(source, save_calibration="inputs")
    parts = Manifest.read(export(source, precision="fp32", save_parameters="weights.npz")).parts
    saved = np.load("weights.npz")
    for name, part in parts.items():
        size = sum(saved[key].nbytes for key in saved if key.startswith(f"{name}/"))
        assert size == pytest.approx(part.weight_bytes["fp32"], rel=0.02)


def test_the_bases_memory_counts(source, local, monkeypatch, caplog):
    path = local("huge", 2020) / "ortdiffusion.json"
    parts = read_json(path)["parts"]
    parts["unet"]["weight_bytes"]["fp32"] = 9 * 10**9
    edit_json(path, parts=parts)
    monkeypatch.setenv("ORTDIFFUSION_MEMORY_GB", "8")
    with pytest.raises(ExportError, match=r"9\.0 GB of memory to generate with huge"):
        export(source, precision="int8")
    assert Manifest.read(export(source, precision="fp16")).precision == "fp16"
    assert "made-up inputs" in caplog.text


def test_the_recorded_inputs_count_as_disk(source, local, exported, monkeypatch):
    local("base", 2020)
    weights = sum(p.weight_bytes["fp32"] for p in Manifest.read(exported(source)).parts.values())
    usage = shutil.disk_usage(".")._replace(free=weights + 1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    with pytest.raises(ExportError, match="of disk"):
        export(source, precision="int8")
    assert export(source).is_dir()


def test_int8_is_advised_where_it_is_faster(source, monkeypatch, caplog):
    caplog.set_level(logging.INFO)
    monkeypatch.setattr(plan, "suited_precision", lambda: ("int8", "It has VNNI."))
    export(source)
    assert '`precision="int8"` suits this CPU' in caplog.text


def test_a_unions_saved_inputs_have_every_mode_and_fit_its_graphs(small, exported):
    source, base = small(controlnets.write_union), exported(small("sdxl"), **QUICK)
    Path("prompts.txt").write_text("a dog\n" * 6)
    files = {"save_calibration": "inputs", "calibration_prompts": "prompts.txt"}
    folder = export(source, base=base, save_parameters="weights.npz", **files)
    hints = [dict(np.load(path)) for path in sorted(Path("inputs/hint_encoder").iterdir())]
    assert [each["control_type"].argmax() for each in hints] == list(range(6))
    pose, depth, normal = (hints[MODES.index(n)]["image"][0] for n in ("pose", "depth", "normal"))
    assert set(pose.flat) == {0, 1} and pose.mean() < 0.1
    assert len(set(depth.flat)) > 50 and not np.ptp(depth, 0).any() and np.ptp(normal, 0).any()
    assert len(list(Path("inputs/controlnet").iterdir())) == 6 * 4
    call = dict(np.load("inputs/controlnet/00005.npz"))
    assert len(session(folder / "controlnet" / "model.onnx").run(None, call)[0]) == len(
        call["hint"]
    )

    saved, stock = np.load("weights.npz"), controlnets.load(source).state_dict()
    assert sorted(name.partition("/")[2] for name in saved) == sorted(stock)
    assert (saved["hint_encoder/task_embedding"] == stock["task_embedding"].numpy()).all()
