"""A source's contents: a model with its VAE or another, an add-on or a single network.

Only configs and the shapes of tensors are read here.
"""

import logging
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ortdiffusion.errors import InputError, ModelError, about, suggestion
from ortdiffusion.export.models import ADD_ONS, FAMILIES, LAYOUTS, check_options_apply
from ortdiffusion.export.models.family import AddOnSource, FamilySource
from ortdiffusion.export.models.safety_checker import SafetyChecker, open_checker
from ortdiffusion.export.networks.network import DenoiserNetwork, Network
from ortdiffusion.export.networks.vae import Vae
from ortdiffusion.export.options import ExportOptions, PathLike
from ortdiffusion.export.sources.checkpoint import Checkpoint, kind_among
from ortdiffusion.export.sources.presets import SUPPORTED
from ortdiffusion.export.sources.scheduler import PREDICTION_TYPES, SchedulerChoice
from ortdiffusion.export.sources.single_file import (
    DENOISER_PREFIX,
    not_a_checkpoint,
    open_single_file,
    vae_prefix,
)
from ortdiffusion.export.sources.source import (
    CONFIG_FILE,
    INDEX_FILE,
    NOTES_FILE,
    Component,
    Source,
    find_file,
    not_a_model,
    open_source,
    shards_beside,
)
from ortdiffusion.manifest import ADD_ON_TITLES, VAE_DECODER, VAE_ENCODER, Defaults, Recipe
from ortdiffusion.messages import option
from ortdiffusion.request import Request
from ortdiffusion.runtime.sampling.diffusers_configs import SCHEDULER_FILE

log = logging.getLogger(__name__)

_REQUEST_NOTES = ("steps", "guidance", "width", "height")
_NOTES = (*_REQUEST_NOTES, "description", "subjects")
# An add-on is exported whole, and serves models of any size and precision.
_NOT_FOR_ADD_ONS = ("only", "vae", "config", "static", "io_dtype")
_DECODERS = [family.vae[VAE_DECODER] for family in FAMILIES]
_VAE_MARKS = {vae.file_mark: vae.class_names[0] for vae in _DECODERS if vae.file_mark}
_FIRST_LAYERS = [decoder.first_layer for decoder in _DECODERS]
# The architecture of every published AutoencoderKL. Other classes' defaults are the published ones.
_KL_CONFIG = {
    "_class_name": "AutoencoderKL",
    "block_out_channels": [128, 256, 512, 512],
    "down_block_types": ["DownEncoderBlock2D"] * 4,
    "up_block_types": ["UpDecoderBlock2D"] * 4,
    "layers_per_block": 2,
}


@dataclass
class Contents:
    networks: dict[str, Network]
    downscale: int
    size: tuple[int, int]  # the width and height it was trained at
    # These are for whole models.
    family: FamilySource | None = None
    scheduler: SchedulerChoice | None = None
    recipe: Recipe | None = None
    notes: dict[str, Any] = field(default_factory=dict)
    scaled_latents: bool = False  # see `manifest.Part`
    add_on: AddOnSource | None = None
    replaced_vae: dict[str, Vae] = field(default_factory=dict)  # the model's own, if it is swapped

    @property
    def family_name(self) -> str | None:
        return self.family.name if self.family else self.add_on.family if self.add_on else None

    @property
    def denoiser(self) -> DenoiserNetwork | None:
        return next((n for n in self.networks.values() if isinstance(n, DenoiserNetwork)), None)

    @property
    def side_multiple(self) -> int:
        return self.downscale * (self.denoiser.patch if self.denoiser else 1)

    @property
    def sequence_length(self) -> int:
        """The prompt length that a static export has by default."""
        lengths = (network.usual_tokens for network in self.networks.values())
        return min(filter(None, lengths), default=77)

    def are_text_encoders(self, parts: list[str]) -> bool:
        return all(self.networks[part].role == "prompt" for part in parts)


def open_file(path: Path, options: ExportOptions) -> Source:
    whole = Checkpoint.open(path.name, shards_beside(path))
    for file in whole.unwrappings():
        # A whole model that has an add-on's tensors too is the model, if they are to be ignored.
        is_model = options.ignore_unexpected and file.has(DENOISER_PREFIX)
        for add_on in () if is_model else ADD_ONS:
            if config := add_on.config_of(file):
                return Source.of_file(file, config)
        if source := _open_lone_vae(file, options):
            return source
        if source := open_single_file(file, LAYOUTS, options, _vae_sizes):
            return source
    raise not_a_checkpoint(whole)


def read_contents(source: Source, options: ExportOptions) -> Contents:
    if INDEX_FILE not in source.files:
        return _read_single_network(source, options)
    index = source.read_json(INDEX_FILE)
    pipeline = str(index.get("_class_name"))
    family_class = next((family for family in FAMILIES if pipeline in family.pipelines), None)
    if family_class is None:
        raise ModelError(f"{source.label} is a {pipeline}, which isn't supported. Use {SUPPORTED}.")
    family = family_class(source, index, options)
    own_vae = family.vae[VAE_DECODER](Component(source, "vae"))
    vae = own_vae.component
    wants_vae = options.only is None or options.only in family.vae
    if wants_vae and options.vae:
        log.info("VAE: %s", options.vae)
        with about("vae"):
            vae = _open_vae(options.vae, own_vae, family, options.offline)
    denoiser, halves = family.denoiser, {part: half(vae) for part, half in family.vae.items()}
    networks: dict[str, Network] = {**family.text_encoders, denoiser.part: denoiser, **halves}
    needs = list(networks)  # a checker applies where it is present, so no recipe depends on it
    networks |= family.vision_encoders
    if options.safety_checker or options.only == SafetyChecker.part:
        networks[SafetyChecker.part] = open_checker(source, options.offline)
    if options.only and options.only not in networks:
        raise InputError(
            f"{source.label} has no {options.only}. It has: {', '.join(networks)}.", field="only"
        )
    exported = [networks[options.only]] if options.only else networks.values()
    check_options_apply(options, exported, f"on a model of the {family.name} family")

    size = denoiser.trained_size(own_vae.downscale)
    if reason := _why_it_cannot_generate(denoiser, own_vae):
        if options.only is None:
            raise ModelError(
                f"The {denoiser.part} of {source.label} {reason}, or export one graph with "
                f"{option('only')}."
            )
        return Contents(networks, own_vae.downscale, size)
    notes = _read_notes(source)
    scheduler = family.read_scheduler(_scheduler_config(source, index, options), notes)
    size = width, height = notes.get("width", size[0]), notes.get("height", size[1])
    is_inpainting = denoiser.channels != own_vae.channels
    contents = Contents(networks, own_vae.downscale, size, family, scheduler, notes=notes)
    if vae is not own_vae.component:
        contents.replaced_vae = {part: half(own_vae.component) for part, half in family.vae.items()}
    if any(notes.get(side, 0) % contents.side_multiple for side in ("width", "height")):
        raise ModelError(
            f"In {NOTES_FILE} of {source.label}: width and height must be multiples of "
            f"{contents.side_multiple}."
        )
    contents.scaled_latents = halves[VAE_DECODER].is_tiny
    contents.recipe = Recipe(
        needs=[part for part in needs if part != VAE_ENCODER or is_inpainting],
        is_refiner=family.is_refiner,
        side_multiple=contents.side_multiple,
        defaults=Defaults(
            width=width,
            height=height,
            steps=notes.get("steps", family.default_steps),
            guidance=float(notes.get("guidance", family.default_guidance)),
            sampler=scheduler.sampler,
            schedule=scheduler.curve,
        ),
        conditioning=family.conditioning,
        latents=family.latent_space(own_vae),
        training=scheduler.training,
        is_inpainting=is_inpainting,
    )
    return contents


def other_family(
    vae: Vae, found: type[FamilySource], evidence: str, own: type[FamilySource]
) -> ModelError:
    example = f", such as {own.example_vae}" if own.example_vae else ""
    return ModelError(
        f"{vae.component.label} is a VAE of the {found.name} family ({evidence}), and would "
        f"scramble the colours of this {own.name} model. Use one of its own family{example}."
    )


def _read_single_network(source: Source, options: ExportOptions) -> Contents:
    """Return the contents of a source without an index: an add-on, or one part of a model."""
    if CONFIG_FILE not in (*source.files, *source.edits):
        raise not_a_model(source.label, source.files, source.folder)
    component, part = Component(source), options.only
    kind = component.class_name
    for add_on_class in ADD_ONS:
        if kind in add_on_class.class_names:
            add_on = add_on_class(component, options)
            where = f"on this {ADD_ON_TITLES[add_on.manifest_entry.kind]}"
            check_options_apply(options, add_on.networks.values(), where, refused=_NOT_FOR_ADD_ONS)
            return Contents(add_on.networks, add_on.downscale, add_on.size, add_on=add_on)
    families: dict[str, type[FamilySource]] = {}  # by each part that it could be
    for family in FAMILIES:
        for name, candidate in family.parts().items():
            if kind in candidate.class_names:
                families.setdefault(name, family)
    if not families:
        raise ModelError(
            f"{source.label} is a {kind}, which isn't supported. Use {SUPPORTED}, "
            "or a network from one of them."
        )
    if part is None or part not in families:
        choices = " or ".join(option("only", name) for name in families)
        if source.single_file:
            raise ModelError(
                f"{source.label} is a VAE, not a model. Give it to {option('vae')}, with a model, "
                f"or export it alone with {choices}."
            )
        raise InputError(
            f"{source.label} is a single {kind}, not a whole model. Use {choices}.", field="only"
        )
    if options.vae:
        raise InputError(
            f"{option('vae')} conflicts with {source.label}, itself a VAE. Leave it out.",
            field="vae",
        )
    family = families[part]
    check_options_apply(options, [family.parts()[part]], f"on a {kind}")
    if part in family.vae:
        halves = {name: half(component) for name, half in family.vae.items()}
        return Contents({**halves}, halves[part].downscale, halves[part].sample_size(1))
    if part == SafetyChecker.part:
        return Contents({part: SafetyChecker(component)}, family.downscale, family.size)
    network = family.open_network(component, part, options)
    if isinstance(network, DenoiserNetwork):
        return Contents({part: network}, family.downscale, network.trained_size(family.downscale))
    return Contents({part: network}, family.downscale, family.size)


def _scheduler_config(
    source: Source, index: dict[str, Any], options: ExportOptions
) -> dict[str, Any]:
    entry = index.get("scheduler")
    listed = entry[-1] if isinstance(entry, list) and entry else None
    config = {"_class_name": listed, **source.read_json(SCHEDULER_FILE)}
    if listed not in (None, config["_class_name"]) and not source.single_file:
        change = f"{config['_class_name']}, as its config says, where {INDEX_FILE} has {listed}"
        source.add_alteration("scheduler", change)
    if prediction := options.prediction_type:
        config["prediction_type"] = PREDICTION_TYPES[prediction]
        source.add_alteration("scheduler", f"{prediction}-prediction, by --prediction-type")
    return config


def _why_it_cannot_generate(denoiser: DenoiserNetwork, vae: Vae) -> str | None:
    if (channels := denoiser.channels) not in (vae.channels, 2 * vae.channels + 1):
        return f"takes {channels} channels. Use a text-to-image or inpainting model"
    if (frames := denoiser.frames) > 1:
        return f"would take {frames} frames, and an image has one. Use one frame"
    return None


def _read_notes(source: Source) -> dict[str, Any]:
    """Return the defaults and the description that the model's configs lack."""
    notes = source.preset.notes if source.preset else {}
    own = source.read_json(NOTES_FILE)
    notes = notes | {key: value for key, value in own.items() if value is not None}
    for key in notes.keys() - _NOTES:
        log.warning("%s has the unknown key %r. %s", NOTES_FILE, key, suggestion(key, _NOTES))
    try:
        Request("", **{key: notes[key] for key in _REQUEST_NOTES if key in notes})
        if not isinstance(notes.get("description", ""), str):
            raise InputError("description must be text.")
        subjects = notes.get("subjects", [])
        if not isinstance(subjects, list) or not all(isinstance(item, str) for item in subjects):
            raise InputError("subjects must be a list of words.")
    except InputError as error:  # about the file's keys, which are no options of this call
        raise ModelError(f"In {NOTES_FILE} of {source.label}: {error}") from error
    return notes


def _open_vae(name: PathLike, own: Vae, family: FamilySource, offline: bool) -> Component:
    if path := find_file(name, None, offline):
        component = _open_vae_file(path, own)
    else:
        component = _open_vae_folder(name, offline)
    if not component.class_name.startswith("Autoencoder"):
        raise ModelError(f"{name} is a {component.class_name}, not a VAE. Check {option('vae')}.")
    if component.class_name not in own.class_names:
        raise ModelError(
            f"{name} is an {component.class_name}, and this model takes an "
            f"{' or an '.join(own.class_names)}. Use a VAE of the {family.name} family."
        )
    _check_suits(type(own)(component), own, family)
    component.source.ignores_unexpected = own.component.source.ignores_unexpected
    component.source.add_alteration(component.subfolder, f"swapped for {component.source.label}")
    return component


def _open_lone_vae(file: Checkpoint, options: ExportOptions) -> Source | None:
    """Return a source for a file that holds only a VAE, whose tensors tell its architecture."""
    if file.has(prefix := vae_prefix(file)) and not file.without((prefix,)).tensors:
        file = file.under(prefix)
    if not (config := _tiny_config(file) or _published_config(file)):
        return None
    if options.config:
        config = _open_vae_folder(options.config, options.offline).config
    return Source.of_file(file, config | _vae_sizes(file, config))


def _check_suits(vae: Vae, own: Vae, family: FamilySource) -> None:
    label = vae.component.label
    if vae.interface() != own.interface():
        raise ModelError(
            f"{label} has {vae.channels} latent channels at 1/{vae.downscale} size, and this model "
            f"has {own.channels} at 1/{own.downscale}. Use a VAE of the {family.name} family."
        )
    scale = vae.component.config.get("scaling_factor")
    if scale in (None, family.vae_scale, own.config.get("scaling_factor")):
        return
    for other in FAMILIES:
        if scale == other.vae_scale:
            raise other_family(vae, other, f"its scaling_factor is {scale}", type(family))


def _open_vae_folder(name: PathLike, offline: bool) -> Component:
    source = open_source(name, None, offline)
    if not {INDEX_FILE, CONFIG_FILE} & {*source.files}:
        raise not_a_model(source.label, source.files, name)
    return Component(source, "vae" if INDEX_FILE in source.files else "")


def _open_vae_file(path: Path, own: Vae) -> Component:
    """Open a single file, with the config of the VAE that it replaces and its own sizes."""
    whole = Checkpoint.open(path.name, [path])
    # A whole checkpoint has its VAE under a prefix.
    files = (
        inner for outer in whole.unwrappings() for inner in (outer.under(vae_prefix(outer)), outer)
    )
    file = next((inner for inner in files if inner.has("decoder.")), whole)
    if not (config := _tiny_config(file)):
        config = own.component.config
        # Of the decoder's first layer. `own.channels` may count them in patches.
        channels = next(s[1] for n, s in own.shapes().items() if n.startswith("decoder.") and s[3:])
        if not (first := file.shape_of(*_FIRST_LAYERS)):
            raise ModelError(f"{path} holds no VAE. Check {option('vae')}.")
        if first[1] != channels:
            raise ModelError(
                f"{path} has {first[1]} latent channels, and this model's VAE has {channels}. "
                "Use a VAE of the model's own family."
            )
    remedy = "Use a VAE of the model's own family, or give one as a folder with its config."
    return Component(Source.of_file(file, config | _vae_sizes(file, config)), remedy=remedy)


def _vae_sizes(file: Checkpoint, config: dict[str, Any]) -> dict[str, Any]:
    kind = next((vae for vae in _DECODERS if config.get("_class_name") in vae.class_names), Vae)
    return kind.sizes_in(file, config)


def _tiny_config(file: Checkpoint) -> dict[str, Any] | None:
    first = file.shape_of("decoder.layers.0")
    return {"_class_name": "AutoencoderTiny", "latent_channels": first[1]} if first[1:] else None


def _published_config(file: Checkpoint) -> dict[str, Any] | None:
    if not (first := file.shape_of(*_FIRST_LAYERS))[1:]:
        return None
    if class_name := kind_among(file.tensors, _VAE_MARKS):
        return {"_class_name": class_name}
    optional = {f"use_{name}": file.has(f"{name}.") for name in ("quant_conv", "post_quant_conv")}
    return _KL_CONFIG | optional | {"latent_channels": first[1], "sample_size": 512}
