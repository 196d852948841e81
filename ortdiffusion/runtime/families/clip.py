"""A prompt as CLIP's states: of any length, weighted, and from the layer that is asked for."""

import logging

import numpy as np

from ortdiffusion.errors import InputError
from ortdiffusion.runtime.arrays import Array, Tensors
from ortdiffusion.runtime.model.model import Layer, Model
from ortdiffusion.runtime.text import weighting
from ortdiffusion.runtime.text.tokenizer import Token

log = logging.getLogger(__name__)

MAX_CHUNKS = 200
MAX_WEIGHT = 100


def encode(model: Model, prompt: str, weighted: bool, layer: Layer) -> Tensors:
    """Return the encoders' states side by side, and SDXL's pooled embedding."""
    parts, words = model.parts_with("prompt"), model.adapters.embeddings
    if words:
        prompt = weighting.with_literal_names(prompt, words[parts[0]].words, weighted)
    passages = weighting.parse(prompt, weighted)
    if not all(abs(each.weight) <= MAX_WEIGHT for passage in passages for each in passage):
        raise InputError(
            f"The prompt's brackets give a weight beyond {MAX_WEIGHT}. Use weights near 1, "
            "or --no-weighting to take brackets literally."
        )
    if weighted and (syntax := weighting.unsupported_syntax(prompt)):
        log.warning("The web UI's %r isn't supported, and is read as words.", syntax[:80])
    tokenizers = [model.tokenizer(part) for part in parts]
    is_static = model.manifest.static is not None
    rows = [model.tokenizer(part).chunks(passages, is_static, words.get(part)) for part in parts]
    count = max(map(len, rows))
    if count > MAX_CHUNKS:
        raise InputError(f"The prompt takes {count} chunks, and {MAX_CHUNKS} is the most. Cut it.")
    states = []
    for part, tokenizer, chunks in zip(parts, tokenizers, rows, strict=True):
        chunks += [tokenizer.row([])] * (count - len(chunks))  # SDXL's two split "!" differently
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
