"""What each way of saving time does to a small trained model's pictures.

python -m benchmarks.quality [SOURCE]
"""

import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from ortdiffusion import Pipeline
from ortdiffusion.export import export_model
from ortdiffusion.manifest import Manifest
from ortdiffusion.runtime.catalog import DEMO_FOLDER
from ortdiffusion.runtime.metrics import psnr
from ortdiffusion.runtime.sampling.forecast import is_forecast

DEMO_SOURCE = Path(__file__).parent.parent / "models" / "demo-source"
USUAL: dict[str, Any] = {"steps": 20, "guidance": 3}
_BACKGROUNDS = ("", " on blue")
_OTHER_SETTINGS: list[dict[str, Any]] = [
    *({"sampler": name} for name in ("dpmpp-2m", "pndm", "euler-a")),
    {"sampler": "dpmpp-2m", "schedule": "karras"},
    {"steps": 10},
    {"guidance": 7.5},
]


def draw(model: Path, **options: Any) -> list[Image.Image]:
    """Each of the demo's subjects on two backgrounds, each with a seed of its own."""
    subjects = Manifest.read(DEMO_FOLDER).subjects
    prompts = [f"a {subject}{background}" for background in _BACKGROUNDS for subject in subjects]
    with Pipeline(model, provider="cpu") as pipeline:
        return [
            pipeline.generate(prompt, seed=seed, **USUAL | options).image
            for seed, prompt in enumerate(prompts)
        ]


def show(label: str, images: list[Image.Image], expected: list[Image.Image]) -> None:
    median, tenth = np.percentile(list(map(psnr, images, expected)), [50, 10])
    print(f"  {label:20} median {median:.1f} dB, tenth percentile {tenth:.1f}", flush=True)


def compare_fast(model: Path, settings: dict[str, Any]) -> list[Image.Image]:
    """Set `--fast` beside the steps that call the denoiser as often. Return the full run's."""
    print(USUAL | settings)
    expected, steps = draw(model, **settings), (USUAL | settings)["steps"]
    fewer = sum(not is_forecast(index, steps) for index in range(steps))
    show("--fast", draw(model, **settings, fast=True), expected)
    show(f"--steps {fewer}", draw(model, **settings | {"steps": fewer}), expected)
    return expected


def main(source: Path, scratch: Path) -> None:
    fp32, int8 = (
        export_model(source, scratch / precision, precision=precision, provider="cpu")
        for precision in ("fp32", "int8")
    )
    expected = compare_fast(fp32, {})
    show("int8", draw(int8), expected)
    show("int8 --fast", draw(int8, fast=True), expected)
    show("--guidance-end 0.6", draw(fp32, guidance_end=0.6), expected)
    for settings in _OTHER_SETTINGS:
        compare_fast(fp32, settings)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(sys.argv[1]) if sys.argv[1:] else DEMO_SOURCE, Path(folder))
