"""Folders that optimum-onnx wrote. tests/fixtures/make_optimum.sh makes them."""

import shutil
import tarfile

import numpy as np
import pytest
from PIL import Image

from ortdiffusion import Pipeline
from ortdiffusion.errors import InputError, ModelError
from tests.support.measures import psnr, relative_error
from tests.support.paths import FIXTURES, SUNSET, edit_json

REQUEST = {"seed": 1, "steps": 4, "width": 96, "height": 64}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    with tarfile.open(FIXTURES / "optimum.tar.xz") as archive:
        archive.extractall(root := tmp_path_factory.mktemp("optimum"), filter="data")
    return root


@pytest.mark.parametrize("name", ["sd15", "sdxl"])
def test_they_match_diffusers(folders, small, name):
    from tests.support import oracle

    source, pipe = small(name), Pipeline(folders / name, provider="cpu")
    oracle.assert_matches(pipe.generate("Draw a dog!", **REQUEST), oracle.cached(source))


@pytest.mark.parametrize("name", ["sd15", "sdxl"])
def test_our_features_work_as_on_our_own_export(folders, small, exported, name):
    options = {"image": Image.radial_gradient("L"), "sampler": "DPM++ 2M Karras", **REQUEST}
    options["clip_skip"] = 3 if name == "sdxl" else 1
    theirs, ours = (
        Pipeline(folder, provider="cpu").generate("a (dog:1.3) BREAK cat", **options)
        for folder in (folders / name, exported(small(name)))
    )
    assert relative_error(theirs.latents, ours.latents) <= 1e-4
    assert psnr(theirs.image, ours.image) >= 70


def test_input_types_come_from_the_graph(folders):
    """Older versions wrote one timestep, as an int64."""
    onnx = pytest.importorskip("onnx")
    path = shutil.copytree(folders / "sd15", "old") + "/unet/model.onnx"
    model = onnx.load(path)
    (timestep,) = (value for value in model.graph.input if value.name == "timestep")
    timestep.CopyFrom(onnx.helper.make_tensor_value_info("timestep", onnx.TensorProto.INT64, [1]))
    for node in model.graph.node:
        node.input[:] = ["cast" if name == "timestep" else name for name in node.input]
    model.graph.node.insert(0, onnx.helper.make_node("Cast", ["timestep"], ["whole"], to=1))
    model.graph.node.insert(1, onnx.helper.make_node("Squeeze", ["whole"], ["cast"]))
    onnx.save(model, path)
    old, new = (
        Pipeline(f, provider="cpu").generate("a", **REQUEST) for f in ("old", folders / "sd15")
    )
    assert np.array_equal(old.latents, new.latents)


def test_from_the_hub_only_what_is_needed(folders, hub, cli):
    published = shutil.copytree(folders / "sdxl", folders / "published")
    (published / "unet" / "diffusion_pytorch_model.safetensors").write_text("large")
    hub.repositories["someone/sdxl-onnx"] = published
    assert cli("generate", "a dog", "-m", "someone/sdxl-onnx", "--steps", 2)[0] == 0
    assert not [name for _, name, _ in hub.downloads if name.endswith(".safetensors")]
    assert "optimum-onnx" in cli("info", "someone/sdxl-onnx")[1]


def test_what_they_cannot_do_is_said(folders, tmp_path):
    pipe = Pipeline(folder := shutil.copytree(folders / "sd15", tmp_path / "a"), provider="cpu")
    with pytest.raises(ModelError, match="Export the model with ortdiffusion"):
        pipe.generate("a dog", lora=SUNSET)
    with pytest.raises(InputError, match="multiple of 32"):
        pipe.generate("a dog", width=72)
    with pytest.raises(InputError, match="clip skip"):
        pipe.generate("a dog", clip_skip=2)
    (folder / "vae_decoder" / "model.onnx").write_bytes(b"\x3a\x7fcut")
    with pytest.raises(ModelError, match="cut short"):
        Pipeline(folder)
    edit_json(folder / "model_index.json", _class_name="FluxPipeline")
    with pytest.raises(ModelError, match="FluxPipeline"):
        Pipeline(folder)
