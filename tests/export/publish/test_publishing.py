"""Validation, and what happens to the destination."""

import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

from ortdiffusion import Pipeline, pack_model
from ortdiffusion.errors import ExportError, InputError
from ortdiffusion.export import export_model, publish, replace_graph, validate
from ortdiffusion.export.layers import Layers
from ortdiffusion.export.measure import fp16_peaks
from ortdiffusion.export.publish import Staging, parts
from ortdiffusion.export.reference.examples import example_request
from ortdiffusion.manifest import FORMAT_VERSION, Manifest
from ortdiffusion.runtime.library import DEMO_FOLDER
from tests.support.checkpoints import edit_tensors
from tests.support.paths import DEMO_SOURCE, FIXTURES, edit_json, snapshot
from tests.support.processes import full_disk, linux_only

QUICK = {"provider": "cpu", "slim": False}


def test_an_export_is_replaced_only_with_force_and_keeps_the_users_files(small, demo_copy):
    (demo_copy / "notes").mkdir()
    (demo_copy / "notes" / "mine.txt").write_text("mine")
    with pytest.raises(InputError, match="`force=True`"):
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
        (fp16_peaks, "write_scratch_parts"),
        (parts, "store_weights"),
        (parts, "write_graph"),
        (parts, "write_tokenizer"),
        (Manifest, "write"),
        (validate.np, "savez"),
        (validate, "run_without_torch"),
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
    precision = "fp16" if owner is fp16_peaks else "fp32"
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
            (validate, "run_without_torch"),
            (Path, "rename"),
            (Staging, "_remove_previous"),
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


@pytest.fixture
def in_use(monkeypatch):
    """The names of folders that can't be renamed, as on Windows, and how often each refuses."""
    refusals, usual = {}, Path.rename

    def rename(path, target):
        if refusals.get(path.name):
            refusals[path.name] -= 1
            raise PermissionError(13, "Access is denied", str(path))
        return usual(path, target)

    monkeypatch.setattr(Path, "rename", rename)
    monkeypatch.setattr(publish, "_PAUSES", (0, 0, 0))
    return refusals


def publish_copy_of_demo(destination, meanwhile=lambda: None, keep_failed=False):
    with (place := Staging(destination)).claimed(may_replace=True, keep_failed=keep_failed):
        shutil.copytree(DEMO_FOLDER, place.folder, dirs_exist_ok=True)
        edit_json(place.folder / "ortdiffusion.json", source="new")
        meanwhile()
        place.publish()


@pytest.mark.parametrize("keep_failed", [False, True])
@pytest.mark.parametrize(
    ("names", "old_place"),
    [(["copy"], "copy"), (["export"], "copy"), (["export", ".copy.previous"], ".copy.previous")],
)
def test_a_failed_rename_loses_neither_export(demo_copy, in_use, names, old_place, keep_failed):
    old, new = snapshot(demo_copy), Path(".copy.partial/export").resolve()
    in_use.update(dict.fromkeys(names, 99))
    with pytest.raises(ExportError, match=r"finished.*Access is denied.*then move it") as caught:
        publish_copy_of_demo(demo_copy, keep_failed=keep_failed)
    assert f"The new one is in {new}," in str(caught.value)
    assert str(Path(old_place).resolve()) in str(caught.value)
    in_use.clear()
    with pytest.raises(InputError, match="An earlier export is finished"):
        publish_copy_of_demo(demo_copy, keep_failed=keep_failed)
    assert snapshot(Path(old_place)) == old
    Manifest.read(new).check_files(new, hashes=True)

    shutil.rmtree(demo_copy, ignore_errors=True)  # as the message says
    new.rename(demo_copy)
    assert Manifest.read(demo_copy).source == "new"
    publish_copy_of_demo(demo_copy)
    assert list(Path().iterdir()) == [Path("copy")]


def test_a_first_export_that_cannot_be_moved_draws_where_it_is(small, in_use, cli):
    in_use["export"] = 99
    status, _, said = cli("export", small("sd15"), "-o", "out", "--provider", "cpu", "--no-slim")
    folder = Path(".out.partial/export").resolve()
    assert status == 1 and f"is in {folder}," in said and "old" not in said.split()
    assert list(folder.parent.glob("scratch")) == []
    assert cli("generate", "a dog", "-m", folder, "--steps", 1, "--provider", "cpu")[0] == 0


def test_a_folder_that_is_in_use_for_a_moment_is_moved(demo_copy, in_use):
    in_use.update(copy=2, export=2)
    publish_copy_of_demo(demo_copy)
    assert list(Path().iterdir()) == [Path("copy")] and Manifest.read(demo_copy).source == "new"


def test_a_finished_export_survives_a_place_that_was_taken_meanwhile():
    with pytest.raises(ExportError, match=r"finished.*isn't an export.*another folder"):
        publish_copy_of_demo(Path("out"), meanwhile=lambda: Path("out").write_text("mine"))
    assert Manifest.read(Path(".out.partial/export")).source == "new"
    assert Path("out").read_text() == "mine"


def test_a_stranded_export_that_cannot_come_back_is_kept(demo_copy, in_use):
    before = snapshot(demo_copy)
    demo_copy.rename(".copy.previous")
    in_use[".copy.previous"] = 99
    with pytest.raises(ExportError, match=r"The old export is in .*\.copy\.previous"):
        publish_copy_of_demo(demo_copy)
    assert snapshot(Path(".copy.previous")) == before


def test_a_failed_export_that_cannot_be_moved_is_kept_with_its_own_error(in_use, caplog):
    in_use["export"] = 99
    with pytest.raises(ZeroDivisionError):
        publish_copy_of_demo(Path("out"), meanwhile=lambda: 1 / 0, keep_failed=True)
    assert f"kept in {Path('.out.partial/export').resolve()}" in caplog.text
    assert Manifest.read(Path(".out.partial/export")).source == "new"


def test_a_flat_image_fails(small, tmp_path):
    source = shutil.copytree(small("sd15"), tmp_path / "flat")
    edit_tensors(source / "vae", lambda tensors: tensors["decoder.conv_out.weight"].zero_())
    with pytest.raises(ExportError, match="flat"):
        export_model(source, "out", **QUICK)
    assert not Path("out").exists()


def test_a_low_psnr_only_warns(small, monkeypatch, caplog):
    monkeypatch.setattr(validate, "psnr", lambda *images: 12.0)
    folder = export_model(small("sd15"), "out", **QUICK)
    assert Manifest.read(folder).validation.image.psnr == 12
    assert "12.0 dB" in caplog.text


def test_quick_cuts_a_large_model_down_and_full_does_not(small, tmp_path):
    source = shutil.copytree(small("sd15"), tmp_path / "large")
    edit_json(source / "unet" / "config.json", sample_size=40)
    edit_json(source / "model_notes.json", steps=6)
    manifest = Manifest.read(export_model(source, "out", validate="full", **QUICK))
    assert (manifest.validation.image.width, manifest.validation.image.steps) == (320, 6)
    quick = example_request(manifest.recipe, None, quick=True)
    assert (quick["width"], quick["steps"]) == (256, 4)


def test_only_replaces_a_network_with_force_and_adds_one_without(cli, demo_copy):
    flags = ("--only", "vae_encoder", "--validate", "none", "--provider", "cpu", "--no-slim")
    before = Manifest.read(demo_copy)
    status, _, said = cli("export", "no/download", "-o", demo_copy, *flags)
    assert status == 2 and "already has its vae_encoder. Replace it with --force" in said
    assert Manifest.read(demo_copy) == before
    assert cli("export", DEMO_SOURCE, "-o", demo_copy, *flags, "--force")[0] == 0
    after = Manifest.read(demo_copy)
    assert after.parts.keys() == before.parts.keys() and after.files != before.files

    pack = pack_model(demo_copy, "pack", provider="cpu", text_only=True)
    assert cli("export", DEMO_SOURCE, "-o", pack, *flags)[0] == 0
    assert Manifest.read(pack).parts.keys() == before.parts.keys()


def test_only_adds_nothing_to_an_add_on():
    folder = shutil.copytree(DEMO_FOLDER.with_name("demo-canny"), "canny")
    with pytest.raises(InputError, match="that is an add-on"):
        export_model(DEMO_SOURCE, folder, only="unet", validate="none", provider="cpu")


@pytest.mark.parametrize("change", ["only", "replace", "pack"])
def test_a_format_1_export_can_be_changed_and_generates_the_same(change):
    with tarfile.open(FIXTURES / "format-1.tar.xz") as archive:
        archive.extractall(filter="data")
    folder = Path("models/format-1")
    before = Manifest.read(folder)
    expected = Pipeline(folder, provider="cpu").generate("a dog", seed=1, steps=2)
    if change == "only":
        export_model(DEMO_SOURCE, folder, only="vae_encoder", force=True, validate="none", **QUICK)
    elif change == "replace":
        graph = shutil.copytree(folder / "text_encoder", Path("own")) / "model.onnx"
        replace_graph(folder, "text_encoder", graph, provider="cpu")
    else:
        folder = pack_model(folder, "pack", provider="cpu")
    after = Manifest.read(folder)
    after.check_files(folder, hashes=True)
    assert (after.format_version, after.recipe) == (FORMAT_VERSION, before.recipe)
    assert change == "pack" or after.parts["unet"] == before.parts["unet"]
    assert Pipeline(folder, provider="cpu").generate(expected.request).image == expected.image
