"""A batch from start to finish: plan, draw what is missing, list."""

import itertools
import logging
import os
import time
from collections import defaultdict
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from ortdiffusion import Request, add_on_info, model_info
from ortdiffusion.batch import cluster
from ortdiffusion.batch.folder import RESULTS_FILE, Folder
from ortdiffusion.batch.jobs import LORA_TAG, Job, Naming, plan_jobs
from ortdiffusion.batch.models import AddOnFinder, Models
from ortdiffusion.batch.rows import Row, read_rows
from ortdiffusion.batch.tasks import Outcome, Plan, Task, draw_locally
from ortdiffusion.errors import InputError, check_choice, check_function, check_whole, flagged_text
from ortdiffusion.files import is_same_file, writing_to
from ortdiffusion.options import FIELDS, request_fields

log = logging.getLogger(__name__)

_LIBRARIES = ("lora_folder", "embedding_folder")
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
    file: str | os.PathLike[str],
    output: str | os.PathLike[str],
    model: str | os.PathLike[str],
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
    """Draw the rows of `file` that `output` lacks. Other keywords are those of `Pipeline`.

    `defaults` are fields of `Request`. `encoding` is the file's, if it isn't Unicode. `sheet` is
    a workbook's, if several have prompts. `prompt_column` names the column or key that holds them,
    if that isn't `prompt`. `ray` is a cluster's address, or "local".
    """
    path, defaults = Path(file), request_fields(defaults or {})
    folder = Folder(Path(output), path)
    _check(defaults, ray, workers)
    check_function("safety_filter", opening.get("safety_filter"))
    if is_same_file(path, folder.path / RESULTS_FILE):
        raise InputError(f"The results would overwrite {path}. Use another -o.")
    named = {"model": model, "refiner": opening.get("refiner")}
    download = {key: opening.pop(key, None) for key in ("on_download", "cancel")}
    revisions = {"model": opening.pop("revision", None)}
    models = {
        role: model_info(name, revision=revisions.get(role), **download)
        for role, name in named.items()
        if name is not None
    }
    opening |= {role: info.folder for role, info in models.items()}
    libraries = {name: Path(opening[name]).absolute() for name in _LIBRARIES if opening.get(name)}
    takes_references = models["model"].most_references > 0
    rows = _at_least_one(read_rows(path, encoding, sheet, takes_references, prompt_column), path)
    if not os.path.exists(folder.path):  # noqa: PTH110 (False for impossible names too)
        rows = itertools.chain([next(rows)], rows)  # so that a refused file leaves no folder

    draw = partial(cluster.draw_on_ray, ray, workers) if ray else draw_locally
    with writing_to(folder.path), folder.locked():
        state = Models(models.values(), folder.path)
        # So that no unchecked image counts as done.
        checks = ["safety_filter"] * (opening.get("safety_filter") is not None)
        add_ons = AddOnFinder(partial(add_on_info, **download), state)
        defaults = add_ons.with_folders(defaults, Path.cwd())
        naming = Naming(state.keys + checks, **libraries, add_ons=add_ons.keys)
        with_folders = partial(add_ons.with_folders, start=path.absolute().parent)
        jobs = list(plan_jobs(rows, defaults, naming, with_folders))
        state.save()
        folder.restore(jobs)
        skipped = sum(map(folder.is_done, jobs))
        plan = Plan(opening | libraries, state, naming, folder.images)
        _draw_pending(jobs, folder, partial(draw, plan), progress)
        folder.set_aside_others(jobs)
    failures = {job.line: job.error for job in jobs if job.error}
    flagged = {job.line: seeds for job in jobs if (seeds := folder.flagged_seeds(job))}
    return Summary(len(jobs) - skipped - len(failures), skipped, failures, flagged)


def _at_least_one(rows: Iterator[Row], path: Path) -> Iterator[Row]:
    if (first := next(rows, None)) is None:
        raise InputError(f"{path} holds no prompts. Write one to a line.")
    yield first
    yield from rows


def _check(defaults: dict[str, Any], ray: str | None, workers: int | None) -> None:
    for name in defaults:
        check_choice("option", name, FIELDS.keys() - {"prompt"})
    Request("", **defaults)
    if ray:
        cluster.check_usable(ray)
    if workers is not None:
        check_whole("workers", workers, 1, 100_000)
        if not ray:
            raise InputError("--workers needs --ray. Add it.")


def _draw_pending(
    jobs: list[Job],
    folder: Folder,
    draw: Callable[[list[Task]], Generator[Outcome, None, None]],
    progress: Callable[[int, int], None],
) -> None:
    pending: dict[str, list[Job]] = defaultdict(list)  # equal rows share their image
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
        with closing(draw(tasks)) as outcomes:
            for done, (stem, error, files) in enumerate(outcomes, start=1):
                for job in pending[stem]:
                    job.error = error
                    if not error:
                        folder.note_written(job, files)
                    _report(job, folder)
                progress(done, len(tasks))
                if time.monotonic() > due:
                    due = write_lists()
    finally:
        write_lists()


def _adapters(task: Task) -> str:
    files = [path for path, _ in task.options.get("lora", ())]
    # An add-on whose scale is 0 isn't loaded.
    chosen = (task.options.get(name, ()) for name in ("controlnet", "ip_adapter"))
    add_ons = [[folder for folder, scale in each if scale != 0] for each in chosen]
    tags, upscaler = LORA_TAG.findall(task.options["prompt"]), task.options.get("upscaler")
    return repr((add_ons, files, tags, "embedding" in task.options, upscaler))


def _report(job: Job, folder: Folder) -> None:
    """Warn of a row's error, or of its flagged images."""
    if job.error or (seeds := folder.flagged_seeds(job)):
        log.warning("Line %d: %s", job.line, job.error or flagged_text(seeds))
