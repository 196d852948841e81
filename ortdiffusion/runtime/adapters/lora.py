"""LoRA files (Hu et al. 2021), matched to a model's layers."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ortdiffusion.errors import InputError
from ortdiffusion.runtime.adapters.keys import UNSUPPORTED_KINDS, Key, parse_key, spellings
from ortdiffusion.runtime.adapters.tensor_file import TensorFile
from ortdiffusion.runtime.arrays import Array, Tensors

MAX_LORA_BYTES = 4 * 10**9
_BY_PROMPT_WIDTH = {768: "SD 1.x", 1024: "SD 2", 2048: "SDXL", 1280: "SDXL's refiner"}
_BY_NAME = {
    "FLUX": r"(double|single|single_transformer)_blocks",
    "Z-Image": r"layers_\d+_(attention|feed_forward)",
    "Stable Diffusion": r"(down|up|input|output)_blocks",
}


class Factors(NamedTuple):
    """`up @ down` is added to the layer's weight, flattened."""

    down: Array
    up: Array


Shapes: TypeAlias = Mapping[str, Mapping[str, Sequence[int]]]  # of weights, by part and layer
Lora: TypeAlias = dict[str, dict[str, Factors]]  # by part and layer
_Groups: TypeAlias = dict[tuple[str | None, str], Tensors]  # by a key's part and layer


class Scaled(NamedTuple):
    lora: Lora
    scale: float
    text_scale: float


def read_lora(path: str, shapes: Shapes, text_encoders: Collection[str]) -> Lora:
    file = TensorFile(path, "LoRA", MAX_LORA_BYTES)
    keys = _parsed_keys(file)
    tensors, known = file.read(), spellings(shapes, text_encoders)
    groups: _Groups = defaultdict(dict)
    for name, key in keys.items():
        groups[key.part, key.layer][key.tensor] = tensors[name]
    if unknown := [name for name, key in keys.items() if (key.part, key.layer) not in known]:
        reason = f"{len(unknown)} of its {len(keys)} keys match no layer, such as {unknown[0]}"
        raise _mismatch(file.name, reason, groups)

    lora: Lora = defaultdict(dict)
    config = _peft_config(file)
    for spelling, group in groups.items():
        part, layers = known[spelling]
        down, up = _factors(file.name, spelling[1], group)
        outputs, *inputs = shapes[part][layers[0]]
        if (len(up), down.shape[1]) != (outputs * len(layers), math.prod(inputs)):
            sizes = f"{len(up)} x {down.shape[1]}, not {outputs} x {math.prod(inputs)}"
            raise _mismatch(file.name, f"its {layers[0]} is {sizes}", groups)
        if "alpha" in group:
            gain = group["alpha"].item() / len(down)
        else:
            gain = _metadata_gain(file.name, config, part, layers[0], len(down))
        for layer, rows in zip(layers, np.split(up * gain, len(layers)), strict=True):
            if layer in lora[part]:
                raise InputError(f"{file.name} has {layer} under two names. Get the file again.")
            lora[part][layer] = Factors(down, rows)
    return dict(lora)


def stack(loras: Iterable[Scaled], text_encoders: Collection[str]) -> Lora:
    """Combine scaled LoRAs into one, whose rank at each layer is the sum of theirs."""
    pieces: dict[tuple[str, str], list[Factors]] = defaultdict(list)
    for lora, scale, text_scale in loras:
        for part, layers in lora.items():
            if gain := text_scale if part in text_encoders else scale:
                for layer, (down, up) in layers.items():
                    pieces[part, layer].append(Factors(down, up if gain == 1 else up * gain))
    stacked: Lora = defaultdict(dict)
    for (part, layer), each in sorted(pieces.items()):
        downs, ups = zip(*each, strict=True)
        stacked[part][layer] = Factors(np.vstack(downs), np.hstack(ups)) if each[1:] else each[0]
    return dict(stacked)


def _parsed_keys(file: TensorFile) -> dict[str, Key]:
    for kind, pattern in UNSUPPORTED_KINDS.items():
        if any(re.search(pattern, name) for name in file.keys):
            raise InputError(f"{file.name} is a {kind}, which isn't supported. Use a plain LoRA.")
    # Embeddings that the web UI would offer along with it.
    names = [name for name in file.keys if not name.startswith("bundle_emb.")]
    keys = {name: key for name in names if (key := parse_key(name))}
    if not keys:
        raise InputError(
            f"{file.name} holds no LoRA. A checkpoint goes to `ortdiffusion export`, and a "
            "textual inversion to --embedding."
        )
    if others := [name for name in names if name not in keys]:
        raise InputError(
            f"{file.name} has keys that match nothing, such as {others[0][:200]}. Use a plain LoRA."
        )
    return keys


def _factors(file: str, layer: str, group: Tensors) -> Factors:
    down, up = (group.get(name, np.empty(0)) for name in ("down", "up"))
    is_whole = min(down.ndim, up.ndim) >= 2 and down.size and up.size == len(up) * len(down) > 0
    if not is_whole or ("alpha" in group and group["alpha"].size != 1):
        raise InputError(f"In {file}, the factors of {layer} don't pair up. Get the file again.")
    return Factors(down.reshape(len(down), -1), up.reshape(len(up), -1))


def _peft_config(file: TensorFile) -> Any:
    try:
        return json.loads(file.metadata.get("lora_adapter_metadata", "{}"))
    except (ValueError, RecursionError):
        return None


def _metadata_gain(file: str, config: Any, part: str, layer: str, rank: int) -> float:
    """Return alpha over the rank, from the file's metadata, where diffusers keeps it."""
    try:
        own = (config.get(f"{part}.alpha_pattern") or {}).items()
        alphas = (alpha for end, alpha in own if f".text_model.{layer}".endswith(f".{end}"))
        if (alpha := next(alphas, config.get(f"{part}.lora_alpha"))) is None:
            return 1.0
        return float(alpha) / (math.sqrt(rank) if config.get(f"{part}.use_rslora") else rank)
    except (AttributeError, TypeError, ValueError):
        raise InputError(f"The settings in {file} are damaged. Get the file again.") from None


def _mismatch(file: str, reason: str, groups: _Groups) -> InputError:
    keys = (g["down"] for (_, n), g in groups.items() if n.endswith("attn2_to_k") and "down" in g)
    families = [_BY_PROMPT_WIDTH.get(down.shape[-1]) for down in keys if down.ndim]
    families += [f for f, p in _BY_NAME.items() if any(re.match(p, name) for _, name in groups)]
    guess = next((f" It seems made for {family}." for family in families if family), "")
    return InputError(
        f"{file} doesn't fit this model: {reason}.{guess} Use a LoRA of the model's own family."
    )
