"""The fields of the web UI's API: those that are honoured, and the neutral values of the rest."""

import re
from collections.abc import Collection, Mapping
from typing import Any, ClassVar, Literal, Self

import pydantic

from ortdiffusion.errors import InputError, about, check_choice
from ortdiffusion.files import file_name
from ortdiffusion.interop.webui import API_NAMES
from ortdiffusion.options import FIELDS
from ortdiffusion.request import checked_field
from ortdiffusion.serve.errors import warn_ignored
from ortdiffusion.serve.fields import validated
from ortdiffusion.serve.jobs import MAX_UPSCALE, ServedModels

Neutral = Mapping[str, tuple[Any, ...]]  # each field's values that change nothing, if not empty
_EMPTY: tuple[Any, ...] = (None, False, "", [], {})  # False equals 0
# What the hires pass can't do differently from the first. The fields count only with `enable_hr`.
HIRES_NEUTRAL: Neutral = {
    "hr_checkpoint_name": ("Use same checkpoint",),
    "hr_sampler_name": ("Use same sampler",),
    "hr_scheduler": ("Use same scheduler",),
    "hr_additional_modules": (["Use same choices"],),
    **dict.fromkeys(("hr_prompt", "hr_negative_prompt", "hr_cfg", "hr_distilled_cfg"), ()),
    **dict.fromkeys(("firstphase_width", "firstphase_height"), ()),
}
_FORMATS = {"png": "png", "jpg": "jpeg", "jpeg": "jpeg", "webp": "webp"}
_NEUTRAL_OPTIONS: Neutral = {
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
# These concern files, the display or memory, and never the image.
_IDLE_OPTIONS = re.compile(
    r"(outdir|save|samples|grid|show|live_previews?|return|do_not_show|directories|ui|add_model)_.*"
    r"|.*_(cache|limit|quality)|sd_checkpoint_hash|enable_pnginfo|multiple_tqdm"
    r"|control_net_(no_detectmap|unit_count|allow_script_control)"
)


class Payload(pydantic.BaseModel, extra="allow"):
    """A body or a part of one, in which a null is as good as an absent field."""

    NEUTRAL: ClassVar[Neutral] = {}
    NO_EFFECT: ClassVar[Collection[str]] = ()

    @classmethod
    def read(cls, fields: Mapping[str, Any]) -> Self:
        check_neutral(fields, cls.NEUTRAL)
        given = {name: value for name, value in fields.items() if value is not None}
        payload: Self = validated(cls, given)
        return payload

    @property
    def further(self) -> dict[str, Any]:
        return self.model_extra or {}

    def warn_of_unknown(self, known: Collection[str] = ()) -> None:
        """Warn of each field that has a value, and that the web UI isn't known to have."""
        for name, value in self.further.items():
            if name not in {*self.NEUTRAL, *self.NO_EFFECT, *known} and not is_empty(value):
                warn_ignored(name[:80], "the web UI has no such field")


class GenerationPayload(Payload):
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
    denoising_strength: float = 0.75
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


class Txt2Img(GenerationPayload):
    enable_hr: bool = False
    hr_scale: float = 2
    hr_resize_x: int = 0
    hr_resize_y: int = 0
    hr_upscaler: str = "Latent"
    hr_second_pass_steps: int = 0

    NO_EFFECT = (*GenerationPayload.NO_EFFECT, *HIRES_NEUTRAL)


class Img2Img(GenerationPayload):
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

    NEUTRAL: ClassVar[Neutral] = {**GenerationPayload.NEUTRAL, "latent_mask": (), "enable_hr": ()}
    NO_EFFECT = (*GenerationPayload.NO_EFFECT, "include_init_images")


class Extras(Payload):
    image: str
    resize_mode: Literal[0, 1] = 0  # by a scale, or to a size
    upscaling_resize: float = pydantic.Field(2, ge=1, le=MAX_UPSCALE)
    upscaling_resize_w: int = pydantic.Field(512, ge=1, le=2**16)
    upscaling_resize_h: int = pydantic.Field(512, ge=1, le=2**16)
    upscaling_crop: bool = True
    upscaler_1: str = "None"
    upscaler_2: str = "None"
    extras_upscaler_2_visibility: float = 0

    NEUTRAL = dict.fromkeys(("gfpgan_visibility", "codeformer_visibility", "max_side_length"), (0,))
    NO_EFFECT = ("show_extras_results", "codeformer_weight", "upscale_first")


class PngInfo(Payload):
    image: str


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

    @property
    def module_name(self) -> str:
        return self.module.lower().partition(" (")[0]


class ClientOptions(pydantic.BaseModel, frozen=True):
    """The web UI's options. Each client has its own, so that none changes another's model."""

    sd_model_checkpoint: str = ""
    CLIP_stop_at_last_layers: int = 1
    randn_source: str = "CPU"  # so that a seed gives what it gives on the command line
    samples_format: str = "png"

    @property
    def image_format(self) -> str:
        return _FORMATS[self.samples_format]

    def described(self) -> dict[str, Any]:
        return {name: values[0] for name, values in _NEUTRAL_OPTIONS.items()} | vars(self)

    def changed(self, changes: Mapping[str, Any], models: ServedModels) -> "ClientOptions":
        """Return the changed options. An unknown one is refused, as hundreds change the image."""
        check_neutral(changes, _NEUTRAL_OPTIONS)
        given = {name: value for name, value in changes.items() if not is_empty(value)}
        for name in given:
            if name not in self.described() and not _IDLE_OPTIONS.fullmatch(name[:200]):
                raise InputError(
                    f"The option {name[:80]!r} may change the image, and this server can't "
                    "honour it. Leave it out.",
                    field=name[:80],
                )
        options: ClientOptions = validated(ClientOptions, vars(self) | given)
        with about("samples_format"):
            check_choice("samples_format", options.samples_format, _FORMATS)
        checked_field("clip_skip", options.CLIP_stop_at_last_layers)
        checked_field("rng", options.randn_source)
        name = options.sd_model_checkpoint
        model = models.named(name if name in models else plain_name(name))
        return options.model_copy(update={"sd_model_checkpoint": model.name})


# Our options that the web UI lacks, which txt2img and img2img take under our names. Outpainting
# isn't one, since its size is checked before the web UI's resizing.
OUR_FIELDS = [
    name
    for name, row in FIELDS.items()
    if not row.file and name not in (*API_NAMES, *Img2Img.model_fields, "outpaint")
]


def is_empty(value: object) -> bool:
    return value in _EMPTY


def check_neutral(fields: Mapping[str, Any], neutral: Neutral) -> None:
    for name, values in neutral.items():
        value = fields.get(name)
        is_unset = value is None if 1 in values else is_empty(value)  # a factor of 0 is a change
        if not is_unset and value not in values:
            remedy = f"Set it to {values[0]!r}, or leave it out." if values else "Leave it out."
            raise InputError(
                f"{name} would change the image, and this server can't honour "
                f"{repr(value)[:60]}. {remedy}",
                field=name,
            )


def plain_name(title: str) -> str:
    """Return an export's name for the web UI's `folder/name.safetensors [hash]`."""
    return file_name(re.sub(r" ?\[\w+\]$", "", title[:300].strip()))
