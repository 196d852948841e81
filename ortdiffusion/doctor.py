"""`ortdiffusion doctor`: the versions and hardware that a bug report needs, then each provider.

A provider may crash or hang, so its checks run as `python -m ortdiffusion.doctor PROVIDER FOLDER
SECONDS`. That process writes each finding to FOLDER as soon as it has it.
"""

import faulthandler
import importlib.metadata
import logging
import os
import pickle
import platform
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from ortdiffusion import Pipeline, Request, __version__
from ortdiffusion.arrays import Array, psnr, relative_error
from ortdiffusion.errors import OrtDiffusionError, first_line, install_command, size_text
from ortdiffusion.export import LIBRARIES
from ortdiffusion.files import CACHE_VARIABLE, without_folders, written_whole
from ortdiffusion.manifest import VALIDATION_IMAGE
from ortdiffusion.messages import Message, as_flag, worded
from ortdiffusion.runtime import kernels
from ortdiffusion.runtime.engine import machine, providers, selection
from ortdiffusion.runtime.engine.providers import AUTO_ORDER, PROVIDERS, Provider
from ortdiffusion.runtime.kernels.modes import Library
from ortdiffusion.runtime.library import DEMO, DEMO_FOLDER, local_exports

_STORED_IMAGE = DEMO_FOLDER / VALIDATION_IMAGE
_SMALL = {"width": 72, "height": 56, "steps": 10}
CHECKS: dict[str, dict[str, Any]] = {
    "image": {"prompt": "Draw a dog", "seed": 0},  # the request of the stored image
    # The same shapes with other values, which a replay or a buffer that went stale would miss.
    "second image": {"prompt": "Draw a rocket", "seed": 1, "steps": 4},
    # Another size, with results that are kept for several steps.
    "--fast": {"prompt": "Draw a cat", "seed": 2, "fast": True, **_SMALL},
    "img2img": {"prompt": "Draw a fox", "seed": 3, "image": _STORED_IMAGE, **_SMALL, "steps": 4},
}
STARTING, KERNELS, CLOSING = "starting", "kernels", "closing"
_COMPILING_SECONDS = 300  # further time for the kernels
_FINDINGS_FILE, _WATCHDOG_FILE = "findings", "watchdog"
WORKS, NOT_STARTED = "works", "doesn't start"
REFERENCE = "cpu"
# The largest error of the latents and the least PSNR, in fp32 and for a provider that rounds.
_EXACT, _ROUNDED = (1e-3, 55), (0.05, 30)
_DECORATION = re.compile(r"\x1b\[[\d;]*m|\0|\d{4}-\d\d-\d\d [\d:.]+ ")
_LAST_LINES = 6
_PROVIDER_PACKAGES = re.compile(
    r"onnxruntime|windowsml|openvino|tensorrt|nvidia.(cudnn|cuda.runtime)", re.IGNORECASE
)


@dataclass
class Findings:
    """A provider's results. Its process fills them in, and `judge` adds the summary and rows."""

    summary: str = ""
    doing: str | None = STARTING  # or a check's name; None at the end
    start_error: str | None = None  # why it didn't start
    ort_name: str = ""
    rounds: bool = False
    is_automatic: bool = False
    details: list[tuple[str, str]] = field(default_factory=list)  # its devices and features
    # The latents and pixels of each check that gave an image, and the seconds that it took.
    images: dict[str, tuple[Array, Array]] = field(default_factory=dict)
    seconds: dict[str, float] = field(default_factory=dict)
    errors: dict[str, str] = field(default_factory=dict)  # of the others
    faults: list[str] = field(default_factory=list)  # that no image shows
    notes: list[str] = field(default_factory=list)
    # How many nodes of each operator each of ONNX Runtime's providers got.
    nodes: dict[str, Counter[str]] = field(default_factory=dict)

    @classmethod
    def read(cls, folder: Path) -> "Findings":
        path = folder / _FINDINGS_FILE
        return cls(**pickle.loads(path.read_bytes())) if path.exists() else cls()

    def write(self, folder: Path) -> None:
        with written_whole(folder / _FINDINGS_FILE) as file:
            file.write(pickle.dumps(vars(self)))


def diagnose(chosen: Sequence[str], seconds: float, show: Callable[[str, str], None]) -> bool:
    """Show each row, and return whether all is well. With none `chosen`, check all installed.

    A wheel offers providers for hardware that the machine lacks, so one that doesn't start is a
    fault only if it was chosen.
    """
    for label, text in _describe_machine():
        show(label, text)
    installed = selection.installed_providers()
    names = [selection.name_of(name) for name in chosen] or installed
    results = {}
    with tempfile.TemporaryDirectory(prefix="ortdiffusion-", ignore_cleanup_errors=True) as scratch:
        for name in dict.fromkeys((REFERENCE, *names)):
            results[name] = findings = judge(name, Path(scratch), seconds)
            show(f"Provider {name}", findings.summary)
            for label, text in findings.details:
                show(f"  {label}", anonymised(text))
    if not chosen:
        show("Not installed", ", ".join(n for n in PROVIDERS if n not in installed))
        show("Test image", _describe_auto(results))
    harmless = (WORKS,) if chosen else (WORKS, NOT_STARTED)
    summaries = [findings.summary for findings in results.values()]
    return summaries[0] == WORKS and all(summary in harmless for summary in summaries)


def judge(name: str, scratch: Path, seconds: float) -> Findings:
    """Run a provider's checks. The CPU's must have run first, in the same `scratch` folder."""
    folder = scratch / name
    status, printed = _check_in_subprocess(name, folder, seconds)
    findings = Findings.read(folder)
    reference = None if name == REFERENCE else Findings.read(scratch / REFERENCE)
    details, faults = findings.details, findings.faults
    for check in CHECKS:
        if check in findings.seconds:
            fault, figures = _compare(check, findings, reference)
            details.append((check, f"{fault or 'ok'}: {figures}, {findings.seconds[check]:.1f} s"))
            faults += [fault] if fault else []
        elif check in findings.errors:
            details.append((check, f"fails: {findings.errors[check]}"))
            faults.append("fails")
    if findings.nodes and findings.ort_name not in findings.nodes:
        faults.append("leaves all its work to the CPU")
    if reference:
        details += _placement(findings)
    details += [("note", note) for note in findings.notes]

    summary = ", ".join(dict.fromkeys(faults)) or WORKS
    if findings.start_error:
        summary = NOT_STARTED
        details.append(("cause", findings.start_error))
    if status != 0 or findings.doing:
        summary = f"{_ending(status, seconds)} at: {findings.doing or CLOSING}"
    if summary != WORKS and (findings.errors or not findings.seconds or status != 0):
        details += [("printed", line) for line in _last_lines(printed)]
    return replace(findings, summary=summary)


def anonymised(text: str) -> str:
    """Cut each path down to its last name: its folders may name the user, or their work."""
    # A path that is one of these may end in the user's name.
    known = (Path(sys.prefix), Path(__file__).parent, Path.cwd(), Path.home())
    for folder in sorted(known, key=lambda folder: -len(folder.parts)):
        if folder.name:
            plain = f"{folder.anchor}...".replace("\\", "/")
            text = re.sub(rf"(?<![\w/.]){re.escape(str(folder))}(?!\w)", plain, text)
    return without_folders(text, mark=".../")


class _LogReader(logging.Handler):
    """A handler that collects the runtime's notes, and where it placed the nodes."""

    def __init__(self, findings: Findings) -> None:
        super().__init__()
        self._findings = findings

    def emit(self, record: logging.LogRecord) -> None:
        nodes, notes = self._findings.nodes, self._findings.notes
        for name, counts in getattr(record, "nodes", {}).items():
            nodes[name] = nodes.get(name, Counter()) + counts
        template = record.msg.template if isinstance(record.msg, Message) else record.getMessage()
        if record.levelno >= logging.INFO and (note := worded(template, as_flag)) not in notes:
            notes.append(note)


def _run_checks(name: str, folder: Path, seconds: float) -> None:
    findings = Findings()
    watchdog = os.open(folder / _WATCHDOG_FILE, os.O_WRONLY)

    def begin(doing: str | None) -> None:
        findings.doing = doing
        findings.write(folder)
        limit = seconds + _COMPILING_SECONDS * (doing == KERNELS)
        faulthandler.dump_traceback_later(limit, exit=True, file=watchdog)  # it needs no GIL

    logging.getLogger("ortdiffusion").addHandler(_LogReader(findings))
    logging.getLogger("ortdiffusion").setLevel(logging.DEBUG)
    begin(STARTING)
    try:
        pipeline = Pipeline(DEMO, provider=name)
    except OrtDiffusionError as error:
        findings.start_error = worded(error.template, as_flag)
    else:
        with pipeline:
            _describe(selection.find_provider(name), findings)
            for check in CHECKS:
                begin(check)
                _run_check(pipeline, check, findings)
            if name == REFERENCE:
                begin(KERNELS)
                _check_kernels(findings)
            begin(CLOSING)
    begin(None)


def _describe(provider: Provider, findings: Findings) -> None:
    findings.ort_name, findings.rounds = provider.ort_name, provider.rounds
    findings.is_automatic = selection.is_automatic(provider)
    if provider.plugin:
        ort = selection.onnxruntime()
        for found in providers.devices(ort, provider.ort_name, provider.hardware):
            device, description = found.device, found.device.metadata.get("Description", "")
            text = f"{device.type.name} {device.vendor} {description}"
            findings.details.append(("device", text.strip()))
    features = {
        "device buffers": provider.device,
        "replays": provider.capture,  # a note tells if they are given up
        "static shapes": provider.static_shapes,
    }
    if used := [name for name, is_used in features.items() if is_used]:
        findings.details.append(("runs with", ", ".join(used)))


def _run_check(pipeline: Pipeline, check: str, findings: Findings) -> None:
    start = time.perf_counter()
    try:
        result = pipeline.generate(Request(**CHECKS[check]))
    except Exception as error:  # the other checks may still tell something
        template = error.template if isinstance(error, OrtDiffusionError) else first_line(error)
        findings.errors[check] = worded(template, as_flag)
    else:
        findings.images[check] = result.latents, np.asarray(result.image)
        findings.seconds[check] = time.perf_counter() - start


def _check_kernels(findings: Findings) -> None:
    """Say whether bf16 and int8 run on the CPU kernels, and compare those with plain operators."""
    try:
        instructions, reason = min(map(kernels.loaded, Library), key=lambda c: bool(c.instructions))
    except OrtDiffusionError as error:
        instructions, reason = None, error.template
        findings.faults.append("fails")
    if not instructions:
        findings.details.append(
            (KERNELS, f"not used, so bf16 and int8 take the plain graph. {reason}")
        )
        return
    from ortdiffusion.runtime.kernels.check import FORMATS, error_of

    errors = {name: (error_of(instructions, n), most) for n, (name, most) in FORMATS.items()}
    figures = ", ".join(f"{name} off by {error:.1%}" for name, (error, _) in errors.items())
    if all(error <= most for error, most in errors.values()):
        findings.details.append((KERNELS, f"ok with {instructions.name}: {figures}"))
    else:
        text = f"wrong with {instructions.name}: {figures}. Use --no-kernels."
        findings.details.append((KERNELS, text))
        findings.faults.append("has wrong kernels")


def _check_in_subprocess(name: str, folder: Path, seconds: float) -> tuple[int | None, str]:
    """Run the checks, and return the exit status, or None for a hang, and what was printed."""
    folder.mkdir()
    (folder / _WATCHDOG_FILE).touch()  # stays empty unless a check hangs
    command = [sys.executable, "-P", "-m", __name__, name, str(folder), str(seconds)]
    # The kernels that are checked are those in the user's own cache.
    status, cache = None, {} if name == REFERENCE else {CACHE_VARIABLE: str(folder / "cache")}
    # Each check has its own watchdog. This limit is for a process that even that can't end.
    with (folder / "printed").open("wb") as output, suppress(subprocess.TimeoutExpired):
        status = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            env=os.environ | cache,
            timeout=60 + _COMPILING_SECONDS + seconds * (len(CHECKS) + 4),
        ).returncode
    hangs = (folder / _WATCHDOG_FILE).stat().st_size > 0
    return None if hangs else status, (folder / "printed").read_text(errors="replace")


def _compare(check: str, findings: Findings, reference: Findings | None) -> tuple[str | None, str]:
    """Return what is wrong with an image, if anything, and the figures."""
    most_error, least_psnr = _ROUNDED if findings.rounds else _EXACT
    latents, pixels = findings.images[check]
    if reference is None:
        if check != next(iter(CHECKS)):
            return None, "generated"
        with Image.open(_STORED_IMAGE) as stored:
            likeness = psnr(pixels, stored)
        fault = None if likeness >= least_psnr else "wrong"
        return fault, f"{likeness:.0f} dB against the stored image"
    if check not in reference.images:
        return "unproven", "the CPU generated nothing to compare it with"
    right_latents, right_pixels = reference.images[check]
    error, likeness = relative_error(latents, right_latents), psnr(pixels, right_pixels)
    fault = None if error <= most_error and likeness >= least_psnr else "wrong"
    return fault, f"{likeness:.0f} dB against the CPU, latents off by {error:.1e}"


def _placement(findings: Findings) -> Iterator[tuple[str, str]]:
    total = sum(counts.total() for counts in findings.nodes.values())
    for provider, counts in findings.nodes.items():
        share = f"{counts.total():,} of {total:,} on {provider}"
        if provider != findings.ort_name:
            commonest = counts.most_common(8)
            share += f" ({', '.join(f'{count} {operator}' for operator, count in commonest)})"
        yield "nodes", share


def _ending(status: int | None, seconds: float) -> str:
    if status is None:
        return f"hangs (stopped after {seconds:g} s)"
    with suppress(ValueError):
        return f"crashes ({signal.Signals(-status).name})"
    return f"crashes (exit status {status if status < 256 else hex(status)})"  # Windows' codes


def _last_lines(printed: str) -> list[str]:
    """Return the end of the output, without colours and times."""
    plain = _DECORATION.sub("", printed)
    return list(dict.fromkeys(filter(None, map(str.strip, plain.splitlines()))))[-_LAST_LINES:]


def _describe_auto(results: dict[str, Findings]) -> str:
    usable = (name for name in AUTO_ORDER if name in results)
    name = next((name for name in usable if results[name].is_automatic), REFERENCE)
    if results[name].summary != WORKS:
        return f"--provider auto takes {name}, which is faulty. Name one that works."
    seconds = results[name].seconds[next(iter(CHECKS))]
    return f"generated on {name}, which --provider auto takes, in {seconds:.1f} s"


def _describe_machine() -> Iterator[tuple[str, str]]:
    python = f"Python {platform.python_version()}"
    yield "ortdiffusion", f"{__version__}, {python}, {platform.platform()}"
    threads = machine.usable_threads() or os.cpu_count()
    yield "Processor", f"{machine.processor_name()}, {threads} threads"
    yield "Instructions", ", ".join(machine.instruction_sets()) or "none that are known"
    yield "Precision", "{} suits this CPU. {}".format(*machine.suited_precision())
    for card in _nvidia_cards():
        yield "NVIDIA card", card
    yield "Free memory", size_text(machine.free_host_memory())
    yield "Models", f"{len(local_exports())} exported"
    try:
        yield "Export", ", ".join(f"{n} {importlib.metadata.version(n)}" for n in LIBRARIES)
    except importlib.metadata.PackageNotFoundError:
        yield "Export", f"not installed; run {install_command('export')}"
    packages = (package.metadata for package in importlib.metadata.distributions())
    versions = {f"{package['Name']} {package['Version']}" for package in packages}
    yield "Packages", ", ".join(sorted(filter(_PROVIDER_PACKAGES.match, versions))) or "none"
    yield "ONNX Runtime", selection.onnxruntime().__version__
    is_off = os.environ.get("ORT_DISABLE_TELEMETRY") == "1"
    yield "Telemetry", "off" if is_off else "on, by your setting"


def _nvidia_cards() -> list[str]:
    fields = "name,memory.total,driver_version"
    query = ["nvidia-smi", f"--query-gpu={fields}", "--format=csv,noheader"]
    try:
        printed = subprocess.run(query, capture_output=True, text=True, timeout=10).stdout
    except (OSError, subprocess.TimeoutExpired):
        return []
    return [re.sub(r", ([\d.]+)$", r", driver \1", line) for line in printed.strip().splitlines()]


if __name__ == "__main__":
    _run_checks(sys.argv[1], Path(sys.argv[2]), float(sys.argv[3]))
