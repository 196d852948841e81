"""Edits of small graphs, checked by running them."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import pytest

from ortdiffusion.errors import ModelError
from ortdiffusion.onnxgraph import reading
from ortdiffusion.runtime.engine.graph_files import UseContribOperators
from ortdiffusion.runtime.engine.selection import onnxruntime

PATH, X = Path("graph.onnx"), np.arange(-4, 5, dtype=np.float32)
CHAIN = """(float[9] x, float[9] z) => (float[9] y) <float[1] w = {2}, float[1] b = {10}>
{ scaled = Mul(x, w) shifted = Add(scaled, b) y = Sub(shifted, z) }"""


def edited(graph, *changes):
    onnx.save(onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 20]> g {graph}'), PATH)
    with reading(PATH, [SimpleNamespace(apply=change) for change in changes]) as file:
        return onnx.load_from_string(file.serialised())


def result(model, **inputs):
    session = onnxruntime().InferenceSession(model.SerializeToString())
    assert [entry.name for entry in session.get_inputs()] == list(inputs)
    return session.run(None, inputs)[0]


def operators(model):
    return [node.op_type for node in model.graph.node]


@pytest.mark.parametrize(("value", "expected"), [("scaled", X + 12), ("w", 3 * X + 10)])
def test_edits_add_in_turn_to_a_result_or_a_weight(value, expected):
    def add_one(editor):
        editor.add_to(value, editor.added.op("Abs", -1.0))

    model = edited(CHAIN, add_one, add_one)
    onnx.checker.check_model(model)  # which wants the nodes in order
    assert np.array_equal(result(model, x=X, z=X), expected)


def test_a_cut_keeps_only_what_lies_between_its_inputs_and_outputs():
    def cut(editor):
        editor.added.input("scaled", [9])
        editor.cut_to({"out": "shifted"})

    model = edited(CHAIN, cut)
    assert [tensor.name for tensor in model.graph.initializer] == ["b"]
    assert np.array_equal(result(model, scaled=X), X + 10)


def test_a_copy_reads_another_value_and_the_unused_original_goes():
    def negate(editor):
        with editor.rewriting("shifted"):
            twins = {editor.copy_between("x", "shifted", editor.added.op("Neg", "x")) for _ in "12"}
            editor.added.op("Identity", *twins, name="shifted")

    model = edited(CHAIN, negate)
    assert operators(model) == ["Neg", "Mul", "Add", "Identity", "Sub"]
    assert np.array_equal(result(model, x=X, z=X), 10 - 3 * X)


def test_what_only_a_subgraph_reads_is_kept():
    graph = """(float[9] x, bool c) => (float[9] y) { a = Neg(x) y = If(c) <
    then_branch = t () => (float[9] p) { p = Abs(a) },
    else_branch = e () => (float[9] q) { q = Identity(a) }> }"""
    model = edited(graph, lambda editor: editor.cut_to({"y": "y"}))
    assert np.array_equal(result(model, x=X, c=np.array(False)), -X)


def test_a_value_that_no_node_makes_is_named():
    with pytest.raises(ModelError, match="no node makes absent"):
        edited(CHAIN, lambda editor: editor.add_to("absent", "x"))


def test_gelu_by_tanh_moves_to_the_operator_that_computes_the_same():
    graph = '(float[9] x) => (float[9] y) { y = Gelu <approximate = "tanh"> (x) }'
    moved = edited(graph, UseContribOperators(("Gelu",)).apply)
    assert operators(moved) == ["FastGelu"]
    np.testing.assert_allclose(result(moved, x=X), result(edited(graph), x=X), atol=1e-6)
