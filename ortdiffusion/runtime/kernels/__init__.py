"""Our own operators for ONNX Runtime's CPU provider, written in Python and compiled by Numba.

This module says whether they can run. It imports no compiler until a graph needs one.
"""

import functools
import importlib.util
import logging
import os
import platform
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ortdiffusion.errors import SetupError, first_line, suggestion
from ortdiffusion.manifest import Part
from ortdiffusion.runtime.kernels.modes import INSTRUCTION_SETS, PLAIN, InstructionSet, Library

log = logging.getLogger(__name__)

# A shared library. With this suffix, tools that freeze an app collect it with the package's data.
HOOK = Path(__file__).with_name("hook.native")
INSTRUCTIONS_VARIABLE = "ORTDIFFUSION_INSTRUCTIONS"  # takes the place of the fastest set
_PROCESSORS = ("x86_64", "amd64", "aarch64", "arm64")
_UNUSED = "The CPU kernels aren't used, so this is slower. %s"
_TOO_SLOW = "They need AVX2, or ARM's dot products, to be faster than ONNX Runtime's own operators."


class Choice(NamedTuple):
    """The instruction set that the kernels run with here, or else the reason for none."""

    instructions: InstructionSet | None
    reason: str = ""


def numpy_features() -> list[str]:
    """Return this CPU's features by numpy's names, or none if numpy no longer shows them."""
    with suppress(ImportError, AttributeError):
        features = importlib.import_module("numpy._core._multiarray_umath").__cpu_features__
        return [name for name, is_there in features.items() if is_there]
    return []


def library_for(part: Part) -> Library:
    return Library.CONVOLUTIONS if part.is_packed else Library.TRANSFORMERS


def available() -> Choice:
    """Return whether the kernels are installed and faster on this CPU. Nothing is compiled."""
    return _available(os.environ.get(INSTRUCTIONS_VARIABLE, ""))


def loaded(library: Library) -> Choice:
    """Return what `available` does, once the kernels are compiled and loaded."""
    return _loaded(available(), library)


@functools.cache
def _available(wanted: str) -> Choice:
    if not wanted and platform.machine().lower() not in _PROCESSORS:
        return Choice(None, _TOO_SLOW)
    if not importlib.util.find_spec("numba"):
        return Choice(None, "Numba isn't installed. Run `pip install numba`.")
    if not HOOK.exists():
        remedy = "Install one, and then install ortdiffusion again with pip's --no-cache-dir."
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
        return Choice(None, _TOO_SLOW)
    return Choice(INSTRUCTION_SETS[wanted or names[0]])


@functools.cache
def _loaded(choice: Choice, library: Library) -> Choice:
    if not choice.instructions:
        if choice.reason != _TOO_SLOW:
            log.info(_UNUSED, choice.reason)
        return choice
    from ortdiffusion.runtime.kernels.loading import load

    try:
        load(choice.instructions, library)
    except MemoryError:
        raise
    except Exception as error:  # Numba's, LLVM's and ONNX Runtime's share no base class
        reason = f"They can't be loaded: {first_line(error)}."
        log.warning(_UNUSED, reason)
        return Choice(None, reason)
    return choice
