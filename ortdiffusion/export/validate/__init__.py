"""Validating an export: each graph against torch, then a picture drawn without torch."""

import dataclasses
import logging
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from PIL import Image

from ortdiffusion.arrays import Array, Tensors, largest_error, psnr, relative_error
from ortdiffusion.errors import ExportError, GenerationError
from ortdiffusion.export.plan import Plan
from ortdiffusion.export.reference.cases import Case, Reference, run_reference
from ortdiffusion.export.reference.examples import example_request
from ortdiffusion.export.reference.ort_process import run_without_torch
from ortdiffusion.manifest import VALIDATION_IMAGE, FileRecord, ImageCheck, Manifest, Validation

log = logging.getLogger(__name__)

# A graph beyond its bound fails the export. A low PSNR only warns, since real models drift to
# other pictures that are just as good.
ERROR_BOUNDS = {"fp32": 1e-3, "fp16": 5e-2, "bf16": 0.1, "int8": 0.1, "int4": 0.5}
# int4's error depends too much on the model for one bound, so each graph is also held to this many
# times what noise of the same size in its weights does in torch.
INT4_MARGIN = 1.5
EXPECTED_PSNR = {"fp32": 50.0, "fp16": 25.0, "bf16": 20.0, "int8": 20.0, "int4": 14.0}
_FLAT_DEVIATION = 0.5  # of 255 levels
_KEEP_HINT = "Nothing was published; --keep-failed keeps the files to inspect."

# Given a case, its error and its bound, it writes the part more exactly, or returns False.
Rewrite: TypeAlias = Callable[[Case, float, float], bool]


class Errors(NamedTuple):
    relative: float  # of the worst output
    overall: float  # the root mean square of the outputs' relative errors
    largest: float  # absolute, in any element


def validate(
    plan: Plan,
    old: Manifest | None,
    folder: Path,
    scratch: Path,
    provider: str,
    rewrite: Rewrite,
    real: dict[str, Tensors],
) -> None:
    """Add the results to the folder's manifest. Graphs that stay keep those from `old`."""
    manifest, mode, request = Manifest.read(folder), plan.options.validate, None
    if manifest.recipe and manifest.kind != "part":
        request = example_request(manifest.recipe, manifest.static, quick=mode == "quick")
    log.info("Running the reference in torch")
    reference = run_reference(plan, None if plan.options.only else request, real)
    while True:
        log.info("Running the export on %s, without torch", provider)
        errors: dict[str, float] = {}
        largest: dict[str, float] = {}
        found = case_errors(plan, reference.cases, folder, scratch, provider, request)
        for case, error in zip(reference.cases, found, strict=True):
            errors[case.part] = max(errors.get(case.part, 0), error.relative)
            largest[case.part] = max(largest.get(case.part, 0), error.largest)
        if _are_within_bounds(plan, reference, errors, rewrite):
            break
    image = _check_image(plan, reference, request, folder, scratch) if request else None
    alterations = _report_alterations(plan)
    if old and old.validation:
        errors = old.validation.graph_errors | errors
        largest = old.validation.largest_errors | largest
        alterations = old.validation.alterations | alterations
    alterations = {subject: changes for subject, changes in alterations.items() if changes}
    validation = Validation(mode, provider, errors, image, alterations, largest)
    manifest = Manifest.read(folder)  # a part may have been written again
    files = {VALIDATION_IMAGE: FileRecord.of(folder / VALIDATION_IMAGE)} if image else {}
    dataclasses.replace(manifest, validation=validation, files=manifest.files | files).write(folder)


def case_errors(
    plan: Plan,
    cases: list[Case],
    folder: Path,
    scratch: Path,
    provider: str,
    request: dict[str, Any] | None = None,
) -> list[Errors]:
    """Return each case's errors in the written graphs. A request is drawn as well."""
    saved = []
    for number, case in enumerate(cases):
        if not all(np.isfinite(values).all() for values in case.expected.values()):
            raise ExportError(
                f"The {case.part} gives NaN or infinite values in torch too, so the checkpoint "
                "itself is broken. Get it again."
            )
        inputs = scratch / f"inputs-{number}.npz"
        np.savez(inputs, allow_pickle=False, **case.inputs)
        saved.append({"part": case.part, "file": case.file, "inputs": inputs})
    try:
        job = {"folder": folder, "provider": provider, "cases": saved, "request": request}
        run_without_torch("validate", scratch, **job, to=scratch)
    except GenerationError as error:
        raise ExportError(f"Validation failed. {error} {_KEEP_HINT}") from error

    errors = []
    for number, case in enumerate(cases):
        with np.load(scratch / f"outputs-{number}.npz") as actual:
            largest = max(largest_error(actual[name], v) for name, v in case.expected.items())
            relative = _output_errors(plan, case, actual)
            errors.append(Errors(max(relative), _rms(np.array(relative)), largest))
    return errors


def _output_errors(plan: Plan, case: Case, actual: Mapping[str, Array]) -> list[float]:
    network = plan.contents.networks[case.part]
    weigh, expected = network.reference.comparable, case.expected.items()
    if network.least_residual is None:
        return [relative_error(weigh(actual[name], v), weigh(v, v)) for name, v in expected]
    least = max(network.least_residual * max(_rms(values) for _, values in expected), 1e-30)
    return [_rms(actual[name] - values) / max(_rms(values), least) for name, values in expected]


def _rms(values: Array) -> float:
    return float(np.sqrt(np.square(values, dtype=np.float64).mean()))


def _are_within_bounds(
    plan: Plan, reference: Reference, errors: dict[str, float], rewrite: Rewrite
) -> bool:
    """Return False after rewriting a part that is beyond its bound. Raise if that can't be done."""
    for part, error in errors.items():
        precision = plan.precision_of(part)
        case = next(case for case in reference.cases if case.part == part)
        bound = ERROR_BOUNDS[precision]
        if case.noisy:
            bound = min(bound, INT4_MARGIN * max(_output_errors(plan, case, case.noisy)))
        log.info("%s in %s: relative error %.1e (bound %.1e)", part, precision, error, bound)
        if error <= bound:
            continue
        if rewrite(case, error, bound):
            return False
        remedies = {"fp32": "--provider cpu or --no-slim", "int4": "--precision int8"}
        remedy = remedies.get(precision, "--precision fp32")
        raise ExportError(
            f"The {part} differs from torch by {error:.1e}, and the bound for {precision} is "
            f"{bound:.1e}. Try {remedy}. {_KEEP_HINT}"
        )
    return True


def _check_image(
    plan: Plan, reference: Reference, request: dict[str, Any], folder: Path, scratch: Path
) -> ImageCheck:
    if is_flat(folder / VALIDATION_IMAGE):
        raise ExportError(
            f"The validation image is one flat colour. Check the model's VAE. {_KEEP_HINT}"
        )
    likeness = latent_error = None
    if reference.image is not None and reference.latents is not None:
        with Image.open(folder / VALIDATION_IMAGE) as image:
            likeness = round(psnr(image, reference.image), 1)
        latent_error = relative_error(np.load(scratch / "latents.npy"), reference.latents)
        log.info(
            "Image: %.1f dB against diffusers in fp32, latent error %.1e", likeness, latent_error
        )
        if likeness < EXPECTED_PSNR[plan.precision]:
            log.warning(
                "The image is further from diffusers' than usual (%.1f dB). Each graph is within "
                "its bound, so look at %s to judge it.",
                likeness,
                VALIDATION_IMAGE,
            )
    return image_check(request, likeness, latent_error)


def is_flat(path: Path) -> bool:
    with Image.open(path) as image:
        return bool(np.asarray(image).std(axis=(0, 1)).max() < _FLAT_DEVIATION)


def image_check(
    request: dict[str, Any], likeness: float | None = None, latent_error: float | None = None
) -> ImageCheck:
    drawn = {name: request[name] for name in ("prompt", "seed", "width", "height", "steps")}
    return ImageCheck(**drawn, psnr=likeness, latent_error=latent_error)


def _report_alterations(plan: Plan) -> dict[str, list[str]]:
    """Log and return the changes that the reference shares with the export, and so can't check."""
    found, scheduler = {}, plan.contents.scheduler
    baked = [f"{Path(path).name} is baked in at {scale:g}" for path, scale in plan.options.loras]
    for part in plan.parts:
        network = plan.contents.networks[part]
        found[part] = network.weights.alterations() + (baked if network.weights.lora else [])
        if "prompt_length" in network.own_options and not plan.options.prompt_length:
            found[part].append("captions are padded with zeros, by --no-prompt-length")
        if scheduler and network.role == "step":
            changes = found["scheduler"] = list(plan.source.alterations.get("scheduler", []))
            if scheduler.replaced:
                changes.append(f"{scheduler.replaced} is replaced by {scheduler.sampler}")
    for subject, changes in found.items():
        if changes:
            text = "; ".join(changes)
            log.info("Validation's reference shares these changes to the %s: %s.", subject, text)
    return found
