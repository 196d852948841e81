"""What each way of saving time does to a small trained model's images.

python -m benchmarks.quality [SOURCE]
"""

import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from ortdiffusion import Pipeline
from ortdiffusion.arrays import psnr
from ortdiffusion.export import export_model
from ortdiffusion.manifest import Manifest
from ortdiffusion.runtime.library import DEMO_FOLDER
from ortdiffusion.runtime.models import FAMILIES
from ortdiffusion.runtime.sampling.forecast import is_forecast
from ortdiffusion.runtime.sampling.samplers import FLOW_SAMPLERS

DEMO_SOURCE = Path(__file__).parent.parent / "models" / "demo-source"
USUAL: dict[str, Any] = {"steps": 20, "guidance": 3}  # guidance is on SD's scale, where 1 is off
_BACKGROUNDS = ("", " on blue")
_SETTINGS: list[dict[str, Any]] = [
    {},
    *({"sampler": name} for name in ("dpmpp-2m", "pndm", "euler-a")),
    {"sampler": "dpmpp-2m", "schedule": "karras"},
    {"steps": 10},
    {"guidance": 7.5},
    *({"guidance": 7.5, "sampler": name} for name in ("dpmpp-2m", "euler-a")),
    *({"guidance": 7.5, "steps": steps} for steps in (10, 50)),
]


def draw(model: Path, **options: Any) -> list[Image.Image]:
    """Each of the demo's subjects on two backgrounds, each with a seed of its own."""
    subjects = Manifest.read(DEMO_FOLDER).subjects
    prompts = [f"a {subject}{background}" for background in _BACKGROUNDS for subject in subjects]
    options = USUAL | options
    options["guidance"] += FAMILIES[str(Manifest.read(model).family)].neutral_guidance - 1
    with Pipeline(model, provider="cpu") as pipeline:
        return [
            pipeline.generate(prompt, seed=seed, **options).image
            for seed, prompt in enumerate(prompts)
        ]


def show(label: str, images: list[Image.Image], expected: list[Image.Image]) -> None:
    median, tenth = np.percentile(list(map(psnr, images, expected)), [50, 10])
    print(f"  {label:20} median {median:.1f} dB, tenth percentile {tenth:.1f}", flush=True)


def is_flow(model: Path) -> bool:
    recipe = Manifest.read(model).recipe
    return recipe is not None and recipe.training.prediction == "flow"


def compare_precisions(source: Path, fp32: Path, scratch: Path) -> None:
    def exported(precision: str) -> Path:
        return export_model(source, scratch / precision, precision=precision, provider="cpu")

    print(USUAL)
    expected, int8 = draw(fp32), exported("int8")
    show("int8", draw(int8), expected)
    show("int8 --fast", draw(int8, fast=True), expected)
    other = "int4" if is_flow(fp32) else "bf16"
    show(other, draw(exported(other)), expected)
    show("--guidance-end 0.6", draw(fp32, guidance_end=0.6), expected)


def compare_fast(model: Path, settings: dict[str, Any]) -> None:
    """Set `--fast` beside the steps that call the denoiser as often."""
    print(USUAL | settings)
    expected, steps = draw(model, **settings), (USUAL | settings)["steps"]
    fewer = sum(not is_forecast(index, steps) for index in range(steps))
    show("--fast", draw(model, **settings, fast=True), expected)
    show(f"--steps {fewer}", draw(model, **settings | {"steps": fewer}), expected)


def main(source: Path, scratch: Path) -> None:
    fp32 = export_model(source, scratch / "fp32", precision="fp32", provider="cpu")
    compare_precisions(source, fp32, scratch)
    for settings in _SETTINGS:
        suits_flow = (
            settings.get("sampler", "euler") in FLOW_SAMPLERS and "schedule" not in settings
        )
        if suits_flow or not is_flow(fp32):
            compare_fast(fp32, settings)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(sys.argv[1]) if sys.argv[1:] else DEMO_SOURCE, Path(folder))
