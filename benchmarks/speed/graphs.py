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


def drawing(job: Job, load: Callable[[str], Run]) -> Draw:
    """`load` takes a network's name."""
    encoder, unet, decoder = map(load, ("text_encoder", "unet", job.decoder))
    ids = np.load(job.work / "ids.npy")[: job.rows]

    def draw(steps: int) -> Drawing:
        """The work of Euler steps, on a made-up schedule: only the time matters."""
        states, ends = encoder([ids]), []
        x = np.random.default_rng(0).standard_normal((1, 4, *[job.side // 8] * 2), np.float32)
        for timestep in np.linspace(999, 1, steps, dtype=np.float32):
            rows = unet([x.repeat(job.rows, 0), timestep[None], states])
            x = x - (rows[-1] + job.guidance * (rows[0] - rows[-1])) / steps
            ends.append(time.perf_counter())
        if job.decodes:
            pixels = decoder([x])[0].transpose(1, 2, 0).clip(-1, 1)
            Image.fromarray((pixels * 127.5 + 128).astype(np.uint8))
        return Drawing(ends)

    return draw
