"""diffusers' own pipeline, run a network at a time so that only one is in memory."""

import copy
import ctypes
import platform
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import diffusers
import torch
import transformers

from ortdiffusion.arrays import Tensors
from ortdiffusion.export.layers.matmul import Module
from ortdiffusion.export.networks.loading import load_reference
from ortdiffusion.export.networks.text_encoder import tokenizer_name
from ortdiffusion.export.plan import Plan
from ortdiffusion.manifest import VAE_ENCODER, LatentSpace
from ortdiffusion.runtime.engine.machine import release_memory

# glibc's parameters, with their defaults.
_MMAP_MAX, _TRIM_THRESHOLD = (-4, 65536), (-1, 128 * 1024)
_LEAST_TOKENS = 256  # with fewer, reordering the weights takes longer than it saves


@contextmanager
def reusing_memory() -> Iterator[None]:
    """Have glibc keep freed tensors' pages. Faulting in new ones takes a third of torch's time."""
    is_glibc = platform.libc_ver()[0] == "glibc"
    mallopt = ctypes.CDLL(None).mallopt if is_glibc else lambda *setting: None
    mallopt(_MMAP_MAX[0], 0)
    mallopt(_TRIM_THRESHOLD[0], -1)
    try:
        yield
    finally:
        mallopt(*_MMAP_MAX)
        mallopt(*_TRIM_THRESHOLD)
        release_memory()


def linear_layers_as_convolutions(root: Module) -> None:
    """On AMD's CPUs, the library behind torch's convolutions is twice as fast as its matmuls'."""
    if torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        for module in root.modules():
            if isinstance(module, torch.nn.Linear):
                module.forward = partial(_linear, module)


def _linear(module: Module, x: torch.Tensor) -> torch.Tensor:
    if x[..., 0].numel() < _LEAST_TOKENS:
        return torch.nn.functional.linear(x, module.weight, module.bias)
    column = x.reshape(1, -1, 1, x.shape[-1]).movedim(-1, 1)
    y = torch.nn.functional.conv2d(column, module.weight[..., None, None], module.bias)
    return y.movedim(1, -1).reshape(*x.shape[:-1], -1)


def reference_embeddings(
    plan: Plan,
    requests: list[dict[str, Any]],
    on_load: Callable[[str, Module], None] = lambda part, module: None,
) -> list[dict[str, Any]]:
    """Return, for each request, the pipeline's keywords that stand for its prompt."""
    family, modules = plan.contents.family, {}
    assert family is not None
    static_length = plan.static.sequence_length if plan.static else None
    for part, encoder in family.text_encoders.items():
        modules[part] = load_reference(encoder)
        on_load(part, modules[part])
        tokenizer = modules[tokenizer_name(part)] = copy.copy(encoder.tokenizer)
        tokenizer.model_max_length = encoder.tokenization("", static_length).length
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
    """Return the final latents, and the denoiser's calls as inputs for its graph.

    An inpainting model repaints a blank picture, or the right half of the `known` latents.
    """
    family, recipe = plan.contents.family, plan.contents.recipe
    assert family is not None and recipe is not None
    extra = _inpainting_channels(plan, request, known) if recipe.is_inpainting else None
    calls: list[Tensors] = []

    def record_call(module: Module, positional: tuple[Any, ...], named: dict[str, Any]) -> Any:
        if extra is not None:
            sample, *rest = positional
            positional = (torch.cat([sample, extra.expand(len(sample), -1, -1, -1)], 1), *rest)
        calls.append(family.denoiser.reference.inputs_of(positional, named))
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
    if extra is not None:
        call["latents"] = torch.randn(extra[:, 1:].shape, generator=call["generator"])
    with denoiser.register_forward_pre_hook(record_call, with_kwargs=True):
        return family.denoise(pipeline, call), calls


def decoder_input(plan: Plan, latents: torch.Tensor) -> torch.Tensor:
    """Return the denoiser's latents as the decoder takes them."""
    scale, shift = _scale_and_shift(plan)
    return latents / scale + shift


def _inpainting_channels(
    plan: Plan, request: dict[str, Any], known: torch.Tensor | None
) -> torch.Tensor:
    encoder, (scale, shift) = plan.contents.networks[VAE_ENCODER], _scale_and_shift(plan)
    blank = {"sample": torch.zeros(1, 3, request["height"], request["width"])}
    (parameters,) = encoder.reference.run(load_reference(encoder), blank).values()
    mean, _ = parameters.chunk(2, dim=1)
    latents = (mean - shift) * scale
    mask = torch.ones_like(latents[:, :1])
    if known is not None:
        mask[..., : mask.shape[-1] // 2] = 0
        known = torch.nn.functional.interpolate(known, latents.shape[2:])
        latents = torch.where(mask > 0, latents, known / known.std())
    return torch.cat([mask, latents], 1)


def _scale_and_shift(plan: Plan) -> list[torch.Tensor]:
    assert plan.contents.recipe is not None
    return scale_and_shift(plan.contents.recipe.latents, plan.contents.scaled_latents)


def scale_and_shift(space: LatentSpace, is_scaled: bool) -> list[torch.Tensor]:
    """Return what turns a VAE's latents into the denoiser's. TAESD's are scaled already."""
    pair = ([1.0], [0.0]) if is_scaled else (space.scale, space.shift)
    return [torch.tensor(each)[:, None, None] for each in pair]


def _pipeline(plan: Plan, scheduler: Any, modules: dict[str, Module]) -> Any:
    contents = plan.contents
    assert contents.family is not None and contents.scheduler is not None
    scheduler = copy.deepcopy(contents.scheduler.reference if scheduler is None else scheduler)
    pipeline = contents.family.make_pipeline(scheduler=scheduler, **modules)
    pipeline.vae_scale_factor = contents.downscale
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


@contextmanager
def quiet_libraries() -> Iterator[None]:
    """Hide diffusers' and transformers' notices, which a user of ours can't act on."""
    logs = (diffusers.utils.logging, transformers.utils.logging)
    before = [(each.get_verbosity(), each.is_progress_bar_enabled()) for each in logs]
    for each in logs:
        each.set_verbosity_error()
    # transformers' own switch would hide the hub's download bars too.
    hook = logs[1].set_tqdm_hook(lambda make, args, named: make(*args, **named | {"disable": True}))
    logs[0].disable_progress_bar()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)
            yield
    finally:
        for each, (verbosity, _) in zip(logs, before, strict=True):
            each.set_verbosity(verbosity)
        logs[1].set_tqdm_hook(hook)
        if before[0][1]:
            logs[0].enable_progress_bar()
