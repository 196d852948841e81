"""The two halves of a VAE: diffusers' AutoencoderKL, or TAESD."""

import itertools
from collections.abc import Mapping
from typing import Any, ClassVar

import torch

from ortdiffusion.export.layers import Layers, Module
from ortdiffusion.export.networks import Sizes, blocks
from ortdiffusion.export.networks.network import Network
from ortdiffusion.export.networks.reference import TorchReference, TorchTensors, uniform
from ortdiffusion.export.precision.fp16 import SAFE_PEAK_AT_ANY_SIZE
from ortdiffusion.export.precision.methods import CALIBRATED, EXACT, FLOATS, PACKED
from ortdiffusion.export.sources.checkpoint import Checkpoint
from ortdiffusion.export.sources.matching import Alias, replaced
from ortdiffusion.export.sources.source import Component

# The scale and the shift of the published AutoencoderKL that has 16 latent channels.
KL_16_SCALE, KL_16_SHIFT = 0.3611, 0.1159
_OLD_ATTENTION_NAMES = {"to_q": "query", "to_k": "key", "to_v": "value", "to_out.0": "proj_attn"}
_ORIGINAL_NAMES = {
    "mid_block.resnets.0.": "mid.block_1.",
    "mid_block.resnets.1.": "mid.block_2.",
    "mid_block.attentions.0.": "mid.attn_1.",
    ".to_out.0.": ".proj_out.",
    ".to_": ".",
    ".group_norm.": ".norm.",
    ".down_blocks.": ".down.",
    ".resnets.": ".block.",
    "samplers.0.": "sample.",
    ".conv_shortcut.": ".nin_shortcut.",
    ".conv_norm_out.": ".norm_out.",
}
_GROUPS = 32  # diffusers' default for a group norm, which no tensor shows
_TINY_LOG_VARIANCE = -30.0  # TAESD is deterministic; this is the least that diffusers allows


def _run_decoder(module: Module, inputs: TorchTensors) -> TorchTensors:
    return {"sample": module.decode(inputs["latent_sample"]).sample}


def _middle_latents(inputs: TorchTensors, side: int) -> TorchTensors:
    """Crop a decoder's input to its middle, since an image's corner is often flat."""
    latents = inputs["latent_sample"]
    top, left = (max(length - side, 0) // 2 for length in latents.shape[2:])
    return {"latent_sample": latents[..., top : top + side, left : left + side]}


def _run_encoder(module: Module, inputs: TorchTensors) -> TorchTensors:
    encoded = module.encode(inputs["sample"])
    if hasattr(encoded, "latent_dist"):
        return {"latent_parameters": encoded.latent_dist.parameters}
    log_variance = torch.full_like(encoded.latents, _TINY_LOG_VARIANCE)
    return {"latent_parameters": torch.cat([encoded.latents, log_variance], dim=1)}


class Vae(Network):
    role = "vae"
    class_names: ClassVar[tuple[str, ...]] = ("AutoencoderKL", "AutoencoderTiny")
    own_options = ("vae",)
    is_convolutional = True
    unused_tensors: tuple[str, ...] = (r"^loss\.",)  # the discriminator that it was trained against
    free_keys = (
        "block_out_channels decoder_block_out_channels encoder_block_out_channels force_upcast "
        "latent_channels latent_magnitude latent_shift latents_mean latents_std layers_per_block "
        "mid_block_add_attention norm_num_groups num_decoder_blocks num_encoder_blocks sample_size "
        "scaling_factor shift_factor use_post_quant_conv use_quant_conv"
    )
    key_choices: ClassVar = {
        "down_block_types": ["DownEncoderBlock2D"],
        "up_block_types": ["UpDecoderBlock2D"],
    }
    file_mark: ClassVar[str | None] = None  # a pattern for a tensor that AutoencoderKL lacks
    first_layer: ClassVar[str] = "decoder.conv_in"  # of the decoder, in a single file
    has_decoder_widths: ClassVar[bool] = False  # in its config, apart from the encoder's
    pixel_channels: ClassVar[int] = 3
    fp16_limit = SAFE_PEAK_AT_ANY_SIZE

    def __init__(self, component: Component) -> None:
        super().__init__(component)
        self.channels, self.downscale = self.latent_shape()

    @classmethod
    def sizes_in(cls, file: Checkpoint, config: Mapping[str, Any]) -> dict[str, Any]:
        """Return the settings that give a VAE with this config the file's widths and depths.

        If the config can't take them there are none, and the tensors are refused as they are read.
        """
        if config.get("_class_name") == "AutoencoderTiny":
            firsts = {half: file.shape_of(f"{half}.layers.0") for half in ("encoder", "decoder")}
            return {f"{half}_block_out_channels": [s[0]] * 4 for half, s in firsts.items() if s}
        encoder = _levels(file, "encoder.down_blocks.{}.resnets.{}")
        encoder = encoder or _levels(file, "encoder.down.{}.block.{}")
        # Each list starts at the pixels. diffusers numbers the decoder's levels from the latents.
        decoder = _levels(file, "decoder.up_blocks.{}.resnets.{}")[::-1]
        decoder = decoder or _levels(file, "decoder.up.{}.block.{}")
        widths, own = ([level[0] for level in half] for half in (encoder or decoder, decoder))
        levels = len(config.get("block_out_channels", range(4)))  # which set the latents' size
        groups = config.get("norm_num_groups", _GROUPS)
        if not len(widths) == len(own) == levels or any(n % groups for n in (*widths, *own)):
            return {}
        sizes = {"block_out_channels": widths, "layers_per_block": len(decoder[0]) - 1}
        return sizes | ({"decoder_block_out_channels": own} if cls.has_decoder_widths else {})

    @property
    def is_tiny(self) -> bool:
        return self.component.class_name == "AutoencoderTiny"

    def latent_shape(self) -> tuple[int, int]:
        """Return a latent's channels, and its side in pixels."""
        return self.config.latent_channels, 1 << (len(self.config.block_out_channels) - 1)

    def make_skeleton(self) -> Module:
        if self.component.class_name not in self.class_names:
            raise self.unsupported(f"the class {self.component.class_name}")
        return self.diffusers_skeleton(self.component.class_name)

    def stored_names(self, name: str) -> list[str]:
        renamed = (
            name.replace(f".{new}.", f".{old}.") for new, old in _OLD_ATTENTION_NAMES.items()
        )
        return [name, *renamed]

    def other_names(self, name: str) -> list[Alias]:
        levels = len(self.config.block_out_channels)
        upwards = {f".up_blocks.{level}.": f".up.{levels - 1 - level}." for level in range(levels)}
        return [Alias(replaced(name, _ORIGINAL_NAMES | upwards))]

    def interface(self) -> dict[str, int]:
        return {"channels": self.channels, "downscale": self.downscale}

    def resnet(self, layers: Layers, block: Module, x: str) -> str:
        return blocks.resnet(layers, block, x)

    def attention(self, layers: Layers, module: Module, x: str) -> str:
        return blocks.map_attention(layers, module, x)

    def resnets(self, layers: Layers, block: Module, x: str) -> str:
        for resnet in block.resnets:
            x = self.resnet(layers, resnet, x)
        return x

    def middle(self, layers: Layers, block: Module, x: str) -> str:
        x = self.resnet(layers, block.resnets[0], x)
        if block.attentions[0] is not None:
            x = self.attention(layers, block.attentions[0], x)
        return self.resnet(layers, block.resnets[1], x)


class VaeDecoder(Vae):
    foreign_prefixes = ("encoder.", "quant_conv.")
    methods = FLOATS | CALIBRATED
    reference = TorchReference(_run_decoder, cropped=_middle_latents)
    latents_input = "latent_sample"
    # These are a tenth of the work, and most of the error where sums are in fp16 too, as on WebGPU.
    kept_from_fp16 = (
        "post_quant_conv",
        *(f"decoder.{name}" for name in ("conv_in", "mid_block", "up_blocks.0.resnets")),
    )

    def emit(self, layers: Layers, sizes: Sizes) -> None:
        x = layers.graph.input("latent_sample", sizes.latents(self.channels))
        x = self.decode(layers, x)
        layers.graph.output("sample", x, sizes.pixels(self.pixel_channels, self.downscale))

    def decode(self, layers: Layers, x: str) -> str:
        vae, decoder = self.skeleton, self.skeleton.decoder
        if layers.graph.for_cuda and not self.is_tiny:
            x = self._after_reserving(layers, x)
        x = layers.enter(x)
        if self.is_tiny:
            x = layers.op("Mul", layers.op("Tanh", layers.op("Div", x, 3.0)), 3.0)
            x = layers.op("Sub", layers.op("Mul", _tiny(layers, decoder.layers, x), 2.0), 1.0)
        else:
            if vae.post_quant_conv is not None:
                x = layers.conv(vae.post_quant_conv, x)
            x = self.middle(layers, decoder.mid_block, layers.conv(decoder.conv_in, x))
            for block in decoder.up_blocks:
                x = blocks.upsample(layers, block, self.resnets(layers, block, x))
            x = layers.group_norm(decoder.conv_norm_out, x, silu=True)
            x = layers.conv(decoder.conv_out, x)
        return layers.leave(x)

    def _after_reserving(self, layers: Layers, latents: str) -> str:
        """Return the same latents, by way of a block as large as the decoder's largest map.

        CUDA's arena then starts with a region that every map fits in. It would otherwise grow with
        the maps, and leave a gigabyte in regions that the last ones can't use.
        """
        widths = self.config.get("decoder_block_out_channels") or self.config.block_out_channels
        width = max(widths[:2])
        copies = max(width * self.downscale**2 // self.channels, 1)
        with layers.graph.scope("reserve", precise=True):
            return layers.op("Gather", layers.op("Expand", latents, [copies, 1, 1, 1, 1]), 0)


class VaeEncoder(Vae):
    methods = FLOATS | PACKED
    foreign_prefixes = ("decoder.", "post_quant_conv.")
    reference = TorchReference(_run_encoder, {"sample": uniform(-1, 1)})
    upcasts: ClassVar[bool] = True  # if its config doesn't say

    def __init__(self, component: Component) -> None:
        super().__init__(component)
        # It needs fp32's precision, and not only its range: SDXL's is off by 3% in bf16, and on
        # WebGPU by 8% in fp16.
        if self.config.get("force_upcast", self.upcasts) and not self.is_tiny:
            self.methods = EXACT

    def emit(self, layers: Layers, sizes: Sizes) -> None:
        x = self.encode(layers, layers.graph.input("sample", sizes.pixels(3, self.downscale)))
        layers.graph.output("latent_parameters", x, sizes.latents(2 * self.channels))

    def encode(self, layers: Layers, pixels: str) -> str:
        """Return the latents' mean, and in as many more channels their log variance."""
        vae, encoder, x = self.skeleton, self.skeleton.encoder, layers.enter(pixels)
        if self.is_tiny:
            x = _tiny(layers, encoder.layers, layers.op("Div", layers.op("Add", x, 1.0), 2.0))
            log_variance = layers.op("Expand", _TINY_LOG_VARIANCE, layers.graph.shape(x))
            x = layers.op("Concat", x, log_variance, axis=layers.channel_axis)
        else:
            x = layers.conv(encoder.conv_in, x)
            for block in encoder.down_blocks:
                x = blocks.downsample(layers, block, self.resnets(layers, block, x))
            x = self.middle(layers, encoder.mid_block, x)
            x = layers.group_norm(encoder.conv_norm_out, x, silu=True)
            x = layers.conv(encoder.conv_out, x)
            if vae.quant_conv is not None:
                x = layers.conv(vae.quant_conv, x)
        return layers.leave(x)


def mean_latents(encoder: Vae, module: Module, pixels: torch.Tensor) -> torch.Tensor:
    """Run an encoder's reference, and return what the decoder takes."""
    (encoded,) = encoder.reference.run(module, {"sample": pixels}).values()
    return encoded[:, : encoder.channels].contiguous()


def _levels(file: Checkpoint, resnet: str) -> list[list[int]]:
    """Return the width of each resnet in each level, given a resnet's name with both numbers."""

    def widths(level: int) -> list[int]:
        shapes = (file.shape_of(f"{resnet.format(level, n)}.norm2") for n in itertools.count())
        return [shape[0] for shape in itertools.takewhile(bool, shapes)]

    return list(itertools.takewhile(bool, map(widths, itertools.count())))


def _tiny(layers: Layers, module: Module, x: str) -> str:
    match type(module).__name__:
        case "Sequential":
            with layers.inside(module):
                for child in module:
                    x = _tiny(layers, child, x)
            return x
        case "Conv2d":
            return layers.conv(module, x)
        case "ReLU":
            return layers.activation("relu", x)
        case "Upsample":
            return layers.upsample(x)
        case "Identity":
            return x
        case _:  # AutoencoderTinyBlock
            paths = (_tiny(layers, module.conv, x), _tiny(layers, module.skip, x))
            return layers.activation("relu", layers.op("Add", *paths))
