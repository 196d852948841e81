"""Drawing a call's previews and images, as OpenAI's API has them."""

import base64
import io
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from PIL import Image

from ortdiffusion import Result, Stream
from ortdiffusion.imaging.transparency import is_transparent, on_white
from ortdiffusion.serve.jobs.drawing import Drawing, started, with_progress
from ortdiffusion.serve.jobs.models import Models
from ortdiffusion.serve.jobs.queue import Job
from ortdiffusion.serve.jobs.sizes import reference_pixels, size_text
from ortdiffusion.serve.openai_api.calls import Call

_OPAQUE = (
    "An image came out opaque: only the prompt makes this model draw transparency. Ask there for "
    "an RGBA image with a transparent background."
)


class Tokens(NamedTuple):
    """What OpenAI's `usage` counts. An image's tokens are its latent pixels."""

    text: int = 0
    image: int = 0
    output: int = 0


class Picture(NamedTuple):
    base64: str
    size: str
    seed: int | None  # a partial image has none
    tokens: Tokens
    is_transparent: bool


def pictures(models: Models, drawing: Drawing, call: Call, job: Job) -> Iterator[Picture | None]:
    """Yield None once the request has passed its checks, and then the previews and the images."""
    with started(models, drawing, job) as steps:
        kept = size_text(steps.image_size)
        if (steps.request.mask or steps.request.outpaint) and call.size not in ("auto", kept):
            job.warnings.append(
                f"An inpainted image keeps its own size, {kept}. {call.size} is only the size "
                "that it is drawn at."
            )
        yield None
        text_tokens = steps.count_tokens()
        wanted, sent = call.partial_images if call.stream else 0, 0
        for step in with_progress(steps, job):
            if wanted and not step.has_preview:
                wanted = 0
                job.warnings.append(
                    "partial_images is ignored: this server checks finished images."
                )
            elif not step.result and sent < step.index * (wanted + 1) // step.total:
                sent, preview = sent + 1, _as_asked(step.preview(quick=True), call)
                preview.save(file := io.BytesIO(), call.output_format)
                yield _picture(file.getvalue(), preview, None, Tokens())
            if step.finished:
                yield _finished(step.finished, call, job, text_tokens, steps)


def _finished(result: Result, call: Call, job: Job, text_tokens: int, steps: Stream) -> Picture:
    request, area = result.request, result.latents[0, 0].size
    start = (request.width or 0) * (request.height or 0) if request.image else 0
    read = (reference_pixels(steps) + start) * area // math.prod(steps.drawn_size)
    is_first = job.images == 1  # the inputs are read once
    tokens = Tokens(text_tokens, read, area) if is_first else Tokens(output=area)
    image = _as_asked(result.image, call)
    is_asked = call.background == "transparent" and image.mode == "RGBA"
    if is_asked and not is_transparent(image) and _OPAQUE not in job.warnings:
        job.warnings.append(_OPAQUE)
    data = replace(result, images=[image]).to_bytes(call.output_format)
    return _picture(data, image, result.seeds[0], tokens)


def _as_asked(image: Image.Image, call: Call) -> Image.Image:
    return on_white(image) if call.background == "opaque" or call.output_format == "jpeg" else image


def _picture(data: bytes, image: Image.Image, seed: int | None, tokens: Tokens) -> Picture:
    return Picture(
        base64.b64encode(data).decode(), size_text(image.size), seed, tokens, is_transparent(image)
    )
