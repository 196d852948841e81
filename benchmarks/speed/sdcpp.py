"""stable-diffusion.cpp, through its Python binding."""

import itertools
import time
from pathlib import Path

import psutil

from benchmarks.speed.job import NEGATIVE, PROMPT, Draw, Drawing, Job


def convert(job: Job) -> None:
    """Write Z-Image's two large networks as Q8_0, since it reads no shards."""
    import gguf
    from safetensors import safe_open

    for part in ("text_encoder", "transformer") if job.family == "z-image" else ():
        if _path(job, part).exists():
            continue
        writer = gguf.GGUFWriter(_path(job, part), part, use_temp_file=True)
        for shard in sorted((job.source / part).glob("*.safetensors")):
            with safe_open(shard, "pt") as tensors:
                for key in tensors.keys():  # noqa: SIM118 (it is no dict)
                    values, kind = tensors.get_tensor(key).float().numpy(), None
                    if values.ndim == 2 and min(values.shape) > 256:
                        kind = gguf.GGMLQuantizationType.Q8_0
                        values = gguf.quantize(values, kind)
                    is_bare = part == "text_encoder" and not key.startswith("model.")
                    writer.add_tensor("model." * is_bare + key, values, raw_dtype=kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()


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
