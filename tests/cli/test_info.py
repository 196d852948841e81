"""`ortdiffusion info`, and its JSON against what the onnx package reads."""

import collections
import json
import shutil
import subprocess
import sys
import tarfile
from dataclasses import asdict
from pathlib import Path

import pytest
from PIL import Image, PngImagePlugin

from ortdiffusion.onnxgraph import summarise
from ortdiffusion.runtime.library import DEMO_FOLDER
from tests.support.paths import DEMO_SOURCE, FIXTURES, SUNSET, read_json, write_json


@pytest.fixture
def onnx():
    return pytest.importorskip("onnx")


@pytest.fixture
def facts(cli):
    def run(*arguments):
        status, out, err = cli("info", *arguments, "--json")
        assert status == 0, err
        return json.loads(out)

    return run


def read_by_onnx(onnx, path):
    model = onnx.load(path, load_external_data=False)
    defaults = {tensor.name for tensor in model.graph.initializer}

    def described(value):
        tensor = value.type.tensor_type
        return {
            "name": value.name,
            "type": onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type).name,
            "shape": [d.dim_param or d.dim_value or None for d in tensor.shape.dim],
            "optional": value.name in defaults,
        }

    def operators(graph):
        for node in graph.node:
            yield f"{node.domain}.{node.op_type}".removeprefix(".")
            yield from (name for each in node.attribute for name in operators(each.g))

    opsets = {each.domain: each.version for each in model.opset_import}
    return {
        "inputs": list(map(described, model.graph.input)),
        "outputs": list(map(described, model.graph.output)),
        "opset": opsets.pop(""),
        "other_opsets": opsets,
        "operators": collections.Counter(operators(model.graph)),
    }


def assert_graphs_match(onnx, shown):
    found = {
        Path(shown["folder"], name, file): graph
        for name, part in shown["parts"].items()
        for file, graph in part["graphs"].items()
    }
    assert found
    assert found == {p: read_by_onnx(onnx, p) for p in Path(shown["folder"]).glob("*/*.onnx")}


def test_the_demo(facts, onnx):
    shown, manifest = facts("demo", "--verify"), read_json(DEMO_FOLDER / "ortdiffusion.json")
    assert_graphs_match(onnx, shown)
    assert (shown["kind"], shown["family"]) == ("text-to-image", "sd")
    assert (shown["defaults"], shown["files_checked"]) == (manifest["recipe"]["defaults"], "hashes")
    errors = {name: part["relative_error"] for name, part in shown["parts"].items()}
    assert errors == manifest["validation"]["graph_errors"]


def test_one_part_with_branches_and_its_weights_inside(facts, onnx, exported):
    options = {"cfg": "if", "external_data": False, "precision": "fp16", "io_dtype": "native"}
    shown = facts(exported(DEMO_SOURCE, only="unet", validate="none", slim=False, **options))
    assert_graphs_match(onnx, shown)
    assert (shown["kind"], list(shown["parts"])) == ("part", ["unet"])
    assert shown["parts"]["unet"]["relative_error"] is None
    graph = shown["parts"]["unet"]["graphs"]["model.onnx"]
    assert graph["operators"]["If"] == 2 and graph["inputs"][0]["type"] == "float16"
    assert {"name": "cfg_scale", "type": "float32", "shape": [], "optional": True} in graph[
        "inputs"
    ]


@pytest.mark.parametrize(
    ("archive", "name", "checked"), [("optimum", "sdxl", None), ("format-1", "format-1", "sizes")]
)
def test_older_exports_and_optimums(facts, onnx, archive, name, checked):
    with tarfile.open(FIXTURES / f"{archive}.tar.xz") as stored:
        stored.extractall(filter="data")
    shown = facts(name)
    assert_graphs_match(onnx, shown)
    assert (shown["files_checked"], shown["licences"]) == (checked, {})
    assert {part["largest_absolute_error"] for part in shown["parts"].values()} == {None}


def test_what_other_tools_may_write(onnx):
    text = """<ir_version: 3, opset_import: ["ai.onnx" : 18]>
    g (optional(bfloat16[0,?,n]) a, seq(float) b, float[] c, int4[7] d, float[1] w = {1})
    => (bool y) { y = ai.onnx.OptionalHasElement(a) }"""
    model = onnx.parser.parse_model(text)
    model.graph.input[3].type.tensor_type.shape.dim[0].dim_value = -1
    onnx.save(model, "m.onnx")
    summary = summarise(Path("m.onnx"))
    assert [tuple(asdict(value).values()) for value in summary.inputs] == [
        ("a", "bfloat16", [0, None, "n"], True),
        ("b", "sequence", None, False),
        ("c", "float32", None, False),
        ("d", "int4", [None], False),
    ]
    assert (summary.opset, summary.operators) == (18, {"OptionalHasElement": 1})


def test_json_is_all_that_is_printed():
    script = "from ortdiffusion.cli import main; main()"
    out = subprocess.check_output([sys.executable, "-c", script, "info", "demo", "--json"])
    assert json.loads(out)["parts"]["vae_decoder"]["graphs"]["model.onnx"]["operators"]["Conv"] > 0


def test_a_deleted_encoder_has_no_graphs(facts, demo_copy):
    shutil.rmtree(demo_copy / "vae_encoder")
    parts = facts(demo_copy)["parts"]
    assert parts["vae_encoder"]["graphs"] == {} and parts["vae_decoder"]["graphs"]


@pytest.mark.parametrize("byte", [b"\0", b"\xff"])
def test_a_damaged_graph_is_named(cli, demo_copy, byte):
    path = demo_copy / "unet" / "stage.time.onnx"
    path.write_bytes(byte * path.stat().st_size)
    status, out, err = cli("info", demo_copy, "--json")
    assert (status, out) == (2, "") and f"Can't read {path} as ONNX" in err


def test_licences_and_what_was_done_to_parts(cli, facts, demo_copy):
    manifest = read_json(path := demo_copy / "ortdiffusion.json")
    write_json(path, manifest | {"licences": {}})
    assert "none recorded" in cli("info", demo_copy)[1]

    strict = {"name": "cc-by-nc\x1b[2J\x9b", "link": "LICENSE.md", "is_non_commercial": True}
    manifest |= {"format_version": 2, "licences": {"demo-source": strict, "a/vae": {"name": "mit"}}}
    parts = manifest["parts"]
    for name, role in zip(parts, ("prompt", "step", "vae", "vae"), strict=True):
        parts[name]["role"] = role
    parts["safety_checker"] = parts["vae_encoder"] | {"role": "filter"}
    parts["unet"] |= {"activation_bits": 16, "replaced_by": "mine.onnx"}
    manifest["validation"]["largest_errors"] = {"unet": 0.25}
    write_json(path, manifest)

    rows = [" ".join(line.split()) for line in cli("info", demo_copy)[1].splitlines()]
    assert [row for row in rows if row.startswith("Licence")] == [
        "Licence cc-by-nc\\x1b[2J\\x9b (non-commercial) for demo-source: LICENSE.md",
        "Licence mit for a/vae",
    ]
    (unet,) = (row for row in rows if row.startswith("unet"))
    for fact in ("QDQ with 16-bit activations", "replaced by mine.onnx", "absolute error 2.5e-01"):
        assert fact in unet
    assert any(row.startswith("safety_checker safety filter, fp32") for row in rows)

    assert cli("info", demo_copy, "--json")[1].replace("\n", "").isprintable()
    shown = facts(demo_copy)
    assert shown["licences"]["demo-source"] == strict
    assert shown["parts"]["safety_checker"]["role"] == "filter"
    expected = {"activation_bits": 16, "replaced_by": "mine.onnx", "largest_absolute_error": 0.25}
    assert expected.items() <= shown["parts"]["unet"].items()


def test_an_image(facts, demo):
    demo.generate("a dog", seed=3, steps=1, lora=f"{SUNSET}:0.5").save("ours.png")
    shown = facts("ours.png")
    assert (shown["kind"], shown["model"], shown["is_exact"]) == ("image", "demo", True)
    assert (shown["request"]["seed"], shown["request"]["lora"]) == (3, [[SUNSET.name, 0.5]])

    texts = PngImagePlugin.PngInfo()
    texts.add_text("parameters", "a cat\nSteps: 9, Seed: 4, Size: 64x64, Sampler: Restart")
    Image.new("RGB", (8, 8)).save("theirs.png", pnginfo=texts)
    shown = facts("theirs.png")
    assert (shown["request"]["steps"], shown["is_exact"]) == (9, False)
    assert shown["unhonoured"] == {"Sampler": "Restart, replaced by heun"}
