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
# What these programs record, and changes no pixel or is read in another way.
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
    text = parameters or texts.get("comment", "")
    if webui.has_settings(text):  # whose prompt may well be JSON
        return webui.read_parameters(text)
    if "invokeai_metadata" in texts:
        return _read_invoke(parse_json(texts["invokeai_metadata"]))
    if "class_type" in texts.get("prompt", "") and "sui_image_params" not in text:
        return comfyui.read_graph(parse_json(texts["prompt"]))
    if _JSON.match(text):
        return _read_json(text, texts)
    for program, (name, sign) in _UNREAD.items():
        if name in texts and sign in texts[name]:
            raise InputError(f"It is from {program}, which isn't read. Type the prompt.")
    # A comment without settings is a camera's or an editor's.
    return webui.read_parameters(parameters) if parameters.strip() else None


def _read_json(text: str, texts: Mapping[str, str]) -> Record:
    given = parse_json(text)
    if isinstance(swarm := given.get("sui_image_params"), dict):
        return _read_swarm(swarm)
    if any(isinstance(node, dict) and "class_type" in node for node in given.values()):
        return comfyui.read_graph(given)
    is_fooocus = "fooocus_scheme" in texts or "metadata_scheme" in given
    return _read_flat(given, "Fooocus" if is_fooocus else UNKNOWN_PROGRAM)


def _read_invoke(given: Mapping[str, Any]) -> Record:
    result = _with_prompts("InvokeAI", given)
    prompts = {"positive": result.request.prompt, "negative": result.request.negative}
    if weight := _INVOKE_WEIGHT.search(" ".join(filter(None, prompts.values()))):
        result.cannot_honour("InvokeAI's weights", f"such as {weight[0][:20]}")
    result.take_embeddings(r"<([^<>:]++)>")
    result.escape_square_brackets()
    result.model = _invoke_name(given.get("model"))
    result.take("scheduler", given.get("scheduler"), "sampler")
    result.take("rand_device", given.get("rand_device"), "rng")
    if isinstance(skipped := given.get("clip_skip"), int) and skipped:
        result.take("clip_skip", skipped + 1)  # it counts the layers that are left out
    for lora in (item for item in _listed(given.get("loras")) if isinstance(item, dict)):
        result.add_lora(_invoke_name(lora.get("model") or lora.get("lora")), lora.get("weight"))
    repeats = [
        f"{n}_style_prompt" for n, t in prompts.items() if given.get(f"{n}_style_prompt") == t
    ]
    is_plain = str(given.get("generation_mode")).endswith("txt2img")
    return _with_the_rest(
        result, given, [*_INVOKE_OTHERS, *repeats, *["generation_mode"] * is_plain]
    )


def _read_swarm(given: Mapping[str, Any]) -> Record:
    result = _with_prompts("SwarmUI", given)
    result.take_embeddings(r"<embed(?:ding)?:([^<>]++)>")
    result.model = file_name(given.get("model") or "") or None
    result.take("sampler", "euler")  # it leaves out its default
    if layer := given.get("clipstopatlayer"):
        result.take("clipstopatlayer", str(layer).removeprefix("-"), "clip_skip")
    names, scales = (_listed(given.get(key)) for key in ("loras", "loraweights"))
    for name, scale in zip_longest(names, scales[: len(names)], fillvalue=1):
        result.add_lora(name, scale)
    return _with_the_rest(result, given, _SWARM_OTHERS)


def _read_flat(given: Mapping[str, Any], program: str) -> Record:
    """Read Fooocus's settings, or those of any program that uses the usual names."""
    result = _with_prompts(program, given)
    result.take_embeddings(comfyui.EMBEDDING)
    result.model = file_name(given.get("base_model") or given.get("model") or "") or None
    for lora in _listed(given.get("loras")):
        name, scale, *_ = [*lora, 1, 1] if isinstance(lora, list) else (lora, 1)
        result.add_lora(name, scale)
    repeats = [key for key in given if key.startswith("lora_combined_")]
    return _with_the_rest(result, given, {*_FOOOCUS_OTHERS, *repeats})


def _with_prompts(program: str, given: Mapping[str, Any]) -> Translation:
    check_count(given)
    options = {option_name(key): value for key, value in given.items()}
    return Translation(program, options.get("prompt"), options.get("negative"))


def _with_the_rest(
    result: Translation, given: Mapping[str, Any], others: Collection[str]
) -> Record:
    # In this order, "sampler" comes before "scheduler", whose meaning depends on it.
    for key, value in sorted(given.items()):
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
