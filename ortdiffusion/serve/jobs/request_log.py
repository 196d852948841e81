"""Collecting the warnings that one request causes, for its caller."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from ortdiffusion.files import without_folders

_MAX_WARNINGS = 50
# These tell of the server's machine, which is no concern of a caller's.
_ABOUT_THE_MACHINE = ("ortdiffusion.runtime.engine.", "ortdiffusion.runtime.providers.")
# A pipeline does each job in the context of the thread that asked for it.
_current: ContextVar["_Collector"] = ContextVar("collector")


class _Collector(logging.Handler):
    def __init__(self, warnings: list[str], prompts: str) -> None:
        super().__init__(logging.WARNING)
        self._warnings, self._prompts = warnings, prompts

    def emit(self, record: logging.LogRecord) -> None:
        if _current.get(None) is self and not record.name.startswith(_ABOUT_THE_MACHINE):
            message = for_the_caller(record.getMessage(), self._prompts)
            if message not in self._warnings and len(self._warnings) < _MAX_WARNINGS:
                self._warnings.append(message)


@contextmanager
def collecting(warnings: list[str], prompts: str) -> Iterator[None]:
    """Add to `warnings` those that this thread causes. The server's log still gets them."""
    logger, collector = logging.getLogger("ortdiffusion"), _Collector(warnings, prompts)
    handlers: list[logging.Handler] = [collector]
    if not logger.hasHandlers():  # Python prints warnings only while there is no handler
        handlers.append(logging.StreamHandler())
        handlers[-1].setLevel(logging.WARNING)
    token = _current.set(collector)
    for handler in handlers:
        logger.addHandler(handler)
    try:
        yield
    finally:
        for handler in handlers:
            logger.removeHandler(handler)
        _current.reset(token)


def is_for_the_log(record: logging.LogRecord) -> bool:
    """Tell whether it isn't a warning for a caller, which may quote that caller's prompts."""
    is_callers = record.levelno == logging.WARNING and _current.get(None) is not None
    return not is_callers or record.name.startswith(_ABOUT_THE_MACHINE)


def for_the_caller(message: str, prompts: str) -> str:
    """Return the message with each path cut to its last name, unless it quotes the prompts."""
    printable = message[:1000].encode(errors="replace").decode()  # a file's name may be any bytes
    return without_folders(printable, [prompts])
