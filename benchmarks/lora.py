"""Switching LoRAs against loading the model.

python -m benchmarks.lora EXPORT
"""

import json
import re
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from ortdiffusion import Pipeline

ROUNDS = 3
KOHYA_LAYERS = r"attentions|self_attn|mlp"  # its default for Stable Diffusion


def write_lora(export: Path, path: Path, rank: int) -> Path:
    rng, tensors = np.random.default_rng(rank), {}
    for listing in export.glob("*/layers.json"):
        for layer, (outputs, inputs, *_) in json.loads(listing.read_bytes()).items():
            if re.search(KOHYA_LAYERS, layer):
                for role, shape in (("A", (rank, inputs)), ("B", (outputs, rank))):
                    values = (rng.standard_normal(shape) / 100).astype(np.float16)
                    tensors[f"{listing.parent.name}.{layer}.lora_{role}.weight"] = values
    save_file(tensors, path)
    return path


def seconds(job: Callable[[], object]) -> float:
    start = time.perf_counter()
    job()
    return time.perf_counter() - start


def one_round(export: Path, first: Path, second: Path) -> dict[str, float]:
    """Graphs load late, so each change is timed with the smallest image after it."""
    start = time.perf_counter()
    with Pipeline(export, provider="cpu") as pipe:
        draw = partial(pipe.generate, "a dog", steps=1, width=64, height=64, sampler="euler")
        draw()
        times = {"load the model": time.perf_counter() - start, "that image alone": seconds(draw)}
        for name, loras in (("add a LoRA", [first]), ("swap it", [second]), ("remove it", [])):
            times[name] = seconds(partial(pipe.set_loras, loras)) + seconds(draw)
    return times


def main(export: Path) -> None:
    rounds = defaultdict(list)
    with tempfile.TemporaryDirectory() as folder:
        loras = [write_lora(export, Path(folder, f"{n}.safetensors"), n) for n in (32, 16)]
        for _ in range(ROUNDS):
            for name, taken in one_round(export, *loras).items():
                rounds[name].append(taken)
    medians = {name: statistics.median(times) for name, times in rounds.items()}
    for name, median in medians.items():
        print(f"{name:17} {median:5.2f} s {median / medians['load the model']:5.2f}x")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
