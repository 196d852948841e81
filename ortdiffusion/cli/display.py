"""Terminal output. Results go to stdout and all else to stderr; text is never read as markup."""

import functools
import io
import logging
import math
import re
import sys
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from ortdiffusion.messages import Message, as_flag, worded

if TYPE_CHECKING:
    from rich.console import Console

FLAGGED_STATUS = 3  # the exit status when nothing failed, and an image was withheld


@functools.cache
def messages() -> "Console":
    from rich.console import Console

    return Console(stderr=True, soft_wrap=True, highlight=False, markup=False, emoji=False)


def report(label: str, template: str) -> None:
    """Print an "Error" or a "Warning", with its options as flags."""
    from rich.text import Text

    style = "bold red" if label == "Error" else "yellow"
    messages().print(Text.assemble((f"{label}: ", style), _printable(worded(template, as_flag))))


@functools.lru_cache(maxsize=1000)  # bounded, since a server runs for months
def _warn_once(template: str) -> None:
    report("Warning", template)


class _Messages(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        template = record.msg.template if isinstance(record.msg, Message) else record.getMessage()
        if record.levelno < logging.WARNING:
            messages().print(_printable(worded(template, as_flag)))
        else:
            _warn_once(template)  # SDXL reads a prompt up to three times


def start_logging() -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper) and stream.errors == "strict":
            stream.reconfigure(errors="backslashreplace")
    warnings.filterwarnings("ignore", module="PIL")  # we refuse such images, or can use them
    _warn_once.cache_clear()
    logger = logging.getLogger("ortdiffusion")
    logger.handlers = [_Messages()]
    logger.setLevel(logging.INFO)


@contextmanager
def progress_bar(
    log_seconds: float = math.inf, title: str = "Generating"
) -> Iterator[Callable[[int, int], None]]:
    """Yield a function that shows how many are done, of how many.

    A terminal gets a bar, and a log a line every `log_seconds`.
    """
    from rich import progress

    columns = (
        progress.TextColumn(title),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(),
        progress.TextColumn("left"),
    )
    # rich estimates from the last 30 s by default, and one step on a CPU can take longer.
    with progress.Progress(
        *columns,
        console=messages(),
        transient=True,
        speed_estimate_period=3600,
        redirect_stdout=sys.stdout.isatty(),  # or results that are piped would go to stderr
        disable=not messages().is_terminal,
    ) as bar:
        task = bar.add_task("", total=None)
        last_line = time.monotonic()

        def show(done: int, total: int) -> None:
            nonlocal last_line
            bar.update(task, completed=done, total=total)
            if bar.disable and time.monotonic() - last_line > log_seconds:
                last_line = time.monotonic()
                messages().print(f"Generated {done} of {total}")

        yield show


def print_rows(rows: Iterable[Sequence[str]]) -> None:
    table = [list(map(_printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for row in table:
        print("  ".join(map(str.ljust, row, widths)).rstrip())


def _printable(text: str) -> str:
    """Escape control characters. A model's text may come from anyone, and they steer terminals."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", lambda match: repr(match[0])[1:-1], text)
