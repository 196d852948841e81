"""The API of AUTOMATIC1111's Stable Diffusion web UI, and of its ControlNet extension."""

import asyncio
import base64
import hashlib
import io
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Annotated, Any, NamedTuple

import fastapi
from fastapi.responses import Response
from PIL import Image

from ortdiffusion import Request, Settings, aliases
from ortdiffusion.errors import InputError
from ortdiffusion.imaging import record_texts
from ortdiffusion.runtime.library import installed
from ortdiffusion.serve import jobs
from ortdiffusion.serve.admission import user_name
from ortdiffusion.serve.errors import HttpError, json_response, terms_of
from ortdiffusion.serve.fields import body_of, read_fields
from ortdiffusion.serve.jobs import Job, JobProgress, JobQueue, NewJob, ServedModels
from ortdiffusion.serve.uploads import open_upload
from ortdiffusion.serve.webui_api import payloads
from ortdiffusion.serve.webui_api.payloads import ClientOptions, Extras, Img2Img, PngInfo, Txt2Img
from ortdiffusion.serve.webui_api.translation import MODULES, as_data_url, read_task, unit_models

_TXT2IMG, _IMG2IMG, _EXTRAS = QUEUED = (
    "/sdapi/v1/txt2img",
    "/sdapi/v1/img2img",
    "/sdapi/v1/extra-single-image",
)
_EXTENSION_VERSION = 2  # of the ControlNet extension's API
_NOT_ECHOED = {"init_images", "mask", "alwayson_scripts"}  # they hold images
_MOST_CLIENTS = 10_000
# Only headers that stay the same over a client's requests, or it would lose its options. The Host
# keeps out a site that has pointed its name at us.
_OWN_HEADERS = ("host", "authorization", "accept-language")
_ADDRESS_HEADERS = ("x-forwarded-for", "forwarded", "x-real-ip", "cf-connecting-ip")
_PROXY_HEADERS = ("via", "x-forwarded-host", "x-forwarded-proto", "x-forwarded-port")
# webuiapi, for one, sets options with the first of these libraries and may call with the second.
_PYTHON_AGENT = re.compile(r"python-requests/\S+|Python/\S+ aiohttp/\S+")
_PORT = re.compile(r"(\.[0-9]+|\]):[0-9]+")  # which some proxies add, and each connection changes


class Client(NamedTuple):
    """A caller, known by what it sends, since this API has neither sessions nor job ids."""

    key: bytes
    is_hidden: bool  # behind a proxy that passes on no address, and without a user name

    def jobs(self, queue: JobQueue) -> list[Job]:
        return [job for job in queue if job.owner == self.key]

    def claim(self, job: Job, queue: JobQueue) -> None:
        """Become the owner of a job that is about to be queued.

        Two jobs at once under one key may be those of two users of one program. Neither then has
        previews or can be interrupted, even after the other has ended.
        """
        others = [other for other in self.jobs(queue) if not other.cancel.is_set()]
        job.owner, job.has_unsure_owner = self.key, self.is_hidden or bool(others)
        for other in others:
            other.has_unsure_owner = True


class _EncodedResult(NamedTuple):
    base64: str
    infotext: str
    request: Request


async def _client_of(http: fastapi.Request) -> Client:
    headers = http.headers
    addresses = [_PORT.sub(r"\1", ",".join(headers.getlist(name))) for name in _ADDRESS_HEADERS]
    site = headers.get("origin") or headers.get("referer", "")
    agent = _PYTHON_AGENT.sub("Python", headers.get("user-agent", "")[:1000])
    traits = (http.client and http.client.host, addresses, agent, site.split("/")[:3])
    key = hashlib.sha256(ascii((traits, *map(headers.get, _OWN_HEADERS))).encode()).digest()
    # By default nginx adds no header, but speaks HTTP/1.0, as no client does.
    is_proxied = any(map(headers.get, _PROXY_HEADERS)) or http.scope["http_version"] == "1.0"
    is_named = any(addresses) or user_name(headers.get("authorization", ""))
    return Client(key, is_proxied and not is_named)


_Client = Annotated[Client, fastapi.Depends(_client_of)]


def add_routes(app: fastapi.FastAPI, models: ServedModels, queue: JobQueue) -> None:
    get, post = (partial(method, tags=["Web UI"]) for method in (app.get, app.post))
    defaults = ClientOptions(sd_model_checkpoint=models.named(None).name)
    kept: dict[bytes, ClientOptions] = {}  # by client, the most recently set last
    _add_list_routes(app, models)

    def keep(client: Client, options: ClientOptions) -> None:
        kept.pop(client.key, None)
        kept[client.key] = options
        if len(kept) > _MOST_CLIENTS:
            del kept[next(iter(kept))]

    async def generate(payload: Txt2Img | Img2Img, client: Client, job: Job) -> Response:
        options = kept.get(client.key, defaults).changed(payload.override_settings, models)
        task = await asyncio.to_thread(read_task, payload, options, models, job)
        client.claim(job, queue)
        if not payload.override_settings_restore_afterwards:
            keep(client, options)
        images, error = await jobs.gathered(queue.add(job, _generated(task, options.image_format)))
        info = _info(job, images, error.flagged_seeds if error else []) if images else {}
        if error and error.code == jobs.CANCELLED:  # the web UI answers 200 then too
            info["interrupted"] = True
        answer = {
            "images": [image.base64 for image in images] if payload.send_images else [],
            "parameters": payload.model_dump(mode="json", exclude={*_NOT_ECHOED, *payload.further}),
            "info": json.dumps(info | {"warnings": job.warning_texts()}),
        }
        return json_response(answer)

    @post(_TXT2IMG, openapi_extra=body_of(Txt2Img, payloads.OUR_FIELDS))
    async def txt2img(http: fastapi.Request, client: _Client, job: NewJob) -> Response:
        return await generate(Txt2Img.read(dict(await read_fields(http))), client, job)

    @post(_IMG2IMG, openapi_extra=body_of(Img2Img, payloads.OUR_FIELDS))
    async def img2img(http: fastapi.Request, client: _Client, job: NewJob) -> Response:
        return await generate(Img2Img.read(dict(await read_fields(http))), client, job)

    @post(_EXTRAS, openapi_extra=body_of(Extras))
    async def extra_single_image(http: fastapi.Request, client: _Client, job: NewJob) -> Response:
        job.terms.names = {"upscaler": "upscaler_1", "scale": "upscaling_resize"}
        payload = Extras.read(dict(await read_fields(http)))
        payload.warn_of_unknown()
        image_format = kept.get(client.key, defaults).image_format
        task = replace(_upscale_task(payload), image_format=image_format)
        client.claim(job, queue)
        files = (result.to_bytes(image_format) for result in task.finished_images(models, job))
        [image] = [text async for text in queue.add(job, map(_base64, files))]
        return json_response({"image": image, "html_info": "", "warnings": job.warning_texts()})

    @post("/sdapi/v1/png-info", openapi_extra=body_of(PngInfo))
    async def png_info(http: fastapi.Request) -> Response:
        terms_of(http.scope).names = {}  # its image is no start image
        payload = PngInfo.read(dict(await read_fields(http)))
        image = open_upload("image", as_data_url(payload.image))
        return json_response(await asyncio.to_thread(_png_info, image))

    @get("/sdapi/v1/progress")
    async def progress(client: _Client, skip_current_image: bool = False) -> dict[str, Any]:
        """Describe this client's own jobs."""
        own = client.jobs(queue)
        with_image = not (skip_current_image or any(job.has_unsure_owner for job in own))
        for job in own:
            job.wants_preview |= with_image
        return _progress_body(own, with_image)

    @post("/sdapi/v1/interrupt")
    async def interrupt(client: _Client) -> dict[str, Any]:
        """Cancel this client's own job, whether it is running or waiting."""
        for job in client.jobs(queue):
            if job.has_unsure_owner and not job.cancel.is_set():
                message = (
                    "The job may be another client's, so it goes on. To cancel your own, close its "
                    "connection. To use interrupt, give each client its own user name, and send "
                    "one request at a time."
                )
                raise HttpError(409, "client_unclear", message)
            queue.cancel(job)
        return {}

    @get("/sdapi/v1/options")
    async def get_options(client: _Client) -> dict[str, Any]:
        return kept.get(client.key, defaults).described()

    @post("/sdapi/v1/options", openapi_extra=body_of(ClientOptions))
    async def set_options(http: fastapi.Request, client: _Client) -> None:
        """Set options for this client's later requests."""
        changes = dict(await read_fields(http))
        keep(client, kept.get(client.key, defaults).changed(changes, models))


def _add_list_routes(app: fastapi.FastAPI, models: ServedModels) -> None:
    """Add the routes that list what a request can name."""
    get = partial(app.get, tags=["Web UI"])

    def adapters(kind: str) -> list[str]:
        every = (getattr(model.pipeline.capabilities(), kind) for model in models)
        return list(dict.fromkeys(name for names in every for name in names))

    @get("/sdapi/v1/sd-models")
    async def sd_models() -> list[dict[str, Any]]:
        return [
            dict.fromkeys(("title", "model_name", "filename"), model.name)
            | {"hash": model.info.fingerprint[:10], "sha256": model.info.fingerprint}
            | {"config": None}
            for model in models
        ]

    @get("/sdapi/v1/samplers")
    async def samplers() -> list[dict[str, Any]]:
        titles = ((names[0], own) for own, names in aliases.SAMPLERS.items())
        return [{"name": title, "aliases": [own], "options": {}} for title, own in titles]

    @get("/sdapi/v1/schedulers")
    async def schedulers() -> list[dict[str, Any]]:
        # Two share the web UI's title, and it stands for only one of them.
        labels = {
            own: names[0] if aliases.schedule_name(names[0]) == own else own.title()
            for own, names in aliases.SCHEDULES.items()
        }
        return [
            {"name": name, "label": label, "aliases": None}
            | {"default_rho": -1, "need_inner_model": False}
            for name, label in ({"automatic": "Automatic"} | labels).items()
        ]

    @get("/sdapi/v1/upscalers")
    def upscalers() -> list[dict[str, Any]]:
        absent = dict.fromkeys(("model_name", "model_path", "model_url", "scale"))
        return [{"name": name, **absent} for name in ("None", "Lanczos", *installed("upscaler"))]

    @get("/sdapi/v1/latent-upscale-modes")
    async def latent_upscale_modes() -> list[dict[str, str]]:
        return [{"name": "Latent"}]

    @get("/sdapi/v1/loras")
    def loras() -> Response:
        names = adapters("loras")
        return json_response([{"name": n, "alias": n, "path": n, "metadata": {}} for n in names])

    @get("/sdapi/v1/embeddings")
    def embeddings() -> Response:
        unread = dict.fromkeys(("step", "sd_checkpoint", "sd_checkpoint_name", "shape", "vectors"))
        return json_response(
            {"loaded": dict.fromkeys(adapters("embeddings"), unread), "skipped": {}}
        )

    @get("/sdapi/v1/sd-vae")
    async def sd_vae() -> list[dict[str, str]]:
        """Always empty: an export has its own VAE."""
        return []

    @get("/sdapi/v1/scripts")
    async def scripts() -> dict[str, list[str]]:
        # Unless it finds the second name, webuiapi sends one call's units with every later call.
        return {"txt2img": ["controlnet", "controlnet m2m"], "img2img": ["controlnet"]}

    @get("/controlnet/version")
    async def controlnet_version() -> dict[str, int]:
        return {"version": _EXTENSION_VERSION}

    @get("/controlnet/model_list")
    def controlnet_models() -> dict[str, list[str]]:
        return {"model_list": list(unit_models())}

    @get("/controlnet/module_list")
    async def controlnet_modules() -> dict[str, list[str]]:
        return {"module_list": list(MODULES)}


def _generated(task: jobs.GenerationTask, image_format: str) -> Iterator[_EncodedResult]:
    for result in task.finished_images():
        data = result.to_bytes(image_format)
        infotext = _png_info(Image.open(io.BytesIO(data)))["info"]
        yield _EncodedResult(_base64(data), infotext, result.request)


def _base64(data: bytes) -> str:
    return base64.b64encode(data).decode()


def _upscale_task(payload: Extras) -> jobs.UpscaleTask:
    if payload.upscaler_2 != "None" and payload.extras_upscaler_2_visibility:
        message = "This server can't blend two upscalers. Set upscaler_2 to 'None'."
        raise InputError(message, field="upscaler_2")
    image = open_upload("image", as_data_url(payload.image))
    if payload.upscaler_1 == "None":  # with which the web UI leaves the image as it is
        return jobs.UpscaleTask(image, jobs.LANCZOS, 1)
    if payload.resize_mode == 0:
        return jobs.UpscaleTask(image, payload.upscaler_1, payload.upscaling_resize)
    size = (payload.upscaling_resize_w, payload.upscaling_resize_h)
    return jobs.UpscaleTask(image, payload.upscaler_1, size=size, crops=payload.upscaling_crop)


def _info(job: Job, images: list[_EncodedResult], flagged_seeds: Sequence[int]) -> dict[str, Any]:
    request, count = images[0].request, len(images)
    return {
        "prompt": request.prompt,
        "all_prompts": [request.prompt] * count,
        "negative_prompt": request.negative or "",
        "all_negative_prompts": [request.negative or ""] * count,
        "seed": request.seed,
        "all_seeds": [image.request.seed for image in images],
        "subseed": -1,
        "all_subseeds": [-1] * count,
        "width": request.width,
        "height": request.height,
        "sampler_name": aliases.SAMPLERS[str(request.sampler)][0],
        "cfg_scale": request.guidance,
        "steps": request.steps,
        "batch_size": count + len(flagged_seeds),
        "sd_model_name": job.model,
        "denoising_strength": request.hires_strength or request.strength,
        "clip_skip": request.clip_skip or 1,
        "index_of_first_image": 0,
        "infotexts": [image.infotext for image in images],
        "flagged_seeds": flagged_seeds,
    }


def _png_info(image: Image.Image) -> dict[str, Any]:
    try:
        settings = Settings.of_image(image)
    except InputError:
        settings = Settings.of_text("")
    return {"info": settings.text, "items": record_texts(image.info), "parameters": settings.stated}


def _progress_body(own: list[Job], with_image: bool) -> dict[str, Any]:
    """Describe the first of a client's own jobs."""
    job = own[0] if own else None
    step, steps, seconds_left, preview = job.progress if job else JobProgress()
    # Clients take 0 for idle, so a job that is waiting has a hundredth, as in the web UI.
    share = max(step / (steps or 1), 0.01) if job else 0.0
    state = {
        "skipped": False,
        "interrupted": bool(job and job.cancel.is_set()),
        "stopping_generation": False,
        "job": job.state if job else "",
        "job_count": len(own),
        "job_no": 0,
        "sampling_step": step,
        "sampling_steps": steps,
    }
    return {
        "progress": share,
        "eta_relative": seconds_left or 0.0,
        "state": state,
        "current_image": preview.partition(",")[2] if preview and with_image else None,
        "textinfo": None,
    }
