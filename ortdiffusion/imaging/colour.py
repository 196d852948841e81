"""An image's colours: any depth and colour space as 8-bit sRGB, and mixing by transparency."""

import functools
import io
import itertools
import re
import struct
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageChops, ImageFile, ImageFilter

from ortdiffusion.errors import InputError

if TYPE_CHECKING:
    from PIL.ImageCms import ImageCmsTransform

_WIDE_COLOUR = re.compile(r"(RGB[AX]?|LA|CMYK);16([BLN])")
_FAR = 1e9  # renderers give the empty background a depth beyond this
_SLIGHT = 1 / 400  # of the range: values that pass it by less, on average, only overshoot

CICP = "nclx_profile"  # the key of `info` for the codes of ITU-T H.273, as pillow-heif has it
COLOUR_KEYS = ("icc_profile", CICP, "srgb", "gamma", "chromaticity")

_D65 = (0.3127, 0.3290)
_P3 = (0.680, 0.320, 0.265, 0.690, 0.150, 0.060)
_SRGB = (*_D65, 0.640, 0.330, 0.300, 0.600, 0.150, 0.060)
# By their code: x and y of white, red, green and blue, which is the order of PNG's cHRM.
_PRIMARIES = {
    1: _SRGB,
    5: (*_D65, 0.640, 0.330, 0.290, 0.600, 0.150, 0.060),
    **dict.fromkeys((6, 7), (*_D65, 0.630, 0.340, 0.310, 0.595, 0.155, 0.070)),
    9: (*_D65, 0.708, 0.292, 0.170, 0.797, 0.131, 0.046),
    11: (0.314, 0.351, *_P3),
    12: (*_D65, *_P3),
}
# ICC's parametric curve: (a * x + b) ** g from x = d on, and c * x below. These are g, a, b, c, d.
_SRGB_CURVE = (2.4, 1 / 1.055, 0.055 / 1.055, 1 / 12.92, 0.04045)
_CURVES: dict[int, tuple[float, ...]] = {4: (2.2,), 5: (2.8,), 8: (1.0,), 13: _SRGB_CURVE}
_VIDEO_CURVES = (1, 6, 14, 15)
_HDR_CURVES = (16, 18)  # PQ and HLG
_D50 = (0.9642, 1.0, 0.8249)
_BRADFORD = np.array(
    [[0.8951, 0.2664, -0.1614], [-0.7502, 1.7135, 0.0367], [0.0389, -0.0685, 1.0296]]
)

_MODES = {b"GRAY": "L", b"RGB ": "RGB", b"CMYK": "CMYK"}
_RAMP = Image.frombytes("L", (256, 1), bytes(range(256)))

_HALF = 128
# By the opacity around a pixel: how faint it may be before its colour counts as a leftover.
_TOO_FAINT = [max(level // 4, 3) for level in range(256)]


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


def eight_bits(image: Image.Image, is_map: bool = False) -> Image.Image:
    """Return the image with 8 bits a channel and the same `info`. An 8-bit one isn't copied.

    A 16-bit photo keeps its brightness. A map, and any other depth, fills its `value_range`.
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


def fits_eight_bits(values: NDArray[Any]) -> bool:
    """Return True if the values are 8-bit levels widened to 16, as many editors save them."""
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


def space_of(image: Image.Image) -> bytes:
    """Return the colour space that a profile for this image has in its header."""
    if image.mode == "CMYK":
        return b"CMYK"
    return b"GRAY" if image.mode != "P" and Image.getmodebase(image.mode) == "L" else b"RGB "


def is_for(profile: bytes | None, space: bytes) -> bool:
    return profile is not None and profile[16:20] == space


def profile_of(image: Image.Image) -> bytes | None:
    """Return an image's ICC profile, or one made from its CICP codes or PNG's gAMA and cHRM."""
    # A PNG's text lands in `info` too, under any name.
    info = {key: value for key, value in image.info.items() if not isinstance(value, str)}
    own: bytes | None = info.get("icc_profile") or None
    codes = info.get(CICP) or {}
    primaries = _PRIMARIES.get(codes.get("color_primaries", 0))
    curve = _CURVES.get(transfer := codes.get("transfer_characteristics", 0))
    if transfer in _VIDEO_CURVES:  # as Chromium shows them
        curve = (2.4,) if codes.get("is_png") else _SRGB_CURVE
    if not (primaries and curve):
        if own:
            return own
        if transfer in _HDR_CURVES:
            raise InputError(
                "An image is in HDR, and the models work in standard range. Export it in SDR."
            )
        if "srgb" in info or not (gamma := info.get("gamma", 0)) > 0.01:
            return None
        primaries, curve = info.get("chromaticity", _SRGB), (1 / gamma,)
        # This is how programs write sRGB for readers that lack the sRGB chunk.
        if abs(gamma - 1 / 2.2) < 0.01 and np.allclose(primaries, _SRGB, atol=0.01):
            return None
    if (primaries, curve) == (_SRGB, _SRGB_CURVE):
        return None
    try:
        with np.errstate(all="raise"):
            return _matrix_profile(space_of(image), primaries, curve)
    except (ArithmeticError, ValueError, struct.error):  # no real colours, so viewers ignore them
        return None


def on_white(image: Image.Image) -> Image.Image:
    return laid_on("white", image)


def laid_on(colour: str, image: Image.Image) -> Image.Image:
    """Return an RGBA image as it looks on that colour, in RGB. Any other is returned as it is."""
    if image.mode != "RGBA":
        return image
    flat = Image.new("RGB", image.size, colour)
    flat.paste(image, mask=image)
    return flat


def is_transparent(image: Image.Image) -> bool:
    """Return True if any pixel is over half transparent. A model's alpha is seldom quite opaque."""
    return image.mode == "RGBA" and any(image.getchannel("A").histogram()[:_HALF])


def blended(top: Image.Image, bottom: Image.Image, mask: Image.Image) -> Image.Image:
    """Return `top` where the mask is white, `bottom` where it is black, and a mix between."""
    plain = Image.composite(top, bottom, mask)
    if plain.mode != "RGBA":
        return plain
    # Mixed by their opacity, or the colour that a transparent pixel hides would show.
    mixed = Image.composite(top.convert("RGBa"), bottom.convert("RGBa"), mask).convert("RGBA")
    return Image.composite(mixed, plain, mask.point([0, *[255] * 254, 0]))


def with_hidden_colour_filled(image: Image.Image) -> Image.Image:
    """Return an RGBA image in RGB, with the nearest visible colours where it is transparent.

    Whatever was hidden there would otherwise seep into the edges of an enlargement.
    """
    alpha = image.getchannel("A")
    too_faint = alpha.filter(ImageFilter.MaxFilter(3)).point(_TOO_FAINT)
    is_visible = ImageChops.subtract(alpha, too_faint).point([0] + [255] * 255)
    colours = image.convert("RGB")
    if is_visible.getextrema() != (0, 255):
        return colours
    grown = Image.merge("RGBA", [*colours.split(), is_visible])
    for x, y in ((1, 0), (-1, 0), (0, 1), (0, -1)):
        grown = Image.composite(grown, grown.crop((x, y, x + image.width, y + image.height)), grown)
    # Pillow averages by opacity, so each halving spreads the visible colours twice as far.
    halved = with_hidden_colour_filled(grown.reduce(2))
    region = (0, 0, image.width / 2, image.height / 2)
    filled = halved.resize(image.size, Image.Resampling.BILINEAR, region)
    filled.paste(grown, mask=grown)
    return filled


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


def _matrix_profile(space: bytes, primaries: Sequence[float], curve: Sequence[float]) -> bytes:
    def numbers(values: Sequence[float]) -> bytes:
        return struct.pack(f">{len(values)}i", *(round(value * 65536) for value in values))

    x, y = np.reshape(primaries, (4, 2)).T
    white, colours = np.split(np.stack([x, y, 1 - x - y]), [1], axis=1)
    white = white[:, 0] / y[0]
    to_d50 = np.linalg.solve(_BRADFORD, np.diag(_BRADFORD @ _D50 / (_BRADFORD @ white)) @ _BRADFORD)
    columns = (to_d50 @ (colours * np.linalg.solve(colours, white))).T
    tone = struct.pack(">4s4xH2x", b"para", 3 if len(curve) > 1 else 0) + numbers(curve)
    tags = {b"wtpt": b"XYZ \0\0\0\0" + numbers(_D50)}
    if space == b"GRAY":
        tags[b"kTRC"] = tone
    else:
        for letter, column in zip((b"r", b"g", b"b"), columns, strict=True):
            tags |= {letter + b"XYZ": b"XYZ \0\0\0\0" + numbers(column), letter + b"TRC": tone}
    table, size = struct.pack(">I", len(tags)), 132 + 12 * len(tags)
    for name, content in tags.items():
        table += struct.pack(">4sII", name, size, len(content))
        size += len(content)
    header = struct.pack(">I4xB3x4s4s4s12x4s28x", size, 4, b"mntr", space, b"XYZ ", b"acsp")
    return (header + numbers(_D50)).ljust(128, b"\0") + table + b"".join(tags.values())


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
