"""What other programs call our options, samplers and schedules.

The names are those of the web UI, ComfyUI, stable-diffusion.cpp, diffusers, InvokeAI, Fooocus and
SwarmUI. Letter case, spaces and punctuation don't count.
"""

import re
from collections.abc import Collection, Mapping
from typing import Any

from ortdiffusion.errors import InputError

OPTIONS = {
    "prompt": ("positive", "positive_prompt"),
    "negative": ("neg", "negative_prompt", "negative_prompts", "neg_prompt"),
    "steps": ("num_inference_steps", "sampling_steps", "sample_steps"),
    "seed": ("noise_seed",),
    "guidance": ("cfg", "cfg_scale", "guidance_scale", "txt_cfg"),
    "width": (),
    "height": (),
    "count": ("n", "batch_size", "num_images", "num_images_per_prompt"),
    "sampler": ("sampler_name", "sampler_index", "sampling_method", "sample_method"),
    "schedule": ("schedule_type",),
    "rng": ("randn_source",),
    "refiner_start": ("refiner_switch_at",),
    "guidance_end": (),
    "guidance_rescale": ("cfg_rescale", "rescale_cfg", "cfg_rescale_multiplier"),
    "fast": (),
    "clip_skip": ("CLIP_stop_at_last_layers",),
    "weighting": (),
    "image": ("init_image", "init_img"),
    "mask": ("mask_image",),
    "reference": ("references", "ref_image", "reference_image", "reference_images"),
    "strength": ("denoise", "denoising_strength"),
    "lora": ("loras",),
    "embedding": ("embeddings",),
    "controlnet": ("controlnets", "controlnet_model", "control_net_name"),
    "control_image": ("control_images", "controlnet_image"),
    "control_mode": ("controlnet_mode", "union_control_type"),
    "control_prep": ("control_preprocessor", "controlnet_preprocessor", "controlnet_module"),
    "control_start": ("control_guidance_start", "controlnet_start"),
    "control_end": ("control_guidance_end", "controlnet_end"),
    "ip_adapter": ("ip_adapters", "ip_adapter_model"),
    "ip_image": ("ip_images", "ip_adapter_image"),
    # The web UI's API has hr_scale and the like even while another of its fields turns them off.
    "hires": ("hires_scale", "hires_upscale"),
    "hires_strength": ("hires_denoising_strength", "hires_denoise"),
    "hires_steps": (),
    "upscaler": ("hires_upscaler",),
    "mask_blur": (),
    "mask_padding": ("padding_mask_crop", "masked_area_padding"),
    "outpaint": (),
    # These aren't fields of `Request`. `own_options` turns them into some.
    "size": ("resolution",),
    "scheduler": (),
    "batch_count": ("n_iter",),
}
# The first of each is the web UI's title, which image records are written with.
SAMPLERS = {
    "pndm": ("PLMS",),
    "ddim": ("DDIM",),
    "euler": ("Euler", "EulerDiscrete", "FlowMatchEulerDiscrete"),
    "euler-a": ("Euler a", "euler_ancestral", "EulerAncestralDiscrete"),
    "heun": ("Heun", "HeunDiscrete"),
    "lms": ("LMS", "LMSDiscrete"),
    "dpm2-a": ("DPM2 a", "dpm_2_ancestral", "KDPM2AncestralDiscrete"),
    "dpmpp-2s-a": ("DPM++ 2S a", "dpmpp_2s_ancestral"),
    "dpmpp-sde": ("DPM++ SDE", "dpmpp_sde_gpu", "DPMSolverSDE"),
    "dpmpp-2m": ("DPM++ 2M", "DPMSolverMultistep"),
    "dpmpp-2m-sde": ("DPM++ 2M SDE", "dpmpp_2m_sde_gpu"),
    "dpmpp-3m-sde": ("DPM++ 3M SDE", "dpmpp_3m_sde_gpu"),
    "deis": ("DEIS", "DEISMultistep"),
    "unipc": ("UniPC", "uni_pc_bh2", "UniPCMultistep"),
    "lcm": ("LCM",),
    "tcd": ("TCD",),
}
SCHEDULES = {
    "linspace": ("Uniform", "normal", "discrete"),
    "leading": ("DDIM", "ddim_uniform"),
    "trailing": ("SGM Uniform",),  # the nearest that the web UI has
    "sgm-uniform": ("SGM Uniform",),
    "simple": ("Simple",),
    "karras": ("Karras",),
    "exponential": ("Exponential",),
    "beta": ("Beta",),
    "ays": ("Align Your Steps",),
}
RNGS = {"cpu": ("CPU",), "cuda": ("NV", "GPU")}
RESIZERS = ("lanczos", "latent")  # what --upscaler takes besides a model
# Real-ESRGAN's files are spelt one way by their authors, and another in the web UI's list.
_RESPELLINGS = (
    (r"\.(pth?|safetensors|ckpt|bin)$", ""),
    (r"\+", "plus"),
    (r"(?<![0-9x])([0-9])x", r"x\1"),
    (r"[\W_]", ""),
    (r"^(realesr(gan)?|resrgan)", "realesrgan"),
    (r"animevideov3$", "animevideo"),
    (r"^esrganx4$", "esrgan"),
)
CANNY_THRESHOLDS = (100, 200)  # by default, as the web UI has them
ANY_SEED = -1
_SIZE = re.compile(r"\s*\(?([0-9]{1,6})\s*[x\xd7*,]\s*([0-9]{1,6})\)?\s*", re.IGNORECASE)


def _folded(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower().replace("++", "pp"))


def _index(table: Mapping[str, tuple[str, ...]]) -> dict[str, str]:
    return {_folded(alias): name for name, aliases in table.items() for alias in (*aliases, name)}


_OPTIONS, _SAMPLERS, _SCHEDULES, _RNGS = map(_index, (OPTIONS, SAMPLERS, SCHEDULES, RNGS))
# How a sampler's name may end. diffusers' classes end in Scheduler, and InvokeAI's Karras in _k.
# After a sampler, DDIM is a second sampler, and not the web UI's schedule of that name.
_ENDINGS = {"": None, "scheduler": None, "k": "karras", "ka": "karras"}
_ENDINGS |= {ending: name for ending, name in _SCHEDULES.items() if ending not in _SAMPLERS}


def option_name(given: str) -> str | None:
    """Return our name for an option, which is a key of `OPTIONS`, or None if it is unknown."""
    return _OPTIONS.get(_folded(given))


def rng_name(given: str) -> str:
    return _RNGS.get(_folded(given), given)


def schedule_name(given: str) -> str | None:
    """Return our name for a schedule, or None for the default. An unknown one stays as it is."""
    folded = _folded(given)
    return None if folded in ("automatic", "default") else _SCHEDULES.get(folded, given)


def sampler_and_schedule(given: str) -> tuple[str, str | None]:
    """Split a name such as "DPM++ 2M Karras". An unknown sampler stays as it is."""
    folded = _folded(given)
    for ending, schedule in _ENDINGS.items():
        start = folded.removesuffix(ending)
        # The k of k_euler stands for the k-diffusion library.
        if sampler := _SAMPLERS.get(start) or _SAMPLERS.get(start.removeprefix("k")):
            return sampler, schedule
    return given, None


def schedule_in(sampler: str) -> str | None:
    """Return the schedule that any sampler's name ends in, as "Restart Karras" does."""
    words = re.split(r"[\s_]+", sampler.strip())[1:][-3:]
    endings = (_ENDINGS.get(_folded("".join(words[start:]))) for start in range(len(words)))
    return next(filter(None, endings), None)


def upscaler_name(given: str, known: Collection[str]) -> str | None:
    """Return the known upscaler that another program's name stands for, if there is one."""
    alike = [each for each in known if _upscaler_key(each) == _upscaler_key(given[:200])]
    return given if given in alike else next(iter(alike), None)


def _upscaler_key(name: str) -> str:
    key = name.lower()
    for pattern, replacement in _RESPELLINGS:
        key = re.sub(pattern, replacement, key)
    return key


def own_options(given: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options as fields of `Request`. Unknown names stay, for the caller to judge.

    Values must already have their types. Two names for one option must agree.
    """
    options: dict[str, Any] = {}
    spellings: dict[str, str] = {}

    def put(name: str, value: Any, spelling: str) -> None:
        if options.get(name) is None:
            options[name], spellings[name] = value, spelling
        elif value is not None and value != options[name]:
            raise InputError(
                f"{spellings[name][:40]!r} and {spelling[:40]!r} both set the {name}, and they "
                "differ. Leave out one of them."
            )

    for spelling, value in given.items():
        put(option_name(spelling) or spelling, value, spelling)
    if (size := options.pop("size", None)) is not None:
        for name, side in zip(("width", "height"), _sides(size), strict=True):
            put(name, side, spellings["size"])
    if (value := options.pop("scheduler", None)) is not None:
        # It is a sampler in diffusers and InvokeAI, and a schedule elsewhere. DDIM can be either.
        is_sampler = sampler_and_schedule(str(value))[0] in SAMPLERS
        is_schedule = schedule_name(str(value)) in SCHEDULES and options.get("sampler") is not None
        put("sampler" if is_sampler and not is_schedule else "schedule", value, "scheduler")
    if (batches := options.pop("batch_count", None)) is not None:
        count = 1 if options.get("count") is None else options["count"]
        if not all(isinstance(each, int) and each > 0 for each in (batches, count)):
            raise InputError("The batch count and size must be whole numbers, from 1 up.")
        options["count"] = batches * count
    return options


def _sides(size: Any) -> tuple[int, int]:
    if not (sides := _SIZE.fullmatch(str(size).strip("[]"))):
        raise InputError(f"Can't read the size {str(size)[:40]!r}. Write it as in 512x768.")
    return int(sides[1]), int(sides[2])
