"""Stable Diffusion 1.x, 2.x and XL: a UNet that is conditioned on CLIP's states."""

import itertools
import re
from collections.abc import Collection, Iterator
from functools import partial
from operator import itemgetter

import numpy as np

from ortdiffusion.arrays import Array, Tensors
from ortdiffusion.errors import InputError, about
from ortdiffusion.interop import prompts
from ortdiffusion.messages import option, warn
from ortdiffusion.runtime.adapters.keys import Naming, Spelling
from ortdiffusion.runtime.model import Layer, Model
from ortdiffusion.runtime.models.controlnet import UNetControlNets
from ortdiffusion.runtime.models.family import (
    Canvas,
    Conditions,
    Family,
    Prompt,
    check_static_length,
)
from ortdiffusion.runtime.models.ip_adapter import IpAdapters
from ortdiffusion.runtime.tokenizer import Token

MAX_CHUNKS = 200
MAX_WEIGHT = 100
_XL_CLIP_SKIP = 2  # as it was trained
# Sabour et al. 2024, table 3
_AYS = (14.615, 6.475, 3.861, 2.697, 1.886, 1.396, 0.963, 0.652, 0.399, 0.152, 0.029)
_XL_AYS = (14.615, 6.315, 3.771, 2.181, 1.342, 0.862, 0.555, 0.380, 0.234, 0.113, 0.029)

_ORIGINAL_UNET = {
    "conv_in": "input_blocks.0.0",
    "conv_norm_out": "out.0",
    "conv_out": "out.2",
    "time_embedding.cond_proj": "time_embed.cond_proj",
    "time_embedding.linear_1": "time_embed.0",
    "time_embedding.linear_2": "time_embed.2",
    "add_embedding.linear_1": "label_emb.0.0",
    "add_embedding.linear_2": "label_emb.0.2",
}
_ORIGINAL_RESNET = {
    "norm1": "in_layers.0",
    "conv1": "in_layers.2",
    "norm2": "out_layers.0",
    "conv2": "out_layers.3",
    "time_emb_proj": "emb_layers.1",
    "conv_shortcut": "skip_connection",
}
_IN_BLOCK = re.compile(r"(?:(down|up)_blocks\.(\d+)|mid_block)\.(\w+)\.(\d+)\.(.+)")


def _encode(model: Model, prompt: Prompt) -> Tensors:
    skipped = (prompt.request.clip_skip or 1) - model.recipe.conditioning.clip_layers_removed
    return _embeds(model, prompt, Layer(max(skipped, 1), is_normed=True))


def _encode_xl(model: Model, prompt: Prompt) -> Tensors:
    layer = Layer(max(prompt.request.clip_skip or 0, _XL_CLIP_SKIP), is_normed=False)
    return _embeds(model, prompt, layer)


def _embeds(model: Model, prompt: Prompt, layer: Layer) -> Tensors:
    """Return the encoders' states side by side, and SDXL's pooled embedding."""
    text, weighted = prompt.text, prompt.request.weighting
    parts, words = model.parts_with("prompt"), model.adapters.embeddings
    tokenizers, is_static = {p: model.tokenizer(p) for p in parts}, bool(model.manifest.static)
    if words:
        text = prompts.with_literal_names(text, words[parts[0]].words, weighted)
    with about(prompt.field):
        passages = prompts.parse(text, weighted)
        if not all(abs(piece.weight) <= MAX_WEIGHT for passage in passages for piece in passage):
            raise InputError(
                f"The prompt's brackets give a weight beyond {MAX_WEIGHT}. Use weights near 1, "
                f"or {option('weighting', False)} to take brackets literally."
            )
        if weighted and (syntax := prompts.unsupported_syntax(text)):
            warn(f"The web UI's {syntax[:80]!r} isn't supported, and is read as words.")
        rows = {p: tokenizers[p].chunks(passages, is_static, words.get(p)) for p in parts}
        if (count := max(map(len, rows.values()))) > MAX_CHUNKS:
            raise InputError(
                f"The prompt takes {count} chunks, and {MAX_CHUNKS} is the most. Cut it."
            )
    states = []
    for part, chunks in rows.items():
        chunks += [tokenizers[part].row([])] * (count - len(chunks))  # SDXL's split "!" differently
        outputs = [model.encode(part, tuple(t.id for t in chunk), layer) for chunk in chunks]
        scaled = [_weighted(o["states"], chunk) for o, chunk in zip(outputs, chunks, strict=True)]
        states.append(np.concatenate(scaled, axis=1))
    embeds = {"prompt_embeds": np.concatenate(states, axis=-1)}
    if parts[-1] == "text_encoder_2":
        embeds["pooled_prompt_embeds"] = outputs[0]["text_embeds"]
    return embeds


def _weighted(states: Array, chunk: list[Token]) -> Array:
    """Scale each token and restore the chunk's mean, as the web UI's "Original" emphasis does."""
    weights = np.array([token.weight for token in chunk], np.float32)[:, None]
    if (weights == 1).all():
        return states
    scaled: Array = states * weights
    mean = float(scaled.mean(dtype=np.float64))
    return scaled * (float(states.mean(dtype=np.float64)) / mean) if mean else scaled


def _conditions(model: Model, embeds: list[Tensors], canvas: Canvas) -> Conditions:
    rows = [{"encoder_hidden_states": row["prompt_embeds"]} for row in embeds]
    return _for_unet(model, rows, canvas.request.guidance)


def _conditions_xl(model: Model, embeds: list[Tensors], canvas: Canvas) -> Conditions:
    # Of embeddings supplied for the base model, the refiner reads the second encoder's.
    width = model.manifest.parts[model.denoiser].interface["encoder_hidden_states"]
    # The original size and the crop's corner, then the target size or an aesthetic score.
    sides, scores = [*canvas.size[::-1]], model.recipe.conditioning.aesthetic_scores
    rows = [
        {
            "encoder_hidden_states": np.ascontiguousarray(row["prompt_embeds"][..., -width:]),
            "text_embeds": row["pooled_prompt_embeds"],
            "time_ids": np.array([[*sides, 0, 0, *([scores[n]] if scores else sides)]], np.float32),
        }
        for n, row in enumerate(embeds)
    ]
    return _for_unet(model, rows, canvas.request.guidance)


def _for_unet(model: Model, rows: list[Tensors], guidance: float) -> Conditions:
    check_static_length(model, rows)
    if width := model.recipe.conditioning.guidance_embedding_width:
        embedding = _guidance_embedding(guidance, width)
        rows = [row | {"timestep_cond": embedding} for row in rows]
    return Conditions(rows, _inputs, itemgetter("out_sample"), may_batch=True)


def _inputs(x: Array, timestep: float) -> Tensors:
    return {"sample": x, "timestep": np.array([timestep], np.float32)}


def _guidance_embedding(scale: float, width: int) -> Array:
    """Return the input that tells a latent consistency model its guidance (Luo et al. 2023)."""
    half = width // 2
    # Angles reach thousands, so each rounding to float32 has to fall where diffusers' does.
    decay = np.float32(np.log(10000)) / np.float32(half - 1)
    exponents = np.arange(half, dtype=np.float32) * -decay
    frequencies = np.exp(exponents, dtype=np.float64).astype(np.float32)
    angles = np.float32(scale - 1) * np.float32(1000) * frequencies
    return np.concatenate([np.sin(angles), np.cos(angles), np.zeros(width % 2, np.float32)])[None]


def original_name(layer: str, layers: Collection[str]) -> str | None:
    """Return a UNet layer's name in Stability AI's code, and so in a single-file checkpoint."""
    if (match := _IN_BLOCK.fullmatch(layer)) is None:
        return _ORIGINAL_UNET.get(layer)
    side, block, group, index, rest = match.groups()
    is_attention = group == "attentions"
    if group == "resnets":
        rest = _ORIGINAL_RESNET.get(rest, rest)
    if side is None:
        return f"middle_block.{2 * int(index) + is_attention}.{rest}"
    # Each side's resnets are numbered straight through, and so is each downsampler.
    ends = [0]
    for level in range(int(block) + 1):
        resnets = (f"{side}_blocks.{level}.resnets.{n}.conv1" for n in itertools.count())
        count = len(list(itertools.takewhile(layers.__contains__, resnets)))
        ends.append(ends[-1] + count + (side == "down"))
    first, end = ends[-2:]
    if group == "downsamplers":
        return f"input_blocks.{end}.0.op"
    if group == "upsamplers":
        place = 1 + (f"up_blocks.{block}.attentions.0.proj_in" in layers)
        return f"output_blocks.{end - 1}.{place}.conv"
    number = first + int(index) + (side == "down")
    return f"{'input' if side == 'down' else 'output'}_blocks.{number}.{int(is_attention)}.{rest}"


def _spellings(layers: Collection[str]) -> Iterator[Spelling]:
    return (Spelling(name, [layer]) for layer in layers if (name := original_name(layer, layers)))


_ADD_ONS = {"controlnet": UNetControlNets, "ip-adapter": IpAdapters}
_with_unet = partial(Family, has_prompt_syntax=True, add_ons=_ADD_ONS)
SD = _with_unet("sd", _encode, _conditions, ays_sigmas=_AYS)
SDXL = _with_unet("sdxl", _encode_xl, _conditions_xl, ays_sigmas=_XL_AYS)
STABLE_DIFFUSION_NAMING = Naming(
    title="Stable Diffusion",
    mark=r"(down|up|input|output)_blocks|mid(dle)?_block",
    spellings=_spellings,
    by_prompt_width={768: "SD 1.x", 1024: "SD 2", 2048: "SDXL", 1280: "SDXL's refiner"},
)
