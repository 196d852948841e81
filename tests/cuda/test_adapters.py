"""What add-ons, and the branches of DoRAs and LyCORIS' kinds, ask of the card."""

import pytest

from tests.cuda.test_steps import FOR_CUDA, HALF, follow
from tests.support import controlnets, lycoris, oracle
from tests.support.paths import DEMO_SOURCE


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
