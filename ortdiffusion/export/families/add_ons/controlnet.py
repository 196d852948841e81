"""The ControlNets of Stable Diffusion 1.x, 2.x and XL."""

from typing import Any

from ortdiffusion.export.families.add_ons.add_on import AddOnSource
from ortdiffusion.export.families.add_ons.controlnet_files import (
    implied_config,
    own_tensors,
    union_sizes,
)
from ortdiffusion.export.networks.add_ons.controlnet import ControlNet, HintEncoder
from ortdiffusion.export.options import ExportOptions
from ortdiffusion.export.sources.source import CONFIG_FILE, Component
from ortdiffusion.export.sources.weights.checkpoint import Checkpoint
from ortdiffusion.manifest import CONTROLNET, HINT_ENCODER, AddOn
from ortdiffusion.request import MODES


class UNetControlNet(AddOnSource):
    class_names = ControlNet.class_names

    def __init__(self, component: Component, options: ExportOptions) -> None:
        component = _with_union_sizes(component)
        network = ControlNet(component)
        self.networks = {HINT_ENCODER: HintEncoder(component), CONTROLNET: network}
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
        return implied_config(file)


def _with_union_sizes(component: Component) -> Component:
    """Return it with a config that says what only a union's tensors tell."""
    source = component.source
    if source.single_file:
        file = source.weights[""] = own_tensors(source.weights[""])
    elif component.config.get("addition_embed_type"):  # only SDXL has unions
        ControlNet(component)  # which refuses what it can before the download
        file = Checkpoint.open(component.label, component.weight_files())
    else:
        return component
    source.edits[CONFIG_FILE] = source.edits.get(CONFIG_FILE, {}) | union_sizes(file)
    return Component(source)
