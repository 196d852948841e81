"""Files for other compilers and quantisers: real inputs, and the parameters."""

import dataclasses
import logging
import shutil
import zipfile
from pathlib import Path

import numpy as np

from ortdiffusion.errors import InputError, about
from ortdiffusion.export.measure.control_runs import with_controls
from ortdiffusion.export.options import ExportOptions
from ortdiffusion.export.plan import Plan, scratch_plan
from ortdiffusion.export.publish import check_file_is_new, link_files
from ortdiffusion.export.publish.parts import write_scratch_parts
from ortdiffusion.export.reference.examples import PROMPTS
from ortdiffusion.export.reference.ort_process import run_without_torch
from ortdiffusion.files import check_writable, written_whole
from ortdiffusion.manifest import ADD_ON_TITLES, MANIFEST_FILE, Manifest
from ortdiffusion.messages import option
from ortdiffusion.runtime import Request
from ortdiffusion.texts import read_lines

log = logging.getLogger(__name__)


def calibration_prompts(options: ExportOptions) -> list[str]:
    if (path := options.calibration_prompts) is None:
        return list(PROMPTS)
    with about("calibration_prompts"):
        prompts = [Request(line.strip()).prompt for line in read_lines(Path(path)) if line.strip()]
        if not prompts:
            raise InputError(f"{path} holds no prompts. Write one to a line.")
    return prompts


def check_saved_paths(plan: Plan, destination: Path) -> None:
    """Raise unless the inputs and parameters that the options ask for can be saved."""
    options = plan.options
    if options.save_parameters is not None:
        with about("save_parameters"):
            _check_place(Path(options.save_parameters), destination)
            check_file_is_new(Path(options.save_parameters), options.force)
    if options.save_calibration is not None:
        with about("save_calibration"):
            _check_place(Path(options.save_calibration), destination)
            _check_can_record(plan, Path(options.save_calibration))


def helper_parts(plan: Plan) -> list[str]:
    """Return the parts that recording inputs needs, besides those being exported."""
    recipe = plan.contents.recipe if plan.options.save_calibration else None
    if recipe is None or plan.contents.are_text_encoders(list(plan.parts)):
        return []
    return [part for part in recipe.needs if part not in plan.parts]


def record_inputs(plan: Plan, folder: Path, scratch: Path, provider: str) -> Path:
    """Run the export's own graphs, so that the inputs have exactly their shapes and types."""
    log.info("Recording inputs to save")
    complete, recorded = scratch / "complete", scratch / "recorded"
    link_files(folder, complete, skip={MANIFEST_FILE})
    manifest = Manifest.read(folder)
    missing = [part for part in helper_parts(plan) if part not in manifest.parts]
    helpers = write_scratch_parts(scratch_plan(plan, missing), complete)
    whole = {name: dataclasses.replace(p, has_stages=False) for name, p in manifest.parts.items()}
    dataclasses.replace(manifest, parts=whole | helpers).write(complete)
    prompts = calibration_prompts(plan.options)
    requests = [{"prompt": prompt, "seed": seed} for seed, prompt in enumerate(prompts)]
    if plan.base:
        requests = with_controls(plan, requests, complete, scratch)
    model = plan.base.folder if plan.base else complete
    job = {"folder": model, "provider": provider, "parts": list(plan.parts)}
    run_without_torch("record", scratch, **job, requests=requests, to=recorded)
    shutil.rmtree(complete)
    return recorded


def deliver_inputs(recorded: Path, destination: Path) -> None:
    for part in recorded.iterdir():
        for stale in (destination / part.name).glob("[0-9]" * 5 + ".npz"):
            stale.unlink()
    link_files(recorded, destination)


def save_parameters(plan: Plan, path: Path) -> None:
    """Save one float32 array for each parameter, named PART/NAME, in torch's layout."""
    with written_whole(path) as file, zipfile.ZipFile(file, "w") as archive:
        for part in plan.parts.values():
            for name in part.network.shapes():
                with archive.open(f"{part.name}/{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, part.network.read(name), allow_pickle=False)


def _check_place(given: Path, destination: Path) -> None:
    path = given.resolve()
    check_writable(path.parent)
    if path == destination or path in destination.parents:
        raise InputError(f"{given} is the export's own folder. Choose another place.")


def _check_can_record(plan: Plan, folder: Path) -> None:
    calibration_prompts(plan.options)
    check_writable(folder)
    for part in plan.parts:
        if (folder / part).exists() and not plan.options.force:
            remedy = f"Use {option('force', True)} or another folder."
            raise InputError(f"{folder} already has {part} inputs. {remedy}")
    if plan.part_taking_base:
        return
    if add_on := plan.contents.add_on:
        raise InputError(
            f"{option('save_calibration')} records a model's steps, and can't with this "
            f"{ADD_ON_TITLES[add_on.stated.kind]}. Leave it out."
        )
    if plan.contents.recipe is None and not plan.contents.are_text_encoders(list(plan.parts)):
        raise InputError(
            f"{option('save_calibration')} needs real steps, and {plan.source.label} can't "
            f"generate by itself. Export the part from a whole model, with {option('vae')} or "
            f"{option('checkpoint')} for your weights."
        )
    if plan.static:
        for part in helper_parts(plan):
            plan.contents.networks[part].check_sequence_length(plan.static.sequence_length)
