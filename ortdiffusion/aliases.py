"""What other programs call our samplers, schedules and upscalers.

The names are those of the web UI, ComfyUI, stable-diffusion.cpp, diffusers, InvokeAI, Fooocus and
SwarmUI. Letter case, spaces and punctuation don't count.
"""

import re
from collections.abc import Collection, Mapping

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


def folded_name(name: str) -> str:
    """Return a name without its letter case, spaces and punctuation."""
    return re.sub(r"[\W_]", "", name.lower().replace("++", "pp"))


def index(table: Mapping[str, tuple[str, ...]]) -> dict[str, str]:
    """Return each of our names, by the folded form of itself and of each alias."""
    return {
        folded_name(alias): name for name, aliases in table.items() for alias in (*aliases, name)
    }


_SAMPLERS, _SCHEDULES, _RNGS = map(index, (SAMPLERS, SCHEDULES, RNGS))
# How a sampler's name may end. diffusers' classes end in Scheduler, and InvokeAI's Karras in _k.
# After a sampler, DDIM is a second sampler, and not the web UI's schedule of that name.
_ENDINGS = {"": None, "scheduler": None, "k": "karras", "ka": "karras"}
_ENDINGS |= {ending: name for ending, name in _SCHEDULES.items() if ending not in _SAMPLERS}


def rng_name(given: str) -> str:
    return _RNGS.get(folded_name(given), given)


def schedule_name(given: str) -> str | None:
    """Return our name for a schedule, or None for the default. An unknown one stays as it is."""
    folded = folded_name(given)
    return None if folded in ("automatic", "default") else _SCHEDULES.get(folded, given)


def sampler_and_schedule(given: str) -> tuple[str, str | None]:
    """Split a name such as "DPM++ 2M Karras". An unknown sampler stays as it is."""
    folded = folded_name(given)
    for ending, schedule in _ENDINGS.items():
        start = folded.removesuffix(ending)
        # The k of k_euler stands for the k-diffusion library.
        if sampler := _SAMPLERS.get(start) or _SAMPLERS.get(start.removeprefix("k")):
            return sampler, schedule
    return given, None


def schedule_in(sampler: str) -> str | None:
    """Return the schedule that any sampler's name ends in, as "Restart Karras" does."""
    words = re.split(r"[\s_]+", sampler.strip())[1:][-3:]
    endings = (_ENDINGS.get(folded_name("".join(words[start:]))) for start in range(len(words)))
    return next(filter(None, endings), None)


def upscaler_name(given: str, known: Collection[str]) -> str | None:
    """Return the known upscaler that another program's name stands for, if there is one."""
    alike = [name for name in known if _upscaler_key(name) == _upscaler_key(given[:200])]
    return given if given in alike else next(iter(alike), None)


def _upscaler_key(name: str) -> str:
    key = name.lower()
    for pattern, replacement in _RESPELLINGS:
        key = re.sub(pattern, replacement, key)
    return key
