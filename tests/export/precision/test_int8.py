"""Calibrated int8, for UNets and VAE decoders."""

import functools
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from ortdiffusion import Pipeline
from ortdiffusion.errors import ExportError, InputError
from ortdiffusion.export import export_model, validate
from ortdiffusion.export.layers import Layers
from ortdiffusion.export.measure import int8
from ortdiffusion.export.precision import calibrated
from ortdiffusion.export.precision.calibrated import (
    Scheme,
    Watch,
    channels_last,
    round_layer,
)
from ortdiffusion.export.precision.int8_layers import CalibratedMatmul
from ortdiffusion.export.precision.qdq import UnfusedMatmul
from ortdiffusion.manifest import Manifest
from ortdiffusion.onnxgraph.builder import Graph
from ortdiffusion.runtime.engine.providers import providers_for
from tests.support import lycoris
from tests.support.checkpoints import edit_tensors
from tests.support.graphs import load_graph, operators, run_graph
from tests.support.measures import (
    draw_subjects,
    median_psnr,
    psnr,
    relative_error,
    share_recognised,
)
from tests.support.paths import DEMO_SOURCE, SUNSET, edit_json, read_json

BLOCK = "mid_block.attentions.0.transformer_blocks.0"
ONLY_UNET = {"only": "unet", "precision": "int8", "slim": False, "validate": "none"}


@pytest.fixture(scope="module")
def folder(exported):
    return exported(DEMO_SOURCE, precision="int8")


def int8_layers(folder, part):
    tensors = load_graph(folder, part).graph.initializer
    return {t.name.partition(".weight")[0] for t in tensors if t.data_type == t.INT8 and t.dims}


@pytest.mark.parametrize(("options", "least"), [({}, 42), ({"fast": True}, 30)])
def test_the_demo_keeps_its_pictures(folder, options, least):
    images = draw_subjects(folder, **options)
    print(f"int8 {options}: {median_psnr(images):.1f} dB, {share_recognised(images):.0%} subjects")
    assert median_psnr(images) >= least
    assert share_recognised(images) >= 0.9


def test_the_share_and_the_likeness_are_reported(folder, cli):
    manifest = Manifest.read(folder)
    precisions = [part.precision for part in manifest.parts.values()]
    assert precisions == ["fp32", "int8", "int8", "bf16"]
    assert manifest.providers == ["cpu", "openvino"]
    assert 0.9 < (unet := manifest.parts["unet"]).int8_share < 1
    assert manifest.validation.image.psnr >= 35
    described = " ".join(cli("info", folder)[1].split())
    assert f"of the work, ort, opset 20, a usual call is off by {unet.int8_error:.1%}" in described
    assert operators(load_graph(folder, "unet")) >= {"QLinearConv", "MatMulIntegerToFloat"}
    assert "Scan" in operators(load_graph(folder, "vae_decoder"))


def test_an_older_export_without_openvinos_graphs_runs_only_on_the_cpu(folder):
    older = Path(shutil.copytree(folder, "older"))
    files = read_json(older / "ortdiffusion.json")["files"]
    kept = {name: each for name, each in files.items() if ".unfused." not in name}
    edit_json(older / "ortdiffusion.json", files=kept, format_version=1)
    assert providers_for(Manifest.read(older).parts.values()) == ["cpu"]


def test_a_row_does_not_depend_on_its_batch(folder):
    model, rng = Pipeline(folder, provider="cpu")._model, np.random.default_rng(0)
    inputs = {
        "sample": rng.standard_normal((2, 4, 16, 16)) * [[[[1]]], [[[50]]]],
        "timestep": np.array([500.0, 20]),
        "encoder_hidden_states": rng.standard_normal((2, 9, 64)),
    }
    calm = {name: values[[0, 0]] for name, values in inputs.items()}
    beside_outliers, beside_itself = (model.run("unet", x)["out_sample"][0] for x in (inputs, calm))
    assert relative_error(beside_outliers, beside_itself) < 1e-6


def test_outlier_channels_cost_little(demo, folder):
    """Activations a thousand times the rest, which the next layer's weights scale down again."""

    def inflate_unet(tensors):
        for kind in ("weight", "bias"):
            tensors[f"{BLOCK}.ff.net.0.proj.{kind}"][[3, 40]] *= 1000
            tensors[f"{BLOCK}.norm1.{kind}"][[5, 9]] *= 1000
        tensors[f"{BLOCK}.ff.net.2.weight"][:, [3, 40]] /= 1000
        for name in "qkv":
            tensors[f"{BLOCK}.attn1.to_{name}.weight"][:, [5, 9]] /= 1000

    source = Path(shutil.copytree(DEMO_SOURCE, "source"))
    edit_tensors(source / "unet", inflate_unet)
    inflated = export_model(source, "out", precision="int8", provider="cpu", validate="none")
    assert int8_layers(inflated, "unet") == int8_layers(folder, "unet")
    result = Pipeline(inflated, provider="cpu").generate("Draw a dog", seed=1, steps=20)
    assert psnr(result.image, demo.generate(result.request).image) >= 35


def test_layers_that_outliers_would_ruin_stay_in_fp32(small):
    """A huge constant in one channel, which a later layer takes out again."""
    name, resnet = "up_blocks.0.attentions.0.transformer_blocks.0", "decoder.up_blocks.1.resnets.0"

    def inflate_unet(tensors):
        tensors[f"{name}.norm3.bias"][0] += 1000
        tensors[f"{name}.ff.net.0.proj.bias"] -= (
            1000 * tensors[f"{name}.ff.net.0.proj.weight"][:, 0]
        )

    def inflate_vae(tensors):
        # A whole group; at 1000, torch's own norm would lose it. A bias is never rounded.
        tensors["decoder.up_blocks.0.resnets.0.conv1.bias"][:4] += 250
        weight = tensors[f"{resnet}.conv1.weight"][:, 0]
        weight *= torch.nn.functional.pad(torch.ones(1, 1), [1] * 4)  # so padding doesn't show
        tensors[f"{resnet}.norm1.bias"][0] += 10_000
        tensors[f"{resnet}.conv1.bias"] -= 10_000 * weight[:, 1, 1]

    source = Path(shutil.copytree(small("sdxl"), "source"))
    edit_tensors(source / "unet", inflate_unet)
    edit_tensors(source / "vae", inflate_vae)
    out = export_model(source, "out", precision="int8", provider="cpu")
    manifest = Manifest.read(out)
    assert max(manifest.validation.graph_errors.values()) <= 0.05
    assert min(manifest.parts[part].int8_share for part in ("unet", "vae_decoder")) > 0.1
    assert f"{name}.ff.net.0.proj" not in int8_layers(out, "unet")
    assert f"{resnet}.conv1" not in int8_layers(out, "vae_decoder")


@pytest.mark.parametrize("kind", ["conv", "row-conv", "fixed", "per-token"])
@pytest.mark.parametrize("matmul", [CalibratedMatmul, UnfusedMatmul])
def test_the_graph_computes_what_calibration_assumed_and_never_saturates(kind, matmul):
    torch.manual_seed(0)
    is_conv = kind in calibrated.CONVOLUTIONS
    module = torch.nn.Conv2d(34, 16, 3, padding=1) if is_conv else torch.nn.Linear(34, 16)
    root = torch.nn.Sequential(module).requires_grad_(False)
    module.weight[:8] = module.weight[:8].abs() + 0.1  # large pairs, of one sign
    x = torch.rand(2, 34, 5, 6) if is_conv else torch.rand(2, 7, 34)
    watch = Watch(root, ["0"])
    with watch.running():
        expected = module(x)

    def read(name):
        return root.get_parameter(name).numpy()

    graph = Graph("test", 20, fused=True)
    scheme = Scheme({"0": kind}, watch.ranges, 1)
    layers = Layers(graph, root, read, functools.partial(matmul, scheme=scheme))
    y = (layers.conv if is_conv else layers.linear)(module, graph.input("x", x.shape))
    graph.output("y", y, expected.shape)
    actual = torch.from_numpy(run_graph(graph, x=x.numpy()))
    rounded = round_layer(kind, module.weight, module.bias, watch.ranges["0"])
    assert (rounded.weight[:, 0::2].int() + rounded.weight[:, 1::2]).abs().max() <= 128
    simulated = rounded.simulate(module, channels_last(module, x))
    if matmul is CalibratedMatmul or not is_conv:  # the other doesn't round a convolution's output
        assert relative_error(channels_last(module, actual), simulated) < 5e-4
    assert relative_error(actual, expected) < 0.01
    if kind != "fixed":  # one image far beyond what calibration saw, beside a usual one
        x[0] *= 30
        actual, expected = torch.from_numpy(run_graph(graph, x=x.numpy())), module(x)
        assert max(map(relative_error, actual, expected)) < 0.01


def test_a_decoders_outputs_never_clip_and_one_peak_costs_only_its_own_rows():
    torch.manual_seed(0)
    module = torch.nn.Conv2d(32, 16, 3, padding=1).requires_grad_(False)
    root = torch.nn.Sequential(module)
    watch, x = Watch(root, ["0"]), torch.rand(2, 32, 12, 7)
    with watch.running():
        module(x)
    x[0, :, 3:6, 2:5] = (module.weight[0] > 0).float()  # within the inputs' range, but in step
    x[1, 5, 10, 3] = 1000

    graph, scheme = Graph("test", 20, fused=True), Scheme({"0": "row-conv"}, watch.ranges, 1)
    matmul = functools.partial(CalibratedMatmul, scheme=scheme)
    layers = Layers(graph, root, lambda name: root.get_parameter(name).numpy(), matmul)
    graph.output("y", layers.conv(module, graph.input("x", x.shape)), (2, 16, 12, 7))
    actual, expected = run_graph(graph, x=x.numpy()), module(x).numpy()
    assert expected[0, 0, 4, 3] > 3 * watch.ranges["0"].output_high.max()
    assert actual[0, 0, 4, 3] == pytest.approx(expected[0, 0, 4, 3], rel=0.01)
    assert relative_error(actual[1, :, :9], expected[1, :, :9]) < 0.01


def test_a_graph_that_misses_on_held_out_runs_is_written_again(folder, monkeypatch, caplog):
    """Ranges that clip, and an estimate that overlooks it."""
    monkeypatch.setattr(calibrated, "_HEADROOM", 0.6)
    monkeypatch.setattr(int8, "ERROR_BUDGET", 1)
    caplog.set_level("INFO", "ortdiffusion")
    out = export_model(DEMO_SOURCE, "out", **ONLY_UNET)
    assert "Writing unet again" in caplog.text
    assert set() < int8_layers(out, "unet") < int8_layers(folder, "unet")
    assert Manifest.read(out).parts["unet"].int8_error <= validate.HELD_OUT_BOUND


def test_a_graph_that_misses_in_validation_is_written_again(small, monkeypatch, caplog):
    monkeypatch.setitem(validate.ERROR_BOUNDS, "int8", 0.004)
    caplog.set_level("INFO", "ortdiffusion")
    out = export_model(small("sd15"), "out", precision="int8", provider="cpu", slim=False)
    manifest = Manifest.read(out)
    manifest.check_files(out, hashes=True)
    assert caplog.text.count("Running the reference") == 1 < caplog.text.count("Running the export")
    assert max(manifest.validation.graph_errors.values()) <= 0.004
    assert manifest.parts["unet"].int8_share > 0 and manifest.kind == "text-to-image"


def test_it_fails_only_once_no_int8_layer_is_left(small, monkeypatch, caplog):
    monkeypatch.setitem(validate.ERROR_BOUNDS, "int8", 1e-12)
    with pytest.raises(ExportError, match="differs from torch"):
        export_model(small("sd15"), "out", **ONLY_UNET | {"validate": "quick"})
    assert "No layer of the unet can be int8" in caplog.text


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("sd15", {"static": True, "width": 88, "height": 56, "batch": 2}),
        ("sd21", {"cfg": "if", "scalar_timestep": True, "opset": 14, "external_data": False}),
        ("lcm", {"slim": False}),
    ],
)
def test_other_kinds_of_export(small, name, options):
    out = export_model(small(name), "out", precision="int8", provider="cpu", **options)
    for part in map(Manifest.read(out).parts.get, ("unet", "vae_decoder")):
        assert part.int8_share > 0.1 and 0 < part.int8_error <= validate.HELD_OUT_BOUND
    # OpenVINO's graphs need a data file to share.
    assert ("openvino" in Manifest.read(out).providers) == options.get("external_data", True)


def test_a_network_that_cannot_draw_is_refused():
    with pytest.raises(InputError, match="a model that can generate"):
        export_model(DEMO_SOURCE / "unet", "out", only="unet", precision="int8")


def test_the_trained_lora_works_in_int8(demo, folder):
    pipe = Pipeline(folder, provider="cpu", lora_folder=SUNSET.parent)
    own = [(255, 255, 255), (150, 200, 250), (170, 225, 160), (250, 190, 210)]
    backgrounds = np.array([[(120, 70, 170), (255, 160, 60)], *([each] * 2 for each in own)])
    for seed, subject in enumerate(("dog", "frog", "rocket")):
        image = pipe.generate(f"Draw a {subject} <lora:sunset>", seed=seed).image
        corners = np.asarray(image, float)[[2, -3], :12].mean(1)
        assert np.abs(backgrounds - corners).sum((1, 2)).argmin() == 0
        assert psnr(image, demo.generate(f"Draw a {subject}", seed=seed, lora=SUNSET).image) >= 30


def test_lycoris_kinds_and_doras_work_in_int8(folder):
    assert lycoris.read_back_error(folder, DEMO_SOURCE) < 0.03
    lycoris.assert_costs_no_precision(Pipeline(folder, provider="cpu"), DEMO_SOURCE)
