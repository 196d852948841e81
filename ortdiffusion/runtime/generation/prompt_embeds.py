"""The embeddings of a pass's prompts, which may change from step to step."""

import logging

import numpy as np

from ortdiffusion.arrays import Tensors
from ortdiffusion.errors import InputError, size_text
from ortdiffusion.runtime.generation.run_plan import Pass, RunPlan
from ortdiffusion.runtime.models import FAMILIES
from ortdiffusion.runtime.models.family import Prompt, refuse_embeddings

log = logging.getLogger(__name__)


MAX_EMBEDS_BYTES = 5 * 10**8


class PromptEmbeds:
    """Making it encodes every prompt, so that the text encoders aren't needed between steps."""

    def __init__(self, plan: RunPlan, pass_: Pass) -> None:
        model, request = pass_.model, plan.request
        family, conditioning = FAMILIES[str(model.manifest.family)], model.recipe.conditioning
        self._positive, self._negative = map(plan.supplied.embeds, (False, True))
        if self._positive or self._negative:
            refuse_embeddings(family, plan.references)
        is_built_in = conditioning.has_guidance_built_in
        is_asked = (request.guidance or 0) > family.neutral_guidance
        self._is_guided = is_asked and not is_built_in
        if is_asked and conditioning.is_distilled and not plan.is_second:
            log.warning("--guidance has no effect: this model is distilled to draw without it.")
        if not (self._is_guided or plan.is_second):
            _warn_of_unused(plan, is_built_in, family.neutral_guidance)
        self._zeroes_negative = request.negative is None and conditioning.zero_absent_negative

        texts = [] if self._positive else [step.prompt for step in pass_.steps]
        if self._is_guided and not (self._negative or self._zeroes_negative):
            texts += [step.negative or "" for step in pass_.steps]
        self._encoded: dict[str, Tensors] = {}
        shared: Tensors = {}
        size = 0
        for text in dict.fromkeys(texts):
            prompt = Prompt(text, plan.references, shared)
            self._encoded[text] = family.encode(model, prompt, request)
            size += sum(values.nbytes for values in self._encoded[text].values())
            if size > MAX_EMBEDS_BYTES:
                raise InputError(
                    f"The prompts of all steps take over {size_text(MAX_EMBEDS_BYTES)} once they "
                    "are encoded. Shorten them, or let them change less often."
                )

    def of(self, prompt: str, negative: str | None) -> list[Tensors]:
        """Return the prompt's embeddings, and the negative prompt's if guidance needs them."""
        positive = self._positive or self._encoded[prompt]
        if not self._is_guided:
            return [positive]
        if self._zeroes_negative and not self._negative:
            return [positive, {name: np.zeros_like(values) for name, values in positive.items()}]
        return [positive, self._negative or self._encoded[negative or ""]]


def _warn_of_unused(plan: RunPlan, is_built_in: bool, neutral: int) -> None:
    request = plan.request
    reason = (
        "this model has guidance built in" if is_built_in else f"guidance isn't above {neutral}"
    )
    for subject, is_given in (
        ("--guidance-end", is_built_in and request.guidance_end != 1),
        ("--guidance-rescale", request.guidance_rescale),
        ("The negative prompt", request.negative or plan.supplied.embeds(True)),
    ):
        if is_given:
            log.warning("%s has no effect: %s.", subject, reason)
