"""A scheduler's config, read without diffusers."""

from typing import Any

import numpy as np

from ortdiffusion.runtime.arrays import Array
from ortdiffusion.runtime.sampling.scheduler_configs import (
    Sampling,
    nearest_scheduler,
    sampling_of,
    unmet_settings,
    warn_of_inexact,
)

_MOST_TIMESTEPS = 100_000


def read_sampling(stated: dict[str, Any]) -> Sampling:
    given, name = stated["_class_name"], nearest_scheduler(stated)
    sampling = sampling_of(name, stated, stated, _cumulative_alphas(stated))
    # Configs keep `clip_sample` from other schedulers, and Stable Diffusion turns it off.
    unmet = unmet_settings(name, {**stated, "clip_sample": False})
    if name != given or unmet:
        warn_of_inexact(given, unmet, sampling.sampler)
    return sampling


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
