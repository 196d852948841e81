"""What the groups of rows share: their files, their clocks and the peer's settings."""

import itertools
import json
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

from ortdiffusion import Pipeline
from ortdiffusion.runtime.engine.machine import has_bf16

Rows: TypeAlias = Iterator[tuple[str, float]]  # each wait's name and seconds

PROMPT = "a photo of a dog on a sunlit beach"
PROMPTS = (f"{PROMPT} {number}" for number in itertools.count())  # which no cache has seen
_SHORT_SECONDS, _STEPS = 1.5, 3


@dataclass(frozen=True)
class Places:
    configs: Path
    work: Path

    def config(self, *names: str) -> dict[str, Any]:
        config: dict[str, Any] = json.loads(Path(self.configs, *names, "config.json").read_bytes())
        return config

    def made(self, name: str, make: Callable[[Path], object]) -> Path:
        """Return a file or folder of the work, which is made unless an earlier run left it."""
        path, partial = self.work / name, self.work / "partial" / name
        if not path.exists():
            shutil.rmtree(partial.parent, ignore_errors=True)
            partial.parent.mkdir()
            make(partial)
            partial.rename(path)
        return path

    def export(self, name: str, source: Path, **options: Any) -> Path:
        from ortdiffusion.export import export_model

        options = {"provider": "cpu", "validate": "none"} | options
        return self.made(name, lambda folder: export_model(source, folder, **options))


def seconds(job: Callable[[], object]) -> float:
    start = time.perf_counter()
    job()
    return time.perf_counter() - start


def warm_seconds(job: Callable[[], object]) -> float:
    """Return a long job's time, or the median of three more runs of a short one."""
    first = seconds(job)
    return first if first > _SHORT_SECONDS else statistics.median(seconds(job) for _ in range(3))


def command_seconds(*arguments: object) -> float:
    command = [sys.executable, *map(str, arguments)]
    return seconds(lambda: subprocess.run(command, check=True, capture_output=True))


def _median_gap(ends: Iterable[float]) -> float:
    return statistics.median(later - earlier for earlier, later in itertools.pairwise(ends))


def our_step(pipeline: Pipeline, **request: Any) -> float:
    """Return a step's time. The first loads graphs, and the last would decode."""
    with pipeline.stream(PROMPT, steps=_STEPS + 1, sampler="euler", **request) as steps:
        return _median_gap(time.perf_counter() for _ in itertools.islice(steps, _STEPS))


def peer_step(pipeline: Any, **request: Any) -> float:
    ends: list[float] = []

    def note(pipeline: Any, index: int, timestep: Any, tensors: Any) -> Any:
        ends.append(time.perf_counter())
        return tensors

    pipeline.set_progress_bar_config(disable=True)
    request |= {"output_type": "latent", "callback_on_step_end": note}
    pipeline(num_inference_steps=_STEPS, **request)
    return _median_gap(ends)


def peer_dtype() -> str:
    """Return torch's fastest type on this CPU."""
    return "bfloat16" if has_bf16() else "float32"


def start_peer() -> Any:
    """Set torch up for inference, and return its fastest type."""
    import torch

    torch.set_grad_enabled(False)
    return getattr(torch, peer_dtype())
