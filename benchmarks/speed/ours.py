"""ortdiffusion, through its public API."""

import itertools
import os
import shutil
import statistics
import time
from pathlib import Path
from typing import Any

from benchmarks.speed.job import NEGATIVE, PROMPT, Draw, Drawing, Job
from ortdiffusion import Pipeline
from ortdiffusion.manifest import Manifest
from ortdiffusion.runtime.engine.selection import onnxruntime


def export(precision: str, job: Job) -> None:
    from ortdiffusion.export import export_model

    plain, folder = job.work / precision, _folder(precision, job)
    target = "cuda" if precision == "fp16" else "ort"
    options = {"target": target, "provider": "cpu", "validate": "none"}
    if not plain.exists():
        export_model(job.source, plain, precision=precision, **options)
    if not folder.exists():  # the same denoiser, with TAESD
        shutil.copytree(plain, folder, copy_function=os.link)
        export_model(job.source, folder, only="vae_decoder", force=True, vae=job.taesd, **options)


def _folder(precision: str, job: Job) -> Path:
    return job.work / (f"{precision}-taesd" if job.taesd else precision)


def open_pipeline(precision: str, provider: str, fast: bool, kernels: bool, job: Job) -> Draw:
    pipeline = Pipeline(_folder(precision, job), provider=provider, kernels=kernels)
    parts = Manifest.read(_folder(precision, job)).parts
    shares = {f"{name}_int8_share": p.int8_share for name, p in parts.items() if p.int8_share}
    options: dict[str, Any] = {"width": job.side, "height": job.side, "guidance": job.guidance}
    options |= {
        "sampler": "euler",
        "seed": 0,
        "fast": fast,
        "negative": NEGATIVE if job.rows == 2 else None,
    }
    in_graphs, numbers = _time_graphs(), itertools.count()

    def draw(steps: int) -> Drawing:
        ends, outside = [], []
        # Another prompt each time, since the peers don't cache theirs.
        run = pipeline.stream(
            f"{PROMPT} {next(numbers)}", steps=steps + (not job.decodes), **options
        )
        for step in itertools.islice(run, steps):
            ends.append(time.perf_counter() - (step.result.timings["decode"] if step.result else 0))
            if not step.result:
                outside.append(time.perf_counter() - sum(in_graphs))
        gaps = [1000 * (later - earlier) for earlier, later in itertools.pairwise(outside)]
        return Drawing(ends, shares | ({"python_ms": statistics.median(gaps)} if gaps else {}))

    return draw


def _time_graphs() -> list[float]:
    """From now on, the seconds of each of ONNX Runtime's runs are added to this list."""
    seconds: list[float] = []
    session = onnxruntime().InferenceSession

    def timed(method: Any) -> Any:
        def call(*arguments: Any) -> Any:
            start = time.perf_counter()
            result = method(*arguments)
            seconds.append(time.perf_counter() - start)
            return result

        return call

    session.run, session.run_with_iobinding = timed(session.run), timed(session.run_with_iobinding)
    return seconds
