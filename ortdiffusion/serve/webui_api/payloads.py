"""The fields of the web UI's API: those that are honoured, and the neutral values of the rest."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar, Literal, NamedTuple, Self, cast

import pydantic
from PIL import Image, ImageOps

from ortdiffusion import Capabilities, Request, Settings, list_add_ons
from ortdiffusion.aliases import CANNY_THRESHOLDS, RESIZERS, sampler_and_schedule, schedule_name
from ortdiffusion.errors import InputError, check_choice, check_whole, suggestion
from ortdiffusion.files import file_name
from ortdiffusion.serve.fields import MAX_IMAGES, validated
from ortdiffusion.serve.jobs.add_ons import KINDS
from ortdiffusion.serve.jobs.models import Models, ServedModel
from ortdiffusion.serve.jobs.uploads import ADD_ON_PICTURES, open_uploads
from ortdiffusion.serve.jobs.work import MAX_SCALE, Drawing, known_upscaler
from ortdiffusion.serve.webui_api import images as pictures
from ortdiffusion.serve.webui_api.images import CROP, PAD, STRETCH, as_data_url

_EMPTY: tuple[Any, ...] = (None, False, "", [], {})  # False equals 0
Neutral = Mapping[str, tuple[Any, ...]]  # each field's values that change nothing, besides those


def is_empty(value: object) -> bool:
    return value in _EMPTY


def check_neutral(fields: Mapping[str, Any], neutral: Neutral) -> None:
    for name, values in neutral.items():
        value = fields.get(name)
        is_unset = value is None if 1 in values else is_empty(value)  # a factor of 0 is a change
        if not is_unset and value not in values:
            remedy = f"Set it to {values[0]!r}, or leave it out." if values else "Leave it out."
            raise InputError(
                f"{name} would change the picture, and this server can't honour "
                f"{repr(value)[:60]}. {remedy}"
            )


class Payload(pydantic.BaseModel, extra="allow"):
    """A null is as good as an absent field."""

    NEUTRAL: ClassVar[Neutral] = {}
    NO_EFFECT: ClassVar[Collection[str]] = ()

    @classmethod
    def read(cls, fields: Mapping[str, Any]) -> Self:
        check_neutral(fields, cls.NEUTRAL)
        given = {name: value for name, value in fields.items() if value is not None}
        payload: Self = validated("", pydantic.TypeAdapter(cls), given)
        return payload

    @property
    def further(self) -> dict[str, Any]:
        return self.model_extra or {}

    def unknown(self) -> list[str]:
        """Return the fields that have a value, and that the web UI isn't known to have."""
        known = {*self.NEUTRAL, *self.NO_EFFECT}
        return [
            n[:80] for n, value in self.further.items() if n not in known and not is_empty(value)
        ]

    def warnings(self) -> list[str]:
        return [f"{name} is ignored: the web UI has no such field." for name in self.unknown()]


class Generation(Payload):
    prompt: str = ""
    negative_prompt: str = ""
    seed: int = -1
    steps: int | None = None
    cfg_scale: float | None = None
    distilled_cfg_scale: float | None = None  # Forge's, for FLUX
    width: int | None = None
    height: int | None = None
    batch_size: int = pydantic.Field(1, ge=1)
    n_iter: int = pydantic.Field(1, ge=1)
    sampler_name: str = ""
    sampler_index: str = ""  # the older name
    scheduler: str = ""
    eta: float | None = None
    s_noise: float | None = None
    clip_skip: int | None = None  # SD.Next's
    denoising_strength: float | None = None
    refiner_checkpoint: str = ""
    refiner_switch_at: float | None = None
    override_settings: dict[str, Any] = {}
    override_settings_restore_afterwards: bool = True
    alwayson_scripts: dict[str, dict[str, Any]] = {}
    send_images: bool = True

    NEUTRAL: ClassVar[Neutral] = {
        **dict.fromkeys(("styles", "subseed_strength", "restore_faces", "tiling"), ()),
        **dict.fromkeys(("s_churn", "s_min_uncond", "disable_extra_networks"), ()),
        **dict.fromkeys(("script_name", "infotext", "firstpass_image", "controlnet_units"), ()),
        **dict.fromkeys(("seed_resize_from_h", "seed_resize_from_w"), (-1,)),
    }
    NO_EFFECT: ClassVar[Collection[str]] = (
        # These act only with one of those above.
        *("subseed", "seed_enable_extras", "s_tmin", "s_tmax", "script_args"),
        *("do_not_save_samples", "do_not_save_grid", "save_images", "comments", "force_task_id"),
        *("url", "auth"),  # SillyTavern passes on its own request whole
        "image_cfg_scale",  # only InstructPix2Pix reads it
    )


# What the hires pass can't do differently from the first. The fields count only with `enable_hr`.
HIRES_NEUTRAL: Neutral = {
    "hr_checkpoint_name": ("Use same checkpoint",),
    "hr_sampler_name": ("Use same sampler",),
    "hr_scheduler": ("Use same scheduler",),
    "hr_additional_modules": (["Use same choices"],),
    **dict.fromkeys(("hr_prompt", "hr_negative_prompt", "hr_cfg", "hr_distilled_cfg"), ()),
    **dict.fromkeys(("firstphase_width", "firstphase_height"), ()),
}


class Txt2Img(Generation):
    enable_hr: bool = False
    hr_scale: float = 2
    hr_resize_x: int = 0
    hr_resize_y: int = 0
    hr_upscaler: str = "Latent"
    hr_second_pass_steps: int = 0

    NO_EFFECT: ClassVar[Collection[str]] = (*Generation.NO_EFFECT, *HIRES_NEUTRAL)


class Img2Img(Generation):
    init_images: list[str] = []
    resize_mode: Literal[0, 1, 2] = 0
    mask: str = ""
    mask_blur: int | None = None
    mask_blur_x: int = 4
    mask_blur_y: int = 4
    inpainting_fill: Literal[0, 1, 2, 3] = 0
    inpainting_mask_invert: bool = False
    inpaint_full_res: bool = True
    inpaint_full_res_padding: int = 0
    initial_noise_multiplier: float = 1
    mask_round: bool = True

    NEUTRAL: ClassVar[Neutral] = {**Generation.NEUTRAL, "latent_mask": (), "enable_hr": ()}
    NO_EFFECT: ClassVar[Collection[str]] = (*Generation.NO_EFFECT, "include_init_images")


class Extras(Payload):
    image: str
    resize_mode: Literal[0, 1] = 0  # by a scale, or to a size
    upscaling_resize: float = pydantic.Field(2, ge=1, le=MAX_SCALE)
    upscaling_resize_w: int = pydantic.Field(512, ge=1, le=2**16)
    upscaling_resize_h: int = pydantic.Field(512, ge=1, le=2**16)
    upscaling_crop: bool = True
    upscaler_1: str = "None"
    upscaler_2: str = "None"
    extras_upscaler_2_visibility: float = 0

    NEUTRAL: ClassVar[Neutral] = dict.fromkeys(
        ("gfpgan_visibility", "codeformer_visibility", "max_side_length"), (0,)
    )
    NO_EFFECT: ClassVar[Collection[str]] = (
        "show_extras_results",
        "codeformer_weight",
        "upscale_first",
    )


class PngInfo(Payload):
    image: str


_MOST_CLIENTS = 10_000
_FORMATS = {"png": "png", "jpg": "jpeg", "jpeg": "jpeg", "webp": "webp"}
_NEUTRAL: Neutral = {
    "sd_vae": ("Automatic", "None", "auto"),
    "sd_unet": ("Automatic", "None"),
    "sd_hypernetwork": ("None",),
    "sd_lora": ("None",),
    "emphasis": ("Original",),
    "upscaler_for_img2img": ("None", "Lanczos"),
    **dict.fromkeys(("eta_ancestral", "s_noise", "initial_noise_multiplier"), (1,)),
    "inpainting_mask_weight": (1,),
    **dict.fromkeys(("eta_noise_seed_delta", "eta_ddim"), (0,)),
}
# These concern files, the display or memory, and never the picture.
_NO_EFFECT = re.compile(
    r"(outdir|save|samples|grid|show|live_previews?|return|do_not_show|directories|ui|add_model)_.*"
    r"|.*_(cache|limit|quality)|sd_checkpoint_hash|enable_pnginfo|multiple_tqdm"
    r"|control_net_(no_detectmap|unit_count|allow_script_control)"
)


@dataclass(frozen=True)
class Options:
    """Under the web UI's names."""

    sd_model_checkpoint: str
    CLIP_stop_at_last_layers: int = 1
    randn_source: str = "CPU"  # so that a seed gives what it gives on the command line
    samples_format: str = "png"

    @property
    def image_format(self) -> str:
        return _FORMATS[self.samples_format]

    def described(self) -> dict[str, Any]:
        return {name: values[0] for name, values in _NEUTRAL.items()} | vars(self)

    def changed(self, changes: Mapping[str, Any], models: Models) -> "Options":
        """An unknown option is refused, since hundreds of the web UI's change the picture."""
        check_neutral(changes, _NEUTRAL)
        given = {name: value for name, value in changes.items() if not is_empty(value)}
        for name in given:
            if name not in {*vars(self), *_NEUTRAL} and not _NO_EFFECT.fullmatch(name[:200]):
                raise InputError(
                    f"The option {name[:80]!r} may change the picture, and this server can't "
                    "honour it. Leave it out."
                )
        own = vars(self) | {name: given[name] for name in given.keys() & vars(self).keys()}
        options: Options = validated("", _OPTIONS, own)
        check_choice("samples_format", options.samples_format, _FORMATS)
        Request("", clip_skip=options.CLIP_stop_at_last_layers, rng=options.randn_source)  # checks
        name = options.sd_model_checkpoint
        model = models.named(name if name in models else plain_name(name))
        return replace(options, sd_model_checkpoint=model.name)


_OPTIONS = pydantic.TypeAdapter(Options)


class ClientOptions:
    def __init__(self, default_model: str) -> None:
        self._default = Options(default_model)
        self._by_client: dict[object, Options] = {}  # the most recently set last

    def __getitem__(self, client: object) -> Options:
        return self._by_client.get(client, self._default)

    def __setitem__(self, client: object, options: Options) -> None:
        self._by_client.pop(client, None)
        self._by_client[client] = options
        if len(self._by_client) > _MOST_CLIENTS:
            del self._by_client[next(iter(self._by_client))]


def plain_name(title: str) -> str:
    """Return an export's name for the web UI's `folder/name.safetensors [hash]`."""
    return file_name(re.sub(r" ?\[\w+\]$", "", title[:300].strip()))


MODULES = ("none", "canny", "invert", "ip-adapter-auto")
_MOST_UNITS = 16
_RESIZE_MODES: dict[object, int] = {
    **dict.fromkeys((0, "Just Resize"), STRETCH),
    **dict.fromkeys((1, "Crop and Resize", "Scale to Fit (Inner Fit)"), CROP),
    **dict.fromkeys((2, "Resize and Fill", "Envelope (Outer Fit)"), PAD),
}
_UNION_TYPES = {"hard edge": "canny", "normal map": "normal", "unknown": "none", "all": "none"}
_IMAGE_ENCODERS = ("ip-adapter", "ip_adapter", "clip-vit")  # how those modules' names start


class Unit(Payload):
    enabled: bool = True
    model: str = "None"
    module: str = "none"
    weight: float = 1
    image: str | dict[str, str | None] = ""
    input_image: str | dict[str, str | None] = ""  # the older name
    resize_mode: int | str = 1
    processor_res: int = -1
    pixel_perfect: bool = False
    threshold_a: float = pydantic.Field(-1, allow_inf_nan=False)
    threshold_b: float = pydantic.Field(-1, allow_inf_nan=False)
    guidance_start: float = 0
    guidance_end: float = 1
    union_control_type: str = "Unknown"

    NEUTRAL: ClassVar[Neutral] = {
        "control_mode": ("Balanced",),
        "hr_option": ("Both",),
        **dict.fromkeys(("guessmode", "guess_mode", "mask", "mask_image", "batch_images"), ()),
        **dict.fromkeys(("effective_region_mask", "advanced_weighting", "ipadapter_input"), ()),
    }
    NO_EFFECT: ClassVar[Collection[str]] = (
        *("low_vram", "lowvram", "save_detected_map", "is_ui", "input_mode", "output_dir"),
        *("loopback", "inpaint_crop_input_image", "pulid_mode"),
    )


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
