"""Z-Image: a transformer that is conditioned on Qwen3's states."""

import re
from collections.abc import Collection, Iterator

import numpy as np

from ortdiffusion.arrays import Array, Tensors
from ortdiffusion.errors import InputError
from ortdiffusion.runtime.adapters.keys import Naming, Spelling
from ortdiffusion.runtime.model import Model
from ortdiffusion.runtime.models.family import Canvas, Conditions, Family, Prompt
from ortdiffusion.runtime.models.z_controlnet import ZImageControlNets
from ortdiffusion.runtime.sampling.schedules import FLOW_TIMESTEPS

# Other trainers' names for the layers.
_OTHER_NAMES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"\.attention\.to_out\.0$", ".attention.out"),
        (r"\.attention\.to_out\.0$", ".attention.to_out"),
        (r"\.attention\.norm_([qk])$", r".attention.\1_norm"),
        (r"^all_(x_embedder|final_layer)\.2-1", r"\1"),
        (r"^(all_\w+)\.2-1", r"\1.2_1"),
    )
]


def _encode(model: Model, prompt: Prompt) -> Tensors:
    ids, length = prompt.token_ids(model, "text_encoder")
    embeds = model.encode("text_encoder", ids, None)["prompt_embeds"]
    return {"prompt_embeds": embeds[:, :length]}  # without a static encoder's padding


def _conditions(model: Model, embeds: list[Tensors], canvas: Canvas) -> Conditions:
    captions = [padded_caption(model, row["prompt_embeds"], "prompt_embeds") for row in embeds]
    # Its time runs from noise at 0 to the image at 1, so its velocity points the other way.
    return Conditions(captions, _inputs, lambda outputs: -outputs["sample"][:, :, 0])


def _inputs(x: Array, timestep: float) -> Tensors:
    time = (FLOW_TIMESTEPS - np.array([timestep], np.float32)) / FLOW_TIMESTEPS
    return {"latent_model_input": x[:, :, None], "timestep": time}


def padded_caption(model: Model, embeds: Array, name: str) -> Tensors:
    """Return the embeddings as the input `name`, with what a static graph needs besides."""
    length = embeds.shape[1]
    if static := model.manifest.static:
        if (spare := static.sequence_length - length) < 0:
            raise InputError(
                f"This export reads {static.sequence_length} tokens. Give it fewer.",
                field="prompt_embeds",
            )
        embeds = np.pad(embeds, [(0, 0), (0, spare), (0, 0)])
    if model.manifest.parts[model.denoiser].takes_prompt_length:
        return {name: embeds, "prompt_length": np.array([length], np.int32)}
    return {name: embeds}


def _spellings(layers: Collection[str]) -> Iterator[Spelling]:
    for layer in layers:
        if layer.endswith(".attention.to_q"):
            for fused in ("qkv", "to_qkv"):
                yield Spelling(layer.removesuffix("to_q") + fused, [layer[:-1] + e for e in "qkv"])
        for pattern, replacement in _OTHER_NAMES:
            if pattern.search(layer):
                yield Spelling(pattern.sub(replacement, layer), [layer])


Z_IMAGE = Family(
    "z-image", _encode, _conditions, neutral_guidance=0, add_ons={"controlnet": ZImageControlNets}
)
Z_IMAGE_NAMING = Naming(
    title="Z-Image", mark=r"layers_\d+_(attention|feed_forward)", spellings=_spellings
)
