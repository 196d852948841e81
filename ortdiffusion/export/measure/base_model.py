"""Choosing the export that draws with a new ControlNet, so that it is measured on real steps."""

import logging
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from ortdiffusion.errors import InputError, ModelError
from ortdiffusion.export.options import ExportOptions
from ortdiffusion.export.plan import Base, Plan
from ortdiffusion.export.reference.ort_process import run_without_torch
from ortdiffusion.hub import parse_hub_path
from ortdiffusion.manifest import Manifest, Part
from ortdiffusion.runtime.engine.providers import Provider, providers_for
from ortdiffusion.runtime.library import is_export, local_exports, locate, models_folder

log = logging.getLogger(__name__)


def needs_base(plan: Plan) -> bool:
    """Tell whether made-up inputs can't stand in for a base's."""
    is_calibrated = plan.parts_needing("calibration")
    return bool(plan.parts_taking_base and (is_calibrated or plan.options.save_calibration))


def with_base(
    plan: Plan, provider: Provider, scratch: Path, has_resources: Callable[[Plan], bool]
) -> Plan:
    """Return the plan with the base that was given, or else the newest local one that fits."""
    options = plan.options
    if options.base is not None:
        base = _open(_given_folder(options), provider)
        if fault := _why_unfit(plan, base, provider, scratch):
            raise InputError(f"--base {base.folder.name} can't be used. {fault}")
        return replace(plan, base=base)
    if not needs_base(plan) and set(plan.parts_needing("peaks")).isdisjoint(plan.parts_taking_base):
        return plan
    too_large = None
    for base in _local_bases(plan, provider):
        if fault := _why_unfit(plan, base, provider, scratch):
            log.info("Passing over %s as a base. %s", base.folder.name, fault)
        elif has_resources(chosen := replace(plan, base=base)):
            return chosen
        else:
            log.info("Drawing with %s needs more memory or disk than is free.", base.folder.name)
            too_large = too_large or chosen
    if not needs_base(plan):
        return plan
    if too_large:  # so that the check of resources says what is lacking
        return too_large
    flag = "--save-calibration" if options.save_calibration else f"--precision {plan.precision}"
    raise InputError(
        f"{flag} needs real steps, and no export in {models_folder()} can draw with this "
        f"ControlNet. Export the {plan.contents.family_name} model that it was made for first, "
        "or name such an export with --base MODEL."
    )


def _given_folder(options: ExportOptions) -> Path:
    assert options.base is not None
    is_local = any(is_export(top / options.base) for top in (models_folder(), Path()))
    if options.offline and not is_local and parse_hub_path(options.base):
        raise InputError(
            f"With --offline, --base can't be the hub's {options.base}. Name an export's folder."
        )
    folder = locate(options.base)
    if not is_export(folder):
        raise InputError(
            f"--base {folder.name} is from optimum-onnx, and takes no ControlNet. Name an export "
            "from `ortdiffusion export`."
        )
    return folder


def _open(folder: Path, provider: Provider) -> Base:
    manifest = Manifest.read(folder)
    # The CPU where it can, since a card may not hold a model and an fp32 ControlNet.
    return Base(folder.absolute(), manifest, "cpu" if "cpu" in _able(manifest) else provider.name)


def _able(manifest: Manifest) -> list[str]:
    return [manifest.packed_for] if manifest.packed_for else providers_for(manifest.parts.values())


def _local_bases(plan: Plan, provider: Provider) -> Iterator[Base]:
    """Yield the local models of the ControlNet's family, from the newest."""
    found = []
    for folder in filter(is_export, local_exports()):
        with suppress(ModelError):
            found.append(_open(folder, provider))
    for base in sorted(found, key=lambda each: each.manifest.created, reverse=True):
        if base.manifest.family == plan.contents.family_name and not base.manifest.add_on:
            yield base


def _why_unfit(plan: Plan, base: Base, provider: Provider, scratch: Path) -> str | None:
    manifest, family = base.manifest, plan.contents.family_name
    if manifest.kind != "text-to-image":
        return f"Its kind is {manifest.kind}. Name a whole model that draws from a prompt alone."
    if manifest.family != family:
        return f"It is of the {manifest.family} family. Name a model of the {family} family."
    # --save-calibration runs the finished graphs, and so on their own provider.
    for name in (base.provider, *([provider.name] if plan.options.save_calibration else ())):
        if name not in (able := _able(manifest)):
            return f"It runs on {', '.join(able)}, not on {name}. Name another, or use --provider."
    # The runtime judges the fit, from a manifest that has no files yet.
    folder = scratch / "outline" / Path(plan.source.label).name
    folder.mkdir(parents=True, exist_ok=True)
    parts = {
        name: Part(plan.source.label, "fp32", "ort", 0, each.interface(), {}, each.role)
        for name, each in plan.contents.networks.items()
    }
    plan.manifest(parts).write(folder)
    job = {"folder": base.folder, "provider": base.provider, "add_on": folder}
    fault: str | None = run_without_torch("misfit", scratch, **job)
    return fault
