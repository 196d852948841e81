"""Reading pictures and masks as the web UI does."""

import re
from collections.abc import Callable

import numpy as np
from PIL import Image, ImageOps

from ortdiffusion.serve.jobs.uploads import resizable
from ortdiffusion.transparency import on_white

STRETCH, CROP, PAD = range(3)
_COARSEST = 2  # the side of the smallest copy that a fill takes its colours from


def as_data_url(text: str) -> str:
    """Most clients send bare base64."""
    return text if re.match(r"(?i)data:|https?:", text) else f"data:,{text}"


def as_rgb(image: Image.Image) -> Image.Image:
    return on_white(resizable(image).convert("RGBA"))


def shaped_like(image: Image.Image, size: tuple[int, int], mode: int) -> Image.Image:
    """Return it at this size: stretched, cropped, or with its edges repeated to fill the rest."""
    if image.size == size:
        return image
    image, lanczos = resizable(image), Image.Resampling.LANCZOS
    if mode != PAD:
        resize: Callable[..., Image.Image] = ImageOps.fit if mode == CROP else Image.Image.resize
        return resize(image, size, lanczos)
    scale = min(side / own for side, own in zip(size, image.size, strict=True))
    width, height = (max(round(side * scale), 1) for side in image.size)
    inner = image.convert("RGBA" if image.has_transparency_data else "RGB")
    pixels = np.asarray(inner.resize((width, height), lanczos))
    spares = (size[1] - height, size[0] - width, 0)
    padded = Image.fromarray(np.pad(pixels, [(n // 2, n - n // 2) for n in spares], "edge"))
    padded.info = inner.info  # a control image still has its colour profile
    return padded


def binary_mask(mask: Image.Image, inverts: bool) -> Image.Image:
    """Return white where to repaint. If the mask has transparency, that is its opaque part."""
    mask = resizable(mask)
    alpha = mask.getchannel("A") if mask.has_transparency_data else None
    if alpha and alpha.getextrema() != (255, 255):
        mask = alpha.point(lambda level: 255 * (level > 128))
    return ImageOps.invert(mask.convert("L")) if inverts else mask.convert("L")


def filled(picture: Image.Image, mask: Image.Image) -> Image.Image:
    """Return the picture with the masked part in the colours that surround it."""
    picture = as_rgb(picture)
    hole = mask.point(lambda level: 255 * (level > 127))
    kept = np.asarray(hole) == 0
    layers = [*(np.asarray(picture) * kept[..., None]).transpose(2, 0, 1), kept]
    colours = _spread([Image.fromarray(each.astype(np.float32)) for each in layers])
    fill = Image.merge("RGB", [each.convert("L") for each in colours])
    return Image.composite(fill, picture, hole)


def _spread(layers: list[Image.Image]) -> list[Image.Image]:
    """Return the colours, from their weighted sums and the weight. Gaps take a coarser copy's."""
    *sums, weight = (np.asarray(each) for each in layers)
    if max(size := layers[0].size) <= _COARSEST:
        total = float(weight.sum())
        around = [np.full_like(each, each.sum() / total if total else 128) for each in sums]
    else:
        coarser = _spread([each.reduce(2) for each in layers])
        around = [np.asarray(each.resize(size, Image.Resampling.BILINEAR)) for each in coarser]
    return [
        Image.fromarray(own + (1 - weight) * far) for own, far in zip(sums, around, strict=True)
    ]
