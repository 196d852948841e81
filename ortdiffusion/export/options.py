"""The export's options, and the checks of them that need no model."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

from ortdiffusion.errors import InputError, check_choice, check_whole
from ortdiffusion.files import adapter_file
from ortdiffusion.hub import parse_hub_path
from ortdiffusion.manifest import PRECISIONS, is_qdq
from ortdiffusion.options import MAX_SIDE
from ortdiffusion.request import LoraChoices, lora_choices
from ortdiffusion.runtime.engine.providers import PROVIDERS, Provider

PathLike: TypeAlias = str | os.PathLike[str]

WIDE_QDQ_OPSET = 21  # the first whose QuantizeLinear has 16 bits
_CHOICES = {
    "precision": ("auto", *PRECISIONS),
    "target": ("ort", "cuda", "portable"),
    "cfg": ("host", "split", "if"),
    "io_dtype": ("fp32", "native"),
    "validate": ("quick", "full", "none"),
}
_STATIC_LIMITS = {
    "width": MAX_SIDE,
    "height": MAX_SIDE,
    "latent_width": MAX_SIDE // 8,
    "latent_height": MAX_SIDE // 8,
    "batch": 64,
    "sequence_length": 4096,
    "frames": 256,
}


@dataclass(frozen=True, kw_only=True)
class ExportOptions:
    """The flags of `ortdiffusion export`, under the same names."""

    precision: str = "auto"
    target: str = "ort"
    activations: int | None = None
    token_scaling: bool = True
    cfg: str = "host"
    vae: PathLike | None = None
    checkpoint: PathLike | None = None
    lora: LoraChoices | None = None
    base: PathLike | None = None
    config: PathLike | None = None
    image_encoder: PathLike | None = None
    prediction_type: str | None = None
    ignore_unexpected: bool = False
    safety_checker: bool = False
    only: str | None = None
    io_dtype: str = "fp32"
    static: bool = False
    width: int | None = None
    height: int | None = None
    latent_width: int | None = None
    latent_height: int | None = None
    batch: int | None = None
    sequence_length: int | None = None
    frames: int | None = None
    patch_size: int | None = None
    f_patch_size: int | None = None
    prompt_length: bool = True
    scalar_timestep: bool = False
    hidden_states: bool = True
    # From 21, ONNX Runtime's CPU and DirectML providers lose kernels that these graphs use.
    opset: int = 20
    slim: bool = True
    external_data: bool = True
    save_onnx: PathLike | None = None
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
            check_choice(flag_of(name), getattr(self, name), choices)
        check_whole("--opset", self.opset, 14, 23)
        if self.prediction_type is not None:
            check_choice("--prediction-type", self.prediction_type, ("epsilon", "v"))
        self._check_sizes()
        self._check_precision()
        if self.cfg == "split" and not self.external_data:
            raise InputError(
                "--cfg split shares one weights file, so it conflicts with --no-external-data. "
                "Use --cfg if, or leave one out."
            )
        if self.save_onnx is not None and self.only is None:
            raise InputError(
                "--save-onnx writes one graph. Name it with --only, as in --only unet."
            )
        if self.save_onnx is not None and self.cfg == "split":
            raise InputError(
                "--cfg split makes two graphs, and --save-onnx writes one. Use --cfg if."
            )
        if self.calibration_prompts and not self.save_calibration:
            raise InputError("--calibration-prompts needs --save-calibration DIR. Add it.")
        place = parse_hub_path(self.checkpoint)
        local = () if place and place.is_file else ("checkpoint",)
        files = [(n, path) for n in (*local, "calibration_prompts") if (path := getattr(self, n))]
        for name, path in (*files, *(("lora", adapter_file(file)) for file, _ in self.loras)):
            if not Path(path).is_file():
                raise InputError(f"{flag_of(name)}: there is no file {path}. Check the path.")

    @property
    def loras(self) -> tuple[tuple[str, float], ...]:
        return lora_choices(self.lora or ())

    @property
    def activation_bits(self) -> list[int]:
        """The widths that a QDQ graph's activations may have, in the order to try them."""
        possible = (8, 16) if self.opset >= ExportOptions.opset else (8,)
        return [bits for bits in possible if self.activations in (None, bits)]

    def plain_precision(self, provider: Provider) -> str:
        """Return the precision, with `auto` as it is for a model that fits without quantisation."""
        if self.precision != "auto":
            return self.precision
        return "fp16" if provider.is_gpu or self.target == "cuda" else "fp32"

    def provider_among(self, able: list[str], chosen: Provider) -> Provider:
        """Return the provider that runs the new graphs: `chosen` if it can, or else the CPU."""
        if chosen.name in able or (self.validate == "none" and not self.save_calibration):
            return chosen
        if self.provider == "auto" and "cpu" in able:
            return PROVIDERS["cpu"]
        raise InputError(
            f"This export runs on {', '.join(able)}, so it can't be run on {chosen.name}. "
            "Choose one with --provider, or write it with --validate none."
        )

    def _check_precision(self) -> None:
        if self.precision == "int4" and self.target == "portable":
            raise InputError(
                "--precision int4 needs ONNX Runtime's own operators, so it conflicts with "
                "--target portable. Use int8, fp16 or fp32."
            )
        if self.activations is not None:
            self._check_activations()
        if not self.token_scaling and (self.precision, self.target) != ("fp16", "portable"):
            raise InputError(
                "--no-token-scaling is a form of fp16 for other compilers. "
                "Add --precision fp16 --target portable."
            )
        if self.precision == "bf16" and self.io_dtype == "native":
            raise InputError(
                "--io-dtype native conflicts with bf16, which numpy can't pass. Leave it out."
            )

    def _check_activations(self) -> None:
        if self.activations not in (8, 16):
            raise InputError(f"--activations must be 8 or 16, not {self.activations!r}.")
        if not is_qdq(self.precision, self.target):
            raise InputError(
                "--activations is for QDQ graphs. Add --precision int8 --target portable."
            )
        if not self.activation_bits:
            raise InputError(
                f"16-bit activations need opset {WIDE_QDQ_OPSET}, so they conflict with --opset "
                f"{self.opset}. Leave that out, or use --activations 8."
            )

    def _check_sizes(self) -> None:
        for name in ("patch_size", "f_patch_size"):
            if getattr(self, name) is not None:
                check_whole(flag_of(name), getattr(self, name), 1, 64)
        if not self.prompt_length and not self.static:
            raise InputError(
                "--no-prompt-length needs --static. A dynamic graph has no such input."
            )
        for name, limit in _STATIC_LIMITS.items():
            if getattr(self, name) is not None:
                check_whole(flag_of(name), getattr(self, name), 1, limit)
                if not self.static:
                    raise InputError(
                        f"{flag_of(name)} needs --static. Without it an export takes every size."
                    )
        for side in ("width", "height"):
            if getattr(self, side) and getattr(self, f"latent_{side}"):
                raise InputError(f"--{side} and --latent-{side} conflict. Give one of them.")


def flag_of(name: str) -> str:
    negated = "no-" if getattr(ExportOptions, name) is True else ""
    return f"--{negated}{name.replace('_', '-')}"
