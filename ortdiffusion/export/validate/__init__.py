"""Validating an export: that its VAE suits it, each graph against torch, and then an image."""

import logging
import math
import shutil
import statistics
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image

from ortdiffusion.arrays import Array, Tensors, largest_error, psnr, relative_error
from ortdiffusion.errors import ExportError, GenerationError, ModelError
from ortdiffusion.export.contents import other_family
from ortdiffusion.export.measure.int8 import FALLBACK_ALLOWANCE, Selection
from ortdiffusion.export.models import FAMILIES
from ortdiffusion.export.models.family import COLOURS, FamilySource
from ortdiffusion.export.networks.loading import load_streaming
from ortdiffusion.export.networks.vae import Vae, mean_latents
from ortdiffusion.export.plan import Plan
from ortdiffusion.export.publish import Staging
from ortdiffusion.export.publish.parts import new_manifest, record_files, write_part
from ortdiffusion.export.reference.examples import Fields, example_request
from ortdiffusion.export.reference.in_torch import (
    Case,
    ReferenceRun,
    run_reference,
    scale_and_shift,
)
from ortdiffusion.export.reference.ort_process import run_cases, run_without_torch
from ortdiffusion.manifest import (
    VAE_DECODER,
    VAE_ENCODER,
    VALIDATION_IMAGE,
    FileRecord,
    ImageCheck,
    LatentSpace,
    Manifest,
    Part,
    Validation,
)
from ortdiffusion.messages import option, warn

log = logging.getLogger(__name__)

# A graph beyond its bound fails the export. A low PSNR only warns, since real models drift to
# other images that are just as good.
ERROR_BOUNDS = {"fp32": 1e-3, "fp16": 5e-2, "bf16": 0.1, "int8": 0.1, "int4": 0.5}
# int4's error depends too much on the model for one bound, so each graph is also held to this many
# times what noise of the same size in its weights does in torch.
INT4_MARGIN = 1.5
EXPECTED_PSNR = {"fp32": 50.0, "fp16": 25.0, "bf16": 20.0, "int8": 20.0, "int4": 14.0}
_FLAT_DEVIATION = 0.5  # of 255 levels
# For the median call of each held-out run. They are few, so this leaves a margin to 4% for others.
HELD_OUT_BOUND = 0.035
_KEEP_HINT = f"Nothing was published; {option('keep_failed', True)} keeps the files to inspect."
_REMEDIES = {
    "fp32": f"{option('provider', 'cpu')} or {option('slim', False)}",
    "int4": option("precision", "int8"),
}
# For telling a VAE's family, which shapes and configs often can't.
_PATCH = 48  # the side of each colour, in pixels
_LEAST_LIKENESS = 0.85  # a cosine, so that a decoder's contrast doesn't count


class CaseErrors(NamedTuple):
    relative: float  # of the worst output
    overall: float  # the root mean square of the outputs' relative errors
    largest: float  # absolute, in any element


@dataclass(frozen=True)
class Int8Writer:
    """The writer of calibrated parts, which checks each real graph on the held-out runs."""

    plan: Plan
    selections: dict[str, Selection]  # by part
    staging: Staging

    def write(self, name: str) -> Part:
        """Write the part, with fewer int8 layers each time that it misses the bound."""
        selection, folder = self.selections[name], self.staging.folder
        while True:
            shutil.rmtree(folder / name, ignore_errors=True)
            scheme = selection.scheme
            calibrated = replace(self.plan.parts[name], scheme=scheme)
            part = write_part(self.plan, calibrated, folder, peaks={})
            # The runtime opens only the variants that the manifest lists.
            record_files(new_manifest(self.plan, {}), folder, {name: part}).write(folder)
            log.info("Checking it on inputs that calibration didn't see")
            medians = self._median_calls(selection.held_out, selection.on_kernels)
            checks = [(error, HELD_OUT_BOUND, case) for error, case in medians]
            if selection.on_kernels:  # the export may yet run where there are none
                plain = self._median_calls(selection.held_out, kernels=False)
                checks += [(e, FALLBACK_ALLOWANCE * HELD_OUT_BOUND, case) for e, case in plain]
            worst, bound, case = max(checks, key=lambda check: check[0] / check[1])
            if worst <= bound or not selection.demote(case.inputs, worst, bound):
                break
            log.info("Writing %s again, with more in floats: it is %.1f%% off", name, 100 * worst)
        errors = [error for error, _ in medians]
        best, worst = min(errors), max(errors)
        expected = math.sqrt(best * worst)  # the least factor from any run
        log.info(
            f"{name}: {scheme.share:.0%} of the work is int8, and {selection.kept_in_floats} "
            f"sensitive layers stay in floats. Expect a call to be off by about {expected:.1%} "
            f"({best:.1%} to {worst:.1%} on new inputs)."
        )
        if bits := scheme.activation_bits:
            log.info("%s: QDQ with %d-bit activations, in opset %d", name, bits, part.opset)
        if selection.has_too_few_bits:
            warn(
                f"8-bit activations are too few for most of the {name}, which stays in fp32. If "
                f"your compiler takes them, use {option('activations', 16)}, with the default "
                f"{option('opset')}.",
                "activations",
            )
        elif not scheme.kinds:
            warn(f"No layer of the {name} can be int8, so it is no faster than fp32.", "precision")
        return replace(part, int8_error=round(expected, 4))

    def rewrite(self, case: Case, error: float, bound: float) -> bool:
        """Write a part that failed validation with fewer int8 layers, or return False."""
        selection = self.selections.get(case.part)
        if not (selection and selection.demote(case.inputs, error, bound)):
            return False
        log.info("Writing %s again, with more layers in floats", case.part)
        manifest, folder = Manifest.read(self.staging.folder), self.staging.folder
        record_files(manifest, folder, {case.part: self.write(case.part)}).write(folder)
        return True

    def _median_calls(self, runs: list[list[Case]], kernels: bool) -> list[tuple[float, Case]]:
        """Return each run's median call, with its error."""
        cases = [case for run in runs for case in run]
        errors = iter(case_errors(self.plan, cases, self.staging, "cpu", kernels=kernels))
        medians = []
        for run in runs:
            found = [next(errors).overall for _ in run]
            median = statistics.median_high(found)
            medians.append((median, run[found.index(median)]))
        return medians


def check_vae_family(plan: Plan, existing: Manifest | None) -> None:
    """Raise if a VAE that replaces the model's own, or that of `existing`, doesn't suit it."""
    contents = plan.contents
    own, vae = contents.replaced_vae, contents.networks.get(VAE_DECODER)
    name = contents.family_name or (existing and existing.family)
    family = next((family for family in FAMILIES if family.name == name), None)
    is_exported = any(part.network.role == "vae" for part in plan.parts.values())
    if not (family and isinstance(vae, Vae) and is_exported and (own or not contents.family)):
        return
    if (found := _family_of(vae)) and found is not family:
        raise other_family(vae, found, "it decodes that family's latents", family)
    if own and contents.recipe and not (found and own[VAE_DECODER].component.pending_downloads()):
        latents = _own_latents(own, contents.recipe.latents, family)
        if latents is not None and not _decodes(vae, latents, contents.recipe.latents):
            raise ModelError(
                f"{vae.component.label} doesn't decode the latents of this model's own VAE, and "
                f"would scramble its colours. Leave out {option('vae')}, or use one made for it.",
                field="vae",
            )


def validate(
    plan: Plan, staging: Staging, old: Manifest | None, int8: Int8Writer, real: dict[str, Tensors]
) -> None:
    """Validate the folder, and add the results to its manifest. Graphs that stay keep `old`'s."""
    folder, provider = staging.folder, plan.provider.name
    manifest, mode, request = Manifest.read(folder), plan.options.validate, None
    if manifest.recipe and manifest.kind != "part":
        request = example_request(manifest.recipe, manifest.static, quick=mode == "quick")
    log.info("Running the reference in torch")
    reference = run_reference(plan, None if plan.options.only else request, real)
    while True:
        log.info("Running the export on %s, without torch", provider)
        errors: dict[str, float] = {}
        largest: dict[str, float] = {}
        found = case_errors(plan, reference.cases, staging, provider, request)
        for case, error in zip(reference.cases, found, strict=True):
            errors[case.part] = max(errors.get(case.part, 0), error.relative)
            largest[case.part] = max(largest.get(case.part, 0), error.largest)
        if _are_within_bounds(plan, reference, errors, int8):
            break
    image = _check_image(plan, reference, request, staging) if request else None
    alterations = _report_alterations(plan)
    if old and old.validation:
        errors = old.validation.graph_errors | errors
        largest = old.validation.largest_errors | largest
        alterations = old.validation.alterations | alterations
    alterations = {subject: changes for subject, changes in alterations.items() if changes}
    validation = Validation(mode, provider, errors, image, alterations, largest)
    manifest = Manifest.read(folder)  # a part may have been written again
    files = {VALIDATION_IMAGE: FileRecord.of(folder / VALIDATION_IMAGE)} if image else {}
    replace(manifest, validation=validation, files=manifest.files | files).write(folder)


def case_errors(
    plan: Plan,
    cases: list[Case],
    staging: Staging,
    provider: str,
    request: Fields | None = None,
    kernels: bool = True,
) -> list[CaseErrors]:
    """Return each case's errors in the written graphs. A request is generated too."""
    saved, scratch = [], staging.scratch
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
        run_without_torch(
            scratch, run_cases, staging.folder, provider, saved, request, scratch, kernels
        )
    except GenerationError as error:
        template = f"Validation failed. {error.template} {_KEEP_HINT}"
        raise ExportError(template, field=error.field) from error

    errors = []
    for number, case in enumerate(cases):
        with np.load(scratch / f"outputs-{number}.npz") as actual:
            largest = max(largest_error(actual[name], v) for name, v in case.expected.items())
            relative = _output_errors(plan, case, actual)
            errors.append(CaseErrors(max(relative), _rms(np.array(relative)), largest))
    return errors


def is_flat(path: Path) -> bool:
    with Image.open(path) as image:
        return bool(np.asarray(image).std(axis=(0, 1)).max() < _FLAT_DEVIATION)


def image_check(
    request: Fields, likeness: float | None = None, latent_error: float | None = None
) -> ImageCheck:
    fields = {name: request[name] for name in ("prompt", "seed", "width", "height", "steps")}
    return ImageCheck(**fields, psnr=likeness, latent_error=latent_error)


def _output_errors(plan: Plan, case: Case, actual: Mapping[str, Array]) -> list[float]:
    network = plan.parts[case.part].network
    weigh, expected = network.reference.comparable, case.expected.items()
    if network.least_residual is None:
        return [relative_error(weigh(actual[name], v), weigh(v, v)) for name, v in expected]
    least = max(network.least_residual * max(_rms(values) for _, values in expected), 1e-30)
    return [_rms(actual[name] - values) / max(_rms(values), least) for name, values in expected]


def _rms(values: Array) -> float:
    return float(np.sqrt(np.square(values, dtype=np.float64).mean()))


def _are_within_bounds(
    plan: Plan, reference: ReferenceRun, errors: dict[str, float], int8: Int8Writer
) -> bool:
    """Return False after rewriting a part that is beyond its bound. Raise if that can't be done."""
    for part, error in errors.items():
        precision = plan.parts[part].precision
        case = next(case for case in reference.cases if case.part == part)
        is_packed_bf16 = precision == "bf16" and plan.parts[part].has_packed_bf16
        bound = plan.parts[part].network.bf16_bound if is_packed_bf16 else ERROR_BOUNDS[precision]
        if case.noisy:
            bound = min(bound, INT4_MARGIN * max(_output_errors(plan, case, case.noisy)))
        log.info("%s in %s: relative error %.1e (bound %.1e)", part, precision, error, bound)
        if error <= bound:
            continue
        if is_packed_bf16:
            _write_in_fp32(plan, part, int8.staging.folder)
        if is_packed_bf16 or int8.rewrite(case, error, bound):
            return False
        remedy = _REMEDIES.get(precision, option("precision", "fp32"))
        raise ExportError(
            f"The {part} differs from torch by {error:.1e}, and the bound for {precision} is "
            f"{bound:.1e}. Try {remedy}. {_KEEP_HINT}"
        )
    return True


def _write_in_fp32(plan: Plan, name: str, folder: Path) -> None:
    warn(f"bf16 isn't exact enough for the {name}, so it is written in fp32.", "precision")
    plan.parts[name] = replace(plan.parts[name], precision="fp32")
    shutil.rmtree(folder / name)
    part = write_part(plan, plan.parts[name], folder, peaks={})
    record_files(Manifest.read(folder), folder, {name: part}).write(folder)


def _check_image(
    plan: Plan, reference: ReferenceRun, request: Fields, staging: Staging
) -> ImageCheck:
    if is_flat(path := staging.folder / VALIDATION_IMAGE):
        raise ExportError(
            f"The validation image is one flat colour. Check the model's VAE. {_KEEP_HINT}"
        )
    likeness = drift = None
    if reference.image is not None and reference.latents is not None:
        with Image.open(path) as image:
            likeness = round(psnr(image, reference.image), 1)
        drift = relative_error(np.load(staging.scratch / "latents.npy"), reference.latents)
        log.info("Image: %.1f dB against diffusers in fp32, latent error %.1e", likeness, drift)
        if likeness < EXPECTED_PSNR[plan.precision]:
            warn(
                f"The image is further from diffusers' than usual ({likeness} dB). Each graph is "
                f"within its bound, so look at {VALIDATION_IMAGE} to judge it."
            )
    return image_check(request, likeness, drift)


def _report_alterations(plan: Plan) -> dict[str, list[str]]:
    """Log and return the changes that the reference shares with the export, and so can't check."""
    found, scheduler = {}, plan.contents.scheduler
    baked = [f"{Path(path).name} is baked in at {scale:g}" for path, scale in plan.options.loras]
    for name, part in plan.parts.items():
        network = part.network
        found[name] = network.weights.alterations() + (baked if network.weights.lora else [])
        if "prompt_length" in network.own_options and not plan.options.prompt_length:
            found[name].append("captions are padded with zeros, by --no-prompt-length")
        if scheduler and network.role == "step":
            changes = found["scheduler"] = list(plan.source.alterations.get("scheduler", []))
            if scheduler.replaced:
                changes.append(f"{scheduler.replaced} is replaced by {scheduler.sampler}")
    for subject, changes in found.items():
        if changes:
            text = "; ".join(changes)
            log.info("Validation's reference shares these changes to the %s: %s.", subject, text)
    return found


def _family_of(vae: Vae) -> type[FamilySource] | None:
    for family in FAMILIES:
        known, scale = torch.tensor(family.colour_latents), family.vae_scale
        if scale and known.shape[1:] == (vae.channels,):
            space = LatentSpace(vae.channels, vae.downscale, [scale], [family.vae_shift])
            if _decodes(vae, _in_patches(known, _PATCH // vae.downscale), space):
                return family
    return None


def _own_latents(
    own: Mapping[str, Vae], space: LatentSpace, family: type[FamilySource]
) -> torch.Tensor | None:
    """Return the denoiser's latents for the colours, unless its VAE is missing, broken or wrong."""
    encoder, decoder = own[VAE_ENCODER], own[VAE_DECODER]
    pixels = _in_patches(torch.tensor(COLOURS), _PATCH)
    opaque = torch.ones_like(pixels[:, : encoder.pixel_channels - 3])
    with suppress(ModelError), torch.no_grad():
        latents = mean_latents(encoder, load_streaming(encoder), torch.cat([pixels, opaque], 1))
        scale, shift = scale_and_shift(space, encoder.is_tiny)
        latents = (latents - shift) * scale
        if _decodes(decoder, latents, space) and _family_of(decoder) in (None, family):
            return latents
    return None


def _decodes(vae: Vae, latents: torch.Tensor, space: LatentSpace) -> bool:
    """Return whether the decoder turns these latents, which are a denoiser's, into the colours."""
    scale, shift = scale_and_shift(space, vae.is_tiny)
    with torch.no_grad():
        inputs = {"latent_sample": latents / scale + shift}
        pixels = vae.reference.run(load_streaming(vae), inputs)["sample"][0, :3]
    middle = slice(_PATCH // 4, -_PATCH // 4)
    colours = pixels.reshape(3, 2, _PATCH, 2, _PATCH)[:, :, middle, :, middle].mean((2, 4))
    likeness = torch.cosine_similarity(colours.flatten(), torch.tensor(COLOURS).T.flatten(), 0)
    return bool(likeness > _LEAST_LIKENESS)


def _in_patches(values: torch.Tensor, side: int) -> torch.Tensor:
    """Return a map of 2 x 2 flat patches, one for each row of `values`."""
    return values.T.reshape(1, -1, 2, 2).repeat_interleave(side, 2).repeat_interleave(side, 3)
