"""What each way of saving time does to the trained demo's pictures.

python -m benchmarks.quality
"""

import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

from PIL import Image

from ortdiffusion import Pipeline
from ortdiffusion.export import export_model
from ortdiffusion.manifest import Manifest
from ortdiffusion.runtime.catalog import DEMO_FOLDER
from ortdiffusion.runtime.metrics import psnr

SOURCE = Path(__file__).parent.parent / "models" / "demo-source"
STEPS = 20


def draw(model: Path, **options: Any) -> tuple[list[Image.Image], float]:
    """Every subject, and the seconds that they took."""
    with Pipeline(model, provider="cpu") as pipeline:
        pipeline.generate("a warm-up", steps=1)
        start, options = time.perf_counter(), {"steps": STEPS} | options
        images = [
            pipeline.generate(f"Draw a {subject}", seed=seed, **options).image
            for seed, subject in enumerate(Manifest.read(model).subjects)
        ]
        return images, time.perf_counter() - start


def compare(int8: Path) -> None:
    expected, whole = draw(DEMO_FOLDER)

    def show(label: str, model: Path, **options: Any) -> float:
        images, seconds = draw(model, **options)
        likeness = list(map(psnr, images, expected))
        median, least = statistics.median(likeness), min(likeness)
        print(f"{label:20} {seconds / whole:4.0%} of the time, {median:.1f} dB, worst {least:.1f}")
        return seconds

    show("int8", int8)
    show("int8 --fast", int8, fast=True)
    show("--guidance-end 0.6", DEMO_FOLDER, guidance_end=0.6)
    show("reuse alone", DEMO_FOLDER, fast=True, guidance_end=1)
    fast = show("--fast", DEMO_FOLDER, fast=True)
    _, one = draw(DEMO_FOLDER, steps=1)
    steps = max(round(1 + (STEPS - 1) * (fast - one) / (whole - one)), 1)
    show(f"--steps {steps}", DEMO_FOLDER, steps=steps)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        compare(export_model(SOURCE, Path(scratch, "int8"), precision="int8", provider="cpu"))
