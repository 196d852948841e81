"""Enlarging an image with an upscaler, a tile at a time, and latents between hires's passes."""

import logging
import os
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from ortdiffusion.aliases import RESIZERS
from ortdiffusion.arrays import Array, Size
from ortdiffusion.errors import InputError, ModelError, OutOfMemoryError, about, check_function
from ortdiffusion.imaging import (
    TIMING_KEYS,
    ImageLike,
    check_format_holds,
    frame_numbers,
    read_frames,
    reading,
)
from ortdiffusion.imaging.colour import value_range, with_hidden_colour_filled
from ortdiffusion.interop.metadata import Metadata
from ortdiffusion.messages import option
from ortdiffusion.options import MAX_SIDE
from ortdiffusion.request import checked_field
from ortdiffusion.runtime.engine.providers import providers_for
from ortdiffusion.runtime.engine.session_pool import (
    Cancellation,
    SessionPool,
    Worker,
    start_provider,
)
from ortdiffusion.runtime.library import locate, read_manifest
from ortdiffusion.runtime.model import Model, check_runs_here, check_threads
from ortdiffusion.runtime.models import family_of
from ortdiffusion.runtime.results import check_format, encoded, save_image
from ortdiffusion.runtime.tiles import with_margins

log = logging.getLogger(__name__)

MAX_ANIMATION_PIXELS = 250 * 10**6  # of all of a result's frames, which are held in memory
LANCZOS, LATENT = RESIZERS
# These count the pixels that the network works on, each of which is `side_multiple` wide.
TILE = 256
MARGIN = 16  # around a tile: the network sees it, and its result is dropped
_SMALLEST_TILE = 48
_LARGEST_RESULT = 1024  # of a tile. ESRGAN's last layers hold 256 bytes for each of its pixels.
_LUMA = (0.299, 0.587, 0.114)  # as Pillow turns a colour grey


@dataclass(frozen=True, eq=False)
class Upscaled:
    """An enlarged image. Its `info` has the original's record and colour profile."""

    image: Image.Image
    scale: int
    # An animation's, each with `duration` and `loop` in its `info`. The first is `image`.
    frames: Sequence[Image.Image] = field(default=(), kw_only=True, repr=False)

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Write the image as PNG, JPEG or WebP, by the extension, with that record and profile."""
        save_image(self.image, Path(path), Metadata.of(self.image), self.frames)
        return Path(path)

    def to_bytes(self, image_format: str = "png") -> bytes:
        """Return what `save` would write, for "png", "jpeg" or "webp"."""
        return encoded(self.image, image_format, Metadata.of(self.image), self.frames)


def upscale(
    image: ImageLike,
    model: str | os.PathLike[str],
    *,
    provider: str = "auto",
    threads: int | None = None,
    kernels: bool = True,
    on_progress: Callable[[int, int], object] | None = None,
    cancel: threading.Event | None = None,
    image_format: str = "png",
) -> Upscaled:
    """Enlarge an image, which is a path or a PIL image, by the upscaler's own scale.

    `model` is the upscaler's export: a folder, a name under `models/` or a hub id. `on_progress`
    is called on another thread, with the tiles done and the total. Setting `cancel` stops the work
    with `CancelledError`. If the `image_format` that you will save in can't hold the image's frames
    or bits, that is refused before any work.
    """
    checked_field("image", image)
    check_function("on_progress", on_progress)
    check_threads(threads)
    check_format(image_format)
    with about("image"), reading(image) as original:
        _check_animation_size(original, len(frame_numbers(original)), 1)
        originals = read_frames(original)
        metadata = Metadata.of(originals[0])
    check_format_holds(originals, image_format)
    upscaler = _open(locate(model, cancel=cancel), provider, threads, kernels)
    scale = _scale_of(upscaler)
    _check_size(originals[0], scale)
    _check_animation_size(originals[0], len(originals), scale)
    frames = _upscaled_frames(upscaler, originals, on_progress, Cancellation(cancel))
    for frame, small in zip(frames, originals, strict=True):
        metadata.put_in(frame)
        frame.info.update((key, small.info[key]) for key in TIMING_KEYS if key in small.info)
    return Upscaled(frames[0], scale, frames=frames if len(frames) > 1 else ())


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
    tile = max(min(TILE, _LARGEST_RESULT // (_scale_of(model) * multiple)), _SMALLEST_TILE)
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


def resized_latents(model: Model, latents: Array, size: Size) -> Array:
    """Return the latents for an image of this size, bilinearly, as the web UI's "Latent" does."""
    patch, (channels, height, width) = family_of(model).latent_patch, model.latent_shape(size)
    # Neighbours that share one latent are laid side by side first, or they would be mixed up.
    squares = latents.reshape(-1, patch, patch, *latents.shape[2:]).transpose(0, 3, 1, 4, 2)
    planes = squares.reshape(len(squares), latents.shape[2] * patch, -1).astype(np.float32)
    sides = (width * patch, height * patch)
    resized = (Image.fromarray(p).resize(sides, Image.Resampling.BILINEAR) for p in planes)
    large: Array = np.stack(list(map(np.asarray, resized)))
    squares = large.reshape(-1, height, patch, width, patch).transpose(0, 2, 4, 1, 3)
    return squares.reshape(1, channels, height, width)


def _open(folder: Path, provider: str, threads: int | None, kernels: bool) -> Model:
    manifest = read_manifest(folder)
    if manifest.kind != "upscaler":
        raise ModelError(
            f"The {manifest.title} {folder.name} isn't an upscaler. `ortdiffusion models` lists "
            "each export with its kind, and `ortdiffusion export FILE.pth` adds an upscaler."
        )
    if provider == "auto":
        provider = manifest.packed_for or provider
    chosen = start_provider(provider, providers_for(manifest.parts.values()), {}, for_qdq=False)
    model = Model(
        folder, manifest, SessionPool(chosen, threads, low_memory=False, allows_kernels=kernels)
    )
    check_runs_here(model)
    return model


@about("image")
def _check_size(image: Image.Image, scale: int) -> None:
    if (longest := max(image.size)) * scale > MAX_SIDE:
        weaker = ", or use an upscaler of a lower scale" if longest <= MAX_SIDE // 2 else ""
        raise InputError(
            f"The result would be {image.width * scale} x {image.height * scale}, and a side can "
            f"have at most {MAX_SIDE} pixels. Crop or shrink the image to {MAX_SIDE // scale} a "
            f"side{weaker}."
        )


@about("image")
def _check_animation_size(frame: Image.Image, count: int, scale: int) -> None:
    if count > 1 and count * frame.width * frame.height * scale**2 > MAX_ANIMATION_PIXELS:
        raise InputError(
            f"The result's {count} frames would have over {MAX_ANIMATION_PIXELS // 10**6} "
            "megapixels together. Split the animation up, or shrink it."
        )


def _upscaled_frames(
    model: Model,
    frames: list[Image.Image],
    on_progress: Callable[[int, int], object] | None,
    cancellation: Cancellation,
) -> list[Image.Image]:
    """Run on a thread of its own, so that Ctrl-C and `cancel` needn't wait for a tile's end."""

    def report(frames_done: int, done: int, total: int) -> None:
        if on_progress:
            on_progress(frames_done * total + done, len(frames) * total)
        cancellation.check()

    def job() -> list[Image.Image]:
        try:
            return [upscaled(model, frame, partial(report, n)) for n, frame in enumerate(frames)]
        finally:
            model.pool.unload()

    worker = Worker()
    try:
        return worker.run(partial(model.pool.run_job, cancellation, job), cancellation)
    finally:
        worker.stop()


def _in_tiles(
    model: Model, image: Image.Image, tile: int, multiple: int, report: Callable[[int, int], object]
) -> Image.Image:
    scale, levels = _scale_of(model), np.atleast_3d(np.asarray(image))
    run = partial(_run_grey, *value_range(levels)) if image.mode == "I;16" else _run_rgb
    # As Real-ESRGAN pads. Pasting then cuts off what the padding became.
    padding = [(0, -side % multiple) for side in levels.shape[:2]]
    levels = np.pad(levels, [*padding, (0, 0)], "reflect")
    height, width = (side // multiple for side in levels.shape[:2])
    tiles = with_margins(height, width, tile, MARGIN)
    result = Image.new(image.mode, (image.width * scale, image.height * scale))
    report(0, len(tiles))
    for done, (place, kept) in enumerate(tiles, 1):
        piece = run(model, levels[place.slices(multiple)])
        piece = piece[kept.within(place).slices(multiple * scale)]
        rows, columns = kept.slices(multiple * scale)
        result.paste(Image.fromarray(piece), (columns.start, rows.start))
        report(done, len(tiles))
    return result


def _run_rgb(model: Model, levels: Array) -> Array:
    planes = _network(model, levels / np.float32(255))
    planes *= 255
    return np.stack(list(np.rint(planes, out=planes).astype(np.uint8)), axis=-1)


def _run_grey(black: float, white: float, model: Model, levels: Array) -> Array:
    """Enlarge 16-bit grey. The network sees its range as the full one, as it was trained on."""
    shares = ((levels.astype(np.float32) - black) / (white - black)).repeat(3, axis=2)
    values = np.tensordot(_LUMA, _network(model, shares), 1)
    return np.asarray((black + values * (white - black)).round(), np.uint16)


def _network(model: Model, shares: Array) -> Array:
    """Return the enlarged colours' planes, from 0 to 1."""
    image = shares.transpose(2, 0, 1)[None]
    large: Array = model.run(_part(model), {"image": image})["upscaled"][0]
    return np.clip(large, 0, 1, out=large)


def _scale_of(model: Model) -> int:
    return model.manifest.parts[_part(model)].interface["scale"]


def _part(model: Model) -> str:
    return model.manifest.with_role("upscale")[0]
