"""The source's results in torch, which an export is calibrated on and compared with.

diffusers' own pipeline runs a network at a time, so that only one is in memory.
"""

import copy
import ctypes
import platform
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import diffusers
import numpy as np
import torch
import transformers
from diffusers.image_processor import VaeImageProcessor
from PIL import Image

from ortdiffusion.arrays import Array, Tensors
from ortdiffusion.export.layers import Module
from ortdiffusion.export.networks.loading import load_reference
from ortdiffusion.export.networks.network import Network
from ortdiffusion.export.networks.text_encoder import tokenizer_name
from ortdiffusion.export.plan import PartPlan, Plan, example_sizes, layers_in_blocks
from ortdiffusion.export.reference import ProgressLog, examples
from ortdiffusion.export.reference.examples import HELD_OUT, Fields, example_inputs, vae_inputs
from ortdiffusion.manifest import (
    GRAPH_FILE,
    GUIDED_GRAPH_FILE,
    VAE_DECODER,
    VAE_ENCODER,
    LatentSpace,
)
from ortdiffusion.runtime.engine.machine import release_memory

# glibc's parameters, with their defaults.
_MMAP_MAX, _TRIM_THRESHOLD = (-4, 65536), (-1, 128 * 1024)
_LEAST_TOKENS = 256  # with fewer, reordering the weights takes longer than it saves
# The relative error of normal weights that are rounded to 16 levels, by the size of their blocks.
INT4_NOISE = {32: 0.09, 128: 0.108}
_CASE_GUIDANCE = 2.0


@dataclass(frozen=True)
class Case:
    """One call of a graph, with the outputs that torch gives."""

    part: str
    file: str | None  # None for the stages, one after another
    inputs: Tensors
    expected: Tensors
    # For int4: torch's outputs when its weights are off by as much as that rounding moves them.
    noisy: Tensors | None = None


@dataclass
class ReferenceRun:
    """The cases of every graph, and the latents and image if the whole pipeline ran."""

    cases: list[Case] = field(default_factory=list)
    latents: Array | None = None
    image: Image.Image | None = None


def run_reference(plan: Plan, request: Fields | None, real: dict[str, Tensors]) -> ReferenceRun:
    """Return cases for each exported graph and, given a request, diffusers' image for it.

    `real` has the inputs that were recorded earlier, by part.
    """
    reference, contents = ReferenceRun(), plan.contents

    def add_cases(name: str, module: Module) -> None:
        part = plan.parts[name]
        is_vae = part.network.role == "vae"
        inputs = _held_out_images(plan, part, module) if is_vae else real.get(name, {})
        reference.cases += _cases(plan, part, module, inputs)

    with torch.no_grad():
        if request is None or contents.recipe is None:
            for part in plan.parts:
                add_cases(part, load_reference(contents.networks[part]))
        else:
            (embeddings,) = reference_embeddings(plan, [request], add_cases)
            release_memory()
            latents = _denoise(plan, request, embeddings, reference)
            release_memory()
            vae = load_reference(contents.networks[VAE_DECODER])
            scale, shift = scale_and_shift(contents.recipe.latents, contents.scaled_latents)
            _decode(plan, vae, latents / scale + shift, reference)
            add_cases(VAE_DECODER, vae)
            add_cases(VAE_ENCODER, vae)
            del vae
            for part, network in contents.networks.items():
                if network.role in ("filter", "vision"):
                    add_cases(part, load_reference(network))
    release_memory()
    return reference


def reference_outputs(network: Network, module: Module, inputs: Tensors) -> Tensors:
    tensors = {name: torch.from_numpy(values) for name, values in inputs.items()}
    return {name: values.numpy() for name, values in network.reference.run(module, tensors).items()}


def reference_embeddings(
    plan: Plan,
    requests: list[Fields],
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
    request: Fields,
    embeddings: dict[str, Any],
    scheduler: Any = None,
    known: torch.Tensor | None = None,
) -> tuple[torch.Tensor, list[Tensors]]:
    """Return the final latents, and the denoiser's calls as inputs for its graph.

    An inpainting model repaints a blank image, or the right half of the `known` latents.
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
    call = embeddings | pipeline_call(request) | {"output_type": "latent"}
    if extra is not None:
        call["latents"] = torch.randn(extra[:, 1:].shape, generator=call["generator"])
    with denoiser.register_forward_pre_hook(record_call, with_kwargs=True):
        return family.denoise(pipeline, call), calls


def pipeline_call(request: Fields) -> dict[str, Any]:
    """Return a request, less its prompt, as the keywords of diffusers' pipelines."""
    return {
        "width": request["width"],
        "height": request["height"],
        "num_inference_steps": request["steps"],
        "guidance_scale": request["guidance"],
        "generator": torch.Generator().manual_seed(request["seed"]),
    }


def scale_and_shift(space: LatentSpace, is_scaled: bool) -> list[torch.Tensor]:
    """Return what turns a VAE's latents into the denoiser's. TAESD's are scaled already."""
    pair = ([1.0], [0.0]) if is_scaled else (space.scale, space.shift)
    return [torch.tensor(values)[:, None, None] for values in pair]


@contextmanager
def quiet_libraries() -> Iterator[None]:
    """Hide diffusers' and transformers' notices, which a user of ours can't act on."""
    logs = (diffusers.utils.logging, transformers.utils.logging)
    levels, had_bar = [log.get_verbosity() for log in logs], logs[0].is_progress_bar_enabled()
    for log in logs:
        log.set_verbosity_error()
    # transformers' own switch would hide the hub's download bars too.
    hook = logs[1].set_tqdm_hook(lambda make, args, named: make(*args, **named | {"disable": True}))
    logs[0].disable_progress_bar()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)
            yield
    finally:
        for log, level in zip(logs, levels, strict=True):
            log.set_verbosity(level)
        logs[1].set_tqdm_hook(hook)
        if had_bar:
            logs[0].enable_progress_bar()


@contextmanager
def weight_noise(root: Module, layers: Iterable[str], block: int = 32) -> Iterator[None]:
    """Run the linear `layers` as if each weight were too large or too small, at random.

    This shows what int4 must cost a network, without the quantiser that is being checked.
    """
    generator, noise = torch.Generator().manual_seed(0), INT4_NOISE[block]

    def add(layer: Module, inputs: tuple[torch.Tensor], output: torch.Tensor) -> torch.Tensor:
        signs = torch.randint(2, layer.weight.shape, generator=generator, dtype=torch.int8) * 2 - 1
        return output + noise * torch.nn.functional.linear(inputs[0], layer.weight * signs)

    with ExitStack() as hooks:
        for name in layers:
            # First, since a streamed layer drops its weights in a hook of its own.
            hooks.enter_context(root.get_submodule(name).register_forward_hook(add, prepend=True))
        yield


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


def _denoise(
    plan: Plan, request: Fields, embeddings: dict[str, Any], reference: ReferenceRun
) -> torch.Tensor:
    denoiser = plan.contents.denoiser
    assert denoiser is not None
    module = load_reference(denoiser)
    with ProgressLog(f"Steps of the {denoiser.part}").following(module, 1, request["steps"]):
        latents, calls = reference_latents(plan, module, request, embeddings)
    # Rows from the start, middle and end of the run, the prompt's and the negative's in turn.
    picked = [(calls[0], -1), (calls[len(calls) // 2], 0), (calls[-1], -1)]
    real = examples.stacked([{name: call[name][row] for name in call} for call, row in picked])
    reference.cases += _cases(plan, plan.parts[denoiser.part], module, real)
    reference.latents = latents.numpy()
    return latents


def _decode(plan: Plan, vae: Module, latents: torch.Tensor, reference: ReferenceRun) -> None:
    decoder = plan.contents.networks[VAE_DECODER]
    with ProgressLog("Decoding").following(vae.decoder, 1, calls=1):
        pixels = decoder.reference.run(vae, {"latent_sample": latents})["sample"]
    reference.image = VaeImageProcessor().postprocess(pixels.nan_to_num())[0]
    real = {"latent_sample": latents.numpy()}
    reference.cases += _cases(plan, plan.parts[VAE_DECODER], vae, real)


def _held_out_images(plan: Plan, part: PartPlan, vae: Module) -> Tensors:
    batch, _, height, width = map(int, example_sizes(plan, part).pixels(3, plan.contents.downscale))
    # The CPU provider's norms lose up to 0.2% on a large flat map, which is no fault of the graph.
    images = [image for image in HELD_OUT if image.style not in ("plain", "lines")]
    return vae_inputs(plan, part.name, vae, images[:batch], (width, height))


def _cases(plan: Plan, part: PartPlan, module: Module, real: Tensors) -> list[Case]:
    def run(inputs: Tensors) -> Tensors:
        with ProgressLog(f"A call of the {part.name}").following(module, 1, calls=1):
            return reference_outputs(part.network, module, inputs)

    inputs = example_inputs(plan, part, real)
    noisy = None
    if part.precision == "int4":
        layers = layers_in_blocks(plan, part)
        with weight_noise(module, layers, max(layers.values())):
            noisy = run(inputs)
    calls = part.network.reference.checked_calls(inputs, run(inputs))
    cases = [Case(part.name, GRAPH_FILE, given, expected, noisy) for given, expected in calls]
    if part.has_stages:
        cases.append(Case(part.name, None, inputs, cases[0].expected))
    if part.cfg != "host":
        others = {
            name: np.roll(values, 1, axis=-1)
            for name, values in inputs.items()
            if name not in ("sample", "timestep")
        }
        positive, negative = cases[0].expected["out_sample"], run(inputs | others)["out_sample"]
        guided = inputs | {f"negative_{name}": values for name, values in others.items()}
        guided["cfg_scale"] = np.array(_CASE_GUIDANCE, np.float32)
        expected = {"out_sample": negative + _CASE_GUIDANCE * (positive - negative)}
        file = GUIDED_GRAPH_FILE if part.cfg == "split" else GRAPH_FILE
        cases.append(Case(part.name, file, guided, expected))
    return cases


def _inpainting_channels(plan: Plan, request: Fields, known: torch.Tensor | None) -> torch.Tensor:
    contents, encoder = plan.contents, plan.contents.networks[VAE_ENCODER]
    assert contents.recipe is not None
    scale, shift = scale_and_shift(contents.recipe.latents, contents.scaled_latents)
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


def _pipeline(plan: Plan, scheduler: Any, modules: dict[str, Module]) -> Any:
    contents = plan.contents
    assert contents.family is not None and contents.scheduler is not None
    scheduler = copy.deepcopy(contents.scheduler.reference if scheduler is None else scheduler)
    pipeline = contents.family.make_pipeline(scheduler=scheduler, **modules)
    pipeline.vae_scale_factor = contents.downscale
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def _linear(module: Module, x: torch.Tensor) -> torch.Tensor:
    if x[..., 0].numel() < _LEAST_TOKENS:
        return torch.nn.functional.linear(x, module.weight, module.bias)
    column = x.reshape(1, -1, 1, x.shape[-1]).movedim(-1, 1)
    y = torch.nn.functional.conv2d(column, module.weight[..., None, None], module.bias)
    return y.movedim(1, -1).reshape(*x.shape[:-1], -1)
