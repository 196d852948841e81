import shutil

import pytest

from ortdiffusion import Pipeline
from ortdiffusion.errors import ModelError
from ortdiffusion.runtime.library import DEMO_FOLDER, locate, newest_export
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
