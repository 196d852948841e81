from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import pytest

from ortdiffusion.errors import InputError
from ortdiffusion.export import merge_graphs
from tests.support.graphs import session
from tests.support.measures import relative_error

WEIGHTS = np.random.default_rng(0).standard_normal((2, 32, 32), np.float32)
X = np.ones((1, 32), np.float32)


def write(name, text, opset=17, external=False, **weights):
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : {opset}]> {text}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(v, k) for k, v in weights.items())
    onnx.save(model, name, save_as_external_data=external, location=f"{name}.data")
    return name


def first():
    text = "g (float[n,32] x) => (float[n,32] y) { h = MatMul(x, w) y = MatMul(h, v) }"
    return write("a.onnx", text, external=True, w=WEIGHTS[0], v=WEIGHTS[1])


def test_branches_inputs_and_shared_weights(cli):
    # Its `v` is the first graph's `w`: equal bytes count, not equal names.
    text = "g (float[1,32] x, float[1,32] extra) => (float[1,32] z) { h = MatMul(x, v) z = Add(h, extra) }"  # noqa: E501
    status, out, _ = cli("merge", first(), write("b.onnx", text, v=WEIGHTS[0]), "-o", "out/m.onnx")
    assert (status, Path(out.strip())) == (0, Path("out/m.onnx"))
    onnx.checker.check_model("out/m.onnx", full_check=True)
    assert Path("out/m.onnx.data").stat().st_size == WEIGHTS.nbytes
    merged = session("out/m.onnx")
    (taken,) = merged.run(["y"], {"use_first": np.array(True), "x": X})
    assert relative_error(taken, X @ WEIGHTS[0] @ WEIGHTS[1]) < 1e-5
    (other,) = merged.run(["y"], {"use_first": np.array(False), "x": X, "extra": X})
    assert relative_error(other, X @ WEIGHTS[0] + X) < 1e-5


def test_graphs_with_their_own_if_and_defaults(small, exported):
    paths = [exported(small("sd15"), cfg=mode) / "unet" / "model.onnx" for mode in ("if", "split")]
    merged = session(merge_graphs(*paths, "m.onnx"))
    assert Path("m.onnx.data").stat().st_size <= paths[0].with_suffix(".onnx.data").stat().st_size
    rng = np.random.default_rng(0)
    plain = {"sample": rng.standard_normal((1, 4, 8, 8), np.float32), "timestep": np.float32([5])}
    plain["encoder_hidden_states"] = rng.standard_normal((1, 7, 32), np.float32)
    guided = plain | {"cfg_scale": np.array(4, np.float32)}
    guided["negative_encoder_hidden_states"] = -plain["encoder_hidden_states"]
    for side, inputs in ((0, guided), (0, plain), (1, plain)):
        (actual,) = merged.run(None, inputs | {"use_first": np.array(side == 0)})
        assert relative_error(actual, session(paths[side]).run(None, inputs)[0]) < 1e-5


def test_outputs_are_matched_by_name():
    body = "{ a = Neg(x) b = Abs(x) }"
    write("a.onnx", f"g (float[1] x) => (float[1] a, float[1] b) {body}")
    write("b.onnx", f"g (float[1] x) => (float[1] b, float[1] a) {body}")
    merged = session(merge_graphs("a.onnx", "b.onnx", "m.onnx"))
    assert merged.run(["a", "b"], {"use_first": np.array(False), "x": np.float32([2])}) == [-2, 2]


@pytest.mark.parametrize(
    ("text", "opset", "message"),
    [
        ("g (float[n,32] x) => (float[n,32] y) { y = Neg(x) }", 18, "opsets 17 and 18"),
        ("g (double[n,32] x) => (double[n,32] y) { y = Neg(x) }", 17, "float and double"),
        ("g (float[n] x) => (float[n] y) { y = Neg(x) }", 17, "ranks"),
        ("g (float[n,32] x) => (float[n,32] y, float z) { y = Neg(x) z = Abs(x) }", 17, "outputs"),
        ("g (float[n,32] use_first) => (float[n,32] y) { y = Neg(use_first) }", 17, "taken"),
    ],
)
def test_graphs_that_cannot_be_merged(text, opset, message):
    with pytest.raises(InputError, match=message):
        merge_graphs(first(), write("b.onnx", text, opset), "m.onnx")
    assert not list(Path().glob("*m.onnx*"))


def test_bad_files_and_outputs():
    Path("text.onnx").write_text("hello")
    for other, output, message in (
        ("text.onnx", "m.onnx", "Can't read"),
        ("absent.onnx", "m.onnx", "Can't read"),
        (first(), "a.onnx", "own files"),
        ("a.onnx", "text.onnx", "`force=True`"),
    ):
        with pytest.raises(InputError, match=message):
            merge_graphs("a.onnx", other, output)
    with pytest.raises(InputError) as refused:
        merge_graphs("a.onnx", "a.onnx", "text.onnx")
    assert refused.value.field == "output"
    Path("a.onnx.data").write_bytes(b"short")
    with pytest.raises(InputError, match="Restore its data file"):
        merge_graphs("a.onnx", "a.onnx", "m.onnx")


def scaled(opset=17):
    """Reads `scale` inside a branch of its own, and has a default for it."""
    text = """g (float[n,32] x, float scale) => (float[n,32] y) {
        h = MatMul(x, w)
        yes = Constant <value = bool {1}> ()
        y = If(yes) <then_branch = a () => (float[n,32] t) { t = Mul(h, scale) },
                     else_branch = b () => (float[n,32] e) { e = Identity(h) }>
    }"""
    return write("scaled.onnx", text, opset, w=WEIGHTS[0], scale=np.array(9, np.float32))


@pytest.mark.parametrize("order", [1, -1])
def test_leaving_an_input_out_takes_the_other_branch(cli, order):
    assert (
        cli("merge", *[scaled(), first()][::order], "--if-given", "scale", "-o", "m.onnx")[0] == 0
    )
    onnx.checker.check_model("m.onnx", full_check=True)
    assert Path("m.onnx.data").stat().st_size == WEIGHTS.nbytes
    merged = session("m.onnx")
    assert [each.name for each in merged.get_inputs()] == ["x", "scale"]
    for absent in ({}, {"scale": None}):
        (plain,) = merged.run(None, {"x": X} | absent)
        assert relative_error(plain, X @ WEIGHTS[0] @ WEIGHTS[1]) < 1e-5
    for scale in (0, 1, -3, np.nan):
        (given,) = merged.run(None, {"x": X, "scale": np.array(scale, np.float32)})
        np.testing.assert_allclose(given, X @ WEIGHTS[0] * scale, atol=1e-4)


def test_an_input_that_cannot_choose_the_branch():
    plain = first()
    old = write("old.onnx", "g (float[n,32] x) => (float[n,32] y) { y = Neg(x) }", 14)
    for other, opset, name, message in (
        (plain, 17, "x", "Both graphs have the input 'x'.* only one graph has: scale"),
        (plain, 17, "cfg", "Neither graph has an input 'cfg'.* only one graph has: scale"),
        ("scaled.onnx", 17, "scale", "Both graphs .* one with None"),
        (old, 14, "scale", "needs opset 15, and they use 14"),
    ):
        with pytest.raises(InputError, match=message):
            merge_graphs(scaled(opset), other, "m.onnx", if_given=name)
    assert not list(Path().glob("*m.onnx*"))
