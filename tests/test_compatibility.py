"""What programs and stored files rely on. Nothing here may be changed to make a test pass."""

import dataclasses
import importlib
import inspect
import json
import tarfile
from pathlib import Path

import pytest
import typer
from PIL import Image

from ortdiffusion import Pipeline, model_info
from ortdiffusion.cli import make_app
from ortdiffusion.export.options import ExportOptions
from ortdiffusion.runtime.generation.inputs import CallerArrays
from tests.support.measures import psnr
from tests.support.paths import FIXTURES, read_json, snapshot
from tests.support.processes import results

MODULES = ("", ".errors", ".export", ".batch", ".serve")


def arguments(name, function):
    parameters = (p for p in inspect.signature(function).parameters.values() if p.name != "self")
    for place, each in enumerate(parameters):
        where = f"{place}: " if each.kind < each.VAR_POSITIONAL else ""
        stated = "a function" if inspect.isfunction(each.default) else repr(each.default)
        default = "" if each.default is each.empty else f"={stated}"
        yield f"{name}({where}{'**' * (each.kind == each.VAR_KEYWORD)}{each.name}{default})"


def python_names():
    for module in (importlib.import_module(f"ortdiffusion{name}") for name in MODULES):
        for short in module.__all__:
            yield (name := f"{module.__name__}.{short}")
            value = getattr(module, short)
            if inspect.isfunction(value) or short in ("Pipeline", "Request"):
                yield from arguments(name, value)
            if not inspect.isclass(value):
                continue
            yield from (f"{name} is a {base.__name__}" for base in value.__mro__[1:-1])
            members = [*vars(value), *getattr(value, "__annotations__", ())]
            for member in (each for each in members if not each.startswith("_")):
                yield f"{name}.{member}"
                if inspect.isfunction(method := getattr(value, member, None)):
                    yield from arguments(f"{name}.{member}", method)
    for name, keywords in (("export_model", ExportOptions), ("generate", CallerArrays)):
        yield from (f"{name}({f.name}={f.default!r})" for f in dataclasses.fields(keywords))


def flags():
    for name, command in typer.main.get_command(make_app()).commands.items():
        for each in command.params:
            spellings = (*each.opts, *each.secondary_opts)
            yield from (f"ortdiffusion {name} {flag} = {each.default}" for flag in spellings)


def routes():
    from ortdiffusion.serve import create_app, openai_api
    from ortdiffusion.serve.fields import VALUE_FIELDS

    for route in create_app(Pipeline("demo", provider="cpu")).routes:
        yield from (f"{method} {route.path}" for method in route.methods)
    yield from (
        f"field {n}" for n in (*openai_api.Call.model_fields, *VALUE_FIELDS, *openai_api._IGNORED)
    )


def surface():
    return sorted({*python_names(), *flags(), *routes()})


def test_the_public_surface_is_the_pinned_one():
    pytest.importorskip("fastapi")
    pinned = {name for path in FIXTURES.glob("surface*.json") for name in read_json(path)}
    present = set(surface())
    assert not pinned - present, "programs rely on these"
    assert not present - pinned, "add these to the newest surface file, if they are meant to stay"


@pytest.fixture
def stored():
    with tarfile.open(FIXTURES / "format-1.tar.xz") as archive:
        archive.extractall(filter="data")


@pytest.mark.parametrize("name", ["plain.png", "adapted.webp"])
def test_a_format_1_export_draws_its_images_from_their_records(stored, cli, name):
    assert cli("info", "format-1", "--verify")[0] == 0
    assert cli("generate", "--from", name, "--provider", "cpu", "-o", "again.png")[0] == 0
    assert psnr(Image.open("again.png"), Image.open(Path(name).with_suffix(".png"))) >= 70


def test_an_older_fast_record_opens_whole_and_warns_that_its_picture_may_change(stored, cli):
    flags = ("--provider", "cpu", "-o", "again.png", "--json")
    status, printed, said = cli("generate", "--from", "fast.jpg", *flags)
    recorded = json.loads(cli("info", "fast.jpg", "--json")[1])["request"]
    assert status == 0 and json.loads(printed)["request"] == recorded
    assert recorded["fast"] and "differ between releases" in said
    assert psnr(Image.open("again.png"), Image.open("fast.png")) >= 30


@pytest.mark.parametrize(
    ("name", "image"),
    [("format-2", "shifted.png"), ("format-3", "word.png"), ("format-4", "cached.png")],
)
def test_a_later_formats_export_draws_its_image_from_its_record(cli, name, image):
    with tarfile.open(FIXTURES / f"{name}.tar.xz") as archive:
        archive.extractall(filter="data")
    assert cli("info", name, "--verify")[0] == 0
    assert cli("generate", "--from", image, "--provider", "cpu", "-o", "again.png")[0] == 0
    assert psnr(Image.open("again.png"), Image.open(image)) >= 70


def test_add_ons_of_format_5_draw_their_images_with_an_export_of_format_1(stored, cli):
    with tarfile.open(FIXTURES / "format-5.tar.xz") as archive:
        archive.extractall(filter="data")
    assert all(cli("info", name, "--verify")[0] == 0 for name in ("edges", "style", "sharp"))
    pictures = ("--control-image", "hint.png", "--ip-image", "hint.png", "--provider", "cpu")
    assert cli("generate", "--from", "steered.png", *pictures, "-o", "again.png")[0] == 0
    assert psnr(Image.open("again.png"), Image.open("steered.png")) >= 70
    assert cli("upscale", "hint.png", "-m", "sharp", "--provider", "cpu", "-o", "large.png")[0] == 0
    assert psnr(Image.open("large.png"), Image.open("hint-x4.png")) >= 70


@pytest.mark.parametrize("flag", ["--kernels", "--no-kernels"])
def test_packed_weights_of_format_6_draw_their_image_in_either_graph(cli, flag):
    """Each graph and each CPU rounds int8 in its own way."""
    with tarfile.open(FIXTURES / "format-6.tar.xz") as archive:
        archive.extractall(filter="data")
    assert cli("info", "format-6", "--verify")[0] == 0
    flags = ("-m", "format-6", "--provider", "cpu", flag, "-o", "again.png")
    assert cli("generate", "--from", "packed.png", *flags)[0] == 0
    assert psnr(Image.open("again.png"), Image.open("packed.png")) >= 40


@pytest.mark.parametrize("flag", ["--kernels", "--no-kernels"])
@pytest.mark.parametrize("precision", ["int8", "int4"])
def test_transformers_of_format_6_draw_their_image_in_either_graph(cli, precision, flag):
    with tarfile.open(FIXTURES / "format-6-transformers.tar.xz") as archive:
        archive.extractall(filter="data")
    assert cli("info", precision, "--verify")[0] == 0
    flags = ("-m", precision, "--provider", "cpu", flag, "-o", "again.png")
    assert cli("generate", "--from", f"{precision}.png", *flags)[0] == 0
    assert psnr(Image.open("again.png"), Image.open(f"{precision}.png")) >= 40


def test_a_format_1_batch_resumes(stored, cli):
    before = snapshot(Path("batch/images")), results("batch")
    status, _, messages = cli("batch", "prompts.csv", "-o", "batch", "-m", "format-1")
    assert status == 0 and "0 drawn, 2 already done" in messages
    assert snapshot(Path("batch/images")) == before[0]
    assert all(
        old.items() <= new.items() for old, new in zip(before[1], results("batch"), strict=True)
    )


def test_the_demo_keeps_its_fingerprint_so_that_its_batches_resume():
    released = "657c0ab28a1e7909ed5837a79aee84fa2d33d532bed2a5588922fd9f273f2af1"
    assert model_info("demo").fingerprint == released
