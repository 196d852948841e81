"""What the branches of DoRAs and LyCORIS' kinds ask of the card."""

from tests.cuda.test_steps import FOR_CUDA, follow
from tests.support import lycoris, oracle
from tests.support.paths import DEMO_SOURCE


def test_they_add_no_copy_to_a_step(card, unproven):
    lycoris.write_mixed("a.safetensors", oracle.load(DEMO_SOURCE))
    image, step = follow(card, unproven(DEMO_SOURCE, **FOR_CUDA), width=88, lora="a.safetensors")
    assert (step["copy to card"], step["copy to host"], step["replay"]) == (2, 1, 3)
    assert not image["recorded copy to card"] + image["recorded copy to host"]
