"""The commands that describe or copy: `ortdiffusion info`, `models`, `doctor` and `pack`."""

import json
import os
import sys
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option

from ortdiffusion.cli.display import messages, print_rows, report
from ortdiffusion.errors import InputError, ModelError, size_text
from ortdiffusion.files import files_text
from ortdiffusion.messages import option

if TYPE_CHECKING:
    from ortdiffusion.interop.records import Record
    from ortdiffusion.manifest import Manifest, Part

_LABEL_WIDTH = 21


def info(
    model: Annotated[str, Argument(help="A name, folder, hub id or 'demo'; or an image.")],
    verify: Annotated[bool, Option("--verify", help="Check every file's SHA-256.")] = False,
    as_json: Annotated[
        bool, Option("--json", help="Print JSON, with each graph's inputs, outputs and operators.")
    ] = False,
) -> None:
    """Describe an export, or how an image was made."""
    from ortdiffusion.interop.metadata import read_record
    from ortdiffusion.runtime.library import checked_manifest, fingerprint_of, is_export, locate
    from ortdiffusion.runtime.results import FORMATS

    if Path(model).suffix.lower() in FORMATS and not os.path.isdir(model):  # noqa: PTH112
        record = read_record(Path(model))
        if as_json:
            _print_json(_image_json(record))
        else:
            print_rows(_describe_image(record))
        return
    folder = locate(model)
    if verify and not is_export(folder):
        raise InputError(
            f"{folder} has no manifest, and so no hashes. Leave out {option('verify')}.",
            field="verify",
        )
    manifest = checked_manifest(folder, hashes=verify)
    checked = ("hashes" if verify else "sizes") if is_export(folder) else None
    if as_json:
        _print_json(_export_json(folder, manifest, checked))
    else:
        files = f"all {checked} match" if checked else "not checked: it has no manifest"
        rows = [("Folder", str(folder)), *_describe(manifest), ("Files", files)]
        if checked and manifest.kind != "part":
            rows.append(("Fingerprint", fingerprint_of(folder, manifest)))
        print_rows(rows)


def models() -> None:
    """List the exports here, and the presets."""
    from ortdiffusion.export.sources.presets import PRESETS
    from ortdiffusion.runtime.library import checked_manifest, named_exports

    rows = [("NAME", "FAMILY", "KIND", "PRECISION", "SIZE", "SOURCE")]
    for folder in named_exports().values():
        try:
            manifest = checked_manifest(folder)
        except ModelError as error:
            report("Warning", error.template)
            rows.append((folder.name, "-", "damaged", "-", "-", "-"))
            continue
        family, size = manifest.family or "-", _size(manifest)
        rows.append((folder.name, family, manifest.kind, manifest.precision, size, manifest.source))
    print_rows(rows)
    print(f"\nPresets for `ortdiffusion export`: {', '.join(PRESETS)}")


def doctor(
    provider: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="Check only this provider, and the CPU. Repeatable."),
    ] = None,
    timeout: Annotated[
        int, Option(min=1, max=86400, metavar="SECONDS", help="How long a check may take.")
    ] = 600,
) -> None:
    """Generate the demo's images on each installed provider, and compare them with the CPU's."""
    from ortdiffusion.doctor import diagnose

    if not diagnose(provider or (), timeout, _show_row):
        raise Exit(1)


def pack(
    model: Annotated[str, Argument(help="A name, folder, hub id or 'demo'.")],
    output: Annotated[Path, Option("--output", "-o", metavar="DIR", help="A new folder.")],
    provider: Annotated[
        str, Option(help="What will run it. It needn't be installed. auto: what runs it here.")
    ] = "auto",
    text_only: Annotated[
        bool,
        Option(
            "--text-only", help="Leave out the encoders that only --image and --reference need."
        ),
    ] = False,
) -> None:
    """Copy what one provider needs of an export, with a model card, to ship or upload."""
    from ortdiffusion import pack_model
    from ortdiffusion.manifest import Manifest

    folder = pack_model(model, output, provider=provider, text_only=text_only)
    manifest = Manifest.read(folder)
    packed = f"Packed {_size(manifest)} for {manifest.packed_for}."
    messages().print(f"{packed} `hf upload` can publish it.")
    print(folder)


def _print_json(content: object) -> None:
    print(json.dumps(content, indent=2, allow_nan=False))  # in ASCII, so with no control characters


def _describe_image(record: "Record") -> Iterator[tuple[str, str]]:
    settings = vars(record.request) | {"model": record.model, "refiner": record.refiner}
    settings |= {n: ", ".join(map(str, v)) for n, v in settings.items() if isinstance(v, tuple)}
    settings |= {name: files_text(files) for name, files in record.files.items()}
    del settings["count"]
    if not record.is_exact:
        yield "made with", record.program
    settings["embedded guidance"] = record.embedded_guidance
    yield from ((name, str(value)) for name, value in settings.items() if value is not None)
    yield from (("fingerprint", f"{value} ({name})") for name, value in record.fingerprints.items())
    yield from ((name, f"{value} (can't be honoured)") for name, value in record.unhonoured.items())


def _describe(manifest: "Manifest") -> Iterator[tuple[str, str]]:
    yield "Source", manifest.source + (f" at {manifest.revision}" if manifest.revision else "")
    yield from (("Licence", text) for text in _licences(manifest))
    yield "Kind", ", ".join(filter(None, (manifest.family, manifest.kind)))
    if manifest.packed_for:
        yield "Packed for", manifest.packed_for
    if manifest.description:
        yield "About", manifest.description
    if manifest.subjects:
        yield "Subjects", ", ".join(manifest.subjects)
    yield "Size", _size(manifest)
    if manifest.recipe:
        defaults = manifest.recipe.defaults
        sampler = " ".join(filter(None, (defaults.sampler, defaults.schedule)))
        size = f"{defaults.width} x {defaults.height}"
        steps = f"{defaults.steps} steps, guidance {defaults.guidance:g}"
        yield "Defaults", f"{size}, {steps}, {sampler}"
        yield "Editing", _editing(manifest)
        if manifest.recipe.latents.has_alpha:
            yield "Output", "RGBA, which can be transparent"
    if add_on := manifest.add_on:
        suits = manifest.family and f"a model of the {manifest.family} family"
        yield "Use", f"as --{add_on.kind}, with {suits or 'any model that it fits'}"
        if add_on.kind != "upscaler":
            yield "Defaults", f"scale {add_on.scale:g}"
        if add_on.modes:
            yield "Modes", ", ".join(add_on.modes)
    if static := manifest.static:
        size = f"{static.width} x {static.height}"
        yield "Static", f"{size}, batch {static.batch}, {static.sequence_length} tokens"
    validation = manifest.validation
    for name, part in manifest.parts.items():
        details = list(_describe_part(part))
        if part.source != manifest.source:
            details.append(f"from {part.source}")
        if validation and name in validation.graph_errors:
            details.append(f"relative error {validation.graph_errors[name]:.1e}")
        if validation and name in validation.largest_errors:
            details.append(f"largest absolute error {validation.largest_errors[name]:.1e}")
        yield name, ", ".join(details)
    yield "Validation", f"{validation.mode}, on {validation.provider}" if validation else "none"
    if validation and (image := validation.image):
        likeness = "" if image.psnr is None else f", {image.psnr:g} dB against diffusers"
        yield "Image", f"{image.width} x {image.height}, {image.steps} steps{likeness}"
    for subject, changes in validation.alterations.items() if validation else ():
        yield "Reference", f"{subject}: {'; '.join(changes)}"


def _editing(manifest: "Manifest") -> str:
    from ortdiffusion.runtime.library import usable_references

    if most := usable_references(manifest):
        return "takes one reference image" if most == 1 else f"takes up to {most} reference images"
    if manifest.recipe and manifest.recipe.conditioning.references:
        cause = "is static" if manifest.static else "has no VAE encoder"
        return f"takes no reference images, since it {cause}"
    return "takes no reference images"


def _licences(manifest: "Manifest") -> Iterator[str]:
    if not manifest.licences:
        yield "none recorded"
    for source, licence in manifest.licences.items():
        terms = " (non-commercial)" if licence.is_non_commercial else ""
        yield f"{licence.name}{terms} for {source}" + (f": {licence.link}" if licence.link else "")


def _describe_part(part: "Part") -> Iterator[str]:
    if part.role == "filter":
        yield "safety filter"
    share = "" if part.int8_share is None else f" for {part.int8_share:.0%} of the work"
    yield part.precision + share
    if part.activation_bits:
        yield f"QDQ with {part.activation_bits}-bit activations"
    yield from (part.target, f"opset {part.opset}")
    if part.int8_error is not None:
        yield f"a usual call is off by {part.int8_error:.1%}"
    if part.role == "step":
        yield f"guidance: {part.cfg}"
    if part.replaced_by:
        yield f"replaced by {part.replaced_by}"


def _show_row(label: str, text: str) -> None:
    print_rows([(label.ljust(_LABEL_WIDTH), text)])
    sys.stdout.flush()  # the next may take minutes


def _size(manifest: "Manifest") -> str:
    return size_text(sum(record.size for record in manifest.files.values()))


def _export_json(folder: Path, manifest: "Manifest", checked: str | None) -> dict[str, Any]:
    """Return the keys of docs/format.md: the manifest without its long lists, and its graphs."""
    from ortdiffusion.onnxgraph import summarise
    from ortdiffusion.runtime.library import usable_references

    fields = asdict(manifest)
    recipe, files, parts = (fields.pop(key) for key in ("recipe", "files", "parts"))
    validation = fields["validation"] or {}
    relative, largest = (validation.pop(key, {}) for key in ("graph_errors", "largest_errors"))
    listed = (folder / name for name in files)
    graphs = [path for path in listed if path.suffix == ".onnx" and path.exists()]  # may be deleted
    for name, part in parts.items():
        own = (path for path in graphs if path.relative_to(folder).parent.name == name)
        part["relative_error"] = relative.get(name)
        part["largest_absolute_error"] = largest.get(name)
        part["graphs"] = {path.name: asdict(summarise(path)) for path in own}
    return {
        "kind": manifest.kind,
        "folder": str(folder),
        "size": sum(record.size for record in manifest.files.values()),
        "files_checked": checked,
        **fields,
        "defaults": recipe and recipe["defaults"],
        "most_references": usable_references(manifest),
        "has_alpha": bool(manifest.recipe and manifest.recipe.latents.has_alpha),
        "parts": parts,
    }


def _image_json(record: "Record") -> dict[str, Any]:
    from ortdiffusion.request import plain_fields

    return {
        "kind": "image",
        "program": record.program,
        "model": record.model,
        "refiner": record.refiner,
        "fingerprints": record.fingerprints,
        "request": plain_fields(record.request) | record.files,
        "is_exact": record.is_exact,
        "embedded_guidance": record.embedded_guidance,
        "unhonoured": record.unhonoured,
    }
