"""The hub's addresses, as people copy them from a browser."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from safetensors.torch import save_file

from ortdiffusion.errors import ModelError
from ortdiffusion.export import export_model
from ortdiffusion.export.job import default_destination
from ortdiffusion.export.sources.presets import PRESETS
from ortdiffusion.hub import HubPath, parse_hub_path
from ortdiffusion.manifest import Manifest
from tests.support.hub import COMMIT
from tests.support.reading import assert_reads, checked
from tests.support.single_files import in_one_file, tensors_in

SITE = "https://huggingface.co"  # only read: every request goes to the stand-in
QUICK = {"provider": "cpu", "slim": False}


@pytest.mark.parametrize(
    ("given", "revision", "path", "name"),
    [
        ("me/mix", None, "", "mix"),
        (f"{SITE}/me/mix", None, "", "mix"),
        ("huggingface.co/me/mix/", None, "", "mix"),
        ("https://hf.co/me/mix?library=diffusers#usage", None, "", "mix"),
        (f"{SITE}/me/mix/tree/fp16", "fp16", "", "mix"),
        (f"{SITE}/me/mix/tree/refs%2Fpr%2F3/v2", "refs/pr/3", "v2", "v2"),
        (f"{SITE}/me/mix/blob/main/model_index.json", "main", "", "mix"),
        (f"{SITE}/me/mix/blob/main/a/My%20v1.5.ckpt", "main", "a/My v1.5.ckpt", "My v1.5"),
        (f"{SITE}/me/mix/resolve/main/b.safetensors?download=true", "main", "b.safetensors", "b"),
        ("me/mix/split_files/b-Q4_K.gguf", None, "split_files/b-Q4_K.gguf", "b-Q4_K"),
        ("hf://me/mix/b.safetensors", None, "b.safetensors", "b"),
    ],
)
def test_each_form_of_address(given, revision, path, name):
    assert parse_hub_path(given) == HubPath("me/mix", revision, path)
    assert default_destination(given) == Path("models", name)


def test_mistyped_paths_and_other_sites_are_not_looked_up():
    Path("here").mkdir()
    for path in ("here/sd/a.safetensors", "models/sd/a.ckpt", "a/b.safetensors", "a/b/c"):
        with pytest.raises(ModelError, match="is no preset, file, folder or hub id"):
            export_model(path)
    with pytest.raises(ModelError, match="Download the file, and give its path"):
        parse_hub_path("https://models.example/1234/mix")
    with pytest.raises(ModelError, match="isn't the page of a model"):
        parse_hub_path(f"{SITE}/spaces/me/mix")


def test_a_repository_and_a_folder_inside_one(hub, small):
    hub.repositories["me/mix"] = small("sd15")
    expected = tensors_in(small("sd15") / "unet")
    for address in (f"{SITE}/me/mix", f"{hub.url}/me/mix/tree/{COMMIT}"):
        assert_reads(checked(address, "unet"), expected)
    for offline in (False, True):
        address, options = f"{SITE}/me/mix/tree/main/vae", {"offline": offline, "force": True}
        manifest = Manifest.read(export_model(address, only="vae_encoder", **options, **QUICK))
        assert (manifest.source, manifest.revision) == ("me/mix", COMMIT)
    with pytest.raises(ModelError, match="no such revision"):
        export_model(f"{SITE}/me/mix/tree/v9")
    with pytest.raises(ModelError, match="Leave out `revision`") as refusal:
        export_model(f"{SITE}/me/mix/tree/v9", revision=COMMIT)
    assert refusal.value.field == "revision"


def test_one_file_of_a_repository(hub, small, cli):
    source, folder = small("deep-sd"), Path("repository").absolute()
    (folder / "v2").mkdir(parents=True)
    save_file(in_one_file("sd1", source), folder / "v2/mix.safetensors")
    shutil.copy(next((source / "unet").glob("*.safetensors")), folder / "z-unet.safetensors")
    hub.repositories = {"me/mix": folder, PRESETS["sd15"].repository: source}
    for wrong in ("me/mix", "me/mix/mix.safetensors"):
        with pytest.raises(ModelError, match=r"such as .*me/mix/v2/mix\.safetensors"):
            export_model(wrong)
    name = "me/mix/v2/mix.safetensors"
    with pytest.raises(ModelError, match="isn't in the download cache"):
        export_model(name, offline=True)

    manifest = Manifest.read(export_model(name, only="vae_encoder", **QUICK))
    assert (manifest.source, manifest.revision) == (name, COMMIT)
    assert [n for _, n, _ in hub.downloads if n.endswith("tensors")] == ["v2/mix.safetensors"]
    assert_reads(checked(name, "unet", offline=True), tensors_in(source / "unet"))
    vae = f"{SITE}/me/mix/blob/main/v2/mix.safetensors"
    assert_reads(checked(source, "vae_decoder", vae=vae), tensors_in(source / "vae"))
    tuned = f"{SITE}/me/mix/resolve/main/z-unet.safetensors?download=true"
    flags = ("--checkpoint", tuned, "--only", "unet", "--no-slim", "--validate", "none")
    assert cli("export", source, "-o", "out", *flags)[0] == 0
    assert Manifest.read(Path("out")).parts["unet"].source == "deep-sd + z-unet.safetensors"


@pytest.mark.parametrize("name", ["me/absent", "me/absent/a.safetensors"])
def test_the_hub_is_asked_from_a_process_that_has_imported_nothing_of_it(hub, name):
    """Its client loads its modules lazily, and these tests' own imports would hide that."""
    command = [sys.executable, "-m", "ortdiffusion", "export", name, "--provider", "cpu"]
    said = subprocess.run(command, capture_output=True, text=True).stderr
    assert "There is no folder or hub repository me/absent" in said
