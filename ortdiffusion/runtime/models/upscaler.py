"""Enlarging an image: with an upscaler's export, a tile at a time, or between hires's passes."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import product

import numpy as np
from PIL import Image

from ortdiffusion.aliases import RESIZERS
from ortdiffusion.arrays import Array, Size
from ortdiffusion.errors import OutOfMemoryError
from ortdiffusion.imaging.colour import value_range, with_hidden_colour_filled
from ortdiffusion.messages import option
from ortdiffusion.runtime.model import Model
from ortdiffusion.runtime.tiles import spans_with_margins

log = logging.getLogger(__name__)

LANCZOS, LATENT = RESIZERS
# These count the pixels that the network works on, each of which is `side_multiple` wide.
TILE = 256
MARGIN = 16  # around a tile: the network sees it, and its result is dropped
_SMALLEST_TILE = 48
_LARGEST_RESULT = 1024  # of a tile. ESRGAN's last layers hold 256 bytes for each of its pixels.
_LUMA = (0.299, 0.587, 0.114)  # as Pillow turns a colour grey


@dataclass(frozen=True)
class Enlarger:
    """The step between hires's passes, on images or, if `is_latent`, on latents."""

    model: Model
    size: Size  # that it enlarges to
    latent_patch: int  # as in `Family`
    is_latent: bool
    upscaler: Model | None

    def image(self, image: Image.Image) -> Image.Image:
        if self.upscaler:
            image = upscaled(self.upscaler, image)
        return image.resize(self.size, Image.Resampling.LANCZOS)

    def latents(self, latents: Array) -> Array:
        """Return the latents resized bilinearly, as the web UI's "Latent" does."""
        patch, (channels, height, width) = self.latent_patch, self.model.latent_shape(self.size)
        # Neighbours that share one latent are laid side by side first, or they would be mixed up.
        squares = latents.reshape(-1, patch, patch, *latents.shape[2:]).transpose(0, 3, 1, 4, 2)
        planes = squares.reshape(len(squares), latents.shape[2] * patch, -1).astype(np.float32)
        size = (width * patch, height * patch)
        resized = (Image.fromarray(p).resize(size, Image.Resampling.BILINEAR) for p in planes)
        large: Array = np.stack(list(map(np.asarray, resized)))
        squares = large.reshape(-1, height, patch, width, patch).transpose(0, 2, 4, 1, 3)
        return squares.reshape(1, channels, height, width)


def scale_of(model: Model) -> int:
    return model.manifest.parts[_part(model)].interface["scale"]


def upscaled(
    model: Model, image: Image.Image, on_progress: Callable[[int, int], object] | None = None
) -> Image.Image:
    """Enlarge an image in L, LA, RGB, RGBA or I;16, and keep that mode.

    `on_progress` gets the number of tiles done, and of all.
    """
    if has_alpha := image.mode in ("LA", "RGBA"):
        colours = with_hidden_colour_filled(image.convert("RGBA"))
    else:
        colours = image if image.mode == "I;16" else image.convert("RGB")
    multiple = model.manifest.parts[_part(model)].interface["side_multiple"]
    tile = max(min(TILE, _LARGEST_RESULT // (scale_of(model) * multiple)), _SMALLEST_TILE)
    while True:
        try:
            result = _in_tiles(model, colours, tile, multiple, on_progress or (lambda *_: None))
            break
        except OutOfMemoryError as error:
            tile = min(tile, -(-max(image.size) // multiple)) * 2 // 3
            if tile < _SMALLEST_TILE:
                raise OutOfMemoryError(
                    "There isn't enough memory to run the upscaler, even in small tiles. Free "
                    f"some, or use a compact upscaler or another {option('provider')}."
                ) from error
        log.warning("The upscaler ran out of memory: trying again in smaller tiles.")
        model.pool.unload()
    if image.mode in ("L", "LA"):  # a network may tint it
        result = result.convert("L")
    if has_alpha:  # Lanczos would ring, and so leave a faint halo
        result.putalpha(image.getchannel("A").resize(result.size, Image.Resampling.BICUBIC))
    return result


def _in_tiles(
    model: Model, image: Image.Image, tile: int, multiple: int, report: Callable[[int, int], object]
) -> Image.Image:
    scale, levels = scale_of(model), np.atleast_3d(np.asarray(image))
    run = partial(_run_grey, *value_range(levels)) if image.mode == "I;16" else _run
    # As Real-ESRGAN pads. Pasting then cuts off what the padding became.
    padding = [(0, -side % multiple) for side in levels.shape[:2]]
    levels = np.pad(levels, [*padding, (0, 0)], "reflect")
    sides = (side // multiple for side in levels.shape[:2])
    tiles = list(product(*(spans_with_margins(side, tile, MARGIN, multiple) for side in sides)))
    result = Image.new(image.mode, (image.width * scale, image.height * scale))
    report(0, len(tiles))
    for done, ((rows, kept_rows), (columns, kept_columns)) in enumerate(tiles, 1):
        piece = run(model, levels[rows, columns])
        kept = piece[_within(rows, kept_rows, scale), _within(columns, kept_columns, scale)]
        result.paste(Image.fromarray(kept), (kept_columns.start * scale, kept_rows.start * scale))
        report(done, len(tiles))
    return result


def _run(model: Model, levels: Array) -> Array:
    values = _network(model, levels / np.float32(255))
    return np.asarray((values.clip(0, 1) * 255).round(), np.uint8)


def _run_grey(black: float, white: float, model: Model, levels: Array) -> Array:
    """Enlarge 16-bit grey. The network sees its range as the full one, as it was trained on."""
    shares = ((levels.astype(np.float32) - black) / (white - black)).repeat(3, axis=2)
    values = _network(model, shares).clip(0, 1) @ _LUMA
    return np.asarray((black + values * (white - black)).round(), np.uint16)


def _network(model: Model, shares: Array) -> Array:
    image = shares.transpose(2, 0, 1)[None]
    large: Array = model.run(_part(model), {"image": image})["upscaled"][0]
    return large.transpose(1, 2, 0)


def _within(tile: slice, kept: slice, scale: int) -> slice:
    return slice((kept.start - tile.start) * scale, (kept.stop - tile.start) * scale)


def _part(model: Model) -> str:
    return model.manifest.with_role("upscale")[0]
