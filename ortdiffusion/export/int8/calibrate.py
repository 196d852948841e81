"""Real steps on the user's weights, to find the layers that can be int8 and their ranges."""

import logging
import math
from collections.abc import Callable
from typing import Any

import diffusers
import numpy as np
import torch

from ortdiffusion.errors import ExportError
from ortdiffusion.export.int8.layers import Scheme
from ortdiffusion.export.int8.ranges import Watch
from ortdiffusion.export.int8.rounding import candidates
from ortdiffusion.export.int8.sensitivity import squared_errors
from ortdiffusion.export.networks.layers import Module
from ortdiffusion.export.networks.network import Network
from ortdiffusion.export.networks.streaming import streamed
from ortdiffusion.export.plan import Plan
from ortdiffusion.export.stock import stock_embeddings, stock_latents, vae_latents
from ortdiffusion.export.trials import PROMPTS, trial_request
from ortdiffusion.runtime.memory import release_memory

log = logging.getLogger(__name__)

ERROR_BUDGET = 0.033  # for a network's worst call, relative to its output
_STEPS = 4
_SPACINGS = ("linspace", "trailing")  # a run for each: together, seven timesteps from 999 to 0
# Sensitivity hardly depends on the size, so it is measured on this many latents a side.
_PROBE_SIDES = {"unet": 32, "vae_decoder": 16}
_PROBE_ROWS = 4
# Four steps draw softly and off scale. So one of the decoder's inputs is brought to the unit
# variance of finished latents, and this much noise stands in for their texture.
_DETAIL = 0.3


def calibrate(plan: Plan) -> dict[str, Scheme]:
    parts = plan.calibrated_parts
    if not parts:
        return {}
    log.info("Calibrating int8 on %d steps at the model's own size", _STEPS * len(_SPACINGS))
    with torch.no_grad():
        schemes, latents = _calibrate_unet(plan)
        if "vae_decoder" in parts:
            schemes["vae_decoder"] = _calibrate_decoder(plan, latents)
    release_memory()
    return schemes


class _Trial:
    """A network whose weights stream from the checkpoint, and what is seen as it runs."""

    def __init__(self, part: str, network: Network, kept: str | None = None) -> None:
        self.part, self._network = part, network
        self.module: Module = streamed(network.make_skeleton, network.read, kept)
        self._kinds = candidates(network.skeleton, network.foreign_prefixes)
        self.watch = Watch(self.module, self._kinds)

    def scheme(self, inputs: dict[str, torch.Tensor], maps: str) -> Scheme:
        """Spends the budget on the layers that give the most work for their error."""
        side = _PROBE_SIDES[self.part]
        inputs = inputs | {maps: inputs[maps][..., :side, :side].clone().requires_grad_()}

        def run() -> torch.Tensor:
            (output,) = self._network.run_stock(self.module, inputs).values()
            return output

        ranges, work = self.watch.ranges, self.watch.work
        errors = squared_errors(self.module, run, self._kinds, ranges)
        if not all(each.isfinite().all() for each in errors.values()):
            raise ExportError(
                f"The {self.part} gives NaN or infinite values in torch, so the checkpoint itself "
                "is broken. Get it again."
            )
        chosen, spent = {}, torch.zeros(1)
        for name in sorted(errors, key=lambda name: float(errors[name].max()) / work[name]):
            if (spent + errors[name]).max() <= ERROR_BUDGET**2:
                chosen[name], spent = self._kinds[name], spent + errors[name]
        share = round(sum(work[name] for name in chosen) / work.total(), 2)
        log.info(
            "%s: %.0f%% of the work is int8, with an error of up to about %.1f%%. "
            "%d layers measured as sensitive and stay in fp32.",
            *(self.part, 100 * share, 100 * math.sqrt(spent.max()), len(errors) - len(chosen)),
        )
        return Scheme(chosen, ranges, share)


def _calibrate_unet(plan: Plan) -> tuple[dict[str, Scheme], torch.Tensor]:
    """Its runs give the decoder its latents too."""
    contents = plan.contents
    assert contents.recipe and contents.scheduler
    base = trial_request(contents.recipe, plan.static, quick=False) | {"steps": _STEPS}
    requests = [base | {"prompt": PROMPTS[n], "seed": n + 1} for n in range(len(_SPACINGS))]
    embeddings = stock_embeddings(plan, requests)
    release_memory()
    trial = _Trial("unet", contents.networks["unet"], kept="conv_in")
    latents: list[torch.Tensor] = []
    calls = []
    with trial.watch.running():
        for request, embedded, spacing in zip(requests, embeddings, _SPACINGS, strict=True):
            scheduler = contents.scheduler.stock
            if contents.scheduler.sampler != "lcm":  # which knows only its own timesteps
                euler: Callable[..., Any] = diffusers.EulerDiscreteScheduler.from_config
                plain = {"use_karras_sigmas": False, "use_exponential_sigmas": False}
                scheduler = euler(scheduler.config, timestep_spacing=spacing, **plain)
            known = latents[-1] if latents else None
            drawn, made = stock_latents(plan, trial.module, request, embedded, scheduler, known)
            latents.append(drawn)
            calls += made
    if "unet" not in plan.calibrated_parts:
        return {}, torch.cat(latents)
    picked = [calls[n] for n in np.linspace(0, len(calls) - 1, _PROBE_ROWS).astype(int)]
    inputs = {
        name: torch.tensor(np.stack([call[name][-1] for call in picked])) for name in calls[0]
    }
    return {"unet": trial.scheme(inputs, "sample")}, torch.cat(latents)


def _calibrate_decoder(plan: Plan, latents: torch.Tensor) -> Scheme:
    noise = torch.randn(latents[-1].shape, generator=torch.Generator().manual_seed(0))
    latents[-1] = latents[-1] / latents[-1].std().clamp(min=1e-6) + noise * _DETAIL
    latents = vae_latents(plan, latents)
    trial = _Trial("vae_decoder", plan.contents.networks["vae_decoder"])
    with trial.watch.running():
        for row in latents:
            trial.module.decode(row[None])
    return trial.scheme({"latent_sample": latents}, "latent_sample")
