"""Z-Image in fp16, bf16, int8 and int4, with outliers."""

import re
import shutil
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

from ortdiffusion import Pipeline
from ortdiffusion.export import ExportOptions, export_model
from ortdiffusion.export.contents import read_contents
from ortdiffusion.export.measure.fp16_peaks import measure_peaks
from ortdiffusion.export.plan import build_graph, make_plan
from ortdiffusion.export.precision import rotated, rounding
from ortdiffusion.export.precision.methods import LARGE_DENOISER
from ortdiffusion.export.sources.source import open_folder
from ortdiffusion.manifest import Manifest
from ortdiffusion.onnxgraph.builder import FLOAT
from ortdiffusion.onnxgraph.wiring import all_nodes
from ortdiffusion.runtime.engine.providers import PROVIDERS
from ortdiffusion.runtime.engine.selection import open_session
from tests.support import lycoris, oracle
from tests.support.checkpoints import edit_tensors
from tests.support.graphs import emulate_bf16, load_graph, matmul_errors, session, write_matmul
from tests.support.measures import psnr, relative_error
from tests.support.paths import edit_json
from tests.support.vocabularies import TURN_START_ID

SIDES = {"width": 80, "height": 48}
REQUEST = {"seed": 1, "steps": 4, **SIDES}


def inflate_transformer(tensors):
    for name, values in tensors.items():
        if name.endswith((".w1.weight", ".w3.weight", ".w2.weight")):
            values *= 2**8
        elif name.endswith(("to_v.weight", "to_out.0.weight")):
            values *= 2**18
        elif name.endswith("ffn_norm1.weight"):  # outliers that the next weights cancel
            values[::40] *= 1000
            for following in ("w1", "w3"):
                tensors[name.replace("ffn_norm1", f"feed_forward.{following}")][:, ::40] /= 1000


def inflate_encoder(tensors):
    tensors["model.embed_tokens.weight"][TURN_START_ID, :2] *= 1e5  # the template's first token
    tensors["model.layers.0.mlp.up_proj.weight"][::30] *= 2**17
    tensors["model.layers.0.mlp.down_proj.weight"][:, ::30] /= 2**17


@pytest.fixture(scope="module")
def inflated(z_image, tmp_path_factory):
    source = shutil.copytree(z_image, tmp_path_factory.mktemp("inflated") / "z-image")
    edit_tensors(source / "transformer", inflate_transformer)
    edit_tensors(source / "text_encoder", inflate_encoder)
    return source


def against_diffusers(folder, source, provider):
    with Pipeline(folder, provider=provider) as pipe:
        result = pipe.generate("Draw a dog", **REQUEST)
    latents, image = oracle.draw(oracle.cached(source), oracle.arguments(result.request))
    figures = relative_error(result.latents, latents), psnr(result.image, image)
    print("latent error {:.1e}, {:.1f} dB".format(*figures))
    return figures


def test_a_blanket_cast_of_the_inflated_model_overflows(inflated):
    transformer = oracle.load(inflated).transformer.half()
    latents, embeds = torch.randn(1, 16, 1, 4, 4).half(), torch.randn(1, 5, 32).half()
    with torch.no_grad():
        assert (
            not transformer(list(latents), torch.ones(1), list(embeds)).sample[0].isfinite().all()
        )


@pytest.mark.parametrize(
    "options",
    [
        {},
        # Portable, so that attention too runs on the adapter, even on lavapipe.
        {"target": "portable", "static": True, "sequence_length": 64, "width": 80, "height": 48},
    ],
)
def test_inflated_weights_survive_fp16_on_webgpu(inflated, webgpu, options):
    folder = export_model(inflated, "out", precision="fp16", validate="none", **options)
    error, likeness = against_diffusers(folder, inflated, webgpu)
    assert error < 1e-2 and likeness >= 35
    weights = load_graph(folder, "transformer").graph.initializer
    types = {tensor.name: tensor.data_type for tensor in weights}
    assert types["layers.0.feed_forward.w2.weight"] == onnx.TensorProto.FLOAT16


@pytest.mark.parametrize("sizes", [{}, {"static": True, "sequence_length": 64, **SIDES}])
def test_plain_fp16_keeps_in_fp32_only_what_would_overflow(z_image, webgpu, tmp_path, sizes):
    def inflate_one_block(tensors):
        inflate_transformer({n: v for n, v in tensors.items() if n.startswith("layers.0.")})

    source = shutil.copytree(z_image, tmp_path / "source")
    edit_tensors(source / "transformer", inflate_one_block)
    options = {"precision": "fp16", "target": "portable", "token_scaling": False, "slim": False}
    folder = export_model(source, "out", validate="none", **options, **sizes)
    error, likeness = against_diffusers(folder, source, webgpu)
    assert error < 1e-2 and likeness >= 35
    graph = load_graph(folder, "transformer").graph
    halves = {each.name for each in graph.initializer if each.data_type == onnx.TensorProto.FLOAT16}
    for layer in ("feed_forward.w2", "attention.to_v", "attention.to_out.0"):
        assert f"layers.1.{layer}.weight" in halves and f"layers.0.{layer}.weight" not in halves
    assert "ReduceL2" not in {node.op_type for node in graph.node}


def test_every_value_that_may_become_fp16_is_measured(z_image, tmp_path):
    """The measured graph is int8, and an unmeasured value would count as small."""
    source, cpu = open_folder(z_image), PROVIDERS["cpu"]
    options = ExportOptions(precision="fp16", target="portable", token_scaling=False)
    plan = make_plan(source, read_contents(source, options), options, cpu)
    peaks = measure_peaks(plan, tmp_path)["transformer"]
    graph = build_graph(plan, plan.parts["transformer"], plan.target)
    floats = {node.name for node in graph.nodes if graph.dtypes[node.name] == FLOAT}
    assert floats and not floats - graph.precise - peaks.keys()


@pytest.mark.parametrize(
    "sizes", [{}, {"static": True, "sequence_length": 64, "only": "transformer", **SIDES}]
)
def test_qdq_with_16_bit_activations_passes_validation(inflated, sizes):
    options = {"precision": "int8", "target": "portable", "activations": 16, "slim": False}
    folder = export_model(inflated, "out", **options, **sizes)
    manifest = Manifest.read(folder)
    print(manifest.validation.graph_errors)
    assert manifest.validation.graph_errors["transformer"] < 0.05
    for part in manifest.with_role("prompt", "step"):
        onnx.checker.check_model(folder / part / "model.onnx", full_check=True)
        model = load_graph(folder, part)
        assert {node.domain for node in model.graph.node} == {""}
        wide = [t.name for t in model.graph.initializer if t.data_type != onnx.TensorProto.INT8]
        assert not [name for name in wide if re.search(r"(_proj|to_.|to_out.0|w\d).weight$", name)]
    if not sizes:
        error, likeness = against_diffusers(folder, inflated, "cpu")
        assert error < 0.03 and likeness >= 35


def test_native_io_and_attention_too_sharp_for_fp16(z_image, tmp_path):
    def sharpen(tensors):
        tensors["layers.0.attention.norm_q.weight"] *= 2**17
        tensors["layers.0.attention.norm_k.weight"] /= 2**17

    source = shutil.copytree(z_image / "transformer", tmp_path / "sharp")
    edit_tensors(source, sharpen)
    options = {"precision": "fp16", "io_dtype": "native", "target": "portable", "slim": False}
    folder = export_model(source, "out", only="transformer", **options)
    graph = onnx.shape_inference.infer_shapes(load_graph(folder, "transformer")).graph
    values = (*graph.input, *graph.value_info, *graph.output)
    halves = {v.name for v in values if v.type.tensor_type.elem_type == onnx.TensorProto.FLOAT16}
    assert {
        "latent_model_input",
        "prompt_embeds",
        "sample",
        "layers.1.attention/attention",
    } <= halves
    assert not {"timestep", "layers.0.attention/attention"} & halves


def test_an_fp16_vae_is_measured_on_pictures(z_image, tmp_path, caplog):
    source = shutil.copytree(z_image, tmp_path / "half")
    edit_json(source / "vae" / "config.json", force_upcast=False)
    folder = export_model(source, "out", precision="fp16", validate="none", slim=False)
    assert {part.precision for part in Manifest.read(folder).parts.values()} == {"fp16"}
    assert "random inputs" not in caplog.text


def test_bf16_through_an_emulation(z_image, exported):
    folder = export_model(z_image, "out", precision="bf16", validate="none")
    manifest = Manifest.read(folder)
    assert manifest.providers == ["cpu", "cuda", "tensorrt"]
    assert lycoris.read_back_error(folder, z_image) < 0.005
    rng = np.random.default_rng(0)
    latents, embeds = (rng.standard_normal(s, np.float32) for s in ((1, 16, 1, 6, 6), (1, 9, 32)))
    inputs = {"latent_model_input": latents, "prompt_embeds": embeds, "timestep": np.float32([0.3])}
    ids = {"input_ids": np.arange(9, dtype=np.int32)[None]}
    for part, feeds in (("transformer", inputs), ("text_encoder", ids)):
        (actual,) = session(emulate_bf16(folder / part / "model.onnx")).run(None, feeds)
        exact = session(exported(z_image, precision="fp32") / part / "model.onnx")
        assert 1e-4 < relative_error(actual, exact.run(None, feeds)[0]) < 2e-2


@pytest.mark.parametrize(("precision", "bound"), [("int8", 0.02), ("int4", 0.2)])
def test_quantised_exports_survive_outliers(inflated, exported, precision, bound):
    folder = exported(inflated, precision=precision)
    assert against_diffusers(folder, inflated, "cpu")[0] < bound
    assert lycoris.read_back_error(folder, inflated) < bound
    manifest = Manifest.read(folder)
    assert manifest.validation.graph_errors["transformer"] > 1e-3, "it reports the cost"
    assert manifest.parts["vae_decoder"].precision == "bf16"
    graph = load_graph(folder, "transformer").graph
    matmul, providers = {"int8": ("MatMulIntegerToFloat", 1), "int4": ("MatMulNBits", 7)}[precision]
    assert len(manifest.providers) == providers
    assert sum(node.op_type == matmul for node in all_nodes(graph.node)) == 4 * 7
    quantised = [w.name for w in graph.initializer if w.data_type in (w.INT8, w.UINT8) and w.dims]
    assert len(quantised) == 4 * 7
    assert all(".attention." in name or ".feed_forward." in name for name in quantised)
    stored = (folder / "transformer" / "model.onnx.data").stat().st_size
    assert stored == pytest.approx(manifest.parts["transformer"].weight_bytes[precision], rel=0.05)


def test_static_int4_on_webgpu(inflated, webgpu):
    sizes = {"static": True, "sequence_length": 64, "width": 80, "height": 48}
    folder = export_model(inflated, "out", precision="int4", validate="none", **sizes)
    assert against_diffusers(folder, inflated, webgpu)[0] < 0.2


def test_the_cuda_graphs_of_fp32_match_diffusers(z_image, exported, cuda_graphs_on):
    folder = exported(z_image, precision="fp32")
    assert (folder / "transformer" / "stage.first.cuda.onnx").exists()
    error, likeness = against_diffusers(folder, z_image, cuda_graphs_on("cpu"))
    assert error < 1e-4 and likeness >= 70


def test_int4_for_cuda_survives_fp16_on_webgpu(inflated, exported, webgpu, cuda_graphs_on):
    folder = exported(inflated, precision="int4")
    assert (folder / "text_encoder" / "model.cuda.onnx").exists()
    with Pipeline(folder, provider=webgpu) as pipe:
        in_fp32 = pipe.generate("Draw a dog", **REQUEST)
    with Pipeline(folder, provider=cuda_graphs_on(webgpu)) as pipe:
        error = relative_error(pipe.generate(in_fp32.request).latents, in_fp32.latents)
    print(f"{error:.1e} from fp32 activations")
    assert 0 < error < 1e-2


@pytest.mark.parametrize(
    ("precision", "target", "matmul"),
    [("int8", "cuda", "MatMulNBits"), ("fp16", "portable", "MatMul")],
)
def test_other_targets_have_their_own_matmuls(z_image, precision, target, matmul):
    options = {"precision": precision, "target": target, "validate": "none", "slim": False}
    folder = export_model(z_image, "out", **options)
    nodes = load_graph(folder, "transformer").graph.node
    assert {n.op_type for n in nodes if "layers.0.feed_forward.w2.weight" in n.input} == {matmul}


@pytest.mark.parametrize(("precision", "bound"), [("int8", 0.025), ("int4", 0.14)])
def test_no_weights_or_tokens_overflow_a_quantised_matmul_for_cuda(precision, bound, webgpu):
    rng = np.random.default_rng(0)
    weight, x = (rng.standard_normal((n, 3840), np.float32) for n in (256, 8))
    weight[0], x[0] = 1, 1  # every term of this sum is as large as it can be
    weight *= np.float32(10.0 ** rng.integers(-6, 7, (len(weight), 1)))
    x *= np.float32(10.0 ** rng.integers(-6, 7, (len(x), 1)))
    x[1, 7] *= 1000
    write_matmul(LARGE_DENOISER[precision].by_target["cuda"], weight, x, Path("m.onnx"))
    matmul = open_session("m.onnx", PROVIDERS[webgpu], onnxruntime.SessionOptions())
    (actual,) = matmul.run(None, {"x": x})
    sizes = np.linalg.norm(weight, axis=1)  # so that small rows count too
    assert max(map(relative_error, actual / sizes, x @ weight.T / sizes)) < bound


@pytest.mark.parametrize(
    ("precision", "bound"), [("int8", 0.025), ("rotated", 0.025), ("int4", 0.14)]
)
def test_outliers_anywhere_cost_no_more_than_a_fixed_share(precision, bound, tmp_path, monkeypatch):
    rng = np.random.default_rng(0)
    for inputs in (10240, 3840, 64, 100, 520):
        weight, x = (rng.standard_normal((n, inputs), np.float32) for n in (300, 9))
        cancelled = rng.choice(inputs, 3)
        weight[:, cancelled] /= 1000
        x[:, cancelled] *= 1000
        x[0, rng.choice(inputs)] *= 1000
        weight[:, 5], weight[7] = 0, 0
        assert max(matmul_errors(precision, weight, x, tmp_path)) < bound
    for module in rotated, rounding:
        monkeypatch.setattr(module, "channel_sizes", lambda weight: torch.ones(weight.shape[1]))
    assert max(matmul_errors(precision, weight, x, tmp_path)) > 2 * bound, "without the balancing"
