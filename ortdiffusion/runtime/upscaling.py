"""`upscale`: one image through an upscaler, with no other model."""

import os
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from PIL import Image

from ortdiffusion.errors import (
    InputError,
    ModelError,
    about,
    check_function,
    check_whole,
)
from ortdiffusion.imaging import ImageLike, reading
from ortdiffusion.imaging.frames import TIMING_KEYS, check_format_holds, frame_numbers, read_frames
from ortdiffusion.interop.metadata import Metadata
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
from ortdiffusion.runtime.model import Model, check_runs_here
from ortdiffusion.runtime.models.upscaler import scale_of, upscaled
from ortdiffusion.runtime.results import check_format, encoded, save_image

MAX_ANIMATION_PIXELS = 250 * 10**6  # of all of a result's frames, which are held in memory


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
    if threads is not None:
        with about("threads"):
            check_whole("threads", threads, 1, 1024)
    check_format(image_format)
    with about("image"), reading(image) as original:
        _check_animation_size(original, len(frame_numbers(original)), 1)
        originals = read_frames(original)
        metadata = Metadata.of(originals[0])
    check_format_holds(originals, image_format)
    upscaler = _open(locate(model, cancel=cancel), provider, threads)
    _check_size(originals[0], scale := scale_of(upscaler))
    _check_animation_size(originals[0], len(originals), scale)
    frames = _run(upscaler, originals, on_progress, Cancellation(cancel))
    for frame, small in zip(frames, originals, strict=True):
        metadata.put_in(frame)
        frame.info.update((key, small.info[key]) for key in TIMING_KEYS if key in small.info)
    return Upscaled(frames[0], scale, frames=frames if len(frames) > 1 else ())


def _open(folder: Path, provider: str, threads: int | None) -> Model:
    manifest = read_manifest(folder)
    if manifest.kind != "upscaler":
        raise ModelError(
            f"The {manifest.title} {folder.name} isn't an upscaler. `ortdiffusion models` lists "
            "each export with its kind, and `ortdiffusion export FILE.pth` adds an upscaler."
        )
    if provider == "auto":
        provider = manifest.packed_for or provider
    chosen = start_provider(provider, providers_for(manifest.parts.values()), {}, for_qdq=False)
    model = Model(folder, manifest, SessionPool(chosen, threads, low_memory=False))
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


def _run(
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
