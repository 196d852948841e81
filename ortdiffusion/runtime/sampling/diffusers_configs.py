"""diffusers' scheduler configs as a sampler and a training schedule, and its own defaults."""

import logging
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from ortdiffusion import aliases
from ortdiffusion.arrays import Array
from ortdiffusion.errors import ModelError
from ortdiffusion.manifest import Training
from ortdiffusion.messages import Message, option
from ortdiffusion.runtime.sampling.schedules import CURVES, SPACINGS

log = logging.getLogger(__name__)

SCHEDULER_FILE = "scheduler/scheduler_config.json"
# What its pipelines assume, and no config states.
STEPS, SD_GUIDANCE, SDXL_GUIDANCE = 50, 7.5, 5.0
SD_SIDE, SDXL_SIDE = 64, 128  # in latents, for a UNet without a `sample_size`
AESTHETIC_SCORES = [6.0, 2.5]  # the prompt's, then the negative prompt's
SAMPLER_OF = {
    "PNDMScheduler": "pndm",
    "DDIMScheduler": "ddim",
    "EulerDiscreteScheduler": "euler",
    "EulerAncestralDiscreteScheduler": "euler-a",
    "HeunDiscreteScheduler": "heun",
    "LMSDiscreteScheduler": "lms",
    "KDPM2AncestralDiscreteScheduler": "dpm2-a",
    "DPMSolverMultistepScheduler": "dpmpp-2m",
    "DEISMultistepScheduler": "deis",
    "UniPCMultistepScheduler": "unipc",
    "LCMScheduler": "lcm",
    "TCDScheduler": "tcd",
}
FEW_STEP_SAMPLERS = ("lcm", "tcd")  # those of distilled models, which know only their own timesteps
_NEAREST = {
    "DDIMInverseScheduler": "DDIMScheduler",
    "DDIMParallelScheduler": "DDIMScheduler",
    "DDPMParallelScheduler": "EulerAncestralDiscreteScheduler",
    "DDPMScheduler": "EulerAncestralDiscreteScheduler",
    "KDPM2DiscreteScheduler": "HeunDiscreteScheduler",
    "EDMEulerScheduler": "EulerDiscreteScheduler",
}
_NEAREST_TO_OTHERS = "DPMSolverMultistepScheduler"
# The betas of a config that states none, which depend on how its class's name starts.
_BETA_KEYS = ("beta_start", "beta_end", "beta_schedule")
_DEFAULT_BETAS = {
    ("CogVideoX", "LCM", "TCD"): (0.00085, 0.012, "scaled_linear"),
    ("DPMSolverSDE", "Heun", "KDPM2"): (0.00085, 0.012, "linear"),
    ("",): (0.0001, 0.02, "linear"),
}
# The settings that our samplers implement. The first value replaces any other.
IMPLEMENTED: dict[str, tuple[Any, ...]] = {
    "algorithm_type": ("dpmsolver++", "sde-dpmsolver++"),
    "clip_sample": (False,),
    "disable_corrector": ([],),
    "final_sigmas_type": ("zero",),
    "interpolation_type": ("linear",),
    "lambda_min_clipped": (-float("inf"),),
    "lower_order_final": (True,),
    "predict_x0": (True,),
    "sigma_max": (None,),
    "sigma_min": (None,),
    "skip_prk_steps": (True,),
    "solver_order": (2,),
    "solver_type": ("midpoint", "bh2"),  # UniPC reads the first as the second
    "thresholding": (False,),
    "timestep_type": ("discrete",),
    "use_lu_lambdas": (False,),
    "variance_type": (None, "fixed_small", "fixed_small_log", "fixed_large", "fixed_large_log"),
}
DEIS_IGNORES = ("algorithm_type", "solver_type")  # it has one of each, whatever a config says
_MOST_TIMESTEPS = 100_000
_PREDICTIONS: dict[str, Any] = {"epsilon": "epsilon", "v_prediction": "v"}


class Sampling(NamedTuple):
    sampler: str
    curve: str | None
    training: Training


def lcm_steps_and_guidance(is_embedded: bool) -> tuple[int, float]:
    return 4, 8.5 if is_embedded else 1.0


def clip_layers_removed(layers: int | None) -> int:
    """Return 1 for SD 2's encoder, which is published with 23 of its 24 layers."""
    return int(layers == 23)


def read_sampling(saved: dict[str, Any]) -> Sampling:
    """Read a config without diffusers, as a folder of optimum-onnx needs."""
    saved = without_defaulted(saved)
    given, name = saved["_class_name"], nearest_scheduler(saved)
    saved = with_betas(saved)
    sampling = sampling_of(name, saved, saved, _cumulative_alphas(saved))
    # Of the defaults, only PNDM's warm-up isn't implemented, and DDIM's `clip_sample`. Configs
    # keep that from other schedulers, and Stable Diffusion turns it off.
    defaults = {"skip_prk_steps": False} if name == "PNDMScheduler" else {}
    unmet = unmet_settings(name, {**defaults, **saved, "clip_sample": False})
    if name != given or unmet:
        warn_of_inexact(given, unmet, sampling.sampler)
    return sampling


def without_defaulted(saved: Mapping[str, Any]) -> dict[str, Any]:
    """Drop the keys that some versions saved, yet listed as for the class to choose by itself."""
    defaulted = saved.get("_use_default_values", ())
    return {key: value for key, value in saved.items() if key not in defaulted}


def with_betas(saved: Mapping[str, Any]) -> dict[str, Any]:
    """Fill in the betas of the config's own class, which its nearest one may not share."""
    name = str(saved.get("_class_name")).removeprefix("Flax")
    betas = next(values for starts, values in _DEFAULT_BETAS.items() if name.startswith(starts))
    return dict(zip(_BETA_KEYS, betas, strict=True)) | dict(saved)


def nearest_scheduler(saved: Mapping[str, Any]) -> str:
    """Return the class in `SAMPLER_OF` that stands for a config, whose betas it must have."""
    given = str(saved.get("_class_name"))
    name = given.removeprefix("Flax")
    # A flow scheduler that was made from another's config keeps its betas, and never reads them.
    is_flow = "flow" in name.lower() or saved.get("use_flow_sigmas")
    has_betas = saved.get("beta_schedule") or saved.get("trained_betas")
    if is_flow or not (has_betas or name in SAMPLER_OF):
        cause = "its config states no betas"
        if is_flow or "EDM" in name:
            cause = f"the model is trained with {'flow matching' if is_flow else 'EDM'}"
        raise ModelError(
            f"The scheduler {given} isn't supported: {cause}. Use a model with Stable Diffusion's "
            f"schedule. If this is one, give it the {SCHEDULER_FILE} of its base model."
        )
    return name if name in SAMPLER_OF else _NEAREST.get(name, _NEAREST_TO_OTHERS)


def unmet_settings(name: str, config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings that our sampler for the class `name` doesn't implement."""
    unmet = {k: v for k, v in config.items() if k in IMPLEMENTED and v not in IMPLEMENTED[k]}
    if name == "DEISMultistepScheduler":
        unmet = {k: v for k, v in unmet.items() if k not in DEIS_IGNORES}
    elif name != "UniPCMultistepScheduler":  # a last step to zero noise is of first order anyway
        unmet.pop("lower_order_final", None)
    return unmet


def sampling_of(
    name: str, config: Mapping[str, Any], saved: Mapping[str, Any], alphas: Array
) -> Sampling:
    """Translate `config`, the part of `saved` that counts, with its cumulative alphas."""
    if (prediction := config.get("prediction_type", "epsilon")) not in _PREDICTIONS:
        raise ModelError(
            f"The prediction type {prediction!r} isn't supported. "
            "Use an epsilon or v-prediction model."
        )
    if (spacing := saved.get("timestep_spacing")) not in (None, *SPACINGS):
        raise ModelError(
            f"The scheduler's timestep_spacing {spacing!r} is unknown. "
            f"Set it to one of {', '.join(SPACINGS)}."
        )
    sampler = SAMPLER_OF[name]
    if sampler == "dpmpp-2m" and str(config.get("algorithm_type")).startswith("sde"):
        sampler += "-sde"
    alphas = alphas.clip(min=2**-24)  # zero terminal SNR, as diffusers bounds it
    training = Training(
        prediction=_PREDICTIONS[prediction],
        spacing=spacing,
        steps_offset=int(config.get("steps_offset", 0)),
        ends_at_zero=saved.get("set_alpha_to_one"),
        lcm_steps=int(config.get("original_inference_steps", 50)),
        lcm_timestep_scale=float(config.get("timestep_scaling", 10)),
        # float32's shortest spelling
        sigmas=[float(str(sigma)) for sigma in ((1 - alphas) / alphas) ** 0.5],
    )
    curve = next((curve for curve in CURVES if config.get(f"use_{curve}_sigmas")), None)
    return Sampling(sampler, curve, training)


def describe_scheduler(name: str, settings: Mapping[str, Any]) -> str:
    return ", ".join([name, *(f"{key}={value}" for key, value in settings.items())])


def warn_of_inexact(given: str, unmet: Mapping[str, Any], sampler: str) -> None:
    own, _ = aliases.sampler_and_schedule(given)
    template = (
        f"The model's scheduler ({describe_scheduler(given, unmet)}) has no exact match among an "
        f"export's defaults. The default becomes {sampler}, so images will differ from those of "
        "the original."
    )
    if own in aliases.SAMPLERS and given not in SAMPLER_OF:
        template += f" To follow it, generate with {option('sampler', own)}."
    log.warning(Message(template, "sampler"))


def _cumulative_alphas(config: dict[str, Any]) -> Array:
    betas = config.get("trained_betas")
    if betas is None:
        power = {"linear": 1, "scaled_linear": 2}[config["beta_schedule"]]
        start, end = (config[name] ** (1 / power) for name in ("beta_start", "beta_end"))
        count = min(config.get("num_train_timesteps", 1000), _MOST_TIMESTEPS)
        betas = np.linspace(start, end, count, dtype=np.float32) ** power
    alphas: Array = np.cumprod(1 - np.asarray(betas, np.float32), dtype=np.float64)
    if config.get("rescale_betas_zero_snr"):  # Lin et al. 2023, algorithm 1
        roots = np.sqrt(alphas)
        alphas = ((roots - roots[-1]) * roots[0] / (roots[0] - roots[-1])) ** 2
    return alphas.astype(np.float32)
