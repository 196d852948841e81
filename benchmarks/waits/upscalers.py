"""Real-ESRGAN x4plus and the compact upscaler. Each time includes reading the weights.

Their authors' script runs fp32 on a CPU, so they are timed against that as well as torch's fastest.
"""

from functools import partial
from pathlib import Path

from PIL import Image

import ortdiffusion
from benchmarks.waits.timing import Places, Rows, command_seconds, peer_dtype, warm_seconds
from tests.support.pictures import photo

_SIDES = {"ESRGAN": (64, 200), "Compact": (64, 256, 600)}
_COMMAND = "Compact: 256 by the command"
_PEER_COMMAND = """
import sys
from PIL import Image
from tests.support import upscalers
weights = upscalers.load(sys.argv[1], sys.argv[4])
upscalers.upscale(weights, Image.open(sys.argv[2])).save(sys.argv[3])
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


def _dtypes(name: str, side: int) -> dict[str, str]:
    """Return the peer's type in each row."""
    return {f"{name}: {side}, against {dtype}": dtype for dtype in ("float32", peer_dtype())}


def ours(places: Places) -> Rows:
    for name, sides in _SIDES.items():
        for side in sides:
            job = partial(
                ortdiffusion.upscale, photo(side, side), places.work / name, provider="cpu"
            )
            yield from dict.fromkeys(_dtypes(name, side), warm_seconds(job)).items()
    source, output = _files(places)
    flags = ["-m", places.work / "Compact", "-o", output, "--provider", "cpu"]
    yield _COMMAND, command_seconds("-m", "ortdiffusion", "upscale", source, *flags)


def peer(places: Places) -> Rows:
    from tests.support import upscalers
    from tests.support.measures import psnr

    def upscale(name: str, dtype: str, image: Image.Image) -> object:
        return upscalers.upscale(upscalers.load(places.work / f"{name}.pth", dtype), image)

    for name, sides in _SIDES.items():
        image = photo(sides[0], sides[0])
        own = ortdiffusion.upscale(image, places.work / name, provider="cpu").image
        print(f"{name} agrees with fp32 at {psnr(own, upscale(name, 'float32', image)):.0f} dB")
        for side in sides:
            for row, dtype in _dtypes(name, side).items():
                yield row, warm_seconds(partial(upscale, name, dtype, photo(side, side)))
    arguments = (places.work / "Compact.pth", *_files(places), peer_dtype())
    yield _COMMAND, command_seconds("-c", _PEER_COMMAND, *arguments)
