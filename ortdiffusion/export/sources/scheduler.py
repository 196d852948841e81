"""A model's scheduler config, as a sampler and a training schedule."""

import inspect
import math
from dataclasses import dataclass, replace
from typing import Any

import diffusers

from ortdiffusion.errors import ModelError, first_line
from ortdiffusion.manifest import DynamicShift, Training
from ortdiffusion.runtime.sampling.diffusers_configs import (
    DEIS_IGNORES,
    FEW_STEP_SAMPLERS,
    IMPLEMENTED,
    SCHEDULER_FILE,
    Sampling,
    describe_scheduler,
    nearest_scheduler,
    sampling_of,
    unmet_settings,
    warn_of_inexact,
    with_betas,
    without_defaulted,
)
from ortdiffusion.runtime.sampling.schedules import CURVES, FLOW_TIMESTEPS

PREDICTION_TYPES = {"epsilon": "epsilon", "v": "v_prediction"}
_MAX_SHIFT = 100  # far past that, the first timesteps can't be told apart in float32
_FLOW = "FlowMatchEulerDiscreteScheduler"
_IMPLEMENTED_FOR_FLOW: dict[str, Any] = {
    "invert_sigmas": False,
    "num_train_timesteps": FLOW_TIMESTEPS,
    "stochastic_sampling": False,
    "use_beta_sigmas": False,
    "use_exponential_sigmas": False,
    "use_karras_sigmas": False,
}


class TCDScheduler(diffusers.TCDScheduler):  # type: ignore[misc]
    """TCD with its authors' gamma of 0.3, which a pipeline would replace by its `eta` of 0."""

    def step(self, output: Any, timestep: Any, x: Any, generator: Any = None, **more: Any) -> Any:
        return super().step(output, timestep, x, generator=generator, **more)


@dataclass(frozen=True)
class SchedulerChoice:
    sampler: str
    curve: str | None
    training: Training
    reference: Any  # diffusers' scheduler for the same choice
    replaced: str | None  # the model's own scheduler, where `reference` isn't that

    @property
    def is_few_step(self) -> bool:
        return self.sampler in FEW_STEP_SAMPLERS


def read_scheduler(
    saved: dict[str, Any], is_flow: bool = False, token_side: int = 2
) -> SchedulerChoice:
    """Return the sampler and the schedule of a saved config, and diffusers' scheduler for them.

    `token_side` is the side, in latents, of what a dynamic shift counts as one token.
    """
    given = str(saved.get("_class_name"))
    if is_flow and given != _FLOW:
        raise ModelError(
            f"The scheduler {given} isn't supported for a flow-matching model. Give it the "
            f"{SCHEDULER_FILE} of its base model, which names {_FLOW}."
        )
    try:
        saved = without_defaulted(saved)
        name = _FLOW if is_flow else nearest_scheduler(saved)
        reference, unmet = _reference_scheduler(name, saved if is_flow else with_betas(saved))
        if is_flow:
            sampling = Sampling("euler", None, _flow_training(reference.config, token_side))
        else:
            sampling = sampling_of(name, reference.config, saved, reference.alphas_cumprod.numpy())
    except ModelError:
        raise
    except (ValueError, TypeError, RuntimeError, ZeroDivisionError) as error:
        raise ModelError(
            f"Can't use {SCHEDULER_FILE}: {first_line(error)}. Correct or restore that file."
        ) from error
    replaced = None
    if name != given or unmet:
        warn_of_inexact(given, unmet, sampling.sampler)
        replaced = describe_scheduler(given, unmet)
    return SchedulerChoice(**sampling._asdict(), reference=reference, replaced=replaced)


def defaults_of(class_name: str) -> dict[str, Any]:
    parameters = inspect.signature(getattr(diffusers, class_name).__init__).parameters
    return {key: p.default for key, p in parameters.items() if p.default is not p.empty}


def _flow_training(config: Any, token_side: int) -> Training:
    if not 0 <= (last := config.shift_terminal or 0) < 1:
        raise ValueError("its shift_terminal must be from 0 to below 1")
    training = Training("flow", "trailing", last_time=float(last) or None)
    if config.use_dynamic_shifting:
        tokens = config.max_image_seq_len - config.base_image_seq_len
        slope = (config.max_shift - config.base_shift) / tokens
        intercept = config.base_shift - slope * config.base_image_seq_len
        if not math.isfinite(intercept):
            raise ValueError("its base_shift and max_shift must be numbers")
        is_exponential = config.time_shift_type == "exponential"
        dynamic = DynamicShift(intercept, slope, token_side, is_exponential)
        return replace(training, dynamic_shift=dynamic)
    if not 0 < (shift := config.shift) <= _MAX_SHIFT:
        raise ModelError(f"The scheduler's shift is {shift}. Set it above 0, up to {_MAX_SHIFT}.")
    return replace(training, flow_shift=float(shift))


def _reference_scheduler(name: str, saved: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Return diffusers' scheduler with the settings that we implement, and those it lost."""
    library_class = TCDScheduler if name == TCDScheduler.__name__ else getattr(diffusers, name)
    # Settled before the class sees them: it raises on another class's values.
    config = {key: saved.get(key, default) for key, default in defaults_of(name).items()}
    if any(config.get(f"use_{curve}_sigmas") for curve in CURVES):
        # These curves read their ends from the config, even in a class that doesn't take them.
        config |= {key: saved.get(key) for key in ("sigma_min", "sigma_max")}
    if name == _FLOW:
        changes = {k: v for k, v in _IMPLEMENTED_FOR_FLOW.items() if config[k] != v}
    else:
        changes = {key: IMPLEMENTED[key][0] for key in unmet_settings(name, config)}
    if "algorithm_type" in changes and config["algorithm_type"] == "sde-dpmsolver":
        changes["algorithm_type"] = "sde-dpmsolver++"
    if name == "DEISMultistepScheduler":  # it raises on some of the others', and ignores the rest
        saved = saved | {key: defaults_of(name)[key] for key in DEIS_IGNORES}
    return library_class.from_config(saved | changes), {key: config[key] for key in changes}
