"""Real-ESRGAN x4plus and the compact upscaler. Each time includes reading the weights."""

from functools import partial
from pathlib import Path

from PIL import Image

import ortdiffusion
from benchmarks.waits.timing import Places, Rows, command_seconds, warm_seconds
from tests.support.pictures import photo

_SIDES = {"ESRGAN": (64, 200), "Compact": (64, 256, 600)}
_COMMAND = "Compact: 256 by the command"
_PEER_COMMAND = """
import sys, torch
from PIL import Image
from tests.support import upscalers
upscalers.upscale(torch.load(sys.argv[1]), Image.open(sys.argv[2])).save(sys.argv[3])
"""


def prepare(places: Places) -> None:
    from tests.support import upscalers

    weights = {
        "ESRGAN": upscalers.esrgan(23, features=64, growth=32),
        "Compact": upscalers.compact(32, features=64),
    }
    for name in _SIDES:
        places.export(
            name, places.made(f"{name}.pth", partial(upscalers.save, content=weights[name]))
        )
    photo(256, 256).save(places.work / "in.png")


def _files(places: Places) -> tuple[Path, Path]:
    (output := places.work / "out.png").unlink(missing_ok=True)
    return places.work / "in.png", output


def ours(places: Places) -> Rows:
    for name, sides in _SIDES.items():
        for side in sides:
            job = partial(
                ortdiffusion.upscale, photo(side, side), places.work / name, provider="cpu"
            )
            yield f"{name}: {side}", warm_seconds(job)
    source, output = _files(places)
    flags = ["-m", places.work / "Compact", "-o", output, "--provider", "cpu"]
    yield _COMMAND, command_seconds("-m", "ortdiffusion", "upscale", source, *flags)


def peer(places: Places) -> Rows:
    import torch

    from tests.support import upscalers
    from tests.support.measures import psnr

    def upscale(file: Path, image: Image.Image) -> object:
        return upscalers.upscale(torch.load(file), image)

    for name, sides in _SIDES.items():
        plain = partial(upscale, places.work / f"{name}.pth")
        image = photo(sides[0], sides[0])
        own = ortdiffusion.upscale(image, places.work / name, provider="cpu").image
        print(f"{name} agrees with torch at {psnr(own, plain(image)):.0f} dB")
        for side in sides:
            yield f"{name}: {side}", warm_seconds(partial(plain, photo(side, side)))
    yield (
        _COMMAND,
        command_seconds("-c", _PEER_COMMAND, places.work / "Compact.pth", *_files(places)),
    )
