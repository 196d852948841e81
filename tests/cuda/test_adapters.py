"""What add-ons, and the branches of DoRAs and LyCORIS' kinds, ask of the card."""

import pytest

from ortdiffusion import upscale
from tests.cuda.test_steps import FOR_CUDA, HALF, follow
from tests.support import controlnets, ip_adapters, lycoris, oracle, upscalers, z_controlnets
from tests.support.paths import DEMO_SOURCE
from tests.support.pictures import photo


def test_they_add_no_copy_to_a_step(card, unproven):
    lycoris.write_mixed("a.safetensors", oracle.load(DEMO_SOURCE))
    image, step = follow(card, unproven(DEMO_SOURCE, **FOR_CUDA), width=88, lora="a.safetensors")
    assert (step["copy to card"], step["copy to host"], step["replay"]) == (2, 1, 3)
    assert not image["recorded copy to card"] + image["recorded copy to host"]


@pytest.mark.parametrize("options", [HALF, FOR_CUDA], ids=str)
def test_a_controlnets_residuals_stay_on_the_card(card, small, unproven, options):
    control = {"controlnet": unproven(small(controlnets.write), **options)}
    control["control_image"] = controlnets.hint(size=(64, 96))
    image, step = follow(card, unproven(small("sd15"), **options), sampler="euler", **control)
    # The latents and the timestep go to each of the two networks.
    assert (step["copy to card"], step["copy to host"], step["replay"]) == (4, 1, 4)
    assert not image["recorded copy to card"] + image["recorded copy to host"]


def test_an_ip_adapter_adds_no_copy_to_a_step(card, small, unproven):
    adapter = {"ip_adapter": unproven(small(ip_adapters.write) / "demo.bin", slim=False, **HALF)}
    image, step = follow(card, unproven(DEMO_SOURCE, **FOR_CUDA), ip_image=photo(9, 9), **adapter)
    assert (step["copy to card"], step["copy to host"], step["replay"]) == (2, 1, 3)
    assert not image["recorded copy to card"] + image["recorded copy to host"]


def test_z_images_hints_stay_on_the_card(card, small, unproven):
    model, control = (
        unproven(small(write), slim=False, **HALF)
        for write in (z_controlnets.write_base, z_controlnets.writer("2.1"))
    )
    _, step = follow(card, model, controlnet=control, control_image=photo(64, 96))
    assert step["copy to host"] == 1


@pytest.mark.parametrize("options", [HALF, FOR_CUDA], ids=str)
def test_only_tiles_cross_for_an_upscaler(card, small, unproven, options):
    folder = unproven(small(upscalers.write), slim=False, **options)
    copies = []
    for tiles in (2, 3):  # their difference leaves out what starting the provider copies
        with card.counting() as events:
            upscale(photo(200 * tiles, 40), folder, provider="cuda")
        copies.append(events["copy to host"])
    assert copies[1] - copies[0] == 1 and events["convolution on tensor cores"]
