"""Running a denoiser stage by stage, so that work is shared.

`prompt` runs once for all steps, and `first` takes one row of latents for both prompts.
"""

from functools import partial

from ortdiffusion.manifest import STAGE_FILE
from ortdiffusion.runtime.arrays import Tensors, Values
from ortdiffusion.runtime.model.model import Model

_PROMPT, _TIME, FIRST, _DEEP, _LAST = map(
    STAGE_FILE.format, ("prompt", "time", "first", "deep", "last")
)


class Stages:
    """A denoiser with its conditions, which stay where the provider computes.

    So do its outputs, if it is to `keep` them.
    """

    def __init__(self, model: Model, part: str, conditions: Tensors, keep: bool = False) -> None:
        self._model, self._part, self._keep = model, part, keep
        # A ControlNet does all of its work on the latents in the last stage.
        self._between = (FIRST, _DEEP) if model.manifest.parts[part].role == "step" else ()
        self._conditions: Values = dict(conditions)
        self._prompt: Values = {}

    def __call__(self, inputs: Tensors) -> Tensors:
        run, values = partial(self._model.run, self._part), self.prepare(inputs)
        for file in self._between:
            values |= run(values, file, keep=True)
        return run(values, _LAST, keep=self._keep)

    def prepare(self, inputs: Tensors) -> Values:
        """Return all that the first stage to work on the latents takes."""
        run = partial(self._model.run, self._part, keep=True)
        self._prompt = self._prompt or run(self._conditions, _PROMPT)
        values = self._conditions | self._prompt | inputs
        return values | run(values, _TIME)
