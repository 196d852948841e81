"""ComfyUI's graph of nodes, as far as it is one sampler with its prompts, model and size."""

from collections.abc import Iterator, Mapping
from itertools import islice
from pathlib import PureWindowsPath
from typing import Any, NamedTuple

from ortdiffusion import aliases
from ortdiffusion.errors import InputError
from ortdiffusion.files import file_name
from ortdiffusion.interop.records import Record
from ortdiffusion.interop.translation import Translation
from ortdiffusion.options import MAX_FILES

MAX_NODES = 2000
EMBEDDING = r"embedding:([^\s,:()]++)"  # Fooocus calls them up in this way too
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
_NEUTRAL: dict[str, tuple[object, ...]] = {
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


class _Node(NamedTuple):
    kind: str
    inputs: dict[str, Any]  # each a value, or a link: a node's id and the number of its output


class _Graph:
    def __init__(self, nodes: Mapping[str, Any]) -> None:
        if len(nodes) > MAX_NODES:
            raise InputError(f"Its ComfyUI graph has over {MAX_NODES:,} nodes. Type the prompt.")
        self.nodes = {
            name: _Node(str(node.get("class_type")), node["inputs"])
            for name, node in nodes.items()
            if isinstance(node, dict) and isinstance(node.get("inputs"), dict)
        }
        custom = {name: n for name, n in self.nodes.items() if n.kind in _CUSTOM_SAMPLERS}
        self.nodes |= {name: self._as_one_node(node) for name, node in custom.items()}

    def _as_one_node(self, sampler: _Node) -> _Node:
        """Return a custom sampler with the inputs that a KSampler would have."""
        inputs: dict[str, Any] = {}
        for node in filter(None, (self.source(sampler, name) for name in _GROUPS)):
            for earlier in self.chain(node, "sigmas"):  # the scheduler behind a SplitSigmas, say
                inputs |= earlier.inputs | _implied_inputs(earlier)
            inputs |= node.inputs | _implied_inputs(node)
            if node.kind == "BasicGuider":
                inputs |= {"positive": inputs.pop("conditioning", None), "cfg": 1}
        return _Node(sampler.kind, inputs | sampler.inputs)

    def source(self, node: _Node, name: str) -> _Node | None:
        link = node.inputs.get(name)
        return self.nodes.get(str(link[0])) if isinstance(link, list) and link else None

    def chain(self, node: _Node, *names: str) -> Iterator[_Node]:
        """Yield the node that feeds the first of these inputs, then the one that feeds that."""
        seen = set()
        while source := next(filter(None, (self.source(node, name) for name in names)), None):
            if id(source) in seen:
                return
            seen.add(id(node := source))
            yield node

    def value(self, node: _Node, name: str) -> Any:
        """Return an input's value. If a node computes it, return that node."""
        source = self.source(node, name)
        if source is None:
            return node.inputs.get(name)
        return source.inputs.get("value") if source.kind in _PRIMITIVES else source

    def empty_latents(self, sampler: _Node) -> _Node | None:
        latents = self.source(sampler, "latent_image")
        return latents if latents and latents.kind in _EMPTY_LATENTS else None

    def text(self, sampler: _Node, side: str) -> str:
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

    def second_texts(self, sampler: _Node, side: str) -> Iterator[tuple[str, str]]:
        """Yield the input and the text of a second encoder, if its prompt isn't the first's."""
        for node in self.chain(sampler, side, "conditioning"):
            if node.kind == _NO_TEXT:
                return
            if (name := _SECOND_TEXTS.get(node.kind, "")) in node.inputs:
                text, first = (self.value(node, key) for key in (name, *_TEXT_INPUTS[node.kind]))
                if isinstance(text, _Node):
                    yield name, f"computed by {text.kind}"
                elif text != first:
                    yield name, text or "(empty)"

    def references(self, sampler: _Node) -> Iterator[str]:
        """Yield the name of each image that the prompt comes with, in their order."""
        for node in reversed(list(self.chain(sampler, "positive", "conditioning"))):
            for name in node.inputs:
                is_latent = (node.kind, name) == ("ReferenceLatent", "latent")
                is_image = is_latent or (node.kind in _TEXT_INPUTS and name.startswith("images."))
                if is_image and (first := self.source(node, name)):
                    *_, loader = first, *self.chain(first, "pixels", "image")
                    file = loader.inputs.get("image")
                    yield PureWindowsPath(file).name if isinstance(file, str) else loader.kind


def read_graph(nodes: Mapping[str, Any]) -> Record:
    graph = _Graph(nodes)
    sampler = _first_sampler(graph)
    result = Translation(
        "ComfyUI", graph.text(sampler, "positive"), graph.text(sampler, "negative")
    )
    result.take_embeddings(EMBEDDING)
    result.escape_square_brackets()

    def take(node: _Node, name: str, option: str | None = None) -> None:
        if isinstance(value := graph.value(node, name), _Node):
            result.cannot_honour(name, f"computed by {value.kind}")
        else:
            result.take(name, str(value).lstrip("-") if option == "clip_skip" else value, option)

    for name in _SETTINGS:
        take(sampler, name)
    for name, neutral in _NEUTRAL.items():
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
            guidance = graph.value(node, "guidance")
            computed = isinstance(guidance, _Node) and f"computed by {guidance.kind}"
            result.take_embedded_guidance("guidance", computed or guidance)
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


def _list_other_sizes(result: Translation, encoder: _Node) -> None:
    """List what SDXL was told of the size and crop, where we tell it the image's own size."""
    size = {"width": result.request.width, "height": result.request.height}
    ours = (
        size | {f"target_{name}": side for name, side in size.items()} | {"crop_w": 0, "crop_h": 0}
    )
    for name, value in ours.items():
        if isinstance(told := encoder.inputs.get(name), int) and value not in (told, None):
            result.cannot_honour(f"SDXL's {name}", told)


def _implied_inputs(node: _Node) -> dict[str, str]:
    """Return the KSampler input that a scheduler's or a sampler's node stands for by its kind."""
    if node.kind in _SCHEDULERS:
        return {"scheduler": _SCHEDULERS[node.kind]}
    sampler, _ = aliases.sampler_and_schedule(node.kind.removeprefix("Sampler"))
    is_sampler = node.kind.startswith("Sampler") and sampler in aliases.SAMPLERS
    return {"sampler_name": sampler} if is_sampler else {}


def _first_sampler(graph: _Graph) -> _Node:
    """Return the sampler that starts the image. Any others go on from its latents."""
    samplers = [node for node in graph.nodes.values() if node.kind in _SAMPLERS + _CUSTOM_SAMPLERS]
    starts = list(filter(graph.empty_latents, samplers))
    if len(found := starts or samplers) != 1:
        fault = f"{len(found)} samplers that could have made it" if found else "no KSampler node"
        raise InputError(f"Its ComfyUI graph has {fault}. Type the prompt and the settings.")
    return found[0]
