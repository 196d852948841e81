"""The start of an export: the checks that come before any large download.

This imports torch only once it is needed, so that most mistakes are reported at once.
"""

import dataclasses
import os
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

from ortdiffusion.errors import ExportError, InputError, about, check_choice, first_line
from ortdiffusion.export.options import WIDE_QDQ_OPSET, ExportOptions, PathLike
from ortdiffusion.export.publish import OTHER_FOLDER, SavedGraph, Staging
from ortdiffusion.export.sources.presets import PRESETS
from ortdiffusion.export.sources.source import Source, find_file, open_source
from ortdiffusion.export.targets import TARGETS
from ortdiffusion.files import adapter_file, writing_to
from ortdiffusion.hub import parse_hub_path
from ortdiffusion.manifest import PRECISIONS, Manifest, computed_precision, is_qdq
from ortdiffusion.messages import option
from ortdiffusion.runtime.engine.providers import PROVIDERS
from ortdiffusion.runtime.engine.selection import choose_provider
from ortdiffusion.runtime.library import BUNDLED, is_export, models_folder

_PORTABLE = option("target", "portable")


def check_options(options: ExportOptions, output: PathLike | None) -> None:
    """Raise if options conflict. This needs none of the export's libraries."""
    for field, choices in (("precision", ("auto", *PRECISIONS)), ("target", tuple(TARGETS))):
        with about(field):
            check_choice(option(field), getattr(options, field), choices)
    for field, fault in chain(_precision_faults(options), _other_faults(options, output)):
        raise InputError(fault, field=field)  # the first


def run_export(name: PathLike, output: PathLike | None, options: ExportOptions) -> Path:
    """Export the source, and return the folder or file that was written."""
    if options.save_onnx is None or options.only is None:
        return _export(name, default_destination(name) if output is None else Path(output), options)
    with writing_to(Path(options.save_onnx)):
        with about("save_onnx"):
            graph = SavedGraph(Path(options.save_onnx), options.force)
        _export(name, graph.export, options)
        return graph.deliver(options.only)


def open_model(name: PathLike, options: ExportOptions, prefer_half: bool = False) -> Source:
    """Open any kind of source. Of a folder or repository, only the configs are read yet."""
    if path := find_file(name, options.revision, options.offline):
        from ortdiffusion.export.contents import open_file

        source = open_file(path, options)
        if place := parse_hub_path(name):
            source.label = f"{place.repository}/{place.path}"
            source.revision = path.parents[place.path.count("/")].name  # the cache's snapshot
    elif options.config:
        raise InputError(
            f"{option('config')} is for a single file, and {name} isn't one. Leave it out.",
            field="config",
        )
    else:
        source = open_source(name, options.revision, options.offline)
    for opened in filter(None, (source, source.base)):
        opened.ignores_unexpected, opened.prefer_half = options.ignore_unexpected, prefer_half
    return source


def default_destination(name: PathLike) -> Path:
    if name in PRESETS:
        stem = str(name)
    elif place := parse_hub_path(name):
        last = Path(place.repository, place.path)
        stem = last.stem if place.is_file else last.name
    else:
        is_file = os.path.isfile(os.path.expanduser(name))  # noqa: PTH111, PTH113
        stem = Path(name).stem if is_file else Path(name).resolve().name
    # `-m demo` always means the bundled model, and `models` passes over hidden folders.
    return models_folder() / (f"{stem}-export" if stem in BUNDLED else stem.lstrip("."))


def _export(name: PathLike, destination: Path, options: ExportOptions) -> Path:
    may_replace, target = options.force or options.only is not None, TARGETS[options.target]
    try:
        staging = Staging(destination)
        staging.check(may_replace)
        # Who runs bf16 depends on the model, which isn't read yet.
        needed = computed_precision(options.precision, is_packed=not target.is_standard)
        runners = [name for name, row in PROVIDERS.items() if row.can_run(needed, target.name)]
        provider = options.provider_among(runners, choose_provider(options.provider))
        if options.only is not None:
            from ortdiffusion.export.models import check_only

            check_only(options)
            _check_part_is_new(staging.destination, options)
        prefer_half = target.plain_precision(options.precision, provider) == "fp16"
        source = open_model(name, options, prefer_half)
        if options.checkpoint:
            fine_tune = find_file(options.checkpoint, None, options.offline)
            options = dataclasses.replace(options, checkpoint=fine_tune)
        if staging.destination in (source.single_file or source.folder).resolve().parents:
            raise InputError(f"{name} lies inside {destination}. {OTHER_FOLDER}", field="output")
        with staging.claimed(may_replace, options.keep_failed):
            _check_part_is_new(staging.destination, options)  # another export may have added it
            from ortdiffusion.export.build import build_export

            build_export(source, options, provider, staging)
    except OSError as error:
        raise ExportError(
            f"Can't write the export to {destination}: {first_line(error)}. "
            "Check the free disk space and the folder's permissions."
        ) from error
    return destination


def _precision_faults(options: ExportOptions) -> Iterator[tuple[str, str]]:
    """Yield each option that doesn't suit the precision and the target, with its message."""
    precision, target, bits = options.precision, TARGETS[options.target], options.activations
    if precision not in ("auto", *target.precisions):
        cause = f"{option('precision', precision)} conflicts with {option('target', target.name)}"
        remedy = f"Use {' or '.join(target.precisions)}."
        yield "precision", f"{cause}, which lacks ONNX Runtime's own operators. {remedy}"
    if not options.token_scaling and not (precision == "fp16" and target.is_standard):
        cause = f"{option('token_scaling', False)} is a form of fp16 for other compilers."
        yield "token_scaling", f"{cause} Add {option('precision', 'fp16')} {_PORTABLE}."
    if precision == "bf16" and options.io_dtype == "native":
        given = option("io_dtype", "native")
        yield "io_dtype", f"{given} conflicts with bf16, which numpy can't pass. Leave it out."
    if bits not in (None, 8, 16):
        yield "activations", f"{option('activations')} must be 8 or 16, not {bits!r}."
    if bits and not is_qdq(precision, target.name):
        remedy = f"Add {option('precision', 'int8')} {_PORTABLE}."
        yield "activations", f"{option('activations')} is for QDQ graphs. {remedy}"
    if not options.activation_bits:
        cause = f"16-bit activations need opset {WIDE_QDQ_OPSET}, so they conflict with"
        remedy = f"Leave that out, or use {option('activations', 8)}."
        yield "activations", f"{cause} {option('opset', options.opset)}. {remedy}"


def _other_faults(options: ExportOptions, output: PathLike | None) -> Iterator[tuple[str, str]]:
    """Yield each option that conflicts with another or names no file, with its message."""
    split, use_if = option("cfg", "split"), f"Use {option('cfg', 'if')}."
    if options.cfg == "split" and not options.external_data:
        inline = option("external_data", False)
        yield "cfg", f"{split} shares one weights file, so it conflicts with {inline}. {use_if}"
    if options.cfg == "split" and options.save_onnx is not None:
        yield "cfg", f"{split} makes two graphs, and {option('save_onnx')} writes one. {use_if}"
    if options.save_onnx is not None and output is not None:
        yield "output", f"{option('save_onnx')} writes no folder. Leave out {option('output')}."
    for side in ("width", "height"):
        if getattr(options, side) and getattr(options, f"latent_{side}"):
            yield side, f"{option(side)} and {option(f'latent_{side}')} conflict. Give one of them."
    place = parse_hub_path(options.checkpoint)
    files = [("calibration_prompts", options.calibration_prompts)]
    files += [] if place and place.is_file else [("checkpoint", options.checkpoint)]
    for name, path in (*files, *(("lora", adapter_file(file)) for file, _ in options.loras)):
        if path and not Path(path).is_file():
            yield name, f"{option(name)}: there is no file {path}. Check the path."


def _check_part_is_new(destination: Path, options: ExportOptions) -> None:
    """Refuse an `only` that would replace one of an export's networks without `force`."""
    if options.force or options.only is None or not is_export(destination):
        return
    if options.only in Manifest.read(destination).parts:
        raise InputError(
            f"{destination} already has its {options.only}. Replace it with "
            f"{option('force', True)}, which keeps the other networks, or choose another folder "
            f"with {option('output')}.",
            field="only",
        )
