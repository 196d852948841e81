"""A generation's `Result` and `Step`, and the files that its images are saved as."""

import io
import itertools
import math
import os
import zlib
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from pathlib import Path

from PIL import Image

from ortdiffusion.arrays import Array
from ortdiffusion.errors import InputError, check_choice, check_whole
from ortdiffusion.files import check_writable, write_under_new_name, writing_to, written_whole
from ortdiffusion.imaging import check_format_holds
from ortdiffusion.imaging.colour import in_srgb, is_for, on_white
from ortdiffusion.interop.metadata import Metadata
from ortdiffusion.interop.records import Record
from ortdiffusion.messages import Message
from ortdiffusion.options import MAX_SIDE
from ortdiffusion.request import Request

FORMATS = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG", ".webp": "WEBP"}
# A photograph's file is about as small as with Pillow's defaults, in a quarter and half the time.
_FAST_OPTIONS = {"PNG": {"compress_type": zlib.Z_RLE}, "WEBP": {"method": 2}}


@dataclass(frozen=True, eq=False)
class Result:
    """The images of one request. One that was flagged has no place in any of the lists."""

    images: list[Image.Image]
    request: Request  # with the seed and all defaults filled in: it generates these images again
    seeds: list[int]
    timings: dict[str, float]  # seconds: encode, denoise, decode and total, loading included
    latents: Array = field(repr=False)
    model: str  # the export's name
    refiner: str | None = None
    _: KW_ONLY
    flagged_seeds: list[int] = field(default_factory=list)  # of the withheld images
    warnings: list[Message] = field(default_factory=list)  # about this request alone
    _arrays: tuple[str, ...] = field(default=(), repr=False)  # the caller's own, by name
    _words: tuple[str, ...] = field(default=(), repr=False)  # of its embeddings
    _fingerprints: dict[str, str] = field(default_factory=dict, repr=False)

    @property
    def image(self) -> Image.Image:
        return self.images[0]

    def save(self, path: str | os.PathLike[str], index: int = 0) -> Path:
        """Write one image as PNG, JPEG or WebP, by the extension, with how it was made."""
        check_whole("index", index, 0, len(self.images) - 1)
        save_image(self.images[index], Path(path), record_of(self, index))
        return Path(path)

    def to_bytes(self, image_format: str = "png", index: int = 0) -> bytes:
        """Return what `save` would write, for "png", "jpeg" or "webp"."""
        check_whole("index", index, 0, len(self.images) - 1)
        return encoded(self.images[index], image_format, record_of(self, index))


@dataclass(frozen=True, eq=False)
class Step:
    index: int  # steps done so far, from 1 to `total`, over all of the request's images
    total: int
    _preview: Callable[[bool], Image.Image] = field(repr=False)
    result: Result | None = None  # set on the last step
    _: KW_ONLY
    # False while an image waits for a safety checker or filter. `preview` is then plain grey.
    has_preview: bool = True
    # Set on each image's last step, unless the image is flagged. It has that image alone.
    finished: Result | None = None
    warnings: list[Message] = field(default_factory=list)  # the request's, so far

    def preview(self, *, quick: bool = False) -> Image.Image:
        """Return the image so far: from the VAE decoder, or if `quick` a blur of it."""
        return self._preview(quick)


def record_of(result: Result, index: int) -> Record:
    start = result.request.refiner_start if result.refiner else None
    request = replace(result.request, seed=result.seeds[index], count=1, refiner_start=start)
    return Record(
        request,
        result.model,
        result.refiner,
        unhonoured=dict.fromkeys(result._arrays, "supplied by the caller"),
        words=result._words,
        fingerprints=result._fingerprints,
    )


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


def check_format(image_format: str) -> None:
    check_choice("image format", image_format, [suffix[1:] for suffix in FORMATS])


def check_image_path(path: Path) -> None:
    check_choice("image format", path.suffix.lower(), FORMATS)
    check_writable(path.parent)
    with writing_to(path):
        if path.is_dir():
            raise InputError(f"{path} is a folder. Choose another file name.")


def encoded(
    image: Image.Image,
    image_format: str,
    record: Record | Metadata | None,
    frames: Sequence[Image.Image] = (),
) -> bytes:
    """Return an image's file. `frames` are all those of an animation, as `read_frames` has them."""
    check_format(image_format)
    image_format, file = FORMATS[f".{image_format}"], io.BytesIO()
    images = list(frames or [image])
    check_format_holds(images, image_format.lower())
    metadata = Metadata.of_record(record) if isinstance(record, Record) else record
    if image_format == "JPEG":
        is_grey = image.mode == "LA"
        images = [on_white(image.convert("RGBA")).convert("L") if is_grey else on_white(image)]
    elif image_format == "WEBP" and metadata and is_for(metadata.profile, b"GRAY"):
        images, metadata = list(map(in_srgb, images)), Metadata(metadata.texts)  # it has only RGB
    options = metadata.save_options(image_format) if metadata else {}
    options |= _FAST_OPTIONS.get(image_format, {})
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
        file.write(encoded(image, path.suffix[1:].lower(), record, frames))


def save_as_new_png(
    image: Image.Image, folder: Path, stem: str, record: Record | Metadata | None = None
) -> Path:
    return write_new_png(encoded(image, "png", record), folder, stem)


def write_new_png(data: bytes, folder: Path, stem: str) -> Path:
    names = (f"{stem}{f'-{number}' if number > 1 else ''}.png" for number in itertools.count(1))
    with writing_to(folder):
        return write_under_new_name(data, folder, names)
