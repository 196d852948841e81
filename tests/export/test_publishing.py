"""Validation, and what happens to the destination."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from ortdiffusion.errors import ExportError, InputError
from ortdiffusion.export import export_model, parts, ranges, validation
from ortdiffusion.export.networks.layers import Layers
from ortdiffusion.export.staging import Staging
from ortdiffusion.export.trials import trial_request
from ortdiffusion.manifest import Manifest
from tests.support.checkpoints import edit_tensors
from tests.support.limits import full_disk, linux_only
from tests.support.paths import edit_json, snapshot

QUICK = {"provider": "cpu", "slim": False}


def test_an_export_is_replaced_only_with_force_and_keeps_the_users_files(small, demo_copy):
    (demo_copy / "notes").mkdir()
    (demo_copy / "notes" / "mine.txt").write_text("mine")
    with pytest.raises(InputError, match="--force"):
        export_model(small("sd15"), demo_copy)
    export_model(small("sd15"), demo_copy, force=True, validate="none", **QUICK)
    manifest = Manifest.read(demo_copy)
    assert (manifest.source, manifest.validation) == ("sd15", None)
    assert (demo_copy / "notes" / "mine.txt").read_text() == "mine"
    assert not (demo_copy / "validation.png").exists()


@pytest.mark.parametrize("output", ["photos", "photos/dog.png", "photos/dog.png/inside"])
def test_what_is_not_an_export_is_never_replaced(small, output):
    Path("photos").mkdir()
    Path("photos/dog.png").write_text("woof")
    with pytest.raises(InputError, match=r"never replaced|Can't write"):
        export_model(small("sd15"), output, force=True)
    assert snapshot(Path()) == {Path("photos/dog.png"): b"woof"}


def test_a_wrong_graph_fails_and_the_old_export_survives(small, demo_copy, monkeypatch):
    before, activation = snapshot(demo_copy), Layers.activation
    monkeypatch.setattr(
        Layers, "activation", lambda self, name, x: activation(self, name.replace("quick_", ""), x)
    )
    with pytest.raises(ExportError, match="text_encoder differs from torch"):
        export_model(small("sd15"), demo_copy, force=True, keep_failed=True, **QUICK)
    assert snapshot(demo_copy) == before
    assert sorted(path.name for path in Path().iterdir()) == [".copy.failed", "copy"]
    assert Path(".copy.failed/validation.png").exists()


@pytest.mark.parametrize(
    ("owner", "stage"),
    [
        (ranges, "write_part"),
        (parts, "store_weights"),
        (parts, "write_graph"),
        (parts, "write_tokenizer"),
        (Manifest, "write"),
        (validation.np, "savez"),
        (validation, "run_without_torch"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@linux_only
def test_a_full_disk_at_each_stage_leaves_nothing_behind(
    small, demo_copy, monkeypatch, owner, stage
):
    before, usual = snapshot(Path()), getattr(owner, stage)

    def on_full_disk(*arguments, **keywords):
        with full_disk(after=500):
            return usual(*arguments, **keywords)

    monkeypatch.setattr(owner, stage, on_full_disk)
    precision = "fp16" if owner is ranges else "fp32"
    with pytest.raises(ExportError, match="free disk space"):
        export_model(small("sd15"), demo_copy, force=True, precision=precision, **QUICK)
    assert snapshot(Path()) == before


def test_what_a_kill_at_each_stage_leaves_is_put_right(small, demo_copy, monkeypatch, tmp_path):
    """A kill leaves the disk as it is at that moment, so each moment is copied and tried."""
    (home := Path("home")).mkdir()
    old, moments = snapshot(demo_copy := demo_copy.rename(home / "copy")), []

    def noted(usual):
        def call(*arguments, **keywords):
            moments.append(
                shutil.copytree(home, tmp_path / str(len(moments)), copy_function=os.link)
            )
            return usual(*arguments, **keywords)

        return call

    with monkeypatch.context() as patch:
        for owner, name in (
            (parts, "store_weights"),
            (Manifest, "write"),
            (validation, "run_without_torch"),
            (Path, "rename"),
            (Staging, "_settle_previous"),
        ):
            patch.setattr(owner, name, noted(getattr(owner, name)))
        new = snapshot(export_model(small("sd15"), demo_copy, force=True, **QUICK))
    assert len(moments) >= 10
    for moment in moments:
        with Staging(moment / "copy").claimed(may_replace=True, keep_failed=False):
            pass
        assert [path.name for path in moment.iterdir()] == ["copy"]
        assert snapshot(moment / "copy") == (new if moment == moments[-1] else old)


@linux_only
def test_odd_names_and_a_linked_destination(small, demo_copy, cli):
    source = shutil.copytree(small("sd15"), "Quelle é 模型")
    Path("Ziel ü").symlink_to(demo_copy)
    assert (
        cli("export", source, "-o", "Ziel ü", "--force", "--provider", "cpu", "--no-slim")[0] == 0
    )
    assert Path("Ziel ü").is_symlink() and Manifest.read(demo_copy).source == source


def test_a_killed_export_leaves_the_old_one_and_the_next_clears_up(small, demo_copy):
    before = snapshot(demo_copy)
    command = [sys.executable, "-m", "ortdiffusion", "export", small("sd15"), "-o", demo_copy]
    with subprocess.Popen([*command, "--force"], stderr=subprocess.PIPE, text=True) as child:
        assert any("Writing unet" in line for line in child.stderr)
        with pytest.raises(InputError, match="Another export"):
            export_model(small("sd15"), demo_copy, force=True)
        child.kill()
    assert snapshot(demo_copy) == before
    assert Path(".copy.partial").exists()
    export_model(small("sd15"), demo_copy, force=True, validate="none", **QUICK)
    assert list(Path().iterdir()) == [Path("copy")]


def test_an_export_stranded_between_the_two_renames_comes_back(small, demo_copy):
    before = snapshot(demo_copy)
    demo_copy.rename(".copy.previous")
    with pytest.raises(InputError, match="already holds an export"):
        export_model(small("sd15"), demo_copy)
    assert snapshot(demo_copy) == before


def test_a_flat_image_fails(small, tmp_path):
    source = shutil.copytree(small("sd15"), tmp_path / "flat")
    edit_tensors(source / "vae", lambda tensors: tensors["decoder.conv_out.weight"].zero_())
    with pytest.raises(ExportError, match="flat"):
        export_model(source, "out", **QUICK)
    assert not Path("out").exists()


def test_a_low_psnr_only_warns(small, monkeypatch, caplog):
    monkeypatch.setattr(validation, "psnr", lambda *images: 12.0)
    folder = export_model(small("sd15"), "out", **QUICK)
    assert Manifest.read(folder).validation.image.psnr == 12
    assert "12.0 dB" in caplog.text


def test_quick_cuts_a_large_model_down_and_full_does_not(small, tmp_path):
    source = shutil.copytree(small("sd15"), tmp_path / "large")
    edit_json(source / "unet" / "config.json", sample_size=40)
    edit_json(source / "model_notes.json", steps=6)
    manifest = Manifest.read(export_model(source, "out", validate="full", **QUICK))
    assert (manifest.validation.image.width, manifest.validation.image.steps) == (320, 6)
    quick = trial_request(manifest.recipe, None, quick=True)
    assert (quick["width"], quick["steps"]) == (256, 4)
