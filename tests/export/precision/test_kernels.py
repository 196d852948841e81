"""bf16 and int8 exports on the CPU kernels, beside their plain graphs and fp32."""

import shutil
from pathlib import Path

import pytest
import torch
from diffusers.models.attention_processor import Attention

from ortdiffusion import Pipeline, Request
from ortdiffusion.export import export_model, validate
from ortdiffusion.export.precision.kernels import simulate_attention
from ortdiffusion.manifest import Manifest
from ortdiffusion.runtime import kernels, vae
from ortdiffusion.runtime.engine.providers import providers_for
from ortdiffusion.runtime.kernels.modes import INSTRUCTION_SETS, INT8
from tests.support import controlnets, ip_adapters, lycoris
from tests.support.checkpoints import edit_tensors
from tests.support.environments import draw_on
from tests.support.kernels import attention, require_kernels
from tests.support.measures import draw_subjects, median_psnr, psnr, relative_error
from tests.support.paths import DEMO_SOURCE, SUNSET
from tests.support.pictures import as_pixels, photo
from tests.support.runs import whole_and_tiled

QUICK = {"slim": False, "validate": "none"}
SMALL = {"width": 72, "height": 56, "steps": 3, "seed": 0, "guidance": 2}
BF16_ERROR = 0.01  # of the latents after those steps


@pytest.fixture(autouse=True)
def instructions():
    return require_kernels()


def latents(folder, kernels=True, **options):
    with Pipeline(folder, provider="cpu", kernels=kernels) as pipe:
        result = pipe.generate("a dog", **SMALL | options)
        is_packed = Manifest.read(folder).parts["unet"].is_packed
        assert any(".kernels." in path.name for path in pipe._pool.loaded) == (
            kernels and is_packed
        )
        return result.latents


def test_the_demo_keeps_its_pictures_in_bf16(exported):
    likeness = median_psnr(draw_subjects(exported(DEMO_SOURCE, precision="bf16")))
    print(f"bf16: {likeness:.1f} dB")
    assert likeness >= 48


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("sd15", {"cfg": "if"}),
        ("sd21", {"opset": 14}),
        ("sdxl", {}),
        ("sdxl", {"static": True, "width": 72, "height": 56, "batch": 2}),
    ],
)
def test_both_graphs_of_bf16_match_fp32(small, exported, name, options):
    folder, expected = (
        exported(small(name), precision=precision, **QUICK, **options)
        for precision in ("bf16", "fp32")
    )
    for has_kernels in (True, False):
        assert relative_error(latents(folder, has_kernels), latents(expected)) < BF16_ERROR


def test_add_ons_act_on_the_kernels_as_they_do_in_fp32(small, exported):
    style = exported(small(ip_adapters.write) / "sd15.bin", **QUICK)
    effects = []
    for precision in ("bf16", "fp32"):
        folder, edges = (
            exported(small(source), precision=precision, **QUICK)
            for source in ("sd15", controlnets.write)
        )
        assert Manifest.read(edges).parts["controlnet"].precision == precision
        steered = latents(folder, controlnet=edges, control_image=controlnets.hint())
        styled = latents(folder, ip_adapter=style, ip_image=photo(32, 32, 0))
        effects.append([each - latents(folder) for each in (steered, styled)])
    assert max(map(relative_error, *effects)) < 0.1


def test_lycoris_kinds_and_doras_work_in_bf16(exported):
    folder = exported(DEMO_SOURCE, precision="bf16")
    assert lycoris.read_back_error(folder, DEMO_SOURCE) < 0.004
    lycoris.assert_costs_no_precision(Pipeline(folder, provider="cpu"), DEMO_SOURCE)


def test_bf16_runs_wherever_fp32_does(exported, webgpu, demo):
    folder = exported(DEMO_SOURCE, precision="bf16")
    assert providers_for(Manifest.read(folder).parts.values()) == demo._model.manifest.providers
    with Pipeline(folder, provider=webgpu) as pipe:
        actual = pipe.generate("Draw a dog", **SMALL)
    assert relative_error(actual.latents, demo.generate(actual.request).latents) < BF16_ERROR


def test_bf16_runs_on_openvino_with_a_lora(exported, demo):
    request = {"prompt": "Draw a dog", "seed": 0, "steps": 4, "lora": str(SUNSET)}
    (image,), _ = draw_on("openvino", exported(DEMO_SOURCE, precision="bf16"), [request])
    assert psnr(image, demo.generate(Request(**request)).image) >= 35


def test_bf16_has_a_graph_for_cuda(exported, cuda_graphs_on):
    folder = exported(DEMO_SOURCE, precision="bf16")
    expected = latents(folder, kernels=False)
    cuda_graphs_on("cpu")
    assert (folder / "unet/stage.deep.cuda.onnx").exists()
    assert relative_error(latents(folder, kernels=False), expected) < 1e-4


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("avx512-bf16", {}, "bf16"),
        ("avx512-vnni", {}, "fp32"),
        (None, {}, "fp32"),
        ("avx512-bf16", {"only": "unet"}, "fp32"),
        ("avx512-bf16", {"target": "portable"}, "fp32"),
        ("avx512-bf16", {"external_data": False}, "fp32"),
    ],
)
def test_auto_takes_bf16_only_where_it_is_faster(
    small, real_auto, monkeypatch, name, options, expected
):
    monkeypatch.setattr(kernels, "available", lambda: kernels.Choice(INSTRUCTION_SETS.get(name)))
    folder = export_model(small("sd15"), "out", provider="cpu", **QUICK, **options)
    assert Manifest.read(folder).parts["unet"].precision == expected


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_single_part_follows_the_export_that_it_joins(
    small, exported, real_auto, monkeypatch, precision
):
    shutil.copytree(exported(small("sd15"), precision=precision, **QUICK), "out")
    choice = kernels.Choice(INSTRUCTION_SETS["avx512-bf16"])
    monkeypatch.setattr(kernels, "available", lambda: choice)
    folder = export_model(
        small("sd15"), "out", only="vae_decoder", force=True, provider="cpu", **QUICK
    )
    assert Manifest.read(folder).parts["vae_decoder"].precision == precision


def test_an_encoder_that_needs_fp32_runs_on_the_kernels_beside_packed_parts(
    small, exported, monkeypatch
):
    means, pixels = [], as_pixels(photo(200, 136))
    for precision, has_kernels in ("fp32", True), ("bf16", False), ("bf16", True):
        folder = exported(small("sdxl"), precision=precision, **QUICK)
        with Pipeline(folder, provider="cpu", kernels=has_kernels) as pipe:
            assert pipe._model.manifest.parts["vae_encoder"].precision == "fp32"
            means.append(vae.encode(pipe._model, pixels).mean)
            (graph,) = pipe._pool.loaded
            assert (".kernels." in graph.name) == (precision == "bf16" and has_kernels)
    assert max(relative_error(mean, means[0]) for mean in means[1:]) < 1e-4
    with Pipeline(folder, provider="cpu") as pipe:
        assert whole_and_tiled(pipe._model, pixels, monkeypatch, 0.01)[0] < 1e-4


def test_a_part_that_bf16_would_harm_is_written_in_fp32(small, caplog):
    """A huge constant in one channel, which the next layer takes out again."""

    def inflate(tensors):
        name = "up_blocks.0.attentions.0.transformer_blocks.0"
        tensors[f"{name}.norm3.bias"][0] += 10_000
        tensors[f"{name}.ff.net.0.proj.bias"] -= (
            10_000 * tensors[f"{name}.ff.net.0.proj.weight"][:, 0]
        )

    source = Path(shutil.copytree(small("sdxl"), "source"))
    edit_tensors(source / "unet", inflate)
    out = export_model(source, "out", precision="bf16", provider="cpu", slim=False)
    manifest = Manifest.read(out)
    manifest.check_files(out, hashes=True)
    assert [manifest.parts[part].precision for part in ("unet", "vae_decoder")] == ["fp32", "bf16"]
    assert manifest.validation.graph_errors["unet"] < 1e-3 and "isn't exact enough" in caplog.text


def test_without_them_calibration_judges_the_plain_graph(small, monkeypatch):
    options = {"only": "unet", "precision": "int8", "provider": "cpu", **QUICK}
    with_them = export_model(small("sd15"), "with", **options)
    monkeypatch.setattr(kernels, "available", lambda: kernels.Choice(None))
    without = export_model(small("sd15"), "without", **options)
    shares = [Manifest.read(folder).parts["unet"].int8_share for folder in (with_them, without)]
    assert shares[0] > shares[1] > 0
    assert (without / "unet/stage.deep.kernels.onnx").exists()


def test_held_out_runs_judge_both_graphs_and_the_kernels_error_is_reported(small, monkeypatch):
    median_calls, errors = validate.Int8Writer._median_calls, {True: [], False: []}

    def noting(writer, runs, kernels):
        found = median_calls(writer, runs, kernels)
        errors[kernels].append([error for error, _ in found])
        return found

    monkeypatch.setattr(validate.Int8Writer, "_median_calls", noting)
    options = {"only": "unet", "precision": "int8", "provider": "cpu", **QUICK}
    part = Manifest.read(export_model(small("sd15"), "out", **options)).parts["unet"]
    on_kernels, plain = errors[True][-1], errors[False][-1]
    assert on_kernels != plain
    assert part.int8_error == pytest.approx((min(on_kernels) * max(on_kernels)) ** 0.5, abs=1e-4)

    # Only the plain graph misses its bound now.
    allowed = 0.9 * max(plain)
    monkeypatch.setattr(validate, "FALLBACK_ALLOWANCE", allowed / validate.HELD_OUT_BOUND)
    repaired = Manifest.read(export_model(small("sd15"), "again", **options)).parts["unet"]
    assert repaired.int8_share < part.int8_share and max(errors[False][-1]) <= allowed


def test_calibration_expects_at_least_attentions_real_error(instructions):
    torch.manual_seed(0)
    module, tokens = (
        Attention(80, heads=2, dim_head=40).requires_grad_(False),
        torch.randn(2, 200, 80),
    )
    exact, projected = (
        module(3 * tokens),
        [to(3 * tokens) for to in (module.to_q, module.to_k, module.to_v)],
    )
    mixed = attention(*(x.numpy() for x in projected), 2, INT8, instructions).run()["y"]
    real = relative_error(module.to_out[0](torch.from_numpy(mixed)), exact)
    assert 0.9 * real < relative_error(simulate_attention(module, 3 * tokens), exact) < 2.2 * real
