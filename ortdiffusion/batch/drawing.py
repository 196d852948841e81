"""Drawing a batch's images into their files, in this process or in a cluster's worker."""

from collections.abc import Generator, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ortdiffusion import OrtDiffusionError, Pipeline, Request
from ortdiffusion.batch.jobs import image_names
from ortdiffusion.errors import ModelError, SetupError

GROUP_SIZE = 8  # the most rows that a kill can cost


class Task(NamedTuple):
    stem: str
    options: dict[str, Any]


class Outcome(NamedTuple):
    stem: str
    error: str | None


def draw_tasks(pipeline: Pipeline, tasks: Sequence[Task], folder: Path) -> Iterator[Outcome]:
    """Yield each task's outcome. A fault of the model or the disk is raised: all would fail."""
    # Grouping rows helps only where each would otherwise load every network anew.
    size = GROUP_SIZE if pipeline.low_memory else 1
    for start in range(0, len(tasks), size):
        group = tasks[start : start + size]
        results = pipeline.generate_many(Request(**task.options) for task in group)
        for task, result in zip(group, results, strict=True):
            if isinstance(result, ModelError | SetupError):
                raise result
            if isinstance(result, OrtDiffusionError):
                yield Outcome(task.stem, str(result))
                continue
            for index, name in enumerate(image_names(task.stem, len(result.images))):
                result.save(folder / name, index)
            yield Outcome(task.stem, None)


def draw_locally(
    setup: dict[str, Any], tasks: Sequence[Task], folder: Path
) -> Generator[Outcome, None, None]:
    with Pipeline(**setup) as pipeline:
        yield from draw_tasks(pipeline, tasks, folder)
