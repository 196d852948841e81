"""Files for other compilers and quantisers: real inputs, and the parameters."""

import dataclasses
import logging
import shutil
import zipfile
from pathlib import Path

import numpy as np

from ortdiffusion.errors import InputError
from ortdiffusion.export.measure.control_runs import with_controls
from ortdiffusion.export.options import ExportOptions
from ortdiffusion.export.plan import Plan, check_sequence_length
from ortdiffusion.export.publish import link_files
from ortdiffusion.export.publish.parts import write_part
from ortdiffusion.export.reference.examples import PROMPTS
from ortdiffusion.export.reference.ort_process import run_without_torch
from ortdiffusion.files import check_writable, written_whole
from ortdiffusion.manifest import ADD_ON_TITLES, MANIFEST_FILE, Manifest
from ortdiffusion.runtime import Request
from ortdiffusion.texts import read_lines

log = logging.getLogger(__name__)


def calibration_prompts(options: ExportOptions) -> list[str]:
    if (path := options.calibration_prompts) is None:
        return list(PROMPTS)
    prompts = [Request(line.strip()).prompt for line in read_lines(Path(path)) if line.strip()]
    if not prompts:
        raise InputError(f"{path} holds no prompts. Write one to a line.")
    return prompts


def check_saved_paths(plan: Plan, destination: Path) -> None:
    options = plan.options
    for given in (options.save_calibration, options.save_parameters):
        if given is not None:
            path = Path(given).resolve()
            check_writable(path.parent)
            if path == destination or path in destination.parents:
                raise InputError(f"{given} is the export's own folder. Choose another place.")
    parameters = Path(options.save_parameters) if options.save_parameters else None
    if parameters and (parameters.is_dir() or (parameters.exists() and not options.force)):
        raise InputError(f"{parameters} exists. Use another name, or for a file --force.")
    if options.save_calibration is None:
        return
    calibration_prompts(options)
    check_writable(Path(options.save_calibration))
    for part in plan.parts:
        if Path(options.save_calibration, part).exists() and not options.force:
            raise InputError(
                f"{options.save_calibration} already has {part} inputs. "
                "Use --force or another folder."
            )
    if plan.parts_taking_base:
        return
    if add_on := plan.contents.add_on:
        raise InputError(
            f"--save-calibration records a model's steps, and can't with this "
            f"{ADD_ON_TITLES[add_on.manifest_entry.kind]}. Leave it out."
        )
    if plan.contents.recipe is None and not plan.contents.are_text_encoders(plan.parts):
        raise InputError(
            f"--save-calibration needs real steps, and {plan.source.label} can't draw by itself. "
            "Export the part from a whole model, with --vae or --checkpoint for your weights."
        )
    for part in helper_parts(plan):
        check_sequence_length(plan, part)


def helper_parts(plan: Plan) -> list[str]:
    """Return the parts that recording inputs needs, besides those being exported."""
    recipe = plan.contents.recipe if plan.options.save_calibration else None
    if recipe is None or plan.contents.are_text_encoders(plan.parts):
        return []
    return [part for part in recipe.needs if part not in plan.parts]


def record_inputs(plan: Plan, folder: Path, scratch: Path, provider: str) -> Path:
    """Run the export's own graphs, so that the inputs have exactly their shapes and types."""
    log.info("Recording inputs for --save-calibration")
    complete, recorded = scratch / "complete", scratch / "recorded"
    link_files(folder, complete, skip={MANIFEST_FILE})
    manifest = Manifest.read(folder)
    missing = [part for part in helper_parts(plan) if part not in manifest.parts]
    helpers = {part: write_part(plan.for_measuring(), part, complete, {}) for part in missing}
    whole = {name: dataclasses.replace(p, has_stages=False) for name, p in manifest.parts.items()}
    dataclasses.replace(manifest, parts=whole | helpers).write(complete)
    prompts = calibration_prompts(plan.options)
    requests = [{"prompt": prompt, "seed": seed} for seed, prompt in enumerate(prompts)]
    job = {"folder": complete, "provider": provider, "requests": requests, "parts": plan.parts}
    if plan.base:
        job |= {"folder": plan.base.folder}
        job |= {"requests": with_controls(plan, requests, complete, scratch)}
    run_without_torch("record", scratch, **job, to=recorded)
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
        for part in plan.parts:
            network = plan.contents.networks[part]
            for name in network.shapes():
                with archive.open(f"{part}/{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, network.weights.read(name), allow_pickle=False)
