"""Running a denoiser stage by stage, so that work is shared between steps.

`prompt` runs once. `time`, `first` and `last` run at every step, and `deep`, which is most of
the work, may be left out under `--fast`.
"""

import logging
from dataclasses import dataclass
from typing import Any

from ortdiffusion.manifest import STAGE_FILE
from ortdiffusion.runtime.arrays import Tensors, Values
from ortdiffusion.runtime.model.model import Model
from ortdiffusion.runtime.request.settings import Settings

log = logging.getLogger(__name__)

_SIGNAL = "first.change"


@dataclass(frozen=True)
class Reuse:
    """When an earlier result of the deep stage serves again."""

    most_in_a_row: int = 0
    # How far the first block's work may have moved since then, if that is watched.
    tolerance: float | None = None


def runs_in_stages(model: Model, part: str, settings: Settings) -> bool:
    described, provider = model.manifest.parts[part], model.graphs.provider
    if not described.has_stages:
        if settings.fast:
            log.warning(
                "--fast can't reuse work in this export, whose %s is one graph. Export without "
                "--target portable, --scalar-timestep and --no-external-data.",
                part,
            )
        return False
    # Without device buffers, features would cross to the host and back between stages.
    stays_put = provider.device is not None or not provider.is_gpu
    return settings.fast or (described.cfg == "host" and stays_put)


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
        self._prompt = self._prompt or self._run("prompt", self._conditions)
        values = self._conditions | self._prompt | inputs
        values |= self._run("time", values)
        values |= self._run("first", values)
        signal = None if self._reuse.tolerance is None else values[_SIGNAL]
        if may_reuse and self._is_recent(signal):
            self._reuses += 1
        else:
            self._deep, self._signal, self._reuses = self._run("deep", values), signal, 0
        return self._model.run(self._part, values | self._deep, STAGE_FILE.format("last"))

    def _is_recent(self, signal: Any) -> bool:
        if not self._deep or self._reuses >= self._reuse.most_in_a_row:
            return False
        if signal is None or self._signal is None or self._reuse.tolerance is None:
            return True
        return self._model.graphs.distance.is_near(signal, self._signal, self._reuse.tolerance)

    def _run(self, stage: str, values: Values) -> Values:
        return self._model.run(self._part, values, STAGE_FILE.format(stage), keep=True)
