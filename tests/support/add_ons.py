"""A models' folder with a small model, and an add-on of each kind for it."""

import shutil
from pathlib import Path

from tests.support import controlnets, ip_adapters, upscalers
from tests.support.pictures import photo

QUICK = {"slim": False, "validate": "none"}
# One of each of the fields that go together, for the pictures that `install` saves.
STEERED = {
    "controlnet": ["edges:0.8", "depth"],
    "control_image": ["a.png", "b.png"],
    "control_mode": ["none"],
    "control_prep": ["canny", "none"],
    "control_start": [0, 0.5],
    "control_end": [0.5, 1],
    "ip_adapter": ["style:0.5"],
    "ip_image": ["c.png"],
    "hires": 1.5,
    "hires_strength": 0.7,
    "hires_steps": 3,
    "upscaler": "sharp",
}
OUTPAINTED = {"image": "a.png", "outpaint": [0, 0, 16, 0], "mask_blur": 2, "mask_padding": 8}


def install(small, exported):
    """Fill `models/`, and save a.png, b.png and c.png."""
    exports = {
        "base": exported(small("sd15"), **QUICK),
        "edges": exported(small(controlnets.write), **QUICK),
        "depth": exported(small(controlnets.write_second), **QUICK),
        "style": exported(small(ip_adapters.write) / "sd15.bin", **QUICK),
        "sharp": exported(small(upscalers.write_compact), **QUICK),
    }
    for name, folder in exports.items():
        shutil.copytree(folder, Path("models", name))
    controlnets.hint(size=(32, 32)).save("a.png")
    for seed, name in enumerate(("b.png", "c.png")):
        photo(32, 32, seed).save(name)
    return Path("models")


def as_flags(options):
    for name, value in options.items():
        values = [",".join(map(str, value))] if name == "outpaint" else value
        for each in values if isinstance(values, list) else [values]:
            yield from (f"--{name.replace('_', '-')}", each)
