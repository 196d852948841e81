from ortdiffusion.manifest import Manifest
from ortdiffusion.runtime.library import DEMO_FOLDER
from tests.support.measures import SUBJECTS, draw_subjects, median_psnr, share_recognised
from tests.support.paths import DEMO_SOURCE, snapshot


def test_subjects_come_out_nearest_to_their_emoji():
    share = share_recognised(draw_subjects())
    print(f"{share:.0%} of {len(SUBJECTS)} subjects")
    assert {"dog", "cat"} <= set(SUBJECTS)
    assert share >= 0.9


def test_fast_keeps_the_subjects_and_30_db():
    images = draw_subjects(fast=True)
    print(f"--fast: {median_psnr(images):.1f} dB, {share_recognised(images):.0%} of the subjects")
    assert 30 <= median_psnr(images) < 70
    assert share_recognised(images) >= 0.9


def test_the_demo_is_whole_and_small():
    Manifest.read(DEMO_FOLDER).check_files(DEMO_FOLDER, hashes=True)
    assert sum(map(len, snapshot(DEMO_FOLDER).values())) <= 20e6
    assert len(snapshot(DEMO_FOLDER)) == 1 + len(Manifest.read(DEMO_FOLDER).files)
    assert sum(map(len, snapshot(DEMO_SOURCE).values())) <= 12e6
