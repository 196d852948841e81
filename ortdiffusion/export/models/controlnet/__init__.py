"""The ControlNets of Stable Diffusion 1.x, 2.x and XL."""

import itertools
import logging
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from ortdiffusion.errors import ModelError
from ortdiffusion.export.models.controlnet.networks import ControlNet, HintEncoder
from ortdiffusion.export.models.family import AddOnSource
from ortdiffusion.export.options import ExportOptions
from ortdiffusion.export.sources.checkpoint import Checkpoint
from ortdiffusion.export.sources.source import CONFIG_FILE, Component
from ortdiffusion.manifest import CONTROLNET, HINT_ENCODER, AddOn
from ortdiffusion.options import MODES

log = logging.getLogger(__name__)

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
        self.stated = AddOn(
            "controlnet",
            modes=list(MODES[: network.modes]),
            # As it was trained, and as diffusers runs it.
            skips_negative=bool(network.config.global_pool_conditions),
        )

    @classmethod
    def config_of(cls, file: Checkpoint) -> dict[str, Any] | None:
        for mark, kind in _RELATIVES.items():
            if any(re.search(mark, key) for key in file.tensors):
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
        if (
            not all(blocks)
            or not blocks
            or len(inputs) != 4
            or any(len(each) != 4 for each in hint)
        ):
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
            config["addition_embed_type"], config["addition_time_embed_dim"] = (
                "text_time",
                _XL_ID_WIDTH,
            )
            config["projection_class_embeddings_input_dim"] = added[-1]
        if (
            "shuffle" in file.label.lower()
        ):  # no tensor tells it, so the web UI goes by the name too
            log.info("By its name it is a shuffle ControlNet, so its residuals are pooled.")
            config["global_pool_conditions"] = True
        return config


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
    layers = _count(file, "transformer_layes.{}.")
    sizes = {"num_trans_channel": width, "num_proj_channel": width, "num_trans_layer": layers}
    return {"num_control_type": modes, **sizes}


def _blocks(file: Checkpoint) -> Iterator[list[_Layer]]:
    for block in map("down_blocks.{}.".format, range(_count(file, "down_blocks.{}."))):
        yield [
            _layer(file, f"{block}resnets.{n}.conv2", f"{block}attentions.{n}.")
            for n in range(_count(file, block + "resnets.{}."))
        ]


def _original_blocks(file: Checkpoint) -> Iterator[list[_Layer]]:
    """Yield the original layout's blocks. It numbers resnets and downsamplers straight through."""
    places = map("input_blocks.{}.".format, range(1, _count(file, "input_blocks.{}.")))
    for is_downsampler, run in itertools.groupby(places, lambda place: file.has(f"{place}0.op.")):
        if not is_downsampler:
            yield [_layer(file, f"{place}0.out_layers.3", f"{place}1.") for place in run]


def _layer(file: Checkpoint, conv: str, transformer: str) -> _Layer:
    return _Layer(next(iter(file.shape_of(conv)), 0), _depth(file, transformer))


def _depth(file: Checkpoint, start: str) -> int | None:
    return _count(file, start + "transformer_blocks.{}.") if file.has(f"{start}proj_in.") else None


def _hint_strides(file: Checkpoint) -> Iterator[tuple[int, ...]]:
    """Yield the shapes of the hint's convolutions that halve it, which are every second one."""
    for number in itertools.count(1, 2):
        names = (f"input_hint_block.{2 * number + 2}", f"controlnet_cond_embedding.blocks.{number}")
        if not (shape := file.shape_of(*names)):
            return
        yield shape


def _prompt_width(file: Checkpoint, is_xl: bool) -> int:
    """Return the width of the prompts. It tells the model, and so the number of heads."""
    keys = (each for key, each in file.tensors.items() if key.endswith("attn2.to_k.weight"))
    width = next((each.shape[-1] for each in keys), _XL_PROMPTS if is_xl else _SD1_PROMPTS)
    if width not in (_SD1_PROMPTS, _SD2_PROMPTS, _XL_PROMPTS):
        raise ModelError(
            f"{file.label} reads prompts of {width} channels, so its layout is unknown. Put it in "
            "a folder with its config.json, and export that."
        )
    return width


def _count(file: Checkpoint, numbered: str) -> int:
    return next(number for number in itertools.count() if not file.has(numbered.format(number)))
