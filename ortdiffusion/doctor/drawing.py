"""Drawing the checks' pictures on one provider, in a process that may crash or hang.

Run as `python -m ortdiffusion.doctor.drawing PROVIDER FOLDER SECONDS`. What it finds is in FOLDER
as soon as it is known.
"""

import collections
import dataclasses
import faulthandler
import json
import logging
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from ortdiffusion.errors import OrtDiffusionError, first_line
from ortdiffusion.files import written_whole
from ortdiffusion.manifest import VALIDATION_IMAGE
from ortdiffusion.runtime.engine import providers, selection
from ortdiffusion.runtime.engine.providers import Provider
from ortdiffusion.runtime.library import DEMO, DEMO_FOLDER
from ortdiffusion.runtime.pipeline import Pipeline

STORED_PICTURE = DEMO_FOLDER / VALIDATION_IMAGE
_SMALL = {"width": 72, "height": 56, "steps": 10}
CHECKS: dict[str, dict[str, Any]] = {
    "picture": {"prompt": "Draw a dog", "seed": 0},  # the request of the stored picture
    # The same shapes with other values, which a replay or a buffer that went stale would miss.
    "second picture": {"prompt": "Draw a rocket", "seed": 1, "steps": 4},
    # Another size, with results that are kept for several steps.
    "--fast": {"prompt": "Draw a cat", "seed": 2, "fast": True, **_SMALL},
    "img2img": {"prompt": "Draw a fox", "seed": 3, "image": STORED_PICTURE, **_SMALL, "steps": 4},
}
STARTING, CLOSING = "starting", "closing"
_FINDINGS_FILE = "findings.json"


@dataclass
class Findings:
    doing: str | None = STARTING  # or a check's name; None at the end
    start_error: str | None = None  # why it didn't start
    ort_name: str = ""
    rounds: bool = False
    is_automatic: bool = False
    devices: list[str] = field(default_factory=list)
    features: list[str] = field(default_factory=list)
    seconds: dict[str, float] = field(default_factory=dict)  # of each check that gave a picture
    errors: dict[str, str] = field(default_factory=dict)  # of the others
    notes: list[str] = field(default_factory=list)
    # How many nodes of each operator each of ONNX Runtime's providers got.
    nodes: dict[str, dict[str, int]] = field(default_factory=dict)

    @classmethod
    def read(cls, folder: Path) -> "Findings":
        path = folder / _FINDINGS_FILE
        return cls(**json.loads(path.read_bytes())) if path.exists() else cls()

    def write(self, folder: Path) -> None:
        with written_whole(folder / _FINDINGS_FILE) as file:
            file.write(json.dumps(dataclasses.asdict(self)).encode())


def picture_file(folder: Path, check: str) -> Path:
    return folder / f"{list(CHECKS).index(check)}.npz"


class _LogReader(logging.Handler):
    """A handler that collects the runtime's notes, and where it placed the nodes."""

    def __init__(self, findings: Findings) -> None:
        super().__init__()
        self._findings = findings

    def emit(self, record: logging.LogRecord) -> None:
        nodes, notes = self._findings.nodes, self._findings.notes
        for name, counts in getattr(record, "nodes", {}).items():
            nodes[name] = dict(collections.Counter(nodes.get(name)) + counts)
        if record.levelno >= logging.INFO and record.getMessage() not in notes:
            notes.append(record.getMessage())


def draw(name: str, folder: Path, seconds: float) -> None:
    findings = Findings()

    def begin(doing: str | None) -> None:
        findings.doing = doing
        findings.write(folder)
        faulthandler.dump_traceback_later(seconds, exit=True)  # its thread needs no GIL

    logging.getLogger("ortdiffusion").addHandler(_LogReader(findings))
    logging.getLogger("ortdiffusion").setLevel(logging.DEBUG)
    begin(STARTING)
    try:
        pipeline = Pipeline(DEMO, provider=name)
    except OrtDiffusionError as error:
        findings.start_error = str(error)
    else:
        with pipeline:
            _describe(selection.find_provider(name), findings)
            for check in CHECKS:
                begin(check)
                _draw_check(pipeline, check, folder, findings)
            begin(CLOSING)
    begin(None)


def _describe(provider: Provider, findings: Findings) -> None:
    findings.ort_name, findings.rounds = provider.ort_name, provider.rounds
    findings.is_automatic = selection.is_automatic(provider)
    features = {
        "device buffers": provider.device,
        "replays": provider.capture,  # a note tells if they are given up
        "static shapes": provider.static_shapes,
    }
    findings.features = [name for name, is_used in features.items() if is_used]
    if provider.plugin:
        for each in providers.devices(
            selection.onnxruntime(), provider.ort_name, provider.hardware
        ):
            words = (each.device.type.name, each.device.vendor)
            description = each.device.metadata.get("Description", "")
            findings.devices.append(" ".join((*words, description)).strip())


def _draw_check(pipeline: Pipeline, check: str, folder: Path, findings: Findings) -> None:
    options, start = dict(CHECKS[check]), time.perf_counter()
    try:
        result = pipeline.generate(options.pop("prompt"), **options)
    except Exception as error:  # the other checks may still tell something
        findings.errors[check] = first_line(error)
    else:
        pixels = np.asarray(result.image)
        np.savez(picture_file(folder, check), latents=result.latents, pixels=pixels)
        findings.seconds[check] = time.perf_counter() - start


if __name__ == "__main__":
    draw(sys.argv[1], Path(sys.argv[2]), float(sys.argv[3]))
