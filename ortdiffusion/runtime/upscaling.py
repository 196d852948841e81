"""`upscale`: one image through an upscaler, with no other model."""

import os
import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from PIL import Image

from ortdiffusion.errors import InputError, ModelError, check_choice, check_function, check_whole
from ortdiffusion.runtime.catalog import locate, read_manifest
from ortdiffusion.runtime.engine.process import start_provider
from ortdiffusion.runtime.engine.session_pool import SessionPool
from ortdiffusion.runtime.engine.worker import Cancellation, Worker
from ortdiffusion.runtime.model.model import Model, check_runs_here
from ortdiffusion.runtime.model.upscaler import scale_of, upscaled
from ortdiffusion.runtime.providers.table import providers_for
from ortdiffusion.runtime.request.inputs import ImageLike, open_image, picture_choices, read_picture
from ortdiffusion.runtime.request.request import MAX_SIDE
from ortdiffusion.runtime.results.images import FORMATS, encoded, save_image
from ortdiffusion.runtime.results.metadata import Metadata


@dataclass(frozen=True, eq=False)
class Upscaled:
    """An enlarged image. Its `info` has the original's record and colour profile."""

    image: Image.Image
    scale: int

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Write it as PNG, JPEG or WebP, by the extension, with that record and profile."""
        save_image(self.image, Path(path), Metadata.of(self.image))
        return Path(path)

    def to_bytes(self, image_format: str = "png") -> bytes:
        """Return what `save` would write, for "png", "jpeg" or "webp"."""
        check_choice("image format", image_format, [suffix[1:] for suffix in FORMATS])
        return encoded(self.image, f".{image_format}", Metadata.of(self.image))


def upscale(
    image: ImageLike,
    model: str | os.PathLike[str],
    *,
    provider: str = "auto",
    threads: int | None = None,
    on_progress: Callable[[int, int], object] | None = None,
    cancel: threading.Event | None = None,
) -> Upscaled:
    """Enlarge an image, which is a path or a PIL image, by the upscaler's own scale.

    `model` is the upscaler's export: a folder, a name under `models/` or a hub id. `on_progress`
    is called on another thread, with the tiles done and the total. Setting `cancel` stops the work
    with `CancelledError`.
    """
    picture_choices([image], "The image")
    check_function("on_progress", on_progress)
    if threads is not None:
        check_whole("threads", threads, 1, 1024)
    original = open_image(image)
    upscaler = _open(locate(model, cancel=cancel), provider, threads)
    _check_size(original, scale_of(upscaler))
    picture = read_picture(original, keeps_alpha=original.has_transparency_data)
    result = _run(upscaler, picture, on_progress, Cancellation(cancel))
    if original.mode != "P" and Image.getmodebase(original.mode) == "L":  # a network may tint it
        result = result.convert("LA" if result.mode == "RGBA" else "L")
    Metadata.of(original).put_in(result)
    return Upscaled(result, scale_of(upscaler))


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


def _check_size(image: Image.Image, scale: int) -> None:
    if (longest := max(image.size)) * scale > MAX_SIDE:
        weaker = ", or use an upscaler of a lower scale" if longest <= MAX_SIDE // 2 else ""
        raise InputError(
            f"The result would be {image.width * scale} x {image.height * scale}, and a side can "
            f"have at most {MAX_SIDE} pixels. Crop or shrink the image to {MAX_SIDE // scale} a "
            f"side{weaker}."
        )


def _run(
    model: Model,
    picture: Image.Image,
    on_progress: Callable[[int, int], object] | None,
    cancellation: Cancellation,
) -> Image.Image:
    """Run on a thread of its own, so that Ctrl-C and `cancel` needn't wait for a tile's end."""

    def report(done: int, total: int) -> None:
        if on_progress:
            on_progress(done, total)
        cancellation.check()

    def job() -> Image.Image:
        try:
            return upscaled(model, picture, report)
        finally:
            model.pool.unload()

    worker = Worker()
    try:
        return worker.run(partial(model.pool.run_job, cancellation, job), cancellation)
    finally:
        worker.stop()
