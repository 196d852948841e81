"""Weights in one file, as the web UIs use them: a whole model, a fine-tune or a VAE.

Such a file has no configs, so its tensors' names and shapes tell what it is.
"""

import logging
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeAlias

from ortdiffusion.errors import ModelError, about
from ortdiffusion.export.options import ExportOptions
from ortdiffusion.export.sources.checkpoint import Checkpoint, kind_among
from ortdiffusion.export.sources.matching import (
    TRAINING_STATE,
    Parameters,
    check_none_left,
    describe_left_out,
    list_some,
    match_tensors,
)
from ortdiffusion.export.sources.presets import SUPPORTED
from ortdiffusion.export.sources.scheduler import defaults_of
from ortdiffusion.export.sources.source import (
    INDEX_FILE,
    NOTES_FILE,
    Source,
    open_needed,
    open_source,
    shards_beside,
)
from ortdiffusion.messages import option, warn

log = logging.getLogger(__name__)

# Takes a VAE's tensors and a config, and returns the settings that make the config fit them.
VaeSizes: TypeAlias = Callable[[Checkpoint, dict[str, Any]], dict[str, Any]]
DENOISER_PREFIX = "model.diffusion_model."  # in a file with several networks
_ENCODER_PREFIXES = ("cond_stage_model.", "conditioner.", "text_encoders.")
# What else a file may be and what to do with it, by a pattern for a key that shows it.
_NOT_DENOISERS = {
    r"lora_|\.lora\.|\.hada_w|\.lokr_w": (
        f"a LoRA, not a model. Give it to {option('lora')}, with a model"
    ),
    r"^(emb_params|clip_g)$": "a textual inversion. Give it to `generate --embedding`",
}
_TRANSFORMER = (
    r"(double|joint|single_transformer)_blocks\.|^(model\.diffusion_model\.)?transformer_blocks"
)
_CONTROLNET = r"zero_convs\.|controlnet_|control_layers\."
_NOT_FINE_TUNES = _NOT_DENOISERS | {
    _CONTROLNET: "a ControlNet. Export it by itself, and give that to `generate --controlnet`",
    _TRANSFORMER: "of another family than this model. Export from the one that it was tuned from",
}
_NOT_MODELS = _NOT_DENOISERS | {
    _CONTROLNET: "a ControlNet of no known layout. Use one for Stable Diffusion, SDXL or Z-Image",
    _TRANSFORMER: (
        "of a family that isn't supported, such as SD 3, or has only some of a model's "
        f"layers. Use {SUPPORTED}, and give a file with only some layers to {option('checkpoint')}"
    ),
    r"(input_blocks|down_blocks\.\d\.attentions)\.": (
        "a UNet without a text encoder. Export the model that it was fine-tuned from, with this "
        f"file as {option('checkpoint')}"
    ),
    r"embed_tokens\.|token_embd\.|^shared\.weight$": (
        "a text encoder alone. Put it in that encoder's folder of a model, text_encoder or "
        "text_encoder_2, in place of the weights that are there, and export that"
    ),
    r"^(vae\.|first_stage_model\.)?decoder\.": (
        f"a VAE, not a model. Give it to {option('vae')}, with a model"
    ),
}
_STACKS = re.compile(r"(\w+_blocks?|layers|\w+_refiner)\.")
_OTHER_BASE = "Export from the model that it was fine-tuned from."


@dataclass(frozen=True)
class Layout:
    """How a family's single files are laid out: a denoiser, and perhaps the other networks."""

    title: str
    preset: str  # or the hub id, which has the configs
    prefixes: dict[str, str]  # how each text encoder's tensor names start, by its folder's name
    marks: tuple[str, ...]  # the denoiser's tensors, any of which tells this layout from later ones
    denoiser: str  # its folder's name
    unused: tuple[str, ...] = ()  # patterns for the tensors that no network needs
    warning: str | None = None  # for a file that is exported without `config`, with %s for its name
    settings: Mapping[str, Any] = field(default_factory=dict)  # for the denoiser's config to match

    def locate(self, file: Checkpoint) -> "Layout | None":
        """Return the layout with the prefix of each network in the file, if the file has it."""
        for prefix in (DENOISER_PREFIX, "diffusion_model.", "transformer.", ""):
            is_marked = any(prefix + mark in file.tensors for mark in self.marks)
            if is_marked and (found := self.identify(file.under(prefix))):
                others = found.prefixes | {"vae": vae_prefix(file)}
                held = {folder: start for folder, start in others.items() if file.has(start)}
                return replace(found, prefixes={self.denoiser: prefix, **held})
        return None

    def identify(self, denoiser: Checkpoint) -> "Layout | None":
        """Return the layout of the family's model that has these tensors, or refuse that model.

        None says that they are another family's after all.
        """
        return self

    def fits(self, file: Checkpoint, configs: Source) -> bool:
        """Return whether these configs can be the file's."""
        if (name := f"{self.denoiser}/config.json") not in configs.files:
            return False
        class_name = self.settings.get("_class_name")
        config = (defaults_of(class_name) if class_name else {}) | configs.read_json(name)
        return all(config.get(key, value) == value for key, value in self.settings.items())

    def complete(
        self, source: Source, file: Checkpoint, configs: Source, options: ExportOptions
    ) -> None:
        """Give the source what the file lacks."""
        source.base = configs
        log.info("%s is %s. What it lacks comes from %s.", file.label, self.title, configs.label)
        if self.warning and not options.config:
            warn(self.warning % file.label, "config")


class FineTune:
    """A fine-tune of the denoiser: every tensor in it is applied, or it is refused."""

    @about("checkpoint")
    def __init__(
        self, path: Path, parameters: Parameters, needed: Collection[str], ignore_unexpected: bool
    ) -> None:
        checkpoint = Checkpoint.open(path.name, shards_beside(path))
        _check_is_denoiser(checkpoint, needed)
        self.match = match = match_tensors(checkpoint, parameters, _OTHER_BASE)
        if not match.tensors:
            raise ModelError(
                f"No key in {path} matches the denoiser, whose keys are like {next(iter(needed))}. "
                f"It has {list_some(list(checkpoint.tensors)) or 'no tensors'}. {_OTHER_BASE}"
            )
        missing = match.missing(needed)
        # Training may save only the layers that it changed. A file under other names, or with
        # the layers at both ends, is a model of its own, and the base's layers don't belong in it.
        ends = [name for name in needed if not _STACKS.match(name)]
        if missing and (match.has_other_names or 2 * len(match.missing(ends)) < len(ends)):
            raise ModelError(
                f"{path} lacks {list_some(missing)}, and the base model's in their place would "
                f"make a mix of two models. {_OTHER_BASE}"
            )
        match.check_all_used(_OTHER_BASE, ignore_unexpected)
        self.is_whole = not missing
        share = "all" if self.is_whole else f"{len(needed) - len(missing)} of"
        summary = f"the fine-tune {path.name} replaces {share} its {len(needed)} tensors"
        self.alterations = [summary, *match.alterations]
        log.info("Denoiser: %s.", summary)
        if missing:
            warn(
                f"{path.name} has only some layers, so its missing keys keep the base "
                f"weights: {list_some(missing)}."
            )


def open_single_file(
    file: Checkpoint, layouts: Iterable[Layout], options: ExportOptions, vae_sizes: VaeSizes
) -> Source | None:
    """Return the source of a model's file, or None if it has none of these layouts."""
    path = file.path
    assert path is not None
    layout = next(filter(None, (layout.locate(file) for layout in layouts)), None)
    if layout is None:
        return None
    configs = _open_configs(file, layout, options)
    source = replace(
        configs, label=path.name, revision=None, is_remote=False, single_file=path, alterations={}
    )
    source.edits = {NOTES_FILE: configs.preset.notes} if configs.preset else {}
    # A denoiser without a prefix has the tensors that the other networks don't.
    rest = file.without(tuple(filter(None, layout.prefixes.values())))
    source.weights = {name: file.under(p) if p else rest for name, p in layout.prefixes.items()}
    if (vae := source.weights.get("vae")) and (name := "vae/config.json") in configs.files:
        source.edits[name] = vae_sizes(vae, configs.read_json(name))
    layout.complete(source, file, configs, options)
    outside = file.without(tuple(layout.prefixes.values())).tensors
    unused = "|".join([TRAINING_STATE, *layout.unused])
    if left := [key for key in outside if not re.search(unused, key)]:
        remedy = f"They may change the images. Use a plain {layout.title} checkpoint."
        check_none_left(file.label, left, remedy, options.ignore_unexpected)
        source.add_alteration(layout.denoiser, describe_left_out(file.label, left))
    return source


def vae_prefix(file: Checkpoint) -> str:
    return "first_stage_model." if file.has("first_stage_model.") else "vae."


def not_a_checkpoint(file: Checkpoint) -> ModelError:
    """Return the error for a file of no known layout, which says what it is if that shows."""
    if any(
        f.has(f"{DENOISER_PREFIX}input_blocks.") and _has_encoder(f) for f in file.unwrappings()
    ):
        return ModelError(
            f"{file.label} has a UNet, but one of its text encoders is missing or under names that "
            "aren't known. Use the checkpoint that it was made from."
        )
    if kind := _kind_of(file, _NOT_MODELS):
        return ModelError(f"{file.label} is {kind}.")
    return ModelError(f"{file.label} isn't a checkpoint of {SUPPORTED}. Check the file.")


def _open_configs(file: Checkpoint, layout: Layout, options: ExportOptions) -> Source:
    if options.config:
        configs = open_source(options.config, None, options.offline)
    else:
        need = f"{file.label} is {layout.title}, and needs its configs."
        remedy = f"Or name a folder that has them with {option('config')}."
        configs = open_needed(layout.preset, options.offline, need, remedy, field="config")
    if INDEX_FILE not in configs.files:
        remedy = f"Give {option('config')} a whole model's."
        raise ModelError(f"{configs.label} has no {INDEX_FILE}. {remedy}", field="config")
    if not layout.fits(file, configs):
        remedy = f"Use {option('config', layout.preset)}, or a copy of its configs."
        if options.config in (None, layout.preset):
            remedy = (
                f"Give {option('config')} the model that it was made from, as a hub id or a folder."
            )
        raise ModelError(
            f"{file.label} is {layout.title}, and {configs.label} has the configs of "
            f"another model. {remedy}",
            field="config",
        )
    return configs


def _check_is_denoiser(file: Checkpoint, parameters: Collection[str]) -> None:
    """Refuse a fine-tune that isn't just weights for the denoiser with these parameters."""
    if any(f.has(DENOISER_PREFIX) and _has_encoder(f) for f in file.unwrappings()):
        raise ModelError(
            f"{file.label} is a whole model, and its denoiser alone would make a mix of two. "
            f"Give it as the source, and the base model as {option('config')}."
        )
    kinds = {
        mark: kind
        for mark, kind in _NOT_FINE_TUNES.items()
        if not any(re.search(mark, name) for name in parameters)
    }
    if kind := _kind_of(file, kinds):
        raise ModelError(f"{file.label} is {kind}.")


def _has_encoder(file: Checkpoint) -> bool:
    return any(map(file.has, _ENCODER_PREFIXES))


def _kind_of(file: Checkpoint, kinds: Mapping[str, str]) -> str | None:
    return kind_among([name for inner in file.unwrappings() for name in inner.tensors], kinds)
