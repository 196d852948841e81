"""An image's colour space as an ICC profile, however its file states it."""

import struct
from collections.abc import Sequence

import numpy as np
from PIL import Image

from ortdiffusion.errors import InputError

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


def space_of(image: Image.Image) -> bytes:
    """Return the colour space that a profile for this image has in its header."""
    if image.mode == "CMYK":
        return b"CMYK"
    return b"GRAY" if image.mode != "P" and Image.getmodebase(image.mode) == "L" else b"RGB "


def is_for(profile: bytes | None, space: bytes) -> bool:
    return profile is not None and profile[16:20] == space


def profile_of(image: Image.Image) -> bytes | None:
    """Return its own profile, or one made from its CICP codes, or from PNG's gAMA and cHRM."""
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
