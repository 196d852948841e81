"""Other programs' images, with their settings as those programs write them."""

import copy
import json
import random
from pathlib import Path

import pytest
from PIL import ExifTags, Image, PngImagePlugin

from ortdiffusion import Request
from ortdiffusion.errors import InputError
from ortdiffusion.interop.metadata import read_record
from ortdiffusion.interop.programs import read_foreign
from tests.support.processes import linux_only, run_with_little_memory

PIXELS = Image.new("RGB", (8, 8))
BASICS = {"steps": 4, "seed": 5, "guidance": 7, "width": 64, "height": 96}
LINE = "Steps: 4, CFG scale: 7, Seed: 5, Size: 64x96"


def node(kind, **inputs):
    return {"class_type": kind, "inputs": inputs}


SAMPLER = {"seed": 5, "steps": 4, "cfg": 7.0, "sampler_name": "dpmpp_2m", "scheduler": "karras"}
LINKS = {"model": ["9", 0], "positive": ["7", 0], "negative": ["6", 0], "latent_image": ["5", 0]}
COMFY = {
    "3": node("KSampler", **SAMPLER, **LINKS, denoise=1.0),
    "4": node("CheckpointLoaderSimple", ckpt_name="SD1.5\\dream_8.safetensors"),
    "5": node("EmptyLatentImage", width=64, height=96, batch_size=1),
    "6": node("CLIPTextEncode", text="(embedding:neg/Easy.pt:1.2), blur", clip=["10", 0]),
    "7": node("CLIPTextEncode", text=["11", 0], clip=["10", 0]),
    "8": node("SaveImage", filename_prefix="ComfyUI"),
    "9": node(
        "LoraLoader",
        **{"lora_name": "styles/ink.safetensors", "strength_model": 0.8, "strength_clip": 0.5},
        **{"model": ["4", 0], "clip": ["4", 1]},
    ),
    "10": node("CLIPSetLastLayer", stop_at_clip_layer=-2, clip=["9", 1]),
    "11": node("PrimitiveStringMultiline", value="a [red] kite"),
}
INVOKE = {
    "generation_mode": "txt2img",
    "positive_prompt": "a well-lit kite",
    "negative_prompt": "<Easy>, blur",
    "positive_style_prompt": "a well-lit kite",
    **{"width": 64, "height": 96, "seed": 5, "steps": 4, "cfg_scale": 7.0, "rand_device": "cuda"},
    **{"cfg_rescale_multiplier": 0.7, "scheduler": "dpmpp_2m_sde_k", "clip_skip": 1},
    "model": {"key": "1f", "name": "dream_8", "base": "sd-1"},
    "loras": [{"model": {"name": "ink"}, "weight": 0.75}],
    **{"seamless_x": False, "controlnets": [], "app_version": "5.4.2"},
}
SWARM = {
    "sui_image_params": {
        **{"prompt": "a kite", "negativeprompt": "<embed:Easy>", "model": "Official/dream_8"},
        **{"seed": 5, "steps": "4", "cfgscale": 7.0, "width": 64, "height": 96},
        **{"loras": "a/ink,wash", "loraweights": ["0.5", "1"], "clipstopatlayer": -2},
        **{"aspectratio": "2:3", "automaticvae": True, "swarm_version": "0.9.3.1"},
    },
    "sui_extra_data": {"date": "2025-01-01"},
}
FOOOCUS = {
    **{"prompt": "a kite", "negative_prompt": "(a:1.2), (b:1.3), (c:1.1)", "seed": "5", "steps": 4},
    **{"guidance_scale": 7, "resolution": "(64, 96)", "base_model": "dream_8", "clip_skip": 2},
    **{"sampler": "dpmpp_2m_sde_gpu", "scheduler": "karras", "vae": "Default (model)"},
    **{"loras": [["ink", 0.1, "4852686128"]], "lora_combined_1": "ink : 0.1", "sharpness": 2},
    **{"styles": "['Fooocus V2']", "refiner_model": "None", "metadata_scheme": "fooocus"},
}


def png(**texts):
    info = PngImagePlugin.PngInfo()
    for name, text in texts.items():
        info.add_text(name, text if isinstance(text, str | bytes) else json.dumps(text, indent=1))
    PIXELS.save("theirs.png", pnginfo=info)
    return read_record(Path("theirs.png"))


def with_exif(name, **tags):
    exif = Image.Exif()
    exif.update({ExifTags.Base[tag]: value for tag, value in tags.items()})
    PIXELS.save(name, exif=exif)
    return read_record(Path(name))


def test_comfyui():
    record = png(prompt=COMFY, workflow=" " * 3_000_000)
    settings = {"sampler": "dpmpp-2m", "schedule": "karras", "clip_skip": 2, **BASICS}
    prompt = r"a \[red\] kite <lora:ink:0.5:0.8>"
    assert record.request == Request(prompt, negative="(Easy:1.2), blur", **settings)
    assert (record.program, record.model, record.unhonoured) == ("ComfyUI", "dream_8", {})
    assert record.files == {"embedding": ("Easy",)}
    assert with_exif("a.webp", Model=f"prompt:{json.dumps(COMFY)}", Make="workflow:{}") == record


def test_comfyuis_other_nodes_are_listed():
    graph = COMFY | {
        "1": node("KSampler", **SAMPLER | LINKS | {"steps": 9, "latent_image": ["2", 0]}),
        "2": node("LatentUpscale", samples=["3", 0]),
        "3": node("KSamplerAdvanced", **LINKS, steps=4, noise_seed=["12", 0], end_at_step=3),
        "6": node("ConditioningZeroOut", conditioning=["7", 0]),
        "12": node("Seed Generator", seed=1),
    }
    record = png(prompt=graph)
    assert (record.request.steps, record.request.negative) == (4, None)
    assert record.unhonoured == {
        "noise_seed": "computed by Seed Generator",
        "end_at_step": "3",
        "other nodes": "KSampler, LatentUpscale, Seed Generator",
    }


def test_invokeai():
    record = png(invokeai_metadata=INVOKE)
    settings = {"sampler": "dpmpp-2m-sde", "schedule": "karras", "clip_skip": 2, "rng": "cuda"}
    settings |= {"negative": "Easy, blur", "guidance_rescale": 0.7, **BASICS}
    assert record.request == Request("a well-lit kite <lora:ink:0.75>", **settings)
    assert (record.program, record.model, record.unhonoured) == ("InvokeAI", "dream_8", {})
    changes = {"generation_mode": "img2img", "negative_prompt": "(blur)++", "seamless_x": True}
    lost = png(invokeai_metadata=INVOKE | changes).unhonoured
    assert list(lost) == ["InvokeAI's weights", "generation_mode", "seamless_x"]


def test_swarmui():
    record = png(parameters=SWARM)
    settings = {"sampler": "euler", "schedule": "linspace", "clip_skip": 2, "negative": "Easy"}
    assert record.request == Request("a kite <lora:ink:0.5> <lora:wash:1>", **settings, **BASICS)
    assert (record.program, record.model, record.unhonoured) == ("SwarmUI", "dream_8", {})
    comment = b"UNICODE\0" + json.dumps(SWARM, indent=2).encode("utf-16-le")
    assert with_exif("a.jpg", UserComment=comment) == record


def test_fooocus():
    record = png(parameters=json.dumps(FOOOCUS), fooocus_scheme="fooocus")
    settings = {"sampler": "dpmpp-2m-sde", "schedule": "karras", "clip_skip": 2, **BASICS}
    negative = FOOOCUS["negative_prompt"]
    assert record.request == Request("a kite <lora:ink:0.1>", negative=negative, **settings)
    assert (record.program, record.model) == ("Fooocus", "dream_8")
    assert list(record.unhonoured) == ["sharpness", "styles"]
    assert with_exif("a.jpg", UserComment=json.dumps(FOOOCUS), Software="Fooocus v2") == record


def test_stable_diffusion_cpp():
    text = (
        "un café\nSteps: 4, CFG scale: 7.000000, Guidance: 3.500000, Eta: 0.000000, Seed: 5, "
        "Size: 64x96, Model: dream_8.safetensors, RNG: cuda, Sampler: euler_a karras, "
        'Version: stable-diffusion.cpp, SDCPP: {"seed":5,"a":"b, Seed: 6"}'
    ).encode()
    record = png(parameters=text)
    settings = {"sampler": "euler-a", "schedule": "karras", "rng": "cuda", **BASICS}
    assert record.request == Request("un café", **settings)
    assert (record.program, record.model) == ("stable-diffusion.cpp", "dream_8")
    assert record.unhonoured == {}
    PIXELS.save("a.jpg", comment=b"parameters\0" + text)
    assert read_record(Path("a.jpg")) == record


@pytest.mark.parametrize(
    ("stated", "sampler", "schedule"),
    [
        ("Restart Karras", "heun", "karras"),
        ("DPM++ 2M SDE Heun Exponential", "dpmpp-2m-sde", "exponential"),
        ("euler_ancestral_cfg_pp_sgm_uniform", "euler-a", "sgm-uniform"),
        ("DPM fast, Schedule type: Karras", "dpmpp-2m", "karras"),
        ("ipndm", "dpmpp-2m", "linspace"),
    ],
)
def test_an_unknown_sampler_keeps_its_schedule(stated, sampler, schedule):
    record = png(parameters=f"a dog\n{LINE}, Sampler: {stated}")
    assert (record.request.sampler, record.request.schedule) == (sampler, schedule)
    assert record.unhonoured["Sampler"].endswith(f"replaced by {sampler}")


def test_lines_after_the_settings_and_a_comment_in_the_first_directory():
    plain = png(parameters=f"a dog\n{LINE}")
    assert plain.request == Request("a dog", rng="cuda", schedule="linspace", **BASICS)
    assert png(parameters=f"a dog\n{LINE}\nTemplate: a {{dog|fox}}\nNegative Template: b") == plain
    assert list(png(parameters=f"a dog\n{LINE}\nmore").unhonoured.values()) == ["more"]
    comment = b"UNICODE\0" + f"a dog\n{LINE}".encode("utf-16-be")
    assert with_exif("a.jpg", UserComment=comment) == plain


def test_json_that_someone_typed_as_the_web_uis_prompt_stays_the_prompt():
    assert png(parameters=f'{{"prompt": "a"}}\n{LINE}').request.prompt == '{"prompt": "a"}'


@pytest.mark.parametrize(
    ("texts", "message"),
    [
        ({"prompt": {"6": COMFY["6"]}}, "ComfyUI graph has no KSampler"),
        ({"prompt": COMFY | {"30": COMFY["3"]}}, "ComfyUI graph has 2 samplers"),
        ({"prompt": COMFY | {"11": node("Wildcards")}}, "ComfyUI graph computes the positive"),
        ({"prompt": COMFY | {"7": node("Loop", conditioning=["7", 0])}}, "computes the positive"),
        ({"prompt": dict.fromkeys(range(2001), COMFY["8"])}, "over 2,000 nodes"),
        ({"workflow": "{}"}, "from ComfyUI"),
        ({"Software": "NovelAI", "Comment": {"prompt": "a"}}, "from NovelAI"),
        ({"sd-metadata": "{}"}, "InvokeAI before version 3"),
        ({"Description": "a fox Job ID: 6d0f"}, "from Midjourney"),
        ({"Software": "GIMP 3"}, "only that 'GIMP 3' saved it"),
        ({"invokeai_metadata": {"seed": 1}}, "InvokeAI, and states no prompt"),
        ({"parameters": {"text": "a", "b": "Steps: 1, a: 2, c: 3"}}, "states no prompt"),
        ({"parameters": json.dumps(FOOOCUS)[:-9]}, "JSON that is damaged"),
        ({"parameters": '["a kite"]'}, "JSON that is damaged or of an unknown kind"),
        ({"parameters": '{"a":' * 100_000}, "JSON that is damaged"),
        ({"parameters": {"prompt": "a"} | dict.fromkeys(range(1001), 1)}, "over 1,000 settings"),
        ({"parameters": " " * 2_500_001}, "over 2,500,000 characters"),
    ],
)
def test_what_cannot_be_read_is_named(texts, message):
    with pytest.raises(InputError, match=message):
        png(**texts)


@linux_only
def test_huge_texts_are_refused_in_little_memory():
    cases = {
        "over 2,500,000 characters": ("a" * 20_000_000, False),
        "over 64 MB of text": ("a" * 70_000_000, True),
        "over 1,000 settings": (f"a\n{LINE}" + "".join(f",k{n}:" for n in range(200_000)), False),
        "states no prompt": ('{"a": [' + "{}," * 800_000 + "{}]}", False),
    }
    script = "from ortdiffusion.interop.metadata import read_record\n"
    for number, (text, is_compressed) in enumerate(cases.values()):
        info = PngImagePlugin.PngInfo()
        info.add_text("parameters", text, zip=is_compressed)
        PIXELS.save(f"{number}.png", pnginfo=info)
        script += f"attempt(lambda: read_record('{number}.png'))\n"
    for line, message in zip(run_with_little_memory(script), cases, strict=True):
        assert line.startswith("InputError") and message in line


def test_a_cameras_comment_is_no_prompt():
    with pytest.raises(InputError, match="doesn't say how"):
        with_exif("a.jpg", UserComment=b"ASCII\0\0\0Screenshot")


@pytest.mark.parametrize(
    ("name", "stated"),
    [("prompt", COMFY), ("invokeai_metadata", INVOKE), ("parameters", SWARM), ("comment", FOOOCUS)],
)
def test_any_value_in_any_place_gives_a_record_or_an_input_error(name, stated):
    rng, read = random.Random(0), 0
    odd = [None, True, -1, 1e999, 10**400, "", "<:>", "\ud800", [], [[]], ["3", 0], {}, {"a": {}}]
    for _ in range(1500):
        place = changed = copy.deepcopy(stated)
        while True:
            key = rng.choice(list(place) if isinstance(place, dict) else range(len(place)))
            if not (place[key] and isinstance(place[key], dict | list)) or rng.random() < 0.2:
                break
            place = place[key]
        place[key] = rng.choice(odd)
        try:
            record = read_foreign({name: json.dumps(changed)})
        except InputError:
            continue
        read += 1
        assert "{" not in record.request.prompt.partition("<lora:")[0]
    assert read > 750
