"""Whether an export has the disk and memory that it needs, found out before it starts."""

import dataclasses
import math
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ortdiffusion.errors import ExportError, size_text
from ortdiffusion.export.measure.control_runs import recorded_bytes
from ortdiffusion.export.measure.fp16_peaks import measuring_parts
from ortdiffusion.export.measure.saved_inputs import helper_parts
from ortdiffusion.export.plan import Plan
from ortdiffusion.runtime.engine.machine import free_memory
from ortdiffusion.runtime.engine.providers import PROVIDERS, Provider
from ortdiffusion.runtime.memory import loaded_bytes, precision_that_fits

_HOST = PROVIDERS["cpu"]


class Need(NamedTuple):
    what: str
    size: int
    free: int | None
    remedy: str


def parts_read(plan: Plan) -> list[str]:
    """Return the parts being exported, and those that supply their real inputs."""
    recipe = plan.contents.recipe
    roles = {plan.contents.networks[part].role for part in plan.parts_needing("calibration")}
    drawing = recipe.needs if recipe and "step" in roles else []
    return list(dict.fromkeys([*plan.parts, *helper_parts(plan), *measuring_parts(plan), *drawing]))


def has_resources(plan: Plan, folder: Path, provider: Provider) -> bool:
    return _first_unmet(plan, folder, provider) is None


def _first_unmet(plan: Plan, folder: Path, provider: Provider) -> Need | None:
    needs = (*_disk(plan, folder), *_memory(plan, provider), *_memory_to_draw(plan))
    return next((n for n in needs if n.free is not None and n.size > n.free), None)


def check_resources(plan: Plan, folder: Path, provider: Provider) -> None:
    def unmet(precision: str) -> Need | None:
        return _first_unmet(dataclasses.replace(plan, precision=precision), folder, provider)

    need = unmet(plan.precision)
    if need is None:
        return
    largest = max(plan.parts, key=plan.stored_bytes)
    lighter = precision_that_fits(
        plan.provider_limits(largest), plan.precisions, provider, lambda name: unmet(name) is None
    )
    choice = f"--precision {lighter} would fit; or" if lighter else "No precision would fit, so"
    raise ExportError(
        f"The {plan.precision} export needs {size_text(need.size)} of {need.what}, and "
        f"{size_text(need.free or 0)} is free. {choice} {need.remedy}."
    )


def _disk(plan: Plan, folder: Path) -> Iterator[Need]:
    options, measuring = plan.options, plan.for_measuring()
    helpers = helper_parts(plan)
    written = sum(map(plan.stored_bytes, plan.parts)) + sum(map(measuring.stored_bytes, helpers))
    # The graphs for measuring are deleted before the export itself is written.
    measured = sum(map(measuring.stored_bytes, plan.parts if plan.base else measuring_parts(plan)))
    files = {folder: max(written, measured) + recorded_bytes(plan)[0]}
    downloads: dict[Path, int] = {}
    for part in parts_read(plan):
        downloads |= plan.contents.networks[part].component.pending_downloads()
    if options.save_parameters:
        size = sum(plan.weight_bytes(part)["fp32"] for part in plan.parts)
        files[Path(options.save_parameters).absolute()] = size

    disks: dict[int, dict[Path, int]] = {}
    for path, size in (files | downloads).items():
        disks.setdefault(_nearest_folder(path).stat().st_dev, {})[path] = size
    for sizes in disks.values():
        what, flags = "disk", ["-o"] if folder in sizes else []
        if fetched := sum(size for path, size in sizes.items() if path in downloads):
            what, flags = f"disk, {size_text(fetched)} of it for downloads", [*flags, "HF_HOME"]
        remedy = f"free some, or choose another disk with {' or '.join(flags or ['its path'])}"
        free = shutil.disk_usage(_nearest_folder(next(iter(sizes)))).free
        yield Need(what, sum(sizes.values()), free, remedy)


def _memory(plan: Plan, provider: Provider) -> Iterator[Need]:
    def largest_graph(of: Plan, parts: list[str], on: Provider) -> int:
        stored = ((of.stored_bytes(part), of.precision_of(part)) for part in parts)
        return max((loaded_bytes(*each, of.options.target, on) for each in stored), default=0)

    networks = [plan.contents.networks[part] for part in plan.parts]
    host = free_memory(_HOST, with_swap=True)
    # Writing holds one tensor and its converted copy; so does a reference that streams.
    tensor = 4 * max(math.prod(shape) for each in networks for shape in each.shapes().values())
    measuring = largest_graph(plan.for_measuring(), measuring_parts(plan), _HOST)
    checking = (
        largest_graph(plan, plan.parts_needing("calibration"), _HOST) + recorded_bytes(plan)[1]
    )
    yield Need("memory", max(2 * tensor, measuring, checking), host, "free some")
    if plan.options.validate != "none":
        whole = [part for part in plan.parts if not plan.contents.networks[part].is_large]
        reference = max((plan.weight_bytes(part)["fp32"] for part in whole), default=0)
        yield Need("memory to validate", reference, host, "free some, or use --validate none")
    if plan.options.validate != "none" or plan.options.save_calibration:
        exported = largest_graph(plan, plan.parts, provider)
        helper = largest_graph(plan.for_measuring(), helper_parts(plan), provider)
        free = free_memory(provider, with_swap=True)
        remedy = "free some, or write it unchecked with --validate none"
        yield Need(f"memory to run on {provider.name}", max(exported, helper), free, remedy)


def _memory_to_draw(plan: Plan) -> Iterator[Need]:
    """Yield what the base's denoiser needs, together with the add-on in fp32."""
    if base := plan.base:
        provider = PROVIDERS[base.provider]
        size = sum(map(plan.for_measuring().stored_bytes, plan.parts))
        for part in map(base.manifest.parts.__getitem__, base.manifest.with_role("step")):
            stored = part.weight_bytes.get(part.precision, 0)
            size += loaded_bytes(stored, part.precision, part.target, provider)
        free = free_memory(provider, with_swap=True)
        remedy = "free some, or name an int8 export with --base"
        yield Need(f"memory to draw with {base.folder.name}", size, free, remedy)


def _nearest_folder(path: Path) -> Path:
    return next(each for each in (path, *path.parents) if each.is_dir())
