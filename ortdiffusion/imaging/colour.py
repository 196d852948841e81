"""Bringing an image to sRGB, which is what the models learnt from."""

import functools
import io
import itertools
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

from ortdiffusion.imaging.levels import eight_bits
from ortdiffusion.imaging.profiles import is_for, profile_of, space_of

if TYPE_CHECKING:
    from PIL.ImageCms import ImageCmsTransform

_MODES = {b"GRAY": "L", b"RGB ": "RGB", b"CMYK": "CMYK"}
_RAMP = Image.frombytes("L", (256, 1), bytes(range(256)))


def in_srgb(image: Image.Image) -> Image.Image:
    """Return a new image in 8-bit sRGB, without `info`. It is in RGBA if it has transparency."""
    profile, space, narrow = profile_of(image), space_of(image), eight_bits(image)
    if space == b"GRAY" and is_for(profile, b"RGB "):  # as `convert("L")` leaves it
        space = b"RGB "
    result = narrow.convert("RGBA" if narrow.has_transparency_data else "RGB")
    if is_for(profile, space) and (transform := _to_srgb(profile, _MODES[space])):
        alpha = result.getchannel("A") if result.mode == "RGBA" else None
        if space == b"GRAY":  # from all of its bits, since 8 linear ones would band in the shadows
            is_wide = image.mode.startswith("I;16")
            levels, steps = (image, 257) if is_wide else (result.getchannel(0), 1)
            curve = np.asarray(transform.apply(_RAMP).convert("L"))[0]
            table = np.interp(np.arange(256 * steps) / steps, range(256), curve).round()
            result = Image.fromarray(table.astype(np.uint8)[np.asarray(levels)]).convert("RGB")
        else:
            result = transform.apply(image if space == b"CMYK" else result.convert("RGB"))
        if alpha:
            result.putalpha(alpha)
    result.info = {}
    return result


@functools.lru_cache(maxsize=4)
def _to_srgb(profile: bytes, mode: str) -> "ImageCmsTransform | None":
    """Return None for a profile that is sRGB already, and for a damaged one, as viewers do."""
    from PIL import ImageCms

    try:
        own, srgb = ImageCms.ImageCmsProfile(io.BytesIO(profile)), ImageCms.createProfile("sRGB")
        # Little CMS's quick table for grey is too coarse in the shadows.
        flags = ImageCms.Flags.NOOPTIMIZE if mode == "L" else ImageCms.Flags.NONE
        transform = ImageCms.buildTransform(own, srgb, mode, "RGB", flags=flags)
    except (OSError, ImageCms.PyCMSError):
        return None
    # The many versions of sRGB differ by their rounding, which may be a level.
    grid = itertools.product((8, 32, 64, 128, 192, 240), repeat=3)
    colours = np.array([[*grid, *((level,) * 3 for level in range(256))]], np.uint8)
    probe = Image.fromarray(colours).convert(mode)
    change = np.asarray(transform.apply(probe), int) - np.asarray(probe.convert("RGB"))
    return transform if np.abs(change).max() > 1 else None
