"""Upscalers' files and graphs, against plain torch."""

from functools import partial

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import ortdiffusion
from ortdiffusion.errors import InputError, ModelError
from ortdiffusion.export import export_model
from ortdiffusion.manifest import GRAPH_FILE, Manifest
from ortdiffusion.onnxgraph import reading
from ortdiffusion.runtime.inspector import Inspector
from ortdiffusion.runtime.kernels.fusion import fuse
from tests.support import upscalers
from tests.support.kernels import require_kernels
from tests.support.measures import psnr, relative_error
from tests.support.paths import read_shapes
from tests.support.pictures import photo
from tests.support.reading import checked
from tests.support.upscalers import compact, esrgan, save, with_old_names, with_trunk_names

QUICK = {"slim": False, "validate": "none", "provider": "cpu", "precision": "fp32"}
IMAGES = np.random.default_rng(0).random((2, 3, 12, 20), np.float32)
OLD_FORMAT = {"_use_new_zipfile_serialization": False}


def prefixed(prefix, weights):
    return {prefix + name: tensor for name, tensor in weights.items()}


def error_of(folder, weights, provider="cpu"):
    actual = Inspector(folder, provider).run("upscaler", {"image": IMAGES}, GRAPH_FILE)["upscaled"]
    expected = upscalers.run(weights, torch.from_numpy(IMAGES))
    return relative_error(actual, expected)


@pytest.mark.parametrize(
    ("weights", "rename", "scale"),
    [
        (esrgan(), dict, 4),
        (esrgan(blocks=1, unshuffle=2), dict, 2),
        (esrgan(blocks=1, unshuffle=4), dict, 1),
        (esrgan(blocks=1, doublings=3), dict, 8),
        (esrgan(), with_trunk_names, 4),
        (esrgan(blocks=1, doublings=1), with_trunk_names, 2),
        (esrgan(blocks=3), with_old_names, 4),
        (esrgan(blocks=1, doublings=0), with_old_names, 1),
        (esrgan(blocks=1, doublings=1), with_old_names, 2),
        (esrgan(blocks=1, doublings=3, features=8), with_old_names, 8),
        (compact(), dict, 4),
        (compact(blocks=1, scale=3), dict, 3),
        (compact(scale=1), dict, 1),
    ],
)
def test_each_architecture_naming_and_scale_matches_torch(weights, rename, scale, tmp_path):
    folder = export_model(save(tmp_path / "a.pth", rename(weights)), "export", **QUICK)
    assert error_of(folder, weights) < 1e-5
    result = ortdiffusion.upscale(photo(21, 14), folder, provider="cpu")
    assert (result.scale, result.image.size) == (scale, (21 * scale, 14 * scale))
    assert psnr(result.image, upscalers.upscale(weights, photo(21, 14))) > 70


def test_an_old_esrgan_that_is_named_3x_enlarges_by_three(tmp_path):
    weights = esrgan(blocks=1, doublings=1)
    file = save(tmp_path / "3x_Comics_150k.pth", with_old_names(weights))
    folder = export_model(file, "export", provider="cpu", slim=False)
    result = ortdiffusion.upscale(photo(21, 14), folder, provider="cpu")
    assert (result.scale, result.image.size) == (3, (63, 42))
    assert psnr(result.image, upscalers.upscale(weights, photo(21, 14), upsampler=3)) > 70


def test_only_a_name_that_gives_the_scale_counts_and_only_where_the_tensors_cannot_tell(tmp_path):
    def scale_of(name, doublings=1):
        file = save(tmp_path / f"{name}.pth", esrgan(blocks=1, doublings=doublings))
        return checked(file, "upscaler").interface()["scale"]

    threes = ["3xLineArt", "RRDB_PSNR_x3", "BSRGANx3", "anime-3X", "3x_from_2x"]
    twos = ["2x_from_3x", "remix3", "conv3x3", "net_x32", "v3x_x2", "13x"]
    assert [*map(scale_of, threes + twos)] == [3] * len(threes) + [2] * len(twos)
    assert scale_of("3x_sharp", doublings=2) == 4


def test_the_command_exports_and_validates_a_hub_file(cli, hub, tmp_path):
    hub.repositories["some/upscalers"] = upscalers.write_x2(tmp_path / "repository").parent
    status, _, messages = cli("export", "some/upscalers", "--provider", "cpu")
    assert status == 2
    assert "some/upscalers/small-x2.pth" in messages
    status, _, messages = cli("export", "some/upscalers/small-x2.pth", "--provider", "cpu")
    assert status == 0, messages
    manifest = Manifest.read(folder := tmp_path / "models" / "small-x2")
    assert (manifest.kind, manifest.family) == ("upscaler", None)
    assert [part.role for part in manifest.parts.values()] == ["upscale"]
    assert manifest.validation
    assert error_of(folder, esrgan(unshuffle=2)) < 1e-5


@pytest.mark.parametrize("weights", [esrgan(blocks=1, unshuffle=2), compact()])
def test_the_portable_target_at_the_oldest_opset(weights, tmp_path):
    file = save(tmp_path / "a.pth", weights)
    folder = export_model(file, "export", **QUICK | {"target": "portable", "opset": 14})
    assert error_of(folder, weights) < 1e-5


@pytest.mark.parametrize("weights", [esrgan(blocks=1, unshuffle=2), compact()])
def test_the_channels_last_graph_for_cuda(weights, tmp_path):
    """Spelt out in standard operators, which the CPU has."""
    from ortdiffusion.export.layers.tuned import CudaLayers
    from ortdiffusion.export.networks import Sizes
    from ortdiffusion.onnxgraph.builder import Graph
    from ortdiffusion.runtime.engine.selection import onnxruntime

    network = checked(save(tmp_path / "a.pth", weights), "upscaler")
    graph = network.build(Graph("upscaler", 17, fused=False, for_cuda=True), Sizes(), CudaLayers)
    session = onnxruntime().InferenceSession(graph.to_model().SerializeToString())
    (actual,) = session.run(
        None, {"image": IMAGES} | {n: w.load() for n, w in graph.weights.items()}
    )
    assert relative_error(actual, upscalers.run(weights, torch.from_numpy(IMAGES))) < 1e-5


@pytest.mark.parametrize("make", [partial(esrgan, unshuffle=2), compact])
def test_fp16_survives_activations_past_its_range(make, webgpu, tmp_path):
    weights = make(blocks=1)
    large, after = ("body.2", "body.4") if make is compact else ("conv_hr", "conv_last")
    for kind in ("weight", "bias"):
        weights[f"{large}.{kind}"][:4] *= 3e5
    weights[f"{after}.weight"][:, :4] /= 3e5
    folder = export_model(
        save(tmp_path / "a.pth", weights), "export", **QUICK | {"precision": "fp16"}
    )
    part = Manifest.read(folder).parts["upscaler"]
    assert (part.precision, part.nodes_kept_in_fp32 > 0) == ("fp16", True)
    assert 1e-5 < error_of(folder, weights, webgpu) < 5e-3


GOOD, OTHER = esrgan(blocks=1), esrgan(blocks=1, seed=1)


@pytest.mark.parametrize(
    ("name", "content", "options"),
    [
        ("both.pth", {"params": OTHER, "params_ema": GOOD}, {}),
        ("plain.pt", {"params": GOOD, "iter": 5}, {}),
        ("settings.pth", {"params": {"rate": 0.1}, **GOOD}, {}),
        ("old.pth", with_old_names(GOOD), OLD_FORMAT),
        ("parallel.pth", prefixed("module.", with_old_names(GOOD)), OLD_FORMAT),
        (
            "mm.pth",
            {"state_dict": prefixed("generator.", GOOD) | {"discriminator.a": torch.ones(1)}},
            {},
        ),
        ("plain.safetensors", with_old_names(GOOD), None),
        ("both.safetensors", prefixed("params.", OTHER) | prefixed("params_ema.", GOOD), None),
    ],
)
def test_files_as_trainers_and_converters_save_them(name, content, options, tmp_path):
    path = tmp_path / name
    save_file(content, path) if options is None else save(path, content, **options)
    network = checked(path, "upscaler")
    assert network.shapes().keys() == GOOD.keys()
    for parameter, tensor in GOOD.items():
        np.testing.assert_array_equal(network.weights.read(parameter), tensor)


@pytest.mark.parametrize("listing", ["esrgan-x4", "realesrgan-x4"])
def test_the_published_names(checkpoint_keys, listing, tmp_path):
    shapes = read_shapes(checkpoint_keys / "derived" / f"{listing}.txt")
    tensors = {
        name: torch.full([], n).float().expand(s) for n, (name, s) in enumerate(shapes.items())
    }
    network = checked(save(tmp_path / "a.pth", tensors), "upscaler")
    assert network.interface()["scale"] == 4
    assert sum(map(np.prod, network.shapes().values())) == 16_697_987
    # Both list the layers in the order in which they run.
    assert [network.weights.read(name).flat[0] for name in network.shapes()] == list(
        range(len(shapes))
    )


def named(*names):
    return {name: torch.ones(4, 4, 3, 3) for name in names}


def without(weights, pattern):
    return {name: tensor for name, tensor in weights.items() if pattern not in name}


SWIN = named("conv_first.weight", "layers.0.residual_group.blocks.0.attn.qkv.weight")
OLD = with_old_names(GOOD)
SHUFFLING = {
    n.replace("model.3.", "model.2.").replace("model.6.", "model.5."): t for n, t in OLD.items()
}


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        (SWIN, "of SwinIR.* Use an ESRGAN"),
        (SWIN | named("layers.0.residual_group.overlap_attn.qkv.weight"), "of HAT"),
        (named("conv_1.sk.weight", "block_1.c1_r.sk.weight"), "of SPAN"),
        (OLD | named("model.1.sub.0.RDB1.conv1x1.weight"), r"of ESRGAN\+"),
        (named("conv0.weight", "conv1.weight_orig"), "is a discriminator"),
        (SHUFFLING, "upsamples by pixel shuffle"),
        (esrgan(blocks=1, colours=1), "from 1 to 1 channels, and only RGB"),
        (esrgan(blocks=1, colours=4, unshuffle=2), "from 4 to 4 channels"),
        (esrgan(blocks=1, doublings=0, unshuffle=2), "shrinks its image"),
        (compact(colours=1), "from 1 to 1 channels"),
        (without(compact(blocks=0), "body.1."), "without PReLU"),
        (without(compact(), "body.8."), "without its end"),
        (without(GOOD, "conv_last"), "among other layers"),
        (without(GOOD, "rdb2.conv3"), r"lack body\.0\.rdb2\.conv3.* Use an ESRGAN"),
        (GOOD | named("attention.weight"), "unexpected tensors.*attention.weight"),
    ],
)
def test_other_networks_are_refused_with_the_cause(weights, message, tmp_path):
    with pytest.raises(ModelError, match=message):
        export_model(save(tmp_path / "a.pth", {"params": weights}), "export", **QUICK)
    assert not (tmp_path / "export").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"precision": "int8"}, "Use fp32 or fp16 or bf16"),
        ({"static": True}, "no effect on this upscaler"),
    ],
)
def test_options_that_dont_apply_are_refused(small, options, message):
    with pytest.raises(InputError, match=message):
        export_model(small(upscalers.write), "export", **QUICK | options)


@pytest.mark.parametrize(
    "weights",
    [esrgan(features=32, growth=16), esrgan(blocks=1, unshuffle=2), compact(8, features=32)],
    ids=["x4", "x2", "compact"],
)
def test_the_cpu_takes_bf16_on_the_kernels_and_stays_within_45_db(weights, real_auto, tmp_path):
    require_kernels()
    folder = export_model(save(tmp_path / "a.pth", weights), "export", provider="cpu")
    assert Manifest.read(folder).parts["upscaler"].precision == "bf16"
    image, graph = photo(70, 45), folder / "upscaler/model.kernels.onnx"
    expected = upscalers.upscale(weights, image)
    fused = ortdiffusion.upscale(image, folder, provider="cpu").image
    assert psnr(fused, expected) > 45
    plain = ortdiffusion.upscale(image, folder, provider="cpu", kernels=False).image
    assert psnr(plain, expected) > max(psnr(fused, expected) - 0.1, 45), "it rounds only weights"
    with reading(graph) as file:
        fuse(file, threads=1)
        unfused = [node.name for node in file.model.graph.node if "Relu" in node.op_type]
        assert "Concat" not in {node.op_type for node in file.model.graph.node}
    assert all(name.startswith("conv_up") for name in unfused)


def test_an_upscaler_that_bf16_would_harm_is_written_in_fp32(tmp_path, caplog):
    weights = compact(features=32)
    weights["body.0.bias"] += 300  # which the next layer takes away again
    weights["body.2.weight"] -= weights["body.2.weight"].mean(1, keepdim=True)
    folder = export_model(
        save(tmp_path / "a.pth", weights), "export", provider="cpu", precision="bf16"
    )
    assert Manifest.read(folder).parts["upscaler"].precision == "fp32"
    assert "bf16 isn't exact enough" in caplog.text
