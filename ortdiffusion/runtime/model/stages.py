"""Running a denoiser stage by stage, so that work is shared.

`prompt` runs once for all steps, and `first` takes one row of latents for both prompts.
"""

from functools import partial

from ortdiffusion.manifest import STAGE_FILE
from ortdiffusion.runtime.arrays import Tensors, Values
from ortdiffusion.runtime.model.model import Model

_PROMPT, *_EACH_STEP, _LAST = map(STAGE_FILE.format, ("prompt", "time", "first", "deep", "last"))


class Stages:
    """A denoiser with its conditions, which stay where the provider computes."""

    def __init__(self, model: Model, part: str, conditions: Tensors) -> None:
        self._model, self._part = model, part
        self._conditions: Values = dict(conditions)
        self._prompt: Values = {}

    def __call__(self, inputs: Tensors) -> Tensors:
        run = partial(self._model.run, self._part, keep=True)
        self._prompt = self._prompt or run(self._conditions, _PROMPT)
        values = self._conditions | self._prompt | inputs
        for file in _EACH_STEP:
            values |= run(values, file)
        return run(values, _LAST, keep=False)
