"""Telling which program made an image, from the texts in it, and reading that program's JSON."""

import json
import re
from collections.abc import Collection, Iterator, Mapping
from itertools import islice, zip_longest
from pathlib import PureWindowsPath
from typing import Any, NamedTuple

from ortdiffusion import aliases
from ortdiffusion.errors import InputError
from ortdiffusion.files import file_name
from ortdiffusion.interop import webui
from ortdiffusion.interop.records import UNKNOWN_PROGRAM, Record, Translation, check_count
from ortdiffusion.options import MAX_FILES, option_name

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

# ComfyUI's graph of nodes is read as far as it is one sampler with its prompts, model and size.
MAX_NODES = 2000
_EMBEDDING = r"embedding:([^\s,:()]++)"  # Fooocus calls them up in this way too
_SAMPLERS = ("KSampler", "KSamplerAdvanced")
# These have a node for each group of a KSampler's inputs.
_CUSTOM_SAMPLERS = ("SamplerCustom", "SamplerCustomAdvanced")
_GROUPS = ("noise", "sampler", "sigmas", "guider")
# Nodes that stand for one schedule each. A sampler's own node is named after it.
_SCHEDULERS = {
    "KarrasScheduler": "karras",
    "ExponentialScheduler": "exponential",
    "AlignYourStepsScheduler": "ays",
    "BetaSamplingScheduler": "beta",
    "SDTurboScheduler": "trailing",
}
_TURBO_IS_TRAILING = (1, 10)  # at these step counts: it takes the timesteps 999, 899 and so on
_SETTINGS = ("seed", "noise_seed", "steps", "cfg", "sampler_name", "scheduler")
# Inputs that can be honoured only at these values.
_NEUTRAL_INPUTS: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(("denoise", "eta", "s_noise"), (1,)),
    **dict.fromkeys(("alpha", "beta"), (0.6,)),
    "add_noise": ("enable", True),
    "start_at_step": (0,),
    "rho": (7,),
    "sigma_max": (14.614642,),
    "sigma_min": (0.0291675,),
}
_EMPTY_LATENTS = ("EmptyLatentImage", "EmptySD3LatentImage", "EmptyFlux2LatentImage")
# The input that each of a node's outputs encodes.
_TEXT_INPUTS = {
    "CLIPTextEncode": ("text",),
    "CLIPTextEncodeSDXL": ("text_g",),
    "CLIPTextEncodeFlux": ("t5xxl",),
    "TextEncodeQwenImage21": ("prompt", "negative_prompt"),
}
# The prompt of a node's other encoder. A request has one prompt for both.
_SECOND_TEXTS = {"CLIPTextEncodeSDXL": "text_l", "CLIPTextEncodeFlux": "clip_l"}
_WITH_GUIDANCE = ("FluxGuidance", "CLIPTextEncodeFlux")
_NO_TEXT = "ConditioningZeroOut"
_MODEL_INPUTS = {
    "CheckpointLoaderSimple": "ckpt_name",
    **dict.fromkeys(("UNETLoader", "UnetLoaderGGUF"), "unet_name"),
}
_LORAS = ("LoraLoader", "LoraLoaderModelOnly")
_PRIMITIVES = ("PrimitiveString", "PrimitiveStringMultiline", "PrimitiveInt", "PrimitiveFloat")
_KNOWN = (
    *(*_EMPTY_LATENTS, *_TEXT_INPUTS, _NO_TEXT, *_MODEL_INPUTS, *_LORAS, *_PRIMITIVES),
    *("CLIPSetLastLayer", "RescaleCFG", "CLIPLoader", "VAELoader", "VAEDecode"),
    *("SaveImage", "SaveAnimatedWEBP", "PreviewImage"),
    *("RandomNoise", "KSamplerSelect", "BasicScheduler", "Flux2Scheduler", "BasicGuider"),
    *("CFGGuider", "FluxGuidance", "DualCLIPLoader", "ReferenceLatent", "QwenImage21Cache"),
)


def read_foreign(texts: Mapping[str, str]) -> Record | None:
    """Return the record in an image's texts, or None if they say nothing of how it was made."""
    parameters = texts.get("parameters", "")
    text = parameters or texts.get("comment", "")
    if webui.has_settings(text):  # whose prompt may well be JSON
        return webui.read_parameters(text)
    if "invokeai_metadata" in texts:
        return _read_invoke(_parse_json(texts["invokeai_metadata"]))
    if "class_type" in texts.get("prompt", "") and "sui_image_params" not in text:
        return read_graph(_parse_json(texts["prompt"]))
    if _JSON.match(text):
        return _read_json(text, texts)
    for program, (name, sign) in _UNREAD.items():
        if name in texts and sign in texts[name]:
            raise InputError(f"It is from {program}, which isn't read. Type the prompt.")
    # A comment without settings is a camera's or an editor's.
    return webui.read_parameters(parameters) if parameters.strip() else None


def read_graph(nodes: Mapping[str, Any]) -> Record:
    """Return the record in a ComfyUI graph."""
    graph = _ComfyGraph(nodes)
    sampler = _first_sampler(graph)
    result = Translation(
        "ComfyUI", graph.text(sampler, "positive"), graph.text(sampler, "negative")
    )
    result.take_embeddings(_EMBEDDING)
    result.escape_square_brackets()

    def take(node: _ComfyNode, name: str, option: str | None = None) -> None:
        if isinstance(value := graph.value(node, name), _ComfyNode):
            result.cannot_honour(name, value)
        else:
            result.take(name, str(value).lstrip("-") if option == "clip_skip" else value, option)

    for name in _SETTINGS:
        take(sampler, name)
    for name, neutral in _NEUTRAL_INPUTS.items():
        if (value := sampler.inputs.get(name, neutral[0])) not in neutral:
            result.cannot_honour(name, value)
    for side in ("positive", "negative"):
        for name, text in graph.second_texts(sampler, side):
            result.cannot_honour(f"{side} {name}", text)
    end, steps = sampler.inputs.get("end_at_step"), result.request.steps
    sigmas = graph.source(sampler, "sigmas")
    if sigmas and sigmas.kind == "SDTurboScheduler" and steps not in _TURBO_IS_TRAILING:
        result.cannot_honour("scheduler", f"{sigmas.kind}, replaced by trailing")
    if isinstance(end, int) and steps and end < steps:
        result.cannot_honour("end_at_step", end)
    if latents := graph.empty_latents(sampler):
        take(latents, "width")
        take(latents, "height")
        if (batch := latents.inputs.get("batch_size", 1)) != 1:
            result.cannot_honour("batch_size", batch)  # all of its images share the seed

    clip_chain = list(graph.chain(sampler, "positive", "conditioning", "clip"))
    result.references += islice(graph.references(sampler), MAX_FILES)
    for node in reversed(clip_chain):
        if node.kind in _WITH_GUIDANCE:
            result.take_embedded_guidance("guidance", graph.value(node, "guidance"))
        if node.kind == "CLIPTextEncodeSDXL":
            _list_other_sizes(result, node)
        if node.kind == "CLIPSetLastLayer":
            take(node, "stop_at_clip_layer", "clip_skip")
    for node in reversed(list(graph.chain(sampler, "model"))):
        if node.kind in _MODEL_INPUTS:
            result.model = file_name(node.inputs.get(_MODEL_INPUTS[node.kind]))
        elif node.kind == "RescaleCFG":
            take(node, "multiplier", "guidance_rescale")
        elif node.kind in _LORAS:
            text_scale = graph.value(node, "strength_clip") if node in clip_chain else 0
            result.add_lora(
                node.inputs.get("lora_name"), graph.value(node, "strength_model"), text_scale
            )
    unread = (n for n in graph.nodes.values() if n is not sampler and not _implied_inputs(n))
    others = {node.kind for node in unread if node.kind not in _KNOWN}
    if others:
        result.cannot_honour("other nodes", ", ".join(sorted(others)))
    return result.record()


def _read_json(text: str, texts: Mapping[str, str]) -> Record:
    given = _parse_json(text)
    if isinstance(swarm := given.get("sui_image_params"), dict):
        return _read_swarm(swarm)
    if any(isinstance(node, dict) and "class_type" in node for node in given.values()):
        return read_graph(given)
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
    result.take_embeddings(_EMBEDDING)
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


def _parse_json(text: str) -> dict[str, Any]:
    try:
        content = json.loads(text.strip("\0"))
    except (ValueError, RecursionError):
        content = None
    if not isinstance(content, dict):
        raise InputError("They are JSON that is damaged or of an unknown kind. Type the prompt.")
    return content


class _ComfyNode(NamedTuple):
    kind: str
    inputs: dict[str, Any]  # each a value, or a link: a node's id and the number of its output

    def __str__(self) -> str:
        return f"computed by {self.kind}"


class _ComfyGraph:
    def __init__(self, nodes: Mapping[str, Any]) -> None:
        if len(nodes) > MAX_NODES:
            raise InputError(f"Its ComfyUI graph has over {MAX_NODES:,} nodes. Type the prompt.")
        self.nodes = {
            name: _ComfyNode(str(node.get("class_type")), node["inputs"])
            for name, node in nodes.items()
            if isinstance(node, dict) and isinstance(node.get("inputs"), dict)
        }
        custom = {name: n for name, n in self.nodes.items() if n.kind in _CUSTOM_SAMPLERS}
        self.nodes |= {name: self._as_one_node(node) for name, node in custom.items()}

    def _as_one_node(self, sampler: _ComfyNode) -> _ComfyNode:
        """Return a custom sampler with the inputs that a KSampler would have."""
        inputs: dict[str, Any] = {}
        for node in filter(None, (self.source(sampler, name) for name in _GROUPS)):
            for earlier in self.chain(node, "sigmas"):  # the scheduler behind a SplitSigmas, say
                inputs |= earlier.inputs | _implied_inputs(earlier)
            inputs |= node.inputs | _implied_inputs(node)
            if node.kind == "BasicGuider":
                inputs |= {"positive": inputs.pop("conditioning", None), "cfg": 1}
        return _ComfyNode(sampler.kind, inputs | sampler.inputs)

    def source(self, node: _ComfyNode, name: str) -> _ComfyNode | None:
        link = node.inputs.get(name)
        return self.nodes.get(str(link[0])) if isinstance(link, list) and link else None

    def chain(self, node: _ComfyNode, *names: str) -> Iterator[_ComfyNode]:
        """Yield the node that feeds the first of these inputs, then the one that feeds that."""
        seen = set()
        while source := next(filter(None, (self.source(node, name) for name in names)), None):
            if id(source) in seen:
                return
            seen.add(id(node := source))
            yield node

    def value(self, node: _ComfyNode, name: str) -> Any:
        """Return an input's value. If a node computes it, return that node."""
        source = self.source(node, name)
        if source is None:
            return node.inputs.get(name)
        return source.inputs.get("value") if source.kind in _PRIMITIVES else source

    def empty_latents(self, sampler: _ComfyNode) -> _ComfyNode | None:
        latents = self.source(sampler, "latent_image")
        return latents if latents and latents.kind in _EMPTY_LATENTS else None

    def text(self, sampler: _ComfyNode, side: str) -> str:
        link = sampler.inputs.get(side)
        if side == "negative" and link is None and sampler.kind in _CUSTOM_SAMPLERS:
            return ""
        for node in self.chain(sampler, side, "conditioning"):
            if node.kind == _NO_TEXT:
                return ""
            for output, name in enumerate(_TEXT_INPUTS.get(node.kind, ())):
                is_linked = isinstance(link, list) and link[1:] == [output]
                if is_linked and isinstance(text := self.value(node, name), str):
                    return text
            link = node.inputs.get(side) or node.inputs.get("conditioning")
        raise InputError(f"Its ComfyUI graph computes the {side} prompt. Type the prompt.")

    def second_texts(self, sampler: _ComfyNode, side: str) -> Iterator[tuple[str, object]]:
        """Yield the input and the text of a second encoder, if its prompt isn't the first's."""
        for node in self.chain(sampler, side, "conditioning"):
            if node.kind == _NO_TEXT:
                return
            if (name := _SECOND_TEXTS.get(node.kind, "")) in node.inputs:
                text, first = (self.value(node, key) for key in (name, *_TEXT_INPUTS[node.kind]))
                if isinstance(text, _ComfyNode) or text != first:
                    yield name, text or "(empty)"

    def references(self, sampler: _ComfyNode) -> Iterator[str]:
        """Yield the name of each image that the prompt comes with, in their order."""
        for node in reversed(list(self.chain(sampler, "positive", "conditioning"))):
            for name in node.inputs:
                is_latent = (node.kind, name) == ("ReferenceLatent", "latent")
                is_image = is_latent or (node.kind in _TEXT_INPUTS and name.startswith("images."))
                if is_image and (first := self.source(node, name)):
                    *_, loader = first, *self.chain(first, "pixels", "image")
                    file = loader.inputs.get("image")
                    yield PureWindowsPath(file).name if isinstance(file, str) else loader.kind


def _list_other_sizes(result: Translation, encoder: _ComfyNode) -> None:
    """List what SDXL was told of the size and crop, where we tell it the image's own size."""
    size = {"width": result.request.width, "height": result.request.height}
    ours = (
        size | {f"target_{name}": side for name, side in size.items()} | {"crop_w": 0, "crop_h": 0}
    )
    for name, value in ours.items():
        if isinstance(told := encoder.inputs.get(name), int) and value not in (told, None):
            result.cannot_honour(f"SDXL's {name}", told)


def _implied_inputs(node: _ComfyNode) -> dict[str, str]:
    """Return the KSampler input that a scheduler's or a sampler's node stands for by its kind."""
    if node.kind in _SCHEDULERS:
        return {"scheduler": _SCHEDULERS[node.kind]}
    sampler, _ = aliases.sampler_and_schedule(node.kind.removeprefix("Sampler"))
    is_sampler = node.kind.startswith("Sampler") and sampler in aliases.SAMPLERS
    return {"sampler_name": sampler} if is_sampler else {}


def _first_sampler(graph: _ComfyGraph) -> _ComfyNode:
    """Return the sampler that starts the image. Any others go on from its latents."""
    samplers = [node for node in graph.nodes.values() if node.kind in _SAMPLERS + _CUSTOM_SAMPLERS]
    starts = list(filter(graph.empty_latents, samplers))
    if len(found := starts or samplers) != 1:
        fault = f"{len(found)} samplers that could have made it" if found else "no KSampler node"
        raise InputError(f"Its ComfyUI graph has {fault}. Type the prompt and the settings.")
    return found[0]
