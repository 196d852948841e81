"""One pipeline behind asyncio. Cancelling a task, or a timeout, stops its generation."""

import asyncio
import threading

from ortdiffusion import Pipeline, Result


async def draw(pipe: Pipeline, prompt: str, steps: int) -> Result:
    cancel = threading.Event()
    try:
        return await asyncio.to_thread(pipe.generate, prompt, steps=steps, cancel=cancel)
    finally:
        cancel.set()


async def handle(pipe: Pipeline, subject: str, steps: int, seconds: float) -> str:
    try:
        result = await asyncio.wait_for(draw(pipe, f"Draw a {subject}", steps), seconds)
    except TimeoutError:
        return f"{subject}: gave up"
    return f"{subject}: {result.save(f'{subject}.png')}"


async def main() -> None:
    with Pipeline("demo") as pipe:
        calls = [handle(pipe, "cat", 8, 60), handle(pipe, "fox", 500, 0.2)]
        print(*await asyncio.gather(*calls), sep="\n")


asyncio.run(main())
