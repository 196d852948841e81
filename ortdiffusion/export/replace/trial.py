"""Running a new graph beside the present one, on the inputs of real generations."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from ortdiffusion.arrays import largest_error, psnr, relative_error
from ortdiffusion.errors import InputError
from ortdiffusion.export.networks.text_encoder import by_token
from ortdiffusion.export.publish import link_files
from ortdiffusion.export.reference.examples import PROMPTS, example_request
from ortdiffusion.export.reference.ort_process import record, run_cases, run_without_torch
from ortdiffusion.manifest import GRAPH_FILE, MANIFEST_FILE, VALIDATION_IMAGE, Manifest

_OTHER_PROMPT = "a small cat beside a lighthouse, ink drawing"
_OTHER_SHAPE = {"width": 1.25, "height": 0.75}


@dataclass(frozen=True)
class Trial:
    """How far a new graph is from the present one."""

    error: float  # of the worst output in the worst generation, over all of its calls
    largest_error: float
    request: dict[str, Any] | None  # of the validation image, if the export can generate one
    psnr: float | None  # of that image, against the one from the present graph


def run_trial(present: Path, new: Path, part: str, provider: str, scratch: Path) -> Trial:
    """Compare the part in two exports, and leave the validation image in `new`."""
    manifest, old = Manifest.read(present), scratch / "present"
    link_files(present, old, skip={MANIFEST_FILE})
    described = manifest.parts[part]  # which must run as the one graph that is being replaced
    whole = replace(described, has_stages=False, cfg="if" if described.cfg == "if" else "host")
    replace(manifest, parts=manifest.parts | {part: whole}).write(old)

    requests, runs = _requests(manifest, present, part), []
    for number, request in enumerate(requests):
        inputs = scratch / f"inputs-{number}"
        run_without_torch(scratch, record, old, provider, [request], [part], to=inputs)
        runs.append(sorted(inputs.glob("*/*.npz")))
    if not all(runs):
        raise InputError(f"No generation runs the {part}, so another graph can't be checked.")
    cases = [{"part": part, "file": GRAPH_FILE, "inputs": path} for run in runs for path in run]
    image_request = None if manifest.kind == "part" else requests[0]
    for folder in (old, new):
        (results := scratch / f"outputs-{folder.name}").mkdir()
        run_without_torch(scratch, run_cases, folder, provider, cases, image_request, to=results)

    error, largest, numbers = 0.0, 0.0, iter(range(len(cases)))
    for run in runs:
        files = [f"outputs-{next(numbers)}.npz" for _ in run]
        expected, actual = (
            [dict(np.load(scratch / f"outputs-{folder.name}" / file)) for file in files]
            for folder in (old, new)
        )
        for name in expected[0].keys() & actual[0].keys():
            pairs = [(a[name], b[name]) for a, b in zip(actual, expected, strict=True)]
            _check_shapes(name, pairs)
            largest = max(largest, *(largest_error(*pair) for pair in pairs))
            if described.role == "prompt":
                pairs = [(by_token(a, b), by_token(b, b)) for a, b in pairs]
            pooled = (np.concatenate(side, axis=None) for side in zip(*pairs, strict=True))
            error = max(error, relative_error(*pooled))
    if image_request is None:
        return Trial(error, largest, None, None)
    with Image.open(old / VALIDATION_IMAGE) as before, Image.open(new / VALIDATION_IMAGE) as after:
        return Trial(error, largest, image_request, psnr(after, before))


def _requests(manifest: Manifest, folder: Path, part: str) -> list[dict[str, Any]]:
    """Return validation's request, and one that differs from it and from `--save-calibration`'s."""
    other: dict[str, Any] = {"prompt": _OTHER_PROMPT, "seed": len(PROMPTS)}
    if manifest.kind == "part" and manifest.parts[part].role == "prompt":
        return [other]
    if manifest.recipe is None or manifest.kind == "part":
        raise InputError(
            f"{folder} holds only {', '.join(manifest.parts)}, so it can't make real inputs for "
            f"the {part}. Replace the graph in an export of the whole model."
        )
    first = example_request(manifest.recipe, manifest.static, quick=True)
    multiple = manifest.recipe.side_multiple
    for side, scale in () if manifest.static else _OTHER_SHAPE.items():
        other[side] = max(int(first[side] * scale) // multiple, 1) * multiple
    return [first, first | other]


def _check_shapes(name: str, pairs: list[tuple[Any, Any]]) -> None:
    for actual, expected in pairs:
        if actual.shape != expected.shape:
            raise InputError(
                f"The new graph's {name} has the shape {list(actual.shape)} where the present "
                f"one's has {list(expected.shape)}. Keep the shapes of its outputs."
            )
