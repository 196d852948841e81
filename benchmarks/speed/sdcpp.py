"""stable-diffusion.cpp, through its Python binding."""

import itertools
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import psutil

from benchmarks.speed.job import NEGATIVE, PROMPT, Draw, Drawing, Job
from ortdiffusion.arrays import Array


def convert(job: Job) -> None:
    """Write Z-Image's two large networks as Q8_0, since it reads no shards."""
    import gguf

    for part in ("text_encoder", "transformer"):
        if _path(job, part).exists():
            continue
        writer = gguf.GGUFWriter(_path(job, part), part, use_temp_file=True)
        for key, values in _tensors(job.source / part):
            kind = None
            if values.ndim == 2 and min(values.shape) > 256:
                kind = gguf.GGMLQuantizationType.Q8_0
            is_bare = part == "text_encoder" and not key.startswith("model.")
            stored = gguf.quantize(values, kind) if kind else values
            writer.add_tensor("model." * is_bare + key, stored, raw_dtype=kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()


def _tensors(folder: Path) -> Iterator[tuple[str, Array]]:
    """Yield a network's weights in fp32, with diffusers' q, k and v joined as it wants them."""
    from safetensors import safe_open

    shards: dict[str, Path] = {}
    for path in folder.glob("*.safetensors"):
        shards |= dict.fromkeys(safe_open(path, "pt").keys(), path)

    def read(key: str) -> Array:
        return np.asarray(safe_open(shards[key], "pt").get_tensor(key).float())

    for key in sorted(shards):
        if ".to_q." in key:
            three = [read(key.replace("to_q", name)) for name in ("to_q", "to_k", "to_v")]
            yield key.replace("to_q", "qkv"), np.concatenate(three)
        elif ".to_k." not in key and ".to_v." not in key:
            yield key, read(key)


def open_model(job: Job) -> Draw:
    from stable_diffusion_cpp import StableDiffusion

    # Its flash attention, direct convolutions, f32 and Q8_0 all make a UNet slower on a CPU.
    files, kind = {"model_path": job.source}, "f16"
    if job.family == "z-image":
        kind = "default"
        files = {
            "diffusion_model_path": _path(job, "transformer"),
            "llm_path": _path(job, "text_encoder"),
            "vae_path": next((job.source / "vae").glob("*.safetensors")),
        }
    if job.taesd:
        files["taesd_path"] = next(job.taesd.glob("*.safetensors"))
    paths = {name: str(path) for name, path in files.items()}
    threads = psutil.cpu_count(logical=False)
    model = StableDiffusion(
        **paths, wtype=kind, n_threads=threads, vae_decode_only=True, verbose=False
    )
    numbers = itertools.count()

    def draw(steps: int) -> Drawing:
        drawing = Drawing()

        def note(step: int, total: int, seconds: float) -> None:
            if total == steps and step == len(drawing.ends) + 1:
                drawing.ends.append(time.perf_counter())

        model.generate_image(
            f"{PROMPT} {next(numbers)}",
            NEGATIVE,
            width=job.side,
            height=job.side,
            cfg_scale=job.guidance if job.rows == 2 else 1,
            sample_method="euler",
            sample_steps=steps,
            progress_callback=note,
        )
        return drawing

    return draw


def _path(job: Job, part: str) -> Path:
    return job.work / f"{part}.gguf"
