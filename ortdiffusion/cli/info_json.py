"""What `ortdiffusion info --json` prints. docs/format.md lists its keys."""

from dataclasses import asdict
from pathlib import Path, PurePosixPath
from typing import Any

from ortdiffusion.interop.records import Record
from ortdiffusion.manifest import Manifest
from ortdiffusion.onnxgraph import summarise
from ortdiffusion.request import plain_fields
from ortdiffusion.runtime.library import usable_references


def export_json(folder: Path, manifest: Manifest, checked: str | None) -> dict[str, Any]:
    """Return the manifest without its long lists, and with what each part's graphs hold."""
    fields = asdict(manifest)
    recipe, files, parts = (fields.pop(key) for key in ("recipe", "files", "parts"))
    validation = fields["validation"] or {}
    relative, largest = (validation.pop(key, {}) for key in ("graph_errors", "largest_errors"))
    for name, part in parts.items():
        part["relative_error"] = relative.get(name)
        part["largest_absolute_error"] = largest.get(name)
        part["graphs"] = {
            path.name: asdict(summarise(path)) for path in _graphs(folder, files, name)
        }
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


def _graphs(folder: Path, files: dict[str, Any], part: str) -> list[Path]:
    listed = (folder / name for name in files if PurePosixPath(name).parent.name == part)
    return [path for path in listed if path.suffix == ".onnx" and path.exists()]  # may be deleted


def image_json(record: Record) -> dict[str, Any]:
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
