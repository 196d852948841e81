"""Generating a batch on Ray Data, with a pipeline in each actor."""

import dataclasses
import importlib.util
import json
import logging
import os
import pickle
import re
import site
import socket
import tempfile
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ortdiffusion import Pipeline
from ortdiffusion.batch.tasks import (
    GROUP_SIZE,
    BatchPlan,
    Outcome,
    Task,
    generate_tasks,
    saved_files,
)
from ortdiffusion.errors import (
    GenerationError,
    InputError,
    OrtDiffusionError,
    SetupError,
    first_line,
    install_command,
)
from ortdiffusion.files import PARTIAL_FILES, writing_to
from ortdiffusion.messages import Message, collecting, option, warn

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


def check_usable(address: str) -> None:
    if "://" in address:
        raise InputError("Ray Data can't run through Ray Client. Give the head's HOST:PORT.")
    if not all(map(importlib.util.find_spec, ("ray", "pyarrow", "pandas"))):
        raise SetupError(f"{option('ray')} needs Ray. Run {install_command('ray')}.", field="ray")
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
        namer = dataclasses.replace(plan.namer)  # without the hashes of every row's files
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
        raise SetupError(f"Ray has no GPU for {provider}. Use {option('provider', 'cpu')}.")
    cores = [int(node.get("CPU", 0)) for node in nodes]
    sizes = [threads] if threads else range(max(cores) if workers else _CORES_A_WORKER, 0, -1)
    for size in sizes:
        if (capacity := sum(count // size for count in cores)) >= (workers or 1):
            return workers or capacity, {"num_cpus": size}, size
    remedy = f"Lower {option('workers')} or {option('threads')}."
    raise SetupError(f"Ray has only {sum(cores)} cores. {remedy}")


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
