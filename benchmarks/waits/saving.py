"""Saving a photograph, beside Pillow's own `save` at the same quality."""

import itertools
import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path

from PIL import Image

from benchmarks.waits.timing import Places, Rows, warm_seconds
from ortdiffusion.runtime.results import save_image


def prepare(places: Places) -> None:
    from skimage import data

    shutil.copyfile(Path(data.__file__).with_name("astronaut.png"), places.work / "photo.png")


def _rows(places: Places, save: Callable[[Image.Image, Path], object]) -> Rows:
    for suffix, side in itertools.product(("png", "jpg", "webp"), (512, 2048)):
        image = Image.open(places.work / "photo.png").resize((side, side))
        taken = warm_seconds(partial(save, image, path := places.work / f"out.{suffix}"))
        print(f"{path.stat().st_size // 1000} kB")
        yield f"Saving: {suffix}, {side}", taken


def ours(places: Places) -> Rows:
    return _rows(places, save_image)


def peer(places: Places) -> Rows:
    return _rows(places, partial(Image.Image.save, quality=95))
