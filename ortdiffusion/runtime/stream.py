"""A generation as its caller sees it."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, Self

from ortdiffusion.interop.prompts import take_tags
from ortdiffusion.request import Request
from ortdiffusion.runtime.adapters.active import Adapters
from ortdiffusion.runtime.engine.worker import Cancellation
from ortdiffusion.runtime.generation.loop import generate
from ortdiffusion.runtime.generation.run_plan import RunPlan
from ortdiffusion.runtime.model import Model
from ortdiffusion.runtime.results import Step


class Stream:
    """The steps of one generation. Nothing runs between two calls of `next`."""

    def __init__(
        self,
        plan: RunPlan,
        run: Callable[..., Any],
        cancellation: Cancellation,
        hands_over: bool = True,
    ) -> None:
        self.request = plan.request  # with the seed and all defaults filled in
        self.image_size = tuple(plan.image_size)  # the width and height of the finished images
        self.drawn_size = tuple(plan.last.size)  # the largest that the denoiser works at
        # The width and height at which the model reads each of its reference images.
        self.reference_sizes = [each.size for each in plan.references]
        self.fingerprints = dict(plan.fingerprints)  # of its models and add-ons, by name
        self._steps, self._run = filter(None, generate(plan, hands_over)), run
        self._cancellation = cancellation
        self._is_over = False
        model = plan.passes[0].model.adapted(Adapters())  # so that no LoRA outlives the steps
        self._count_tokens = partial(_count_tokens, model, plan.request)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Step:
        steps = self._steps
        if self._is_over:
            raise StopIteration
        try:
            step: Step = self._run(partial(next, steps), self._cancellation)
        except BaseException:
            self._end()
            raise
        if step.result:
            self._end()
            return step
        return replace(step, _draw=lambda quick: self._run(partial(step._draw, quick)))

    def count_tokens(self) -> int:
        """Return the number of tokens in the text of both prompts, without LoRA tags."""
        count: int = self._run(self._count_tokens)
        return count

    def close(self) -> None:
        """Stop it, from any thread. From then on, asking for a step raises `CancelledError`."""
        self._cancellation.cancel()
        self._steps = filter(None, ())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _end(self) -> None:
        self._is_over = True
        self.close()


def _count_tokens(model: Model, request: Request) -> int:
    texts = (take_tags(request.prompt)[0], request.negative or "")
    tokenizer = model.tokenizer(model.parts_with("prompt")[0])
    return sum(len(tokenizer.encode(text)) for text in texts)
