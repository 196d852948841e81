"""The prompts, pictures, sizes and guidance that int8 is calibrated on, and checked on."""

import math
from typing import Any, TypeAlias

from ortdiffusion.export.plan import Plan
from ortdiffusion.export.reference.examples import (
    HELD_OUT,
    MEASURED,
    MEASURED_SIDE,
    PROMPTS,
    Picture,
)

Fields: TypeAlias = dict[str, Any]  # of a request
Sized: TypeAlias = list[tuple[Picture, tuple[int, int]]]  # each with its width and height

STEPS = 4
# Each has a prompt, the scales of the model's own width and height, and a guidance.
_HELD_OUT = (
    ("a small cat, plain background", (0.5, 0.5), 2),
    ("a red apple on a white table", (1.25, 0.75), 5),
    ("a horse", (1, 1), 3),
    ("a rocket in a starry sky, ink drawing", (2, 2), 12),
    ("a sunflower on blue", (0.5, 2), 1.5),
    ("a fish", (1.75, 0.5), 3),
)
_LEAST_AREA = 512 * 512  # a smaller model counts as this, so it gets more held-out runs
_ECONOMICAL_AREA = 512 * 512
_LARGE_PICTURE, _SMALL_PICTURE = (512, 512), (192, 128)


def calibration_requests(plan: Plan, usual: Fields, watched: int, images: float) -> list[Fields]:
    """Return so many requests to find ranges on, and after them those that are held out.

    The latter are taken in order, while their pixels fit in so many `images` of the usual size.
    """
    is_static = plan.static or (plan.base and plan.base.manifest.static)
    multiple = plan.base.recipe.side_multiple if plan.base else plan.contents.side_multiple

    def sides(*scales: float) -> Fields:
        pairs = () if is_static else zip(("width", "height"), scales, strict=True)
        return {side: max(int(usual[side] * n) // multiple, 1) * multiple for side, n in pairs}

    requests = [usual | {"prompt": PROMPTS[n % len(PROMPTS)]} for n in range(watched)]
    left = images * max(pixels(usual), _LEAST_AREA)
    for prompt, scales, guidance in _HELD_OUT:
        request = usual | {"prompt": prompt} | sides(*scales)
        if (left := left - pixels(request)) < 0:
            break
        requests.append(request | ({"guidance": guidance} if usual["guidance"] > 1 else {}))
    # This halves the work. It suits scales that are found at run time, and not QDQ's fixed ones.
    if pixels(usual) >= _ECONOMICAL_AREA and not (plan.is_portable or is_static):
        for request in requests[: watched - 1]:
            request |= sides(0.5, 0.5)
        for request in requests:
            request["guidance"] = usual["guidance"] if pixels(request) <= pixels(usual) / 4 else 1
    return [request | {"seed": seed} for seed, request in enumerate(requests, 1)]


def decoder_pictures(plan: Plan) -> tuple[Sized, Sized]:
    """Return the pictures to find a decoder's ranges on, and those that are held out."""
    watched = [(each, (MEASURED_SIDE, MEASURED_SIDE)) for each in MEASURED]
    own = (plan.static.width, plan.static.height) if plan.static else plan.contents.size
    if plan.is_portable:  # whose ranges are fixed, while peaks grow with the size
        watched += [(each, own) for each in MEASURED[:2]]
    if plan.static:
        return watched, [(each, own) for each in HELD_OUT[:2]]
    large, *others = HELD_OUT
    size = min(own, _LARGE_PICTURE, key=math.prod)
    return watched, [(large, size), *((each, _SMALL_PICTURE) for each in others)]


def pixels(request: Fields) -> int:
    return int(request["width"] * request["height"])


def computed_pixels(request: Fields) -> int:
    """Return the pixels of all its steps. A guided one counts twice."""
    return int(request["steps"] * pixels(request) * (2 if request["guidance"] > 1 else 1))
