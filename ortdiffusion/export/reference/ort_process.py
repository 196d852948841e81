"""The export's runs on ONNX Runtime, each in a process that can't import torch.

That shows that the export needs no torch, and returns all of its memory when it ends.
"""

import collections
import json
import logging
import os
import subprocess
import sys
import threading
from pathlib import Path
from typing import Any

import numpy as np

from ortdiffusion import errors
from ortdiffusion.arrays import Tensors
from ortdiffusion.export.progress import Progress
from ortdiffusion.manifest import VAE_ENCODER, VALIDATION_IMAGE
from ortdiffusion.runtime import Request
from ortdiffusion.runtime.engine.providers import PROVIDERS
from ortdiffusion.runtime.engine.selection import onnxruntime, open_session
from ortdiffusion.runtime.inspector import Inspector

_START = """
import json, sys
sys.modules.update(dict.fromkeys(["torch", "transformers", "diffusers"]))
job = json.loads(sys.stdin.readline())
sys.path[:] = job["path"]
from ortdiffusion.export.reference.ort_process import serve
serve(job)
"""
_DONE = "ortdiffusion-done"  # starts a line of the process's output, with the share that is done


def run_without_torch(task: str, scratch: Path, **arguments: Any) -> Any:
    """Call one of this module's tasks. Arguments and results are JSON, with paths as text."""
    reply, output = scratch / "reply.json", scratch / "worker.log"
    reply.unlink(missing_ok=True)
    job = {"task": task, "arguments": arguments, "reply": reply, "path": sys.path}
    command, pipe = [sys.executable, "-P", "-c", _START], subprocess.PIPE
    with (
        output.open("wb") as log,
        subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=log) as child,
    ):
        assert child.stdin is not None and child.stdout is not None
        child.stdin.write(json.dumps(job, default=os.fspath).encode() + b"\n")
        child.stdin.flush()
        progress = Progress("On ONNX Runtime")
        for line in child.stdout:
            if line.startswith(_DONE.encode()):
                progress.reach(float(line.split()[1]))
        child.wait()
    if not reply.exists():
        said = output.read_text(errors="replace").strip().splitlines()[-1:]
        raise errors.ExportError(
            f"ONNX Runtime's process ended with status {child.returncode} {said or ''}. That most "
            "often means too little memory or free disk space, so free some. If it was the "
            "validation that ran out, --validate none leaves that out."
        )
    answer = json.loads(reply.read_bytes())
    for warning in dict.fromkeys(answer["warnings"]):
        logging.getLogger(__name__).warning("%s", warning)
    if "error" in answer:
        raise getattr(errors, answer["kind"])(answer["error"])
    return answer["result"]


def serve(job: dict[str, Any]) -> None:
    def end_with_parent() -> None:
        os.read(0, 1)
        os._exit(1)

    if sys.platform != "win32":  # there, a blocked read of stdin stalls the loading of libraries
        threading.Thread(target=end_with_parent, daemon=True).start()
    warnings = _Warnings()
    logging.getLogger("ortdiffusion").addHandler(warnings)
    tasks: dict[str, Any] = {f.__name__: f for f in (validate, record, measure, draw, misfit)}
    try:
        answer = {"result": tasks[job["task"]](**job["arguments"])}
    except (OSError, errors.WriteError) as error:
        cause = error.__cause__ or error
        answer = {"error": f"{cause}. Check the free disk space.", "kind": "ExportError"}
    except errors.OrtDiffusionError as error:
        answer = {"error": str(error), "kind": type(error).__name__}
    Path(job["reply"]).write_text(json.dumps({**answer, "warnings": warnings.messages}))


class _Warnings(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.messages: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.messages.append(record.getMessage())


def validate(
    folder: str, provider: str, cases: list[dict[str, str]], request: dict[str, Any] | None, to: str
) -> None:
    """Run each case's inputs, and draw the validation image. Results are saved under `to`."""
    model = Inspector(Path(folder), provider)
    steps = request["steps"] if request else 0

    def report(runs: float) -> None:
        _report(runs / (steps + len(cases)))

    if request is not None:
        result = model.generate(Request(**request), report)
        result.save(Path(folder, VALIDATION_IMAGE))
        np.save(Path(to, "latents.npy"), result.latents)
    for number, case in enumerate(cases):
        outputs: dict[str, Any] = model.run(
            case["part"], load_tensors(case["inputs"]), case["file"]
        )
        np.savez(Path(to, f"outputs-{number}.npz"), **outputs)
        report(steps + number + 1)


def record(
    folder: str, provider: str, requests: list[dict[str, Any]], parts: list[str], to: str
) -> list[dict[str, int]]:
    """Draw each request, saving the inputs of every run of `parts` as `to/PART/NUMBER.npz`.

    Return, for each request with an add-on, how many runs of each part were saved by its end.
    """
    counts: collections.Counter[str] = collections.Counter()

    def save(graph: Path, inputs: dict[str, Any]) -> None:
        part = graph.parent.name
        if part in parts:
            Path(to, part).mkdir(parents=True, exist_ok=True)
            np.savez(Path(to, part, f"{counts[part]:05}.npz"), **inputs)
            counts[part] += 1

    model = Inspector(Path(folder), provider, save)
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


def draw(folder: str, provider: str, requests: list[dict[str, Any]], to: list[str]) -> None:
    model = Inspector(Path(folder), provider)
    for fields, path in zip(requests, to, strict=True):
        model.generate(Request(**fields)).image.save(path)


def misfit(folder: str, provider: str, add_on: str) -> str | None:
    """Return why the model can't take this add-on, if it can't. No graph is loaded."""
    try:
        Inspector(Path(folder), provider).check_takes(Path(add_on))
    except (errors.InputError, errors.ModelError) as error:
        return str(error)
    return None


def measure(graph: str, inputs: list[str]) -> list[float]:
    """Return the element-wise maximum of a graph's only output, over these saved inputs."""
    ort = onnxruntime()
    options = ort.SessionOptions()
    # As written and in order: every value must exist, and be freed once it is measured.
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.execution_order = ort.ExecutionOrder.PRIORITY_BASED
    options.enable_mem_pattern = False
    options.add_session_config_entry("session.disable_prepacking", "1")
    session = open_session(graph, PROVIDERS["cpu"], options)
    peaks: list[float] = np.max(
        [session.run(None, load_tensors(path))[0] for path in inputs], 0
    ).tolist()
    return peaks


def _report(share: float) -> None:
    print(f"\n{_DONE} {share}", flush=True)


def load_tensors(path: str | Path) -> Tensors:
    with np.load(path) as archive:
        return dict(archive)
