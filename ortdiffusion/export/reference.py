"""What stock diffusers computes, with one network in memory at a time."""

import copy
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from PIL import Image

from ortdiffusion.export.families.family import Family
from ortdiffusion.export.networks.layers import Module
from ortdiffusion.export.networks.vae import Vae
from ortdiffusion.export.plan import Plan
from ortdiffusion.export.trials import trial_inputs
from ortdiffusion.manifest import GRAPH_FILE, GUIDED_GRAPH_FILE, Recipe
from ortdiffusion.runtime.arrays import Array, Tensors
from ortdiffusion.runtime.memory import release_memory

_CASE_GUIDANCE = 2.0


@dataclass(frozen=True)
class Case:
    part: str
    file: str
    inputs: Tensors
    expected: Tensors


@dataclass
class Reference:
    cases: list[Case] = field(default_factory=list)
    latents: Array | None = None
    image: Image.Image | None = None


def run_reference(plan: Plan, request: dict[str, Any] | None) -> Reference:
    """Cases for each exported graph, and for a request diffusers' picture too."""
    reference, contents = Reference(), plan.contents
    with torch.no_grad():
        if request is None or contents.family is None or contents.recipe is None:
            (part,) = plan.parts
            reference.cases += _cases(plan, part, contents.networks[part].load_stock(), {})
        else:
            embeddings = _encode(plan, contents.family, request, reference)
            release_memory()
            latents = _denoise(plan, contents.family, request, embeddings, reference)
            release_memory()
            _decode(plan, contents.recipe, latents, reference)
    release_memory()
    return reference


def _pipeline(plan: Plan, family: Family, **modules: Module) -> Any:
    assert plan.contents.scheduler is not None
    pipeline = family.stock_pipeline(
        scheduler=copy.deepcopy(plan.contents.scheduler.stock), **modules
    )
    pipeline.vae_scale_factor = plan.contents.downscale
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def _encode(
    plan: Plan, family: Family, request: dict[str, Any], reference: Reference
) -> dict[str, Any]:
    modules = {}
    for part, encoder in family.text_encoders.items():
        modules[part] = encoder.load_stock()
        reference.cases += _cases(plan, part, modules[part], {})
        tokenizer = copy.copy(encoder.tokenizer)
        tokenizer.model_max_length = plan.static.sequence_length if plan.static else encoder.length
        modules[part.replace("text_encoder", "tokenizer")] = tokenizer
    pipeline = _pipeline(plan, family, **modules)
    embeddings = family.stock_embeddings(pipeline, request["prompt"], request["guidance"])
    return dict(zip(family.embedding_names, embeddings, strict=True))


def _denoise(
    plan: Plan,
    family: Family,
    request: dict[str, Any],
    embeddings: dict[str, Any],
    reference: Reference,
) -> torch.Tensor:
    denoiser, stock = family.denoiser, family.denoiser.load_stock()
    calls: list[Tensors] = []

    def note(module: Module, positional: tuple[Any, ...], named: dict[str, Any]) -> None:
        calls.append(denoiser.inputs_of(positional, named))

    pipeline = _pipeline(plan, family, **{denoiser.part: stock})
    call = {
        **embeddings,
        "width": request["width"],
        "height": request["height"],
        "num_inference_steps": request["steps"],
        "guidance_scale": request["guidance"],
        "generator": torch.Generator().manual_seed(request["seed"]),
        "output_type": "latent",
    }
    with stock.register_forward_pre_hook(note, with_kwargs=True):
        latents = pipeline(**family.stock_arguments(pipeline, call)).images
    # Rows from the start, middle and end of the run, the prompt's and the negative's in turn.
    picked = [(calls[0], -1), (calls[len(calls) // 2], 0), (calls[-1], -1)]
    real = {name: np.stack([inputs[name][row] for inputs, row in picked]) for name in calls[0]}
    reference.cases += _cases(plan, denoiser.part, stock, real)
    reference.latents = latents.numpy()
    return latents


def _decode(plan: Plan, recipe: Recipe, latents: torch.Tensor, reference: Reference) -> None:
    from diffusers.image_processor import VaeImageProcessor

    decoder = plan.contents.networks["vae_decoder"]
    assert isinstance(decoder, Vae)
    vae = decoder.load_stock()
    if not decoder.is_tiny:
        space = recipe.latents
        scale, shift = (
            torch.tensor(values)[:, None, None] for values in (space.scale, space.shift)
        )
        latents = latents / scale + shift
    pixels = vae.decode(latents).sample
    reference.image = VaeImageProcessor().postprocess(pixels.nan_to_num())[0]
    reference.cases += _cases(plan, "vae_decoder", vae, {"latent_sample": latents.numpy()})
    reference.cases += _cases(plan, "vae_encoder", vae, {"sample": pixels.clamp(-1, 1).numpy()})


def _cases(plan: Plan, part: str, module: Module, real: Tensors) -> list[Case]:
    def stock(inputs: Tensors) -> Tensors:
        tensors = {name: torch.from_numpy(values) for name, values in inputs.items()}
        outputs = plan.contents.networks[part].run_stock(module, tensors)
        return {name: values.numpy() for name, values in outputs.items()}

    inputs = trial_inputs(plan, part, real)
    cases = [Case(part, GRAPH_FILE, inputs, stock(inputs))]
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
