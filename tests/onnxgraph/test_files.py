"""Reading a graph's file: its weights are stepped over, and damage always gives our error."""

import collections
import json
import random
import shutil
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from ortdiffusion import onnxgraph
from ortdiffusion.errors import ModelError
from ortdiffusion.onnxgraph import files, reading, summarise
from ortdiffusion.onnxgraph.segments import cut_at_norms
from ortdiffusion.runtime.adapters.branches import AddBranches, pieces_of
from ortdiffusion.runtime.adapters.changes import Change, Factors
from ortdiffusion.runtime.library import DEMO_FOLDER
from tests.support.fuzzing import mutated
from tests.support.paths import SUNSET

PATH = Path("graph.onnx")
VALUES = np.arange(5000, dtype=np.float32)


def with_weights_inside(values):
    """A model's bytes, with a tensor in each place and encoding that other tools use."""
    tensor, output = numpy_helper.from_array(values, "raw"), [onnx.ValueInfoProto(name="y")]
    listed = helper.make_tensor("listed", onnx.TensorProto.FLOAT, values.shape, values)
    inner = helper.make_graph([], "inner", [], output, [tensor])
    nodes = [
        helper.make_node("Constant", [], ["constant"], value=tensor),
        helper.make_node("If", ["constant"], ["y"], then_branch=inner, else_branch=inner),
    ]
    graph = helper.make_graph(nodes, "outer", [], output, [tensor, listed])
    return helper.make_model(graph).SerializeToString()


def outcomes_of(whole, read, cases):
    rng, outcomes = random.Random(0), collections.Counter()
    for _ in range(cases):
        PATH.write_bytes(mutated(whole, rng))
        try:
            read()
            outcomes["read"] += 1
        except ModelError as error:
            assert str(PATH) in str(error)
            outcomes["refused"] += 1
    return min(outcomes["read"], outcomes["refused"])


def test_weights_inside_a_file_are_read_only_on_request():
    PATH.write_bytes(whole := with_weights_inside(VALUES))
    with reading(PATH) as file:
        assert np.array_equal(file.weights()["raw"].load(), VALUES)
        assert file.model.ByteSize() < 1000
        assert file.serialised() == whole


def test_damaged_bytes_are_refused_or_read_as_protobuf_reads_them(monkeypatch):
    monkeypatch.setattr(files, "_LARGEST_PARSED_BYTES", 40)

    def read():
        with reading(PATH) as file:
            ours = file.serialised()
        assert ours == onnx.load_from_string(PATH.read_bytes()).SerializeToString()

    assert outcomes_of(with_weights_inside(VALUES[:20]), read, cases=2000) > 100


@pytest.mark.parametrize("data", [b"\0\0", b"\x0b\0", b"\x0c\0", b"\x0e\0", b"\x0f\0"])
def test_a_field_0_or_an_unknown_wire_type_is_refused(data):
    """A file of zeros, as a failed download leaves, would be a field for every two bytes."""
    PATH.write_bytes(data)
    with pytest.raises(ModelError, match="damaged"):
        summarise(PATH)


@pytest.mark.parametrize("length", [1, 3, 30000])
def test_a_partial_download_is_cut_short(length):
    PATH.write_bytes(with_weights_inside(VALUES)[:length])
    with pytest.raises(ModelError, match="cut short"):
        summarise(PATH)


def test_a_damaged_graph_takes_its_branches_or_gives_our_error():
    change = Change((Factors(np.ones((1, 1)), np.ones((1, 1))),), input_growth=np.ones(1))
    layer = "time_embedding.linear_1"
    edit = AddBranches({layer: pieces_of(layer, change, fixed=False)})

    def read():
        with reading(PATH, [edit]) as file:
            file.serialised()

    assert outcomes_of((DEMO_FOLDER / "unet" / "stage.time.onnx").read_bytes(), read, 1000) > 50


def test_a_damaged_graph_is_summarised_as_json_or_gives_our_error():
    whole = with_weights_inside(VALUES[:1])
    assert outcomes_of(whole, lambda: json.dumps(asdict(summarise(PATH))), cases=1000) > 20


def test_a_cycle_before_a_norm_is_not_followed_forever():
    text = """<ir_version: 8, opset_import: ["": 17]> g (float[1] x) => (float[1] y)
    <float[1] one = {1}> { a = Cast<to=1>(b) b = Cast<to=1>(a) c = Cast<to=1>(b)
    y = InstanceNormalization(c, one, one) }"""
    onnx.save(onnx.parser.parse_model(text), PATH)
    assert len(cut_at_norms(PATH)) == 2


def test_the_types_that_need_no_import_are_onnxs():
    assert (onnxgraph.FLOAT, onnxgraph.FLOAT16) == (
        onnx.TensorProto.FLOAT,
        onnx.TensorProto.FLOAT16,
    )


GENERATE = "generate dog -m demo --steps 1 --provider cpu -o a.png"


@pytest.mark.parametrize(
    ("command", "reads_a_graph"),
    [
        ("info demo", False),
        (GENERATE, False),
        ("info demo --json", True),
        (f"{GENERATE} --lora a.safetensors", True),
    ],
)
def test_the_runtime_imports_only_protobuf_and_only_to_read_a_graph(command, reads_a_graph):
    shutil.copy(SUNSET, "a.safetensors")
    python = [sys.executable, "-X", "importtime", "-m", "ortdiffusion"]
    done = subprocess.run([*python, *command.split()], capture_output=True, text=True, check=True)
    imported = set(done.stderr.split())
    assert ("google.protobuf" in imported) == reads_a_graph and "onnx" not in imported


def test_onnx_can_be_imported_later_and_has_the_same_classes():
    script = "from ortdiffusion.onnxgraph.builder import pb; import onnx"
    subprocess.run(
        [sys.executable, "-c", f"{script}; assert pb.ModelProto is onnx.ModelProto"], check=True
    )
