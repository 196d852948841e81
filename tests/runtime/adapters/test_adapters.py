"""LoRAs and embeddings without torch: their names, their faults and their records."""

import json
import random
import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import load_file, save_file

from ortdiffusion import Pipeline, Request
from ortdiffusion.errors import InputError
from ortdiffusion.interop.prompts import take_tags
from ortdiffusion.runtime.adapters.lora import MAX_LORA_BYTES, read_lora
from ortdiffusion.runtime.library import DEMO_FOLDER
from ortdiffusion.runtime.models import NAMINGS
from ortdiffusion.runtime.models.stable_diffusion import original_name
from ortdiffusion.runtime.tokenizer import Token, in_chunks
from ortdiffusion.weights import TensorFile
from tests.support.loras import random_factors, write_peft
from tests.support.paths import SUNSET, read_json, read_shapes

QUICK = {"seed": 1, "steps": 2, "width": 64, "height": 64}
QUERY = "unet.mid_block.attentions.0.transformer_blocks.0.attn1.to_q"
DOWN, UP = np.ones((2, 96), np.float32), np.ones((96, 2), np.float32)
PAIR = {f"{QUERY}.lora_A.weight": DOWN, f"{QUERY}.lora_B.weight": UP}

HUGE_LOKR = {  # whose second matrix would take 40 GB
    f"{QUERY}.lokr_{name}": np.ones(shape, np.float16)
    for name, shape in {"w1": (1, 1), "w2_a": (10**5, 1), "w2_b": (1, 10**5)}.items()
}


def published_layers(keys, family):
    """Each weight's original name, by its part and diffusers' name."""
    names = read_json(keys / "keymaps" / f"stable_diffusion_{family}.json")["ldm_diffusers_keymap"]
    return {
        tuple(new.removesuffix(".weight").split("_", 1)): old.removesuffix(".weight")
        for old, new in names.items()
        if new.endswith(".weight") and "norm" not in new and not new.startswith("vae")
    }


@pytest.mark.parametrize("family", ["sd1", "sdxl"])
def test_original_names_are_the_published_ones(checkpoint_keys, family):
    layers = published_layers(checkpoint_keys, family).items()
    unet = {layer: old for (part, layer), old in layers if part == "unet"}
    assert len(unet) > 250
    assert {n: f"model.diffusion_model.{original_name(n, unet)}" for n in unet} == unet


def test_a_published_kohya_lora_matches_sd15_and_no_other(checkpoint_keys, demo):
    def shapes(name, rank=0):
        return read_shapes(checkpoint_keys / "shapes" / f"{name}.txt", rank)

    stored = {f"model.diffusion_model.{n}": s for n, s in shapes("UNET-v1-SD").items()}
    clip = shapes("CLIP-v1-SD").items()
    stored |= {f"cond_stage_model.transformer.text_model.{n}": s for n, s in clip}
    model = {"unet": {}, "text_encoder": {}}
    for (part, layer), old in published_layers(checkpoint_keys, "sd1").items():
        model["unet" if part == "unet" else "text_encoder"][layer] = stored[f"{old}.weight"]
    keys = shapes("LoRA-v1A-UNET", 2) | shapes("LoRA-v1A-CLIP", 2)
    save_file({name: np.ones(shape, np.float16) for name, shape in keys.items()}, "a.safetensors")
    networks = {
        part: SimpleNamespace(layer_shapes=layers.copy, shapes=dict)
        for part, layers in model.items()
    }
    lora = read_lora("a.safetensors", networks, ["text_encoder"], NAMINGS).changes
    assert (len(lora["unet"]), len(lora["text_encoder"])) == (192, 72)
    with pytest.raises(InputError, match=r"a.safetensors doesn't fit.*made for SD 1\.x"):
        demo.generate("a dog", lora="a.safetensors")


@pytest.mark.parametrize(
    ("sample", "message"), [("sdxl", "20 of its 20"), ("zImage", "for Z-Image")]
)
def test_published_samples_that_do_not_apply(checkpoint_keys, demo, sample, message):
    lines = (checkpoint_keys / "lora-samples" / f"{sample}_lora.txt").read_text().splitlines()
    wide = np.ones((2, 640), np.float32)
    tensors = {key: wide.T.copy() if "up" in key else wide for key in map(str.strip, lines[5:25])}
    save_file(tensors, "a.safetensors")
    with pytest.raises(InputError, match=message):
        demo.generate("a dog", lora="a.safetensors")


@pytest.mark.parametrize(
    "names",
    [
        ("{}.lora.down.weight", "{}.lora.up.weight"),
        ("{}.lora_A.default.weight", "{}.lora_B.default.weight"),
        ("{}_lora.down.weight", "{}_lora.up.weight"),
    ],
)
@pytest.mark.parametrize("owner", ["unet.", "", "base_model.model."])
def test_other_spellings(demo, names, owner):
    layer = owner + QUERY.removeprefix("unet.")
    layer = layer.replace(".to_q", ".processor.to_q") if "_lora" in names[0] else layer
    save_file({names[0].format(layer): DOWN, names[1].format(layer): UP}, "a.safetensors")
    lora = read_lora("a.safetensors", demo._model.weights(), ["text_encoder"], NAMINGS)
    ((name, change),) = lora.changes["unet"].items()
    assert f"unet.{name}" == QUERY and np.array_equal(change.terms[0].up, UP)


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        (PAIR | {"unet.nowhere.lora_A.weight": DOWN}, "1 of its 3 keys match no layer"),
        (PAIR | {f"{QUERY}.lora_B.bias": DOWN}, "bias has 192 values, not 96"),
        (PAIR | {f"{QUERY}.diff_b": DOWN[0]}, "has no bias in this model"),
        (PAIR | {f"{QUERY}.lora_magnitude_vector": DOWN}, "don't pair up"),
        (PAIR | {f"{QUERY}.lora_E": DOWN}, "kind of tensor that isn't supported"),
        (PAIR | {f"{QUERY}.lokr_w1": DOWN}, "don't pair up"),
        ({f"{QUERY}.dora_scale": UP[:, :1].copy()}, "don't pair up"),
        ({f"{QUERY}.alpha": np.array(1, np.float32)}, "don't pair up"),
        ({f"{QUERY}.oft_blocks": DOWN}, "is an OFT"),
        ({f"{QUERY}.hada_w1_a": DOWN}, "don't pair up"),
        ({f"{QUERY}.lokr_w1": DOWN}, "don't pair up"),
        ({f"{QUERY}.lokr_w1": DOWN, f"{QUERY}.lokr_w2": UP}, "192 x 192, not 96 x 96"),
        (HUGE_LOKR, "don't pair up"),
        ({f"{QUERY}.lora_A.weight": DOWN}, "don't pair up"),
        (PAIR | {f"{QUERY}.lora_B.weight": UP[:5]}, "5 x 96, not 96 x 96"),
        (PAIR | {f"{QUERY}.alpha": DOWN}, "don't pair up"),
        (PAIR | {f"{QUERY}.lora_B.weight": UP * np.nan}, "NaN"),
        (PAIR | {f"{QUERY}.lora_A.weight_scale": DOWN}, "kind of tensor"),
        ({"emb_params": DOWN}, "holds no LoRA"),
    ],
)
def test_faulty_loras_are_refused_by_name(demo, tensors, message):
    save_file(tensors, "bad.safetensors")
    with pytest.raises(InputError, match=message) as caught:
        demo.generate("a dog", lora="bad.safetensors:0")
    assert "bad.safetensors" in str(caught.value)


def test_a_few_keys_that_fit_no_layer_are_counted_at_every_request(demo, caplog):
    clean = write_peft("clean.safetensors", random_factors(DEMO_FOLDER, "attn"))
    strays = {key.replace(QUERY, "unet.nowhere"): each for key, each in PAIR.items()}
    strays |= {key.replace(QUERY, "unet.conv_in"): each for key, each in PAIR.items()}
    save_file(load_file(clean) | strays | {"step": DOWN}, "a.safetensors")
    images = [demo.generate("a", lora=f, **QUICK).image for f in (clean, *["a.safetensors"] * 2)]
    assert images[0] == images[1] == images[2]
    assert len(re.findall(r"a.safetensors is used only in part: 5 of its \d+", caplog.text)) == 2


@pytest.mark.parametrize(
    ("layer", "width", "family"),
    [
        ("unet.down_blocks.7.attentions.0.proj_in", 96, None),
        ("unet.down_blocks.7.attentions.0.transformer_blocks.0.attn2.to_k", 64, None),
        ("some.trainers.own.name", 96, None),
        (QUERY.replace("attn1.to_q", "attn2.to_k"), 2048, "SDXL"),
        ("transformer.single_transformer_blocks.0.attn.to_out", 96, "FLUX.2"),
        ("transformer.single_transformer_blocks.0.attn.to_q", 96, "FLUX.1"),
        ("transformer.transformer_blocks.0.attn.to_q", 96, "another family"),
    ],
)
def test_another_family_is_blamed_only_when_it_is_one(demo, layer, width, family):
    down = np.ones((2, width), np.float32)
    save_file({f"{layer}.lora_A.weight": down, f"{layer}.lora_B.weight": UP}, "a.safetensors")
    with pytest.raises(InputError, match="2 of its 2 keys match no layer") as caught:
        demo.generate("a dog", lora="a.safetensors")
    assert (
        f"made for {family}" in str(caught.value) if family else "family" not in str(caught.value)
    )


def test_another_familys_is_refused_though_most_of_it_fits(demo):
    factors = random_factors(DEMO_FOLDER, "attn")
    for key in [key for key in factors if re.search(r"attn2\.to_[kv]", key[1])]:
        factors[key] = np.ones((3, 1024), np.float32), factors[key][1]
    with pytest.raises(InputError, match="made for SD 2"):
        demo.generate("a dog", lora=write_peft("a.safetensors", factors))


@pytest.mark.parametrize("name", ["weight_scale", "scale_weight"])
def test_factors_with_a_scale_of_their_own(demo, name):
    save_file(PAIR | {f"{QUERY}.lora_B.{name}": np.array(0.25, np.float32)}, "a.safetensors")
    lora = read_lora("a.safetensors", demo._model.weights(), ["text_encoder"], NAMINGS)
    (change,) = lora.changes["unet"].values()
    assert np.array_equal(change.terms[0].dense(), UP @ DOWN / 4)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("{", "adapter_config.json of style/adapter_model.safetensors can't be read"),
        ("[" * 10**5, "can't be read"),
        (" " * 5 * 10**6, "over 4,000,000 bytes"),
        ('{"lora_alpha": "high"}', "can't be read"),
        ('{"lora_alpha": NaN}', "can't be read"),
        ('{"alpha_pattern": {"(.*)*x": 1}}', "too intricate"),
        ('{"peft_type": "ADALORA"}', "PEFT's ADALORA"),
        ('{"init_lora_weights": "pissa_niter_4"}', "changes the model's own weights"),
    ],
    ids=lambda text: text[:24],
)
def test_faulty_peft_configs(demo, config, message):
    Path("style").mkdir()
    save_file(PAIR, "style/adapter_model.safetensors")
    Path("style/adapter_config.json").write_text(config)
    with pytest.raises(InputError, match=message):
        demo.generate("a dog", lora="style")


def test_pefts_file_without_its_config_warns(demo, caplog):
    save_file({f"base_model.model.{key}": each for key, each in PAIR.items()}, "a.safetensors")
    demo.encode("a dog", lora="a.safetensors")
    assert "Alpha is taken to equal the rank" in caplog.text


@pytest.mark.parametrize("kind", ["bfloat16", "float8_e4m3fn", "float8_e5m2"])
def test_small_floats_are_read_as_torch_reads_them(kind):
    torch = pytest.importorskip("torch")
    dtype = getattr(torch, kind)
    every = torch.arange(256**dtype.itemsize).to(getattr(torch, f"int{8 * dtype.itemsize}"))
    finite = every[every.view(dtype).float().isfinite()].view(dtype)
    save = pytest.importorskip("safetensors.torch").save_file
    save({"w": finite}, "finite.safetensors")
    read = TensorFile("finite.safetensors", "LoRA", MAX_LORA_BYTES).read()["w"]
    assert read.dtype == np.float32 and np.array_equal(read, finite.float().numpy())
    save({"w": every.view(dtype)}, "every.safetensors")
    with pytest.raises(InputError, match="NaN"):
        TensorFile("every.safetensors", "LoRA", MAX_LORA_BYTES).read()


@pytest.mark.parametrize("flag", ["lora", "embedding"])
def test_files_that_are_cut_huge_or_absent(demo, flag):
    whole = SUNSET.read_bytes()
    Path("cut.safetensors").write_bytes(whole[:-1])
    Path("header.safetensors").write_bytes(b"\xff" * 8 + whole[8:])
    Path("old.pt").write_bytes(b"PK\3\4")
    with Path("huge.safetensors").open("wb") as file:
        file.truncate(MAX_LORA_BYTES + 1)
    for name in (*(path.name for path in Path().iterdir()), "absent.safetensors"):
        with pytest.raises(InputError, match=name):
            demo.generate("a dog", **{flag: name})


def test_faulty_embeddings(demo, caplog):
    save_file({"emb_params": np.ones((2, 768), np.float32)}, "wide.safetensors")
    with pytest.raises(InputError, match=r"wide\.safetensors doesn't fit.*768 for SD 1"):
        demo.generate("a wide dog", embedding="wide.safetensors")
    with pytest.raises(InputError, match="A LoRA goes to `lora`"):
        demo.generate("a dog", embedding=SUNSET)
    save_file({"emb_params": np.ones((2, 64), np.float32)}, "zorp.safetensors")
    unused = demo.generate("a zorpy dog", embedding="zorp.safetensors", **QUICK)
    assert "'zorp' is in neither prompt" in caplog.text
    assert unused.image == demo.generate("a zorpy dog", **QUICK).image


def test_an_embedding_stays_in_one_chunk():
    word = [Token(-1 - n, span=3 - n) for n in range(3)]
    chunks = in_chunks([[Token(5)] * 3 + word], size=5, comma=9)
    assert chunks == [[Token(5)] * 3, word]


def test_a_tag_is_for_its_request_alone_and_only_from_the_named_folder(demo):
    shutil.copytree(SUNSET.parent, "loras/styles")
    pipe = Pipeline("demo", provider="cpu", lora_folder="loras")
    expected = demo.generate("a dog", lora=(SUNSET, 0.7), **QUICK).image
    for prompt in ("a dog <lora:sunset:0.7>", "<LORA:Sunset:0:.35> a dog <lora:sunset:.35>"):
        result = pipe.generate(prompt, **QUICK)
        assert (result.image, result.request.prompt) == (expected, prompt)
    assert pipe.generate("a dog", **QUICK).image == demo.generate("a dog", **QUICK).image
    for name in ("styles/sunset", "../loras/styles/sunset", SUNSET.with_suffix(""), "*", "a/b"):
        with pytest.raises(InputError, match="There is no LoRA"):
            pipe.generate(f"a dog <lora:{name}>")
    with pytest.raises(InputError, match="lora_folder"):
        demo.generate("a dog <lora:sunset>")


def test_tags_never_crash_the_parser():
    rng, pieces = random.Random(0), ["<lora:", "<", ">", ":", "a", "1", ".", "nan", "1e999", " "]
    pieces += ["=", "te", "dyn"]
    outcomes = set()
    for _ in range(3000):
        try:
            rest, tags = take_tags(prompt := "".join(rng.choices(pieces, k=9)))
            assert tags or rest == prompt
            outcomes.add(bool(tags))
        except InputError:
            outcomes.add(None)
    assert outcomes == {True, False, None}
    assert take_tags("<lora:" * 16_000)[1] == []


def test_the_ways_to_name_one():
    expected = (("a.safetensors", 0.5),)
    for given in ("a.safetensors:0.5", ["a.safetensors:0,5"], (Path("a.safetensors"), 0.5)):
        assert Request("", lora=given).lora == expected
    assert Request("", lora=r"C:\a.safetensors").lora == ((r"C:\a.safetensors", 1),)
    for given in (5, [("a", float("nan"))], "a:1000", ["a"] * 65):
        with pytest.raises(InputError):
            Request("", lora=given)


def test_another_lora_of_the_same_layers_needs_no_new_load_and_files_are_read_anew():
    pipe, images = Pipeline("demo", provider="cpu"), []
    for rank in (2, 4):
        write_peft("a.safetensors", random_factors(DEMO_FOLDER, rank=rank))
        before = dict(pipe._pool._sessions)
        images.append(pipe.generate("a dog", lora="a.safetensors", **QUICK).image)
    assert pipe._pool._sessions == before and images[0] != images[1]
    pipe.set_loras("a.safetensors")
    Path("a.safetensors").unlink()
    assert pipe.generate("a dog", **QUICK).image == images[1]


def test_a_compilers_cache_is_keyed_on_the_branches(demo):
    adapted = demo._adapters.adapt(Request("", lora=SUNSET))[1][0]
    assert len({each.graph("unet", "model.onnx").digest for each in (demo._model, adapted)}) == 2


def test_from_finds_them_again_by_name(cli):
    shutil.copytree(SUNSET.parent, "models/loras")
    Path("models/embeddings").mkdir()
    save_file({"emb_params": np.eye(2, 64, dtype=np.float32)}, "models/embeddings/zorp.safetensors")
    files = ("--lora", f"{SUNSET}:0.5", "--embedding", "models/embeddings/zorp.safetensors")
    prompt = "a zorp <lora:sunset:0.2>"
    status, out, _ = cli("generate", prompt, *files, "--steps", 2, "-o", "a.png", "--json")
    assert status == 0 and json.loads(out)["request"]["lora"] == [["sunset.safetensors", 0.5]]
    assert cli("generate", "--from", "a.png", "-o", "b.png")[0] == 0
    assert Path("a.png").read_bytes() == Path("b.png").read_bytes()
    with Image.open("a.png") as image:
        assert image.info["parameters"].startswith(f"{prompt} <lora:sunset:0.5>\n")
    assert "sunset.safetensors:0.5" in cli("info", "a.png")[1]
    shutil.rmtree("models/loras")
    assert "no LoRA 'sunset.safetensors'" in cli("generate", "--from", "a.png")[2]


@pytest.mark.parametrize(("scales", "part"), [("1:0", "text_encoder"), ("0:1", "unet")])
def test_a_tags_two_scales_are_the_encoders_and_the_denoisers(scales, part):
    factors = random_factors(DEMO_FOLDER, "attn")
    write_peft("both.safetensors", factors)
    alone = write_peft("one.safetensors", {key: f for key, f in factors.items() if key[0] == part})
    with Pipeline("demo", provider="cpu", lora_folder=".") as pipe:
        tagged = pipe.generate(f"a dog <lora:both:{scales}>", **QUICK).latents
        assert np.array_equal(tagged, pipe.generate("a dog", lora=alone, **QUICK).latents)
        assert not np.array_equal(tagged, pipe.generate("a dog", **QUICK).latents)
