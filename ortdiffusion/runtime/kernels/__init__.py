"""Our own operators for ONNX Runtime's CPU provider, written in Python and compiled by Numba.

This module says whether they can run. It imports no compiler until a graph needs one.
"""

import functools
import importlib.util
import logging
import os
from pathlib import Path
from typing import NamedTuple

from ortdiffusion.errors import SetupError, first_line, install_command, suggestion
from ortdiffusion.runtime.kernels.modes import INSTRUCTION_SETS, PLAIN, InstructionSet

log = logging.getLogger(__name__)

HOOK = Path(__file__).with_name("hook.dll" if os.name == "nt" else "hook.so")
INSTRUCTIONS_VARIABLE = "ORTDIFFUSION_INSTRUCTIONS"  # takes the place of the fastest set


class Choice(NamedTuple):
    """The instruction set that the kernels run with here, or else the reason for none."""

    instructions: InstructionSet | None
    reason: str = ""


def available() -> Choice:
    """Return whether the kernels are installed and faster on this CPU. Nothing is compiled."""
    return _available(os.environ.get(INSTRUCTIONS_VARIABLE, ""))


def loaded() -> Choice:
    """Return what `available` does, once the kernels are compiled and loaded."""
    choice = available()
    return _loaded(choice.instructions) if choice.instructions else choice


@functools.cache
def _available(wanted: str) -> Choice:
    if not importlib.util.find_spec("numba"):
        return Choice(None, f"Numba isn't installed. Run {install_command('cpu')}.")
    if not HOOK.exists():
        remedy = "Install one, and then install ortdiffusion again."
        return Choice(None, f"ortdiffusion was built without a C compiler. {remedy}")
    try:
        from ortdiffusion.runtime.kernels.loading import runnable
    except (ImportError, OSError) as error:
        return Choice(None, f"Numba's llvmlite can't be imported: {first_line(error)}.")
    names = [row.name for row in runnable()]
    if wanted and wanted not in names:
        raise SetupError(
            f"{INSTRUCTIONS_VARIABLE} is {wanted!r}, which this CPU can't run. "
            + suggestion(wanted, names)
        )
    if not wanted and names == [PLAIN.name]:
        return Choice(None, "They need AVX2 to be faster than ONNX Runtime's own operators.")
    return Choice(INSTRUCTION_SETS[wanted or names[0]])


@functools.cache
def _loaded(instructions: InstructionSet) -> Choice:
    from ortdiffusion.runtime.kernels.loading import load

    try:
        load(instructions)
    except MemoryError:
        raise
    except Exception as error:  # Numba's, LLVM's and ONNX Runtime's share no base class
        reason = f"They can't be loaded: {first_line(error)}."
        log.warning("The CPU kernels aren't used, so this is slower. %s", reason)
        return Choice(None, reason)
    return Choice(instructions)
