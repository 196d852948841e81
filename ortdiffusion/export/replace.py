"""`ortdiffusion replace`: a graph from another tool is checked, and then takes a part's place."""

import logging
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from onnx import TensorProto, ValueInfoProto, helper
from PIL import Image

from ortdiffusion.arrays import largest_error, psnr, relative_error
from ortdiffusion.errors import (
    ExportError,
    GenerationError,
    InputError,
    ModelError,
    check_choice,
    first_line,
)
from ortdiffusion.export.models import unread_outputs
from ortdiffusion.export.networks.text_encoder import by_token
from ortdiffusion.export.options import ExportOptions, PathLike
from ortdiffusion.export.publish import Staging, link_files
from ortdiffusion.export.publish.parts import record_files
from ortdiffusion.export.reference.examples import PROMPTS, example_request
from ortdiffusion.export.reference.ort_process import (
    load_tensors,
    record,
    run_cases,
    run_without_torch,
)
from ortdiffusion.export.validate import ERROR_BOUNDS, EXPECTED_PSNR, image_check, is_flat
from ortdiffusion.hub import parse_hub_path
from ortdiffusion.manifest import (
    DATA_FILE,
    GRAPH_FILE,
    LAYERS_FILE,
    MANIFEST_FILE,
    PRECISIONS,
    VALIDATION_IMAGE,
    FileRecord,
    Manifest,
    Part,
    Validation,
)
from ortdiffusion.messages import option, warn
from ortdiffusion.onnxgraph import STANDARD_DOMAINS, Value
from ortdiffusion.onnxgraph.files import OnnxFile, append_tensor, is_external
from ortdiffusion.runtime.engine.providers import providers_for
from ortdiffusion.runtime.engine.selection import choose_provider
from ortdiffusion.runtime.library import DEMO_FOLDER, is_export, locate, models_folder

log = logging.getLogger(__name__)

_UNCHANGED = "The export is as it was."

# The runtime converts between the types of each group.
_ALIKE = ({"float32", "float16"}, {"int32", "int64"})
# From the least exact: the types of weights that give each precision away.
_WEIGHT_TYPES = {
    "int4": {TensorProto.INT4, TensorProto.UINT4},
    "int8": {TensorProto.INT8, TensorProto.UINT8, TensorProto.FLOAT8E4M3FN, TensorProto.FLOAT8E5M2},
    "bf16": {TensorProto.BFLOAT16},
    "fp16": {TensorProto.FLOAT16},
}

_OTHER_PROMPT = "a small cat beside a lighthouse, ink drawing"
_OTHER_SHAPE = {"width": 1.25, "height": 0.75}


@dataclass(frozen=True)
class Trial:
    """How far a new graph is from the present one."""

    error: float  # of the worst output in the worst generation, over all of its calls
    largest_error: float
    request: dict[str, Any] | None  # of the validation image, if the export can generate one
    psnr: float | None  # of that image, against the one from the present graph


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
    _check_interface(file, OnnxFile.open(present / part / GRAPH_FILE), part, unread)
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
    _copy_into(file, folder / part)
    described = _describe(old.parts[part], file, provider)
    manifest = record_files(replace(old, files=files), folder, {part: described})
    manifest.write(folder)

    log.info("Comparing it with the present %s on real inputs, on %s", part, provider)
    try:
        trial = _run_trial(present, folder, part, provider, staging.scratch)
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
    precision = _precision_of(file)
    is_portable = all(node.domain in STANDARD_DOMAINS for node in file.nodes())
    return replace(
        old,
        precision=precision,
        target="portable" if is_portable else "ort",
        opset=file.opset,
        weight_bytes=old.weight_bytes | {precision: _weight_bytes(file)},
        # Nothing tells which other providers have its operators.
        providers={} if is_portable else {precision: [provider]},
        cfg="if" if old.cfg == "if" else "host",
        nodes_kept_in_fp32=0,
        has_stages=False,
        written_for_cuda=False,
        int8_share=None,
        int8_error=None,
        activation_bits=_activation_bits(file),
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
            f"with {option('max_error')}.",
            field="max_error",
        )
    if trial.psnr is None:
        return
    if is_flat(folder / VALIDATION_IMAGE):
        raise ExportError(f"With {path}, the validation image is one flat colour. {_UNCHANGED}")
    log.info("Image: %.1f dB against the one from the present graph", trial.psnr)
    if trial.psnr < EXPECTED_PSNR[precision]:
        warn(f"That is further than usual, so look at {VALIDATION_IMAGE} to judge it.")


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
    return replace(manifest, validation=validation, files=manifest.files | files)


def _check_interface(new: OnnxFile, present: OnnxFile, part: str, unread: set[str]) -> None:
    """Raise unless `new` takes all that `present` takes, and gives what is read of it."""
    outputs, wanted = ({v.name: v for v in file.model.graph.output} for file in (new, present))
    wanted = {name: v for name, v in wanted.items() if name in outputs or name not in unread}
    # Some tools list weights as inputs too, which then need no value.
    optional = {tensor.name for tensor in new.model.graph.initializer}
    faults = [
        *_mismatches("input", new.inputs, present.inputs),
        *(f"it needs the input {name}" for name in new.inputs.keys() - present.inputs - optional),
        *_mismatches("output", outputs, wanted),
    ]
    if faults:
        raise InputError(
            f"{new.path} doesn't fit as the {part}: {'; '.join(faults)}. Keep the inputs and "
            f"outputs of {present.path}, which `ortdiffusion info --json` lists."
        )


def _mismatches(
    side: str, given: dict[str, ValueInfoProto], wanted: dict[str, ValueInfoProto]
) -> Iterator[str]:
    for name, value in wanted.items():
        if name not in given:
            yield f"it lacks the {side} {name}"
            continue
        actual, expected = Value.of(given[name]), Value.of(value)
        types, sizes = {actual.type, expected.type}, expected.shape or []
        # An open size may stand for a fixed one. An unknown shape shows when the graph runs.
        pairs = zip(actual.shape or [], sizes, strict=False)
        fits = actual.shape is None or (
            len(actual.shape) == len(sizes)
            and all(not size or isinstance(size, str) or size == other for size, other in pairs)
        )
        if not (fits and (len(types) == 1 or types in _ALIKE)):
            yield f"its {side} {name} is {_value_text(actual)}, not {_value_text(expected)}"


def _value_text(value: Value) -> str:
    return f"{value.type} [{', '.join(str(size or '?') for size in value.shape or [])}]"


def _precision_of(file: OnnxFile) -> str:
    """Return the least exact precision that the file's weights have."""
    packed = (node for node in file.nodes() if node.op_type == "MatMulNBits")
    if any(all(a.name != "bits" or a.i < 8 for a in node.attribute) for node in packed):
        return "int4"
    kinds = {tensor.data_type for tensor in file.tensors()}
    return next((name for name, types in _WEIGHT_TYPES.items() if kinds & types), "fp32")


def _activation_bits(file: OnnxFile) -> int | None:
    """Return the most bits that the file's QuantizeLinear nodes have, if it has any."""
    rounding = (node for node in file.nodes() if node.op_type == "QuantizeLinear")
    zeros = {name for node in rounding for name in node.input[2:]}
    kinds = {tensor.data_type for tensor in file.tensors() if tensor.name in zeros}
    return 16 if kinds & {TensorProto.INT16, TensorProto.UINT16} else 8 if kinds else None


def _weight_bytes(file: OnnxFile) -> int:
    sizes = (
        helper.tensor_dtype_to_np_dtype(t.data_type).itemsize * math.prod(t.dims)
        for t in file.tensors()
    )
    return int(sum(sizes))


def _copy_into(file: OnnxFile, folder: Path) -> None:
    """Write the file as a part's graph, with all of its external data in one file beside it."""
    if external := list(filter(is_external, file.tensors())):
        with (folder / DATA_FILE).open("wb") as data:
            for tensor in external:
                content = file.loaded(tensor).raw_data
                tensor.CopyFrom(
                    append_tensor(data, tensor.name, tensor.data_type, tensor.dims, content)
                )
    (folder / GRAPH_FILE).write_bytes(file.serialised())


def _run_trial(present: Path, new: Path, part: str, provider: str, scratch: Path) -> Trial:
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
            [load_tensors(scratch / f"outputs-{folder.name}" / file) for file in files]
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
