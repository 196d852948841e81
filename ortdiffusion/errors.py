"""Every error the package raises. A message gives the cause, then the remedy."""

import difflib
import errno
import inspect
import numbers
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager

from ortdiffusion.messages import as_keyword, current_field, worded

__all__ = [
    "CancelledError",
    "DownloadError",
    "ExportError",
    "FlaggedError",
    "GenerationError",
    "InputError",
    "ModelError",
    "OrtDiffusionError",
    "OutOfMemoryError",
    "SetupError",
    "WriteError",
]

# ONNX Runtime puts a file and a whole signature before the cause.
_CPP_LOCATION = re.compile(r"/\S+\.(cc|cpp|h):\d+ [\w:<>&*, ]+::\w+\([^()]*\)( const)? ")


class OrtDiffusionError(Exception):
    """The base of all errors. `field` names the option at fault, if there is one.

    `template` has options as placeholders, and `str` names them as Python's keywords.
    """

    def __init__(self, template: str = "", *, field: str | None = None) -> None:
        super().__init__(worded(template, as_keyword))
        self.template, self.field = template, field


class InputError(OrtDiffusionError, ValueError):
    """What was asked for can't be done as given."""


class ModelError(InputError):
    """A model is missing, damaged or of a kind that isn't supported."""


class SetupError(InputError):
    """A package or an execution provider that the job needs isn't available."""


class ClosedError(InputError):
    """A pipeline was used after `close()`."""


class DownloadError(OrtDiffusionError):
    """The hub couldn't be reached, or a transfer failed."""


class GenerationError(OrtDiffusionError):
    """A graph failed to run, or produced values that aren't finite."""


class OutOfMemoryError(GenerationError):
    """A graph didn't fit in the device's memory."""


class FlaggedError(OrtDiffusionError):
    """A safety checker or filter flagged every image of a request, so none is given out."""

    seeds: Sequence[int] = ()

    @classmethod
    def of(cls, seeds: Sequence[int]) -> "FlaggedError":
        error = cls(flagged_text(seeds), field="seed")
        error.seeds = list(seeds)
        return error


class CancelledError(OrtDiffusionError):
    """A generation was stopped before its end."""


class WriteError(OrtDiffusionError):
    """A file couldn't be written, though its place was right: the disk is full, say."""

    @classmethod
    def of(cls, path: object, error: OSError) -> OrtDiffusionError:
        """Return the error for a failed write: an `InputError` if the place itself is at fault."""
        cause = f"Can't write to {path}: {error.strerror or error}."
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO):
            return cls(f"{cause} Make room, or choose another disk.")
        return InputError(f"{cause} Choose another place.")


class ExportError(OrtDiffusionError):
    """An export couldn't be written, or failed its validation."""


@contextmanager
def about(field: str) -> Iterator[None]:
    """Give this field to the errors and warnings from inside that name none themselves."""
    token = current_field.set(field)
    try:
        yield
    except OrtDiffusionError as error:
        error.field = error.field or field
        raise
    finally:
        current_field.reset(token)


def suggestion(given: object, choices: Collection[str]) -> str:
    """Return a hint for a mistyped name: the nearest choice, if any, and then all of them."""
    nearest = difflib.get_close_matches(str(given).lower(), choices, n=1, cutoff=0.5)
    guess = f"Did you mean '{nearest[0]}'? " if nearest else ""
    return f"{guess}Choose from: {', '.join(choices)}."


def check_choice(what: str, given: object, choices: Collection[str]) -> None:
    if not isinstance(given, str) or given not in choices:
        raise InputError(f"Unknown {what} {given!r}. {suggestion(given, choices)}")


def check_whole(what: str, given: object, low: int, high: int) -> None:
    whole = isinstance(given, numbers.Integral) and not isinstance(given, bool)
    if not whole or not low <= int(str(given)) <= high:
        raise InputError(f"{what} must be a whole number from {low} to {high}, not {given!r}.")


def check_function(what: str, given: object) -> None:
    """Raise unless it is None, or can be called without being awaited."""
    if given is not None and (not callable(given) or inspect.iscoroutinefunction(given)):
        kind = "an async one" if callable(given) else f"a {type(given).__name__}"
        raise InputError(f"{what} must be a plain function, not {kind}.")


def flagged_text(seeds: Sequence[int]) -> str:
    listed = ", ".join(map(str, seeds))
    if len(seeds) == 1:
        cause = f"The image with seed {listed} was flagged as unsafe, and is withheld."
    else:
        cause = f"The images with seeds {listed} were flagged as unsafe, and are withheld."
    return f"{cause} Try another prompt or seed."


def install_command(extra: str, replacing: Collection[str] = ()) -> str:
    """Return what to run to add an extra, after removing the wheels that it would overwrite.

    pip takes the extra from the copy of ortdiffusion that is installed, wherever that came from.
    """
    install = f'`pip install "ortdiffusion[{extra}]"`'  # cmd knows only double quotes
    return f"`pip uninstall {' '.join(replacing)}`, then {install}" if replacing else install


def size_text(size: float) -> str:
    return f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{size / 1e6:.1f} MB"


def first_line(error: BaseException) -> str:
    """Return a library's message, cut down to fit inside one of ours."""
    lines = _CPP_LOCATION.sub("", str(error)).strip().splitlines()
    return lines[0][:400].rstrip(". ") if lines else type(error).__name__
