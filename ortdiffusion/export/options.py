"""The export's options. They check themselves, before anything is downloaded."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

from ortdiffusion.errors import InputError, check_choice, check_whole
from ortdiffusion.manifest import PARTS
from ortdiffusion.runtime.providers import PROVIDERS
from ortdiffusion.runtime.request import MAX_SIDE

PathLike: TypeAlias = str | os.PathLike[str]

_CHOICES = {
    "precision": ("auto", "fp32", "fp16"),
    "target": ("ort", "portable"),
    "cfg": ("host", "split", "if"),
    "io_dtype": ("fp32", "native"),
    "validate": ("quick", "full", "none"),
    "provider": ("auto", *PROVIDERS),
}
_STATIC_LIMITS = {
    "width": MAX_SIDE,
    "height": MAX_SIDE,
    "latent_width": MAX_SIDE // 8,
    "latent_height": MAX_SIDE // 8,
    "batch": 64,
    "sequence_length": 4096,
}
# The parts that an option acts on, where that isn't all of them.
_ACTS_ON = {
    "cfg": ("unet",),
    "checkpoint": ("unet",),
    "scalar_timestep": ("unet",),
    "vae": ("vae_decoder", "vae_encoder"),
}


@dataclass(frozen=True, kw_only=True)
class ExportOptions:
    """The flags of `ortdiffusion export`, under the same names."""

    precision: str = "auto"
    target: str = "ort"
    cfg: str = "host"
    vae: PathLike | None = None
    checkpoint: PathLike | None = None
    only: str | None = None
    io_dtype: str = "fp32"
    static: bool = False
    width: int | None = None
    height: int | None = None
    latent_width: int | None = None
    latent_height: int | None = None
    batch: int | None = None
    sequence_length: int | None = None
    scalar_timestep: bool = False
    # From 21, ONNX Runtime's CPU and DirectML providers lose kernels that these graphs use.
    opset: int = 20
    slim: bool = True
    external_data: bool = True
    save_calibration: PathLike | None = None
    calibration_prompts: PathLike | None = None
    save_parameters: PathLike | None = None
    validate: str = "quick"
    provider: str = "auto"
    revision: str | None = None
    offline: bool = False
    force: bool = False
    keep_failed: bool = False

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            check_choice(_flag(name), getattr(self, name), choices)
        check_whole("--opset", self.opset, 14, 23)
        self._check_sizes()
        if self.only is not None:
            check_choice("part", self.only, PARTS)
            for name, parts in _ACTS_ON.items():
                if getattr(self, name) != getattr(ExportOptions, name) and self.only not in parts:
                    raise InputError(
                        f"{_flag(name)} has no effect with --only {self.only}. Leave one out."
                    )
        if self.cfg == "split" and not self.external_data:
            raise InputError(
                "--cfg split shares one weights file, so it conflicts with --no-external-data. "
                "Use --cfg if, or leave one out."
            )
        if self.calibration_prompts and not self.save_calibration:
            raise InputError("--calibration-prompts needs --save-calibration DIR. Add it.")
        for name in ("checkpoint", "calibration_prompts"):
            if (path := getattr(self, name)) and not Path(path).is_file():
                raise InputError(f"{_flag(name)}: there is no file {path}. Check the path.")

    def _check_sizes(self) -> None:
        for name, limit in _STATIC_LIMITS.items():
            if getattr(self, name) is not None:
                check_whole(_flag(name), getattr(self, name), 1, limit)
                if not self.static:
                    raise InputError(
                        f"{_flag(name)} needs --static. Without it an export takes every size."
                    )
        for side in ("width", "height"):
            if getattr(self, side) and getattr(self, f"latent_{side}"):
                raise InputError(f"--{side} and --latent-{side} conflict. Give one of them.")


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")
