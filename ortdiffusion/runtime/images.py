"""Pixels to images, and images to files."""

import itertools
import math
import os
import re
import secrets
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

from ortdiffusion.errors import InputError, check_choice
from ortdiffusion.runtime.arrays import Array
from ortdiffusion.runtime.metadata import save_options
from ortdiffusion.runtime.records import Record
from ortdiffusion.runtime.request import MAX_SIDE

FORMATS = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG", ".webp": "WEBP"}


def to_image(pixels: Array) -> Image.Image:
    levels = (np.clip(pixels[0] / 2 + 0.5, 0, 1) * 255).round().astype(np.uint8)
    return Image.fromarray(np.ascontiguousarray(levels.transpose(1, 2, 0)))


def contact_sheet(images: list[Image.Image]) -> Image.Image:
    """As near to a square as they go, and shrunk if that would be larger than any image."""
    columns = math.ceil(math.sqrt(len(images)))
    shrink = math.ceil(columns * max(images[0].size) / MAX_SIDE)
    width, height = (math.ceil(side / shrink) for side in images[0].size)
    sheet = Image.new("RGB", (columns * width, math.ceil(len(images) / columns) * height), "white")
    for index, image in enumerate(images):
        row, column = divmod(index, columns)
        sheet.paste(image.reduce(shrink), (column * width, row * height))
    return sheet


def check_writable(folder: Path) -> None:
    """Find out before the work is done, without creating the folder."""
    try:
        existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
        tempfile.TemporaryFile(dir=existing).close()
    except OSError as error:
        raise _unwritable(folder, error) from error


def check_image_path(path: Path) -> None:
    check_choice("image format", path.suffix.lower(), FORMATS)
    check_writable(path.parent)
    try:
        if path.is_dir():
            raise InputError(f"{path} is a folder. Choose another file name.")
    except OSError as error:
        raise _unwritable(path, error) from error


def save_image(image: Image.Image, path: Path, record: Record | None = None) -> None:
    """The file is whole or absent, whatever happens."""
    check_image_path(path)
    image_format = FORMATS[path.suffix.lower()]
    options = save_options(record, image_format) if record else {}
    partial = path.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        image.save(partial, image_format, quality=95, **options)
        partial.replace(path)
    except OSError as error:
        raise _unwritable(path, error) from error
    finally:
        partial.unlink(missing_ok=True)


def save_under_new_name(image: Image.Image, folder: Path, record: Record, label: str = "") -> Path:
    prompt, seed = record.request.prompt, record.request.seed
    words = "-".join(re.findall(r"\w+", prompt.lower()))[:48].strip("-") or "image"
    for number in itertools.count(1):
        path = folder / f"{words}-{seed}{label}{f'-{number}' if number > 1 else ''}.png"
        try:
            folder.mkdir(parents=True, exist_ok=True)
            path.touch(exist_ok=False)  # claims the name against other processes
            break
        except OSError as error:
            if not os.path.lexists(path):
                raise _unwritable(path, error) from error
    try:
        save_image(image, path, record)
    except BaseException:
        path.unlink()
        raise
    return path


def _unwritable(path: Path, error: OSError) -> InputError:
    return InputError(f"Can't write to {path}: {error.strerror or error}. Choose another place.")
