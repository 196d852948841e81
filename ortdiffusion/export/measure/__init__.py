"""Recording a part's real inputs, to measure it on them or to save them for other tools.

A ControlNet has none alone, so an existing export is chosen as its base and generates with it.
"""

import logging
import shutil
import zipfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np
from PIL import Image

from ortdiffusion.arrays import Tensors
from ortdiffusion.errors import InputError, ModelError, OrtDiffusionError, about
from ortdiffusion.export.options import ExportOptions, PathLike
from ortdiffusion.export.plan import BaseExport, Plan, scratch_plan
from ortdiffusion.export.publish import Staging, check_file_is_new, link_files
from ortdiffusion.export.publish.parts import new_manifest, write_scratch_parts
from ortdiffusion.export.reference import examples, ort_process
from ortdiffusion.export.reference.examples import PROMPTS, Fields, computed_pixels, example_request
from ortdiffusion.export.reference.ort_process import check_fit, generate, record, run_without_torch
from ortdiffusion.export.targets import ORT
from ortdiffusion.files import check_writable, read_lines, written_whole
from ortdiffusion.hub import parse_hub_path
from ortdiffusion.manifest import ADD_ON_TITLES, MANIFEST_FILE, Manifest, Part
from ortdiffusion.messages import Message, option, warn
from ortdiffusion.request import Request
from ortdiffusion.runtime.engine.providers import Provider, providers_for
from ortdiffusion.runtime.library import is_export, local_exports, locate, models_folder

log = logging.getLogger(__name__)

_PHOTOS = 2  # generated images, which the control images are made from
_HELD_OUT_IMAGES = 2.25  # enough for a large model to hold out one run with each kind of hint
_SPACINGS = ("trailing", "linspace")  # in turn: together, seven timesteps from 999 to 0
_RESIDUALS_PER_HINT = 5  # a call's outputs are about this many times as large as its hint
_VALIDATED_ROWS = 3  # one for each kind of hint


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
        inputs = examples.stacked(self.varied_rows(_VALIDATED_ROWS))
        del inputs["scale"]
        return inputs


def load_call(path: Path) -> Tensors:
    """Read a call. Its scale is 1 even in a negative prompt's row that the ControlNet skips."""
    call = ort_process.load_tensors(path)
    return call | {"scale": np.ones_like(call["scale"])}


def with_base(plan: Plan, scratch: Path, has_resources: Callable[[Plan], bool]) -> Plan:
    """Return the plan with the base that was given, or else the newest local one that fits."""
    options, part = plan.options, plan.part_taking_base
    if options.base is not None:
        with about("base"):
            base = _open(_given_folder(options.base, options.offline), plan.provider)
            if fault := _why_unfit(plan, base, scratch):
                raise InputError(f"{option('base', base.folder.name)} can't be used. {fault}")
        return replace(plan, base=base)
    if not part or not (part.method.measuring or options.save_calibration):
        return plan
    too_large = None
    for base in _local_bases(plan):
        if fault := _why_unfit(plan, base, scratch):
            log.info(Message(f"Passing over {base.folder.name} as a base. {fault}"))
        elif has_resources(chosen := replace(plan, base=base)):
            return chosen
        else:
            log.info("Generating with %s needs more memory or disk than is free.", base.folder.name)
            too_large = too_large or chosen
    if not _needs_base(plan):
        return plan
    if too_large:  # so that the check of resources says what is lacking
        return too_large
    precision = option("precision", plan.precision)
    cause = option("save_calibration") if options.save_calibration else precision
    raise InputError(
        f"{cause} needs real steps, and no export in {models_folder()} can generate with this "
        f"ControlNet. Export the {plan.contents.family_name} model that it was made for first, "
        f"or name such an export with {option('base')}.",
        field="base",
    )


def record_runs(plan: Plan, scratch: Path) -> ControlRuns | None:
    """Generate with the base, if there is one, and an fp32 copy of the ControlNet."""
    if not (plan.base and plan.part_taking_base):
        return None
    base, part, fp32 = plan.base, plan.part_taking_base.name, scratch_plan(plan, plan.parts)
    log.info("Generating with %s, to give the ControlNet real inputs", base.folder.name)
    folder, to = scratch / "controlnet", scratch / "control-inputs"
    new_manifest(fp32, write_scratch_parts(fp32, folder)).write(folder)
    try:
        requests = with_controls(plan, _requests(plan, base), folder, scratch)
        ends = run_without_torch(scratch, record, base.folder, base.provider, requests, [part], to)
    except OrtDiffusionError as error:
        if plan.options.base is not None or _needs_base(plan):
            raise
        warn(f"Can't generate with {base.folder.name}. {error.template}", "base")
        return None
    finally:
        shutil.rmtree(folder)
    files, watched = sorted((to / part).iterdir()), len(_hints(plan))
    runs = [files[start:end] for start, end in pairwise([0, *(counts[part] for counts in ends)])]
    return ControlRuns(part, watched=runs[:watched], held_out=runs[watched:])


def with_controls(plan: Plan, requests: list[Fields], folder: Path, scratch: Path) -> list[Fields]:
    """Give each request the ControlNet in `folder`, and the next kind of control image."""
    assert plan.base is not None
    recipe, static, hints = plan.base.recipe, plan.base.manifest.static, _hints(plan)
    photos = [scratch / f"photo-{number}.png" for number in range(_PHOTOS)]
    if not photos[-1].exists():
        quick = example_request(recipe, static, quick=True)
        plain = [quick | {"prompt": PROMPTS[n], "seed": n} for n in range(_PHOTOS)]
        run_without_torch(scratch, generate, plan.base.folder, plan.base.provider, plain, to=photos)
    usual, controlled = example_request(recipe, static, quick=False), []
    for number, request in enumerate(requests):
        (hint, mode), path = hints[number % len(hints)], scratch / f"hint-{number}.png"
        width, height = ((usual | request)[side] for side in ("width", "height"))
        with Image.open(photos[number % _PHOTOS]) as photo:
            hint(photo.resize((width, height))).save(path)
        control = {"controlnet": f"{folder}:1", "control_image": path, "control_mode": mode}
        controlled.append(request | control | {"width": width, "height": height})
    return controlled


def recorded_bytes(plan: Plan) -> tuple[int, int]:
    """Return about how much the recorded calls take on disk, and the held-out ones in memory."""
    if not (plan.base and plan.part_taking_base):
        return 0, 0
    per_pixel = 4 * plan.part_taking_base.network.interface()["hint"] / plan.contents.downscale**2
    sizes = [round(per_pixel * computed_pixels(request)) for request in _requests(plan, plan.base)]
    held_out = sum(sizes[len(_hints(plan)) :]) * (1 + _RESIDUALS_PER_HINT)
    return sum(sizes) + held_out, held_out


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


def record_inputs(plan: Plan, staging: Staging) -> Path:
    """Run the export's own graphs, so that the inputs have exactly their shapes and types."""
    log.info("Recording inputs to save")
    folder, scratch = staging.folder, staging.scratch
    complete, recorded = scratch / "complete", scratch / "recorded"
    link_files(folder, complete, skip={MANIFEST_FILE})
    manifest = Manifest.read(folder)
    missing = [part for part in helper_parts(plan) if part not in manifest.parts]
    helpers = write_scratch_parts(scratch_plan(plan, missing), complete)
    whole = {name: replace(p, has_stages=False) for name, p in manifest.parts.items()}
    replace(manifest, parts=whole | helpers).write(complete)
    prompts = calibration_prompts(plan.options)
    requests = [{"prompt": prompt, "seed": seed} for seed, prompt in enumerate(prompts)]
    if plan.base:
        requests = with_controls(plan, requests, complete, scratch)
    model = plan.base.folder if plan.base else complete
    run_without_torch(scratch, record, model, plan.provider.name, requests, [*plan.parts], recorded)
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
                    np.save(member, part.network.weights.read(name), allow_pickle=False)


def _needs_base(plan: Plan) -> bool:
    """Return True if made-up inputs can't stand in for a ControlNet's real ones."""
    return bool(plan.parts_needing("calibration") or plan.options.save_calibration)


def _given_folder(name: PathLike, offline: bool) -> Path:
    is_local = any(is_export(top / name) for top in (models_folder(), Path()))
    if offline and not is_local and parse_hub_path(name):
        raise InputError(
            f"With {option('offline', True)}, {option('base')} can't be the hub's {name}. "
            "Name an export's folder."
        )
    folder = locate(name)
    if not is_export(folder):
        raise InputError(
            f"{option('base', folder.name)} is from optimum-onnx, and takes no ControlNet. "
            "Name an export from `ortdiffusion export`."
        )
    return folder


def _open(folder: Path, provider: Provider) -> BaseExport:
    manifest = Manifest.read(folder)
    # The CPU where it can, since a card may not hold a model and an fp32 ControlNet.
    name = "cpu" if "cpu" in providers_for(manifest.parts.values()) else provider.name
    return BaseExport(folder.absolute(), manifest, name)


def _local_bases(plan: Plan) -> list[BaseExport]:
    """Return the local models of the ControlNet's family, from the newest."""
    found = []
    for folder in filter(is_export, local_exports()):
        with suppress(ModelError):
            base = _open(folder, plan.provider)
            if base.manifest.family == plan.contents.family_name and not base.manifest.add_on:
                found.append(base)
    return sorted(found, key=lambda base: base.manifest.created, reverse=True)


def _why_unfit(plan: Plan, base: BaseExport, scratch: Path) -> str | None:
    manifest, family = base.manifest, plan.contents.family_name
    if manifest.kind != "text-to-image":
        return f"Its kind is {manifest.kind}. Name a whole text-to-image model."
    if manifest.family != family:
        return f"It is of the {manifest.family} family. Name a model of the {family} family."
    # `save_calibration` runs the finished graphs, and so on their own provider.
    for name in (base.provider, *([plan.provider.name] if plan.options.save_calibration else ())):
        if name not in (providers := providers_for(manifest.parts.values())):
            remedy = f"Name another, or use {option('provider')}."
            return f"It runs on {', '.join(providers)}, not on {name}. {remedy}"
    # The runtime judges the fit, from a manifest that has no files yet.
    folder = scratch / "outline" / Path(plan.source.label).name
    folder.mkdir(parents=True, exist_ok=True)
    outline = partial(Part, plan.source.label, "fp32", ORT.name, opset=0, weight_bytes={})
    networks = plan.contents.networks.items()
    parts = {name: outline(interface=n.interface(), role=n.role) for name, n in networks}
    new_manifest(plan, parts).write(folder)
    try:
        run_without_torch(scratch, check_fit, base.folder, base.provider, add_on=folder)
    except InputError as error:
        return error.template
    return None


def _hints(plan: Plan) -> Sequence[tuple[Callable[[Image.Image], Image.Image], str | None]]:
    assert plan.contents.add_on is not None
    return plan.contents.add_on.hints


def _requests(plan: Plan, base: BaseExport) -> list[Fields]:
    """Return a request for each kind of hint, and for int8 then those that are held out."""
    is_int8, watched = bool(plan.parts_needing("calibration")), len(_hints(plan))
    usual = example_request(base.recipe, base.manifest.static, quick=not is_int8)
    usual |= {"steps": examples.STEPS, "sampler": "euler", "schedule": _SPACINGS[0]}
    requests = examples.calibration_requests(plan, usual, watched, _HELD_OUT_IMAGES * is_int8)
    for request in requests[1:watched:2]:
        request["schedule"] = _SPACINGS[1]
    return requests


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
            f"{ADD_ON_TITLES[add_on.manifest_entry.kind]}. Leave it out."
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
