"""Qwen-Image 2.1: the prompt and its references pass through the transformer once, into a cache."""

import math
from collections.abc import Sequence
from functools import partial
from operator import itemgetter

import numpy as np
from PIL import Image

from ortdiffusion.arrays import Array, Size, Tensors, Values, to_pixels
from ortdiffusion.errors import InputError, size_text
from ortdiffusion.imaging import read_image
from ortdiffusion.manifest import cache_names
from ortdiffusion.messages import warn
from ortdiffusion.runtime.adapters.keys import Naming, from_table, in_blocks
from ortdiffusion.runtime.engine.machine import free_memory
from ortdiffusion.runtime.model import Model
from ortdiffusion.runtime.models.family import Canvas, Conditions, Family, Prompt, References
from ortdiffusion.runtime.models.z_image import padded_caption
from ortdiffusion.runtime.sampling.schedules import FLOW_TIMESTEPS

_ENCODER, _VISION = "text_encoder", "vision_encoder"
_TEXT = "encoder_hidden_states"
_SLOT = "<|image_pad|>"
_TOKEN_SIDE = 32  # in pixels, for the language model
_AREA, _MOST_ASPECT = 1024 * 1024, 200  # of a reference, as diffusers has them
_STACK = "transformer_blocks"
_FUSED = {"img_mlp.gate_up": "img_mlp.gate_layer img_mlp.proj"}


def _encode(model: Model, prompt: Prompt) -> Tensors:
    """Return the states of the text alone, and with references how many come before each."""
    tokenizer, images = model.tokenizer(_ENCODER), prompt.references
    slots = (f"<image{n + 1}><|vision_start|>{_SLOT}<|vision_end|>" for n in range(len(images)))
    text = " ".join(slots) + (prompt.text or " ")
    ids, length = prompt._replace(text=text).token_ids(model, _ENCODER)
    if not images:
        states = model.encode(_ENCODER, ids, None)["prompt_embeds"]
        return {"prompt_embeds": states[:, tokenizer.dropped : length]}
    # Any further such token is a word of the prompt.
    places = np.flatnonzero(np.equal(ids, tokenizer.encode(_SLOT)[0]))[: len(images)]
    grids = [(image.height // _TOKEN_SIDE, image.width // _TOKEN_SIDE) for image in images]
    repeats, is_slot = np.ones(length, int), np.isin(np.arange(length), places)
    repeats[places] = list(map(math.prod, grids))
    is_image, seen = is_slot.repeat(repeats), _features(model, prompt)
    features = np.zeros((len(is_image), seen.shape[1]), np.float32)
    features[is_image] = seen
    inputs = {
        "position_ids": _positions(length, dict(zip(places.tolist(), grids, strict=True)))[None],
        "image_mask": is_image[None],
        "image_features": features[None],
    }
    outputs = model.run_encoder(_ENCODER, tuple(np.repeat(ids, repeats).tolist()), None, inputs)
    return {
        "prompt_embeds": outputs["prompt_embeds"][:, ~is_image][:, tokenizer.dropped :],
        "breaks": places - np.arange(len(places)) - tokenizer.dropped,
    }


def _features(model: Model, prompt: Prompt) -> Array:
    """Return the tokens of all references, which the vision encoder sees on white."""
    model.check_has_part(_VISION, "read references", "reference")
    shared = {} if prompt.shared is None else prompt.shared
    if not shared:
        pixels = (to_pixels(read_image(image)) for image in prompt.references)
        rows = [model.run(_VISION, {"image": values})["image_features"][0] for values in pixels]
        shared["image_features"] = np.concatenate(rows)
    return shared["image_features"]


def _positions(length: int, grids: dict[int, tuple[int, int]]) -> Array:
    """Return each token's frame, row and column. The ids at the places of `grids` are images."""
    rows, start = [], 0
    for place in range(length):
        grid = grids.get(place, (1, 1))
        rows.append(start + np.indices((1, *grid)).reshape(3, -1).T)
        start += max(grid)
    return np.concatenate(rows)


class _Cache:
    """The keys and values of what the transformer has read, which stay where it computes."""

    def __init__(self, model: Model) -> None:
        interface = model.manifest.parts[model.denoiser].interface
        self._model, self._blocks = model, interface["blocks"]
        placeholder = np.zeros((1, 1, interface["past"]), np.float32)
        self._past: Values = dict.fromkeys(cache_names("past", self._blocks), placeholder)
        self._rows, self._position = 1, 0

    def call(self, text: Array, kept: int = 1) -> Values:
        """Return the inputs for this text to come next. A step keeps only the placeholder."""
        position, keep = np.array([self._position], np.float32), np.arange(kept, dtype=np.int32)
        return self._past | {_TEXT: text, "position": position, "keep": keep}

    def add(self, text: Array, latents: Array | None = None) -> None:
        """Read some text, and then any reference."""
        sides = (0, 0) if latents is None else latents.shape[2:]
        if latents is None:  # the graph needs an image, which the text doesn't see
            latents = np.zeros((1, self._model.recipe.latents.channels, 1, 1), np.float32)
        self._rows += text.shape[1] + math.prod(sides)
        inputs = self.call(text, self._rows) | _inputs(latents, 0)
        outputs = self._model.run(self._model.denoiser, inputs, keep=True)
        present = map(outputs.__getitem__, cache_names("present", self._blocks))
        self._past = dict(zip(self._past, present, strict=True))
        self._position += text.shape[1] + max(sides)


def _cached(model: Model, references: Sequence[Array], embeds: Tensors) -> Values:
    """Return a step's inputs, with all but the text's last token in the cache."""
    *leads, text = np.split(embeds["prompt_embeds"], embeds.get("breaks", []), axis=1)
    cache = _Cache(model)
    for lead, latents in zip(leads, references, strict=True):
        cache.add(lead, latents)
    if text.shape[1] > 1:
        cache.add(text[:, :-1])
    return cache.call(text[:, -1:])  # since a call's text can't be empty


def _conditions(model: Model, embeds: list[Tensors], canvas: Canvas) -> Conditions:
    prediction = itemgetter("sample")
    if model.manifest.static:
        captions = [padded_caption(model, row["prompt_embeds"], _TEXT) for row in embeds]
        return Conditions(captions, _inputs, prediction)
    _warn_of_memory(model, len(embeds) * sum(latents[0, 0].size for latents in canvas.references))
    prepare = partial(_cached, model, canvas.references)
    return Conditions(embeds, _inputs, prediction, prepare=prepare)


def _inputs(x: Array, timestep: float) -> Tensors:
    return {"hidden_states": x, "timestep": np.array([timestep], np.float32) / FLOW_TIMESTEPS}


def _warn_of_memory(model: Model, tokens: int) -> None:
    interface = model.manifest.parts[model.denoiser].interface
    needed = tokens * 2 * interface["blocks"] * interface["past"] * np.float32().nbytes
    free = free_memory(model.pool.provider, card=model.pool.card) if needed else None
    if free is not None and 2 * needed > free:  # a call holds the old cache and the new one
        warn(
            f"The references take up to {size_text(2 * needed)} beside the model, and "
            f"{size_text(free)} is free. If memory runs out, use fewer of them, or no guidance.",
            "reference",
        )


def _size(images: Sequence[Image.Image]) -> Size:
    """Return the size at which the last image has about a million pixels."""
    aspect = images[-1].width / images[-1].height
    width = math.sqrt(_AREA * aspect)
    return Size(*(round(side / _TOKEN_SIDE) * _TOKEN_SIDE for side in (width, width / aspect)))


def _fit(image: Image.Image) -> Image.Image:
    if max(image.size) > _MOST_ASPECT * min(image.size):
        raise InputError(
            f"A reference is {image.width} x {image.height}. Give one with neither side over "
            f"{_MOST_ASPECT} times the other."
        )
    return image.resize(_size([image]), Image.Resampling.LANCZOS)


QWEN_IMAGE = Family(
    "qwen-image", _encode, _conditions, references=References(_fit, _size, are_in_prompt=True)
)
QWEN_IMAGE_NAMING = Naming(
    title="Qwen-Image 2.1",
    mark=r"transformer_blocks_\d+_img_mlp_(gate_|proj$|out$)|txt_in_(in|out)_layer",
    spellings=from_table(in_blocks(_STACK, _STACK, _FUSED)),
)
# It isn't supported, but its LoRAs are easily taken for 2.1's.
OLDER_QWEN_IMAGE_NAMING = Naming(
    title="a Qwen-Image before 2.1", mark=r"transformer_blocks_\d+_(img|txt)_(mlp_net|mod)_"
)
