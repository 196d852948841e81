"""Stable Diffusion as three bare graphs, for the peers that are only inference engines."""

import time
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from PIL import Image

from benchmarks.speed import stock
from benchmarks.speed.job import NEGATIVE, PROMPT, Draw, Drawing, Job

Run: TypeAlias = Callable[[list[Any]], Any]


def networks(job: Job) -> dict[str, tuple[Any, tuple[Any, ...]]]:
    """Return each torch module with example inputs, and save the prompts' tokens."""
    import torch

    if job.family == "sdxl":
        return {"unet": _sdxl_unet(job)}
    pipeline = stock.load(job)
    tokens = pipeline.tokenizer([PROMPT, NEGATIVE], padding="max_length", return_tensors="pt")
    np.save(job.work / "ids.npy", tokens.input_ids.numpy())

    class FirstOutput(torch.nn.Module):  # type: ignore[misc]
        def __init__(self, module: Any, method: str = "forward") -> None:
            super().__init__()
            self.module, self.method = module, method

        def forward(self, *inputs: Any) -> Any:
            return getattr(self.module, self.method)(*inputs, return_dict=False)[0]

    ids = tokens.input_ids[: job.rows]
    latents = torch.randn(job.rows, 4, job.side // 8, job.side // 8)
    states = torch.randn(job.rows, 77, pipeline.unet.config.cross_attention_dim)
    return {
        "text_encoder": (
            FirstOutput(pipeline.text_encoder).eval(),
            (ids,),
        ),
        "unet": (FirstOutput(pipeline.unet).eval(), (latents, torch.full([1], 500.0), states)),
        job.decoder: (FirstOutput(pipeline.vae, "decode").eval(), (latents[:1],)),
    }


def _sdxl_unet(job: Job) -> tuple[Any, tuple[Any, ...]]:
    """Return the UNet alone, with small inputs, since converting it takes most of the memory."""
    import torch

    unet = stock.load(job, text_encoder=None, text_encoder_2=None).unet

    class Positional(torch.nn.Module):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            self.unet = unet

        def forward(self, x: Any, timestep: Any, states: Any, pooled: Any, ids: Any) -> Any:
            added = {"text_embeds": pooled, "time_ids": ids}
            return self.unet(x, timestep, states, added_cond_kwargs=added, return_dict=False)[0]

    conditions = map(torch.from_numpy, sdxl_conditions(job))
    return Positional().eval(), (
        torch.randn(job.rows, 4, 16, 16),
        torch.full([1], 500.0),
        *conditions,
    )


def sdxl_conditions(job: Job) -> list[Any]:
    shapes = [(job.rows, 77, 2048), (job.rows, 1280), (job.rows, 6)]
    return [np.random.default_rng(0).standard_normal(shape, np.float32) for shape in shapes]


def drawing(job: Job, load: Callable[[str], Run]) -> Draw:
    """`load` takes a network's name."""
    unet, is_whole = load("unet"), job.family != "sdxl"
    if is_whole:
        encoder, decoder = load("text_encoder"), load(job.decoder)
        ids = np.load(job.work / "ids.npy")[: job.rows]

    def draw(steps: int) -> Drawing:
        """The work of Euler steps, on a made-up schedule: only the time matters."""
        conditions, ends = [encoder([ids])] if is_whole else sdxl_conditions(job), []
        x = np.random.default_rng(0).standard_normal((1, 4, *[job.side // 8] * 2), np.float32)
        for timestep in np.linspace(999, 1, steps, dtype=np.float32):
            rows = unet([x.repeat(job.rows, 0), timestep[None], *conditions])
            x = x - (rows[-1] + job.guidance * (rows[0] - rows[-1])) / steps
            ends.append(time.perf_counter())
        if job.decodes:
            pixels = decoder([x])[0].transpose(1, 2, 0).clip(-1, 1)
            Image.fromarray((pixels * 127.5 + 128).astype(np.uint8))
        return Drawing(ends)

    return draw
