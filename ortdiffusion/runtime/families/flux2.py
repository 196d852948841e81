"""FLUX.2-klein: a two-stream transformer that is conditioned on three of Qwen3's layers."""

import math
from collections.abc import Sequence

from PIL import Image

from ortdiffusion.errors import InputError
from ortdiffusion.runtime.arrays import Size, Tensors
from ortdiffusion.runtime.families.family import (
    Conditions,
    Family,
    Prompt,
    References,
    Target,
    refuse_clip_skip,
)
from ortdiffusion.runtime.families.two_stream import token_conditions
from ortdiffusion.runtime.model.model import Model
from ortdiffusion.runtime.request.request import Request

_FRAMES_APART = 10
# A reference's limits, as diffusers has them.
_LARGEST_AREA, _LEAST_SIDE, _MOST_ASPECT = 1024 * 1024, 64, 8
_SIDE_MULTIPLE = 16


def _encode(model: Model, prompt: Prompt, request: Request) -> Tensors:
    refuse_clip_skip(request, "FLUX.2")
    ids, _ = model.tokenizer("text_encoder")([prompt.text])
    return model.encode("text_encoder", tuple(ids[0].tolist()), None)


def _conditions(
    model: Model, embeds: list[Tensors], request: Request, target: Target
) -> Conditions:
    rows = [{"encoder_hidden_states": each["prompt_embeds"]} for each in embeds]
    return token_conditions(model, rows, target, lambda number: _FRAMES_APART * number)


def _shrunk(picture: Image.Image) -> Size:
    scale = min(math.sqrt(_LARGEST_AREA / math.prod(picture.size)), 1)
    return Size(*(int(side * scale) for side in picture.size))


def _cropped(size: Size) -> Size:
    return Size(*(side - side % _SIDE_MULTIPLE for side in size))


def _fit(picture: Image.Image) -> Image.Image:
    short, long = sorted(picture.size)
    if short < _LEAST_SIDE or long > _MOST_ASPECT * short:
        raise InputError(
            f"A reference is {picture.width} x {picture.height}. Give one whose sides are at least "
            f"{_LEAST_SIDE} pixels, and neither over {_MOST_ASPECT} times the other."
        )
    whole = _shrunk(picture)
    width, height = _cropped(whole)
    left, top = (whole.width - width) // 2, (whole.height - height) // 2
    picture = picture.resize(whole, Image.Resampling.LANCZOS)
    return picture.crop((left, top, left + width, top + height))


def _size(pictures: Sequence[Image.Image]) -> Size:
    return _cropped(_shrunk(pictures[0]))


FLUX2 = Family(
    "flux2",
    _encode,
    _conditions,
    latent_patch=2,
    references=References(_fit, _size, includes_source=True),
)
