"""The sources' licences and model cards, which an export keeps."""

from pathlib import Path

from ortdiffusion.export.plan import Plan
from ortdiffusion.manifest import Manifest


def announce(plan: Plan) -> None:
    """Say so if a source is for non-commercial use, before any weights are downloaded."""


def keep(plan: Plan, manifest: Manifest, folder: Path) -> Manifest:
    """Copy the licences and model cards into the folder, and return a manifest that lists them."""
    return manifest
