"""Masked attention at every alignment of its queries and keys, on which CUDA's kernel depends."""

import numpy as np
import pytest

from ortdiffusion import Pipeline
from ortdiffusion.manifest import cache_names
from tests.cuda.test_steps import HALF, Z_EXPORTS, kernels
from tests.support import flux, flux2, qwen_image
from tests.support.pictures import photo

FULL = {"precision": "fp32"}
# In fp32, CUTLASS's kernel needs a multiple of 16 queries, and 256 queries or keys.
LONG = 256
ONE_STEP = {"seed": 1, "steps": 1, "width": 64, "height": 64}


@pytest.mark.parametrize("options", [FULL, *Z_EXPORTS], ids=str)
def test_qwen_images_text_after_a_cache_of_any_length(card, small, unproven, options):
    folder = unproven(small(qwen_image.write), slim=False, **options)
    with Pipeline(folder, provider="cuda") as pipe:
        model = pipe._model
        widths = model.manifest.parts["transformer"].interface
        inputs = {
            "hidden_states": np.zeros((1, widths["hidden_states"], 2, 2)),
            "encoder_hidden_states": np.zeros((1, 16, widths["encoder_hidden_states"])),
            "timestep": np.zeros(1),
            "position": np.zeros(1),
            "keep": np.zeros(1),
        }
        for rows in range(LONG, LONG + 8):
            past = np.zeros((1, rows, widths["past"]), np.float32)
            cache = dict.fromkeys(cache_names("past", widths["blocks"]), past)
            with card.counting() as events:
                model.run("transformer", inputs | cache)
            assert kernels(events, "attention_kernel_batched")


def test_an_edit_with_two_references_takes_any_prompt(small, unproven, monkeypatch):
    monkeypatch.setattr("ortdiffusion.runtime.models.qwen_image._AREA", 64 * 64)
    with Pipeline(unproven(small(qwen_image.write), slim=False, **HALF), provider="cuda") as pipe:
        for length in range(1, 9):
            result = pipe.generate("7" * length, reference=[photo(64, 64)] * 2, **ONE_STEP)
            assert result.image.size == (64, 64)


@pytest.mark.parametrize("length", range(48, 56))
def test_a_static_qwen_image_of_any_length_is_recorded(card, small, unproven, length):
    sizes = {"static": True, "width": 64, "height": 64, "sequence_length": length}
    folder = unproven(small(qwen_image.write), slim=length == 55, **sizes, **HALF)
    with Pipeline(folder, provider="cuda") as pipe, card.counting() as events:
        pipe.generate("a dog", **ONE_STEP | {"steps": 4})
    assert events["replay"] and kernels(events, "attention_kernel_batched")
    assert not events["recorded copy to card"] + events["recorded copy to host"]


@pytest.mark.parametrize("options", [FULL, HALF], ids=str)
@pytest.mark.parametrize(
    "source",
    ["sdxl", "z-image", flux.write, flux2.write, qwen_image.write],
    ids=["sdxl", "z-image", "flux", "flux2", "qwen-image"],
)
def test_each_text_encoder_at_any_length(card, small, unproven, source, options):
    with Pipeline(unproven(small(source), slim=False, **options), provider="cuda") as pipe:
        model = pipe._model
        part = model.parts_with("prompt")[-1]  # FLUX.1's first takes only one length
        most = min(model.manifest.parts[part].tokenization.length, LONG + 16)
        for length in range(most - 16, most):
            with card.counting() as events:
                model.run_encoder(part, (1,) * length, None)
            assert kernels(events, "attention_kernel_batched") or kernels(events, "oftmax")


def test_a_static_z_image_pads_any_size_and_prompt_to_a_multiple_of_32(card, z_image, unproven):
    sizes = {"width": 80, "height": 48}  # 15 tokens
    folder = unproven(z_image, slim=False, static=True, sequence_length=64, **sizes, **HALF)
    with Pipeline(folder, provider="cuda") as pipe, card.counting() as events:
        for length in range(1, 9):
            pipe.generate("7" * length, **ONE_STEP | sizes)
    assert kernels(events, "attention_kernel_batched")
