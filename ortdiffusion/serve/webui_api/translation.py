"""A txt2img or img2img payload as a `Drawing`."""

from dataclasses import replace
from functools import partial
from typing import Any, cast

from PIL import Image, ImageOps

from ortdiffusion import Capabilities, Request, Settings
from ortdiffusion.aliases import RESIZERS, sampler_and_schedule, schedule_name
from ortdiffusion.errors import InputError, check_whole
from ortdiffusion.serve.jobs.drawing import Drawing
from ortdiffusion.serve.jobs.fields import MAX_IMAGES
from ortdiffusion.serve.jobs.models import ServedModel
from ortdiffusion.serve.jobs.uploads import ADD_ON_PICTURES, open_uploads
from ortdiffusion.serve.jobs.upscaling import known_upscaler
from ortdiffusion.serve.webui_api import pictures
from ortdiffusion.serve.webui_api.options import Options, plain_name
from ortdiffusion.serve.webui_api.payloads import (
    HIRES_NEUTRAL,
    Generation,
    Img2Img,
    Txt2Img,
    check_neutral,
)
from ortdiffusion.serve.webui_api.units import Preparation, read_scripts

_STRENGTH = 0.75  # the API's default, for img2img and for hires
_USUAL_RESOLUTION = 512  # of a unit's module, which clients send unless told otherwise
_FILL, _ORIGINAL = 0, 1
# The field of the API for each of the web UI's settings that may go unhonoured.
_FIELDS = {
    "CFG scale": "cfg_scale",
    "Distilled CFG Scale": "distilled_cfg_scale",
    "Hires upscale": "hr_scale",
    "Hires resize": "hr_resize_x and hr_resize_y",
    "Hires crop": "hr_resize_x and hr_resize_y",
    "Hires steps": "hr_second_pass_steps",
    "Denoising strength": "denoising_strength",
}


def read_drawing(
    payload: Txt2Img | Img2Img, model: ServedModel, options: Options
) -> tuple[Drawing, list[str]]:
    """Return what to draw, and warnings about the payload."""
    check_whole("batch_size times n_iter", payload.batch_size * payload.n_iter, 1, MAX_IMAGES)
    able = model.pipeline.capabilities()
    request = _plain_request(payload, able, options)
    request = replace(request, **_guidance_and_hires(payload, request, model, able))
    _check_noise(payload, request.sampler or able.sampler)
    sent: dict[str, list[Any]] = {}
    if isinstance(payload, Img2Img):
        request, sent = _with_start(payload, request)
    units = read_scripts(payload.alwayson_scripts, next(iter(sent.get("image", ())), None))
    sent |= {name: units.options.pop(name, []) for name in ADD_ON_PICTURES}
    start = payload if isinstance(payload, Img2Img) else None
    interpret = partial(_with_pictures, start, units.preparations, model)
    drawing = Drawing(model, replace(request, **units.options), open_uploads(sent, 0), interpret)
    return drawing, payload.warnings() + units.warnings


def _plain_request(payload: Generation, able: Capabilities, options: Options) -> Request:
    sampler, implied = sampler_and_schedule(payload.sampler_name or payload.sampler_index)
    clip_skip = payload.clip_skip or options.CLIP_stop_at_last_layers
    return Request(
        payload.prompt,
        negative=payload.negative_prompt or None,
        steps=payload.steps,
        seed=payload.seed,
        width=payload.width,
        height=payload.height,
        count=payload.batch_size * payload.n_iter,
        sampler=sampler or None,
        schedule=schedule_name(payload.scheduler or "automatic") or implied,
        rng=options.randn_source,
        # 1 is the web UI's default for every model, and those without CLIP ignore it.
        clip_skip=clip_skip if clip_skip != 1 and "clip_skip" in able.fields else None,
        refiner_start=_refiner_start(payload, able.refiner),
    )


def _refiner_start(payload: Generation, refiner: str | None) -> float | None:
    if (name := payload.refiner_checkpoint) in ("", "None"):
        return None
    if refiner not in (name, plain_name(name)):
        remedy = f"Name {refiner!r}" if refiner else "Start the server with --refiner"
        raise InputError(
            f"This model has no refiner_checkpoint {name[:80]!r}. {remedy}, or leave it out."
        )
    return payload.refiner_switch_at or None


def _guidance_and_hires(
    payload: Txt2Img | Img2Img, request: Request, model: ServedModel, able: Capabilities
) -> dict[str, Any]:
    """These are counted differently, so they are converted as those in an image's record are."""
    info = model.info
    stated: dict[str, Any] = {
        "Steps": request.steps or info.steps,
        "Size": f"{request.width or info.width}x{request.height or info.height}",
        "RNG": "CPU",  # a line of fewer than three settings would be read as a prompt
        "CFG scale": payload.cfg_scale,
        # Forge's clients send it for every model.
        "Distilled CFG Scale": None if "negative" in able.fields else payload.distilled_cfg_scale,
    }
    upscaler = None
    if isinstance(payload, Txt2Img) and payload.enable_hr:
        same = {"hr_prompt": payload.prompt, "hr_negative_prompt": payload.negative_prompt}
        same |= {"hr_sampler_name": payload.sampler_name, "hr_scheduler": payload.scheduler}
        scales = {"hr_cfg": payload.cfg_scale, "hr_distilled_cfg": payload.distilled_cfg_scale}
        changed = {n: v for n, v in payload.further.items() if v != (same | scales).get(n)}
        if "negative" in able.fields:
            changed.pop("hr_distilled_cfg", None)
        check_neutral(changed, HIRES_NEUTRAL)
        upscaler, resize = _hires_upscaler(payload.hr_upscaler), _resize(payload)
        stated |= {"Hires resize": resize} if resize else {"Hires upscale": payload.hr_scale}
        stated["Denoising strength"] = _strength(payload)
        stated["Hires steps"] = payload.hr_second_pass_steps
    text = ", ".join(f"{key}: {value}" for key, value in stated.items() if value is not None)
    read, lost = Settings.of_text(text).request_for(info)
    if key := next((key for key in _FIELDS if key in lost), None):  # causes come first
        remedy = "Change it, or leave it out."
        if key == "CFG scale" and "negative" not in able.fields:
            remedy = "It has guidance built in, so set that to 1."
        raise InputError(f"{info.name} can't honour {_FIELDS[key]}: {lost[key]}. {remedy}")
    names = ("guidance", "hires", "hires_strength", "hires_steps")
    return {name: getattr(read, name) for name in names} | {"upscaler": upscaler}


def _resize(payload: Txt2Img) -> str | None:
    sides = (payload.hr_resize_x, payload.hr_resize_y)
    return "x".join(map(str, sides)) if any(sides) else None


def _strength(payload: Generation) -> float:
    return _STRENGTH if payload.denoising_strength is None else payload.denoising_strength


def _hires_upscaler(name: str) -> str:
    lanczos, latent = RESIZERS
    if name.lower() in ("", latent, "latent (antialiased)"):  # which changes nothing in enlarging
        return latent
    return lanczos if name == "None" else known_upscaler(name, also=[latent])


def _check_noise(payload: Generation, sampler: str) -> None:
    """Only the samplers that add noise at each step read these."""
    adds_noise = sampler.endswith(("-a", "sde"))
    if payload.eta not in (None, own := int(adds_noise)) and (adds_noise or sampler == "ddim"):
        raise InputError(f"This server has {sampler} only with an eta of {own}. Set eta to that.")
    if adds_noise:
        check_neutral({"s_noise": payload.s_noise or None}, {"s_noise": (1,)})


def _with_start(payload: Img2Img, request: Request) -> tuple[Request, dict[str, list[Any]]]:
    if len(images := list(dict.fromkeys(payload.init_images))) != 1:
        raise InputError(
            f"img2img starts from one picture, and init_images has {len(images)}. Send one."
        )
    if payload.initial_noise_multiplier != 1:
        raise InputError("This server can't honour initial_noise_multiplier. Set it to 1.")
    sent = {"image": [pictures.as_data_url(images[0])]}
    request = replace(request, strength=_strength(payload))
    if not payload.mask:
        return request, sent
    if payload.inpainting_fill > _ORIGINAL and request.strength != 1:  # at 1, nothing of it is left
        raise InputError(
            "This server can't fill a mask with latent noise or latent nothing. Set "
            "inpainting_fill to 0 or 1, or denoising_strength to 1."
        )
    if not payload.mask_round or (
        payload.mask_blur is None and payload.mask_blur_x != payload.mask_blur_y
    ):
        raise InputError(
            "This server rounds a mask, and blurs it alike both ways. Give mask_blur, and leave "
            "out mask_round."
        )
    blur = payload.mask_blur_x if payload.mask_blur is None else payload.mask_blur
    padding = payload.inpaint_full_res_padding if payload.inpaint_full_res else None
    request = replace(request, mask_blur=blur or None, mask_padding=padding)
    return request, sent | {"mask": [pictures.as_data_url(payload.mask)]}


def _with_pictures(
    start: Img2Img | None,
    preparations: list[Preparation],
    model: ServedModel,
    request: Request,
) -> Request:
    """Bring them to the size that is drawn, each in its own way."""
    picture, mask = cast("list[Image.Image | None]", [request.image, request.mask])
    size = (request.width or model.info.width, request.height or model.info.height)
    if start and picture:
        if mask:
            mask = pictures.binary_mask(mask, start.inpainting_mask_invert)
            mask = mask.resize(picture.size, Image.Resampling.BILINEAR)
        if request.width and request.height and request.mask_padding is None:
            if mask or start.resize_mode != pictures.STRETCH:  # which the pipeline does itself
                picture = pictures.shaped_like(picture, size, start.resize_mode)
                mask = mask and pictures.shaped_like(mask, size, start.resize_mode).convert("L")
        else:
            size = picture.size
        if mask and start.inpainting_fill == _FILL:
            picture = pictures.filled(picture, mask)
        request = replace(request, image=picture, mask=mask)
    elif preparations:  # or the first control image would set it
        request = replace(request, width=size[0], height=size[1])
    controls = cast("list[Image.Image]", request.control_image or ())
    prepared = [_prepared(*pair, size) for pair in zip(controls, preparations, strict=True)]
    return replace(request, control_image=prepared or None)


def _prepared(image: Image.Image, how: Preparation, size: tuple[int, int]) -> Image.Image:
    if how.resolution not in (None, _USUAL_RESOLUTION, min(size)):
        raise InputError(
            "This server finds edges at the size that it draws, so it can't honour processor_res. "
            "Set pixel_perfect to true."
        )
    if how.inverts:
        image = ImageOps.invert(pictures.as_rgb(image))
    # A picture of the right shape keeps its detail for the hires pass.
    is_alike = image.width * size[1] == image.height * size[0]
    return image if is_alike else pictures.shaped_like(image, size, how.resize_mode)
