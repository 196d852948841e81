"""How near a result is to the expected one."""

import math

import numpy as np
from PIL import Image

from ortdiffusion.runtime.arrays import Array

IDENTICAL_PSNR = 100.0


def relative_error(actual: Array, expected: Array) -> float:
    expected = expected.astype(np.float64)
    return float(np.linalg.norm(actual - expected)) / max(float(np.linalg.norm(expected)), 1e-30)


def largest_error(actual: Array, expected: Array) -> float:
    return float(np.abs(actual - expected.astype(np.float64)).max())


def psnr(first: Image.Image | Array, second: Image.Image | Array) -> float:
    square = np.mean((np.asarray(first, np.float64) - np.asarray(second, np.float64)) ** 2)
    return min(10 * math.log10(255**2 / square), IDENTICAL_PSNR) if square else IDENTICAL_PSNR
