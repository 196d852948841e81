"""The demo's subjects, drawn and then recognised by the emoji that they come nearest to."""

import functools
import runpy

import numpy as np
import pytest

from ortdiffusion import Pipeline
from ortdiffusion.manifest import Manifest
from ortdiffusion.runtime.catalog import DEMO_FOLDER
from tests.support.measures import psnr
from tests.support.paths import ROOT

SUBJECTS = Manifest.read(DEMO_FOLDER).subjects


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


def share_recognised(images):
    emoji = runpy.run_path(ROOT / "export" / "demo" / "emoji.py")
    if not emoji["FONT"].exists():
        pytest.skip("needs Debian's fonts-noto-color-emoji")
    pairs = [
        (symbol, colour) for symbol in emoji["EMOJI"] for colour in emoji["BACKGROUNDS"].values()
    ]
    targets = np.array([emoji["render"](*pair) for pair in pairs], np.float32)
    nearest = [((targets - np.asarray(i)) ** 2).mean(axis=(1, 2, 3)).argmin() for i in images]
    found = [emoji["subject"](pairs[index][0]) for index in nearest]
    return np.mean([name == subject for name, subject in zip(found, SUBJECTS, strict=True)])
