"""Sketching the real inputs of the layers that become int4, in a few small runs in torch."""

import logging
from contextlib import ExitStack
from dataclasses import replace

import torch

from ortdiffusion.export.layers import Module
from ortdiffusion.export.measure.int8 import calibration_scheduler
from ortdiffusion.export.networks.loading import load_streaming
from ortdiffusion.export.plan import Plan, layers_in_blocks
from ortdiffusion.export.precision.sketches import Sketch, sketching
from ortdiffusion.export.reference import ProgressLog, in_torch
from ortdiffusion.export.reference.examples import example_request, measured_steps
from ortdiffusion.runtime.engine.machine import release_memory

log = logging.getLogger(__name__)

_DENOISER_RUNS = 2  # with the first prompts
# Long and unlike each other, since a text encoder sees no other tokens.
CALIBRATION_PROMPTS = (
    "A watercolour of a lighthouse on a cliff at dusk, with gulls and a stormy sea. In front, two "
    "children fly a red kite in a field of wheat, and an elderly fisherman mends his net. Soft "
    "light, loose brushwork, as in a picture book.",
    'Street photograph, 35mm, bokeh: a cyclist passes a noodle shop whose sign says "OPEN LATE", '
    "beside a poster of a spaceship landing in a desert canyon, isometric 3D render, pastel "
    "colours, highly detailed. 一只猫坐在窗边，桌上有茶和鲜花。",  # noqa: RUF001
    "portrait of a smiling girl, freckles, soft window light, detailed skin, 85mm, best quality",
    "Macro shot of a dew drop on a spider's web, black and white",
    "Turn the kitchen in this picture into a tiny wooden toy, and keep everything else the same.",
    "fantasy castle above the clouds, dragon, concept art, dramatic lighting, wide angle, 4k",
    "Make a flat vector logo for a bakery: a golden loaf, three stars and bold round letters.",
)


def sketched_parts(plan: Plan) -> list[str]:
    """Return the int4 parts that can be run. One without its model is rounded unmeasured."""
    return plan.parts_needing("inputs") if plan.contents.family and plan.contents.recipe else []


def with_sketches(plan: Plan) -> Plan:
    """Return the plan with a sketch of each int4 layer's inputs."""
    sketches, recipe = {n: dict[str, Sketch]() for n in sketched_parts(plan)}, plan.contents.recipe
    if not (sketches and recipe):
        return plan
    log.info("Calibrating int4 on real inputs")
    steps = measured_steps(recipe)
    usual = example_request(recipe, None, quick=True) | {"steps": steps}
    if not recipe.conditioning.has_guidance_built_in:
        usual["guidance"] = 0  # which halves the work
    requests = [usual | {"prompt": p, "seed": n} for n, p in enumerate(CALIBRATION_PROMPTS, 1)]
    if all(plan.parts[name].network.role != "prompt" for name in sketches):
        requests = requests[:_DENOISER_RUNS]
    with torch.no_grad(), ExitStack() as hooks:

        def watch(name: str, module: Module, calls: int = len(requests)) -> None:
            if name in sketches:
                layers = layers_in_blocks(plan, plan.parts[name])
                hooks.enter_context(sketching(module, layers, sketches[name]))
            hooks.enter_context(ProgressLog(f"Running the {name}").following(module, 1, calls))

        embeddings = in_torch.reference_embeddings(plan, requests, watch)
        if (denoiser := plan.contents.denoiser) and denoiser.part in sketches:
            module = load_streaming(denoiser)
            watch(denoiser.part, module, _DENOISER_RUNS * steps)
            for number, request in enumerate(requests[:_DENOISER_RUNS]):
                scheduler = calibration_scheduler(plan, is_late=number > 0)
                in_torch.reference_latents(plan, module, request, embeddings[number], scheduler)
    release_memory()
    parts = {name: replace(plan.parts[name], sketches=own) for name, own in sketches.items()}
    return replace(plan, parts=plan.parts | parts)
