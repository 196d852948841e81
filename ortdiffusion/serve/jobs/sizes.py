"""Holding each request to the server's limit on pixels."""

import math
from collections.abc import Sequence

from PIL import Image

from ortdiffusion import Request, Stream
from ortdiffusion.errors import InputError

_LEEWAY = 4  # for an estimate, so that it refuses nothing that the exact check would pass


class SizeLimit:
    def __init__(self, max_pixels: int, own_pixels: int) -> None:
        self.max_pixels, self._own_pixels = max_pixels, own_pixels

    def check_asked(self, request: Request) -> None:
        self._check((request.width or 0, request.height or 0))

    def check_before_planning(self, request: Request, shape: Image.Image) -> None:
        """Planning extends the picture and resizes control images, which would take memory."""
        left, top, right, bottom = map(int, request.outpaint or (0, 0, 0, 0))
        width, height = left + shape.width + right, top + shape.height + bottom
        if request.outpaint:
            remedy = "Send a smaller image, or ask for narrower margins."
            self._check((width, height), "With outpaint, ", remedy)
        least = min(math.sqrt(self._own_pixels / (width * height)), 1)
        scale = (request.width or 0) / width or (request.height or 0) / height or least
        sides = (request.width or width * scale, request.height or height * scale)
        size = [round(side * (request.hires or 1)) for side in sides]
        if request.control_image and math.prod(size) > _LEEWAY * self.max_pixels:
            self._check(size, "About ")

    def check_planned(self, steps: Stream) -> None:
        """The pixels of references cost as much as the image's."""
        size, references = steps.drawn_size, reference_pixels(steps)
        start = "With hires, " if steps.request.hires else ""
        if references and math.prod(size) + references > self.max_pixels:
            raise InputError(
                f"{start}{size_text(size)} and the {references:,} pixels that the model reads as "
                f"references are more than this server's {self.max_pixels:,} pixels. Ask for a "
                "smaller size, or send fewer images."
            )
        self._check(size, start)

    def _check(
        self, size: Sequence[int], start: str = "", remedy: str = "Ask for a smaller size."
    ) -> None:
        if math.prod(size) > self.max_pixels:
            limit = f"this server's {self.max_pixels:,} pixels"
            raise InputError(f"{start}{size_text(size)} is more than {limit}. {remedy}")


def reference_pixels(steps: Stream) -> int:
    return sum(map(math.prod, steps.reference_sizes))


def size_text(size: Sequence[int]) -> str:
    return "x".join(map(str, size))
