"""What validation compares an export with."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from PIL import Image

from ortdiffusion.export.graph.builder import UINT8
from ortdiffusion.export.layers.matmul import Module
from ortdiffusion.export.plan import Plan
from ortdiffusion.export.reference.diffusers_pipeline import (
    decoder_input,
    reference_embeddings,
    reference_latents,
)
from ortdiffusion.export.reference.examples import example_inputs
from ortdiffusion.export.reference.weight_noise import weight_noise
from ortdiffusion.manifest import GRAPH_FILE, GUIDED_GRAPH_FILE
from ortdiffusion.runtime.arrays import Array, Tensors
from ortdiffusion.runtime.providers.resources import release_memory

_CASE_GUIDANCE = 2.0


@dataclass(frozen=True)
class Case:
    part: str
    file: str | None  # None for the stages, one after another
    inputs: Tensors
    expected: Tensors
    # For int4: torch's outputs when its weights are off by as much as that rounding moves them.
    noisy: Tensors | None = None


@dataclass
class Reference:
    cases: list[Case] = field(default_factory=list)
    latents: Array | None = None
    image: Image.Image | None = None


def run_reference(plan: Plan, request: dict[str, Any] | None) -> Reference:
    """Cases for each exported graph, and for a request diffusers' picture too."""
    reference, contents = Reference(), plan.contents

    def add_cases(part: str, module: Module) -> None:
        reference.cases += _cases(plan, part, module, {})

    with torch.no_grad():
        if request is None or contents.recipe is None:
            (part,) = plan.parts
            add_cases(part, contents.networks[part].load_reference())
        else:
            (embeddings,) = reference_embeddings(plan, [request], add_cases)
            release_memory()
            latents = _denoise(plan, request, embeddings, reference)
            release_memory()
            _decode(plan, decoder_input(plan, latents), reference)
    release_memory()
    return reference


def _denoise(
    plan: Plan, request: dict[str, Any], embeddings: dict[str, Any], reference: Reference
) -> torch.Tensor:
    denoiser = plan.contents.denoiser
    assert denoiser is not None
    stock = denoiser.load_reference()
    latents, calls = reference_latents(plan, stock, request, embeddings)
    # Rows from the start, middle and end of the run, the prompt's and the negative's in turn.
    picked = [(calls[0], -1), (calls[len(calls) // 2], 0), (calls[-1], -1)]
    real = {name: np.stack([inputs[name][row] for inputs, row in picked]) for name in calls[0]}
    reference.cases += _cases(plan, denoiser.part, stock, real)
    reference.latents = latents.numpy()
    return latents


def _decode(plan: Plan, latents: torch.Tensor, reference: Reference) -> None:
    from diffusers.image_processor import VaeImageProcessor

    vae = plan.contents.networks["vae_decoder"].load_reference()
    pixels = vae.decode(latents).sample
    reference.image = VaeImageProcessor().postprocess(pixels.nan_to_num())[0]
    reference.cases += _cases(plan, "vae_decoder", vae, {"latent_sample": latents.numpy()})
    reference.cases += _cases(plan, "vae_encoder", vae, {"sample": pixels.clamp(-1, 1).numpy()})


def _cases(plan: Plan, part: str, module: Module, real: Tensors) -> list[Case]:
    def stock(inputs: Tensors) -> Tensors:
        tensors = {name: torch.from_numpy(values) for name, values in inputs.items()}
        outputs = plan.contents.networks[part].run_reference(module, tensors)
        return {name: values.numpy() for name, values in outputs.items()}

    inputs = example_inputs(plan, part, real)
    noisy = None
    if plan.precision_of(part) == "int4":
        with weight_noise(module, _quantised_layers(plan, part)):
            noisy = stock(inputs)
    cases = [Case(part, GRAPH_FILE, inputs, stock(inputs), noisy)]
    if plan.has_stages(part):
        cases.append(Case(part, None, inputs, cases[0].expected))
    if plan.cfg_of(part) != "host":
        others = {
            name: np.roll(values, 1, axis=-1)
            for name, values in inputs.items()
            if name not in ("sample", "timestep")
        }
        positive, negative = cases[0].expected["out_sample"], stock(inputs | others)["out_sample"]
        guided = inputs | {f"negative_{name}": values for name, values in others.items()}
        guided["cfg_scale"] = np.array(_CASE_GUIDANCE, np.float32)
        expected = {"out_sample": negative + _CASE_GUIDANCE * (positive - negative)}
        file = GUIDED_GRAPH_FILE if plan.cfg_of(part) == "split" else GRAPH_FILE
        cases.append(Case(part, file, guided, expected))
    return cases


def _quantised_layers(plan: Plan, part: str) -> list[str]:
    weights = plan.graph(part).weights
    quantised = (name for name, weight in weights.items() if weight.dtype == UINT8)
    return [name.removesuffix(".weight") for name in quantised]
