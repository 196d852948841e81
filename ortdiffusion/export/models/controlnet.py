"""The ControlNets of Stable Diffusion 1.x, 2.x and XL, and the images that they are measured on.

Each has two graphs: the hint's encoder runs once, and the rest at each step.
"""

import itertools
import logging
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from PIL import Image, ImageFilter, ImageOps

from ortdiffusion.arrays import Array, Tensors
from ortdiffusion.errors import ModelError
from ortdiffusion.export.layers import Layers, Module
from ortdiffusion.export.models.family import AddOnSource
from ortdiffusion.export.models.stable_diffusion import unet
from ortdiffusion.export.networks import Sizes, blocks
from ortdiffusion.export.networks.loading import load_streaming
from ortdiffusion.export.networks.network import Network
from ortdiffusion.export.networks.reference import Example, TorchReference, TorchTensors, uniform
from ortdiffusion.export.options import ExportOptions
from ortdiffusion.export.precision.methods import CALIBRATED, FLOATS, FP32_ONLY
from ortdiffusion.export.sources.checkpoint import Checkpoint, kind_among
from ortdiffusion.export.sources.matching import Alias, replaced
from ortdiffusion.export.sources.source import CONFIG_FILE, Component
from ortdiffusion.manifest import CONTROLNET, HINT_ENCODER, AddOn
from ortdiffusion.options import MODES

log = logging.getLogger(__name__)

_LINE_SHARE = 0.06  # of the pixels
_HINT_PREFIXES = (
    "controlnet_cond_embedding.",
    "task_embedding",
    "transformer_layes.",
    "spatial_ch",
)
_SIDES = {False: 64, True: 128}  # in latents: Stable Diffusion's, and SDXL's
_TIME_IDS = 6
# CLIP's first token has outliers, which are far larger in the unnormed states that SDXL reads.
_FIRST_TOKEN = {False: 35, True: 900}
_OUTLIER_CHANNELS = np.array([319, 681])
_PREFIX = "control_model."
_MARKS = ("input_hint_block.0", "controlnet_cond_embedding.conv_in")
# A tensor that tells each relative of the ControlNet, which web UIs keep in the same folder.
_RELATIVES = {
    r"^lora_controlnet$": "a Control-LoRA, which holds only its changes to a UNet",
    r"^difference$": "a ControlNet that is saved as its difference from a UNet",
    r"^lllite_unet_": "a ControlNet-LLLite",
    r"^(adapter\.)?body\.\d+\.(resnets\.\d+\.)?block1\.": "a T2I-Adapter",
    r"^controlnet_(single_)?blocks\.": "a ControlNet for FLUX, Qwen-Image or SD 3",
}
_SD1_PROMPTS, _SD2_PROMPTS, _XL_PROMPTS = 768, 1024, 2048  # the widths of their text encoders
_SD1_HEADS, _HEAD_WIDTH = 8, 64  # later models have as many heads of this width as fit
_XL_ID_WIDTH = 256


def lines(image: Image.Image) -> Image.Image:
    """Return thin white lines on black, like edges or a pose, where the image changes most."""
    grey = np.asarray(image.convert("L").filter(ImageFilter.GaussianBlur(1)), np.float32)
    slopes = np.abs(np.gradient(grey))
    strength = np.hypot(*slopes)
    ridges = [
        (strength >= np.roll(strength, 1, n)) & (strength > np.roll(strength, -1, n))
        for n in (0, 1)
    ]
    strength *= np.where(slopes[0] > slopes[1], *ridges)
    return Image.fromarray(strength > np.quantile(strength, 1 - _LINE_SHARE)).convert("RGB")


def grey_map(image: Image.Image) -> Image.Image:
    """Return a smooth map from black to white, like depth."""
    smooth = image.convert("L").filter(ImageFilter.GaussianBlur(min(image.size) / 40))
    return ImageOps.autocontrast(smooth).convert("RGB")


def colours(image: Image.Image) -> Image.Image:
    return image.convert("RGB")


HINTS = (lines, grey_map, colours)
# The kind that is most like what a union takes in each mode. Other modes take `colours`.
_BY_MODE = {"pose": lines, "soft-edge": lines, "canny": lines, "depth": grey_map}


class _Half(Network):
    class_names = ("ControlNetModel", "ControlNetUnionModel")
    free_keys = (
        f"{unet.UNet.free_keys} conditioning_embedding_out_channels global_pool_conditions "
        "num_control_type num_proj_channel num_trans_channel num_trans_head num_trans_layer"
    )
    key_choices: ClassVar = {
        **unet.UNet.key_choices,
        "controlnet_conditioning_channel_order": {"rgb", "bgr"},
    }
    naming = unet.UNet.naming

    def __init__(self, component: Component) -> None:
        # A union's own config names the plain class.
        self.modes: int = component.config.get("num_control_type") or 0
        super().__init__(component)
        self.downscale: int = 2 ** (len(self.config.conditioning_embedding_out_channels) - 1)

    def make_skeleton(self) -> Module:
        unet.check_time_embedding(self.component.config)
        return self.diffusers_skeleton("ControlNetUnionModel" if self.modes else "ControlNetModel")

    def other_names(self, name: str) -> list[Alias]:
        """Return the original code's names for the layers that a UNet lacks."""
        hint = self.skeleton.controlnet_cond_embedding
        convs = ["conv_in", *(f"blocks.{number}" for number in range(len(hint.blocks))), "conv_out"]
        names = {"controlnet_mid_block.": "middle_block_out.0."}
        for number, conv in enumerate(convs):  # the activations between them are numbered too
            names[f"controlnet_cond_embedding.{conv}."] = f"input_hint_block.{2 * number}."
        for number in range(len(self.skeleton.controlnet_down_blocks)):
            names[f"controlnet_down_blocks.{number}."] = f"zero_convs.{number}.0."
        return [Alias(replaced(name, names))]

    def sample_size(self, scale: int) -> tuple[int, int]:
        side = _SIDES[bool(self.config.addition_embed_type)] * scale
        return side, side


class HintEncoder(_Half):
    role = "hint"
    methods = FP32_ONLY  # it is small, and runs once

    def __init__(self, component: Component) -> None:
        super().__init__(component)
        self.foreign_prefixes = tuple(n for n in self.shapes() if not n.startswith(_HINT_PREFIXES))
        self.reference = TorchReference(
            _run_hint_encoder,
            {"control_type": _example_modes, "image": _example_images},
            loader_options=component.source.edits.get(CONFIG_FILE, {}),
        )

    def interface(self) -> dict[str, int]:
        return {"image": 3, "hint": self.config.block_out_channels[0]}

    def emit(self, layers: Layers, sizes: Sizes) -> None:
        graph, embedding = layers.graph, self.skeleton.controlnet_cond_embedding
        x = graph.input("image", sizes.pixels(3, self.downscale))
        if self.config.controlnet_conditioning_channel_order == "bgr":
            x = graph.op("Gather", x, [2, 1, 0], axis=1)
        x = layers.enter(x)
        for conv in (embedding.conv_in, *embedding.blocks):
            x = layers.activation("silu", layers.conv(conv, x))
        hint = layers.leave(layers.conv(embedding.conv_out, x))
        if self.modes:
            modes = graph.input("control_type", [sizes.batch, self.modes])
            shift = graph.op("Unsqueeze", self._union_shift(layers, hint, modes), [2, 3])
            hint = graph.op("Add", hint, shift)
        graph.output("hint", hint, sizes.latents(self.config.block_out_channels[0]))

    def _union_shift(self, layers: Layers, hint: str, modes: str) -> str:
        """Return what a union adds to each channel of its hint.

        Its attention was trained across a batch's rows, and not across a row's tokens. The rows of
        one image are equal, so the attention returns its own values, and never sees the latents.
        """
        op, model = layers.op, self.skeleton
        mean = op("Flatten", layers.graph.reduce("ReduceMean", hint, [2, 3]))
        x = op("Add", mean, op("MatMul", modes, layers.parameter(model, "task_embedding")))
        for block in model.transformer_layes:
            width = block.attn.embed_dim
            weight, bias = (
                layers.parameter(block.attn, f"in_proj_{n}") for n in ("weight", "bias")
            )
            h = layers.layer_norm(block.ln_1, x)
            every = op("Add", layers.matmul.multiply(h, weight), bias)
            values = op("Slice", every, [2 * width], [3 * width], [1])
            x = op("Add", x, layers.linear(block.attn.out_proj, values))
            h = layers.linear(block.mlp.c_fc, layers.layer_norm(block.ln_2, x))
            x = op("Add", x, layers.linear(block.mlp.c_proj, layers.activation("quick_gelu", h)))
        return layers.linear(model.spatial_ch_projs, x)


class ControlNet(_Half):
    role = "control"
    own_options = ("base",)
    methods = FLOATS | CALIBRATED
    least_residual = 0.02  # a smaller one does little, and may have few digits left in fp16
    is_convolutional = True
    foreign_prefixes = _HINT_PREFIXES
    latents_input, probe_side = "sample", 32

    def __init__(self, hint_encoder: HintEncoder) -> None:
        super().__init__(hint_encoder.component)
        # A small one may never read the prompt, and so has nothing to prepare.
        self.has_stages = _reads_prompt(self.skeleton)
        convs = [*self.skeleton.controlnet_down_blocks, self.skeleton.controlnet_mid_block]
        names = [*(f"skip_{number}" for number in range(len(convs) - 1)), "middle"]
        self._zero_convs = dict(zip(names, convs, strict=True))
        levels = [0]  # how often each output's sides have been halved
        for level, block in enumerate(self.skeleton.down_blocks):
            levels += [level] * len(block.resnets) + [level + 1] * bool(block.downsamplers)
        self._levels = dict(zip(names, [*levels, levels[-1]], strict=True))
        hints: Example = partial(_example_hints, hint_encoder)
        examples = {**unet.TIME_EXAMPLES, "scale": uniform(0.5, 1.5), "hint": hints}
        self.reference = replace(
            hint_encoder.reference,
            run=partial(_run_controlnet, self._levels),
            examples={**hint_encoder.reference.examples, **examples},
            with_outliers=_with_outliers,
        )

    def interface(self) -> dict[str, int]:
        return self._inputs() | {name: conv.out_channels for name, conv in self._zero_convs.items()}

    def _inputs(self) -> dict[str, int]:
        widths = unet.input_widths(self.config, _TIME_IDS)
        widths |= {"hint": self.config.block_out_channels[0], "scale": 1}
        return widths | ({"control_type": self.modes} if self.modes else {})

    def emit(self, layers: Layers, sizes: Sizes) -> None:
        graph, op, model, widths = layers.graph, layers.op, self.skeleton, self._inputs()
        hint = sizes.latents(widths.pop("hint"))
        x, context = unet.declare_inputs(layers, sizes, widths)
        graph.input("hint", hint)
        with graph.scope("time", precise=True):
            time = unet.time_embedding(layers, model, _TIME_IDS)
            if self.modes:
                waves = unet.sinusoids(layers, model.control_type_proj, "control_type", self.modes)
                mode = blocks.perceptron(layers, model.control_add_embedding, waves)
                time = op("Add", time, mode)
            time = unet.time_for_blocks(layers, model, sizes, time)
        x = op("Add", layers.conv(model.conv_in, layers.enter(x)), layers.enter("hint"))
        features = [x]
        first = next(filter(_reads_prompt, model.down_blocks), None)
        for block in model.down_blocks:
            for index in range(len(block.resnets)):
                is_first = (block, index) == (first, 0)
                x = unet.unet_layer(layers, block, index, x, time, context, is_first)
                features.append(x)
            if block.downsamplers:
                features.append(x := blocks.downsample(layers, block, x))
        for index in range(len(model.mid_block.resnets)):
            x = unet.unet_layer(layers, model.mid_block, index, x, time, context, first is None)
        scale = layers.per_channel("scale")
        for (name, conv), feature in zip(self._zero_convs.items(), (*features, x), strict=True):
            y = layers.leave(op("Mul", layers.conv(conv, feature), scale))
            if self.config.global_pool_conditions:
                y = op("Expand", graph.reduce("ReduceMean", y, [2, 3]), graph.shape(y))
            graph.output(name, y, sizes.halved(self._levels[name]).latents(conv.out_channels))


class _Layer(NamedTuple):
    """A resnet of a block, and the transformer after it."""

    channels: int
    depth: int | None  # None without a transformer, which may itself be empty


class UNetControlNet(AddOnSource):
    class_names = ControlNet.class_names

    def __init__(self, component: Component, options: ExportOptions) -> None:
        encoder = HintEncoder(_with_union_sizes(component))
        network = ControlNet(encoder)
        self.networks = {HINT_ENCODER: encoder, CONTROLNET: network}
        self.family = "sdxl" if network.config.addition_embed_type else "sd"
        self.downscale, self.size = network.downscale, network.sample_size(network.downscale)
        self.manifest_entry = AddOn(
            "controlnet",
            modes=list(MODES[: network.modes]),
            # As it was trained, and as diffusers runs it.
            skips_negative=bool(network.config.global_pool_conditions),
        )
        by_mode = [(_BY_MODE.get(mode, colours), mode) for mode in self.manifest_entry.modes]
        self.hints = by_mode or [(hint, None) for hint in HINTS]

    @classmethod
    def config_of(cls, file: Checkpoint) -> dict[str, Any] | None:
        if kind := kind_among(file.tensors, _RELATIVES):
            raise ModelError(
                f"{file.label} is {kind}, and isn't supported. Use a whole ControlNet for "
                "Stable Diffusion, SDXL or Z-Image."
            )
        file = _own_tensors(file)
        if not (first := file.shape_of(*_MARKS)):
            return None
        blocks = list(_original_blocks(file) if file.has("input_blocks.") else _blocks(file))
        inputs = file.shape_of("input_blocks.0.0", "conv_in")
        hint = [first, *_hint_strides(file)]
        if not (blocks and all(blocks) and all(len(shape) == 4 for shape in (inputs, *hint))):
            raise ModelError(f"{file.label} has only a part of a ControlNet. Get the file again.")
        added = file.shape_of("label_emb.0.0", "add_embedding.linear_1")
        prompts = _prompt_width(file, is_xl=bool(added))
        middle = _depth(
            file, "middle_block.1." if file.has("middle_block.") else "mid_block.attentions.0."
        )
        channels, depths = zip(*(block[0] for block in blocks), strict=True)
        is_sd1 = prompts == _SD1_PROMPTS
        config = {
            "_class_name": "ControlNetModel",
            "in_channels": inputs[1],
            "conditioning_channels": first[1],
            "conditioning_embedding_out_channels": [shape[0] for shape in hint],
            "block_out_channels": list(channels),
            "down_block_types": ["CrossAttn" * (n is not None) + "DownBlock2D" for n in depths],
            "mid_block_type": "UNetMidBlock2D" + "CrossAttn" * (middle is not None),
            "layers_per_block": len(blocks[0]),
            "transformer_layers_per_block": [n or 0 for n in (*depths[:-1], depths[-1] or middle)],
            "cross_attention_dim": prompts,
            "attention_head_dim": _SD1_HEADS if is_sd1 else [n // _HEAD_WIDTH for n in channels],
            "use_linear_projection": not is_sd1,
            "upcast_attention": prompts == _SD2_PROMPTS,
        }
        if added:
            config["addition_embed_type"] = "text_time"
            config["addition_time_embed_dim"] = _XL_ID_WIDTH
            config["projection_class_embeddings_input_dim"] = added[-1]
        if "shuffle" in file.label.lower():  # no tensor tells it, so the web UI goes by name too
            log.info("By its name it is a shuffle ControlNet, so its residuals are pooled.")
            config["global_pool_conditions"] = True
        return config


def _reads_prompt(block: Module) -> bool:
    return any(".attn2" in name for name, _ in block.named_modules())


def _with_union_sizes(component: Component) -> Component:
    """Return the component with a config that says what only a union's tensors tell."""
    source = component.source
    if source.single_file:
        file = source.weights[""] = _own_tensors(source.weights[""])
    elif component.config.get("addition_embed_type"):  # only SDXL has unions
        HintEncoder(component)  # which refuses what it can before the download
        file = Checkpoint.open(component.label, component.weight_files())
    else:
        return component
    source.edits[CONFIG_FILE] = source.edits.get(CONFIG_FILE, {}) | _union_sizes(file)
    return Component(source)


def _own_tensors(file: Checkpoint) -> Checkpoint:
    """Return the ControlNet's tensors. The first ones were published with the whole model."""
    return file.under(_PREFIX) if file.has(_PREFIX) else file


def _union_sizes(file: Checkpoint) -> dict[str, int]:
    """Return a union's settings, or none for a plain ControlNet. Its config may lack them."""
    if (tasks := file.tensors.get("task_embedding")) is None or len(tasks.shape) != 2:
        return {}
    modes, width = tasks.shape
    layers = file.count("transformer_layes")
    sizes = {"num_trans_channel": width, "num_proj_channel": width, "num_trans_layer": layers}
    return {"num_control_type": modes, **sizes}


def _blocks(file: Checkpoint) -> Iterator[list[_Layer]]:
    for block in map("down_blocks.{}.".format, range(file.count("down_blocks"))):
        yield [
            _layer(file, f"{block}resnets.{n}.conv2", f"{block}attentions.{n}.")
            for n in range(file.count(f"{block}resnets"))
        ]


def _original_blocks(file: Checkpoint) -> Iterator[list[_Layer]]:
    """Yield the original layout's blocks. It numbers resnets and downsamplers straight through."""
    places = map("input_blocks.{}.".format, range(1, file.count("input_blocks")))
    for is_downsampler, run in itertools.groupby(places, lambda place: file.has(f"{place}0.op.")):
        if not is_downsampler:
            yield [_layer(file, f"{place}0.out_layers.3", f"{place}1.") for place in run]


def _layer(file: Checkpoint, conv: str, transformer: str) -> _Layer:
    return _Layer(next(iter(file.shape_of(conv)), 0), _depth(file, transformer))


def _depth(file: Checkpoint, start: str) -> int | None:
    return file.count(f"{start}transformer_blocks") if file.has(f"{start}proj_in.") else None


def _hint_strides(file: Checkpoint) -> Iterator[tuple[int, ...]]:
    """Yield the shapes of the hint's convolutions that halve it, which are every second one."""
    for number in itertools.count(1, 2):
        names = (f"input_hint_block.{2 * number + 2}", f"controlnet_cond_embedding.blocks.{number}")
        if not (shape := file.shape_of(*names)):
            return
        yield shape


def _prompt_width(file: Checkpoint, is_xl: bool) -> int:
    """Return the width of the prompts. It tells the model, and so the number of heads."""
    keys = (tensor for name, tensor in file.tensors.items() if name.endswith("attn2.to_k.weight"))
    width = next((key.shape[-1] for key in keys), _XL_PROMPTS if is_xl else _SD1_PROMPTS)
    if width not in (_SD1_PROMPTS, _SD2_PROMPTS, _XL_PROMPTS):
        raise ModelError(
            f"{file.label} reads prompts of {width} channels, so its layout is unknown. Put it in "
            "a folder with its config.json, and export that."
        )
    return width


def _run_hint_encoder(module: Module, inputs: TorchTensors) -> TorchTensors:
    is_bgr = module.config.controlnet_conditioning_channel_order == "bgr"
    hint = module.controlnet_cond_embedding(inputs["image"].flip(1) if is_bgr else inputs["image"])
    if "control_type" in inputs:
        x = (hint.mean((2, 3)) + inputs["control_type"] @ module.task_embedding)[None]
        for block in module.transformer_layes:
            x = block(x)
        hint = hint + module.spatial_ch_projs(x[0])[..., None, None]
    return {"hint": hint}


def _run_controlnet(levels: dict[str, int], module: Module, inputs: TorchTensors) -> TorchTensors:
    """Run diffusers' module, with the hint's embedding in place of its own.

    A union's shift is in the hint already. Without it, nothing mixes the batch's rows.
    """
    named: dict[str, Any] = {"controlnet_cond": torch.zeros(len(inputs["hint"]), 3, 1, 1)}
    hooks = [module.controlnet_cond_embedding.register_forward_hook(lambda *_: inputs["hint"])]
    if "control_type" in inputs:
        named = {n: [v] for n, v in named.items()} | {"control_type_idx": [0]}
        named["control_type"] = inputs["control_type"]
        hooks.append(module.spatial_ch_projs.register_forward_hook(lambda *call: call[2] * 0))
    added = {name: inputs[name] for name in ("text_embeds", "time_ids") if name in inputs}
    named |= {name: inputs[name] for name in ("sample", "timestep", "encoder_hidden_states")}
    down, middle = module(**named, added_cond_kwargs=added, return_dict=False)
    for hook in hooks:
        hook.remove()
    outputs, scale = {}, inputs["scale"][..., None, None]
    for (name, level), residual in zip(levels.items(), (*down, middle), strict=True):
        sides = (-(-side // 2**level) for side in inputs["sample"].shape[2:])
        outputs[name] = residual.expand(-1, -1, *sides) * scale  # a pooled one has one position
    return outputs


def _example_modes(shape: list[int], rng: np.random.Generator) -> Array:
    batch, modes = shape
    return np.eye(modes, dtype=np.float32)[rng.integers(modes, size=batch)]


def _example_images(shape: list[int], rng: np.random.Generator) -> Array:
    """Return control images of each kind in turn, made from patches of colour."""
    batch, _, height, width = shape
    patches = map(Image.fromarray, rng.integers(256, size=(batch, 6, 6, 3), dtype=np.uint8))
    photos = (grid.resize((width, height), Image.Resampling.NEAREST) for grid in patches)
    images = np.array([HINTS[n % len(HINTS)](photo) for n, photo in enumerate(photos)], np.float32)
    return np.ascontiguousarray(images.transpose(0, 3, 1, 2) / 255)


def _example_hints(encoder: HintEncoder, shape: list[int], rng: np.random.Generator) -> Array:
    batch, _, *sides = shape
    images = _example_images([batch, 3, *(side * encoder.downscale for side in sides)], rng)
    inputs = {"image": torch.tensor(images)}
    if encoder.modes:
        inputs["control_type"] = torch.tensor(_example_modes([batch, encoder.modes], rng))
    with torch.no_grad():
        hints = _run_hint_encoder(load_streaming(encoder), inputs)["hint"]
    return np.ascontiguousarray(hints.numpy())


def _with_outliers(inputs: Tensors) -> Tensors:
    """Return made-up inputs whose prompts start with values as large as CLIP's.

    They don't suit validation, since weights that weren't trained on these very outliers lose many
    digits to them.
    """
    states = inputs["encoder_hidden_states"].copy()
    peak = _FIRST_TOKEN["time_ids" in inputs]
    states[:, 0, _OUTLIER_CHANNELS % states.shape[2]] = peak, -peak
    return inputs | {"encoder_hidden_states": states}
