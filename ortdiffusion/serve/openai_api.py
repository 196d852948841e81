"""The routes of OpenAI's image API."""

import base64
import io
import itertools
import math
import time
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any, Literal, NamedTuple, cast

import fastapi
import numpy as np
import pydantic
from fastapi.responses import JSONResponse, Response, StreamingResponse
from PIL import Image, ImageOps

from ortdiffusion import Request, Result, Stream
from ortdiffusion.errors import InputError
from ortdiffusion.imaging.masks import marked_part
from ortdiffusion.options import option_name
from ortdiffusion.serve.errors import HttpError, ModerationError, event_text
from ortdiffusion.serve.fields import (
    EVENTS,
    MAX_IMAGES,
    OPTIONS,
    body_of,
    read_fields,
    read_options,
    validated,
)
from ortdiffusion.serve.jobs import Cleanup, Job, JobQueue, gathered
from ortdiffusion.serve.jobs.models import Models, ServedModel, reference_pixels, size_text
from ortdiffusion.serve.jobs.uploads import ADD_ON_PICTURES, Uploads, open_uploads, split_uploads
from ortdiffusion.serve.jobs.work import Drawing, started, with_progress
from ortdiffusion.transparency import is_transparent, on_white

# These tune OpenAI's own models and service. Each has the reason that it is ignored.
_IGNORED = {
    **dict.fromkeys(("quality", "complexity"), "steps sets how much work an image gets"),
    "style": "only the prompt sets the style",
    "moderation": "only the server's owner sets that",
    "input_fidelity": "strength sets how much an edit changes",
    "output_compression": "JPEG and WebP always have a quality of 95",
    **dict.fromkeys(("user", "safety_identifier"), "this server doesn't tell users apart"),
    **dict.fromkeys(
        ("store", "previous_request_id", "encrypted_edit_state"), "this server stores nothing"
    ),
    **dict.fromkeys(("frame_count", "frame_duration_ms"), "this server draws no animations"),
    "svg": "this server draws no SVG",
}


class Call(pydantic.BaseModel):
    prompt: str
    model: str | None = None
    n: int = pydantic.Field(1, ge=1, le=MAX_IMAGES)
    size: str = "auto"
    response_format: Literal["b64_json", "url"] = "b64_json"
    output_format: Literal["png", "jpeg", "webp"] = "png"
    background: Literal["auto", "opaque", "transparent"] = "auto"
    stream: bool = False
    partial_images: int = pydantic.Field(0, ge=0, le=3)


_CALL = pydantic.TypeAdapter(Call)


def read_call(
    fields: Iterable[tuple[str, Any]], has_alpha: bool = False
) -> tuple[Call, Request, list[str]]:
    """Return the call, its request, and a warning for each field that can't be honoured."""
    options, own = read_options(fields, [*Call.model_fields, *_IGNORED])
    own |= {"prompt": options.pop("prompt"), "n": options.pop("count", 1)}
    if options.get("width") and options.get("height"):
        own["size"] = f"{options['width']}x{options['height']}"
    call: Call = validated("", _CALL, own)
    if has_alpha and (call.background, call.output_format) == ("transparent", "jpeg"):
        raise InputError("A JPEG can't be transparent. Ask for the output_format png or webp.")
    warnings = list(_unhonoured(call, own, has_alpha))
    return call, Request(call.prompt, count=call.n, **options), warnings


def _unhonoured(call: Call, given: dict[str, Any], has_alpha: bool) -> Iterator[str]:
    for name, reason in _IGNORED.items():
        value = given.get(name, False)
        if value is not False and value not in ("", "auto", "false"):  # those ask for nothing
            yield f"{name} is ignored: {reason}."
    if call.background == "transparent" and not has_alpha:
        yield "The background is opaque: this model can't draw transparency."
    if call.partial_images and not call.stream:
        yield "partial_images is ignored: only a stream has them."
    if call.response_format == "url" and call.stream:
        yield "response_format is ignored: a stream's images are in b64_json."


_EDIT_FIELDS = ("image", "mask", "reference", *ADD_ON_PICTURES)
_NEED_A_START = ("strength", "outpaint")


def take_uploads(
    fields: Iterable[tuple[str, Any]], most_references: int, is_edit: bool = True
) -> tuple[Uploads, list[tuple[str, Any]]]:
    """Return a call's pictures, and its other fields.

    For a model that takes references, every image is one, except that a mask, a strength or
    outpainting makes the first the picture to start from.
    """
    if not is_edit:
        sent, others = split_uploads(fields, ADD_ON_PICTURES, "A generation")
        return open_uploads(sent, most_references), others
    sent, others = split_uploads(fields, _EDIT_FIELDS, "An edit")
    needs_start = any(option_name(n[:80]) in _NEED_A_START and v is not None for n, v in others)
    starts = int(bool(sent["mask"] or needs_start or not most_references))
    images, references = sent["image"][:starts], sent["image"][starts:] + sent["reference"]
    uploads = open_uploads(sent | {"image": images, "reference": references}, most_references)
    if not (images if starts else references):
        raise InputError(
            "An edit needs an image, and this server keeps none from earlier requests. Upload "
            'it as multipart/form-data, or send "images": [{"image_url": "data:..."}].'
        )
    return uploads, others


def with_our_mask(has_alpha: bool, request: Request) -> Request:
    """For a model that draws transparency, that is a part of the picture, and marks nothing."""
    picture, mask = cast("list[Image.Image | None]", [request.image, request.mask])
    if picture and (mask or not has_alpha):
        return replace(request, mask=mask_for(picture, mask))
    return request


def mask_for(picture: Image.Image, mask: Image.Image | None) -> Image.Image | None:
    """Return our mask for OpenAI's: what is transparent in the mask, or else in the picture."""
    if mask:
        return marked_part(mask, keeps_opaque=True)
    if picture.mode != "RGBA":
        return None
    alpha = picture.getchannel("A")
    has_hole = (np.asarray(alpha)[2:-2, 2:-2] < 128).any()  # a soft edge marks nothing
    return ImageOps.invert(alpha) if has_hole else None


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


async def response_body(call: Call, job: Job, coming: AsyncIterator[Picture]) -> dict[str, Any]:
    pictures, error = await gathered(coming)
    withheld = {"flagged_seeds": error.seeds} if isinstance(error, ModerationError) else {}
    start = f"data:image/{call.output_format};base64," if call.response_format == "url" else ""
    data = [{call.response_format: start + each.base64, "seed": each.seed} for each in pictures]
    return {
        "created": int(time.time()),
        "data": data,
        **_image_fields(call, pictures),
        **_summary(job, pictures),
        **withheld,
    }


async def events(
    kind: str, call: Call, job: Job, pictures: AsyncIterator[Picture]
) -> AsyncIterator[str]:
    partials = itertools.count()
    try:
        async for picture in pictures:
            event: dict[str, Any]
            if picture.seed is None:
                event = {"type": f"{kind}.partial_image", "partial_image_index": next(partials)}
            else:
                event = {"type": f"{kind}.completed", "seed": picture.seed}
                event |= _summary(job, [picture])
            event |= {"created_at": int(time.time()), "quality": "auto", "b64_json": picture.base64}
            event |= _image_fields(call, [picture])
            yield event_text(event["type"], event)
    except HttpError as error:
        yield error.event()


def _image_fields(call: Call, pictures: list[Picture]) -> dict[str, Any]:
    return {
        "size": pictures[0].size,
        "output_format": call.output_format,
        "background": "transparent" if any(each.is_transparent for each in pictures) else "opaque",
    }


def _summary(job: Job, pictures: list[Picture]) -> dict[str, Any]:
    text, image, output = map(sum, zip(*(each.tokens for each in pictures), strict=True))
    usage = {
        "input_tokens": text + image,
        "input_tokens_details": {"text_tokens": text, "image_tokens": image},
        "output_tokens": output,
        "total_tokens": text + image + output,
    }
    return {"model": job.model, "usage": usage, "warnings": list(job.warnings)}


_GENERATIONS, _EDITS = QUEUED = ("/v1/images/generations", "/v1/images/edits")
_OPENAI_MODELS = ("dall-e", "gpt-image", "chatgpt-image")  # clients name one by default


def add_routes(app: fastapi.FastAPI, models: Models, queue: JobQueue) -> None:
    get, post = (partial(method, tags=["OpenAI"]) for method in (app.get, app.post))
    created = int(time.time())
    extras = OPTIONS | dict.fromkeys(ADD_ON_PICTURES, str | list[str])
    uploads = {"image": str | list[str], "images": list[dict[str, str]], "mask": str}
    described = partial(body_of, Call, takes_forms=True, streams=True)

    def chosen(name: object) -> ServedModel:
        is_openais = isinstance(name, str) and name.startswith(_OPENAI_MODELS)
        return models.named(None if is_openais and name not in models else name)

    def listed(model: ServedModel) -> dict[str, Any]:
        return {"id": model.name, "object": "model", "created": created, "owned_by": "local"}

    async def answer(kind: str, http: fastapi.Request, cleanup: ExitStack) -> Response:
        fields = await read_fields(http)
        name = dict(fields).get("model")
        model = chosen(name if isinstance(name, str) else None)  # or `read_call` refuses it
        uploads, fields = take_uploads(fields, model.info.most_references, kind == "image_edit")
        call, request, warnings = read_call(fields, model.info.has_alpha)
        if call.model and call.model != model.name:
            how = "has only" if len(list(models)) == 1 else "then draws with"
            warnings.append(f"model is ignored: this server {how} {model.name!r}.")
        drawing = Drawing(model, request, uploads, partial(with_our_mask, model.info.has_alpha))
        job = drawing.job(warnings=warnings)
        coming = queue.add(job, partial(pictures, models, drawing, call, job), cleanup)
        await anext(coming)  # so that a stream's request is refused with a status too
        drawn = (each async for each in coming if each)
        if call.stream:
            return StreamingResponse(events(kind, call, job, drawn), media_type=EVENTS)
        return JSONResponse(await response_body(call, job, drawn))

    @get("/v1/models")
    async def list_models() -> dict[str, Any]:
        """List the served models. The first is the default."""
        return {"object": "list", "data": list(map(listed, models))}

    @get("/v1/models/{name}")
    async def retrieve_model(name: str) -> dict[str, Any]:
        return listed(chosen(name))

    @post(_GENERATIONS, openapi_extra=described(optional=extras))
    async def generate_images(http: fastapi.Request, cleanup: Cleanup) -> Response:
        return await answer("image_generation", http, cleanup)

    @post(_EDITS, openapi_extra=described(optional=extras | uploads))
    async def edit_images(http: fastapi.Request, cleanup: Cleanup) -> Response:
        """Edit, repaint or combine pictures, which are files in a form or data: URLs in JSON."""
        return await answer("image_edit", http, cleanup)
