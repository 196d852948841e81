"""The results from torch that validation compares an export with."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from diffusers.image_processor import VaeImageProcessor
from PIL import Image

from ortdiffusion.arrays import Array, Tensors
from ortdiffusion.export.layers.matmul import Module
from ortdiffusion.export.networks.loading import load_reference
from ortdiffusion.export.networks.network import Network
from ortdiffusion.export.plan import Plan
from ortdiffusion.export.progress import Progress
from ortdiffusion.export.reference.diffusers_pipeline import (
    decoder_input,
    reference_embeddings,
    reference_latents,
)
from ortdiffusion.export.reference.examples import HELD_OUT, example_inputs, picture_inputs, tiled
from ortdiffusion.manifest import GRAPH_FILE, GUIDED_GRAPH_FILE, VAE_DECODER, VAE_ENCODER
from ortdiffusion.onnxgraph.builder import UINT8
from ortdiffusion.runtime.engine.machine import release_memory

# The relative error of normal weights that are rounded to 16 levels, by the size of their blocks.
INT4_NOISE = {32: 0.09, 128: 0.108}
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


def run_reference(
    plan: Plan, request: dict[str, Any] | None, real: dict[str, Tensors]
) -> Reference:
    """Return cases for each exported graph and, given a request, diffusers' picture of it.

    `real` has the inputs that were recorded earlier, by part.
    """
    reference, contents = Reference(), plan.contents

    def add_cases(part: str, module: Module) -> None:
        is_vae = contents.networks[part].role == "vae"
        inputs = _held_out_pictures(plan, part, module) if is_vae else real.get(part, {})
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
            _decode(plan, vae, decoder_input(plan, latents), reference)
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


def _denoise(
    plan: Plan, request: dict[str, Any], embeddings: dict[str, Any], reference: Reference
) -> torch.Tensor:
    denoiser = plan.contents.denoiser
    assert denoiser is not None
    module = load_reference(denoiser)
    with Progress(f"Steps of the {denoiser.part}").following(module, 1, request["steps"]):
        latents, calls = reference_latents(plan, module, request, embeddings)
    # Rows from the start, middle and end of the run, the prompt's and the negative's in turn.
    picked = [(calls[0], -1), (calls[len(calls) // 2], 0), (calls[-1], -1)]
    real = {
        name: np.stack([tiled(inputs[name][row], first.shape[1:]) for inputs, row in picked])
        for name, first in calls[0].items()
    }
    reference.cases += _cases(plan, denoiser.part, module, real)
    reference.latents = latents.numpy()
    return latents


def _decode(plan: Plan, vae: Module, latents: torch.Tensor, reference: Reference) -> None:
    decoder = plan.contents.networks[VAE_DECODER]
    with Progress("Decoding").following(vae.decoder, 1, calls=1):
        pixels = decoder.reference.run(vae, {"latent_sample": latents})["sample"]
    reference.image = VaeImageProcessor().postprocess(pixels.nan_to_num())[0]
    reference.cases += _cases(plan, VAE_DECODER, vae, {"latent_sample": latents.numpy()})


def _held_out_pictures(plan: Plan, part: str, vae: Module) -> Tensors:
    sizes = plan.example_sizes(part)
    batch, _, height, width = map(int, sizes.pixels(3, plan.contents.downscale))
    # The CPU provider's norms lose up to 0.2% on a large flat map, which is no fault of the graph.
    pictures = [each for each in HELD_OUT if each.style not in ("plain", "lines")]
    return picture_inputs(plan, part, vae, pictures[:batch], (width, height))


def _cases(plan: Plan, part: str, module: Module, real: Tensors) -> list[Case]:
    def run(inputs: Tensors) -> Tensors:
        with Progress(f"A call of the {part}").following(module, 1, calls=1):
            return reference_outputs(plan.contents.networks[part], module, inputs)

    inputs = example_inputs(plan, part, real)
    noisy = None
    if plan.precision_of(part) == "int4":
        packed = {n: w for n, w in plan.graph(part).weights.items() if w.dtype == UINT8}
        (block,) = {2 * each.shape[-1] for each in packed.values()}
        with weight_noise(module, [name.removesuffix(".weight") for name in packed], block):
            noisy = run(inputs)
    calls = plan.contents.networks[part].reference.checked_calls(inputs, run(inputs))
    cases = [Case(part, GRAPH_FILE, *call, noisy) for call in calls]
    if plan.has_stages(part):
        cases.append(Case(part, None, inputs, cases[0].expected))
    if plan.cfg_of(part) != "host":
        others = {
            name: np.roll(values, 1, axis=-1)
            for name, values in inputs.items()
            if name not in ("sample", "timestep")
        }
        positive, negative = cases[0].expected["out_sample"], run(inputs | others)["out_sample"]
        guided = inputs | {f"negative_{name}": values for name, values in others.items()}
        guided["cfg_scale"] = np.array(_CASE_GUIDANCE, np.float32)
        expected = {"out_sample": negative + _CASE_GUIDANCE * (positive - negative)}
        file = GUIDED_GRAPH_FILE if plan.cfg_of(part) == "split" else GRAPH_FILE
        cases.append(Case(part, file, guided, expected))
    return cases


@contextmanager
def weight_noise(root: Module, layers: Iterable[str], block: int = 32) -> Iterator[None]:
    """Run these linear layers as if each weight were too large or too small, at random.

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
