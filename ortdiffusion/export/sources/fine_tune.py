"""A fine-tune of the denoiser: every tensor in it is applied, or it is refused."""

import logging
import re
from collections.abc import Collection
from pathlib import Path

from ortdiffusion.errors import ModelError
from ortdiffusion.export.sources.checkpoint import Checkpoint
from ortdiffusion.export.sources.kinds import check_is_denoiser
from ortdiffusion.export.sources.matching import Parameters, list_some, match_tensors
from ortdiffusion.export.sources.selection import shards_beside

log = logging.getLogger(__name__)

_STACKS = re.compile(r"(\w+_blocks?|layers|\w+_refiner)\.")
_OTHER_BASE = "Export from the model that it was fine-tuned from."


class FineTune:
    def __init__(
        self, path: Path, parameters: Parameters, needed: Collection[str], ignore_unexpected: bool
    ) -> None:
        checkpoint = Checkpoint.open(path.name, shards_beside(path))
        check_is_denoiser(checkpoint, needed)
        self.match = match = match_tensors(checkpoint, parameters, _OTHER_BASE)
        if not match.tensors:
            raise ModelError(
                f"No key in {path} matches the denoiser, whose keys are like {next(iter(needed))}. "
                f"It has {list_some(list(checkpoint.tensors)) or 'no tensors'}. {_OTHER_BASE}"
            )
        missing = match.missing(needed)
        # Training may save only the layers that it changed. A file under other names, or with
        # the layers at both ends, is a model of its own, and the base's layers don't belong in it.
        ends = [name for name in needed if not _STACKS.match(name)]
        if missing and (match.has_other_names or 2 * len(match.missing(ends)) < len(ends)):
            raise ModelError(
                f"{path} lacks {list_some(missing)}, and the base model's in their place would "
                f"make a mix of two models. {_OTHER_BASE}"
            )
        match.check_all_used(_OTHER_BASE, ignore_unexpected)
        self.is_whole = not missing
        share = "all" if self.is_whole else f"{len(needed) - len(missing)} of"
        summary = f"the fine-tune {path.name} replaces {share} its {len(needed)} tensors"
        self.alterations = [summary, *match.alterations]
        log.info("Denoiser: %s.", summary)
        if missing:
            log.warning(
                "%s has only some layers, so its missing keys keep the base weights: %s.",
                *(path.name, list_some(missing)),
            )
