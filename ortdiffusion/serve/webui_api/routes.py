"""The web UI's routes that draw, report progress and set options."""

import asyncio
from contextlib import ExitStack
from functools import partial
from typing import Annotated, Any

import fastapi
from fastapi.responses import Response

from ortdiffusion.errors import InputError
from ortdiffusion.serve.bodies import json_response, read_fields
from ortdiffusion.serve.jobs.models import Models
from ortdiffusion.serve.jobs.queue import Cleanup, Job, JobQueue, gathered
from ortdiffusion.serve.jobs.uploads import open_upload
from ortdiffusion.serve.jobs.upscaling import LANCZOS, Upscaling
from ortdiffusion.serve.openapi import body_of
from ortdiffusion.serve.webui_api import answers
from ortdiffusion.serve.webui_api.clients import Client, ClientJobs, client_of
from ortdiffusion.serve.webui_api.lists import add_list_routes
from ortdiffusion.serve.webui_api.options import ClientOptions, Options
from ortdiffusion.serve.webui_api.payloads import Extras, Img2Img, PngInfo, Txt2Img
from ortdiffusion.serve.webui_api.pictures import as_data_url
from ortdiffusion.serve.webui_api.translation import read_drawing

_TXT2IMG, _IMG2IMG, _EXTRAS = QUEUED = (
    "/sdapi/v1/txt2img",
    "/sdapi/v1/img2img",
    "/sdapi/v1/extra-single-image",
)


_Client = Annotated[Client, fastapi.Depends(client_of)]


def add_routes(app: fastapi.FastAPI, models: Models, queue: JobQueue) -> None:
    get, post = (partial(method, tags=["Web UI"]) for method in (app.get, app.post))
    kept, jobs = ClientOptions(models.named(None).name), ClientJobs(queue)
    add_list_routes(app, models)

    async def draw(payload: Txt2Img | Img2Img, client: Client, cleanup: ExitStack) -> Response:
        options = kept[client.key].changed(payload.override_settings, models)
        model = models.named(options.sd_model_checkpoint)
        drawing, warnings = await asyncio.to_thread(read_drawing, payload, model, options)
        job = drawing.job(warnings=warnings)
        jobs.claim(client, job)
        if not payload.override_settings_restore_afterwards:
            kept[client.key] = options
        work = partial(answers.drawn, models, drawing, options.image_format, job)
        images, error = await gathered(queue.add(job, work, cleanup))
        return json_response(answers.generation_body(payload, job, images, error))

    @post(_TXT2IMG, openapi_extra=body_of(Txt2Img))
    async def txt2img(http: fastapi.Request, client: _Client, cleanup: Cleanup) -> Response:
        return await draw(Txt2Img.read(await _fields(http)), client, cleanup)

    @post(_IMG2IMG, openapi_extra=body_of(Img2Img))
    async def img2img(http: fastapi.Request, client: _Client, cleanup: Cleanup) -> Response:
        return await draw(Img2Img.read(await _fields(http)), client, cleanup)

    @post(_EXTRAS, openapi_extra=body_of(Extras))
    async def extra_single_image(
        http: fastapi.Request, client: _Client, cleanup: Cleanup
    ) -> Response:
        payload = Extras.read(await _fields(http))
        job = Job("", warnings=payload.warnings())
        work = partial(
            answers.enlarged, models, _upscaling(payload), kept[client.key].image_format, job
        )
        jobs.claim(client, job)
        [image] = [each async for each in queue.add(job, work, cleanup)]
        return json_response({"image": image, "html_info": "", "warnings": job.warnings})

    @post("/sdapi/v1/png-info", openapi_extra=body_of(PngInfo))
    async def png_info(http: fastapi.Request) -> Response:
        image = open_upload("image", as_data_url(PngInfo.read(await _fields(http)).image))
        return json_response(await asyncio.to_thread(answers.record_of, image))

    @get("/sdapi/v1/progress")
    async def progress(client: _Client, skip_current_image: bool = False) -> dict[str, Any]:
        """Describe this client's own jobs."""
        own = jobs.of(client)
        with_image = not (skip_current_image or any(job.has_unsure_owner for job in own))
        for job in own:
            job.wants_preview |= with_image
        return answers.progress_body(own, with_image)

    @post("/sdapi/v1/interrupt")
    async def interrupt(client: _Client) -> dict[str, Any]:
        """Cancel this client's own job, whether it is running or waiting."""
        jobs.interrupt(client)
        return {}

    @get("/sdapi/v1/options")
    async def get_options(client: _Client) -> dict[str, Any]:
        return kept[client.key].described()

    @post("/sdapi/v1/options", openapi_extra=body_of(optional=Options.__annotations__))
    async def set_options(http: fastapi.Request, client: _Client) -> None:
        """Set options for this client's later requests."""
        kept[client.key] = kept[client.key].changed(await _fields(http), models)


async def _fields(http: fastapi.Request) -> dict[str, Any]:
    return dict(await read_fields(http))


def _upscaling(payload: Extras) -> Upscaling:
    if payload.upscaler_2 != "None" and payload.extras_upscaler_2_visibility:
        raise InputError("This server can't blend two upscalers. Set upscaler_2 to 'None'.")
    image = open_upload("image", as_data_url(payload.image))
    if payload.upscaler_1 == "None":  # with which the web UI leaves the picture as it is
        return Upscaling(image, LANCZOS, 1)
    if payload.resize_mode == 0:
        return Upscaling(image, payload.upscaler_1, payload.upscaling_resize)
    size = (payload.upscaling_resize_w, payload.upscaling_resize_h)
    return Upscaling(image, payload.upscaler_1, size=size, crops=payload.upscaling_crop)
