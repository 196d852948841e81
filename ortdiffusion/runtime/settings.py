"""Applying an image's record to a model: `Settings` for programs, `Repetition` for our own apps.

A record may come from anyone, so its names match only what is installed.
"""

import dataclasses
import re
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self, TypeAlias

from ortdiffusion.aliases import RESIZERS, upscaler_name
from ortdiffusion.errors import InputError, ModelError
from ortdiffusion.files import map_files
from ortdiffusion.imaging import ImageLike, open_image
from ortdiffusion.interop.metadata import Metadata, read_record
from ortdiffusion.interop.records import SD_CPP, UNKNOWN_PROGRAM, Record
from ortdiffusion.interop.webui import read_parameters, stated_in
from ortdiffusion.manifest import Manifest, Recipe
from ortdiffusion.messages import as_keyword, option, worded
from ortdiffusion.options import ADD_ON_FIELDS, FIELDS, option_name
from ortdiffusion.request import Request, as_request, plain_fields
from ortdiffusion.runtime import library
from ortdiffusion.runtime.library import AddOnInfo, ModelInfo
from ortdiffusion.runtime.library.adapter_files import recent_library
from ortdiffusion.runtime.models import FAMILIES
from ortdiffusion.runtime.sampling.samplers import FLOW_SAMPLERS
from ortdiffusion.runtime.sampling.schedules import schedules_for, skipped_steps

# "not given" is for input images, and "other add-ons" for a setting of replaced ControlNets.
Reason: TypeAlias = Literal["unsupported", "not given", "not installed", "renamed", "other add-ons"]


@dataclass(frozen=True)
class Settings:
    """An image's record, from this program or another. It may come from anyone."""

    _record: Record = dataclasses.field(repr=False)
    text: str  # the web UI's text, or "" if the image has none

    @classmethod
    def of_image(cls, image: ImageLike) -> Self:
        """Read a file or a PIL image. One that has no record raises `InputError`."""
        opened = open_image(image)
        return cls(read_record(image, opened), Metadata.of(opened).texts.get("parameters", ""))

    @classmethod
    def of_text(cls, text: str) -> Self:
        """Read the web UI's text: the prompts, and a last line such as `Steps: 20, Seed: 1`."""
        return cls(read_parameters(text), text)

    @property
    def model(self) -> str | None:
        return self._record.model

    @property
    def refiner(self) -> str | None:
        return self._record.refiner

    @property
    def files(self) -> dict[str, Any]:
        """The names of the images, LoRAs and add-ons, by their fields. None has been checked."""
        return dict(self._record.files)

    @property
    def stated(self) -> dict[str, str]:
        """What `text` says, under the web UI's own names."""
        return stated_in(self.text) if self.text else {}

    def replaced_exports(self, exports: Iterable[ModelInfo | AddOnInfo]) -> list[str]:
        """Return a message for each export that has a recorded name, and another fingerprint."""
        return self._record.replaced_exports({info.name: info.fingerprint for info in exports})

    def request_for(
        self, model: ModelInfo, given: Collection[str] = ()
    ) -> tuple[Request, dict[str, Any]]:
        """Return the nearest request on this model, without `files`, and what it can't honour.

        `given` names the images that the caller will add, which some settings need.
        """
        repetition = Repetition(self._record, dict.fromkeys(given))
        request = repetition.fitted_to(model)
        return request, {
            field: f"{value} ({worded(detail, as_keyword)})" if detail else value
            for field, value, _, detail in repetition.differences
        }


class Difference(NamedTuple):
    """A recorded setting or file that a repetition doesn't take as it is."""

    field: str  # an option, or another program's name for a setting
    value: Any  # as it was recorded
    reason: Reason
    detail: str = ""  # a template: what it needs, why its file isn't found, or its present name


class Repetition:
    """A record on its way to a request. Each method adds what it meets to `differences`.

    `given` holds the caller's own fields, which replace the record's.
    """

    def __init__(self, record: Record, given: Mapping[str, Any] | None = None) -> None:
        self.record, self.given = record, dict(given or {})
        self.differences = [Difference(n, v, "unsupported") for n, v in record.unhonoured.items()]
        self._changes: dict[str, Any] = {}  # to the request, from `find_files`

    def find_export(self, field: str, name: str | None, exports: Mapping[str, Path]) -> str | None:
        """Return the name among `exports` that has the recorded fingerprint, or else that name."""
        found = name if name in exports else None
        if fingerprint := self.record.fingerprints.get(name or ""):
            candidates = sorted(exports, key=lambda other: other != name)
            found = next((n for n in candidates if _fingerprint(exports[n]) == fingerprint), found)
        if found != name:
            reason: Reason = "renamed" if found else "not installed"
            self.differences.append(Difference(field, name, reason, found or ""))
        return found

    def find_files(self, folders: Mapping[str, Path | None]) -> None:
        """Look up the add-ons, and the LoRAs and embeddings in `folders`, which go by option."""
        unused = _dependents("hires") if self.given.get("hires") == 0 else []
        for field, names in self.record.files.items():
            if field in (*self.given, *self._changes, *unused):
                continue
            if field in ADD_ON_FIELDS:
                self._find_add_ons(field, names)
            elif FIELDS[field].folder:
                self._find_adapters(field, names, folders.get(field))
            else:
                names = [names] if isinstance(names, str) else list(names)
                self.differences.append(Difference(field, names, "not given"))

    def fitted_to(self, model: ModelInfo) -> Request:
        """Return the nearest request on this model, without files or the given fields."""
        request, dropped = fitted_request(self.record, model._manifest)
        differences = [Difference(field, value, "unsupported") for field, value in dropped.items()]
        present = {*self.given, *(name for name, v in vars(request).items() if v is not None)}
        for field in () if self.record.is_exact else FIELDS:
            unmet = [need.options for need in FIELDS[field].needs if not present & {*need.options}]
            if unmet and (value := getattr(request, field)) is not None:
                needed = " and ".join(option(options[0]) for options in unmet)
                differences.append(Difference(field, value, "unsupported", f"needs {needed}"))
                request = as_request(request, {field: None})
        self.differences += [d for d in differences if option_name(d.field) not in self.given]
        return request

    def request_for(self, model: ModelInfo) -> Request:
        """Return the whole request: with the files that were found, and the given fields."""
        request = as_request(replace(self.fitted_to(model), **self._changes), self.given)
        changes: dict[str, Any] = {}
        # The recorded scales and settings stay only if the caller names the same add-ons.
        for field in [n for n in ADD_ON_FIELDS if FIELDS[n].is_list and n in self.given]:
            recorded = self.record.files.get(field, ())
            if [name for name, _ in recorded] == [name for name, _ in plain_fields(request)[field]]:
                pairs = zip(getattr(request, field), recorded, strict=True)
                changes[field] = [(name, old if s is None else s) for (name, s), (_, old) in pairs]
                continue
            for name in _dependents(field):
                if name not in self.given and (value := getattr(request, name)):
                    changes[name] = None
                    self.differences.append(Difference(name, value, "other add-ons"))
        return replace(request, **changes)

    def _find_add_ons(self, field: str, names: Any) -> None:
        """Find the add-ons' folders. A missing one takes its whole kind and its settings along."""
        folders = library.installed(field)
        if field == "upscaler":
            if not self.record.is_exact:
                names = upscaler_name(names, [*folders, *RESIZERS]) or names
            if names in RESIZERS:
                self._changes[field] = names
            else:
                name = self.find_export(field, names, folders)
                self._changes[field] = folders[name] if name else RESIZERS[0]
            return
        found = [(self.find_export(field, name, folders), scale) for name, scale in names]
        if all(name for name, _ in found):
            self._changes[field] = [(folders[str(name)], scale) for name, scale in found]
        else:
            self._changes |= dict.fromkeys(_dependents(field))

    def _find_adapters(self, field: str, names: Any, folder: Path | None) -> None:
        missing = []

        def find(name: str) -> Path | None:
            try:
                if folder:
                    return recent_library(folder).find(name, str(FIELDS[field].file))
                missing.append(Difference(field, name, "not installed"))
            except InputError as error:
                missing.append(Difference(field, name, "not installed", error.template))
            return None

        found = map_files(names, find)
        self.differences += missing
        # Another program's embeddings are words of the prompt, which the pipeline looks up itself.
        if self.record.is_exact and not missing:
            self._changes[field] = found


def fitted_request(record: Record, manifest: Manifest) -> tuple[Request, dict[str, Any]]:
    """Return the request that comes nearest on this model, and the fields that it had to drop."""
    request, recipe = record.request, manifest.recipe
    if record.is_exact or recipe is None:
        return request, {}
    family = FAMILIES[str(manifest.family)]
    changes: dict[str, Any] = {}
    for name in ("width", "height"):
        if (side := getattr(request, name)) and side % recipe.side_multiple:
            changes[name] = max(side - side % recipe.side_multiple, recipe.side_multiple)
    if recipe.training.prediction == "flow":
        if request.schedule == "linspace":  # even steps, as its own are
            request = replace(request, schedule=None)
        schedules = schedules_for(recipe.training)
        for name, known in (("sampler", FLOW_SAMPLERS), ("schedule", schedules)):
            if getattr(request, name) not in (None, *known):
                changes[name] = None
    if not family.has_prompt_syntax:  # and so no CLIP, for which other programs ignore the skip
        negative = request.negative and _unescaped(request.negative)
        request = replace(request, prompt=_unescaped(request.prompt), negative=negative)
        request = replace(request, clip_skip=None)
    dropped = {name: getattr(request, name) for name in changes}
    if steps := request.hires_steps:
        changes["hires_steps"] = _hires_steps(steps, request.hires_strength or 1, recipe)
    if record.program != "ortdiffusion":
        changes["guidance"], lost = _guidance(record, recipe, family.neutral_guidance)
        dropped |= lost
    return replace(request, **changes), dropped


def _dependents(field: str) -> list[str]:
    """Return the options that have no effect without this one."""
    return [name for name, row in FIELDS.items() if any(n.options == (field,) for n in row.needs)]


def _fingerprint(folder: Path) -> str | None:
    with suppress(ModelError):
        return library.fingerprint_of(folder, library.read_manifest(folder))
    return None


def _hires_steps(steps: int, strength: float, recipe: Recipe) -> int | None:
    """Return the steps of which as many run on this model as the record counts on."""
    if recipe.training.fixed_times:
        return None
    run = int(steps * strength)
    return next(
        (n for n in range(steps, 0, -1) if n - skipped_steps(n, strength, recipe) <= run), 1
    )


def _guidance(record: Record, recipe: Recipe, neutral: int) -> tuple[float | None, dict[str, Any]]:
    """Return our one guidance for another program's two kinds, and those that can't be had."""
    cfg, embedded = record.request.guidance, record.embedded_guidance
    lost_cfg = {} if cfg in (None, 1) else {"CFG scale": cfg}
    is_flow = recipe.training.prediction == "flow"  # an LCM's input does take the CFG scale
    if is_flow and recipe.conditioning.guidance_embedding_width is not None:
        # One scale without a program's name is diffusers', which means what ours does.
        return (cfg, {}) if record.program == UNKNOWN_PROGRAM else (embedded, lost_cfg)
    is_idle = embedded is None or record.program == SD_CPP  # which states it for every model
    lost = {} if is_idle else {"embedded guidance": embedded}
    if recipe.conditioning.is_distilled:
        return None, lost | lost_cfg
    # In other programs, guidance is off at 1 for every model.
    return max(cfg - 1, 0) if cfg and not neutral else cfg, lost


def _unescaped(prompt: str) -> str:
    return re.sub(r"\\([][()])", r"\1", prompt)
