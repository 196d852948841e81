"""Textual inversion against diffusers."""

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from ortdiffusion import Pipeline
from tests.support import oracle
from tests.support.measures import relative_error
from tests.support.paths import DEMO_SOURCE

REQUEST = {"seed": 1, "steps": 3}


def vectors(count, width, seed=0):
    return torch.randn(count, width, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize(("file", "key"), [("Zorp", "emb_params"), ("learned_embeds", "zorp")])
def test_several_vectors_in_both_prompts(demo, file, key):
    save_file({key: vectors(3, 64).half()}, f"{file}.safetensors")
    save_file({"<blip>": vectors(1, 64, 1)[0]}, "other.safetensors")
    stock = oracle.load(DEMO_SOURCE)
    stock.load_textual_inversion({"zorp": vectors(3, 64).half().float()})
    stock.load_textual_inversion("other.safetensors")
    files = [f"{file}.safetensors", "other.safetensors"]
    result = demo.generate("a zorp, dog", negative="<blip> cat", embedding=files, **REQUEST)
    oracle.assert_matches(result, stock)
    plain = demo.generate(result.request, embedding=())
    assert relative_error(result.latents, plain.latents) > 0.01


def test_both_of_sdxls_encoders(small, exported):
    both = {"clip_l": vectors(2, 32), "clip_g": vectors(2, 32, 1)}
    save_file(both, "zorp.safetensors")
    stock = oracle.load(small("sdxl"))
    for key, number in (("clip_l", ""), ("clip_g", "_2")):
        modules = {name: getattr(stock, name + number) for name in ("text_encoder", "tokenizer")}
        stock.load_textual_inversion(both[key], token="zorp", **modules)
    # With the published configs' end id, transformers would pool at the new token.
    encoder = stock.text_encoder_2
    getattr(encoder, "text_model", encoder).eos_token_id = stock.tokenizer_2.eos_token_id
    pipe = Pipeline(exported(small("sdxl")), provider="cpu")
    result = pipe.generate("a zorp dog", embedding="zorp.safetensors", **REQUEST)
    oracle.assert_matches(result, stock)

    # diffusers' trainer writes a file for each encoder.
    for number, values in enumerate(both.values()):
        save_file({"zorp": values}, f"{number}.safetensors")
    apart = pipe.generate(result.request, embedding=["0.safetensors", "1.safetensors"])
    assert np.array_equal(apart.latents, result.latents)
    with pytest.raises(ValueError, match="each of this model's text encoders"):
        pipe.generate(result.request, embedding="0.safetensors")

    refined = Pipeline(exported(small("sdxl")), refiner=exported(small("refiner")), provider="cpu")
    assert refined.generate(result.request, refiner_start=0.5).refiner == "refiner"
