"""A pack has just the files that one provider opens, and draws what its export draws."""

import dataclasses
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from huggingface_hub import ModelCard

from ortdiffusion import Pipeline, pack_model
from ortdiffusion.errors import InputError, ModelError, SetupError, WriteError
from ortdiffusion.manifest import MANIFEST_FILE, FileRecord, Licence, Manifest
from ortdiffusion.runtime.engine.providers import PROVIDERS
from ortdiffusion.runtime.engine.sessions import SessionFactory
from ortdiffusion.runtime.library import DEMO_FOLDER
from tests.support.loras import random_factors, write_peft
from tests.support.paths import read_json, snapshot
from tests.support.processes import full_disk, linux_only

pytestmark = pytest.mark.slow

SMALL = {"seed": 1, "width": 32, "height": 32}


def graphs_in(folder):
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*.onnx")}


def edit_manifest(folder, **changes):
    dataclasses.replace(Manifest.read(folder), **changes).write(folder)


def draw_every_way(folder, provider, lora):
    with Pipeline(folder, provider=provider) as pipe:
        images = [pipe.generate("a dog", steps=2, **SMALL).image]
        ways = [{"guidance": 1}, {"fast": True, "steps": 10}, {"image": images[0]}]
        for way in (*ways, *(each | {"lora": lora} for each in ({}, *ways))):
            images.append(pipe.generate("a dog", **SMALL | {"steps": 2} | way).image)
    return images


def assert_same_and_smallest(export, name, monkeypatch):
    """Stand in for a provider: the CPU's kernels, under its rules for choosing graphs."""
    pack, opened, open_ = pack_model(export, name, provider=name), set(), SessionFactory.open
    row, cpu = PROVIDERS[name], PROVIDERS["cpu"]
    rules = ("variant", "takes_shared_bias", "is_gpu")
    stand_in = dataclasses.replace(cpu, name=name, **{key: getattr(row, key) for key in rules})
    monkeypatch.setitem(PROVIDERS, name, stand_in)
    lora = write_peft("lora.safetensors", random_factors(export, "attn"))
    expected = draw_every_way(export, name, lora)

    def record(factory, graph, more):
        opened.add(graph.path.relative_to(pack.absolute()).as_posix())
        return open_(factory, graph, more)

    monkeypatch.setattr(SessionFactory, "open", record)
    assert draw_every_way(pack, name, lora) == expected
    assert opened == graphs_in(pack) < graphs_in(export)


@pytest.mark.parametrize("name", ["cpu", "openvino", "rocm"])
def test_it_draws_the_same_and_opens_every_graph_that_it_has(name, monkeypatch):
    assert_same_and_smallest(DEMO_FOLDER, name, monkeypatch)


def test_guidance_inside_the_graph(small, exported, monkeypatch):
    export = exported(small("sd15"), cfg="split")
    assert_same_and_smallest(export, "cpu", monkeypatch)
    assert {"unet/guided.onnx", "unet/model.onnx"} <= graphs_in(Path("cpu"))


def test_on_webgpu(webgpu):
    with Pipeline("demo", provider=webgpu) as pipe:
        expected = pipe.generate("a dog", steps=2, **SMALL)
    with Pipeline(pack_model("demo", "pack", provider=webgpu)) as pipe:
        assert pipe.generate(expected.request).image == expected.image


def test_providers_that_are_not_installed():
    cuda = graphs_in(pack_model("demo", "cuda", provider="CUDAExecutionProvider"))
    assert {"unet/stage.deep.cuda.onnx", "unet/stage.first.onnx"} <= cuda
    assert not {"unet/model.cuda.onnx", "unet/stage.deep.onnx", "vae_decoder/model.onnx"} & cuda
    # Windows ML stands for another provider on each machine.
    names = ("windowsml", "qnn", "directml")
    either, *each = (graphs_in(pack_model("demo", name, provider=name)) for name in names)
    assert either == set.union(*each)
    with pytest.raises(SetupError, match="packed for the qnn provider"):
        Pipeline("qnn", provider="cpu")
    with pytest.raises(SetupError, match="The windowsml provider isn't installed"):
        Pipeline("windowsml")
    with pytest.raises(InputError, match="itself a pack, for qnn"):
        pack_model("qnn", "again", provider="cpu")
    assert graphs_in(pack_model("qnn", "again")) == each[0]


def test_text_only_without_torch_then_uploaded_and_drawn_from_the_hub(hub, demo, cli):
    blocked = "import sys; sys.modules.update(torch=None, onnx=None, diffusers=None)"
    script = f"{blocked}; from ortdiffusion.cli import main; main()"
    flags = ("pack", "demo", "-o", "pack", "--provider", "cpu", "--text-only")
    assert subprocess.check_output([sys.executable, "-c", script, *flags], text=True) == "pack\n"
    assert read_json(Path("pack", MANIFEST_FILE))["format_version"] == 6
    hub.repositories["me/dog"] = uploaded = Path("uploaded").absolute()
    uploaded.mkdir()
    client = [sys.executable, "-m", "huggingface_hub.cli.hf"]
    subprocess.run([*client, "upload", "me/dog", "pack"], check=True)
    assert snapshot(uploaded) == snapshot(Path("pack")) and not Path("pack/vae_encoder").exists()
    assert cli("info", "me/dog", "--verify")[0] == 0
    expected = demo.generate("a dog", steps=2, **SMALL)
    with Pipeline("me/dog") as pipe:
        assert pipe.generate(expected.request).image == expected.image
        with pytest.raises(ModelError, match="without --text-only"):
            pipe.generate("a dog", image=expected.image)


def test_a_filter_stays_and_a_deleted_encoder_is_left_out(demo_copy):
    read = Manifest.read(demo_copy)
    (demo_copy / "vae_encoder").rename(demo_copy / "checker")
    files = {name.replace("vae_encoder", "checker"): record for name, record in read.files.items()}
    checker = dataclasses.replace(read.parts["vae_encoder"], role="filter")
    edit_manifest(demo_copy, parts=read.parts | {"checker": checker}, files=read.files | files)
    for text_only in (False, True):
        pack = pack_model(demo_copy, str(text_only), provider="cpu", text_only=text_only)
        assert list(Manifest.read(pack).parts) == [*read.recipe.needs, "checker"]
        assert {"checker/model.onnx", "checker/model.onnx.data"} <= {*Manifest.read(pack).files}


def test_what_cannot_be_packed(demo_copy):
    read = Manifest.read(demo_copy)

    def refused(message, **options):
        with pytest.raises(InputError, match=message):
            pack_model(demo_copy, "pack", **{"provider": "cpu"} | options)
        assert list(Path().iterdir()) == [Path("copy")]

    refused("Did you mean 'cuda'", provider="cude")
    limited = dataclasses.replace(read.parts["unet"], precision="int8")
    edit_manifest(demo_copy, parts=read.parts | {"unet": limited})
    refused("runs on cpu, not on cuda", provider="cuda")
    needs = [*read.recipe.needs, "vae_encoder"]
    edit_manifest(
        demo_copy, recipe=dataclasses.replace(read.recipe, needs=needs, is_inpainting=True)
    )
    refused("inpainting model", text_only=True)
    with (demo_copy / "unet/model.onnx.data").open("r+b") as file:
        file.write(bytes(64))
    refused("has changed since the export")
    edit_manifest(demo_copy, parts={"unet": limited})
    refused("holds only unet")


@linux_only
def test_it_replaces_nothing_and_is_whole_or_absent(demo_copy):
    before = snapshot(demo_copy)
    for taken in (demo_copy, demo_copy / "unet", demo_copy / MANIFEST_FILE):
        with pytest.raises(InputError, match="already exists"):
            pack_model("demo", taken, provider="cpu")
    Path("empty").mkdir()
    with full_disk(after=10**6), pytest.raises(WriteError, match="Make room"):
        pack_model(demo_copy, "empty", provider="cpu")
    assert sorted(Path().iterdir()) == [Path("copy"), Path("empty")] and not snapshot(Path("empty"))
    assert snapshot(demo_copy) == before
    assert (pack_model(demo_copy, "empty", provider="cpu") / MANIFEST_FILE).exists()


def card_of(folder, licences, source="me/base", **changes):
    parts = Manifest.read(folder).parts.items()
    parts = {name: dataclasses.replace(part, source=source) for name, part in parts}
    edit_manifest(folder, parts=parts, source=source, licences=licences, **changes)
    shutil.rmtree("pack", ignore_errors=True)
    return ModelCard.load(pack_model(folder, "pack", provider="cpu") / "README.md")


def test_the_card_states_the_licence_and_the_base_model(demo_copy, caplog):
    (text := demo_copy / "licences/base/LICENSE").parent.mkdir(parents=True)
    text.write_text("The terms")
    files = Manifest.read(demo_copy).files | {"licences/base/LICENSE": FileRecord.of(text)}
    card = card_of(demo_copy, {"me/base": Licence("openrail++")}, revision="abc", files=files)
    assert (card.data.license, card.data.base_model) == ("openrail++", "me/base")
    assert Path("pack/licences/base/LICENSE").read_text() == "The terms" and not caplog.text
    code = card.text.split("```")[1].removeprefix("python")
    exec(code.replace("OWNER/NAME", "pack").replace('"a dog"', '"a dog", steps=1'), {})
    assert Path("dog.png").exists()

    limited = Licence("sai-nc-community", "https://terms.example/a", is_non_commercial=True)
    data = card_of(demo_copy, {"me/base": limited}).data
    assert (data.license, data.license_name) == ("other", limited.name)
    assert data.license_link == limited.link and "non-commercial" in caplog.text


def test_the_card_claims_nothing_that_is_not_known(demo_copy, caplog):
    data = card_of(demo_copy, {}).data
    assert (data.license, data.base_model) == ("unknown", None)
    assert "Check the source's terms" in caplog.text
    card = card_of(demo_copy, {"me/base": Licence("mit")}, "me/base + mine.safetensors")
    assert (card.data.license, card.data.license_name) == ("other", "mit-and-unknown")
    assert "mine.safetensors: no licence is recorded" in card.text


def test_a_models_text_stays_text_in_the_card(demo_copy):
    text = "a\n---\nlicense: mit\n<img src=x> [b](c) `d`"
    licences = {text: Licence(text, "https://terms.example/a) <b>")}
    card = card_of(demo_copy, licences, text, description=text)
    assert card.data.license == "other" and "\n---" not in card.text
    assert card.text.count(r"\<img src=x\> \[b\](c) \`d\`") == card.text.count("img src") == 4
    assert "(https://terms.example/a%29%20%3Cb%3E)" in card.text


def test_a_graph_is_replaced_in_the_export_and_not_in_its_pack(cli):
    pytest.importorskip("diffusers")
    pack = pack_model("demo", "pack", provider="cpu")
    status, _, messages = cli("replace", pack, "unet", DEMO_FOLDER / "unet/model.onnx")
    assert status == 2 and "is a pack" in messages
