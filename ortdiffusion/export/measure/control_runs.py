"""A ControlNet's real inputs, recorded while its base draws with it."""

import logging
import shutil
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np
from PIL import Image

from ortdiffusion.arrays import Tensors
from ortdiffusion.errors import OrtDiffusionError
from ortdiffusion.export.measure.base_model import needs_base
from ortdiffusion.export.measure.calibration_requests import (
    STEPS,
    Fields,
    calibration_requests,
    computed_pixels,
)
from ortdiffusion.export.models.controlnet import HINTS, Hint, hint_for
from ortdiffusion.export.plan import Plan
from ortdiffusion.export.publish.parts import write_part
from ortdiffusion.export.reference.examples import PROMPTS, example_request, tiled
from ortdiffusion.export.reference.ort_process import load_tensors, run_without_torch

log = logging.getLogger(__name__)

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
    modes = plan.contents.add_on.manifest_entry.modes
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
