"""FLUX.2-klein: a two-stream transformer that is conditioned on three of Qwen3's layers."""

import math
import re
from collections.abc import Sequence

from PIL import Image

from ortdiffusion.arrays import Size, Tensors
from ortdiffusion.errors import InputError, ModelError
from ortdiffusion.runtime.adapters.keys import Naming
from ortdiffusion.runtime.model import Model
from ortdiffusion.runtime.models.family import Canvas, Conditions, Family, Prompt, References
from ortdiffusion.runtime.models.two_stream import black_forest_names, token_conditions

_FRAMES_APART = 10
# A reference's limits, as diffusers has them.
_LARGEST_AREA, _LEAST_SIDE, _MOST_ASPECT = 1024 * 1024, 64, 8
_SIDE_MULTIPLE = 16
_KLEIN_KV = re.compile(r"(klein|9b)kv|(?<![a-z])kv(cache)?(?![a-z])", re.IGNORECASE)


def is_klein_kv(name: str) -> bool:
    """Return whether a name is that of klein's KV version, which no tensor or config shows."""
    return bool(_KLEIN_KV.search(name))


# Black Forest Labs' names for the layers.
_ENDS = {
    "time_in.in_layer": "time_guidance_embed.timestep_embedder.linear_1",
    "time_in.out_layer": "time_guidance_embed.timestep_embedder.linear_2",
    "double_stream_modulation_img.lin": "double_stream_modulation_img.linear",
    "double_stream_modulation_txt.lin": "double_stream_modulation_txt.linear",
    "single_stream_modulation.lin": "single_stream_modulation.linear",
}
_DOUBLE = {
    "img_mlp.0": "ff.linear_in",
    "img_mlp.2": "ff.linear_out",
    "txt_mlp.0": "ff_context.linear_in",
    "txt_mlp.2": "ff_context.linear_out",
}
_SINGLE = {"linear1": "attn.to_qkv_mlp_proj", "linear2": "attn.to_out"}


def _encode(model: Model, prompt: Prompt) -> Tensors:
    ids, _ = prompt.token_ids(model, "text_encoder")
    return model.encode("text_encoder", ids, None)


def _conditions(model: Model, embeds: list[Tensors], canvas: Canvas) -> Conditions:
    sources = model.manifest.parts[model.denoiser].sources
    # A merged LoRA is listed with a colon and its scale, and says nothing about the model.
    kv = next((name for name in sources if ":" not in name and is_klein_kv(name)), None)
    if kv and canvas.references:
        raise ModelError(
            f"{model.folder.name} was exported from {kv}, FLUX.2-klein's KV version, whose "
            "attention for references and masks isn't supported. To edit images, export "
            "black-forest-labs/FLUX.2-klein-9B.",
            field="reference" if canvas.request.reference else "mask",
        )
    rows = [{"encoder_hidden_states": row["prompt_embeds"]} for row in embeds]
    return token_conditions(model, rows, canvas, lambda number: _FRAMES_APART * number)


def _shrunk(image: Image.Image) -> Size:
    scale = min(math.sqrt(_LARGEST_AREA / math.prod(image.size)), 1)
    return Size(*(int(side * scale) for side in image.size))


def _cropped(size: Size) -> Size:
    return Size(*(side - side % _SIDE_MULTIPLE for side in size))


def _fit(image: Image.Image) -> Image.Image:
    short, long = sorted(image.size)
    if short < _LEAST_SIDE or long > _MOST_ASPECT * short:
        raise InputError(
            f"A reference is {image.width} x {image.height}. Give one whose sides are at least "
            f"{_LEAST_SIDE} pixels, and neither over {_MOST_ASPECT} times the other."
        )
    whole = _shrunk(image)
    width, height = _cropped(whole)
    left, top = (whole.width - width) // 2, (whole.height - height) // 2
    image = image.resize(whole, Image.Resampling.LANCZOS)
    return image.crop((left, top, left + width, top + height))


def _size(images: Sequence[Image.Image]) -> Size:
    return _cropped(_shrunk(images[0]))


FLUX2 = Family(
    "flux2",
    _encode,
    _conditions,
    latent_patch=2,
    references=References(_fit, _size, includes_source=True),
)
FLUX2_NAMING = Naming(
    title="FLUX.2",
    mark=r"(double|single)_stream_modulation|single_transformer_blocks_\d+_attn_to_(qkv_mlp|out$)"
    r"|transformer_blocks_\d+_ff(_context)?_linear_",
    spellings=black_forest_names(_ENDS, _DOUBLE, _SINGLE),
    proportions={r"single_blocks_\d+_linear1": 9, r"double_blocks_\d+_(img|txt)_mlp_0": 6},
)
