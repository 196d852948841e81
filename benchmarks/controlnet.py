"""A guided step with one ControlNet, against a plain step and against diffusers'.

python -m benchmarks.controlnet MODEL CONTROLNET WORK

The first two are diffusers folders of SD 1.5. Exports go to WORK, and are reused if they are there.
"""

import gc
import itertools
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from PIL import Image

from benchmarks.speed import stock
from benchmarks.speed.job import NEGATIVE, PROMPT, Job
from ortdiffusion import Pipeline
from ortdiffusion.export import export_model

ROUNDS, STEPS, SIDE, GUIDANCE = 3, 4, 512, 7.5  # the first step loads, and isn't timed
PRECISIONS = ("fp32", "int8")
PEER = "diffusers"
HINT = Image.radial_gradient("L").resize((SIDE, SIDE)).convert("RGB")


def median_step(ends: list[float]) -> float:
    return statistics.median(later - earlier for earlier, later in itertools.pairwise(ends))


def our_steps(model: Path, controlnet: Path) -> Iterator[float]:
    """Yield the seconds of a plain step, and of a controlled one."""
    asked: dict[str, Any] = {"negative": NEGATIVE, "guidance": GUIDANCE, "sampler": "euler"}
    asked |= {"width": SIDE, "height": SIDE, "steps": STEPS + 1}  # so that none is decoded
    with Pipeline(model, provider="cpu") as pipeline:
        for control in ({}, {"controlnet": controlnet, "control_image": HINT}):
            options: dict[str, Any] = asked | control
            steps = itertools.islice(pipeline.stream(PROMPT, **options), STEPS)
            yield median_step([time.perf_counter() for _ in steps])


def stock_steps(job: Job, controlnet: Path) -> Iterator[float]:
    import diffusers

    plain = stock.load(job)
    module = diffusers.ControlNetModel.from_pretrained(controlnet)
    controlled = diffusers.StableDiffusionControlNetPipeline.from_pipe(plain, controlnet=module)
    controlled.set_progress_bar_config(disable=True)
    ends: list[float] = []

    def note(pipeline: Any, index: int, timestep: Any, tensors: Any) -> Any:
        ends.append(time.perf_counter())
        return tensors

    asked = {"negative_prompt": NEGATIVE, "guidance_scale": GUIDANCE, "output_type": "latent"}
    asked |= {"width": SIDE, "height": SIDE, "num_inference_steps": STEPS}
    for pipeline, control in ((plain, {}), (controlled, {"image": HINT})):
        pipeline(PROMPT, **asked, **control, callback_on_step_end=note)
        yield median_step(ends[-STEPS:])


def exported(source: Path, folder: Path, **options: Any) -> Path:
    if not folder.exists():
        export_model(source, folder, provider="cpu", validate="none", **options)
    return folder


def summary(ratios: list[float]) -> str:
    return f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"


def main(model: Path, controlnet: Path, work: Path) -> None:
    job = Job(model, work, SIDE, GUIDANCE, decodes=False)
    engines: dict[str, Callable[[], Iterator[float]]] = {PEER: lambda: stock_steps(job, controlnet)}
    for name in PRECISIONS:
        base = exported(model, work / name, precision=name)
        options = {"precision": name} | ({"base": base} if name == "int8" else {})
        engines[name] = partial(
            our_steps, base, exported(controlnet, work / f"{name}-control", **options)
        )
    rounds = defaultdict(list)
    for _, (name, steps) in itertools.product(range(ROUNDS), engines.items()):
        rounds[name].append(tuple(steps()))
        gc.collect()
    print("Engine | Plain, s | Controlled, s | Its cost | Ratio, plain | Ratio, controlled")
    for name, pairs in rounds.items():
        cells = [f"{statistics.median(each):.2f}" for each in zip(*pairs, strict=True)]
        cells.append(summary([controlled / plain for plain, controlled in pairs]))
        against = list(zip(rounds[PEER], pairs, strict=True))
        cells += [summary([peer[n] / own[n] for peer, own in against]) for n in range(2)]
        print(name, *cells, sep=" | ")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
