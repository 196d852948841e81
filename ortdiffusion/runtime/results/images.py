"""Turning pixels into images, and saving them."""

import io
import itertools
import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from ortdiffusion.errors import InputError, check_choice
from ortdiffusion.files import check_writable, write_under_new_name, writing_to, written_whole
from ortdiffusion.imaging.colour import in_srgb
from ortdiffusion.imaging.frames import check_format_holds
from ortdiffusion.imaging.profiles import is_for
from ortdiffusion.runtime.arrays import Array
from ortdiffusion.runtime.request.request import MAX_SIDE
from ortdiffusion.runtime.results.metadata import Metadata
from ortdiffusion.runtime.results.records import Record
from ortdiffusion.transparency import on_white

FORMATS = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG", ".webp": "WEBP"}
_LARGE_AREA = 4096 * 4096


def to_image(pixels: Array) -> Image.Image:
    levels = (np.clip(pixels[0] / 2 + 0.5, 0, 1) * 255).round().astype(np.uint8)
    return Image.fromarray(np.ascontiguousarray(levels.transpose(1, 2, 0)))


def to_pixels(image: Image.Image) -> Array:
    """Return the image as [1, channels, height, width], from -1 to 1."""
    return (np.asarray(image, np.float32) / 255 * 2 - 1).transpose(2, 0, 1)[None]


def contact_sheet(images: list[Image.Image]) -> Image.Image:
    """Return the images in a nearly square grid, shrunk if it would pass the largest size."""
    columns = math.ceil(math.sqrt(len(images)))
    shrink = math.ceil(columns * max(images[0].size) / MAX_SIDE)
    width, height = (math.ceil(side / shrink) for side in images[0].size)
    sheet = Image.new("RGB", (columns * width, math.ceil(len(images) / columns) * height), "white")
    for index, image in enumerate(images):
        row, column = divmod(index, columns)
        sheet.paste(on_white(image).reduce(shrink), (column * width, row * height))
    return sheet


def check_image_path(path: Path) -> None:
    check_choice("image format", path.suffix.lower(), FORMATS)
    check_writable(path.parent)
    with writing_to(path):
        if path.is_dir():
            raise InputError(f"{path} is a folder. Choose another file name.")


def encoded(
    image: Image.Image,
    suffix: str,
    record: Record | Metadata | None,
    frames: Sequence[Image.Image] = (),
) -> bytes:
    """Return an image's file. `frames` are all those of an animation, as `read_frames` has them."""
    image_format, file = FORMATS[suffix.lower()], io.BytesIO()
    images = list(frames or [image])
    check_format_holds(images, image_format.lower())
    metadata = Metadata.of_record(record) if isinstance(record, Record) else record
    if image_format == "JPEG":
        is_grey = image.mode == "LA"
        images = [on_white(image.convert("RGBA")).convert("L") if is_grey else on_white(image)]
    elif image_format == "WEBP" and metadata and is_for(metadata.profile, b"GRAY"):
        images, metadata = list(map(in_srgb, images)), Metadata(metadata.texts)  # it has only RGB
    options = metadata.save_options(image_format) if metadata else {}
    if image_format == "WEBP" and image.width * image.height > _LARGE_AREA:
        options["method"] = 2  # the slower ones would take another gigabyte
    if len(frames) > 1:
        options |= {"save_all": True, "append_images": images[1:], "loop": frames[0].info["loop"]}
        options["duration"] = [frame.info["duration"] for frame in frames]
    images[0].save(file, image_format, quality=95, **options)
    return file.getvalue()


def save_image(
    image: Image.Image,
    path: Path,
    record: Record | Metadata | None = None,
    frames: Sequence[Image.Image] = (),
) -> None:
    """Write an image so that its file is whole or absent, whatever happens."""
    check_image_path(path)
    with writing_to(path), written_whole(path) as file:
        file.write(encoded(image, path.suffix, record, frames))


def save_as_new_png(
    image: Image.Image, folder: Path, stem: str, record: Record | Metadata | None = None
) -> Path:
    return write_new_png(encoded(image, ".png", record), folder, stem)


def write_new_png(data: bytes, folder: Path, stem: str) -> Path:
    names = (f"{stem}{f'-{number}' if number > 1 else ''}.png" for number in itertools.count(1))
    with writing_to(folder):
        return write_under_new_name(data, folder, names)
