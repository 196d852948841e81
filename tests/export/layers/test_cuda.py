"""The values of the graphs for CUDA, which the dry run can't show.

The operators of `--target cuda` are run by reference implementations.
"""

import shutil
from pathlib import Path

import onnx
import pytest

from ortdiffusion import Pipeline
from ortdiffusion.errors import InputError, SetupError
from ortdiffusion.export import export_model
from ortdiffusion.manifest import Manifest
from ortdiffusion.runtime import vae
from ortdiffusion.runtime.engine import sessions
from tests.support import ip_adapters, lycoris, oracle
from tests.support.checkpoints import edit_tensors
from tests.support.graphs import emulate_cuda, load_graph, operators, session
from tests.support.loras import merge_into, random_factors, write_peft
from tests.support.measures import psnr, relative_error
from tests.support.paths import CANNY_SOURCE, DEMO_SOURCE, EDGES, edit_json, read_json
from tests.support.pictures import as_pixels, photo
from tests.support.runs import count, watch, whole_and_tiled

UNPROVEN = {"target": "cuda", "validate": "none"}


@pytest.fixture
def emulated(monkeypatch):
    open_session = sessions.open_session

    def open_emulated(model, provider, options, *rest):
        if isinstance(model, bytes):  # with a LoRA's branches, or an add-on's inputs
            entry = "session.model_external_initializers_file_folder_path"
            loaded = onnx.load_from_string(model)
            onnx.load_external_data_for_model(loaded, options.get_session_config_entry(entry))
        else:
            loaded = onnx.load(model)
        return open_session(emulate_cuda(loaded), provider, options, *rest)

    monkeypatch.setattr(sessions, "open_session", open_emulated)
    return lambda folder: Pipeline(runnable_copy(folder, "emulated"), provider="cpu")


def runnable_copy(folder, name):
    copy = Path(shutil.copytree(folder, name))
    parts = read_json(copy / "ortdiffusion.json")["parts"]
    parts = {name: part | {"target": "ort"} for name, part in parts.items()}
    edit_json(copy / "ortdiffusion.json", parts=parts)
    return copy


def test_fp32_matches_diffusers_through_all_the_fusions(small, exported, emulated):
    folder = exported(small("wide"), precision="fp32", **UNPROVEN)
    used = operators(load_graph(folder, "unet"))
    assert used >= {"NhwcConv", "GroupNorm", "BiasSplitGelu", "MultiHeadAttention"}
    assert not used & {"Conv", "InstanceNormalization"}
    pipe, stock = emulated(folder), oracle.load(small("wide"))
    result = pipe.generate("a dog", seed=1, steps=2, width=88, height=40)
    oracle.assert_matches(result, stock)

    pixels = stock.image_processor.preprocess(result.image)
    expected = stock.vae.encode(pixels).latent_dist.mean * stock.vae.config.scaling_factor
    assert relative_error(vae.encode(pipe._model, pixels.numpy()).mean, expected.detach()) < 1e-4

    factors = random_factors(folder)
    adapted = pipe.generate(result.request, lora=write_peft("a.safetensors", factors))
    oracle.assert_matches(adapted, merge_into(stock, factors))

    loras = lycoris.write_two(stock := oracle.load(small("wide")))
    oracle.assert_matches(pipe.generate(result.request, lora=loras), stock)


def test_auto_is_fp16_and_draws_the_demos_dog(exported, demo, emulated):
    expected = demo.generate("Draw a dog", seed=1, steps=8)
    folder = exported(DEMO_SOURCE, **UNPROVEN)
    manifest = Manifest.read(folder)
    assert manifest.precision == "fp16"
    # ONNX Runtime checks types against the schemas before it looks for kernels.
    with pytest.raises(Exception, match="NOT_IMPLEMENTED"):
        session(folder / "unet" / "model.onnx")
    assert psnr(emulated(folder).generate(expected.request).image, expected.image) >= 45


def test_an_ip_adapter_for_cuda_steers_the_demo_as_on_the_cpu(small, exported, demo, emulated):
    file, asked = small(ip_adapters.write) / "demo.bin", {"seed": 1, "ip_image": photo(64, 64)}
    plain = exported(file, slim=False, validate="none")
    expected = demo.generate("Draw a dog", steps=8, ip_adapter=plain, **asked)
    pipe = emulated(exported(DEMO_SOURCE, **UNPROVEN))
    adapter = runnable_copy(exported(file, **UNPROVEN), "adapter")
    assert psnr(pipe.generate(expected.request, ip_adapter=adapter).image, expected.image) >= 45


@pytest.mark.parametrize(("options", "least"), [({"precision": "fp32"}, 70), ({}, 45)])
def test_a_controlnet_for_cuda_steers_the_demo_as_on_the_cpu(
    exported, demo, emulated, options, least
):
    asked = {"seed": 1, "steps": 8, "control_image": EDGES}
    expected = demo.generate("Draw a frog", controlnet="demo-canny", **asked)
    folder = exported(CANNY_SOURCE, slim=False, **(options or {"base": "demo"}), **UNPROVEN)
    assert operators(load_graph(folder, "controlnet")) >= {"NhwcConv", "GroupNorm"}
    pipe = emulated(exported(DEMO_SOURCE, **options, **UNPROVEN))
    result = pipe.generate(expected.request, controlnet=runnable_copy(folder, "controlnet"))
    assert psnr(result.image, expected.image) >= least


def test_the_default_targets_cuda_graphs_match_diffusers(small, exported, cuda_graphs_on):
    folder, stock = exported(small("sdxl")), oracle.load(small("sdxl"))
    with Pipeline(folder, provider=cuda_graphs_on("cpu")) as pipe:
        runs = watch(pipe)
        result = pipe.generate("a dog", seed=1, steps=2, width=88, height=40)
        oracle.assert_matches(result, stock)
        factors = random_factors(folder)
        adapted = pipe.generate(result.request, lora=write_peft("a.safetensors", factors))
    oracle.assert_matches(adapted, merge_into(stock, factors))
    assert count(runs, "unet/stage.deep.cuda") and count(runs, "vae_decoder/model.cuda")


def test_a_plain_upsampler_stays_in_fp32_if_one_tap_must(small, webgpu, cuda_graphs_on):
    def inflate(tensors):
        tensors["up_blocks.1.upsamplers.0.conv.weight"][..., 0, 0] *= 1e6

    source = shutil.copytree(small("sd15"), Path("inflated"))
    edit_tensors(source / "unet", inflate)  # a VAE's would be rescaled
    folder = export_model(source, "out", precision="fp16", validate="none", provider="cpu")
    stored = load_graph(folder, "unet").graph.initializer
    taps = {t.data_type for t in stored if "up_blocks.1.upsamplers.0.conv.weight" in t.name}
    assert taps == {onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16}
    with Pipeline(folder, provider=cuda_graphs_on(webgpu)) as pipe:
        runs = watch(pipe)
        result = pipe.generate("a dog", seed=1, steps=2, width=88, height=40)
    assert count(runs, "unet/stage.deep.cuda")
    _, image = oracle.draw(oracle.load(source), oracle.arguments(result.request))
    assert psnr(result.image, image) >= 40


def test_other_providers_are_refused(exported):
    folder = exported(DEMO_SOURCE, **UNPROVEN)
    with pytest.raises(SetupError, match=r"runs on cuda, not on cpu.*--target"):
        Pipeline(folder, provider="cpu")
    with pytest.raises(InputError, match=r'runs on cuda.*`validate="none"`'):
        export_model(DEMO_SOURCE, "out", target="cuda", provider="cpu")
    with pytest.raises(InputError, match='conflicts with `target="cuda"`'):
        export_model(DEMO_SOURCE, "out", precision="int8", **UNPROVEN)
    shutil.copytree(folder, "copy")
    options = {"only": "vae_decoder", "force": True, "provider": "cpu"}
    with pytest.raises(InputError, match="runs on cpu, openvino, and the other graphs don't"):
        export_model(DEMO_SOURCE, "copy", precision="int8", **options)
    with pytest.raises(InputError, match="runs on cuda, so it can't be run on cpu"):
        export_model(DEMO_SOURCE, "copy", **options)


@pytest.mark.parametrize(("precision", "bound"), [("fp32", 1e-3), ("fp16", 0.01)])
def test_tiles_share_the_fused_norms_statistics(exported, emulated, monkeypatch, precision, bound):
    model = emulated(exported(DEMO_SOURCE, precision=precision, **UNPROVEN))._model
    assert max(whole_and_tiled(model, as_pixels(photo(320, 64)), monkeypatch, 0.001)[:2]) < bound
