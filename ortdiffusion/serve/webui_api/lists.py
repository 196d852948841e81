"""The web UI's routes that list what a request can name."""

from functools import partial
from typing import Any

import fastapi

from ortdiffusion import aliases
from ortdiffusion.runtime.library import installed
from ortdiffusion.serve.bodies import json_response
from ortdiffusion.serve.jobs.models import Models
from ortdiffusion.serve.webui_api.units import MODULES, unit_models

_EXTENSION_VERSION = 2  # of the ControlNet extension's API


def add_list_routes(app: fastapi.FastAPI, models: Models) -> None:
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
    def loras() -> fastapi.Response:
        names = adapters("loras")
        return json_response([{"name": n, "alias": n, "path": n, "metadata": {}} for n in names])

    @get("/sdapi/v1/embeddings")
    def embeddings() -> fastapi.Response:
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
