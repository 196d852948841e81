"""`--only` into an existing export: one graph changes, and the others stay."""

import dataclasses
from pathlib import Path

from ortdiffusion.errors import InputError
from ortdiffusion.export.plan import Plan
from ortdiffusion.export.publish import link_files
from ortdiffusion.export.publish.parts import folders_of
from ortdiffusion.manifest import LICENCES_FOLDER, MANIFEST_FILE, VALIDATION_IMAGE, Manifest
from ortdiffusion.runtime.engine.providers import providers_for
from ortdiffusion.runtime.library import is_export


def export_to_update(plan: Plan, destination: Path) -> Manifest | None:
    """Return the export that the part goes into, if there is one. Raise unless the part fits."""
    if (part := plan.options.only) is None or not is_export(destination):
        return None
    existing, new = Manifest.read(destination), plan.manifest({})
    network = plan.contents.networks[part]
    interface, is_optional = network.interface(), network.role in ("vae", "filter", "vision")
    if network.role == "filter" and existing.recipe:  # it sees only images, so it suits any model
        new = existing
    if existing.add_on:
        fault = f"that is an add-on, the {existing.title} {destination.name}"
    elif existing.family and new.family and existing.family != new.family:
        fault = f"that is of the {existing.family} family, and this of {new.family}"
    elif existing.recipe and part not in existing.recipe.needs and not is_optional:
        fault = f"that model has no {part}"
    elif part in existing.parts and existing.parts[part].interface != interface:
        fault = f"its widths are {interface}, and the export's {existing.parts[part].interface}"
    elif existing.static != new.static and set(existing.parts) != {part}:
        sizes = existing.static and dataclasses.asdict(existing.static)
        fault = f"the export is static, with {sizes}" if sizes else "the export isn't static"
    elif not providers_with(plan, existing):
        fault = f"it runs on {', '.join(plan.providers)}, and the other graphs don't"
    else:
        return existing
    raise InputError(
        f"This {part} doesn't fit the export that is there: {fault}. Choose another folder with -o."
    )


def providers_with(plan: Plan, existing: Manifest) -> list[str]:
    """Return the providers that run both the new graph and those that stay."""
    parts = existing.parts.items()
    others = providers_for([part for name, part in parts if name not in plan.parts])
    return [name for name in plan.providers if name in others]


def keep_others(plan: Plan, existing: Manifest, old: Path, new: Path) -> Manifest:
    """Bring the other graphs into `new`, and return a manifest of them."""
    fresh = plan.manifest({})
    others = {name: part for name, part in existing.parts.items() if name not in plan.parts}
    if not others:
        return fresh
    kept = tuple(f"{top}/" for name, part in others.items() for top in folders_of(name, part))
    kept += (f"{LICENCES_FOLDER}/",)  # `licences.keep` drops those that no longer apply
    files = {name: record for name, record in existing.files.items() if name.startswith(kept)}
    link_files(old, new, skip={*existing.files.keys() - files, MANIFEST_FILE, VALIDATION_IMAGE})
    # The schedule, scale and defaults belong with the denoiser.
    is_denoiser = any(plan.contents.networks[part].role == "step" for part in plan.parts)
    has_new_recipe = fresh.recipe and (is_denoiser or existing.recipe is None)
    return dataclasses.replace(
        fresh if has_new_recipe else existing,
        parts=others,
        files=files,
        validation=None,
        licences=existing.licences,
        packed_for=existing.packed_for,
    )
