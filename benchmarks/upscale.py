"""An upscaler's time against plain torch, and the command's peak memory (Linux).

python -m benchmarks.upscale [--size 2048] [--blocks 23] [--compact] [--format png]

The weights are random, and of the published widths. Time is taken on one tile, in turns. Memory
is that of the whole command, on an image of `--size` a side, and `--size 0` leaves it out.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import torch

import ortdiffusion
from benchmarks.lora import seconds
from ortdiffusion.export import export_model
from ortdiffusion.runtime.engine.machine import usable_threads
from ortdiffusion.runtime.upscaling import TILE
from tests.support import upscalers
from tests.support.measures import psnr
from tests.support.pictures import photo

# Started by a small process, since a child's peak begins at its parent's size.
_PEAK = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def compare(weights: dict[str, torch.Tensor], export: Path, threads: int, rounds: int) -> None:
    image = photo(TILE, TILE)
    torch.set_num_threads(threads)
    ours = partial(ortdiffusion.upscale, image, export, provider="cpu", threads=threads)
    plain = partial(upscalers.upscale, weights, image)
    agreement = psnr(ours().image, plain())
    times = [(seconds(ours), seconds(plain)) for _ in range(rounds)]
    own, torchs = map(statistics.median, zip(*times, strict=True))
    print(f"{TILE} x {TILE}: {own:.2f} s with loading, and {torchs:.2f} s in torch without")
    print(f"{own / torchs:.2f} times torch's time, agreeing at {agreement:.0f} dB")


def run_command(export: Path, size: int, suffix: str, threads: int) -> None:
    source, result = export.with_name("in.png"), export.with_name(f"out.{suffix}")
    photo(size, size).save(source)
    flags = ["-m", export, "-o", result, "--provider", "cpu", "--threads", str(threads)]
    command = [sys.executable, "-m", "ortdiffusion", "upscale", *map(str, [source, *flags])]
    start = time.perf_counter()
    peak = int(subprocess.check_output([sys.executable, "-c", _PEAK, *command])) * 1024
    print(f"{size} x {size}: {time.perf_counter() - start:.0f} s, {peak / 1e9:.2f} GB at the peak")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=2048)
    parser.add_argument("--blocks", type=int, help="Default: 23, or 32 layers if compact.")
    parser.add_argument("--compact", action="store_true")
    parser.add_argument("--format", default="png", choices=("png", "jpg", "webp"))
    parser.add_argument("--threads", type=int, default=usable_threads() or os.cpu_count() or 1)
    parser.add_argument("--rounds", type=int, default=3, help="Of timing. 0 leaves it out.")
    given = parser.parse_args()
    if given.compact:
        weights = upscalers.compact(given.blocks or 32, features=64)
    else:
        weights = upscalers.esrgan(given.blocks or 23, features=64, growth=32)
    with tempfile.TemporaryDirectory() as folder:
        file = upscalers.save(Path(folder, "upscaler.pth"), weights)
        export = export_model(file, Path(folder, "export"), provider="cpu")
        if given.rounds:
            compare(weights, export, given.threads, given.rounds)
        if given.size:
            run_command(export, given.size, given.format, given.threads)


if __name__ == "__main__":
    main()
