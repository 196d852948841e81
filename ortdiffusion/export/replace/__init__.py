"""`ortdiffusion replace`: a graph from another tool is checked, and then takes a part's place."""

import dataclasses
import logging
from pathlib import Path

from ortdiffusion.errors import (
    ExportError,
    GenerationError,
    InputError,
    ModelError,
    check_choice,
    first_line,
)
from ortdiffusion.export.models import unread_outputs
from ortdiffusion.export.options import ExportOptions, PathLike
from ortdiffusion.export.publish import Staging, link_files
from ortdiffusion.export.publish.parts import record_files
from ortdiffusion.export.replace import foreign
from ortdiffusion.export.replace.trial import Trial, run_trial
from ortdiffusion.export.validate import ERROR_BOUNDS, EXPECTED_PSNR, image_check, is_flat
from ortdiffusion.hub import parse_hub_path
from ortdiffusion.manifest import (
    GRAPH_FILE,
    LAYERS_FILE,
    PRECISIONS,
    VALIDATION_IMAGE,
    FileRecord,
    Manifest,
    Part,
    Validation,
)
from ortdiffusion.messages import option
from ortdiffusion.onnxgraph.files import OnnxFile
from ortdiffusion.runtime.engine.providers import providers_for
from ortdiffusion.runtime.engine.selection import choose_provider
from ortdiffusion.runtime.library import DEMO_FOLDER, is_export, locate, models_folder

log = logging.getLogger(__name__)

_UNCHANGED = "The export is as it was."


def replace_part(
    model: PathLike, part: str, path: Path, max_error: float | None, provider: str
) -> Path:
    if max_error is not None and not max_error > 0:
        problem = f"{option('max_error')} must be above 0, not {max_error}. 0.1 stands for 10%."
        raise InputError(problem, field="max_error")
    folder = _own_export(model)
    try:
        staging = Staging(folder)
        with staging.claimed(may_replace=True, keep_failed=False):
            _build(staging, part, path, max_error, provider)
            staging.publish()
    except OSError as error:
        raise ExportError(
            f"Can't write beside {folder}: {first_line(error)}. {_UNCHANGED} "
            "Check the free disk space and the folder's permissions."
        ) from error
    return folder


def _own_export(model: PathLike) -> Path:
    if parse_hub_path(model) and not is_export(models_folder() / model):
        raise InputError(
            f"There is no folder {model}. A model on the hub can't be changed: download it with "
            "`hf download --local-dir`, and give that folder."
        )
    folder = locate(model)
    if not is_export(folder):
        raise InputError(f"{folder} has no manifest. Export the model with ortdiffusion.")
    if (manifest := Manifest.read(folder)).add_on:
        raise InputError(
            f"The {manifest.title} {folder.name} generates nothing alone, so there are no real "
            "inputs to check another graph on. To change it, export it again."
        )
    if folder.resolve() == DEMO_FOLDER.resolve():
        raise InputError(f"The demo is part of the package. Copy {folder}, and give the copy.")
    if manifest.packed_for:
        raise InputError(
            f"{folder} is a pack, which lacks the graphs to compare with. Replace the part in the "
            "whole export, and pack that again."
        )
    return folder


def _build(staging: Staging, part: str, path: Path, max_error: float | None, provider: str) -> None:
    """Write the export with the new graph into the staging folder. Raise unless it passes."""
    present, folder = staging.destination, staging.folder
    old = Manifest.read(present)
    old.check_files(present)
    check_choice("part", part, [name for name in old.parts if (present / name).is_dir()])
    file = OnnxFile.open(path)
    unread = unread_outputs(old.family, part)
    foreign.check_interface(file, OnnxFile.open(present / part / GRAPH_FILE), part, unread)
    usable = providers_for(old.parts.values())
    options = ExportOptions(provider=provider)
    provider = options.provider_among(usable, choose_provider(provider, usable)).name

    kept = {f"{part}/{LAYERS_FILE}", *old.embedding_files}
    stale = {name for name in old.files if name.startswith(f"{part}/")} - kept
    files = {n: r for n, r in old.files.items() if n not in {*stale, VALIDATION_IMAGE}}
    # A user's own files there are carried over by publishing, and stay out of the manifest.
    held = {entry.relative_to(present).as_posix() for entry in present.rglob("*")}
    link_files(present, folder, skip=held - files.keys())
    (folder / part).mkdir(exist_ok=True)
    foreign.copy_into(file, folder / part)
    described = _describe(old.parts[part], file, provider)
    manifest = record_files(dataclasses.replace(old, files=files), folder, {part: described})
    manifest.write(folder)

    log.info("Comparing it with the present %s on real inputs, on %s", part, provider)
    try:
        trial = run_trial(present, folder, part, provider, staging.scratch)
    except (GenerationError, ModelError) as error:
        raise ExportError(f"{error.template} {_UNCHANGED}", field=error.field) from error
    # The two differ by the errors of both, so the less exact one sets the bound.
    precision = max(described.precision, old.parts[part].precision, key=PRECISIONS.index)
    _judge(trial, path, part, precision, max_error, folder)
    _with_results(manifest, trial, part, provider, folder).write(folder)
    if described.role in ("prompt", "step"):
        others = ", ControlNet or IP-Adapter" if described.role == "step" else ""
        log.info("This %s takes no LoRA%s at run time.", part, others)


def _describe(old: Part, file: OnnxFile, provider: str) -> Part:
    precision, is_portable = foreign.precision_of(file), foreign.is_portable(file)
    return dataclasses.replace(
        old,
        precision=precision,
        target="portable" if is_portable else "ort",
        opset=file.opset,
        weight_bytes=old.weight_bytes | {precision: foreign.weight_bytes(file)},
        # Nothing tells which other providers have its operators.
        providers={} if is_portable else {precision: [provider]},
        cfg="if" if old.cfg == "if" else "host",
        nodes_kept_in_fp32=0,
        has_stages=False,
        written_for_cuda=False,
        int8_share=None,
        int8_error=None,
        activation_bits=foreign.activation_bits(file),
        replaced_by=file.path.name,
    )


def _judge(
    trial: Trial, path: Path, part: str, precision: str, max_error: float | None, folder: Path
) -> None:
    bound = max_error or ERROR_BOUNDS[precision]
    log.info(
        "%s: relative error %.1e against the present one (bound %.1e)", part, trial.error, bound
    )
    if not trial.error <= bound:
        whose = option("max_error") if max_error else f"the bound for {precision}"
        raise ExportError(
            f"{path} differs from the present {part} by {trial.error:.1e}, and {whose} is "
            f"{bound:.1e}. {_UNCHANGED} Keep more of the graph in floats, or accept that error "
            f"with {option('max_error')}."
        )
    if trial.psnr is None:
        return
    if is_flat(folder / VALIDATION_IMAGE):
        raise ExportError(f"With {path}, the validation image is one flat colour. {_UNCHANGED}")
    log.info("Image: %.1f dB against the one from the present graph", trial.psnr)
    if trial.psnr < EXPECTED_PSNR[precision]:
        log.warning("That is further than usual, so look at %s to judge it.", VALIDATION_IMAGE)


def _with_results(
    manifest: Manifest, trial: Trial, part: str, provider: str, folder: Path
) -> Manifest:
    before = manifest.validation or Validation("quick", provider, {}, None)
    note = f"{manifest.parts[part].replaced_by} was compared with the graph that it replaced"
    validation = Validation(
        "quick",
        provider,
        before.graph_errors | {part: trial.error},
        image_check(trial.request) if trial.request else None,
        before.alterations | {part: [*before.alterations.get(part, []), note]},
        before.largest_errors | {part: trial.largest_error},
    )
    files = {VALIDATION_IMAGE: FileRecord.of(folder / VALIDATION_IMAGE)} if trial.request else {}
    return dataclasses.replace(manifest, validation=validation, files=manifest.files | files)
