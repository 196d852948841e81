"""The export's runs on ONNX Runtime, each in a process that can't import torch.

That shows that the export needs no torch, and returns all of its memory when it ends.
"""

import collections
import logging
import logging.handlers
import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, ParamSpec, TypeVar, cast

import numpy as np

from ortdiffusion import errors
from ortdiffusion.arrays import Tensors
from ortdiffusion.export.reference import ProgressLog
from ortdiffusion.files import written_whole
from ortdiffusion.manifest import VAE_ENCODER, VALIDATION_IMAGE
from ortdiffusion.messages import Message, option
from ortdiffusion.request import Request
from ortdiffusion.runtime.engine.providers import PROVIDERS
from ortdiffusion.runtime.engine.selection import onnxruntime, open_session
from ortdiffusion.runtime.inspector import Inspector

log = logging.getLogger(__name__)

P = ParamSpec("P")
T = TypeVar("T")

_START = """
import pickle, sys
sys.modules.update(dict.fromkeys(["torch", "transformers", "diffusers"]))
sys.path[:] = pickle.load(sys.stdin.buffer)
pickle.load(sys.stdin.buffer)()
"""
_DONE = "ortdiffusion-done"  # starts a line of the process's output, with the share that is done


def run_without_torch(scratch: Path, task: Callable[P, T], *args: P.args, **named: P.kwargs) -> T:
    """Call one of this module's tasks. Its warnings and its error come back whole."""
    reply, output = scratch / "reply.pickle", scratch / "worker.log"
    reply.unlink(missing_ok=True)
    command, pipe = [sys.executable, "-P", "-c", _START], subprocess.PIPE
    with (
        output.open("wb") as file,
        subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=file) as child,
    ):
        assert child.stdin is not None and child.stdout is not None
        pickle.dump(sys.path, child.stdin)
        pickle.dump(partial(_serve, partial(task, *args, **named), reply), child.stdin)
        child.stdin.flush()
        progress = ProgressLog("On ONNX Runtime")
        for line in child.stdout:
            if line.startswith(_DONE.encode()):
                progress.reach(float(line.split()[1]))
        child.wait()
    if not reply.exists():
        said = output.read_text(errors="replace").strip().splitlines()[-1:]
        raise errors.ExportError(
            f"ONNX Runtime's process ended with status {child.returncode} {said or ''}. That most "
            "often means too little memory or free disk space, so free some. If it was the "
            f"validation that ran out, {option('validate', 'none')} leaves that out."
        )
    result, warnings = pickle.loads(reply.read_bytes())
    for warning in dict.fromkeys(warnings):
        log.warning(warning)
    if isinstance(result, errors.OrtDiffusionError):
        raise result
    return cast(T, result)


def run_cases(
    folder: Path,
    provider: str,
    cases: list[Any],
    request: dict[str, Any] | None,
    to: Path,
    kernels: bool = True,
) -> None:
    """Run each case's inputs, and generate the validation image. Save the results in `to`."""
    model = Inspector(folder, provider, kernels=kernels)
    steps = request["steps"] if request else 0

    def report(runs: float) -> None:
        _report(runs / (steps + len(cases)))

    if request is not None:
        result = model.generate(Request(**request), report)
        result.save(folder / VALIDATION_IMAGE)
        np.save(to / "latents.npy", result.latents)
    for number, case in enumerate(cases):
        outputs = model.run(case["part"], load_tensors(case["inputs"]), case["file"])
        np.savez(to / f"outputs-{number}.npz", allow_pickle=False, **outputs)
        report(steps + number + 1)


def record(
    folder: Path, provider: str, requests: list[dict[str, Any]], parts: list[str], to: Path
) -> list[dict[str, int]]:
    """Generate each request, saving the inputs of every run of `parts` as `to/PART/NUMBER.npz`.

    Return, for each request with an add-on, how many runs of each part were saved by its end.
    """
    counts: collections.Counter[str] = collections.Counter()

    def save(graph: Path, inputs: dict[str, Any]) -> None:
        part = graph.parent.name
        if part in parts:
            (to / part).mkdir(parents=True, exist_ok=True)
            np.savez(to / part / f"{counts[part]:05}.npz", **inputs)
            counts[part] += 1

    model = Inspector(folder, provider, save)
    totals: list[dict[str, int]] = []
    for fields in requests:
        if model.manifest.parts.keys().isdisjoint(parts):
            model.denoise(Request(**fields))
            totals.append(dict(counts))
            _report(len(totals) / len(requests))
            continue
        if all(model.manifest.parts[part].role == "prompt" for part in parts):
            for part in parts:
                model.encode_prompt(part, fields["prompt"])
            continue
        image = model.generate(Request(**fields)).image
        if VAE_ENCODER in parts:
            model.encode_image(image)
        for part in set(parts).intersection(model.manifest.with_role("filter")):
            model.check_image(part, image)
        for part in set(parts).intersection(model.manifest.with_role("vision")):
            model.see_image(part, image)
    return totals


def generate(folder: Path, provider: str, requests: list[dict[str, Any]], to: list[Path]) -> None:
    model = Inspector(folder, provider)
    for fields, path in zip(requests, to, strict=True):
        model.generate(Request(**fields)).image.save(path)


def check_fit(folder: Path, provider: str, add_on: Path) -> None:
    """Raise unless the model can take this add-on. No graph is loaded."""
    Inspector(folder, provider).check_takes(add_on)


def largest_outputs(graph: Path, inputs: list[Path]) -> list[float]:
    """Return the element-wise maximum of a graph's only output, over these saved inputs."""
    ort = onnxruntime()
    options = ort.SessionOptions()
    # As written and in order: every value must exist, and be freed once it is measured.
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.execution_order = ort.ExecutionOrder.PRIORITY_BASED
    options.enable_mem_pattern = False
    options.add_session_config_entry("session.disable_prepacking", "1")
    session = open_session(str(graph), PROVIDERS["cpu"], options)
    outputs = [session.run(None, load_tensors(path))[0] for path in inputs]
    return list(map(float, np.max(outputs, 0)))


def load_tensors(path: Path) -> Tensors:
    with np.load(path) as archive:
        return dict(archive)


def _report(share: float) -> None:
    print(f"\n{_DONE} {share}", flush=True)


def _serve(task: Callable[[], object], reply: Path) -> None:
    """Do the task in the child process, and write its result or error, and its warnings."""

    def end_with_parent() -> None:
        os.read(0, 1)
        os._exit(1)

    if sys.platform != "win32":  # there, a blocked read of stdin stalls the loading of libraries
        threading.Thread(target=end_with_parent, daemon=True).start()
    logged = logging.handlers.BufferingHandler(capacity=sys.maxsize)
    logged.setLevel(logging.WARNING)
    logging.getLogger("ortdiffusion").addHandler(logged)
    try:
        result = task()
    except (OSError, errors.WriteError) as error:
        result = errors.ExportError(f"{error.__cause__ or error}. Check the free disk space.")
    except errors.OrtDiffusionError as error:
        result = error
    warnings = [r.msg if isinstance(r.msg, Message) else r.getMessage() for r in logged.buffer]
    with written_whole(reply) as file:  # on a full disk there is none, and the parent says so
        pickle.dump((result, warnings), file)
