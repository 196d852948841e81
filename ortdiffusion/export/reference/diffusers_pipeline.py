"""Stock diffusers' pipeline, run a network at a time so that only one is in memory."""

import copy
from collections.abc import Callable
from typing import Any

import torch

from ortdiffusion.export.layers.matmul import Module
from ortdiffusion.export.networks.vae import Vae
from ortdiffusion.export.plan import Plan
from ortdiffusion.manifest import Recipe
from ortdiffusion.runtime.arrays import Tensors


def reference_embeddings(
    plan: Plan,
    requests: list[dict[str, Any]],
    on_load: Callable[[str, Module], None] = lambda part, module: None,
) -> list[dict[str, Any]]:
    """For each request, the pipeline's keywords that stand for its prompt."""
    family, modules = plan.contents.family, {}
    assert family is not None
    for part, encoder in family.text_encoders.items():
        modules[part] = encoder.load_reference()
        on_load(part, modules[part])
        tokenizer = copy.copy(encoder.tokenizer)
        tokenizer.model_max_length = plan.static.sequence_length if plan.static else encoder.length
        modules[part.replace("text_encoder", "tokenizer")] = tokenizer
    pipeline = _pipeline(plan, None, modules)
    rows = (family.encode_prompt(pipeline, r["prompt"], r["guidance"]) for r in requests)
    return [dict(zip(family.embedding_names, row, strict=True)) for row in rows]


def reference_latents(
    plan: Plan,
    denoiser: Module,
    request: dict[str, Any],
    embeddings: dict[str, Any],
    scheduler: Any = None,
    known: torch.Tensor | None = None,
) -> tuple[torch.Tensor, list[Tensors]]:
    """The final latents, and the denoiser's calls as inputs for its graph.

    An inpainting model repaints a blank picture, or the right half of the `known` latents.
    """
    family, recipe = plan.contents.family, plan.contents.recipe
    assert family is not None and recipe is not None
    hints = _hints(plan, request, known) if recipe.is_inpainting else None
    calls: list[Tensors] = []

    def note(module: Module, positional: tuple[Any, ...], named: dict[str, Any]) -> Any:
        if hints is not None:
            sample, *rest = positional
            positional = (torch.cat([sample, hints.expand(len(sample), -1, -1, -1)], 1), *rest)
        calls.append(family.denoiser.inputs_of(positional, named))
        return positional, named

    pipeline = _pipeline(plan, scheduler, {family.denoiser.part: denoiser})
    call = {
        **embeddings,
        "width": request["width"],
        "height": request["height"],
        "num_inference_steps": request["steps"],
        "guidance_scale": request["guidance"],
        "generator": torch.Generator().manual_seed(request["seed"]),
        "output_type": "latent",
    }
    if hints is not None:
        call["latents"] = torch.randn(hints[:, 1:].shape, generator=call["generator"])
    with denoiser.register_forward_pre_hook(note, with_kwargs=True):
        return family.denoise(pipeline, call), calls


def decoder_input(plan: Plan, latents: torch.Tensor) -> torch.Tensor:
    """The denoiser's latents, as the decoder takes them."""
    decoder, recipe = plan.contents.networks["vae_decoder"], plan.contents.recipe
    assert isinstance(decoder, Vae) and recipe is not None
    if decoder.is_tiny:
        return latents
    scale, shift = _scale_and_shift(recipe)
    return latents / scale + shift


def _hints(plan: Plan, request: dict[str, Any], known: torch.Tensor | None) -> torch.Tensor:
    encoder, recipe = plan.contents.networks["vae_encoder"], plan.contents.recipe
    assert isinstance(encoder, Vae) and recipe is not None
    blank = {"sample": torch.zeros(1, 3, request["height"], request["width"])}
    (parameters,) = encoder.run_reference(encoder.load_reference(), blank).values()
    latents = parameters[:, : encoder.channels]
    if not encoder.is_tiny:
        scale, shift = _scale_and_shift(recipe)
        latents = (latents - shift) * scale
    mask = torch.ones_like(latents[:, :1])
    if known is not None:
        mask[..., : mask.shape[-1] // 2] = 0
        latents = torch.where(mask > 0, latents, known / known.std())
    return torch.cat([mask, latents], 1)


def _scale_and_shift(recipe: Recipe) -> list[torch.Tensor]:
    return [
        torch.tensor(each)[:, None, None] for each in (recipe.latents.scale, recipe.latents.shift)
    ]


def _pipeline(plan: Plan, scheduler: Any, modules: dict[str, Module]) -> Any:
    contents = plan.contents
    assert contents.family is not None and contents.scheduler is not None
    scheduler = copy.deepcopy(contents.scheduler.stock if scheduler is None else scheduler)
    pipeline = contents.family.make_pipeline(scheduler=scheduler, **modules)
    pipeline.vae_scale_factor = contents.downscale
    pipeline.set_progress_bar_config(disable=True)
    return pipeline
