"""The engines under test. Each runs in a process of its own, and imports only what it needs."""

import json
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

PROMPT, NEGATIVE = "a photo of a dog on a sunlit beach", "blurry"

# Draws an image in so many steps, and gives the clock's reading at the end of each step.
Draw: TypeAlias = Callable[[int], list[float]]


@dataclass(frozen=True)
class Job:
    source: Path
    work: Path
    side: int
    guidance: float

    @property
    def pipeline_class(self) -> str:
        return str(json.loads((self.source / "model_index.json").read_bytes())["_class_name"])


@dataclass(frozen=True)
class Engine:
    open: Callable[[Job], Draw]
    prepare: Callable[[Job], None] = lambda job: None
    is_ours: bool = False
    only_for: str | None = None  # a pipeline class


def _export(precision: str, job: Job) -> None:
    from ortdiffusion.export import export_model

    options = {"precision": precision, "provider": "cpu", "validate": "none"}
    export_model(job.source, job.work / precision, **options)


def _open_ours(precision: str, job: Job) -> Draw:
    from ortdiffusion import Pipeline

    pipeline = Pipeline(job.work / precision, provider="cpu")
    options = {"width": job.side, "height": job.side, "guidance": job.guidance, "sampler": "euler"}

    def draw(steps: int) -> list[float]:
        ends = []
        # Another prompt each time, since the peers don't cache theirs.
        prompt = f"{PROMPT} {time.monotonic_ns() % 1000}"
        for step in pipeline.stream(prompt, negative=NEGATIVE, steps=steps, seed=0, **options):
            decoding = step.result.timings["decode"] if step.result else 0
            ends.append(time.perf_counter() - decoding)
        return ends

    return draw


def load_diffusers(job: Job, dtype: str = "float32") -> Any:
    import diffusers
    import torch

    is_half_variant = not any(job.source.glob("vae/diffusion_pytorch_model.safetensors"))
    is_half_variant &= any(job.source.glob("vae/*.fp16.safetensors"))
    pipeline = diffusers.DiffusionPipeline.from_pretrained(
        job.source,
        dtype=getattr(torch, dtype),
        variant="fp16" if is_half_variant else None,
        safety_checker=None,
        feature_extractor=None,
    )
    pipeline.set_progress_bar_config(disable=True)
    if "unet" in pipeline.components:  # one call a step, as for the others
        pipeline.scheduler = diffusers.EulerDiscreteScheduler.from_config(pipeline.scheduler.config)
        if dtype == "bfloat16":
            pipeline.unet.to(memory_format=torch.channels_last)
            pipeline.vae.to(memory_format=torch.channels_last)
    return pipeline


def _open_diffusers(dtype: str, job: Job) -> Draw:
    pipeline = load_diffusers(job, dtype)

    def draw(steps: int) -> list[float]:
        ends = []

        def note(pipeline: Any, index: int, timestep: Any, tensors: Any) -> Any:
            ends.append(time.perf_counter())
            return tensors

        pipeline(
            PROMPT,
            negative_prompt=NEGATIVE,
            width=job.side,
            height=job.side,
            guidance_scale=job.guidance,
            num_inference_steps=steps,
            callback_on_step_end=note,
        )
        return ends

    return draw


def engines() -> dict[str, Engine]:
    from benchmarks.speed import plain

    def ours(precision: str, only_for: str | None = None) -> Engine:
        return Engine(partial(_open_ours, precision), partial(_export, precision), True, only_for)

    sd = "StableDiffusionPipeline"
    return {
        "ours-fp32": ours("fp32"),
        "ours-int8": ours("int8", "ZImagePipeline"),
        "ours-int4": ours("int4", "ZImagePipeline"),
        "diffusers-fp32": Engine(partial(_open_diffusers, "float32")),
        "diffusers-bf16": Engine(partial(_open_diffusers, "bfloat16")),
        "plain-export": Engine(plain.open_on_onnxruntime, plain.export, only_for=sd),
        "openvino": Engine(plain.open_on_openvino, plain.export, only_for=sd),
    }
