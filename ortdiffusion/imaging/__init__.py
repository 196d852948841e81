"""Reading images, maps, masks and animations, in any common format and colour mode.

It adds what Pillow leaves out: HEIC, long PNG text and CICP colour codes. Nothing here changes
Pillow's limits or registers a plugin, since those belong to the whole process.
"""

import contextlib
import io
import os
import struct
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any, TypeAlias

import numpy as np
from PIL import Image, ImageOps, PngImagePlugin, UnidentifiedImageError

from ortdiffusion.errors import InputError, first_line, install_command
from ortdiffusion.imaging.colour import (
    CICP,
    COLOUR_KEYS,
    eight_bits,
    fits_eight_bits,
    in_srgb,
    is_for,
    is_wide_grey,
    on_white,
    profile_of,
    space_of,
    wide_values,
)
from ortdiffusion.imaging.masks import marked_part

ImageLike: TypeAlias = str | os.PathLike[str] | Image.Image

_FORMATS = ("PNG", "JPEG", "WEBP", "AVIF", "TIFF", "BMP", "GIF")
_MAX_PIXELS = 89_478_485  # as Pillow's own limit

MAX_PNG_TEXT_BYTES = 64 * 10**6  # in all, unpacked. Pillow's own total is a little higher.
_PNG = b"\x89PNG\r\n\x1a\n"
_HEIC_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx")
_HEAD_BYTES = 4096
_PIECE_BYTES = 2**22
_MOST_CHUNKS = 500_000

# The texts that record how an image was generated.
_RECORDS = (
    "ortdiffusion",
    *("parameters", "postprocessing", "extras", "fooocus_scheme"),  # the web UI and its kin
    *("prompt", "workflow"),  # ComfyUI
    *("invokeai_metadata", "invokeai_graph", "invokeai_workflow", "sd-metadata", "Dream"),
)
_NOVEL_AI = ("Software", "Source", "Title", "Description", "Comment")
_EASY_DIFFUSION = (
    *("negative_prompt", "seed", "width", "height", "num_inference_steps", "guidance_scale"),
    *("sampler_name", "prompt_strength", "clip_skip", "lora_alpha", "use_lora_model"),
    *("use_stable_diffusion_model", "use_vae_model"),
)
# Records under names that others use too: the text that tells the program, its sign, and the names.
_SIGNED = (
    ("Software", "NovelAI", _NOVEL_AI),
    ("Description", "Job ID:", ("Description",)),  # Midjourney
    ("use_stable_diffusion_model", "", _EASY_DIFFUSION),
)

MAX_FRAMES = 2000
TIMING_KEYS = ("duration", "loop")
_ANIMATED = ("GIF", "PNG", "WEBP", "AVIF")
_NEW_SUBFILE_TYPE, _REDUCED = 254, 1  # how a TIFF marks a page that is only a preview


@contextlib.contextmanager
def reading(source: ImageLike) -> Iterator[Image.Image]:
    """Yield the image before it is decoded, and turn any failure to read it into an `InputError`.

    One that is too large is refused from its header.
    """
    name = "the image" if isinstance(source, Image.Image) else source
    try:
        with contextlib.ExitStack() as files:
            if isinstance(source, Image.Image):
                image = source
            else:
                file: IO[bytes] = files.enter_context(Path(source).open("rb"))
                image = open_header(file if file.seekable() else io.BytesIO(file.read()), _FORMATS)
            if not image.width * image.height:
                raise ValueError("it has no pixels")
            if image.width * image.height > _MAX_PIXELS:
                raise ValueError(f"it has over {_MAX_PIXELS // 10**6} megapixels")
            yield image
    except UnreadableError as error:
        raise InputError(f"Can't read {name}: {error.template}.") from error
    except InputError:
        raise
    except Exception as error:  # Pillow raises many kinds for a damaged file
        reason = getattr(error, "strerror", None) or first_line(error)
        remedy = "Give a whole PNG, JPEG or WebP"
        if isinstance(error, UnidentifiedImageError):
            reason = "it is damaged, or in an unknown format"
        elif "MAX_TEXT" in reason:  # in a PNG that the caller opened
            reason, remedy = "it has more text than Pillow takes", "Give the file's path"
        raise InputError(f"Can't read {name}: {reason}. {remedy}.") from error


def open_image(source: ImageLike) -> Image.Image:
    """Return the image as it is stored, loaded and upright."""
    with reading(source) as image:
        return ImageOps.exif_transpose(image)


def read_image(source: ImageLike, keeps_alpha: bool = False) -> Image.Image:
    """Return the image in sRGB: as RGBA, or else as RGB, on white where it is transparent."""
    image = in_srgb(open_image(source))
    return image.convert("RGBA") if keeps_alpha else on_white(image)


def read_map(source: ImageLike) -> Image.Image:
    """Return an edge, depth or pose map in RGB or RGBA. Its values are data, and not colours."""
    image = _with_its_range(source)
    image = image.convert("RGBA" if image.has_transparency_data else "RGB")
    image.info = {}
    return image


def read_mask(source: ImageLike, start_image: Image.Image | None = None) -> Image.Image:
    """Return 255 where to repaint `start_image`: white, strokes, or a transparent hole."""
    return marked_part(in_srgb(_with_its_range(source)), start_image)


class UnreadableError(InputError):
    """A sound file can't be read. The message has the cause and the remedy, but not its name."""


def open_header(file: IO[bytes], formats: Sequence[str]) -> Image.Image:
    """Return the image in a file of one of these formats, or HEIC, without decoding its pixels."""
    head = file.read(_HEAD_BYTES)
    file.seek(0)
    if head.startswith(_PNG):
        return _open_png(file)
    brands = head[8 : int.from_bytes(head[:4])] if head[4:8] == b"ftyp" else b""
    if any(brand in brands for brand in _HEIC_BRANDS):
        return _open_heic(file)
    image = Image.open(file, formats=tuple(formats))
    codes = head.partition(b"colrnclx")[2][:4]
    if image.format == "AVIF" and codes and not image.info.get("icc_profile"):
        image.info[CICP] = _cicp(*struct.unpack(">HH", codes))
    return image


def record_texts(info: Mapping[Any, Any]) -> dict[str, str]:
    """Return the generation records among an image's texts, which have their names in a PNG.

    Only these may be passed on. Any other may hold a place, a time or a name, as XMP does.
    """
    texts = {name: text for name, text in info.items() if isinstance(text, str) and text}
    known = set(_RECORDS).union(
        *(names for name, sign, names in _SIGNED if name in texts and sign in texts[name])
    )
    return {name: text for name, text in texts.items() if name in known}


def frame_numbers(image: Image.Image) -> range:
    """Return the frames to enlarge. Raise if there are too many, or they are separate pages."""
    own, count = image.tell(), getattr(image, "n_frames", 1)
    # An MPO's further images are previews and gain maps. A caller who sought a frame wants that.
    if count == 1 or image.format == "MPO" or (own and image.format != "HEIF"):
        return range(own, own + 1)
    if image.format in _ANIMATED:
        if count > MAX_FRAMES:
            raise InputError(f"The animation has over {MAX_FRAMES:,} frames. Split it up.")
        return range(bool(getattr(image, "default_image", False)), count)  # an APNG's stand-in
    if image.format != "TIFF" or not all(_is_preview(image, page) for page in range(1, count)):
        raise InputError(
            f"The file holds {count} separate images, and a result can hold only one. Save each "
            "in a file of its own."
        )
    return range(1)


def read_frames(image: Image.Image) -> list[Image.Image]:
    """Return the upright frames, all in one of the modes L, LA, RGB, RGBA and I;16.

    Their `info` is the image's. Each frame of an animation also has its `duration` in milliseconds,
    and as `loop` how often the whole is played, where 0 is for ever.
    """
    numbers, own, frames = frame_numbers(image), image.tell(), []
    loop = image.info.get("loop", 0 if image.format == "AVIF" else 1)
    if image.format == "GIF" and image.info.get("loop"):  # which counts only the repeats
        loop = min(loop + 1, 65535)
    info = dict(image.info)
    for number in numbers:
        image.seek(number)
        frame = _frame(image, info)
        timing = {"duration": frame.info.get("duration", 0), "loop": loop}
        frame.info = {key: value for key, value in frame.info.items() if key not in TIMING_KEYS}
        frame.info.update(timing.items() if len(numbers) > 1 else ())
        frames.append(frame)
    if image.tell() != own:
        image.seek(own)
        image.info.update(info)  # rewinding an APNG forgets what Pillow didn't read itself
    if len({frame.mode for frame in frames}) > 1:
        if any(frame.mode == "I;16" for frame in frames):
            raise InputError("An animation can't keep 16 bits. Save it with 8 bits a channel.")
        mode = "RGBA" if any("A" in frame.mode for frame in frames) else "RGB"
        return [frame.convert(mode) for frame in frames]
    return frames


def check_format_holds(frames: list[Image.Image], image_format: str) -> None:
    """Raise if saving in this format, such as "png", would lose frames or bits."""
    if frames[0].mode == "I;16" and image_format != "png":
        raise InputError("The image has 16 bits, which only a PNG can hold. Ask for a PNG.")
    if len(frames) > 1 and image_format not in ("png", "webp"):
        raise InputError(
            f"The image is an animation of {len(frames)} frames, which a JPEG can't hold. Ask for "
            "a PNG or a WebP."
        )


def _with_its_range(source: ImageLike) -> Image.Image:
    with reading(source) as image:
        return ImageOps.exif_transpose(eight_bits(image, is_map=True))


def _open_heic(file: IO[bytes]) -> Image.Image:
    try:
        from pillow_heif import HeifImageFile
    except ImportError:
        raise UnreadableError(
            f"it is a HEIC file, which needs a plugin. Run {install_command('heic')}, or convert "
            "it to JPEG"
        ) from None
    return HeifImageFile(file)  # type: ignore[no-untyped-call]


def _open_png(file: IO[bytes]) -> Image.Image:
    """Open a PNG without the chunks that unpack to over 1 MB, which Pillow refuses."""
    info: dict[Any, Any] = {}
    cuts, room = [0], MAX_PNG_TEXT_BYTES
    for kind, start, body in _chunks(file, (b"tEXt", b"zTXt", b"iTXt", b"iCCP", b"cICP")):
        if kind == b"cICP":
            info[CICP] = _cicp(*body[:2]) | {"is_png": True}
            continue
        name, content = _unpacked(kind, body, room + 1)
        if (room := room - len(content)) < 0:
            raise UnreadableError(
                f"it holds over {MAX_PNG_TEXT_BYTES // 10**6} MB of text beside its pixels. Save "
                "it without metadata"
            )
        if len(content) >= PngImagePlugin.MAX_TEXT_CHUNK and kind != b"tEXt":
            cuts += [start, start + len(body) + 12]
            if kind == b"iCCP":
                info["icc_profile"] = bytes(content)
            else:
                info[name] = content.decode("utf-8" if kind == b"iTXt" else "latin-1", "replace")
    file.seek(0)
    if len(cuts) > 1:
        data = file.read()
        spans = zip(cuts[::2], [*cuts[1::2], len(data)], strict=True)
        file = io.BytesIO(b"".join(data[start:end] for start, end in spans))
    image = Image.open(file, formats=("PNG",))
    image.info.update(info)
    return image


def _chunks(file: IO[bytes], kinds: Sequence[bytes]) -> Iterator[tuple[bytes, int, bytes]]:
    """Yield the kind, the offset and the body of each PNG chunk of these kinds."""
    start, size = len(_PNG), file.seek(0, io.SEEK_END)
    for _ in range(_MOST_CHUNKS):
        file.seek(start)
        length, kind = struct.unpack(">I4s", file.read(8).ljust(8, b"\0"))
        if kind == b"IEND" or start + length + 12 > size:
            return
        if kind in kinds:
            yield kind, start, file.read(length)
        start += length + 12


def _unpacked(kind: bytes, body: bytes, most: int) -> tuple[str, bytes | bytearray]:
    """Return the name of a text or a profile, and its content. Unpacking stops at `most` bytes."""
    name, _, content = body.partition(b"\0")
    is_packed = kind != b"tEXt"
    if kind == b"iTXt":  # a flag, the method, a language and a translated name come first
        is_packed, content = content[:1] != b"\0", content[2:].split(b"\0", 2)[-1]
    elif is_packed:
        content = content[1:]
    return name.decode("latin-1"), _inflated(content, most) if is_packed else content


def _inflated(packed: bytes, most: int) -> bytearray:
    """Unpack a chunk's content in pieces, since zlib would hold the whole twice."""
    stream, content = zlib.decompressobj(), bytearray()
    try:
        while len(content) < most and (piece := stream.decompress(packed, _PIECE_BYTES)):
            content += piece
            packed = stream.unconsumed_tail
    except zlib.error:  # Pillow passes over such a chunk too
        content.clear()
    return content


def _cicp(primaries: int = 0, transfer: int = 0) -> dict[str, int]:
    return {"color_primaries": primaries, "transfer_characteristics": transfer}


def _is_preview(tiff: Image.Image, page: int) -> bool:
    tiff.seek(page)
    kind = tiff.getexif().get(_NEW_SUBFILE_TYPE, 0)
    tiff.seek(0)
    return bool(kind & _REDUCED)


def _frame(image: Image.Image, first_info: dict[Any, Any]) -> Image.Image:
    frame = _with_all_bits(image)
    info = first_info | image.info
    frame.info = info if "transparency" in frame.info else _without(info, "transparency")
    profile, space = profile_of(frame), space_of(frame)
    mode = ("L" if space == b"GRAY" else "RGB") + "A" * frame.has_transparency_data
    if frame.mode != "I;16":
        is_carried = space != b"CMYK" and (profile is None or is_for(profile, space))
        frame = (frame if is_carried else in_srgb(frame)).convert(mode)
    frame.info = _without(info, "transparency", *COLOUR_KEYS)
    if is_for(profile, space_of(frame)):
        frame.info["icc_profile"] = profile
    return ImageOps.exif_transpose(frame)


def _without(info: dict[Any, Any], *keys: str) -> dict[Any, Any]:
    return {key: value for key, value in info.items() if key not in keys}


def _with_all_bits(image: Image.Image) -> Image.Image:
    """Return a copy in I;16 or in 8 bits, whichever loses nothing. Raise if neither does."""
    if (values := wide_values(image)) is None:
        return image.copy()
    if values.dtype.kind == "i" and 0 <= values.min() <= values.max() <= 255:
        return eight_bits(image)  # as `convert("I")` leaves an 8-bit image
    colours = values[..., :-1] if image.mode == "RGBA" else values
    is_opaque = (values[..., -1] == 65535).all() if image.mode == "RGBA" else True
    # A colour profile can't go along with grey.
    needs_colour = image.mode == "CMYK" or is_for(image.info.get("icc_profile"), b"RGB ")
    is_grey = is_wide_grey(image) or (not needs_colour and (colours == values[..., :1]).all())
    if fits_eight_bits(values) and (image.has_transparency_data or not is_wide_grey(image)):
        return eight_bits(image, is_map=True)
    if values.dtype.kind == "f" or values.min() < 0 or values.max() > 65535:
        raise InputError(
            "The image has 32 bits a channel, and a result can't keep those. Save it in 16-bit "
            "grey, or with 8 bits a channel."
        )
    if not (is_grey and is_opaque) or "transparency" in image.info:
        raise InputError(
            "The image has 16-bit colour or transparency, and a result keeps 16 bits only in "
            "opaque grey. Save it with 8 bits a channel, or in 16-bit grey."
        )
    return Image.fromarray(values[..., 0].astype(np.uint16))
