"""Generating a batch's images into their files, in this process or in a cluster's worker."""

from collections import deque
from collections.abc import Generator, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from ortdiffusion import OrtDiffusionError, Pipeline, Request, Result
from ortdiffusion.batch.folder import is_whole
from ortdiffusion.batch.jobs import (
    ImageNamer,
    ModelState,
    flag_name,
    image_names,
    image_seeds,
    stamp,
)
from ortdiffusion.errors import (
    FlaggedError,
    GenerationError,
    InputError,
    ModelError,
    SetupError,
    first_line,
)
from ortdiffusion.files import writing_to
from ortdiffusion.options import ADD_ON_FIELDS

GROUP_SIZE = 8  # the most images that a kill can cost
_CHANGED = "Its LoRA, embedding or image changed while the batch ran. Run the command again."


class Task(NamedTuple):
    stem: str
    options: dict[str, Any]


class Outcome(NamedTuple):
    stem: str
    error: OrtDiffusionError | None
    files: Sequence[str] = ()  # for each image its name, or that of its flag


class BatchPlan(NamedTuple):
    """What every task is generated with."""

    setup: dict[str, Any]  # the arguments of `Pipeline`
    models: ModelState
    namer: ImageNamer
    folder: Path  # of images


class _Image(NamedTuple):
    task: Task
    seed: int
    name: str
    is_last: bool  # of those that its task lacks


def generate_locally(plan: BatchPlan, tasks: Sequence[Task]) -> Generator[Outcome, None, None]:
    with Pipeline(**plan.setup) as pipeline:
        yield from generate_tasks(pipeline, tasks, plan)


def generate_tasks(pipeline: Pipeline, tasks: Sequence[Task], plan: BatchPlan) -> Iterator[Outcome]:
    """Yield each task's outcome. A fault of the model or the disk is raised: all would fail.

    Each image is a request of its own, so that it is saved without waiting for its row's others.
    """
    # Grouping images helps only where each would otherwise load every network anew.
    size = GROUP_SIZE if pipeline.low_memory else 1
    failed: set[str] = set()
    wanted = (i for task in tasks for i in _missing(task, plan.folder) if task.stem not in failed)
    while group := list(islice(wanted, size)):
        errors = _generate_group(pipeline, group, plan)
        fault = None
        for task, _, _, is_last in group:
            error = errors.get(task.stem)
            has_add_ons = not task.options.keys().isdisjoint(ADD_ON_FIELDS)  # which may be at fault
            if isinstance(error, ModelError | SetupError) and not has_add_ons:
                fault = fault or error
            elif error and task.stem not in failed:
                failed.add(task.stem)
                yield Outcome(task.stem, error)
            elif is_last and not error:
                yield Outcome(task.stem, None, list(filter(None, saved_files(task, plan.folder))))
        if fault:
            raise fault


def saved_files(task: Task, folder: Path) -> Iterator[str | None]:
    """Yield for each of the task's images its name, that of its flag, or None if it is missing."""
    for name in image_names(task.stem, task.options.get("count", 1)):
        yield next((file for file in (flag_name(name), name) if is_whole(folder / file)), None)


def _missing(task: Task, folder: Path) -> list[_Image]:
    seeds = image_seeds(task.options)
    images = zip(seeds, image_names(task.stem, len(seeds)), saved_files(task, folder), strict=True)
    missing = [(seed, name) for seed, name, saved in images if not saved]
    return [_Image(task, seed, name, name == missing[-1][1]) for seed, name in missing]


def _generate_group(
    pipeline: Pipeline, group: list[_Image], plan: BatchPlan
) -> dict[str, OrtDiffusionError]:
    """Generate and save the images, and return the errors by their tasks' stems.

    Only images whose files were as planned throughout are saved, since their names say so.
    """
    stamps = {image.task.stem: _stamps(image.task, plan.namer) for image in group}
    errors: dict[str, OrtDiffusionError] = {}
    errors |= {stem: InputError(_CHANGED) for stem in stamps if stamps[stem] is None}
    group = [image for image in group if image.task.stem not in errors]
    results = _generate(pipeline, group)
    plan.models.check_unchanged()
    finished: deque[tuple[Path, Result | FlaggedError]] = deque()
    for (task, _, name, _), result in zip(group, results, strict=True):
        if _stamps(task, plan.namer) != stamps[task.stem]:
            errors[task.stem] = InputError(_CHANGED)
        elif isinstance(result, Result | FlaggedError):
            finished.append((plan.folder / name, result))
        else:
            errors.setdefault(task.stem, result)
    try:
        _save(finished)
    except KeyboardInterrupt:  # saving the rest takes a moment, and generating them took long
        _save(finished)
        raise
    return errors


def _generate(pipeline: Pipeline, images: Sequence[_Image]) -> list[Result | OrtDiffusionError]:
    requests = (replace(Request(**i.task.options), seed=i.seed, count=1) for i in images)
    try:
        return pipeline.generate_many(requests)
    except OrtDiffusionError:
        raise
    except Exception as error:  # or one row would stop every attempt to resume
        if len(images) > 1:
            return [result for image in images for result in _generate(pipeline, [image])]
        cause = f"{type(error).__name__}: {first_line(error)}"
        return [GenerationError(f"It met an unexpected error ({cause}). Please report it.")]


def _stamps(task: Task, namer: ImageNamer) -> list[str | None] | None:
    """Return the stamps of the task's files, or None if they no longer give its name."""
    try:
        stem, files = namer.stem_and_files(Request(**task.options), task.options)
    except InputError:
        return None
    return list(map(stamp, files)) if stem == task.stem else None


def _save(finished: deque[tuple[Path, Result | FlaggedError]]) -> None:
    """Write each image or its flag, and only then take it from the queue."""
    while finished:
        path, result = finished[0]
        with writing_to(path.parent):
            if isinstance(result, Result):
                result.save(path)
            else:
                path.unlink(missing_ok=True)  # a copy that was cut short
                path.with_name(flag_name(path.name)).touch()
        finished.popleft()
