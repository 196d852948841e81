"""OpenAI's image API."""

import base64
import io
import itertools
import math
import time
from collections.abc import AsyncIterator, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, Literal, NamedTuple, cast

import fastapi
import numpy as np
import pydantic
from fastapi.responses import Response, StreamingResponse
from PIL import Image, ImageOps

from ortdiffusion import Request, Result, Stream
from ortdiffusion.errors import InputError
from ortdiffusion.imaging.colour import is_transparent, on_white
from ortdiffusion.imaging.masks import marked_part
from ortdiffusion.messages import warn
from ortdiffusion.serve import fields, jobs
from ortdiffusion.serve.errors import HttpError, event_text, json_response, warn_ignored
from ortdiffusion.serve.fields import IMAGE_FIELDS, VALUE_FIELDS
from ortdiffusion.serve.jobs import GenerationTask, Job, JobQueue, NewJob, ServedModel, ServedModels
from ortdiffusion.serve.uploads import open_uploads

_GENERATIONS, _EDITS = QUEUED = ("/v1/images/generations", "/v1/images/edits")
_OPENAI_MODELS = ("dall-e", "gpt-image", "chatgpt-image")  # clients name one by default
_GENERATION_IMAGES = [name for name in IMAGE_FIELDS if name not in ("image", "mask", "reference")]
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
    **dict.fromkeys(("frame_count", "frame_duration_ms"), "this server generates no animations"),
    "svg": "this server generates no SVG",
}


class Call(pydantic.BaseModel):
    """OpenAI's own fields."""

    prompt: str
    model: str | None = None
    n: int = pydantic.Field(1, ge=1, le=fields.MAX_IMAGES)
    size: str = "auto"
    response_format: Literal["b64_json", "url"] = "b64_json"
    output_format: Literal["png", "jpeg", "webp"] = "png"
    background: Literal["auto", "opaque", "transparent"] = "auto"
    stream: bool = False
    partial_images: int = pydantic.Field(0, ge=0, le=3)


class _EditCall(Call):
    images: list[dict[str, str]] = pydantic.Field([], description="Each has an `image_url`.")


class _EncodedImage(NamedTuple):
    base64: str
    size: str
    is_transparent: bool
    seed: int | None = None  # a partial image has none
    # What `usage` counts: the text, the input images and the output. An image has latent pixels.
    tokens: tuple[int, int, int] = (0, 0, 0)


def add_routes(app: fastapi.FastAPI, models: ServedModels, queue: JobQueue) -> None:
    get, post = (partial(method, tags=["OpenAI"]) for method in (app.get, app.post))
    created = int(time.time())
    described = partial(fields.body_of, takes_forms=True, streams=True)

    def chosen(name: str | None) -> ServedModel:
        is_openais = name and name.startswith(_OPENAI_MODELS) and name not in models
        return models.named(None if is_openais else name)

    def listed(model: ServedModel) -> dict[str, Any]:
        return {"id": model.name, "object": "model", "created": created, "owned_by": "local"}

    async def answer(kind: str, http: fastapi.Request, job: Job) -> Response:
        given = await fields.read_fields(http)
        job.terms.names = _client_names(fields.stem(key) for key, _ in given)
        call, request, sent = read_call(given, is_edit := kind == "image_edit")
        model = chosen(call.model)
        if is_edit:
            sent |= edited_images(sent, request, model.info.most_references)
        uploads = open_uploads(sent, model.info.most_references)
        _check_background(call, model.info.has_alpha)
        if call.model and call.model != model.name:
            how = "has only" if len(list(models)) == 1 else "then generates with"
            warn_ignored("model", f"this server {how} {model.name!r}")
        with_mask = partial(_with_our_mask, has_alpha=model.info.has_alpha)
        task = GenerationTask(job, models, model, request, uploads, interpret=with_mask)
        coming = queue.add(job, _generated(task, call))
        await anext(coming)  # so that a stream's request is refused with a status too
        images = (image async for image in coming if image)
        if call.stream:
            return StreamingResponse(_events(kind, call, job, images), media_type=fields.EVENTS)
        return json_response(await _response_body(call, job, images))

    @get("/v1/models")
    async def list_models() -> dict[str, Any]:
        """List the served models. The first is the default."""
        return {"object": "list", "data": list(map(listed, models))}

    @get("/v1/models/{name}")
    async def retrieve_model(name: str) -> dict[str, Any]:
        return listed(chosen(name))

    @post(_GENERATIONS, openapi_extra=described(Call, [*VALUE_FIELDS, *_GENERATION_IMAGES]))
    async def generate_images(http: fastapi.Request, job: NewJob) -> Response:
        return await answer("image_generation", http, job)

    @post(_EDITS, openapi_extra=described(_EditCall, [*VALUE_FIELDS, *IMAGE_FIELDS]))
    async def edit_images(http: fastapi.Request, job: NewJob) -> Response:
        """Edit, repaint or combine images, which are files in a form or data: URLs in JSON."""
        return await answer("image_edit", http, job)


def read_call(
    given: Iterable[tuple[str, Any]], is_edit: bool = False
) -> tuple[Call, Request, dict[str, list[Any]]]:
    """Return a call, its request and its images, and warn of each field that is ignored."""
    images = IMAGE_FIELDS if is_edit else _GENERATION_IMAGES
    options, sent, own = fields.read_options(given, images, [*Call.model_fields, *_IGNORED])
    own |= {"prompt": options.pop("prompt"), "n": options.pop("count", 1)}
    if options.get("width") and options.get("height"):
        own["size"] = f"{options['width']}x{options['height']}"
    call: Call = fields.validated(Call, own)
    for name, reason in _IGNORED.items():
        value = own.get(name, False)
        if value is not False and value not in ("", "auto", "false"):  # those ask for nothing
            warn_ignored(name, reason)
    if call.partial_images and not call.stream:
        warn_ignored("partial_images", "only a stream has them")
    if call.response_format == "url" and call.stream:
        warn_ignored("response_format", "a stream's images are in b64_json")
    return call, Request(call.prompt, count=call.n, **options), sent


def edited_images(
    sent: dict[str, list[Any]], request: Request, most_references: int
) -> dict[str, list[Any]]:
    """Return an edit's start image and its references.

    For a model that takes references, every image is one, except that a mask, a strength or
    outpainting makes the first the image to start from.
    """
    needs_start = sent["mask"] or request.strength is not None or request.outpaint
    starts = 1 if needs_start or not most_references else 0
    image, references = sent["image"][:starts], sent["image"][starts:] + sent["reference"]
    if not (image if starts else references):
        raise InputError(
            "An edit needs an image, and this server keeps none from earlier requests. Upload "
            'it as multipart/form-data, or send "images": [{"image_url": "data:..."}].',
            field="image",
        )
    return {"image": image, "reference": references}


def _client_names(spellings: Iterable[str]) -> dict[str, str]:
    """Return the name under which a client sent each of our fields, or else OpenAI's name."""
    used = {fields.field_name(spelling): spelling for spelling in spellings}
    names = dict.fromkeys(("width", "height"), used.get("size", "size"))
    names |= dict.fromkeys(("n", "count"), used.get("count") or used.get("batch_count", "n"))
    names["reference"] = used.get("image", "image")
    names["schedule"] = used.get("scheduler", "schedule")
    return names | used


def _check_background(call: Call, has_alpha: bool) -> None:
    if call.background == "transparent" and not has_alpha:
        warn("The background is opaque: this model can't generate transparency.", "background")
    elif call.background == "transparent" and call.output_format == "jpeg":
        message = "A JPEG can't be transparent. Ask for the output_format png or webp."
        raise InputError(message, field="output_format")


def _with_our_mask(request: Request, has_alpha: bool) -> Request:
    """Convert OpenAI's mask, where transparent means repaint, to ours.

    Without one, a hole in the image is the mask, but an RGBA model's own alpha is not.
    """
    image, mask = cast("list[Image.Image | None]", [request.image, request.mask])
    if image and mask:
        return replace(request, mask=marked_part(mask, keeps_opaque=True))
    if image and image.mode == "RGBA" and not has_alpha:
        alpha = image.getchannel("A")
        if (np.asarray(alpha)[2:-2, 2:-2] < 128).any():  # a soft edge marks nothing
            return replace(request, mask=ImageOps.invert(alpha))
    return request


def _generated(task: GenerationTask, call: Call) -> Iterator[_EncodedImage | None]:
    """Yield None once the request has passed its checks, and then the previews and the images."""
    with task.started() as steps:
        kept = jobs.dimensions(steps.image_size)
        if (steps.request.mask or steps.request.outpaint) and call.size not in ("auto", kept):
            warn(
                f"An inpainted image keeps its own size, {kept}. {call.size} is only the size "
                "that it is generated at.",
                "size",
            )
        yield None
        text_tokens = steps.count_tokens()
        wanted, sent = call.partial_images if call.stream else 0, 0
        for step in task.with_progress(steps):
            if wanted and not step.has_preview:
                wanted = 0
                warn_ignored("partial_images", "this server checks finished images")
            elif not step.result and sent < step.index * (wanted + 1) // step.total:
                sent, preview = sent + 1, _with_background(step.preview(quick=True), call)
                preview.save(file := io.BytesIO(), call.output_format)
                yield _encoded(preview, file.getvalue())
            if result := step.finished:
                area = result.latents[0, 0].size
                is_first = task.job.images == 1  # the inputs are read once
                inputs = (text_tokens, _image_tokens(steps, area)) if is_first else (0, 0)
                yield _finished(result, call, tokens=(*inputs, area))


def _image_tokens(steps: Stream, latent_area: int) -> int:
    """Return the latent pixels of the start image and the references."""
    request = steps.request
    start = (request.width or 0) * (request.height or 0) if request.image else 0
    pixels: int = start + sum(map(math.prod, steps.reference_sizes))
    return pixels * latent_area // math.prod(steps.drawn_size)


def _finished(result: Result, call: Call, tokens: tuple[int, int, int]) -> _EncodedImage:
    image = _with_background(result.image, call)
    if call.background == "transparent" and image.mode == "RGBA" and not is_transparent(image):
        warn(
            "An image came out opaque: only the prompt makes this model generate transparency. "
            "Ask there for an RGBA image with a transparent background.",
            "background",
        )
    data = replace(result, images=[image]).to_bytes(call.output_format)
    return _encoded(image, data)._replace(seed=result.seeds[0], tokens=tokens)


def _encoded(image: Image.Image, data: bytes) -> _EncodedImage:
    text = base64.b64encode(data).decode()
    return _EncodedImage(text, jobs.dimensions(image.size), is_transparent(image))


def _with_background(image: Image.Image, call: Call) -> Image.Image:
    return on_white(image) if call.background == "opaque" or call.output_format == "jpeg" else image


async def _response_body(call: Call, job: Job, coming: AsyncIterator[_EncodedImage]) -> object:
    images, error = await jobs.gathered(coming)
    withheld = {"flagged_seeds": error.flagged_seeds} if error else {}
    start = f"data:image/{call.output_format};base64," if call.response_format == "url" else ""
    data = [{call.response_format: start + image.base64, "seed": image.seed} for image in images]
    body = {"created": int(time.time()), "data": data}
    return body | _image_fields(call, images) | _summary(job, images) | withheld


async def _events(
    kind: str, call: Call, job: Job, images: AsyncIterator[_EncodedImage]
) -> AsyncIterator[str]:
    partials = itertools.count()
    try:
        async for image in images:
            event = {"created_at": int(time.time()), "quality": "auto", "b64_json": image.base64}
            event |= _image_fields(call, [image])
            if image.seed is None:
                event["partial_image_index"] = next(partials)
                yield event_text(f"{kind}.partial_image", event)
            else:
                event |= {"seed": image.seed, **_summary(job, [image])}
                yield event_text(f"{kind}.completed", event)
    except HttpError as error:
        yield event_text("error", error.body(job.terms))


def _image_fields(call: Call, images: list[_EncodedImage]) -> dict[str, Any]:
    return {
        "size": images[0].size,
        "output_format": call.output_format,
        "background": "transparent" if any(image.is_transparent for image in images) else "opaque",
    }


def _summary(job: Job, images: list[_EncodedImage]) -> dict[str, Any]:
    text, image, output = map(sum, zip(*(image.tokens for image in images), strict=True))
    usage = {
        "input_tokens": text + image,
        "input_tokens_details": {"text_tokens": text, "image_tokens": image},
        "output_tokens": output,
        "total_tokens": text + image + output,
    }
    return {"model": job.model, "usage": usage, "warnings": job.warning_texts()}
