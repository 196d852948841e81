"""Written apart from the package's own, which these check."""

import numpy as np


def relative_error(actual, expected):
    actual, expected = np.asarray(actual, float), np.asarray(expected, float)
    assert actual.shape == expected.shape
    return np.sqrt(((actual - expected) ** 2).sum() / (expected**2).sum())


def psnr(first, second):
    assert first.size == second.size
    square = ((np.asarray(first, float) - np.asarray(second, float)) ** 2).mean()
    return 10 * np.log10(255**2 / square) if square else np.inf
