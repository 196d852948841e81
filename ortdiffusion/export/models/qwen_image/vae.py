"""Qwen-Image 2.1's VAE: a video VAE that sees one frame, in RGBA."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from ortdiffusion.export.layers import Layers, Module
from ortdiffusion.export.networks import Sizes
from ortdiffusion.export.networks.reference import TorchTensors
from ortdiffusion.export.networks.vae import Vae, VaeDecoder, VaeEncoder
from ortdiffusion.export.precision.methods import FP32_ONLY, PACKED
from ortdiffusion.export.sources.checkpoint import Checkpoint
from ortdiffusion.export.sources.matching import Alias, replaced
from ortdiffusion.export.sources.presets import QWEN_IMAGE_LICENCE
from ortdiffusion.export.sources.source import Component

_RGBA = 4
_WAN_NAMES = {
    ".norm1.": ".residual.0.",
    ".conv1.": ".residual.2.",
    ".norm2.": ".residual.3.",
    ".conv2.": ".residual.6.",
    ".conv_shortcut.": ".shortcut.",
    ".mid_block.resnets.0.": ".middle.0.",
    ".mid_block.attentions.0.": ".middle.1.",
    ".mid_block.resnets.1.": ".middle.2.",
    ".conv_in.": ".conv1.",
    ".norm_out.": ".head.0.",
    ".conv_out.": ".head.2.",
    "post_quant_conv.": "conv2.",
    "quant_conv.": "conv1.",
}


def _run_decoder(module: Module, inputs: TorchTensors) -> TorchTensors:
    return {"sample": module.decode(inputs["latent_sample"][:, :, None]).sample[:, :, 0]}


def _run_encoder(module: Module, inputs: TorchTensors) -> TorchTensors:
    return {"latent_sample": module.encode(inputs["sample"][:, :, None]).latent_dist.mean[:, :, 0]}


class QwenImageVae(Vae):
    class_names = ("AutoencoderKLQwenImage21",)
    licence = QWEN_IMAGE_LICENCE
    methods = FP32_ONLY | PACKED
    free_keys = (
        "attn_scales base_dim decoder_base_dim dim_mult dropout latents_mean latents_std "
        "num_res_blocks scale_factor_temporal temperal_downsample z_dim"
    )
    file_mark, first_layer = r"\.gamma$", "decoder.conv1"
    pixel_channels = _RGBA
    odd_sizes = Sizes(batch=2, latent_height=5, latent_width=3)

    def __init__(self, component: Component) -> None:
        super().__init__(component)
        if self.downscale != self.config.scale_factor_spatial:
            raise self.unsupported(f"dim_mult={self.config.dim_mult}")
        modules = dict(self.skeleton.named_modules())
        # These act only from the second frame on.
        self.unread_prefixes = tuple(f"{name}." for name in modules if name.endswith("time_conv"))
        self.foreign_prefixes += self.unread_prefixes
        for module in modules.values():
            if hasattr(module, "_padding"):  # which the library adds in a step of its own
                module.padding = module._padding[::-2]

    @classmethod
    def sizes_in(cls, file: Checkpoint, config: Mapping[str, Any]) -> dict[str, Any]:
        first = file.shape_of("encoder.conv_in", "encoder.conv1")
        last = file.shape_of("decoder.conv_out", "decoder.head.2")
        if not (first and last[1:]):
            return {}
        return {"base_dim": first[0], "decoder_base_dim": last[1] // config.get("dim_mult", [1])[0]}

    def latent_shape(self) -> tuple[int, int]:
        return self.config.z_dim, 1 << (len(self.config.dim_mult) - 1)

    def other_names(self, name: str) -> list[Alias]:
        side = "down" if name.startswith("encoder.") else "up"
        levels = {
            f"{side}_blocks.": f"{side}samples.",
            "resnets.": f"{side}samples.",
            # In Wan's code, a level's resampler follows its resnets in one list.
            "downsampler.": f"downsamples.{self.config.num_res_blocks}.",
            "upsampler.": f"upsamples.{self.config.num_res_blocks + 1}.",
        }
        return [Alias(replaced(name, _WAN_NAMES | levels))]

    def resnet(self, layers: Layers, block: Module, x: str) -> str:
        with layers.inside(block):
            skip = x if block.in_dim == block.out_dim else layers.conv(block.conv_shortcut, x)
            h = _normed_conv(layers, block.norm1, block.conv1, x)
            return layers.op("Add", skip, _normed_conv(layers, block.norm2, block.conv2, h))

    def attention(self, layers: Layers, module: Module, x: str) -> str:
        with layers.inside(module):
            h = layers.to_tokens(layers.pixel_norm(module.norm, x), module.dim)
            query, key, value = layers.chunks(layers.linear(module.to_qkv, h), [module.dim] * 3)
            h = layers.linear(module.proj, layers.attention(query, key, value, 1, module.dim))
            return layers.op("Add", x, layers.to_map(h, module.dim, layers.sides(x)))


class QwenImageVaeDecoder(QwenImageVae, VaeDecoder):
    reference = replace(VaeDecoder.reference, run=_run_decoder)

    def decode(self, layers: Layers, x: str) -> str:
        decoder = self.skeleton.decoder
        x = layers.enter(x)
        x = layers.conv(decoder.conv_in, layers.conv(self.skeleton.post_quant_conv, x))
        x = self.middle(layers, decoder.mid_block, x)
        for block in decoder.up_blocks:
            h = self.resnets(layers, block, x)
            if block.upsampler is not None:
                with layers.inside(block.upsampler):
                    h = layers.upsampled_conv(block.upsampler.resample[1], h, None)
                    h = layers.op("Add", h, _repeated(layers, block.avg_shortcut, x))
            x = h
        x = layers.leave(_normed_conv(layers, decoder.norm_out, decoder.conv_out, x))
        return layers.op("Clip", x, -1.0, 1.0)


class QwenImageVaeEncoder(QwenImageVae, VaeEncoder):
    """The encoder gives only the mean, since its pipeline never samples."""

    reference = replace(VaeEncoder.reference, run=_run_encoder)
    upcasts = False  # its pipeline runs it in the transformer's type

    def emit(self, layers: Layers, sizes: Sizes) -> None:
        encoder = self.skeleton.encoder
        x = layers.enter(layers.graph.input("sample", sizes.pixels(_RGBA, self.downscale)))
        x = layers.conv(encoder.conv_in, x)
        for block in encoder.down_blocks:
            shortcut, x = _averaged(layers, block.avg_shortcut, x), self.resnets(layers, block, x)
            if block.downsampler is not None:
                x = layers.conv(block.downsampler.resample[1], x, pads=[0, 0, 1, 1])
            x = layers.op("Add", x, shortcut)
        x = self.middle(layers, encoder.mid_block, x)
        x = _normed_conv(layers, encoder.norm_out, encoder.conv_out, x)
        x = layers.leave(layers.conv(self.skeleton.quant_conv, x))
        mean = layers.op("Slice", x, [0], [self.channels], [1])
        layers.graph.output("latent_sample", mean, sizes.latents(self.channels))


def _normed_conv(layers: Layers, norm: Module, conv: Module, x: str) -> str:
    return layers.conv(conv, layers.activation("silu", layers.pixel_norm(norm, x)))


def _repeated(layers: Layers, shortcut: Module, x: str) -> str:
    """Repeat channels to fill a map of twice the size. Of the frames that makes, the last stays."""
    sources = np.arange(shortcut.in_channels).repeat(shortcut.repeats)
    sources = sources.reshape(shortcut.out_channels, shortcut.factor_t, -1)[:, -1]
    x = layers.op("Gather", layers.leave(x), sources.ravel(), axis=1)
    return layers.enter(layers.op("DepthToSpace", x, blocksize=shortcut.factor_s, mode="CRD"))


def _averaged(layers: Layers, shortcut: Module, x: str) -> str:
    """Average groups of channels, frames and neighbours. A frame before the image is zeros."""
    op, side, frames = layers.op, shortcut.factor_s, shortcut.factor_t
    grid = np.indices((shortcut.in_channels, frames, side**2))
    channel, frame, place = grid.reshape(3, shortcut.out_channels, -1)
    shares = (frame == frames - 1) / shortcut.group_size
    with layers.inside(shortcut):
        x = op("SpaceToDepth", layers.leave(x), blocksize=side) if side > 1 else layers.leave(x)
        groups = op("Gather", x, place * shortcut.in_channels + channel, axis=1)
        sums = op("ReduceSum", op("Mul", groups, shares[..., None, None]), [2], keepdims=0)
        return layers.enter(sums)
