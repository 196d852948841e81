"""Checkpoints in one file, as the web UIs use them. Their configs come from elsewhere."""

import logging
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from ortdiffusion.errors import DownloadError, ModelError
from ortdiffusion.export.options import ExportOptions
from ortdiffusion.export.sources import kinds, matching
from ortdiffusion.export.sources.checkpoint import Checkpoint
from ortdiffusion.export.sources.scheduler import defaults_of
from ortdiffusion.export.sources.source import INDEX_FILE, NOTES_FILE, Source, open_source
from ortdiffusion.export.sources.vae_sizes import vae_sizes
from ortdiffusion.messages import warn

log = logging.getLogger(__name__)

_VAE = "vae"  # its folder's name


@dataclass(frozen=True)
class Layout:
    """How a family's single files are laid out: a denoiser, and perhaps the other networks."""

    title: str
    preset: str  # or the hub id, which has the configs
    prefixes: dict[str, str]  # how each text encoder's tensor names start, by its folder's name
    denoiser: str  # its folder's name
    mark: str  # a tensor of the denoiser that tells this layout from the later ones
    unused: tuple[str, ...] = ()  # patterns for the tensors that no network needs
    warning: str | None = None  # for a file that is exported without --config, with %s for its name
    other_marks: tuple[str, ...] = ()  # any of which does as well as `mark`
    settings: Mapping[str, Any] = field(default_factory=dict)  # for the denoiser's config to match

    def locate(self, file: Checkpoint) -> "Layout | None":
        """Return the layout with the prefix of each network in the file, if the file has it."""
        marks = (self.mark, *self.other_marks)
        for prefix in (kinds.DENOISER_PREFIX, "diffusion_model.", "transformer.", ""):
            is_marked = any(prefix + mark in file.tensors for mark in marks)
            if is_marked and (found := self.identify(file.under(prefix))):
                others = found.prefixes | {_VAE: kinds.vae_prefix(file)}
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
        stated = (defaults_of(class_name) if class_name else {}) | configs.read_json(name)
        return all(stated.get(key, value) == value for key, value in self.settings.items())

    def complete(
        self, source: Source, file: Checkpoint, configs: Source, options: ExportOptions
    ) -> None:
        """Give the source what the file lacks."""
        source.base = configs
        log.info("%s is %s. What it lacks comes from %s.", file.label, self.title, configs.label)
        if self.warning and not options.config:
            warn(self.warning % file.label, "config")


def open_single_file(
    file: Checkpoint, layouts: Iterable[Layout], options: ExportOptions
) -> Source | None:
    """Return the source of a model's file, or None if it has none of these layouts."""
    path = file.path
    assert path is not None
    layout = next(filter(None, (each.locate(file) for each in layouts)), None)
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
    if (vae := source.weights.get(_VAE)) and (name := f"{_VAE}/config.json") in configs.files:
        source.edits[name] = vae_sizes(vae, configs.read_json(name))
    layout.complete(source, file, configs, options)
    outside = file.without(tuple(layout.prefixes.values())).tensors
    unused = "|".join([matching.TRAINING_STATE, *layout.unused])
    if left := [key for key in outside if not re.search(unused, key)]:
        remedy = f"They may change how it draws. Use a plain {layout.title} checkpoint."
        matching.check_none_left(file.label, left, remedy, options.ignore_unexpected)
        source.add_alteration(layout.denoiser, matching.describe_left_out(file.label, left))
    return source


def _open_configs(file: Checkpoint, layout: Layout, options: ExportOptions) -> Source:
    try:
        configs = open_source(options.config or layout.preset, None, options.offline)
    except (ModelError, DownloadError) as error:
        if options.config:
            raise
        raise type(error)(
            f"{file.label} is {layout.title}, and needs its configs. {error} Or name a folder "
            "that has them with --config."
        ) from error
    if INDEX_FILE not in configs.files:
        raise ModelError(f"{configs.label} has no {INDEX_FILE}. Give --config a whole model's.")
    if not layout.fits(file, configs):
        remedy = f"Use --config {layout.preset}, or a copy of its configs."
        if options.config in (None, layout.preset):
            remedy = "Give --config the model that it was made from, as a hub id or a folder."
        raise ModelError(
            f"{file.label} is {layout.title}, and {configs.label} has the configs of "
            f"another model. {remedy}"
        )
    return configs
