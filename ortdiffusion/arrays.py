"""The arrays that pass between graphs, images as arrays, and how far two of them differ."""

import math
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from ortdiffusion.errors import GenerationError

Array: TypeAlias = NDArray[Any]
Tensors: TypeAlias = dict[str, Array]
Values: TypeAlias = dict[str, Any]  # arrays, or ONNX Runtime's buffers on a device

IDENTICAL_PSNR = 100.0


class Size(NamedTuple):
    width: int
    height: int

    def divided(self, factor: int) -> "Size":
        return Size(self.width // factor, self.height // factor)

    def scaled(self, scale: float, multiple: int) -> "Size":
        """Return the size scaled, with each side rounded down to a multiple."""
        return Size(*(max(round(side * scale) // multiple, 1) * multiple for side in self))


def to_image(pixels: Array) -> Image.Image:
    levels = (np.clip(pixels[0] / 2 + 0.5, 0, 1) * 255).round().astype(np.uint8)
    return Image.fromarray(np.ascontiguousarray(levels.transpose(1, 2, 0)))


def to_pixels(image: Image.Image) -> Array:
    """Return the image as [1, channels, height, width], from -1 to 1."""
    pixels: Array = to_unit_pixels(image) * 2 - 1
    return pixels


def to_unit_pixels(image: Image.Image) -> Array:
    """Return the image as [1, channels, height, width], from 0 to 1."""
    return (np.asarray(image, np.float32) / 255).transpose(2, 0, 1)[None]


def require_finite(values: Array, stage: str, remedy: str) -> None:
    if not np.isfinite(values).all():
        raise GenerationError(f"The {stage} produced NaN or infinite values. {remedy}")


def relative_error(actual: Array, expected: Array) -> float:
    expected = expected.astype(np.float64)
    return float(np.linalg.norm(actual - expected)) / max(float(np.linalg.norm(expected)), 1e-30)


def largest_error(actual: Array, expected: Array) -> float:
    return float(np.abs(actual - expected.astype(np.float64)).max())


def psnr(first: Image.Image | Array, second: Image.Image | Array) -> float:
    square = np.mean((np.asarray(first, np.float64) - np.asarray(second, np.float64)) ** 2)
    return min(10 * math.log10(255**2 / square), IDENTICAL_PSNR) if square else IDENTICAL_PSNR
