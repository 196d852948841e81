"""Weighted, long and clip-skipped prompts, against embeddings made by hand with transformers."""

import pytest
import torch

from ortdiffusion import Pipeline
from ortdiffusion.errors import InputError
from tests.support import oracle
from tests.support.measures import relative_error
from tests.support.paths import DEMO_SOURCE

OPTIONS = {"seed": 1, "steps": 3}


@torch.no_grad()
def embed(tokenizer, encoder, chunks, skip=1, is_normed=True):
    """Each chunk is a text, and the weights of some of its tokens by their place."""
    rows = []
    for text, weights in chunks:
        ids = tokenizer(text, padding="max_length", max_length=77, return_tensors="pt").input_ids
        states = encoder(ids, output_hidden_states=True).hidden_states[-skip].double()
        if is_normed:
            norm = getattr(encoder, "text_model", encoder).final_layer_norm
            states = norm(states.float()).double()
        mean = states.mean()
        for place, weight in weights.items():
            states[0, place] *= weight
        rows.append(states * mean / states.mean())
    return torch.cat(rows, 1).float()


def assert_matches(result, stock, **embeddings):
    call = oracle.arguments(result.request) | {"prompt": None, "negative_prompt": None}
    oracle.assert_matches(result, stock, call | embeddings)


@pytest.mark.parametrize(
    ("prompt", "options", "chunks"),
    [
        ("[red] (dog:1.4)", {}, [("red dog", {1: 1 / 1.1, 2: 1.4})]),
        ("[red] (dog:1.4)", {"weighting": False}, [("[red] (dog:1.4)", {})]),
        ("dog", {"clip_skip": 2}, [("dog", {})]),
        ("cat BREAK (blue)", {}, [("cat", {}), ("blue", {1: 1.1})]),
        ("dog " * 75 + "green cat", {}, [("dog " * 75, {}), ("green cat", {})]),
    ],
    ids=["weights", "literal", "clip-skip", "break", "long"],
)
def test_the_demo(demo, prompt, options, chunks):
    stock = oracle.cached(DEMO_SOURCE)
    negative = " BREAK ".join(["fox"] * len(chunks))
    result = demo.generate(prompt, negative=negative, **OPTIONS, **options)
    embeds = [
        embed(stock.tokenizer, stock.text_encoder, each, options.get("clip_skip", 1))
        for each in (chunks, [("fox", {})] * len(chunks))
    ]
    assert_matches(result, stock, prompt_embeds=embeds[0], negative_prompt_embeds=embeds[1])


@pytest.mark.parametrize("options", [{}, {"cfg": "if"}])
def test_a_negative_prompt_of_another_length(small, exported, options):
    """Attention gives the same for a prompt as for that prompt twice over."""
    pipe = Pipeline(exported(small("sd15"), **options), provider="cpu")
    short, twice = (
        pipe.generate("cat BREAK blue", negative=negative, **OPTIONS).latents
        for negative in ("fox", "fox BREAK fox")
    )
    assert relative_error(short, twice) < 1e-5


@pytest.mark.parametrize(("clip_skip", "layer"), [(None, 2), (1, 2), (3, 3)])
def test_sdxl(small, exported, clip_skip, layer):
    pipe, stock = Pipeline(exported(small("sdxl")), provider="cpu"), oracle.cached(small("sdxl"))
    result = pipe.generate("(cat:1.2) BREAK blue", clip_skip=clip_skip, **OPTIONS)
    chunks = [("cat", {1: 1.2}), ("blue", {})]
    pairs = ((stock.tokenizer, stock.text_encoder), (stock.tokenizer_2, stock.text_encoder_2))
    states = torch.cat([embed(*pair, chunks, layer, is_normed=False) for pair in pairs], -1)
    pooled = stock.encode_prompt("cat")[2].detach()
    assert_matches(result, stock, prompt_embeds=states, pooled_prompt_embeds=pooled)


def test_a_clip_skip_past_the_first_layer_is_refused(demo):
    with pytest.raises(InputError, match="Lower it by 2"):
        demo.generate("a dog", clip_skip=5)
