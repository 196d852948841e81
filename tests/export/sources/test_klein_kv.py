"""klein's KV version has the plain 9B's tensors and configs, and must never pass as that model."""

import shutil
from pathlib import Path

import gguf
import pytest
from safetensors.torch import save_file

from ortdiffusion import Pipeline
from ortdiffusion.errors import ModelError
from ortdiffusion.export import export_model
from ortdiffusion.runtime.models.flux2 import is_klein_kv
from tests.support import flux2
from tests.support.paths import edit_json, read_json
from tests.support.pictures import photo
from tests.support.reading import checked
from tests.support.single_files import as_black_forest, finish_gguf, tensors_in

REPOSITORY = "black-forest-labs/FLUX.2-klein-9b-kv"
FILE = "flux-2-klein-9b-kv-fp8.safetensors"


@pytest.fixture(scope="module")
def source(small):
    return small(flux2.write)


@pytest.fixture(scope="module")
def tensors(source):
    return as_black_forest(tensors_in(source / "transformer"))


def assert_refused(name, **options):
    with pytest.raises(ModelError, match=r"KV version.*Use black-forest-labs/FLUX\.2-klein-9B"):
        export_model(name, "out", provider="cpu", precision="fp32", **options)
    assert not Path("out").exists()


def test_the_names_that_tell_it():
    assert all(map(is_klein_kv, (FILE, "flux2Klein9BKV_fp8", "Flux2KleinKVPipeline", "a_kvcache")))
    assert not any(map(is_klein_kv, ("flux-2-klein-9b", "klein-fused-qkv", "kvant", "Reykvik")))


def test_a_file_by_its_name_before_any_download(source, tensors, hub):
    save_file(tensors, FILE)
    assert_refused(FILE)
    assert not hub.downloads
    assert_refused(FILE, config=source)
    assert_refused(source, checkpoint=FILE)
    checked(Path(FILE).rename("plain.safetensors"), "transformer", config=source)


def test_a_file_by_its_folder_or_repository(source, tensors, hub):
    (folder := Path("FLUX.2-klein-9b-kv-fp8")).mkdir()
    save_file(tensors, folder / "model.safetensors")
    assert_refused(folder / "model.safetensors", config=source)
    hub.repositories["someone/portraits-kv"] = folder.absolute()
    assert_refused("someone/portraits-kv/model.safetensors", config=source)


def test_a_file_by_its_metadata(source, tensors):
    save_file(tensors, "a.safetensors", {"modelspec.title": "FLUX.2 [klein] 9B-KV"})
    assert_refused("a.safetensors", config=source)
    writer = gguf.GGUFWriter("a.gguf", "flux")
    writer.add_name("Flux 2 Klein 9B Kv")
    for name, values in tensors.items():
        writer.add_tensor(name, values.float().numpy())
    finish_gguf(writer)
    assert_refused("a.gguf", config=source)
    save_file(tensors, "b.safetensors", {"workflow": '{"type": "Flux KV Cache"}'})
    checked("b.safetensors", "transformer", config=source)


def test_a_file_by_its_configs(source, tensors, hub):
    save_file(tensors, "a.safetensors")
    hub.repositories[REPOSITORY] = source
    assert_refused("a.safetensors", config=REPOSITORY)
    edit_json(
        Path(shutil.copytree(source, "b"), "model_index.json"), _class_name="Flux2KleinKVPipeline"
    )
    with pytest.raises(ModelError, match="Flux2KleinKVPipeline, which isn't supported"):
        export_model("a.safetensors", "out", config="b")


def test_a_folder_whose_index_names_the_plain_pipeline(source, hub):
    hub.repositories[REPOSITORY] = source
    assert_refused(REPOSITORY)
    assert not [name for _, name, _ in hub.downloads if name.endswith(".safetensors")]
    folder = Path(shutil.copytree(source, "FLUX.2-klein-9b-kv"))
    assert_refused(folder)
    assert_refused(folder / "transformer", only="transformer")
    edit_json(folder / "transformer/config.json", _name_or_path=REPOSITORY)
    assert_refused(folder.rename("saved-again"))


@pytest.mark.parametrize("name", [FILE, f"klein + {FILE}"])
def test_a_stored_export_draws_from_text_and_refuses_to_edit(klein, name):
    manifest = Path(shutil.copytree(klein, "stored"), "ortdiffusion.json")
    parts = read_json(manifest)["parts"]
    parts["transformer"]["source"] = name
    edit_json(manifest, parts=parts)
    request = {"seed": 1, "steps": 1, "width": 64, "height": 64}
    with Pipeline("stored", provider="cpu") as stored, Pipeline(klein, provider="cpu") as plain:
        assert stored.generate("a dog", **request).image == plain.generate("a dog", **request).image
        with pytest.raises(ModelError, match="KV version"):
            stored.generate("a dog", reference=photo(64, 64), **request)
