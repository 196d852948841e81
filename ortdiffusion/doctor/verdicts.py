"""Running a provider's checks in another process, and judging them against the CPU's."""

import collections
import os
import re
import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from ortdiffusion.arrays import Array, psnr, relative_error
from ortdiffusion.doctor import drawing
from ortdiffusion.doctor.drawing import CHECKS, STORED_PICTURE, Findings, picture_file
from ortdiffusion.runtime.engine.session_options import CACHE_VARIABLE

WORKS, NOT_STARTED = "works", "doesn't start"
REFERENCE = "cpu"
# The largest error of the latents and the least PSNR, in fp32 and for a provider that rounds.
_EXACT, _ROUNDED = (1e-3, 55), (0.05, 30)
_TIMED_OUT = "Timeout ("  # how faulthandler's report starts
_DECORATION = re.compile(r"\x1b\[[\d;]*m|\0|\d{4}-\d\d-\d\d [\d:.]+ ")
_LAST_LINES = 6


@dataclass(frozen=True)
class Verdict:
    summary: str
    details: list[tuple[str, str]]
    findings: Findings


def judge(name: str, scratch: Path, seconds: float) -> Verdict:
    """Run a provider's checks. The CPU's must have run first, in the same `scratch` folder."""
    folder = scratch / name
    status, printed = _draw_in_subprocess(name, folder, seconds)
    findings = Findings.read(folder)
    details = [("device", device) for device in findings.devices]
    if findings.features:
        details.append(("runs with", ", ".join(findings.features)))
    faults = []
    for check in CHECKS:
        if check in findings.seconds:
            fault, figures = _compare(name, check, scratch, findings.rounds)
            details.append((check, f"{fault or 'ok'}: {figures}, {findings.seconds[check]:.1f} s"))
            faults += [fault] if fault else []
        elif check in findings.errors:
            details.append((check, f"fails: {findings.errors[check]}"))
            faults.append("fails")
    if findings.nodes and findings.ort_name not in findings.nodes:
        faults.append("leaves all its work to the CPU")
    if name != REFERENCE:
        details += _placement(findings)
    details += [("note", note) for note in findings.notes]

    summary = ", ".join(dict.fromkeys(faults)) or WORKS
    if findings.start_error:
        summary = NOT_STARTED
        details.append(("cause", findings.start_error))
    if status != 0 or findings.doing:
        summary = f"{_ending(status, printed, seconds)} at: {findings.doing or drawing.CLOSING}"
    if summary != WORKS and (findings.errors or not findings.seconds or status != 0):
        details += [("printed", line) for line in _last_lines(printed)]
    return Verdict(summary, details, findings)


def _draw_in_subprocess(name: str, folder: Path, seconds: float) -> tuple[int | None, str]:
    """Return the exit status, or None if it had to be killed, and what it printed."""
    folder.mkdir()
    command = [sys.executable, "-P", "-m", drawing.__name__, name, str(folder), str(seconds)]
    status = None
    # Each check has its own watchdog. This limit is for a process that even that can't end.
    with (folder / "printed").open("wb") as output, suppress(subprocess.TimeoutExpired):
        status = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            env=os.environ | {CACHE_VARIABLE: str(folder / "cache")},
            timeout=60 + seconds * (len(CHECKS) + 3),
        ).returncode
    return status, (folder / "printed").read_text(errors="replace")


def _compare(name: str, check: str, scratch: Path, rounds: bool) -> tuple[str | None, str]:
    """Return what is wrong with a picture, if anything, and the figures."""
    most_error, least_psnr = _ROUNDED if rounds else _EXACT
    latents, pixels = _load(picture_file(scratch / name, check))
    if name == REFERENCE:
        if check != next(iter(CHECKS)):
            return None, "drawn"
        with Image.open(STORED_PICTURE) as stored:
            likeness = psnr(pixels, stored)
        fault = None if likeness >= least_psnr else "wrong"
        return fault, f"{likeness:.0f} dB against the stored picture"
    if not (reference := picture_file(scratch / REFERENCE, check)).exists():
        return "unproven", "the CPU drew nothing to compare it with"
    right_latents, right_pixels = _load(reference)
    error, likeness = relative_error(latents, right_latents), psnr(pixels, right_pixels)
    fault = None if error <= most_error and likeness >= least_psnr else "wrong"
    return fault, f"{likeness:.0f} dB against the CPU, latents off by {error:.1e}"


def _load(path: Path) -> tuple[Array, Array]:
    with np.load(path) as arrays:
        return arrays["latents"], arrays["pixels"]


def _placement(findings: Findings) -> Iterator[tuple[str, str]]:
    total = sum(sum(counts.values()) for counts in findings.nodes.values())
    for provider, counts in findings.nodes.items():
        share = f"{sum(counts.values()):,} of {total:,} on {provider}"
        if provider != findings.ort_name:
            commonest = collections.Counter(counts).most_common(8)
            share += f" ({', '.join(f'{count} {operator}' for operator, count in commonest)})"
        yield "nodes", share


def _ending(status: int | None, printed: str, seconds: float) -> str:
    if status is None or _TIMED_OUT in printed:
        return f"hangs (stopped after {seconds:g} s)"
    with suppress(ValueError):
        return f"crashes ({signal.Signals(-status).name})"
    return f"crashes (exit status {status if status < 256 else hex(status)})"  # Windows' codes


def _last_lines(printed: str) -> list[str]:
    """Return the end of the output, without colours, times and the watchdog's list of threads."""
    plain = _DECORATION.sub("", printed.partition(_TIMED_OUT)[0])
    return list(dict.fromkeys(filter(None, map(str.strip, plain.splitlines()))))[-_LAST_LINES:]
