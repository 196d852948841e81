"""Small ControlNets with random weights, and diffusers' pipelines around them."""

import functools

import diffusers
import numpy as np
from PIL import Image

from tests.support import oracle
from tests.support.checkpoints import write_network
from tests.support.configs import SMALL
from tests.support.paths import write_json
from tests.support.single_files import tensors_in

_UNET_ONLY = ("_class_name", "up_block_types", "sample_size", "time_cond_proj_dim")


def config_for(model, **changes):
    unet = {name: v for name, v in SMALL[model][1]["unet"].items() if name not in _UNET_ONLY}
    own = {"_class_name": "ControlNetModel", "conditioning_embedding_out_channels": [4, 4, 8, 8]}
    return unet | own | changes


def write(folder, model="sd15", seed=1, **changes):
    """The layers that training starts at zero are random too."""
    return write_network(folder, config_for(model, **changes), seed)


def write_union(folder, modes=6):
    """As published, its config is a plain ControlNet's."""
    width = SMALL["sdxl"][1]["unet"]["block_out_channels"][0]
    sizes = {"num_trans_channel": width, "num_proj_channel": width, "num_trans_head": 2}
    write(folder, "sdxl", 3, _class_name="ControlNetUnionModel", num_control_type=modes, **sizes)
    write_json(folder / "config.json", config_for("sdxl", num_trans_head=2))
    return folder


def write_sdxl(folder):
    return write(folder, "sdxl", 2)


def write_second(folder):
    return write(folder, seed=4)


@functools.cache
def load(folder):
    if (tasks := tensors_in(folder).get("task_embedding")) is None:
        return diffusers.ControlNetModel.from_pretrained(folder)
    modes, width = tasks.shape
    sizes = {"num_control_type": modes, "num_trans_channel": width, "num_proj_channel": width}
    return diffusers.ControlNetUnionModel.from_pretrained(folder, **sizes)


def pipeline(model, *controlnets, task=""):
    """`task` is "", "Img2Img" or "Inpaint"."""
    modules = list(map(load, controlnets))
    components = dict(oracle.cached(model).components)
    name = "StableDiffusionXL" if "text_encoder_2" in components else "StableDiffusion"
    name += f"ControlNet{'Union' * ('Union' in type(modules[0]).__name__)}{task}Pipeline"
    components |= {} if "XL" in name else {"requires_safety_checker": False}
    made = getattr(diffusers, name)(**components, controlnet=modules if modules[1:] else modules[0])
    made.set_progress_bar_config(disable=True)
    return made


def hint(seed=0, size=(72, 56)):
    """Blocks of colour, so that a swapped channel or side shows."""
    blocks = np.random.default_rng(seed).integers(0, 256, (5, 6, 3), np.uint8)
    return Image.fromarray(blocks).resize(size, Image.Resampling.NEAREST)
