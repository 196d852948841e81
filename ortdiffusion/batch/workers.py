"""Generating a batch's images into their files: in this process, or in the actors of Ray Data."""

import importlib.util
import json
import logging
import os
import pickle
import re
import site
import socket
import tempfile
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from ortdiffusion import Pipeline, Request, Result
from ortdiffusion.batch.folder import is_whole
from ortdiffusion.batch.jobs import ImageNamer, ModelState, flag_name, image_names, image_seeds
from ortdiffusion.errors import (
    FlaggedError,
    GenerationError,
    InputError,
    ModelError,
    OrtDiffusionError,
    SetupError,
    about,
    first_line,
    install_command,
)
from ortdiffusion.files import PARTIAL_FILES, stamp, writing_to
from ortdiffusion.messages import Message, collecting, option, warn
from ortdiffusion.options import ADD_ON_FIELDS

GROUP_SIZE = 8  # the most images that a kill can cost
_CHANGED = "Its LoRA, embedding or image changed while the batch ran. Run the command again."

LOCAL = "local"
# By our names and ONNX Runtime's, since the driver may lack the provider. An NPU is no GPU to Ray.
_TAKES_NO_GPU = re.compile(r"(cpu|openvino(.?npu)?|qnn)(executionprovider)?", re.IGNORECASE)
_NEEDS_GPU = re.compile(r"cuda|tensorrt|migraphx|rocm", re.IGNORECASE)
_CORES_A_WORKER = 8
_CONNECT_SECONDS = 10
_MOST_BLOCKS = 5000
_MOST_ATTEMPTS = 3
_CRASHED = (
    f"Its worker died on each of {_MOST_ATTEMPTS} attempts, perhaps for lack of memory. Try a "
    f"smaller size, fewer {option('workers')} or {option('low_memory', True)}."
)
_HOME = ("HOME", "USERPROFILE")


class Task(NamedTuple):
    stem: str
    options: dict[str, Any]


class Outcome(NamedTuple):
    stem: str
    error: OrtDiffusionError | None
    files: Sequence[str] = ()  # for each image its name, or that of its flag


class BatchPlan(NamedTuple):
    """The pipeline's setup, the models and the folder that all tasks share."""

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


class RayWorker:
    """An actor that generates rows. If it dies, Ray starts another and hands it the same rows.

    Ray would do that for ever, so workers count each row's attempts in a file beside its image.
    """

    def __init__(self, plan: BatchPlan, environment: dict[str, str]) -> None:
        os.environ.update(environment)
        self._plan, self._folder = plan, plan.folder
        self._pipeline: Pipeline | None = None

    def __call__(self, batch: dict[str, Any]) -> dict[str, list[bytes]]:
        """Return the tasks' outcomes, or the error that stops the batch, and the warnings."""
        warnings: list[Message] = []
        try:
            with collecting(warnings):
                outcomes: Any = list(self._generate([Task(*json.loads(t)) for t in batch["item"]]))
        except OrtDiffusionError as error:  # Ray would wrap it in pages of traceback
            outcomes = error
        return {"reply": [pickle.dumps((outcomes, warnings))]}

    def _generate(self, tasks: list[Task]) -> Iterator[Outcome]:
        if not self._folder.is_dir():
            raise SetupError(
                f"A worker can't see {self._folder}. Use a folder that all machines share."
            )
        untried = []
        for task in tasks:
            if None not in (files := list(saved_files(task, self._folder))):
                yield Outcome(task.stem, None, list(filter(None, files)))
            elif not (tally := self._tally(task)).exists():
                untried.append(task)
            elif tally.stat().st_size < _MOST_ATTEMPTS:
                yield from self._attempt([task])  # alone, to learn which of a group is at fault
            else:
                yield Outcome(task.stem, GenerationError(_CRASHED))
        yield from self._attempt(untried)

    def _attempt(self, tasks: list[Task]) -> list[Outcome]:
        with writing_to(self._folder):
            for task in tasks:
                with self._tally(task).open("ab") as file:
                    file.write(b".")
        self._pipeline = self._pipeline or Pipeline(**self._plan.setup)
        outcomes = list(generate_tasks(self._pipeline, tasks, self._plan))
        for task in tasks:
            self._tally(task).unlink(missing_ok=True)
        return outcomes

    def _tally(self, task: Task) -> Path:
        """Return the file that has a byte for each unfinished attempt. A batch clears these."""
        return self._folder / PARTIAL_FILES.replace("*", task.stem)


@about("ray")
def check_cluster(address: str) -> None:
    if "://" in address:
        raise InputError("Ray Data can't run through Ray Client. Give the head's HOST:PORT.")
    if not all(map(importlib.util.find_spec, ("ray", "pyarrow", "pandas"))):
        raise SetupError(f"{option('ray')} needs Ray. Run {install_command('ray')}.")
    host, _, port = address.rpartition(":")
    try:
        if host:  # Ray itself would retry for many minutes
            socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
    except (OSError, ValueError, OverflowError) as error:
        raise _unreachable(address, error) from error


def generate_on_ray(
    address: str, workers: int | None, plan: BatchPlan, tasks: Sequence[Task]
) -> Generator[Outcome, None, None]:
    environment = {n: os.environ[n] for n in _HOME if n in os.environ and address == LOCAL}
    with _connected(address) as ray:
        count, resources, threads = _plan_workers(ray, workers, plan.setup)
        setup = plan.setup | {"threads": threads}
        namer = replace(plan.namer)  # without the hashes of every row's files
        items = [json.dumps(task) for task in tasks]
        dataset = ray.data.from_items(items, override_num_blocks=min(len(items), _MOST_BLOCKS))
        replies = dataset.map_batches(
            RayWorker,
            fn_constructor_args=(plan._replace(setup=setup, namer=namer), environment),
            batch_size=GROUP_SIZE if setup.get("low_memory") else 1,
            compute=ray.data.ActorPoolStrategy(size=min(count, len(items))),
            **resources,
        )
        for row in replies.iter_rows():
            outcomes, warnings = pickle.loads(row["reply"])
            for warning in warnings:
                warn(warning.template, warning.field)
            if isinstance(outcomes, OrtDiffusionError):
                raise outcomes
            yield from outcomes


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


def _unreachable(address: str, error: Exception) -> OrtDiffusionError:
    return SetupError(f"Can't reach Ray at {address}: {first_line(error)}. Check the cluster.")


def _plan_workers(
    ray: Any, workers: int | None, setup: dict[str, Any]
) -> tuple[int, dict[str, float], int | None]:
    """Return how many workers to start, what each reserves, and its threads."""
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    provider, threads = setup.get("provider", "auto"), setup.get("threads")
    gpus = int(sum(node.get("GPU", 0) for node in nodes))
    if gpus and not _TAKES_NO_GPU.fullmatch(provider):
        count = workers or gpus
        return count, {"num_gpus": 1 / -(-count // gpus), "num_cpus": 0}, threads
    if _NEEDS_GPU.search(provider):
        remedy = f"Use {option('provider', 'cpu')}."
        raise SetupError(f"Ray has no GPU for {provider}. {remedy}", field="provider")
    cores = [int(node.get("CPU", 0)) for node in nodes]
    sizes = [threads] if threads else range(max(cores) if workers else _CORES_A_WORKER, 0, -1)
    for size in sizes:
        if (capacity := sum(count // size for count in cores)) >= (workers or 1):
            return workers or capacity, {"num_cpus": size}, size
    remedy = f"Lower {option('workers')} or {option('threads')}."
    raise SetupError(
        f"Ray has only {sum(cores)} cores. {remedy}", field="workers" if workers else "threads"
    )


@contextmanager
def _connected(address: str) -> Iterator[Any]:
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    os.environ.setdefault("RAY_BACKEND_LOG_LEVEL", "fatal")  # its notices would reach the terminal
    if address == LOCAL:  # listen on loopback alone, on every system
        os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    import ray
    import ray.data

    context = ray.data.DataContext.get_current()
    context.enable_progress_bars = context.print_on_execution_start = False
    logging.getLogger("ray.data").setLevel(logging.ERROR)
    if ray.is_initialized():  # the application's own
        yield ray
        return
    with tempfile.TemporaryDirectory() as home:
        try:
            with _environment(_quiet_home(Path(home)) if address == LOCAL else {}):
                local = {"include_dashboard": False} if address == LOCAL else {}
                ray.init(address, logging_level=logging.ERROR, log_to_driver=False, **local)
        except (ConnectionError, ValueError) as error:
            raise _unreachable(address, error) from error
        try:
            yield ray
        finally:
            ray.shutdown()


def _quiet_home(home: Path) -> dict[str, str]:
    # Even with usage reports off, Ray asks the clouds' metadata services unless it finds this.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    return dict.fromkeys(_HOME, str(home)) | {"PYTHONUSERBASE": site.getuserbase()}


@contextmanager
def _environment(changes: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in changes if name in os.environ}
    os.environ.update(changes)
    try:
        yield
    finally:
        for name in changes:
            del os.environ[name]
        os.environ.update(before)
