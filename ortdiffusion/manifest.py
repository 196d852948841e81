"""The export folder's format: the only thing that export and runtime share."""

import dataclasses
import hashlib
import json
import re
import types
import typing
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path, PureWindowsPath
from typing import Any, Literal, TypeAlias

from ortdiffusion.errors import ModelError, first_line
from ortdiffusion.messages import option

FORMAT_VERSION = 6  # which is written. Every earlier one is read too.
MANIFEST_FILE = "ortdiffusion.json"
VALIDATION_IMAGE = "validation.png"
GRAPH_FILE = "model.onnx"
GUIDED_GRAPH_FILE = "guided.onnx"
STAGE_FILE = "stage.{}.onnx"
DATA_FILE = "model.onnx.data"
LAYERS_FILE = "layers.json"
EMBEDDINGS_FILE = "embeddings.safetensors"  # the words that came with a merged LoRA
LORA_VARIANT, KERNELS_VARIANT = "lora", "kernels"
TOKENIZER_FILE = "tokenizer.json"
LICENCES_FOLDER = "licences"  # has a folder for each source, with its licence and its model card
ATTENTION_NODE = "attention_{}"  # fused attention, numbered from 0 in each graph
VAE_DECODER, VAE_ENCODER = "vae_decoder", "vae_encoder"  # every family has these two parts
CONTROLNET, HINT_ENCODER = "controlnet", "hint_encoder"  # the parts of a ControlNet
IMAGE_ENCODER, KEYS_AND_VALUES = "image_encoder", "ip_adapter"  # those of an IP-Adapter
PRECISIONS = ("fp32", "fp16", "bf16", "int8", "int4")  # from the most exact to the least
MAX_REFERENCES = 16  # for a model that has no limit of its own
_LARGEST_SIZE = 8192
# When a part runs: once for each prompt, at every step, between latents and pixels, on a finished
# image, or on each reference. An add-on's runs beside the denoiser at every step, once on the
# image that steers it, or to enlarge an image.
Role: TypeAlias = Literal["prompt", "step", "vae", "filter", "vision", "control", "hint", "upscale"]
AddOnKind: TypeAlias = Literal["controlnet", "ip-adapter", "upscaler"]
Kind: TypeAlias = Literal["text-to-image", "inpainting", "refiner", "part"] | AddOnKind
ADD_ON_TITLES = {"controlnet": "ControlNet", "ip-adapter": "IP-Adapter", "upscaler": "upscaler"}
Cfg: TypeAlias = Literal["host", "split", "if"]  # where guidance happens
# The fields of `Part` that a name implies, in format 1 and in a folder from optimum-onnx.
IMPLIED_FIELDS: dict[str, dict[str, Any]] = {
    "text_encoder": {"role": "prompt"},
    "text_encoder_2": {"role": "prompt"},
    "unet": {"role": "step", "is_convolutional": True},
    "transformer": {"role": "step", "has_attention_bias": True},
    VAE_DECODER: {"role": "vae", "is_convolutional": True},
    VAE_ENCODER: {"role": "vae", "is_convolutional": True},
}
# In format 1: the targets for which a part's int8 needs the CPU provider's operators.
_CPU_INT8 = {"unet": ("ort", "cuda"), VAE_DECODER: ("ort", "cuda"), "transformer": ("ort",)}


def variant_of(file: str, variant: str) -> str:
    """Return the name of a graph over the same weights, which some providers run instead."""
    return file.replace(".onnx", f".{variant}.onnx")


def cache_names(prefix: Literal["past", "present"], blocks: int) -> list[str]:
    """Return the names of the inputs or outputs that hold a transformer's keys and values."""
    return [f"{prefix}.{block}.{kind}" for block in range(blocks) for kind in ("key", "value")]


def is_qdq(precision: str, target: str) -> bool:
    """Return True if a graph has its int8 in QuantizeLinear and DequantizeLinear nodes."""
    return (precision, target) == ("int8", "portable")


def computed_precision(precision: str, is_packed: bool) -> str:
    """Return the precision of a part's standard graphs, which widen packed bf16 as they load."""
    return "fp32" if is_packed and precision == "bf16" else precision


def is_source(key: str, source: str) -> bool:
    """Return True if a key of `Manifest.licences` stands for one of `Part.sources`.

    A key may have a number after it, and names a file on the hub with its repository.
    """
    names = {key, re.sub(r" \(\d+\)$", "", key)}
    return any(source in (*name.split(" + "), name.rpartition("/")[2]) for name in names)


def is_licence_file(name: str) -> bool:
    return name.startswith(f"{LICENCES_FOLDER}/")


@dataclass(frozen=True)
class FileRecord:
    size: int
    sha256: str

    @classmethod
    def of(cls, path: Path) -> "FileRecord":
        with path.open("rb") as file:
            return cls(path.stat().st_size, hashlib.file_digest(file, "sha256").hexdigest())


@dataclass(frozen=True)
class Tokenization:
    folder: str
    length: int
    pad_id: int
    padded: bool = True  # to `length`
    # A chat template: the text before the prompt, and the text after it.
    prefix: str = ""
    suffix: str = ""
    keeps_suffix: bool = False  # when a prompt is cut
    dropped: int = 0  # first tokens, which no denoiser sees


@dataclass(frozen=True)
class StaticSizes:
    width: int
    height: int
    batch: int
    sequence_length: int


@dataclass(frozen=True)
class Part:
    source: str
    precision: str
    target: str
    opset: int
    # The fixed widths of its inputs and outputs. A graph that replaces it must have the same.
    interface: dict[str, int]
    # The size of its weights at each precision that it can be exported in.
    weight_bytes: dict[str, int]
    role: Role
    # For each precision at which only some providers can run it: their names.
    providers: dict[str, list[str]] = field(default_factory=dict)
    is_convolutional: bool = False
    has_attention_bias: bool = False  # one for all heads, which hides padding
    cfg: Cfg = "host"
    tokenization: Tokenization | None = None
    # TAESD works on the denoiser's own latents, without the scale and shift.
    scaled_latents: bool = False
    nodes_kept_in_fp32: int = 0
    takes_prompt_length: bool = False
    has_stages: bool = False
    written_for_cuda: bool = False  # what CUDA runs of it reads nothing from the host
    int8_share: float | None = None  # of a calibrated graph's multiplications
    int8_error: float | None = None  # of its usual call, from runs that calibration didn't see
    activation_bits: int | None = None  # of a QDQ graph
    replaced_by: str | None = None  # the name of the file that `ortdiffusion replace` took
    is_packed: bool = False  # its weights are stored for the CPU kernels

    @property
    def needed_precision(self) -> str:
        """The precision that a provider must have to run it."""
        return computed_precision(self.precision, self.is_packed)

    @property
    def sources(self) -> list[str]:
        """The part's source model, and then any fine-tune and LoRAs in its weights."""
        return self.source.split(" + ")


@dataclass(frozen=True)
class Defaults:
    width: int
    height: int
    steps: int
    guidance: float
    sampler: str
    schedule: str | None


@dataclass(frozen=True)
class FewStepShift:
    """A second line, for `steps` steps. Other counts mix the two in proportion."""

    intercept: float
    slope: float
    steps: int
    many_steps: int  # what the first line is for
    most_tokens: int  # a larger image has the first line alone


@dataclass(frozen=True)
class DynamicShift:
    """A flow shift of `intercept + slope * tokens`, or the exponential of that."""

    intercept: float
    slope: float
    patch: int  # the side of a token, in latents
    is_exponential: bool
    few_steps: FewStepShift | None = None


@dataclass(frozen=True)
class Training:
    """The noise schedule that the denoiser learnt. None leaves a choice to each sampler."""

    prediction: Literal["epsilon", "v", "flow"]
    spacing: Literal["leading", "linspace", "trailing"] | None
    steps_offset: int = 0
    ends_at_zero: bool | None = None
    lcm_steps: int = 0
    lcm_timestep_scale: float = 0.0
    flow_shift: float = 1.0
    dynamic_shift: DynamicShift | None = None
    # The shifted times are stretched, so that the last step starts here.
    last_time: float | None = None
    # The only times that a distilled model knows, before any shift.
    fixed_times: list[float] | None = None
    sigmas: list[float] = field(default_factory=list)  # flow matching has no table


@dataclass(frozen=True)
class LatentSpace:
    """The denoiser sees `(vae_latents - shift) * scale`, per channel."""

    channels: int
    downscale: int
    scale: list[float]
    shift: list[float]
    has_alpha: bool = False  # its pixels are RGBA

    @classmethod
    def of_vae(cls, config: Mapping[str, Any], channels: int, downscale: int) -> "LatentSpace":
        """Read the latent space from the config of diffusers' AutoencoderKL."""
        factor = config.get("scaling_factor", 0.18215)
        scale, shift = [factor], [config.get("shift_factor") or 0.0]
        if config.get("latents_mean") and config.get("latents_std"):
            scale, shift = [factor / std for std in config["latents_std"]], config["latents_mean"]
        return cls(channels, downscale, scale, list(shift))


@dataclass(frozen=True)
class Conditioning:
    zero_absent_negative: bool = False
    aesthetic_scores: list[float] | None = None  # the prompt's, then the negative prompt's
    guidance_embedding_width: int | None = None
    clip_layers_removed: int = 0  # SD 2 is published without its last, which clip skip counts
    is_distilled: bool = False  # to need no guidance
    references: int = 0  # the most reference images that it reads

    @property
    def has_guidance_built_in(self) -> bool:
        return self.is_distilled or self.guidance_embedding_width is not None


@dataclass(frozen=True)
class Recipe:
    """How the graphs make an image together."""

    needs: list[str]
    is_refiner: bool
    side_multiple: int
    defaults: Defaults
    conditioning: Conditioning
    latents: LatentSpace
    training: Training
    is_inpainting: bool = False  # its UNet also takes the mask and the masked image


@dataclass(frozen=True)
class AddOn:
    """An export that generates nothing alone. Its family is that of the models it suits."""

    kind: AddOnKind
    scale: float = 1.0  # how strongly it acts by default
    modes: list[str] = field(default_factory=list)  # of a union ControlNet, by their numbers
    skips_negative: bool = False  # whether it steers only the prompt's half of a guided step


@dataclass(frozen=True)
class ImageCheck:
    prompt: str
    seed: int
    width: int
    height: int
    steps: int
    # None where diffusers has no model to compare with: the graphs come from several exports.
    psnr: float | None
    latent_error: float | None


@dataclass(frozen=True)
class Validation:
    mode: str
    provider: str
    graph_errors: dict[str, float]
    image: ImageCheck | None
    # By part, or "scheduler": how the reference differed from the source as diffusers loads it.
    alterations: dict[str, list[str]] = field(default_factory=dict)
    largest_errors: dict[str, float] = field(default_factory=dict)  # absolute, by part


@dataclass(frozen=True)
class Licence:
    name: str  # "other" if only a file states it, and "unknown" if nothing does
    link: str | None = None  # a web address, or a path in the export
    is_non_commercial: bool = False  # False doesn't mean that commercial use is allowed


@dataclass(frozen=True)
class Manifest:
    format_version: int
    family: str | None  # None, like `recipe`, for a graph from a single VAE, UNet or CLIP
    source: str
    revision: str | None
    created: str
    precision: str
    target: str
    providers: list[str]
    parts: dict[str, Part]
    static: StaticSizes | None = None
    description: str = ""
    subjects: list[str] = field(default_factory=list)
    validation: Validation | None = None
    files: dict[str, FileRecord] = field(default_factory=dict)
    recipe: Recipe | None = None
    licences: dict[str, Licence] = field(default_factory=dict)  # by source
    # The one provider whose graphs a pack has. Its parts name only that provider too.
    packed_for: str | None = None
    add_on: AddOn | None = None

    @property
    def kind(self) -> Kind:
        if self.add_on:
            return self.add_on.kind
        if self.recipe is None or not set(self.recipe.needs) <= set(self.parts):
            return "part"
        if self.recipe.is_inpainting:
            return "inpainting"
        return "refiner" if self.recipe.is_refiner else "text-to-image"

    @property
    def title(self) -> str:
        """The export's kind, as a message names it."""
        return ADD_ON_TITLES.get(self.kind, f"{self.kind} export")

    @property
    def has_qdq(self) -> bool:
        return any(is_qdq(part.precision, part.target) for part in self.parts.values())

    @property
    def has_padded_prompts(self) -> bool:
        rules = (part.tokenization for part in self.parts.values() if part.tokenization)
        return self.static is not None or all(rule.padded for rule in rules)

    @property
    def most_references(self) -> int:
        """The limit on reference images. A static graph has no room for their tokens."""
        return self.recipe.conditioning.references if self.recipe and not self.static else 0

    @property
    def embedding_files(self) -> list[str]:
        return [name for name in self.files if name.endswith(f"/{EMBEDDINGS_FILE}")]

    def with_role(self, *roles: Role) -> list[str]:
        """Return the names of the parts that have one of these roles."""
        return [name for name, part in self.parts.items() if part.role in roles]

    def require_recipe(self, folder: Path) -> Recipe:
        """Return the recipe, or raise if the export can't generate an image by itself."""
        if self.add_on:
            raise ModelError(
                f"The {self.title} {folder.name} can't generate alone. Choose a model with "
                f"{option('model')}, and give this one to {option(self.kind.replace('-', '_'))}.",
                field="model",
            )
        if self.recipe is None or self.kind == "part":
            raise ModelError(
                f"{folder} holds only {', '.join(self.parts)}, so it can't generate. "
                "Export the model without --only."
            )
        return self.recipe

    @classmethod
    def read(cls, folder: Path, label: str | None = None) -> "Manifest":
        """Return a folder's manifest, checked. `label` stands for the folder in errors."""
        label = label or str(folder)
        try:
            content = json.loads((folder / MANIFEST_FILE).read_bytes())
            version = content.get("format_version") if isinstance(content, dict) else None
            if isinstance(version, int) and version > FORMAT_VERSION:
                raise ModelError(
                    f"{label} has export format {version}, and this version reads up to "
                    f"{FORMAT_VERSION}. Upgrade ortdiffusion."
                )
            if version == 1:
                _upgrade_format_1(content)
            manifest: Manifest = _parse(cls, content, "the manifest")
            manifest._check_paths()
            manifest._check_values()
        except ModelError:
            raise
        except (OSError, ValueError, RecursionError) as error:
            raise ModelError(
                f"Can't read {label}/{MANIFEST_FILE}: {first_line(error)}. Export the model again."
            ) from error
        return manifest

    def write(self, folder: Path) -> None:
        """Write the manifest in the newest format, whichever it was read from."""
        content = dataclasses.asdict(self) | {"format_version": FORMAT_VERSION}
        text = json.dumps(content, indent=2, allow_nan=False)
        # A list of numbers takes one line: there are a thousand sigmas.
        text = re.sub(r"\[\n[-+.,e\d\s]+\]", lambda match: "".join(match[0].split()), text)
        (folder / MANIFEST_FILE).write_bytes(f"{text}\n".encode())

    def expected_files(self, exists: Callable[[str], bool]) -> dict[str, FileRecord]:
        """Return `files`, less those in an optional file or folder that doesn't exist."""
        optional = {VALIDATION_IMAGE, VAE_ENCODER, LICENCES_FOLDER, *self.with_role("vision")}
        gone = {top for top in optional if not exists(top)}
        return {n: record for n, record in self.files.items() if n.partition("/")[0] not in gone}

    def check_files(self, folder: Path, *, hashes: bool = False) -> None:
        """Raise if a file is missing or changed. Those that no image needs may be deleted."""
        for name, record in self.expected_files(lambda top: (folder / top).exists()).items():
            path = folder / name
            if is_licence_file(name) and not hashes:  # git may have changed its line ends
                continue
            if not path.is_file():
                fault = "is missing"
            elif path.stat().st_size != record.size:
                fault = f"has {path.stat().st_size:,} bytes instead of {record.size:,}"
            elif hashes and FileRecord.of(path) != record:
                fault = "has changed since the export"
            else:
                continue
            raise ModelError(f"{path} {fault}. Copy or export the model again.")

    def _check_paths(self) -> None:
        tokenizers = [part.tokenization.folder for part in self.parts.values() if part.tokenization]
        for name in (*self.files, *self.parts, *tokenizers):
            path = PureWindowsPath(name)  # knows both kinds of separator
            if path.anchor or ".." in path.parts or not path.parts:
                raise ValueError(f"{name!r} points outside the export")

    def _check_values(self) -> None:
        """Check what the types can't say. Other wrong values fail in a graph, with its message."""
        lengths = [part.tokenization.length for part in self.parts.values() if part.tokenization]
        sizes = [*lengths, *(dataclasses.astuple(self.static) if self.static else ())]
        checks = {"a prompt length": min(lengths, default=3) >= 3}
        if recipe := self.recipe:
            space, training, defaults = recipe.latents, recipe.training, recipe.defaults
            sizes += [space.channels, space.downscale, recipe.side_multiple]
            sizes += [defaults.width, defaults.height, defaults.steps]
            sizes += [training.dynamic_shift.patch] if training.dynamic_shift else []
            few = training.dynamic_shift and training.dynamic_shift.few_steps
            roles = {self.parts[name].role for name in recipe.needs if name in self.parts}
            is_whole = roles >= {"prompt", "step", "vae"} and VAE_DECODER in self.parts
            checks |= {
                "needs": is_whole or self.kind == "part",
                "scale": all(space.scale) and len(space.scale) in (1, space.channels),
                "shift": len(space.shift) == len(space.scale),
                "few_steps": not few or few.steps != few.many_steps,
                "fixed_times": training.fixed_times is None or training.fixed_times[:1] == [1],
                "sigmas": training.prediction == "flow" or min(training.sigmas, default=0) > 0,
            }
        if self.add_on:
            checks["add_on"] = self.recipe is None and bool(self.parts)
        checks["a size"] = all(0 < size <= _LARGEST_SIZE for size in sizes)
        for what, holds in checks.items():
            if not holds:
                raise ValueError(f"{what} has an impossible value")


def _upgrade_format_1(content: dict[str, Any]) -> None:
    """Add to a manifest's JSON what format 1 implies. The parser refuses what is malformed."""
    parts, files = content.get("parts"), content.get("files")
    if not isinstance(parts, dict):
        return
    for name, part in parts.items():
        if name not in IMPLIED_FIELDS or not isinstance(part, dict):
            continue
        part |= IMPLIED_FIELDS[name] | {"providers": {}}
        if part.get("target") in _CPU_INT8.get(name, ()):
            # A calibrated graph's unfused variant is in standard operators. Early exports lack it.
            is_calibrated = part.get("precision") == "int8" and part.get("is_convolutional")
            has_unfused = isinstance(files, dict) and f"{name}/model.unfused.onnx" in files
            others = ["openvino"] if is_calibrated and has_unfused else []
            part["providers"] = {"int8": ["cpu", *others]}


def _parse(kind: Any, value: Any, where: str) -> Any:
    """Build `kind` from JSON, checking every type on the way."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):
        return None if value is None else _parse(arguments[0], value, where)
    if origin is Literal and value in arguments:
        return value
    if origin is list and isinstance(value, list):
        return [_parse(arguments[0], item, where) for item in value]
    if origin is dict and isinstance(value, dict):
        return {key: _parse(arguments[1], item, key) for key, item in value.items()}
    if isinstance(kind, type) and dataclasses.is_dataclass(kind) and isinstance(value, dict):
        known = {entry.name: entry.type for entry in dataclasses.fields(kind)}
        given = {key: _parse(known[key], value[key], key) for key in known if key in value}
        try:
            return kind(**given)
        except TypeError:
            raise ValueError(f"{where} lacks {', '.join(known.keys() - given)}") from None
    if type(value) is kind or (kind is float and type(value) is int):
        return kind(value)
    raise ValueError(f"{where} has an unexpected value")
