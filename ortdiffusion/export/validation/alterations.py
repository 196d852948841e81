"""What validation's reference shares with the export, and so can't check."""

import logging
from pathlib import Path

from ortdiffusion.export.plan import Plan
from ortdiffusion.manifest import DENOISERS, Manifest

log = logging.getLogger(__name__)


def report_alterations(plan: Plan, existing: Manifest | None) -> dict[str, list[str]]:
    """Log and return how the reference differs from the source. Graphs that stay keep theirs."""
    earlier = existing.validation.alterations if existing and existing.validation else {}
    found = {part: _of_part(plan, part) for part in plan.parts}
    if (scheduler := plan.contents.scheduler) and found.keys() & DENOISERS:
        found["scheduler"] = list(plan.source.alterations.get("scheduler", []))
        if scheduler.replaced:
            found["scheduler"].append(f"{scheduler.replaced} is replaced by {scheduler.sampler}")
    for subject, changes in found.items():
        if changes:
            log.info(
                "Validation's reference shares these changes to the %s: %s.",
                subject,
                "; ".join(changes),
            )
    return {subject: changes for subject, changes in (earlier | found).items() if changes}


def _of_part(plan: Plan, part: str) -> list[str]:
    network = plan.contents.networks[part]
    changes = network.alterations()
    if network.lora:
        changes += [
            f"{Path(path).name} is baked in at {scale:g}" for path, scale in plan.options.loras
        ]
    if part in DENOISERS and not plan.options.prompt_length:
        changes.append("captions are padded with zeros, by --no-prompt-length")
    return changes
