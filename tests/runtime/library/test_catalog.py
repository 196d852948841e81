import shutil
from pathlib import Path

import pytest

from ortdiffusion import Pipeline, Request
from ortdiffusion.errors import InputError, ModelError
from ortdiffusion.runtime.library import BUNDLED, DEMO_FOLDER, locate, newest_export, with_folders
from tests.support.paths import DEMO_SOURCE, edit_json, read_json


def test_the_newest_whole_text_to_image_export_is_the_default(tmp_path, monkeypatch):
    monkeypatch.setenv("ORTDIFFUSION_MODELS", str(tmp_path))
    assert newest_export() is None
    manifest = read_json(DEMO_FOLDER / "ortdiffusion.json")
    changes = {
        "old": {},
        "new": {},
        "refiner": {"recipe": manifest["recipe"] | {"is_refiner": True}},
        "part": {"parts": {"unet": manifest["parts"]["unet"]}},
        "damaged": {"files": {"gone": {"size": 1, "sha256": ""}}},
        ".hidden": {},
    }
    for year, (name, change) in enumerate(changes.items(), start=2030):
        shutil.copytree(DEMO_FOLDER, tmp_path / name)
        edit_json(tmp_path / name / "ortdiffusion.json", created=str(year), **change)
    assert newest_export() == locate("new") == tmp_path / "new"


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("dmeo", "Did you mean 'demo'"),
        ("models/sd51", "No model"),
        ("x" * 5000, "No model"),
        (DEMO_SOURCE, "isn't an export"),
        ("nobody/nothing", "no folder or hub repository"),
    ],
    ids=lambda value: str(value)[-12:],
)
def test_unknown_models(name, message, hub):
    with pytest.raises(ModelError, match=message):
        locate(name)


def test_an_export_on_the_hub_runs_and_then_needs_no_network(hub, demo):
    hub.repositories = {"someone/demo": DEMO_FOLDER, "someone/torch": DEMO_SOURCE}
    expected = demo.generate("a dog", seed=1, steps=2)
    with pytest.raises(ModelError, match="ortdiffusion export someone/torch"):
        locate("someone/torch")
    assert not hub.downloads
    for hub.down in (False, True):
        with Pipeline("someone/demo", provider="cpu") as pipe:
            assert pipe.generate(expected.request).image == expected.image


def test_a_name_is_in_the_models_folder_first_and_a_path_never_is():
    for place in ("models/net", "net", "job/net", "job/other"):
        shutil.copytree(BUNDLED["demo-canny"], place)
    assert locate("net") == locate("net", start=Path("job")) == Path("models/net")
    assert locate("./net") == locate(Path("net")) == Path("net")
    assert locate("./net", start=Path("job")) == Path("job/net")
    assert locate("other", start=Path("job")) == Path("job/other")


def test_an_untrusted_name_matches_only_an_installed_add_on_of_its_kind(hub):
    hub.repositories["me/net"] = outside = shutil.copytree(BUNDLED["demo-canny"], Path("net"))
    found = with_folders(Request("", controlnet="demo-canny:0.5", upscaler="latent"))
    assert (found.controlnet, found.upscaler) == (((str(BUNDLED["demo-canny"]), 0.5),), "latent")
    names = ("net", "./net", str(outside.absolute()), "me/net", "demo", "latent")
    for field, name in [*(("controlnet", name) for name in names), ("upscaler", "demo-canny")]:
        with pytest.raises(InputError, match=f"no {field} named") as raised:
            with_folders(Request("", **{field: name}))
        assert raised.value.field == field
    assert not hub.downloads
