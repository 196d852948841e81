"""Reading all that an upscale keeps: each frame with its timing, 16-bit grey and the profile."""

from typing import Any

import numpy as np
from PIL import Image, ImageOps

from ortdiffusion.errors import InputError
from ortdiffusion.imaging.colour import (
    COLOUR_KEYS,
    eight_bits,
    fits_eight_bits,
    in_srgb,
    is_for,
    is_wide_grey,
    profile_of,
    space_of,
    wide_values,
)

MAX_FRAMES = 2000
TIMING_KEYS = ("duration", "loop")
_ANIMATED = ("GIF", "PNG", "WEBP", "AVIF")
_NEW_SUBFILE_TYPE, _REDUCED = 254, 1  # how a TIFF marks a page that is only a preview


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


def _is_preview(tiff: Image.Image, page: int) -> bool:
    tiff.seek(page)
    kind = tiff.getexif().get(_NEW_SUBFILE_TYPE, 0)
    tiff.seek(0)
    return bool(kind & _REDUCED)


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


def check_format_holds(frames: list[Image.Image], image_format: str) -> None:
    """Raise if saving in this format, such as "png", would lose frames or bits."""
    if frames[0].mode == "I;16" and image_format != "png":
        raise InputError("The image has 16 bits, which only a PNG can hold. Ask for a PNG.")
    if len(frames) > 1 and image_format not in ("png", "webp"):
        raise InputError(
            f"The image is an animation of {len(frames)} frames, which a JPEG can't hold. Ask for "
            "a PNG or a WebP."
        )
