"""Each kind of VAE both ways, as an int8 model has it, and SD's decoder in tiles.

Z-Image's is also FLUX.1's, and SDXL's has the same layers.
"""

import itertools
import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.waits import sd
from benchmarks.waits.timing import Places, Rows, seconds, start_peer, warm_seconds
from ortdiffusion.arrays import Array
from ortdiffusion.manifest import VAE_DECODER, VAE_ENCODER, Manifest
from ortdiffusion.runtime import vae
from ortdiffusion.runtime.engine.machine import MEMORY_VARIABLE
from ortdiffusion.runtime.engine.providers import PROVIDERS
from ortdiffusion.runtime.engine.session_pool import SessionPool
from ortdiffusion.runtime.model import Model

_CONFIGS = {
    "SD": "sd15/vae",
    "TAESD": "taesd",
    "Z-Image": "z-image-turbo/vae",
    "klein": "flux2-klein/vae",
    "Qwen-Image": "qwen-image-2.1/vae",
}
_SIDES, _TILED_SIDE, _TILED_GB = (128, 448), 768, "2"
_TILED = f"SD's VAE: decoding {_TILED_SIDE} in tiles"


def open_export(folder: Path) -> Model:
    return Model(folder, Manifest.read(folder), SessionPool(PROVIDERS["cpu"], None, False))


def prepare(places: Places) -> None:
    from tests.support.checkpoints import write_network

    places.export("sd15-int8", sd.source_of(places), precision="int8")
    for name, config in _CONFIGS.items():
        source = places.made(f"{name}-vae", partial(write_network, config=places.config(config)))
        for part in (VAE_DECODER, VAE_ENCODER) * (name != "SD"):
            places.export(f"{name}-{part}", source, only=part, precision="bf16")


def _cases(places: Places, name: str) -> Iterator[tuple[str, str, Model, Array]]:
    """Yield each row's name, and its part, export and input."""
    for part, side in itertools.product((VAE_DECODER, VAE_ENCODER), _SIDES):
        model = open_export(places.work / ("sd15-int8" if name == "SD" else f"{name}-{part}"))
        sizes = model.manifest.parts[part].interface
        verb, shape = "encoding", (1, 3 + (name == "Qwen-Image"), side, side)
        if part == VAE_DECODER:
            latents = side // sizes["downscale"]
            verb, shape = "decoding", (1, sizes["channels"], latents, latents)
        values = np.random.default_rng(0).uniform(-1, 1, shape).astype(np.float32)
        title = name if name == "TAESD" else f"{name}'s VAE"
        yield f"{title}: {verb} {side}", part, model, values


def _tiled_latents() -> Array:
    return np.random.default_rng(0).standard_normal((1, 4, *[_TILED_SIDE // 8] * 2), np.float32)


def ours(places: Places) -> Rows:
    for name in _CONFIGS:
        for row, part, model, values in _cases(places, name):
            given = "latent_sample" if part == VAE_DECODER else "sample"
            yield row, warm_seconds(partial(model.run, part, {given: values}))
            model.pool.unload()
    os.environ[MEMORY_VARIABLE] = _TILED_GB
    model = open_export(places.work / "sd15-int8")
    yield _TILED, seconds(partial(vae.decode, model, _tiled_latents()))


def peer(places: Places) -> Rows:
    import diffusers
    import torch

    dtype = start_peer()

    def load(name: str) -> Any:
        return diffusers.AutoModel.from_pretrained(f"{places.work}/{name}-vae", dtype=dtype)

    for name in _CONFIGS:
        module = load(name)
        for row, part, _, values in _cases(places, name):
            x = torch.from_numpy(values[:, :, None] if name == "Qwen-Image" else values).to(dtype)
            if (name, part) == ("klein", VAE_DECODER):  # our graph unpacks its latents itself
                x = torch.pixel_shuffle(x, 2)
            yield (
                row,
                warm_seconds(partial(module.decode if part == VAE_DECODER else module.encode, x)),
            )
    yield (
        _TILED,
        seconds(partial(load("SD").tiled_decode, torch.from_numpy(_tiled_latents()).to(dtype))),
    )
