"""A txt2img or img2img payload as a task."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, cast

import numpy as np
from PIL import Image, ImageOps

from ortdiffusion import Capabilities, Request, Settings, list_add_ons
from ortdiffusion.aliases import CANNY_THRESHOLDS, RESIZERS, sampler_and_schedule, schedule_name
from ortdiffusion.errors import InputError, check_whole, suggestion
from ortdiffusion.serve.fields import MAX_IMAGES
from ortdiffusion.serve.jobs.add_ons import KINDS
from ortdiffusion.serve.jobs.models import ServedModel
from ortdiffusion.serve.jobs.uploads import ADD_ON_PICTURES, open_uploads, resizable
from ortdiffusion.serve.jobs.work import Drawing, known_upscaler
from ortdiffusion.serve.webui_api.payloads import (
    HIRES_NEUTRAL,
    Generation,
    Img2Img,
    Options,
    Txt2Img,
    Unit,
    check_neutral,
    is_empty,
    plain_name,
)
from ortdiffusion.transparency import on_white

STRETCH, CROP, PAD = range(3)
_COARSEST = 2  # the side of the smallest copy that a fill takes its colours from


def as_data_url(text: str) -> str:
    """Most clients send bare base64."""
    return text if re.match(r"(?i)data:|https?:", text) else f"data:,{text}"


def as_rgb(image: Image.Image) -> Image.Image:
    return on_white(resizable(image).convert("RGBA"))


def shaped_like(image: Image.Image, size: tuple[int, int], mode: int) -> Image.Image:
    """Return it at this size: stretched, cropped, or with its edges repeated to fill the rest."""
    if image.size == size:
        return image
    image, lanczos = resizable(image), Image.Resampling.LANCZOS
    if mode != PAD:
        resize: Callable[..., Image.Image] = ImageOps.fit if mode == CROP else Image.Image.resize
        return resize(image, size, lanczos)
    scale = min(side / own for side, own in zip(size, image.size, strict=True))
    width, height = (max(round(side * scale), 1) for side in image.size)
    inner = image.convert("RGBA" if image.has_transparency_data else "RGB")
    pixels = np.asarray(inner.resize((width, height), lanczos))
    spares = (size[1] - height, size[0] - width, 0)
    padded = Image.fromarray(np.pad(pixels, [(n // 2, n - n // 2) for n in spares], "edge"))
    padded.info = inner.info  # a control image still has its colour profile
    return padded


def binary_mask(mask: Image.Image, inverts: bool) -> Image.Image:
    """Return white where to repaint. If the mask has transparency, that is its opaque part."""
    mask = resizable(mask)
    alpha = mask.getchannel("A") if mask.has_transparency_data else None
    if alpha and alpha.getextrema() != (255, 255):
        mask = alpha.point(lambda level: 255 * (level > 128))
    return ImageOps.invert(mask.convert("L")) if inverts else mask.convert("L")


def filled(picture: Image.Image, mask: Image.Image) -> Image.Image:
    """Return the picture with the masked part in the colours that surround it."""
    picture = as_rgb(picture)
    hole = mask.point(lambda level: 255 * (level > 127))
    kept = np.asarray(hole) == 0
    layers = [*(np.asarray(picture) * kept[..., None]).transpose(2, 0, 1), kept]
    colours = _spread([Image.fromarray(each.astype(np.float32)) for each in layers])
    fill = Image.merge("RGB", [each.convert("L") for each in colours])
    return Image.composite(fill, picture, hole)


def _spread(layers: list[Image.Image]) -> list[Image.Image]:
    """Return the colours, from their weighted sums and the weight. Gaps take a coarser copy's."""
    *sums, weight = (np.asarray(each) for each in layers)
    if max(size := layers[0].size) <= _COARSEST:
        total = float(weight.sum())
        around = [np.full_like(each, each.sum() / total if total else 128) for each in sums]
    else:
        coarser = _spread([each.reduce(2) for each in layers])
        around = [np.asarray(each.resize(size, Image.Resampling.BILINEAR)) for each in coarser]
    return [
        Image.fromarray(own + (1 - weight) * far) for own, far in zip(sums, around, strict=True)
    ]


MODULES = ("none", "canny", "invert", "ip-adapter-auto")
_MOST_UNITS = 16
_RESIZE_MODES: dict[object, int] = {
    **dict.fromkeys((0, "Just Resize"), STRETCH),
    **dict.fromkeys((1, "Crop and Resize", "Scale to Fit (Inner Fit)"), CROP),
    **dict.fromkeys((2, "Resize and Fill", "Envelope (Outer Fit)"), PAD),
}
_UNION_TYPES = {"hard edge": "canny", "normal map": "normal", "unknown": "none", "all": "none"}
_IMAGE_ENCODERS = ("ip-adapter", "ip_adapter", "clip-vit")  # how those modules' names start


class Preparation(NamedTuple):
    """What a control image still needs, once it is read and the size is known."""

    resize_mode: int
    inverts: bool
    resolution: int | None  # that its edges are to be found at


class Units(NamedTuple):
    options: dict[str, Any]  # for `Request`, with data: URLs for its pictures
    preparations: list[Preparation]
    warnings: list[str]


def read_scripts(scripts: Mapping[str, Mapping[str, Any]], start: str | None) -> Units:
    """Read `alwayson_scripts`. A unit without a picture takes `start`, that of img2img."""
    result = Units(defaultdict(list), [], [])
    for name, script in scripts.items():
        arguments = script.get("args") or []
        if not isinstance(arguments, list) or len(arguments) > 100:
            raise InputError(f"The script {name[:80]!r} needs a short list as its args. Give one.")
        if name.lower() != "controlnet":
            if arguments and not _is_off(arguments[0]):
                raise InputError(
                    f"The script {name[:80]!r} would change the picture, and this server has only "
                    "ControlNet. Turn it off."
                )
        elif len(used := [each for each in arguments if not _is_off(each)]) > _MOST_UNITS:
            raise InputError(f"There are over {_MOST_UNITS} ControlNet units. Use fewer.")
        else:
            for fields in used:
                if not isinstance(fields, dict):
                    raise InputError("Each of ControlNet's args must be an object. Send units.")
                _add(Unit.read(fields), start, result)
    return result


def _is_off(first: object) -> bool:
    return is_empty(first) or (isinstance(first, dict) and first.get("enabled") is False)


def _add(unit: Unit, start: str | None, result: Units) -> None:
    picture = unit.image or unit.input_image
    if isinstance(picture, dict):
        if picture.get("mask"):
            raise InputError("This server can't honour a ControlNet unit's mask. Leave it out.")
        picture = picture.get("image") or ""
    if unit.model == "None" and unit.module.lower() == "none" and not picture:
        return  # a slot that was left as it is
    name, kind = _add_on(unit.model)
    if not (picture := picture or start or ""):
        raise InputError(f"The ControlNet unit for {name} has no picture. Give it an image.")
    options, module = result.options, unit.module.lower().partition(" (")[0]
    result.warnings.extend(unit.warnings())
    if kind == KINDS["ip_adapter"]:
        _check_ip_adapter(unit, module)
        options["ip_adapter"].append((name, unit.weight))
        options["ip_image"].append(as_data_url(picture))
        return
    if module not in MODULES[:3]:
        raise InputError(
            f"This server lacks the ControlNet module {unit.module[:80]!r}. Prepare the picture "
            "yourself and set module to 'none', or use canny or invert."
        )
    if unit.resize_mode not in _RESIZE_MODES:
        raise InputError("A ControlNet unit's resize_mode must be 0, 1 or 2, or their names.")
    stated = zip((unit.threshold_a, unit.threshold_b), CANNY_THRESHOLDS, strict=True)
    low, high = (int(given) if given >= 1 else usual for given, usual in stated)
    canny = "canny" if (low, high) == CANNY_THRESHOLDS else f"canny:{low}:{high}"
    mode = unit.union_control_type.lower()
    options["controlnet"].append((name, unit.weight))
    options["control_image"].append(as_data_url(picture))
    options["control_prep"].append(canny if module == "canny" else "none")
    options["control_mode"].append(_UNION_TYPES.get(mode, mode))
    options["control_start"].append(unit.guidance_start)
    options["control_end"].append(unit.guidance_end)
    is_stated = module == "canny" and not unit.pixel_perfect and unit.processor_res > 0
    resolution = unit.processor_res if is_stated else None
    result.preparations.append(
        Preparation(_RESIZE_MODES[unit.resize_mode], module == "invert", resolution)
    )


def unit_models() -> dict[str, str]:
    """Return the kind of each add-on that a unit can name."""
    return {each.name: each.kind for each in list_add_ons() if each.kind != KINDS["upscaler"]}


def _add_on(title: str) -> tuple[str, str]:
    kinds = unit_models()
    if (name := title if title in kinds else plain_name(title)) not in kinds:
        raise InputError(
            f"This server has no ControlNet or IP-Adapter named {name[:80]!r}. "
            f"{suggestion(name[:80], kinds)}"
        )
    return name, kinds[name]


def _check_ip_adapter(unit: Unit, module: str) -> None:
    if module != "none" and (not module.startswith(_IMAGE_ENCODERS) or "face_id" in module):
        raise InputError(
            f"An IP-Adapter can't use the module {unit.module[:80]!r}. Set it to 'ip-adapter-auto'."
        )
    if (unit.guidance_start, unit.guidance_end) != (0, 1):
        raise InputError(
            "Here an IP-Adapter acts at every step. Set its unit's guidance_start to 0, and "
            "guidance_end to 1."
        )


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
    sent = {"image": [as_data_url(images[0])]}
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
    return request, sent | {"mask": [as_data_url(payload.mask)]}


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
            mask = binary_mask(mask, start.inpainting_mask_invert)
            mask = mask.resize(picture.size, Image.Resampling.BILINEAR)
        if request.width and request.height and request.mask_padding is None:
            if mask or start.resize_mode != STRETCH:  # which the pipeline does itself
                picture = shaped_like(picture, size, start.resize_mode)
                mask = mask and shaped_like(mask, size, start.resize_mode).convert("L")
        else:
            size = picture.size
        if mask and start.inpainting_fill == _FILL:
            picture = filled(picture, mask)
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
        image = ImageOps.invert(as_rgb(image))
    # A picture of the right shape keeps its detail for the hires pass.
    is_alike = image.width * size[1] == image.height * size[0]
    return image if is_alike else shaped_like(image, size, how.resize_mode)
