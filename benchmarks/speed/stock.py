"""diffusers."""

import time
from typing import Any

from benchmarks.speed.job import NEGATIVE, PROMPT, Draw, Drawing, Job

_ENCODED_APART, _PROMPTS = ("flux2", "z-image"), "prompts.pt"


def load(job: Job, dtype: str = "float32", **parts: Any) -> Any:
    import diffusers
    import torch
    import transformers

    for library in (diffusers, transformers):
        library.utils.logging.set_verbosity_error()
        library.utils.logging.disable_progress_bar()
    has_only_half = all(".fp16." in path.name for path in job.source.glob("vae/*.safetensors"))
    parts |= {"safety_checker": None, "feature_extractor": None} if job.family == "sd" else {}
    if job.taesd:
        tiny = diffusers.AutoencoderTiny.from_pretrained(job.taesd)
        parts["vae"] = tiny.to(getattr(torch, dtype))
    pipeline = diffusers.DiffusionPipeline.from_pretrained(
        job.source, dtype=getattr(torch, dtype), variant="fp16" if has_only_half else None, **parts
    )
    pipeline.set_progress_bar_config(disable=True)
    if hasattr(pipeline, "unet"):  # one call a step, as for the others
        pipeline.scheduler = diffusers.EulerDiscreteScheduler.from_config(pipeline.scheduler.config)
        if dtype != "float32":
            pipeline.unet.to(memory_format=torch.channels_last)
            pipeline.vae.to(memory_format=torch.channels_last)
    return pipeline


def encode(job: Job) -> None:
    """Save a transformer's encoded prompts. Its two large networks don't fit together in fp32."""
    import torch

    if job.family in _ENCODED_APART and not (job.work / _PROMPTS).exists():
        pipeline = load(job, transformer=None)
        with torch.no_grad():
            rows = [pipeline.encode_prompt(text, "cpu")[0] for text in (PROMPT, NEGATIVE)]
        torch.save(rows, job.work / _PROMPTS)


def embeddings(job: Job, dtype: str = "float32") -> dict[str, Any]:
    """Return what `encode` saved. Only the steps then compare fairly."""
    import torch

    rows = torch.utils._pytree.tree_map(
        lambda x: x.to(getattr(torch, dtype)), torch.load(job.work / _PROMPTS)
    )
    return dict(zip(("prompt_embeds", "negative_prompt_embeds")[: job.rows], rows, strict=False))


def open_pipeline(dtype: str, job: Job, on_gpu: bool = False, compiled: bool = False) -> Draw:
    import torch

    prompts: dict[str, Any] = {"prompt": PROMPT, "negative_prompt": NEGATIVE}
    left_out = {}
    if job.family in _ENCODED_APART:
        prompts, left_out = embeddings(job, dtype), {"text_encoder": None}
    pipeline = load(job, dtype, **left_out).to("cuda" if on_gpu else "cpu")
    if compiled:
        pipeline.unet = torch.compile(pipeline.unet, mode="reduce-overhead", fullgraph=True)

    def draw(steps: int) -> Drawing:
        drawing = Drawing()

        def note(pipeline: Any, index: int, timestep: Any, tensors: Any) -> Any:
            if on_gpu:
                torch.cuda.synchronize()
            drawing.ends.append(time.perf_counter())
            return tensors

        pipeline(
            **prompts,
            width=job.side,
            height=job.side,
            guidance_scale=job.guidance,
            num_inference_steps=steps,
            callback_on_step_end=note,
            output_type="pil" if job.decodes else "latent",
        )
        return drawing

    return draw
