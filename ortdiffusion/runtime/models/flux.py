"""FLUX.1: a two-stream transformer that is conditioned on T5's states and CLIP's pooled one."""

from collections.abc import Sequence

import numpy as np
from PIL import Image

from ortdiffusion.arrays import Size, Tensors
from ortdiffusion.interop.prompts import Fragment
from ortdiffusion.messages import warn
from ortdiffusion.runtime.adapters.keys import Naming
from ortdiffusion.runtime.model import Model
from ortdiffusion.runtime.models.family import Canvas, Conditions, Family, Prompt, References
from ortdiffusion.runtime.models.two_stream import black_forest_names, token_conditions

_CLIP, _T5 = "text_encoder", "text_encoder_2"
_MOST_SHOWN = 20  # characters in a warning
# The sizes that Kontext was trained at, from the tallest to the widest.
_SHORT_SIDES = (672, 688, 720, 752, 800, 832, 880, 944)
_SIDES = (*_SHORT_SIDES, 1024, 1104, 1184, 1248, 1328, 1392, 1456, 1504, 1568)
_SIZES = list(map(Size, _SIDES, reversed(_SIDES)))
_SIDE_MULTIPLE = 16
_MOST_STRETCH = 1.2  # more than lies between any two neighbours among those sizes

# Black Forest Labs' names for the layers.
_ENDS = {
    "time_in.in_layer": "time_text_embed.timestep_embedder.linear_1",
    "time_in.out_layer": "time_text_embed.timestep_embedder.linear_2",
    "guidance_in.in_layer": "time_text_embed.guidance_embedder.linear_1",
    "guidance_in.out_layer": "time_text_embed.guidance_embedder.linear_2",
    "vector_in.in_layer": "time_text_embed.text_embedder.linear_1",
    "vector_in.out_layer": "time_text_embed.text_embedder.linear_2",
}
_DOUBLE = {
    "img_mod.lin": "norm1.linear",
    "img_mlp.0": "ff.net.0.proj",
    "img_mlp.2": "ff.net.2",
    "txt_mod.lin": "norm1_context.linear",
    "txt_mlp.0": "ff_context.net.0.proj",
    "txt_mlp.2": "ff_context.net.2",
    "processor.qkv_lora1": "attn.to_q attn.to_k attn.to_v",
    "processor.qkv_lora2": "attn.add_q_proj attn.add_k_proj attn.add_v_proj",
    "processor.proj_lora1": "attn.to_out.0",
    "processor.proj_lora2": "attn.to_add_out",
}
_SINGLE = {
    "modulation.lin": "norm.linear",
    "linear1": "attn.to_q attn.to_k attn.to_v proj_mlp",
    "linear2": "proj_out",
    "processor.qkv_lora": "attn.to_q attn.to_k attn.to_v",
    "processor.proj_lora": "proj_out",
}


def _encode(model: Model, prompt: Prompt) -> Tensors:
    pooled = model.encode(_CLIP, _clip_ids(model, prompt.text), None)["pooler_output"]
    states = model.encode(_T5, _t5_ids(model, prompt), None)
    return states | {"pooled_prompt_embeds": pooled}


def _clip_ids(model: Model, text: str) -> tuple[int, ...]:
    """Return as much as fits in one row. The rest needs no warning, since T5 reads it."""
    tokenizer, words = model.tokenizer(_CLIP), model.adapters.embeddings.get(_CLIP)
    tokens = list(tokenizer.tokens(Fragment(text), words))
    return tuple(token.id for token in tokenizer.row(tokens))


def _t5_ids(model: Model, prompt: Prompt) -> tuple[int, ...]:
    tokenizer, (ids, _) = model.tokenizer(_T5), prompt.token_ids(model, _T5)
    unknown = tokenizer.encode("<unk>")[-1]
    characters = dict.fromkeys(prompt.text) if unknown in ids else ()
    if unread := "".join(c for c in characters if unknown in tokenizer.encode(c)):
        warn(f"T5 has no tokens for {unread[:_MOST_SHOWN]!r}, so it can't read them.", prompt.field)
    return ids


def _conditions(model: Model, embeds: list[Tensors], canvas: Canvas) -> Conditions:
    (prompt,) = embeds  # no model of this family takes a negative one
    row = {
        "encoder_hidden_states": prompt["prompt_embeds"],
        "pooled_projections": prompt["pooled_prompt_embeds"],
    }
    if model.recipe.conditioning.guidance_embedding_width:
        row["guidance"] = np.array([canvas.request.guidance], np.float32)
    return token_conditions(model, [row], canvas, lambda number: number)


def _size(images: Sequence[Image.Image]) -> Size:
    """Return the trained size of the nearest shape. diffusers rounds the sides down first."""
    width, height = (side - side % _SIDE_MULTIPLE or side for side in images[0].size)
    return min(_SIZES, key=lambda size: abs(width / height - size.width / size.height))


def _fit(image: Image.Image) -> Image.Image:
    size = _size([image])
    stretch = (image.width * size.height) / (image.height * size.width)
    if max(stretch, 1 / stretch) > _MOST_STRETCH:
        warn(
            f"The reference is stretched from {image.width} x {image.height} to {size.width} x "
            f"{size.height}, the nearest size that Kontext knows. Crop it to that shape first."
        )
    return image.resize(size, Image.Resampling.LANCZOS)


FLUX = Family(
    "flux", _encode, _conditions, references=References(_fit, _size, includes_source=True)
)
FLUX_NAMING = Naming(
    title="FLUX.1",
    mark=r"(double|single)_blocks_\d+_(img_mod|txt_mod|modulation|processor)_"
    r"|single_transformer_blocks_\d+_(attn_to_[qkv]$|proj_|norm_linear)",
    spellings=black_forest_names(_ENDS, _DOUBLE, _SINGLE),
    proportions={r"single_blocks_\d+_linear1": 7, r"double_blocks_\d+_(img|txt)_mlp_0": 4},
    # These replace the norms' weights, and widen the first layer for a control image.
    unsupported={"a control LoRA, as FLUX.1's Canny and Depth are": r"(key|query)_norm\.scale$"},
)
