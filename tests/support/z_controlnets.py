"""A small Z-Image with enough layers to steer, and ControlNets in each published layout."""

import functools

import diffusers

from tests.support import oracle
from tests.support.checkpoints import write_network, write_z_image
from tests.support.configs import Z_IMAGE

_SIZES = {"dim": 96, "n_heads": 3, "n_kv_heads": 3, "n_refiner_layers": 2}
_VERSION_2 = {"control_in_dim": 33, "control_refiner_layers_places": [0, 1]}
_OWN_REFINER = _VERSION_2 | {"add_control_noise_refiner": "control_noise_refiner"}
_LAYOUTS = {
    "1.0": {"control_in_dim": 16, "control_layers_places": [0, 3]},
    "2.0": _VERSION_2
    | {"add_control_noise_refiner": "control_layers", "control_layers_places": [0, 2, 3]},
    "2.1": _OWN_REFINER | {"control_layers_places": [0, 1, 3]},
    "lite": _OWN_REFINER | {"control_layers_places": [0, 2]},
}


def write_base(folder):
    patches = {"all_patch_size": [2], "all_f_patch_size": [1]}
    transformer = Z_IMAGE["transformer"] | _SIZES | patches | {"n_layers": 4}
    write_z_image(folder, Z_IMAGE | {"transformer": transformer})
    return folder


def config_for(version, **changes):
    return {"_class_name": "ZImageControlNetModel"} | _SIZES | _LAYOUTS[version] | changes


def write(version, folder, **changes):
    """The layers that training starts at zero are random too."""
    return write_network(folder, config_for(version, **changes), list(_LAYOUTS).index(version) + 7)


@functools.cache
def writer(version):
    """For the `small` fixture."""
    return lambda folder: write(version, folder)


def pipeline(base, controlnet, task=""):
    """`base` is a folder, or a pipeline whose weights have been changed."""
    stock = base if hasattr(base, "components") else oracle.cached(base)
    module = diffusers.ZImageControlNetModel.from_pretrained(controlnet)
    kind = getattr(diffusers, f"ZImageControlNet{task}Pipeline")
    made = kind(**stock.components, controlnet=module)
    made.set_progress_bar_config(disable=True)
    return made
