"""Images, their records and progress, in the forms that the web UI gives them."""

import base64
import io
import json
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from PIL import Image

from ortdiffusion import Request, Settings, aliases
from ortdiffusion.errors import InputError
from ortdiffusion.imaging.formats import record_texts
from ortdiffusion.serve.errors import HttpError, JobCancelledError, ModerationError
from ortdiffusion.serve.jobs.drawing import Drawing, finished_images
from ortdiffusion.serve.jobs.models import Models
from ortdiffusion.serve.jobs.queue import Job, Progress
from ortdiffusion.serve.jobs.upscaling import Upscaling, upscaled
from ortdiffusion.serve.webui_api.payloads import Generation

_NOT_ECHOED = {"init_images", "mask", "alwayson_scripts"}  # they hold pictures


class Finished(NamedTuple):
    """One image, as the answer needs it."""

    base64: str
    infotext: str
    request: Request


def drawn(models: Models, drawing: Drawing, image_format: str, job: Job) -> Iterator[Finished]:
    for result in finished_images(models, drawing, job):
        data = result.to_bytes(image_format)
        infotext = record_of(Image.open(io.BytesIO(data)))["info"]
        yield Finished(base64.b64encode(data).decode(), infotext, result.request)


def generation_body(
    payload: Generation, job: Job, images: list[Finished], error: HttpError | None
) -> dict[str, Any]:
    """Return the answer of txt2img or img2img. `error` is what ended the job early."""
    flagged = error.seeds if isinstance(error, ModerationError) else []
    info = _info(job, images, flagged) if images else {}
    if isinstance(error, JobCancelledError):  # the web UI answers 200 then too
        info["interrupted"] = True
    return {
        "images": [each.base64 for each in images] if payload.send_images else [],
        "parameters": payload.model_dump(mode="json", exclude={*_NOT_ECHOED, *payload.further}),
        "info": json.dumps(info | {"warnings": job.warnings}),
    }


def _info(job: Job, images: list[Finished], flagged_seeds: list[int]) -> dict[str, Any]:
    request, count = images[0].request, len(images)
    return {
        "prompt": request.prompt,
        "all_prompts": [request.prompt] * count,
        "negative_prompt": request.negative or "",
        "all_negative_prompts": [request.negative or ""] * count,
        "seed": request.seed,
        "all_seeds": [each.request.seed for each in images],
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
        "infotexts": [each.infotext for each in images],
        "flagged_seeds": flagged_seeds,
    }


def enlarged(models: Models, task: Upscaling, image_format: str, job: Job) -> Iterator[str]:
    task = replace(task, image_format=image_format)
    yield base64.b64encode(upscaled(models, task, job).to_bytes(image_format)).decode()


def record_of(image: Image.Image) -> dict[str, Any]:
    """Return the answer of png-info."""
    try:
        settings = Settings.of_image(image)
    except InputError:
        text, stated = "", {}
    else:
        text, stated = settings.text, settings.stated
    return {"info": text, "items": record_texts(image.info), "parameters": stated}


def progress_body(own: list[Job], with_image: bool) -> dict[str, Any]:
    """Describe the first of a client's own jobs."""
    job = own[0] if own else None
    step, steps, seconds_left, preview = job.progress if job else Progress()
    # Clients take 0 for idle, so a job that is waiting has a hundredth, as in the web UI.
    share = max(step / (steps or 1), 0.01) if job else 0.0
    state = {
        "skipped": False,
        "interrupted": bool(job and job.cancel.is_set()),
        "stopping_generation": False,
        "job": "" if job is None else "queued" if job.started is None else "running",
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
