"""Whether an export has the disk and memory that it needs, found out before it starts."""

import math
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from ortdiffusion.errors import ExportError, size_text
from ortdiffusion.export.measure import helper_parts, recorded_bytes
from ortdiffusion.export.measure.fp16_peaks import measuring_parts
from ortdiffusion.export.measure.int4 import sketched_parts
from ortdiffusion.export.plan import (
    Plan,
    at_precision,
    possible_precisions,
    provider_limits,
    scratch_plan,
)
from ortdiffusion.messages import option
from ortdiffusion.runtime.engine.machine import free_memory
from ortdiffusion.runtime.engine.providers import PROVIDERS, Provider
from ortdiffusion.runtime.memory import loaded_bytes, precision_that_fits

_HOST = PROVIDERS["cpu"]


class Requirement(NamedTuple):
    what: str
    size: int
    free: int | None
    remedy: str


def parts_read(plan: Plan) -> list[str]:
    """Return the parts being exported, and those that supply their real inputs."""
    recipe = plan.contents.recipe
    calibrated = (*plan.parts_needing("calibration"), *sketched_parts(plan))
    roles = {plan.parts[name].network.role for name in calibrated}
    others = recipe.needs if recipe and "step" in roles else []
    return list(dict.fromkeys([*plan.parts, *helper_parts(plan), *measuring_parts(plan), *others]))


def first_unmet(plan: Plan, folder: Path) -> Requirement | None:
    """Return the first need for disk or memory that is more than what is free."""
    measured = scratch_plan(plan, plan.parts if plan.base else measuring_parts(plan))
    helpers = scratch_plan(plan, helper_parts(plan))
    needs = (*_disk(plan, measured, helpers, folder), *_memory(plan, measured, helpers))
    return next((n for n in needs if n.free is not None and n.size > n.free), None)


def check_resources(plan: Plan, folder: Path) -> None:
    """Raise if disk or memory is short, and name a precision that would fit."""
    if not (need := first_unmet(plan, folder)):
        return

    def fits(precision: str) -> bool:
        return first_unmet(at_precision(plan, precision), folder) is None

    limits = provider_limits(plan, max(plan.parts.values(), key=lambda part: part.stored_bytes))
    choice = "No precision would fit, so"
    if lighter := precision_that_fits(limits, possible_precisions(plan), plan.provider, fits):
        choice = f"{option('precision', lighter)} would fit; or"
    raise ExportError(
        f"The {plan.precision} export needs {size_text(need.size)} of {need.what}, and "
        f"{size_text(need.free or 0)} is free. {choice} {need.remedy}."
    )


def _disk(plan: Plan, measured: Plan, helpers: Plan, folder: Path) -> Iterator[Requirement]:
    written = _stored_bytes(plan) + _stored_bytes(helpers)
    # The graphs for measuring are deleted before the export itself is written.
    files = {folder: max(written, _stored_bytes(measured)) + recorded_bytes(plan)[0]}
    downloads: dict[Path, int] = {}
    for name in parts_read(plan):
        downloads |= plan.contents.networks[name].component.pending_downloads()
    if parameters := plan.options.save_parameters:
        files[Path(parameters).absolute()] = _stored_bytes(at_precision(plan, "fp32"))

    disks: dict[int, dict[Path, int]] = {}
    for path, size in (files | downloads).items():
        disks.setdefault(_nearest_folder(path).stat().st_dev, {})[path] = size
    for sizes in disks.values():
        what, settings = "disk", [option("output")] if folder in sizes else []
        if fetched := sum(size for path, size in sizes.items() if path in downloads):
            what = f"disk, {size_text(fetched)} of it for downloads"
            settings.append("HF_HOME")
        remedy = f"free some, or choose another disk with {' or '.join(settings or ['its path'])}"
        free = shutil.disk_usage(_nearest_folder(next(iter(sizes)))).free
        yield Requirement(what, sum(sizes.values()), free, remedy)


def _memory(plan: Plan, measured: Plan, helpers: Plan) -> Iterator[Requirement]:
    parts, provider, unchecked = plan.parts.values(), plan.provider, option("validate", "none")
    host = free_memory(_HOST, with_swap=True)
    # Writing holds one tensor and its converted copy; so does a reference that streams.
    tensor = 4 * max(math.prod(shape) for p in parts for shape in p.network.shapes().values())
    measuring = _largest_graph(measured, measuring_parts(plan), _HOST)
    calibrated = _largest_graph(plan, plan.parts_needing("calibration"), _HOST)
    checking = calibrated + recorded_bytes(plan)[1]
    yield Requirement("memory", max(2 * tensor, measuring, checking), host, "free some")
    if plan.options.validate != "none":
        whole = [part.weight_bytes["fp32"] for part in parts if not part.network.is_large]
        remedy = f"free some, or use {unchecked}"
        yield Requirement("memory to validate", max(whole, default=0), host, remedy)
    if plan.options.validate != "none" or plan.options.save_calibration:
        size = max(_largest_graph(run, run.parts, provider) for run in (plan, helpers))
        free = free_memory(provider, with_swap=True)
        remedy = f"free some, or write it unchecked with {unchecked}"
        yield Requirement(f"memory to run on {provider.name}", size, free, remedy)
    if base := plan.base:  # whose denoiser is loaded together with the add-on in fp32
        size, provider = _stored_bytes(measured), PROVIDERS[base.provider]
        for step in (base.manifest.parts[name] for name in base.manifest.with_role("step")):
            stored = step.weight_bytes.get(step.precision, 0)
            size += loaded_bytes(stored, step.precision, step.target, provider)
        free = free_memory(provider, with_swap=True)
        remedy = f"free some, or name an int8 export with {option('base')}"
        yield Requirement(f"memory to generate with {base.folder.name}", size, free, remedy)


def _stored_bytes(plan: Plan) -> int:
    return sum(part.stored_bytes for part in plan.parts.values())


def _largest_graph(plan: Plan, names: Iterable[str], provider: Provider) -> int:
    parts, target = (plan.parts[name] for name in names), plan.target.name
    sizes = (loaded_bytes(part.stored_bytes, part.precision, target, provider) for part in parts)
    return max(sizes, default=0)


def _nearest_folder(path: Path) -> Path:
    return next(folder for folder in (path, *path.parents) if folder.is_dir())
