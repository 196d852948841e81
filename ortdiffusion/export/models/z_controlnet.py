"""The ControlNets of Z-Image: alibaba-pai's Fun Union 1.0, 2.0, 2.1 and 2.1 lite.

Each is an embedder for the hint, and stacks of blocks that run at each step. The graphs take the
values that the transformer's own layers make, so they hold none of those.
"""

from functools import partial
from typing import Any, ClassVar

import numpy as np
import torch

from ortdiffusion.arrays import Array
from ortdiffusion.errors import ModelError
from ortdiffusion.export.layers import Layers, Module
from ortdiffusion.export.layers.rotary import pair_rotation
from ortdiffusion.export.models.family import AddOnSource
from ortdiffusion.export.models.z_image import Patches, ZImage, ZTransformer, positions, z_block
from ortdiffusion.export.networks import Sizes
from ortdiffusion.export.networks.network import Network
from ortdiffusion.export.networks.reference import TorchReference, TorchTensors, constant, normal
from ortdiffusion.export.networks.transformer import TransformerBlocks
from ortdiffusion.export.options import ExportOptions
from ortdiffusion.export.precision.methods import (
    FP32_ONLY,
    LARGE_DENOISER,
    WEIGHT_ONLY,
    rotated_int8,
)
from ortdiffusion.export.sources.checkpoint import Checkpoint
from ortdiffusion.export.sources.matching import Alias
from ortdiffusion.export.sources.source import Component
from ortdiffusion.manifest import CONTROLNET, HINT_ENCODER, AddOn
from ortdiffusion.onnxgraph.builder import BOOL, FLOAT
from ortdiffusion.runtime.models.z_controlnet import is_for_eight_steps

PATCH = 2  # diffusers' pipelines use no other
EMBEDDER = f"control_all_x_embedder.{PATCH}-1"
LAYERS, REFINER = "control_layers", "control_noise_refiner"
_CONTROL, _REFINED = "control.tokens", "control.refined"
_TOKENS, _TIME, _ANGLES = "transformer.tokens", "transformer.time", "transformer.angles"
# A file doesn't say which of the transformer's 30 layers it feeds. These are by its own count.
_PLACES = {3: range(0, 30, 10), 6: range(0, 30, 5), 15: range(0, 30, 2)}
_SCALE, _EIGHT_STEP_SCALE = 0.75, 0.85  # as in the authors' examples


class _Share(Network):
    """The layers under one name, which make one graph."""

    class_names = ("ZImageControlNetModel",)
    free_keys = (
        "all_f_patch_size all_patch_size control_in_dim control_layers_places "
        "control_refiner_layers_places dim n_heads n_kv_heads n_refiner_layers norm_eps qk_norm"
    )
    key_choices: ClassVar = {"add_control_noise_refiner": {LAYERS, REFINER}}
    naming = ZTransformer.naming

    def __init__(self, component: Component, name: str) -> None:
        super().__init__(component)
        self.foreign_prefixes = tuple(n for n in self.shapes() if not n.startswith(f"{name}."))
        if self.config.add_control_noise_refiner == LAYERS:  # 2.0's file has one, never trained
            self.unused_tensors = (rf"^{REFINER}\.",)

    def other_names(self, name: str) -> list[Alias]:
        return [Alias(name.replace(EMBEDDER, "control_x_embedder"))]


class ZHintEncoder(_Share):
    role = "hint"
    methods = FP32_ONLY  # it is small, and runs once
    odd_sizes = Sizes(batch=3, latent_height=3 * PATCH, latent_width=7 * PATCH)

    def __init__(self, component: Component) -> None:
        super().__init__(component, EMBEDDER)
        self.reference = TorchReference(_run_embedder, streams=True)
        if f"{EMBEDDER}.weight" not in self.shapes():
            raise self.unsupported(f"all_patch_size={self.config.all_patch_size!r}")

    def interface(self) -> dict[str, int]:
        return {"latents": self.config.control_in_dim, "patch_size": PATCH}

    def emit(self, layers: Layers, sizes: Sizes) -> None:
        channels = self.config.control_in_dim
        x = layers.op("Unsqueeze", layers.graph.input("latents", sizes.latents(channels)), [2])
        x = Patches(layers, x, channels, PATCH, depth=1).cut(x)
        x = layers.linear(self.skeleton.get_submodule(EMBEDDER), x)
        layers.graph.output(_CONTROL, x, [sizes.batch, "control_tokens", self.config.dim])


class ZControlBlocks(_Share, TransformerBlocks):
    """The main layers or the refiner. Version 2.0 runs its main layers as its refiner too."""

    role = "control"
    # QDQ's ranges would have to be measured on a transformer's steps, so only weights are rounded.
    methods = LARGE_DENOISER | {"int8": rotated_int8(portable=WEIGHT_ONLY)}

    def __init__(self, component: Component, name: str) -> None:
        super().__init__(component, name)
        self._blocks = self.skeleton.get_submodule(name)
        refiner = self.config.add_control_noise_refiner
        self._refines = name in (REFINER, refiner)
        self._hints = self._hints_for("layers", "control_layers_places") if name == LAYERS else {}
        if name == refiner:
            self._hints |= self._hints_for("noise_refiner", "control_refiner_layers_places")
        self.reference = TorchReference(
            partial(_run_blocks, name, self._hints, self._refines),
            {"scale": constant(np.float32(_SCALE)), _ANGLES: _example_angles},
        )

    def _hints_for(self, blocks: str, key: str) -> dict[str, int]:
        """Return the number of the block that makes each hint, by the transformer's block."""
        places = self.config[key]
        if not places or places != sorted(set(places)) or len(places) > len(self._blocks):
            raise self.unsupported(f"{key}={places!r}")
        return {f"{blocks}.{place}": number for number, place in enumerate(places)}

    def interface(self) -> dict[str, int]:
        dim, time = self.config.dim, self._blocks[0].adaLN_modulation[0].in_features
        widths = {_TOKENS: dim, _TIME: time, _ANGLES: self._blocks[0].head_dim}
        return widths | dict.fromkeys(self._hints, dim)

    def emit(self, layers: Layers, sizes: Sizes) -> None:
        graph, op, widths = layers.graph, layers.op, self.interface()
        length = sizes.sequence if isinstance(sizes.sequence, int) else "tokens"
        shorter = length // 2 if isinstance(length, int) else "control_tokens"
        shape = [sizes.batch, length, widths[_TOKENS]]
        graph.input(_CONTROL, [sizes.batch, shorter, widths[_TOKENS]])
        graph.input(_TOKENS, shape)
        graph.input(_TIME, [sizes.batch, 1, widths[_TIME]])
        graph.input(_ANGLES, [sizes.batch, length, widths[_ANGLES]])
        if self._hints:
            graph.input("scale", [1])
        x, rotate = _filled(layers), pair_rotation(layers, _ANGLES, widths[_ANGLES])
        for number, block in enumerate(self._blocks):
            with layers.inside(block):
                if hasattr(block, "before_proj"):
                    x = op("Add", layers.linear(block.before_proj, x), _TOKENS)
                x = z_block(self, layers, block, x, _TIME, rotate)
                if names := [name for name, maker in self._hints.items() if maker == number]:
                    scaled = op("Mul", layers.linear(block.after_proj, x), "scale")
                for name in names:
                    graph.output(name, scaled, shape)
        if self._refines:
            graph.output(_REFINED, x, shape)


class ZImageControlNet(AddOnSource):
    class_names = ZControlBlocks.class_names
    family = ZImage.name
    size = ZImage.size

    def __init__(self, component: Component, options: ExportOptions) -> None:
        scale = _EIGHT_STEP_SCALE if is_for_eight_steps(component.source.label) else _SCALE
        self.manifest_entry = AddOn("controlnet", scale=scale)
        self.networks = {HINT_ENCODER: ZHintEncoder(component)}
        if component.config.get("add_control_noise_refiner") != LAYERS:
            self.networks["control_refiner"] = ZControlBlocks(component, REFINER)
        self.networks[CONTROLNET] = ZControlBlocks(component, LAYERS)

    @classmethod
    def config_of(cls, file: Checkpoint) -> dict[str, Any] | None:
        mark = f"{EMBEDDER}.weight"
        if not (key := next((key for key in file.tensors if key.endswith(mark)), None)):
            return None
        own = file.under(key.removesuffix(mark))
        embedder, count = own.shape_of(EMBEDDER), own.count(LAYERS)
        head = own.shape_of(*(f"{LAYERS}.0.attention.{norm}" for norm in ("norm_q", "q_norm")))
        if count not in _PLACES or len(embedder) != 2 or not head:
            raise ModelError(
                f"{file.label} is a Z-Image ControlNet of {count} layers, in a layout that no "
                "known version has. Put it in a folder as diffusion_pytorch_model.safetensors, "
                "with the config.json of its ZImageControlNetModel, and export that."
            )
        refiner, heads = _source_of_refiner_hints(own), embedder[0] // head[0]
        return {
            "_class_name": cls.class_names[0],
            "add_control_noise_refiner": refiner,
            "control_in_dim": embedder[1] // PATCH**2,
            "control_layers_places": list(_PLACES[count]),
            "control_refiner_layers_places": [0, 1] if refiner else None,
            "dim": embedder[0],
            "n_heads": heads,
            "n_kv_heads": heads,
        }


def _source_of_refiner_hints(file: Checkpoint) -> str | None:
    """Return the blocks that steer the transformer's noise refiner. Version 1.0 has none."""
    if not (first := file.tensors.get(f"{REFINER}.0.before_proj.weight")):
        return None if file.has(f"{REFINER}.") else LAYERS
    # Version 2.0 was trained with its main layers there, so its refiner is still at zero.
    return REFINER if first.read().any() else LAYERS


def _filled(layers: Layers) -> str:
    """Return the control's tokens, continued by the transformer's: its padding or its caption."""
    # Not a Concat, since some providers can't take an empty tensor.
    graph, op = layers.graph, layers.op
    own, length = graph.shape(_CONTROL, 1, 2), graph.shape(_TOKENS, 1, 2)
    longer = op("Pad", _CONTROL, op("Concat", [0] * 4, op("Sub", length, own), [0], axis=0))
    is_own = op("Less", positions(layers, length), graph.size_as_operand(own), dtype=BOOL)
    return op("Where", is_own, longer, _TOKENS, dtype=FLOAT)


def _run_embedder(module: Module, inputs: TorchTensors) -> TorchTensors:
    height, width = inputs["latents"].shape[2:]
    patches = torch.stack(module.patchify(inputs["latents"][:, :, None], PATCH, 1))
    return {_CONTROL: module.get_submodule(EMBEDDER)(patches[:, : height * width // PATCH**2])}


def _run_blocks(
    name: str, hints: dict[str, int], refines: bool, module: Module, inputs: TorchTensors
) -> TorchTensors:
    x, tokens, angles = inputs[_CONTROL], inputs[_TOKENS], inputs[_ANGLES][..., 1::2]
    x = torch.cat([x, tokens[:, x.shape[1] :]], 1)
    others = None, torch.polar(torch.ones_like(angles), angles), inputs[_TIME][:, 0]
    for block in module.get_submodule(name):
        x = block(x, tokens, *others) if hints else block(x, *others)
    # Blocks that make hints return them in a stack, with their tokens last.
    outputs = {hint: x[number] * inputs["scale"] for hint, number in hints.items()}
    return outputs | ({_REFINED: x[-1] if hints else x} if refines else {})


def _example_angles(shape: list[int], rng: np.random.Generator) -> Array:
    """Return one angle for each pair of channels, as `rotary.signed` gives it."""
    angles = normal(shape, rng)
    angles[..., ::2] = -angles[..., 1::2]
    return angles
