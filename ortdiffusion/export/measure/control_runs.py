"""A ControlNet's real inputs, recorded while its base draws with it."""

import logging
import shutil
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path

import numpy as np
from PIL import Image

from ortdiffusion.arrays import Tensors
from ortdiffusion.errors import InputError, ModelError, OrtDiffusionError
from ortdiffusion.export.models.controlnet.networks import HINTS, Hint, hint_for
from ortdiffusion.export.options import ExportOptions
from ortdiffusion.export.plan import Base, Plan
from ortdiffusion.export.publish.parts import write_part
from ortdiffusion.export.reference.examples import (
    PROMPTS,
    STEPS,
    Fields,
    calibration_requests,
    computed_pixels,
    example_request,
    tiled,
)
from ortdiffusion.export.reference.ort_process import load_tensors, run_without_torch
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


_PICTURES = 2  # that the control images are made from
_HELD_OUT_IMAGES = 2.25  # enough for a large model to hold out one run with each kind of hint
_SPACINGS = ("trailing", "linspace")  # in turn: together, seven timesteps from 999 to 0
_RESIDUALS_PER_HINT = 5  # a call's outputs are about this many times as large as its hint


@dataclass(frozen=True)
class ControlRuns:
    """The files with the inputs of each call, by run."""

    part: str
    watched: list[list[Path]]
    held_out: list[list[Path]]

    def varied_rows(self, count: int) -> list[Tensors]:
        """Return single rows, from the first step to the last, and from each run in turn."""
        rows = []
        for number, share in enumerate(np.linspace(0, 1, count)):
            run = self.watched[number % len(self.watched)]
            call = load_call(run[round(share * (len(run) - 1))])
            rows.append({name: values[number % len(values)] for name, values in call.items()})
        return rows

    def for_validation(self) -> Tensors:
        """Return a few rows, without the scale, so that one other than 1 is checked."""
        rows = self.varied_rows(len(HINTS))
        return {
            name: np.stack([tiled(row[name], first.shape) for row in rows])
            for name, first in rows[0].items()
            if name != "scale"
        }


def load_call(path: Path) -> Tensors:
    """Read a call. Its scale is 1 even in a negative prompt's row that the ControlNet skips."""
    call = load_tensors(path)
    return call | {"scale": np.ones_like(call["scale"])}


def record_runs(plan: Plan, scratch: Path) -> ControlRuns | None:
    """Draw with the base, if there is one, and an fp32 copy of the ControlNet."""
    if plan.base is None:
        return None
    log.info("Drawing with %s, to give the ControlNet real inputs", plan.base.folder.name)
    (part,), fp32 = plan.parts_taking_base, plan.for_measuring()
    folder, to = scratch / "controlnet", scratch / "control-inputs"
    fp32.manifest({name: write_part(fp32, name, folder, {}) for name in plan.parts}).write(folder)
    try:
        requests = with_controls(plan, _requests(plan), folder, scratch)
        job = {"folder": plan.base.folder, "provider": plan.base.provider, "parts": [part]}
        totals = run_without_torch("record", scratch, **job, requests=requests, to=to)
    except OrtDiffusionError as error:
        if plan.options.base is not None or needs_base(plan):
            raise
        log.warning("Can't draw with %s. %s", plan.base.folder.name, error)
        return None
    finally:
        shutil.rmtree(folder)
    files = sorted((to / part).iterdir())
    runs = [files[start:end] for start, end in pairwise([0, *(each[part] for each in totals)])]
    return ControlRuns(part, runs[: len(_kinds(plan))], runs[len(_kinds(plan)) :])


def with_controls(plan: Plan, requests: list[Fields], folder: Path, scratch: Path) -> list[Fields]:
    """Give each request the ControlNet in `folder`, and the next kind of control image."""
    assert plan.base is not None
    recipe, static, kinds = plan.base.recipe, plan.base.manifest.static, _kinds(plan)
    pictures = [scratch / f"picture-{number}.png" for number in range(_PICTURES)]
    if not pictures[-1].exists():
        quick = example_request(recipe, static, quick=True)
        asked = [quick | {"prompt": PROMPTS[n], "seed": n} for n in range(_PICTURES)]
        job = {"folder": plan.base.folder, "provider": plan.base.provider}
        run_without_torch("draw", scratch, **job, requests=asked, to=pictures)
    usual, controlled = example_request(recipe, static, quick=False), []
    for number, request in enumerate(requests):
        (hint, mode), path = kinds[number % len(kinds)], scratch / f"hint-{number}.png"
        width, height = (request.get(side, usual[side]) for side in ("width", "height"))
        with Image.open(pictures[number % _PICTURES]) as picture:
            hint(picture.resize((width, height))).save(path)
        control = {"controlnet": f"{folder}:1", "control_image": path, "control_mode": mode}
        controlled.append(request | control | {"width": width, "height": height})
    return controlled


def recorded_bytes(plan: Plan) -> tuple[int, int]:
    """Return about how much the recorded calls take on disk, and the held-out ones in memory."""
    if plan.base is None:
        return 0, 0
    (part,), watched = plan.parts_taking_base, len(_kinds(plan))
    per_pixel = 4 * plan.contents.networks[part].interface()["hint"] / plan.contents.downscale**2
    hints = [round(per_pixel * computed_pixels(request)) for request in _requests(plan)]
    held_out = sum(hints[watched:]) * (1 + _RESIDUALS_PER_HINT)
    return sum(hints) + held_out, held_out


def _kinds(plan: Plan) -> list[tuple[Hint, str | None]]:
    """Return each kind of control image, or for a union each mode with the kind that suits it."""
    assert plan.contents.add_on is not None
    modes = plan.contents.add_on.stated.modes
    return [(hint_for(mode), mode) for mode in modes] or [(hint, None) for hint in HINTS]


def _requests(plan: Plan) -> list[Fields]:
    """Return a request for each kind of hint, and for int8 then those that are held out."""
    assert plan.base is not None
    is_int8, watched = bool(plan.parts_needing("calibration")), len(_kinds(plan))
    usual = example_request(plan.base.recipe, plan.base.manifest.static, quick=not is_int8)
    usual |= {"steps": STEPS, "sampler": "euler", "schedule": _SPACINGS[0]}
    requests = calibration_requests(plan, usual, watched, _HELD_OUT_IMAGES * is_int8)
    for request in requests[1:watched:2]:
        request["schedule"] = _SPACINGS[1]
    return requests
