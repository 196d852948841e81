"""An export keeps its sources' licences and model cards, and says which are non-commercial."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

from ortdiffusion import Pipeline, model_info
from ortdiffusion.errors import DownloadError, ModelError
from ortdiffusion.export import export_model
from ortdiffusion.export.sources.presets import KLEIN_9B_LICENCE, PRESETS, QWEN_IMAGE_LICENCE
from ortdiffusion.export.sources.terms import read_terms
from ortdiffusion.manifest import Licence, Manifest, is_licence_file
from tests.support import flux, flux2, qwen_image
from tests.support.hub import COMMIT
from tests.support.paths import edit_json, snapshot
from tests.support.reading import contents_of
from tests.support.single_files import in_one_file

QUICK = {"provider": "cpu", "slim": False, "validate": "none"}
TURBO = "license: other\nlicense_name: sai-nc-community\nlicense_link: LICENSE.md"


def with_terms(folder, front_matter, original=None):
    folder = Path(shutil.copytree(original, folder) if original else folder).absolute()
    folder.mkdir(exist_ok=True)
    (folder / "README.md").write_text(f"---\n{front_matter}\n---\n# {folder.name}\n")
    (folder / "LICENSE.md").write_text(f"The terms of {folder.name}")
    return folder


def kept_terms(export):
    """Return the licences' texts, having checked that the manifest lists just what is there."""
    manifest = Manifest.read(export)
    manifest.check_files(export, hashes=True)
    listed = {export / name for name in manifest.files if is_licence_file(name)}
    assert listed == {path for path in export.glob("licences/**/*") if path.is_file()}
    return sorted(path.read_text().split()[-1] for path in listed if path.name == "LICENSE.md")


def names(export):
    return {source: licence.name for source, licence in Manifest.read(export).licences.items()}


@pytest.mark.parametrize(
    ("stated", "name", "is_limited"),
    [
        ("license: creativeml-openrail-m", "creativeml-openrail-m", False),
        ("license: ncsa", "ncsa", False),
        ("license: cc-by-nc-sa-4.0", "cc-by-nc-sa-4.0", True),
        ("license: [mit, cc-by-nc-4.0]", "mit, cc-by-nc-4.0", True),
        (TURBO, "sai-nc-community", True),
        ("license_name: flux-1-dev-non-commercial-license", None, True),
        ("license: other\nlicense_name: qwen-research", "qwen-research", True),
        ("license: other\nlicense_name: stabilityai-ai-community", None, False),
        ("license: {a: 1}\nlicense_link: ../../secret", "other", False),
        ("license: mit\nlicense_link: javascript:alert(1)", "mit", False),
        ("license: [", "other", False),
    ],
)
def test_what_a_card_states(stated, name, is_limited):
    licence = read_terms(with_terms("model", stated)).licence
    assert licence == Licence(name or stated.split()[-1], "LICENSE.md", is_limited)


def test_without_a_card_or_with_one_saved_on_windows(tmp_path):
    for name in ("licensed-mix.safetensors", "license.png", "notes.md", "unet/README.md"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("")
    assert read_terms(tmp_path) is None
    (tmp_path / "Readme.md").write_text("No front matter")
    assert read_terms(tmp_path).licence == Licence("unknown")
    (tmp_path / "unet/NOTICE").write_text("")
    for text, is_limited in (("X NON-COMMERCIAL LICENSE", True), ("A\nB\nnoncommercially", False)):
        (tmp_path / "LICENSE.TXT").write_text(text)
        assert read_terms(tmp_path).licence == Licence("other", "LICENSE.TXT", is_limited)
    (tmp_path / "Readme.md").write_bytes(b"\xef\xbb\xbf---\r\nlicense: mit\r\n---\r\n")
    terms = read_terms(tmp_path)
    assert terms.licence.name == "mit"
    assert list(terms.files) == ["LICENSE.TXT", "Readme.md", "unet/NOTICE"]


def test_a_local_file_has_only_what_its_header_states(tmp_path):
    path, tensors = with_terms(tmp_path, "license: mit") / "a.safetensors", {"a": np.ones(1)}
    save_file(tensors, path)
    assert read_terms(path) is None
    save_file(tensors, path, {"modelspec.license": "Some Research License"})
    assert read_terms(path).licence == Licence("Some Research License", None, True)


def test_a_folders_terms_are_kept_and_change_nothing_else(small, exported):
    source = with_terms("base", "license: mit", small("sd15"))
    export = export_model(source, "out", **QUICK)
    licence = Manifest.read(export).licences["base"]
    assert (export / licence.link).read_text() == "The terms of base"
    assert snapshot((export / licence.link).parent) == {
        Path(name): (source / name).read_bytes() for name in ("README.md", "LICENSE.md")
    }
    assert kept_terms(export) == ["base"]
    plain = exported(small("sd15"), slim=False, validate="none")
    assert model_info(export).fingerprint == model_info(plain).fingerprint
    assert not Manifest.read(plain).licences and not (plain / "licences").exists()
    (export / licence.link).write_text("With other line ends\r\n")
    Pipeline(export, provider="cpu").close()
    with pytest.raises(ModelError, match=r"LICENSE\.md has"):
        kept_terms(export)


def test_only_keeps_the_other_sources_and_the_users_files(small):
    base = with_terms("base", "license: mit", small("sd15"))
    export = export_model(base, "out", **QUICK)
    first = with_terms("first", "license: cc-by-nc-4.0", base / "vae")
    export_model(base, export, only="vae_decoder", force=True, vae=first, **QUICK)
    assert names(export) == {"base": "mit", "first": "cc-by-nc-4.0"}
    assert kept_terms(export) == ["base", "first"]
    namesake = with_terms("other/base", "license: apache-2.0", base / "vae")
    export_model(namesake, export, only="vae_decoder", force=True, **QUICK)
    assert names(export) == {"base": "mit", "base (2)": "apache-2.0"}
    assert kept_terms(export) == ["base", "base"]

    # One of the user's files lies just where the next export has a licence.
    alone = export_model(first, "alone", only="vae_encoder", **QUICK)
    clash = export / Manifest.read(alone).licences["first"].link
    clash.parent.mkdir()
    for path in (export / "README.md", export / "licences/ours.txt", clash):
        path.write_text("mine")
    for options in ({"only": "vae_encoder"}, {}):
        export_model(base, export, vae=first, force=True, **options, **QUICK)
        mine = {path.name for path, data in snapshot(export).items() if data == b"mine"}
        assert mine == {"README.md", "ours.txt", "LICENSE.md.old"}
        assert clash.read_text() == "The terms of first"
    assert names(export) == {"base": "mit", "first": "cc-by-nc-4.0"}


def test_a_repository_is_announced_before_its_weights(hub, small, caplog):
    hub.repositories["me/turbo"] = with_terms("turbo", TURBO, small("sd15"))
    hub.lost = {"vae/diffusion_pytorch_model.safetensors"}
    with pytest.raises(DownloadError):
        export_model("me/turbo", only="vae_encoder", **QUICK)
    assert "me/turbo states a non-commercial licence (sai-nc-community)" in caplog.text
    hub.lost, link = set(), f"https://huggingface.co/me/turbo/blob/{COMMIT}/LICENSE.md"
    for offline in (False, True):
        for name in ("me/turbo", "me/turbo/tree/main/vae"):
            options = {"only": "vae_encoder", "offline": offline}
            export = export_model(name, f"{offline}-{len(name)}", **options, **QUICK)
            expected = {"me/turbo": Licence("sai-nc-community", link, True)}
            assert Manifest.read(export).licences == expected and kept_terms(export) == ["turbo"]


def test_files_on_the_hub_have_their_repositorys_terms(hub, small, caplog):
    from safetensors.torch import save_file

    base, mix = with_terms("base", "license: mit", small("deep-sd")), with_terms("mix", TURBO)
    save_file(in_one_file("sd1", base), mix / "mix.safetensors")
    shutil.copy(next((base / "unet").glob("*.safetensors")), mix / "unet.safetensors")
    hub.repositories = {"me/mix": mix, PRESETS["sd15"].repository: base}
    name, hub.lost = "me/mix/mix.safetensors", {"mix.safetensors"}
    with pytest.raises(DownloadError):
        export_model(name, **QUICK)
    assert f"{name} states a non-commercial licence" in caplog.text
    hub.lost = set()
    for export in (
        export_model(name, "file", only="vae_encoder", **QUICK),  # not the configs' licence
        export_model(base, "vae", only="vae_encoder", vae=name, offline=True, **QUICK),
    ):
        assert names(export) == {name: "sai-nc-community"} and kept_terms(export) == ["mix"]
    export = export_model(base, "tuned", only="unet", checkpoint="me/mix/unet.safetensors", **QUICK)
    export_model(base, export, only="vae_encoder", **QUICK)
    assert names(export) == {"base": "mit", "me/mix/unet.safetensors": "sai-nc-community"}
    assert kept_terms(export) == ["base", "mix"]


@pytest.mark.parametrize(
    ("stated", "title", "is_limited"),
    [
        ("license_name: qwen-research\nlicense_link: LICENSE.md", "", True),
        ("license_name: flux-non-commercial-license", "", True),
        ("license_link: https://example.org/terms", "Qwen RESEARCH LICENSE AGREEMENT", True),
        ("tags: [flux]", "FLUX.1 [dev] Non-Commercial License", True),
        ("tags: [flux]", "Apache License\nVersion 2.0, January 2004", False),
    ],
)
def test_the_newer_models_cards_and_licence_files(stated, title, is_limited):
    folder = with_terms("model", f"license: other\n{stated}")
    (folder / "LICENSE.md").write_text(title)
    assert read_terms(folder).licence.is_non_commercial == is_limited


@pytest.mark.parametrize(
    ("name", "write", "stated", "said"),
    [
        ("qwen-image-2.1", qwen_image.write, "license_name: qwen-research", "states"),
        ("qwen-image-2.1-turbo", qwen_image.write, None, "comes under"),
        ("flux-dev", flux.write, "license: [", "comes under"),
        ("flux-kontext", flux.write, None, "comes under"),
        ("me/klein-9B", flux2.write, "license_name: flux-non-commercial-license", "states"),
        ("flux-schnell", flux.write_schnell, "license: apache-2.0", None),
        ("flux2-klein", flux2.write, "license: apache-2.0", None),
        ("flux2-klein", flux2.write, None, None),
    ],
)
def test_the_newer_models_are_announced_before_their_weights(
    hub, small, caplog, name, write, stated, said
):
    repository = PRESETS[name].repository if name in PRESETS else name
    folder = with_terms("copy", stated, small(write)) if stated else small(write)
    hub.repositories[repository] = folder
    hub.lost = {path.relative_to(folder).as_posix() for path in folder.rglob("*.safetensors")}
    with pytest.raises(DownloadError):
        export_model(name, **QUICK)
    assert (f"{repository} {said} a non-commercial licence" in caplog.text) == bool(said)
    assert caplog.text.count("a non-commercial licence") == bool(said)


def test_every_qwen_image_is_non_commercial_whatever_its_folder_says(small, cli):
    plain = small(qwen_image.write)
    for source, only, name in (
        (plain, "vision_encoder", "qwen-research"),
        (plain / "vae", "vae_encoder", "qwen-research"),
        (with_terms("tuned", "license: mit", plain), "vae_encoder", "mit, qwen-research"),
    ):
        export = export_model(source, f"out-{source.name}", only=only, precision="fp32", **QUICK)
        expected = Licence(name, QWEN_IMAGE_LICENCE.link, True)
        assert Manifest.read(export).licences == {source.name: expected}
        assert f"{name} (non-commercial)" in cli("info", export)[1]
    assert kept_terms(export) == ["tuned"]


def test_klein_9b_is_known_by_its_width(small):
    source = shutil.copytree(small(flux2.write) / "transformer", "transformer")
    assert contents_of(source, only="transformer").denoiser.licence is None
    edit_json(Path(source, "config.json"), joint_attention_dim=12288)
    assert contents_of(source, only="transformer").denoiser.licence == KLEIN_9B_LICENCE
