"""A txt2img or img2img payload as a request, with its images read as the web UI reads them."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, cast

import numpy as np
from PIL import Image, ImageOps

from ortdiffusion import Capabilities, ModelInfo, Request, Settings, list_add_ons
from ortdiffusion.aliases import CANNY_THRESHOLDS, RESIZERS, sampler_and_schedule, schedule_name
from ortdiffusion.errors import InputError, about, check_whole, suggestion
from ortdiffusion.imaging.colour import on_white
from ortdiffusion.interop.webui import API_FIELDS, RESIZER_TITLES, read_api_fields
from ortdiffusion.messages import option
from ortdiffusion.options import ADD_ON_FIELDS
from ortdiffusion.serve.fields import IMAGE_FIELDS, MAX_IMAGES, TYPES, validated
from ortdiffusion.serve.jobs import GenerationTask, Job, ServedModels, known_upscaler
from ortdiffusion.serve.uploads import open_uploads, resizable
from ortdiffusion.serve.webui_api import payloads
from ortdiffusion.serve.webui_api.payloads import GenerationPayload, Img2Img, Txt2Img, Unit

STRETCH, CROP, PAD = range(3)
MODULES = ("none", "canny", "invert", "ip-adapter-auto")
_MOST_UNITS = 16
_RESIZE_MODES: dict[object, int] = {
    **dict.fromkeys((0, "Just Resize"), STRETCH),
    **dict.fromkeys((1, "Crop and Resize", "Scale to Fit (Inner Fit)"), CROP),
    **dict.fromkeys((2, "Resize and Fill", "Envelope (Outer Fit)"), PAD),
}
_UNION_TYPES = {"hard edge": "canny", "normal map": "normal", "unknown": "none", "all": "none"}
_IMAGE_ENCODERS = ("ip-adapter", "ip_adapter", "clip-vit")  # how those modules' names start
_USUAL_RESOLUTION = 512  # of a unit's module, which clients send unless told otherwise
# A field of the hires pass changes nothing if it repeats the first pass's. Most only add `hr_`.
_FIRST_PASS = {"hr_cfg": "cfg_scale", "hr_distilled_cfg": "distilled_cfg_scale"}
_FILL, _ORIGINAL = 0, 1
_COARSEST = 2  # the side of the smallest copy that a fill takes its colours from


def read_task(
    payload: GenerationPayload, options: payloads.ClientOptions, models: ServedModels, job: Job
) -> GenerationTask:
    """Return what a payload asks for, and warn of its fields that are ignored."""
    with about("count"):
        check_whole("batch_size times n_iter", payload.batch_size * payload.n_iter, 1, MAX_IMAGES)
    payload.warn_of_unknown(payloads.OUR_FIELDS)
    model = models.named(options.sd_model_checkpoint)
    capabilities = model.pipeline.capabilities()
    request = _plain_request(payload, capabilities, options)
    _check_noise(payload, request.sampler or capabilities.sampler)
    fields = _guidance_and_hires(payload, model.info, "negative" in capabilities.fields)
    if start := payload if isinstance(payload, Img2Img) else None:
        fields |= _start_fields(start)
    unit_fields: dict[str, list[Any]] = defaultdict(list)
    controls = []
    for unit in _used_units(payload.alwayson_scripts):
        one = _unit_fields(unit, start.init_images[0] if start else "")
        controls += [unit] if "controlnet" in one else []
        for name, value in one.items():
            unit_fields[name].append(value)
    fields |= unit_fields
    sent = {name: list(map(as_data_url, fields.pop(name, ()))) for name in IMAGE_FIELDS}
    request, uploads = replace(request, **fields), open_uploads(sent, most_references=0)
    interpret = partial(_with_images, start=start, controls=controls, info=model.info)
    return GenerationTask(job, models, model, request, uploads, interpret)


def unit_models() -> dict[str, str]:
    """Return the kind of each add-on that a unit can name."""
    return {a.name: a.kind for a in list_add_ons() if a.kind != ADD_ON_FIELDS["upscaler"]}


def as_data_url(text: str) -> str:
    """Return an image's text as a data: URL. Most clients send bare base64."""
    return text if re.match(r"(?i)data:|https?:", text) else f"data:,{text}"


def shaped_like(image: Image.Image, size: tuple[int, int], mode: int) -> Image.Image:
    """Return the image at this size: stretched, cropped, or with its edges repeated around it."""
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


def filled(image: Image.Image, mask: Image.Image) -> Image.Image:
    """Return the image with the masked part in the colours that surround it."""
    image = _as_rgb(image)
    hole = mask.point(lambda level: 255 * (level > 127))
    kept = np.asarray(hole) == 0
    layers = [*(np.asarray(image) * kept[..., None]).transpose(2, 0, 1), kept]
    colours = _spread([Image.fromarray(layer.astype(np.float32)) for layer in layers])
    fill = Image.merge("RGB", [colour.convert("L") for colour in colours])
    return Image.composite(fill, image, hole)


def _plain_request(
    payload: GenerationPayload, capabilities: Capabilities, options: payloads.ClientOptions
) -> Request:
    sampler, implied = sampler_and_schedule(payload.sampler_name or payload.sampler_index)
    clip_skip = payload.clip_skip or options.CLIP_stop_at_last_layers
    ours = {n: v for n, v in payload.further.items() if n in payloads.OUR_FIELDS}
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
        clip_skip=clip_skip if clip_skip != 1 and "clip_skip" in capabilities.fields else None,
        refiner_start=_refiner_start(payload, capabilities.refiner),
        **{name: validated(TYPES[name], value, name) for name, value in ours.items()},
    )


def _refiner_start(payload: GenerationPayload, refiner: str | None) -> float | None:
    if (name := payload.refiner_checkpoint) in ("", "None"):
        return None
    if refiner not in (name, payloads.plain_name(name)):
        remedy = f"Name {refiner!r}" if refiner else f"Start the server with {option('refiner')}"
        raise InputError(
            f"This model has no refiner_checkpoint {name[:80]!r}. {remedy}, or leave it out.",
            field="refiner_checkpoint",
        )
    return payload.refiner_switch_at or None


def _guidance_and_hires(
    payload: GenerationPayload, info: ModelInfo, has_negative_pass: bool
) -> dict[str, Any]:
    """Return the fields that the web UI counts in its own way, as its records are converted."""
    given = dict(payload)
    given |= {name: given[name] or getattr(info, name) for name in ("steps", "width", "height")}
    if has_negative_pass:  # Forge's clients send these for every model
        given |= {"distilled_cfg_scale": None, "hr_distilled_cfg": None}
    upscaler = None
    if isinstance(payload, Txt2Img) and payload.enable_hr:
        first = {n: given.get(_FIRST_PASS.get(n, n[len("hr_") :])) for n in payloads.HIRES_NEUTRAL}
        changed = {n: given.get(n) for n, value in first.items() if given.get(n) != value}
        payloads.check_neutral(changed, payloads.HIRES_NEUTRAL)
        resizer = RESIZER_TITLES.get((payload.hr_upscaler or "latent").capitalize())
        upscaler = resizer or known_upscaler(payload.hr_upscaler, also=RESIZERS[1:])
    request, lost = Settings(read_api_fields(given), text="").request_for(info)
    if key := next((key for key in API_FIELDS if key in lost), None):
        names, remedy = API_FIELDS[key], "Change it, or leave it out."
        if key == "CFG scale" and not has_negative_pass:
            remedy = "It has guidance built in, so set that to 1."
        message = f"{info.name} can't honour {' and '.join(names)}: {lost[key]}. {remedy}"
        raise InputError(message, field=names[0])
    converted = ("guidance", "hires", "hires_strength", "hires_steps")
    return {name: getattr(request, name) for name in converted} | {"upscaler": upscaler}


def _check_noise(payload: GenerationPayload, sampler: str) -> None:
    """Check `eta` and `s_noise`, which only the samplers that add noise at each step read."""
    adds_noise = sampler.endswith(("-a", "sde"))
    if payload.eta not in (None, own := int(adds_noise)) and (adds_noise or sampler == "ddim"):
        message = f"This server has {sampler} only with an eta of {own}. Set eta to that."
        raise InputError(message, field="eta")
    if adds_noise:
        payloads.check_neutral({"s_noise": payload.s_noise or None}, {"s_noise": (1,)})


def _start_fields(payload: Img2Img) -> dict[str, Any]:
    """Return img2img's fields of `Request`, with a list of texts for each image."""
    if len(images := list(dict.fromkeys(payload.init_images))) != 1:
        message = f"img2img starts from one image, and init_images has {len(images)}. Send one."
        raise InputError(message, field="image")
    payloads.check_neutral(vars(payload), {"initial_noise_multiplier": (1,)})
    fields = {"image": images, "strength": payload.denoising_strength}
    if not payload.mask:
        return fields
    # At a strength of 1, nothing of the fill is left.
    if payload.inpainting_fill > _ORIGINAL and payload.denoising_strength != 1:
        raise InputError(
            "This server can't fill a mask with latent noise or latent nothing. Set "
            "inpainting_fill to 0 or 1, or denoising_strength to 1.",
            field="inpainting_fill",
        )
    is_uneven = payload.mask_blur is None and payload.mask_blur_x != payload.mask_blur_y
    if is_uneven or not payload.mask_round:
        raise InputError(
            "This server rounds a mask, and blurs it alike both ways. Give mask_blur, and leave "
            "out mask_round.",
            field="mask_blur" if is_uneven else "mask_round",
        )
    blur = payload.mask_blur_x if payload.mask_blur is None else payload.mask_blur
    padding = payload.inpaint_full_res_padding if payload.inpaint_full_res else None
    return fields | {"mask": [payload.mask], "mask_blur": blur or None, "mask_padding": padding}


def _used_units(scripts: Mapping[str, Mapping[str, Any]]) -> Iterator[Unit]:
    """Yield the ControlNet extension's units in `alwayson_scripts`, and refuse other scripts."""
    refusal = partial(InputError, field="alwayson_scripts")
    for name, script in scripts.items():
        arguments = script.get("args") or []
        if not isinstance(arguments, list) or len(arguments) > 100:
            raise refusal(f"The script {name[:80]!r} needs a short list as its args. Give one.")
        if name.lower() != "controlnet":
            if arguments and not _is_off(arguments[0]):
                raise refusal(
                    f"The script {name[:80]!r} would change the image, and this server has only "
                    "ControlNet. Turn it off."
                )
            continue
        if len(used := [fields for fields in arguments if not _is_off(fields)]) > _MOST_UNITS:
            raise refusal(f"There are over {_MOST_UNITS} ControlNet units. Use fewer.")
        if not all(isinstance(fields, dict) for fields in used):
            raise refusal("Each of ControlNet's args must be an object. Send units.")
        yield from map(Unit.read, used)


def _is_off(first: object) -> bool:
    return payloads.is_empty(first) or (isinstance(first, dict) and first.get("enabled") is False)


def _unit_fields(unit: Unit, start: str) -> dict[str, Any]:
    """Return a unit's value for each field of `Request`. Its image is by default `start`."""
    image = unit.image or unit.input_image
    if isinstance(image, dict):
        payloads.check_neutral(image, {"mask": ()})
        image = image.get("image") or ""
    if unit.model == "None" and unit.module.lower() == "none" and not image:
        return {}  # a slot that was left as it is
    kinds = unit_models()
    name = unit.model if unit.model in kinds else payloads.plain_name(unit.model)
    if name not in kinds:
        cause = f"This server has no ControlNet or IP-Adapter named {name[:80]!r}."
        raise InputError(f"{cause} {suggestion(name[:80], kinds)}", field="controlnet")
    if not (image := image or start):
        message = f"The ControlNet unit for {name} has no image. Give it one."
        raise InputError(message, field="control_image")
    unit.warn_of_unknown()
    if kinds[name] == ADD_ON_FIELDS["ip_adapter"]:
        _check_ip_adapter(unit)
        return {"ip_adapter": (name, unit.weight), "ip_image": image}
    if unit.module_name not in MODULES[:3]:
        raise InputError(
            f"This server lacks the ControlNet module {unit.module[:80]!r}. Prepare the image "
            "yourself and set module to 'none', or use canny or invert.",
            field="module",
        )
    if unit.resize_mode not in _RESIZE_MODES:
        message = "A ControlNet unit's resize_mode must be 0, 1 or 2, or their names."
        raise InputError(message, field="resize_mode")
    thresholds = zip((unit.threshold_a, unit.threshold_b), CANNY_THRESHOLDS, strict=True)
    low, high = (int(given) if given >= 1 else usual for given, usual in thresholds)
    canny = "canny" if (low, high) == CANNY_THRESHOLDS else f"canny:{low}:{high}"
    mode = unit.union_control_type.lower()
    return {
        "controlnet": (name, unit.weight),
        "control_image": image,
        "control_prep": canny if unit.module_name == "canny" else "none",
        "control_mode": _UNION_TYPES.get(mode, mode),
        "control_start": unit.guidance_start,
        "control_end": unit.guidance_end,
    }


def _check_ip_adapter(unit: Unit) -> None:
    module = unit.module_name
    if module != "none" and (not module.startswith(_IMAGE_ENCODERS) or "face_id" in module):
        cause = f"An IP-Adapter can't use the module {unit.module[:80]!r}."
        raise InputError(f"{cause} Set it to 'ip-adapter-auto'.", field="module")
    if (unit.guidance_start, unit.guidance_end) != (0, 1):
        raise InputError(
            "Here an IP-Adapter acts at every step. Set its unit's guidance_start to 0, and "
            "guidance_end to 1.",
            field="guidance_start" if unit.guidance_start else "guidance_end",
        )


def _with_images(
    request: Request, start: Img2Img | None, controls: list[Unit], info: ModelInfo
) -> Request:
    """Resize the start image, mask and control images to the output size, by their resize_mode."""
    image, mask = cast("list[Image.Image | None]", [request.image, request.mask])
    size = (request.width or info.width, request.height or info.height)
    if start and image:
        if mask:
            mask = _binary_mask(mask, start.inpainting_mask_invert)
            mask = mask.resize(image.size, Image.Resampling.BILINEAR)
        if not (request.width and request.height and request.mask_padding is None):
            size = image.size
        elif mask or start.resize_mode != STRETCH:  # which the pipeline does itself
            image = shaped_like(image, size, start.resize_mode)
            mask = mask and shaped_like(mask, size, start.resize_mode).convert("L")
        if mask and start.inpainting_fill == _FILL:
            image = filled(image, mask)
        request = replace(request, image=image, mask=mask)
    elif controls:  # or the first control image would set it
        request = replace(request, width=size[0], height=size[1])
    images = cast("list[Image.Image]", request.control_image or ())
    prepared = [_prepared(image, unit, size) for image, unit in zip(images, controls, strict=True)]
    return replace(request, control_image=prepared or None)


def _prepared(image: Image.Image, unit: Unit, size: tuple[int, int]) -> Image.Image:
    has_resolution = (
        unit.module_name == "canny" and unit.processor_res > 0 and not unit.pixel_perfect
    )
    if has_resolution and unit.processor_res not in (_USUAL_RESOLUTION, min(size)):
        raise InputError(
            "This server finds edges at the size that it generates, so it can't honour "
            "processor_res. Set pixel_perfect to true.",
            field="processor_res",
        )
    if unit.module_name == "invert":
        image = ImageOps.invert(_as_rgb(image))
    # An image of the right shape keeps its detail for the hires pass.
    is_alike = image.width * size[1] == image.height * size[0]
    return image if is_alike else shaped_like(image, size, _RESIZE_MODES[unit.resize_mode])


def _as_rgb(image: Image.Image) -> Image.Image:
    return on_white(resizable(image).convert("RGBA"))


def _binary_mask(mask: Image.Image, inverts: bool) -> Image.Image:
    """Return white where to repaint. If the mask has transparency, that is its opaque part."""
    mask = resizable(mask)
    alpha = mask.getchannel("A") if mask.has_transparency_data else None
    if alpha and alpha.getextrema() != (255, 255):
        mask = alpha.point(lambda level: 255 * (level > 128))
    return ImageOps.invert(mask.convert("L")) if inverts else mask.convert("L")


def _spread(layers: list[Image.Image]) -> list[Image.Image]:
    """Return the colours, from their weighted sums and the weight. Gaps take a coarser copy's."""
    *sums, weight = map(np.asarray, layers)
    if max(size := layers[0].size) <= _COARSEST:
        total = float(weight.sum())
        around = [np.full_like(own, own.sum() / total if total else 128) for own in sums]
    else:
        coarser = _spread([layer.reduce(2) for layer in layers])
        around = [np.asarray(far.resize(size, Image.Resampling.BILINEAR)) for far in coarser]
    return [
        Image.fromarray(own + (1 - weight) * far) for own, far in zip(sums, around, strict=True)
    ]
