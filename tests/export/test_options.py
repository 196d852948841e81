import runpy
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from ortdiffusion import Pipeline
from ortdiffusion.errors import InputError, ModelError
from ortdiffusion.export import ExportOptions, export_model
from ortdiffusion.export.measure import calibration_prompts
from ortdiffusion.manifest import Manifest
from tests.support import oracle
from tests.support.checkpoints import write_network
from tests.support.configs import CLIP, TINY_VAE, VAE
from tests.support.graphs import load_graph, operators, session, shapes
from tests.support.measures import relative_error
from tests.support.paths import DEMO_SOURCE, ROOT, snapshot

UNET_FILE = "unet/diffusion_pytorch_model.safetensors"


def assert_standard(folder, opset):
    for path in folder.glob("*/*.onnx"):
        onnx.checker.check_model(path, full_check=True)
        model = onnx.load(path, load_external_data=False)
        assert [(entry.domain, entry.version) for entry in model.opset_import] == [("", opset)]


@pytest.mark.parametrize("opset", range(14, 24))
def test_portable_at_every_opset(small, exported, opset):
    cfg = ("host", "split", "if")[opset % 3]
    options = {"target": "portable", "opset": opset, "cfg": cfg, "validate": "none"}
    options["slim"] = opset in (14, 17, 18, 20, 23)  # where the nodes change, and the ends
    folder = export_model(small("sdxl"), "out", provider="cpu", **options)
    assert_standard(folder, opset)
    result = Pipeline(folder, provider="cpu").generate("a dog", seed=1, width=72)
    oracle.assert_matches(result, oracle.cached(small("sdxl")))
    # One timestep stands for the batch, and only the standard inputs are needed.
    widths = {"sample": (4, 8, 8), "encoder_hidden_states": (5, 64), "text_embeds": (24,)}
    inputs = {n: np.ones((2, *w), np.float32) for n, w in (widths | {"time_ids": (6,)}).items()}
    graph = session(folder / "unet" / "model.onnx")
    one, each = (graph.run(None, inputs | {"timestep": np.float32([9] * n)})[0] for n in (1, 2))
    assert relative_error(one, each) < 1e-5


def test_portable_fp16_passes_the_checker(small):
    options = {"precision": "fp16", "io_dtype": "native", "target": "portable", "opset": 14}
    assert_standard(export_model(small("sd21"), "out", provider="cpu", **options), 14)


@pytest.mark.parametrize(("batch", "cfg"), [(1, "host"), (3, "host"), (2, "if"), (1, "split")])
def test_static_draws_the_same_and_refuses_other_sizes(small, exported, batch, cfg):
    sizes = {"static": True, "width": 72, "latent_height": 5, "batch": batch}
    folder = export_model(small("sd15"), "out", cfg=cfg, provider="cpu", **sizes)
    for part in Manifest.read(folder).parts:
        model = load_graph(folder, part)
        declared = shapes([*model.graph.input, *model.graph.output])
        assert all(isinstance(side, int) for shape in declared.values() for side in shape)
        assert cfg != "host" or "Shape" not in operators(model)
    assert shapes(load_graph(folder, "unet").graph.input)["sample"] == [batch, 4, 5, 9]
    pipe = Pipeline(folder, provider="cpu")
    result = pipe.generate("a dog", seed=1)
    assert result.image.size == (72, 40)
    oracle.assert_matches(result, oracle.cached(small("sd15")))
    fast = pipe.generate("a dog", seed=1, steps=10, fast=True)
    dynamic = Pipeline(exported(small("sd15")), provider="cpu").generate(fast.request)
    assert relative_error(fast.latents, dynamic.latents) < 1e-5
    with pytest.raises(InputError, match="only 72 x 40"):
        pipe.stream("a dog", width=64)


def test_a_short_static_prompt_in_single_files_without_slim(small, exported):
    options = {"static": True, "sequence_length": 16, "external_data": False, "slim": False}
    folder = export_model(small("sd15"), "out", provider="cpu", **options)
    assert not list(folder.rglob("*.data"))
    assert shapes(load_graph(folder, "text_encoder").graph.input) == {"input_ids": [1, 16]}
    assert Manifest.read(folder).validation.image.latent_error < 1e-4
    slimmed = exported(small("sd15"))
    assert len(load_graph(slimmed, "unet").graph.node) < len(load_graph(folder, "unet").graph.node)


def test_one_file_is_refused_past_2_gb(weightless):
    with pytest.raises(InputError, match=r"unet has 3\.4 GB"):
        export_model(weightless("sd15"), "out", external_data=False, provider="cpu")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"width": 64}, "needs `static=True`"),
        ({"static": True, "width": 64, "latent_width": 8}, "conflict"),
        ({"static": True, "height": 100}, "Use 96 or 104"),
        ({"static": True, "sequence_length": 78}, "3 to 77"),
        ({"opset": 13}, "14 to 23"),
        ({"cfg": "split", "external_data": False}, "conflicts"),
        ({"cfg": "if", "only": "vae_decoder"}, "no effect"),
        ({"vae": "x", "only": "unet"}, "no effect"),
        ({"only": "vae"}, "vae_decoder"),
        ({"only": "text_encoder_2"}, "has no text_encoder_2"),
        ({"calibration_prompts": "x"}, "needs `save_calibration`"),
        ({"checkpoint": "absent.pt"}, "no file"),
        ({"lora": [""]}, "`lora`: there is no file"),
        ({"save_parameters": "out"}, "own folder"),
        ({"revision": "main"}, "is a folder"),
        ({"percision": "fp16"}, "Did you mean 'precision'"),
    ],
)
def test_conflicts_are_refused(small, options, message):
    with pytest.raises(InputError, match=message):
        export_model(small("sd15"), "out", **options)
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    ("options", "flags", "keyword", "flag"),
    [
        ({"batch": 2}, ["--batch", 2], "`batch` needs `static=True`", "--batch needs --static."),
        ({"opset": 9}, ["--opset", 9], "`opset` must be", "--opset must be"),
        ({"target": "x"}, ["--target", "x"], "Unknown `target`", "Unknown --target"),
        ({"token_scaling": False}, ["--no-token-scaling"], "=False` is a", "--no-token-scaling is"),
    ],
)
def test_a_refusal_names_its_option_as_the_caller_wrote_it(cli, options, flags, keyword, flag):
    with pytest.raises(InputError, match=keyword) as caught:
        export_model(DEMO_SOURCE, "out", **options)
    assert [caught.value.field] == list(options)
    status, _, said = cli("export", DEMO_SOURCE, "-o", "out", *flags)
    assert status == 2 and flag in said


@pytest.mark.parametrize("part", ["text_encoder", "text_encoder_2"])
def test_the_text_half_of_a_whole_clip(tmp_path, part):
    vision = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "image_size": 32}
    config = transformers.CLIPConfig(text_config=CLIP, vision_config=vision, projection_dim=12)
    source = shutil.copytree(DEMO_SOURCE / "tokenizer", tmp_path / "clip")
    transformers.CLIPModel(config).save_pretrained(source)
    folder = export_model(source, "out", only=part, save_calibration="inputs", provider="cpu")
    manifest = Manifest.read(folder)
    assert (manifest.kind, manifest.validation.graph_errors[part] < 1e-4) == ("part", True)
    assert len(list(Path("inputs", part).iterdir())) == 4
    with pytest.raises(ModelError, match="can't generate"):
        Pipeline(folder)


def test_a_bare_unet(small):
    with pytest.raises(InputError, match='`only="unet"`'):
        export_model(small("sdxl") / "unet", "out")
    with pytest.raises(InputError, match="needs real steps"):
        export_model(small("sdxl") / "unet", "out", only="unet", save_calibration="inputs")
    folder = export_model(small("sdxl") / "unet", "out", only="unet", provider="cpu")
    assert Manifest.read(folder).validation.graph_errors["unet"] < 1e-4


def test_only_replaces_one_graph_and_draws_again(small, exported, tmp_path):
    folder = shutil.copytree(exported(small("sd15")), tmp_path / "out")
    before = snapshot(folder)
    taesd = write_network(tmp_path / "taesd", TINY_VAE)
    export_model(taesd, folder, only="vae_decoder", force=True, provider="cpu")
    after = snapshot(folder)
    changed = {path.parts[0] for path in before | after if before.get(path) != after.get(path)}
    assert changed == {"vae_decoder", "validation.png", "ortdiffusion.json"}
    manifest = Manifest.read(folder)
    manifest.check_files(folder, hashes=True)
    assert manifest.kind == "text-to-image" and len(manifest.validation.graph_errors) == 4

    for source, options, message in (
        (write_network(tmp_path / "wide", VAE | {"latent_channels": 8}), {}, "widths"),
        (small("sdxl"), {}, "family"),
        (small("sd15"), {"static": True}, "isn't static"),
    ):
        with pytest.raises(InputError, match=message):
            export_model(source, folder, only="vae_decoder", force=True, **options)
    assert snapshot(folder) == after


def test_only_takes_a_vae_encoder_but_no_part_that_the_model_lacks(small, exported, tmp_path):
    folder = shutil.copytree(exported(small("sd15")), tmp_path / "out")
    before = snapshot(folder)
    clip = shutil.copytree(small("sdxl") / "text_encoder_2", tmp_path / "clip")
    shutil.copytree(small("sdxl") / "tokenizer_2", clip, dirs_exist_ok=True)
    with pytest.raises(InputError, match="that model has no text_encoder_2"):
        export_model(clip, folder, only="text_encoder_2")
    assert snapshot(folder) == before

    taesd = write_network(tmp_path / "taesd", TINY_VAE)
    export_model(taesd, folder, only="vae_encoder", force=True, provider="cpu")
    after = snapshot(folder)
    changed = {path.parts[0] for path in before | after if before.get(path) != after.get(path)}
    assert changed - {"validation.png"} == {"vae_encoder", "ortdiffusion.json"}


@pytest.mark.parametrize("name", ["tuned.safetensors", "tuned.ckpt"])
def test_a_checkpoint_is_laid_over_the_base(small, name, caplog):
    tuned = {k: v * 0.5 for k, v in load_file(small("sd15") / UNET_FILE).items() if "attn2" in k}
    if name.endswith("ckpt"):
        wrapped = {f"module.{key}": values for key, values in tuned.items()}
        torch.save({"state_dict": wrapped | {"ema.decay": torch.ones(1)}, "epoch": 3}, name)
    else:
        save_file(tuned | {"ema.decay": torch.ones(1)}, name)
    options = {"checkpoint": name, "provider": "cpu", "slim": False}
    with pytest.raises(ModelError, match=r"unexpected.*: ema\.decay.*`ignore_unexpected=True`"):
        export_model(small("sd15"), "out", **options)
    folder = export_model(small("sd15"), "out", ignore_unexpected=True, **options)
    assert "missing keys" in caplog.text and "without its unexpected ema.decay" in caplog.text
    stock = oracle.load(small("sd15"))
    stock.unet.load_state_dict(tuned, strict=False)
    oracle.assert_matches(Pipeline(folder, provider="cpu").generate("a dog", seed=1), stock)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"other.weight": torch.ones(1)}, "No key"),
        ({"conv_in.bias": torch.ones(1)}, "has the shape"),
        ({"conv_in.bias": Path("not a tensor")}, "could run code"),
        ([1, 2], "Can't read"),
    ],
)
def test_checkpoints_that_cannot_apply(small, content, message):
    torch.save(content, "tuned.pt")
    with pytest.raises(ModelError, match=message):
        export_model(small("sd15"), "out", checkpoint="tuned.pt")


def test_calibration_inputs_and_parameters_for_one_part(small):
    Path("prompts.txt").write_text("a dog\n\na cat\n")
    options = {"static": True, "width": 40, "precision": "fp16", "io_dtype": "native"}
    options |= {"save_calibration": "inputs", "calibration_prompts": "prompts.txt"}
    folder = export_model(small("sdxl"), "out", only="unet", save_parameters="p.npz", **options)
    assert [path.name for path in Path("inputs").iterdir()] == ["unet"]
    saved = [dict(np.load(path)) for path in sorted(Path("inputs/unet").iterdir())]
    # Two prompts, four steps, and a batch of one for each half of the guidance.
    assert [inputs["timestep"][0] for inputs in saved] == [751, 751, 501, 501, 251, 251, 1, 1] * 2
    assert session(folder / "unet" / "model.onnx").run(None, saved[0])[0].shape == (1, 4, 8, 5)
    stored = load_file(small("sdxl") / UNET_FILE)
    with np.load("p.npz") as parameters:
        assert len(parameters) == len(stored)
        assert all(np.array_equal(parameters[f"unet/{k}"], v) for k, v in stored.items())
    with pytest.raises(InputError, match="already has unet inputs"):
        export_model(small("sdxl"), "other", only="unet", save_calibration="inputs")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_prompt_files_as_people_save_them(encoding):
    Path("prompts.txt").write_bytes("a café, at night \r\n\r\na dog".encode(encoding))
    options = ExportOptions(save_calibration="x", calibration_prompts="prompts.txt")
    assert calibration_prompts(options) == ["a café, at night", "a dog"]


def run_recipe(name, source):
    runpy.run_path(ROOT / "export" / f"{name}.py")["main"](str(source), "out")
    manifest = Manifest.read(Path("out"))
    assert manifest.validation.graph_errors.keys() == manifest.parts.keys()
    return Path("out"), list(manifest.parts)


def test_recipe_for_text_encoder_and_vae(small):
    folder, parts = run_recipe("sd15_text_encoder_and_vae", small("sd15"))
    assert parts == ["text_encoder", "vae_decoder", "vae_encoder"]
    assert_standard(folder, 14)


def test_recipe_for_the_static_vae_decoder(small):
    folder, _ = run_recipe("sdxl_vae_decoder", small("sdxl") / "vae")
    graph = load_graph(folder, "vae_decoder").graph
    assert shapes(graph.input) == {"latent_sample": [1, 4, 128, 128]}


def test_recipe_for_the_refiner_unet(small):
    folder, _ = run_recipe("refiner_unet", small("refiner"))
    assert_standard(folder, 14)
    inputs = shapes(load_graph(folder, "unet").graph.input)
    assert (inputs["timestep"], inputs["time_ids"]) == ([], ["batch", 5])
    assert (folder / "unet" / "model.onnx.data").exists()


def test_recipe_for_the_if_denoiser(small):
    folder, _ = run_recipe("if_denoiser", small("sd15"))
    assert "If" in operators(load_graph(folder, "unet"))
