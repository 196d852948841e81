"""The sizes that a VAE's tensors show. A single file has no config, and borrows another VAE's."""

import itertools
from collections.abc import Mapping
from typing import Any

from ortdiffusion.export.sources.checkpoint import Checkpoint

_GROUPS = 32  # diffusers' default for a group norm, which no tensor shows


def vae_sizes(file: Checkpoint, config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings that give a VAE with this config the file's widths and depths.

    If the config can't take them there are none, and the tensors are refused as they are read.
    """
    match config.get("_class_name"):
        case "AutoencoderTiny":
            return _tiny_sizes(file)
        case "AutoencoderKLQwenImage21":
            return _qwen_image_sizes(file, config)
        case name:
            return _kl_sizes(file, config, may_differ=name == "AutoencoderKLFlux2")


def _kl_sizes(file: Checkpoint, config: Mapping[str, Any], may_differ: bool) -> dict[str, Any]:
    """`may_differ` says that the decoder has a setting for widths of its own."""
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
    return sizes | ({"decoder_block_out_channels": own} if may_differ else {})


def _levels(file: Checkpoint, resnet: str) -> list[list[int]]:
    """Return the width of each resnet in each level, given a resnet's name with both numbers."""

    def widths(level: int) -> list[int]:
        shapes = (file.shape_of(f"{resnet.format(level, n)}.norm2") for n in itertools.count())
        return [shape[0] for shape in itertools.takewhile(bool, shapes)]

    return list(itertools.takewhile(bool, map(widths, itertools.count())))


def _tiny_sizes(file: Checkpoint) -> dict[str, Any]:
    firsts = {half: file.shape_of(f"{half}.layers.0") for half in ("encoder", "decoder")}
    return {f"{half}_block_out_channels": [each[0]] * 4 for half, each in firsts.items() if each}


def _qwen_image_sizes(file: Checkpoint, config: Mapping[str, Any]) -> dict[str, Any]:
    first = file.shape_of("encoder.conv_in", "encoder.conv1")
    last = file.shape_of("decoder.conv_out", "decoder.head.2")
    if not (first and last[1:]):
        return {}
    return {"base_dim": first[0], "decoder_base_dim": last[1] // config.get("dim_mult", [1])[0]}
