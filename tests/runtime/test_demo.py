import runpy

import numpy as np
import pytest

from ortdiffusion.manifest import Manifest
from ortdiffusion.runtime.catalog import DEMO_FOLDER
from tests.support.paths import DEMO_SOURCE, ROOT, snapshot


def test_subjects_come_out_nearest_to_their_emoji(demo):
    emoji = runpy.run_path(ROOT / "export" / "demo" / "emoji.py")
    if not emoji["FONT"].exists():
        pytest.skip("needs Debian's fonts-noto-color-emoji")
    pairs = [
        (symbol, colour) for symbol in emoji["EMOJI"] for colour in emoji["BACKGROUNDS"].values()
    ]
    targets = np.array([emoji["render"](*pair) for pair in pairs], np.float32)
    subjects = Manifest.read(DEMO_FOLDER).subjects
    right = 0
    for seed, subject in enumerate(subjects):
        drawn = np.asarray(demo.generate(f"Draw a {subject}", seed=seed, steps=20).image)
        nearest = ((targets - drawn) ** 2).mean(axis=(1, 2, 3)).argmin()
        right += emoji["subject"](pairs[nearest][0]) == subject
    print(f"{right} of {len(subjects)} subjects")
    assert {"dog", "cat"} <= set(subjects)
    assert right >= 0.9 * len(subjects)


def test_the_demo_is_whole_and_small():
    Manifest.read(DEMO_FOLDER).check_files(DEMO_FOLDER, hashes=True)
    assert sum(map(len, snapshot(DEMO_FOLDER).values())) <= 20e6
    assert sum(map(len, snapshot(DEMO_SOURCE).values())) <= 12e6
