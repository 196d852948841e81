"""The doctor's report: the versions and hardware that a bug report needs, then each provider."""

import importlib.metadata
import os
import platform
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from ortdiffusion import __version__, paths
from ortdiffusion.doctor.drawing import CHECKS
from ortdiffusion.doctor.verdicts import NOT_STARTED, REFERENCE, WORKS, Verdict, judge
from ortdiffusion.errors import install_command, size_text
from ortdiffusion.export import LIBRARIES
from ortdiffusion.runtime import library
from ortdiffusion.runtime.engine import machine, selection
from ortdiffusion.runtime.engine.machine import free_host_memory, usable_threads
from ortdiffusion.runtime.engine.providers import AUTO_ORDER, PROVIDERS

_PROVIDER_PACKAGES = re.compile(
    r"onnxruntime|windowsml|openvino|tensorrt|nvidia.(cudnn|cuda.runtime)", re.IGNORECASE
)


def diagnose(asked: Sequence[str], seconds: float, show: Callable[[str, str], None]) -> bool:
    """Show each row, and return whether all is well. With none `asked` for, check all installed.

    A wheel offers providers for hardware that the machine lacks, so one that doesn't start is a
    fault only if it was asked for.
    """
    for row in _describe_machine():
        show(*row)
    installed = selection.installed_providers()
    names = [selection.name_of(name) for name in asked] or installed
    verdicts = {}
    with tempfile.TemporaryDirectory(prefix="ortdiffusion-", ignore_cleanup_errors=True) as scratch:
        for name in dict.fromkeys((REFERENCE, *names)):
            verdicts[name] = verdict = judge(name, Path(scratch), seconds)
            show(f"Provider {name}", verdict.summary)
            for label, text in verdict.details:
                show(f"  {label}", without_folders(text))
    if not asked:
        show("Not installed", ", ".join(n for n in PROVIDERS if n not in installed))
        show("Test image", _describe_auto(verdicts))
    harmless = (WORKS,) if asked else (WORKS, NOT_STARTED)
    summaries = [verdict.summary for verdict in verdicts.values()]
    return summaries[0] == WORKS and all(summary in harmless for summary in summaries)


def without_folders(text: str) -> str:
    """Cut each path down to its last name: its folders may name the user, or their work."""
    # A path that is one of these may end in the user's name.
    known = (Path(sys.prefix), Path(__file__).parents[1], Path.cwd(), Path.home())
    for folder in sorted(known, key=lambda folder: -len(folder.parts)):
        if folder.name:
            plain = f"{folder.anchor}...".replace("\\", "/")
            text = re.sub(rf"(?<![\w/.]){re.escape(str(folder))}(?!\w)", plain, text)
    return paths.without_folders(text, mark=".../")


def _describe_auto(verdicts: dict[str, Verdict]) -> str:
    usable = (name for name in AUTO_ORDER if name in verdicts)
    name = next((name for name in usable if verdicts[name].findings.is_automatic), REFERENCE)
    if verdicts[name].summary != WORKS:
        return f"--provider auto takes {name}, which is faulty. Name one that works."
    seconds = verdicts[name].findings.seconds[next(iter(CHECKS))]
    return f"drawn on {name}, which --provider auto takes, in {seconds:.1f} s"


def _describe_machine() -> Iterator[tuple[str, str]]:
    python = f"Python {platform.python_version()}"
    yield "ortdiffusion", f"{__version__}, {python}, {platform.platform()}"
    yield "Processor", f"{machine.processor_name()}, {usable_threads() or os.cpu_count()} threads"
    yield "Instructions", ", ".join(machine.instruction_sets()) or "none that are known"
    yield "Precision", "{} suits this CPU. {}".format(*machine.suited_precision())
    for card in _nvidia_cards():
        yield "NVIDIA card", card
    yield "Free memory", size_text(free_host_memory())
    yield "Models", f"{len(library.local_exports())} exported"
    try:
        yield "Export", ", ".join(f"{n} {importlib.metadata.version(n)}" for n in LIBRARIES)
    except importlib.metadata.PackageNotFoundError:
        yield "Export", f"not installed; run {install_command('export')}"
    packages = (each.metadata for each in importlib.metadata.distributions())
    versions = {f"{each['Name']} {each['Version']}" for each in packages}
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
