"""Drawing a batch's images into their files, in this process or in a cluster's worker."""

from collections.abc import Generator, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ortdiffusion import OrtDiffusionError, Pipeline, Request, Result
from ortdiffusion.batch.cells import ADD_ON_FIELDS
from ortdiffusion.batch.hashes import stamp
from ortdiffusion.batch.jobs import Naming, flag_name, image_names, image_seeds
from ortdiffusion.batch.models import Models
from ortdiffusion.errors import (
    FlaggedError,
    GenerationError,
    InputError,
    ModelError,
    SetupError,
    first_line,
)
from ortdiffusion.files import writing_to

GROUP_SIZE = 8  # the most rows that a kill can cost
_CHANGED = "Its LoRA, embedding or picture changed while the batch ran. Run the command again."


class Task(NamedTuple):
    stem: str
    options: dict[str, Any]


class Outcome(NamedTuple):
    stem: str
    error: str | None
    files: Sequence[str] = ()  # for each image its name, or that of its flag


class Plan(NamedTuple):
    """What every task is drawn with."""

    setup: dict[str, Any]  # the arguments of `Pipeline`
    models: Models
    naming: Naming
    folder: Path  # of images


def draw_tasks(pipeline: Pipeline, tasks: Sequence[Task], plan: Plan) -> Iterator[Outcome]:
    """Yield each task's outcome. A fault of the model or the disk is raised: all would fail."""
    # Grouping rows helps only where each would otherwise load every network anew.
    size = GROUP_SIZE if pipeline.low_memory else 1
    for start in range(0, len(tasks), size):
        yield from _draw_group(pipeline, tasks[start : start + size], plan)


def _draw_group(pipeline: Pipeline, tasks: Sequence[Task], plan: Plan) -> Iterator[Outcome]:
    """Save only images whose files were as planned throughout, since their names say so."""
    stamps = {task.stem: _stamps(task, plan.naming) for task in tasks}
    yield from (Outcome(task.stem, _CHANGED) for task in tasks if stamps[task.stem] is None)
    tasks = [task for task in tasks if stamps[task.stem] is not None]
    results = _generate(pipeline, tasks)
    plan.models.check_unchanged()
    for task, result in zip(tasks, results, strict=True):
        has_add_ons = not task.options.keys().isdisjoint(ADD_ON_FIELDS)  # which may be at fault
        if isinstance(result, ModelError | SetupError) and not has_add_ons:
            raise result
        if _stamps(task, plan.naming) != stamps[task.stem]:
            yield Outcome(task.stem, _CHANGED)
        elif isinstance(result, Result | FlaggedError):
            yield Outcome(task.stem, None, list(_save(task, result, plan.folder)))
        else:
            yield Outcome(task.stem, str(result))


def _generate(pipeline: Pipeline, tasks: Sequence[Task]) -> list[Result | OrtDiffusionError]:
    try:
        return pipeline.generate_many(Request(**task.options) for task in tasks)
    except OrtDiffusionError:
        raise
    except Exception as error:  # or one row would stop every attempt to resume
        if len(tasks) > 1:
            return [result for task in tasks for result in _generate(pipeline, [task])]
        cause = f"{type(error).__name__}: {first_line(error)}"
        return [GenerationError(f"It met an unexpected error ({cause}). Please report it.")]


def _stamps(task: Task, naming: Naming) -> list[str | None] | None:
    """Return the stamps of the task's files, or None if they no longer give its name."""
    try:
        stem, files = naming.stem_and_files(Request(**task.options), task.options)
    except InputError:
        return None
    return list(map(stamp, files)) if stem == task.stem else None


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


def draw_locally(plan: Plan, tasks: Sequence[Task]) -> Generator[Outcome, None, None]:
    with Pipeline(**plan.setup) as pipeline:
        yield from draw_tasks(pipeline, tasks, plan)
