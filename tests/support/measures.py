"""How close two results are, and whether the demo's subjects can be recognised.

The measures are written apart from the package's own, which they check.
"""

import functools
import runpy

import numpy as np
import pytest

from ortdiffusion import Pipeline
from ortdiffusion.manifest import Manifest
from ortdiffusion.runtime.library import DEMO_FOLDER
from tests.support.paths import ROOT

SUBJECTS = Manifest.read(DEMO_FOLDER).subjects


def relative_error(actual, expected):
    actual, expected = np.asarray(actual, float), np.asarray(expected, float)
    assert actual.shape == expected.shape
    return np.sqrt(((actual - expected) ** 2).sum() / (expected**2).sum())


def psnr(first, second):
    assert first.size == second.size
    square = ((np.asarray(first, float) - np.asarray(second, float)) ** 2).mean()
    return 10 * np.log10(255**2 / square) if square else np.inf


@functools.cache
def draw_subjects(model="demo", **options):
    with Pipeline(model, provider="cpu") as pipe:
        return [
            pipe.generate(f"Draw a {subject}", seed=seed, **{"steps": 20} | options).image
            for seed, subject in enumerate(SUBJECTS)
        ]


def median_psnr(images):
    """Against the demo in fp32."""
    return np.median(list(map(psnr, images, draw_subjects())))


def nearest_emoji(images):
    """Return the subject and the background of the training image that is nearest to each."""
    emoji = runpy.run_path(ROOT / "export" / "demo" / "emoji.py")
    if not emoji["FONT"].exists():
        pytest.skip("needs Debian's fonts-noto-color-emoji")
    colours = emoji["BACKGROUNDS"]
    pairs = [(symbol, name) for symbol in emoji["EMOJI"] for name in colours]
    targets = np.array(
        [emoji["render"](symbol, colours[name]) for symbol, name in pairs], np.float32
    )
    nearest = [((targets - np.asarray(i)) ** 2).mean(axis=(1, 2, 3)).argmin() for i in images]
    return [(emoji["subject"](pairs[index][0]), pairs[index][1]) for index in nearest]


def share_recognised(images):
    """Return the share of images whose nearest emoji is the subject that was asked for."""
    found = nearest_emoji(images)
    return np.mean([name == subject for (name, _), subject in zip(found, SUBJECTS, strict=True)])


def overlap(first, second):
    """Of two subjects on white: the share of the pixels that either covers which both do."""
    first, second = (np.asarray(image).min(2) < 225 for image in (first, second))
    return (first & second).sum() / (first | second).sum()
