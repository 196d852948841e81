"""A job's images as OpenAI's response, or as its server-sent events."""

import itertools
import time
from collections.abc import AsyncIterator
from typing import Any

from ortdiffusion.serve.errors import HttpError, ModerationError, event_text
from ortdiffusion.serve.jobs.queue import Job, gathered
from ortdiffusion.serve.openai_api.calls import Call
from ortdiffusion.serve.openai_api.pictures import Picture


async def response_body(call: Call, job: Job, coming: AsyncIterator[Picture]) -> dict[str, Any]:
    pictures, error = await gathered(coming)
    withheld = {"flagged_seeds": error.seeds} if isinstance(error, ModerationError) else {}
    start = f"data:image/{call.output_format};base64," if call.response_format == "url" else ""
    data = [{call.response_format: start + each.base64, "seed": each.seed} for each in pictures]
    return {
        "created": int(time.time()),
        "data": data,
        **_image_fields(call, pictures),
        **_summary(job, pictures),
        **withheld,
    }


async def events(
    kind: str, call: Call, job: Job, pictures: AsyncIterator[Picture]
) -> AsyncIterator[str]:
    partials = itertools.count()
    try:
        async for picture in pictures:
            event: dict[str, Any]
            if picture.seed is None:
                event = {"type": f"{kind}.partial_image", "partial_image_index": next(partials)}
            else:
                event = {"type": f"{kind}.completed", "seed": picture.seed}
                event |= _summary(job, [picture])
            event |= {"created_at": int(time.time()), "quality": "auto", "b64_json": picture.base64}
            event |= _image_fields(call, [picture])
            yield event_text(event["type"], event)
    except HttpError as error:
        yield error.event()


def _image_fields(call: Call, pictures: list[Picture]) -> dict[str, Any]:
    return {
        "size": pictures[0].size,
        "output_format": call.output_format,
        "background": "transparent" if any(each.is_transparent for each in pictures) else "opaque",
    }


def _summary(job: Job, pictures: list[Picture]) -> dict[str, Any]:
    text, image, output = map(sum, zip(*(each.tokens for each in pictures), strict=True))
    usage = {
        "input_tokens": text + image,
        "input_tokens_details": {"text_tokens": text, "image_tokens": image},
        "output_tokens": output,
        "total_tokens": text + image + output,
    }
    return {"model": job.model, "usage": usage, "warnings": list(job.warnings)}
