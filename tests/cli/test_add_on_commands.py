"""Add-ons in images' records, and as the subject of each command."""

import dataclasses
import json
import shutil
from pathlib import Path

import pytest
from PIL import Image, PngImagePlugin

from ortdiffusion import Pipeline, Request, add_on_info, list_add_ons, model_info, pack_model
from ortdiffusion.errors import ModelError
from ortdiffusion.interop.records import Record
from tests.support.paths import edit_json

pytest.importorskip("diffusers")
from tests.support import controlnets
from tests.support.add_ons import OUTPAINTED, STEERED, as_flags

KINDS = {"edges": "controlnet", "style": "ip-adapter", "sharp": "upscaler"}
PICTURES = list(as_flags({name: STEERED[name] for name in ("control_image", "ip_image")}))
CPU = ("--provider", "cpu")


def generate(cli, *flags, output="again.png"):
    status, printed, said = cli("generate", *flags, *CPU, "-o", output, "--json")
    assert status == 0, said
    return json.loads(printed)["request"], said


@pytest.fixture
def first(add_ons, cli):
    flags = as_flags(STEERED | {"controlnet": [f"{(add_ons / 'edges').absolute()}:0.8", "depth"]})
    return generate(cli, "a dog", "-m", "base", "--steps", 2, *flags, output="first.png")[0]


def test_a_record_keeps_every_field_and_no_path():
    options = STEERED | OUTPAINTED | {"control_mode": ["depth", "none"]}
    paths = {"controlnet": ["/x/edges:0.8", "x/depth/"], "upscaler": Path("/x/sharp")}
    text = Record(Request("a", **options | paths | {"ip_image": "/x/c.png"})).to_json()
    record = Record.from_json(text.replace('"prompt"', '"later": null, "prompt"'))
    assert dataclasses.replace(record.request, **record.files) == Request("a", **options)
    assert "/" not in text and not record.unhonoured


def test_from_asks_for_the_pictures_and_then_repeats_the_image(first, cli):
    status, _, said = cli("generate", "--from", "first.png")
    assert (
        status == 2 and "'a.png', 'b.png'. Give each file, in that order, with --control-im" in said
    )
    assert "'c.png'. Give that file with --ip-image" in said
    assert generate(cli, "--from", "first.png", *PICTURES)[0] == first
    assert Path("again.png").read_bytes() == Path("first.png").read_bytes()
    rows = [" ".join(line.split()) for line in cli("info", "first.png")[1].splitlines()]
    assert {"controlnet edges:0.8, depth:1", "control_prep canny, none"} <= {*rows}


@pytest.mark.parametrize("field", ["controlnet", "ip_adapter", "upscaler"])
def test_a_record_finds_add_ons_only_by_name(add_ons, cli, hub, field):
    own = next(name for name, kind in KINDS.items() if kind == field.replace("_", "-"))
    outside = Path(shutil.move(add_ons / own, "outside")).absolute()
    hub.repositories["me/net"] = outside
    for name in ("outside", "../outside", str(outside), "me/net", "base"):
        record = json.loads(Record(Request("a dog"), "base").to_json())
        record["request"][field] = name
        (texts := PngImagePlugin.PngInfo()).add_text("ortdiffusion", json.dumps(record))
        Image.new("RGB", (8, 8)).save("x.png", pnginfo=texts)
        status, _, said = cli("generate", "--from", "x.png")
        assert status == 2 and f"or another, with --{field.replace('_', '-')}." in said
    assert not hub.downloads


def test_flags_keep_the_recorded_settings_only_for_the_same_add_ons(first, cli):
    moved = shutil.move("models/edges", "edges")
    shutil.rmtree("models/sharp")  # which --hires 0 doesn't need
    flags = ("--from", "first.png", "--hires", 0, "--controlnet")
    request, said = generate(cli, *flags, moved, "--controlnet", "depth:0.3", *PICTURES)
    assert request["controlnet"] == [["edges", 0.8], ["depth", 0.3]] and "left out" not in said
    assert (request["control_prep"], request["hires"]) == (["canny", "none"], None)
    request, said = generate(cli, *flags, "depth", *PICTURES[2:], "--control-end", 0.5)
    settings = [request[f"control_{name}"] for name in ("prep", "start", "end")]
    assert settings == [None, None, [0.5]] and "--control-prep canny and none" in said


@pytest.mark.parametrize(
    ("stated", "export", "is_same"),
    [
        ("R-ESRGAN 4x+", "RealESRGAN_x4plus", True),
        ("R-ESRGAN 4x+ Anime6B", "RealESRGAN_x4plus_anime_6B", True),
        ("R-ESRGAN General 4xV3", "realesr-general-x4v3", True),
        ("4x-UltraSharp", "4x_ultrasharp", True),
        ("R-ESRGAN 4x+", "RealESRGAN_x4plus_anime_6B", False),
        ("R-ESRGAN 2x+", "RealESRGAN_x4plus", False),
    ],
)
def test_the_web_uis_upscaler_is_matched_or_replaced(add_ons, cli, stated, export, is_same):
    (add_ons / "sharp").rename(add_ons / export)
    settings = "Steps: 2, Seed: 1, Size: 32x32, Denoising strength: 0.5, Hires upscale: 1.5"
    texts = PngImagePlugin.PngInfo()
    texts.add_text("parameters", f"a dog\n{settings}, Hires upscaler: {stated}")
    Image.new("RGB", (8, 8)).save("x.png", pnginfo=texts)
    request, said = generate(cli, "--from", "x.png", "-m", "base")
    assert request["upscaler"] == (export if is_same else "lanczos")
    assert (stated in said and "replaced by lanczos" in said) != is_same


@pytest.mark.parametrize("flag", ["--control-image", "--ip-image", "--reference"])
def test_a_preview_overwrites_no_input(cli, flag):
    status, _, said = cli("generate", "a", flag, "b.png", flag, "a.png", "--preview", "./a.png")
    assert status == 2 and "would overwrite" in said


def test_each_command_describes_an_add_on_or_says_why_it_cant_use_it(add_ons, cli, small):
    listed = [line.split()[:3] for line in cli("models")[1].splitlines()]
    for name, kind in KINDS.items():
        assert [name, add_on_info(name).family or "-", kind] in listed
        assert f"as --{kind}, with" in cli("info", name, "--verify")[1]
        facts = json.loads(cli("info", name, "--json")[1])
        assert facts["kind"] == facts["add_on"]["kind"] == add_on_info(name).kind == kind
        assert all(part["graphs"] for part in facts["parts"].values())
        for command in (("generate", "a"), ("batch", "a.txt", "-o", "out"), ("serve", "--port", 0)):
            status, _, said = cli(*command, "-m", name)
            assert status == 2 and f"give this one to --{kind}." in said
        assert "no real inputs" in cli("replace", name, next(iter(facts["parts"])), "a.onnx")[2]
        assert "from a prompt alone" in cli("compare", small("sd15"), "-m", name)[2]
        with pytest.raises(ModelError, match="can't generate alone"):
            model_info(name)
    assert "not an add-on" in cli("compare", small(controlnets.write))[2]
    assert {each.name for each in list_add_ons()} - {"demo-canny"} == {*KINDS, "depth"}
    assert len(list(add_ons.iterdir())) == 5  # so `compare` exported nothing


def test_packs_of_a_model_and_its_add_ons_draw_the_same_image_from_the_hub(add_ons, cli, hub):
    for name in ("base", "depth", *KINDS):
        hub.repositories[f"me/{name}"] = pack_model(
            name, Path(f"packs/{name}").absolute(), provider="cpu"
        )
    names = {"controlnet": ["me/edges:0.8", "me/depth"], "ip_adapter": "me/style:0.5"}
    drawn = []
    for model, changes in (("base", {}), ("me/base", names | {"upscaler": "me/sharp"})):
        with Pipeline(model, provider="cpu") as pipeline:
            drawn.append(pipeline.generate("a dog", steps=2, seed=1, **STEERED | changes))
    assert drawn[0].image.tobytes() == drawn[1].image.tobytes()
    assert json.loads(Record(drawn[1].request).to_json())["request"]["upscaler"] == "sharp"
    for name, kind in KINDS.items():
        card = Path("packs", name, "README.md").read_text()
        assert f'{kind.replace("-", "_")}="OWNER/NAME"' in card and "VAE" not in card
        assert "Leave out --text-only" in cli("pack", name, "-o", "x", "--text-only")[2]


def test_a_unions_modes_are_shown_and_its_fingerprint_follows_them(add_ons, cli):
    before = add_on_info("edges")
    add_on = {"kind": "controlnet", "modes": ["pose", "depth"]}
    edit_json(add_ons / "edges" / "ortdiffusion.json", add_on=add_on)
    assert add_on_info("edges").fingerprint != before.fingerprint
    assert "pose, depth" in cli("info", "edges")[1]
    card = (pack_model("edges", "pack", provider="cuda") / "README.md").read_text()
    assert 'control_mode="MODE"' in card and "pose, depth" in card
