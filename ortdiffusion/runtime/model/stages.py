"""Running a denoiser stage by stage, so that work is shared between steps.

`prompt` runs once. `time`, `first` and `last` run at every step, and `deep`, which is most of
the work, may be left out under `--fast`.
"""

import logging
from dataclasses import dataclass
from functools import partial
from typing import Any

from ortdiffusion.manifest import STAGE_FILE
from ortdiffusion.runtime.arrays import Tensors, Values
from ortdiffusion.runtime.model.graph_choice import always_runs_in_stages
from ortdiffusion.runtime.model.model import Model

log = logging.getLogger(__name__)

_SIGNAL = "first.change"
_PROMPT, _TIME, _FIRST, _DEEP, _LAST = (
    STAGE_FILE.format(name) for name in ("prompt", "time", "first", "deep", "last")
)


@dataclass(frozen=True)
class Reuse:
    """When a step may reuse an earlier result of the deep stage."""

    most_in_a_row: int = 0
    # How far the first block's work may have moved since then, if that is watched.
    tolerance: float | None = None


def runs_in_stages(model: Model, fast: bool) -> bool:
    part, provider = model.manifest.parts[model.denoiser], model.pool.provider
    if not part.has_stages:
        if fast:
            log.warning(
                "--fast can't reuse work in this export, whose %s is one graph. %s",
                model.denoiser,
                f"It came from {part.replaced_by}."
                if part.replaced_by
                else "Export without --target portable, --scalar-timestep and --no-external-data.",
            )
        return False
    return fast or always_runs_in_stages(part, provider)


class Stages:
    """A denoiser with its conditions, which stay where the provider computes."""

    def __init__(
        self, model: Model, part: str, conditions: Tensors, reuse: Reuse | None = None
    ) -> None:
        self._model, self._part, self._reuse = model, part, reuse or Reuse()
        self._conditions: Values = dict(conditions)
        self._prompt: Values = {}
        self._deep: Values = {}
        self._signal: Any = None
        self._reuses = 0

    def __call__(self, inputs: Tensors, may_reuse: bool = False) -> Tensors:
        run = partial(self._model.run, self._part, keep=True)
        self._prompt = self._prompt or run(self._conditions, _PROMPT)
        values = self._conditions | self._prompt | inputs
        values |= run(values, _TIME)
        values |= run(values, _FIRST)
        signal = None if self._reuse.tolerance is None else values[_SIGNAL]
        if may_reuse and self._is_recent(signal):
            self._reuses += 1
        else:
            self._deep, self._signal, self._reuses = run(values, _DEEP), signal, 0
        return run(values | self._deep, _LAST, keep=False)

    def _is_recent(self, signal: Any) -> bool:
        if not self._deep or self._reuses >= self._reuse.most_in_a_row:
            return False
        if signal is None or self._signal is None or self._reuse.tolerance is None:
            return True
        return self._model.pool.distance.is_near(signal, self._signal, self._reuse.tolerance)
