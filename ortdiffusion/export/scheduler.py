"""A model's scheduler config, as a sampler and a training schedule."""

from dataclasses import dataclass
from typing import Any

import diffusers

from ortdiffusion.errors import ModelError, first_line
from ortdiffusion.manifest import Training
from ortdiffusion.runtime.scheduler_configs import (
    IMPLEMENTED,
    NEAREST,
    SAMPLER_OF,
    sampling_of,
    warn_of_inexact,
)
from ortdiffusion.runtime.schedules import FLOW_TIMESTEPS

PREDICTION_TYPES = {"epsilon": "epsilon", "v": "v_prediction"}
_MOST_SHIFT = 100  # far past that, the first timesteps can't be told apart in float32
_FLOW = "FlowMatchEulerDiscreteScheduler"
_SAMPLERS = {_FLOW: "euler", **SAMPLER_OF}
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
    alphas = stock.alphas_cumprod.numpy()
    return SchedulerChoice(*sampling_of(type(stock).__name__, config, stated, alphas), stock)


def _stock_scheduler(stated: dict[str, Any], is_flow: bool) -> Any:
    given = str(stated.get("_class_name"))
    name = NEAREST.get(given, given)
    if name not in _SAMPLERS or is_flow != (name == _FLOW):
        remedy = f"Use {_FLOW}" if is_flow else "Use a model with Stable Diffusion's schedule"
        raise ModelError(f"The scheduler {given} isn't supported. {remedy}.")
    library_class = getattr(diffusers, name)
    try:
        config = library_class.from_config(stated).config
        known = library_class._get_init_keys(library_class)
        changes = {
            key: allowed[0]
            for key, allowed in (_IMPLEMENTED_FOR_FLOW if is_flow else IMPLEMENTED).items()
            if key in known and config[key] not in allowed
        }
        stock = library_class.from_config({**stated, **changes})
    except (ValueError, TypeError, NotImplementedError) as error:
        raise ModelError(
            f"Can't use scheduler_config.json: {first_line(error)}. Restore that file."
        ) from error
    if name != given or changes:
        warn_of_inexact(given, {key: config[key] for key in changes}, _SAMPLERS[name])
    return stock
