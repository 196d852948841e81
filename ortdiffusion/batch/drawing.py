"""Drawing a batch's images into their files, in this process or in a cluster's worker."""

from collections.abc import Generator, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ortdiffusion import Pipeline, Request, Result
from ortdiffusion.batch.jobs import flag_name, image_names, image_seeds
from ortdiffusion.errors import FlaggedError, ModelError, SetupError
from ortdiffusion.files import writing_to

GROUP_SIZE = 8  # the most rows that a kill can cost


class Task(NamedTuple):
    stem: str
    options: dict[str, Any]


class Outcome(NamedTuple):
    stem: str
    error: str | None
    files: Sequence[str] = ()  # for each image its name, or that of its flag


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
            if isinstance(result, Result | FlaggedError):
                yield Outcome(task.stem, None, list(_save(task, result, folder)))
            else:
                yield Outcome(task.stem, str(result))


def _save(task: Task, result: Result | FlaggedError, folder: Path) -> Iterator[str]:
    """Write each image or its flag, in place of the other, and yield the names."""
    seeds = image_seeds(task.options)
    for seed, name in zip(seeds, image_names(task.stem, len(seeds)), strict=True):
        image, flag = folder / name, folder / flag_name(name)
        with writing_to(folder):
            if isinstance(result, Result) and seed in result.seeds:
                flag.unlink(missing_ok=True)
                written = result.save(image, result.seeds.index(seed))
            else:
                image.unlink(missing_ok=True)
                (written := flag).touch()
        yield written.name


def draw_locally(
    setup: dict[str, Any], tasks: Sequence[Task], folder: Path
) -> Generator[Outcome, None, None]:
    with Pipeline(**setup) as pipeline:
        yield from draw_tasks(pipeline, tasks, folder)
