"""Telling which program made an image, from the texts in it."""

import re
from collections.abc import Collection, Mapping
from itertools import zip_longest
from typing import Any

from ortdiffusion.errors import InputError
from ortdiffusion.files import file_name
from ortdiffusion.interop import comfyui, webui
from ortdiffusion.interop.records import Record
from ortdiffusion.interop.translation import UNKNOWN_PROGRAM, Translation, check_count, parse_json
from ortdiffusion.options import option_name

_INVOKE_WEIGHT = re.compile(r"[\w)][+-]+(?![\w(])|\)[0-9.]+")
# What these programs state, and changes no pixel or is read in another way.
_INVOKE_OTHERS = (
    *("app_version", "created_by", "id", "type", "is_intermediate", "use_cache", "_canvas_objects"),
    *("model", "loras", "clip_skip", "scheduler", "rand_device", "canvas_v2_metadata"),
)
_SWARM_OTHERS = (
    *("swarm_version", "date", "generation_time", "aspectratio", "sidelength", "automaticvae"),
    *("images", "batchsize", "model", "loras", "loraweights", "clipstopatlayer"),
)
_FOOOCUS_OTHERS = (
    *("version", "created_by", "metadata_scheme", "performance", "refiner_switch", "model"),
    *("base_model", "base_model_hash", "loras", "full_prompt", "full_negative_prompt"),
)
_NEUTRAL = {"vae": "Default (model)"}
_EMBEDDED_GUIDANCE = {"InvokeAI": "guidance", "SwarmUI": "fluxguidancescale"}


def read_invoke(stated: Mapping[str, Any]) -> Record:
    result = _with_prompts("InvokeAI", stated)
    prompts = {"positive": result.request.prompt, "negative": result.request.negative}
    if weight := _INVOKE_WEIGHT.search(" ".join(filter(None, prompts.values()))):
        result.cannot_honour("InvokeAI's weights", f"such as {weight[0][:20]}")
    result.take_embeddings(r"<([^<>:]++)>")
    result.escape_square_brackets()
    result.model = _invoke_name(stated.get("model"))
    result.take("scheduler", stated.get("scheduler"), "sampler")
    result.take("rand_device", stated.get("rand_device"), "rng")
    if isinstance(skipped := stated.get("clip_skip"), int) and skipped:
        result.take("clip_skip", skipped + 1)  # it counts the layers that are left out
    for each in (each for each in _listed(stated.get("loras")) if isinstance(each, dict)):
        result.add_lora(_invoke_name(each.get("model") or each.get("lora")), each.get("weight"))
    repeats = [
        f"{n}_style_prompt" for n, t in prompts.items() if stated.get(f"{n}_style_prompt") == t
    ]
    is_plain = str(stated.get("generation_mode")).endswith("txt2img")
    return _with_the_rest(
        result, stated, [*_INVOKE_OTHERS, *repeats, *["generation_mode"] * is_plain]
    )


def read_swarm(stated: Mapping[str, Any]) -> Record:
    result = _with_prompts("SwarmUI", stated)
    result.take_embeddings(r"<embed(?:ding)?:([^<>]++)>")
    result.model = file_name(stated.get("model") or "") or None
    result.take("sampler", "euler")  # it leaves out its default
    if layer := stated.get("clipstopatlayer"):
        result.take("clipstopatlayer", str(layer).removeprefix("-"), "clip_skip")
    names, scales = (_listed(stated.get(key)) for key in ("loras", "loraweights"))
    for name, scale in zip_longest(names, scales[: len(names)], fillvalue=1):
        result.add_lora(name, scale)
    return _with_the_rest(result, stated, _SWARM_OTHERS)


def read_flat(stated: Mapping[str, Any], program: str) -> Record:
    """Read Fooocus's settings, or those of any program that uses the usual names."""
    result = _with_prompts(program, stated)
    result.take_embeddings(comfyui.EMBEDDING)
    result.model = file_name(stated.get("base_model") or stated.get("model") or "") or None
    for each in _listed(stated.get("loras")):
        name, scale, *_ = [*each, 1, 1] if isinstance(each, list) else (each, 1)
        result.add_lora(name, scale)
    repeats = [key for key in stated if key.startswith("lora_combined_")]
    return _with_the_rest(result, stated, {*_FOOOCUS_OTHERS, *repeats})


def _with_prompts(program: str, stated: Mapping[str, Any]) -> Translation:
    check_count(stated)
    options = {option_name(key): value for key, value in stated.items()}
    return Translation(program, options.get("prompt"), options.get("negative"))


def _with_the_rest(
    result: Translation, stated: Mapping[str, Any], others: Collection[str]
) -> Record:
    # In this order, "sampler" comes before "scheduler", whose meaning depends on it.
    for key, value in sorted(stated.items()):
        is_read = key in others or option_name(key) in ("prompt", "negative")
        if key == _EMBEDDED_GUIDANCE.get(result.program) and value is not None:
            result.take_embedded_guidance(key, value)
        elif not is_read and value != _NEUTRAL.get(key):
            result.take(key, value)
    return result.record()


def _invoke_name(model: Any) -> str | None:
    name = model.get("name") or model.get("model_name") if isinstance(model, dict) else model
    return str(name) if name else None


def _listed(value: Any) -> list[Any]:
    """Return a list, which SwarmUI may write as text with commas."""
    items = value if isinstance(value, list) else str(value).split(",") if value else []
    check_count(items)
    return items


_JSON = re.compile(r'[\s\[]*+(\{\s*+["}]|(?<=\[)")')
# A text's name, and what it holds, in the images of programs whose settings aren't read.
_UNREAD = {
    "NovelAI": ("Software", "NovelAI"),
    "an InvokeAI before version 3": ("sd-metadata", ""),
    "Easy Diffusion": ("use_stable_diffusion_model", ""),
    "Draw Things": ("XML:com.adobe.xmp", "Draw Things"),
    "Midjourney": ("Description", "Job ID:"),
    "ComfyUI, with only its editor's workflow": ("workflow", ""),
}


def read_foreign(texts: Mapping[str, str]) -> Record | None:
    """Return the record in an image's texts, or None if they say nothing of how it was made."""
    parameters = texts.get("parameters", "")
    stated = parameters or texts.get("comment", "")
    if webui.has_settings(stated):  # whose prompt may well be JSON
        return webui.read_parameters(stated)
    if "invokeai_metadata" in texts:
        return read_invoke(parse_json(texts["invokeai_metadata"]))
    if "class_type" in texts.get("prompt", "") and "sui_image_params" not in stated:
        return comfyui.read_graph(parse_json(texts["prompt"]))
    if _JSON.match(stated):
        return _read_json(stated, texts)
    for program, (name, sign) in _UNREAD.items():
        if name in texts and sign in texts[name]:
            raise InputError(f"It is from {program}, which isn't read. Type the prompt.")
    # A comment without settings is a camera's or an editor's.
    return webui.read_parameters(parameters) if parameters.strip() else None


def _read_json(text: str, texts: Mapping[str, str]) -> Record:
    stated = parse_json(text)
    if isinstance(swarm := stated.get("sui_image_params"), dict):
        return read_swarm(swarm)
    if any(isinstance(node, dict) and "class_type" in node for node in stated.values()):
        return comfyui.read_graph(stated)
    is_fooocus = "fooocus_scheme" in texts or "metadata_scheme" in stated
    return read_flat(stated, "Fooocus" if is_fooocus else UNKNOWN_PROGRAM)
