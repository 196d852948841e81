"""SD 1.5 in int8: loading, prompts, add-ons, adapters and previews, and an image by each interface.

Loading and changes of adapter include a tiny image, since graphs load late. diffusers' steps with
an adapter are its plain ones, as they are once it has merged the adapter.
"""

from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.serving import draw, serving
from benchmarks.speed import stock
from benchmarks.speed.job import Job
from benchmarks.waits.adapters import write_adapter
from benchmarks.waits.timing import (
    PROMPT,
    PROMPTS,
    Places,
    Rows,
    command_seconds,
    our_step,
    peer_dtype,
    peer_step,
    seconds,
    start_peer,
    warm_seconds,
)
from ortdiffusion import Pipeline
from tests.support.pictures import photo

_SIDE, _STEPS = 256, 2
_TINY: dict[str, Any] = {"width": 64, "height": 64}
_SIZE: dict[str, Any] = {"width": _SIDE, "height": _SIDE}
_ADAPTERS = {
    "LoRA": ("lora", 32),
    "other": ("lora", 16),
    "DoRA": ("dora", 32),
    "LoHa": ("loha", 32),
}
_PEER_COMMAND = """
import sys
from pathlib import Path
from benchmarks.speed import job, stock
source, dtype, prompt, side, steps, output = sys.argv[1:]
pipeline = stock.load(job.Job(Path(source), Path(), int(side), 7.5, True), dtype)
pipeline(prompt, int(side), int(side), int(steps)).images[0].save(output)
"""


def source_of(places: Places, name: str = "sd15") -> Path:
    from tests.support.checkpoints import write_full_size

    return places.made(name, partial(write_full_size, places.configs / name))


def prepare(places: Places) -> None:
    from tests.support import ip_adapters

    def write_ip_adapter(folder: Path) -> None:
        config = places.config("ip-adapter-encoder")
        ip_adapters.write_encoder(folder / "image_encoder", **config)
        unet = places.config("sd15", "unet")
        tensors = ip_adapters.tensors_for(unet, features=config["projection_dim"])
        ip_adapters.save(folder / "adapter.bin", tensors)

    base = places.export("sd15-int8", source_of(places), precision="int8")
    controlnet = source_of(places, "controlnet-sd15-canny")
    places.export("controlnet-bf16", controlnet, precision="bf16")
    ip_adapter = places.made("ip-adapter", write_ip_adapter) / "adapter.bin"
    places.export("ip-adapter-int8", ip_adapter, precision="int8")
    source_of(places, "taesd")
    for name, (kind, rank) in _ADAPTERS.items():
        places.made(f"{name}.safetensors", partial(write_adapter, base, "unet", kind, rank))


def ours(places: Places) -> Rows:
    work, image = places.work, photo(_SIDE, _SIDE)
    export = work / "sd15-int8"
    flags = ["--steps", _STEPS, "--width", _SIDE, "--height", _SIDE, "--sampler", "euler"]
    flags += ["-m", export, "--provider", "cpu", "-o", work / "out.png"]
    yield (
        "SD: an image by the command",
        command_seconds("-m", "ortdiffusion", "generate", PROMPT, *flags),
    )
    with serving([str(export)]) as (url, _):
        fields = {"steps": _STEPS, "sampler": "euler", **_SIZE}

        def ask() -> str:
            return draw(url, 1, export.name, fields | {"prompt": next(PROMPTS)})

        ask()
        yield "SD: an image by the server", warm_seconds(ask)

    pipelines: list[Pipeline] = []

    def tiny(**request: Any) -> None:
        pipelines[:] = pipelines or [Pipeline(export, provider="cpu")]
        pipelines[0].generate(PROMPT, steps=1, sampler="euler", **_TINY, **request)

    yield "SD: loading", seconds(tiny)
    (pipeline,) = pipelines
    generate = partial(pipeline.generate, steps=_STEPS, sampler="euler", **_SIZE)
    yield "SD: an image from Python", warm_seconds(lambda: generate(next(PROMPTS)))
    yield "CLIP: a prompt", warm_seconds(lambda: pipeline.encode(next(PROMPTS)))
    yield "SD: a step", our_step(pipeline, **_SIZE)
    with pipeline.stream(PROMPT, **_SIZE) as steps:
        step = next(steps)
        yield "SD: a preview", warm_seconds(step.preview)
        yield "SD: a quick preview", warm_seconds(partial(step.preview, quick=True))
    add_ons: dict[str, dict[str, Any]] = {
        "ControlNet": {"controlnet": work / "controlnet-bf16", "control_image": image},
        "IP-Adapter": {"ip_adapter": work / "ip-adapter-int8", "ip_image": image},
    }
    for name, request in add_ons.items():
        yield f"{name}: adding", seconds(partial(tiny, **request))
        yield f"{name}: a step", our_step(pipeline, **_SIZE, **request)
    tiny()

    def change(*names: str) -> None:
        pipeline.set_loras([work / f"{name}.safetensors" for name in names])
        tiny()

    for name in ("LoRA", "DoRA", "LoHa"):
        yield f"{name}: adding", seconds(partial(change, name))
        yield f"{name}: a step", our_step(pipeline, **_SIZE)
        if name == "LoRA":
            yield "LoRA: swapping", seconds(partial(change, "other"))
            yield "LoRA: removing", seconds(change)
        change()


def peer(places: Places) -> Rows:
    import diffusers
    import peft  # noqa: F401 (so that no row pays for importing it)
    import torch

    work, image, dtype = places.work, photo(_SIDE, _SIDE), start_peer()
    arguments = (work / "sd15", peer_dtype(), PROMPT, _SIDE, _STEPS, work / "out.png")
    yield "SD: an image by the command", command_seconds("-c", _PEER_COMMAND, *arguments)
    pipelines: list[Any] = []
    assert diffusers.StableDiffusionControlNetPipeline  # which it imports late

    def tiny(**request: Any) -> None:
        job = Job(work / "sd15", work, _SIDE, 7.5, decodes=True)
        pipelines[:] = pipelines or [stock.load(job, peer_dtype())]
        pipelines[-1](PROMPT, num_inference_steps=1, **_TINY, **request)

    yield "SD: loading", seconds(tiny)
    (pipeline,) = pipelines
    whole = seconds(partial(pipeline, PROMPT, num_inference_steps=_STEPS, **_SIZE))
    yield from dict.fromkeys(
        ("SD: an image from Python", "SD: an image by the server"), whole
    ).items()
    yield "CLIP: a prompt", warm_seconds(partial(pipeline.encode_prompt, PROMPT, "cpu", 1, False))
    plain = peer_step(pipeline, prompt=PROMPT, **_SIZE)
    yield from ((f"{name}: a step", plain) for name in ("SD", "LoRA", "DoRA", "LoHa"))
    latents = torch.randn(1, 4, _SIDE // 8, _SIDE // 8, dtype=dtype)
    yield "SD: a preview", warm_seconds(partial(pipeline.vae.decode, latents))
    taesd = diffusers.AutoencoderTiny.from_pretrained(work / "taesd", dtype=dtype)
    yield "SD: a quick preview", warm_seconds(partial(taesd.decode, latents))

    def add_controlnet() -> None:
        module = diffusers.ControlNetModel.from_pretrained(
            work / "controlnet-sd15-canny", dtype=dtype
        )
        kind = diffusers.StableDiffusionControlNetPipeline
        pipelines.append(
            kind(**pipeline.components, controlnet=module, requires_safety_checker=False)
        )
        tiny(image=image)

    yield "ControlNet: adding", seconds(add_controlnet)
    yield "ControlNet: a step", peer_step(pipelines.pop(), prompt=PROMPT, image=image, **_SIZE)

    def add_ip_adapter() -> None:
        pipeline.load_ip_adapter(str(work / "ip-adapter"), subfolder="", weight_name="adapter.bin")
        tiny(ip_adapter_image=image)

    yield "IP-Adapter: adding", seconds(add_ip_adapter)
    yield "IP-Adapter: a step", peer_step(pipeline, prompt=PROMPT, ip_adapter_image=image, **_SIZE)
    pipeline.unload_ip_adapter()

    def change(*names: str) -> None:
        pipeline.unload_lora_weights()
        for name in names:
            pipeline.load_lora_weights(work, weight_name=f"{name}.safetensors")
        tiny()

    yield "LoRA: adding", seconds(partial(change, "LoRA"))
    yield "LoRA: swapping", seconds(partial(change, "other"))
    yield "LoRA: removing", seconds(change)
    yield "DoRA: adding", seconds(partial(change, "DoRA"))
    change()
    yield "LoHa: adding", seconds(partial(_merge_loha, pipeline, work)) + seconds(tiny)


def _merge_loha(pipeline: Any, work: Path) -> None:
    """Add it to the weights in plain torch, since diffusers reads no LoHa."""
    from safetensors.torch import load_file

    tensors = load_file(work / "LoHa.safetensors")
    for layer in {name.rpartition(".")[0] for name in tensors}:
        first, second = (
            tensors[f"{layer}.hada_w{side}_a"].float() @ tensors[f"{layer}.hada_w{side}_b"].float()
            for side in "12"
        )
        pipeline.unet.get_submodule(layer.removeprefix("unet.")).weight += first * second
