import re
import shutil
from pathlib import Path

import onnx
import pytest

from ortdiffusion import Pipeline
from ortdiffusion.errors import GenerationError
from ortdiffusion.export import build, export_model
from ortdiffusion.manifest import Manifest
from ortdiffusion.runtime.library import DEMO_FOLDER
from tests.support import lycoris
from tests.support.checkpoints import edit_tensors
from tests.support.graphs import emulate_cuda, fp16_peaks, load_graph, session
from tests.support.loras import random_factors, write_peft
from tests.support.measures import psnr, relative_error
from tests.support.paths import DEMO_SOURCE, SUNSET, edit_json
from tests.support.pictures import as_pixels, photo

FLOAT, FLOAT16 = onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16
BLOCK = "mid_block.attentions.0.transformer_blocks.0"


def types_of(model):
    """Each value's type. Fused attention is unknown to onnx, and keeps that of its input."""
    for node in model.graph.node:
        if node.op_type == "MultiHeadAttention":
            node.CopyFrom(onnx.helper.make_node("Identity", node.input[:1], node.output, node.name))
    graph = onnx.shape_inference.infer_shapes(model).graph
    values = (*graph.input, *graph.value_info, *graph.output)
    return {value.name: value.type.tensor_type.elem_type for value in values}


def test_what_stays_in_fp32(exported):
    folder = exported(DEMO_SOURCE, precision="fp16")
    model = load_graph(folder, "unet")
    types = types_of(model)
    weights = {tensor.name: tensor.data_type for tensor in model.graph.initializer}
    assert {types[name] for name in ("sample", "timestep", "out_sample")} == {FLOAT}
    assert weights["time_embedding.linear_2.weight"] == FLOAT
    for kinds, expected in ((("Sin", "InstanceNormalization"), FLOAT), (("Conv",), FLOAT16)):
        assert {types[n.output[0]] for n in model.graph.node if n.op_type in kinds} == {expected}
    sizes = [(f / "unet/model.onnx.data").stat().st_size for f in (folder, exported(DEMO_SOURCE))]
    assert sizes[0] < 0.6 * sizes[1]


def test_fp32_on_webgpu_is_exact_whatever_the_adapters_attention(demo, webgpu):
    result = Pipeline("demo", provider=webgpu).generate("Draw a dog", seed=1, steps=2)
    assert relative_error(result.latents, demo.generate(result.request).latents) < 1e-4


def test_the_demo_on_webgpu_is_within_35_db(exported, demo, webgpu):
    with Pipeline(exported(DEMO_SOURCE, precision="fp16"), provider=webgpu) as pipe:
        result = pipe.generate("Draw a dog", seed=1, steps=20)
    likeness = psnr(result.image, demo.generate(result.request).image)
    print(f"fp16 on WebGPU: {likeness:.1f} dB")
    assert likeness >= 35


@pytest.fixture(scope="module")
def inflated(tmp_path_factory):
    """The demo with activations far past 65,504, which later layers scale down again."""

    def inflate_unet(tensors):
        for kind in ("weight", "bias"):
            values = tensors[f"{BLOCK}.ff.net.0.proj.{kind}"]
            values[: len(values) // 2] *= 2**17
        tensors[f"{BLOCK}.ff.net.2.weight"] /= 2**17

    def inflate_vae(tensors):
        for kind in ("weight", "bias"):
            tensors[f"decoder.up_blocks.1.resnets.0.conv1.{kind}"] *= 2**16

    source = shutil.copytree(DEMO_SOURCE, tmp_path_factory.mktemp("inflated") / "demo")
    edit_tensors(source / "unet", inflate_unet)
    edit_tensors(source / "vae", inflate_vae)
    return source


def test_inflated_weights_survive(inflated, demo, webgpu):
    # Portable, so that attention too runs on the adapter, even on lavapipe.
    folder = export_model(inflated, "out", precision="fp16", target="portable", validate="none")
    kept = {name: part.nodes_kept_in_fp32 for name, part in Manifest.read(folder).parts.items()}
    assert 0 < kept["unet"] < 12 and kept["vae_decoder"] == kept["text_encoder"] == 0
    result = Pipeline(folder, provider=webgpu).generate("Draw a dog", seed=1, steps=4)
    assert psnr(result.image, demo.generate(result.request).image) >= 35


def test_a_blanket_cast_of_them_gives_nan(inflated, webgpu, monkeypatch):
    monkeypatch.setattr(build, "measure_peaks", lambda *arguments: {})
    folder = export_model(inflated, "out", precision="fp16", validate="none", slim=False)
    with pytest.raises(GenerationError, match="produced NaN"):
        Pipeline(folder, provider=webgpu).generate("Draw a dog", seed=1, steps=2)


def test_scores_hidden_in_fused_attention_are_measured(small, tmp_path):
    def inflate(tensors):
        for name in ("to_q", "to_k"):
            tensors[f"{BLOCK}.attn1.{name}.weight"] *= 200

    source = shutil.copytree(small("sd15"), tmp_path / "sharp")
    edit_tensors(source / "unet", inflate)
    folder = export_model(source, "out", only="unet", precision="fp16", validate="none", slim=False)
    types = types_of(load_graph(folder, "unet"))
    assert types[f"{BLOCK}.attn1/attention"] == FLOAT
    assert types[f"{BLOCK}.attn2/attention"] == FLOAT16


def test_a_unets_margin_is_for_its_own_size_and_not_the_measured_one(small, monkeypatch):
    measure, found = build.measure_peaks, []
    monkeypatch.setattr(build, "measure_peaks", lambda *given: found.append(measure(*given)) or {})
    source = shutil.copytree(small("sd15"), Path("source"))
    for side in (32, 128):  # both are measured at 256 x 256
        edit_json(source / "unet" / "config.json", sample_size=side)
        export_model(source, str(side), only="unet", precision="fp16", validate="none", slim=False)
    for name, growth in (("mid_block.resnets.0/Add", 4), (f"{BLOCK}.attn1/attention/scores", 1)):
        assert found[1]["unet"][name] == pytest.approx(growth * found[0]["unet"][name], rel=1e-3)


def test_sdxl_with_native_io_and_an_encoder_that_must_stay_fp32(small, webgpu):
    options = {"io_dtype": "native", "cfg": "if", "provider": webgpu}
    folder = export_model(small("sdxl"), "out", **options)
    parts = Manifest.read(folder).parts
    precisions = [parts[name].precision for name in ("unet", "vae_decoder", "vae_encoder")]
    assert precisions == ["fp16", "fp16", "fp32"]
    graph = load_graph(folder, "unet").graph
    types = {v.name: v.type.tensor_type.elem_type for v in (*graph.input, *graph.output)}
    assert [types[name] for name in ("sample", "out_sample", "timestep")] == [
        FLOAT16,
        FLOAT16,
        FLOAT,
    ]


def test_a_bare_part_says_that_its_ranges_are_not_from_real_steps(small, caplog):
    export_model(small("sd15") / "vae", "vae", only="vae_decoder", precision="fp16")
    assert "random inputs" not in caplog.text
    export_model(small("sd15") / "unet", "unet", only="unet", precision="fp16")
    assert "random inputs" in caplog.text


@pytest.mark.parametrize("target", ["portable", "ort", "cuda"])
@pytest.mark.parametrize("part", ["vae_decoder", "vae_encoder"])
def test_a_vaes_large_values_are_rescaled_in_every_graph(part, target, tmp_path):
    """With values beyond fp16's range throughout, and a norm that its epsilon decides."""

    def inflate(tensors):
        for name, values in tensors.items():
            if re.search(r"(samplers.0.conv|_blocks.1.resnets.0.conv1)\.", name):
                values *= 300
        for kind in ("weight", "bias"):
            tensors[f"{part[4:]}.conv_in.{kind}"] *= 1e-3

    source = shutil.copytree(DEMO_SOURCE / "vae", tmp_path / "vae")
    edit_tensors(source, inflate)
    options = {"only": part, "target": target, "validate": "none"}
    half, exact = (export_model(source, p, precision=p, **options) for p in ("fp16", "fp32"))
    assert Manifest.read(half).parts[part].nodes_kept_in_fp32 <= 3  # attention's scores
    x = as_pixels(photo(88, 56)) if part == "vae_encoder" else as_pixels(photo(11, 7, mode="RGBA"))

    def run(path):
        graph = session(emulate_cuda(onnx.load(path)))
        return graph.run(None, {graph.get_inputs()[0].name: x})[0]

    for path in (half / part).glob("*.onnx"):
        assert relative_error(run(path), run(exact / part / "model.onnx")) < 0.01
        if target != "cuda":
            assert fp16_peaks(path, x)[1].max() < 2000


def test_loras_run_in_it_on_webgpu(exported, demo, webgpu):
    every_layer = write_peft("a.safetensors", random_factors(DEMO_FOLDER))
    pipe = Pipeline(exported(DEMO_SOURCE, precision="fp16"), provider=webgpu)
    for options in (
        {"lora": SUNSET, "steps": 4},
        {"lora": (every_layer, 0.5), "steps": 2, "width": 88, "height": 56},
    ):
        expected = demo.generate("Draw a dog", seed=1, **options)
        plain = demo.generate("Draw a dog", seed=1, **options | {"lora": None})
        likeness = psnr(pipe.generate(expected.request).image, expected.image)
        print(f"an fp16 LoRA on WebGPU: {likeness:.1f} dB")
        assert likeness >= 35 > psnr(plain.image, expected.image)


def test_lycoris_kinds_and_doras_work_in_it(exported):
    folder = exported(DEMO_SOURCE, precision="fp16")
    assert lycoris.read_back_error(folder, DEMO_SOURCE) < 1e-3
    lycoris.assert_costs_no_precision(Pipeline(folder, provider="cpu"), DEMO_SOURCE)
