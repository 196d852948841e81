"""A model's scheduler config, as a sampler and a training schedule."""

import logging
from dataclasses import dataclass
from typing import Any

import diffusers

from ortdiffusion.errors import ModelError, first_line
from ortdiffusion.manifest import Training
from ortdiffusion.runtime.schedules import CURVES, FLOW_TIMESTEPS, SPACINGS

log = logging.getLogger(__name__)

SCHEDULER_FILE = "scheduler/scheduler_config.json"
_MOST_SHIFT = 100  # far past that, the first timesteps can't be told apart in float32
_FLOW = "FlowMatchEulerDiscreteScheduler"
_SAMPLERS = {
    _FLOW: "euler",
    "PNDMScheduler": "pndm",
    "DDIMScheduler": "ddim",
    "EulerDiscreteScheduler": "euler",
    "EulerAncestralDiscreteScheduler": "euler-a",
    "HeunDiscreteScheduler": "heun",
    "LMSDiscreteScheduler": "lms",
    "DPMSolverMultistepScheduler": "dpmpp-2m",
    "UniPCMultistepScheduler": "unipc",
    "LCMScheduler": "lcm",
}
_NEAREST = {
    "DDPMScheduler": "EulerAncestralDiscreteScheduler",
    "KDPM2AncestralDiscreteScheduler": "EulerAncestralDiscreteScheduler",
    "KDPM2DiscreteScheduler": "HeunDiscreteScheduler",
    "DEISMultistepScheduler": "DPMSolverMultistepScheduler",
    "DPMSolverSinglestepScheduler": "DPMSolverMultistepScheduler",
    "DPMSolverSDEScheduler": "DPMSolverMultistepScheduler",
    "SASolverScheduler": "DPMSolverMultistepScheduler",
    "TCDScheduler": "LCMScheduler",
}
# The settings that our samplers implement. The first value replaces any other.
_IMPLEMENTED: dict[str, tuple[Any, ...]] = {
    "algorithm_type": ("dpmsolver++", "sde-dpmsolver++"),
    "clip_sample": (False,),
    "disable_corrector": ([],),
    "final_sigmas_type": ("zero",),
    "interpolation_type": ("linear",),
    "lambda_min_clipped": (-float("inf"),),
    "predict_x0": (True,),
    "sigma_max": (None,),
    "sigma_min": (None,),
    "skip_prk_steps": (True,),
    "solver_order": (2,),
    "solver_type": ("midpoint", "bh2"),  # UniPC reads the first as the second
    "thresholding": (False,),
    "timestep_type": ("discrete",),
    "use_beta_sigmas": (False,),
    "use_lu_lambdas": (False,),
}
_IMPLEMENTED_FOR_FLOW: dict[str, tuple[Any, ...]] = {
    "invert_sigmas": (False,),
    "num_train_timesteps": (FLOW_TIMESTEPS,),
    "shift_terminal": (None,),
    "stochastic_sampling": (False,),
    "use_beta_sigmas": (False,),
    "use_dynamic_shifting": (False,),
    "use_exponential_sigmas": (False,),
    "use_karras_sigmas": (False,),
}
_PREDICTIONS: dict[str, Any] = {"epsilon": "epsilon", "v_prediction": "v"}


@dataclass(frozen=True)
class SchedulerChoice:
    sampler: str
    curve: str | None
    training: Training
    stock: Any  # diffusers' scheduler for the same choice


def read_scheduler(stated: dict[str, Any], is_flow: bool = False) -> SchedulerChoice:
    stock = _stock_scheduler(stated, is_flow)
    config = stock.config
    if is_flow:
        if not 0 < config.shift <= _MOST_SHIFT:
            raise ModelError(
                f"The scheduler's shift is {config.shift}. Set it above 0, up to {_MOST_SHIFT}."
            )
        training = Training("flow", "trailing", flow_shift=float(config.shift))
        return SchedulerChoice(_SAMPLERS[_FLOW], None, training, stock)
    if config.prediction_type not in _PREDICTIONS:
        raise ModelError(
            f"The prediction type {config.prediction_type!r} isn't supported. "
            "Use an epsilon or v-prediction model."
        )
    if config.timestep_spacing not in SPACINGS:
        raise ModelError(
            f"The scheduler's timestep_spacing {config.timestep_spacing!r} is unknown. "
            f"Set it to one of {', '.join(SPACINGS)}."
        )
    sampler = _SAMPLERS[type(stock).__name__]
    if sampler == "dpmpp-2m" and config.algorithm_type.startswith("sde"):
        sampler += "-sde"
    curves = [curve for curve in CURVES if config.get(f"use_{curve}_sigmas")]
    alphas = stock.alphas_cumprod.clamp(min=2**-24)  # zero terminal SNR, as diffusers bounds it
    sigmas = ((1 - alphas) / alphas) ** 0.5
    training = Training(
        prediction=_PREDICTIONS[config.prediction_type],
        spacing=stated.get("timestep_spacing"),
        steps_offset=config.steps_offset,
        ends_at_zero=stated.get("set_alpha_to_one"),
        lcm_steps=config.get("original_inference_steps", 50),
        lcm_timestep_scale=float(config.get("timestep_scaling", 10)),
        sigmas=[float(str(sigma)) for sigma in sigmas.numpy()],  # float32's shortest spelling
    )
    return SchedulerChoice(sampler, next(iter(curves), None), training, stock)


def _stock_scheduler(stated: dict[str, Any], is_flow: bool) -> Any:
    given = str(stated.get("_class_name"))
    name = _NEAREST.get(given, given)
    if name not in _SAMPLERS or is_flow != (name == _FLOW):
        remedy = f"Use {_FLOW}" if is_flow else "Use a model with Stable Diffusion's schedule"
        raise ModelError(f"The scheduler {given} isn't supported. {remedy}.")
    library_class = getattr(diffusers, name)
    try:
        config = library_class.from_config(stated).config
        known = library_class._get_init_keys(library_class)
        changes = {
            key: allowed[0]
            for key, allowed in (_IMPLEMENTED_FOR_FLOW if is_flow else _IMPLEMENTED).items()
            if key in known and config[key] not in allowed
        }
        stock = library_class.from_config({**stated, **changes})
    except (ValueError, TypeError, NotImplementedError) as error:
        raise ModelError(
            f"Can't use scheduler_config.json: {first_line(error)}. Restore that file."
        ) from error
    if name != given or changes:
        log.warning(
            "The model's scheduler (%s) has no exact match. Its default becomes %s, so pictures "
            "will differ from those of the original.",
            ", ".join([given, *(f"{key}={config[key]}" for key in changes)]),
            _SAMPLERS[name],
        )
    return stock
