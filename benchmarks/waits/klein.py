"""FLUX.2-klein in int8, with a fifth of its blocks: its prompt, a reference and a LoRA."""

import shutil
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.speed import stock
from benchmarks.speed.job import Job
from benchmarks.waits.adapters import write_adapter
from benchmarks.waits.timing import (
    PROMPT,
    PROMPTS,
    Places,
    Rows,
    our_step,
    peer_dtype,
    peer_step,
    seconds,
    start_peer,
)
from ortdiffusion import Pipeline
from tests.support.pictures import photo

_SIDE, _LORA = 256, "klein-lora.safetensors"
_SIZE: dict[str, Any] = {"width": _SIDE, "height": _SIDE}


def prepare(places: Places) -> None:
    from benchmarks import shallow
    from tests.support.checkpoints import write_full_size

    def write(folder: Path) -> None:
        write_full_size(places.configs / "flux2-klein", whole := folder.with_name("whole"))
        shallow.main(whole, folder)
        shutil.rmtree(whole)

    export = places.export("klein-int8", places.made("klein", write), precision="int8")
    places.made(_LORA, partial(write_adapter, export, "transformer", "lora", 32))


def ours(places: Places) -> Rows:
    with Pipeline(places.work / "klein-int8", provider="cpu") as pipeline:
        yield "Qwen3: loading, and 512 tokens", seconds(partial(pipeline.encode, next(PROMPTS)))
        yield "Qwen3: 512 tokens", seconds(partial(pipeline.encode, PROMPT))
        yield "klein: a step", our_step(pipeline, **_SIZE)
        step = our_step(pipeline, reference=photo(_SIDE, _SIDE), **_SIZE)
        yield "klein: a step with a reference", step
        yield "klein: a step with a LoRA", our_step(pipeline, lora=places.work / _LORA, **_SIZE)


def peer(places: Places) -> Rows:
    start_peer()
    job = Job(places.work / "klein", places.work, _SIDE, 1, decodes=False)
    pipelines: list[Any] = []
    embeds = {}

    def encode() -> None:
        embeds["prompt_embeds"] = pipelines[0].encode_prompt(PROMPT, "cpu")[0]

    assert stock.load(job, transformer=None, text_encoder=None)  # which imports all that it needs
    loading = seconds(lambda: pipelines.append(stock.load(job, peer_dtype(), transformer=None)))
    yield "Qwen3: loading, and 512 tokens", loading + seconds(encode)
    yield "Qwen3: 512 tokens", seconds(encode)
    pipelines.clear()  # both networks don't fit together in fp32
    step = partial(peer_step, stock.load(job, peer_dtype(), text_encoder=None), **embeds, **_SIZE)
    yield from dict.fromkeys(("klein: a step", "klein: a step with a LoRA"), step()).items()
    yield "klein: a step with a reference", step(image=photo(_SIDE, _SIDE))
