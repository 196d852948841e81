"""Images with more than 8 bits a channel: 16-bit, 32-bit and float ones."""

import io
import re
import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFile

_WIDE_COLOUR = re.compile(r"(RGB[AX]?|LA|CMYK);16([BLN])")
_FAR = 1e9  # renderers give the empty background a depth beyond this
_SLIGHT = 1 / 400  # of the range: values that pass it by less, on average, only overshoot


def is_wide_grey(image: Image.Image) -> bool:
    return image.mode.startswith(("I", "F"))


def wide_values(image: Image.Image) -> NDArray[Any] | None:
    """Return [height, width, channels] values, or None if the image has 8 bits a channel.

    Pillow keeps only the high bytes of 16-bit colour, so such an image must not be loaded yet.
    """
    if is_wide_grey(image):
        return np.asarray(image)[..., None]
    if not isinstance(image, ImageFile.ImageFile) or not image.tile or not image.fp:
        return None
    arguments = image.tile[0].args
    raw_mode = arguments[0] if isinstance(arguments, tuple) and arguments else arguments
    if not (match := _WIDE_COLOUR.fullmatch(str(raw_mode))):
        return None
    if match[1] == "LA":  # four bytes, which Pillow would spread over RGBA
        return _decoded_as(image, "RGBA").view(">u2")
    order = match[2].replace("N", sys.byteorder[0].upper())
    high, low = (_decoded_as(image, f"{match[1]};16{o}") for o in (order, "BL"[order == "B"]))
    return high.astype(np.uint16) << 8 | low


def _decoded_as(image: ImageFile.ImageFile, raw_mode: str) -> NDArray[np.uint8]:
    assert image.fp is not None
    image.fp.seek(0)
    with type(image)(io.BytesIO(image.fp.read())) as twin:
        twin.seek(image.tell())
        twin.tile = [
            tile._replace(
                args=(raw_mode, *tile.args[1:]) if isinstance(tile.args, tuple) else raw_mode
            )
            for tile in twin.tile
        ]
        values = np.array(twin)
        image.info.update(twin.info)  # which has gained the chunks that follow the pixels
        return values


def fits_eight_bits(values: NDArray[Any]) -> bool:
    """Tell whether the values are 8-bit levels widened to 16, as many editors save them."""
    return values.dtype.itemsize == 2 and not (values % 257).any()


def value_range(values: NDArray[Any]) -> tuple[float, float]:
    """Return the values that stand for black and white in a map.

    A file doesn't say whether it holds shares, 12-bit levels or metres. So this is the usual range
    that the values fill, and if there is none, their own.
    """
    if fits_eight_bits(values):
        return 0, 65535
    values = values[np.abs(values) < _FAR] if values.dtype.kind == "f" else values
    if not values.size:
        return 0, 1
    low, high = float(values.min()), float(values.max())
    if values.dtype.itemsize == 2 and high > 65535 / 2:
        return 0, 65535
    is_float = values.dtype.kind == "f"
    if is_float and -high / 3 < low < 0:
        rings = abs(np.median(values)) < high / 100  # as resizing leaves around lines on black
        low = 0 if rings or values.clip(max=0).mean() > -high * _SLIGHT else low
    for top in (1, 255, 1023, 4095, 65535) if low >= 0 else ():
        if high > top and not (is_float and (values - top).clip(0).mean() < top * _SLIGHT):
            continue
        is_plain = high > 1 / 8 if top == 1 else top == 255 and not (values % 1).any()
        if is_plain or high - low > top / 2:
            return 0, top
        break
    return (low, high) if high > low else (0, max(high, 1))


def eight_bits(image: Image.Image, is_map: bool = False) -> Image.Image:
    """Return the image with 8 bits a channel and the same `info`. An 8-bit one isn't copied.

    A 16-bit picture keeps its brightness. A map, and any other depth, fills its `value_range`.
    """
    values = wide_values(image) if is_map or is_wide_grey(image) else None
    if values is None:
        return image
    has_alpha = image.mode == "RGBA"
    colours = values[..., :-1] if has_alpha else values
    low, high = value_range(colours) if is_map or values.dtype.itemsize > 2 else (0, 65535)
    finite = np.nan_to_num(colours.astype(np.float32), nan=low)
    shares = (finite.clip(low, high) - low) / (high - low)
    bands = list(np.moveaxis((shares * 255).round().astype(np.uint8), 2, 0))
    info = dict(image.info)
    if has_alpha:
        bands.append((values[..., -1] >> 8).astype(np.uint8))
    elif (clear := info.pop("transparency", None)) is not None:
        bands.append((values != clear).any(2).astype(np.uint8) * 255)
    mode = "CMYK" if image.mode == "CMYK" else ("L", "LA", "RGB", "RGBA")[len(bands) - 1]
    result = Image.merge(mode, [Image.fromarray(band) for band in bands])
    result.info = info
    return result
