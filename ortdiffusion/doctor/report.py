"""The doctor's report, a row at a time."""

import re
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from ortdiffusion.doctor import machine
from ortdiffusion.doctor.drawing import CHECKS
from ortdiffusion.doctor.verdicts import NOT_STARTED, REFERENCE, WORKS, Verdict, judge
from ortdiffusion.runtime.providers import selection
from ortdiffusion.runtime.providers.table import AUTO_ORDER, PROVIDERS

# The folders of an absolute path. On Windows their names often have spaces.
_FOLDERS = re.compile(
    r"""(?<![\w:/])/(?:[^\s/'"]+/)+|(?:\b[A-Za-z]:|\\)[\\/](?:[^\\/:'"]+[\\/]+)+"""
)


def diagnose(asked: Sequence[str], seconds: float, show: Callable[[str, str], None]) -> bool:
    """Show each row, and return whether all is well. With none `asked` for, check all installed.

    A wheel offers providers for hardware that the machine lacks, so one that doesn't start is a
    fault only if it was asked for.
    """
    for row in machine.describe():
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
    # These may have spaces in them, where the pattern would stop, or end in the user's name.
    known = (Path(sys.prefix), Path(__file__).parents[1], Path.cwd(), Path.home())
    for folder in sorted(known, key=lambda folder: -len(folder.parts)):
        if folder.name:
            plain = f"{folder.anchor}...".replace("\\", "/")
            text = re.sub(rf"(?<![\w/.]){re.escape(str(folder))}(?!\w)", plain, text)
    return _FOLDERS.sub(".../", text)


def _describe_auto(verdicts: dict[str, Verdict]) -> str:
    usable = (name for name in AUTO_ORDER if name in verdicts)
    name = next((name for name in usable if verdicts[name].findings.is_automatic), REFERENCE)
    if verdicts[name].summary != WORKS:
        return f"--provider auto takes {name}, which is faulty. Name one that works."
    seconds = verdicts[name].findings.seconds[next(iter(CHECKS))]
    return f"drawn on {name}, which --provider auto takes, in {seconds:.1f} s"
