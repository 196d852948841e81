"""A file of prompts, generated into a folder: plan the rows, generate what is missing, list."""

import itertools
import os
import time
from collections import defaultdict
from collections.abc import Callable, Generator, Mapping
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from ortdiffusion import Request, model_info
from ortdiffusion.batch.folder import RESULTS_FILE, Folder
from ortdiffusion.batch.jobs import AddOnFinder, ImageNamer, ModelState, RowJob, plan_jobs
from ortdiffusion.batch.rows import in_columns, read_rows
from ortdiffusion.batch.workers import (
    BatchPlan,
    Outcome,
    Task,
    check_cluster,
    generate_locally,
    generate_on_ray,
)
from ortdiffusion.errors import (
    InputError,
    about,
    check_choice,
    check_function,
    check_whole,
    flagged_text,
)
from ortdiffusion.files import is_same_file, writing_to
from ortdiffusion.interop.prompts import take_tags
from ortdiffusion.messages import option, warn
from ortdiffusion.options import ADD_ON_FIELDS, FIELDS, request_fields
from ortdiffusion.request import File
from ortdiffusion.runtime.library import locate, with_folders

__all__ = ["Summary", "run_batch"]

_ADAPTER_FOLDERS = ("lora_folder", "embedding_folder")
_LEAST_SECONDS_BETWEEN_LISTS = 30
_MOST_TIME_ON_LISTS = 0.05


@dataclass(frozen=True)
class Summary:
    drawn: int  # rows
    skipped: int  # rows that an earlier run finished
    failures: dict[int, str]  # by line number
    # The seeds of withheld images, by line number. Their rows count as drawn or skipped too.
    flagged: dict[int, list[int]] = field(default_factory=dict)


def run_batch(
    file: File,
    output: File,
    model: File,
    *,
    defaults: Mapping[str, Any] | None = None,
    encoding: str | None = None,
    sheet: str | None = None,
    prompt_column: str | None = None,
    ray: str | None = None,
    workers: int | None = None,
    progress: Callable[[int, int], None] = lambda done, total: None,
    **opening: Any,
) -> Summary:
    """Generate the rows of `file` that `output` lacks. Other keywords are those of `Pipeline`.

    `defaults` are fields of `Request`. `encoding` is the file's, if it isn't Unicode. `sheet` is
    a workbook's, if several have prompts. `prompt_column` names the column or key that holds them,
    if that isn't `prompt`. `ray` is a cluster's address, or "local".
    """
    path, defaults = Path(file), request_fields(defaults or {})
    folder = Folder(Path(output), path)
    _check(defaults, ray, workers)
    check_function("safety_filter", opening.get("safety_filter"))
    if is_same_file(path, folder.path / RESULTS_FILE):
        remedy = f"Use another {option('output')}."
        raise InputError(f"The results would overwrite {path}. {remedy}", field="output")
    on_download, cancel = opening.pop("on_download", None), opening.pop("cancel", None)
    find = partial(locate, on_download=on_download, cancel=cancel)
    models = {"model": model_info(find(model, revision=opening.pop("revision", None)))}
    if opening.get("refiner") is not None:
        models["refiner"] = model_info(find(opening["refiner"]))
    opening |= {role: info.folder for role, info in models.items()}
    folders = {n: Path(opening[n]).absolute() for n in _ADAPTER_FOLDERS if opening.get(n)}
    rows = read_rows(path, encoding, sheet, models["model"].most_references > 0, prompt_column)
    if not os.path.exists(folder.path):  # noqa: PTH110 (False for impossible names too)
        rows = itertools.chain([next(rows)], rows)  # so that a refused file leaves no folder

    generate = partial(generate_on_ray, ray, workers) if ray else generate_locally
    with writing_to(folder.path), folder.locked():
        state = ModelState(models.values(), folder.path)
        # So that no unchecked image counts as done.
        checks = ["safety_filter"] * (opening.get("safety_filter") is not None)
        add_ons = AddOnFinder(find, state)
        found = with_folders(Request("", **defaults), partial(add_ons.folder, Path()))
        defaults |= {name: getattr(found, name) for name in ADD_ON_FIELDS if name in defaults}
        namer = ImageNamer(state.keys + checks, **folders, add_ons=add_ons.keys)
        find_add_on = partial(add_ons.folder, path.absolute().parent)
        jobs = list(plan_jobs(rows, defaults, namer, find_add_on))
        state.save()
        folder.restore(jobs)
        skipped = sum(map(folder.is_done, jobs))
        plan = BatchPlan(opening | folders, state, namer, folder.images)
        _generate_pending(jobs, folder, partial(generate, plan), progress)
        folder.set_aside_others(jobs)
    failures = {job.line: job.error for job in jobs if job.error}
    flagged = {job.line: seeds for job in jobs if (seeds := folder.flagged_seeds(job))}
    return Summary(len(jobs) - skipped - len(failures), skipped, failures, flagged)


def _check(defaults: dict[str, Any], ray: str | None, workers: int | None) -> None:
    for name in defaults:
        check_choice("option", name, FIELDS.keys() - {"prompt"})
    Request("", **defaults)
    if ray:
        check_cluster(ray)
    if workers is not None:
        with about("workers"):
            check_whole(option("workers"), workers, 1, 100_000)
        if not ray:
            raise InputError(f"{option('workers')} needs {option('ray')}. Add it.", field="workers")


def _generate_pending(
    jobs: list[RowJob],
    folder: Folder,
    generate: Callable[[list[Task]], Generator[Outcome, None, None]],
    progress: Callable[[int, int], None],
) -> None:
    pending: dict[str, list[RowJob]] = defaultdict(list)  # equal rows share their image
    for job in jobs:
        if job.error or folder.is_done(job):
            _report(job, folder)
        else:
            pending[job.stem].append(job)
    tasks = [Task(stem, equal[0].options) for stem, equal in pending.items()]
    tasks.sort(key=_adapters)  # a change of add-on or LoRA may reload a network

    def write_lists() -> float:
        """Write the results and the pages, and return when to do so again."""
        start = time.monotonic()
        folder.write_lists(jobs)
        spent = time.monotonic() - start
        return start + max(_LEAST_SECONDS_BETWEEN_LISTS, spent / _MOST_TIME_ON_LISTS)

    due = write_lists()
    if not tasks:
        return
    progress(0, len(tasks))
    try:
        with closing(generate(tasks)) as outcomes:
            for done, (stem, error, files) in enumerate(outcomes, start=1):
                for job in pending[stem]:
                    job.error = in_columns(error) if error else None
                    if not error:
                        folder.note_written(job, files)
                    _report(job, folder)
                progress(done, len(tasks))
                if time.monotonic() > due:
                    due = write_lists()
    finally:
        write_lists()


def _adapters(task: Task) -> str:
    """Return a text that is equal for tasks which need the same graphs loaded."""
    # An add-on whose scale is 0 isn't loaded.
    scaled = (task.options.get(name, ()) for name in ADD_ON_FIELDS if FIELDS[name].is_list)
    add_ons = [[folder for folder, scale in chosen if scale != 0] for chosen in scaled]
    files = [path for path, _ in task.options.get("lora", ())]
    tags = [tag.name for tag in take_tags(task.options["prompt"])[1]]
    return repr((add_ons, files, tags, "embedding" in task.options, task.options.get("upscaler")))


def _report(job: RowJob, folder: Folder) -> None:
    """Warn of a row's error, or of its flagged images."""
    if job.error or (seeds := folder.flagged_seeds(job)):
        warn(f"Line {job.line}: {job.error or flagged_text(seeds)}")
