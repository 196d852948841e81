"""The start of an export: the checks that come before any large download.

This imports torch only once it is needed, so that most mistakes are reported at once.
"""

import dataclasses
import os
from pathlib import Path

from ortdiffusion.errors import ExportError, InputError, about, check_choice, first_line
from ortdiffusion.export.options import WIDE_QDQ_OPSET, ExportOptions, PathLike
from ortdiffusion.export.publish import OTHER_FOLDER, SavedGraph, Staging
from ortdiffusion.export.sources.presets import PRESETS
from ortdiffusion.export.sources.source import Source, find_file, open_source
from ortdiffusion.export.targets import TARGETS
from ortdiffusion.files import adapter_file, writing_to
from ortdiffusion.hub import parse_hub_path
from ortdiffusion.manifest import PRECISIONS, Manifest, is_qdq
from ortdiffusion.messages import option
from ortdiffusion.runtime.engine.providers import PROVIDERS
from ortdiffusion.runtime.engine.selection import choose_provider
from ortdiffusion.runtime.library import BUNDLED, is_export, models_folder


def run_export(name: PathLike, output: PathLike | None, options: ExportOptions) -> Path:
    """Check the options, export the source, and return the folder or file that was written."""
    _check_precision(options)
    _check_conflicts(options)
    _check_files(options)
    if options.save_onnx is None or options.only is None:
        return _export(name, default_destination(name) if output is None else Path(output), options)
    if output is not None:
        raise InputError(
            f"{option('save_onnx')} writes a file and no folder. Leave out {option('output')}.",
            field="output",
        )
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
        runners = [n for n, row in PROVIDERS.items() if row.can_run(options.precision, target.name)]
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


def _check_precision(options: ExportOptions) -> None:
    for name, choices in (("precision", ("auto", *PRECISIONS)), ("target", tuple(TARGETS))):
        with about(name):
            check_choice(option(name), getattr(options, name), choices)
    precision, target = options.precision, TARGETS[options.target]
    if precision not in ("auto", *target.precisions):
        raise InputError(
            f"{option('precision', precision)} needs ONNX Runtime's own operators, so it conflicts "
            f"with {option('target', target.name)}. Use {' or '.join(target.precisions)}.",
            field="precision",
        )
    if not options.token_scaling and not (precision == "fp16" and target.is_standard):
        raise InputError(
            f"{option('token_scaling', False)} is a form of fp16 for other compilers. "
            f"Add {option('precision', 'fp16')} {option('target', 'portable')}.",
            field="token_scaling",
        )
    if options.activations is None:
        return
    with about("activations"):
        if options.activations not in (8, 16):
            raise InputError(f"{option('activations')} is 8 or 16, not {options.activations!r}.")
        if not is_qdq(precision, target.name):
            remedy = f"Add {option('precision', 'int8')} {option('target', 'portable')}."
            raise InputError(f"{option('activations')} is for QDQ graphs. {remedy}")
        if not options.activation_bits:
            raise InputError(
                f"16-bit activations need opset {WIDE_QDQ_OPSET}, so they conflict with "
                f"{option('opset', options.opset)}. Leave that out, or use "
                f"{option('activations', 8)}."
            )


def _check_conflicts(options: ExportOptions) -> None:
    def refuse(name: str, other: str, remedy: str) -> None:
        given = option(name, getattr(options, name))
        raise InputError(f"{given} conflicts with {other}. {remedy}", field=name)

    if options.cfg == "split":
        use_if = f"Use {option('cfg', 'if')}."
        if not options.external_data:
            refuse("cfg", option("external_data", False), f"Its graphs share their data. {use_if}")
        if options.save_onnx is not None:
            refuse("cfg", option("save_onnx"), f"It makes two graphs, not one. {use_if}")
    if options.precision == "bf16" and options.io_dtype == "native":
        refuse("io_dtype", "bf16, which numpy can't pass", "Leave it out.")
    for side in ("width", "height"):
        if getattr(options, side) and getattr(options, f"latent_{side}"):
            refuse(side, option(f"latent_{side}"), "Give one of them.")


def _check_files(options: ExportOptions) -> None:
    place = parse_hub_path(options.checkpoint)
    files = [("calibration_prompts", options.calibration_prompts)]
    files += [] if place and place.is_file else [("checkpoint", options.checkpoint)]
    with about("lora"):
        files += [("lora", adapter_file(file)) for file, _ in options.loras]
    for name, path in files:
        if path and not Path(path).is_file():
            raise InputError(
                f"{option(name)}: there is no file {path}. Check the path.", field=name
            )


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
