"""`--precision int8 --target portable`, on two trained models and on other compilers."""

import functools
import re

import numpy as np
import onnx
import pytest
from onnx import TensorProto, numpy_helper

from ortdiffusion import Pipeline, Request
from ortdiffusion.errors import InputError
from ortdiffusion.export import export_model
from ortdiffusion.export.measure import int8
from ortdiffusion.manifest import Manifest
from ortdiffusion.runtime.inspector import Inspector
from tests.support import ip_adapters, lycoris
from tests.support.environments import draw_on, int8_kernels
from tests.support.graphs import load_graph, operators, shapes
from tests.support.measures import psnr, relative_error
from tests.support.paths import DEMO_SOURCE, SUNSET
from tests.support.pictures import photo

QDQ = {"precision": "int8", "target": "portable"}
PARTS = ("unet", "vae_decoder")
PROMPTS = ("a dog", "a rocket on blue", "a strawberry on green", "a cat")
REQUESTS = [
    {"prompt": prompt, "seed": seed, "steps": 20, "guidance": 3}
    for seed, prompt in enumerate(PROMPTS * 2)
]
SMALL = {"static": True, "width": 64, "height": 64}


def draw(folder, requests):
    with Pipeline(folder, provider="cpu") as pipe:
        return [pipe.generate(Request(**each)).image for each in requests]


@functools.cache
def exact_pictures(folder):
    return draw(folder, REQUESTS)


def median_likeness(folder, exact, provider):
    images = draw(folder, REQUESTS) if provider == "cpu" else draw_on(provider, folder, REQUESTS)[0]
    likeness = list(map(psnr, images, exact_pictures(exact)))
    print(f"{np.median(likeness):.1f} dB, at worst {min(likeness):.1f}")
    return np.median(likeness)


def quantised_layers(model):
    """Each Conv and MatMul that has an int8 weight, with the nodes that write its two inputs."""
    writers = {name: node for node in model.graph.node for name in node.output}
    weights = {each.name for each in model.graph.initializer if each.data_type == TensorProto.INT8}
    for node in model.graph.node:
        if node.op_type in ("Conv", "MatMul"):
            x, weight = (writers.get(name) for name in node.input[:2])
            if weight and weight.input[0] in weights:
                yield node, x, weight


@pytest.fixture(scope="module", params=["demo", "second"])
def source(request):
    return DEMO_SOURCE if request.param == "demo" else request.getfixturevalue("second_model")


@pytest.fixture(scope="module")
def eight(exported):
    """By default the demo's UNet gets 8 bits on some CPUs and 16 on others."""
    return exported(DEMO_SOURCE, **QDQ, activations=8)


@pytest.fixture(scope="module")
def sixteen(exported):
    return exported(DEMO_SOURCE, **QDQ, **SMALL, activations=16)


def test_graphs_are_standard_and_mostly_int8(source, exported):
    folder = exported(source, **QDQ)
    manifest = Manifest.read(folder)
    print({part: (each.activation_bits, each.int8_share) for part, each in manifest.parts.items()})
    for part in PARTS:
        onnx.checker.check_model(folder / part / "model.onnx", full_check=True)
        assert [each.domain for each in load_graph(folder, part).opset_import] == [""]
        assert manifest.parts[part].int8_share > 0.45
    assert {"openvino", "openvino-npu", "qnn", "tensorrt"} <= set(manifest.providers)


@pytest.mark.parametrize("provider", ["cpu", "openvino"])
@pytest.mark.study
def test_pictures_have_a_median_of_35_db(source, exported, provider):
    assert median_likeness(exported(source, **QDQ), exported(source), provider) >= 35


@pytest.mark.parametrize("provider", ["cpu", "openvino"])
@pytest.mark.study
def test_8_bits_have_that_median_too(eight, exported, provider):
    print({part: Manifest.read(eight).parts[part].int8_share for part in PARTS})
    assert median_likeness(eight, exported(DEMO_SOURCE), provider) >= 35


@pytest.mark.study
def test_the_median_call_is_within_4_percent_at_other_sizes_and_guidance(source, exported):
    calls, medians = [], []
    rounded, exact = (Inspector(exported(source, **each), "cpu") for each in (QDQ, {}))
    watched = Inspector(exported(source, **QDQ), "cpu", lambda *call: calls.append(call))

    def error(part, inputs):
        (actual,), (expected,) = (
            m.run(part, inputs, "model.onnx").values() for m in (rounded, exact)
        )
        return relative_error(actual, expected)

    sizes = ((64, 64), (200, 72), (64, 256), (256, 192), (88, 136), (256, 256))
    for each, (width, height), guidance in zip(REQUESTS, sizes, (1, 12, 3) * 2, strict=False):
        calls.clear()
        changes = {"width": width, "height": height, "guidance": guidance, "steps": 7}
        watched.generate(Request(**each | changes))
        for part in PARTS:
            own = [inputs for path, inputs in calls if path.parent.name == part]
            medians.append(np.median([error(part, inputs) for inputs in own]))
    print(np.round(np.reshape(medians, (-1, 2)).T * 100, 1))
    assert max(medians) <= 0.04


def test_8_bits_have_the_form_that_tensorrt_takes(eight):
    for part in PARTS:
        model = load_graph(eight, part)
        stored = {each.name: each for each in model.graph.initializer}
        assert model.opset_import[0].version == 20 and next(quantised_layers(model))
        for node, x, weight in quantised_layers(model):
            assert x.op_type == weight.op_type == "DequantizeLinear"
            for each in (x, weight):
                zero = numpy_helper.to_array(stored[each.input[2]])
                assert zero.dtype == np.int8 and not zero.any()
            axis = onnx.helper.get_node_attr_value(weight, "axis")
            assert axis == (0 if node.op_type == "Conv" else 1)
            assert stored[weight.input[1]].dims == [stored[weight.input[0]].dims[axis]]
            assert not stored[x.input[1]].dims


def test_openvino_runs_every_8_bit_layer_in_an_int8_kernel(eight):
    request = {"prompt": "a dog", "steps": 1, "guidance": 1}
    _, printed = draw_on("openvino", eight, [request], ONEDNN_VERBOSE="1")
    kernels = int8_kernels(printed)
    layers = [layer for part in PARTS for layer in quantised_layers(load_graph(eight, part))]
    print(f"{kernels} int8 kernels for {len(layers)} layers")
    assert kernels == len(layers) > 50


def test_16_bits_lie_on_both_sides_of_each_layer_and_shapes_are_static(sixteen):
    for part in PARTS:
        onnx.checker.check_model(sixteen / part / "model.onnx", full_check=True)
        model = load_graph(sixteen, part)
        types = {each.name: each.data_type for each in model.graph.initializer}
        readers = {node.input[0]: node for node in model.graph.node}
        assert model.opset_import[0].version == 21 and next(quantised_layers(model))
        for node, x, _ in quantised_layers(model):
            after = readers[node.output[0]]
            assert after.op_type == "QuantizeLinear"
            assert types[x.input[2]] == types[after.input[2]] == TensorProto.UINT16
        assert "Shape" not in operators(model)
        assert all(
            isinstance(size, int) for each in shapes(model.graph.input).values() for size in each
        )


def test_qnns_emulator_takes_every_16_bit_node(sixteen, demo):
    request = {"prompt": "a dog", "seed": 1, "steps": 2, "guidance": 1, "width": 64, "height": 64}
    (image,), printed = draw_on("qnn", sixteen, [request], {"soc_model": 60, "htp_arch": 73})
    assert re.findall("providers (.*)", printed)[1:] == ["QNNExecutionProvider"] * 2
    assert psnr(image, demo.generate(Request(**request)).image) >= 35


@pytest.mark.parametrize(("form", "side", "least"), [("eight", 128, 40), ("sixteen", 64, 35)])
def test_webgpu_draws_the_same(request, demo, webgpu, form, side, least):
    """Below the demo's own size, 8 bits give 29 to 38 dB on the CPU too, by seed and rounding."""
    expected = demo.generate("a dog", seed=1, steps=2, guidance=1, width=side, height=side)
    with Pipeline(request.getfixturevalue(form), provider=webgpu) as pipe:
        assert psnr(pipe.generate(expected.request).image, expected.image) >= least


def test_a_lora_applies_at_run_time(eight, demo):
    plain, expected = (demo.generate("a dog", seed=1, lora=lora).image for lora in ((), SUNSET))
    image = Pipeline(eight, provider="cpu").generate("a dog", seed=1, lora=SUNSET).image
    assert psnr(image, expected) >= 35 > psnr(image, plain)


@pytest.mark.parametrize(
    ("options", "bits"), [({}, 16), ({"activations": 8}, 8), ({"opset": 17}, 8)]
)
def test_16_bits_are_the_default_where_8_are_too_few(monkeypatch, caplog, options, bits):
    monkeypatch.setattr(int8, "ERROR_BUDGET", 0.005)  # the demo's 8 bits are off by 1%
    quick = {"only": "vae_decoder", "validate": "none", "slim": False}
    folder = export_model(DEMO_SOURCE, "out", **QDQ, **SMALL, **quick, **options)
    part = Manifest.read(folder).parts["vae_decoder"]
    assert part.activation_bits == bits and (part.int8_share > 0.5) == (bits == 16)
    assert part.opset == load_graph(folder, "vae_decoder").opset_import[0].version
    assert ("use `activations=16`" in caplog.text) == (bits == 8)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({**QDQ, "activations": 12}, "must be 8 or 16"),
        ({"precision": "int8", "activations": 8}, 'Add `precision="int8"` `target="portable"`'),
        ({**QDQ, "activations": 16, "opset": 17}, "need opset 21"),
        ({"precision": "fp16", "token_scaling": False}, 'Add `precision="fp16"` `target='),
        ({"precision": "fp16", "target": "portable", "token_scaling": False}, "has no effect"),
    ],
)
def test_conflicts_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        export_model(DEMO_SOURCE, "out", **options)


@pytest.mark.parametrize("form", ["eight", "sixteen"])
def test_lycoris_kinds_and_doras_work_in_it(request, form):
    folder = request.getfixturevalue(form)
    assert lycoris.read_back_error(folder, DEMO_SOURCE) < 0.03
    lycoris.assert_costs_no_precision(Pipeline(folder, provider="cpu"), DEMO_SOURCE)


def test_an_ip_adapter_changes_the_image_as_it_does_in_fp32(eight, small, exported):
    adapter = exported(small(ip_adapters.write) / "demo.bin", slim=False, validate="none")
    steered = REQUESTS[0] | {"ip_adapter": adapter, "ip_image": photo(64, 64)}
    rounded, plain = draw(eight, [steered, REQUESTS[0]])
    (exact,) = draw("demo", [steered])
    assert psnr(rounded, exact) >= 35 > psnr(plain, exact)
